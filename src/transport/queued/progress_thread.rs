//! The one thread of a process that looks after all groups that have been enqueued. It sleeps while there are none.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::watch::Watch;
use crate::error::{Result, error};
use crate::progress::{Backoff, Pace};

/// Between looks, when no group has tasks for the host.
const TICK: Duration = Duration::from_millis(10);

struct Entry {
    watch: Arc<Watch>,
    may_call_mpi: bool,
}

/// The thread holds the lock while it looks. So it never has the last reference to a watch, and frees nothing.
static WATCHED: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
static ADDED: Condvar = Condvar::new();

fn serve() {
    let (mut watched, mut backoff) = (WATCHED.lock(), Backoff::default());
    loop {
        ADDED.wait_while(&mut watched, |watched| watched.is_empty());
        let poll = |entry: &Entry| entry.watch.poll(entry.may_call_mpi).pace;
        let pace = watched.iter().map(poll).max().unwrap_or(Pace::Idle);
        if watched.iter().any(|entry| entry.watch.has_tasks) {
            MutexGuard::unlocked_fair(&mut watched, || backoff.pause(pace));
        } else {
            ADDED.wait_for(&mut watched, TICK);
        }
    }
}

/// Starts the thread, unless it runs already.
pub(super) fn start() -> Result<()> {
    static HAS_STARTED: Mutex<bool> = Mutex::new(false);
    let mut has_started = HAS_STARTED.lock();
    if !*has_started {
        let thread = std::thread::Builder::new().name("rankweave-progress".into());
        thread.spawn(serve).map_err(|cause| error!(Internal, "cannot start a thread: {cause}"))?;
        *has_started = true;
    }
    Ok(())
}

pub(super) fn add(watch: &Arc<Watch>, may_call_mpi: bool) {
    WATCHED.lock().push(Entry { watch: watch.clone(), may_call_mpi });
    ADDED.notify_one();
}

pub(super) fn remove(watch: &Arc<Watch>) {
    WATCHED.lock().retain(|entry| !Arc::ptr_eq(&entry.watch, watch));
}
