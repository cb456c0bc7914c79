//! The results of earlier steps, and taking all or a part of one as a step's input.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::footprint::{Footprint, total};
use crate::array::{OwnedTile, Tile, redistribute, redistribution_scratch};
use crate::comm::Comm;
use crate::device::Staging;
use crate::element::ElementType;
use crate::error::{Result, error};
use crate::io::{Cell, Conversion, Decoder, Elements, Order, Positions, Slot, Tolerance, View, Window};
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{Axis, GlobalRange, Layout};
use crate::memory::Space;

/// A result, as it is known before its step has run.
#[derive(Clone)]
pub(super) struct ResultSpec {
    pub slot: Rc<Slot>,
    pub layout: Layout,
    /// Whether `layout` is only an estimate, because the real one depends on data that has yet to be computed.
    pub is_guess: bool,
    pub on_host: bool,
}

impl ResultSpec {
    pub fn new(slot: Slot, layout: Layout, on_host: bool) -> Self {
        Self { slot: slot.into(), layout, is_guess: false, on_host }
    }

    pub fn footprint(&self) -> Footprint {
        Footprint::of(self.bytes(), self.on_host)
    }

    /// The memory that it takes on a rank.
    pub fn bytes(&self) -> usize {
        self.layout.max_tile_bytes(self.slot.cell().size())
    }
}

pub(super) type ResultSpecs = FxHashMap<String, ResultSpec>;

/// The results that later steps will use.
pub(super) type Results = FxHashMap<String, Arc<OwnedTile>>;

/// Allocates an uninitialised tile. Every rank must call it.
pub(super) fn allocate(comm: &Comm, layout: &Layout, cell: Cell, on_host: bool) -> Result<OwnedTile> {
    let space = if on_host { Space::Host } else { Space::Device };
    comm.agree_on("allocate", OwnedTile::new(comm, layout, cell.size(), space))
}

/// An earlier result, or a part of one, as a source.
#[derive(Clone)]
pub(super) struct Earlier {
    spec: ResultSpec,
    pub window: Window,
    /// The result's own, except that they have no packing if they are not to be decoded.
    elements: Elements,
    pub tolerance: Tolerance,
}

/// The layouts that a part of a result goes through on the host, if it has gaps or is reshaped. All have whole rows.
struct Stages {
    /// The rectangle of the result around the part. Each rank's rows start with one that is taken.
    covering: Layout,
    taken: Layout,
    reshaped: Layout,
}

impl Earlier {
    pub fn new(spec: &ResultSpec, view: &View) -> Result<Self> {
        let window = Window::new(&spec.slot.dims, Order::RowMajor, view)
            .map_err(|why| error!(Invalid, "the result {} {why}", spec.slot.name).agreed())?;
        let mut elements = spec.slot.elements.clone();
        if view.is_raw {
            elements.packing.clear();
        }
        Ok(Self { spec: spec.clone(), window, elements, tolerance: Tolerance::ANY })
    }

    fn stored_number(&self) -> Result<ElementType> {
        let why = "only booleans, integers, floats and complex numbers of the usual sizes can be used again as numbers";
        let name = &self.spec.slot.name;
        self.elements
            .number
            .ok_or_else(|| error!(Invalid, "the result {name} was moved as plain bytes; {why}").agreed())
    }

    fn decoder(&self) -> Result<Option<Decoder>> {
        Decoder::new(&self.elements.packing, self.stored_number()?)
            .map_err(|why| error!(Invalid, "the result {} {why}", self.spec.slot.name).agreed())
    }

    /// The type of its values.
    pub fn number(&self) -> Result<ElementType> {
        self.decoder()?.map_or_else(|| self.stored_number(), |decoder| Ok(decoder.number()))
    }

    /// The same, to be loaded without decoding, and what its elements are.
    pub fn unchanged(mut self) -> (Self, Elements) {
        let elements = self.elements.clone();
        self.elements.packing.clear();
        (self, elements)
    }

    fn needs_conversion(&self, cell: Cell) -> bool {
        self.elements.cell != cell || !self.elements.packing.is_empty()
    }

    /// The result, if this is all of it and needs no conversion to `cell`.
    pub fn ready_as(&self, cell: Cell) -> Option<&ResultSpec> {
        let is_whole = self.is_rectangle() && self.window.takes_all(&self.spec.slot.dims);
        (is_whole && !self.needs_conversion(cell)).then_some(&self.spec)
    }

    /// The rows and columns of the result that it takes.
    fn positions(&self) -> [Positions; 2] {
        let only_column = Positions { start: 0, step: 1, len: 1 };
        [self.window.positions[0], self.window.positions.get(1).copied().unwrap_or(only_column)]
    }

    fn is_rectangle(&self) -> bool {
        let positions = self.positions();
        positions.iter().all(|axis| axis.step == 1) && positions.map(|axis| axis.len) == self.window.shape()
    }

    /// The rows and columns of the result from the first that it takes to the last. It must not be empty.
    fn bounds(&self) -> [GlobalRange; 2] {
        self.positions().map(|axis| GlobalRange::new(axis.start..axis.at(axis.len - 1) + 1))
    }

