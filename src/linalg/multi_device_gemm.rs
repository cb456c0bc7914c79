//! The engine that splits a rank's GEMMs over all of its devices.
//!
//! The matrices stay on the first device. Each of the others, a *worker*, takes some rows of a block of C. It is
//! sent its rows of A and all of B, a panel at a time, and sends its rows of C back once, after the last panel.

use std::collections::VecDeque;
use std::ops::Range;

use super::engine::{BlockSize, BlockStart, GemmEngine, PanelGemm};
use crate::comm::RelativeSpeeds;
use crate::device::{
    Allocation, Devices, Event, GemmInput, GemmOutput, LocalGemm, PeerCopier, Queue, Stream,
};
use crate::element::{ElementType, ScalarType};
use crate::error::{ErrorKind, Result};
use crate::layout::Mnk;
use crate::memory::{Geometry, Region, Space};

/// The most of k in one GEMM of a worker. Wider panels are cut, so that one part is copied while another is multiplied.
const PANEL: usize = 2048;
/// A worker's panels are double-buffered.
const SLOTS: usize = 2;
/// Each of a worker's buffers starts at a multiple of this.
const ALIGNMENT: usize = 256;
/// The most bytes that aligning them loses.
const PADDING: usize = (1 + 2 * SLOTS) * ALIGNMENT;

/// Every GEMM that it is given must cover all rows of its block. Each device runs BLAS.
pub(super) struct MultiDeviceGemm {
    workers: Vec<Worker>,
    /// A block with fewer multiplications stays on the first device.
    threshold: usize,
    /// The rows of the present block that the first device keeps.
    own_rows: Range<usize>,
}

// The fields drop in this order, so the streams wait for their work before its memory is freed.
struct Worker {
    /// Copies from the first device.
    inward: PeerCopier,
    /// Copies to the first device.
    outward: PeerCopier,
    stream: Stream,
    /// Holds its rows of C, and then the slots, each a panel of A and one of B.
    memory: Allocation,
    /// The fraction of a block's rows that it takes if it has room.
    share: f64,
    /// Its rows of the present block.
    rows: Range<usize>,
    /// The most of k that a slot holds for the present block.
    panel_width: usize,
    /// Whether it has been sent a panel of the present block.
    has_started: bool,
    /// The next to be filled is at the front.
    slots: VecDeque<Slot>,
    /// The end of its latest copy from or to the first device.
    latest_copy: Option<Event>,
}

struct Slot {
    number: usize,
    /// The end of the last GEMM that read it.
    last_read: Option<Event>,
}

/// How much of a block a worker takes.
#[derive(Default)]
struct Portion {
    rows: usize,
    panel_width: usize,
}

impl Portion {
    /// `share` of the rows, or as many as fit in `room` elements. It is nothing if not even a panel of B fits.
    fn fitting(share: f64, Mnk { m, n, k }: Mnk, room: usize) -> Self {
        let panel_width = PANEL.min(k).min(room / (2 * SLOTS * n.max(1)));
        if panel_width == 0 {
            return Self::default();
        }
        let most_rows = (room - SLOTS * panel_width * n) / (n + SLOTS * panel_width).max(1);
        let rows = ((share * m as f64) as usize).min(most_rows);
        // BLAS kernels are quickest on a multiple of their tile size.
        Self { rows: if rows > 1024 { rows / 128 * 128 } else { rows }, panel_width }
    }

    /// The elements of memory that it takes, for a block of `n` columns.
    fn elements(&self, n: usize) -> usize {
        self.rows * n + SLOTS * self.panel_width * (self.rows + n)
    }
}

/// Whether a worker gains more than its copies cost. The block needs `threshold` multiplications, and the worker
/// needs `threshold` / 2²² of them for each element that it receives or returns.
fn is_worthwhile(share: f64, shape: Mnk, threshold: usize) -> bool {
    let [m, n, k] = shape.to_array().map(|len| len as f64);
    let per_element = 1.0 / (1.0 / (share * m) + 1.0 / n + 1.0 / k);
    shape.multiplications() >= threshold.max(1) as f64 && per_element >= (threshold >> 22) as f64
}

impl MultiDeviceGemm {
    /// Real operations each second, if each of `devices` does `rate`.
    pub fn rate(rate: f64, devices: usize) -> f64 {
        rate * devices as f64
    }

