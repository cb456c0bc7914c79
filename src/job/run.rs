//! A job that is under way.

use std::fmt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use super::Job;
use super::array::Array;
use super::checkpoint::{Checkpoint, Entry, Finished, Identity};
use super::earlier::{ResultSpec, Results};
use super::report::StepReport;
use super::schedule::{Forecast, JobSchedule, Target};
use super::step::{Phase, timed};
use crate::array::OwnedTile;
use crate::comm::Comm;
use crate::device::ExactFitGuard;
use crate::error::{Error, Result, counted, printable};
use crate::io::{Attribute, Draft, Input, Output, Status, View, start_hdf5};
use crate::progress;
use crate::transport::Route;

/// A [`Job`] that has been checked, to be run a step at a time. Every rank must make the same calls.
///
/// An earlier output stays intact until [`finish`](Self::finish). If a step fails, the steps before it are kept for
/// [`Overrides::resume`](crate::Overrides::resume). Otherwise dropping it leaves nothing new behind.
pub struct Run<'a> {
    job: &'a Job,
    schedule: JobSchedule<'a>,
    /// The saving of the latest step, which may go on during the next.
    saving: Option<progress::Background<Result<()>>>,
    results: Results,
    /// For each step that is done, the attributes of its result.
    notes: Vec<Vec<(String, Attribute)>>,
    failure: Option<Error>,
    output: Rc<Output>,
    /// If a step needs nearly all device memory, neither it nor a result that is kept can afford any slack.
    _exact_fit: Option<ExactFitGuard>,
    comm: Comm,
}

/// Finds the steps that an earlier run has finished, and on rank 0 their checkpoint. Every rank must call it.
pub(super) fn earlier_work(job: &Job, comm: &Comm) -> Result<(Vec<Finished>, Option<Checkpoint>)> {
    // This is the first use of HDF5 in a run and in a forecast.
    start_hdf5(comm)?;
    let mut checkpoint = None;
    let finished = comm.on_first("look for finished steps", || {
        let path = job.destination()?.path;
        checkpoint = job
            .overrides
            .resume
            .then(|| Checkpoint::to_resume(&path, &Identity::of(job)))
            .transpose()?
            .flatten();
        let finished = checkpoint.as_ref().map_or(&[][..], |found| &found.finished);
        Ok(finished[..job.resumable(finished.len().min(job.steps.len()))].to_vec())
    })?;
    Ok((finished, checkpoint))
}

impl<'a> Run<'a> {
    pub(super) fn start(job: &'a Job, comm: &Comm) -> Result<Self> {
        let (finished, checkpoint) = earlier_work(job, comm)?;
        let schedule = JobSchedule::new(job, comm, &Target::of(comm)?, &finished)?;
        let to_save =
            schedule.items.iter().zip(&job.steps[finished.len()..]).filter(|(_, entry)| entry.is_saved);
        let new = to_save.flat_map(|(item, _)| item.step.result_specs());
        let result_specs = Vec::from_iter(schedule.restored.iter().cloned().chain(new));
        let slots = Vec::from_iter(result_specs.iter().map(|spec| &*spec.slot));
        let kept = Vec::from_iter(finished.iter().flat_map(|step| &step.results));
        let output = Output::create(comm, &job.origin(), &slots, &kept, || {
            let destination = job.destination()?;
            clear_away(&destination.path, checkpoint.is_none());
            Ok((destination, checkpoint.map(|checkpoint| checkpoint.draft)))
        })?;
        if finished.is_empty() {
            comm.on_first("start the journal", || {
                Identity::of(job).entries().iter().try_for_each(|entry| output.note(entry))
            })?;
        }
        let _exact_fit =
            schedule.items.iter().any(|item| item.is_tight).then(|| ExactFitGuard::new(comm.device()));
        let mut results = Results::default();
        for ResultSpec { slot, layout, .. } in
            schedule.restored.iter().filter(|spec| schedule.last_use.contains_key(&*spec.slot.name))
        {
            let view = View { is_raw: true, ..View::default() };
            let stored = Array::File(Input::inspect(comm, output.unfinished(), &slot.name, &view)?.into());
            results.insert(slot.name.clone(), stored.load(comm, &results, layout, slot.cell(), true)?.into());
        }
        let notes = finished.into_iter().map(|step| step.attributes).collect();
        Ok(Self {
            job,
            schedule,
            saving: None,
            results,
            notes,
            failure: None,
            output: output.into(),
            _exact_fit,
            comm: comm.clone(),
        })
    }

