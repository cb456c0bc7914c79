//! What a GPU vendor provides: single calls of its runtime, with no policy of their own.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::Arc;

use num_complex::Complex64;

use super::compiler::Compiler;
use crate::device::backend::LocalGemm;
use crate::device::info::DeviceInfo;
use crate::device::launch::Launch;
use crate::device::signal::Signal;
use crate::element::{ElementType, Op, Scalar, with_scalar};
use crate::error::Result;
use crate::layout::Mnk;
use crate::memory::{Foreign, Handle, RectCopy, Region};

pub(in crate::device) trait Vendor: Sync {
    /// The GPUs that the runtime shows, of which there is at least one.
    fn list(&self) -> Result<Vec<DeviceInfo>>;

    /// The GPU that the program has made current on this thread, if the runtime can tell that it has chosen one.
    fn current(&self) -> Option<usize>;

    fn context(&self, ordinal: usize) -> Result<Arc<dyn Context>>;

    /// The name and the version of the runtime and of the BLAS, or why each is missing.
    fn libraries(&self) -> [(&'static str, Result<String>); 2];

    /// The run-time compiler's name, and the compiler or why it is missing.
    fn compiler(&self) -> (&'static str, Result<&'static Compiler>);
}

/// The capture mode in which a thread may allocate memory, and wait for streams that are not being captured.
pub(super) const RELAXED_CAPTURE: u32 = 2;

/// What a handle stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::device) enum Kind {
    Memory,
    Import,
    Registration,
    Table,
    Stream,
    Event,
    Module,
    /// An executable graph.
    Graph,
}

/// The attributes of a pointer.
pub(in crate::device) struct Pointer {
    pub allocation: Foreign,
    /// For device memory, the GPU that has it.
    pub ordinal: usize,
    /// False if it is of a kind that has no IPC handle.
    pub may_be_exported: bool,
}

/// One GPU. Handles and addresses are integers. Every call but `bind` needs it to be current on the thread.
///
/// # Safety
/// The unsafe methods need live handles of this GPU, and memory that stays valid until their work has run.
pub(in crate::device) trait Context: Send + Sync {
    fn bind(&self) -> Result<()>;

    fn free_memory(&self) -> Result<usize>;

    /// Waits for all its streams.
    fn synchronize(&self) -> Result<()>;

    /// Its multiprocessors. Only kernels for NVIDIA's GPUs ask.
    fn processors(&self) -> Result<usize> {
        Ok(1)
    }

    /// Lets a function be launched with this much dynamic shared memory. HIP needs no leave.
    unsafe fn allow_shared_memory(&self, _function: usize, _bytes: u32) -> Result<()> {
        Ok(())
    }

    fn can_reach(&self, peer: usize) -> Result<bool>;

    /// Enables peer access to the GPU with the ordinal `peer`, unless it is enabled already.
    fn reach(&self, peer: usize) -> Result<()>;

    /// What lies at any address. `None` unless it is device memory, or pinned memory that this GPU's kernels can reach.
    fn identify(&self, address: usize) -> Result<Option<Pointer>>;

    /// The addresses of the device allocation around `address`.
    fn address_range(&self, address: usize) -> Result<Range<usize>>;

    fn allocate(&self, len: usize) -> Result<usize>;

    /// Allocates from the stream-ordered allocator, and waits for that. The result is a [`Kind::Memory`].
    #[cfg(feature = "testing")]
    fn allocate_in_stream_order(&self, len: usize) -> Result<usize>;

    /// Allocates mapped, coherent pinned memory, which has the same address on the host and in kernels.
    fn allocate_table(&self, len: usize) -> Result<usize>;

    /// Pins host memory for all GPUs.
    unsafe fn register(&self, address: usize, len: usize) -> Result<()>;

    /// The device pointer for registered host memory.
    fn seen_from_kernels(&self, address: usize) -> Result<usize>;

    unsafe fn export(&self, address: usize) -> Result<Handle>;

    fn import(&self, handle: &Handle) -> Result<usize>;

    fn stream(&self, is_urgent: bool) -> Result<usize>;

    fn event(&self) -> Result<usize>;

    unsafe fn module(&self, code: &[u8]) -> Result<usize>;

    unsafe fn function(&self, module: usize, name: &CStr) -> Result<usize>;

    unsafe fn destroy(&self, kind: Kind, handle: usize) -> Result<()>;

    /// An asynchronous copy. A source in pageable memory has been read by the time that it returns.
    unsafe fn copy(&self, stream: usize, from: usize, to: usize, len: usize) -> Result<()>;

