//! One rank's part of a distributed array, whatever its element type.

use std::ops::Range;

use rayon::prelude::*;

use crate::comm::Comm;
use crate::device::{Allocation, Staging};
use crate::element::Element;
use crate::error::{Result, ensure};
use crate::layout::MatrixAxis::{self, Cols, Rows};
use crate::layout::{GlobalIndex, GlobalRange, Layout, LocalRange};
use crate::memory::{Region, Space, slabs};
use crate::progress;

/// A borrow of this rank's part of a distributed matrix.
///
/// Like a [`Region`], it does not say whether the borrow is exclusive. Code that writes through it must ensure that.
#[derive(Clone, Debug)]
pub(crate) struct Tile<'a> {
    pub comm: &'a Comm,
    pub layout: Layout,
    /// One row of memory for each row of the tile.
    pub region: Region<'a>,
    /// The bytes in an element.
    pub size: usize,
}

/// A tile that owns its allocation.
pub(crate) struct OwnedTile {
    memory: Allocation,
    pub layout: Layout,
    size: usize,
    pub comm: Comm,
}

impl OwnedTile {
    /// Allocates a tile, without initialising it.
    pub fn new(comm: &Comm, layout: &Layout, size: usize, space: Space) -> Result<Self> {
        comm.check_layout(layout)?;
        let [rows, cols] = layout.tile_shape(comm.rank());
        let memory = Allocation::new(comm.device(), space, (rows * cols).saturating_mul(size))?;
        Ok(Self::of(comm, layout.clone(), size, memory))
    }

    /// Allocates a tile with the layout of `tile`, in the same kind of memory. The pool keeps pinned memory for the next call.
    pub fn like(tile: &Tile<'_>) -> Result<Self> {
        let space = if tile.region.on_device() { Space::Device } else { Space::Host };
        if space == Space::Host {
            tile.comm.device().keep_pinned(tile.region.len());
        }
        Self::new(tile.comm, &tile.layout, tile.size, space)
    }

    /// Wraps an allocation that is large enough for this rank's tile.
    pub fn of(comm: &Comm, layout: Layout, size: usize, memory: Allocation) -> Self {
        Self { memory, layout, size, comm: comm.clone() }
    }

    pub fn borrow(&self) -> Tile<'_> {
        let [rows, cols] = self.layout.tile_shape(self.comm.rank());
        let region = self.memory.region().shaped(rows, cols * self.size);
        Tile { comm: &self.comm, layout: self.layout.clone(), region, size: self.size }
    }
}

impl Tile<'_> {
    pub fn shape(&self) -> [usize; 2] {
        self.layout.tile_shape(self.comm.rank())
    }

    /// This rank's part of the sub-matrix with these global rows and columns.
    pub fn slice(self, ranges: [GlobalRange; 2]) -> Self {
        let local = self.layout.local_ranges(self.comm.rank(), ranges);
        let region = self.region.cells(local.map(LocalRange::get), self.size);
        Self { layout: self.layout.slice(ranges), region, ..self }
    }

    /// The global indices of some of the tile's rows or columns.
    pub fn global(&self, dim: MatrixAxis, local: LocalRange) -> Vec<GlobalIndex> {
        let proc = self.layout.coords(self.comm.rank())[dim];
        self.layout.axis(dim).runs(proc, local).flat_map(GlobalRange::iter).collect()
    }

    /// Cuts the tile into *slabs*: rectangles that are small enough to stage in host memory.
    ///
    /// It lets communication progress before each slab, so that peers do not time out while a large tile is processed.
    fn slabs(&self) -> impl Iterator<Item = [Range<usize>; 2]> {
        slabs(self.shape(), self.comm.limits().slab / self.size).inspect(|_| progress::heartbeat())
    }

    /// Reads the tile a slab at a time. `visit` gets each slab's rows and columns in the tile's memory, and its bytes
    /// in host memory.
    pub fn read_slabs(&self, mut visit: impl FnMut([Range<usize>; 2], &[u8]) -> Result<()>) -> Result<()> {
        let mut staging = Staging::new(self.comm.device())?;
        self.slabs()
            .try_for_each(|slab| visit(slab.clone(), staging.read(self.region.cells(slab, self.size))?))
    }

    /// Writes the tile a slab at a time. `fill` gets each slab's rows and columns in the tile's memory, and a host
    /// buffer to fill.
    pub fn write_slabs(
        &self,
        mut fill: impl FnMut([Range<usize>; 2], &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut staging = Staging::new(self.comm.device())?;
        self.slabs().try_for_each(|slab| {
            staging.write(self.region.cells(slab.clone(), self.size), |bytes| fill(slab, bytes))
        })
    }

    /// Sets each element to `element(i, j)`, where i and j are its global row and column.
    pub fn fill<T: Element>(&self, element: impl Fn(usize, usize) -> T + Sync) -> Result<()> {
        self.write_slabs(|[rows, cols], bytes| {
            let rows = self.global(Rows, LocalRange::new(rows));
            let cols = self.global(Cols, LocalRange::new(cols));
            self.comm.device().threads().install(|| {
                bytemuck::cast_slice_mut::<u8, T>(bytes).par_chunks_mut(cols.len()).zip(rows).for_each(
                    |(values, i)| {
                        values
                            .iter_mut()
                            .zip(&cols)
                            .for_each(|(value, &j)| *value = element(i.get(), j.get()));
                    },
                );
            });
            Ok(())
        })
    }
}

/// Checks that the caller's array has the expected shape. `other` names what it must match, for the error message.
pub(super) fn check_shape(
    (height, width): (usize, usize),
    other: &str,
    [rows, cols]: [usize; 2],
) -> Result<()> {
    ensure!([height, width] == [rows, cols], "the array is {height}x{width}, but {other} is {rows}x{cols}");
    Ok(())
}
