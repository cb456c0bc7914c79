//! Moves batches of transfers between ranks.
//!
//! The [`Engine`] matches each send with its receive over a control channel, so that sizes are
//! checked before data moves and an unmatched transfer can be withdrawn. It then hands the matched
//! transfers to a carrier: `ipc`, `mpi` or `nccl`.

mod balance;
mod carriers;
mod counters;
mod engine;
mod persistent;
mod queued;
mod queues;
mod route;
mod shm_collectives;
mod team_copy;
mod transfer;
mod wire_format;

pub(crate) use balance::balance;
#[cfg(feature = "testing")]
pub use carriers::ipc::cached_mappings;
pub(crate) use carriers::{
    ExportedRegion, Identity, Ipc, IpcName, Keep, Library, Members, MpiComm, Nccl, Owner, UniqueId, launcher,
    nccl,
};
pub use counters::Counters;
pub(crate) use engine::{Access, CollectiveComm, Deadline, Ended, Engine, Permit, Posted, Setup};
pub(crate) use persistent::{
    Built, Message, Mode, PeerInfo, PersistentBuilder, Prepared, QueuedPhase, Runs, Unmappable,
};
pub(crate) use queued::{Action, CountedExchange, Flags, Introduction, Program, ProgramBuilder, Script};
pub use route::{Route, Transport};
pub(crate) use shm_collectives::{ShmCollectives, Signature};
pub(crate) use transfer::{Direction, Key, Native, Tag, Transfer, amount};
pub(crate) use wire_format::{decode, encode};
