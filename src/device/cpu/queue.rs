//! A queue whose work runs on the host: the streams of the CPU and of the strict test device.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use num_complex::Complex64;
use parking_lot::Mutex;

use super::work_queue::WorkQueue;
use super::{gemm as host_gemm, kernels};
use crate::device::backend::{
    Folding, Gather, GemmInput, GemmOutput, HostWork, LocalGemm, RawEvent, RawGraph, RawQueue,
};
use crate::device::built_in::{BoundKernel, BuiltIn};
use crate::device::signal::Signal;
use crate::element::{Fold, ScalarType};
use crate::error::{Result, error};
use crate::memory::{RectCopy, Region, copy_on_host};

/// A GEMM of more multiplications than this goes to the queue's thread, so that the caller can
/// move the next panels meanwhile. A smaller one costs less than the hand-over.
const BACKGROUND_GEMM: usize = 1 << 22;

pub(crate) struct HostQueue {
    shared: Arc<WorkQueue>,
    submitted: u64,
    asked: AtomicBool,
    has_thread: bool,
    /// Present during a capture.
    captured: Option<Vec<HostWork>>,
    threads: Arc<rayon::ThreadPool>,
    /// Turns a region of this queue's device into one that the host can address.
    reveal: fn(Region<'_>) -> Region<'_>,
}

impl HostQueue {
    pub fn new(threads: &Arc<rayon::ThreadPool>, lazy: bool, reveal: fn(Region<'_>) -> Region<'_>) -> Self {
        Self {
            shared: Arc::new(WorkQueue::new(lazy)),
            submitted: 0,
            asked: false.into(),
            has_thread: false,
            captured: None,
            threads: threads.clone(),
            reveal,
        }
    }

    fn start_thread(&mut self) -> Result<()> {
        if !self.has_thread {
            let shared = self.shared.clone();
            let thread = std::thread::Builder::new().name("rankweave-stream".into());
            thread
                .spawn(move || shared.serve())
                .map_err(|cause| error!(Internal, "cannot start a thread: {cause}"))?;
            self.has_thread = true;
        }
        Ok(())
    }

    fn submit(&mut self, background: bool, mut work: impl FnMut() + Send + 'static) -> Result<()> {
        if let Some(captured) = &mut self.captured {
            captured.push(Box::new(work));
            return Ok(());
        }
        if !self.shared.is_lazy() {
            if !background && self.shared.has_reached(self.submitted)? {
                work();
                return Ok(());
            }
            self.start_thread()?;
        }
        self.submitted += 1;
        self.asked = false.into();
        self.shared.push(Box::new(work));
        Ok(())
    }

    /// For work that other ranks may wait for: even a lazy queue runs it, and all before it, unasked.
    fn submit_for_peers(&mut self, work: impl FnMut() + Send + 'static) -> Result<()> {
        self.start_thread()?;
        self.submit(true, work).map(|()| self.shared.make_due(self.submitted))
    }

    /// # Safety
    /// As for the methods of [`RawQueue`].
    unsafe fn keep(&self, region: Region<'_>) -> Region<'static> {
        // SAFETY: passed on to the caller.
        unsafe { (self.reveal)(region).unbound() }
    }
}

struct HostGraph(Arc<Mutex<Vec<HostWork>>>);

impl RawGraph for HostGraph {}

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

    unsafe fn built_in(&mut self, mut call: Box<dyn BuiltIn>) -> Result<()> {
        let threads = self.threads.clone();
        self.submit(true, move || {
            let call = &mut call;
            threads.install(move || unsafe { call.run_on_host() })
        })
    }

    unsafe fn launch_bound(&mut self, kernel: &BoundKernel) -> Result<()> {
        let call = kernel.call.clone();
        self.submit(true, move || unsafe { call.run_on_host() })
    }

    unsafe fn signal(&mut self, signals: &[Signal]) -> Result<()> {
        let signals = signals.to_vec();
        self.submit_for_peers(move || signals.iter().for_each(|signal| unsafe { signal.run_on_host() }))
    }

    fn run_on_host(&mut self, work: HostWork) -> Result<()> {
        self.submit(true, work)
    }

    fn is_capturing(&self) -> Result<bool> {
        Ok(self.captured.is_some())
    }

    fn begin_capture(&mut self) -> Result<()> {
        self.captured = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Box<dyn RawGraph>> {
        Ok(Box::new(HostGraph(Arc::new(self.captured.take().unwrap_or_default().into()))))
    }

    unsafe fn launch_graph(&mut self, graph: &dyn RawGraph) -> Result<()> {
        let HostGraph(all) = (graph as &dyn Any).downcast_ref().expect("a graph runs where it was captured");
        let all = all.clone();
        self.submit_for_peers(move || all.lock().iter_mut().for_each(|work| work()))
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
            if shared.reach(count).is_err() {
                own.fail();
            }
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
        self.shared.close();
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
