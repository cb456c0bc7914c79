//! Process grids and the index arithmetic of distributed matrices and arrays. Nothing here calls MPI or a device.

mod axis;
mod cube;
mod decomposition;
mod grid;
mod index;
mod matrix_axis;
mod overlap;
mod roles;
mod triangle;

use std::fmt;
use std::sync::Arc;

pub(crate) use axis::{Axis, Overlap};
pub(crate) use cube::Cube;
pub use decomposition::Decomposition;
pub(crate) use decomposition::{MOST_DIMENSIONS, check_permutation, slab_grid};
pub use grid::Grid;
pub(crate) use index::{GlobalIndex, GlobalRange, LocalIndex, LocalRange};
pub(crate) use matrix_axis::MatrixAxis;
use matrix_axis::MatrixAxis::{Cols, Rows};
pub(crate) use overlap::{Series, Starts, Wanted};
pub(crate) use roles::{Mnk, Role, Side};
pub(crate) use triangle::Staircase;
pub use triangle::Triangle;

use crate::element::Op;
use crate::error::{Result, ensure};

/// The most rows, columns or elements that a matrix may have. It keeps every byte count in 64 bits.
const MAX_ELEMENTS: usize = 1 << 56;

/// The shape of a layout's process grid, and the order in which ranks are placed on it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Arrangement {
    /// The numbers of process rows and process columns.
    pub procs: [usize; 2],
    /// Whether the order is column-major. It is false for a single row or column, where both orders are the same.
    pub by_column: bool,
}

/// A permutation between ranks and *grid numbers*, which count a grid's positions in row-major or column-major order.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Renumbering {
    rank_of_number: Vec<usize>,
    number_of_rank: Vec<usize>,
}

/// Which rank holds each element of a matrix.
///
/// A rank's elements form its *tile*: a row-major matrix that keeps them in their global order.
///
/// ```
/// use rankweave::{Grid, Layout};
///
/// let layout = Layout::block_cyclic([10, 7], [2, 3], Grid::new(2, 2)?)?;
/// assert_eq!(layout.tile_shape(0), [6, 4]);
/// assert_eq!(layout.global_index(0, [2, 3]), [4, 6]);
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    axes: [Axis; 2],
    /// Whether ranks are numbered down the grid's columns instead of along its rows.
    by_column: bool,
    /// Present if the ranks are in neither row-major nor column-major order. Otherwise a rank is its grid number.
    renumbered: Option<Arc<Renumbering>>,
}

impl Layout {
    /// The two-dimensional block-cyclic layout of ScaLAPACK, with blocks of `block` rows and columns.
    pub fn block_cyclic(shape: [usize; 2], block: [usize; 2], grid: Grid) -> Result<Self> {
        let [rows, cols] = shape;
        ensure!(!block.contains(&0), "a block of {}x{} is empty", block[0], block[1]);
        ensure!(
            rows.max(1).checked_mul(cols.max(1)).is_some_and(|count| count <= MAX_ELEMENTS),
            "a {rows}x{cols} matrix is too large: the limit is 2^56 elements"
        );
        Ok(Self::of_axes(
            Axis::cyclic(rows, grid.rows(), block[0]),
            Axis::cyclic(cols, grid.cols(), block[1]),
        ))
    }

    /// One block for each rank: the quickest layout to read, write and multiply.
    pub fn blocked(shape: [usize; 2], grid: Grid) -> Result<Self> {
        let block = [shape[0].div_ceil(grid.rows()).max(1), shape[1].div_ceil(grid.cols()).max(1)];
        Self::block_cyclic(shape, block, grid)
    }

    pub(crate) fn of_axes(rows: Axis, cols: Axis) -> Self {
        Self { axes: [rows, cols], by_column: false, renumbered: None }
    }

