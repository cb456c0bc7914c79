//! Takes blocks from a device's pools, or from its driver, and gives them back.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::Device;
use crate::error::{Error, ErrorKind, Result, bytes, error};
use crate::memory::{Block, Copies, Region, Space, export_guard};

/// While it lives, device allocations reuse only blocks of exactly their size, so that no slack counts against the
/// memory cap.
pub(crate) struct ExactFitGuard(Device);

impl ExactFitGuard {
    pub fn new(device: &Device) -> Self {
        device.pool(Space::Device).lock().exact += 1;
        Self(device.clone())
    }
}

impl Drop for ExactFitGuard {
    fn drop(&mut self) {
        self.0.pool(Space::Device).lock().exact -= 1;
    }
}

/// `len` bytes from a pool, which returns there on drop. They are not cleared.
pub(crate) struct Allocation {
    block: Option<Box<Block>>,
    len: usize,
    space: Space,
    device: Device,
}

impl Allocation {
    /// Allocates from a pool. If the device is full of memory that has been dropped but that peers still have mapped,
    /// it waits for them to unmap it.
    pub fn new(device: &Device, space: Space, len: usize) -> Result<Self> {
        let may_pass = |failure: &Error| {
            failure.kind() == ErrorKind::OutOfMemory
                && space == Space::Device
                && len <= device.available_memory()
        };
        let mut first_failure = None;
        loop {
            match Self::at_once(device, space, len) {
                Err(failure)
                    if may_pass(&failure)
                        && export_guard::wait_for_an_unmap(
                            *first_failure.get_or_insert_with(Instant::now),
                        ) => {}
                outcome => return outcome,
            }
        }
    }

    /// As [`new`](Self::new), but never waits. The transport uses it, as it cannot wait for peers while it is making
    /// progress.
    pub fn at_once(device: &Device, space: Space, len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self { block: None, len, space, device: device.clone() });
        }
        let mut pool = device.pool(space).lock();
        let available = pool.cap - pool.in_use;
        if len > available {
            return Err(error!(
                OutOfMemory,
                "{} more memory is needed, but {} is available under the cap of {}",
                bytes(len),
                bytes(available),
                bytes(pool.cap)
            ));
        }
        let padded = len.next_multiple_of(256).min(available);
        let block = match pool.reuse(padded) {
            Some(block) => block,
            None => {
                let allocate = || match space {
                    Space::Host => device.driver().allocate_host(padded),
                    Space::Device => device.driver().allocate(padded),
                };
                pool.make_room(padded);
                let memory = match allocate() {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                        pool.trim(0);
                        Device::free_idle_memory_of(space, |other| {
                            space == Space::Host || other.key() == device.key()
                        });
                        allocate()
                    }
                    outcome => outcome,
                }?;
                pool.allocations += 1;
                Block::new(memory, padded, device.key())
            }
        };
        pool.in_use += block.len;
        Ok(Self { block: Some(block), len, space, device: device.clone() })
    }

    /// A copy of `data` in device memory, without its gaps.
    pub fn copy_of(device: &Device, data: Region<'_>) -> Result<Self> {
        let copy = Self::new(device, Space::Device, data.len())?;
        device.stream()?.scope(|queue| queue.copies(&Copies::one(data, copy.region())))?;
        Ok(copy)
    }

    /// # Safety
    /// It must be host memory that nothing writes while the result lives.
    pub unsafe fn as_slice<T: bytemuck::Pod>(&self) -> &[T] {
        // SAFETY: passed on to the caller. An allocation is aligned for any type.
        unsafe { std::slice::from_raw_parts(self.region().address as *const T, self.len / size_of::<T>()) }
    }

    /// # Safety
    /// It must be host memory that nothing else uses while the result lives.
    #[expect(
        clippy::mut_from_ref,
        reason = "regions of it may be borrowed meanwhile, as long as no work uses them"
    )]
    pub unsafe fn as_mut_slice<T: bytemuck::Pod>(&self) -> &mut [T] {
        // SAFETY: as for `as_slice`.
        unsafe { std::slice::from_raw_parts_mut(self.region().address as *mut T, self.len / size_of::<T>()) }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn region(&self) -> Region<'_> {
        let block = self.block.as_deref();
        // An empty allocation has no memory, and an address that suits any alignment.
        let empty = (4096, self.device.place_of(self.space));
        let (address, place) = block.map_or(empty, |block| (block.memory.address(), block.memory.place()));
        Region {
            address,
            rows: 1,
            width: self.len,
            pitch: self.len,
            place,
            block,
            origin: address,
            foreign_id: 0,
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        if block.abandoned.load(Ordering::Relaxed) {
            return std::mem::forget(block);
        }
        block.is_registered.store(false, Ordering::Relaxed);
        let mut pool = self.device.pool(self.space).lock();
        pool.in_use -= block.len;
        let limit = pool.idle_limit + pool.temporaries;
        if block.len <= limit {
            pool.idle_bytes += block.len;
            pool.idle.push(block);
            pool.trim(limit);
        }
    }
}
