//! A test stand-in for a GPU that turns the usual races into certain failures.
//!
//! Its memory starts as NaN and has addresses that fault on the host, and its queues run work only
//! when something waits for it. It says nothing about the vendor bindings.

use std::sync::Arc;

use super::backend::{Driver, Handle, Memory, RawQueue};
use super::host_queue::HostQueue;
use super::region::{Place, Region};
use super::shared::{HostMemory, PeerArena, available_host_memory};
use super::{Backend, DeviceInfo};
use crate::error::Result;

/// No valid address has this bit, also where the top byte is ignored.
const OPAQUE: usize = 1 << 54;

pub(super) struct Strict {
    pub threads: Arc<rayon::ThreadPool>,
    pub ordinal: usize,
}

/// Two pairs, with peer access only within a pair.
pub(super) fn list() -> Vec<DeviceInfo> {
    let info = |ordinal| DeviceInfo {
        backend: Backend::Strict,
        ordinal,
        name: "strict test device".into(),
        id: format!("strict {ordinal}"),
        ..super::cpu::info()
    };
    (0..4).map(info).collect()
}

fn poisoned(bytes: usize) -> Result<HostMemory> {
    let memory = HostMemory::new(bytes)?;
    // SAFETY: the memory is new and this long.
    unsafe { (memory.address() as *mut u8).write_bytes(0xff, bytes) };
    Ok(memory)
}

fn reveal(region: Region<'_>) -> Region<'_> {
    assert!(
        region.is_empty() || (region.address & OPAQUE != 0) == region.on_device(),
        "memory is in the wrong place"
    );
    Region { address: region.address & !OPAQUE, ..region }
}

struct Opaque(HostMemory);

impl Memory for Opaque {
    fn address(&self) -> usize {
        self.0.address() | OPAQUE
    }

    fn place(&self) -> Place {
        Place::Device
    }

    fn handle(&self) -> Option<Handle> {
        self.0.handle()
    }
}

impl Driver for Strict {
    fn free_memory(&self) -> Result<usize> {
        Ok(available_host_memory())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Opaque(poisoned(bytes)?)))
    }

    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(poisoned(bytes)?))
    }

    fn import(&self, handle: &Handle, bytes: usize, arena: &PeerArena) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Opaque(arena.map(handle, bytes)?)))
    }

    fn queue(&self, _urgent: bool) -> Result<Box<dyn RawQueue>> {
        Ok(Box::new(HostQueue::new(&self.threads, true, reveal)))
    }

    fn holds(&self, address: usize) -> Result<bool> {
        Ok(address & OPAQUE != 0)
    }

    fn can_reach(&self, peer: usize) -> Result<bool> {
        Ok(peer / 2 == self.ordinal / 2)
    }
}
