//! Distributed arrays of any number of dimensions, over the caller's own memory.

use std::marker::PhantomData;

use super::piece::Piece;
use super::view::Stored;
use super::{DistMatrix, DistView, DistViewMut};
use crate::comm::Comm;
use crate::device::{NdView, NdViewMut};
use crate::element::Element;
use crate::error::Result;
use crate::layout::{Decomposition, slab_grid};

/// A distributed array of any number of dimensions. It borrows each rank's piece, in host or device memory and with any
/// strides, and copies nothing.
///
/// Making one is a collective call, and if one rank fails all do. A [`DistMatrix`] or a view of one converts into one
/// with no call.
///
/// ```no_run
/// use rankweave::ndarray::{Array3, ArrayD};
/// use rankweave::{Comm, Decomposition, DistArray, DistArrayMut};
///
/// let comm = Comm::init(&Default::default())?;
/// // Each rank has as many planes as it happens to.
/// let planes = Array3::<f32>::ones((comm.rank() + 1, 64, 64));
/// let by_plane = DistArray::join(&comm, 0, &planes)?;
///
/// // The same array with its first two axes swapped, and cut evenly along the new first.
/// let swapped = by_plane.permuted_axes(&[1, 0, 2])?;
/// let cut = Decomposition::along(&swapped.decomposition().shape(), 0, comm.size())?;
/// let mut rows = ArrayD::<f32>::zeros(cut.piece_shape(comm.rank()));
/// DistArrayMut::new(&comm, &cut, &mut rows)?.assign(swapped)?;
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DistArray<'a, T> {
    pub(crate) piece: Piece<'a>,
    borrow: PhantomData<&'a [T]>,
}

/// A distributed array that can be written. See [`DistArray`].
#[derive(Debug)]
pub struct DistArrayMut<'a, T> {
    pub(crate) piece: Piece<'a>,
    borrow: PhantomData<&'a mut [T]>,
}

impl Decomposition {
    /// The decomposition in which each rank has a piece of the shape that it passes. `grid[i]` ranks stand along axis
    /// `i`, and those with the same part of an axis must have the same length along it. Every rank must call it.
    pub fn join(comm: &Comm, grid: &[usize], piece_shape: &[usize]) -> Result<Self> {
        let pieces =
            comm.share(&format!("join pieces on a grid of {grid:?}"), Ok(Some(piece_shape.to_vec())))?;
        Self::of_pieces(grid, &pieces).map_err(crate::error::Error::agreed)
    }
}

macro_rules! borrowing {
    ($Dist:ident, $NdView:ident, $Matrix:ident) => {
        impl<'a, T: Element> $Dist<'a, T> {
            fn of(piece: Piece<'a>) -> Self {
                Self { piece, borrow: PhantomData }
            }

            /// The array in which this rank has `piece`, whose shape must be [what `cut` says](Decomposition::piece_shape).
            pub fn new(comm: &Comm, cut: &Decomposition, piece: impl Into<$NdView<'a, T>>) -> Result<Self> {
                Self::with_ghosts(comm, cut, &vec![0; cut.axes().len()], piece)
            }

            /// As [`new`](Self::new), for a `piece` that has `ghosts[i]` more cells at both ends of axis `i`. They are no
            /// part of the array, and only a [halo exchange](DistArrayMut::exchange_halo) touches them.
            pub fn with_ghosts(
                comm: &Comm,
                cut: &Decomposition,
                ghosts: &[usize],
                piece: impl Into<$NdView<'a, T>>,
            ) -> Result<Self> {
                Piece::adopt(comm, cut, ghosts, piece.into().array).map(Self::of)
            }

            /// The ranks' pieces joined along `axis`, as by numpy's `concatenate`. They may have any lengths along it.
            pub fn join(comm: &Comm, axis: usize, piece: impl Into<$NdView<'a, T>>) -> Result<Self> {
                let piece = piece.into();
                let grid = comm.agree_on("join pieces", slab_grid(piece.shape().len(), axis, comm.size()))?;
                Self::new(comm, &Decomposition::join(comm, &grid, &piece.shape())?, piece)
            }

            /// Which rank holds each element.
            pub fn decomposition(&self) -> &Decomposition {
                &self.piece.cut
            }

            /// Axis `i` of the result is axis `axes[i]` of this, as in numpy's `transpose`. Nothing moves.
            pub fn permuted_axes(self, axes: &[usize]) -> Result<Self> {
                self.piece.permuted(axes).map(Self::of)
            }
        }

        impl<'a, T: Element> From<$Matrix<'a, T>> for $Dist<'a, T> {
            fn from(matrix: $Matrix<'a, T>) -> Self {
                Self::of(matrix.stored.into())
            }
        }
    };
}

