//! SUMMA: one loop over a ring of panels.
//!
//! For each panel, its owners broadcast their part of A along the process rows and their part of B
//! down the process columns, and every rank adds the product of the two to its tile of C.
//!
//! - Panel i arrives in slot i mod `slots`, once the GEMM that last read that slot has run.
//! - Its GEMM is queued when it has arrived. The GEMMs run in order, on one stream.
//! - So `slots` − 1 panels travel while one is multiplied.

use std::ops::Range;

use futures_util::future::try_join;
use futures_util::stream::{FuturesOrdered, StreamExt};

use super::Product;
use super::panels::{Panel, panels};
use crate::collective::broadcast;
use crate::comm::Comm;
use crate::device::{Allocation, Copies, Event, LocalGemm, Queue, Region, Space};
use crate::element::Op;
use crate::error::Result;
use crate::layout::Layout;
use crate::matrix::Tile;
use crate::transport::{Key, progress};

pub(super) fn multiply(
    product: &Product,
    schedule: Schedule,
    operands: [&Tile<'_>; 2],
    c: &Tile<'_>,
) -> Result<()> {
    let lines = c.comm.row_and_column(&c.layout)?;
    // Which dimension of each operand, as it is stored, is k.
    let inner = [0, 1].map(|index| if product.ops[index] == Op::N { 1 - index } else { index });
    let panels = panels([0, 1].map(|index| operands[index].layout.axis(inner[index])), schedule.width);
    log::debug!("SUMMA: {} panels of up to {}, {} slots", panels.len(), schedule.width, schedule.slots);
    let side = |index: usize| {
        Side::new(index, operands[index], inner[index], &lines[index], &panels, schedule.slots)
    };
    let sides = c.comm.agree_on("gemm", side(0).and_then(|a| Ok([a, side(1)?])))?;
    c.comm.or_poison(progress::block_on(summa(product, &panels, schedule.slots, &sides, c)))
}

async fn summa(
    product: &Product,
    panels: &[Panel],
    slots: usize,
    [a, b]: &[Side<'_>; 2],
    c: &Tile<'_>,
) -> Result<()> {
    let mut stream = c.comm.device().stream()?;
    let mut queue = stream.queue();
    let mut last_read: Vec<Option<Event>> = vec![None; slots];
    let (mut arriving, mut requested) = (FuturesOrdered::new(), 0);
    for index in 0..panels.len() {
        while requested < panels.len().min(index + slots) {
            let (panel, slot) = (&panels[requested], requested % slots);
            let (freed, keys) = (last_read[slot].take(), [a.line.next_key(), b.line.next_key()]);
            arriving.push_back(async move {
                progress::until_true(|| freed.as_ref().map_or(Ok(true), Event::is_complete)).await?;
                try_join(a.share(panel, slot, keys[0]), b.share(panel, slot, keys[1])).await
            });
            requested += 1;
        }
        let (a, b) = arriving.next().await.expect("this panel has been requested")?;
        let beta = if index == 0 { product.beta } else { 1.0.into() };
        let (a, b) = ((a, product.ops[0]), (b, product.ops[1]));
        let gemm = LocalGemm { scalar: product.scalar, alpha: product.alpha, a, b, beta, c: c.region };
        launch(c.comm, &mut queue, &gemm).await?;
        last_read[index % slots] = Some(queue.record()?);
    }
    progress::until_true(|| queue.is_idle()).await
}

/// Queues a GEMM. A long one on a shared GPU waits for its turn, and keeps that until it has run.
async fn launch<'a>(comm: &Comm, queue: &mut Queue<'_, 'a>, gemm: &LocalGemm<'a>) -> Result<()> {
    let is_long = gemm.dimensions().into_iter().fold(1, usize::saturating_mul) >= comm.limits().turn;
    let Some(turns) = comm.engine().setup().turns.as_ref().filter(|_| is_long) else {
        return queue.local_gemm(gemm);
    };
    let _turn = progress::until(|| {
        progress::hurry();
        turns.take()
    })
    .await;
    queue.local_gemm(gemm)?;
    progress::until_true(|| {
        progress::hurry();
        queue.is_idle()
    })
    .await
}

/// C = beta C, which is all there is to do when the product is empty or zero.
pub(super) fn scale(product: &Product, c: &Tile<'_>) -> Result<()> {
    let [rows, cols] = c.shape();
    let (a, b) = ((c.region.part(0..rows, 0..0), Op::N), (c.region.cells([0..0, 0..cols], c.size), Op::N));
    let gemm =
        LocalGemm { scalar: product.scalar, alpha: product.alpha, a, b, beta: product.beta, c: c.region };
    c.comm.device().stream()?.scope(|queue| queue.local_gemm(&gemm))
}

/// How wide the panels are, and how many a rank holds at once. The same on all ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    width: usize,
    slots: usize,
}

