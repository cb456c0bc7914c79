//! Where a step's data comes from: as the job names it, as it is found, and as it is loaded.

use std::path::PathBuf;
use std::sync::Arc;

use hdf5::Datatype;
use num_complex::Complex64;
use rustc_hash::FxHashMap;

use super::footprint::Footprint;
use super::tree::{Node, Place, Value, nearest};
use crate::array::{OwnedTile, Tile, redistribute};
use crate::comm::Comm;
use crate::device::Staging;
use crate::element::{ElementType, ScalarType, uniform};
use crate::error::{Result, error};
use crate::io::{Cell, Input, IoTask, Nearest, Order, Slot, check_exact, convert, with_multiplicand};
use crate::layout::{Grid, Layout};
use crate::memory::Space;

/// A source as the job names it.
#[derive(Clone, Debug)]
pub(super) struct Source {
    pub place: Place,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    File { path: PathBuf, dataset: String, order: Option<Order> },
    Random { dims: Vec<usize>, seed: u64 },
    Result(String),
}

pub(super) fn dataset_name(node: &Node) -> Result<String> {
    crate::io::canonical_name(node.text()?).ok_or_else(|| node.expected("a dataset's name such as \"/C\""))
}

impl Source {
    pub fn parse(node: &Node) -> Result<Self> {
        const FORMS: &str = "{ file = ..., dataset = ... }, { random = [rows, columns] } or { result = ... }";
        if !matches!(node.value, Value::Table(_)) {
            return Err(node.expected(FORMS));
        }
        let table = node.table(&["file", "dataset", "order", "random", "seed", "result"])?;
        let has = |keys: &[&str]| keys.iter().any(|key| table.get(key).is_some());
        let origin = match [has(&["file", "dataset", "order"]), has(&["random", "seed"]), has(&["result"])] {
            [true, false, false] => Origin::File {
                path: table.need("file")?.path()?,
                dataset: dataset_name(table.need("dataset")?)?,
                order: table.read("order", |node| {
                    node.choice(&[("row-major", Order::RowMajor), ("column-major", Order::ColumnMajor)])
                })?,
            },
            [false, true, false] => {
                let random = table.need("random")?;
                let dims = match random.items("[rows, columns]")? {
                    [rows] => vec![rows.count(0)?],
                    _ => random.pair(0)?.into(),
                };
                Layout::blocked(shape_of(&dims), Grid::new(1, 1)?).map_err(|why| why.within(&node.place))?;
                Origin::Random { dims, seed: table.read("seed", |node| node.count(0))?.unwrap_or(0) as u64 }
            }
            [false, false, true] => Origin::Result(dataset_name(table.need("result")?)?),
            _ => return Err(node.place.error(format_args!("a source is exactly one of {FORMS}"))),
        };
        Ok(Self { place: node.place.clone(), origin })
    }

    /// Finds the data, among the files or the `earlier` results. Every rank must call it.
    pub fn find(&self, comm: &Comm, earlier: &ResultSpecs) -> Result<Array> {
        let found = match &self.origin {
            Origin::File { path, dataset, order } => {
                Input::inspect(comm, path, dataset, *order).map(Array::File)
            }
            Origin::Random { dims, seed } => Ok(Array::Random { dims: dims.clone(), seed: *seed }),
            Origin::Result(name) => earlier.get(name).cloned().map(Array::Result).ok_or_else(|| {
                let hint = match nearest(name, earlier.keys().map(|name| &**name)) {
                    "" => String::new(),
                    nearest => format!("; did you mean {nearest}?"),
                };
                error!(Invalid, "no earlier step has the result {name}{hint}").agreed()
            }),
        };
        found.map_err(|failure| failure.within(&self.place))
    }
}

fn shape_of(dims: &[usize]) -> [usize; 2] {
    [dims[0], dims.get(1).copied().unwrap_or(1)]
}

