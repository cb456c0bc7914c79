//! Device memory, a peer's device memory, and pinned host memory.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys;

use super::{Attribute, Context, cu};
use crate::device::backend::{Handle, Memory};
use crate::device::region::Place;
use crate::device::shared::HostMemory;
use crate::error::{Result, bytes};

pub(super) struct DeviceMemory {
    address: sys::CUdeviceptr,
    imported: bool,
    context: Arc<Context>,
}

impl DeviceMemory {
    pub fn allocate(context: &Arc<Context>, len: usize) -> Result<Self> {
        let mut address = 0;
        context.bind()?;
        // SAFETY: the call fills in `address`.
        unsafe { cu!(cuMemAlloc_v2(&mut address, len)) }
            .map_err(|error| error.within(format_args!("allocating {} on the GPU", bytes(len))))?;
        Ok(Self { address, imported: false, context: context.clone() })
    }

    pub fn import(context: &Arc<Context>, handle: &Handle) -> Result<Self> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(*handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        context.bind()?;
        // SAFETY: the driver validates the handle.
        unsafe { cu!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        Ok(Self { address, imported: true, context: context.clone() })
    }
}

impl Memory for DeviceMemory {
    fn address(&self) -> usize {
        self.address as usize
    }

    fn place(&self) -> Place {
        Place::Device
    }

    fn handle(&self) -> Option<Handle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        self.context.bind().ok()?;
        // SAFETY: the address is the start of a live allocation.
        unsafe { cu!(cuIpcGetMemHandle(&mut handle, self.address)) }.ok()?;
        Some(bytemuck::cast(handle.reserved))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: this undoes the call that made the address.
        self.context.release(|| unsafe {
            if self.imported {
                cu!(cuIpcCloseMemHandle(self.address))
            } else {
                cu!(cuMemFree_v2(self.address))
            }
        });
    }
}

/// Shareable host memory that is registered with the driver.
pub(super) struct PinnedMemory {
    memory: HostMemory,
    place: Place,
    context: Arc<Context>,
}

impl PinnedMemory {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let memory = HostMemory::new(len)?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let same_address = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        context.bind()?;
        // Memory that cannot be pinned is slower to copy, but it still works.
        let pinned = context.attribute(same_address)? != 0
            // SAFETY: the range is mapped until `drop` has unregistered it.
            && unsafe { cu!(cuMemHostRegister_v2(memory.address() as *mut c_void, len, flags)) }
                .inspect_err(|error| log::warn!("{} of host memory stays unpinned: {error}", bytes(len)))
                .is_ok();
        Ok(Self { memory, place: if pinned { Place::Pinned } else { Place::Host }, context: context.clone() })
    }
}

impl Memory for PinnedMemory {
    fn address(&self) -> usize {
        self.memory.address()
    }

    fn place(&self) -> Place {
        self.place
    }

    fn handle(&self) -> Option<Handle> {
        self.memory.handle()
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        if self.place == Place::Pinned {
            // SAFETY: `new` registered this address.
            self.context.release(|| unsafe { cu!(cuMemHostUnregister(self.address() as *mut c_void)) });
        }
    }
}

/// Host memory that kernels read their work from.
pub(super) struct Table {
    pub start: super::Raw<c_void>,
    pub len: usize,
    context: Arc<Context>,
}

impl Table {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let mut start = std::ptr::null_mut();
        // SAFETY: the call fills in `start`.
        unsafe { cu!(cuMemHostAlloc(&mut start, len, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        Ok(Self { start: super::Raw(start), len, context: context.clone() })
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this address.
        self.context.release(|| unsafe { cu!(cuMemFreeHost(self.start.0)) });
    }
}
