//! Waits without the GIL. A signal handler that raises, as that of Ctrl-C does, ends a wait by poisoning its communicator.

use std::cell::Cell;
use std::time::Instant;

use pyo3::prelude::*;
use rankweave::binding::Poisoner;
use rankweave::{Error, ErrorKind};

use crate::errors::{Failure, Result};

/// A time after which a wait poisons the communicator, with this reason.
pub struct Limit {
    pub end: Instant,
    pub reason: Error,
}

struct Wait<'a> {
    poisoner: &'a Poisoner,
    limit: Option<&'a Limit>,
    raised: Cell<Option<PyErr>>,
}

thread_local! {
    /// This thread's innermost wait, or null.
    static CURRENT: Cell<*const Wait<'static>> = const { Cell::new(std::ptr::null()) };
}

/// Puts the outer wait back, also after a panic.
struct Outer(*const Wait<'static>);

impl Drop for Outer {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

/// `Python::detach` asks for `Send` only to keep Python's objects out of a closure, which stays on its thread.
struct SameThread<T>(T);

// SAFETY: it never leaves its thread.
unsafe impl<T> Send for SameThread<T> {}

impl<T> SameThread<T> {
    fn into_inner(self) -> T {
        self.0
    }
}

/// Calls `work`, which must not use Python's objects, while other threads run.
pub fn without_gil<R>(py: Python<'_>, work: impl FnOnce() -> R) -> R {
    let work = SameThread(work);
    py.detach(|| SameThread(work.into_inner()())).into_inner()
}

/// As [`without_gil`], for work that may wait for other ranks.
pub fn wait<R>(
    py: Python<'_>,
    poisoner: &Poisoner,
    limit: Option<&Limit>,
    work: impl FnOnce() -> rankweave::Result<R>,
) -> Result<R> {
    let wait = Wait { poisoner, limit, raised: Cell::new(None) };
    let outer = Outer(CURRENT.replace(std::ptr::from_ref(&wait).cast()));
    let outcome = without_gil(py, work);
    drop(outer);
    wait.raised.into_inner().map_or(outcome.map_err(Failure::from), |raised| Err(raised.into()))
}

/// The library calls it about 20 times a second during a wait.
pub fn on_long_wait() {
    // SAFETY: a wait is current only while its frame lives.
    let Some(wait) = (unsafe { CURRENT.get().as_ref() }) else { return };
    if let Some(limit) = wait.limit.filter(|limit| Instant::now() > limit.end) {
        wait.poisoner.poison(limit.reason.clone());
    }
    Python::try_attach(|py| {
        if let Err(raised) = py.check_signals() {
            let class = raised.get_type(py).name().map_or("a signal".into(), |name| name.to_string());
            wait.poisoner
                .poison(Error::new(ErrorKind::Cancelled, format!("a wait was interrupted by {class}")));
            wait.raised.set(Some(raised));
        }
    });
}
