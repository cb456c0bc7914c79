//! What a back end provides. Everything above `device` is written against these traits.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use num_complex::Complex64;

use super::built_in::{BoundKernel, BuiltIn, Function};
use super::launch::Launch;
use super::signal::Signal;
use crate::element::{ElementType, Fold, Op, ScalarType};
use crate::error::{Result, ensure, error};
use crate::layout::Mnk;
use crate::memory::{Export, Foreign, Handle, Memory, PeerArena, RectCopy, Region};

/// The ways in which a program allocates memory, by CUDA's names.
#[cfg(feature = "testing")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForeignKind {
    /// Device memory that peers can map.
    Malloc,
    /// Device memory that peers cannot map.
    MallocAsync,
    /// Pinned memory.
    MallocHost,
    /// Host memory that is pinned afterwards.
    HostRegister,
}

pub(crate) trait Driver: Send + Sync {
    /// Free bytes of device memory.
    fn free_memory(&self) -> Result<usize>;

    /// Waits for the streams that other libraries have on the device. Only a GPU has such.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Allocates pinned host memory, which peers can map.
    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Maps `bytes` of device memory that the owner of `arena` exported.
    fn import(&self, handle: &Handle, bytes: usize, arena: &PeerArena) -> Result<Box<dyn Memory>>;

    /// Creates a stream. An urgent one has high priority.
    fn queue(&self, urgent: bool) -> Result<Box<dyn RawQueue>>;

    /// Makes the device current on this thread, for libraries that are handed its pointers.
    fn bind(&self) -> Result<()> {
        Ok(())
    }

    /// The device memory or pinned memory at an address that this library did not allocate. `None` for pageable memory,
    /// and for memory that has been freed. An address in another GPU's memory is an error.
    fn identify(&self, _address: usize) -> Result<Option<Foreign>> {
        Ok(None)
    }

    /// Describes for peers the whole of the foreign device allocation around `address`. `None` if they cannot map it.
    fn export_foreign(&self, _address: usize) -> Option<Export> {
        None
    }

    /// Allocates as a program would.
    #[cfg(feature = "testing")]
    fn allocate_foreign(&self, _kind: ForeignKind, bytes: usize) -> Result<Box<dyn Memory>> {
        self.allocate(bytes)
    }

    /// A queue on the program's own stream.
    ///
    /// # Safety
    /// The stream must be of this device, and outlive the queue.
    unsafe fn adopt_queue(&self, stream: usize) -> Result<Box<dyn RawQueue>> {
        ensure!(stream == 0, "only a GPU has streams of the program's own");
        self.queue(false)
    }

    /// Lets streams and kernels use host memory, at the result's address. `None` if they run on the host.
    ///
    /// # Safety
    /// The memory must stay mapped for as long as the result lives.
    unsafe fn pin(&self, _address: usize, _len: usize) -> Result<Option<Box<dyn Memory>>> {
        Ok(None)
    }

    /// The handle of a built-in function, which is compiled if need be. It is 0 where kernels run on the host.
    fn function(&self, _function: Function) -> Result<usize> {
        Ok(0)
    }

    /// Calls `body`, which may allocate and may wait for the library's streams, even if the program is capturing its own.
    fn despite_captures(&self, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        body()
    }

    /// Whether peer access to the device with this ordinal is possible.
    fn can_reach(&self, _peer: usize) -> Result<bool> {
        Ok(false)
    }

    /// Enables peer access to the device with this ordinal.
    fn reach(&self, _peer: usize) -> Result<()> {
        Ok(())
    }

    fn compile(&self, _source: &str, _name: &str, _options: &[&str]) -> Result<Box<dyn RawKernel>> {
        Err(error!(Unavailable, "kernels are compiled only for the cuda and hip back ends"))
    }
}

/// A compiled function, unloaded on drop.
pub(crate) trait RawKernel: Send + Sync {
    fn handle(&self) -> usize;
}

/// Captured work, which a queue of the same device can run any number of times.
pub(crate) trait RawGraph: Any + Send {}

/// Work for a queue that runs on the host. It may be captured, and so run more than once.
pub(crate) type HostWork = Box<dyn FnMut() + Send>;

