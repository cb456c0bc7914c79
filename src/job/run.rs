//! A job that is under way.

use std::fmt;
use std::path::PathBuf;

use super::Job;
use super::agenda::{Agenda, Target};
use super::report::StepReport;
use super::source::Results;
use super::step::{Phase, timed};
use crate::comm::Comm;
use crate::device::Thrift;
use crate::error::{Error, Result};
use crate::io::{Errand, Output};
use crate::transport::Route;

/// A [`Job`] that has been checked, to be run a step at a time. Every rank must make the same calls.
///
/// Dropping it before [`finish`](Self::finish) leaves no file behind, and an earlier output intact.
pub struct Run<'a> {
    job: &'a Job,
    agenda: Agenda<'a>,
    /// The writing of the latest result, if that goes on during the next step.
    writing: Option<Errand>,
    results: Results,
    reports: Vec<StepReport>,
    failure: Option<Error>,
    output: Output,
    /// If a step needs nearly all device memory, neither it nor a result that is kept can afford any slack.
    _thrift: Option<Thrift>,
    comm: Comm,
}

impl<'a> Run<'a> {
    pub(super) fn start(job: &'a Job, comm: &Comm) -> Result<Self> {
        let agenda = Agenda::new(job, comm, &Target::of(comm)?)?;
        let slots: Vec<_> =
            agenda.items.iter().flat_map(|item| item.step.promises()).map(|promise| promise.slot).collect();
        let slots: Vec<_> = slots.iter().map(|slot| &**slot).collect();
        let inputs = if comm.rank() == 0 { job.inputs() } else { Vec::new() };
        let output = Output::create(comm, &job.output, inputs, job.overrides.force, &job.text, &slots)?;
        let (results, reports) = (Results::default(), Vec::new());
        let _thrift = agenda.items.iter().any(|item| item.is_tight).then(|| Thrift::new(comm.device()));
        Ok(Self {
            _thrift,
            job,
            agenda,
            writing: None,
            results,
            reports,
            failure: None,
            output,
            comm: comm.clone(),
        })
    }

    /// Runs the next step and writes its result, which may go on during the step after. Returns `None` when there is no next step.
    pub fn step(&mut self) -> Result<Option<StepReport>> {
        let index = self.reports.len();
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        } else if index == self.agenda.items.len() {
            return Ok(None);
        }
        let report =
            self.run(index).map_err(|failure| self.failure.insert(self.job.blame(index, failure)).clone())?;
        self.reports.push(report.clone());
        Ok(Some(report))
    }

    fn run(&mut self, index: usize) -> Result<StepReport> {
        let (comm, item, entry) = (&self.comm, &self.agenda.items[index], &self.job.steps[index]);
        let (step, next) = (&item.step, self.agenda.items.get(index + 1));
        let promises = step.promises();
        let main = &promises[0].slot;
        log::info!("step {}: {} -> {}", index + 1, entry.op, main.name);
        let mut report = StepReport {
            step: index + 1,
            op: entry.op,
            result: main.name.clone(),
            shape: main.dims.clone(),
            dtype: main.cell.to_string(),
            grid: [comm.size(), 1],
            backend: comm.topology().backend(),
            routes: if comm.size() == 1 {
                vec![Route::Local]
            } else {
                comm.routes().iter().copied().collect()
            },
            ..StepReport::default()
        };
        let loaded = || next.filter(|_| item.overlaps).map_or(Ok(()), |next| next.step.load_ahead(comm));
        let tiles = step.run(comm, &self.results, &mut report, &loaded)?;
        timed(comm, &mut report, Phase::Write, || {
            self.writing.take().map_or(Ok(()), |earlier| earlier.finish(comm))?;
            for (nth, (promise, tile)) in promises.iter().zip(&tiles).enumerate() {
                let can_wait = nth == 0 && next.is_some_and(|next| next.overlaps);
                match can_wait.then(|| self.output.write_behind(&promise.slot, tile)).flatten() {
                    Some(errand) => self.writing = Some(errand),
                    None => self.output.write(&promise.slot, &tile.borrow())?,
                }
            }
            Ok(())
        })?;
        self.results.extend(promises.iter().map(|promise| promise.slot.name.clone()).zip(tiles));
        self.results.retain(|name, _| self.agenda.last_use.get(&**name).is_some_and(|&last| last > index));
        Ok(report)
    }

    /// Runs the steps that are left, and gives the output file its name, which it returns.
    pub fn finish(mut self) -> Result<PathBuf> {
        while self.step()?.is_some() {}
        self.output.finish(self.reports.iter().map(|report| (&*report.result, report.attributes())))
    }
}

impl fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Run({} of {} steps done)", self.reports.len(), self.agenda.items.len())
    }
}
