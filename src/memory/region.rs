//! Untyped rectangles of memory.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::backing::{Memory, Place};
use super::block::Block;
use crate::error::{Result, ensure};

/// `rows` rows of `width` bytes, which start `pitch` bytes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Geometry {
    pub rows: usize,
    pub width: usize,
    pub pitch: usize,
}

impl Geometry {
    /// One row of `len` bytes.
    pub fn line(len: usize) -> Self {
        Self { rows: 1, width: len, pitch: len }
    }
}

/// Memory at an address, with the fields of a [`Geometry`], alive for `'a`.
///
/// A region says that memory exists, not who may write it now: code in this crate that hands two
/// overlapping regions to a queue or a transport must order the two uses itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region<'a> {
    pub(crate) address: usize,
    pub(crate) rows: usize,
    pub(crate) width: usize,
    pub(crate) pitch: usize,
    pub(crate) place: Place,
    /// The library allocation that this lies in, unless the memory is the caller's or a peer's.
    pub(crate) block: Option<&'a Block>,
    /// Where its allocation or mapping starts, or 0 if that is not known.
    pub(crate) origin: usize,
    /// The [id](super::Foreign::id) of the program's own device or pinned allocation that this lies in, or else 0.
    pub(crate) foreign_id: u64,
}

impl<'a> Region<'a> {
    /// # Safety
    /// The rows must be valid memory of that place for `'a`.
    pub unsafe fn new(address: usize, Geometry { rows, width, pitch }: Geometry, place: Place) -> Self {
        Self { address, rows, width, pitch, place, block: None, origin: 0, foreign_id: 0 }
    }

