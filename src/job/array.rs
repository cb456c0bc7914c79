//! A source that has been found: its shape and type, and loading it.

use std::sync::Arc;

use bytemuck::Zeroable;
use num_complex::Complex64;

use super::earlier::{Earlier, ResultSpec, Results, allocate};
use super::footprint::total;
use crate::array::{OwnedTile, Tile};
use crate::comm::Comm;
use crate::element::{ElementType, uniform};
use crate::error::Result;
use crate::io::{Cell, Elements, Input, IoTask, Nearest, Tolerance, shape_of, with_multiplicand};
use crate::layout::{Grid, Layout};

/// A one-dimensional source counts as a column.
#[derive(Clone)]
pub(super) enum Array {
    File(Box<Input>),
    Random {
        dims: Vec<usize>,
        seed: u64,
    },
    Result(Box<Earlier>),
    Identity(usize),
    /// The square matrix that has this row or column on its diagonal.
    Diagonal(Box<Array>),
}

/// A tile, and the I/O task that is filling it.
pub(super) struct Loading {
    task: IoTask,
    tile: Arc<OwnedTile>,
    input: Option<Box<Input>>,
}

impl Loading {
    /// Every rank must call it.
    pub fn finish(self, comm: &Comm) -> Result<Arc<OwnedTile>> {
        let outcome = self.task.finish(comm);
        match self.input {
            Some(input) => input.confirm(comm, outcome),
            None => outcome,
        }
        .map(|()| self.tile)
    }
}

impl Array {
    /// The same, to be refused if it goes beyond `tolerance`: now if its type is too wide, and otherwise when a value is.
    pub fn within(mut self, tolerance: Tolerance) -> Result<Self> {
        match &mut self {
            Self::File(input) => {
                input.tolerance = tolerance;
                if !tolerance.may_round {
                    input.check_width()?;
                }
            }
            Self::Result(earlier) => earlier.tolerance = tolerance,
            Self::Diagonal(vector) => **vector = vector.clone().within(tolerance)?,
            Self::Random { .. } | Self::Identity(_) => {}
        }
        Ok(self)
    }

    pub fn shape(&self) -> [usize; 2] {
        shape_of(&self.dims())
    }

    /// Its one or two sizes.
    pub fn dims(&self) -> Vec<usize> {
        match self {
            Self::File(input) => input.shape()[..if input.is_flat() { 1 } else { 2 }].into(),
            Self::Random { dims, .. } => dims.clone(),
            Self::Result(earlier) => earlier.window.dims.clone(),
            Self::Identity(size) => vec![*size; 2],
            Self::Diagonal(vector) => vec![vector.shape().iter().product(); 2],
        }
    }

    /// The type of its values. `None` if they can be generated in any type.
    pub fn number(&self) -> Result<Option<ElementType>> {
        match self {
            Self::File(input) => input.number().map(Some),
            Self::Result(earlier) => earlier.number().map(Some),
            Self::Diagonal(vector) => vector.number(),
            Self::Random { .. } | Self::Identity(_) => Ok(None),
        }
    }

    /// The same, to be loaded as it is stored, and what its elements then are. It is for steps that only move elements.
    pub fn unchanged(self) -> Result<(Self, Elements)> {
        match self {
            Self::File(input) => {
                input.unchanged().map(|(input, elements)| (Self::File(input.into()), elements))
            }
            Self::Result(earlier) => {
                let (earlier, elements) = earlier.unchanged();
                Ok((Self::Result(earlier.into()), elements))
            }
            _ => {
                let float = ElementType::from(self.number()?.unwrap_or(ElementType::F64).scalar());
                Ok((self.within(Tolerance { may_round: false, ..Tolerance::ANY })?, float.into()))
            }
        }
    }

    /// As [`unchanged`](Self::unchanged), but for steps that add elements: packed ones are decoded.
    pub fn addable(self) -> Result<(Self, Elements)> {
        let (unchanged, elements) = self.clone().unchanged()?;
        if elements.packing.is_empty() {
            return Ok((unchanged, elements));
        }
        let number = self.number()?.expect("packed numbers have a type");
        Ok((self.within(Tolerance { may_round: true, may_miss: !number.is_integer() })?, number.into()))
    }

    /// The earlier result that this is, if it is all of one and needs no conversion to `cell`.
    pub fn ready_as(&self, cell: Cell) -> Option<&ResultSpec> {
        if let Self::Result(earlier) = self { earlier.ready_as(cell) } else { None }
    }

    /// Whether its values are known only when an earlier step has run.
    pub fn is_computed(&self) -> bool {
        match self {
            Self::Diagonal(vector) => vector.is_computed(),
            _ => matches!(self, Self::Result(_)),
        }
    }

    /// Whether each rank can load its part without the others, and without [`scratch`](Self::scratch).
    pub fn can_load_ahead(&self) -> bool {
        match self {
            Self::File(input) => !input.needs_host_copy(),
            Self::Random { .. } | Self::Identity(_) => true,
            Self::Result(_) | Self::Diagonal(_) => false,
        }
    }

