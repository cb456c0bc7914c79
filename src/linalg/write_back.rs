//! Supplies the memory in which each block of C is summed, its *accumulator*, and stores the result in C.
//!
//! | Case | Accumulator | Before the GEMMs | After them |
//! |---|---|---|---|
//! | C is on the device | C itself | | |
//! | C is streamed | In the workspace | Upload C, unless beta is 0 | Download each strip |
//! | k is divided among layers | In the workspace | | Reduce-scatter over the layers, and add beta C |

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::channel::{Channel, event_done};
use super::int8::LayerSum;
use super::rank_product::BlockOfC;
use super::roles::PerOperand;
use super::workspace::padded;
use crate::collective::{Pieces, exchange};
use crate::comm::Comm;
use crate::device::{Event, Folding, Mark, StagedCopier};
use crate::element::Fold;
use crate::error::Result;
use crate::memory::Region;
use crate::progress::{self, Track};

pub(super) struct WriteBack<'a> {
    comm: &'a Comm,
    /// A ring of buffers. With two, one block is stored while the next is multiplied.
    buffers: Vec<Region<'a>>,
    /// Receives the layers' partial results.
    inbox: Region<'a>,
    staging_bytes: usize,
    /// For each block, its accumulator once a GEMM may write it.
    accumulators: Channel<Region<'a>>,
    /// For each strip of each block, the end of its last GEMM.
    multiplied: Channel<Event>,
    products_done: Cell<usize>,
}

impl<'a> WriteBack<'a> {
    pub fn new(comm: &'a Comm, buffers: Vec<Region<'a>>, inbox: Region<'a>, staging_bytes: usize) -> Self {
        Self {
            comm,
            buffers,
            inbox,
            staging_bytes,
            accumulators: Channel::new(),
            multiplied: Channel::new(),
            products_done: Cell::new(0),
        }
    }

    /// The accumulator of the next block.
    pub async fn next_accumulator(&self) -> Region<'a> {
        self.accumulators.recv().await
    }

    /// Has the next of [`BlockOfC::strips`] stored once `multiplied` is complete.
    pub fn store_strip_after(&self, multiplied: Event) {
        self.multiplied.send(multiplied);
    }

    /// The number of products whose results are wholly in C on this rank.
    pub fn products_done(&self) -> &Cell<usize> {
        &self.products_done
    }

    /// Prepares and stores all the blocks. It must be polled together with the code that multiplies them.
    pub async fn run(&self, blocks: impl Iterator<Item = BlockOfC<'a>> + Clone) -> Result<()> {
        let mut mover = BlockMover {
            comm: self.comm,
            copier: StagedCopier::new(self.comm.device(), self.staging_bytes)?,
            downloads: VecDeque::new(),
            inbox: self.inbox,
            track: self.comm.track("deliver C"),
        };
        let mut upcoming = blocks.clone().zip(self.buffers.iter().cycle());
        let mut prepared = VecDeque::new();
        for block in blocks {
            let free_buffers = self.buffers.len() - prepared.len();
            for (next, &buffer) in upcoming.by_ref().take(free_buffers) {
                let accumulator = mover.prepare(&next, buffer).await?;
                prepared.push_back(accumulator);
                self.accumulators.send(accumulator);
            }
            let accumulator = prepared.pop_front().expect("this block has been prepared");
            for strip in block.strips() {
                mover.download_during(async { event_done(&self.multiplied.recv().await).await }).await?;
                mover.store(&block, accumulator, strip).await?;
            }
            progress::until_true(|| mover.advance_downloads()).await?;
            if block.ends_product {
                self.products_done.set(self.products_done.get() + 1);
            }
        }
        Ok(())
    }
}

/// Moves data between accumulators and C, on a stream of its own.
struct BlockMover<'a> {
    comm: &'a Comm,
    copier: StagedCopier<'a>,
    /// The strips that are on their way to C, oldest first.
    downloads: VecDeque<Download>,
    inbox: Region<'a>,
    track: Track<'a>,
}

struct Download {
    started: Instant,
    done: Mark,
}

