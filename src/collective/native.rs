//! Leaves a blocking collective call to NCCL or MPI where their algorithms are better.
//!
//! An operation of a group is never delegated: MPI needs all ranks to start their calls in the same order, and the
//! votes of a group's operations can end in any order.

use super::bound_schedule::BoundSchedule;
use super::send_recv::SendRecv;
use crate::comm::{Agreement, Comm};
use crate::error::Result;
use crate::memory::Region;
use crate::progress;
use crate::transport::{Key, Native};

/// Below this size, MPI's trees beat a transfer for each peer.
const SMALL: usize = 128 << 10;
// How well a rank's buffers suit the libraries. The minimum over all ranks decides.
const UNSUITED: u64 = 0;
const ANYWHERE: u64 = 1;
const ON_DEVICES: u64 = 2;

/// A blocking call, as NCCL or MPI would be given it.
pub(super) struct Delegable<'t, 'a> {
    /// It states the sizes.
    pub call: &'t str,
    pub native: Native,
    /// `None` if this rank's arguments are wrong, or are not laid out as the libraries need them.
    pub buffers: Option<SendRecv<Region<'a>>>,
    /// Whether the data is small enough to travel with the vote. It must follow from `call` alone.
    pub is_tiny: bool,
}

impl Delegable<'_, '_> {
    /// Makes the call by NCCL or MPI, or by the schedule of Rankweave's own algorithm, whose `set_up` also explains what is
    /// wrong with the arguments. No other thread may be in a call on `comm`.
    pub fn run<'a>(
        self,
        comm: &Comm,
        key: Key,
        set_up: impl Future<Output = Result<BoundSchedule<'a>>>,
    ) -> Result<()> {
        if !self.is_tiny {
            return if delegate(comm, key, self)? { Ok(()) } else { progress::block_on(set_up)?.run(comm) };
        }
        let mut schedule = progress::block_on(set_up)?;
        // Within a node, the direct copies of tiny data beat any library.
        let is_delegated = !schedule.phases.is_empty() && !comm.is_all_ipc() && delegate(comm, key, self)?;
        if is_delegated { Ok(()) } else { schedule.run(comm) }
    }
}

/// Returns true, on all ranks, if NCCL or MPI has made the call.
fn delegate(
    comm: &Comm,
    key: Key,
    Delegable { call, native, buffers, .. }: Delegable<'_, '_>,
) -> Result<bool> {
    let is_reduce = matches!(native, Native::Reduce(..));
    // Within a node, only a reduction takes more than one step of direct copies.
    // MPI and NCCL each lack some of the types of under four bytes.
    let is_narrow =
        matches!(native, Native::Reduce(fold, _) | Native::ReduceScatter(fold) if fold.size() < 4);
    if comm.size() == 1 || comm.is_all_ipc() && !is_reduce || is_narrow {
        return Ok(false);
    }
    let suits = |buffer: &Region<'_>| {
        buffer.is_contiguous() && !buffer.is_empty() && comm.device().check_owns(*buffer).is_ok()
    };
    let buffers = buffers.filter(|buffers| suits(&buffers.send) && suits(&buffers.recv));
    let least = buffers.map_or(UNSUITED, |buffers| {
        if buffers.send.on_device() && buffers.recv.on_device() { ON_DEVICES } else { ANYWHERE }
    });
    let least =
        progress::block_on(comm.vote(key, call, Ok(Agreement { min: least, ..Agreement::default() })))?.min;
    let Some(SendRecv { send, recv }) = buffers.filter(|_| least != UNSUITED) else { return Ok(false) };
    let (len, slab) = (send.len().max(recv.len()), comm.limits().slab.next_multiple_of(8));
    let by_mpi = |send, recv| {
        comm.or_poison(progress::block_on(comm.mpi().collect(comm.engine(), native, send, recv)))
    };
    if least == ON_DEVICES
        && let Some(nccl) = comm.nccl_comm()?
    {
        return progress::block_on(nccl.collect(key, native, send, recv));
    } else if least == ON_DEVICES && comm.is_all_ipc() {
        return Ok(false);
    } else if len < SMALL.min(slab) {
        by_mpi(send, recv)?;
    } else if is_reduce && least == ANYWHERE && !(comm.device().is_cpu() && comm.is_all_ipc()) {
        (0..len)
            .step_by(slab)
            .map(|start| send.bytes(start..len.min(start + slab)))
            .try_for_each(|part| by_mpi(part, part))?;
    } else {
        return Ok(false);
    }
    Ok(true)
}
