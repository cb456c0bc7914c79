//! Typed borrows of host or device memory.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use ndarray::{ArrayView2, ArrayViewMut2};

use super::region::{Place, Region};
use super::{DeviceBuffer, HostBuffer};
use crate::element::Element;
use crate::error::{Error, Result, ensure};

/// A shared borrow of elements in host or device memory: rows of equal length, evenly spaced.
///
/// Slices and buffers convert into a view of one row. [`matrix`](Self::matrix) and
/// [`block`](Self::block) make a strided one. Data moves row by row, so the two ends of a transfer
/// need the same number of elements but not the same shape.
///
/// Like slices, views panic on an index that is out of range.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    region: Region<'a>,
    borrow: PhantomData<&'a [T]>,
}

/// An exclusive borrow of elements in host or device memory. See [`View`].
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    region: Region<'a>,
    borrow: PhantomData<&'a mut [T]>,
}

pub(crate) fn bounded(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    assert!(start <= end && end <= len, "the range {start}..{end} is outside 0..{len}");
    start..end
}

macro_rules! shaping {
    ($View:ident) => {
        impl<'a, T: Element> $View<'a, T> {
            pub(crate) fn of(region: Region<'a>) -> Self {
                const { assert!(size_of::<T>() > 0, "elements need at least one byte") };
                Self { region, borrow: PhantomData }
            }

            pub(crate) fn region(&self) -> Region<'a> {
                self.region
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.region.len() / size_of::<T>()
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.region.is_empty()
            }

            /// The rows, and the elements in each.
            pub fn shape(&self) -> [usize; 2] {
                [self.region.rows, self.region.width / size_of::<T>()]
            }

            /// The address of the first element, which may be one that only the device can use.
            pub fn as_ptr(&self) -> *const T {
                self.region.address as *const T
            }

            /// The elements as a pointer, if they are in host memory and have no gaps.
            fn on_host(&self) -> Option<*mut [T]> {
                let start = if self.is_empty() { std::ptr::dangling_mut() } else { self.as_ptr().cast_mut() };
                let is_slice = !self.region.on_device() && self.region.is_contiguous();
                is_slice.then(|| std::ptr::slice_from_raw_parts_mut(start, self.len()))
            }

            /// The elements `range` of a view without gaps.
            pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
                let len = self.len();
                self.matrix(1, len).block(.., range)
            }

            /// The elements of a view without gaps, as `rows` rows of `cols`.
            pub fn matrix(self, rows: usize, cols: usize) -> Self {
                assert!(self.region.is_contiguous(), "a view with gaps cannot be reshaped");
                let len = self.len();
                assert!(rows.checked_mul(cols) == Some(len), "{len} elements are not {rows}x{cols}");
                Self::of(self.region.shaped(rows, cols * size_of::<T>()))
            }

            /// The given rows, and the given elements of each.
            pub fn block(self, rows: impl RangeBounds<usize>, cols: impl RangeBounds<usize>) -> Self {
                let [height, width] = self.shape();
                Self::of(self.region.cells([bounded(rows, height), bounded(cols, width)], size_of::<T>()))
            }
        }
    };
}

shaping!(View);
shaping!(ViewMut);

impl<'a, T: Element> View<'a, T> {
    /// The elements, if they are in host memory and have no gaps.
    pub fn into_slice(self) -> Option<&'a [T]> {
        // SAFETY: the view borrows exactly these elements for 'a.
        self.on_host().map(|elements| unsafe { &*elements })
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// The elements, if they are in host memory and have no gaps.
    pub fn into_slice(self) -> Option<&'a mut [T]> {
        // SAFETY: the view borrows exactly these elements exclusively for 'a.
        self.on_host().map(|elements| unsafe { &mut *elements })
    }

    /// Borrows this view for a shorter time.
    pub fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut::of(self.region)
    }

    /// The elements before `mid` and those from it on, of a view without gaps.
    pub fn split_at(self, mid: usize) -> (Self, Self) {
        self.slice(..).split_at_col(mid)
    }

    /// The rows before `row` and those from it on.
    pub fn split_at_row(self, row: usize) -> (Self, Self) {
        (Self::of(self.region).block(..row, ..), self.block(row.., ..))
    }

    /// The columns before `col` and those from it on.
    pub fn split_at_col(self, col: usize) -> (Self, Self) {
        (Self::of(self.region).block(.., ..col), self.block(.., col..))
    }
}

impl<'a, T: Element> From<ViewMut<'a, T>> for View<'a, T> {
    fn from(view: ViewMut<'a, T>) -> Self {
        Self::of(view.region)
    }
}

macro_rules! host_memory {
    ($([$($extra:tt)*] $Source:ty),*) => {$(
        impl<'a, T: Element, $($extra)*> From<&'a $Source> for View<'a, T> {
            fn from(data: &'a $Source) -> Self {
                Self::of(Region::of(bytemuck::cast_slice::<T, u8>(data)))
            }
        }

        impl<'a, T: Element, $($extra)*> From<&'a mut $Source> for ViewMut<'a, T> {
            fn from(data: &'a mut $Source) -> Self {
                Self::of(Region::of_mut(bytemuck::cast_slice_mut::<T, u8>(data)))
            }
        }
    )*};
}

host_memory!([] [T], [] Vec<T>, [const N: usize] [T; N]);

macro_rules! library_memory {
    ($($Buffer:ident),*) => {$(
        impl<'a, T: Element> From<&'a $Buffer<T>> for View<'a, T> {
            fn from(buffer: &'a $Buffer<T>) -> Self {
                buffer.view()
            }
        }

        impl<'a, T: Element> From<&'a mut $Buffer<T>> for ViewMut<'a, T> {
            fn from(buffer: &'a mut $Buffer<T>) -> Self {
                buffer.view_mut()
            }
        }
    )*};
}

library_memory!(DeviceBuffer, HostBuffer);

/// Rows, width and pitch in bytes, of an array whose rows have no gaps and rise in memory.
fn geometry<T>((rows, cols): (usize, usize), strides: &[isize]) -> Result<[usize; 3]> {
    let flat = rows <= 1 || cols == 0;
    ensure!(
        (rows == 0 || cols <= 1 || strides[1] == 1) && (flat || strides[0] >= cols as isize),
        "a {rows}x{cols} array with strides {strides:?} is not row-major: use as_standard_layout()"
    );
    let pitch = if flat { cols } else { strides[0] as usize };
    Ok([rows, cols * size_of::<T>(), pitch * size_of::<T>()])
}

impl<'a, T: Element> TryFrom<ArrayView2<'a, T>> for View<'a, T> {
    type Error = Error;

    /// Fails unless the array is row-major; there may be gaps between its rows.
    fn try_from(array: ArrayView2<'a, T>) -> Result<Self> {
        let geometry = geometry::<T>(array.dim(), array.strides())?;
        // SAFETY: these are exactly the elements that the array borrows for 'a.
        Ok(Self::of(unsafe { Region::new(array.as_ptr() as usize, geometry, Place::Host) }))
    }
}

impl<'a, T: Element> TryFrom<ArrayViewMut2<'a, T>> for ViewMut<'a, T> {
    type Error = Error;

    /// Fails unless the array is row-major; there may be gaps between its rows.
    fn try_from(mut array: ArrayViewMut2<'a, T>) -> Result<Self> {
        let geometry = geometry::<T>(array.dim(), array.strides())?;
        // SAFETY: these are exactly the elements that the array borrows exclusively for 'a.
        Ok(Self::of(unsafe { Region::new(array.as_mut_ptr() as usize, geometry, Place::Host) }))
    }
}
