//! A queue whose work runs on the host: the streams of the CPU and of the strict test device.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use num_complex::Complex64;
use parking_lot::{Condvar, Mutex};

use super::{gemm as host_gemm, kernels};
use crate::device::backend::{Folding, Gather, GemmInput, GemmOutput, LocalGemm, RawEvent, RawQueue};
use crate::device::built_in::BuiltIn;
use crate::element::{Fold, ScalarType};
use crate::error::{Result, error};
use crate::memory::{RectCopy, Region, copy_on_host};

/// A GEMM of more multiplications than this goes to the queue's thread, so that the caller can
/// move the next panels meanwhile. A smaller one costs less than the hand-over.
const BACKGROUND_GEMM: usize = 1 << 22;

type Work = Box<dyn FnOnce() + Send>;

/// The state that a queue shares with its thread and its events.
#[derive(Default)]
struct WorkQueue {
    /// Whether work waits until someone needs its result, instead of running on a thread.
    lazy: bool,
    waiting: Mutex<VecDeque<Option<Work>>>,
    /// Held by the thread that is running a lazy queue's work.
    running: Mutex<()>,
    changed: Condvar,
    finished: AtomicU64,
    failed: AtomicBool,
}

impl WorkQueue {
    fn run(&self, work: Work) {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.failed.store(true, Ordering::Relaxed);
        }
        let _waiting = self.waiting.lock();
        self.finished.fetch_add(1, Ordering::Release);
        self.changed.notify_all();
    }

    /// Runs work as it arrives, until a `None` does.
    fn serve(&self) {
        loop {
            let mut waiting = self.waiting.lock();
            self.changed.wait_while(&mut waiting, |waiting| waiting.is_empty());
            let Some(work) = waiting.pop_front().flatten() else { return };
            drop(waiting);
            self.run(work);
        }
    }

    fn has_reached(&self, count: u64) -> Result<bool> {
        let reached = self.finished.load(Ordering::Acquire) >= count;
        if reached && self.failed.load(Ordering::Relaxed) {
            return Err(error!(Internal, "a CPU kernel panicked"));
        }
        Ok(reached)
    }

    fn reach(&self, count: u64) -> Result<()> {
        let behind = || self.finished.load(Ordering::Acquire) < count;
        if self.lazy && behind() {
            let _running = self.running.lock();
            while behind() {
                let work = self.waiting.lock().pop_front().flatten();
                self.run(work.expect("unfinished work is still in line"));
            }
        }
        self.changed.wait_while(&mut self.waiting.lock(), |_| behind());
        self.has_reached(count).map(drop)
    }

    /// Whether `count` items have run. A lazy queue answers "not yet" once, and runs the work when asked again.
    fn poll(&self, count: u64, asked: &AtomicBool) -> Result<bool> {
        if self.lazy && asked.swap(true, Ordering::Relaxed) {
            self.reach(count)?;
        }
        self.has_reached(count)
    }
}

