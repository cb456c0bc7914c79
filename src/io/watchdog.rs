//! Ends the job when a collective HDF5 call does not return. Nothing can interrupt such a call.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::comm::Comm;
use crate::transport::mpi::Library;

/// A file system may stall for this long without anything being wrong.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);

/// Makes a blocking call on `file`, which is removed before the end if `is_temporary`.
pub(super) fn guarded<T>(comm: &Comm, file: &Path, is_temporary: bool, call: impl FnOnce() -> T) -> T {
    let (rank, patience) = (comm.rank(), comm.engine().setup().timeout.max(LEAST_PATIENCE));
    let (returned, waiting) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        // Without a thread the call still works, unguarded.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            // The lowest rank that is still alive speaks first.
            let stagger = Duration::from_millis(500) * (rank + 1).ilog2();
            if waiting.recv_timeout(patience + stagger) == Err(RecvTimeoutError::Timeout) {
                let (patience, name) = (humantime::format_duration(patience), file.display());
                eprintln!("rankweave: timed out: rank {rank} waited {patience} in MPI-IO on {name}; a rank has stopped, or the file system has");
                if is_temporary {
                    let _ = std::fs::remove_file(file);
                }
                std::process::exit(1);
            }
        });
        let (_mpi, _returned) = (Library::lock(), returned);
        call()
    })
}
