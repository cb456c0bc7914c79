//! Broadcast, all_gather and the barrier.

use super::bound_schedule::BoundSchedule;
use super::native::Delegable;
use super::parts::Parts;
use super::pieces::Pieces;
use super::send_recv::SendRecv;
use super::shortcut::{call_blocking, exchange_directly};
use super::sizes::{DATA_STAYS, MOST_IN_VOTE, Moves, SizedCall, is_on_host};
use crate::comm::{Agreement, Comm};
use crate::device::{View, ViewMut};
use crate::element::Element;
use crate::error::Result;
use crate::memory::{Region, bytes_of, fill_from};
use crate::progress;
use crate::transport::{Key, Native, Route, Signature};

pub(super) const ALL_GATHER: &str = "all_gather";

/// The ranks that take part in a broadcast.
pub(crate) struct BroadcastGroup<'a> {
    pub ranks: &'a [usize],
    /// The index of this rank in `ranks`.
    pub own: usize,
    /// The index in `ranks` of the one that has the data.
    pub root: usize,
}

/// This rank's place in the tree of a broadcast.
///
/// Within a node all read from the root at once. Otherwise the data goes down a binomial tree.
struct Tree {
    /// `None` on the root.
    parent: Option<usize>,
    children: Vec<usize>,
    /// The steps from the root to this rank.
    depth: usize,
    /// The steps from the root to the farthest rank.
    height: usize,
}

impl Tree {
    fn new(BroadcastGroup { ranks, own, root }: BroadcastGroup<'_>, is_flat: bool) -> Self {
        // Ranks are numbered from the root here.
        let size = ranks.len();
        let (me, rank_of) = ((own + size - root) % size, |number: usize| ranks[(number + root) % size]);
        if is_flat {
            let children = if me == 0 { (1..size).map(rank_of).collect() } else { Vec::new() };
            return Self { parent: (me > 0).then(|| rank_of(0)), children, depth: me.min(1), height: 1 };
        }
        // The parent clears this rank's lowest set bit, and each child sets one bit below it.
        let levels = (me | size.next_power_of_two()).trailing_zeros();
        let children = (0..levels).rev().map(|level| me + (1 << level)).filter(|&child| child < size);
        Self {
            parent: (me > 0).then(|| rank_of(me & (me - 1))),
            children: children.map(rank_of).collect(),
            depth: me.count_ones() as usize,
            height: size.ilog2() as usize,
        }
    }
}

/// Copies `data` from the root to the other ranks of `group`, which have already agreed on the root and the size.
pub(crate) async fn broadcast(
    comm: &Comm,
    key: Key,
    group: BroadcastGroup<'_>,
    data: Region<'_>,
) -> Result<()> {
    if data.is_empty() || group.ranks.len() == 1 {
        return Ok(());
    }
    let is_flat = group.ranks.iter().all(|&rank| matches!(comm.route(rank), Some(Route::Local | Route::Ipc)));
    let Tree { parent, children, .. } = Tree::new(group, is_flat);
    if let Some(parent) = parent {
        comm.engine().transfer(&[comm.receiving(parent, key, data)]).await?;
    }
    let sends: Vec<_> = children.into_iter().map(|child| comm.sending(child, key, data)).collect();
    comm.engine().transfer(&sends).await
}

fn broadcast_call(root: usize, data: Region<'_>) -> String {
    format!("broadcast({} bytes from rank {root})", data.len())
}

/// Checks a broadcast on all ranks, and gives it a phase for each level of its tree, or none if the data has travelled
/// with the vote.
pub(super) async fn set_up_broadcast<'a>(
    comm: &Comm,
    key: Key,
    root: usize,
    data: Region<'a>,
    moves: Moves,
) -> Result<BoundSchedule<'a>> {
    let is_in_vote = moves == Moves::Now && data.len() <= MOST_IN_VOTE && is_on_host(&data);
    let own = comm.check_rank("root", root).and(comm.device().check_owns(data)).map(|()| Agreement {
        flags: if is_in_vote { 0 } else { DATA_STAYS },
        // SAFETY, here and below: the call has borrowed the data, and it is host memory.
        message_to_all: (is_in_vote && comm.rank() == root).then(|| unsafe { bytes_of(data) }),
        ..Agreement::default()
    });
    let agreement = comm.vote(key, &broadcast_call(root, data), own).await?;
    if let (0, [(_, bytes)]) = (agreement.flags, &agreement.messages[..]) {
        if comm.rank() != root {
            unsafe { fill_from(data, bytes) };
        }
        return Ok(BoundSchedule::new(key));
    }
    let group = BroadcastGroup { ranks: &Vec::from_iter(0..comm.size()), own: comm.rank(), root };
    let Tree { parent, mut children, depth, height } = Tree::new(group, comm.is_all_ipc());
    children.sort_unstable();
    let mut schedule = BoundSchedule::new(key);
    for level in 0..height {
        let send = children.iter().filter(|_| level == depth).map(|&child| (child, data)).collect();
        let recv = parent.iter().filter(|_| level + 1 == depth).map(|&parent| (parent, data)).collect();
        schedule.add_phase(SendRecv { send, recv });
    }
    Ok(schedule)
}

/// The pieces of a broadcast in which all read from the root.
fn broadcast_pieces<'a>(comm: &Comm, root: usize, data: Region<'a>) -> Result<SendRecv<Pieces<'a>>> {
    comm.check_rank("root", root)?;
    let others = (0..comm.size()).filter(|&peer| peer != root);
    Ok(match comm.rank() == root {
        true => SendRecv { send: others.map(|peer| (peer, data)).collect(), recv: Vec::new() },
        false => SendRecv { send: Vec::new(), recv: vec![(root, data)] },
    })
}