    /// The layout that has rank `rank_at([row, col])` at each position of the process grid.
    pub(crate) fn numbered([rows, cols]: [Axis; 2], rank_at: impl Fn([usize; 2]) -> usize) -> Self {
        let width = cols.procs();
        let position = |number: usize| [number / width, number % width];
        let by_row = Self::of_axes(rows, cols);
        let rank_of_number = Vec::from_iter((0..by_row.ranks()).map(|number| rank_at(position(number))));
        // A row-major or column-major order needs no table.
        for layout in [by_row.clone(), by_row.clone().numbered_by_column()] {
            if (0..layout.ranks()).all(|number| layout.rank_at(position(number)) == rank_of_number[number]) {
                return layout;
            }
        }
        let mut number_of_rank = vec![0; rank_of_number.len()];
        for (number, &rank) in rank_of_number.iter().enumerate() {
            number_of_rank[rank] = number;
        }
        Self { renumbered: Some(Arc::new(Renumbering { rank_of_number, number_of_rank })), ..by_row }
    }

    /// The same blocks, with the ranks numbered down the grid's columns.
    #[must_use]
    pub fn numbered_by_column(self) -> Self {
        Self { by_column: true, ..self }
    }

    /// The same blocks, with the first on process row `first[0]` and process column `first[1]`. These are
    /// ScaLAPACK's `RSRC` and `CSRC`.
    pub fn starting_at(self, first: [usize; 2]) -> Result<Self> {
        let [rows, cols] = self.arrangement().procs;
        self.check_cyclic()?;
        ensure!(first[0] < rows && first[1] < cols, "a {rows}x{cols} grid has no process {first:?}");
        Ok(Self { axes: MatrixAxis::BOTH.map(|dim| self.axes[dim].rotated(first[dim])), ..self })
    }

    /// The same layout, but with a first block of `shape` rows and columns. These are the `IMB` and `INB` of PBLAS.
    pub fn first_block(self, shape: [usize; 2]) -> Result<Self> {
        ensure!(!shape.contains(&0), "a block of {}x{} is empty", shape[0], shape[1]);
        self.check_cyclic()?;
        Ok(Self { axes: MatrixAxis::BOTH.map(|dim| self.axes[dim].with_first(shape[dim])), ..self })
    }

    fn check_cyclic(&self) -> Result<()> {
        ensure!(self.axes.iter().all(Axis::is_cyclic), "the layout {self} is not block-cyclic");
        Ok(())
    }

    /// A matrix of `width` columns whose rows are distributed as `rows`. Each row is whole on one rank.
    pub(crate) fn of_rows(rows: Axis, width: usize) -> Self {
        Self::of_axes(rows, Axis::even(width, 1))
    }

    /// The layout of the transposed matrix in which every element stays on its rank.
    ///
    /// An operand that GEMM is to transpose needs no redistribution when it is stored this way.
    pub fn transposed(&self) -> Self {
        Self {
            axes: [self.axes[Cols].clone(), self.axes[Rows].clone()],
            by_column: !self.by_column,
            renumbered: self.renumbered.clone(),
        }
    }

    /// The layout of op(X), if this is the layout of X. It also gives that of X from that of op(X).
    pub(crate) fn under(&self, op: Op) -> Self {
        if op == Op::N { self.clone() } else { self.transposed() }
    }

