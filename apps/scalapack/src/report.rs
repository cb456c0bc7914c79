//! Messages, and the end of a program that cannot go on.

use std::fmt::Display;
use std::io::Write;

use rankweave::mpi::ffi;

/// Prints in one write, so that the lines of several ranks cannot mingle.
pub fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("rankweave: {message}\n").as_bytes());
}

/// ScaLAPACK's functions have no way to return an error, so this ends the program as they would.
pub fn fail(message: impl Display) -> ! {
    say(message);
    if crate::other_mpi::is_own_running() {
        // SAFETY: MPI is running.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
    }
    std::process::exit(1)
}