    /// A new copy in `layout`. `cell` is a type that products take, or that of what [`unchanged`](Self::unchanged)
    /// gave. Every rank must call it.
    pub fn load(
        &self,
        comm: &Comm,
        results: &Results,
        layout: &Layout,
        cell: Cell,
        on_host: bool,
    ) -> Result<OwnedTile> {
        let loaded = allocate(comm, layout, cell, on_host)?;
        let tile = loaded.borrow();
        match self {
            Self::File(input) => input.read(&tile, cell, None),
            Self::Random { seed, .. } => comm.agree_on("load", fill_random(&tile, cell, *seed)),
            Self::Result(earlier) => earlier.load(results, &tile, cell),
            Self::Identity(_) => comm.agree_on("load", fill_identity(&tile, cell)),
            Self::Diagonal(vector) => {
                let diagonal = vector.load_on_all(comm, results, cell)?;
                comm.agree_on("load", fill_diagonal(&tile, cell, &diagonal))
            }
        }?;
        drop(tile);
        Ok(loaded)
    }

    /// The layout in which each rank has a stretch of this row or column.
    fn in_stretches(&self, ranks: usize) -> Result<Layout> {
        let shape = self.shape();
        Layout::blocked(shape, if shape[1] == 1 { Grid::new(ranks, 1) } else { Grid::new(1, ranks) }?)
    }

    /// Gives every rank the bytes of all of this row or column.
    fn load_on_all(&self, comm: &Comm, results: &Results, cell: Cell) -> Result<Vec<u8>> {
        let (own, mut bytes) =
            (self.load(comm, results, &self.in_stretches(comm.size())?, cell, true)?, Vec::new());
        let read = own.borrow().read_slabs(|_, slab| {
            bytes.extend_from_slice(slab);
            Ok(())
        });
        Ok(comm.share("share a diagonal", read.map(|()| Some(bytes)))?.concat())
    }

    /// Starts a [`load`](Self::load) in the background, if it [can](Self::can_load_ahead). Every rank must call it.
    pub fn load_ahead(
        &self,
        comm: &Comm,
        layout: &Layout,
        cell: Cell,
        on_host: bool,
    ) -> Result<Option<Loading>> {
        if !self.can_load_ahead() {
            return Ok(None);
        }
        let input = if let Self::File(input) = self { Some(input.clone()) } else { None };
        let seed = if let Self::Random { seed, .. } = self { Some(*seed) } else { None };
        let name = input
            .as_ref()
            .map_or(if seed.is_some() { "random" } else { "identity" }.into(), |input| input.to_string());
        let tile = Arc::new(allocate(comm, layout, cell, on_host)?);
        let (own, reading) = (tile.clone(), input.clone());
        let task = IoTask::start(comm, "read ahead", name, move |token| match (reading, seed) {
            (Some(input), _) => input.read(&own.borrow(), cell, Some(token)),
            (None, Some(seed)) => fill_random(&own.borrow(), cell, seed),
            (None, None) => fill_identity(&own.borrow(), cell),
        });
        Ok(Some(Loading { task, tile, input }))
    }

    /// The host memory that [`load`](Self::load) takes on a rank besides its result.
    pub fn scratch(&self, layout: &Layout, cell: Cell) -> usize {
        match self {
            Self::File(input) if input.needs_host_copy() => layout.max_tile_bytes(cell.size()),
            Self::Result(earlier) => earlier.scratch(layout, cell),
            Self::Diagonal(vector) => {
                let loading =
                    vector.in_stretches(layout.ranks()).map_or(0, |layout| vector.scratch(&layout, cell));
                total([loading, 2 * layout.shape()[0] * cell.size()])
            }
            _ => 0,
        }
    }
}

fn number_of(cell: Cell) -> ElementType {
    cell.number().expect("generated data is loaded as numbers")
}

/// Each part of each element is uniform in [-1, 1), and depends on the seed and its position alone.
fn fill_random(tile: &Tile<'_>, cell: Cell, seed: u64) -> Result<()> {
    let (number, cols) = (number_of(cell), tile.layout.shape()[1]);
    with_multiplicand!(number, T => tile.fill(|i, j| {
        let index = 2 * (i * cols + j) as u64;
        let im = if number.scalar().is_complex() { uniform(seed, index + 1) } else { 0.0 };
        T::nearest(Complex64::new(uniform(seed, index), im))
    }))
}

fn fill_identity(tile: &Tile<'_>, cell: Cell) -> Result<()> {
    with_multiplicand!(number_of(cell), T => tile.fill(|i, j| T::nearest(f64::from(i == j).into())))
}

fn fill_diagonal(tile: &Tile<'_>, cell: Cell, diagonal: &[u8]) -> Result<()> {
    with_multiplicand!(number_of(cell), T => {
        let diagonal = bytemuck::pod_collect_to_vec::<u8, T>(diagonal);
        tile.fill(|i, j| if i == j { diagonal[i] } else { T::zeroed() })
    })
}
