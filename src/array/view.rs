//! Views of distributed matrices. A view borrows a whole matrix, a sub-matrix, or tiles in the caller's own memory.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use ndarray::{ArrayView2, ArrayViewMut2};

use super::piece::Piece;
use super::redistribute::assign;
use super::tile::{Tile, check_shape};
use crate::comm::{Agreement, Comm};
use crate::device::{View, ViewMut, bounded};
use crate::element::{Element, ScalarType};
use crate::error::{Result, ensure, error};
use crate::layout::{Decomposition, GlobalRange, Layout};
use crate::memory::{Dim, Geometry, Region, Strided};
use crate::progress;

/// This rank's part of a matrix, with its storage order.
///
/// A [`Tile`] is always row-major. A column-major matrix is therefore held as a tile of its transpose.
#[derive(Clone, Debug)]
pub(crate) struct Stored<'a> {
    pub tile: Tile<'a>,
    /// Whether `tile` belongs to the transpose of the matrix.
    pub is_transposed: bool,
}

/// The storage orders in which a caller's tile can be used without a copy, each with its memory in that order.
///
/// A single row or column can be used in both orders. An array with no unit stride can be used in neither.
#[derive(Default)]
struct Orders<'a> {
    row_major: Option<Region<'a>>,
    column_major: Option<Region<'a>>,
}

impl<'a> Stored<'a> {
    /// The layout of the matrix as the user sees it, whatever the storage order.
    pub fn layout(&self) -> Layout {
        if self.is_transposed { self.tile.layout.transposed() } else { self.tile.layout.clone() }
    }

    /// Its layout, element type and storage order as text, which a collective call compares among the ranks.
    pub fn describe(&self, scalar: ScalarType) -> String {
        format!("{} of {scalar}, {}-major", self.layout(), if self.is_transposed { "column" } else { "row" })
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The interior of an array of two dimensions. Every rank must call it.
    pub(super) fn of_piece(piece: &'a Piece<'_>) -> Result<Self> {
        let layout = piece.cut.as_layout().ok_or_else(|| {
            error!(Invalid, "an array of {:?} is no matrix, which has two dimensions", piece.cut.shape())
                .agreed()
        })?;
        let interior = piece.interior();
        let orders =
            Orders { row_major: as_rows(&interior), column_major: as_rows(&interior.permuted(&[1, 0])) };
        Self::adopt(&piece.comm, &layout, interior.size, Ok(orders))
    }

    /// Makes a matrix of the tiles that the ranks pass, in a storage order that suits all of them. Row-major is
    /// preferred. Every rank must call it, and if `orders` is an error on one rank it fails on all.
    fn adopt(comm: &'a Comm, layout: &Layout, size: usize, orders: Result<Orders<'a>>) -> Result<Self> {
        let orders = comm.check_layout(layout).and(orders).and_then(|orders| {
            for region in [orders.row_major, orders.column_major].into_iter().flatten() {
                comm.device().check_owns(region)?;
            }
            Ok(orders)
        });
        // Each rank flags the orders that it cannot use.
        const NO_ROW_MAJOR: u16 = 1 << 0;
        const NO_COLUMN_MAJOR: u16 = 1 << 1;
        let agreement = orders.as_ref().map_err(Clone::clone).map(|orders| {
            let mut agreement = Agreement::default();
            if orders.row_major.is_none() {
                agreement.flags |= NO_ROW_MAJOR;
            }
            if orders.column_major.is_none() {
                agreement.flags |= NO_COLUMN_MAJOR;
            }
            agreement
        });
        let call = format!("a view of {layout}, with {size}-byte elements");
        let flags = progress::block_on(comm.vote(comm.next_key(), &call, agreement))?.flags;
        let (region, is_transposed) = match orders {
            Ok(Orders { row_major: Some(region), .. }) if flags & NO_ROW_MAJOR == 0 => (region, false),
            Ok(Orders { column_major: Some(region), .. }) if flags & NO_COLUMN_MAJOR == 0 => (region, true),
            _ => {
                let why = "the tiles must all be row-major or all column-major";
                return Err(error!(Invalid, "{why}; DistMatrix::from_local copies any others").agreed());
            }
        };
        let layout = if is_transposed { layout.transposed() } else { layout.clone() };
        Ok(Self { tile: Tile { comm, layout, region, size }, is_transposed })
    }
}

impl<'a> Orders<'a> {
    fn only_row_major(region: Region<'a>) -> Self {
        Self { row_major: Some(region), column_major: None }
    }
}

/// An array of two dimensions as a region with the same rows, if those are contiguous and ascend in memory.
fn as_rows<'a>(array: &Strided<'a>) -> Option<Region<'a>> {
    let [Dim { len: rows, stride: pitch }, Dim { len: cols, stride }] = array.dims[..] else { return None };
    let width = cols * array.size;
    let pitch = if rows <= 1 || cols == 0 { width as isize } else { pitch };
    let fits = (rows == 0 || cols <= 1 || stride == array.size as isize)
        && pitch >= width as isize
        && pitch % array.size as isize == 0;
    fits.then_some(Region { address: array.address, rows, width, pitch: pitch as usize, ..array.home })
}