    /// How many steps an earlier run had finished, which are not run again.
    pub fn resumed_steps(&self) -> usize {
        self.job.steps.len() - self.schedule.items.len()
    }

    /// Runs the next step and writes its result, which may go on during the step after. Returns `None` when there is no
    /// next step.
    pub fn step(&mut self) -> Result<Option<StepReport>> {
        let index = self.notes.len();
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        } else if index == self.job.steps.len() {
            return Ok(None);
        }
        self.run(index).map(Some).map_err(|failure| {
            // After an error that all ranks share they can still communicate, so the previous step can be saved.
            if let Some(saving) = self.saving.take().filter(|_| failure.is_agreed()) {
                let _ = saving.wait();
            }
            self.output.keep(index > 0);
            self.failure.insert(self.job.blame(index, failure)).clone()
        })
    }

    fn run(&mut self, index: usize) -> Result<StepReport> {
        let (comm, entry, items) =
            (&self.comm, &self.job.steps[index], &self.schedule.items[index - self.resumed_steps()..]);
        let (item, next, result_specs) = (&items[0], items.get(1), items[0].step.result_specs());
        let main = &result_specs[0].slot;
        log::info!("step {}: {} -> {}", index + 1, entry.op, printable(&main.name));
        let mut report = StepReport {
            step: index + 1,
            op: entry.op,
            result: main.name.clone(),
            shape: main.dims.clone(),
            dtype: main.cell().to_string(),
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
        let tiles = item.step.run(comm, &self.results, &mut report, &loaded)?;
        let (attributes, can_wait, comm) =
            (report.attributes(), next.is_some_and(|next| next.overlaps), comm.clone());
        timed(&comm, &mut report, Phase::Write, || {
            let saved = if entry.is_saved { &result_specs[..] } else { &[] };
            self.save(index, saved, &tiles, attributes, can_wait)
        })?;
        self.results.extend(result_specs.iter().map(|spec| spec.slot.name.clone()).zip(tiles));
        self.results.retain(|name, _| self.schedule.last_use.get(&**name).is_some_and(|&last| last > index));
        Ok(report)
    }

    /// Writes a step's results, and records the step in the journal once they are on the disk. With `can_wait`, a large
    /// result is written in the background during the next step.
    fn save(
        &mut self,
        index: usize,
        result_specs: &[ResultSpec],
        tiles: &[Arc<OwnedTile>],
        attributes: Vec<(String, Attribute)>,
        can_wait: bool,
    ) -> Result<()> {
        let (comm, output) = (self.comm.clone(), self.output.clone());
        self.wait_for_saving()?;
        let is_large = result_specs.first().is_some_and(|main| main.bytes() > comm.limits().slab / 4);
        result_specs
            .iter()
            .zip(tiles)
            .skip(1)
            .try_for_each(|(spec, tile)| output.write(&spec.slot, &tile.borrow()))?;
        let write_main = |main: &ResultSpec| {
            let behind = (can_wait && is_large).then(|| output.write_behind(&main.slot, &tiles[0])).flatten();
            behind.map_or_else(|| output.write(&main.slot, &tiles[0].borrow()).map(|()| output.flush()), Ok)
        };
        let task = result_specs.first().map(write_main).transpose()?;
        let slots = Vec::from_iter(result_specs.iter().map(|spec| spec.slot.clone()));
        let data_key = comm.next_key();
        let journal_key = comm.next_key();
        self.notes.push(attributes.clone());
        let saving = progress::Background::start(async move {
            if let Some(task) = task {
                task.finish_async(&comm, data_key).await?;
            }
            let note = || {
                let results = slots.iter().map(|slot| output.written(slot)).collect::<Result<_>>()?;
                output.note(&Entry::Step(Finished { number: index + 1, results, attributes }))
            };
            output
                .flush_journal(if comm.rank() == 0 { note() } else { Ok(()) })
                .finish_async(&comm, journal_key)
                .await
        });
        // A small result is on the disk by the time that its step is reported.
        if is_large {
            self.saving = Some(saving)
        } else {
            saving.wait()?
        }
        Ok(())
    }

    fn wait_for_saving(&mut self) -> Result<()> {
        self.saving.take().map_or(Ok(()), progress::Background::wait)
    }

    /// Runs the steps that are left, and gives the output file its name, which it returns.
    pub fn finish(mut self) -> Result<PathBuf> {
        while self.step()?.is_some() {}
        self.output.keep(true);
        self.wait_for_saving()?;
        let saved = self.job.steps.iter().zip(&self.notes).filter(|(entry, _)| entry.is_saved);
        let notes = saved.map(|(entry, notes)| (entry.step.results().swap_remove(0), &notes[..]));
        let path = self.output.finish(notes, self.job.compression)?;
        if self.comm.rank() == 0 {
            Draft::all_of(&path).into_iter().for_each(retire);
        }
        Ok(path)
    }
}