    /// The rows and columns of the whole matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.axes.each_ref().map(Axis::len)
    }

    /// The number of ranks that the matrix is spread over.
    pub fn ranks(&self) -> usize {
        self.axes[Rows].procs() * self.axes[Cols].procs()
    }

    /// The rows and columns that `rank` holds: none, if it is outside the grid.
    pub fn tile_shape(&self, rank: usize) -> [usize; 2] {
        if rank >= self.ranks() {
            return [0, 0];
        }
        let at = self.coords(rank);
        MatrixAxis::BOTH.map(|dim| self.axes[dim].local_len(at[dim]))
    }

    /// Where element `local` of the tile of `rank` stands in the whole matrix.
    ///
    /// # Panics
    /// If the tile has no such element.
    pub fn global_index(&self, rank: usize, local: [usize; 2]) -> [usize; 2] {
        let (at, tile) = (self.coords(rank), self.tile_shape(rank));
        assert!(local[0] < tile[0] && local[1] < tile[1], "{local:?} is outside a {tile:?} tile");
        MatrixAxis::BOTH.map(|dim| self.axes[dim].global(at[dim], LocalIndex::new(local[dim])).get())
    }

    /// The distribution of the rows or of the columns.
    pub(crate) fn axis(&self, dim: MatrixAxis) -> &Axis {
        &self.axes[dim]
    }

    /// This layout with axis `dim` replaced. The new axis must have as many processes as the old one.
    pub(crate) fn with_axis(&self, dim: MatrixAxis, axis: Axis) -> Self {
        let mut layout = self.clone();
        layout.axes[dim] = axis;
        layout
    }

    /// The process row and column of `rank`.
    pub(crate) fn coords(&self, rank: usize) -> [usize; 2] {
        let [rows, cols] = self.axes.each_ref().map(Axis::procs);
        let rank = self.renumbered.as_ref().map_or(rank, |tables| tables.number_of_rank[rank]);
        if self.by_column { [rank % rows, rank / rows] } else { [rank / cols, rank % cols] }
    }

    /// The rank in this process row and column.
    pub(crate) fn rank_at(&self, [row, col]: [usize; 2]) -> usize {
        let [rows, cols] = self.axes.each_ref().map(Axis::procs);
        let number = if self.by_column { col * rows + row } else { row * cols + col };
        self.renumbered.as_ref().map_or(number, |tables| tables.rank_of_number[number])
    }

    pub(crate) fn arrangement(&self) -> Arrangement {
        let procs = self.axes.each_ref().map(Axis::procs);
        Arrangement { procs, by_column: self.by_column && !procs.contains(&1) }
    }

    /// Whether both layouts put every element on the same rank.
    pub(crate) fn places_like(&self, other: &Self) -> bool {
        self.arrangement().procs == other.arrangement().procs
            && (0..self.ranks()).all(|rank| self.coords(rank) == other.coords(rank))
            && MatrixAxis::BOTH.into_iter().all(|dim| self.axes[dim].has_same_owners(&other.axes[dim]))
    }

    /// The number of elements that change rank in a redistribution from this layout to `other`.
    pub(crate) fn moved_by(&self, other: &Self) -> usize {
        // For each axis: how many indices each pair of an old and a new owner has in common.
        let common = MatrixAxis::BOTH.map(|dim| {
            let mut counts = rustc_hash::FxHashMap::<_, usize>::default();
            for Overlap { indices, owner, other_owner } in self.axes[dim].overlay(&other.axes[dim]) {
                *counts.entry([owner, other_owner]).or_default() += indices.len();
            }
            counts
        });
        let kept = (0..self.ranks()).map(|rank| {
            let (old, new) = (self.coords(rank), other.coords(rank));
            let [rows, cols] =
                MatrixAxis::BOTH.map(|dim| common[dim].get(&[old[dim], new[dim]]).copied().unwrap_or(0));
            rows * cols
        });
        self.shape().iter().product::<usize>() - kept.sum::<usize>()
    }

    pub(crate) fn max_tile_shape(&self) -> [usize; 2] {
        self.axes.each_ref().map(Axis::max_local_len)
    }

    /// The bytes in the largest tile, for elements of `size` bytes, rounded up to a multiple of 256.
    pub(crate) fn max_tile_bytes(&self, size: usize) -> usize {
        let [rows, cols] = self.max_tile_shape();
        (rows * cols).saturating_mul(size).saturating_add(255) / 256 * 256
    }

    /// The layout of the sub-matrix with these rows and columns. Its elements keep their ranks.
    pub(crate) fn slice(&self, ranges: [GlobalRange; 2]) -> Self {
        Self { axes: MatrixAxis::BOTH.map(|dim| self.axes[dim].slice(ranges[dim])), ..self.clone() }
    }

    /// The rows and columns of the tile of `rank` that belong to the sub-matrix `ranges`.
    pub(crate) fn local_ranges(&self, rank: usize, ranges: [GlobalRange; 2]) -> [LocalRange; 2] {
        let at = self.coords(rank);
        MatrixAxis::BOTH.map(|dim| self.axes[dim].local_range(at[dim], ranges[dim]))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, cols] = &self.axes;
        let Arrangement { procs: [p, q], by_column } = self.arrangement();
        write!(f, "{}x{} in blocks of {rows}x{cols} on a {p}x{q} grid", rows.len(), cols.len())?;
        f.write_str(if by_column { " numbered by column" } else { "" })
    }
}
