//! Collective calls whose sizes are in device memory, and change from run to run. The host never learns them, unless MPI
//! has to carry some of the data. So they exist only as [`Script`]s, for streams to run.
//!
//! In each run every rank gathers all ranks' counts or expert numbers, its *lists*. From those it works out where every row
//! goes, and whether all buffers have room. So all ranks find the same fault, and none needs to tell another.
//!
//! | File | Its job |
//! |---|---|
//! | `site` | What the kernels know of all ranks |
//! | `sharing` | Maps the ranks' buffers, and puts the kernels between the waits |
//! | `fault` | How a kernel reports wrong sizes to its host |
//! | `all_to_allv` | all_to_allv |
//! | `experts`, `expert_kernels` | Dispatch and combine |
//! | `sort` | The stable sort that those use, and `route_rows` too |

mod all_to_allv;
mod expert_kernels;
mod experts;
mod fault;
mod sharing;
mod site;
mod sort;

pub(crate) use all_to_allv::CountedAllToAllv;
pub use experts::ExpertLayer;
pub(crate) use experts::{CombineCall, DispatchCall};
pub(crate) use fault::FaultRecord;
pub(crate) use sort::{Numbers, SortedRows};

use crate::comm::Comm;
use crate::error::Result;
use crate::transport::Script;

pub(crate) enum CountedCall<'a> {
    AllToAllv(CountedAllToAllv<'a>),
    Dispatch(DispatchCall<'a>),
    Combine(CombineCall<'a>),
}

impl<'a> CountedCall<'a> {
    /// Checks the call on all ranks, and binds kernels to the buffers. `guard` is the address of a word that stops them.
    pub fn set_up(self, comm: &Comm, guard: Result<usize>) -> Result<(Script<'a>, FaultRecord)> {
        match self {
            Self::AllToAllv(call) => call.set_up(comm, guard),
            Self::Dispatch(call) => call.set_up(comm, guard),
            Self::Combine(call) => call.set_up(comm, guard),
        }
    }
}
