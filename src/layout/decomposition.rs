//! Which rank holds each element of an array of any number of dimensions.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::axis::Axis;
use super::index::LocalIndex;
use super::{Layout, MAX_ELEMENTS};
use crate::error::{Result, ensure};

/// The most dimensions of an array. It is HDF5's limit.
pub(crate) const MOST_DIMENSIONS: usize = 32;

/// Which rank holds each element of an array of any number of dimensions.
///
/// Each axis is cut into parts, and the ranks form a grid with one position for each choice of parts. They are numbered
/// through it in row-major order, as by `MPI_Cart_create`. A rank's elements are its *piece*, which may be empty.
///
/// ```
/// use rankweave::Decomposition;
///
/// // Pencils along the last axis, on 2 x 3 ranks.
/// let pencils = Decomposition::even(&[5, 9, 8], &[2, 3, 1])?;
/// assert_eq!(pencils.piece_shape(4), [2, 3, 8]);
/// assert_eq!(pencils.piece_start(4), [3, 3, 0]);
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Decomposition {
    axes: Vec<Axis>,
    /// The position in the grid of each rank in turn.
    positions: Arc<[usize]>,
}

/// Fails unless `axes` has each of `0..count` once.
pub(crate) fn check_permutation(axes: &[usize], count: usize) -> Result<()> {
    ensure!(
        axes.len() == count && (0..count).all(|axis| axes.contains(&axis)),
        "the axes {axes:?} are not a permutation of the array's {count}"
    );
    Ok(())
}

/// Fails unless a grid of these sizes can be made.
fn count_ranks(grid: &[usize]) -> Result<usize> {
    ensure!(
        (1..=MOST_DIMENSIONS).contains(&grid.len()),
        "a distributed array has 1 to {MOST_DIMENSIONS} dimensions, not {}",
        grid.len()
    );
    let ranks = grid.iter().fold(1, |ranks: usize, &parts| ranks.saturating_mul(parts));
    ensure!((1..=i32::MAX as usize).contains(&ranks), "there cannot be a grid of {grid:?} ranks");
    Ok(ranks)
}

impl Decomposition {
    /// Cuts axis `i` into `grid[i]` parts, as numpy's `array_split` does: the first parts are longer by one.
    pub fn even(shape: &[usize], grid: &[usize]) -> Result<Self> {
        ensure!(shape.len() == grid.len(), "the shape {shape:?} has other dimensions than the grid {grid:?}");
        count_ranks(grid)?;
        let lengths = shape.iter().zip(grid).map(|(&len, &parts)| {
            Vec::from_iter((0..parts).map(|part| len / parts + usize::from(part < len % parts)))
        });
        Self::of_lengths(&Vec::from_iter(lengths))
    }

    /// Slabs: cuts only `axis`, evenly among `ranks`.
    pub fn along(shape: &[usize], axis: usize, ranks: usize) -> Result<Self> {
        Self::even(shape, &slab_grid(shape.len(), axis, ranks)?)
    }

    /// Cuts axis `i` into parts of the lengths `lengths[i]`, which may be 0.
    pub fn of_lengths(lengths: &[impl AsRef<[usize]>]) -> Result<Self> {
        let lengths = Vec::from_iter(lengths.iter().map(AsRef::as_ref));
        let grid = Vec::from_iter(lengths.iter().map(|parts| parts.len()));
        let ranks = count_ranks(&grid)?;
        let shape = Vec::from_iter(
            lengths.iter().map(|parts| parts.iter().fold(0, |sum: usize, &len| sum.saturating_add(len))),
        );
        ensure!(
            shape.iter().fold(1, |count: usize, &len| count.saturating_mul(len.max(1))) <= MAX_ELEMENTS,
            "an array of {shape:?} is too large: the limit is 2^56 elements"
        );
        let axes = lengths.into_iter().map(Axis::ranges).collect();
        Ok(Self { axes, positions: (0..ranks).flat_map(|rank| position_in(&grid, rank)).collect() })
    }

