//! Runs a sequence of products, with as many as possible in one SUMMA loop so that they overlap.

use super::call::GemmCall;
use super::rank_product::{Position, RankProduct};
use super::roles::PerOperand;
use super::schedule::Schedule;
use super::summa;
use super::workspace::WorkspaceSize;
use crate::comm::{Agreement, Comm};
use crate::error::Result;
use crate::progress;

/// Every rank must call it.
pub(super) fn run(comm: &Comm, calls: &[GemmCall<'_>]) -> Result<()> {
    let agreement = Agreement { min: comm.device().available_memory() as u64, ..Agreement::default() };
    let available = progress::block_on(comm.vote(comm.next_key(), "a pipeline", Ok(agreement)))?.min as usize;
    let mut done = 0;
    while let Some(next) = calls.get(done) {
        let Overlapped { schedules, workspace } = Overlapped::longest(&calls[done..], available);
        if schedules.is_empty() {
            next.with_operands(|operands| next.run(operands))?;
            done += 1;
            continue;
        }
        let mut products = Vec::new();
        for (index, (call, schedule)) in calls[done..].iter().zip(&schedules).enumerate() {
            let position = Position {
                is_first: index == 0,
                is_last: index + 1 == schedules.len(),
                after_products: PerOperand::from_fn(|side| call.after_products[side].saturating_sub(done)),
            };
            products.push(RankProduct::new(call.product, schedule, call.tiles.clone(), position));
        }
        summa::run(comm, &products, workspace)?;
        done += products.len();
    }
    Ok(())
}

/// Consecutive products that run in one SUMMA loop, and the workspace that they share.
struct Overlapped<'a> {
    schedules: Vec<&'a Schedule>,
    workspace: WorkspaceSize,
}

impl<'a> Overlapped<'a> {
    /// The first of `calls`, for as long as they are native, need no temporary tiles, and fit in `available` bytes.
    fn longest(calls: &'a [GemmCall<'_>], available: usize) -> Self {
        let mut schedules = Vec::new();
        let mut workspace = WorkspaceSize::default();
        for call in calls {
            let Some(schedule) = &call.schedule else { break };
            let transposes = call.needs_transpose.a || call.needs_transpose.b;
            let grown = workspace.union(schedule.workspace());
            let has_temporaries = transposes || schedule.redistributes() || schedule.copies();
            if has_temporaries || schedule.int8.is_some() || grown.total() > available {
                break;
            }
            schedules.push(schedule);
            workspace = grown;
        }
        Self { schedules, workspace }
    }
}
