//! How residues and their products lie in memory. Pure.
//!
//! A *plane* holds the residues of some lines for one modulus, or their products, and is padded with zeros.

use super::moduli::Family;
use crate::memory::Region;

/// The lines in a brick, and the residues of each.
pub(super) const BRICK: usize = 128;
/// The rows and columns that the GEMM on bricks computes at a time.
pub(super) const TILE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packing {
    /// A row for each line, as the vendor's GEMM takes them. The products are its sums.
    Rows,
    /// For Hopper's tensor cores: bricks, first along k. The products are reduced to bytes.
    Bricks,
}

impl Packing {
    /// The lines in a plane, with its padding. cuBLAS multiplies int8 only in multiples of 4.
    pub fn rows(self, lines: usize) -> usize {
        lines.next_multiple_of(match self {
            Self::Bricks => TILE,
            Self::Rows if lines > 256 => 16,
            Self::Rows => 4,
        })
    }

    /// The bytes of a line in a plane, with its padding. Long lines start at a cache line.
    pub fn width(self, depth: usize, family: Family) -> usize {
        depth.next_multiple_of(if self == Self::Bricks || depth > 1024 { BRICK } else { 16 })
            * family.residue().size()
    }

    /// The bytes in a product of residues.
    pub fn sum_bytes(self, family: Family) -> usize {
        if self == Self::Bricks { 1 } else { family.sum().size() }
    }

    /// Where a residue is in a plane of bricks whose lines are `width` long. Within a brick, each line's runs of 16 are shuffled
    /// as the tensor cores' 128-byte swizzle has them.
    pub fn place_in_bricks(line: usize, index: usize, width: usize) -> usize {
        let brick = line / BRICK * (width / BRICK) + index / BRICK;
        (brick * BRICK + line % BRICK) * BRICK + ((index % BRICK) ^ (line % 8 * 16))
    }

    /// Where a column's byte is in a row of products of bricks. Each 64 are in the order in which threads hold them.
    pub fn place_of_sum(col: usize) -> usize {
        col / 64 * 64 + col % 8 / 2 * 16 + col % 64 / 8 * 2 + col % 2
    }
}

/// Equal planes, one after the other in memory.
#[derive(Clone, Copy)]
pub(super) struct Planes<'a> {
    memory: Region<'a>,
    pub packing: Packing,
    pub rows: usize,
    /// The bytes in a row.
    pub width: usize,
}

impl<'a> Planes<'a> {
    pub fn new(memory: Region<'a>, packing: Packing, [rows, width]: [usize; 2]) -> Self {
        Self { memory, packing, rows, width }
    }

    pub fn stride(&self) -> usize {
        self.rows * self.width
    }

    /// # Panics
    /// If the memory ends before the plane does.
    pub fn get(&self, index: usize) -> Region<'a> {
        self.memory.bytes(index * self.stride()..(index + 1) * self.stride()).shaped(self.rows, self.width)
    }

    /// Those from `index` on.
    pub fn skip(&self, index: usize) -> Self {
        Self { memory: self.memory.bytes(index * self.stride()..self.memory.len()), ..*self }
    }
}
