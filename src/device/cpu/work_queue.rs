//! The line of work that a host queue shares with its thread and its events.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex};

use crate::device::backend::HostWork;
use crate::error::{Result, error};

#[derive(Default)]
pub(super) struct WorkQueue {
    line: Mutex<Line>,
    /// The thread runs work until so many items have finished. Beyond that, work waits until someone needs its result.
    due: AtomicU64,
    /// Held by the thread that is running an item.
    running: Mutex<()>,
    changed: Condvar,
    finished: AtomicU64,
    failed: AtomicBool,
}

#[derive(Default)]
struct Line {
    waiting: VecDeque<HostWork>,
    is_closed: bool,
}

impl WorkQueue {
    /// In a lazy queue, no work is due at first.
    pub fn new(lazy: bool) -> Self {
        Self { due: if lazy { 0 } else { u64::MAX }.into(), ..Self::default() }
    }

    pub fn is_lazy(&self) -> bool {
        self.due.load(Ordering::Relaxed) != u64::MAX
    }

    pub fn push(&self, work: HostWork) {
        self.line.lock().waiting.push_back(work);
        self.changed.notify_all();
    }

    pub fn make_due(&self, count: u64) {
        let _line = self.line.lock();
        self.due.fetch_max(count, Ordering::Relaxed);
        self.changed.notify_all();
    }

    /// Lets the thread end, once it has run what is due.
    pub fn close(&self) {
        self.line.lock().is_closed = true;
        self.changed.notify_all();
    }

    pub fn fail(&self) {
        self.failed.store(true, Ordering::Relaxed);
    }

    fn is_behind(&self, count: u64) -> bool {
        self.finished.load(Ordering::Acquire) < count
    }

    fn has_due_work(&self) -> bool {
        self.is_behind(self.due.load(Ordering::Relaxed))
    }

    /// Runs the next item, unless `count` have finished.
    fn run_one(&self, count: u64) {
        let _running = self.running.lock();
        let Some(work) = self.is_behind(count).then(|| self.line.lock().waiting.pop_front()).flatten() else {
            return;
        };
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.fail();
        }
        let _line = self.line.lock();
        self.finished.fetch_add(1, Ordering::Release);
        self.changed.notify_all();
    }

    /// The thread's loop.
    pub fn serve(&self) {
        loop {
            let can_run = |line: &Line| !line.waiting.is_empty() && self.has_due_work();
            let mut line = self.line.lock();
            self.changed.wait_while(&mut line, |line| !can_run(line) && !line.is_closed);
            if !can_run(&line) {
                return;
            }
            drop(line);
            self.run_one(self.due.load(Ordering::Relaxed));
        }
    }

    pub fn has_reached(&self, count: u64) -> Result<bool> {
        let reached = !self.is_behind(count);
        if reached && self.failed.load(Ordering::Relaxed) {
            return Err(error!(Internal, "a CPU kernel panicked"));
        }
        Ok(reached)
    }

    /// Blocks until `count` items have run.
    pub fn reach(&self, count: u64) -> Result<()> {
        while self.is_lazy() && self.is_behind(count) {
            self.run_one(count);
        }
        self.changed.wait_while(&mut self.line.lock(), |_| self.is_behind(count));
        self.has_reached(count).map(drop)
    }

    /// Whether `count` items have run. For work that is not due, it answers "not yet" once, and runs it when asked again.
    pub fn poll(&self, count: u64, asked: &AtomicBool) -> Result<bool> {
        if !self.has_due_work() && asked.swap(true, Ordering::Relaxed) {
            self.reach(count)?;
        }
        self.has_reached(count)
    }
}
