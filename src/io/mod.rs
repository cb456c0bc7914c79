//! HDF5 to and from distributed arrays. Each rank reads and writes its own part, a slab at a time.

mod cell;
mod destination;
mod draft;
mod errand;
mod input;
mod matrix;
mod names;
mod output;
mod raw;
mod selection;
mod transfer;

pub(crate) use cell::{Cell, Number, check_exact, convert};
pub(crate) use destination::Destination;
pub(crate) use draft::Draft;
pub(crate) use errand::{Errand, Leash};
pub(crate) use input::{Input, Order, files_behind};
pub use matrix::Hdf5;
pub(crate) use names::{Names, canonical_name};
pub(crate) use output::{Attribute, Output, Slot, Written};

use crate::comm::LibraryInfo;

/// The HDF5 library that this build is linked to.
pub(crate) fn library() -> LibraryInfo {
    let (major, minor, patch) = hdf5::library_version();
    let kind = if cfg!(parallel_hdf5) { "parallel" } else { "serial" };
    LibraryInfo { name: "HDF5", found: true, detail: format!("{major}.{minor}.{patch}, {kind}") }
}
