//! Untyped rectangles of memory, and the copies between them.

use std::ops::Range;

use super::backend::Memory;
use super::pool::Block;
use crate::error::{Result, ensure};

/// Who can address a piece of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The host only.
    Host,
    /// The host, and the device's kernels and copy engines.
    Pinned,
    /// The device only.
    Device,
}

/// `rows` rows of `width` bytes, `pitch` bytes apart, alive for `'a`.
///
/// A region says that memory exists, not who may write it now: code in this crate that hands two
/// overlapping regions to a queue or a transport must order the two uses itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region<'a> {
    pub(super) address: usize,
    pub(super) rows: usize,
    pub(super) width: usize,
    pub(super) pitch: usize,
    pub(super) place: Place,
    /// The library allocation that this lies in, unless the memory is the caller's or a peer's.
    pub(super) block: Option<&'a Block>,
    /// Where its allocation or mapping starts, or 0 if that is not known.
    pub(super) origin: usize,
}

impl<'a> Region<'a> {
    /// # Safety
    /// The rows must be valid memory of that place for `'a`.
    pub unsafe fn new(address: usize, [rows, width, pitch]: [usize; 3], place: Place) -> Self {
        Self { address, rows, width, pitch, place, block: None, origin: 0 }
    }

    /// Memory that may lie in an allocation of this library, and is otherwise taken to be the host's.
    ///
    /// # Safety
    /// The rows must be valid memory for `'a`, unless they run past the end of such an allocation.
    pub unsafe fn locate(address: usize, geometry @ [rows, width, pitch]: [usize; 3]) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let region = unsafe { Self::new(address, geometry, Place::Host) };
        // SAFETY: memory that is valid, and not empty, keeps its block alive.
        let found = (!region.is_empty()).then(|| unsafe { Block::around(address) }).flatten();
        let Some((block, whole)) = found else { return Ok(region) };
        let end = address + (rows - 1) * pitch + width;
        ensure!(
            end <= whole.address + whole.len(),
            "the data ends {} bytes past its buffer",
            end - whole.address - whole.len()
        );
        Ok(Self { place: whole.place, origin: whole.address, block: Some(block), ..region })
    }

    /// This empty region, as if it were in that place.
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
    pub unsafe fn within(memory: &'a dyn Memory, offset: usize, geometry: [usize; 3]) -> Self {
        let origin = memory.address();
        // SAFETY: passed on to the caller.
        Self { origin, ..unsafe { Self::new(origin + offset, geometry, memory.place()) } }
    }

    pub fn of(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is borrowed for 'a.
        unsafe { Self::new(bytes.as_ptr() as usize, [1, bytes.len(), bytes.len()], Place::Host) }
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

    /// Rows, width and pitch.
    pub fn geometry(&self) -> [usize; 3] {
        [self.rows, self.width, self.pitch]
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

    /// An empty region, a row or a column, of elements of `size` bytes, as the same memory transposed.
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
        unsafe {
            super::host_kernels::copy_bytes(self.address as *const u8, to.address as *mut u8, self.len())
        };
    }

    /// Both regions as one, if `next` begins where this ends, in the same allocation.
    pub fn joined(self, next: Self) -> Option<Self> {
        let same = self.place == next.place && self.origin == next.origin;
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

/// One rectangle to copy. Both sides have the same rows and width.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Copy<'a> {
    pub(super) from: Region<'a>,
    pub(super) to: Region<'a>,
}

impl Copy<'_> {
    pub(super) fn uses_device(&self) -> bool {
        self.from.on_device() || self.to.on_device()
    }
}

/// A batch of copies, in which neighbours that touch on both sides are merged.
#[derive(Debug, Default)]
pub(crate) struct Copies<'a>(pub(super) Vec<Copy<'a>>);

impl<'a> Copies<'a> {
    pub fn one(from: Region<'a>, to: Region<'a>) -> Self {
        let mut copies = Self::default();
        copies.push(from, to);
        copies
    }

    /// Adds a copy between two regions of the same length, whatever their shapes.
    pub fn push(&mut self, from: Region<'a>, to: Region<'a>) {
        assert_eq!(from.len(), to.len(), "a copy needs as much room as it has data");
        if from.is_empty() {
            return;
        }
        let (rows, width) = match (from.is_contiguous(), to.is_contiguous()) {
            (true, true) => return self.push_contiguous(from, to),
            (true, false) => (to.rows, to.width),
            (false, true) => (from.rows, from.width),
            (false, false) if from.width == to.width => return self.0.push(Copy { from, to }),
            (false, false) => return self.push_by_rows(from, to),
        };
        let shape = |side: Region<'a>| if side.is_contiguous() { side.shaped(rows, width) } else { side };
        self.0.push(Copy { from: shape(from), to: shape(to) });
    }

    fn push_contiguous(&mut self, from: Region<'a>, to: Region<'a>) {
        // A driver rejects a copy that spans two allocations, as the caller's memory might.
        let known = from.origin != 0 && to.origin != 0;
        if (known || !Copy { from, to }.uses_device())
            && let Some(last) = self.0.last_mut()
            && let (Some(from), Some(to)) = (last.from.joined(from), last.to.joined(to))
        {
            *last = Copy { from, to };
        } else {
            self.0.push(Copy { from: from.shaped(1, from.len()), to: to.shaped(1, to.len()) });
        }
    }

    /// Walks the side with the longer rows, each of which is contiguous.
    fn push_by_rows(&mut self, from: Region<'a>, to: Region<'a>) {
        let (wide, narrow) = if from.width > to.width { (from, to) } else { (to, from) };
        for row in 0..wide.rows {
            let mut at = 0;
            for piece in narrow.cut(row * wide.width..(row + 1) * wide.width) {
                let span = wide.part(row..row + 1, at..at + piece.len());
                at += piece.len();
                if from.width > to.width { self.push(span, piece) } else { self.push(piece, span) }
            }
        }
    }

    /// Adds copies that lay `parts` end to end in the contiguous `packed`.
    pub fn pack(&mut self, parts: &[Region<'a>], packed: Region<'a>) {
        Self::tile(parts, packed).for_each(|(part, span)| self.push(part, span));
    }

    /// The reverse of [`Self::pack`].
    pub fn unpack(&mut self, packed: Region<'a>, parts: &[Region<'a>]) {
        Self::tile(parts, packed).for_each(|(part, span)| self.push(span, part));
    }

    fn tile(parts: &[Region<'a>], packed: Region<'a>) -> impl Iterator<Item = (Region<'a>, Region<'a>)> {
        parts.iter().scan(0, move |at, &part| {
            *at += part.len();
            Some((part, packed.bytes(*at - part.len()..*at)))
        })
    }

    /// Does the copies that need no device, and keeps the rest.
    ///
    /// # Safety
    /// Nothing else may be writing the sources or using the destinations.
    pub unsafe fn run_on_host(&mut self) {
        self.0.retain(|copy| {
            if !copy.uses_device() {
                // SAFETY: the caller vouches for both sides, and the host can address them.
                unsafe { super::host_kernels::copy(copy) };
            }
            copy.uses_device()
        });
    }

    /// Does copies that need no device, and keeps them for another time.
    ///
    /// # Safety
    /// As for [`run_on_host`](Self::run_on_host), and the host must be able to address them all.
    pub unsafe fn replay_on_host(&self) {
        // SAFETY: passed on to the caller.
        self.0.iter().for_each(|copy| unsafe { super::host_kernels::copy(copy) });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
