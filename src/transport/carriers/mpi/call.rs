//! What every call into MPI passes through: one lock, a check that MPI still runs, and its return code.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use mpi::ffi;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::error::{Error, Result, error};

/// Held around every call into MPI.
#[inline]
pub(super) fn lock() -> ReentrantMutexGuard<'static, ()> {
    static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
    LOCK.lock()
}

/// The flag: the thread that has called `MPI_Finalize`.
pub(super) static FINALISER: OnceLock<libc::pthread_t> = OnceLock::new();

pub(super) fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

#[inline]
pub(super) fn has_begun() -> bool {
    FINALISER.get().is_some()
}

/// Fails once finalisation has begun.
#[inline]
pub(super) fn check_running() -> Result<()> {
    if has_begun() { Err(finalised()) } else { Ok(()) }
}

#[cold]
fn finalised() -> Error {
    error!(Invalid, "MPI has been finalised, so Rankweave can no longer communicate")
}

/// MPI's own answer, which does not depend on [`watch`].
pub(super) fn is_reported() -> bool {
    let mut finalised = 0;
    // SAFETY: valid at any time, from any thread.
    unsafe { ffi::MPI_Finalized(&mut finalised) };
    finalised != 0
}

/// Whether `MPI_Finalize` has surely returned. Only its own thread can tell: `MPI_Finalized` may say yes while
/// messages still move.
pub(super) fn has_returned() -> bool {
    FINALISER.get() == Some(&this_thread()) && is_reported()
}

#[inline]
pub(super) fn check(call: &str, status: c_int) -> Result<()> {
    if status == ffi::MPI_SUCCESS as c_int { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
fn failure(call: &str, status: c_int) -> Error {
    let (mut text, mut len) = ([0 as c_char; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer is longer than any message, and so ends in a NUL.
    let text = unsafe {
        ffi::MPI_Error_string(status, text.as_mut_ptr(), &mut len);
        CStr::from_ptr(text.as_ptr()).to_string_lossy()
    };
    error!(Internal, "{call} failed: {text}")
}

/// Calls MPI unless it has been finalised, and turns a failure into an error that names the call. Needs
/// [`Library::lock`].
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::transport::carriers::mpi::call::check_running().and_then(|()| {
            $crate::transport::carriers::mpi::call::check(stringify!($function), ::mpi::ffi::$function($($argument),*))
        })
    };
}

pub(super) use call;
