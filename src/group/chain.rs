//! Kernels and runs of prepared groups, in order on one stream.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::buffers::Buffers;
use super::chained::{Brand, Chained, CpuAccess};
use super::prepared::PreparedGroup;
use crate::device::{Argument, CapturedWork, Kernel, Launch, Stream, ViewMut};
use crate::element::{Element, Op, Scalar};
use crate::error::{Result, ensure};
use crate::memory::Place;
use crate::progress;

/// Puts kernels and runs of prepared groups on a stream, inside [`Stream::chain`]. Its calls return before their work has run.
///
/// A chain borrows buffers and groups until it ends, and hands out [`Chained`] handles in their place. Only its own work can
/// use those, so one buffer can go from a kernel to an exchange to another kernel.
///
/// ```no_run
/// use rankweave::{Comm, DeviceBuffer, PreparedGroup, Reduction};
///
/// let comm = Comm::init(&Default::default())?;
/// let mut ones = DeviceBuffer::from_slice(comm.device(), &[1.0; 100])?;
/// let mut sum = PreparedGroup::over(DeviceBuffer::<f64>::zeros(comm.device(), 200)?, |group, data| {
///     group.all_reduce(&comm, data, Reduction::Sum);
///     Ok(())
/// })?;
/// comm.device().stream()?.chain(|chain| {
///     let (ones, (sum, data)) = (chain.buffer(&mut ones)?, chain.group(&mut sum)?);
///     let step = chain.capture(|chain| {
///         chain.copy(ones, data.slice(..100))?;
///         chain.enqueue(sum)
///     })?;
///     (0..1000).try_for_each(|_| chain.replay(step))
/// })?;
/// # Ok::<(), rankweave::Error>(())
/// ```
pub struct Chain<'c, 'env: 'c> {
    stream: &'c mut Stream,
    groups: Vec<&'env mut dyn Enqueued>,
    graphs: Vec<CapturedWork>,
    /// Keeps the kernels of its graphs from being unloaded.
    captured_kernels: Vec<Kernel>,
    is_capturing: bool,
    /// The first panic of a closure on the stream.
    panic: Arc<Mutex<Option<Box<dyn Any + Send>>>>,
    brand: Brand<'c>,
}

/// A prepared group that a [`Chain`] has borrowed.
#[derive(Clone, Copy, Debug)]
pub struct ChainedGroup<'c>(usize, Brand<'c>);

/// Work that a [`Chain`] has captured: a CUDA or HIP graph, or a list of the same work on the CPU.
#[derive(Clone, Copy, Debug)]
pub struct Graph<'c>(usize, Brand<'c>);

trait Enqueued {
    unsafe fn enqueue(&mut self, stream: &mut Stream) -> Result<()>;

    fn wait(&mut self) -> Result<()>;
}

impl<B> Enqueued for PreparedGroup<'_, B> {
    unsafe fn enqueue(&mut self, stream: &mut Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { PreparedGroup::enqueue(self, stream) }
    }

    fn wait(&mut self) -> Result<()> {
        PreparedGroup::wait(self)
    }
}

impl Stream {
    /// Lets `body` queue work, and returns once all of it has run, also on an error or a panic. It fails if a run of a group has.
    pub fn chain<'env, R>(
        &mut self,
        body: impl for<'c> FnOnce(&mut Chain<'c, 'env>) -> Result<R>,
    ) -> Result<R> {
        let mut chain = Chain {
            stream: self,
            groups: Vec::new(),
            graphs: Vec::new(),
            captured_kernels: Vec::new(),
            is_capturing: false,
            panic: Arc::default(),
            brand: PhantomData,
        };
        let result = body(&mut chain)?;
        chain.wait().map(|()| result)
    }
}

