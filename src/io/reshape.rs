//! Where the elements of a reshaped window lie in the file and in a rank's tile. Pure.
//!
//! A rectangle of such a matrix is no hyperslab of the file. So the file is read in *blocks* of whole chunks, and the
//! elements of each block are scattered to their places.

use std::ops::Range;

use super::selection::{ChunkEdges, MOST_CHUNKS, Stripes};
use super::slice::Positions;
use super::window::{Order, Window, in_order};
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{GlobalIndex, GlobalRange, Layout};

/// Some of the positions that a window takes of each axis, by their indices among them.
pub(super) type Block = Vec<Range<usize>>;

pub(super) fn len_of(block: &[Range<usize>]) -> usize {
    block.iter().map(Range::len).product()
}

pub(super) fn hyperslab_of(block: &Block, positions: &[Positions]) -> Vec<Stripes> {
    block.iter().zip(positions).map(|(range, &axis)| Stripes::run(range.clone()).among(axis)).collect()
}

/// Every choice of one entry from each list, with the last list changing fastest.
pub(super) fn combinations<T: Clone>(lists: Vec<Vec<T>>) -> impl Iterator<Item = Vec<T>> {
    (0..lists.iter().map(Vec::len).product()).map(move |mut number: usize| {
        let mut choice = Vec::from_iter(lists.iter().rev().map(|list| {
            let entry = list[number % list.len()].clone();
            number /= list.len();
            entry
        }));
        choice.reverse();
        choice
    })
}

/// Cuts `whole` into blocks that end at the `edges` of chunks. Each has at most `most_chunks` chunks, and at most
/// `limit` elements unless it is one chunk.
pub(super) fn cut(
    whole: &[Range<usize>],
    edges: &[ChunkEdges],
    limit: usize,
    most_chunks: usize,
) -> impl Iterator<Item = Block> + use<> {
    let spans = Vec::from_iter(whole.iter().zip(edges).map(|(range, edges)| edges.span().min(range.len())));
    let mut room = (limit / spans.iter().product::<usize>()).clamp(1, most_chunks);
    let mut ranges =
        Vec::from_iter(whole.iter().zip(edges).zip(spans).rev().map(|((range, edges), span)| {
            let count = room.min(range.len().div_ceil(span));
            room /= count;
            let next =
                |start: usize| (start < range.end).then(|| start..edges.after(start, count).min(range.end));
            Vec::from_iter(std::iter::successors(next(range.start), |last| next(last.end)))
        }));
    ranges.reverse();
    combinations(ranges)
}

/// Blocks of at most `limit` elements that cover a window, which must not be empty. A `chunk` of the file is in one
/// block only, unless it is larger than that, and then its blocks follow each other.
pub(super) fn blocks(
    window: &Window,
    chunk: Option<&[usize]>,
    limit: usize,
) -> impl Iterator<Item = Block> + use<> {
    let whole = Vec::from_iter(window.positions.iter().map(|axis| 0..axis.len));
    let anywhere = vec![ChunkEdges::EVERY_INDEX; whole.len()];
    let of_chunks = match chunk {
        Some(chunk) => {
            let edges = window.positions.iter().zip(chunk).map(|(&axis, &len)| ChunkEdges::new(axis, len));
            cut(&whole, &Vec::from_iter(edges), limit, MOST_CHUNKS)
        }
        None => cut(&whole, &anywhere, limit, usize::MAX),
    };
    of_chunks.flat_map(move |block| cut(&block, &anywhere, limit, usize::MAX))
}

/// Consecutive elements of a block that are also consecutive in a row of the tile.
pub(super) struct Segment {
    /// The place of the first among the block's elements, counted in the window's order.
    pub offset: usize,
    pub row: usize,
    pub cols: Range<usize>,
}

/// The elements of `block` that `rank` owns, if the window's elements fill a matrix with `layout` in `order`.
pub(super) fn segments<'a>(
    window: &Window,
    order: Order,
    block: &Block,
    layout: &'a Layout,
    rank: usize,
) -> impl Iterator<Item = Segment> + use<'a> {
    let (at, width) = (layout.coords(rank), layout.shape()[Cols]);
    let (rows, cols) = (layout.axis(Rows), layout.axis(Cols));
    stretches(window, order, block).enumerate().flat_map(move |(number, stretch)| {
        let touched = stretch.start / width..(stretch.end - 1) / width + 1;
        let own_rows = rows.local_range(at[Rows], GlobalRange::new(touched));
        let own_rows = own_rows.get().zip(rows.runs(at[Rows], own_rows).flat_map(GlobalRange::iter));
        own_rows.flat_map(move |(row, global)| {
            let first = global.get() * width;
            let in_row = stretch.start.saturating_sub(first)..(stretch.end - first).min(width);
            let (before, start) = (number * stretch.len(), stretch.start);
            cols.runs(at[Cols], cols.local_range(at[Cols], GlobalRange::new(in_row))).map(move |run| {
                let local = |index: GlobalIndex| cols.local(at[Cols], index).get();
                let offset = before + first + run.start.get() - start;
                Segment { offset, row, cols: local(run.start)..local(run.end) }
            })
        })
    })
}

/// The elements of `block` in `order`, as ranges of equal length among all that the window takes.
fn stretches(window: &Window, order: Order, block: &Block) -> impl Iterator<Item = Range<usize>> + use<> {
    let lens = window.positions.iter().map(|axis| axis.len);
    let mut axes = in_order(Vec::from_iter(block.iter().cloned().zip(lens)), order);
    // A stretch has the fastest axes that the block has whole, and its part of the next one.
    let (mut first, mut pitch) = (0..1, 1);
    while first.len() == pitch
        && let Some((range, len)) = axes.pop()
    {
        (first, pitch) = (range.start * pitch..range.end * pitch, pitch * len);
    }
    (0..axes.iter().map(|(range, _)| range.len()).product()).map(move |mut number: usize| {
        let (mut start, mut pitch) = (first.start, pitch);
        for (range, len) in axes.iter().rev() {
            start += (range.start + number % range.len()) * pitch;
            (number, pitch) = (number / range.len(), pitch * len);
        }
        start..start + first.len()
    })
}