    /// The decomposition of a `grid` in which each rank has a piece of the shape `pieces[rank]`.
    pub(crate) fn of_pieces(grid: &[usize], pieces: &[Vec<usize>]) -> Result<Self> {
        let ranks = count_ranks(grid)?;
        ensure!(
            ranks == pieces.len(),
            "a grid of {grid:?} needs {ranks} ranks, and there are {}",
            pieces.len()
        );
        // For each part of each axis, the first rank that has it.
        let mut firsts = Vec::from_iter(grid.iter().map(|&parts| vec![None; parts]));
        for (rank, piece) in pieces.iter().enumerate() {
            ensure!(
                piece.len() == grid.len(),
                "the piece {piece:?} of rank {rank} has other dimensions than the grid {grid:?}"
            );
            for (axis, part) in position_in(grid, rank).into_iter().enumerate() {
                let first = *firsts[axis][part].get_or_insert(rank);
                ensure!(
                    pieces[first][axis] == piece[axis],
                    "the pieces {:?} of rank {first} and {piece:?} of rank {rank} must be as long along axis {axis}",
                    pieces[first]
                );
            }
        }
        let lengths = firsts.into_iter().enumerate().map(|(axis, firsts)| {
            Vec::from_iter(firsts.into_iter().flatten().map(|rank| pieces[rank][axis]))
        });
        Self::of_lengths(&Vec::from_iter(lengths))
    }

    /// The decomposition of the array whose axis `i` is axis `axes[i]` of this one's. Every element stays on its rank.
    pub fn permuted_axes(&self, axes: &[usize]) -> Result<Self> {
        check_permutation(axes, self.axes.len())?;
        let positions =
            (0..self.ranks()).flat_map(|rank| axes.iter().map(move |&axis| self.position(rank)[axis]));
        Ok(Self {
            axes: axes.iter().map(|&axis| self.axes[axis].clone()).collect(),
            positions: positions.collect(),
        })
    }

    /// The sizes of the whole array.
    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(Axis::len).collect()
    }

    /// The number of ranks that the array is spread over.
    pub fn ranks(&self) -> usize {
        self.positions.len() / self.axes.len()
    }

    /// The sizes of the piece of `rank`, without ghost cells. They are 0 if it is outside the grid.
    pub fn piece_shape(&self, rank: usize) -> Vec<usize> {
        if rank >= self.ranks() {
            return vec![0; self.axes.len()];
        }
        self.axes.iter().zip(self.position(rank)).map(|(axis, &part)| axis.local_len(part)).collect()
    }

    /// Where the piece of `rank` starts in the whole array. A piece is one block of that, unless the decomposition was made
    /// from a block-cyclic [`Layout`].
    ///
    /// # Panics
    /// If the rank is outside the grid.
    pub fn piece_start(&self, rank: usize) -> Vec<usize> {
        let first =
            |(axis, &part): (&Axis, &usize)| axis.global(part, LocalIndex::new(0)).get().min(axis.len());
        self.axes.iter().zip(self.position(rank)).map(first).collect()
    }

    pub(crate) fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// The part of each axis that `rank` has.
    pub(crate) fn position(&self, rank: usize) -> &[usize] {
        &self.positions[rank * self.axes.len()..][..self.axes.len()]
    }

    /// The same as a matrix's layout, if it has two dimensions.
    pub(crate) fn as_layout(&self) -> Option<Layout> {
        let [rows, cols] = &self.axes[..] else { return None };
        let mut ranks = Vec::from_iter(0..self.ranks());
        ranks.sort_by_key(|&rank| self.position(rank));
        Some(Layout::numbered([rows.clone(), cols.clone()], |[row, col]| ranks[row * cols.procs() + col]))
    }
}

/// The grid that has all `ranks` along one axis.
pub(crate) fn slab_grid(dimensions: usize, axis: usize, ranks: usize) -> Result<Vec<usize>> {
    ensure!(axis < dimensions, "an array of {dimensions} dimensions has no axis {axis}");
    Ok((0..dimensions).map(|other| if other == axis { ranks } else { 1 }).collect())
}

/// The indices of entry `number` of a row-major array of the sizes `grid`.
pub(super) fn position_in(grid: &[usize], mut number: usize) -> Vec<usize> {
    let mut position = vec![0; grid.len()];
    for (index, &parts) in position.iter_mut().zip(grid).rev() {
        (*index, number) = (number % parts, number / parts);
    }
    position
}

impl From<&Layout> for Decomposition {
    fn from(layout: &Layout) -> Self {
        let positions = (0..layout.ranks()).flat_map(|rank| layout.coords(rank)).collect();
        Self { axes: layout.axes.to_vec(), positions }
    }
}

impl fmt::Display for Decomposition {
    /// The checksum stands for the lengths of the parts and the order of the ranks, which grow with their number.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grid = Vec::from_iter(self.axes.iter().map(Axis::procs));
        write!(f, "{:?} on a grid of {grid:?} (checksum {:016x})", self.shape(), FxBuildHasher.hash_one(self))
    }
}
