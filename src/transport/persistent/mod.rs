//! Transfers that are matched once and then run again and again, like MPI's persistent requests.
//!
//! A run needs no offers and no answers. Within a node it takes flags in shared memory and one copy. Otherwise it
//! takes MPI's or NCCL's own sends and receives, whose sizes are known to agree.
//!
//! | File | Its job |
//! |---|---|
//! | `message`, `endpoint` | A send or receive, and what its rank tells the peer about its memory |
//! | `builder` | Collects those descriptions, and matches the two ends of each piece |
//! | `protocol` | Chooses how a piece travels |
//! | `list`, `operation` | What that takes in each run, as a list of operations |
//! | `executor` | Runs the list from the host |
//! | `queued_phase` | What it takes when a stream makes the run |
//! | `mpi_messages` | The requests of the pieces that go straight to MPI |
//! | `neighbour` | When a rank of the same node is lent memory, and when its own is released |
//! | `handshake` | How a group's run begins with a peer over MPI, so that it can be cancelled |
//! | `prepared` | The handle that the layers above hold |

mod builder;
mod endpoint;
mod executor;
mod handshake;
mod list;
mod message;
mod mpi_messages;
mod neighbour;
mod operation;
mod prepared;
mod protocol;
mod queued_phase;

pub(crate) use builder::{Built, PeerInfo, PersistentBuilder, Unmappable};
pub(crate) use list::Mode;
pub(crate) use message::{Message, Runs};
pub(crate) use prepared::Prepared;
pub(super) use prepared::ReservedTag;
pub(crate) use queued_phase::QueuedPhase;
