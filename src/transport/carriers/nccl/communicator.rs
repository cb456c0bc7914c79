//! What the carrier needs of an NCCL communicator.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::device::Stream;
use crate::error::Result;
use crate::memory::Region;
use crate::transport::transfer::{Direction, Native};

/// NCCL may take this long to connect to its peers without anything being wrong.
pub(crate) const LEAST_CONNECTING_TIME: Duration = Duration::from_secs(60);

/// `ncclUniqueId`: 128 bytes, passed by value. One rank makes it, and all that join a communicator pass it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct UniqueId(pub(super) [u64; 16]);

/// One `ncclSend` or `ncclRecv`.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    pub direction: Direction,
    /// A rank of the NCCL communicator.
    pub peer: usize,
    /// Contiguous memory that the device's kernels can use.
    pub region: Region<'static>,
}

/// An NCCL communicator. A call may only begin its work: neither NCCL nor the stream may be used
/// again until [`is_ready`](Self::is_ready) says so. Dropping it stops whatever it has in flight.
///
/// # Safety
/// The regions must stay valid and undisturbed until the stream has passed the call, and the peers must use
/// the same sizes.
pub(crate) trait Communicator: Send {
    /// Queues sends and receives as one group.
    unsafe fn exchange(&mut self, stream: &mut Stream, messages: &[Message]) -> Result<()>;

    /// The same for a stream that the host does not wait for, and that may be capturing.
    unsafe fn queue_exchange(&mut self, stream: &mut Stream, messages: &[Message]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.exchange(stream, messages) }
    }

    /// Queues a collective call on contiguous device memory, of the lengths that the call needs.
    unsafe fn collect(
        &mut self,
        stream: &mut Stream,
        native: Native,
        send: Region<'static>,
        recv: Region<'static>,
    ) -> Result<()>;

    /// Whether it has been set up, and its latest call is on the stream. Fails if any of its work has.
    fn is_ready(&mut self) -> Result<bool>;
}
