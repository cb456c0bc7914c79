//! The engine with one scaling for all of k. It adds up panels and layers as integers, and rounds once.
//!
//! Its result is therefore a function of the operands alone, whatever the ranks, blocks, panels and back end.

use std::ops::Range;

use super::multiplier::{Multiplier, Target, upload_shifts};
use super::rebuild::{Addends, Destination, Rounding, rebuild};
use super::scaling::Scaling;
use crate::device::Queue;
use crate::error::Result;
use crate::linalg::engine::{BlockStart, GemmEngine, PanelGemm};
use crate::linalg::product::Product;
use crate::linalg::roles::PerOperand;
use crate::linalg::schedule::Schedule;
use crate::memory::Region;

pub(in crate::linalg) struct Exact<'a> {
    multiplier: Multiplier<'a>,
    scaling: &'a Scaling,
    /// Whether a block's accumulator holds exact elements, which a [`LayerSum`] rounds.
    is_layered: bool,
    block: BlockStart,
}

impl<'a> Exact<'a> {
    /// `memory` is the engine's part of the schedule's workspace.
    pub fn new(product: &Product, schedule: &Schedule, scaling: &'a Scaling, memory: Region<'a>) -> Self {
        Self {
            multiplier: Multiplier::new(memory, schedule, product.scalar),
            scaling,
            is_layered: schedule.layers() > 1,
            block: BlockStart::default(),
        }
    }

    fn add_panel(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>, is_last: bool) -> Result<()> {
        let (encoding, own) = (&self.scaling.encoding, self.multiplier.exact);
        let rows = panel.first_row..panel.first_row + panel.shape.m;
        let exact = if self.is_layered {
            Some(panel.gemm.c.region)
        } else {
            let width = panel.shape.n * encoding.wide_bytes();
            (!own.is_empty()).then(|| own.shaped(self.block.size.shape.m, width).part(rows, 0..width))
        };
        // C is written once, so that is when the block's own beta applies.
        let mut panel = *panel;
        panel.gemm.beta = self.block.beta;
        let first_lines = PerOperand { a: self.block.top + panel.first_row, b: self.block.left };
        let target = Target { exact, is_first: panel.index == 0, rounds: is_last && !self.is_layered };
        self.multiplier.multiply(queue, &panel, (self.scaling, first_lines), &target)
    }
}

impl<'a> GemmEngine<'a> for Exact<'a> {
    fn begin_block(&mut self, block: BlockStart) {
        self.block = block;
        self.multiplier.begin_block();
    }

    unsafe fn accumulate(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        self.add_panel(queue, panel, false)
    }

    unsafe fn finish(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        self.add_panel(queue, panel, true)
    }
}

/// The adding up of the layers' exact sums for a part of C, and their rounding.
pub(in crate::linalg) struct LayerSum<'a> {
    /// The first layer's sums. The others follow, `stride` bytes apart.
    pub first: Region<'a>,
    pub layers: usize,
    pub stride: usize,
    /// The part's rows and columns among the lines of the scaling.
    pub lines: PerOperand<Range<usize>>,
    /// Device memory for their shifts.
    pub shifts: PerOperand<Region<'a>>,
    /// The part, on the device.
    pub c: Region<'a>,
}

impl<'a> LayerSum<'a> {
    pub fn queue(self, queue: &mut Queue<'_, 'a>, product: &Product, scaling: &'a Scaling) -> Result<()> {
        let shifts = upload_shifts(queue, scaling, self.lines, self.shifts)?;
        let addends = Addends { first: self.first, count: self.layers, stride: self.stride };
        let rounding = Rounding { c: self.c, shifts, alpha: product.alpha, beta: product.beta };
        rebuild(
            queue,
            (product.scalar, &scaling.encoding),
            None,
            Some(addends),
            Destination::Rounded(rounding),
        )
    }
}