/// An in-order queue of work.
///
/// # Safety
/// The unsafe methods return before their work has run. Every region passed must stay valid, and
/// free of conflicting access, until the queue has passed that work.
pub(crate) trait RawQueue: Send {
    /// Runs a batch of copies that do not depend on each other. Returns the launches it took.
    unsafe fn copy(&mut self, copies: &[RectCopy<'_>]) -> Result<usize>;

    /// As [`copy`](Self::copy), for a batch that is likely to be repeated, so that the back end may cache its setup.
    unsafe fn replay(&mut self, copies: &[RectCopy<'_>]) -> Result<usize> {
        // SAFETY: passed on to the caller.
        unsafe { self.copy(copies) }
    }

    /// As [`is_idle`](Self::is_idle), when the latest work is a [`replay`](Self::replay).
    fn has_replayed(&mut self) -> Result<bool> {
        self.is_idle()
    }

    unsafe fn zero(&mut self, region: Region<'_>) -> Result<()>;

    unsafe fn gather(&mut self, gather: &Gather<'_>) -> Result<()>;

    unsafe fn scale(&mut self, region: Region<'_>, scalar: ScalarType, by: Complex64) -> Result<()>;

    /// Runs a batch of foldings that do not depend on each other.
    unsafe fn fold(&mut self, batch: &[Folding<'_>], fold: Fold) -> Result<()>;

    /// Queues a GEMM. The caller ensures that no dimension is zero, and that alpha is not.
    unsafe fn gemm(&mut self, gemm: &LocalGemm<'_>) -> Result<()>;

    unsafe fn built_in(&mut self, call: Box<dyn BuiltIn>) -> Result<()>;

    /// `arguments` point at values of the kernel's parameter types.
    unsafe fn launch(
        &mut self,
        _kernel: &dyn RawKernel,
        _launch: &Launch,
        _arguments: &mut [*const c_void],
    ) -> Result<()> {
        unreachable!("a device that compiles kernels also launches them")
    }

    unsafe fn launch_bound(&mut self, kernel: &BoundKernel) -> Result<()>;

    /// From then on, the work so far runs without anybody waiting for it.
    unsafe fn signal(&mut self, signals: &[Signal]) -> Result<()>;

    /// Queues host code in place of a kernel.
    fn run_on_host(&mut self, _work: HostWork) -> Result<()> {
        Err(error!(Unavailable, "the streams of a GPU run kernels, and no host code"))
    }

    /// Whether the work is being recorded in a graph, by the program or by the library.
    fn is_capturing(&self) -> Result<bool>;

    /// Until [`end_capture`](Self::end_capture), copies, GEMMs, launches and signals are recorded and not run.
    fn begin_capture(&mut self) -> Result<()>;

    fn end_capture(&mut self) -> Result<Box<dyn RawGraph>>;

    unsafe fn launch_graph(&mut self, graph: &dyn RawGraph) -> Result<()>;

    /// The multiprocessors of a GPU, which a kernel that stays on them needs a block each for.
    fn processors(&self) -> Result<usize> {
        Ok(1)
    }

    /// The device pointer for device memory or mapped pinned memory.
    fn seen_from_kernels(&self, region: Region<'_>) -> Result<usize>;

    fn record(&mut self) -> Result<Box<dyn RawEvent>>;

    /// Records an existing event again, at this point of the queue. Nothing may be waiting for it.
    fn record_again(&mut self, event: &mut Arc<dyn RawEvent>) -> Result<()> {
        self.record().map(|new| *event = new.into())
    }

    /// Makes later work wait for the event, which may be from any device of this back end.
    fn wait(&mut self, event: &dyn RawEvent) -> Result<()>;

    fn is_idle(&mut self) -> Result<bool>;

    fn synchronize(&mut self) -> Result<()>;

    /// The vendor's stream handle, or 0 where there is none.
    fn handle(&self) -> usize {
        0
    }
}

pub(crate) trait RawEvent: Any + Send + Sync {
    fn is_complete(&self) -> Result<bool>;

    fn synchronize(&self) -> Result<()>;
}

/// An indexed copy: `to[i][j] = from[rows[i]][cols[j]]`, or with `is_transposing` `to[j][i]`, for elements of `size`
/// bytes. A missing list is the identity. The lists are regions of `u64`, and every entry is in range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gather<'a> {
    pub from: Region<'a>,
    pub to: Region<'a>,
    pub rows: Option<Region<'a>>,
    pub cols: Option<Region<'a>>,
    pub size: usize,
    pub is_transposing: bool,
}

/// An elementwise reduction. It combines `terms` from left to right into `to`, which may be the first of them. All are
/// contiguous, of one length that is not 0, and in the memory of the queue's device.
#[derive(Clone, Debug)]
pub(crate) struct Folding<'a> {
    pub to: Region<'a>,
    pub terms: Vec<Region<'a>>,
}

/// C = alpha op(A) op(B) + beta C on row-major matrices in device memory. When beta is zero, C is
/// not read. The products are summed in the type of C. A and B are of that type too, or else of f16 or bf16 for f32, or of
/// i8 for i32. For i8, alpha is 1 and beta 0, both operands run along k in memory, and all sizes are multiples of 4.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalGemm<'a> {
    pub alpha: Complex64,
    pub a: GemmInput<'a>,
    pub b: GemmInput<'a>,
    pub beta: Complex64,
    pub c: GemmOutput<'a>,
    /// Whether the back end may round f32 operands to TF32.
    pub allows_tf32: bool,
}

/// A or B of a [`LocalGemm`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct GemmInput<'a> {
    /// The matrix as it is stored, before `op`.
    pub region: Region<'a>,
    pub element: ElementType,
    pub op: Op,
}

/// C of a [`LocalGemm`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct GemmOutput<'a> {
    pub region: Region<'a>,
    pub element: ElementType,
}

impl LocalGemm<'_> {
    pub fn dimensions(&self) -> Mnk {
        let [m, n] = self.c.shape();
        let [rows, k] = self.a.shape();
        assert!(rows == m && self.b.shape() == [k, n], "tiles do not conform");
        Mnk { m, n, k }
    }

    /// The type of A and B, if the three types go together.
    pub fn operand_type(&self) -> Result<ElementType> {
        use ElementType::{Bf16, F16, F32, I8, I32};
        let (a, b, c) = (self.a.element, self.b.element, self.c.element);
        let is_known = a == c && c.as_scalar().is_some() || matches!((a, c), (F16 | Bf16, F32) | (I8, I32));
        if a == b && is_known {
            Ok(a)
        } else {
            Err(error!(Internal, "there is no GEMM of {a} and {b} into {c}"))
        }
    }
}

impl GemmInput<'_> {
    /// The rows and columns after `op`.
    fn shape(&self) -> [usize; 2] {
        self.op.shape([self.region.rows, self.region.width / self.element.size()])
    }

    /// These rows and columns of the matrix after `op`.
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let stored = if self.op == Op::N { [rows, cols] } else { [cols, rows] };
        Self { region: self.region.cells(stored, self.element.size()), ..self }
    }
}

impl GemmOutput<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.region.rows, self.region.width / self.element.size()]
    }

    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { region: self.region.cells([rows, cols], self.element.size()), ..self }
    }
}
