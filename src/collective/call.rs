//! A collective call on the caller's buffers, as data. A group can run it once, or prepare it.

use super::all_to_allv::{CALL, cut, set_up, set_up_in_place};
use super::all_to_allv_setup::Side;
use super::bound_schedule::BoundSchedule;
use super::broadcast::{ALL_GATHER, set_up_all_gather, set_up_barrier, set_up_broadcast};
use super::counted::CountedCall;
use super::parts::Parts;
use super::planned::PlanCall;
use super::reduce::Combine;
use super::send_recv::SendRecv;
use super::shuffle::Shuffle;
use super::sizes::Moves;
use crate::comm::Comm;
use crate::error::{Error, Result, error};
use crate::memory::{Region, Strided};
use crate::plan::Plan;
use crate::transport::Key;

/// A collective call with its arguments, as a group records it.
pub(crate) enum Call<'a> {
    Barrier,
    Broadcast {
        root: usize,
        data: Region<'a>,
    },
    AllToAllv {
        plan: Option<Plan>,
        sides: SendRecv<Side<'a>>,
        is_in_place: bool,
    },
    /// Elements have `size` bytes. Without `parts`, all ranks send as much.
    AllGather {
        size: usize,
        buffers: SendRecv<Region<'a>>,
        parts: Option<Parts>,
    },
    /// In place, on `root` or else on all ranks.
    Reduce {
        combine: Combine,
        root: Option<usize>,
        data: Region<'a>,
    },
    ReduceStrided {
        combine: Combine,
        root: Option<usize>,
        data: Strided<'a>,
    },
    /// `call` describes it to the other ranks.
    Shuffle {
        call: String,
        shuffle: Result<Shuffle<'a>>,
    },
    ReduceScatter {
        combine: Combine,
        buffers: SendRecv<Region<'a>>,
        parts: Parts,
    },
    /// Without `send`, it is in place.
    Plan {
        call: PlanCall,
        send: Option<Region<'a>>,
        recv: Region<'a>,
    },
    /// Only a prepared group can have it.
    Counted(CountedCall<'a>),
    /// Any call, whose arguments a layer above has found wrong.
    Refused(Error),
}

impl<'a> Call<'a> {
    /// Checks the call on all ranks, and binds an algorithm to the buffers. Data that `moves` now may travel with the
    /// vote, and the schedule then has only the rest of the work.
    pub async fn set_up(self, comm: &Comm, key: Key, moves: Moves) -> Result<BoundSchedule<'a>> {
        match self {
            Self::Barrier => set_up_barrier(comm, key).await,
            Self::Broadcast { root, data } => set_up_broadcast(comm, key, root, data, moves).await,
            Self::AllToAllv { plan, sides, is_in_place: true } => {
                set_up_in_place(comm, key, plan.as_ref(), &sides).await
            }
            Self::AllToAllv { plan, sides, is_in_place: false } => {
                let pieces = cut(comm, plan.as_ref(), &sides);
                set_up(comm, key, (CALL, moves), plan.as_ref(), &sides, pieces)
                    .await
                    .map(|(schedule, _)| schedule)
            }
            Self::AllGather { size, buffers, parts } => {
                set_up_all_gather(comm, key, ALL_GATHER, size, buffers, parts, moves).await
            }
            Self::Reduce { combine, root, data } => combine.set_up(comm, key, root, data, moves).await,
            Self::ReduceStrided { combine, root, data } => {
                combine.set_up_strided(comm, key, root, data, moves).await
            }
            Self::Shuffle { call, shuffle } => Shuffle::set_up(shuffle, &call, comm, key, moves).await,
            Self::ReduceScatter { combine, buffers, parts } => {
                combine.set_up_scatter(comm, key, buffers, &parts, moves).await
            }
            Self::Plan { call, send, recv } => call.set_up(comm, key, send, recv).await,
            Self::Counted(_) => {
                let refusal = error!(
                    Invalid,
                    "a call whose sizes are in device memory runs only in a group that has been prepared"
                );
                comm.confirm(key, "a call with sizes on the device", Err(refusal)).await
            }
            Self::Refused(refusal) => comm.confirm(key, "a refused call", Err(refusal)).await,
        }
    }

    /// Makes the call once.
    pub async fn run(self, comm: &Comm, key: Key) -> Result<()> {
        match self {
            Self::Barrier => comm.confirm(key, "barrier", Ok(())).await,
            other => other.set_up(comm, key, Moves::Now).await?.run_async(comm).await,
        }
    }
}
