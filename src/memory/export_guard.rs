//! Keeps a block's device memory allocated for as long as peers may have it mapped.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backing::Memory;
use crate::progress::{self, Backoff, Pace};

/// A transport's reference to a block that it has exported to peers.
pub(crate) struct ExportGuard {
    pub(super) block: Weak<()>,
    /// Only device memory must be kept: a mapping of host memory that outlives it safely reads zeros.
    pub(super) _device_memory: Option<Arc<dyn Memory>>,
}

impl ExportGuard {
    /// Whether the block has been dropped, so that only its guards keep its memory allocated.
    pub fn is_block_dropped(&self) -> bool {
        self.block.strong_count() == 0
    }
}

/// The memory of dropped blocks that guards still keep, and a token for each freed allocation of the program's that peers
/// still have mapped.
static OUTSTANDING: Mutex<Vec<Weak<dyn Send + Sync>>> = Mutex::new(Vec::new());

fn note_outstanding(kept: Arc<dyn Send + Sync>) {
    let mut outstanding = OUTSTANDING.lock();
    outstanding.retain(|other| other.strong_count() > 0);
    outstanding.push(Arc::downgrade(&kept));
}

/// Notes that the block of this memory is being dropped.
pub(super) fn note_dropped(memory: &Arc<dyn Memory>) {
    if Arc::strong_count(memory) > 1 {
        note_outstanding(memory.clone());
    }
}

/// Notes that the program has freed memory that peers have mapped. Drop the result when they have unmapped it.
pub(crate) fn note_freed_by_program() -> Arc<()> {
    let token = Arc::new(());
    note_outstanding(token.clone());
    token
}

static SHORTAGES: AtomicU64 = AtomicU64::new(0);

/// Counts the allocations that have found the device full. When it changes, engines look for what the program has freed.
pub(crate) fn shortages() -> u64 {
    SHORTAGES.load(Ordering::Relaxed)
}

/// Waits until peers have closed their mappings of one more dropped block or freed allocation. False if there is none,
/// or if a few seconds have passed `since` the caller began to wait.
pub(crate) fn wait_for_an_unmap(since: Instant) -> bool {
    const TIME_LIMIT: Duration = Duration::from_secs(5);
    let outstanding = || OUTSTANDING.lock().iter().filter(|memory| memory.strong_count() > 0).count();
    let known = outstanding();
    SHORTAGES.fetch_add(1, Ordering::Relaxed);
    progress::advance_engines();
    let (before, mut backoff) = (outstanding().max(known), Backoff::default());
    while before > 0 && since.elapsed() < TIME_LIMIT {
        progress::advance_engines();
        if outstanding() < before {
            return true;
        }
        backoff.pause(Pace::Idle);
    }
    false
}
