//! What a rank does in each run of prepared transfers, as data. An executor runs the list.

use std::sync::Arc;

use super::mpi_messages::MpiMessages;
use crate::device::Stream;
use crate::memory::{Copies, Region};
use crate::transport::carriers::Parcel;
use crate::transport::engine::{NcclGroup, Permit};
use crate::transport::transfer::{Key, Transfer};

/// The position of a [`Neighbour`](super::neighbour::Neighbour) in the list of them.
pub(super) type NeighbourIndex = usize;

/// The position of a [`Handshake`](super::handshake::Handshake) in the list of them.
pub(super) type HandshakeIndex = usize;

/// The operations of a run do not depend on each other, except that a `Bounce` comes before those that may read
/// its buffers.
///
/// One that uses a peer's memory waits for the peer to lend it first, and releases it afterwards. One that comes
/// `after` a handshake waits until its two ranks have agreed.
pub(super) enum Operation<'a> {
    /// Leaves the small pieces for a peer in an inbox.
    EagerSend { neighbour: NeighbourIndex, parcel: Parcel<'a> },
    /// Takes a peer's small pieces from an inbox.
    EagerReceive { neighbour: NeighbourIndex, parcel: Parcel<'a> },
    /// Fills the bounce buffers, and then lends this rank's memory. It needs a stream if it has device memory.
    Bounce { copies: Copies<'a>, stream: Option<Stream> },
    /// Copies between host memory of this rank, or from that of the `lenders`, which this rank has mapped.
    HostCopy { copies: Copies<'a>, lenders: Vec<NeighbourIndex> },
    /// Reads a peer's private memory by cross-memory attach.
    CrossMemoryRead { lender: NeighbourIndex, process: u32, address: usize, to: Region<'a> },
    /// All copies that need the device, in one launch.
    DeviceCopy { copies: Copies<'a>, lenders: Vec<NeighbourIndex>, stream: Stream },
    /// All sends and receives that NCCL carries, in one group.
    NcclGroup { group: NcclGroup<'a>, permit: Arc<Permit>, key: Key },
    /// The same without a permit. The engine matches them, which also settles when NCCL launches them.
    Matched { transfers: Vec<Transfer<'a>>, after: Option<HandshakeIndex> },
    /// Sends and receives of memory that MPI takes as it lies.
    Mpi { messages: MpiMessages<'a>, after: Option<HandshakeIndex> },
    /// Sends and receives that go through the MPI carrier's bounce buffers, each with its tag.
    MpiStaged { transfers: Vec<Transfer<'a>>, tags: Vec<i32>, after: Option<HandshakeIndex> },
}

impl Operation<'_> {
    /// Lower ones are started first: what lets other ranks go on comes before what keeps this one busy. Both ranks of a
    /// pair must also start `Mpi` before `MpiStaged`, since their messages share a tag.
    pub fn start_order(&self) -> u8 {
        match self {
            Self::EagerSend { .. } | Self::Bounce { .. } => 0,
            Self::NcclGroup { .. } | Self::Matched { .. } => 1,
            Self::Mpi { .. } => 2,
            Self::MpiStaged { .. } => 3,
            Self::HostCopy { lenders, .. } if lenders.is_empty() => 4,
            Self::EagerReceive { .. } => 5,
            Self::HostCopy { .. } | Self::CrossMemoryRead { .. } => 6,
            Self::DeviceCopy { .. } => 7,
        }
    }

    /// The neighbours whose memory it uses.
    pub fn lenders(&self) -> &[NeighbourIndex] {
        match self {
            Self::HostCopy { lenders, .. } | Self::DeviceCopy { lenders, .. } => lenders,
            Self::CrossMemoryRead { lender, .. } => std::slice::from_ref(lender),
            _ => &[],
        }
    }

    /// NCCL's pieces have no bounce buffers, since their peer cannot map any.
    pub fn may_read_bounces(&self) -> bool {
        matches!(
            self,
            Self::EagerSend { .. } | Self::DeviceCopy { .. } | Self::Mpi { .. } | Self::MpiStaged { .. }
        )
    }

    pub fn handshake(&self) -> Option<HandshakeIndex> {
        match self {
            Self::Matched { after, .. } | Self::Mpi { after, .. } | Self::MpiStaged { after, .. } => *after,
            _ => None,
        }
    }

    /// Whether it moves only while the engine is advanced.
    pub fn needs_engine(&self) -> bool {
        matches!(self, Self::NcclGroup { .. } | Self::Matched { .. } | Self::MpiStaged { .. })
    }
}
