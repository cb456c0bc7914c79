//! Cuts a rank's tile into pieces that are each one regular hyperslab of the file. Pure.

use std::ops::Range;

use super::slice::Positions;
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{Axis, GlobalRange, Layout, LocalRange, MatrixAxis};
use crate::memory::slabs;

/// A run of the file that is shorter than this costs less for its bytes than for being a run of its own.
pub(super) const LEAST_RUN: usize = 4096;
/// The most chunks in one transfer. HDF5 takes some KiB of memory for each.
pub(super) const MOST_CHUNKS: usize = 1024;

/// `count` runs of `block` indices, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stripes {
    pub start: usize,
    pub stride: usize,
    pub count: usize,
    pub block: usize,
}

impl Stripes {
    pub fn run(indices: Range<usize>) -> Self {
        Self { start: indices.start, stride: 1, count: 1, block: indices.len() }
    }

    pub fn len(&self) -> usize {
        self.count * self.block
    }

    /// The index after the last, or `usize::MAX` if there is no room for that.
    pub fn end(&self) -> usize {
        self.count
            .saturating_sub(1)
            .saturating_mul(self.stride)
            .saturating_add(self.start)
            .saturating_add(self.block)
    }

    /// Whether any of `positions` is one of these indices.
    pub fn meets(&self, positions: Positions) -> bool {
        let mut between = positions.count_below(self.start)..positions.count_below(self.end());
        between.any(|index| self.count == 1 || (positions.at(index) - self.start) % self.stride < self.block)
    }

    /// These indices of `positions`, as indices of their axis. If the positions have gaps, these must be one run.
    pub fn among(self, positions: Positions) -> Self {
        let start = positions.at(self.start);
        if positions.step == 1 {
            return Self { start, ..self };
        }
        assert_eq!(self.count, 1, "stripes of positions with gaps are no hyperslab");
        Self { start, stride: positions.step, count: self.block, block: 1 }
    }
}

impl From<Positions> for Stripes {
    fn from(positions: Positions) -> Self {
        Self::run(0..positions.len).among(positions)
    }
}

/// A rectangle of a tile, and the rows and columns of the matrix that are transferred for it.
pub(super) struct Piece {
    pub local: [Range<usize>; 2],
    pub stripes: [Stripes; 2],
}

impl Piece {
    /// The number of the tile's elements.
    pub fn len(&self) -> usize {
        self.local[Rows].len() * self.local[Cols].len()
    }
}

/// The global indices of `local`, each with the local ones that they are. There are at most three for a cyclic axis: a
/// cut block, whole blocks, and another cut block.
fn stripes(axis: &Axis, proc: usize, local: LocalRange) -> Vec<(Range<usize>, Stripes)> {
    let (mut all, mut at) = (Vec::<(Range<usize>, Stripes)>::new(), local.start.get());
    for run in axis.runs(proc, local).map(GlobalRange::get) {
        let local = at..at + run.len();
        at = local.end;
        match all.last_mut() {
            Some((so_far, last))
                if last.block == run.len()
                    && (last.count == 1 || last.start + last.count * last.stride == run.start) =>
            {
                (last.stride, so_far.end) = ((run.start - last.start) / last.count, at);
                last.count += 1;
            }
            _ => all.push((local, Stripes::run(run))),
        }
    }
    all
}

/// The pieces of the tile of `rank`, each with just the tile's own elements. None has more than `limit`.
pub(super) fn pieces(layout: &Layout, rank: usize, limit: usize) -> impl Iterator<Item = Piece> {
    let at = layout.coords(rank);
    slabs(layout.tile_shape(rank), limit).flat_map(move |slab| {
        let [rows, cols] = MatrixAxis::BOTH
            .map(|dim| stripes(layout.axis(dim), at[dim], LocalRange::new(slab[dim].clone())));
        rows.into_iter().flat_map(move |(local_rows, rows)| {
            cols.clone().into_iter().map(move |(local_cols, cols)| Piece {
                local: [local_rows.clone(), local_cols],
                stripes: [rows, cols],
            })
        })
    })
}

