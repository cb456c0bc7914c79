//! Ends the process when a call into MPI, NCCL or a file system does not return. Nothing can interrupt such a
//! call.

use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

/// A file system, or the start of a large job, may stall for this long without anything being wrong.
const LEAST_TIME_LIMIT: Duration = Duration::from_secs(10);
/// Timeouts count ticks of this length, not wall time, so that hours in which a scheduler has suspended the job count
/// as one tick.
pub(crate) const TICK: Duration = Duration::from_millis(250);

/// A rank on this node.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Neighbour {
    pub rank: usize,
    pub process_id: u32,
}

static NEIGHBOURS: OnceLock<Vec<Neighbour>> = OnceLock::new();

pub(crate) fn introduce(neighbours: Vec<Neighbour>) {
    NEIGHBOURS.get_or_init(|| neighbours);
}

fn stopped_neighbour() -> Option<usize> {
    let is_stopped = |process: u32| {
        let status = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
        status.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with(['T', 't']))
    };
    NEIGHBOURS
        .get()?
        .iter()
        .find(|neighbour| is_stopped(neighbour.process_id))
        .map(|neighbour| neighbour.rank)
}

#[derive(Clone, Copy)]
pub(crate) struct Watchdog {
    pub rank: usize,
    pub timeout: Duration,
}

impl Watchdog {
    /// How long to wait before ending the process. It grows with the rank, so that the lowest live rank reports first
    /// and the launcher has time to end the others.
    pub fn time_limit(self) -> Duration {
        self.timeout.max(LEAST_TIME_LIMIT) + Duration::from_secs(3) * (2 * self.rank + 1).ilog2()
    }

    /// Reports the timeout and exits. `doing` follows "waited 10m" in the message, as in "to set up a communicator".
    pub fn expire(self, doing: &str) -> ! {
        let (rank, waited) = (self.rank, humantime::format_duration(self.timeout.max(LEAST_TIME_LIMIT)));
        let why = stopped_neighbour().map_or("a rank has stopped, or the system has".into(), |rank| {
            format!("rank {rank} has stopped")
        });
        let message = format!("rankweave: timed out: rank {rank} waited {waited} {doing}; {why}\n");
        let _ = std::io::Write::write_all(&mut std::io::stderr(), message.as_bytes());
        // SAFETY: it has no preconditions. Exit handlers would call into the library that is stuck.
        unsafe { libc::_exit(1) }
    }

    pub fn guard<T>(self, doing: &str, call: impl FnOnce() -> T) -> T {
        let (returned, waiting) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            // Without a thread the call still works, unguarded.
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                if (0..self.time_limit().as_millis() / TICK.as_millis())
                    .all(|_| waiting.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout))
                {
                    self.expire(doing);
                }
            });
            let _returned = returned;
            call()
        })
    }
}

/// Counts both the beginning and the end of each call, and so is odd during one.
pub(crate) struct CallCounter(AtomicU64);

impl CallCounter {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Calls must not overlap. The count then needs no atomic addition, which would add to every message's latency.
    #[inline(always)]
    pub fn count<T>(&self, call: impl FnOnce() -> T) -> T {
        let before = self.read();
        self.0.store(before + 1, Ordering::Relaxed);
        let result = call();
        self.0.store(before + 2, Ordering::Relaxed);
        result
    }

    #[inline(always)]
    fn read(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A watchdog for calls that are too frequent to start a thread for each. Its thread ends when it is dropped.
pub(crate) struct StandingWatchdog {
    stop: mpsc::Sender<()>,
    /// Without a thread the calls still work, unguarded.
    thread: Option<JoinHandle<()>>,
}

impl StandingWatchdog {
    pub fn new(
        watchdog: Watchdog,
        doing: &'static str,
        calls: impl Deref<Target = CallCounter> + Send + 'static,
    ) -> Self {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let (mut seen, mut stalled) = (0, Duration::ZERO);
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                let now = calls.read();
                stalled = if now == seen && now % 2 == 1 { stalled + TICK } else { Duration::ZERO };
                if stalled > watchdog.time_limit() {
                    watchdog.expire(doing);
                }
                seen = now;
            }
        };
        Self { stop, thread: std::thread::Builder::new().spawn(watch).ok() }
    }
}

impl Drop for StandingWatchdog {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