borrowing!(DistArray, NdView, DistView);

borrowing!(DistArrayMut, NdViewMut, DistViewMut);

impl<T: Element> DistArray<'_, T> {
    /// An array of two dimensions as an operand of [`Gemm`](crate::Gemm), without its ghost cells. Nothing is copied, so
    /// as in BLAS, the rows of every piece must be contiguous, or else the columns. Every rank must call it.
    pub fn matrix(&self) -> Result<DistView<'_, T>> {
        Stored::of_piece(&self.piece).map(DistView::of)
    }
}

impl<T: Element> DistArrayMut<'_, T> {
    /// Borrows it for a shorter time.
    pub fn reborrow(&mut self) -> DistArrayMut<'_, T> {
        DistArrayMut::of(self.piece.clone())
    }

    /// As [`DistArray::matrix`], for the result of a product.
    pub fn matrix_mut(&mut self) -> Result<DistViewMut<'_, T>> {
        Stored::of_piece(&self.piece).map(DistViewMut::of)
    }

    /// A read-only view of the same elements.
    pub fn view(&self) -> DistArray<'_, T> {
        DistArray::of(self.piece.clone())
    }

    /// Overwrites it with `from`, an array of the same shape in any decomposition and memory. To transpose, pass the
    /// source's [`permuted_axes`](DistArray::permuted_axes). Every rank must call it.
    ///
    /// For one that is repeated, prepare a group with a [`redistribute`](crate::Group::redistribute).
    pub fn assign<'b>(&mut self, from: impl Into<DistArray<'b, T>>) -> Result<()> {
        from.into().piece.redistribution(&self.piece).run(&self.piece.comm)
    }

    /// Fills the ghost cells, edges and corners included, with the elements that they stand for. Beyond the ends of axis
    /// `i` they wrap around if `periodic[i]`, and otherwise stay as they are. Every rank must call it.
    pub fn exchange_halo(&mut self, periodic: &[bool]) -> Result<()> {
        self.piece.halo_exchange(periodic).run(&self.piece.comm)
    }
}

impl<'a, T: Element> From<DistArrayMut<'a, T>> for DistArray<'a, T> {
    fn from(array: DistArrayMut<'a, T>) -> Self {
        Self::of(array.piece)
    }
}

impl<'a, T: Element> From<&'a DistArray<'_, T>> for DistArray<'a, T> {
    fn from(array: &'a DistArray<'_, T>) -> Self {
        array.clone()
    }
}

impl<'a, T: Element> From<&'a DistArrayMut<'_, T>> for DistArray<'a, T> {
    fn from(array: &'a DistArrayMut<'_, T>) -> Self {
        array.view()
    }
}

impl<'a, T: Element> From<&'a mut DistArrayMut<'_, T>> for DistArrayMut<'a, T> {
    fn from(array: &'a mut DistArrayMut<'_, T>) -> Self {
        array.reborrow()
    }
}

impl<'a, T: Element> From<&'a DistMatrix<T>> for DistArray<'a, T> {
    fn from(matrix: &'a DistMatrix<T>) -> Self {
        matrix.view().into()
    }
}

impl<'a, T: Element> From<&'a mut DistMatrix<T>> for DistArrayMut<'a, T> {
    fn from(matrix: &'a mut DistMatrix<T>) -> Self {
        matrix.view_mut().into()
    }
}
