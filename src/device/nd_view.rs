//! Typed borrows of host or device memory with any number of dimensions, and any strides.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use ndarray::{Array, ArrayView, ArrayViewMut, Dimension};

use super::Device;
use super::view::{View, ViewMut, bounded};
use crate::element::Element;
use crate::error::{Result, ensure};
use crate::layout::check_permutation;
use crate::memory::{Dim, Geometry, Place, Region, Strided};

/// A shared borrow of an array in host or device memory, with any number of dimensions and any strides.
///
/// Any of ndarray's views converts into one, and [`shaped`](Self::shaped) makes one of a buffer. Its elements travel in
/// row-major order of their indices, wherever they lie in memory.
///
/// Like slices, views panic on an index that is out of range.
///
/// ```
/// use rankweave::NdView;
///
/// let field = vec![0.0; 4 * 5 * 6];
/// let face = NdView::shaped(&field, &[4, 5, 6]).index(2, 5);
/// assert_eq!(face.shape(), [4, 5]);
/// ```
#[derive(Clone, Debug)]
pub struct NdView<'a, T> {
    pub(crate) array: Strided<'a>,
    borrow: PhantomData<&'a [T]>,
}

/// An exclusive borrow of an array in host or device memory. See [`NdView`].
#[derive(Debug)]
pub struct NdViewMut<'a, T> {
    pub(crate) array: Strided<'a>,
    borrow: PhantomData<&'a mut [T]>,
}

/// An array in host memory that the program has allocated. `strides` are in bytes.
fn on_host<'a, T>(address: usize, shape: &[usize], strides: impl Iterator<Item = isize>) -> Strided<'a> {
    // The stride of an axis with one index means nothing, and may be anything.
    let dims =
        shape.iter().zip(strides).map(|(&len, stride)| Dim { len, stride: if len > 1 { stride } else { 0 } });
    // SAFETY: the region is empty.
    let home = unsafe { Region::new(address, Geometry::line(0), Place::Host) };
    Strided { address, dims: dims.collect(), size: size_of::<T>(), home }
}

/// # Safety
/// As for [`NdView::from_raw_parts`].
unsafe fn locate<'a, T>(
    device: &Device,
    address: usize,
    shape: &[usize],
    strides: &[isize],
) -> Result<Strided<'a>> {
    ensure!(
        shape.len() == strides.len(),
        "the shape {shape:?} has other dimensions than the strides {strides:?}"
    );
    let mut array = on_host::<T>(address, shape, strides.iter().copied());
    let bytes = shape.iter().try_fold(size_of::<T>(), |bytes, &len| bytes.checked_mul(len.max(1)));
    let span = array.span().filter(|_| bytes.is_some_and(|bytes| bytes <= isize::MAX as usize));
    let Some(span) = span else {
        return Err(crate::error::error!(
            Invalid,
            "{shape:?} elements with the strides {strides:?} overflow an address"
        ));
    };
    let align = align_of::<T>();
    ensure!(array.is_empty() || address != 0, "the pointer is null");
    ensure!(
        array.is_empty()
            || address.is_multiple_of(align) && array.dims.iter().all(|dim| dim.stride % align as isize == 0),
        "the pointer or a stride is not aligned to {align} bytes"
    );
    // SAFETY: the span lies in the allocation of the elements, and only those are ever used.
    array.home =
        unsafe { View::<u8>::from_raw_parts(device, span.start as _, [1, span.len()], span.len()) }?.region();
    Ok(array)
}

