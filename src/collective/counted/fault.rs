//! How a kernel tells its rank's host that a run had wrong sizes, and so has moved nothing.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::device::SharedWords;
use crate::error::{Error, counted, error};

/// `kernels/counted.cu` has the same numbers. 0 is no fault.
#[derive(Clone, Copy)]
pub(super) enum FaultKind {
    /// `value` is the count, and `limit` the rank that it is for.
    NegativeCount = 1,
    /// `value` rows do not fit the `limit` of a buffer.
    SendsTooMuch,
    ReceivesTooMuch,
    /// `value` is the number, and `limit` the token that has it.
    NoSuchExpert,
}

#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub kind: FaultKind,
    pub rank: usize,
    pub value: usize,
    pub limit: usize,
}

impl Fault {
    /// The bytes that a kernel keeps one in.
    pub const BYTES: usize = 32;

    /// # Safety
    /// `address` must be that of a [`FaultRecord`]'s words.
    pub unsafe fn store_unless_taken(self, address: usize) {
        // SAFETY: passed on to the caller.
        let [kind, details @ ..] = unsafe { &*(address as *const [AtomicUsize; 4]) };
        if kind.load(Acquire) == 0 {
            details
                .iter()
                .zip([self.rank, self.value, self.limit])
                .for_each(|(word, value)| word.store(value, Relaxed));
            kind.store(self.kind as usize, Release);
        }
    }
}

/// Holds the first fault of a call since the host last looked.
pub(crate) struct FaultRecord {
    pub(super) words: SharedWords,
    pub(super) call: &'static str,
}

impl FaultRecord {
    /// The error is the same on all ranks.
    pub fn take(&self) -> Option<Error> {
        let [kind, rank, value, limit] =
            [0, 8, 16, 24].map(|offset| self.words.word(offset).load(Acquire) as usize);
        let what = match kind {
            0 => return None,
            1 => format!("rank {rank} has a count of {} for rank {limit}", value as i64),
            2 => format!("rank {rank} is to send {}, but its buffer has {limit}", counted(value, "row")),
            3 => format!("rank {rank} is to receive {}, but has room for {limit}", counted(value, "row")),
            _ => format!(
                "token {limit} of rank {rank} has chosen expert {}, which does not exist",
                value as i64
            ),
        };
        self.words.word(0).store(0, Release);
        Some(error!(Invalid, "{}: {what}; that run has moved nothing", self.call).agreed())
    }
}
