//! Untyped arrays of any number of dimensions, with any strides.

use std::cmp::Reverse;
use std::ops::Range;

use super::region::Region;

/// One dimension of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dim {
    pub len: usize,
    /// The bytes from one index to the next.
    pub stride: isize,
}

/// Elements in one allocation. They count in the row-major order of `dims`, wherever they lie.
///
/// Like a [`Region`], it does not say who may write them.
#[derive(Clone, Debug)]
pub(crate) struct Strided<'a> {
    /// That of the element whose indices are all 0.
    pub address: usize,
    pub dims: Vec<Dim>,
    /// The bytes in an element.
    pub size: usize,
    /// Any region of the same allocation. It says what kind of memory that is.
    pub home: Region<'a>,
}

impl<'a> Strided<'a> {
    /// The start of a contiguous region, as a row-major array.
    pub fn dense(region: Region<'a>, shape: &[usize], size: usize) -> Self {
        let mut stride = size;
        let mut dims = Vec::from_iter(shape.iter().rev().map(|&len| {
            let dim = Dim { len, stride: stride as isize };
            stride = stride.saturating_mul(len);
            dim
        }));
        dims.reverse();
        let array = Self { address: region.address, dims, size, home: region };
        assert!(array.is_empty() || region.is_contiguous() && array.bytes() <= region.len());
        array
    }

    /// The rows and columns of a region.
    pub fn of_rows(region: Region<'a>, size: usize) -> Self {
        let rows = Dim { len: region.rows, stride: region.pitch as isize };
        let cols = Dim { len: region.width / size, stride: size as isize };
        Self { address: region.address, dims: vec![rows, cols], size, home: region }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|dim| dim.len).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.dims.iter().any(|dim| dim.len == 0)
    }

    /// The bytes in the elements, without the gaps.
    pub fn bytes(&self) -> usize {
        if self.is_empty() { 0 } else { self.dims.iter().map(|dim| dim.len).product::<usize>() * self.size }
    }

    pub fn on_device(&self) -> bool {
        self.home.on_device()
    }

    /// The address at `index` along `axis`, and at 0 along the others.
    pub fn address_at(&self, axis: usize, index: usize) -> usize {
        self.address.wrapping_add_signed(self.dims[axis].stride.wrapping_mul(index as isize))
    }

    /// The indices `range` along `axis`.
    pub fn part(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.dims[axis].len, "indices out of range");
        self.address = self.address_at(axis, range.start);
        self.dims[axis].len = range.len();
        self
    }

    /// Axis i of the result is axis `axes[i]` of this.
    pub fn permuted(&self, axes: &[usize]) -> Self {
        Self { dims: axes.iter().map(|&axis| self.dims[axis]).collect(), ..*self }
    }

    /// Its axes, from the one with the longest stride to the one with the shortest.
    pub fn memory_order(&self) -> Vec<usize> {
        let mut axes = Vec::from_iter(0..self.dims.len());
        axes.sort_by_key(|&axis| Reverse(self.dims[axis].stride.unsigned_abs()));
        axes
    }

    /// The addresses from its lowest byte to just past its highest. `None` if they overflow.
    pub fn span(&self) -> Option<Range<usize>> {
        if self.is_empty() {
            return Some(self.address..self.address);
        }
        let mut span = self.address..self.address.checked_add(self.size)?;
        for &Dim { len, stride } in &self.dims {
            let reach = stride.unsigned_abs().checked_mul(len - 1)?;
            if stride < 0 {
                span.start = span.start.checked_sub(reach)?;
            } else {
                span.end = span.end.checked_add(reach)?;
            }
        }
        Some(span)
    }

    /// Whether the two may share a byte.
    pub fn may_overlap(&self, other: &Strided<'_>) -> bool {
        let spans = self.span().zip(other.span());
        spans.is_none_or(|(own, other)| own.start.max(other.start) < own.end.min(other.end))
    }

    /// Whether each stride passes all that the shorter ones reach, so that no two elements share a byte.
    pub fn is_nested(&self) -> bool {
        let mut reach = self.size;
        let dims = self.memory_order().into_iter().rev().map(|axis| self.dims[axis]);
        self.is_empty()
            || dims.filter(|dim| dim.len > 1).all(|Dim { len, stride }| {
                let passes = stride.unsigned_abs() >= reach;
                reach = reach.saturating_add(stride.unsigned_abs().saturating_mul(len - 1));
                passes
            })
    }

    /// Its bytes in order, as no more than `most` regions, if there are so few.
    pub fn regions(&self, most: usize) -> Option<Vec<Region<'a>>> {
        if self.is_empty() {
            return Some(Vec::new());
        }
        // From the fastest to the slowest. The first is the bytes of a row.
        let mut loops = vec![Dim { len: self.size, stride: 1 }];
        for &dim in self.dims.iter().rev().filter(|dim| dim.len > 1) {
            match loops.last_mut() {
                Some(last) if last.stride * last.len as isize == dim.stride => last.len *= dim.len,
                _ => loops.push(dim),
            }
        }
        let width = loops[0].len;
        let rows = loops.get(1).filter(|rows| rows.stride >= width as isize);
        let first = Region {
            address: self.address,
            rows: rows.map_or(1, |rows| rows.len),
            width,
            pitch: rows.map_or(width, |rows| rows.stride as usize),
            ..self.home
        };
        let outer = &loops[1 + usize::from(rows.is_some())..];
        let count: usize = outer.iter().map(|dim| dim.len).product();
        let region = |mut number: usize| {
            let mut address = first.address;
            for dim in outer {
                address = address.wrapping_add_signed((number % dim.len) as isize * dim.stride);
                number /= dim.len;
            }
            Region { address, ..first }
        };
        (count <= most).then(|| (0..count).map(region).collect())
    }

    /// Its bytes in order, if they are one region.
    pub fn region(&self) -> Option<Region<'a>> {
        let empty = Region { rows: 1, width: 0, pitch: 0, ..self.home };
        self.regions(1).map(|regions| regions.first().copied().unwrap_or(empty))
    }
}
