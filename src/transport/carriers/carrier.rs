//! What the engine hands to a carrier, and what it gets back.

use std::sync::Arc;

use crate::error::Result;
use crate::memory::Region;
use crate::progress::Pace;
use crate::transport::counters::Counters;
use crate::transport::transfer::{Direction, Id};

/// Whatever keeps the source of a copy alive.
pub(crate) type Keep = Arc<dyn Send + Sync>;

/// A list that needs no allocation for the usual bundle, or for a piece of one strided region.
pub(super) type Few<T> = smallvec::SmallVec<[T; 3]>;

/// Matched transfers with one peer, coalesced into one stream of bytes.
pub(crate) struct Bundle {
    pub(crate) direction: Direction,
    pub(crate) peer: usize,
    pub(crate) ids: Few<Id>,
    /// This rank's memory, in stream order. It stays valid until the bundle is reported finished.
    pub(crate) parts: Few<Region<'static>>,
    pub(crate) args: CarrierArgs,
}

/// How a bundle travels, as its two ranks have agreed.
pub(crate) enum CarrierArgs {
    /// Copy from `source`, which `keep` keeps alive. `is_mapped` says that it is the peer's memory.
    Ipc { source: Region<'static>, keep: Option<Keep>, is_mapped: bool },
    /// Messages of `piece` bytes, and a shorter last one.
    Mpi { piece: usize, tag: i32 },
    /// One NCCL message.
    Nccl,
}

/// What the carriers did in one round of progress.
#[derive(Default)]
pub(crate) struct Report {
    pub(crate) finished: Vec<Id>,
    /// Transfers that are not finished, but not stuck either.
    pub(crate) moving: Vec<Id>,
    pub(crate) pace: Pace,
    pub(crate) counters: Counters,
}

/// A way to move matched transfers.
pub(crate) trait Carrier: Send {
    /// Takes on a bundle. Nothing need happen before the next `advance`, so bundles can share a launch.
    fn start(&mut self, bundle: Bundle);

    /// Does what can be done without waiting.
    fn advance(&mut self, report: &mut Report) -> Result<()>;

    /// Stops after a failure. Returns the memory that may be touched all the same.
    fn abandon(&mut self) -> Vec<(Direction, Region<'static>)>;
}

impl Report {
    /// Counts one batch of device work, which is waited for once.
    pub(crate) fn launched(&mut self, launches: usize) {
        self.counters.launches += launches as u64;
        self.counters.synchronisations += u64::from(launches > 0);
    }
}
