//! Proves a program right, and leaves the graph of the values that it moves and adds.
//!
//! The program is played once, on symbols. [`order`] runs the blocks and notes what must come before
//! what; [`memory`] follows the data; [`reach`] finds the accesses that nothing orders. If there are
//! none, every real run computes what this one did, and [`meaning`] says whether that is the collective.

mod cells;
mod meaning;
mod memory;
mod order;
mod reach;

use cells::Cells;

use super::graph::{Compiled, Flow};
use super::program::Program;
use crate::error::{Result, ensure};

pub(super) fn compile(program: &Program) -> Result<Compiled> {
    cells::check_forms_apart(program)?;
    let (once, in_rounds) = Cells::chunk_sizes(program)?;
    let compiled = play(&Cells::new(program, once, false)?)?;
    if let Some(chunk) = in_rounds {
        let large = Cells::new(program, chunk, true).and_then(|cells| play(&cells));
        let large = large.map_err(|why| why.hint("this shows when its pipelines take several rounds"))?;
        let scaled = |flow: &Flow| flow.scaled(chunk / once);
        ensure!(
            compiled.flows.iter().map(scaled).eq(large.flows),
            "the plan's result changes when its pipelines take several rounds"
        );
    }
    Ok(compiled)
}

fn play(cells: &Cells<'_>) -> Result<Compiled> {
    order::check_balance(cells)?;
    meaning::check(cells, order::run(cells)?)
}
