//! MPI runs from the first communicator until the interpreter has ended, so that mpi4py can use it for as long.

use std::sync::OnceLock;
use std::sync::atomic::Ordering;
use std::time::Duration;

use pyo3::prelude::*;
use rankweave::{Options, Runtime, binding};

use crate::errors::HAS_TIMED_OUT;

/// How long `MPI_Finalize` may wait for the other ranks after an uncaught exception, and after a timeout.
const AFTER_EXCEPTION: Duration = Duration::from_secs(5);
const AFTER_TIMEOUT: Duration = Duration::from_secs(60);

static RUNTIME: OnceLock<Runtime> = OnceLock::new();
static TIME_TO_END: OnceLock<Duration> = OnceLock::new();

/// Starts MPI, unless it is running.
pub fn runtime(options: &Options) -> rankweave::Result<Runtime> {
    let runtime = binding::start_mpi(options)?;
    RUNTIME.get_or_init(|| {
        binding::set_long_wait_hook(crate::waiting::on_long_wait);
        // The command has a logger of its own.
        let _ = env_logger::try_init_from_env(env_logger::Env::new().filter_or("RANKWEAVE_LOG", "warn"));
        runtime.clone()
    });
    Ok(runtime)
}

extern "C" fn end_mpi() {
    if let Some(&limit) = TIME_TO_END.get() {
        // It also covers mpi4py's `MPI_Finalize`, which follows. A launcher ends the job when a rank exits like this.
        let _ = std::thread::Builder::new().spawn(move || {
            std::thread::sleep(limit);
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(1) }
        });
    }
    RUNTIME.get().into_iter().for_each(binding::finalise_mpi);
}

/// Has MPI finalised after all of Python's own clean-up, if Rankweave has started it. `has_failed` says that the program
/// is ending by an exception, so that the other ranks may never come.
#[pyfunction]
pub fn end_mpi_at_exit(has_failed: bool) {
    if RUNTIME.get().is_none() {
        return;
    }
    if has_failed || HAS_TIMED_OUT.load(Ordering::Relaxed) {
        TIME_TO_END.get_or_init(|| if has_failed { AFTER_EXCEPTION } else { AFTER_TIMEOUT });
    }
    // SAFETY: the GIL is held, and the function uses nothing of Python's.
    if unsafe { pyo3::ffi::Py_AtExit(Some(end_mpi)) } != 0 {
        end_mpi();
    }
}
