//! The part of an array of any number of dimensions that is read, most often as a matrix. Pure.

use super::slice::{Positions, Slice, Taken};
use crate::error::{Result, counted, ensure};
use crate::layout::{Grid, Layout};

/// How the program that wrote a dataset orders its axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    RowMajor,
    ColumnMajor,
}

/// How a source asks for an array to be taken. The axes are ordered, then sliced, then reshaped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct View {
    /// `None` for the order of the program that is known to have written it, or else row-major.
    pub order: Option<Order>,
    pub slice: Slice,
    pub shape: Option<Vec<usize>>,
    /// Whether netCDF's attributes are ignored.
    pub is_raw: bool,
    /// Whether it keeps any number of dimensions, and so need not be a matrix.
    pub is_array: bool,
}

/// A [`View`] of an array whose sizes are known.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    /// What it takes of each axis of the array, in the order in which they are stored.
    pub positions: Vec<Positions>,
    /// Its own sizes. A matrix has two, or one if it is a column.
    pub dims: Vec<usize>,
    pub(super) mapping: Mapping,
}

/// How a window's rows and columns lie in the array.
#[derive(Clone, Copy, Debug)]
pub(super) enum Mapping {
    /// Each runs along one axis of the array, or along none if there is only one. `axes` are in the order in which
    /// they are stored, so the columns come first if the window `is_transposed`.
    Along { axes: [Option<usize>; 2], is_transposed: bool },
    /// Its elements in row-major order are those that it takes in row-major order, or in column-major order.
    Reshaped(Order),
}

impl Window {
    /// `stored` are the array's sizes, and `order` its own. An error continues a sentence that names the array.
    pub fn new(stored: &[usize], order: Order, view: &View) -> Result<Self> {
        let order = view.order.unwrap_or(order);
        let Taken { positions, dims: sliced } = view.slice.take(&in_order(stored.to_vec(), order))?;
        let positions = in_order(positions, order);
        if view.is_array {
            return Ok(Self { positions, dims: sliced, mapping: Mapping::Reshaped(order) });
        }
        let count = |dims: &[usize]| dims.iter().fold(1, |all: usize, &len| all.saturating_mul(len));
        let once_sliced = if view.slice == Slice::default() { "" } else { " after its `slice`" };
        let dims = view.shape.clone().unwrap_or_else(|| sliced.clone());
        ensure!(
            (1..=2).contains(&dims.len()) && !stored.is_empty(),
            "has {} {sliced:?}{once_sliced}, and only 1 or 2 make a matrix{}",
            counted(sliced.len(), "dimension"),
            if stored.is_empty() { "" } else { "; a job can pick one with `slice` or `shape`" }
        );
        ensure!(
            count(&dims) == count(&sliced),
            "has the sizes {sliced:?}{once_sliced}, which do not fit `shape` = {dims:?}"
        );
        let shape = shape_of(&dims);
        Layout::blocked(shape, Grid::new(1, 1)?).map_err(|why| why.within("cannot be used"))?;

        let mut long_axes = in_order(Vec::from_iter(0..stored.len()), order)
            .into_iter()
            .filter(|&axis| positions[axis].len != 1);
        let [rows, cols] = shape.map(|len| (len != 1).then(|| long_axes.next()).flatten());
        let mapping = if [rows, cols].map(|axis| axis.map_or(1, |axis| positions[axis].len)) != shape {
            Mapping::Reshaped(order)
        } else if rows.zip(cols).is_some_and(|(rows, cols)| rows > cols) {
            Mapping::Along { axes: [cols, rows], is_transposed: true }
        } else {
            Mapping::Along { axes: [rows, cols], is_transposed: false }
        };
        Ok(Self { positions, dims, mapping })
    }

    pub fn shape(&self) -> [usize; 2] {
        shape_of(&self.dims)
    }

    /// Whether it takes every element of an array of the sizes `stored`.
    pub fn takes_all(&self, stored: &[usize]) -> bool {
        self.positions.iter().map(|positions| positions.len).eq(stored.iter().copied())
    }
}

/// The rows and columns of an array of one or two dimensions.
pub(crate) fn shape_of(dims: &[usize]) -> [usize; 2] {
    [dims[0], dims.get(1).copied().unwrap_or(1)]
}

/// Turns a list with an entry for each axis from the stored order to the shown one, or back.
pub(super) fn in_order<T>(mut axes: Vec<T>, order: Order) -> Vec<T> {
    if order == Order::ColumnMajor {
        axes.reverse();
    }
    axes
}
