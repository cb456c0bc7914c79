//! Process grids and the index arithmetic of distributed matrices. Pure: no MPI, no device.

mod axis;
mod cube;
mod grid;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use axis::Axis;
pub(crate) use cube::Cube;
pub use grid::Grid;

use crate::element::Op;
use crate::error::{Result, ensure};

/// The most rows, columns or elements that a matrix may have. It keeps every byte count in 64 bits.
const MAX_ELEMENTS: usize = 1 << 56;

/// The process rows and columns, and whether ranks are numbered down the columns.
pub(crate) type Arrangement = ([usize; 2], bool);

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
    /// Where neither numbering does: the rank that has each number, and the number of each rank.
    renumbered: Option<Arc<[Vec<usize>; 2]>>,
}

impl Layout {
    /// Blocks of `block` elements dealt round the grid in both directions, as in ScaLAPACK.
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

    /// With any rank at each place of the grid.
    pub(crate) fn numbered([rows, cols]: [Axis; 2], rank_at: impl Fn([usize; 2]) -> usize) -> Self {
        let (plain, width) = (Self::of_axes(rows, cols.clone()), cols.procs());
        let ranks: Vec<_> =
            (0..plain.ranks()).map(|number| rank_at([number / width, number % width])).collect();
        let is_it = |layout: &Self| {
            ranks
                .iter()
                .enumerate()
                .all(|(number, &rank)| layout.rank_at([number / width, number % width]) == rank)
        };
        [plain.clone(), plain.clone().numbered_by_column()].into_iter().find(is_it).unwrap_or_else(|| {
            let mut numbers = vec![0; ranks.len()];
            ranks.iter().enumerate().for_each(|(number, &rank)| numbers[rank] = number);
            Self { renumbered: Some([ranks, numbers].into()), ..plain }
        })
    }

    /// The same blocks, with the ranks numbered down the grid's columns.
    #[must_use]
    pub fn numbered_by_column(self) -> Self {
        Self { by_column: true, ..self }
    }

    /// The same blocks, dealt from this process row and column on, as ScaLAPACK's `RSRC` and `CSRC` say.
    pub fn starting_at(self, first: [usize; 2]) -> Result<Self> {
        let ([rows, cols], _) = self.arrangement();
        ensure!(first[0] < rows && first[1] < cols, "a {rows}x{cols} grid has no process {first:?}");
        Ok(Self { axes: [0, 1].map(|dim| self.axes[dim].rotated(first[dim])), ..self })
    }

    /// The same, but the first block has so many rows and columns, as the `IMB` and `INB` of PBLAS say.
    pub fn first_block(self, shape: [usize; 2]) -> Result<Self> {
        ensure!(!shape.contains(&0), "a block of {}x{} is empty", shape[0], shape[1]);
        Ok(Self { axes: [0, 1].map(|dim| self.axes[dim].with_first(shape[dim])), ..self })
    }

    /// Whole rows of `width` elements, dealt as `rows` says.
    pub(crate) fn of_rows(rows: Axis, width: usize) -> Self {
        Self::of_axes(rows, Axis::even(width, 1))
    }

    /// The layout of the transposed matrix in which every element stays on its rank.
    ///
    /// An operand that GEMM is to transpose needs no redistribution when it is stored this way.
    pub fn transposed(&self) -> Self {
        Self {
            axes: [self.axes[1].clone(), self.axes[0].clone()],
            by_column: !self.by_column,
            renumbered: self.renumbered.clone(),
        }
    }

    /// The layout of op(X), given that of X, and the other way round.
    pub(crate) fn under(&self, op: Op) -> Self {
        if op == Op::N { self.clone() } else { self.transposed() }
    }

