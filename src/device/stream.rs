//! Streams, the queues that put work on them, and events.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::Device;
use super::backend::{Folding, Gather, GemmInput, GemmOutput, LocalGemm, RawEvent, RawQueue};
use super::built_in::{BuiltIn, DeviceRect};
use super::cpu::HostQueue;
use super::kernel::{Argument, Kernel};
use super::launch::Launch;
use super::view::{View, ViewMut};
use crate::element::{Element, Fold, Op, Scalar};
use crate::error::{Result, ensure, error};
use crate::layout::Mnk;
use crate::memory::{Copies, Region};

/// An in-order queue of work on a device, which runs alongside that of other streams.
pub struct Stream {
    /// `None` only while dropping.
    raw: Option<Box<dyn RawQueue>>,
    kind: Kind,
    /// Whether it has been given work that no scope waits for, so that `drop` must.
    is_detached: bool,
    /// Keeps the kernels that may be running from being unloaded.
    launched: Vec<Kernel>,
    device: Device,
}

#[derive(Clone, Copy)]
enum Kind {
    Ordinary,
    Urgent,
    Host,
    /// The program's own stream, which is not pooled for reuse.
    Adopted,
}

impl Device {
    /// A stream of its own for the caller.
    pub fn stream(&self) -> Result<Stream> {
        self.lend_stream(Kind::Ordinary)
    }

    /// The program's own `cudaStream_t` or `hipStream_t`, so that work queued here runs in order with the program's.
    /// Null is the default stream. Calls on a [`Comm`](crate::Comm) use streams of their own:
    /// [`synchronize`](Stream::synchronize) first.
    ///
    /// # Safety
    /// The stream must be of this device, and outlive the result.
    pub unsafe fn adopt_stream(&self, stream: *mut c_void) -> Result<Stream> {
        // SAFETY: passed on to the caller.
        unsafe { self.driver().adopt_queue(stream as usize) }.map(|raw| self.stream_of(raw, Kind::Adopted))
    }

    /// Waits for the streams that other libraries have on the device.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.driver().synchronize()
    }

    fn stream_of(&self, raw: Box<dyn RawQueue>, kind: Kind) -> Stream {
        Stream { raw: Some(raw), kind, is_detached: false, launched: Vec::new(), device: self.clone() }
    }

    /// A high-priority stream for transfers, whose short kernels must not wait behind a long GEMM.
    pub(crate) fn urgent_stream(&self) -> Result<Stream> {
        self.lend_stream(Kind::Urgent)
    }

    /// A stream for work on host memory alone, which the host does whatever the device is.
    pub(crate) fn host_stream(&self) -> Result<Stream> {
        self.lend_stream(Kind::Host)
    }

    /// A stream for work that is all on the device, or all in host memory.
    pub(crate) fn stream_for(&self, region: Region<'_>) -> Result<Stream> {
        if region.on_device() { self.stream() } else { self.host_stream() }
    }

    fn lend_stream(&self, kind: Kind) -> Result<Stream> {
        let idle = self.0.queues.lock()[kind as usize].pop();
        let raw = match (idle, kind) {
            (Some(raw), _) => raw,
            (None, Kind::Host) => Box::new(HostQueue::new(&self.0.threads, false, |region| region)),
            (None, _) => self.driver().queue(matches!(kind, Kind::Urgent))?,
        };
        Ok(self.stream_of(raw, kind))
    }

    /// Refuses memory that was allocated for another device.
    #[inline]
    pub(crate) fn check_owns(&self, region: Region<'_>) -> Result<()> {
        ensure!(
            owner(region).is_none_or(|key| key == self.key()),
            "the buffer is on another device than {}",
            self.label()
        );
        Ok(())
    }

    /// As [`check_owns`](Self::check_owns), but allows the memory of peers that it has been given access to.
    pub(super) fn check_reaches(&self, region: Region<'_>) -> Result<()> {
        if owner(region).is_some_and(|key| self.0.reached.lock().get(&key) == Some(&Ok(()))) {
            Ok(())
        } else {
            self.check_owns(region)
        }
    }

    fn can_copy(&self, copies: &Copies<'_>) -> bool {
        copies.0.iter().all(|copy| self.check_reaches(copy.from).and(self.check_reaches(copy.to)).is_ok())
    }
}