/// The pieces of an all_gather. Without `parts`, those of `recv` are all as long as `send`. Elements have `size` bytes.
fn gather_pieces<'a>(
    comm: &Comm,
    size: usize,
    SendRecv { send, recv }: SendRecv<Region<'a>>,
    parts: Option<&Parts>,
) -> Result<SendRecv<Pieces<'a>>> {
    let parts = parts.cloned().unwrap_or_else(|| Parts::counts(&vec![send.len() / size; comm.size()]));
    let recv = parts.check_apart().and_then(|()| parts.cut(recv, size, comm.size(), "receive"))?;
    Ok(SendRecv { send: (0..comm.size()).map(|peer| (peer, send)).collect(), recv })
}

/// Checks on all ranks that `buffers.send` fits its part of every rank's `buffers.recv`.
pub(super) async fn set_up_all_gather<'a>(
    comm: &Comm,
    key: Key,
    call: &str,
    size: usize,
    buffers: SendRecv<Region<'a>>,
    parts: Option<Parts>,
    moves: Moves,
) -> Result<BoundSchedule<'a>> {
    let schedule =
        gather_pieces(comm, size, buffers, parts.as_ref()).map(|pieces| BoundSchedule::direct(key, pieces));
    let text = &format!("{call}({size}-byte elements)");
    BoundSchedule::checked(schedule, comm, key, SizedCall { name: ALL_GATHER, text, unit: size, moves }).await
}

/// Checks a barrier on all ranks. In its phase k, each rank passes a byte to the one 2^k above it.
pub(super) async fn set_up_barrier<'a>(comm: &Comm, key: Key) -> Result<BoundSchedule<'a>> {
    let (me, size, mut schedule) = (comm.rank(), comm.size(), BoundSchedule::new(key));
    let inbox = comm.confirm(key, "barrier", schedule.allocate(comm, false, 1)).await?;
    for distance in (0..usize::BITS).map(|round| 1 << round).take_while(|&distance| distance < size) {
        let send = vec![((me + distance) % size, Region::of(&[0]))];
        schedule.add_phase(SendRecv { send, recv: vec![((me + size - distance) % size, inbox)] });
    }
    Ok(schedule)
}

impl Comm {
    /// Copies `data` from `root` to all other ranks. Every rank must call it, with as many elements.
    pub fn broadcast<'a, T: Element>(&self, root: usize, data: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let data = data.into().region();
        let general = |key| {
            let (call, is_tiny) = (&broadcast_call(root, data), data.len() <= MOST_IN_VOTE);
            let buffers = (root < self.size()).then_some(SendRecv { send: data, recv: data });
            let set_up = set_up_broadcast(self, key, root, data, Moves::Now);
            Delegable { call, native: Native::Broadcast(root), buffers, is_tiny }.run(self, key, set_up)
        };
        let signature = Signature::Broadcast { root };
        call_blocking(
            self,
            "broadcast",
            |shm, key| exchange_directly(self, shm, key, signature, broadcast_pieces(self, root, data)),
            general,
        )
    }

    /// Lays every rank's `send`, all of one length, end to end in `recv` on all ranks.
    pub fn all_gather<'a, T: Element>(
        &self,
        send: impl Into<View<'a, T>>,
        recv: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let buffers @ SendRecv { send, recv } =
            SendRecv { send: send.into().region(), recv: recv.into().region() };
        let (unit, total) = (size_of::<T>(), send.len() * self.size());
        let general = |key| {
            let (call, is_tiny) = (&format!("{ALL_GATHER}({} bytes)", send.len()), total <= MOST_IN_VOTE);
            let set_up = set_up_all_gather(self, key, ALL_GATHER, unit, buffers, None, Moves::Now);
            let buffers = (recv.len() == total).then_some(buffers);
            Delegable { call, native: Native::AllGather, buffers, is_tiny }.run(self, key, set_up)
        };
        let pieces = || gather_pieces(self, unit, buffers, None);
        call_blocking(
            self,
            ALL_GATHER,
            |shm, key| exchange_directly(self, shm, key, Signature::AllGather { unit }, pieces()),
            general,
        )
    }

    /// Puts every rank's `send` in that rank's part of `recv`, on all ranks.
    pub fn all_gatherv<'a, T: Element>(
        &self,
        send: impl Into<View<'a, T>>,
        recv: impl Into<ViewMut<'a, T>>,
        parts: impl Into<Parts>,
    ) -> Result<()> {
        let (buffers, parts) =
            (SendRecv { send: send.into().region(), recv: recv.into().region() }, parts.into());
        let unit = size_of::<T>();
        let pieces = || gather_pieces(self, unit, buffers, Some(&parts));
        call_blocking(
            self,
            ALL_GATHER,
            |shm, key| exchange_directly(self, shm, key, Signature::AllGather { unit }, pieces()),
            |key| {
                // Between nodes an all_gather may be handed to MPI or NCCL, and so cannot meet this call.
                let call = if self.is_all_ipc() { ALL_GATHER } else { "all_gatherv" };
                let set_up =
                    set_up_all_gather(self, key, call, unit, buffers, Some(parts.clone()), Moves::Now);
                progress::block_on(set_up)?.run(self)
            },
        )
    }
}
