//! What a job notes in its output's journal, so that it can go on later. `docs/failures.md` describes the format.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Job;
use crate::error::{Result, counted, ensure, error};
use crate::io::{Attribute, Draft, Status, Written};

const FORMAT: u32 = 1;
/// The ranks of a job that has just been killed may take this long to go.
const LINGERING: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Entry {
    Format(u32),
    Job(Identity),
    Step(Finished),
}

/// What must not change between a run and its resumption.
#[derive(Serialize, Deserialize)]
pub(super) struct Identity {
    /// The fingerprint of each step, which leaves out the keys that only tune how it runs.
    steps: Vec<String>,
    /// The name and stamp of each file that the steps may read, in the order in which they do.
    files: Vec<(String, Option<Stamp>)>,
}

/// A file's length, and the seconds and nanoseconds of its last change.
type Stamp = (u64, i64, i64);

/// A step whose results are on the disk.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Finished {
    /// The step's number, from 1.
    pub number: usize,
    pub results: Vec<Written>,
    pub attributes: Vec<(String, Attribute)>,
}

impl Identity {
    pub fn of(job: &Job) -> Self {
        let stamp =
            |path: &Path| path.metadata().ok().map(|found| (found.len(), found.mtime(), found.mtime_nsec()));
        let files =
            job.data_files().into_iter().map(|path| (path.display().to_string(), stamp(&path))).collect();
        Self { steps: job.steps.iter().map(|entry| entry.fingerprint.clone()).collect(), files }
    }

    fn change_since(&self, earlier: &Self) -> Option<String> {
        if let Some(index) = self.steps.iter().zip(&earlier.steps).position(|(now, then)| now != then) {
            return Some(format!("step {} of the job has changed", index + 1));
        } else if self.steps.len() != earlier.steps.len() {
            return Some(format!("the job has changed: it had {}", counted(earlier.steps.len(), "step")));
        }
        // Only the stamps are compared: the names depend on the working directory, and the fingerprints cover them.
        let (now, then) = (self.distinct_files(), earlier.distinct_files());
        match now.iter().zip(&then).find(|((_, now), (_, then))| now != then) {
            Some(((name, _), _)) => Some(format!("the input {name} has changed")),
            None => (now.len() != then.len()).then(|| "an input has changed".into()),
        }
    }

    /// The files that exist, each under the first of its names.
    fn distinct_files(&self) -> Vec<(&str, Stamp)> {
        let (found, mut seen) =
            (self.files.iter().filter_map(|(name, stamp)| Some((&**name, (*stamp)?))), BTreeSet::new());
        found.filter(|(_, stamp)| seen.insert(*stamp)).collect()
    }

    /// What a journal starts with.
    pub fn entries(self) -> [Entry; 2] {
        [Entry::Format(FORMAT), Entry::Job(self)]
    }
}

/// A draft that an earlier run has left.
pub(super) struct Checkpoint {
    pub draft: Draft,
    pub finished: Vec<Finished>,
    format: Option<u32>,
    identity: Option<Identity>,
}

impl Checkpoint {
    pub fn all_of(output: &Path) -> Vec<Self> {
        let read = |draft: Draft| {
            let mut checkpoint = Self { finished: Vec::new(), format: None, identity: None, draft };
            for entry in checkpoint.draft.entries() {
                match entry {
                    Entry::Format(format) => checkpoint.format = Some(format),
                    Entry::Job(identity) => checkpoint.identity = Some(identity),
                    // A step that has run again, for a result that is not saved, outdates those after it.
                    Entry::Step(step) if (1..=checkpoint.finished.len() + 1).contains(&step.number) => {
                        checkpoint.finished.truncate(step.number - 1);
                        checkpoint.finished.push(step)
                    }
                    Entry::Step(_) => {}
                }
            }
            checkpoint
        };
        Draft::all_of(output).into_iter().map(read).collect()
    }

    /// Whether it may hold finished steps that a run could resume from.
    pub fn has_worth(&self) -> bool {
        let is_later = self.format.is_some_and(|format| format > FORMAT);
        (is_later || !self.finished.is_empty()) && Draft::file_in(&self.draft.folder).exists()
    }

    /// The checkpoint of this job that has got furthest. It is an error if there are only checkpoints that it cannot
    /// use.
    pub fn to_resume(output: &Path, identity: &Identity) -> Result<Option<Self>> {
        let started = Instant::now();
        let mut all = loop {
            let all = Vec::from_iter(Self::all_of(output).into_iter().filter(Self::has_worth));
            if all.iter().all(|one| one.draft.status != Status::Running) || started.elapsed() > LINGERING {
                break all;
            }
            std::thread::sleep(LINGERING / 30);
        };
        // An outdated draft is there only because it was not safe to remove, so it is no reason to refuse.
        all.retain(|one| one.check(identity).is_ok() || !one.draft.is_outdated());
        // Among equals it prefers a draft that was left, which can be taken over without a copy.
        all.sort_by_cached_key(|one| {
            (one.check(identity).is_ok(), one.finished.len(), one.draft.status == Status::Left)
        });
        let Some(best) = all.pop() else { return Ok(None) };
        let refusal = |why| {
            error!(
                Invalid,
                "cannot resume from {}: {why}; without --resume the job starts afresh",
                best.draft.folder.display()
            )
        };
        best.check(identity).map_err(refusal)?;
        Ok(Some(best))
    }

    fn check(&self, identity: &Identity) -> Result<()> {
        ensure!(self.draft.status != Status::Running, "a job that is still running has it");
        ensure!(self.format == Some(FORMAT), "a later version of Rankweave wrote it");
        let earlier = self.identity.as_ref().ok_or_else(|| error!(Invalid, "its journal is damaged"))?;
        identity.change_since(earlier).map_or(Ok(()), |change| Err(error!(Invalid, "{change}")))
    }
}