pub(crate) struct HostQueue {
    shared: Arc<WorkQueue>,
    submitted: u64,
    asked: AtomicBool,
    has_thread: bool,
    threads: Arc<rayon::ThreadPool>,
    /// Turns a region of this queue's device into one that the host can address.
    reveal: fn(Region<'_>) -> Region<'_>,
}

impl HostQueue {
    pub fn new(threads: &Arc<rayon::ThreadPool>, lazy: bool, reveal: fn(Region<'_>) -> Region<'_>) -> Self {
        let shared = Arc::new(WorkQueue { lazy, ..WorkQueue::default() });
        Self {
            shared,
            submitted: 0,
            asked: false.into(),
            has_thread: false,
            threads: threads.clone(),
            reveal,
        }
    }

    fn submit(&mut self, background: bool, work: impl FnOnce() + Send + 'static) -> Result<()> {
        if !self.shared.lazy {
            if !background && self.shared.has_reached(self.submitted)? {
                work();
                return Ok(());
            }
            if !self.has_thread {
                let shared = self.shared.clone();
                let thread = std::thread::Builder::new().name("rankweave-stream".into());
                thread
                    .spawn(move || shared.serve())
                    .map_err(|cause| error!(Internal, "cannot start a thread: {cause}"))?;
                self.has_thread = true;
            }
        }
        self.submitted += 1;
        self.asked = false.into();
        self.shared.waiting.lock().push_back(Some(Box::new(work)));
        self.shared.changed.notify_all();
        Ok(())
    }

    /// # Safety
    /// As for the methods of [`RawQueue`].
    unsafe fn keep(&self, region: Region<'_>) -> Region<'static> {
        // SAFETY: passed on to the caller.
        unsafe { (self.reveal)(region).unbound() }
    }
}

// SAFETY, for every block below: the caller keeps the regions valid and undisturbed until the work
// has run, and `keep` makes them addressable by the host.
impl RawQueue for HostQueue {
    unsafe fn copy(&mut self, copies: &[RectCopy<'_>]) -> Result<usize> {
        let keep =
            |copy: &RectCopy<'_>| unsafe { RectCopy { from: self.keep(copy.from), to: self.keep(copy.to) } };
        let copies: Vec<_> = copies.iter().map(keep).collect();
        self.submit(false, move || copies.iter().for_each(|copy| unsafe { copy_on_host(copy) }))?;
        Ok(1)
    }

    unsafe fn zero(&mut self, region: Region<'_>) -> Result<()> {
        let region = unsafe { self.keep(region) };
        self.submit(false, move || unsafe { kernels::zero(&region) })
    }

    unsafe fn gather(&mut self, gather @ &Gather { from, to, rows, cols, .. }: &Gather<'_>) -> Result<()> {
        let keep = |region| unsafe { self.keep(region) };
        let gather = Gather {
            from: keep(from),
            to: keep(to),
            rows: rows.map(keep),
            cols: cols.map(keep),
            size: gather.size,
            is_transposing: gather.is_transposing,
        };
        self.submit(false, move || unsafe { kernels::gather(&gather) })
    }

    unsafe fn scale(&mut self, region: Region<'_>, scalar: ScalarType, by: Complex64) -> Result<()> {
        let region = unsafe { self.keep(region) };
        self.submit(false, move || unsafe { kernels::scale(&region, scalar, by) })
    }

    unsafe fn fold(&mut self, batch: &[Folding<'_>], fold: Fold) -> Result<()> {
        let keep = |&region: &Region<'_>| unsafe { self.keep(region) };
        let batch: Vec<_> = batch
            .iter()
            .map(|Folding { to, terms }| Folding { to: keep(to), terms: terms.iter().map(keep).collect() })
            .collect();
        self.submit(false, move || {
            batch.iter().for_each(|folding| unsafe { kernels::fold(folding.to, &folding.terms, fold) })
        })
    }

    unsafe fn gemm(&mut self, gemm: &LocalGemm<'_>) -> Result<()> {
        gemm.operand_type()?;
        let LocalGemm { alpha, a, b, beta, c, allows_tf32 } = *gemm;
        let keep = |region| unsafe { self.keep(region) };
        let a = GemmInput { region: keep(a.region), element: a.element, op: a.op };
        let b = GemmInput { region: keep(b.region), element: b.element, op: b.op };
        let c = GemmOutput { region: keep(c.region), element: c.element };
        let gemm = LocalGemm { alpha, a, b, beta, c, allows_tf32 };
        let work = gemm.dimensions().to_array().into_iter().fold(1, usize::saturating_mul);
        let threads = self.threads.clone();
        self.submit(work > BACKGROUND_GEMM, move || unsafe { host_gemm::gemm(&gemm, &threads) })
    }

    unsafe fn built_in(&mut self, call: Box<dyn BuiltIn>) -> Result<()> {
        let threads = self.threads.clone();
        self.submit(true, move || threads.install(move || unsafe { call.run_on_host() }))
    }

    fn seen_from_kernels(&self, region: Region<'_>) -> Result<usize> {
        Ok((self.reveal)(region).address)
    }

    fn record(&mut self) -> Result<Box<dyn RawEvent>> {
        Ok(Box::new(HostEvent { shared: self.shared.clone(), count: self.submitted, asked: false.into() }))
    }

    fn wait(&mut self, event: &dyn RawEvent) -> Result<()> {
        let event: &HostEvent = (event as &dyn Any).downcast_ref().expect("the devices are of one kind");
        let (shared, count, own) = (event.shared.clone(), event.count, self.shared.clone());
        if shared.has_reached(count)? {
            return Ok(());
        }
        self.submit(true, move || {
            own.failed.fetch_or(shared.reach(count).is_err(), Ordering::Relaxed);
        })
    }

    fn is_idle(&mut self) -> Result<bool> {
        self.shared.poll(self.submitted, &self.asked)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.shared.reach(self.submitted)
    }
}

impl Drop for HostQueue {
    fn drop(&mut self) {
        self.shared.waiting.lock().push_back(None);
        self.shared.changed.notify_all();
    }
}

struct HostEvent {
    shared: Arc<WorkQueue>,
    count: u64,
    asked: AtomicBool,
}

impl RawEvent for HostEvent {
    fn is_complete(&self) -> Result<bool> {
        self.shared.poll(self.count, &self.asked)
    }

    fn synchronize(&self) -> Result<()> {
        self.shared.reach(self.count)
    }
}
