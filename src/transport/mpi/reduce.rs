//! MPI's own reductions.

use super::MpiComm;
use crate::device::{Allocation, Copies, Region, Space};
use crate::element::Fold;
use crate::error::Result;
use crate::transport::{Engine, progress};

impl MpiComm {
    /// Reduces contiguous memory in place, on `root` or else on all ranks. MPI cannot be made to
    /// let go of a collective's buffers, so it is given copies.
    pub async fn reduce(
        &self,
        engine: &Engine,
        data: Region<'_>,
        fold: Fold,
        root: Option<usize>,
    ) -> Result<()> {
        let (device, step) = (&engine.setup().device, engine.setup().limits.slab.next_multiple_of(8));
        let copy = |from: Region<'_>, to: Region<'_>| {
            device.stream()?.scope(|queue| queue.copies(&Copies::one(from, to)))
        };
        let scratch = Allocation::new(device, Space::Host, 2 * data.len().min(step))?;
        for start in (0..data.len()).step_by(step) {
            let part = data.bytes(start..data.len().min(start + step));
            let [own, all] = [0, part.len()].map(|start| scratch.region().bytes(start..start + part.len()));
            copy(part, own)?;
            // SAFETY: the scratch is kept until the request completes, or else is leaked.
            let mut request = unsafe { self.start_reduce(own, all, fold, root) }?;
            let has_ended = || {
                progress::hurry();
                request.test()
            };
            engine.until(has_ended).await.inspect_err(|_| {
                self.leak();
                own.block().inspect(|block| block.abandon());
            })?;
            if root.is_none_or(|root| root == self.rank()) {
                copy(all, part)?;
            }
        }
        Ok(())
    }
}
