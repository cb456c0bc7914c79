//! What engines say to each other.
//!
//! A transfer begins with the sender's `Offer`. The receiver matches it and checks its size. Then:
//!
//! - data that was sent inline with the offer, or that the receiver can read in place, is copied, and the
//!   receiver says `Done`;
//! - otherwise the receiver says `Accept`, the sender says `Start`, and MPI or NCCL moves the data.
//!
//! In the words of MPI libraries this is a rendezvous: `Offer` is the ready-to-send (RTS), `Accept` the clear-to-send (CTS), and
//! `Done` the FIN. `Start` lists the transfers that really follow, since a `Revoke` may have crossed the `Accept`.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::transport::carriers::{ExportedRegion, ipc, nccl};
use crate::transport::route::Route;
use crate::transport::transfer::{Id, Key};

/// "The sender" and "the receiver" are those of a transfer's data. "This rank" is the one that sends the message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ControlMessage {
    Offer(Key, Offer),
    /// The sender withdrew an offer.
    Revoke(Key, Id),
    /// The offer met its receive, and the two do not fit.
    Refuse(Id, Error),
    /// The receiver has matched these sends, and is ready for them as one bundle.
    Accept {
        ids: Vec<Id>,
        network: Network,
    },
    /// The sender has started these of the accepted sends.
    Start {
        ids: Vec<Id>,
        network: Network,
    },
    /// Part of the agreement on when to launch an NCCL group.
    Nccl(nccl::NcclMessage),
    /// The receiver has copied the data of these sends.
    Done(Range<Id>),
    /// Asks for a mapping of this rank's memory to be closed, or says that one has been.
    Mapping(ipc::MappingMessage),
    /// A small message that needs no receive and gets no answer.
    Note(Key, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Asks for the other half of a put or get.
    Access(Box<Access>),
    /// This rank has finished with the window.
    ReleaseWindow {
        window: u64,
    },
    /// Asks for `Pong` with the same number.
    Ping(u64),
    /// Answers a `Ping`, and says whether this rank is computing, reading or writing.
    Pong {
        number: u64,
        is_busy: bool,
    },
    /// This rank has dropped its communicators and will post nothing more. It has begun `runs` runs of prepared exchanges with
    /// the other over MPI or NCCL.
    Closed {
        runs: u64,
    },
    /// This rank's engine is poisoned.
    Failed(Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// The sender's id for the transfer.
    pub id: Id,
    /// In bytes.
    pub len: usize,
    /// The bytes in an element, for error messages.
    pub unit: usize,
    pub source: Source,
}

/// Where the receiver finds the data of an offer.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Source {
    /// Right after the offer. The receiver's control channel notes where that is.
    Inline(#[serde(skip)] Option<Inline>),
    /// In the receiver's own process.
    Local,
    /// In memory that the receiver can map.
    Mapped(Box<ExportedRegion>),
    /// It has to travel by MPI, or by NCCL if `nccl` is set and the receive is in device memory too.
    Network {
        nccl: bool,
        /// Whether it begins where the previous offer to this peer ends.
        adjoins: bool,
    },
}

/// Where the data that came with an offer starts, in all that arrived with it.
#[derive(Debug)]
pub(crate) struct Inline {
    pub arrived: Arc<Vec<u8>>,
    pub start: usize,
}

/// The receiver's proposal in `Accept`, and the sender's decision in `Start`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Network {
    Mpi { piece: usize },
    Nccl,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Access {
    pub window: u64,
    pub bytes: Range<usize>,
    pub is_put: bool,
    /// Of this access alone.
    pub key: Key,
    pub via: Option<Route>,
}
