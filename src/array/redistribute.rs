//! Redistribution: copies a matrix from one layout to another, and optionally transposes it.
//!
//! The elements that one rank sends to another are a subset of its rows crossed with a subset of its columns. So a
//! redistribution has three steps:
//!
//! 1. Pack. The sender sorts its rows and its columns by their new owner, into a scratch copy of its tile. That copy
//!    has one rectangle for each peer.
//! 2. Exchange the rectangles. The receiver's scratch copy is sorted by the old owners.
//! 3. Unpack. The receiver moves the rows and columns to their places, and transposes in the same pass.
//!
//! A tile that is already sorted needs no scratch copy, and is sent from or received into directly. If the scratch
//! copies would not fit in memory, the matrix is cut into sub-matrices, called *bands*, which are moved one at a time.

use std::ops::Range;

use super::tile::Tile;
use crate::collective::exchange;
use crate::comm::Agreement;
use crate::device::{Allocation, Gather};
use crate::error::Result;
use crate::layout::MatrixAxis::{self, Cols, Rows};
use crate::layout::{Axis, GlobalRange, Layout, LocalIndex, LocalRange};
use crate::memory::{Copies, Region, Space, slabs};
use crate::progress;
use crate::transport::Key;

/// Groups the local indices that `proc` has on the axis `own` by their owner on the axis `other`.
fn by_owner(own: &Axis, proc: usize, other: &Axis) -> Vec<Vec<LocalRange>> {
    let mut groups = vec![Vec::new(); other.procs()];
    let mut local = LocalRange::new(0..own.local_len(proc));
    for mut global in own.all_runs(proc) {
        while !global.is_empty() {
            let run = other.run_at(global.start);
            let len = run.end.min(global.end) - global.start;
            global.take_front(len);
            groups[run.owner].push(local.take_front(len));
        }
    }
    groups
}

/// The direction of the copy between a tile and its sorted form.
#[derive(Clone, Copy)]
enum Direction {
    /// From the tile to the sorted copy, on the sender.
    Pack,
    /// From the sorted copy to the tile, on the receiver.
    Unpack,
}

/// The send or receive buffer of a tile: its rows and columns, sorted by their owner in another layout.
struct Sorted<'a> {
    tile: Tile<'a>,
    /// The layout of what is sorted. That is the tile, or its transpose if `is_transposing`.
    layout: Layout,
    is_transposing: bool,
    /// For rows and for columns: the range of the sorted copy that each process of the other layout owns.
    spans: [Vec<Range<usize>>; 2],
    /// For rows and for columns: the index list of the gather kernel, or `None` if they are already sorted.
    lists: [Option<Allocation>; 2],
    /// The sorted copy, or `None` if the tile itself is the buffer.
    scratch: Option<Allocation>,
}

impl<'a> Sorted<'a> {
    /// Builds the index lists and allocates the sorted copy. It copies no elements.
    fn new(tile: Tile<'a>, other: &Layout, direction: Direction, is_transposing: bool) -> Result<Self> {
        let layout = if is_transposing { tile.layout.transposed() } else { tile.layout.clone() };
        let (device, at) = (tile.comm.device(), layout.coords(tile.comm.rank()));
        let space = if tile.region.on_device() { Space::Device } else { Space::Host };
        let (mut spans, mut lists) = ([Vec::new(), Vec::new()], [None, None]);
        for dim in MatrixAxis::BOTH.into_iter().filter(|_| !tile.region.is_empty()) {
            let mut end = 0;
            let groups = by_owner(layout.axis(dim), at[dim], other.axis(dim));
            for group in &groups {
                let start = end;
                end += group.iter().map(|range| range.len()).sum::<usize>();
                spans[dim].push(start..end);
            }
            if !groups.iter().flatten().is_sorted_by_key(|range| range.start) {
                let mut list = vec![0; end];
                let in_sorted_order = groups.into_iter().flatten().flat_map(LocalRange::iter);
                for (sorted, local) in in_sorted_order.map(LocalIndex::get).enumerate() {
                    match direction {
                        Direction::Pack => list[sorted] = local as u64,
                        Direction::Unpack => list[local] = sorted as u64,
                    }
                }
                let (own, kept) = (
                    Region::of(bytemuck::cast_slice(&list)),
                    lists[dim].insert(Allocation::new(device, space, 8 * end)?),
                );
                device
                    .stream_for(tile.region)?
                    .scope(|queue| queue.copies(&Copies::one(own, kept.region())))?;
            }
        }
        let moved = is_transposing || lists.iter().any(Option::is_some);
        let scratch = moved.then(|| Allocation::new(device, space, tile.region.len())).transpose()?;
        Ok(Self { tile, layout, is_transposing, spans, lists, scratch })
    }