/// A result, as it is known before its step has run.
#[derive(Clone)]
pub(super) struct ResultSpec {
    pub slot: std::rc::Rc<Slot>,
    pub layout: Layout,
    /// Whether `layout` is only an estimate, because the real one depends on data that has yet to be computed.
    pub is_guess: bool,
    /// Whether a step that reads it as another type may round it.
    pub may_round: bool,
    pub on_host: bool,
}

impl ResultSpec {
    pub fn new(slot: Slot, layout: Layout, on_host: bool) -> Self {
        Self { slot: slot.into(), layout, is_guess: false, may_round: true, on_host }
    }

    pub fn footprint(&self) -> Footprint {
        Footprint::of(self.bytes(), self.on_host)
    }

    /// The memory that it takes on a rank.
    pub fn bytes(&self) -> usize {
        self.layout.max_tile_bytes(self.slot.cell.size())
    }
}

pub(super) type ResultSpecs = FxHashMap<String, ResultSpec>;

/// The results that later steps will use.
pub(super) type Results = FxHashMap<String, Arc<OwnedTile>>;

/// A tile, and the I/O task that is filling it.
pub(super) struct Loading {
    pub task: IoTask,
    pub tile: Arc<OwnedTile>,
}

/// A source that has been found. A one-dimensional source counts as a column.
#[derive(Clone)]
pub(super) enum Array {
    File(Input),
    Random { dims: Vec<usize>, seed: u64 },
    Result(ResultSpec),
}

