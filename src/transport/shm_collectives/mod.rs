//! A shortcut for the blocking collective calls on host memory among the ranks of one node.
//!
//! Small data takes one trip through shared memory, and no message. Whatever is out of the ordinary,
//! be it a fault or memory that does not suit, sends all ranks to the general path, which explains it.

mod mesh;

use std::mem::MaybeUninit;
use std::sync::Arc;

use mesh::{Mesh, Node, Pieces, ShmCall};
use smallvec::SmallVec;

use super::carriers::{EAGER_BYTES, Inbox, Link, SlotLayout};
use super::engine::{Awaited, Deadline, Engine};
use super::transfer::{Key, Tag};
use crate::device::fold_on_host;
use crate::element::Fold;
use crate::error::{Error, Result, error};
use crate::memory::{Geometry, Place, Region, ShmSegment, ShmSegmentName, read_private};
use crate::progress;

/// Above this size, memory that can be mapped is copied faster by the general path.
const MOST_MAPPED: usize = 128 << 10;
/// In a reduction every rank combines all ranks' data. Above this many bytes in all, it pays to divide that work.
const MOST_COMBINED: usize = 64 << 10;
const SLOTS: SlotLayout = SlotLayout::WITH_ENVELOPES;

/// All that the ranks of a call must agree on, apart from its sizes. `unit` is the bytes in an element.
#[derive(Clone, Copy)]
pub(crate) enum Signature {
    AllToAllv { unit: usize },
    AllGather { unit: usize },
    Broadcast { root: usize },
    Reduce { fold: Fold, unit: usize, root: Option<usize> },
}

impl Signature {
    #[inline]
    fn name(self) -> &'static str {
        match self {
            Self::AllToAllv { .. } => "all_to_allv",
            Self::AllGather { .. } => "all_gather",
            Self::Broadcast { .. } => "broadcast",
            Self::Reduce { .. } => "reduce",
        }
    }

    /// The kind of call is in the lowest byte. Each of the other fields fits its bytes, since no element and no rank here
    /// is large.
    #[inline]
    fn word(self) -> u64 {
        match self {
            Self::AllToAllv { unit } => 1 | (unit as u64) << 8,
            Self::AllGather { unit } => 2 | (unit as u64) << 8,
            Self::Broadcast { root } => 3 | (root as u64) << 8,
            Self::Reduce { fold: Fold { operand, reduction }, unit, root } => {
                let root = root.map_or(u8::MAX, |root| root as u8);
                u64::from_le_bytes([4, operand as u8, reduction as u8, unit as u8, root, 0, 0, 0])
            }
        }
    }
}

/// Only one thread may be in it at a time.
pub(crate) struct ShmCollectives {
    mesh: Mesh<ShmSegment>,
    /// Each rank's process, and its number in the engine.
    processes: Vec<u32>,
    members: Vec<usize>,
}

impl ShmCollectives {
    /// Every rank maps every segment, so the shortcut is for no more than this many.
    pub const MOST_RANKS: usize = 64;

    pub fn segment(ranks: usize) -> Result<(ShmSegment, ShmSegmentName)> {
        ShmSegment::new(ranks * SLOTS.inbox_len())
    }

    pub fn new(own: ShmSegment, names: &[ShmSegmentName], members: Vec<usize>, me: usize) -> Result<Self> {
        let own = Arc::new(own);
        // Each rank's segment has the inbox for rank r in its r-th place.
        let inbox = |segment, writer: usize| Inbox::new(segment, writer * SLOTS.inbox_len(), SLOTS);
        let link_to = |peer: usize| {
            let theirs = Arc::new(ShmSegment::join(names[peer])?);
            Ok(Link::new(peer, inbox(own.clone(), peer), inbox(theirs, me)))
        };
        let links = (me + 1..names.len()).chain(0..me).map(link_to).collect::<Result<_>>()?;
        let processes = names.iter().map(|name| name.arena().process()).collect();
        Ok(Self { mesh: Mesh::new(links, me), processes, members })
    }

    /// Says that all ranks have made theirs. It must come before the first call.
    pub fn confirmed(mut self) -> Self {
        self.mesh.links.iter_mut().for_each(Link::make_two_way);
        self
    }

