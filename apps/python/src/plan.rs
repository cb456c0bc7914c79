//! Execution plans.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use rankweave::Algorithm;

use crate::errors::Result;
use crate::waiting::without_gil;

/// An execution plan that has been checked: how a collective call is to move its data.
///
/// `Plan(path)` loads a JSON plan, in MSCCL++'s format or Rankweave's short form. Loading proves that it computes its
/// collective with no race and no deadlock, and raises `InvalidError` with the cause if it does not. It needs no MPI.
#[pyclass(frozen, module = "rankweave")]
pub struct Plan(pub rankweave::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Result<Self> {
        Ok(Self(without_gil(py, || rankweave::Plan::load(path))?))
    }

    /// Reads and checks a plan from JSON text.
    #[staticmethod]
    fn from_json(py: Python<'_>, text: &str) -> Result<Self> {
        Ok(Self(without_gil(py, || rankweave::Plan::from_json(text))?))
    }

    /// An all_to_allv for any number of ranks: "direct", "pairwise", "bruck" or "two-level".
    #[staticmethod]
    #[pyo3(signature = (algorithm, *, ranks_per_node=None))]
    fn builtin(algorithm: &str, ranks_per_node: Option<usize>) -> Result<Self> {
        let algorithm =
            ranks_per_node.into_iter().try_fold(algorithm.parse()?, Algorithm::with_ranks_per_node)?;
        Ok(Self(rankweave::Plan::builtin(algorithm)))
    }

    /// Its name.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// What it computes, such as "alltoall" or "allreduce".
    #[getter]
    fn collective(&self) -> String {
        self.0.collective().to_string()
    }

    /// How many ranks it is for, or None if it suits any number.
    #[getter]
    fn ranks(&self) -> Option<usize> {
        self.0.ranks()
    }

    /// The names of its ${NAME} placeholders that have no value yet.
    #[getter]
    fn unbound(&self) -> Vec<&str> {
        self.0.unbound()
    }

    /// This plan with values for placeholders.
    #[pyo3(signature = (**values))]
    fn bind(&self, values: Option<BTreeMap<String, usize>>) -> Result<Self> {
        Ok(Self(self.0.bind(values.unwrap_or_default())?))
    }

    /// This plan for exactly so many ranks. It raises `InvalidError` if it is for another number.
    fn for_ranks(&self, py: Python<'_>, ranks: usize) -> Result<Self> {
        Ok(Self(without_gil(py, || self.0.for_ranks(ranks))?))
    }

    /// The elements of each rank's output, when each input has `length`.
    fn output_length(&self, length: usize) -> Result<usize> {
        Ok(self.0.output_len(length)?)
    }

    /// What `rank` does when each input has `length` elements, as `rankweave plan show --json` gives it.
    fn inspect<'py>(&self, py: Python<'py>, rank: usize, length: usize) -> Result<Bound<'py, PyAny>> {
        let summary = serde_json::json!(self.0.inspect(rank, length)?).to_string();
        Ok(py.import("json")?.call_method1("loads", (summary,))?)
    }

    fn __repr__(&self) -> String {
        let ranks = self.ranks().map_or("any number of".into(), |ranks| ranks.to_string());
        format!("<rankweave.Plan {:?}: {} for {ranks} ranks>", self.name(), self.collective())
    }
}
