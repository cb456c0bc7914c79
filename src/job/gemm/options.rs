//! A gemm step's keys as text, for a product outside a job.

use std::path::Path;

use super::super::tree::Node;
use super::tuning;
use crate::element::Scalar;
use crate::error::{Result, ensure};
use crate::linalg::Gemm;

/// The keys of a step that say how it computes, and not what.
const KEYS: &[&str] =
    &["transfer", "stationary", "grid", "panel", "look_ahead", "method", "reproducible", "tf32"];

impl<T: Scalar> Gemm<T> {
    /// Sets the method and the whole schedule from a gemm step's keys, with `;` or new lines between them. What they leave
    /// out goes back to its default.
    ///
    /// ```
    /// let gemm = rankweave::Gemm::<f64>::new().options("transfer=stream; grid=[2, 2, 1]; panel=1024")?;
    /// # Ok::<(), rankweave::Error>(())
    /// ```
    pub fn options(mut self, text: &str) -> Result<Self> {
        let mut root = Node::parse("", Path::new("the options"))?;
        let mut entries = text.split([';', '\n']).map(str::trim).filter(|entry| !entry.is_empty());
        entries.try_for_each(|entry| root.set(entry))?;
        let (grid_of_result, tuning) = tuning(root.table(KEYS)?)?;
        ensure!(grid_of_result.is_none(), "`grid` must be [P, Q, L] here, since C has its own grid");
        self.product.tuning = tuning;
        Ok(self)
    }
}