impl<'a> BlockMover<'a> {
    /// Returns the block's accumulator: its part of C if possible, and otherwise `buffer`.
    async fn prepare(&mut self, block: &BlockOfC<'a>, buffer: Region<'a>) -> Result<Region<'a>> {
        let parent = block.parent;
        let c = &parent.c;
        let in_c = || c.region.cells([block.rows.clone(), block.cols.clone()], c.size);
        if !parent.schedule.needs_accumulator() {
            return Ok(in_c());
        }
        let accumulator =
            buffer.shaped(block.rows.len(), block.cols.len() * parent.schedule.accumulator_element());
        if parent.product.reads_c() && parent.schedule.layers() == 1 {
            self.copy(in_c(), accumulator, "upload").await?;
        }
        Ok(accumulator)
    }

    /// Stores a strip whose GEMMs have run, or starts its download. With several layers, the strip is the whole block.
    async fn store(
        &mut self,
        block: &BlockOfC<'a>,
        accumulator: Region<'a>,
        strip: Range<usize>,
    ) -> Result<()> {
        let parent = block.parent;
        let c = &parent.c;
        if parent.schedule.layers() > 1 {
            return self.sum_layers(block, accumulator).await;
        }
        if parent.schedule.needs_accumulator() {
            let rows_of_c = block.rows.start + strip.start..block.rows.start + strip.end;
            let from = accumulator.cells([strip, 0..block.cols.len()], c.size);
            let to = c.region.cells([rows_of_c, block.cols.clone()], c.size);
            self.copier.push(from, to);
            self.downloads.push_back(Download { started: Instant::now(), done: self.copier.mark()? });
        }
        Ok(())
    }

    /// Returns true once all the strips so far are in C.
    fn advance_downloads(&mut self) -> Result<bool> {
        self.copier.advance()?;
        while let Some(oldest) = self.downloads.front()
            && self.copier.has_passed(&oldest.done)?
        {
            self.track.ended(oldest.started, || "download".into());
            self.downloads.pop_front();
        }
        Ok(self.downloads.is_empty())
    }

    /// Awaits `wait`, and keeps the downloads going meanwhile.
    async fn download_during(&mut self, wait: impl Future<Output = Result<()>>) -> Result<()> {
        let mut wait = std::pin::pin!(wait);
        progress::until(|| progress::poll_once(&mut wait).or_else(|| self.advance_downloads().err().map(Err)))
            .await
    }

    /// A reduce-scatter. Each layer receives all layers' partial results for the part of the block that it owns.
    /// It adds them in the order of the layers, so that the result does not depend on timing.
    async fn sum_layers(&mut self, block: &BlockOfC<'a>, accumulator: Region<'a>) -> Result<()> {
        let started = Instant::now();
        let product = &block.parent.product;
        let group = &block.parent.layer_group;
        let Scatter { mut sends, own_part, own_lines } = Scatter::new(block, accumulator);
        // The inbox has a term for each layer, then one for beta C, and then the shifts of exact terms.
        let [rows, cols] = [own_lines.a.len(), own_lines.b.len()];
        let width = cols * block.parent.schedule.accumulator_element();
        let stride = padded(rows * width);
        let slot = |index: usize| self.inbox.bytes(index * stride..(index + 1) * stride);
        let mut terms: Vec<_> = (0..group.len()).map(|index| slot(index).shaped(rows, width)).collect();
        let old_c = slot(group.len()).shaped(rows, cols * block.parent.c.size);
        let rest = self.inbox.bytes((group.len() + 1) * stride..self.inbox.len());
        let mut receives: Pieces<'_> = group.iter().copied().zip(terms.iter().copied()).collect();
        sends.sort_by_key(|(rank, _)| *rank);
        receives.sort_by_key(|(rank, _)| *rank);
        exchange(self.comm, block.layer_sum_key(), &sends, &receives).await?;
        self.track.ended(started, || "gather the layers".into());
        if own_part.is_empty() {
            return Ok(());
        }

        let mut stream = self.comm.device().urgent_stream()?;
        let mut queue = stream.queue();
        if product.reads_c() {
            self.copy(own_part, old_c, "fetch C").await?;
        }
        let sum = if let Some(scaling) = block.parent.scaling {
            let middle = padded(rows * size_of::<i32>());
            let shifts = PerOperand { a: rest.bytes(0..middle), b: rest.bytes(middle..rest.len()) };
            LayerSum { first: terms[0], layers: group.len(), stride, lines: own_lines, shifts, c: old_c }
                .queue(&mut queue, product, scaling)?;
            old_c
        } else {
            if product.reads_c() {
                queue.local_gemm(&product.beta_times_c(old_c))?;
                terms.push(old_c);
            }
            let sum = terms[0];
            queue.fold(&[Folding { to: sum, terms }], Fold::sum_of(product.scalar))?;
            sum
        };
        progress::until_true(|| queue.is_idle()).await?;
        self.copy(sum, own_part, "store the sum").await
    }

    /// Copies, and waits for the copy. `name` is for the trace.
    async fn copy(&mut self, from: Region<'a>, to: Region<'a>, name: &str) -> Result<()> {
        let started = Instant::now();
        self.copier.push(from, to);
        progress::until_true(|| self.copier.has_arrived()).await?;
        self.track.ended(started, || name.into());
        Ok(())
    }
}

/// How a block divides among the layers. Their tiles of C lie end to end along the schedule's `scatter_axis`.
struct Scatter<'a> {
    /// For the rank in each layer, the part of the accumulator that it owns.
    sends: Pieces<'a>,
    /// The part of this rank's tile of C that lies in the block.
    own_part: Region<'a>,
    /// The rows of A and the columns of B that this part is the product of, among those that this rank multiplies.
    own_lines: PerOperand<Range<usize>>,
}

impl<'a> Scatter<'a> {
    fn new(block: &BlockOfC<'a>, accumulator: Region<'a>) -> Self {
        let c = &block.parent.c;
        let axis = block.parent.schedule.scatter_axis;
        let mut in_own_tile = [block.rows.clone(), block.cols.clone()];
        let block_span = in_own_tile[axis].clone();
        let mut own_lines = in_own_tile.clone();
        let mut sends = Pieces::new();
        let mut tile_span = 0..0;
        for &rank in &block.parent.layer_group {
            tile_span = tile_span.end..tile_span.end + c.layout.tile_shape(rank)[axis];
            let mut in_block = [0..block.rows.len(), 0..block.cols.len()];
            in_block[axis] = overlap_within(&block_span, &tile_span);
            sends.push((
                rank,
                accumulator.cells(in_block.clone(), block.parent.schedule.accumulator_element()),
            ));
            if rank == c.comm.rank() {
                own_lines[axis] =
                    block_span.start + in_block[axis].start..block_span.start + in_block[axis].end;
                in_own_tile[axis] = overlap_within(&tile_span, &block_span);
            }
        }
        let [a, b] = own_lines;
        Self { sends, own_part: c.region.cells(in_own_tile, c.size), own_lines: PerOperand { a, b } }
    }
}

/// The part of `frame` that `other` covers, counted from the start of `frame`.
fn overlap_within(frame: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    let offset = |index: usize| index.clamp(frame.start, frame.end) - frame.start;
    offset(other.start)..offset(other.end)
}
