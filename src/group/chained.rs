//! Memory that a chain has borrowed.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use crate::device::{Argument, Stream, View, ViewMut};
use crate::element::Element;
use crate::error::Result;
use crate::memory::{Place, Region};

/// Invariant, so that the handles of one chain fit no other.
pub(super) type Brand<'c> = PhantomData<fn(&'c ()) -> &'c ()>;

/// Rows of elements that only the work of one [`Chain`](super::Chain) can use. Since that work runs in order, this may be
/// copied and used any number of times. As a kernel's [`Argument`] it is the pointer to the first element.
#[derive(Clone, Copy, Debug)]
pub struct Chained<'c, T> {
    pub(super) view: View<'c, T>,
    /// What the stream's kernels add to its addresses.
    shift: usize,
    brand: Brand<'c>,
}

impl<'c, T: Element> Chained<'c, T> {
    /// # Safety
    /// During `'c`, the memory must be valid, and be used only by the chain that has `stream`.
    pub(super) unsafe fn new(stream: &Stream, view: ViewMut<'_, T>) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let region = unsafe { view.region().unbound() };
        stream.device().check_owns(region)?;
        let shift = stream.seen_from_kernels(region)?.wrapping_sub(region.address());
        Ok(Self { view: View::of(region), shift, brand: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.view.is_empty()
    }

    /// As [`View::slice`].
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        Self { view: self.view.slice(range), ..self }
    }

    /// As [`View::matrix`].
    pub fn matrix(self, rows: usize, cols: usize) -> Self {
        Self { view: self.view.matrix(rows, cols), ..self }
    }

    /// As [`View::block`].
    pub fn block(self, rows: impl RangeBounds<usize>, cols: impl RangeBounds<usize>) -> Self {
        Self { view: self.view.block(rows, cols), ..self }
    }
}

impl<'c, T: Element> From<Chained<'c, T>> for Argument<'c> {
    fn from(buffer: Chained<'c, T>) -> Self {
        buffer.view.into()
    }
}

/// Lends a chain's buffers to the closure of [`Chain::run_on_cpu`](super::Chain::run_on_cpu).
///
/// Like a `RefCell`, it panics if elements that are written are also borrowed otherwise. It also panics at a buffer with gaps.
#[derive(Debug)]
pub struct CpuAccess<'c> {
    /// Each with whether it is written.
    lent: RefCell<Vec<(Region<'c>, bool)>>,
    brand: Brand<'c>,
}

impl<'c> CpuAccess<'c> {
    /// Only the stream may make one, while it runs a closure.
    pub(super) fn new() -> Self {
        Self { lent: RefCell::default(), brand: PhantomData }
    }

    fn lend<T: Element>(&self, buffer: Chained<'c, T>, is_written: bool) -> ViewMut<'_, T> {
        let (region, mut lent) = (buffer.view.region(), self.lent.borrow_mut());
        let conflicts = |(other, is_other_written): &(Region<'_>, bool)| {
            (is_written || *is_other_written) && other.overlaps(&region)
        };
        assert!(!lent.iter().any(conflicts), "elements that are written are borrowed twice");
        assert!(region.is_contiguous(), "a slice cannot have gaps");
        lent.push((region, is_written));
        // SAFETY: the stream is running this closure and nothing else, and no other borrow conflicts.
        ViewMut::of(unsafe {
            Region::new(region.address().wrapping_add(buffer.shift), region.geometry(), Place::Host)
        })
    }

    /// The elements, to read.
    pub fn read<T: Element>(&self, buffer: Chained<'c, T>) -> &[T] {
        View::from(self.lend(buffer, false)).into_slice().unwrap_or_default()
    }

    /// The elements, to read and write.
    pub fn write<T: Element>(&self, buffer: Chained<'c, T>) -> &mut [T] {
        self.lend(buffer, true).into_slice().unwrap_or_default()
    }
}