/// The key of the device whose memory this is, if that is known.
fn owner(region: Region<'_>) -> Option<u64> {
    region.block.filter(|_| region.on_device()).map(|block| block.owner())
}

impl Stream {
    /// Lets `body` queue work, and returns once all of it has run, also on an error or a panic.
    /// The memory that the work uses stays borrowed until then.
    pub fn scope<'env, R>(&mut self, body: impl FnOnce(&mut Queue<'_, 'env>) -> Result<R>) -> Result<R> {
        let mut queue = self.queue();
        let result = body(&mut queue)?;
        queue.synchronize()?;
        Ok(result)
    }

    /// A queue that waits for its work when dropped. Leaking it would be unsound, so this is not public.
    pub(crate) fn queue<'env>(&mut self) -> Queue<'_, 'env> {
        Queue { stream: self, busy: false, env: PhantomData }
    }

    /// A queue that does not wait for its work. The stream does, when it is dropped.
    ///
    /// # Safety
    /// The memory that the work uses must stay valid and undisturbed until it has run.
    pub(crate) unsafe fn detached<'env>(&mut self) -> ManuallyDrop<Queue<'_, 'env>> {
        self.is_detached = true;
        ManuallyDrop::new(self.queue())
    }

    /// Queues a kernel, and returns before it has run. Dropping the stream waits for it.
    ///
    /// # Safety
    /// The arguments must be as many as the kernel's parameters, and of their types. The kernel must keep within
    /// the memory that it is given, and only read what is borrowed immutably. That memory must stay alive, and free of
    /// conflicting use outside this stream, until the kernel has run.
    pub unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        launch: Launch,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        if !self.launched.iter().any(|other| other.is(kernel)) {
            self.launched.push(kernel.clone());
        }
        self.is_detached = true;
        // SAFETY: passed on to the caller.
        unsafe { kernel.launch(&self.device.clone(), self.raw(), launch, arguments) }
    }

    /// Blocks until all its work has run.
    pub fn synchronize(&mut self) -> Result<()> {
        let outcome = self.raw().synchronize();
        self.launched.clear();
        outcome
    }

    /// Its `cudaStream_t` or `hipStream_t`, for other libraries. It is null on the CPU.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.as_ref().map_or(0, |raw| raw.handle()) as *mut c_void
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The queue, for work that nothing waits for. The library's own streams then wait when they are dropped, so that none
    /// is reused while it is blocked.
    pub(super) fn raw_detached(&mut self) -> &mut dyn RawQueue {
        self.is_detached |= !matches!(self.kind, Kind::Adopted);
        self.raw()
    }

    pub(super) fn raw(&mut self) -> &mut dyn RawQueue {
        self.raw.as_deref_mut().expect("a stream keeps its queue until it drops")
    }

    /// Does the host-to-host copies now, queues the rest, and empties the batch. Returns the
    /// number of launches, which is 0 if nothing is left to wait for.
    ///
    /// # Safety
    /// The memory must stay valid and undisturbed until the stream has passed this point.
    pub(crate) unsafe fn start_copies(&mut self, copies: &mut Copies<'_>) -> Result<usize> {
        debug_assert!(self.device.can_copy(copies));
        // SAFETY: passed on to the caller.
        unsafe { copies.run_on_host() };
        // SAFETY: passed on to the caller.
        let launches = if copies.is_empty() { Ok(0) } else { unsafe { self.raw().copy(&copies.0) } };
        copies.clear();
        launches
    }

    /// Queues a batch of copies that will be repeated. Returns the number of launches.
    ///
    /// # Safety
    /// As for [`start_copies`](Self::start_copies).
    pub(crate) unsafe fn replay(&mut self, copies: &Copies<'_>) -> Result<usize> {
        // SAFETY: passed on to the caller.
        unsafe { self.raw().replay(&copies.0) }
    }

    pub(crate) fn has_replayed(&mut self) -> Result<bool> {
        self.raw().has_replayed()
    }

    pub(crate) fn record(&mut self) -> Result<Event> {
        Ok(Event { raw: self.raw().record()?.into(), device: self.device.clone() })
    }

    /// As [`record`](Self::record), reusing `spare`: an event of this device that nothing waits for any more.
    pub(crate) fn record_reusing(&mut self, spare: Option<Event>) -> Result<Event> {
        let Some(mut event) = spare else { return self.record() };
        self.raw().record_again(&mut event.raw).map(|()| event)
    }

    pub(crate) fn is_idle(&mut self) -> Result<bool> {
        self.raw().is_idle()
    }

    /// The device pointer for device memory or pinned memory.
    pub(crate) fn seen_from_kernels(&self, region: Region<'_>) -> Result<usize> {
        self.raw.as_ref().map_or(Ok(region.address), |raw| raw.seen_from_kernels(region))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_detached {
            // A device that has failed has also stopped, and says so again at its next use.
            let _ = self.synchronize();
        }
        if let Some(raw) = self.raw.take().filter(|_| !matches!(self.kind, Kind::Adopted)) {
            self.device.0.queues.lock()[self.kind as usize].push(raw);
        }
    }
}

