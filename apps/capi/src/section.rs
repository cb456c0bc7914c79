//! Sections of arrays with any number of dimensions, which are cut into evenly spaced rows.

use std::ffi::c_void;

use smallvec::SmallVec;
use weave::{Element, NdViewMut, Result};

use crate::arguments::{array, naturals};
use crate::boundary::{about, ensure, invalid};
use crate::context::Context;
use crate::data::Rows;
use crate::header::{RANKWEAVE_MAX_DIMENSIONS, rankweave_section};

/// A `rankweave_section` that makes sense, in its simplest form: no dimension has a single element, and none
/// continues the next.
pub struct Section<T> {
    start: *mut T,
    /// The slowest first.
    dimensions: SmallVec<[Dimension; 4]>,
    /// The number of elements.
    pub len: usize,
}

#[derive(Clone, Copy, PartialEq)]
struct Dimension {
    len: usize,
    /// In bytes.
    stride: isize,
}

fn shape_of(given: &rankweave_section) -> Result<&[usize]> {
    ensure!(
        (0..=RANKWEAVE_MAX_DIMENSIONS.into()).contains(&given.dimensions),
        "a section has 0 to {RANKWEAVE_MAX_DIMENSIONS} dimensions, not {}",
        given.dimensions
    );
    // SAFETY: the list is at least as long.
    unsafe { naturals("shape", given.shape.as_ptr(), given.dimensions as usize) }
}

/// A section with the dimensions that it was given.
pub unsafe fn view<T: Element>(
    context: &Context,
    given: &rankweave_section,
) -> Result<NdViewMut<'static, T>> {
    let shape = shape_of(given)?;
    let strides = Vec::from_iter(given.strides[..shape.len()].iter().map(|&stride| stride as isize));
    // SAFETY: see the crate's contract.
    unsafe { NdViewMut::from_raw_parts(context.comm.device(), given.data.cast(), shape, &strides) }
}

impl<T: Element> Section<T> {
    /// Reads the section that the argument `name` points to.
    pub unsafe fn read(name: &str, pointer: *const c_void) -> Result<Self> {
        // SAFETY: see the crate's contract.
        let given = &unsafe { array(name, pointer.cast::<rankweave_section>(), 1) }?[0];
        Self::simplify(given).map_err(|why| about(name, why))
    }

    /// As [`read`](Self::read), for one that must have `count` elements.
    pub unsafe fn read_exactly(name: &str, pointer: *const c_void, count: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let section = unsafe { Self::read(name, pointer) }?;
        ensure!(section.len == count, "`{name}` has {} elements, but the call takes {count}", section.len);
        Ok(section)
    }

    fn simplify(given: &rankweave_section) -> Result<Self> {
        let shape = shape_of(given)?;
        let mut section = Self { start: given.data.cast(), dimensions: SmallVec::new(), len: 0 };
        if shape.contains(&0) {
            return Ok(section);
        }
        let all = shape.iter().zip(given.strides).filter(|(len, _)| **len > 1);
        let all: SmallVec<[Dimension; 4]> =
            all.map(|(&len, stride)| Dimension { len, stride: stride as isize }).collect();
        Self::check_apart(&all)?;
        section.len = all.iter().map(|dimension| dimension.len).product();
        for next in all {
            match section.dimensions.last_mut() {
                Some(last) if next.stride.checked_mul(next.len as isize) == Some(last.stride) => {
                    *last = Dimension { len: last.len * next.len, stride: next.stride };
                }
                _ => section.dimensions.push(next),
            }
        }
        Ok(section)
    }

    /// Checks that each stride clears all that the smaller ones reach. Then no two elements overlap, and their number
    /// cannot overflow.
    fn check_apart(dimensions: &[Dimension]) -> Result<()> {
        let mut by_stride = SmallVec::<[Dimension; 4]>::from_slice(dimensions);
        by_stride.sort_unstable_by_key(|dimension| dimension.stride.unsigned_abs());
        let mut reach = size_of::<T>();
        for Dimension { len, stride } in by_stride {
            ensure!(
                stride.unsigned_abs() >= reach,
                "a stride of {stride} bytes is less than the {reach} that it must step over; strides are in bytes"
            );
            reach = (stride.unsigned_abs().checked_mul(len - 1))
                .and_then(|more| more.checked_add(reach))
                .filter(|&reach| reach <= isize::MAX as usize)
                .ok_or_else(|| invalid("the strides overflow an address"))?;
        }
        Ok(())
    }

    pub fn is(&self, other: &Self) -> bool {
        self.start == other.start && self.len == other.len && self.dimensions == other.dimensions
    }

    pub fn address(&self) -> usize {
        self.start.addr()
    }

    /// Has the library find out what memory this is. `name` is that of the argument.
    pub unsafe fn locate(&self, context: &Context, name: &str) -> Result<NdViewMut<'static, T>> {
        // The first dimension stands for an empty section, which has no others.
        let all = self.dimensions.iter().map(|dimension| (dimension.len, dimension.stride));
        let (shape, strides): (Vec<_>, Vec<_>) = [(self.len.min(1), 0)].into_iter().chain(all).unzip();
        // SAFETY: see the crate's contract.
        unsafe { NdViewMut::from_raw_parts(context.comm.device(), self.start, &shape, &strides) }
            .map_err(|why| about(name, why))
    }

    /// Whether it has so many pieces that it is better packed than listed.
    pub fn is_scattered(&self) -> bool {
        const MOST_PIECES: usize = 256;
        self.cut().1.iter().map(|dimension| dimension.len).product::<usize>() > MOST_PIECES
    }

    /// The first piece, and the dimensions along which it repeats.
    fn cut(&self) -> (Rows<T>, &[Dimension]) {
        let size = size_of::<T>() as isize;
        let (width, outer) = match self.dimensions.split_last() {
            Some((last, outer)) if last.stride == size => (last.len, outer),
            _ => (self.len.min(1), &self.dimensions[..]),
        };
        let line = Rows::line(self.start.cast(), width);
        match outer.split_last() {
            Some((last, outer)) if last.stride > 0 && last.stride % size == 0 => {
                (Rows { rows: last.len, pitch: (last.stride / size) as usize, ..line }, outer)
            }
            _ => (line, outer),
        }
    }

    /// All of it, if it is one piece.
    pub fn as_rows(&self) -> Option<Rows<T>> {
        let (first, outer) = self.cut();
        outer.is_empty().then_some(first)
    }

    /// Its pieces in order. There is at least one, and all have one shape.
    pub fn pieces(&self) -> impl Iterator<Item = Rows<T>> {
        let (first, outer) = self.cut();
        let count = outer.iter().map(|dimension| dimension.len).product();
        (0..count).map(move |mut index: usize| {
            let mut start = first.start;
            for Dimension { len, stride } in outer.iter().rev() {
                start = start.wrapping_byte_offset((index % len) as isize * stride);
                index /= len;
            }
            Rows { start, ..first }
        })
    }
}
