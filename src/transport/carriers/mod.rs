//! The three ways to move transfers that have been matched: copies within a node, MPI and NCCL.

mod carrier;
mod choice;
pub(crate) mod ipc;
mod mpi;
pub(crate) mod nccl;

pub(crate) use carrier::{Carrier, Keep, Report, Run, Terms};
pub(crate) use choice::{FUSED_BYTES, Facts, Path};
pub(super) use ipc::link::{EAGER_BYTES, Envelope, Inbox, Link, Parcel, SlotLayout};
pub(crate) use ipc::{Ipc, IpcName, Shared};
pub(crate) use mpi::{Library, MpiCarrier, MpiComm, Owner, Request, launcher};
pub(crate) use nccl::{Call, Identity, Members, Nccl, Ticket, UniqueId, Verdict};