/// Removes an output's abandoned drafts that have no finished step. With `warns`, it warns of the other abandoned ones.
fn clear_away(output: &std::path::Path, warns: bool) {
    for left in Checkpoint::all_of(output).into_iter().filter(|left| left.draft.status.is_over()) {
        if !left.has_worth() {
            left.draft.discard();
        } else if warns {
            let (folder, steps) = (left.draft.folder.display(), counted(left.finished.len(), "step"));
            log::warn!(
                "{folder} has {steps} of an earlier run, for --resume; it is removed when this run has finished"
            );
        }
    }
}

/// Removes a draft of an output that is now finished, or tells of it if that is not known to be safe.
fn retire(draft: Draft) {
    if draft.status == Status::Unknown {
        draft.mark_outdated();
        log::warn!(
            "{} stays, since its job may be running on another node; delete it if that job has ended",
            draft.folder.display()
        );
    } else {
        draft.discard();
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.notes.is_empty() {
            self.output.keep(true);
        }
    }
}

impl fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Run({} of {} steps done)", self.notes.len(), self.job.steps.len())
    }
}

impl Job {
    /// Checks the whole job against its files and this communicator, and reserves the output.
    /// Nothing is computed yet. Every rank must call it, with the same job.
    pub fn start(&self, comm: &Comm) -> Result<Run<'_>> {
        Run::start(self, comm)
    }

    /// Checks the job against its files and its output's folder, and says what it would do, without computing anything.
    ///
    /// With `ranks`, it is for so many ranks, each with a device like this rank's or as the job asks. The routing of an
    /// exchange is then taken to be even. Every rank must call it.
    pub fn forecast(&self, comm: &Comm, ranks: Option<usize>) -> Result<Forecast> {
        let mut target = Target::of(comm)?;
        if let Some(ranks) = ranks {
            target = target.imagined(self, comm, ranks).map_err(Error::agreed)?;
        }
        let (finished, _) = earlier_work(self, comm)?;
        let forecast = JobSchedule::new(self, comm, &target, &finished)?.forecast(self, &target);
        comm.on_first("try the output", || Output::probe(&self.destination()?)).map(|()| forecast)
    }

    /// Starts the job, runs every step and finishes it.
    pub fn run(&self, comm: &Comm) -> Result<Vec<StepReport>> {
        let mut run = self.start(comm)?;
        let reports = std::iter::from_fn(|| run.step().transpose()).collect::<Result<_>>()?;
        run.finish().map(|_| reports)
    }
}
