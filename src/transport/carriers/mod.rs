//! The three ways to move transfers that have been matched: copies within a node, MPI and NCCL.
//!
//! The way that a transfer takes is narrowed down in steps, each of which has its type:
//!
//! | Type | Who decides | When | What it says |
//! |---|---|---|---|
//! | `Transport` | The user | In the options | Which routes may be used |
//! | `Route` | All ranks | At start-up | What joins a pair of ranks |
//! | [`Path`] | The sender, or both ends of a prepared transfer | For each transfer | The best way for this memory |
//! | `Source` | The sender | In its offer | That path, and what the receiver needs to take it |
//! | `Network` | The receiver | When it accepts | Whether MPI or NCCL carries what it cannot copy itself |
//! | [`CarrierArgs`] | Each rank | When the data starts to move | The arguments for the carrier |

mod carrier;
mod choice;
pub(crate) mod ipc;
mod mpi;
pub(crate) mod nccl;

pub(crate) use carrier::{Bundle, Carrier, CarrierArgs, Keep, Report};
pub(crate) use choice::{FUSED_BYTES, Path, PathInputs};
pub(super) use ipc::link::{EAGER_BYTES, Envelope, Inbox, Link, Parcel, SlotLayout, TWO_WAY_BYTES};
pub(crate) use ipc::{ExportedRegion, Ipc, IpcName};
pub(crate) use mpi::{Library, MpiCarrier, MpiComm, Owner, Request, launcher};
pub(crate) use nccl::{Identity, Members, Nccl, NcclCall, Ticket, UniqueId, Verdict};