    /// The rows and columns of the whole matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.axes.each_ref().map(Axis::len)
    }

    /// The number of ranks that the matrix is spread over.
    pub fn ranks(&self) -> usize {
        self.axes[0].procs() * self.axes[1].procs()
    }

    /// The rows and columns that `rank` holds: none, if it is outside the grid.
    pub fn tile_shape(&self, rank: usize) -> [usize; 2] {
        if rank >= self.ranks() {
            return [0, 0];
        }
        let at = self.coords(rank);
        [0, 1].map(|dim| self.axes[dim].local_len(at[dim]))
    }

    /// Where element `local` of the tile of `rank` stands in the whole matrix.
    ///
    /// # Panics
    /// If the tile has no such element.
    pub fn global_index(&self, rank: usize, local: [usize; 2]) -> [usize; 2] {
        let (at, tile) = (self.coords(rank), self.tile_shape(rank));
        assert!(local[0] < tile[0] && local[1] < tile[1], "{local:?} is outside a {tile:?} tile");
        [0, 1].map(|dim| self.axes[dim].global(at[dim], local[dim]))
    }

    pub(crate) fn axis(&self, dim: usize) -> &Axis {
        &self.axes[dim]
    }

    /// This layout with another axis, over as many processes, for `dim`.
    pub(crate) fn with_axis(&self, dim: usize, axis: Axis) -> Self {
        let mut layout = self.clone();
        layout.axes[dim] = axis;
        layout
    }

    /// The process row and column of `rank`.
    pub(crate) fn coords(&self, rank: usize) -> [usize; 2] {
        let [rows, cols] = self.axes.each_ref().map(Axis::procs);
        let rank = self.renumbered.as_ref().map_or(rank, |tables| tables[1][rank]);
        if self.by_column { [rank % rows, rank / rows] } else { [rank / cols, rank % cols] }
    }

    pub(crate) fn rank_at(&self, [row, col]: [usize; 2]) -> usize {
        let [rows, cols] = self.axes.each_ref().map(Axis::procs);
        let number = if self.by_column { col * rows + row } else { row * cols + col };
        self.renumbered.as_ref().map_or(number, |tables| tables[0][number])
    }

    pub(crate) fn arrangement(&self) -> Arrangement {
        let procs = self.axes.each_ref().map(Axis::procs);
        (procs, self.by_column && !procs.contains(&1))
    }

    /// Whether both layouts put every element on the same rank.
    pub(crate) fn places_like(&self, other: &Self) -> bool {
        self.arrangement().0 == other.arrangement().0
            && (0..self.ranks()).all(|rank| self.coords(rank) == other.coords(rank))
            && (0..2).all(|dim| self.axes[dim].deals_like(&other.axes[dim]))
    }

    /// The elements that `other` puts on another rank than this does.
    pub(crate) fn moved_by(&self, other: &Self) -> usize {
        let shared = [0, 1].map(|dim| {
            let mut shared = rustc_hash::FxHashMap::<_, usize>::default();
            self.axes[dim]
                .overlay(&other.axes[dim])
                .for_each(|(piece, owners)| *shared.entry(owners).or_default() += piece.len());
            shared
        });
        let kept = (0..self.ranks()).map(|rank| {
            let (mine, theirs) = (self.coords(rank), other.coords(rank));
            (0..2)
                .map(|dim| shared[dim].get(&[mine[dim], theirs[dim]]).copied().unwrap_or(0))
                .product::<usize>()
        });
        self.shape().iter().product::<usize>() - kept.sum::<usize>()
    }

    pub(crate) fn max_tile_shape(&self) -> [usize; 2] {
        self.axes.each_ref().map(Axis::max_local_len)
    }

    /// The most memory that a tile takes, for elements of `size` bytes.
    pub(crate) fn max_tile_bytes(&self, size: usize) -> usize {
        let [rows, cols] = self.max_tile_shape();
        (rows * cols).saturating_mul(size).saturating_add(255) / 256 * 256
    }

    /// The layout of a sub-matrix, and the part of the tile of `rank` that it covers.
    pub(crate) fn slice(&self, rank: usize, ranges: [Range<usize>; 2]) -> (Self, [Range<usize>; 2]) {
        let at = self.coords(rank);
        let local = [0, 1].map(|dim| {
            let below = |index| self.axes[dim].count_below(at[dim], index);
            below(ranges[dim].start)..below(ranges[dim].end)
        });
        let axes = [0, 1].map(|dim| self.axes[dim].slice(ranges[dim].clone()));
        (Self { axes, ..self.clone() }, local)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([rows, cols], ([p, q], by_column)) = (&self.axes, self.arrangement());
        write!(f, "{}x{} in blocks of {rows}x{cols} on a {p}x{q} grid", rows.len(), cols.len())?;
        f.write_str(if by_column { " numbered by column" } else { "" })
    }
}