/// Whether the tiles lie in a contiguous dataset as so many short runs that it is better to transfer whole rows.
pub(super) fn has_short_runs(layout: &Layout, size: usize) -> bool {
    const FEW_RUNS: usize = 1024;
    let [height, width] = MatrixAxis::BOTH.map(|dim| {
        // The first run of a cyclic axis may be a cut block.
        let axis = layout.axis(dim);
        (0..axis.procs())
            .flat_map(|proc| axis.all_runs(proc).take(2))
            .map(|run| run.len())
            .fold(0, usize::max)
    });
    let run = size * if width == layout.shape()[Cols] { height * width } else { width };
    run < LEAST_RUN && layout.max_tile_bytes(size) > FEW_RUNS * run
}

/// Where chunks end along one axis of a matrix. Index `i` lies at `start + i * step` in the file, and a chunk there is
/// `chunk` long.
#[derive(Clone, Copy)]
pub(super) struct ChunkEdges {
    start: usize,
    step: usize,
    chunk: usize,
}

impl ChunkEdges {
    pub const EVERY_INDEX: Self = Self { start: 0, step: 1, chunk: 1 };

    pub fn new(Positions { start, step, .. }: Positions, chunk: usize) -> Self {
        if step < chunk { Self { start, step, chunk } } else { Self::EVERY_INDEX }
    }

    /// The most indices in one chunk.
    pub fn span(self) -> usize {
        self.chunk.div_ceil(self.step)
    }

    /// The first index after `count` chunks, of which the first holds `index`.
    pub fn after(self, index: usize, count: usize) -> usize {
        let first = (self.start + index * self.step) / self.chunk;
        ((first + count).saturating_mul(self.chunk) - self.start).div_ceil(self.step)
    }

    /// Ranges that cover the indices of `proc`, share no chunk, and touch at most `count` chunks each. They pass over
    /// the indices of others only where those are fewer than `gap`, or than a chunk has.
    fn cover(self, axis: &Axis, proc: usize, count: usize, gap: usize) -> Vec<Range<usize>> {
        let (mut ranges, mut end, gap) = (Vec::<Range<usize>>::new(), 0, gap.max(self.span()));
        for mut run in axis.all_runs(proc).map(GlobalRange::get) {
            while !run.is_empty() {
                match ranges.last_mut() {
                    Some(last) if run.start < end && run.start - last.end < gap => {
                        last.end = run.end.min(end)
                    }
                    _ => {
                        end = self.after(run.start, count);
                        ranges.push(run.start..run.end.min(end));
                    }
                }
                run.start = end;
            }
        }
        ranges
    }
}

