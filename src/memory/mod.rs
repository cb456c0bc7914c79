//! Untyped memory: allocations, rectangles within them, copies between those, and what ranks of a node share.
//!
//! Nothing here calls a device. `device` allocates the blocks, and runs the copies that need it.

mod address_map;
mod backing;
mod block;
mod copies;
pub(crate) mod export_guard;
mod flags;
mod foreign;
mod host;
mod nest;
mod pool;
mod region;
mod shm_segment;
mod slab;
mod strided;

pub(crate) use backing::{Handle, Memory, Place};
pub(crate) use block::{Block, Export, freed_blocks};
pub(crate) use copies::{Copies, RectCopy, append_bytes_of, bytes_of, copy_on_host, fill_from};
pub(crate) use export_guard::ExportGuard;
#[cfg(test)]
pub(crate) use flags::model;
pub(crate) use flags::{Flag, Segment};
pub(crate) use foreign::Foreign;
pub(crate) use host::{HostMemory, PeerArena, available_host_memory};
pub(crate) use nest::{Loop, Nest, StridedCopy};
pub(crate) use pool::{Pool, Space};
pub(crate) use region::{Geometry, Region, row};
pub(crate) use shm_segment::{ShmSegment, ShmSegmentName, read_private};
pub(crate) use slab::slabs;
pub(crate) use strided::{Dim, Strided};
