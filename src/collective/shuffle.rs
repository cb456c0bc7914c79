//! An all-to-all of strided arrays, like `MPI_Alltoallw`. Redistributions and halo exchanges are that.
//!
//! What a peer can copy as it lies is not packed, so on one node an element is often copied only once.

use super::bound_schedule::BoundSchedule;
use super::packed::Packed;
use super::pieces::Pieces;
use super::send_recv::SendRecv;
use super::sizes::Moves;
use crate::comm::Comm;
use crate::device::BoundCopies;
use crate::error::Result;
use crate::memory::{Region, Strided, StridedCopy};
use crate::transport::{Direction, Key, Route};

/// The most regions in a message that is not packed. Each is described to the peer.
const MOST_REGIONS: usize = 1024;
/// The fewest bytes in a row of such a message. Shorter rows waste most of the bus between GPUs.
const LEAST_WIDTH: usize = 256;

/// What a rank sends to or receives from one peer.
pub(crate) struct Share<'a> {
    pub peer: usize,
    /// None is empty. They pair off with the peer's, shape for shape.
    pub arrays: Vec<Strided<'a>>,
}

/// This rank's part of the call.
pub(crate) struct Shuffle<'a> {
    /// In order of rank. Each list is all on the host, or all on the device.
    pub shares: SendRecv<Vec<Share<'a>>>,
    /// Whether what is received may overwrite what is sent.
    pub is_in_place: bool,
}

/// Finds the regions that a transport is given for each share.
struct ShuffleBuilder<'c, 'a> {
    comm: &'c Comm,
    /// Whether a message may have several regions, as one of a fused group may.
    joins_pieces: bool,
    schedule: BoundSchedule<'a>,
}

impl<'a> ShuffleBuilder<'_, 'a> {
    /// The regions of a share, if it is better off without packing.
    fn as_it_lies(
        &self,
        direction: Direction,
        Share { peer, arrays }: &Share<'a>,
    ) -> Option<Vec<Region<'a>>> {
        let is_near = matches!(self.comm.route(*peer), Some(Route::Local | Route::Ipc));
        let most = if is_near && self.joins_pieces { MOST_REGIONS } else { 1 };
        let mut regions = Vec::new();
        for array in arrays {
            regions.extend(array.regions(most - regions.len())?);
        }
        let is_one_line = matches!(regions[..], [only] if only.is_contiguous());
        if !is_near {
            return is_one_line.then_some(regions);
        }
        // The receiver copies, which takes memory of the sender's that it can map.
        let can_be_mapped = regions[0].block().is_some() || regions[0].on_device();
        let is_wide = is_one_line || regions.iter().all(|region| region.width >= LEAST_WIDTH);
        (is_wide && (can_be_mapped || direction == Direction::Receive)).then_some(regions)
    }

    /// The pieces for `shares`. The copies into or out of buffers are appended to `copies`.
    fn pieces(
        &mut self,
        direction: Direction,
        shares: &[Share<'a>],
        must_pack: bool,
        copies: &mut Vec<StridedCopy<'a>>,
    ) -> Result<Pieces<'a>> {
        let mut pieces = Pieces::new();
        for share in shares {
            if let Some(regions) = self.as_it_lies(direction, share).filter(|_| !must_pack) {
                pieces.extend(regions.into_iter().map(|region| (share.peer, region)));
            } else {
                let packed = Packed::new(self.comm.device(), &share.arrays)?;
                copies.extend(if direction == Direction::Send {
                    packed.packing()
                } else {
                    packed.unpacking()
                });
                pieces.push((share.peer, packed.region));
                self.schedule.memory.push(packed.memory);
            }
        }
        Ok(pieces)
    }

    /// Takes what this rank sends to itself out of `shares`, as plain copies, unless the transport does that better.
    fn take_own(&self, shares: &mut SendRecv<Vec<Share<'a>>>) -> Vec<StridedCopy<'a>> {
        let find = |shares: &[Share<'_>]| shares.iter().position(|share| share.peer == self.comm.rank());
        let Some((sent, received)) = find(&shares.send).zip(find(&shares.recv)) else { return Vec::new() };
        let (source, target) = (&shares.send[sent], &shares.recv[received]);
        let is_on_device = source.arrays[0].on_device();
        // Ranks that share a GPU would take turns on it, but their leader copies all messages in one launch.
        let is_for_leader = is_on_device
            && !self.comm.team().is_empty()
            && self.as_it_lies(Direction::Send, source).is_some()
            && self.as_it_lies(Direction::Receive, target).is_some();
        if is_for_leader || is_on_device != target.arrays[0].on_device() {
            return Vec::new();
        }
        let pairs = shares.send.remove(sent).arrays.into_iter().zip(shares.recv.remove(received).arrays);
        pairs.map(|(from, to)| StridedCopy { from, to }).collect()
    }
}

impl<'a> Shuffle<'a> {
    fn schedule(self, comm: &Comm, key: Key, moves: Moves) -> Result<BoundSchedule<'a>> {
        let Self { mut shares, is_in_place } = self;
        // With NCCL, a group does not fuse a collective call.
        let joins_pieces = moves == Moves::Later && !comm.routes().contains(&Route::Nccl);
        let mut builder = ShuffleBuilder { comm, joins_pieces, schedule: BoundSchedule::new(key) };
        let (mut before, mut after) =
            (Vec::new(), if is_in_place { Vec::new() } else { builder.take_own(&mut shares) });
        let send = builder.pieces(Direction::Send, &shares.send, is_in_place, &mut before)?;
        let recv = builder.pieces(Direction::Receive, &shares.recv, false, &mut after)?;

        let mut schedule = builder.schedule;
        schedule.joins_pieces = joins_pieces;
        schedule.after.copy_strided(BoundCopies::new(comm.device(), before)?);
        schedule.add_phase(SendRecv { send, recv });
        schedule.after.copy_strided(BoundCopies::new(comm.device(), after)?);
        Ok(schedule)
    }

    /// Checks the call on all ranks. `call` must state all that the shapes of the shares follow from.
    pub(super) async fn set_up(
        shuffle: Result<Self>,
        call: &str,
        comm: &Comm,
        key: Key,
        moves: Moves,
    ) -> Result<BoundSchedule<'a>> {
        comm.confirm(key, call, shuffle.and_then(|shuffle| shuffle.schedule(comm, key, moves))).await
    }

    /// Makes the call once, and blocks. Every rank must call it, and if `shuffle` is an error on one it fails on all.
    pub fn run(shuffle: Result<Self>, call: &str, comm: &Comm) -> Result<()> {
        let _alone = comm.exclude_other_threads(call)?;
        crate::progress::block_on(Self::set_up(shuffle, call, comm, comm.next_key(), Moves::Now))?.run(comm)
    }
}
