//! Distributed matrices and arrays: their storage, views of them, and redistribution between layouts.

mod between;
mod blend;
mod dist_array;
mod in_group;
mod mirror;
mod piece;
mod redistribute;
mod tile;
mod view;

use std::fmt;

pub(crate) use between::{Placed, copy_between};
pub(crate) use blend::Blend;
pub use dist_array::{DistArray, DistArrayMut};
pub(crate) use mirror::Mirror;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, s};
pub(crate) use piece::Piece;
pub(crate) use redistribute::{redistribute, redistribution_scratch, transpose};
use tile::check_shape;
pub(crate) use tile::{OwnedTile, Tile};
pub(crate) use view::Stored;
pub use view::{DistView, DistViewMut};

use crate::comm::Comm;
use crate::device::{View, ViewMut};
use crate::element::Element;
use crate::error::Result;
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{GlobalIndex, Layout};
use crate::memory::Space;
use crate::progress;

/// A distributed matrix. Each rank stores its own part, called its tile, on its device or
/// [in host memory](Self::zeros_on_host).
///
/// Making one is a collective call: every rank passes the same layout, and if one fails all do.
///
/// ```no_run
/// use rankweave::{Comm, DistMatrix, Grid, Layout, Options};
///
/// let comm = Comm::init(&Options::default())?;
/// let grid = Grid::for_shape(comm.size(), [1000, 1000]);
/// let layout = Layout::block_cyclic([1000, 1000], [64, 64], grid)?;
/// let hilbert = DistMatrix::from_fn(&comm, &layout, |i, j| 1.0 / (1 + i + j) as f64)?;
/// if let Some(whole) = hilbert.gather(0)? {
///     assert_eq!(whole[[1, 2]], 0.25);
/// }
/// # Ok::<(), rankweave::Error>(())
/// ```
pub struct DistMatrix<T> {
    tile: OwnedTile,
    element: std::marker::PhantomData<T>,
}

impl<T: Element> DistMatrix<T> {
    fn make(comm: &Comm, layout: &Layout, fill: impl FnOnce(Tile<'_>) -> Result<()>) -> Result<Self> {
        Self::make_in(comm, layout, Space::Device, fill)
    }

    fn make_in(
        comm: &Comm,
        layout: &Layout,
        space: Space,
        fill: impl FnOnce(Tile<'_>) -> Result<()>,
    ) -> Result<Self> {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 16, "unsuitable element type") };
        let tile = OwnedTile::new(comm, layout, size_of::<T>(), space)
            .and_then(|tile| fill(tile.borrow()).map(|()| tile));
        let call = format!("DistMatrix({layout}, {}-byte elements)", size_of::<T>());
        Ok(Self { tile: comm.agree_on(&call, tile)?, element: std::marker::PhantomData })
    }

    /// A matrix of zeros.
    pub fn zeros(comm: &Comm, layout: &Layout) -> Result<Self> {
        Self::make(comm, layout, |tile| comm.device().stream()?.scope(|queue| queue.zero(tile.region)))
    }

    /// A matrix of zeros in host memory, which is pinned if there is a GPU. It does not count as device memory,
    /// and a product streams it to the device at the full bandwidth of the host-device link.
    pub fn zeros_on_host(comm: &Comm, layout: &Layout) -> Result<Self> {
        Self::make_in(comm, layout, Space::Host, |tile| {
            comm.device().host_stream()?.scope(|queue| queue.zero(tile.region))
        })
    }

    /// Sets this rank's elements as [`from_fn`](Self::from_fn) does.
    pub fn fill(&mut self, element: impl Fn(usize, usize) -> T + Sync) -> Result<()> {
        self.tile.borrow().fill(element)
    }

    /// The matrix whose element in row `i` and column `j` is `element(i, j)`. Each rank computes
    /// its own tile, on its host threads.
    pub fn from_fn(comm: &Comm, layout: &Layout, element: impl Fn(usize, usize) -> T + Sync) -> Result<Self> {
        Self::make(comm, layout, |tile| tile.fill(element))
    }

    /// Each rank takes its own elements from `whole`, which may have any strides.
    pub fn from_global(comm: &Comm, layout: &Layout, whole: ArrayView2<'_, T>) -> Result<Self> {
        Self::make(comm, layout, |tile| {
            check_shape(whole.dim(), "the matrix", layout.shape())?;
            tile.fill(|i, j| whole[[i, j]])
        })
    }

