//! Queues the GEMMs of panels on the compute stream, and reports them as they end.

use std::ops::Range;
use std::time::Instant;

use super::channel::{Channel, event_done};
use super::engine::{GemmEngine, PanelGemm};
use super::rank_product::BlockOfC;
use super::roles::PerOperand;
use super::workspace::saturating_product;
use crate::comm::Comm;
use crate::device::{Event, GemmInput, GemmOutput, LocalGemm, Queue};
use crate::error::Result;
use crate::layout::Mnk;
use crate::memory::Region;
use crate::progress;

/// A panel of A and the matching panel of B, both on the device.
pub(super) struct PanelPair<'a> {
    /// Their index in [`BlockOfC::panels`].
    pub index: usize,
    pub data: PerOperand<Region<'a>>,
}

/// Takes a [`GemmEngine`] through its life cycle. All GEMMs run in order, on one stream.
pub(super) struct Launcher<'s, 'a> {
    pub comm: &'a Comm,
    pub queue: Queue<'s, 'a>,
    pub engine: &'s mut dyn GemmEngine<'a>,
    pub reporter: &'s Reporter,
}

impl<'a> Launcher<'_, 'a> {
    pub fn begin_block(&mut self, block: &BlockOfC<'a>) {
        self.engine.begin_block(block.start());
    }

    /// Lets the engine look at a pair of panels that has arrived, before any [`launch`](Self::launch) of it.
    pub async fn inspect(
        &mut self,
        block: &BlockOfC<'a>,
        accumulator: Region<'a>,
        panels: &PanelPair<'a>,
    ) -> Result<()> {
        let panel = panel_gemm(block, accumulator, panels, 0..block.rows.len());
        if let Some(done) = self.engine.start_inspection(&panel)? {
            event_done(&done).await?;
        }
        self.engine.end_inspection(&panel)
    }

    /// Queues the GEMM that adds a pair of panels to some `rows` of a block's accumulator. Returns its end, until
    /// which the panels must be kept.
    ///
    /// On a GPU that ranks share, a long GEMM first takes the GPU's lock, and holds it until it has run.
    pub async fn launch(
        &mut self,
        block: &BlockOfC<'a>,
        accumulator: Region<'a>,
        panels: &PanelPair<'a>,
        rows: Range<usize>,
    ) -> Result<Event> {
        let gemm @ PanelGemm { shape, .. } = panel_gemm(block, accumulator, panels, rows);
        let is_long = saturating_product(shape.to_array()) >= self.comm.limits().locked_gemm;
        let lock = match &self.comm.engine().setup().gpu_lock {
            Some(gpu_lock) if is_long => Some(progress::until(|| gpu_lock.take()).await),
            _ => None,
        };
        let started = Instant::now();
        // SAFETY, for both: the panels have arrived, and the caller keeps them until the event. The engine is
        // dropped before the workspace is freed.
        if panels.index + 1 < block.panels.len() {
            unsafe { self.engine.accumulate(&mut self.queue, &gemm) }?;
        } else {
            unsafe { self.engine.finish(&mut self.queue, &gemm) }?;
        }
        let done = self.queue.record()?;
        self.reporter.launches.send(Some(QueuedGemm { started, done: done.clone(), shape }));
        if lock.is_some() {
            event_done(&done).await?;
        }
        Ok(done)
    }

    /// The end of all GEMMs queued so far.
    pub fn record(&mut self) -> Result<Event> {
        self.queue.record()
    }

    /// Tells the reporter that no more GEMMs will come, and waits until all have run.
    pub async fn drain(mut self) -> Result<()> {
        self.reporter.launches.send(None);
        progress::until_true(|| self.queue.is_idle()).await
    }
}

fn panel_gemm<'a>(
    block: &BlockOfC<'a>,
    accumulator: Region<'a>,
    panels: &PanelPair<'a>,
    rows: Range<usize>,
) -> PanelGemm<'a> {
    let parent = block.parent;
    let product = &parent.product;
    let shape = Mnk { m: rows.len(), n: block.cols.len(), k: block.panels[panels.index].width };
    let a = parent.sources.a.cut(panels.data.a, rows.clone(), 0..shape.k);
    let gemm = LocalGemm {
        alpha: product.alpha,
        a: GemmInput { region: a, element: product.operand, op: product.ops.a },
        b: GemmInput { region: panels.data.b, element: product.operand, op: product.ops.b },
        beta: if panels.index > 0 { 1.0.into() } else { block.start().beta },
        c: GemmOutput {
            region: accumulator.part(rows.clone(), 0..accumulator.width),
            element: product.scalar.into(),
        },
        allows_tf32: product.tuning.tf32,
    };
    PanelGemm { gemm, shape, index: panels.index, first_row: rows.start }
}

struct QueuedGemm {
    started: Instant,
    done: Event,
    shape: Mnk,
}

/// Passes each GEMM to the trace and to the progress listener when it ends.
pub(super) struct Reporter {
    /// `None` follows the last.
    launches: Channel<Option<QueuedGemm>>,
}

impl Reporter {
    pub fn new() -> Self {
        Self { launches: Channel::new() }
    }

    /// Runs until the launcher is drained. `blocks` are all that it will multiply.
    pub async fn run(&self, comm: &Comm, blocks: impl Iterator<Item = BlockOfC<'_>>) -> Result<()> {
        let total = blocks.map(|block| block.size().shape.multiplications()).sum::<f64>().max(1.0);
        let track = comm.track("multiply");
        let mut so_far = 0.0;
        while let Some(QueuedGemm { started, done, shape }) = self.launches.recv().await {
            event_done(&done).await?;
            so_far += shape.multiplications();
            track.ended(started, || format!("{}x{}x{}", shape.m, shape.n, shape.k));
            comm.monitor().progress("multiplying", so_far / total);
        }
        Ok(())
    }
}