    unsafe fn copy_rows(&self, stream: usize, copy: &RectCopy<'_>) -> Result<()>;

    unsafe fn zero(&self, stream: usize, region: Region<'_>) -> Result<()>;

    /// `arguments` point at values of the kernel's parameter types.
    unsafe fn launch(
        &self,
        stream: usize,
        function: usize,
        launch: &Launch,
        arguments: &mut [*const c_void],
    ) -> Result<()>;

    unsafe fn record(&self, stream: usize, event: usize) -> Result<()>;

    unsafe fn wait(&self, stream: usize, event: usize) -> Result<()>;

    /// Queues stream memory operations. `None` if the vendor has none for shared host memory, so that a kernel must do.
    unsafe fn signal(&self, _stream: usize, _signals: &[Signal]) -> Option<Result<()>> {
        None
    }

    unsafe fn is_capturing(&self, stream: usize) -> Result<bool>;

    /// Begins a capture in the relaxed mode, which forbids no call to any thread.
    unsafe fn begin_capture(&self, stream: usize) -> Result<()>;

    /// The result is a [`Kind::Graph`].
    unsafe fn end_capture(&self, stream: usize) -> Result<usize>;

    unsafe fn launch_graph(&self, stream: usize, graph: usize) -> Result<()>;

    /// Sets what this thread may call during a capture, and returns the mode that it had. CUDA and HIP number them alike.
    fn exchange_capture_mode(&self, mode: u32) -> Result<u32>;

    /// Whether the work of a stream, or that before an event, has run. With `blocks` it waits for that.
    unsafe fn has_run(&self, kind: Kind, handle: usize, blocks: bool) -> Result<bool>;

    /// Creates a BLAS handle on the stream, which must outlive it.
    unsafe fn blas(&self, stream: usize) -> Result<Box<dyn Blas>>;
}

/// A BLAS handle on one stream, in which f32 has full precision. Its GPU must be current, also when it is dropped.
pub(in crate::device) trait Blas: Send {
    /// # Safety
    /// As for [`RawQueue::gemm`](crate::device::backend::RawQueue::gemm).
    unsafe fn gemm(&self, gemm: &LocalGemm<'_>) -> Result<()>;
}

/// A handle that is destroyed on drop, unless it is the program's.
pub(super) struct Owned {
    pub handle: usize,
    kind: Kind,
    is_borrowed: bool,
    pub context: Arc<dyn Context>,
}

impl Owned {
    pub fn new(
        context: &Arc<dyn Context>,
        kind: Kind,
        make: impl FnOnce(&dyn Context) -> Result<usize>,
    ) -> Result<Self> {
        context.bind()?;
        make(&**context).map(|handle| Self { handle, kind, is_borrowed: false, context: context.clone() })
    }

    pub fn borrowed(context: &Arc<dyn Context>, kind: Kind, handle: usize) -> Self {
        Self { handle, kind, is_borrowed: true, context: context.clone() }
    }

    /// Makes the handle's GPU current, and returns its context.
    pub fn bound(&self) -> Result<&dyn Context> {
        self.context.bind().map(|()| &*self.context)
    }

    /// See [`Context::has_run`].
    pub fn has_run(&self, blocks: bool) -> Result<bool> {
        // SAFETY: the handle is alive.
        unsafe { self.bound()?.has_run(self.kind, self.handle, blocks) }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this undoes the call that made the handle. After a fatal error nothing is left to destroy.
        if !self.is_borrowed
            && let Err(error) =
                self.bound().and_then(|context| unsafe { context.destroy(self.kind, self.handle) })
        {
            log::debug!("{error}");
        }
    }
}

/// The arguments of a GEMM as a column-major BLAS takes them, and under its names. That sees each matrix transposed,
/// and so computes C' = op(B)' op(A)': its A is our B, and its m is our n.
pub(super) struct ColumnMajor {
    /// The type of A and B.
    pub operand: ElementType,
    /// The type of C and of the factors.
    pub result: ElementType,
    pub op_a: Op,
    pub op_b: Op,
    pub sizes: Mnk,
    /// It and `beta` start with the bytes of a `result`. They are `u128` as complex types are aligned to their
    /// whole size.
    pub alpha: u128,
    pub a: BlasMatrix,
    pub b: BlasMatrix,
    pub beta: u128,
    pub c: BlasMatrix,
}

pub(super) struct BlasMatrix {
    pub address: usize,
    /// The leading dimension, in elements.
    pub lead: usize,
}

impl ColumnMajor {
    pub fn of(gemm: &LocalGemm<'_>) -> Result<Self> {
        let (operand, result) = (gemm.operand_type()?, gemm.c.element);
        let Mnk { m, n, k } = gemm.dimensions();
        let factor = |value: Complex64| {
            let mut factor = 0u128;
            let bytes = &mut bytemuck::bytes_of_mut(&mut factor)[..result.size()];
            match result.as_scalar() {
                Some(scalar) => {
                    with_scalar!(scalar, T => bytes.copy_from_slice(bytemuck::bytes_of(&T::narrow(value))))
                }
                None => bytes.copy_from_slice(&(value.re as i32).to_ne_bytes()),
            }
            factor
        };
        let matrix = |region: Region<'_>, element: ElementType| BlasMatrix {
            address: region.address,
            lead: region.pitch.max(region.width) / element.size(),
        };
        Ok(Self {
            operand,
            result,
            op_a: gemm.b.op,
            op_b: gemm.a.op,
            sizes: Mnk { m: n, n: m, k },
            alpha: factor(gemm.alpha),
            a: matrix(gemm.b.region, operand),
            b: matrix(gemm.a.region, operand),
            beta: factor(gemm.beta),
            c: matrix(gemm.c.region, result),
        })
    }
}

/// The value that `call` writes through its argument.
pub(super) fn filled<T: bytemuck::Zeroable>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::zeroed();
    call(&raw mut value).map(|()| value)
}

/// The text that `call` writes into a buffer of the given length.
pub(super) fn written(call: impl FnOnce(*mut std::ffi::c_char, i32) -> Result<()>) -> Result<String> {
    let text = filled::<[u8; 256]>(|text| call(text.cast(), 255))?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into())
}
