//! The engine that guards each pair of panels as it arrives, and rounds its product into C.
//!
//! Streamed operands use it under `auto`, since a scaling for all of k would have to wait for their last element. Once a pair
//! fails the guard, the native GEMM does the rest.

use std::collections::VecDeque;

use super::guard::{Demand, Refusal};
use super::multiplier::{Multiplier, Target};
use super::scaling::{Scaling, Scope};
use super::setup::Setup;
use super::summary::Pass;
use super::survey::{Summaries, queue_passes};
use crate::device::{Device, Event, Queue, Stream};
use crate::error::Result;
use crate::layout::{Mnk, Side};
use crate::linalg::engine::{BlockStart, GemmEngine, PanelGemm};
use crate::linalg::lines::Lines;
use crate::linalg::product::Product;
use crate::linalg::roles::PerOperand;
use crate::linalg::schedule::Schedule;
use crate::memory::Region;

// The fields drop in this order, so the stream waits for its work before the summaries are freed.
pub(in crate::linalg) struct PerPanel<'a> {
    /// Surveys run beside the GEMMs of earlier panels.
    stream: Stream,
    summaries: PerOperand<Summaries>,
    multiplier: Multiplier<'a>,
    setup: Setup,
    demand: Demand,
    layers: usize,
    /// The latest panels, newest first. A panel cannot arrive until the GEMMs of the one `slots` before it have run, so
    /// older ones are not in use.
    inspected: VecDeque<Inspected>,
    slots: usize,
    /// The most moduli that a panel has taken, or why one was refused.
    verdict: Result<usize, Refusal>,
}

struct Inspected {
    index: usize,
    /// `None` for a panel that is multiplied natively.
    scaling: Option<Box<Scaling>>,
}

impl<'a> PerPanel<'a> {
    /// `memory` is the engine's part of the schedule's workspace.
    pub fn new(device: &Device, product: &Product, schedule: &Schedule, memory: Region<'a>) -> Result<Self> {
        let [rows, cols] = schedule.block;
        Ok(Self {
            stream: device.urgent_stream()?,
            summaries: PerOperand { a: Summaries::new(device, rows)?, b: Summaries::new(device, cols)? },
            multiplier: Multiplier::new(memory, schedule, product.scalar),
            setup: schedule.int8.expect("the schedule is for this engine"),
            demand: Demand::of(product, schedule.cube.axes.k.len()),
            layers: schedule.layers(),
            inspected: VecDeque::new(),
            slots: schedule.slots,
            verdict: Ok(0),
        })
    }

    pub fn verdict(&self) -> Result<usize, Refusal> {
        self.verdict
    }

    fn is_surveyed(&self, shape: Mnk) -> bool {
        self.verdict.is_ok() && !shape.to_array().contains(&0)
    }

    /// Runs the guard on the summaries of a survey that has ended.
    fn guard(&self, shape: Mnk) -> Result<Result<Scaling, Refusal>> {
        // SAFETY: the survey has written these, and has ended.
        let summaries =
            PerOperand::from_fn(|side| &unsafe { self.summaries[side].as_slice() }[..shape.outer(side)]);
        let (scope, room) = (Scope::ThisRank(self.stream.device()), self.setup.encoding);
        let fitting = |scaling: Scaling| match scaling.encoding.moduli {
            moduli if moduli > room.moduli => Err(Refusal::TooManyModuli(moduli)),
            _ => Ok(scaling),
        };
        Ok(Scaling::choose(scope, summaries, shape.k, room.family, self.demand)?.and_then(fitting))
    }
}

impl<'a> GemmEngine<'a> for PerPanel<'a> {
    fn begin_block(&mut self, block: BlockStart) {
        // Each panel's product is rounded, and so is each addition to C and each over the layers.
        self.demand.roundings = 1 + block.panels + self.layers;
        self.multiplier.begin_block();
    }

    fn start_inspection(&mut self, panel: &PanelGemm<'a>) -> Result<Option<Event>> {
        if !self.is_surveyed(panel.shape) {
            return Ok(None);
        }
        // SAFETY: the panels are kept until their GEMMs have run, and the stream is dropped before the summaries.
        let mut queue = unsafe { self.stream.detached() };
        for (side, input) in [(Side::A, panel.gemm.a), (Side::B, panel.gemm.b)] {
            let lines = Lines::of(input, side);
            let results = self.summaries[side].of(0..lines.count());
            let scratch = input.region.on_device().then_some(self.multiplier.summaries);
            queue_passes(
                &mut queue,
                &[Pass::Extremes, Pass::Sums],
                (lines, lines.depth()),
                results,
                scratch,
            )?;
        }
        queue.record().map(Some)
    }

    fn end_inspection(&mut self, panel: &PanelGemm<'a>) -> Result<()> {
        let mut scaling = None;
        if self.is_surveyed(panel.shape) {
            match self.guard(panel.shape)? {
                Ok(found) => {
                    self.verdict = self.verdict.map(|most| most.max(found.encoding.moduli));
                    scaling = Some(Box::new(found));
                }
                Err(refusal) => self.verdict = Err(refusal),
            }
        }
        self.inspected.truncate(self.slots - 1);
        self.inspected.push_front(Inspected { index: panel.index, scaling });
        Ok(())
    }

    unsafe fn accumulate(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        let inspected = self.inspected.iter().find(|inspected| inspected.index == panel.index);
        let Some(scaling) = &inspected.expect("a panel is inspected first").scaling else {
            return queue.local_gemm(&panel.gemm);
        };
        // SAFETY: it is kept until the panel's GEMMs have run, or until the engine is dropped, which is after the queue.
        let scaling = unsafe { &*std::ptr::from_ref::<Scaling>(scaling) };
        let target = Target { exact: None, is_first: true, rounds: true };
        self.multiplier.multiply(queue, panel, (scaling, PerOperand { a: panel.first_row, b: 0 }), &target)
    }

    unsafe fn finish(&mut self, queue: &mut Queue<'_, 'a>, panel: &PanelGemm<'a>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.accumulate(queue, panel) }
    }
}
