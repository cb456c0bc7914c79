//! Words in shared host memory, for the hosts and the streams of several ranks.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Device;
use crate::error::Result;
use crate::memory::{Memory, ShmSegment, ShmSegmentName};

/// They start as 0, and are pinned when a stream first needs them.
pub(crate) struct SharedWords {
    /// It stays `None` if streams run on the host.
    pinned: OnceLock<Option<Box<dyn Memory>>>,
    segment: Arc<ShmSegment>,
    pub name: ShmSegmentName,
    device: Device,
}

impl SharedWords {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let (segment, name) = ShmSegment::new(bytes)?;
        Ok(Self { pinned: OnceLock::new(), segment: segment.into(), name, device: device.clone() })
    }

    /// Maps those of another rank.
    pub fn join(device: &Device, name: ShmSegmentName) -> Result<Self> {
        Ok(Self {
            pinned: OnceLock::new(),
            segment: ShmSegment::join(name)?.into(),
            name,
            device: device.clone(),
        })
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

/// Words that have been dropped, and are still pinned. The fields drop in this order.
struct Dropped {
    _pinned: Box<dyn Memory>,
    _segment: Arc<ShmSegment>,
}

static DROPPED: Mutex<Vec<Dropped>> = Mutex::new(Vec::new());
static HAS_DROPPED: AtomicBool = AtomicBool::new(false);

impl Drop for SharedWords {
    fn drop(&mut self) {
        if let Some(pinned) = self.pinned.take().flatten() {
            DROPPED.lock().push(Dropped { _pinned: pinned, _segment: self.segment.clone() });
            HAS_DROPPED.store(true, Ordering::Release);
        }
    }
}

impl SharedWords {
    /// Frees those that have been dropped. Unpinning may wait for the device, so it is put off unless `may_wait` says yes.
    #[inline]
    pub fn free_dropped(may_wait: fn() -> bool) {
        if HAS_DROPPED.load(Ordering::Relaxed) && may_wait() && HAS_DROPPED.swap(false, Ordering::Acquire) {
            let dropped = std::mem::take(&mut *DROPPED.lock());
            drop(dropped);
        }
    }
}
