//! HDF5 to and from distributed arrays. Each rank reads and writes its own part, a slab at a time.

mod cell;
mod destination;
mod draft;
mod file_system;
mod input;
mod io_task;
mod journal_type;
mod library;
mod matrix;
mod names;
mod output;
mod owner;
mod raw;
mod selection;
mod transfer;

pub(crate) use cell::{Cell, Nearest, check_exact, convert, with_multiplicand};
pub(crate) use destination::Destination;
pub(crate) use draft::Draft;
pub(crate) use input::{Input, Order, files_behind};
pub(crate) use io_task::IoTask;
pub(crate) use library::start_hdf5;
pub use matrix::Hdf5;
pub(crate) use names::{Names, canonical_name};
pub(crate) use output::{Attribute, Output, Slot, Written};
pub(crate) use owner::Status;