    /// Allocates a workspace for the largest of `blocks` on each device but the first. Returns `None` if no other
    /// device would take part.
    ///
    /// A device's share of the rows follows its speed in the precision of `scalar`. Without speeds, all are equal.
    pub fn new(
        devices: &Devices,
        speeds: &RelativeSpeeds,
        scalar: ScalarType,
        blocks: &[BlockSize],
        threshold: usize,
    ) -> Result<Option<Self>> {
        let speeds = if scalar.is_double() { &speeds.double } else { &speeds.single };
        let mut workers = Vec::new();
        for index in 1..devices.len() {
            let share = speeds.as_ref().map_or(1.0 / devices.len() as f64, |speeds| speeds[index]);
            let worker = Worker::new(devices, index, share, blocks, threshold);
            workers.extend(worker.map_err(|why| devices.blame(index, why))?);
        }
        Ok((!workers.is_empty()).then_some(Self { workers, threshold, own_rows: 0..0 }))
    }

    /// Queues a panel on the workers and then on the first device.
    ///
    /// # Safety
    /// As for [`GemmEngine::accumulate`].
    unsafe fn add_panel<'a>(
        &mut self,
        queue: &mut Queue<'_, 'a>,
        gemm: &LocalGemm<'a>,
        is_last: bool,
    ) -> Result<()> {
        let k = gemm.dimensions().k;
        for worker in self.workers.iter_mut().filter(|worker| !worker.rows.is_empty()) {
            let part = sub_gemm(gemm, worker.rows.clone(), 0..k);
            // SAFETY: passed on to the caller.
            unsafe { worker.add_panel(&part, is_last) }
                .map_err(|why| why.within(worker.stream.device().label()))?;
        }
        queue.local_gemm(&sub_gemm(gemm, self.own_rows.clone(), 0..k))?;
        // The caller takes a later event on `queue` to mean that the panel has been read, or that C is complete.
        for copy in self.workers.iter().filter_map(|worker| worker.latest_copy.as_ref()) {
            queue.wait(copy)?;
        }
        Ok(())
    }
}

impl<'a> GemmEngine<'a> for MultiDeviceGemm {
    /// The workers take their rows from the bottom of the block, and the first device keeps the rest.
    fn begin_block(&mut self, BlockStart { size: BlockSize { shape, element }, .. }: BlockStart) {
        let Mnk { m, n, k } = shape;
        let mut left = m;
        for worker in &mut self.workers {
            let room = worker.memory.len().saturating_sub(PADDING) / element;
            let portion = if is_worthwhile(worker.share, shape, self.threshold) {
                Portion::fitting(worker.share, shape, room)
            } else {
                Portion::default()
            };
            worker.rows = left.saturating_sub(portion.rows)..left;
            worker.panel_width = portion.panel_width;
            worker.has_started = false;
            left = worker.rows.start;
            if !worker.rows.is_empty() {
                let device = worker.stream.device();
                log::debug!("{} takes rows {:?} of a {m}x{n}x{k} product", device.label(), worker.rows);
            }
        }
        self.own_rows = 0..left;
    }

    unsafe fn accumulate(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.add_panel(queue, &panel.gemm, false) }
    }

    unsafe fn finish(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.add_panel(queue, &panel.gemm, true) }
    }
}

/// The part of a GEMM with these indices of m and of k.
fn sub_gemm<'a>(gemm: &LocalGemm<'a>, rows: Range<usize>, inner: Range<usize>) -> LocalGemm<'a> {
    let n = gemm.dimensions().n;
    LocalGemm {
        a: gemm.a.part(rows.clone(), inner.clone()),
        b: gemm.b.part(inner, 0..n),
        c: gemm.c.part(rows, 0..n),
        ..*gemm
    }
}

