//! The runs of a prepared group that streams make.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::counted::FaultRecord;
use crate::comm::{Comm, Edge, neighbour_vote};
use crate::device::Stream;
use crate::error::{Error, Result, ensure};
use crate::progress;
use crate::transport::{Key, Members, Program, Tag, UniqueId};

/// Dropping it waits for the runs that the host knows of. The fields drop in this order: the work before its memory.
#[derive(Default)]
pub(crate) struct QueuedRuns<'a> {
    /// `None` if the group has nothing to do, or no stream can run it.
    pub(super) bound: Option<Bound<'a>>,
    /// Why the group cannot be enqueued. It is the same on all its ranks.
    pub(super) refusal: Option<Error>,
    pub(super) faults: Vec<FaultRecord>,
    /// Present if the group has sizes on the device. All its runs are then made by streams, and the plain ones by this.
    pub(super) own_stream: Option<Stream>,
    /// A fault that has been reported, with the number that stood for the runs then.
    reported: Option<(Error, u64)>,
    /// Whether there has been such a run.
    pub is_used: bool,
}

pub(super) struct Bound<'a> {
    pub program: Program<'a>,
    /// Any of the group's communicators.
    pub comm: Comm,
    pub group_id: u64,
}

/// What the ranks that NCCL joins agree on, before the first run.
#[derive(Serialize, Deserialize)]
struct NcclRanks {
    ranks: BTreeSet<usize>,
    is_capturing: bool,
    /// Why MPI cannot stand in for NCCL.
    no_thread: Option<Error>,
}

impl Bound<'_> {
    /// Waits for the other ranks that NCCL joins to this one, and opens a communicator with them. The inner error is the
    /// same on all, and has changed nothing.
    fn start_nccl(&mut self, is_capturing: bool) -> Result<Result<()>> {
        let Self { program, comm, group_id } = self;
        let (engine, key) = (comm.engine(), Key { context: *group_id, tag: Tag::Preparing });
        let edge = |peer| Edge { engine, peer, key, task: "enqueue a prepared group" };
        let (edges, me) = (Vec::from_iter(program.nccl_peers().into_iter().map(edge)), engine.setup().rank);
        if edges.is_empty() {
            return Ok(Ok(()));
        }
        let own =
            NcclRanks { ranks: [me].into(), is_capturing, no_thread: engine.allows_progress_thread().err() };
        let NcclRanks { ranks, is_capturing, no_thread } =
            neighbour_vote(&edges, me as u64, own, |all, other| {
                all.ranks.extend(other.ranks);
                all.is_capturing |= other.is_capturing;
                all.no_thread = all.no_thread.take().or(other.no_thread);
            })?;
        // NCCL does not promise that it can start during a capture.
        if is_capturing {
            const WHY: &str = "NCCL cannot start during a capture, so MPI has to carry a group that was not enqueued before";
            log::warn!("{WHY}");
            return Ok(no_thread.map_or(Ok(()), |cause| Err(cause.within(WHY))));
        }
        let own = ranks.range(..me).count();
        let id = (own == 0).then(|| UniqueId::new(comm.topology().backend())).transpose()?;
        let id = neighbour_vote(&edges, me as u64, id, |id, other| *id = id.or(other))?.unwrap_or_default();
        program.open_nccl(id, Members { ranks: ranks.into_iter().collect(), own }, comm.watchdog()).map(Ok)
    }

    /// # Safety
    /// As for [`Program::enqueue`].
    unsafe fn enqueue(&mut self, stream: &mut Stream) -> Result<()> {
        let device = self.comm.device().clone();
        ensure!(stream.device().key() == device.key(), "the stream is not one of {}", device.label());
        self.comm.engine().check_usable()?;
        let is_capturing = stream.is_capturing()?;
        if !self.program.is_lowered() {
            let engine = self.comm.engine().clone();
            device.despite_captures(|| {
                // The peers cannot know of these failures.
                self.start_nccl(is_capturing).map_err(|failure| engine.fail(failure))??;
                self.program.lower().map_err(|failure| engine.fail(failure))
            })?;
        }
        // SAFETY: passed on to the caller.
        unsafe { self.program.enqueue(stream, is_capturing) }
    }
}

impl QueuedRuns<'_> {
    pub fn can_be_enqueued(&self) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)
    }

    /// # Safety
    /// As for [`Program::enqueue`].
    pub unsafe fn enqueue(&mut self, stream: &mut Stream) -> Result<()> {
        self.can_be_enqueued()?;
        let Some(bound) = &mut self.bound else { return Ok(()) };
        bound.program.failure().map_or(Ok(()), Err)?;
        self.is_used = true;
        // SAFETY: passed on to the caller.
        unsafe { bound.enqueue(stream) }
    }

    /// Starts a plain run if only a stream can make it, and says whether it has. Otherwise it waits for the enqueued runs.
    ///
    /// # Safety
    /// The memory must be left alone until [`look`](Self::look) has an outcome.
    pub unsafe fn start_plain_run(&mut self) -> Result<bool> {
        let (Some(bound), Some(stream)) = (&mut self.bound, &mut self.own_stream) else {
            return self.poll().unwrap_or_else(|| progress::wait_for(|| self.poll())).map(|()| false);
        };
        self.is_used = true;
        // SAFETY: passed on to the caller.
        unsafe { bound.enqueue(stream) }.map(|()| true)
    }

    /// Whether a plain run concerns it.
    #[inline]
    pub fn is_involved(&self) -> bool {
        self.is_used || self.own_stream.is_some()
    }

    /// Once all runs that the host knows of have ended: their failure, after which there can be no more.
    pub fn poll(&self) -> Option<Result<()>> {
        self.bound.as_ref().map_or(Some(Ok(())), |bound| Some(bound.program.poll()?.map(drop)))
    }

    /// The first fault in the sizes since the last that was reported. It is repeated until there has been another run.
    pub fn fault(&mut self) -> Result<()> {
        let bound = self.bound.as_ref().filter(|_| !self.faults.is_empty());
        let Some(Ok(runs)) = bound.and_then(|bound| bound.program.poll()) else { return Ok(()) };
        let found = self.faults.iter().map(FaultRecord::take).fold(None, Option::or);
        let earlier = self.reported.take().filter(|&(_, then)| then == runs);
        self.reported = found.map(|fault| (fault, runs)).or(earlier);
        self.reported.as_ref().map_or(Ok(()), |(fault, _)| Err(fault.clone()))
    }
}