/// Puts work on a [`Stream`] inside [`Stream::scope`]. Its calls return before the work has run.
pub struct Queue<'stream, 'env> {
    stream: &'stream mut Stream,
    busy: bool,
    /// Invariant, so that memory which dies before the queue cannot be passed to it.
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Queue<'_, 'env> {
    /// Copies between any two of host and device memory. Both must hold as many elements.
    pub fn copy<T: Element>(
        &mut self,
        from: impl Into<View<'env, T>>,
        to: impl Into<ViewMut<'env, T>>,
    ) -> Result<()> {
        let (from, to) = (from.into(), to.into());
        ensure!(from.len() == to.len(), "cannot copy {} elements into {}", from.len(), to.len());
        self.stream.device.check_owns(from.region())?;
        self.stream.device.check_owns(to.region())?;
        self.copies(&Copies::one(from.region(), to.region()))
    }

    /// C = alpha op(A) op(B) + beta C on this device alone, for views of its memory that have been
    /// given their shapes with [`View::matrix`].
    pub fn gemm<T: Scalar>(
        &mut self,
        alpha: T,
        (a, op_a): (View<'env, T>, Op),
        (b, op_b): (View<'env, T>, Op),
        beta: T,
        c: ViewMut<'env, T>,
    ) -> Result<()> {
        let ([m, k], [inner, n]) = (op_a.shape(a.shape()), op_b.shape(b.shape()));
        let [rows, cols] = c.shape();
        ensure!([inner, rows, cols] == [k, m, n], "{m}x{k} times {inner}x{n} is not {rows}x{cols}");
        let device = &self.stream.device;
        for region in [a.region(), b.region(), c.region()] {
            ensure!(region.on_device() || device.is_cpu(), "a GPU multiplies only device memory");
            device.check_owns(region)?;
        }
        let element = T::TYPE.into();
        self.local_gemm(&LocalGemm {
            alpha: alpha.widen(),
            a: GemmInput { region: a.region(), element, op: op_a },
            b: GemmInput { region: b.region(), element, op: op_b },
            beta: beta.widen(),
            c: GemmOutput { region: c.region(), element },
            allows_tf32: false,
        })
    }

    /// Queues a kernel behind the work so far.
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    pub unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        launch: Launch,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        self.busy = true;
        // SAFETY: passed on to the caller.
        unsafe { self.stream.launch(kernel, launch, arguments) }
    }

    /// An event that completes when the work queued so far has run.
    pub fn record(&mut self) -> Result<Event> {
        self.stream.record()
    }

    /// Holds back work queued from now on until `event`, from any device of this back end, is complete.
    pub fn wait(&mut self, event: &Event) -> Result<()> {
        ensure!(
            event.device.info().backend == self.stream.device.info().backend,
            "the event is from another back end"
        );
        self.raw().wait(&*event.raw)
    }

    fn raw(&mut self) -> &mut dyn RawQueue {
        self.busy = true;
        self.stream.raw()
    }

    pub(crate) fn copies(&mut self, copies: &Copies<'env>) -> Result<()> {
        debug_assert!(self.stream.device.can_copy(copies));
        if !copies.is_empty() {
            // SAFETY: here and below, the memory lives for 'env and `drop` waits for the work.
            unsafe { self.raw().copy(&copies.0) }?;
        }
        Ok(())
    }

    pub(crate) fn zero(&mut self, region: Region<'env>) -> Result<()> {
        // SAFETY: see `copies`.
        if region.is_empty() { Ok(()) } else { unsafe { self.raw().zero(region) } }
    }

    pub(crate) fn gather(&mut self, gather: &Gather<'env>) -> Result<()> {
        // SAFETY: see `copies`.
        if gather.to.is_empty() { Ok(()) } else { unsafe { self.raw().gather(gather) } }
    }

    pub(crate) fn fold(&mut self, batch: &[Folding<'env>], fold: Fold) -> Result<()> {
        // SAFETY: see `copies`.
        if batch.is_empty() { Ok(()) } else { unsafe { self.raw().fold(batch, fold) } }
    }

    pub(crate) fn local_gemm(&mut self, gemm: &LocalGemm<'env>) -> Result<()> {
        let Mnk { m, n, k } = gemm.dimensions();
        let product = k > 0 && gemm.alpha != 0.0.into();
        if m == 0 || n == 0 || (!product && gemm.beta == 1.0.into()) {
            Ok(())
        } else if product {
            // SAFETY: see `copies`.
            unsafe { self.raw().gemm(gemm) }
        } else if gemm.beta == 0.0.into() {
            self.zero(gemm.c.region)
        } else {
            let GemmOutput { region, element } = gemm.c;
            let scalar =
                element.as_scalar().ok_or_else(|| error!(Internal, "no back end scales {element}"))?;
            // SAFETY: see `copies`.
            unsafe { self.raw().scale(region, scalar, gemm.beta) }
        }
    }

    /// See [`RawQueue::processors`].
    pub(crate) fn processors(&mut self) -> Result<usize> {
        self.stream.raw().processors()
    }

    /// Describes memory for a [`built_in`](Self::built_in) kernel. It must be the device's, or on a host stream the host's.
    pub(crate) fn rect(&self, region: Region<'env>) -> Result<DeviceRect> {
        let Region { rows, width, pitch, .. } = region;
        Ok(DeviceRect { address: self.stream.seen_from_kernels(region)?, rows, width, pitch })
    }

    /// # Safety
    /// The call's rectangles must come from [`rect`](Self::rect) of this queue, and it must keep within them.
    pub(crate) unsafe fn built_in(&mut self, call: impl BuiltIn) -> Result<()> {
        // SAFETY: see `copies`.
        unsafe { self.raw().built_in(Box::new(call)) }
    }

    /// Whether all queued work has run.
    pub(crate) fn is_idle(&mut self) -> Result<bool> {
        self.busy = self.busy && !self.stream.is_idle()?;
        Ok(!self.busy)
    }

    fn synchronize(&mut self) -> Result<()> {
        if std::mem::take(&mut self.busy) { self.stream.synchronize() } else { Ok(()) }
    }
}

impl Drop for Queue<'_, '_> {
    fn drop(&mut self) {
        // Only an error or a panic leaves work behind, and that is already on its way to the caller.
        let _ = self.synchronize();
    }
}

/// A point in a stream's work.
#[derive(Clone)]
pub struct Event {
    raw: Arc<dyn RawEvent>,
    device: Device,
}

impl Event {
    /// Whether the work before it has run.
    pub fn is_complete(&self) -> Result<bool> {
        self.raw.is_complete()
    }

    /// Blocks until the work before it has run.
    pub fn synchronize(&self) -> Result<()> {
        self.raw.synchronize()
    }
}

macro_rules! debug_as_device {
    ($($Type:ty: $name:literal, $($field:ident).+);*) => {$(
        impl fmt::Debug for $Type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple($name).field(&self.$($field).+).finish()
            }
        }
    )*};
}

debug_as_device!(Stream: "Stream", device; Event: "Event", device; Queue<'_, '_>: "Queue", stream.device);
