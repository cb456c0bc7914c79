//! Distributed matrices, and their redistribution.

use std::ffi::{c_char, c_int};

use weave::{Comm, DistView, DistViewMut, Element, Grid, Layout, Op, Result};

use crate::arguments::{array, natural, output};
use crate::boundary::{about, ensure, exported, invalid};
use crate::context::Context;
use crate::data::Rows;
use crate::elements::with_type;
use crate::header::{RANKWEAVE_COLUMN_MAJOR, RANKWEAVE_ROW_MAJOR, rankweave_context, rankweave_matrix};

/// A `rankweave_matrix` that makes sense.
pub struct Matrix {
    /// Up to the end of the part that is used.
    layout: Layout,
    offsets: [usize; 2],
    is_column_major: bool,
    /// On this rank. If not, its pointer means nothing.
    has_elements: bool,
    given: rankweave_matrix,
}

impl Matrix {
    pub unsafe fn new(comm: &Comm, name: &str, matrix: *const rankweave_matrix) -> Result<Self> {
        // SAFETY: see the crate's contract.
        let given = unsafe { array(name, matrix, 1) }?[0];
        Self::check(comm, given).map_err(|why| about(name, why))
    }

    /// As [`new`](Self::new), for one of the types that products and files take.
    pub unsafe fn of_scalars(comm: &Comm, name: &str, matrix: *const rankweave_matrix) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let matrix = unsafe { Self::new(comm, name, matrix) }?;
        with_type!(scalar matrix.element(), _T => Ok(matrix)).map_err(|why| about(name, why))
    }

    pub fn element(&self) -> c_int {
        self.given.type_
    }

    fn check(comm: &Comm, given: rankweave_matrix) -> Result<Self> {
        macro_rules! pair {
            ($down:ident, $across:ident) => {
                [natural(stringify!($down), given.$down)?, natural(stringify!($across), given.$across)?]
            };
        }
        let by_column = |name: &str, order: c_int| match order {
            RANKWEAVE_ROW_MAJOR | RANKWEAVE_COLUMN_MAJOR => Ok(order == RANKWEAVE_COLUMN_MAJOR),
            other => Err(invalid(format!(
                "`{name}` is {other}, and neither RANKWEAVE_ROW_MAJOR nor RANKWEAVE_COLUMN_MAJOR"
            ))),
        };
        let (shape, offsets, [p, q]) =
            (pair!(rows, cols), pair!(row_offset, col_offset), pair!(grid_rows, grid_cols));
        with_type!(moved given.type_, _T => natural("ld", given.ld))?;
        if given.reserved != [0; 9] {
            return Err(invalid("`reserved` must be 0"));
        } else if p * q != comm.size() {
            return Err(invalid(format!("the grid is {p}x{q}, but the context has {} ranks", comm.size())));
        }
        let layout = Layout::block_cyclic(
            [0, 1].map(|dim| offsets[dim] + shape[dim]),
            pair!(block_rows, block_cols),
            Grid::new(p, q)?,
        )?;
        let layout = layout.starting_at(pair!(source_row, source_col))?;
        let layout =
            if by_column("grid_order", given.grid_order)? { layout.numbered_by_column() } else { layout };
        Ok(Self {
            has_elements: !layout.tile_shape(comm.rank()).contains(&0),
            layout,
            offsets,
            is_column_major: by_column("storage", given.storage)?,
            given,
        })
    }

    /// Whether both are parts of one matrix, and share an element.
    pub fn overlaps(&self, other: &Self) -> bool {
        let meet = |dim: usize| {
            self.offsets[dim].max(other.offsets[dim])
                < self.layout.shape()[dim].min(other.layout.shape()[dim])
        };
        self.given.data == other.given.data && self.has_elements && other.has_elements && meet(0) && meet(1)
    }

    /// Refuses parts of one matrix that share an element, and different matrices whose tiles share a byte.
    fn check_apart<T: Element>(&self, other: &Self, rank: usize) -> Result<()> {
        let form = |matrix: &Self| {
            let rankweave_matrix { data, block_rows, block_cols, ld, storage, .. } = matrix.given;
            let rankweave_matrix { grid_rows, grid_order, source_row, source_col, .. } = matrix.given;
            (data, [block_rows, block_cols, ld], [storage, grid_rows, grid_order, source_row, source_col])
        };
        let is_one = form(self) == form(other);
        let overlaps =
            if is_one { self.overlaps(other) } else { self.tile::<T>(rank).overlaps(&other.tile(rank)) };
        ensure!(!overlaps, "`from` and `to` overlap");
        Ok(())
    }

    /// The memory of this rank's tile, up to the end of the part that is used.
    pub fn tile<T: Element>(&self, rank: usize) -> Rows<T> {
        let [height, breadth] = self.layout.tile_shape(rank);
        let (rows, width) = if self.is_column_major { (breadth, height) } else { (height, breadth) };
        Rows { start: self.given.data.cast(), rows, width, pitch: self.given.ld as usize }
    }

    /// Every rank must call it. Memory that is only read goes through this too, and is then only read.
    pub unsafe fn view<'a, T: Element>(&self, comm: &'a Comm) -> Result<DistViewMut<'a, T>> {
        let stored = if self.is_column_major { self.layout.transposed() } else { self.layout.clone() };
        // SAFETY: see the crate's contract.
        let view = unsafe {
            DistViewMut::from_raw_parts(comm, &stored, self.given.data.cast(), self.given.ld as usize)
        }?;
        Ok(if self.is_column_major { view.t() } else { view }.block(self.offsets[0].., self.offsets[1]..))
    }
}

pub fn op(name: &str, letter: c_char) -> Result<Op> {
    match char::from(letter as u8).to_ascii_uppercase() {
        'N' => Ok(Op::N),
        'T' => Ok(Op::T),
        'C' => Ok(Op::C),
        other => Err(invalid(format!("`{name}` is {other:?}, and none of 'N', 'T' and 'C'"))),
    }
}

exported! {
    fn rankweave_local_shape(context: rankweave_context, matrix: *const rankweave_matrix, rows: *mut i64, cols: *mut i64) {
        let comm = &Context::of(context)?.comm;
        let shape = Matrix::new(comm, "matrix", matrix)?.layout.tile_shape(comm.rank());
        [*output("rows", rows)?, *output("cols", cols)?] = shape.map(|len| len as i64);
        Ok(())
    }

    fn rankweave_redistribute(
        context: rankweave_context, letter: c_char, from: *const rankweave_matrix, to: *const rankweave_matrix,
    ) {
        let context = Context::of(context)?;
        let comm = &context.comm;
        let (op, from, to) = context.check(|| {
            let (op, from, to) = (op("op", letter)?, Matrix::new(comm, "from", from)?, Matrix::new(comm, "to", to)?);
            ensure!(op != Op::C, "`op` must be 'N' or 'T': a redistribution does not conjugate");
            ensure!(from.element() == to.element(), "both matrices must be of one type");
            Ok((op, from, to))
        })?;
        with_type!(moved to.element(), T => {
            let (source, mut target) = (DistView::from(from.view::<T>(comm)?), to.view::<T>(comm)?);
            context.check(|| from.check_apart::<T>(&to, comm.rank()))?;
            target.assign(if op == Op::T { source.t() } else { source })
        })
    }
}
