//! The three-dimensional process grid of a matrix product, and the layouts of A, B and C on it.
//!
//! The grid divides each of m, n and k. The rank at coordinates (i, j, l) multiplies part i of the rows of op(A) by
//! part j of the columns of op(B), over part l of k. The ranks that have the same part of k are a *layer*.
//!
//! A matrix is *stationary*, which means that none of it is sent, if the dimension that it lacks is undivided. That is
//! k for C, n for A and m for B.

use std::sync::Arc;

use super::Layout;
use super::axis::Axis;
use super::matrix_axis::MatrixAxis::{self, Cols, Rows};
use super::roles::{Dim, Mnk, Role, Side};

/// A three-dimensional grid of ranks, with the distribution of m, n and k over it.
#[derive(Clone, Debug)]
pub(crate) struct Cube {
    pub axes: Mnk<Axis>,
    /// The rank at each position of the grid. The coordinate k varies fastest, and m slowest.
    ranks: Arc<[usize]>,
}

/// The coordinates of the entry `position` of [`Cube::ranks`].
fn coords_at(grid: Mnk, position: usize) -> Mnk {
    Mnk { m: position / grid.k / grid.n, n: position / grid.k % grid.n, k: position % grid.k }
}

impl Cube {
    fn new(axes: Mnk<Axis>, rank_at: impl Fn(Mnk) -> usize) -> Self {
        let grid = Mnk::from_fn(|dim| axes[dim].procs());
        let ranks = (0..grid.m * grid.n * grid.k).map(|position| rank_at(coords_at(grid, position)));
        Self { axes, ranks: ranks.collect() }
    }

    /// The cube of shape `grid` with a block distribution of each dimension.
    pub fn even(sizes: Mnk, grid: Mnk) -> Self {
        let axes = Mnk::from_fn(|dim| Axis::even(sizes[dim], grid[dim]));
        Self::new(axes, |at| (at.m * grid.k + at.k) * grid.n + at.n)
    }

    /// The cube of one layer in which m and n are dealt in blocks, so that all ranks have about as much of a triangle of C.
    pub fn cyclic(sizes: Mnk, grid: Mnk, block: usize) -> Self {
        let axes = Mnk::from_fn(|dim| Axis::cyclic(sizes[dim], grid[dim], block));
        Self::new(axes, |at| at.m * grid.n + at.n)
    }

    /// The cube on which the matrix `role` is stationary in `layout`, which is a layout of op(A), op(B) or C.
    pub fn around(role: Role, layout: &Layout, sizes: Mnk) -> Self {
        let [rows, cols] = role.dims();
        let mut axes = Mnk::from_fn(|dim| Axis::even(sizes[dim], 1));
        axes[rows] = layout.axis(Rows).clone();
        axes[cols] = layout.axis(Cols).clone();
        Self::new(axes, |at| layout.rank_at([at[rows], at[cols]]))
    }

    /// The number of ranks that each of m, n and k is divided among.
    pub fn grid(&self) -> Mnk {
        Mnk::from_fn(|dim| self.axes[dim].procs())
    }

    fn rank_at(&self, at: Mnk) -> usize {
        let grid = self.grid();
        self.ranks[(at.m * grid.n + at.n) * grid.k + at.k]
    }

    pub fn coords(&self, rank: usize) -> Mnk {
        let position = self.ranks.iter().position(|&other| other == rank).unwrap_or_default();
        coords_at(self.grid(), position)
    }

    /// The ranks whose coordinates are `at` in all but `dim`, ordered by their coordinate in `dim`.
    pub fn line(&self, mut at: Mnk, dim: Dim) -> Vec<usize> {
        let ranks = (0..self.grid()[dim]).map(|coord| {
            at[dim] = coord;
            self.rank_at(at)
        });
        ranks.collect()
    }

    /// A layout of op(A), op(B) or C that fits this cube.
    ///
    /// The ranks on a line along [`Role::shared_dim`] all work on the same part of the matrix, and a layout gives each
    /// element one owner. They therefore divide that part along `split_axis`.
    pub fn layout(&self, role: Role, split_axis: MatrixAxis) -> Layout {
        let dims = role.dims();
        let whole_axis = split_axis.other();
        let refinement = self.axes[dims[split_axis]].refined(self.grid().sharing(role));
        let mut axes = dims.map(|dim| self.axes[dim].clone());
        axes[split_axis] = refinement.axis;
        Layout::numbered(axes, |coords| {
            let origin = refinement.origins[coords[split_axis]];
            let mut at = Mnk::default();
            at[dims[whole_axis]] = coords[whole_axis];
            at[dims[split_axis]] = origin.parent;
            at[role.shared_dim()] = origin.part;
            self.rank_at(at)
        })
    }

    /// The [`layout`](Self::layout) of op(A) or op(B) that is split along k.
    pub fn operand_layout(&self, side: Side) -> Layout {
        self.layout(side.role(), side.k_axis())
    }

    /// Whether op(A) or op(B) can be multiplied in `layout` without a redistribution.
    pub fn takes(&self, side: Side, layout: &Layout) -> bool {
        let k_axis = side.k_axis();
        let mut wanted = self.operand_layout(side);
        // A single layer broadcasts all of k, so it does not matter which process owns which index of k.
        if self.grid().k == 1 && layout.axis(k_axis).procs() == wanted.axis(k_axis).procs() {
            wanted = wanted.with_axis(k_axis, layout.axis(k_axis).clone());
        }
        layout.places_like(&wanted)
    }
}
