//! Shared-memory segments, through which the ranks of a node exchange flags and small messages.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use super::backing::{Handle, Memory};
use super::copies::copy_any_shape;
use super::flags::Segment;
use super::host::{ArenaName, HostMemory};
use super::region::{Geometry, Region};
use crate::error::{Result, error};

/// Shared host memory that starts as zeros. It reads as zeros again once the rank that made it has dropped it, so a
/// flag must be in the segment of the rank that waits for it.
pub(crate) struct ShmSegment {
    memory: HostMemory,
    len: usize,
}

/// How another rank finds a segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ShmSegmentName {
    arena: ArenaName,
    handle: Handle,
    len: usize,
}

impl ShmSegmentName {
    pub fn arena(&self) -> ArenaName {
        self.arena
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl ShmSegment {
    pub fn new(len: usize) -> Result<(Self, ShmSegmentName)> {
        let memory = HostMemory::new(len)?;
        let (arena, handle) = ArenaName::own()
            .zip(memory.handle())
            .ok_or_else(|| error!(Unavailable, "cannot make shared memory"))?;
        Ok((Self { memory, len }, ShmSegmentName { arena, handle, len }))
    }

    pub fn join(ShmSegmentName { arena, handle, len }: ShmSegmentName) -> Result<Self> {
        Ok(Self { memory: arena.open()?.map(&handle, len)?, len })
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.len);
        // SAFETY: it is aligned and mapped, and all ranks use it only as an atomic.
        unsafe { &*((self.memory.address() + offset) as *const AtomicU64) }
    }

    #[inline]
    pub fn region(&self, range: Range<usize>) -> Region<'_> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: it is mapped.
        unsafe { Region::within(&self.memory, range.start, Geometry::line(range.len())) }
    }
}

impl Segment for ShmSegment {
    type Flag = AtomicU64;

    #[inline]
    fn flag(&self, offset: usize) -> &AtomicU64 {
        self.word(offset)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline]
    fn prefetch(&self, offset: usize, len: usize) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        const CACHE_LINE: usize = 64;
        let start = self.memory.address() + offset;
        for line in (start - start % CACHE_LINE..start + len).step_by(CACHE_LINE) {
            // SAFETY: a prefetch reads nothing that the program can see, and cannot fault.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(line as *const i8) };
        }
    }

    #[inline]
    unsafe fn write(&self, offset: usize, from: Region<'_>) {
        // SAFETY: passed on to the caller.
        unsafe { copy_any_shape(from, self.region(offset..offset + from.len())) };
    }

    #[inline]
    unsafe fn read(&self, offset: usize, to: Region<'_>) {
        // SAFETY: passed on to the caller.
        unsafe { copy_any_shape(self.region(offset..offset + to.len()), to) };
    }
}

/// Copies from the private memory of another process on this node by cross-memory attach, where the system allows that.
///
/// # Safety
/// `to` must be contiguous host memory that nothing else is using.
pub(crate) unsafe fn read_private(process: u32, address: usize, to: Region<'_>) -> Result<()> {
    let mut done = 0;
    while done < to.len() {
        let rest =
            |start: usize| libc::iovec { iov_base: (start + done) as *mut _, iov_len: to.len() - done };
        // SAFETY: the caller vouches for this side, and the kernel checks the other.
        match unsafe {
            libc::process_vm_readv(process as libc::pid_t, &rest(to.address), 1, &rest(address), 1, 0)
        } {
            ..=0 => {
                return Err(error!(
                    Internal,
                    "cannot read a peer's memory: {}",
                    std::io::Error::last_os_error()
                ));
            }
            read => done += read as usize,
        }
    }
    Ok(())
}