impl Worker {
    /// The worker on the device at `index`, unless no block is worth sending there or it has no room.
    fn new(
        devices: &Devices,
        index: usize,
        share: f64,
        blocks: &[BlockSize],
        threshold: usize,
    ) -> Result<Option<Self>> {
        let device = &devices[index];
        let room = device.available_memory().saturating_sub(PADDING);
        let bytes_for = |&BlockSize { shape, element }: &BlockSize| {
            Portion::fitting(share, shape, room / element).elements(shape.n) * element
        };
        let worthwhile = blocks.iter().filter(|block| is_worthwhile(share, block.shape, threshold));
        let bytes = worthwhile.map(bytes_for).max().unwrap_or(0);
        if bytes == 0 {
            return Ok(None);
        }
        let memory = match Allocation::new(device, Space::Device, bytes + PADDING) {
            // Another process has taken the memory since the cap was set. The first device can do the work.
            Err(full) if full.kind() == ErrorKind::OutOfMemory => return Ok(None),
            memory => memory?,
        };
        Ok(Some(Self {
            inward: PeerCopier::new(devices, 0, index)?,
            outward: PeerCopier::new(devices, index, 0)?,
            stream: device.stream()?,
            memory,
            share,
            rows: 0..0,
            panel_width: 0,
            has_started: false,
            slots: (0..SLOTS).map(|number| Slot { number, last_read: None }).collect(),
            latest_copy: None,
        }))
    }

    /// Queues the copies and GEMMs for its rows of one panel. After the last, it also queues the copy back.
    ///
    /// # Safety
    /// As for [`GemmEngine::accumulate`].
    unsafe fn add_panel(&mut self, gemm: &LocalGemm<'_>, is_last: bool) -> Result<()> {
        let Mnk { m, n, k } = gemm.dimensions();
        let width = self.panel_width;
        let aligned =
            |count: usize, element: ElementType| (count * element.size()).next_multiple_of(ALIGNMENT);
        let c_bytes = aligned(m * n, gemm.c.element);
        let a_bytes = aligned(m * width, gemm.a.element);
        let b_bytes = aligned(width * n, gemm.b.element);
        let buffer_for = |original: Region<'_>, offset: usize| {
            let Geometry { rows, width: row_bytes, .. } = original.geometry();
            self.memory.region().bytes(offset..offset + original.len()).shaped(rows, row_bytes)
        };
        let c = GemmOutput { region: buffer_for(gemm.c.region, 0), ..gemm.c };
        // SAFETY, here and below: passed on to the caller. The events order all uses of the worker's memory.
        let mut queue = unsafe { self.stream.detached() };
        if !self.has_started {
            self.has_started = true;
            // Each block divides the memory anew. So even if C is not read, this call is needed to make the
            // inward copies wait until the previous block has left.
            let old_c = Vec::from_iter((gemm.beta != 0.0.into()).then_some((gemm.c.region, c.region)));
            unsafe { self.inward.copy(&old_c, self.latest_copy.as_ref()) }?;
        }
        for start in (0..k.max(1)).step_by(width) {
            let part = sub_gemm(gemm, 0..m, start..k.min(start + width));
            let slot = &mut self.slots[0];
            let offset = c_bytes + slot.number * (a_bytes + b_bytes);
            let a = GemmInput { region: buffer_for(part.a.region, offset), ..part.a };
            let b = GemmInput { region: buffer_for(part.b.region, offset + a_bytes), ..part.b };
            let copies = [(part.a.region, a.region), (part.b.region, b.region)];
            let copied = unsafe { self.inward.copy(&copies, slot.last_read.as_ref()) }?;
            queue.wait(self.latest_copy.insert(copied))?;
            let beta = if start == 0 { gemm.beta } else { 1.0.into() };
            queue.local_gemm(&LocalGemm {
                alpha: gemm.alpha,
                a,
                b,
                beta,
                c,
                allows_tf32: gemm.allows_tf32,
            })?;
            slot.last_read = Some(queue.record()?);
            self.slots.rotate_left(1);
        }
        if is_last {
            let multiplied = queue.record()?;
            self.latest_copy =
                Some(unsafe { self.outward.copy(&[(c.region, gemm.c.region)], Some(&multiplied)) }?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn small_and_thin_products_stay_on_one_device() {
        let is_spread = |[m, n, k]: [usize; 3]| super::is_worthwhile(0.25, super::Mnk { m, n, k }, 1 << 32);
        assert!(is_spread([8192; 3]));
        assert!(
            ![[1024; 3], [32, 16384, 8192], [1 << 22, 64, 64], [9000, 9000, 0]].into_iter().any(is_spread)
        );
    }
}