    fn stages(&self, ranks: usize) -> Stages {
        let ([rows, cols], bounds, [height, width]) = (self.positions(), self.bounds(), self.window.shape());
        let taken = Axis::even(rows.len, ranks);
        let mut left = bounds[Rows].len();
        let covering = Vec::from_iter((0..ranks).map(|rank| {
            let own = left.min(taken.local_len(rank) * rows.step);
            left -= own;
            own
        }));
        Stages {
            covering: Layout::of_rows(Axis::ranges(&covering), bounds[Cols].len()),
            taken: Layout::of_rows(taken, cols.len),
            reshaped: Layout::of_rows(Axis::even(height, ranks), width),
        }
    }

    /// Fills `tile`, whose elements are `cell`. Every rank must call it.
    pub fn load(&self, results: &Results, tile: &Tile<'_>, cell: Cell) -> Result<()> {
        if self.window.shape().contains(&0) {
            return Ok(());
        }
        let Some(to) = cell.number().filter(|_| self.needs_conversion(cell)) else {
            return self.copy(results, tile);
        };
        let (name, tolerance) = (self.spec.slot.name.clone(), self.tolerance);
        let conversion =
            Conversion { name, from: self.stored_number()?, to, decoder: self.decoder()?, tolerance };
        let numbers = allocate(tile.comm, &tile.layout, self.elements.cell, true)?;
        let (numbers, device) = (numbers.borrow(), tile.comm.device());
        self.copy(results, &numbers)?;
        let converted = Staging::new(device).and_then(|mut staging| {
            tile.write_slabs(|slab, values| {
                let numbers = staging.read(numbers.region.cells(slab, numbers.size))?;
                device.threads().install(|| conversion.run(numbers, values))
            })
        });
        tile.comm.agree_on("load", converted)
    }

    /// Fills `tile` with its elements as they are.
    fn copy(&self, results: &Results, tile: &Tile<'_>) -> Result<()> {
        let (comm, part) = (tile.comm, results[&self.spec.slot.name].borrow().slice(self.bounds()));
        if self.is_rectangle() {
            return redistribute(&part, tile);
        }
        let Stages { covering, taken, reshaped } = self.stages(comm.size());
        let stage = |layout: &Layout| allocate(comm, layout, self.elements.cell, true);
        let (covering, taken) = (stage(&covering)?, stage(&taken)?);
        redistribute(&part, &covering.borrow())?;
        comm.agree_on(
            "load",
            close_gaps(&covering.borrow(), self.positions().map(|axis| axis.step), &taken.borrow()),
        )?;
        drop(covering);
        let reshaped = stage(&reshaped)?;
        redistribute(&as_one_row(taken.borrow()), &as_one_row(reshaped.borrow()))?;
        redistribute(&reshaped.borrow(), tile)
    }

    /// The host memory that [`load`](Self::load) takes on a rank besides its tile, which has `layout`.
    pub fn scratch(&self, layout: &Layout, cell: Cell) -> usize {
        if self.window.shape().contains(&0) {
            return 0;
        }
        let (size, part) = (self.elements.cell.size(), self.spec.layout.slice(self.bounds()));
        let unconverted = if self.needs_conversion(cell) { layout.max_tile_bytes(size) } else { 0 };
        if self.is_rectangle() {
            return total([unconverted, redistribution_scratch(&part, layout, size)]);
        }
        let Stages { covering, taken, reshaped } = self.stages(layout.ranks());
        let moving = redistribution_scratch(&part, &covering, size)
            .max(redistribution_scratch(&reshaped, layout, size));
        let [covering, taken, reshaped] = [covering, taken, reshaped].map(|stage| stage.max_tile_bytes(size));
        total([unconverted, moving, taken, covering.max(reshaped)])
    }
}

/// Fills `to` with the rows and columns of `from` that are `steps` apart. Both are on the host.
fn close_gaps(from: &Tile<'_>, steps: [usize; 2], to: &Tile<'_>) -> Result<()> {
    let (mut staging, size) = (Staging::new(to.comm.device())?, to.size);
    to.write_slabs(|[rows, cols], bytes| {
        let covered = cols.start * steps[Cols]..(cols.end - 1) * steps[Cols] + 1;
        for (row, bytes) in rows.map(|row| row * steps[Rows]).zip(bytes.chunks_mut(cols.len() * size)) {
            let line = staging.read(from.region.cells([row..row + 1, covered.clone()], size))?;
            let taken = line.chunks(size).step_by(steps[Cols]);
            bytes.chunks_mut(size).zip(taken).for_each(|(to, from)| to.copy_from_slice(from));
        }
        Ok(())
    })
}

/// A matrix of which each rank has consecutive whole rows, as one row of all its elements.
fn as_one_row(tile: Tile<'_>) -> Tile<'_> {
    let count = |rank| tile.layout.tile_shape(rank).iter().product();
    let counts = Vec::from_iter((0..tile.layout.ranks()).map(count));
    let region = tile.region.shaped(1, counts[tile.comm.rank()] * tile.size);
    Tile { layout: Layout::of_rows(Axis::ranges(&counts), 1).transposed(), region, ..tile }
}