impl Schedule {
    pub const NARROWEST: Self = Self { width: 1, slots: 1 };

    /// The best schedule that fits in `available` bytes.
    pub fn choose(product: &Product, c: &Tile<'_>, k: usize, available: usize) -> Self {
        // From these widths on, a GEMM runs within a few percent of its peak.
        // On a shared GPU nothing overlaps, and each panel costs a switch between the ranks.
        let efficient = match c.comm.topology() {
            _ if c.comm.device().is_cpu() => 512,
            topology if topology.shares_a_device() && c.comm.is_all_ipc() => 8192,
            _ => 2048,
        };
        // Small tiles get wider panels, so that a step is worth its messages.
        let worthwhile = (1 << 20) / c.layout.max_tile_shape().iter().sum::<usize>().max(1);
        let suited = if c.comm.size() == 1 { k } else { worthwhile.max(efficient) };
        let mut schedule = Self { width: product.panel.unwrap_or(suited).min(k), slots: 3 };
        while schedule.memory(&c.layout, c.size) > available && schedule.slots * schedule.width > 1 {
            if schedule.width > 1 { schedule.width /= 2 } else { schedule.slots -= 1 }
        }
        schedule
    }

    /// The most bytes that the slots take on a rank.
    pub fn memory(self, c: &Layout, size: usize) -> usize {
        let slot = |outer: usize| {
            outer.saturating_mul(self.width).saturating_mul(size).saturating_add(255) / 256 * 256
        };
        let [a, b] = c.max_tile_shape().map(slot);
        if c.ranks() == 1 { 0 } else { a.saturating_add(b).saturating_mul(self.slots) }
    }
}

/// One operand, and the ranks among which its panels are shared.
struct Side<'a> {
    /// 0 for A, 1 for B.
    index: usize,
    tile: &'a Tile<'a>,
    /// Which dimension of the tile is k.
    inner: usize,
    line: &'a Comm,
    slots: Vec<Allocation>,
}

impl<'a> Side<'a> {
    fn new(
        index: usize,
        tile: &'a Tile<'a>,
        inner: usize,
        line: &'a Comm,
        panels: &[Panel],
        slots: usize,
    ) -> Result<Self> {
        let mut side = Self { index, tile, inner, line, slots: Vec::new() };
        for slot in 0..slots {
            let stored =
                panels.iter().skip(slot).step_by(slots).filter(|panel| side.in_place(panel).is_none());
            let len =
                stored.map(|panel| panel.width).max().unwrap_or(0) * tile.shape()[1 - inner] * tile.size;
            side.slots.push(Allocation::new(line.device(), Space::Device, len)?);
        }
        Ok(side)
    }

    /// The indices `range` of k in a tile or a slot.
    fn strip<'r>(&self, region: Region<'r>, range: Range<usize>) -> Region<'r> {
        let outer = 0..self.tile.shape()[1 - self.inner];
        region.cells(if self.inner == 0 { [range, outer] } else { [outer, range] }, self.tile.size)
    }

    /// The panel where it lies in this rank's tile, if it can be sent and multiplied from there.
    fn in_place(&self, panel: &Panel) -> Option<Region<'a>> {
        let ([range], true) = (&panel.local[self.index][..], panel.owners[self.index] == self.line.rank())
        else {
            return None;
        };
        let strip = self.strip(self.tile.region, range.clone());
        // The other routes would pack a strided panel again for each peer.
        (strip.is_contiguous() || self.line.is_all_ipc()).then_some(strip)
    }

    /// Brings this side of a panel to all ranks of the line, and returns where it is on this one.
    async fn share(&self, panel: &Panel, slot: usize, key: Key) -> Result<Region<'_>> {
        let owner = panel.owners[self.index];
        let data = match self.in_place(panel) {
            Some(strip) => strip,
            None => {
                let mut shape = self.tile.shape();
                shape[self.inner] = panel.width;
                let slot = self.slots[slot].region().shaped(shape[0], shape[1] * self.tile.size);
                if owner == self.line.rank() {
                    self.pack(panel, slot).await?;
                }
                slot
            }
        };
        broadcast(self.line, key, owner, data).await?;
        Ok(data)
    }

    async fn pack(&self, panel: &Panel, slot: Region<'_>) -> Result<()> {
        let (mut copies, mut at) = (Copies::default(), 0);
        for range in &panel.local[self.index] {
            copies.push(self.strip(self.tile.region, range.clone()), self.strip(slot, at..at + range.len()));
            at += range.len();
        }
        let mut stream = self.line.device().urgent_stream()?;
        let mut queue = stream.queue();
        queue.copies(&copies)?;
        progress::until_true(|| queue.is_idle()).await
    }
}
