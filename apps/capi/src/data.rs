//! The program's data, as views for the library.

use std::ffi::c_void;
use std::ops::Range;

use weave::{Element, Result, View, ViewMut};

use crate::boundary::about;
use crate::buffers;
use crate::context::Context;

/// Evenly spaced rows of elements. Unlike a view, it has not been checked, and is no borrow.
#[derive(Clone, Copy)]
pub struct Rows<T> {
    pub start: *mut T,
    pub rows: usize,
    pub width: usize,
    /// The elements from one row to the next.
    pub pitch: usize,
}

// SAFETY, for both: it only names addresses.
unsafe impl<T> Send for Rows<T> {}
unsafe impl<T> Sync for Rows<T> {}

impl<T: Element> Rows<T> {
    /// One row.
    #[inline]
    pub fn line(start: *const c_void, len: usize) -> Self {
        Self { start: start.cast_mut().cast(), rows: 1, width: len, pitch: len }
    }

    pub fn has_gaps(&self) -> bool {
        self.rows > 1 && self.pitch != self.width
    }

    /// The same elements in rows of `width`. There must be no gaps, unless they are in such rows already.
    pub fn reshaped(self, rows: usize, width: usize) -> Self {
        if self.has_gaps() { self } else { Self { rows, width, pitch: width, ..self } }
    }

    /// The same memory as bytes. Its size may not overflow.
    pub fn bytes(self) -> Rows<u8> {
        let Self { start, rows, width, pitch } = self;
        Rows { start: start.cast(), rows, width: width * size_of::<T>(), pitch: pitch * size_of::<T>() }
    }

    /// Whether this is one sound row of the program's own memory on the CPU back end, which needs no lookup.
    #[inline]
    fn is_slice(&self, context: &Context) -> bool {
        // No allocation is larger, and the limit keeps its end from overflowing.
        const MOST_BYTES: usize = 1 << 56;
        let address = self.start.addr();
        context.is_cpu
            && self.rows == 1
            && self.start.is_aligned()
            && (1..MOST_BYTES).contains(&address)
            && self.width < MOST_BYTES / size_of::<T>()
            && !buffers::may_contain(address)
    }

    /// `name` is that of the argument.
    #[inline]
    pub unsafe fn view(self, context: &Context, name: &str) -> Result<View<'static, T>> {
        if self.is_slice(context) {
            // SAFETY: see the crate's contract.
            return Ok(unsafe { std::slice::from_raw_parts(self.start, self.width) }.into());
        }
        // SAFETY: the same. The memory is then only read.
        unsafe { self.locate(context, name) }.map(View::from)
    }

    #[inline]
    pub unsafe fn view_mut(self, context: &Context, name: &str) -> Result<ViewMut<'static, T>> {
        if self.is_slice(context) {
            // SAFETY: see the crate's contract.
            return Ok(unsafe { std::slice::from_raw_parts_mut(self.start, self.width) }.into());
        }
        // SAFETY: the same.
        unsafe { self.locate(context, name) }
    }

    /// Has the library find out what memory this is.
    #[inline(never)]
    pub unsafe fn locate(self, context: &Context, name: &str) -> Result<ViewMut<'static, T>> {
        // SAFETY: see the crate's contract.
        unsafe {
            ViewMut::from_raw_parts(context.comm.device(), self.start, [self.rows, self.width], self.pitch)
        }
        .map_err(|why| about(name, why))
    }

    /// The addresses of a row.
    #[inline]
    fn row(&self, index: usize) -> Range<usize> {
        let start = self.start.wrapping_add(index.wrapping_mul(self.pitch));
        start.addr()..start.wrapping_add(self.width).addr()
    }

    /// Whether the two share a byte.
    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        if self.width == 0 || other.width == 0 {
            return false;
        }
        let (mut own_row, mut other_row) = (0, 0);
        while own_row < self.rows && other_row < other.rows {
            let (own, others) = (self.row(own_row), other.row(other_row));
            if own.end <= others.start {
                own_row += 1;
            } else if others.end <= own.start {
                other_row += 1;
            } else {
                return true;
            }
        }
        false
    }
}
