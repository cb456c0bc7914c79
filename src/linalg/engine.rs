//! The interface between SUMMA and the code that multiplies on one rank.

use num_complex::Complex64;

use crate::device::{Event, LocalGemm, Queue};
use crate::error::Result;
use crate::layout::Mnk;

/// A local GEMM that computes a block of C as a sum over panels of k.
///
/// 1. Its constructor gets its workspace, for the largest blocks that it will see.
/// 2. [`begin_block`](Self::begin_block) starts a block.
/// 3. It may inspect each pair of panels when that has arrived.
/// 4. [`accumulate`](Self::accumulate) adds each panel but the last.
/// 5. [`finish`](Self::finish) adds the last. Only then does C hold the block.
///
/// Steps 2 to 5 repeat, and only queue work. Dropping an engine waits for the work on its own streams.
pub(super) trait GemmEngine<'a> {
    fn begin_block(&mut self, block: BlockStart);

    /// Queues work that the host needs the result of before the panels are multiplied, and returns its end.
    fn start_inspection(&mut self, _panel: &PanelGemm<'a>) -> Result<Option<Event>> {
        Ok(None)
    }

    /// Is called once that work has run.
    fn end_inspection(&mut self, _panel: &PanelGemm<'a>) -> Result<()> {
        Ok(())
    }

    /// Queues the GEMM of one panel. The first of a block has the block's beta, and the others have 1.
    ///
    /// # Safety
    /// A and B, and for the first panel C, must hold their data already: the engine may read them on streams of its
    /// own. They must stay valid until `queue` has passed this point or the engine is dropped.
    unsafe fn accumulate(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()>;

    /// Queues the GEMM of the last panel, and whatever else puts the result in its C.
    ///
    /// # Safety
    /// As for [`accumulate`](Self::accumulate).
    unsafe fn finish(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()>;
}

/// The size of a block of C.
#[derive(Clone, Copy, Default)]
pub(super) struct BlockSize {
    /// Its rows, its columns, and the widths of all its panels together.
    pub shape: Mnk,
    /// The bytes in an element.
    pub element: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct BlockStart {
    pub size: BlockSize,
    /// Its first row and column among those that this rank computes.
    pub top: usize,
    pub left: usize,
    pub panels: usize,
    /// The factor of what its accumulator holds at the start.
    pub beta: Complex64,
}

/// The product of a pair of panels, for some rows of a block.
#[derive(Clone, Copy)]
pub(super) struct PanelGemm<'a> {
    /// Its C is those rows of the block's accumulator.
    pub gemm: LocalGemm<'a>,
    pub shape: Mnk,
    /// The panels' place among those of the block.
    pub index: usize,
    pub first_row: usize,
}