    /// Memory that may lie in an allocation of this library, and is otherwise taken to be the host's.
    ///
    /// # Safety
    /// The rows must be valid memory for `'a`, unless they run past the end of such an allocation.
    #[inline]
    pub unsafe fn locate(address: usize, geometry: Geometry) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let region = unsafe { Self::new(address, geometry, Place::Host) };
        // SAFETY: memory that is valid, and not empty, keeps its block alive.
        let found = (!region.is_empty()).then(|| unsafe { Block::around(address) }).flatten();
        let Some(block) = found else { return Ok(region) };
        region.check_ends_by(block.start + block.len)?;
        Ok(Self { place: block.place, origin: block.start, block: Some(block), ..region })
    }

    /// The address just past the last row of a region that is not empty.
    pub fn end(&self) -> usize {
        self.address + (self.rows - 1) * self.pitch + self.width
    }

    /// Whether the two share a byte.
    pub fn overlaps(&self, other: &Region<'_>) -> bool {
        if self.is_empty() || other.is_empty() || self.end() <= other.address || other.end() <= self.address {
            return false;
        }
        (0..self.rows).map(|index| self.address + index * self.pitch).any(|start| {
            // The first row of the other that ends after this one starts.
            let index = (start + 1)
                .saturating_sub(other.address + other.width)
                .div_ceil(other.pitch.max(other.width));
            index < other.rows && other.address + index * other.pitch < start + self.width
        })
    }

    /// Refuses a region that reaches past `end`, where its buffer ends.
    #[inline]
    pub fn check_ends_by(&self, end: usize) -> Result<()> {
        ensure!(self.end() <= end, "the data ends {} bytes past its buffer", self.end() - end);
        Ok(())
    }

    /// Relabels an empty region as memory of `place`.
    pub fn placed(self, place: Place) -> Self {
        assert!(self.is_empty());
        Self { place, block: None, ..self }
    }

    /// This host memory, to be treated as if it were not pinned.
    pub fn unpinned(self) -> Self {
        assert!(!self.on_device());
        Self { place: Place::Host, ..self }
    }

    /// # Safety
    /// The rows must lie within `memory`.
    pub unsafe fn within(memory: &'a dyn Memory, offset: usize, geometry: Geometry) -> Self {
        let origin = memory.address();
        // SAFETY: passed on to the caller.
        Self { origin, ..unsafe { Self::new(origin + offset, geometry, memory.place()) } }
    }

    pub fn of(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is borrowed for 'a.
        unsafe { Self::new(bytes.as_ptr() as usize, Geometry::line(bytes.len()), Place::Host) }
    }

    pub fn of_mut(bytes: &'a mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as usize, ..Self::of(bytes) }
    }

    /// # Safety
    /// The result must not be used after `'a` ends.
    pub unsafe fn unbound<'b>(self) -> Region<'b> {
        // SAFETY: only the lifetime changes.
        unsafe { std::mem::transmute(self) }
    }

    /// # Safety
    /// As for [`unbound`](Self::unbound).
    pub unsafe fn all_unbound<'b>(regions: &[Self]) -> &[Region<'b>] {
        // SAFETY: only the lifetime changes.
        unsafe { std::mem::transmute(regions) }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn place(&self) -> Place {
        self.place
    }

    pub fn on_device(&self) -> bool {
        self.place == Place::Device
    }

    pub fn block(&self) -> Option<&'a Block> {
        self.block
    }

    pub fn geometry(&self) -> Geometry {
        Geometry { rows: self.rows, width: self.width, pitch: self.pitch }
    }

    /// The bytes in the rows, without the gaps.
    pub fn len(&self) -> usize {
        self.rows * self.width
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn is_contiguous(&self) -> bool {
        self.rows <= 1 || self.pitch == self.width || self.width == 0
    }

    /// The start of this contiguous region, seen as `rows` rows of `width` bytes.
    pub fn shaped(self, rows: usize, width: usize) -> Self {
        assert!(self.is_contiguous() && rows * width <= self.len());
        Self { rows, width, pitch: width, ..self }
    }

    /// Transposes a region without moving data. It must be empty, one row or one column, of elements of `size` bytes.
    pub fn as_columns(self, size: usize) -> Self {
        assert!(
            self.is_contiguous() && (self.rows <= 1 || self.width <= size),
            "only a line is its own transpose"
        );
        let (rows, width) = (self.width / size, self.rows * size);
        Self { rows, width, pitch: width, ..self }
    }

    /// The bytes `range` of this contiguous region.
    pub fn bytes(self, range: Range<usize>) -> Self {
        self.shaped(1, self.len()).part(0..1, range)
    }

    /// The given rows, and the given bytes of each.
    pub fn part(self, rows: Range<usize>, bytes: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows out of range");
        assert!(bytes.start <= bytes.end && bytes.end <= self.width, "columns out of range");
        let address = self.address + rows.start * self.pitch + bytes.start;
        Self { address, rows: rows.len(), width: bytes.len(), ..self }
    }

    /// Row `first`, and from there on one row in every `step`.
    pub fn every(self, first: usize, step: usize) -> Self {
        let rest = self.part(first..self.rows, 0..self.width);
        Self { rows: rest.rows.div_ceil(step), pitch: self.pitch * step, ..rest }
    }

    /// The given rows, and the given columns of `size` bytes each.
    pub fn cells(self, [rows, cols]: [Range<usize>; 2], size: usize) -> Self {
        self.part(rows, cols.start * size..cols.end * size)
    }

    /// The bytes `range`, counted along the rows, as at most three rectangles.
    pub fn cut(self, mut range: Range<usize>) -> impl Iterator<Item = Self> {
        let whole = if self.is_contiguous() { self.shaped(1, self.len()) } else { self };
        std::iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            let (row, column) = (range.start / whole.width, range.start % whole.width);
            let piece = if column == 0 && range.len() >= whole.width {
                whole.part(row..row + range.len() / whole.width, 0..whole.width)
            } else {
                whole.part(row..row + 1, column..whole.width.min(column + range.len()))
            };
            range.start += piece.len();
            Some(piece)
        })
    }

    /// # Safety
    /// Both must be contiguous host memory of one length, and nothing else may be writing this or
    /// using `to`.
    #[inline]
    pub unsafe fn copy_on_host(self, to: Region<'_>) {
        // SAFETY: passed on to the caller.
        unsafe { copy_bytes(self.address as *const u8, to.address as *mut u8, self.len()) };
    }

    /// Appends a region to a list, merged with the last if the two touch.
    pub fn append(parts: &mut Vec<Self>, region: Self) {
        let joined = parts.last().and_then(|last| last.joined(region));
        parts.truncate(parts.len() - usize::from(joined.is_some()));
        parts.push(joined.unwrap_or(region));
    }

    /// Both regions as one, if `next` begins where this ends, in the same allocation.
    pub fn joined(self, next: Self) -> Option<Self> {
        let same =
            self.place == next.place && self.origin == next.origin && self.foreign_id == next.foreign_id;
        let adjacent = self.address + self.len() == next.address;
        let len = self.len() + next.len();
        (same && adjacent && self.is_contiguous() && next.is_contiguous()).then_some(Self {
            rows: 1,
            width: len,
            pitch: len,
            ..self
        })
    }
}

pub(crate) fn row(region: &Region<'_>, index: usize) -> *mut u8 {
    (region.address + index * region.pitch) as *mut u8
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub(super) unsafe fn copy_bytes(from: *const u8, to: *mut u8, len: usize) {
    /// Above the size of a core's cache, glibc on AMD turns to a loop that is a fifth slower.
    const BLOCK: usize = 256 << 10;
    for start in (0..len).step_by(BLOCK) {
        // SAFETY: passed on to the caller.
        unsafe { std::ptr::copy_nonoverlapping(from.add(start), to.add(start), BLOCK.min(len - start)) };
    }
}
