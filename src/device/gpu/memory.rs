//! Device memory, a peer's device memory, and pinned host memory.

use std::sync::Arc;

use super::vendor::{Context, Kind, Owned};
use crate::error::{Result, bytes};
use crate::memory::{Handle, HostMemory, Memory, Place};

pub(super) struct DeviceMemory(Owned);

impl DeviceMemory {
    pub fn allocate(context: &Arc<dyn Context>, len: usize) -> Result<Self> {
        Owned::new(context, Kind::Memory, |context| context.allocate(len))
            .map(Self)
            .map_err(|error| error.within(format_args!("allocating {} on the GPU", bytes(len))))
    }

    #[cfg(feature = "testing")]
    pub fn in_stream_order(context: &Arc<dyn Context>, len: usize) -> Result<Self> {
        Owned::new(context, Kind::Memory, |context| context.allocate_in_stream_order(len)).map(Self)
    }

    pub fn import(context: &Arc<dyn Context>, handle: &Handle) -> Result<Self> {
        Owned::new(context, Kind::Import, |context| context.import(handle)).map(Self)
    }
}

impl Memory for DeviceMemory {
    fn address(&self) -> usize {
        self.0.handle
    }

    fn place(&self) -> Place {
        Place::Device
    }

    fn handle(&self) -> Option<Handle> {
        // SAFETY: the address is the start of a live allocation.
        unsafe { self.0.bound().ok()?.export(self.0.handle) }.ok()
    }
}

/// Shareable host memory that is registered with the driver.
pub(super) struct PinnedMemory {
    // The first field, so that the memory is unregistered before it is unmapped.
    registration: Option<Owned>,
    memory: HostMemory,
}

impl PinnedMemory {
    pub fn new(context: &Arc<dyn Context>, len: usize) -> Result<Self> {
        static WARNING: std::sync::Once = std::sync::Once::new();
        let memory = HostMemory::new(len)?;
        let address = memory.address();
        // SAFETY: the range is mapped for as long as it is registered.
        let register = |context: &dyn Context| unsafe { context.register(address, len) }.map(|()| address);
        // Memory that cannot be pinned is slower to copy, but it still works.
        let registration = Owned::new(context, Kind::Registration, register)
            .inspect_err(|error| {
                WARNING.call_once(|| {
                    log::warn!(
                        "{} of host memory stays unpinned, and later buffers may too: {error}",
                        bytes(len)
                    )
                })
            })
            .ok();
        Ok(Self { registration, memory })
    }
}

impl Memory for PinnedMemory {
    fn address(&self) -> usize {
        self.memory.address()
    }

    fn place(&self) -> Place {
        if self.registration.is_some() { Place::Pinned } else { Place::Host }
    }

    fn handle(&self) -> Option<Handle> {
        self.memory.handle()
    }
}

/// Host memory of another owner, while it is registered with the driver. Its address is the one that kernels see.
pub(super) struct Pin {
    _registration: Owned,
    address: usize,
}

impl Pin {
    /// # Safety
    /// The memory must stay mapped for as long as the result lives.
    pub unsafe fn new(context: &Arc<dyn Context>, address: usize, len: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let register = |context: &dyn Context| unsafe { context.register(address, len) }.map(|()| address);
        let registration = Owned::new(context, Kind::Registration, register)?;
        Ok(Self { address: context.seen_from_kernels(address)?, _registration: registration })
    }
}

impl Memory for Pin {
    fn address(&self) -> usize {
        self.address
    }

    fn place(&self) -> Place {
        Place::Pinned
    }

    fn handle(&self) -> Option<Handle> {
        None
    }
}

/// Mapped pinned memory, from which kernels read their lists of work.
pub(super) struct Table {
    memory: Owned,
    pub len: usize,
}

impl Table {
    pub fn new(context: &Arc<dyn Context>, len: usize) -> Result<Self> {
        Ok(Self { memory: Owned::new(context, Kind::Table, |context| context.allocate_table(len))?, len })
    }
}

impl Memory for Table {
    fn address(&self) -> usize {
        self.memory.handle
    }

    fn place(&self) -> Place {
        Place::Pinned
    }

    fn handle(&self) -> Option<Handle> {
        None
    }
}