/// The pieces of the tile of `rank`, each as one rectangle of the matrix that may also have other ranks' elements.
///
/// No rectangle has more than `limit` elements of `size` bytes. A chunk is in one piece only, unless it is larger than
/// that, and then its pieces follow each other.
pub(super) fn covering_pieces(
    layout: &Layout,
    rank: usize,
    edges: Option<[ChunkEdges; 2]>,
    size: usize,
    limit: usize,
) -> impl Iterator<Item = Piece> {
    let (at, [height, width]) = (layout.coords(rank), layout.shape());
    let (edges, most_chunks) =
        edges.map_or(([ChunkEdges::EVERY_INDEX; 2], usize::MAX), |edges| (edges, MOST_CHUNKS));
    let [chunk_height, chunk_width] = [edges[Rows].span().min(height), edges[Cols].span().min(width)];
    let across = (limit / (chunk_height * chunk_width).max(1)).clamp(1, most_chunks);
    let cols = edges[Cols].cover(layout.axis(Cols), at[Cols], across, LEAST_RUN / size);
    let widest = cols.iter().map(Range::len).fold(1, usize::max);
    let down = (limit / (chunk_height * widest).max(1))
        .min(most_chunks / widest.div_ceil(chunk_width.max(1)))
        .max(1);
    // Every piece costs a vote, so a gap between rows must be longer than one within a row to be worth passing by.
    let rows = edges[Rows].cover(layout.axis(Rows), at[Rows], down, 16 * LEAST_RUN / (widest * size));
    let blocks =
        rows.into_iter().flat_map(move |rows| cols.clone().into_iter().map(move |cols| [rows.clone(), cols]));
    let pieces = blocks.flat_map(move |block| {
        slabs([block[Rows].len(), block[Cols].len()], limit).map(move |slab| {
            let global = MatrixAxis::BOTH
                .map(|dim| block[dim].start + slab[dim].start..block[dim].start + slab[dim].end);
            let local = layout.local_ranges(rank, global.clone().map(GlobalRange::new));
            Piece { local: local.map(LocalRange::get), stripes: global.map(Stripes::run) }
        })
    });
    pieces.filter(|piece| piece.len() > 0)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::layout::Grid;

    fn pair(rng: &mut SmallRng, range: Range<usize>) -> [usize; 2] {
        [(); 2].map(|()| rng.random_range(range.clone()))
    }

    fn random_layout(rng: &mut SmallRng) -> Layout {
        let [p, q] = pair(rng, 1..4);
        Layout::block_cyclic(pair(rng, 0..30), pair(rng, 1..7), Grid::new(p, q).unwrap()).unwrap()
    }

    fn indices(stripes: Stripes) -> impl Iterator<Item = usize> {
        (0..stripes.count)
            .flat_map(move |run| (0..stripes.block).map(move |i| stripes.start + run * stripes.stride + i))
    }

    #[test]
    fn pieces_cover_a_matrix_once_and_name_the_right_elements() {
        let mut rng = SmallRng::seed_from_u64(3);
        for _ in 0..300 {
            let (layout, limit) = (random_layout(&mut rng), rng.random_range(1..200));
            let mut seen = ndarray::Array2::<u32>::zeros(layout.shape());
            for rank in 0..layout.ranks() {
                for Piece { local, stripes } in pieces(&layout, rank, limit) {
                    assert_eq!(local.clone().map(|range| range.len()), stripes.map(|stripes| stripes.len()));
                    assert!(local[Rows].len() * local[Cols].len() <= limit);
                    for (i, row) in local[Rows].clone().zip(indices(stripes[Rows])) {
                        for (j, col) in local[Cols].clone().zip(indices(stripes[Cols])) {
                            assert_eq!(layout.global_index(rank, [i, j]), [row, col]);
                            seen[[row, col]] += 1;
                        }
                    }
                }
            }
            assert!(seen.iter().all(|&times| times == 1));
        }
    }

    #[test]
    fn covering_pieces_fill_a_tile_once_and_never_come_back_to_a_chunk() {
        let mut rng = SmallRng::seed_from_u64(4);
        for _ in 0..2000 {
            let (layout, limit) = (random_layout(&mut rng), rng.random_range(1..200));
            let (start, step, chunk) = (pair(&mut rng, 0..9), pair(&mut rng, 1..4), pair(&mut rng, 1..20));
            let positions =
                [0, 1].map(|i| Positions { start: start[i], step: step[i], len: layout.shape()[i] });
            let edges = Some([0, 1].map(|i| ChunkEdges::new(positions[i], chunk[i])));
            let (rank, size) = (rng.random_range(0..layout.ranks()), 1 << rng.random_range(0..18));
            let mut seen = ndarray::Array2::<u32>::zeros(layout.tile_shape(rank));
            // For each chunk, the number of the last piece that touched it.
            let mut last_read = BTreeMap::new();
            for (number, Piece { local, stripes }) in
                covering_pieces(&layout, rank, edges, size, limit).enumerate()
            {
                assert!(stripes[Rows].len() * stripes[Cols].len() <= limit);
                seen.slice_mut(ndarray::s![local[Rows].clone(), local[Cols].clone()])
                    .map_inplace(|times| *times += 1);
                let [rows, cols] = [0, 1]
                    .map(|i| Vec::from_iter(indices(stripes[i]).map(|at| positions[i].at(at) / chunk[i])));
                for place in rows.iter().flat_map(|row| cols.iter().map(move |col| [*row, *col])) {
                    let before = last_read.insert(place, number).unwrap_or(number);
                    assert!(before == number || before + 1 == number && chunk[0] * chunk[1] > limit);
                }
            }
            assert!(seen.iter().all(|&times| times == 1));
        }
    }
}
