//! A job that is under way.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::Job;
use super::report::StepReport;
use super::source::{Origin, Promises, Results};
use super::step::{Prepared, timed, total};
use crate::comm::Comm;
use crate::error::{Error, Result, bytes, error};
use crate::io::Output;
use crate::transport::Route;

/// A [`Job`] that has been checked, to be run a step at a time. Every rank must make the same calls.
///
/// Dropping it before [`finish`](Self::finish) leaves no file behind, and an earlier output intact.
pub struct Run<'a> {
    job: &'a Job,
    steps: Vec<Box<dyn Prepared>>,
    /// The last step that uses each result.
    last_use: FxHashMap<&'a str, usize>,
    results: Results,
    reports: Vec<StepReport>,
    failure: Option<Error>,
    output: Output,
    comm: Comm,
}

impl<'a> Run<'a> {
    pub(super) fn start(job: &'a Job, comm: &Comm) -> Result<Self> {
        let fingerprint =
            BuildHasherDefault::<DefaultHasher>::new().hash_one((&job.text, &job.overrides.settings));
        comm.agree_on(&format!("the job with checksum {fingerprint:016x}"), Ok(()))?;
        let mut last_use = FxHashMap::default();
        for (index, entry) in job.steps.iter().enumerate() {
            for source in entry.step.sources() {
                if let Origin::Result(name) = &source.origin {
                    last_use.insert(&**name, index);
                }
            }
        }
        let available = comm
            .share("count memory", Ok(Some(comm.device().available_memory())))?
            .into_iter()
            .min()
            .unwrap_or(0);
        let (mut steps, mut promises, mut slots) = (Vec::new(), Promises::default(), Vec::new());
        // The bytes of results that are being kept, and those that each step is the last to use.
        let (mut kept, mut released) = (0, vec![0; job.steps.len()]);
        for (index, entry) in job.steps.iter().enumerate() {
            let step = entry.step.prepare(comm, &promises).map_err(|failure| blame(job, index, failure))?;
            let needed = total([kept, step.memory()]);
            if needed > available {
                let refusal = error!(
                    OutOfMemory,
                    "a rank needs {} ({needed} bytes) of device memory, and {} ({available} bytes) is available; use more ranks or devices",
                    bytes(needed),
                    bytes(available)
                );
                return Err(blame(job, index, refusal.agreed()));
            }
            for promise in step.promises() {
                if let Some(&last) = last_use.get(&*promise.slot.name).filter(|&&last| last > index) {
                    kept += promise.bytes();
                    released[last] += promise.bytes();
                }
                slots.push(promise.slot.clone());
                promises.insert(promise.slot.name.clone(), promise);
            }
            kept -= released[index];
            steps.push(step);
        }
        let slots: Vec<_> = slots.iter().map(|slot| &**slot).collect();
        let inputs = if comm.rank() == 0 { job.inputs() } else { Vec::new() };
        let output = Output::create(comm, &job.output, inputs, job.overrides.force, &job.text, &slots)?;
        let (results, reports) = (Results::default(), Vec::new());
        Ok(Self { job, steps, last_use, results, reports, failure: None, output, comm: comm.clone() })
    }

    /// Runs the next step and writes its result. Returns `None` when there is no next step.
    pub fn step(&mut self) -> Result<Option<StepReport>> {
        let index = self.reports.len();
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        } else if index == self.steps.len() {
            return Ok(None);
        }
        let report = self
            .run(index)
            .map_err(|failure| self.failure.insert(blame(self.job, index, failure)).clone())?;
        self.reports.push(report.clone());
        Ok(Some(report))
    }

    fn run(&mut self, index: usize) -> Result<StepReport> {
        let (comm, step, entry) = (&self.comm, &self.steps[index], &self.job.steps[index]);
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
        let tiles = step.run(comm, &self.results, &mut report)?;
        for (promise, tile) in promises.iter().zip(tiles) {
            timed(comm, &mut report.write_seconds, || self.output.write(&promise.slot, &tile.borrow()))?;
            self.results.insert(promise.slot.name.clone(), tile);
        }
        self.results.retain(|name, _| self.last_use.get(&**name).is_some_and(|&last| last > index));
        Ok(report)
    }

    /// Runs the steps that are left, and gives the output file its name, which it returns.
    pub fn finish(mut self) -> Result<PathBuf> {
        while self.step()?.is_some() {}
        self.output.finish(self.reports.iter().map(|report| (&*report.result, report.attributes())))
    }
}

/// Names the step, and its line unless the failure has a line of its own.
fn blame(job: &Job, index: usize, failure: Error) -> Error {
    let entry = &job.steps[index];
    let mut places = entry
        .step
        .sources()
        .into_iter()
        .map(|source| &source.place)
        .chain(entry.step.plan().map(|plan| &plan.place));
    let has_place = places.any(|place| failure.to_string().starts_with(&place.to_string()));
    let failure = if has_place { failure } else { failure.within(&entry.place) };
    failure.within(format_args!("step {} ({})", index + 1, entry.op))
}

impl fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Run({} of {} steps done)", self.reports.len(), self.steps.len())
    }
}
