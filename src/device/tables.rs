//! The tables from which the kernels in `kernels/copy.cu` and `kernels/fold.cu` read their work.

use bytemuck::{Pod, Zeroable};

use super::backend::Folding;
use crate::memory::{RectCopy, Region};

/// The threads in a block of those kernels.
pub(crate) const THREADS: u32 = 256;
/// Enough blocks to fill any GPU several times over.
pub(crate) const BLOCKS: usize = 4096;
/// The fewest bytes that are worth a thread block of their own.
const SMALLEST_PIECE: usize = 16 << 10;

/// A rectangle as `kernels/copy.cu` takes it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Piece {
    from: usize,
    to: usize,
    rows: usize,
    width: usize,
    from_pitch: usize,
    to_pitch: usize,
}

impl Piece {
    pub fn bytes(&self) -> usize {
        self.rows * self.width
    }

    pub fn new(from: Region<'_>, to: Region<'_>) -> Self {
        let (rows, width) = (to.rows, to.width);
        Self { from: from.address, to: to.address, rows, width, from_pitch: from.pitch, to_pitch: to.pitch }
    }

    /// Cuts a copy into pieces of at most `size` bytes.
    pub fn cut(RectCopy { from, to }: &RectCopy<'_>, size: usize, pieces: &mut Vec<Self>) {
        let (height, width) = ((size / to.width).max(1), size.min(to.width));
        for row in (0..to.rows).step_by(height) {
            for byte in (0..to.width).step_by(width) {
                let (rows, bytes) = (row..to.rows.min(row + height), byte..to.width.min(byte + width));
                pieces.push(Self::new(from.part(rows.clone(), bytes.clone()), to.part(rows, bytes)));
            }
        }
    }
}

/// The most bytes in a piece of these copies.
pub(super) fn piece_size(copies: &[RectCopy<'_>]) -> usize {
    let total: usize = copies.iter().map(|copy| copy.to.len()).sum();
    (total / BLOCKS).clamp(SMALLEST_PIECE, 1 << 30).next_multiple_of(4096)
}

/// One launch of the kernel `fold`.
pub(super) struct FoldTable<'a> {
    pub words: Vec<usize>,
    pub blocks: usize,
    /// The terms that are left for another launch.
    pub rest: Vec<Folding<'a>>,
}

impl<'a> FoldTable<'a> {
    /// The most terms of one folding in one launch.
    pub const MOST_TERMS: usize = THREADS as usize;

    pub fn new(batch: &[Folding<'a>]) -> Self {
        let total: usize = batch.iter().map(|folding| folding.to.len()).sum();
        let size = (total / BLOCKS).max(SMALLEST_PIECE / 2).next_multiple_of(4096);
        let (mut stretches, mut addresses, mut rest) = (Vec::new(), Vec::new(), Vec::new());
        for Folding { to, terms } in batch {
            let (now, later) = terms.split_at(terms.len().min(Self::MOST_TERMS));
            let stretch = |start| [to.address, start, to.len().min(start + size), addresses.len(), now.len()];
            stretches.extend((0..to.len()).step_by(size).map(stretch));
            addresses.extend(now.iter().map(Region::address));
            rest.extend((!later.is_empty()).then(|| Folding { to: *to, terms: [&[*to], later].concat() }));
        }
        Self { words: [stretches.as_flattened(), &addresses].concat(), blocks: stretches.len(), rest }
    }
}
