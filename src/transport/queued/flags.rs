//! A rank's words in pinned shared memory, for one prepared group. Its stream waits only for words of its own.
//!
//! A *flag* is the lower half of a word. Its writer sets it to 1, and the stream that has waited for it sets it back to 0
//! before it answers. So a run leaves all flags as it found them.
//!
//! A rank gives up in two steps:
//!
//! 1. It *holds* each neighbour, by making the neighbour's `HEALTH` negative. A stream waits for that word to be 0 or more
//!    after it has used a peer's memory and after it has got its own back. So it stops before it can pass on, or end a run
//!    with, anything that the failed rank has spoilt. Nor do its kernels begin to write a peer's memory unless
//!    `HEALTH` is 0. The rank does this for all its groups, since one may send on what another was to receive.
//! 2. It *frees* its own stream, by setting the upper half of all its flags. That ends every wait, now and in later runs.
//!
//! A rank that finds itself held gives up in turn. A peer over MPI gets no more messages, and for one over NCCL see
//! [`super::peer_health`].

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::device::SharedWords;
use crate::error::Result;
use crate::transport::engine::Setup;

/// Words with different writers stay this far apart.
const LINE: usize = 128;
pub(super) const HEALTH: usize = 0;
/// The stream writes where it is in a run, and the watch sets it back to 0 to see when it moves again.
pub(super) const POSITION: usize = LINE;
/// The number of the latest run that has ended, of those that were queued outside a capture.
pub(super) const ENDED: usize = LINE + 8;
/// One more than the rank that this one has long been waiting for, in the end. Otherwise 0.
pub(super) const BLAME: usize = 2 * LINE;
/// The stream writes one more than the number of a task for the relay, which sets the flag `ANSWER` when that is done.
pub(super) const REQUEST: usize = 3 * LINE;
pub(super) const ANSWER: usize = 4 * LINE;
/// Each neighbour has a slot, with these words that it writes.
const FIRST_SLOT: usize = 5 * LINE;
const SLOT_BYTES: usize = 32;
pub(super) const LENT: usize = 0;
pub(super) const RELEASED: usize = 8;
/// Set when it has dropped the group.
pub(super) const GONE: usize = 16;

/// The position between runs, and that of a run that waits for nobody.
pub(super) const IDLE: u32 = u32::MAX;
pub(super) const BUSY: u32 = u32::MAX - 1;

const FREED: u64 = 1 << 32;
const HELD: u64 = 0b11 << 62;

pub(crate) struct Flags(pub(super) SharedWords);

/// Why a rank has been held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hold {
    /// The rank that gave up first.
    pub by: usize,
    /// The rank that it was waiting for, or itself if it failed otherwise.
    pub blamed: usize,
}

impl Hold {
    /// The value of [`HEALTH`] that stands for it.
    pub fn health(self) -> u64 {
        HELD | (self.by as u64) << 31 | self.blamed as u64
    }
}

pub(super) fn slot(index: usize) -> usize {
    FIRST_SLOT + index * SLOT_BYTES
}

impl Flags {
    pub fn new(setup: &Setup) -> Result<Self> {
        let on_node = setup.shares_host_memory.iter().filter(|&&shares| shares).count();
        SharedWords::new(&setup.device, slot(on_node).next_multiple_of(4096)).map(Self)
    }

    /// Where kernels see a word that is 0 until the runs have failed.
    pub fn guard(&self) -> Result<usize> {
        self.0.on_device(HEALTH)
    }

    #[inline]
    pub(super) fn word(&self, offset: usize) -> &AtomicU64 {
        self.0.word(offset)
    }

    /// A rank that has given up already stays as it is.
    pub(super) fn hold(&self, hold: Hold) {
        let _ = self.word(HEALTH).compare_exchange(0, hold.health(), SeqCst, SeqCst);
    }

    pub(super) fn held(&self) -> Option<Hold> {
        let health = self.word(HEALTH).load(SeqCst);
        let rank = |shift: u32| (health >> shift) as usize & i32::MAX as usize;
        (health & HELD != 0).then(|| Hold { by: rank(31), blamed: rank(0) })
    }

    /// Ends all waits of this rank's stream for good. It has so many `neighbours`.
    pub(super) fn free(&self, neighbours: usize) {
        self.word(HEALTH).store(FREED, SeqCst);
        let in_slots = (0..neighbours).flat_map(|index| [slot(index) + LENT, slot(index) + RELEASED]);
        for flag in in_slots.chain([ANSWER]) {
            self.word(flag).fetch_or(FREED, SeqCst);
        }
    }
}

/// A rank of the node that this one lends to or borrows from.
pub(super) struct Neighbour {
    pub rank: usize,
    pub flags: Flags,
    /// The offset of this rank's slot in its flags, and that of its slot in this rank's.
    pub slot_there: usize,
    pub slot_here: usize,
}