/// Takes `region` as a row-major tile of `rows` × `cols` elements of `size` bytes. The region must either have that
/// shape, or be a flat buffer of as many elements.
fn as_tile<'a>(region: Region<'a>, size: usize, [rows, cols]: [usize; 2]) -> Result<Orders<'a>> {
    let Geometry { rows: height, width, .. } = region.geometry();
    if height == 1 && width / size == rows * cols {
        return Ok(Orders::only_row_major(region.shaped(rows, cols * size)));
    }
    check_shape((height, width / size), "this rank's tile", [rows, cols])?;
    Ok(Orders::only_row_major(region))
}

impl<'a> From<Stored<'a>> for Piece<'a> {
    fn from(stored: Stored<'a>) -> Self {
        let order = if stored.is_transposed { vec![1, 0] } else { vec![0, 1] };
        let mut memory = Strided::of_rows(stored.tile.region, stored.tile.size);
        // An empty tile's region may have any shape.
        memory.dims.iter_mut().zip(stored.tile.shape()).for_each(|(dim, len)| dim.len = len);
        let (comm, cut) = (stored.tile.comm.clone(), Decomposition::from(&stored.layout()));
        Self { comm, cut, memory: memory.permuted(&order), ghosts: vec![0, 0], order }
    }
}

/// A shared borrow of a [`DistMatrix`](crate::DistMatrix), of a sub-matrix, or of the caller's own tiles.
#[derive(Clone, Debug)]
pub struct DistView<'a, T> {
    pub(crate) stored: Stored<'a>,
    layout: Layout,
    borrow: PhantomData<&'a [T]>,
}

/// An exclusive borrow of a [`DistMatrix`](crate::DistMatrix), of a sub-matrix, or of the caller's own tiles.
#[derive(Debug)]
pub struct DistViewMut<'a, T> {
    pub(crate) stored: Stored<'a>,
    layout: Layout,
    borrow: PhantomData<&'a mut [T]>,
}

