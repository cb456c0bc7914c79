//! The one error type.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The result of a Rankweave call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The arguments, job or data file are wrong. The communicator still works.
    Invalid,
    /// A back end, transport or library that was asked for is not there.
    Unavailable,
    /// The work needs more memory than there is, or than the cap allows.
    OutOfMemory,
    /// A peer stayed silent for longer than the timeout.
    Timeout,
    /// The operation was withdrawn before it ran.
    Cancelled,
    /// An earlier failure left the communicator unusable. The message repeats that failure.
    Poisoned,
    /// A file could not be read or written.
    Io,
    /// A result failed its check.
    Verification,
    /// MPI, a driver or a vendor library failed.
    Internal,
}

/// A failure, with a message that says what was wrong and where.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    agreed: bool,
}

impl Error {
    /// Makes an error, for instance to hand to [`Comm::agree`](crate::Comm::agree).
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), agreed: false }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether every rank of the communicator returned this same error, so that one of them can
    /// report it and all can end normally.
    pub fn is_agreed(&self) -> bool {
        self.agreed
    }

    pub(crate) fn agreed(self) -> Self {
        Self { agreed: true, ..self }
    }

    /// Adds what the user could do, if the input is at fault.
    pub(crate) fn hint(self, hint: &str) -> Self {
        if self.kind == ErrorKind::Invalid {
            Self { message: format!("{}; {hint}", self.message), ..self }
        } else {
            self
        }
    }

    /// Puts `place` in front of the message.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{}: {}", printable(place), self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// `error!(Invalid, "rank {rank} ...")` builds an [`Error`] of that kind. Its message is [`printable`].
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, $crate::error::printable(format_args!($($message)+)))
    };
}

/// Returns an [`ErrorKind::Invalid`] error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::error!(Invalid, $($message)+));
        }
    };
}

/// `text` with its control characters escaped, so that a name in it can neither start a line nor steer a terminal.
// Every error is built with this, so the compiler moves each failure out of the way of the code that succeeds.
#[cold]
pub(crate) fn printable(text: impl fmt::Display) -> String {
    let mut line = String::new();
    for letter in text.to_string().chars() {
        if letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}') {
            line.extend(letter.escape_default());
        } else {
            line.push(letter);
        }
    }
    line
}

/// A byte count as messages and reports print it.
pub(crate) fn bytes(count: usize) -> impl fmt::Display {
    bytesize::ByteSize(count as u64)
}

/// "1 row", "2 rows".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) use {ensure, error};
