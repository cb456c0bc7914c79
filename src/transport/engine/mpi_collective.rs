//! MPI's own collective calls.

use super::Engine;
use crate::device::Allocation;
use crate::error::Result;
use crate::memory::{Copies, Region, Space};
use crate::progress;
use crate::transport::carriers::MpiComm;
use crate::transport::transfer::Native;

impl MpiComm {
    /// Makes a call on contiguous memory of at most a slab. MPI cannot be made to let go of a
    /// collective's buffers, so it is given copies.
    pub async fn collect(
        &self,
        engine: &Engine,
        native: Native,
        send: Region<'_>,
        recv: Region<'_>,
    ) -> Result<()> {
        let device = &engine.setup().device;
        let copy = |from: Region<'_>, to: Region<'_>| {
            device.stream()?.scope(|queue| queue.copies(&Copies::one(from, to)))
        };
        let scratch = Allocation::new(device, Space::Host, send.len() + recv.len())?;
        let (own, all) =
            (scratch.region().bytes(0..send.len()), scratch.region().bytes(send.len()..scratch.len()));
        copy(send, if matches!(native, Native::Broadcast(_)) { all } else { own })?;
        // SAFETY: the scratch is kept until the request completes, or else is leaked.
        let mut request = unsafe { self.start_native(native, own, all) }?;
        let has_ended = || {
            progress::skip_next_sleep();
            request.test()
        };
        engine.until(has_ended).await.inspect_err(|_| {
            self.leak();
            own.block().inspect(|block| block.abandon());
        })?;
        if matches!(native, Native::Reduce(_, Some(root)) if root != self.rank()) {
            Ok(())
        } else {
            copy(all, recv)
        }
    }
}