macro_rules! borrowing {
    ($Dist:ident, $View:ident, $Array:ident, $reborrow:ident, $Pointer:ty) => {
        impl<'a, T: Element> $Dist<'a, T> {
            pub(crate) fn of(stored: Stored<'a>) -> Self {
                Self { layout: stored.layout(), stored, borrow: PhantomData }
            }

            /// Uses each rank's `local` array as its tile, without a copy. The arrays must all be row-major or all
            /// column-major, and may have padding between rows or columns. Every rank must call it.
            #[allow(unused_mut)]
            pub fn from_local(comm: &'a Comm, layout: &Layout, mut local: $Array<'a, T>) -> Result<Self> {
                let fits = check_shape(local.dim(), "this rank's tile", layout.tile_shape(comm.rank()));
                let region = |array| $View::<'a, T>::try_from(array).ok().map(|view| view.region());
                let has_rows = $View::try_from(local.$reborrow()).is_ok();
                let has_columns = $View::try_from(local.$reborrow().reversed_axes()).is_ok();
                let orders = if has_rows {
                    // Only an empty array, a single row or a single column has both orders.
                    region(local).map(|rows| Orders {
                        row_major: Some(rows),
                        column_major: has_columns.then(|| rows.as_columns(size_of::<T>())),
                    })
                } else {
                    region(local.reversed_axes())
                        .map(|columns| Orders { row_major: None, column_major: Some(columns) })
                };
                Stored::adopt(comm, layout, size_of::<T>(), fits.map(|()| orders.unwrap_or_default()))
                    .map(Self::of)
            }

            /// As [`from_local`](Self::from_local) for a row-major tile in any memory, such as a buffer. For a
            /// column-major one, give the [transposed](Layout::transposed) layout and then call [`t`](Self::t).
            pub fn from_tile(comm: &'a Comm, layout: &Layout, tile: impl Into<$View<'a, T>>) -> Result<Self> {
                let orders = as_tile(tile.into().region(), size_of::<T>(), layout.tile_shape(comm.rank()));
                Stored::adopt(comm, layout, size_of::<T>(), orders).map(Self::of)
            }

            /// As [`from_tile`](Self::from_tile), for a tile at `start` in host or device memory whose rows are `pitch`
            /// elements apart. For a column-major tile, `pitch` is its leading dimension.
            ///
            /// # Safety
            /// As for [`View::from_raw_parts`], but only the elements of the [`block`](Self::block) that is used must
            /// be free of other use.
            pub unsafe fn from_raw_parts(
                comm: &'a Comm,
                layout: &Layout,
                start: $Pointer,
                pitch: usize,
            ) -> Result<Self> {
                // SAFETY: passed on to the caller.
                let tile = unsafe {
                    $View::<'a, T>::from_raw_parts(
                        comm.device(),
                        start,
                        layout.tile_shape(comm.rank()),
                        pitch,
                    )
                };
                Stored::adopt(
                    comm,
                    layout,
                    size_of::<T>(),
                    tile.map(|tile| Orders::only_row_major(tile.region())),
                )
                .map(Self::of)
            }

            /// Which rank holds each element.
            pub fn layout(&self) -> &Layout {
                &self.layout
            }

            /// The transpose. Nothing moves.
            pub fn t(self) -> Self {
                Self::of(self.stored.transposed())
            }

            /// The sub-matrix with these rows and columns. Nothing moves: its elements stay where
            /// they are.
            ///
            /// # Panics
            /// If a range is outside the matrix.
            pub fn block(self, rows: impl RangeBounds<usize>, cols: impl RangeBounds<usize>) -> Self {
                let ([height, width], Stored { tile, is_transposed }) = (self.layout.shape(), self.stored);
                let mut ranges = [bounded(rows, height), bounded(cols, width)].map(GlobalRange::new);
                ranges.rotate_left(is_transposed.into());
                Self::of(Stored { tile: tile.slice(ranges), is_transposed })
            }
        }
    };
}

borrowing!(DistView, View, ArrayView2, view, *const T);

borrowing!(DistViewMut, ViewMut, ArrayViewMut2, view_mut, *mut T);

impl<T: Element> DistViewMut<'_, T> {
    /// Borrows this view for a shorter time.
    pub fn reborrow(&mut self) -> DistViewMut<'_, T> {
        DistViewMut::of(self.stored.clone())
    }

    /// A read-only view of the same elements.
    pub fn view(&self) -> DistView<'_, T> {
        DistView::of(self.stored.clone())
    }

    /// Overwrites it with `from`, a matrix of the same shape in any layout and memory. To transpose, pass the
    /// source's [`t`](DistView::t). Every rank must call it.
    pub fn assign<'b>(&mut self, from: impl Into<DistView<'b, T>>) -> Result<()> {
        let (from, to) = (from.into().stored, &self.stored);
        let (comm, [given, own]) = (to.tile.comm, [&from, to].map(Stored::layout));
        let fits = (|| {
            let ([rows, cols], [height, width]) = (given.shape(), own.shape());
            ensure!(
                [rows, cols] == [height, width],
                "a {rows}x{cols} matrix cannot be assigned to a {height}x{width} one"
            );
            ensure!(from.tile.comm.is(comm), "both matrices must be on one communicator");
            Ok(())
        })();
        comm.agree_on(
            &format!(
                "assign({} to {}, transposed: {:?})",
                given,
                own,
                [from.is_transposed, to.is_transposed]
            ),
            fits,
        )?;
        assign(&from.tile, &to.tile, from.is_transposed != to.is_transposed)
    }
}

impl<'a, T: Element> From<DistViewMut<'a, T>> for DistView<'a, T> {
    fn from(view: DistViewMut<'a, T>) -> Self {
        Self::of(view.stored)
    }
}