    /// Exchanges the pieces. False, on all ranks, if the general path must.
    pub fn exchange(
        &self,
        engine: &Engine,
        key: Key,
        signature: Signature,
        sends: &Pieces<'_>,
        receives: &Pieces<'_>,
    ) -> Result<bool> {
        let suits = |(_, piece): &(usize, Region<'_>)| !piece.on_device() && piece.is_contiguous();
        let is_too_long = |(_, piece): &(usize, Region<'_>)| {
            piece.len() > MOST_MAPPED && piece.block().is_some()
                || piece.len() > EAGER_BYTES && !engine.setup().reads_private_memory
        };
        if !sends.iter().chain(receives).all(suits) || sends.iter().any(is_too_long) {
            return self.decline(engine, key);
        }
        engine.check_usable()?;
        let call = ShmCall { number: number_of(key), signature: signature.word(), sends, receives };
        let outcome =
            self.mesh.exchange(call, &Waiter { shortcut: self, engine, key, name: signature.name() });
        let is_done = outcome.map_err(|failure| engine.fail(failure))?;
        if is_done {
            engine.count_exchange(self.mesh.me, sends, receives);
        }
        Ok(is_done)
    }

    /// Combines all ranks' `data`, which has no gaps, in order of rank. False, on all ranks, if the general path must.
    #[inline]
    pub fn reduce(&self, engine: &Engine, key: Key, signature: Signature, data: Region<'_>) -> Result<bool> {
        let Signature::Reduce { fold, root, .. } = signature else { unreachable!("it is a reduction") };
        let (Mesh { links, me, .. }, len) = (&self.mesh, data.len());
        if data.on_device() || len > EAGER_BYTES || len * links.len() > MOST_COMBINED {
            return self.decline(engine, key);
        }
        engine.check_usable()?;
        let waiter = Waiter { shortcut: self, engine, key, name: signature.name() };
        let shared = self.mesh.share(number_of(key), signature.word(), data, &waiter);
        let Some(run) = shared.map_err(|failure| engine.fail(failure))? else { return Ok(false) };
        if root.is_none_or(|root| root == *me) {
            // Only the first term may lie where the result goes.
            let mut room = MaybeUninit::<[u64; EAGER_BYTES / 8]>::uninit();
            // SAFETY, for all three: the call has borrowed the data, the room is this frame's and is written before it
            // is read, and the peers leave their pieces alone.
            let own = unsafe { Region::new(room.as_mut_ptr() as usize, Geometry::line(len), Place::Host) };
            unsafe { data.copy_on_host(own) };
            let (later, earlier) = links.split_at(links.len() - me);
            let mut terms = SmallVec::<[Region<'_>; 8]>::new();
            earlier.iter().for_each(|link| terms.push(link.posted(run, len)));
            terms.push(own);
            later.iter().for_each(|link| terms.push(link.posted(run, len)));
            unsafe { fold_on_host(data, &terms, fold) };
        }
        engine.count(2 * links.len(), len * links.len());
        Ok(true)
    }

    /// Sends all ranks to the general path, and so returns false.
    pub fn decline(&self, engine: &Engine, key: Key) -> Result<bool> {
        engine.check_usable()?;
        self.mesh.decline(number_of(key));
        Ok(false)
    }
}

#[inline]
fn number_of(key: Key) -> u64 {
    let Tag::Collective(number) = key.tag else { unreachable!("the shortcut is for collective calls") };
    number
}

/// A rank in one call.
struct Waiter<'a> {
    shortcut: &'a ShmCollectives,
    engine: &'a Engine,
    key: Key,
    name: &'static str,
}

impl Node<ShmSegment> for Waiter<'_> {
    fn wait(&self, has_come: impl Fn(&Link) -> bool) -> Result<bool> {
        let Self {
            shortcut: ShmCollectives { mesh: Mesh { links, me, .. }, members, .. },
            engine,
            key,
            name,
        } = *self;
        progress::advance_if_due();
        for _ in 0..progress::quick_looks() {
            if links.iter().all(&has_come) {
                return Ok(true);
            }
            std::hint::spin_loop();
        }
        let mut deadline = Deadline::default();
        let previous = members[links.last().map_or(*me, |link| link.peer)];
        let awaited = || {
            let absent = links.iter().filter(|link| !has_come(link));
            absent.map(|link| Awaited::call(members[link.peer], format!("join {name}"))).collect()
        };
        progress::wait_for(|| {
            // The general path begins with a vote, as any other call does, and in that each rank writes to the next.
            let is_voting = engine.state().tables.notes.front((previous, key)).is_some();
            if is_voting || links.iter().all(&has_come) {
                return Some(Ok(!is_voting));
            }
            engine.watch(&mut deadline, awaited).err().map(Err)
        })
    }

    unsafe fn read_private(&self, peer: usize, address: usize, to: Region<'_>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { read_private(self.shortcut.processes[peer], address, to) }
    }

    fn has_given_up(&self, peer: usize) -> Error {
        error!(Timeout, "rank {} gave up on the {}", self.shortcut.members[peer], self.name)
    }
}
