//! `rankweave._native`, under the Python package in `../rankweave`. `_native.pyi` there lists what it offers.
//!
//! The package knows the array libraries, and makes results. This part borrows the memory of any array, and calls Rankweave.
//!
//! | File | Its job |
//! |---|---|
//! | `process`, `comm` | The life of MPI, and of a communicator |
//! | `waiting`, `errors` | Waits without the GIL, Ctrl-C, and exceptions |
//! | `dtype`, `array` | Where an array's elements are |
//! | `borrow`, `dlpack`, `interface`, `loan` | The protocols that tell that |
//! | `memory`, `buffer` | Rankweave's memory as an array |
//! | `call`, `local` | The arrays of one call, and what is done with one on its own |
//! | `operations`, `counted`, `running` | What a communicator does at once, or a group later |
//! | `rows` | Calls that find out the size of their result |
//! | `distributed`, `files`, `plan` | Distributed arrays, HDF5 and jobs, and plans |

mod array;
mod borrow;
mod buffer;
mod call;
mod comm;
#[path = "../../rankweave/main.rs"]
#[allow(dead_code, reason = "its `main` is for the executable")]
mod command;
mod counted;
mod distributed;
mod dlpack;
mod dtype;
mod errors;
mod files;
mod interface;
mod loan;
mod local;
mod memory;
mod operations;
mod plan;
mod process;
mod rows;
mod running;
mod waiting;

use command::{Common, info, launch, progress, trace};
use pyo3::prelude::*;

/// Runs the `rankweave` command, and returns its exit status.
#[pyfunction]
fn run_command(arguments: Vec<std::ffi::OsString>) -> u8 {
    command::execute(arguments)
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use super::{
        buffer::Buffer,
        comm::Comm,
        distributed::matmul,
        files::{dataset_contents, read_array, read_attribute, read_scalar, run_job, write_file},
        local::{allocate, clear, copy, describe, overlaps},
        operations::Operations,
        plan::Plan,
        process::end_mpi_at_exit,
        rows::{all_gather, all_to_allv, integers, rows_for_experts},
        run_command,
        running::Running,
    };
}
