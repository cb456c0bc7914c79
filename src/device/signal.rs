//! Stream memory operations: how a stream waits for, and sets, words in host memory that other streams and hosts see.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::progress::{Backoff, Pace};

/// One operation on an aligned 64-bit word, at the address that the stream's device sees. Whoever sees a write also sees the
/// stream's earlier work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// Holds the stream until the word, taken as signed, is at least `least`.
    Wait { address: usize, least: i64 },
    /// Writes the word's lower half alone.
    SetLower { address: usize, value: u32 },
    /// Writes the whole word.
    Set { address: usize, value: u64 },
}

impl Signal {
    /// # Safety
    /// The address must be of a word in host memory that is used only as an atomic.
    pub(super) unsafe fn run_on_host(self) {
        // SAFETY: passed on to the caller.
        let word = |address: usize| unsafe { &*(address as *const AtomicU64) };
        match self {
            Self::Wait { address, least } => {
                let mut backoff = Backoff::default();
                while (word(address).load(Acquire) as i64) < least {
                    backoff.pause(Pace::Idle);
                }
            }
            Self::SetLower { address, value } => {
                let replaced = |old: u64| Some(old >> 32 << 32 | u64::from(value));
                let _ = word(address).fetch_update(AcqRel, Acquire, replaced);
            }
            Self::Set { address, value } => word(address).store(value, Release),
        }
    }
}
