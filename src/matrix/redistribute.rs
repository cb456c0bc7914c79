//! Moves a matrix from one layout to another.
//!
//! What one rank has for another is some of its rows crossed with some of its columns. So a rank
//! that sorts its rows and its columns by their next owner has one rectangle for each peer, and the
//! receiver undoes the same kind of sort. Where nothing needs sorting, the tile itself is used.

use std::ops::Range;

use super::{OwnedTile, Tile};
use crate::collective::exchange;
use crate::device::{Allocation, DeviceBuffer, Gather, Region, Space};
use crate::error::Result;
use crate::layout::{Axis, Layout};
use crate::transport::progress;

/// The local indices of `proc` on the axis `own`, as ranges, by their process on the axis `other`.
fn by_owner(own: &Axis, proc: usize, other: &Axis) -> Vec<Vec<Range<usize>>> {
    let (mut groups, mut local) = (vec![Vec::new(); other.procs()], 0);
    for mut run in own.runs(proc, 0..own.local_len(proc)) {
        while !run.is_empty() {
            let (owner, end) = other.run_at(run.start);
            let len = end.min(run.end) - run.start;
            groups[owner].push(local..local + len);
            (run.start, local) = (run.start + len, local + len);
        }
    }
    groups
}

/// A tile with its rows and columns sorted by their owner in another layout.
struct Sorted<'a> {
    tile: Tile<'a>,
    /// For rows and for columns: where each owner's are.
    spans: [Vec<Range<usize>>; 2],
    /// For rows and for columns: the list that gathers them, unless they stay where they are.
    lists: [Option<DeviceBuffer<u64>>; 2],
    scratch: Option<Allocation>,
}

impl<'a> Sorted<'a> {
    /// The lists lead from the tile to the sorted copy, or with `inverse` the other way.
    fn new(tile: Tile<'a>, other: &Layout, inverse: bool) -> Result<Self> {
        let (device, at) = (tile.comm.device(), tile.layout.coords(tile.comm.rank()));
        let (mut spans, mut lists) = ([Vec::new(), Vec::new()], [None, None]);
        for dim in (0..2).filter(|_| !tile.region.is_empty()) {
            let mut end = 0;
            let groups = by_owner(tile.layout.axis(dim), at[dim], other.axis(dim));
            for group in &groups {
                let start = end;
                end += group.iter().map(Range::len).sum::<usize>();
                spans[dim].push(start..end);
            }
            if !groups.iter().flatten().is_sorted_by_key(|range| range.start) {
                let mut list = vec![0; end];
                for (sorted, local) in groups.into_iter().flatten().flatten().enumerate() {
                    if inverse { list[local] = sorted as u64 } else { list[sorted] = local as u64 }
                }
                lists[dim] = Some(DeviceBuffer::from_slice(device, &list)?);
            }
        }
        let moved = lists.iter().any(Option::is_some);
        let scratch = moved.then(|| Allocation::new(device, Space::Device, tile.region.len())).transpose()?;
        Ok(Self { tile, spans, lists, scratch })
    }

    fn region(&self) -> Region<'_> {
        let [rows, width, _] = self.tile.region.geometry();
        self.scratch.as_ref().map_or(self.tile.region, |scratch| scratch.region().shaped(rows, width))
    }

    /// The rectangle of each rank of `other` that has one, in order of rank.
    fn rectangles(&self, other: &Layout) -> Vec<(usize, Region<'_>)> {
        let used =
            |dim: usize| self.spans[dim].iter().cloned().enumerate().filter(|(_, span)| !span.is_empty());
        let crossed = used(0).flat_map(|row| used(1).map(move |col| (row.clone(), col)));
        let rectangle = |((i, rows), (j, cols))| {
            (other.rank_at([i, j]), self.region().cells([rows, cols], self.tile.size))
        };
        let mut rectangles: Vec<_> = crossed.map(rectangle).collect();
        rectangles.sort_by_key(|(rank, _)| *rank);
        rectangles
    }

    fn gather(&self, from: Region<'_>, to: Region<'_>) -> Result<()> {
        if self.scratch.is_none() {
            return Ok(());
        }
        let [rows, cols] = self.lists.each_ref().map(|list| list.as_ref().map(|list| list.view().region()));
        let gather = Gather { from, to, rows, cols, size: self.tile.size };
        self.tile.comm.device().stream()?.scope(|queue| queue.gather(&gather))
    }
}

/// The most device memory that [`redistribute`] takes on a rank besides the two tiles.
pub(crate) fn redistribution_scratch(from: &Layout, to: &Layout, size: usize) -> usize {
    let in_order = |layout: &Layout| (0..2).all(|dim| layout.axis(dim).is_in_order());
    // Indices need sorting only by owners that take turns.
    let sorting = |own: &Layout, other| match own.max_tile_shape() {
        [rows, cols] if !in_order(other) => own.max_tile_bytes(size).saturating_add(8 * (rows + cols) + 512),
        _ => 0,
    };
    sorting(from, to).saturating_add(sorting(to, from))
}

/// A copy of the matrix in `layout`. Every rank must call it.
pub(crate) fn redistribute(from: &Tile<'_>, layout: &Layout) -> Result<OwnedTile> {
    let (comm, key) = (from.comm, from.comm.next_key());
    let moved = OwnedTile::new(comm, layout, from.size);
    progress::block_on(async {
        let sides = moved.as_ref().map_err(Clone::clone).and_then(|moved| {
            let outgoing = Sorted::new(from.clone(), layout, false)?;
            outgoing.gather(from.region, outgoing.region())?;
            Ok((outgoing, Sorted::new(moved.borrow(), &from.layout, true)?))
        });
        let (outgoing, incoming) = comm.confirm(key, "redistribute", sides).await?;
        exchange(comm, key, &outgoing.rectangles(layout), &incoming.rectangles(&from.layout)).await?;
        comm.or_poison(incoming.gather(incoming.region(), incoming.tile.region))
    })?;
    moved
}
