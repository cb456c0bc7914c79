//! What two ranks of a node tell each other during a run.
//!
//! Each has an inbox for the other on its own board. Every word holds the number of a run:
//!
//! | Word | Written by | Says |
//! |---|---|---|
//! | `READY` | the peer | its memory may be read and written |
//! | `SERVED` | the peer | it has finished with this rank's memory |
//! | `TAKEN` | this rank | it has emptied the slot |
//! | a slot's first | the peer | the slot holds its piece |

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use crate::device::{Board, Region};
use crate::error::{Result, error};

/// Words with different writers stay this far apart: CPUs fetch cache lines in pairs.
const LINE: usize = 128;
const READY: usize = 0;
const SERVED: usize = 8;
const TAKEN: usize = LINE;
/// With two slots a sender that also receives never waits for one.
const SLOTS: u64 = 2;
const FAILED: u64 = u64::MAX;

/// The bytes of an inbox whose slots hold `eager` bytes.
pub(super) fn inbox_len(eager: usize) -> usize {
    2 * LINE + if eager == 0 { 0 } else { SLOTS as usize * slot_len(eager) }
}

fn slot_len(eager: usize) -> usize {
    (8 + eager).next_multiple_of(LINE)
}

pub(super) struct Inbox {
    pub board: Arc<Board>,
    pub offset: usize,
}

impl Inbox {
    fn word(&self, word: usize) -> &AtomicU64 {
        self.board.word(self.offset + word)
    }

    fn slot(&self, run: u64, len: usize) -> (&AtomicU64, Region<'_>) {
        let start = self.offset + 2 * LINE + (run % SLOTS) as usize * slot_len(len);
        (self.board.word(start), self.board.region(start + 8..start + 8 + len))
    }
}

pub(super) struct Link {
    pub peer: usize,
    own: Inbox,
    theirs: Inbox,
    /// Whether the peer copies from or to this rank's memory.
    pub is_client: bool,
    /// The tasks that this rank does on the peer's memory in a run, and those that are left.
    pub tasks: usize,
    tasks_left: usize,
    /// The peer is known to have emptied its slots up to this run.
    taken: u64,
}

impl Link {
    pub fn new(peer: usize, own: Inbox, theirs: Inbox) -> Self {
        Self { peer, own, theirs, is_client: false, tasks: 0, tasks_left: 0, taken: 0 }
    }

    pub fn begin(&mut self, run: u64) {
        self.tasks_left = self.tasks;
        if self.is_client {
            self.theirs.word(READY).store(run, Release);
        }
    }

    pub fn is_ready(&self, run: u64) -> bool {
        self.own.word(READY).load(Acquire) == run
    }

    /// Ends a task. It fails if the peer has given up meanwhile, since its memory may have changed.
    pub fn served(&mut self, run: u64) -> Result<()> {
        std::sync::atomic::fence(Acquire);
        if !self.is_ready(run) {
            return Err(error!(Timeout, "rank {} gave up on a prepared exchange", self.peer));
        }
        self.tasks_left -= 1;
        if self.tasks_left == 0 {
            self.theirs.word(SERVED).store(run, Release);
        }
        Ok(())
    }

    pub fn is_served(&self, run: u64) -> bool {
        !self.is_client || self.own.word(SERVED).load(Acquire) == run
    }

    pub fn fail(&self) {
        self.theirs.word(READY).store(FAILED, SeqCst);
    }

    /// Leaves a piece in the peer's inbox. False if its slot is still full.
    ///
    /// # Safety
    /// `piece` must be contiguous host memory that nothing is writing, of the agreed length.
    pub unsafe fn put(&mut self, run: u64, piece: Region<'_>) -> bool {
        if self.taken + SLOTS < run {
            self.taken = self.taken.max(self.theirs.word(TAKEN).load(Acquire));
            if self.taken + SLOTS < run {
                return false;
            }
        }
        let (word, slot) = self.theirs.slot(run, piece.len());
        // SAFETY: the caller vouches for the piece, and the peer has finished with the slot.
        unsafe { piece.copy_on_host(slot) };
        word.store(run, Release);
        true
    }

    /// Takes a piece from this rank's inbox. False if it has not come yet.
    ///
    /// # Safety
    /// `piece` must be contiguous host memory that nothing else is using, of the agreed length.
    pub unsafe fn take(&mut self, run: u64, piece: Region<'_>) -> bool {
        let (word, slot) = self.own.slot(run, piece.len());
        if word.load(Acquire) != run {
            return false;
        }
        // SAFETY: the caller vouches for the piece, and the peer leaves the slot alone until told.
        unsafe { slot.copy_on_host(piece) };
        self.own.word(TAKEN).store(run, Release);
        // The peer has begun this run, so it has ended the last.
        self.taken = self.taken.max(run - 1);
        true
    }
}