    /// Each rank passes its tile, which may have any strides.
    pub fn from_local(comm: &Comm, layout: &Layout, local: ArrayView2<'_, T>) -> Result<Self> {
        Self::make(comm, layout, |tile| {
            check_shape(local.dim(), "this rank's tile", tile.shape())?;
            tile.write_slabs(|[rows, cols], bytes| {
                let part = local.slice(s![rows, cols]);
                let slab = ArrayViewMut2::from_shape(part.dim(), bytemuck::cast_slice_mut(bytes));
                slab.expect("a slab is as large as its ranges").assign(&part);
                Ok(())
            })
        })
    }

    /// A copy of this rank's tile.
    pub fn to_local(&self) -> Result<Array2<T>> {
        let mut local = Array2::from_elem(self.tile.borrow().shape(), T::zeroed());
        self.copy_to_local(local.view_mut())?;
        Ok(local)
    }

    /// Copies this rank's tile into `local`, which may have any strides.
    pub fn copy_to_local(&self, mut local: ArrayViewMut2<'_, T>) -> Result<()> {
        let tile = self.tile.borrow();
        check_shape(local.dim(), "this rank's tile", tile.shape())?;
        tile.read_slabs(|[rows, cols], bytes| {
            let mut part = local.slice_mut(s![rows, cols]);
            let slab = ArrayView2::from_shape(part.dim(), bytemuck::cast_slice(bytes));
            part.assign(&slab.expect("a slab is as large as its ranges"));
            Ok(())
        })
    }

    /// The whole matrix on rank `root`, and `None` on the others. Every rank must call it.
    pub fn gather(&self, root: usize) -> Result<Option<Array2<T>>> {
        let (comm, layout) = (self.comm(), self.layout());
        let key = comm.next_key();
        let call = format!("gather({layout} to rank {root})");
        progress::block_on(comm.confirm(key, &call, comm.check_rank("root", root)))?;
        if comm.rank() != root {
            let send = [comm.sending(root, key, self.tile.borrow().region)];
            return comm.or_poison(progress::block_on(comm.engine().transfer(&send))).map(|()| None);
        }
        let mut whole = Array2::from_elem(layout.shape(), T::zeroed());
        for rank in 0..comm.size() {
            let mut tile = Array2::from_elem(layout.tile_shape(rank), T::zeroed());
            comm.or_poison(if rank == root {
                self.copy_to_local(tile.view_mut())
            } else {
                let receive = [comm.receiving(rank, key, ViewMut::try_from(tile.view_mut())?.region())];
                progress::block_on(comm.engine().transfer(&receive))
            })?;
            let [row, col] = layout.coords(rank);
            let cols: Vec<_> = layout.axis(Cols).indices(col).map(GlobalIndex::get).collect();
            for (i, values) in layout.axis(Rows).indices(row).map(GlobalIndex::get).zip(tile.rows()) {
                cols.iter().zip(values).for_each(|(&j, &value)| whole[[i, j]] = value);
            }
        }
        Ok(Some(whole))
    }

    /// The communicator that it is spread over.
    pub fn comm(&self) -> &Comm {
        &self.tile.comm
    }

    /// Which rank holds each element.
    pub fn layout(&self) -> &Layout {
        &self.tile.layout
    }

    /// A view of this rank's tile. Nothing is copied.
    pub fn tile(&self) -> View<'_, T> {
        View::of(self.tile.borrow().region)
    }

    /// A mutable view of this rank's tile. Nothing is copied.
    pub fn tile_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::of(self.tile.borrow().region)
    }

    /// Borrows it, for instance to take a sub-matrix.
    pub fn view(&self) -> DistView<'_, T> {
        DistView::of(Stored { tile: self.tile.borrow(), is_transposed: false })
    }

    /// Borrows it exclusively, for instance to take a sub-matrix.
    pub fn view_mut(&mut self) -> DistViewMut<'_, T> {
        DistViewMut::of(Stored { tile: self.tile.borrow(), is_transposed: false })
    }
}

impl<T> fmt::Debug for DistMatrix<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DistMatrix({})", self.tile.layout)
    }
}

impl<'a, T: Element> From<&'a DistMatrix<T>> for DistView<'a, T> {
    fn from(matrix: &'a DistMatrix<T>) -> Self {
        matrix.view()
    }
}

impl<'a, T: Element> From<&'a mut DistMatrix<T>> for DistViewMut<'a, T> {
    fn from(matrix: &'a mut DistMatrix<T>) -> Self {
        matrix.view_mut()
    }
}
