//! The memory that a prepared group holds for the program.

use ndarray::{Array, ArrayViewMut, Dimension};

use super::chained::Chained;
use crate::device::{DeviceBuffer, HostBuffer, Stream, ViewMut};
use crate::element::Element;
use crate::error::{Result, error};

mod sealed {
    /// If `Views` were in `Buffers`, the compiler would ask it for `Self: 'v`. A closure that takes views of any
    /// lifetime could then have no borrowed buffers.
    pub trait Viewed {
        type Views<'v>;
        type Chained<'c>;
    }
}

use sealed::Viewed;

/// What [`PreparedGroup::over`](super::PreparedGroup::over) can hold: a `Vec`, [`DeviceBuffer`], [`HostBuffer`], mutable
/// slice or [`ViewMut`], or an array or a tuple of up to four of such. Its `Views` are the same with a [`ViewMut`] in place of each
/// buffer.
///
/// An ndarray `Array` or `ArrayViewMut` is a buffer too, and is lent as an `ArrayViewMut`. In a [`Chain`](super::Chain)
/// it is its elements in the order of their addresses, and must have no gaps.
pub trait Buffers: Viewed {
    /// The elements stay where they are when `self` moves.
    #[doc(hidden)]
    fn views(&mut self) -> Self::Views<'_>;

    /// # Safety
    /// During `'c`, the elements must be valid, and be used only by the chain that has `stream`.
    #[doc(hidden)]
    unsafe fn chained<'c>(&mut self, stream: &Stream) -> Result<Self::Chained<'c>>;
}

// SAFETY, for every block below: passed on to the caller.
macro_rules! one_buffer {
    ($($Buffer:ty: $buffer:ident => $view:expr),*) => {$(
        impl<T: Element> Viewed for $Buffer {
            type Views<'v> = ViewMut<'v, T>;
            type Chained<'c> = Chained<'c, T>;
        }

        impl<T: Element> Buffers for $Buffer {
            fn views(&mut self) -> ViewMut<'_, T> {
                let $buffer = self;
                $view
            }

            unsafe fn chained<'c>(&mut self, stream: &Stream) -> Result<Chained<'c, T>> {
                unsafe { Chained::new(stream, self.views()) }
            }
        }
    )*};
}

one_buffer!(
    Vec<T>: buffer => buffer.into(),
    DeviceBuffer<T>: buffer => buffer.into(),
    HostBuffer<T>: buffer => buffer.into(),
    &mut [T]: slice => (&mut **slice).into(),
    ViewMut<'_, T>: view => view.reborrow()
);

macro_rules! one_array {
    ($($Array:ty),*) => {$(
        impl<T: Element, D: Dimension> Viewed for $Array {
            type Views<'v> = ArrayViewMut<'v, T, D>;
            type Chained<'c> = Chained<'c, T>;
        }

        impl<T: Element, D: Dimension> Buffers for $Array {
            fn views(&mut self) -> ArrayViewMut<'_, T, D> {
                self.view_mut()
            }

            unsafe fn chained<'c>(&mut self, stream: &Stream) -> Result<Chained<'c, T>> {
                let elements = self.as_slice_memory_order_mut();
                let elements = elements.ok_or_else(|| error!(Invalid, "an array in a chain cannot have gaps"))?;
                unsafe { Chained::new(stream, elements.into()) }
            }
        }
    )*};
}

one_array!(Array<T, D>, ArrayViewMut<'_, T, D>);

impl<B: Buffers, const N: usize> Viewed for [B; N] {
    type Views<'v> = [B::Views<'v>; N];
    type Chained<'c> = [B::Chained<'c>; N];
}

impl<B: Buffers, const N: usize> Buffers for [B; N] {
    fn views(&mut self) -> Self::Views<'_> {
        self.each_mut().map(B::views)
    }

    unsafe fn chained<'c>(&mut self, stream: &Stream) -> Result<Self::Chained<'c>> {
        let all =
            self.iter_mut().map(|buffers| unsafe { buffers.chained(stream) }).collect::<Result<Vec<_>>>()?;
        Ok(all.try_into().unwrap_or_else(|_| unreachable!("there is one for each")))
    }
}

macro_rules! tuple {
    ($($B:ident.$index:tt),*) => {
        impl<$($B: Buffers),*> Viewed for ($($B,)*) {
            type Views<'v> = ($($B::Views<'v>,)*);
            type Chained<'c> = ($($B::Chained<'c>,)*);
        }

        impl<$($B: Buffers),*> Buffers for ($($B,)*) {
            fn views(&mut self) -> Self::Views<'_> {
                ($(self.$index.views(),)*)
            }

            unsafe fn chained<'c>(&mut self, stream: &Stream) -> Result<Self::Chained<'c>> {
                Ok(($(unsafe { self.$index.chained(stream) }?,)*))
            }
        }
    };
}

tuple!(A.0, B.1);
tuple!(A.0, B.1, C.2);
tuple!(A.0, B.1, C.2, D.3);

impl Viewed for () {
    type Views<'v> = ();
    type Chained<'c> = ();
}

/// What a group holds that has borrowed all its memory.
impl Buffers for () {
    fn views(&mut self) {}

    unsafe fn chained<'c>(&mut self, _: &Stream) -> Result<Self::Chained<'c>> {
        Ok(())
    }
}
