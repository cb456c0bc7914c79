//! The allocations of peers that the driver has refused to map.
//!
//! CUDA refuses while this process still has a mapping of freed memory that lay in the same place. A GPU-aware MPI keeps
//! such mappings, and only it can close them. It may do so at any time, so a refusal is not final.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::error::Error;

/// A failed attempt closes cached mappings, so it is not repeated at every transfer.
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Refusals {
    /// By peer and id of the export.
    latest: FxHashMap<(usize, u64), Instant>,
    has_warned: bool,
}

impl Refusals {
    #[inline]
    pub fn is_recent(&self, peer: usize, id: u64) -> bool {
        self.latest.get(&(peer, id)).is_some_and(|refused| refused.elapsed() < RETRY_AFTER)
    }

    #[cold]
    pub fn note(&mut self, peer: usize, id: u64, why: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!(
                "some memory of rank {peer} cannot be mapped, and so moves more slowly, by MPI: {why}"
            );
        }
        self.latest.retain(|_, refused| refused.elapsed() < RETRY_AFTER);
        self.latest.insert((peer, id), Instant::now());
    }
}
