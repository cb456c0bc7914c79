//! Words in shared host memory, for the hosts and the streams of several ranks.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use super::Device;
use crate::error::Result;
use crate::memory::{Memory, ShmSegment, ShmSegmentName};

/// They start as 0, and are pinned when a stream first needs them.
pub(crate) struct SharedWords {
    // The first field, so that the memory is unpinned before it is unmapped. It stays `None` if streams run on the host.
    pinned: OnceLock<Option<Box<dyn Memory>>>,
    segment: ShmSegment,
    pub name: ShmSegmentName,
    device: Device,
}

impl SharedWords {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let (segment, name) = ShmSegment::new(bytes)?;
        Ok(Self { pinned: OnceLock::new(), segment, name, device: device.clone() })
    }

    /// Maps those of another rank.
    pub fn join(device: &Device, name: ShmSegmentName) -> Result<Self> {
        Ok(Self { pinned: OnceLock::new(), segment: ShmSegment::join(name)?, name, device: device.clone() })
    }

    /// The word at this byte offset.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.segment.word(offset)
    }

    /// The address at which streams and kernels see that word.
    pub fn on_device(&self, offset: usize) -> Result<usize> {
        let all = self.segment.region(0..self.name.len());
        if self.pinned.get().is_none() {
            // SAFETY: the segment outlives the result.
            let pinned = unsafe { self.device.driver().pin(all.address(), all.len()) }?;
            self.pinned.get_or_init(|| pinned);
        }
        let pinned = self.pinned.get().and_then(Option::as_deref);
        Ok(pinned.map_or(all.address(), Memory::address) + offset)
    }
}
