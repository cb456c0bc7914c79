//! Moves device memory over NCCL, or over RCCL.
//!
//! | File | Its job |
//! |---|---|
//! | `order/` | Which transfers form a group and when it is launched, and why that cannot deadlock |
//! | `carrier` | Launches the groups on one stream |
//! | `start` | Opens the first communicator |
//! | `communicator`, `api` | NCCL's own calls |
//! | `network`, `environment` | What NCCL will find when it starts |
//! | `strict` | A stand-in for NCCL on the strict test device |

mod api;
mod carrier;
mod communicator;
mod environment;
mod network;
mod order;
mod start;
#[cfg(feature = "testing")]
mod strict;

pub(crate) use api::{name, version};
pub(crate) use carrier::{Identity, Nccl, NcclCall, NcclMessage, Ticket};
pub(crate) use communicator::{Communicator, LEAST_CONNECTING_TIME, Message, UniqueId};
pub(crate) use environment::pose_as_own_host;
pub(crate) use network::why_only_tcp;
pub(crate) use order::{Members, Verdict, is_idle};
pub(crate) use start::join;
