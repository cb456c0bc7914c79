//! A matrix argument: its descriptor, checked as ScaLAPACK would, and where this rank's part of it lies.

use std::ffi::{c_char, c_int};
use std::ops::Range;

use rankweave::{Grid, Layout, Op, Result};

use crate::blacs::Place;

/// A matrix as the arguments give it.
pub struct Given<T> {
    pub data: *mut T,
    /// Its first row and column, counted from 1.
    pub start: [c_int; 2],
    pub descriptor: *const c_int,
}

impl<T> Given<T> {
    pub fn new(data: *mut T, row: &c_int, column: &c_int, descriptor: *const c_int) -> Self {
        Self { data, start: [*row, *column], descriptor }
    }

    /// The second entry in both forms of descriptor.
    pub unsafe fn context(&self) -> c_int {
        // SAFETY: see the crate's contract.
        unsafe { *self.descriptor.add(1) }
    }

    /// The descriptor in the form of PBLAS, which has the size of the first block.
    pub unsafe fn entries(&self) -> Option<[c_int; 11]> {
        // SAFETY, for all blocks: it has as many entries as its first says.
        match unsafe { *self.descriptor } {
            1 => {
                let [_, context, m, n, mb, nb, rsrc, csrc, lld] = unsafe { *self.descriptor.cast() };
                Some([2, context, m, n, mb, nb, mb, nb, rsrc, csrc, lld])
            }
            2 => Some(unsafe { *self.descriptor.cast() }),
            _ => None,
        }
    }
}

pub fn letter(argument: &c_char) -> u8 {
    (*argument as u8).to_ascii_uppercase()
}

pub fn op(argument: &c_char) -> Option<Op> {
    match letter(argument) {
        b'N' => Some(Op::N),
        b'T' => Some(Op::T),
        b'C' => Some(Op::C),
        _ => None,
    }
}

pub fn length(argument: &c_int) -> Option<usize> {
    usize::try_from(*argument).ok()
}

/// One dimension of a sub-matrix.
#[derive(Clone, Copy)]
pub struct Side {
    pub whole: usize,
    pub offset: usize,
    pub len: usize,
    pub first: usize,
    pub block: usize,
    /// `None` if every process has a whole copy.
    pub source: Option<usize>,
    pub procs: usize,
}

impl Side {
    /// The rows and the columns. `None` if ScaLAPACK would refuse them on all ranks.
    pub fn both(
        entries: &[c_int; 11],
        start: [c_int; 2],
        shape: [usize; 2],
        grid: [usize; 2],
    ) -> Option<[Self; 2]> {
        let (at_least, is_empty) =
            (|least: usize, value: c_int| length(&value).filter(|&value| value >= least), shape.contains(&0));
        let side = |dim: usize| {
            let (whole, offset, procs) =
                (at_least(0, entries[2 + dim])?, at_least(1, start[dim])? - 1, grid[dim]);
            let source = match entries[8 + dim] {
                -1 => None,
                source => Some(at_least(0, source).filter(|&source| source < procs)?),
            };
            let (first, block) = (at_least(1, entries[4 + dim])?, at_least(1, entries[6 + dim])?);
            // Nothing is known of the memory around an empty sub-matrix.
            let (offset, fits) = if is_empty { (0, true) } else { (offset, offset + shape[dim] <= whole) };
            fits.then_some(Self { whole, offset, len: shape[dim], first, block, source, procs })
        };
        Some([side(0)?, side(1)?])
    }

    /// How many of the first `count` indices the process `at` has, as `NUMROC` says.
    fn local(&self, at: usize, count: usize) -> usize {
        let Some(source) = self.source else { return count };
        let (distance, rest) = ((at + self.procs - source) % self.procs, count.saturating_sub(self.first));
        // The blocks after the first start on the next process.
        let (place, round) = ((distance + self.procs - 1) % self.procs, self.block * self.procs);
        let in_first = if distance == 0 { count.min(self.first) } else { 0 };
        in_first
            + rest / round * self.block
            + (rest % round).saturating_sub(place * self.block).min(self.block)
    }
}

/// The layout of the whole matrices. One that is replicated counts as starting on process 0.
pub fn layout([rows, cols]: [Side; 2]) -> Result<Layout> {
    let layout = Layout::block_cyclic(
        [rows.whole, cols.whole],
        [rows.block, cols.block],
        Grid::new(rows.procs, cols.procs)?,
    )?;
    layout
        .starting_at([rows, cols].map(|side| side.source.unwrap_or(0)))?
        .first_block([rows.first, cols.first])
}

/// This rank's elements of a sub-matrix.
pub struct Local {
    pub address: usize,
    /// Its rows and columns.
    pub shape: [usize; 2],
    /// The bytes in an element, and from one column to the next.
    pub size: usize,
    pub pitch: usize,
    /// Whether the leading dimension is enough, which may differ among the ranks.
    pub is_sound: bool,
}

impl Local {
    pub fn new<T>(data: *mut T, sides: [Side; 2], lead: c_int, place: Place) -> Self {
        let count = |dim: usize, end: usize| sides[dim].local(place.at[dim], end);
        let [top, left] = [0, 1].map(|dim| count(dim, sides[dim].offset));
        let [bottom, right] = [0, 1].map(|dim| count(dim, sides[dim].offset + sides[dim].len));
        let (lead, is_empty) = (length(&lead).unwrap_or(0), sides.iter().any(|side| side.len == 0));
        let least =
            if is_empty || count(1, sides[1].whole) == 0 { 1 } else { count(0, sides[0].whole).max(1) };
        Self {
            address: data.wrapping_add(top + left * lead).addr(),
            shape: [bottom - top, right - left],
            size: size_of::<T>(),
            pitch: lead * size_of::<T>(),
            is_sound: lead >= least,
        }
    }

    fn column(&self, index: usize) -> Range<usize> {
        let start = self.address + index * self.pitch;
        start..start + self.shape[0] * self.size
    }

    /// Whether the two share a byte. Both must be sound.
    pub fn overlaps(&self, other: &Self) -> bool {
        let [own_columns, other_columns] =
            [self, other].map(|local| if local.shape[0] == 0 { 0 } else { local.shape[1] });
        let (mut own, mut others) = (0, 0);
        while own < own_columns && others < other_columns {
            if self.column(own).end <= other.column(others).start {
                own += 1;
            } else if other.column(others).end <= self.column(own).start {
                others += 1;
            } else {
                return true;
            }
        }
        false
    }
}
