//! SUMMA: one loop for every shape, memory and sequence of products.
//!
//! For each block of C and each panel of k, the panel's owners broadcast their part of A along the process rows
//! and their part of B down the process columns, and every rank adds the product of the two to its block.
//!
//! [`Summa::multiply`] is that loop. It queues GEMMs, and waits for one only to hold the lock of a shared GPU. The same
//! thread polls the rest beside it, so that copies and messages overlap the GEMMs:
//!
//! - A [`PanelPipeline`] for each of A and B brings panels to the device, and reuses a panel's slot once the GEMMs
//!   that read it have run.
//! - The [`WriteBack`] supplies an accumulator for each block, and stores it in C once its GEMMs have run.
//! - The [`Reporter`] traces the GEMMs.

use std::cell::RefCell;

use futures_util::future::{try_join, try_join4};

use super::blas::Blas;
use super::engine::GemmEngine;
use super::int8::{Exact, PerPanel, Refusal};
use super::launcher::{Launcher, PanelPair, Reporter};
use super::machine::Machine;
use super::multi_device_gemm::MultiDeviceGemm;
use super::panel_pipeline::{PanelPipeline, TrackNames};
use super::rank_product::{BlockOfC, RankProduct};
use super::roles::PerOperand;
use super::workspace::{Workspace, WorkspaceSize};
use super::write_back::WriteBack;
use crate::comm::Comm;
use crate::device::{Allocation, Event, StagedCopier};
use crate::error::Result;
use crate::layout::Side;
use crate::memory::{Region, Space};
use crate::progress;

struct Summa<'a> {
    comm: &'a Comm,
    products: &'a [RankProduct<'a>],
    panels: PerOperand<PanelPipeline<'a>>,
    write_back: WriteBack<'a>,
    reporter: Reporter,
}

impl<'a> Summa<'a> {
    async fn multiply(&self, engine: &mut dyn GemmEngine<'a>) -> Result<()> {
        let mut stream = self.comm.device().stream()?;
        let mut launcher =
            Launcher { comm: self.comm, queue: stream.queue(), engine, reporter: &self.reporter };
        for block in self.blocks() {
            let accumulator = self.write_back.next_accumulator().await;
            launcher.begin_block(&block);
            for index in block.panels_before_tail() {
                // Waits for this panel's broadcasts along the row and the column: `PanelPipeline::broadcast_one`.
                let panels = self.next_panels(&mut launcher, &block, accumulator, index).await?;
                let done = launcher.launch(&block, accumulator, &panels, 0..block.rows.len()).await?;
                self.release_panels(done);
            }
            // At least the last panel is multiplied here.
            self.multiply_tail(&mut launcher, &block, accumulator).await?;
        }
        launcher.drain().await
    }

    /// Multiplies a block's last panels one strip of rows at a time, so that each strip is downloaded while the
    /// next is multiplied. For most blocks this is one panel and one strip.
    async fn multiply_tail(
        &self,
        launcher: &mut Launcher<'_, 'a>,
        block: &BlockOfC<'a>,
        accumulator: Region<'a>,
    ) -> Result<()> {
        let tail = block.tail();
        let last = tail.end - 1;
        let strips = block.strips();
        // The upper half takes each panel as it arrives, which keeps the device busy until the last one does.
        let upper_half = 0..strips[strips.len() / 2].start;
        let mut held = Vec::with_capacity(tail.len());
        for index in tail.start..last {
            let panels = self.next_panels(launcher, block, accumulator, index).await?;
            launcher.launch(block, accumulator, &panels, upper_half.clone()).await?;
            held.push(panels);
        }
        held.push(self.next_panels(launcher, block, accumulator, last).await?);
        for strip in strips {
            let not_yet_applied =
                if upper_half.contains(&strip.start) { &held[held.len() - 1..] } else { &held[..] };
            for panels in not_yet_applied {
                launcher.launch(block, accumulator, panels, strip.clone()).await?;
            }
            self.write_back.store_strip_after(launcher.record()?);
        }
        for _ in held {
            self.release_panels(launcher.record()?);
        }
        Ok(())
    }