// SAFETY, for every block in it: all memory is borrowed until the chain ends, which waits for the stream. The chain's work is
// all that can use it meanwhile, and runs in order.
impl<'c, 'env> Chain<'c, 'env> {
    /// Borrows a buffer until the chain ends.
    pub fn buffer<T: Element>(&mut self, buffer: impl Into<ViewMut<'env, T>>) -> Result<Chained<'c, T>> {
        unsafe { Chained::new(self.stream, buffer.into()) }
    }

    /// Borrows a group until the chain ends. The second result is its buffers, with a [`Chained`] in place of each.
    pub fn group<B: Buffers>(
        &mut self,
        group: &'env mut PreparedGroup<'_, B>,
    ) -> Result<(ChainedGroup<'c>, B::Chained<'c>)> {
        let buffers = unsafe { group.idle_buffers()?.chained(self.stream) }?;
        self.groups.push(group);
        Ok((ChainedGroup(self.groups.len() - 1, PhantomData), buffers))
    }

    /// Queues one run of a group. [`PreparedGroup::enqueue`] has the rules.
    pub fn enqueue(&mut self, group: ChainedGroup<'c>) -> Result<()> {
        unsafe { self.groups[group.0].enqueue(self.stream) }
    }

    /// Queues a copy between buffers that hold as many elements, and do not overlap. On a GPU, host memory must be pinned.
    pub fn copy<T: Element>(&mut self, from: Chained<'c, T>, to: Chained<'c, T>) -> Result<()> {
        let (source, target) = (from.view.region(), to.view.region());
        ensure!(!source.overlaps(&target), "a copy cannot overlap its source");
        // The driver may read pageable memory before the stream has come to the copy.
        let is_pageable = !from.is_empty() && [source.place(), target.place()].contains(&Place::Host);
        ensure!(
            !(is_pageable && self.stream.device().info().backend.is_gpu()),
            "a GPU's chain copies only device memory and pinned memory"
        );
        unsafe { self.stream.detached() }.copy(from.view, ViewMut::of(target))
    }

    /// Queues C = alpha op(A) op(B) + beta C on this device alone, as [`Queue::gemm`](crate::Queue::gemm) does.
    pub fn gemm<T: Scalar>(
        &mut self,
        alpha: T,
        (a, op_a): (Chained<'c, T>, Op),
        (b, op_b): (Chained<'c, T>, Op),
        beta: T,
        c: Chained<'c, T>,
    ) -> Result<()> {
        let result = c.view.region();
        ensure!(![a, b].iter().any(|operand| operand.view.region().overlaps(&result)), "C overlaps A or B");
        unsafe { self.stream.detached() }.gemm(
            alpha,
            (a.view, op_a),
            (b.view, op_b),
            beta,
            ViewMut::of(result),
        )
    }

    /// Queues a kernel.
    ///
    /// # Safety
    /// The arguments must be as many as the kernel's parameters, and of their types. The kernel must keep within the memory
    /// that it is given. Memory that is not [`Chained`] is as for [`Stream::launch`].
    pub unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        launch: Launch,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        self.captured_kernels.extend(self.is_capturing.then(|| kernel.clone()));
        unsafe { self.stream.launch(kernel, launch, arguments) }
    }

    /// Queues a closure, which is to the CPU back end what a kernel is to a GPU. On a GPU it is
    /// [`Unavailable`](crate::ErrorKind::Unavailable). If it panics, so does the chain's next wait.
    pub fn run_on_cpu(&mut self, mut kernel: impl FnMut(&CpuAccess<'c>) + Send + 'c) -> Result<()> {
        type Work<'w> = Box<dyn FnMut() + Send + 'w>;
        let panic = self.panic.clone();
        let work: Work<'c> = Box::new(move || {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| kernel(&CpuAccess::new()))) {
                panic.lock().get_or_insert(payload);
            }
        });
        // Only the lifetime changes. It is dropped when it has run, or with its graph.
        self.stream.run_on_host(unsafe { std::mem::transmute::<Work<'c>, Work<'static>>(work) })
    }

    /// Records the work that `body` queues, and runs none of it.
    pub fn capture(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<Graph<'c>> {
        ensure!(!self.is_capturing, "the chain is capturing already");
        self.stream.begin_capture()?;
        self.is_capturing = true;
        let recorded = body(self);
        self.is_capturing = false;
        let graph = self.stream.end_capture();
        self.graphs.push(recorded.and(graph)?);
        Ok(Graph(self.graphs.len() - 1, PhantomData))
    }

    /// Queues all the work of a graph, with one call of the driver.
    pub fn replay(&mut self, graph: Graph<'c>) -> Result<()> {
        ensure!(!self.is_capturing, "a graph cannot be replayed during a capture");
        unsafe { self.stream.launch_graph(&self.graphs[graph.0]) }
    }

    /// Returns when the work so far has run. It fails if a run of a group has.
    pub fn wait(&mut self) -> Result<()> {
        ensure!(!self.is_capturing, "a chain cannot wait during a capture");
        let drained = self.drain();
        if let Some(payload) = self.panic.lock().take() {
            resume_unwind(payload);
        }
        self.groups.iter_mut().map(|group| group.wait()).fold(Ok(()), Result::and).and(drained)
    }

    /// As [`wait`](Self::wait), and then reads a buffer.
    pub fn to_vec<T: Element>(&mut self, buffer: Chained<'c, T>) -> Result<Vec<T>> {
        self.wait()?;
        let mut values = vec![T::zeroed(); buffer.len()];
        self.stream.scope(|queue| queue.copy(buffer.view, &mut values)).map(|()| values)
    }

    /// Waits for the stream, and serves this rank's peers meanwhile.
    fn drain(&mut self) -> Result<()> {
        let ended = progress::block_on(progress::until_true(|| self.stream.is_idle()));
        ended.and(self.stream.synchronize())
    }
}

impl Drop for Chain<'_, '_> {
    fn drop(&mut self) {
        // Only an error or a panic leaves work behind, and that is already on its way to the caller.
        if self.is_capturing {
            drop(self.stream.end_capture());
        }
        drop(self.drain());
    }
}

impl fmt::Debug for Chain<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain").field("stream", &self.stream).finish_non_exhaustive()
    }
}