macro_rules! shaping {
    ($NdView:ident, $View:ident, $Pointer:ty, is_exclusive: $is_exclusive:literal) => {
        impl<'a, T: Element> $NdView<'a, T> {
            pub(crate) fn of(array: Strided<'a>) -> Self {
                const { assert!(size_of::<T>() > 0, "elements need at least one byte") };
                Self { array, borrow: PhantomData }
            }

            /// The elements of a buffer or slice, as a row-major array. For a column-major one, reverse the shape, and
            /// then the [axes](Self::permuted_axes).
            ///
            /// # Panics
            /// If `data` has gaps, or another number of elements.
            pub fn shaped(data: impl Into<$View<'a, T>>, shape: &[usize]) -> Self {
                let data = data.into().slice(..);
                let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
                assert!(count == Some(data.len()), "{} elements are not {shape:?}", data.len());
                Self::of(Strided::dense(data.region(), shape, size_of::<T>()))
            }

            /// An array whose first element is at `start`, in host memory or in that of `device`: it finds out which.
            /// `strides` are in bytes, as numpy's and Fortran's are, and may be negative.
            ///
            /// # Safety
            /// As for [`View::from_raw_parts`].
            pub unsafe fn from_raw_parts(
                device: &Device,
                start: $Pointer,
                shape: &[usize],
                strides: &[isize],
            ) -> Result<Self> {
                // SAFETY: passed on to the caller.
                let array = unsafe { locate::<T>(device, start as usize, shape, strides) }?;
                ensure!(
                    !$is_exclusive || array.is_nested(),
                    "an array that is written cannot have elements that overlap or interleave, as the strides \
                     {strides:?} make those of the shape {shape:?}"
                );
                Ok(Self::of(array))
            }

            /// The number of indices along each axis.
            pub fn shape(&self) -> Vec<usize> {
                self.array.shape()
            }

            /// The indices `range` along `axis`.
            #[must_use]
            pub fn slice(self, axis: usize, range: impl RangeBounds<usize>) -> Self {
                let range = bounded(range, self.array.dims[axis].len);
                Self::of(self.array.part(axis, range))
            }

            /// One index along `axis`, which the result lacks: a face of a cube, for instance.
            #[must_use]
            pub fn index(self, axis: usize, index: usize) -> Self {
                let mut array = self.slice(axis, index..=index).array;
                array.dims.remove(axis);
                Self::of(array)
            }

            /// One index in every `step` along `axis`. As in numpy, a negative step goes backwards from the last.
            #[must_use]
            pub fn step(mut self, axis: usize, step: isize) -> Self {
                assert!(step != 0, "a step cannot be 0");
                let Dim { len, stride } = self.array.dims[axis];
                if step < 0 {
                    self.array.address = self.array.address_at(axis, len.saturating_sub(1));
                }
                let len = len.div_ceil(step.unsigned_abs());
                self.array.dims[axis] = Dim { len, stride: if len > 1 { stride * step } else { stride } };
                self
            }

            /// Axis `i` of the result is axis `axes[i]` of this, as in numpy's `transpose`. Nothing moves.
            #[must_use]
            pub fn permuted_axes(self, axes: &[usize]) -> Self {
                check_permutation(axes, self.array.dims.len()).unwrap_or_else(|why| panic!("{why}"));
                Self::of(self.array.permuted(axes))
            }
        }

        impl<'a, T: Element> From<$View<'a, T>> for $NdView<'a, T> {
            /// Its rows and columns.
            fn from(view: $View<'a, T>) -> Self {
                Self::of(Strided::of_rows(view.region(), size_of::<T>()))
            }
        }
    };
}

shaping!(NdView, View, *const T, is_exclusive: false);

shaping!(NdViewMut, ViewMut, *mut T, is_exclusive: true);

impl<T: Element> NdViewMut<'_, T> {
    /// Borrows this view for a shorter time.
    pub fn reborrow(&mut self) -> NdViewMut<'_, T> {
        NdViewMut::of(self.array.clone())
    }

    /// The indices along `axis` before `mid`, and those from it on.
    pub fn split(self, axis: usize, mid: usize) -> (Self, Self) {
        (Self::of(self.array.clone()).slice(axis, ..mid), self.slice(axis, mid..))
    }
}

impl<'a, T: Element> From<NdViewMut<'a, T>> for NdView<'a, T> {
    fn from(view: NdViewMut<'a, T>) -> Self {
        Self::of(view.array)
    }
}

fn in_bytes<T>(strides: &[isize]) -> impl Iterator<Item = isize> {
    strides.iter().map(|stride| stride.wrapping_mul(size_of::<T>() as isize))
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for NdView<'a, T> {
    fn from(array: ArrayView<'a, T, D>) -> Self {
        Self::of(on_host::<T>(array.as_ptr() as usize, array.shape(), in_bytes::<T>(array.strides())))
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for NdViewMut<'a, T> {
    fn from(mut array: ArrayViewMut<'a, T, D>) -> Self {
        Self::of(on_host::<T>(array.as_mut_ptr() as usize, array.shape(), in_bytes::<T>(array.strides())))
    }
}

impl<'a, T: Element, D: Dimension> From<&'a Array<T, D>> for NdView<'a, T> {
    fn from(array: &'a Array<T, D>) -> Self {
        array.view().into()
    }
}

impl<'a, T: Element, D: Dimension> From<&'a mut Array<T, D>> for NdViewMut<'a, T> {
    fn from(array: &'a mut Array<T, D>) -> Self {
        array.view_mut().into()
    }
}
