//! MPI, through `mpi::ffi`: the safe layer drops return codes and panics on 64-bit sizes.

mod call;
mod carrier;
mod comm;
mod cray;
mod finalisation;
mod gpu_support;
mod gtl_link;
pub(crate) mod launcher;
mod library;
mod request;
mod ucx;

pub(crate) use carrier::MpiCarrier;
pub(crate) use comm::MpiComm;
pub(crate) use library::{Library, Owner};
pub(crate) use request::Request;
