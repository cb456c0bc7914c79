//! Completes a symmetric or Hermitian matrix from one of its triangles, in place.

use std::ops::Range;

use super::blend::Blend;
use super::redistribute::transpose;
use super::tile::{OwnedTile, Tile};
use crate::comm::Agreement;
use crate::element::ScalarType;
use crate::error::Result;
use crate::layout::{GlobalRange, Triangle};
use crate::progress;

/// The most bytes in a block on the diagonal, of which it needs a transposed copy.
const DIAGONAL_BYTES: usize = 2 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Mirror {
    pub scalar: ScalarType,
    /// The triangle that holds the values. The other is only written.
    pub stored: Triangle,
    /// If so, the diagonal also loses its imaginary parts.
    pub is_hermitian: bool,
}

impl Mirror {
    /// Every rank must call it.
    pub fn run(&self, matrix: &Tile<'_>) -> Result<()> {
        let (comm, [len, _]) = (matrix.comm, matrix.layout.shape());
        let is_capped = matrix.region.on_device() && !matrix.region.is_empty();
        let room = if is_capped { comm.device().available_memory() / 4 } else { usize::MAX };
        let agreement = Agreement {
            min: room.min(DIAGONAL_BYTES).min(comm.limits().slab) as u64,
            ..Agreement::default()
        };
        let room = progress::block_on(comm.vote(comm.next_key(), "mirror", Ok(agreement)))?.min as usize;
        self.complete(matrix, 0..len, (room / matrix.size).isqrt().max(1))
    }

    /// Halves the square of these rows and columns until it has at most `side` of them.
    fn complete(&self, matrix: &Tile<'_>, span: Range<usize>, side: usize) -> Result<()> {
        let block = |rows: &Range<usize>, cols: &Range<usize>| {
            matrix.clone().slice([rows, cols].map(|range| GlobalRange::new(range.clone())))
        };
        let blend = Blend { conjugates: self.is_hermitian, ..Blend::copy(self.scalar) };
        if span.len() <= side {
            let square = block(&span, &span);
            let transposed = matrix.comm.agree_on("mirror", OwnedTile::like(&square))?;
            transpose(&square, &transposed.borrow())?;
            let other = Some(self.stored.transposed());
            return Blend { triangle: other, has_real_diagonal: self.is_hermitian, ..blend }
                .run(&transposed.borrow(), &square);
        }
        let middle = span.start + span.len() / 2;
        let (first, second) = (span.start..middle, middle..span.end);
        let (below, above) = (block(&second, &first), block(&first, &second));
        let (from, to) = if self.stored == Triangle::Lower { (below, above) } else { (above, below) };
        transpose(&from, &to)?;
        if self.is_hermitian && self.scalar.is_complex() {
            blend.run(&to, &to)?;
        }
        self.complete(matrix, first, side).and_then(|()| self.complete(matrix, second, side))
    }
}
