//! The engine that calls the device's own GEMM: the vendor's BLAS on a GPU, and the host kernel on the CPU.

use super::engine::{BlockStart, GemmEngine, PanelGemm};
use crate::device::Queue;
use crate::error::Result;

/// It adds each panel straight into C. So it has no workspace and no state, and may be given a block in strips of rows.
pub(super) struct Blas;

impl Blas {
    /// Real operations each second, on one GPU or on `threads` cores.
    pub fn rate(is_cpu: bool, threads: usize) -> f64 {
        if is_cpu { 50e9 * threads as f64 } else { 50e12 }
    }
}

impl<'a> GemmEngine<'a> for Blas {
    fn begin_block(&mut self, _: BlockStart) {}

    unsafe fn accumulate(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        queue.local_gemm(&panel.gemm)
    }

    unsafe fn finish(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        queue.local_gemm(&panel.gemm)
    }
}
