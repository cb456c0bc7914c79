//! The plan that a step names.

use std::path::PathBuf;

use super::tree::{Node, Place, Table};
use crate::comm::Comm;
use crate::error::{Result, ensure};
use crate::plan::Plan;

#[derive(Debug)]
pub(super) struct PlanFile {
    pub place: Place,
    pub path: PathBuf,
    bindings: Vec<(String, usize)>,
}

impl PlanFile {
    /// `node` is the step's `plan`.
    pub fn parse(step: Table<'_>, node: &Node) -> Result<Self> {
        let bind = step.read("bind", |bind| bind.entries("a table such as { N = 100 }"))?.unwrap_or_default();
        let bindings =
            bind.iter().map(|entry| Ok((entry.key().into(), entry.count(0)?))).collect::<Result<_>>()?;
        Ok(Self { place: node.place.clone(), path: node.path()?, bindings })
    }

    /// Reads and checks the plan, and lets `check` refuse it. Every rank must call it.
    pub fn load(&self, comm: &Comm, ranks: usize, check: impl FnOnce(&Plan) -> Result<()>) -> Result<Plan> {
        let load = || {
            // A pipe would keep the ranks waiting, and could feed only one of them.
            ensure!(self.path.is_file() || !self.path.exists(), "{} is not a file", self.path.display());
            Plan::load(&self.path)
        };
        let plan = load().and_then(|plan| {
            let plan = plan.for_ranks(ranks)?.bind(self.bindings.iter().cloned())?;
            check(&plan).map(|()| plan)
        });
        let call = plan.as_ref().map_or(String::new(), Plan::label);
        comm.agree_on(&call, plan).map_err(|why| why.within(&self.place))
    }
}
