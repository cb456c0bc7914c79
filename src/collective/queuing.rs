//! Collects what a stream does in a run of a group, while [`super::fusing`] prepares the same for the host.

use std::sync::Arc;

use super::counted::{CountedCall, FaultRecord};
use super::local_work::LocalWork;
use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::transport::{Action, Flags, ProgramBuilder, QueuedPhase, Script};

#[derive(Default)]
pub(super) struct Queuing<'a> {
    /// What comes before each phase.
    work: Vec<Vec<Action<'a>>>,
    pub phases: Vec<QueuedPhase<'a>>,
    /// The calls that are not fused. They follow the last phase, one after the other.
    tail: Script<'a>,
    /// One for each call whose sizes are on the device.
    pub faults: Vec<FaultRecord>,
    /// Why no stream can run the group.
    pub refusal: Option<Error>,
    flags: Option<Arc<Flags>>,
}

impl<'a> Queuing<'a> {
    fn flags(&mut self, comm: &Comm) -> Result<Arc<Flags>> {
        let flags = self.flags.take().map_or_else(|| Flags::new(comm.engine().setup()).map(Arc::new), Ok)?;
        Ok(self.flags.insert(flags).clone())
    }

    pub fn add_work(&mut self, phase: usize, work: &LocalWork<'a>) {
        self.work.resize_with(self.work.len().max(phase + 1), Vec::new);
        self.work[phase].extend(work.actions());
    }

    /// All ranks of `comm` must call it.
    pub fn add_counted(&mut self, comm: &Comm, call: CountedCall<'a>) -> Result<()> {
        let (script, fault) = call.set_up(comm, self.flags(comm).and_then(|flags| flags.guard()))?;
        self.tail.append(script);
        self.faults.push(fault);
        Ok(())
    }

    /// For ranks that IPC joins. A loan of nothing to the first of them moves no data, and so needs no host.
    pub fn add_barrier(&mut self, comm: &Comm) {
        let (first, others) =
            (vec![comm.member(0)], Vec::from_iter((1..comm.size()).map(|rank| comm.member(rank))));
        self.tail.actions.extend(match comm.rank() {
            0 => [Action::Borrow(others.clone()), Action::Release(others)],
            _ => [Action::Lend(first.clone()), Action::Reclaim(first)],
        });
    }

    /// `comm` is any of the group's communicators. The second result says whether MPI has anything to carry.
    pub fn finish(&mut self, comm: &Comm) -> Result<(ProgramBuilder<'a>, bool)> {
        let mut script = Script::default();
        let (mut work, mut phases) =
            (std::mem::take(&mut self.work).into_iter(), std::mem::take(&mut self.phases).into_iter());
        while work.len() + phases.len() > 0 {
            script.actions.extend(work.next().into_iter().flatten());
            phases.next().into_iter().for_each(|phase| script.add_phase(phase));
        }
        script.append(std::mem::take(&mut self.tail));
        let uses_mpi = !script.mpi_peers().is_empty();
        ProgramBuilder::new(comm.engine(), script, self.flags(comm)?).map(|builder| (builder, uses_mpi))
    }
}
