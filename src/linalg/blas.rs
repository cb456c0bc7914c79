//! The engine that calls the device's own GEMM: the vendor's BLAS on a GPU, and the host kernel on the CPU.

use super::engine::{BlockStart, GemmEngine, PanelGemm};
use crate::device::{LocalGemm, Queue};
use crate::error::Result;
use crate::layout::Staircase;

/// It adds each panel straight into C. So it has no workspace, and may be given a block in strips of rows.
pub(super) struct Blas<'a> {
    /// This rank's part of the triangle, if only that is wanted of C.
    stairs: Option<Staircase<'a>>,
    /// How far a GEMM may reach over the diagonal. Smaller GEMMs would waste less, and be slower.
    step: usize,
    block: BlockStart,
}

impl<'a> Blas<'a> {
    pub fn new(stairs: Option<Staircase<'a>>, is_cpu: bool) -> Self {
        let len = stairs.map_or(0, |stairs| stairs.rows.max_local_len().min(stairs.cols.max_local_len()));
        let step = if is_cpu { (len / 32).max(48) } else { (len / 16).max(512) };
        Self { stairs, step, block: BlockStart::default() }
    }

    fn multiply(
        &self,
        queue: &mut Queue<'_, 'a>,
        PanelGemm { gemm, shape, first_row, .. }: &PanelGemm<'a>,
    ) -> Result<()> {
        let Some(stairs) = self.stairs else { return queue.local_gemm(gemm) };
        let (top, left, mut outcome) = (self.block.top + first_row, self.block.left, Ok(()));
        stairs.cover(top..top + shape.m, left..left + shape.n, self.step, &mut |[rows, cols]| {
            let (rows, cols) = (rows.start - top..rows.end - top, cols.start - left..cols.end - left);
            let (a, b) = (gemm.a.part(rows.clone(), 0..shape.k), gemm.b.part(0..shape.k, cols.clone()));
            outcome = outcome
                .clone()
                .and_then(|()| queue.local_gemm(&LocalGemm { a, b, c: gemm.c.part(rows, cols), ..*gemm }));
        });
        outcome
    }

    /// Real operations each second, on one GPU or on `threads` cores.
    pub fn rate(is_cpu: bool, threads: usize) -> f64 {
        if is_cpu { 50e9 * threads as f64 } else { 50e12 }
    }
}

impl<'a> GemmEngine<'a> for Blas<'a> {
    fn begin_block(&mut self, block: BlockStart) {
        self.block = block;
    }

    unsafe fn accumulate(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        self.multiply(queue, panel)
    }

    unsafe fn finish(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        self.multiply(queue, panel)
    }
}