impl Array {
    /// As [`Input::unrounded`].
    pub fn unrounded(self) -> Result<Self> {
        match self {
            Self::File(input) => input.unrounded().map(Self::File),
            Self::Result(spec) => Ok(Self::Result(ResultSpec { may_round: false, ..spec })),
            random => Ok(random),
        }
    }

    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::File(input) => input.shape(),
            Self::Random { dims, .. } => shape_of(dims),
            Self::Result(spec) => shape_of(&spec.slot.dims),
        }
    }

    /// Its one or two sizes.
    pub fn dims(&self) -> Vec<usize> {
        match self {
            Self::File(input) => input.shape()[..if input.is_flat() { 1 } else { 2 }].into(),
            Self::Random { dims, .. } => dims.clone(),
            Self::Result(spec) => spec.slot.dims.clone(),
        }
    }

    /// The type of its numbers. `None` for random data, which can be generated in any type.
    pub fn number(&self) -> Result<Option<ElementType>> {
        match self {
            Self::File(input) => input.number().map(Some),
            Self::Random { .. } => Ok(None),
            Self::Result(ResultSpec { slot, .. }) => match slot.cell {
                Cell::Number(number) => Ok(Some(number)),
                Cell::Opaque(_) => {
                    Err(error!(Invalid, "the result {} was moved as plain bytes; only integers, floats and complex numbers of the usual sizes can be used again as numbers", slot.name).agreed())
                }
            },
        }
    }

    /// As [`Input::exact`].
    pub fn exact(&self) -> Result<(Cell, Option<Datatype>)> {
        match self {
            Self::File(input) => input.exact(),
            Self::Random { .. } => Ok((ScalarType::F64.into(), None)),
            Self::Result(ResultSpec { slot, .. }) => Ok((slot.cell, slot.datatype.clone())),
        }
    }

    /// The earlier result that this is, if that has the element type `cell` and so needs no conversion.
    pub fn ready_as(&self, cell: Cell) -> Option<&ResultSpec> {
        match self {
            Self::Result(spec) if spec.slot.cell == cell => Some(spec),
            _ => None,
        }
    }

    /// Allocates an uninitialised tile. Every rank must call it.
    pub fn allocate(comm: &Comm, layout: &Layout, cell: Cell, on_host: bool) -> Result<OwnedTile> {
        comm.agree_on(
            "allocate",
            OwnedTile::new(comm, layout, cell.size(), if on_host { Space::Host } else { Space::Device }),
        )
    }

    /// A new copy in `layout`. `cell` is a type that products take, or what [`exact`](Self::exact) gave. Every rank
    /// must call it.
    pub fn load(
        &self,
        comm: &Comm,
        results: &Results,
        layout: &Layout,
        cell: Cell,
        on_host: bool,
    ) -> Result<OwnedTile> {
        let loaded = Self::allocate(comm, layout, cell, on_host)?;
        let tile = loaded.borrow();
        match (self, cell.number()) {
            (Self::File(input), _) => input.read(&tile, cell, None),
            (Self::Random { seed, .. }, _) => comm.agree_on("load", fill_random(&tile, cell, *seed)),
            (Self::Result(ResultSpec { slot, may_round, .. }), Some(wanted)) if slot.cell != cell => {
                let (moved, number) = (
                    Self::allocate(comm, layout, slot.cell, true)?,
                    self.number()?.expect("a result is not random"),
                );
                redistribute(&results[&slot.name].borrow(), &moved.borrow(), false)?;
                let checked = if *may_round {
                    Ok(())
                } else {
                    moved.borrow().read_slabs(|_, numbers| check_exact(&slot.name, number, numbers))
                };
                comm.agree_on(
                    "load",
                    checked.and_then(|()| convert_tile((number, &moved.borrow()), (wanted, &tile))),
                )
            }
            (Self::Result(ResultSpec { slot, .. }), _) => {
                redistribute(&results[&slot.name].borrow(), &tile, false)
            }
        }?;
        drop(tile);
        Ok(loaded)
    }

    /// Starts a [`load`](Self::load) in the background. Returns `None` for an earlier result, which the ranks must
    /// redistribute themselves. Every rank must call it.
    pub fn load_ahead(
        &self,
        comm: &Comm,
        layout: &Layout,
        cell: Cell,
        on_host: bool,
    ) -> Result<Option<Loading>> {
        let (input, seed, name) = match self {
            Self::File(input) => (Some(input.clone()), 0, input.to_string()),
            Self::Random { seed, .. } => (None, *seed, "random".into()),
            Self::Result(_) => return Ok(None),
        };
        let tile = Arc::new(Self::allocate(comm, layout, cell, on_host)?);
        let own = tile.clone();
        let task = IoTask::start(comm, "read ahead", name, move |token| match input {
            Some(input) => input.read(&own.borrow(), cell, Some(token)),
            None => fill_random(&own.borrow(), cell, seed),
        });
        Ok(Some(Loading { task, tile }))
    }

    /// The host memory that [`load`](Self::load) takes on a rank besides its result.
    pub fn scratch(&self, layout: &Layout, cell: Cell) -> usize {
        let Self::Result(ResultSpec { slot, layout: own, .. }) = self else { return 0 };
        let unconverted = if slot.cell == cell { 0 } else { layout.max_tile_bytes(slot.cell.size()) };
        unconverted.saturating_add(crate::array::redistribution_scratch(own, layout, slot.cell.size()))
    }
}

/// Each part of each element is uniform in [-1, 1), and depends on the seed and its position alone.
fn fill_random(tile: &Tile<'_>, cell: Cell, seed: u64) -> Result<()> {
    let (Some(number), cols) = (cell.number(), tile.layout.shape()[1]) else {
        unreachable!("random data is loaded as numbers")
    };
    with_multiplicand!(number, T => tile.fill(|i, j| {
        let index = 2 * (i * cols + j) as u64;
        let im = if number.scalar().is_complex() { uniform(seed, index + 1) } else { 0.0 };
        T::nearest(Complex64::new(uniform(seed, index), im))
    }))
}

fn convert_tile(
    (number, from): (ElementType, &Tile<'_>),
    (wanted, to): (ElementType, &Tile<'_>),
) -> Result<()> {
    let device = to.comm.device();
    let mut staging = Staging::new(device)?;
    to.write_slabs(|slab, bytes| {
        let numbers = staging.read(from.region.cells(slab, from.size))?;
        device.threads().install(|| convert((number, numbers), (wanted, bytes)));
        Ok(())
    })
}
