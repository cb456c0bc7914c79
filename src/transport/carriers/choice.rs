//! The order in which the ways to move a transfer are tried, for matched and for prepared transfers alike.

use super::ipc::ExportedRegion;
use crate::transport::route::Route;

/// Transfers below this size cost more as messages of their own than packed with others.
pub(crate) const FUSED_BYTES: usize = 32 << 10;

/// How one transfer travels, best first.
pub(crate) enum Path {
    /// One copy within this rank.
    Local,
    /// The sender copies the data: inline after its offer, or for a prepared transfer into shared memory.
    Eager,
    /// One copy out of the sender's memory, which the receiver maps.
    Mapped(ExportedRegion),
    /// One copy out of the sender's private memory, by cross-memory attach.
    CrossMemory,
    Nccl,
    Mpi,
}

/// What is known of a transfer. A matched one is judged by its sender alone, and a prepared one by both its ends.
pub(crate) struct PathInputs {
    /// The route of device memory between the two ranks.
    pub route: Route,
    /// Whether it is host memory, and small enough that copying it twice beats waiting for the other rank.
    pub is_eager: bool,
    /// Whether the receiver may read the sender's private memory.
    pub is_readable: bool,
    /// Whether it is device memory of a shape that NCCL takes.
    pub suits_nccl: bool,
}

impl PathInputs {
    /// `export` makes the sender's memory available for mapping, if it can. It is called only if nothing better applies.
    pub fn choose(&self, export: impl FnOnce() -> Option<ExportedRegion>) -> Path {
        if self.route == Route::Local {
            Path::Local
        } else if self.is_eager {
            Path::Eager
        } else if let Some(shared) = export() {
            Path::Mapped(shared)
        } else if self.is_readable {
            Path::CrossMemory
        } else if self.route == Route::Nccl && self.suits_nccl {
            Path::Nccl
        } else {
            Path::Mpi
        }
    }
}