    /// The memory that is sent or received.
    fn region(&self) -> Region<'_> {
        let [rows, cols] = self.layout.tile_shape(self.tile.comm.rank());
        self.scratch
            .as_ref()
            .map_or(self.tile.region, |scratch| scratch.region().shaped(rows, cols * self.tile.size))
    }

    /// The peers in the layout `other`, in order of rank, each with the rectangle that is sent to it or received from
    /// it. Empty rectangles are left out.
    fn rectangles(&self, other: &Layout) -> Vec<(usize, Region<'_>)> {
        let used = |dim: MatrixAxis| {
            self.spans[dim].iter().cloned().enumerate().filter(|(_, span)| !span.is_empty())
        };
        let crossed = used(Rows).flat_map(|row| used(Cols).map(move |col| (row.clone(), col)));
        let rectangle = |((i, rows), (j, cols))| {
            (other.rank_at([i, j]), self.region().cells([rows, cols], self.tile.size))
        };
        let mut rectangles: Vec<_> = crossed.map(rectangle).collect();
        rectangles.sort_by_key(|(rank, _)| *rank);
        rectangles
    }

    /// Packs or unpacks with the index lists. It does nothing if the tile itself is the buffer.
    fn gather(&self, from: Region<'_>, to: Region<'_>) -> Result<()> {
        if self.scratch.is_none() {
            return Ok(());
        }
        let [rows, cols] = self.lists.each_ref().map(|list| list.as_ref().map(Allocation::region));
        let gather =
            Gather { from, to, rows, cols, size: self.tile.size, is_transposing: self.is_transposing };
        self.tile.comm.device().stream_for(from)?.scope(|queue| queue.gather(&gather))
    }
}

/// The most scratch memory that a rank needs, as sender and receiver together, to move a matrix as one band.
///
/// Both layouts describe the source matrix. With `is_transposing`, `to` is therefore the destination's layout
/// transposed.
fn scratch(from: &Layout, to: &Layout, size: usize, is_transposing: bool) -> usize {
    let in_order = |layout: &Layout| MatrixAxis::BOTH.into_iter().all(|dim| layout.axis(dim).is_in_order());
    let sorted_copy = |own: &Layout| {
        let lists = 8 * own.max_tile_shape().iter().sum::<usize>() + 512;
        own.max_tile_bytes(size).saturating_add(lists)
    };
    // If the other layout is in order, a tile's rows and columns are already sorted by their owner in it.
    let packing = if in_order(to) { 0 } else { sorted_copy(from) };
    let unpacking = if in_order(from) && !is_transposing { 0 } else { sorted_copy(to) };
    packing.saturating_add(unpacking)
}

/// The limit on scratch memory for tiles in host memory.
const HOST_SCRATCH: usize = 128 << 20;

/// The host memory that [`redistribute`] takes on a rank, if both tiles are in host memory.
pub(crate) fn redistribution_scratch(from: &Layout, to: &Layout, size: usize) -> usize {
    scratch(from, to, size, false).min(HOST_SCRATCH)
}

/// Overwrites the matrix `to` with `from`.
///
/// Every rank must call it. The caller must already have checked that all ranks pass the same layouts.
pub(crate) fn redistribute(from: &Tile<'_>, to: &Tile<'_>) -> Result<()> {
    assign(from, to, false)
}

/// As [`redistribute`], but `to` gets the transpose of `from`.
pub(crate) fn transpose(from: &Tile<'_>, to: &Tile<'_>) -> Result<()> {
    assign(from, to, true)
}

pub(super) fn assign(from: &Tile<'_>, to: &Tile<'_>, is_transposing: bool) -> Result<()> {
    let (comm, key, shape) = (from.comm, from.comm.next_key(), from.layout.shape());
    let target = if is_transposing { to.layout.transposed() } else { to.layout.clone() };
    let room = |tile: &Tile<'_>| {
        if tile.region.on_device() {
            comm.device().available_memory()
        } else {
            HOST_SCRATCH.min(2 * comm.limits().slab)
        }
    };
    // All ranks must cut the same bands, so they use the least room of any rank. Only three quarters of it count,
    // because the memory pool may return a block that is a quarter larger than the request.
    let agreement = Agreement { min: (room(from).min(room(to)) / 4 * 3) as u64, ..Agreement::default() };
    let room = progress::block_on(comm.vote(key, "redistribute", Ok(agreement)))?.min as usize;
    let bands = |elements| slabs(shape, elements).map(|band| band.map(GlobalRange::new));
    let fits =
        |band| scratch(&from.layout.slice(band), &target.slice(band), from.size, is_transposing) <= room;
    let mut elements = shape[0] * shape[1];
    while elements > 16 && !bands(elements).all(fits) {
        elements /= 2;
    }
    bands(elements).try_for_each(|band| {
        let [rows, cols] = band;
        let to_band = if is_transposing { [cols, rows] } else { band };
        progress::block_on(move_band(
            from.clone().slice(band),
            to.clone().slice(to_band),
            is_transposing,
            key,
        ))
    })
}

/// Packs, exchanges and unpacks one band. If a rank cannot allocate its buffers, all ranks fail before any sends.
async fn move_band(from: Tile<'_>, to: Tile<'_>, is_transposing: bool, key: Key) -> Result<()> {
    let comm = from.comm;
    let sides = Sorted::new(to, &from.layout, Direction::Unpack, is_transposing).and_then(|incoming| {
        let outgoing = Sorted::new(from, &incoming.layout, Direction::Pack, false)?;
        outgoing.gather(outgoing.tile.region, outgoing.region())?;
        Ok((outgoing, incoming))
    });
    let (outgoing, incoming) = comm.confirm(key, "redistribute", sides).await?;
    exchange(comm, key, &outgoing.rectangles(&incoming.layout), &incoming.rectangles(&outgoing.layout))
        .await?;
    comm.or_poison(incoming.gather(incoming.region(), incoming.tile.region))
}
