//! Batches of copies between regions, and how the host makes them.

use std::cmp::Ordering;

use super::region::{Region, copy_bytes, row};

/// One rectangle to copy. Both sides have the same rows and width.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RectCopy<'a> {
    pub(crate) from: Region<'a>,
    pub(crate) to: Region<'a>,
}

impl RectCopy<'_> {
    pub(super) fn uses_device(&self) -> bool {
        self.from.on_device() || self.to.on_device()
    }
}

/// A batch of copies, in which neighbours that touch on both sides are merged.
#[derive(Clone, Debug, Default)]
pub(crate) struct Copies<'a>(pub Vec<RectCopy<'a>>);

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
            (false, false) if from.width == to.width => return self.0.push(RectCopy { from, to }),
            (false, false) => return self.push_by_rows(from, to),
        };
        let shape = |side: Region<'a>| if side.is_contiguous() { side.shaped(rows, width) } else { side };
        self.0.push(RectCopy { from: shape(from), to: shape(to) });
    }

    fn push_contiguous(&mut self, from: Region<'a>, to: Region<'a>) {
        // A driver rejects a copy that spans two allocations, as the caller's memory might.
        let known = from.origin != 0 && to.origin != 0;
        if (known || !RectCopy { from, to }.uses_device())
            && let Some(last) = self.0.last_mut()
            && let (Some(from), Some(to)) = (last.from.joined(from), last.to.joined(to))
        {
            *last = RectCopy { from, to };
        } else {
            self.0.push(RectCopy { from: from.shaped(1, from.len()), to: to.shaped(1, to.len()) });
        }
    }

    /// Adds copies between strided regions of different widths, row by row of the wider one.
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

    /// Adds copies of the bytes in `from`, in order, to the first bytes in `to`. No region is empty.
    pub fn push_lists(&mut self, from: &[Region<'a>], to: &[Region<'a>]) {
        // What is left of each list, last first.
        let [mut sources, mut targets] = [from, to].map(|list| Vec::from_iter(list.iter().copied().rev()));
        let split = |region: Region<'a>, at: usize, rest: &mut Vec<Region<'a>>| {
            let start = rest.len();
            rest.extend(region.cut(0..at).chain(region.cut(at..region.len())));
            rest[start..].reverse();
        };
        while let Some(source) = sources.pop() {
            let target = targets.pop().expect("a copy needs as much room as it has data");
            match source.len().cmp(&target.len()) {
                Ordering::Equal => self.push(source, target),
                Ordering::Less => {
                    sources.push(source);
                    split(target, source.len(), &mut targets);
                }
                Ordering::Greater => {
                    targets.push(target);
                    split(source, target.len(), &mut sources);
                }
            }
        }
    }

    pub fn uses_device(&self) -> bool {
        self.0.iter().any(RectCopy::uses_device)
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
                unsafe { copy_on_host(copy) };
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
        self.0.iter().for_each(|copy| unsafe { copy_on_host(copy) });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// The bytes of a region, end to end.
///
/// # Safety
/// It must be host memory that nothing is writing, unless it is registered.
pub(crate) unsafe fn bytes_of(region: Region<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    // SAFETY: passed on to the caller.
    unsafe { append_bytes_of(region, &mut bytes) };
    bytes
}

/// # Safety
/// As for [`bytes_of`].
#[inline]
pub(crate) unsafe fn append_bytes_of(region: Region<'_>, bytes: &mut Vec<u8>) {
    let start = bytes.len();
    bytes.resize(start + region.len(), 0);
    // SAFETY: passed on to the caller.
    unsafe { copy_with_line(region, Region::of_mut(&mut bytes[start..])) };
}

/// The reverse of [`bytes_of`].
///
/// # Safety
/// It must be host memory that nothing else is using, unless it is registered.
#[inline]
pub(crate) unsafe fn fill_from(region: Region<'_>, bytes: &[u8]) {
    // SAFETY: passed on to the caller.
    unsafe { copy_with_line(Region::of(bytes), region) };
}

/// As [`copy_on_host`], between a region and a slice of the same length.
#[inline]
unsafe fn copy_with_line(from: Region<'_>, to: Region<'_>) {
    assert_eq!(from.len(), to.len(), "a copy needs as much room as it has data");
    let _turn = from.block.or(to.block).and_then(|block| block.lock_if_registered());
    // SAFETY: passed on to the caller.
    unsafe { copy_any_shape(Region { block: None, ..from }, Region { block: None, ..to }) };
}

/// Copies between regions of one length, of which one at most has gaps.
///
/// # Safety
/// As for [`copy_on_host`], and neither may be registered memory.
#[inline(always)]
pub(crate) unsafe fn copy_any_shape(from: Region<'_>, to: Region<'_>) {
    // SAFETY: passed on to the caller.
    if from.is_contiguous() && to.is_contiguous() {
        unsafe { from.copy_on_host(to) }
    } else {
        unsafe { copy_with_gaps(from, to) }
    }
}

/// As [`copy_any_shape`], where one region has gaps.
unsafe fn copy_with_gaps(from: Region<'_>, to: Region<'_>) {
    let copy = match from.is_contiguous() {
        true => RectCopy { from: from.shaped(to.rows, to.width), to },
        false => RectCopy { from, to: to.shaped(from.rows, from.width) },
    };
    // SAFETY: passed on to the caller.
    unsafe { copy_on_host(&copy) }
}

/// # Safety
/// The host must be able to address both sides. Nothing else may be writing the source or using the
/// destination, unless it is registered memory.
pub(crate) unsafe fn copy_on_host(RectCopy { from, to }: &RectCopy<'_>) {
    // One lock is enough, as no copy has registered memory on both sides.
    let _turn = [from, to].into_iter().find_map(|side| side.block?.lock_if_registered());
    if to.rows == 1 {
        // SAFETY: passed on to the caller.
        return unsafe { from.copy_on_host(*to) };
    }
    // A matrix column has one element in each row, where a call of memcpy would dominate. So the common widths are
    // passed as constants.
    let rows = |width: usize| {
        for index in 0..to.rows {
            // SAFETY: passed on to the caller.
            unsafe { copy_bytes(row(from, index), row(to, index), width) };
        }
    };
    match to.width {
        4 => rows(4),
        8 => rows(8),
        16 => rows(16),
        width => rows(width),
    }
}
