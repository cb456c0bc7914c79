//! How a schedule uses the int8 engine, and the device memory that this takes. Pure.

use super::encoding::Encoding;
use super::moduli::Family;
use super::packing::{Packing, TILE};
use super::summary::Summary;
use crate::layout::{Mnk, Side};
use crate::linalg::roles::PerOperand;
use crate::linalg::workspace::{padded, saturating_product, sum};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    /// The encoding that memory is set aside for.
    pub(in crate::linalg) encoding: Encoding,
    /// Whether each panel is guarded and rounded by itself, so that multiplying can begin before all of k has arrived.
    pub is_per_panel: bool,
    /// Whether the devices run the GEMM of `hopper.rs`.
    pub is_on_hopper: bool,
}

/// The engine's buffers, each [`padded`].
#[derive(Clone, Copy, Default)]
pub(in crate::linalg) struct EngineBytes {
    /// Of a strip of a panel of A, and of a panel of B.
    pub(super) residues: PerOperand<usize>,
    /// How many panels of B have their residues kept, for the strips of a block's tail.
    pub(super) kept_panels: usize,
    /// The products of the residues, for a strip.
    pub(super) sums: usize,
    pub(super) shifts: PerOperand<usize>,
    /// The exact sums of a block, unless they are not needed or are in its accumulator.
    pub(super) exact: usize,
    pub(super) summaries: usize,
}

impl EngineBytes {
    /// The part that shrinks with the width of a panel.
    pub fn for_panels(&self) -> usize {
        sum([self.residues.a, saturating_product([self.residues.b, self.kept_panels]), self.sums])
    }

    pub fn total(&self) -> usize {
        sum([self.for_panels(), self.shifts.a, self.shifts.b, self.exact, self.summaries])
    }
}

impl Setup {
    pub(in crate::linalg) fn with(self, encoding: Encoding) -> Self {
        Self { encoding, ..self }
    }

    /// `panel` has the block's rows and columns, and the panel's width. Small ones would be mostly padding as bricks.
    pub(super) fn packing(&self, panel: Mnk) -> Packing {
        let fills_a_tile = panel.to_array().iter().all(|&len| len >= TILE);
        if self.is_on_hopper && fills_a_tile { Packing::Bricks } else { Packing::Rows }
    }

    /// The rows of a block that are multiplied at once.
    pub(super) fn strip_rows(&self, panel: Mnk) -> usize {
        let best = match self.encoding.family {
            // Results of about 2²⁵ elements fill a GPU. On larger ones, cuBLAS takes up to twice as long for each.
            Family::Bytes => ((1 << 25) / panel.n.max(1)).next_multiple_of(256).max(2048),
            Family::Doubles => 512,
        };
        // When memory is short the panels are narrowed, and this shrinks the sums with them.
        let most = best.min(panel.k).max(1);
        let even = panel.m.div_ceil(panel.m.div_ceil(most).max(1));
        even.next_multiple_of(256).min(most).min(panel.m).max(1)
    }

    /// `has_tail` says that the last panels are multiplied strip by strip, and `keeps_sums` that the engine has to hold a
    /// block's exact sums.
    pub(in crate::linalg) fn bytes(&self, panel: Mnk, has_tail: bool, keeps_sums: bool) -> EngineBytes {
        let encoding = &self.encoding;
        let (family, planes, packing) = (encoding.family, encoding.planes(), self.packing(panel));
        let rows = PerOperand { a: packing.rows(self.strip_rows(panel)), b: packing.rows(panel.n) };
        let residues = |side: Side| {
            padded(saturating_product([
                encoding.digits[side].count,
                planes,
                rows[side],
                packing.width(panel.k, family),
            ]))
        };
        EngineBytes {
            residues: PerOperand::from_fn(residues),
            kept_panels: if has_tail { 2 } else { 1 },
            sums: padded(saturating_product([planes, rows.a, rows.b, packing.sum_bytes(family)])),
            shifts: PerOperand::from_fn(|side| {
                padded(saturating_product([panel.outer(side), size_of::<i32>()]))
            }),
            exact: if keeps_sums {
                padded(saturating_product([panel.m, panel.n, encoding.wide_bytes()]))
            } else {
                0
            },
            summaries: if self.is_per_panel {
                padded(saturating_product([panel.m.max(panel.n), size_of::<Summary>()]))
            } else {
                0
            },
        }
    }
}
