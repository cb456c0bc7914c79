//! What every kind of step provides.

use std::fmt;
use std::time::Instant;

use super::plan::PlanFile;
use super::report::StepReport;
use super::source::{Promise, Promises, Results, Source};
use crate::comm::Comm;
use crate::error::Result;
use crate::matrix::OwnedTile;

/// A step as the job states it.
pub(super) trait Step: fmt::Debug + Send + Sync {
    fn sources(&self) -> Vec<&Source>;

    fn plan(&self) -> Option<&PlanFile> {
        None
    }

    /// The names of its results, the main one first.
    fn results(&self) -> Vec<String>;

    /// Checks all that can be checked before any step has run. Every rank must call it.
    fn prepare(&self, comm: &Comm, earlier: &Promises) -> Result<Box<dyn Prepared>>;
}

/// A step whose sources have been found and fit together.
pub(super) trait Prepared {
    /// Its results, in the order of [`Step::results`].
    fn promises(&self) -> Vec<Promise>;

    /// The device memory that a rank needs at least, besides the results of earlier steps.
    fn memory(&self) -> usize;

    /// Reads, computes and verifies. Every rank must call it.
    fn run(&self, comm: &Comm, results: &Results, report: &mut StepReport) -> Result<Vec<OwnedTile>>;
}

/// Does `work`, and adds the time until all ranks have done it to `seconds`.
pub(super) fn timed<T>(comm: &Comm, seconds: &mut f64, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let outcome = work()?;
    comm.barrier()?;
    *seconds += start.elapsed().as_secs_f64();
    Ok(outcome)
}

/// A sum of sizes that may be absurd.
pub(super) fn total(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}
