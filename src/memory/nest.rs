//! A copy between strided arrays as a nest of loops, and how the host runs that.

use std::cmp::Reverse;
use std::mem::MaybeUninit;

use super::region::copy_bytes;
use super::strided::Strided;

/// The side of the square of elements that a transposition moves at a time.
const TILE: usize = 64;
const CACHE_LINE: usize = 64;

/// A copy between two arrays of one shape and element size.
pub(crate) struct StridedCopy<'a> {
    pub from: Strided<'a>,
    pub to: Strided<'a>,
}

/// One loop, with the bytes that it steps on each side.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loop {
    pub len: usize,
    pub from: isize,
    pub to: isize,
}

/// As few loops as the strides allow, from the longest step in the target to the shortest. Each pass copies `run` bytes.
#[derive(Clone, Debug)]
pub(crate) struct Nest {
    pub from: usize,
    pub to: usize,
    pub loops: Vec<Loop>,
    pub run: usize,
}

impl Loop {
    pub const ONCE: Self = Self { len: 1, from: 0, to: 0 };

    /// Both addresses after `count` steps.
    #[inline]
    pub fn advance(&self, count: usize, from: usize, to: usize) -> (usize, usize) {
        (
            from.wrapping_add_signed(count as isize * self.from),
            to.wrapping_add_signed(count as isize * self.to),
        )
    }
}

impl Nest {
    /// `None` if there is nothing to copy.
    pub fn of(StridedCopy { from, to }: &StridedCopy<'_>) -> Option<Self> {
        assert!(from.shape() == to.shape() && from.size == to.size, "a copy needs arrays of one shape");
        if from.is_empty() {
            return None;
        }
        let mut nest = Self { from: from.address, to: to.address, loops: Vec::new(), run: from.size };
        let mut loops = Vec::new();
        for (source, target) in from.dims.iter().zip(&to.dims).filter(|(dim, _)| dim.len > 1) {
            let step = Loop { len: source.len, from: source.stride, to: target.stride };
            if step.to < 0 {
                (nest.from, nest.to) = step.advance(step.len - 1, nest.from, nest.to);
                loops.push(Loop { from: -step.from, to: -step.to, ..step });
            } else {
                loops.push(step);
            }
        }
        loops.sort_by_key(|step| step.to);
        for step in loops {
            let continues = |len: usize, from: isize, to: isize| {
                step.from == len as isize * from && step.to == len as isize * to
            };
            match nest.loops.last_mut() {
                None if continues(nest.run, 1, 1) => nest.run *= step.len,
                Some(last) if continues(last.len, last.from, last.to) => last.len *= step.len,
                _ => nest.loops.push(step),
            }
        }
        nest.loops.sort_by_key(|step| Reverse(step.to));
        Some(nest)
    }

    /// The loop that has the shortest step in the source, unless that is the last. If there is one, the copy is a
    /// transposition, and reading and writing in order cannot both be had without a tile in between.
    pub fn across(&self) -> Option<usize> {
        let last = self.loops.last()?.from.unsigned_abs();
        let steps = self.loops.iter().map(|step| step.from.unsigned_abs()).enumerate();
        steps
            .filter(|&(_, step)| step > 0 && step < last)
            .min_by_key(|&(_, step)| step)
            .map(|(index, _)| index)
    }

    /// # Safety
    /// The host must be able to address both sides, which must not overlap. Nothing else may be writing the source or
    /// using the target.
    pub unsafe fn run_on_host(&self) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.run {
                1 => self.run_words::<1>(),
                2 => self.run_words::<2>(),
                4 => self.run_words::<4>(),
                8 => self.run_words::<8>(),
                16 => self.run_words::<16>(),
                run => visit(&self.loops, self.from, self.to, &mut |from, to| {
                    copy_bytes(from as *const u8, to as *mut u8, run)
                }),
            }
        }
    }

    /// For runs of `N` bytes, where a call of memcpy would dominate.
    unsafe fn run_words<const N: usize>(&self) {
        let mut outer = self.loops.clone();
        let along = outer.pop().unwrap_or(Loop::ONCE);
        // SAFETY, for both blocks: passed on to the caller.
        match self.across().map(|index| outer.remove(index)) {
            Some(across) => visit(&outer, self.from, self.to, &mut |from, to| unsafe {
                transpose::<N>(along, across, from, to)
            }),
            None => visit(&outer, self.from, self.to, &mut |from, to| {
                for index in 0..along.len {
                    let (from, to) = along.advance(index, from, to);
                    unsafe { *(to as *mut [u8; N]) = *(from as *const [u8; N]) };
                }
            }),
        }
    }
}

/// Calls `body` with the addresses in the source and the target of each pass through `loops`.
fn visit(loops: &[Loop], from: usize, to: usize, body: &mut impl FnMut(usize, usize)) {
    let Some((first, inner)) = loops.split_first() else { return body(from, to) };
    for index in 0..first.len {
        let (from, to) = first.advance(index, from, to);
        if inner.is_empty() { body(from, to) } else { visit(inner, from, to, body) }
    }
}

/// Runs two loops a tile at a time: it reads `across`, and writes `along`.
///
/// The tile is a copy, and not only an order of passes: lines whose stride is a power of two evict each other from a cache.
unsafe fn transpose<const N: usize>(along: Loop, across: Loop, from: usize, to: usize) {
    let mut tile = [[MaybeUninit::<[u8; N]>::uninit(); TILE]; TILE];
    for y in (0..across.len).step_by(TILE) {
        for x in (0..along.len).step_by(TILE) {
            let (width, height) = (TILE.min(along.len - x), TILE.min(across.len - y));
            let corner = |x: usize, y: usize| {
                let (from, to) = across.advance(y, from, to);
                along.advance(x, from, to)
            };
            let (from, to) = corner(x, y);
            let (next_from, next_to) =
                if x + TILE < along.len { corner(x + TILE, y) } else { corner(0, y + TILE) };
            // SAFETY, for both blocks: the caller vouches for the memory, and what is read of the tile has been written.
            for (i, line) in tile[..width].iter_mut().enumerate() {
                prefetch(along.advance(i, next_from, next_to).0, height * N);
                let (from, _) = along.advance(i, from, to);
                for (j, word) in line[..height].iter_mut().enumerate() {
                    word.write(unsafe { *(across.advance(j, from, to).0 as *const [u8; N]) });
                }
            }
            for j in 0..height {
                prefetch(across.advance(j, next_from, next_to).1, width * N);
                let (_, to) = across.advance(j, from, to);
                for (i, line) in tile[..width].iter().enumerate() {
                    unsafe { *(along.advance(i, from, to).1 as *mut [u8; N]) = line[j].assume_init() };
                }
            }
        }
    }
}

/// Asks for a row of the next tile. The rows are too short for the processor to see them coming.
#[inline]
fn prefetch(address: usize, len: usize) {
    for _line in (0..len).step_by(CACHE_LINE).map(|offset| address.wrapping_add(offset)) {
        // SAFETY: a prefetch may name any address.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_line as *const i8)
        };
    }
}
