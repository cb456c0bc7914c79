//! The `collective` step.

mod checksum;

use std::sync::Arc;

use super::array::Array;
use super::earlier::{ResultSpec, Results, allocate};
use super::footprint::{Footprint, total};
use super::plan::PlanFile;
use super::report::StepReport;
use super::source::{Source, dataset_name};
use super::step::{Phase, Prepared, Setting, Step, timed};
use super::tree::Node;
use crate::array::OwnedTile;
use crate::collective::{Elements, PlanCall};
use crate::comm::Comm;
use crate::element::Fold;
use crate::error::{Error, Result, counted, ensure};
use crate::io::{Cell, Slot};
use crate::layout::{Axis, Layout};
use crate::progress;

pub(super) const KEYS: &[&str] = &["op", "plan", "send", "result", "verify", "save"];

#[derive(Debug)]
struct CollectiveStep {
    plan: PlanFile,
    send: Source,
    result: String,
    verify: bool,
}

pub(super) fn parse(node: &Node) -> Result<Box<dyn Step>> {
    let table = node.table(KEYS)?;
    Ok(Box::new(CollectiveStep {
        plan: PlanFile::parse(table, table.need("plan")?)?,
        send: Source::parse(table.need("send")?)?,
        result: dataset_name(table.need("result")?)?,
        verify: table.read("verify", Node::truth)?.unwrap_or(true),
    }))
}

fn sum_of(cell: Cell) -> Option<Fold> {
    let Cell::Number(number) = cell else { return None };
    Some(Fold::sum_of(number))
}

/// A row for each rank.
fn layout(ranks: usize, len: usize) -> Layout {
    Layout::of_rows(Axis::even(ranks, ranks), len)
}

impl Step for CollectiveStep {
    fn sources(&self) -> Vec<&Source> {
        vec![&self.send]
    }

    fn plan(&self) -> Option<&PlanFile> {
        Some(&self.plan)
    }

    fn results(&self) -> Vec<String> {
        vec![self.result.clone()]
    }

    fn prepare(&self, &Setting { comm, earlier, machine, .. }: &Setting<'_>) -> Result<Box<dyn Prepared>> {
        let (plan, send) = (self.plan.load(comm, machine.ranks, |_| Ok(()))?, self.send.find(comm, earlier)?);
        let (send, elements) =
            if plan.adds() { send.addable() } else { send.unchanged() }.map_err(Error::agreed)?;
        let (ranks, [rows, len], cell) = (machine.ranks, send.shape(), elements.cell);
        let call = PlanCall {
            plan,
            elements: Elements { name: cell.to_string(), size: cell.size(), fold: sum_of(cell) },
        };
        let placed = (|| {
            ensure!(
                rows == ranks,
                "`send` has {}, but needs one for each of the {ranks} ranks",
                counted(rows, "row")
            );
            call.place(
                comm.rank() % ranks,
                &if ranks == comm.size() { comm.nodes() } else { vec![0; ranks] },
                len,
            )
        })();
        let (output, placement) = placed.map_err(Error::agreed)?;
        let scratch =
            comm.share("count scratch", Ok(Some(placement.scratch)))?.into_iter().fold(0, usize::max);
        let dims = if output == len { send.dims() } else { vec![ranks, output] };
        let slot = Slot { name: self.result.clone(), dims, elements };
        let result = ResultSpec::new(slot, layout(ranks, output), false);
        Ok(Box::new(CheckedCollective {
            call,
            send,
            start: layout(ranks, len),
            result,
            scratch,
            verify: self.verify,
        }))
    }
}

struct CheckedCollective {
    call: PlanCall,
    send: Array,
    start: Layout,
    result: ResultSpec,
    /// The elements of scratch memory, on the rank that needs most.
    scratch: usize,
    verify: bool,
}

impl Prepared for CheckedCollective {
    fn result_specs(&self) -> Vec<ResultSpec> {
        vec![self.result.clone()]
    }

    fn bytes_sent(&self) -> u64 {
        self.result.slot.bytes()
    }

    fn memory(&self) -> Footprint {
        let cell = self.result.slot.cell();
        let running = total([self.result.bytes(), self.scratch.saturating_mul(cell.size())]);
        Footprint {
            device: total([self.start.max_tile_bytes(cell.size()), running]),
            host: self.send.scratch(&self.start, cell),
        }
    }

    fn run(
        &self,
        comm: &Comm,
        results: &Results,
        report: &mut StepReport,
        _: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<Arc<OwnedTile>>> {
        let cell = self.result.slot.cell();
        let (send, recv) = timed(comm, report, Phase::Read, || {
            let send = self.send.load(comm, results, &self.start, cell, false)?;
            // A plan may leave some of its output alone.
            let recv = allocate(comm, &self.result.layout, cell, false)?;
            let zeroed = comm
                .device()
                .stream()
                .and_then(|mut stream| stream.scope(|queue| queue.zero(recv.borrow().region)));
            comm.agree_on("allocate", zeroed).map(|()| (send, recv))
        })?;
        let (send_tile, recv_tile) = (send.borrow(), recv.borrow());
        let (input, output) = (send_tile.region, recv_tile.region);
        timed(comm, report, Phase::Compute, || {
            progress::block_on(self.call.run(comm, comm.next_key(), Some(input), output))
        })?;
        if self.verify {
            report.residual =
                timed(comm, report, Phase::Verify, || checksum::verify(&self.call, &send_tile, &recv_tile))?;
        }
        let bytes = comm.size() as f64 * input.len().max(output.len()) as f64;
        (report.rate, report.rate_unit) = (bytes / 1e9 / report.compute_seconds, "GB/s");
        (report.inputs, report.plan) = (vec![("send", self.send.dims())], Some(self.call.plan.name().into()));
        drop(recv_tile);
        Ok(vec![recv.into()])
    }
}