    async fn next_panels(
        &self,
        launcher: &mut Launcher<'_, 'a>,
        block: &BlockOfC<'a>,
        accumulator: Region<'a>,
        index: usize,
    ) -> Result<PanelPair<'a>> {
        let a = self.panels.a.next().await;
        let b = self.panels.b.next().await;
        let panels = PanelPair { index, data: PerOperand { a, b } };
        launcher.inspect(block, accumulator, &panels).await.map(|()| panels)
    }

    fn release_panels(&self, last_read: Event) {
        self.panels.a.release(last_read.clone());
        self.panels.b.release(last_read);
    }

    /// The blocks of all the products, in order.
    fn blocks(&self) -> impl Iterator<Item = BlockOfC<'a>> + Clone + use<'a> {
        self.products.iter().flat_map(RankProduct::blocks)
    }

    fn new(
        comm: &'a Comm,
        products: &'a [RankProduct<'a>],
        workspace: Workspace<'a>,
        machine: &Machine,
    ) -> Self {
        let Workspace { slots, accumulators, inbox, .. } = workspace;
        // Ranks that share a GPU share its link to the host, where one rank's later panels would delay another's
        // earlier ones.
        let load_ahead = if machine.shares_gpu { 2 } else { slots.a.len() };
        let pipeline = |slots, names| PanelPipeline::new(comm, slots, load_ahead, names);
        Self {
            comm,
            products,
            panels: PerOperand {
                a: pipeline(slots.a, TrackNames { load: "load A", broadcast: "share A" }),
                b: pipeline(slots.b, TrackNames { load: "load B", broadcast: "share B" }),
            },
            write_back: WriteBack::new(comm, accumulators, inbox, machine.staging_bytes),
            reporter: Reporter::new(),
        }
    }

    /// Polls the loop and all that runs beside it until the last block is in C. `copier` loads the panels.
    fn drive(&self, engine: &mut dyn GemmEngine<'a>, copier: &RefCell<StagedCopier<'a>>) -> Result<()> {
        let supply = |side: Side| {
            let requests = self.blocks().flat_map(move |block| block.requests(side));
            self.panels[side].run(requests, copier, self.write_back.products_done())
        };
        let mut all = std::pin::pin!(try_join4(
            self.write_back.run(self.blocks()),
            supply(Side::A),
            supply(Side::B),
            try_join(self.multiply(engine), self.reporter.run(self.comm, self.blocks()))
        ));
        let outcome = progress::wait_for(|| {
            // A GPU idles until this thread notices an event, so it must not sleep. On the CPU the GEMMs need its core.
            if !self.comm.device().is_cpu() {
                progress::skip_next_sleep();
            }
            let outcome = progress::poll_once(&mut all);
            outcome.or_else(|| copier.borrow_mut().advance().err().map(Err))
        });
        // This comes before the futures are dropped, which waits for their streams.
        self.comm.or_poison(outcome.map(drop))
    }
}

/// The result of the int8 engine's guard, if that checks each panel: the largest number of moduli, or why it refused a panel.
pub(super) type PanelVerdict = Result<usize, Refusal>;

/// Runs products in order, in one workspace that is large enough for each. One on the int8 engine must be alone. Every rank
/// must call it.
pub(super) fn run(
    comm: &Comm,
    products: &[RankProduct<'_>],
    size: WorkspaceSize,
) -> Result<Option<PanelVerdict>> {
    let outcome = allocate_and_drive(comm, products, size);
    // The engine may have left another of the rank's devices current.
    let bound = comm.device().bind();
    outcome.and_then(|verdict| bound.map(|()| verdict))
}

fn allocate_and_drive(
    comm: &Comm,
    products: &[RankProduct<'_>],
    size: WorkspaceSize,
) -> Result<Option<PanelVerdict>> {
    let machine = Machine::of(comm);
    // The engine and the copier wait for their work when they drop, and they drop before `memory`.
    let memory = Allocation::new(comm.device(), Space::Device, size.total());
    let ready = memory.as_ref().map_err(Clone::clone).and_then(|memory| {
        let workspace = size.divide(memory.region());
        Ok((ChosenEngine::choose(comm, products, workspace.engine)?, workspace))
    });
    let (mut engine, workspace) = comm.agree_on("gemm", ready)?;
    // A and B upload on one stream. On two, the copy engine would let either starve the other.
    let copier = RefCell::new(comm.or_poison(StagedCopier::new(comm.device(), machine.staging_bytes))?);
    let summa = Summa::new(comm, products, workspace, &machine);
    match &mut engine {
        ChosenEngine::PerPanel(engine) => {
            summa.drive(&mut **engine, &copier).map(|()| Some(engine.verdict()))
        }
        ChosenEngine::Other(engine) => summa.drive(&mut **engine, &copier).map(|()| None),
    }
}

enum ChosenEngine<'a> {
    PerPanel(Box<PerPanel<'a>>),
    Other(Box<dyn GemmEngine<'a> + 'a>),
}

impl<'a> ChosenEngine<'a> {
    /// Native GEMMs are split over the rank's devices if it has several and the blocks are large enough.
    fn choose(comm: &Comm, products: &[RankProduct<'a>], memory: Region<'a>) -> Result<Self> {
        let RankProduct { ref product, schedule, scaling, .. } = products[0];
        if let Some(scaling) = scaling {
            return Ok(Self::Other(Box::new(Exact::new(product, schedule, scaling, memory))));
        } else if schedule.int8.is_some() {
            return Ok(Self::PerPanel(PerPanel::new(comm.device(), product, schedule, memory)?.into()));
        }
        let blocks: Vec<_> = products.iter().map(RankProduct::largest_block).collect();
        let threshold = comm.limits().split_gemm;
        let split =
            MultiDeviceGemm::new(comm.devices(), comm.device_speeds(), product.scalar, &blocks, threshold)?;
        Ok(Self::Other(match split {
            Some(engine) => Box::new(engine),
            None => Box::new(Blas::new(products[0].staircase(), comm.device().is_cpu())),
        }))
    }
}
