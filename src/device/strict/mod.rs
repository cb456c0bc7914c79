//! A test stand-in for a GPU that turns the usual races into certain failures.
//!
//! Its memory starts as NaN and has addresses that fault on the host, and its queues run work only
//! when something waits for it. Freeing memory that a peer has mapped panics. With
//! `RANKWEAVE_TEST_BROKEN_PEERS` set, a mapping leads to the wrong memory, as it can behind an IOMMU.
//! `RANKWEAVE_TEST_REFUSED_BYTES` is a size from which it refuses to map allocations.
//! It says nothing about the vendor bindings.

mod foreign;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foreign::OPAQUE;

use super::backend::{Driver, ForeignKind, RawQueue};
use super::cpu::HostQueue;
use super::info::{Backend, DeviceInfo};
use crate::error::{Result, error};
use crate::memory::{
    Export, Foreign, Handle, HostMemory, Memory, PeerArena, Place, Region, available_host_memory,
};

pub(super) struct Strict {
    pub threads: Arc<rayon::ThreadPool>,
    pub ordinal: usize,
}

/// Four devices in two pairs, with peer access only within a pair.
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
    if foreign::is_listed(region.address) && !region.is_empty() {
        return Region { address: foreign::host_address(&region), ..region };
    }
    Region { address: region.address & !OPAQUE, ..region }
}

/// Device memory, or a peer's mapping of it. A word behind its bytes counts the mappings.
struct Opaque {
    memory: HostMemory,
    counter_offset: usize,
    is_mapping: bool,
}

impl Opaque {
    /// `get` allocates or maps the memory, and is given a length that includes the counter.
    fn new(bytes: usize, is_mapping: bool, get: impl FnOnce(usize) -> Result<HostMemory>) -> Result<Self> {
        let counter_offset = bytes.next_multiple_of(8);
        let opaque = Self { memory: get(counter_offset + 8)?, counter_offset, is_mapping };
        if is_mapping {
            opaque.mappings().fetch_add(1, Ordering::AcqRel);
        } else {
            opaque.mappings().store(0, Ordering::Release);
        }
        Ok(opaque)
    }

    fn mappings(&self) -> &AtomicU64 {
        // SAFETY: it is aligned and mapped, and used only as an atomic.
        unsafe { &*((self.memory.address() + self.counter_offset) as *const AtomicU64) }
    }
}

impl Drop for Opaque {
    fn drop(&mut self) {
        if self.is_mapping {
            self.mappings().fetch_sub(1, Ordering::AcqRel);
        } else if !std::thread::panicking() {
            assert_eq!(
                self.mappings().load(Ordering::Acquire),
                0,
                "memory is freed while a peer has it mapped"
            );
        }
    }
}

impl Memory for Opaque {
    fn address(&self) -> usize {
        self.memory.address() | OPAQUE
    }

    fn place(&self) -> Place {
        Place::Device
    }

    fn handle(&self) -> Option<Handle> {
        self.memory.handle()
    }
}

impl Driver for Strict {
    fn free_memory(&self) -> Result<usize> {
        Ok(available_host_memory())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        foreign::check_has_room()?;
        Ok(Box::new(Opaque::new(bytes, false, poisoned)?))
    }

    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(poisoned(bytes)?))
    }

    fn import(&self, handle: &Handle, bytes: usize, arena: &PeerArena) -> Result<Box<dyn Memory>> {
        let refused = std::env::var("RANKWEAVE_TEST_REFUSED_BYTES").ok().and_then(|text| text.parse().ok());
        if refused.is_some_and(|least: usize| bytes >= least) {
            return Err(error!(Internal, "the memory is already mapped"));
        }
        if foreign::is_exported(handle) {
            return Ok(Box::new(foreign::import(handle, bytes, arena)?));
        }
        let is_broken = std::env::var_os("RANKWEAVE_TEST_BROKEN_PEERS").is_some();
        let map = |len| if is_broken { poisoned(len) } else { arena.map(handle, len) };
        Ok(Box::new(Opaque::new(bytes, true, map)?))
    }

    fn queue(&self, _urgent: bool) -> Result<Box<dyn RawQueue>> {
        Ok(Box::new(HostQueue::new(&self.threads, true, reveal)))
    }

    fn identify(&self, address: usize) -> Result<Option<Foreign>> {
        Ok(foreign::identify(address))
    }

    fn export_foreign(&self, address: usize) -> Option<Export> {
        foreign::export(address)
    }

    fn allocate_foreign(&self, kind: ForeignKind, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(foreign::allocate(kind, bytes)?))
    }

    fn can_reach(&self, peer: usize) -> Result<bool> {
        Ok(peer / 2 == self.ordinal / 2)
    }
}
