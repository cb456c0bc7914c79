//! One allocation from a back end, and how its owner describes it to a peer.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::address_map;
use super::backing::{Handle, Memory, Place};
use super::export_guard::{self, ExportGuard};

/// One allocation from a back end.
pub(crate) struct Block {
    id: u64,
    pub(super) start: usize,
    pub(crate) len: usize,
    pub(super) place: Place,
    pub(crate) memory: Arc<dyn Memory>,
    /// The [`Device::key`] of the device that it was made for.
    device: u64,
    export: OnceLock<Option<Export>>,
    /// Set when something that cannot be stopped may still touch the memory.
    pub(crate) abandoned: AtomicBool,
    /// An [`ExportGuard`] holds a weak reference to this, to learn when the block has been dropped.
    alive: Arc<()>,
    /// Set while it is registered memory, which several threads may read and write at will.
    pub(crate) is_registered: AtomicBool,
    /// Serialises the host's copies to and from registered memory.
    access: Mutex<()>,
}

/// A block as its owner describes it to a peer on the same node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Export {
    /// Unique among the blocks of the owning process.
    pub id: u64,
    pub address: usize,
    pub len: usize,
    /// 1 for device memory, 0 for host memory.
    pub on_device: u64,
    pub handle: Handle,
}

impl Export {
    /// The bit that is set in the id of [foreign](super::Foreign) memory, beside the driver's id for it.
    const FOREIGN: u64 = 1 << 63;

    /// The export of the program's own device memory with this buffer id.
    pub(crate) fn foreign(id: u64, range: Range<usize>, handle: Handle) -> Self {
        Self { id: Self::id_of_foreign(id), address: range.start, len: range.len(), on_device: 1, handle }
    }

    pub(crate) fn id_of_foreign(buffer_id: u64) -> u64 {
        buffer_id | Self::FOREIGN
    }

    pub(crate) fn is_foreign(id: u64) -> bool {
        id & Self::FOREIGN != 0
    }

    /// `None` if peers cannot map the memory.
    pub(crate) fn of(memory: &dyn Memory, id: u64, len: usize) -> Option<Self> {
        let on_device = u64::from(memory.place() == Place::Device);
        Some(Self { id, address: memory.address(), len, on_device, handle: memory.handle()? })
    }
}

impl Block {
    /// A block of `len` bytes of `memory`, for the device with this key.
    pub fn new(memory: Box<dyn Memory>, len: usize, device: u64) -> Box<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);

        let start = memory.address();
        let block = Box::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            start,
            len,
            place: memory.place(),
            memory: memory.into(),
            device,
            export: OnceLock::new(),
            abandoned: AtomicBool::new(false),
            alive: Arc::new(()),
            is_registered: AtomicBool::new(false),
            access: Mutex::new(()),
        });
        // The block is boxed, and so does not move.
        address_map::insert(start..start + len, &raw const *block as usize);
        block
    }

    /// Finds the block whose memory contains `address`.
    ///
    /// # Safety
    /// If there is one, it must live for `'a`.
    #[inline]
    pub(super) unsafe fn around<'a>(address: usize) -> Option<&'a Self> {
        let block = address_map::find(address)?;
        // SAFETY: passed on to the caller.
        Some(unsafe { &*(block as *const Self) })
    }

    pub fn export(&self) -> Option<&Export> {
        self.export.get_or_init(|| Export::of(&*self.memory, self.id, self.len)).as_ref()
    }

    pub fn export_guard(&self) -> ExportGuard {
        let is_on_device = self.memory.place() == Place::Device;
        ExportGuard {
            block: Arc::downgrade(&self.alive),
            _device_memory: is_on_device.then(|| self.memory.clone()),
        }
    }

    /// Marks the block as registered memory until it returns to its pool. Host copies then take its lock.
    pub fn register(&self) {
        self.is_registered.store(true, Ordering::Relaxed);
    }

    /// Keeps other threads' copies out of it, if it is registered.
    #[inline]
    pub(super) fn lock_if_registered(&self) -> Option<MutexGuard<'_, ()>> {
        self.is_registered.load(Ordering::Relaxed).then(|| self.access.lock())
    }

    pub(crate) fn owner(&self) -> u64 {
        self.device
    }

    /// Leaks the memory instead of ever reusing or freeing it.
    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }
}

static FREED_BLOCKS: AtomicU64 = AtomicU64::new(0);

/// Counts the blocks that have been freed. The block of an [`ExportGuard`] can only have been dropped if this has changed.
pub(crate) fn freed_blocks() -> u64 {
    FREED_BLOCKS.load(Ordering::Acquire)
}

impl Drop for Block {
    fn drop(&mut self) {
        address_map::remove(self.start);
        self.alive = Arc::default();
        export_guard::note_dropped(&self.memory);
        FREED_BLOCKS.fetch_add(1, Ordering::Release);
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "block {}", self.id)
    }
}
