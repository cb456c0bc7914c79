//! What every kind of step provides.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::earlier::{ResultSpec, ResultSpecs, Results};
use super::footprint::Footprint;
use super::plan::PlanFile;
use super::report::StepReport;
use super::source::Source;
use crate::array::OwnedTile;
use crate::comm::Comm;
use crate::error::Result;
use crate::linalg::{GemmSchedule, Machine};

/// A step as the job states it.
pub(super) trait Step: fmt::Debug + Send + Sync {
    fn sources(&self) -> Vec<&Source>;

    fn plan(&self) -> Option<&PlanFile> {
        None
    }

    /// The names of its results, the main one first.
    fn results(&self) -> Vec<String>;

    /// Checks all that can be checked before any step has run. Every rank must call it.
    fn prepare(&self, setting: &Setting<'_>) -> Result<Box<dyn Prepared>>;
}

/// What a step is prepared for.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub comm: &'a Comm,
    /// The ranks to plan for. In a forecast they may differ from the communicator's, and the step is then never run.
    pub machine: &'a Machine,
    pub earlier: &'a ResultSpecs,
    /// The device memory that the earlier results leave a rank.
    pub available: usize,
    pub is_used_later: bool,
}

/// A step whose sources have been found and fit together.
pub(super) trait Prepared {
    /// Its results, in the order of [`Step::results`].
    fn result_specs(&self) -> Vec<ResultSpec>;

    /// The memory that a rank needs, besides the results of earlier steps and a slab of a file.
    fn memory(&self) -> Footprint;

    /// The bytes that its ranks send each other at most.
    fn bytes_sent(&self) -> u64;

    /// Its schedule, if it is a product.
    fn gemm_schedule(&self) -> Option<GemmSchedule> {
        None
    }

    /// The part of its memory that [`load_ahead`](Self::load_ahead) allocates. `None` unless the step computes, so that
    /// files can be read and written meanwhile.
    fn loads(&self) -> Option<Footprint> {
        None
    }

    /// Starts to load its inputs while an earlier step computes. Every rank must call it.
    fn load_ahead(&self, _: &Comm) -> Result<()> {
        Ok(())
    }

    /// Reads, computes and verifies. If it [`loads`](Self::loads), it calls `loaded` after the reading.
    /// Every rank must call it.
    fn run(
        &self,
        comm: &Comm,
        results: &Results,
        report: &mut StepReport,
        loaded: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<Arc<OwnedTile>>>;
}

/// A part of a step that the report times.
#[derive(Clone, Copy, Debug)]
pub(super) enum Phase {
    Read,
    Compute,
    Verify,
    Write,
}

/// Does `work`, and adds the time until all ranks have done it to the report.
pub(super) fn timed<T>(
    comm: &Comm,
    report: &mut StepReport,
    phase: Phase,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (start, step) = (Instant::now(), report.step);
    let outcome = work()?;
    comm.barrier()?;
    let seconds = match phase {
        Phase::Read => &mut report.read_seconds,
        Phase::Compute => &mut report.compute_seconds,
        Phase::Verify => &mut report.verify_seconds,
        Phase::Write => &mut report.write_seconds,
    };
    *seconds += start.elapsed().as_secs_f64();
    comm.monitor().span("job", start, || format!("step {step}: {phase:?}").to_lowercase());
    Ok(outcome)
}
