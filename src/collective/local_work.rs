//! The copies and reductions that a rank does by itself, between the exchanges of a collective call.

use crate::comm::Comm;
use crate::device::{BoundCopies, BoundKernel, Device, Folding, Stream, fold_on_host};
use crate::element::Fold;
use crate::error::Result;
use crate::memory::{Copies, Nest};
use crate::progress;
use crate::transport::Action;

/// Up to this many bytes of host memory, handing the work to another thread costs more than doing it.
const MOST_BYTES_AT_ONCE: usize = 256 << 10;

/// Work whose parts do not depend on each other.
enum Batch<'a> {
    Copies(Copies<'a>),
    Sums(Vec<Folding<'a>>, Fold),
    /// Strided copies in host memory. The calling thread makes them: ranks often have no core to spare for another.
    Nests(Vec<Nest>),
    Kernel(BoundKernel),
}

/// Batches that run in order. Dropping it waits for those that are running.
#[derive(Default)]
pub(crate) struct LocalWork<'a> {
    /// Present while they run on it.
    stream: Option<Stream>,
    batches: Vec<Batch<'a>>,
    uses_device: bool,
    bytes: usize,
}

impl<'a> LocalWork<'a> {
    pub fn copy(&mut self, copies: Copies<'a>) {
        if !copies.is_empty() {
            self.uses_device |= copies.uses_device();
            self.bytes += copies.0.iter().map(|copy| copy.to.len()).sum::<usize>();
            self.batches.push(Batch::Copies(copies));
        }
    }

    pub fn copy_strided(&mut self, BoundCopies { on_host, kernels }: BoundCopies) {
        self.uses_device |= !kernels.is_empty();
        self.batches.extend((!on_host.is_empty()).then_some(Batch::Nests(on_host)));
        self.batches.extend(kernels.into_iter().map(Batch::Kernel));
    }

    /// All the reductions of one [`LocalWork`] that has device memory must be of device memory.
    pub fn fold(&mut self, batch: Vec<Folding<'a>>, fold: Fold) {
        if !batch.is_empty() {
            self.uses_device |= batch.iter().any(|folding| folding.to.on_device());
            self.bytes += batch.iter().map(|folding| folding.to.len() * folding.terms.len()).sum::<usize>();
            self.batches.push(Batch::Sums(batch, fold));
        }
    }

    pub fn append(&mut self, later: Self) {
        self.uses_device |= later.uses_device;
        self.bytes += later.bytes;
        self.batches.extend(later.batches);
    }

    /// The same work, for a stream.
    pub fn actions(&self) -> impl Iterator<Item = Action<'a>> {
        self.batches.iter().map(|batch| match batch {
            Batch::Copies(copies) => Action::Copy(copies.clone()),
            Batch::Sums(sums, fold) => Action::Fold(sums.clone(), *fold),
            Batch::Nests(nests) => Action::HostNests(nests.clone()),
            Batch::Kernel(kernel) => Action::Kernel(kernel.clone()),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// # Safety
    /// The memory must be left alone until [`is_done`](Self::is_done) returns true, or this has been stopped or dropped.
    pub unsafe fn start(&mut self, device: &Device) -> Result<()> {
        if !self.uses_device && self.bytes <= MOST_BYTES_AT_ONCE {
            for batch in &self.batches {
                // SAFETY, for each block: the caller vouches for the memory, and all of it is the host's.
                match batch {
                    Batch::Copies(copies) => unsafe { copies.replay_on_host() },
                    Batch::Sums(sums, fold) => {
                        sums.iter().for_each(|sum| unsafe { fold_on_host(sum.to, &sum.terms, *fold) })
                    }
                    Batch::Nests(nests) => nests.iter().for_each(|nest| unsafe { nest.run_on_host() }),
                    Batch::Kernel(_) => unreachable!("a kernel uses the device"),
                }
            }
            return Ok(());
        }
        let stream =
            self.stream.insert(if self.uses_device { device.urgent_stream() } else { device.host_stream() }?);
        // SAFETY, for each block: passed on to the caller.
        self.batches.iter().try_for_each(|batch| match batch {
            Batch::Copies(copies) => unsafe { stream.detached() }.copies(copies),
            Batch::Sums(sums, fold) => unsafe { stream.detached() }.fold(sums, *fold),
            Batch::Nests(nests) => {
                stream.synchronize().map(|()| nests.iter().for_each(|nest| unsafe { nest.run_on_host() }))
            }
            Batch::Kernel(kernel) => unsafe { stream.launch_bound(kernel) },
        })
    }

    pub fn is_done(&mut self) -> Result<bool> {
        let Some(stream) = &mut self.stream else { return Ok(true) };
        progress::skip_next_sleep();
        if stream.is_idle()? {
            self.stream = None;
        }
        Ok(self.stream.is_none())
    }

    /// Waits for what is running.
    pub fn stop(&mut self) {
        self.stream = None;
    }

    /// Does the work. A failure poisons the communicator.
    pub async fn run(&mut self, comm: &Comm) -> Result<()> {
        struct Running<'w, 'a>(&'w mut LocalWork<'a>);

        impl Drop for Running<'_, '_> {
            fn drop(&mut self) {
                self.0.stop();
            }
        }

        let running = Running(self);
        // SAFETY: the memory is borrowed for 'a, and `Running` waits for the work if this future is dropped.
        comm.or_poison(unsafe { running.0.start(comm.device()) })?;
        comm.or_poison(progress::until_true(|| running.0.is_done()).await)
    }
}
