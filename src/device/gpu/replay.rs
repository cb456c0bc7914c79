//! A batch of copies that is launched again and again.
//!
//! Small copies are bound by launch latency. So their table stays on the device, and the kernel reports its own
//! completion through a flag in pinned memory, which is sooner than the driver would. A short table is
//! read from pinned memory the first time, in case it does not come again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::memory::{DeviceMemory, Table};
use super::vendor::{Context, Owned};
use crate::error::Result;
use crate::memory::{Geometry, Memory, Region};

/// The device memory starts with the counter of finished thread blocks, and the table follows at this offset.
const COUNTER_BYTES: usize = 256;
/// The pinned memory starts with the completion flag, and a table of at most `SHORT_BYTES` follows at this offset.
const FLAG_BYTES: usize = 256;
const SHORT_BYTES: usize = 63 << 10;

pub(super) struct Replay {
    /// A host copy of the device's table, so that an unchanged one is not uploaded again.
    uploaded: Vec<u8>,
    device: DeviceMemory,
    pinned: Table,
    /// The length of the table in `pinned`.
    pinned_len: usize,
    launches: u64,
}

impl Replay {
    pub const MOST_BYTES: usize = 512 << 10;

    pub fn new(context: &Arc<dyn Context>) -> Result<Self> {
        let device = DeviceMemory::allocate(context, COUNTER_BYTES + Self::MOST_BYTES)?;
        let pinned = Table::new(context, FLAG_BYTES + SHORT_BYTES)?;
        let replay = Self { uploaded: Vec::new(), device, pinned, pinned_len: 0, launches: 0 };
        replay.flag().store(0, Ordering::Relaxed);
        Ok(replay)
    }

    /// The kernel writes the number of its launch to it.
    fn flag(&self) -> &AtomicU64 {
        // SAFETY: it is aligned, and the kernel writes it whole.
        unsafe { &*(self.pinned.address() as *const AtomicU64) }
    }

    /// The arguments of `copy_pieces_and_tell` for the next launch on `stream`, with this table.
    pub fn next(&mut self, table: &[u8], stream: &Owned) -> Result<[usize; 5]> {
        assert!(table.len() <= Self::MOST_BYTES);
        let counter = self.device.address();
        if self.launches == 0 {
            // SAFETY: it is this struct's memory.
            unsafe {
                stream
                    .context
                    .zero(stream.handle, Region::within(&self.device, 0, Geometry::line(COUNTER_BYTES)))
            }?;
        }
        let mut address = counter + COUNTER_BYTES;
        if self.uploaded != table {
            match self.pin_if_new(table) {
                Some(pinned) => address = pinned,
                None => {
                    self.uploaded.clear();
                    // SAFETY: it fits. The driver has taken its own copy of pageable memory when it returns.
                    unsafe {
                        stream.context.copy(stream.handle, table.as_ptr() as usize, address, table.len())
                    }?;
                    self.uploaded.extend_from_slice(table);
                }
            }
        }
        self.launches += 1;
        let is_on_host = address != counter + COUNTER_BYTES;
        Ok([address, counter, self.pinned.address(), self.launches as usize, is_on_host.into()])
    }

    /// Puts a short table in pinned memory and returns its address, unless it is there already or a kernel may be reading.
    fn pin_if_new(&mut self, table: &[u8]) -> Option<usize> {
        if table.len() > SHORT_BYTES || !self.has_run() {
            return None;
        }
        let address = self.pinned.address() + FLAG_BYTES;
        // SAFETY: these bytes have been written, and no kernel is running.
        if unsafe { std::slice::from_raw_parts(address as *const u8, self.pinned_len) } == table {
            return None;
        }
        // SAFETY: it fits.
        unsafe { table.as_ptr().copy_to_nonoverlapping(address as *mut u8, table.len()) };
        self.pinned_len = table.len();
        Some(address)
    }

    /// Whether the latest launch has run.
    pub fn has_run(&self) -> bool {
        self.flag().load(Ordering::Acquire) == self.launches
    }
}
