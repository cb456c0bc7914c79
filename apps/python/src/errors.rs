//! Turns Rankweave's errors into the exceptions of `rankweave/_errors.py`.

use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use rankweave::{Error, ErrorKind};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub enum Failure {
    Library(Error),
    Python(PyErr),
}

/// Returns an `Invalid` error with this message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::errors::invalid(format_args!($($message)+)).into());
        }
    };
}

pub(crate) use ensure;

#[cold]
pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::Invalid, message.to_string())
}

/// Each kind's class in Python.
const CLASSES: [(ErrorKind, &str); 8] = [
    (ErrorKind::Invalid, "InvalidError"),
    (ErrorKind::Unavailable, "UnavailableError"),
    (ErrorKind::OutOfMemory, "OutOfMemoryError"),
    (ErrorKind::Timeout, "TimeoutError"),
    (ErrorKind::Cancelled, "CancelledError"),
    (ErrorKind::Poisoned, "PoisonedError"),
    (ErrorKind::Io, "FileError"),
    (ErrorKind::Verification, "VerificationError"),
];

/// Whether a wait has timed out, so that some rank may never end.
pub static HAS_TIMED_OUT: AtomicBool = AtomicBool::new(false);

/// The error that an exception of `rankweave.Error`'s stands for.
pub fn error_of(exception: &Bound<'_, PyAny>) -> PyResult<Error> {
    let class = exception.get_type().name()?;
    let kind = CLASSES.iter().find(|(_, name)| class == *name).map_or(ErrorKind::Internal, |(kind, _)| *kind);
    Ok(Error::new(kind, exception.to_string()))
}

fn exception(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    HAS_TIMED_OUT.fetch_or(error.kind() == ErrorKind::Timeout, Ordering::Relaxed);
    let class =
        CLASSES.iter().find(|(kind, _)| *kind == error.kind()).map_or("InternalError", |(_, name)| name);
    let value = py.import("rankweave._errors")?.getattr(class)?.call1((error.to_string(),))?;
    value.setattr("agreed", error.is_agreed())?;
    Ok(PyErr::from_value(value))
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Python(raised) => raised,
            Failure::Library(error) => {
                Python::attach(|py| exception(py, &error).unwrap_or_else(|other| other))
            }
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Failure {
    fn from(raised: PyErr) -> Self {
        Self::Python(raised)
    }
}
