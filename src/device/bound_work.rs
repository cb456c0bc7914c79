//! Work that is bound to its memory once. Queuing it then allocates nothing, so a graph can capture it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Device;
use super::allocation::Allocation;
use super::backend::{Folding, RawGraph};
use super::built_in::{BoundKernel, BuiltIn, Function};
use super::cpu::fold_on_host;
use super::launch::Launch;
use super::signal::Signal;
use super::stream::Stream;
use super::tables::{FoldTable, Piece, THREADS, piece_size};
use crate::element::Fold;
use crate::error::{Result, error};
use crate::memory::{Place, RectCopy, Region, Space, copy_on_host};

/// Makes [`BoundKernel`]s, and owns the memory that it allocates for them.
pub(crate) struct Binder {
    pub memory: Vec<Allocation>,
    device: Device,
}

impl Binder {
    pub fn new(device: &Device) -> Self {
        Self { memory: Vec::new(), device: device.clone() }
    }

    /// Whether the device's kernels can use this memory.
    pub fn reaches(&self, region: &Region<'_>) -> bool {
        let is_like_pinned = region.block().is_some() && !self.device.info().backend.is_gpu();
        region.place() != Place::Host || self.device.is_cpu() || is_like_pinned
    }

    /// Where kernels see memory that they reach.
    pub fn address(&self, region: Region<'_>) -> Result<usize> {
        self.device.stream()?.seen_from_kernels(region)
    }

    /// Memory that kernels reach, and that is not cleared. The result must not be used after `memory` has been dropped.
    pub fn allocate(&mut self, space: Space, len: usize) -> Result<Region<'static>> {
        self.keep(Allocation::new(&self.device, space, len)?)
    }

    /// The address of a copy of `table` in device memory.
    pub fn upload<T: bytemuck::Pod>(&mut self, table: &[T]) -> Result<usize> {
        let copy = self.keep(Allocation::copy_of(&self.device, Region::of(bytemuck::cast_slice(table)))?)?;
        self.address(copy)
    }

    fn keep(&mut self, allocation: Allocation) -> Result<Region<'static>> {
        // SAFETY: whoever has the kernels keeps `memory` for as long.
        let region = unsafe { allocation.region().unbound() };
        self.memory.push(allocation);
        if region.is_empty() || self.reaches(&region) {
            Ok(region)
        } else {
            Err(error!(Unavailable, "host memory cannot be pinned"))
        }
    }

    pub fn bind(&self, call: impl BuiltIn + Sync) -> Result<BoundKernel> {
        let function = self.device.driver().function(call.function())?;
        Ok(BoundKernel { function, launch: call.launch(), parameter: call.parameter(), call: Arc::new(call) })
    }

    /// The same memory as kernels see it, with no tie to its allocation.
    fn as_seen(&self, region: Region<'_>) -> Result<Region<'static>> {
        // SAFETY: whoever launches a kernel keeps its memory.
        Ok(unsafe { Region::new(self.address(region)?, region.geometry(), Place::Host) })
    }

    /// One launch for `copies`, of which there is at least one. It does nothing unless the word at `guard` is 0.
    pub fn copies(&mut self, copies: &[RectCopy<'_>], guard: usize) -> Result<BoundKernel> {
        let as_seen =
            |copy: &RectCopy<'_>| Ok(RectCopy { from: self.as_seen(copy.from)?, to: self.as_seen(copy.to)? });
        let copies = copies.iter().map(as_seen).collect::<Result<Vec<_>>>()?;
        let (size, mut pieces) = (piece_size(&copies), Vec::new());
        copies.iter().for_each(|copy| Piece::cut(copy, size, &mut pieces));
        let (table, verdict) = (self.upload(&pieces)?, self.upload(&[0u32; 3])?);
        self.bind(GuardedCopy { table, verdict, pieces: pieces.len(), guard, copies })
    }

    /// The launches for a batch of foldings, in order.
    pub fn folds(&mut self, batch: &[Folding<'_>], fold: Fold) -> Result<Vec<BoundKernel>> {
        let as_seen = |Folding { to, terms }: &Folding<'_>| {
            let terms = terms.iter().map(|&term| self.as_seen(term)).collect::<Result<_>>()?;
            Ok(Folding { to: self.as_seen(*to)?, terms })
        };
        let (mut batch, mut launches) = (batch.iter().map(as_seen).collect::<Result<Vec<_>>>()?, Vec::new());
        while !batch.is_empty() {
            let FoldTable { words, blocks, rest } = FoldTable::new(&batch);
            batch.iter_mut().for_each(|folding| folding.terms.truncate(FoldTable::MOST_TERMS));
            let table = self.upload(&words)?;
            launches.push(self.bind(BoundFold {
                table,
                blocks,
                fold,
                batch: std::mem::replace(&mut batch, rest),
            })?);
        }
        Ok(launches)
    }
}

struct GuardedCopy {
    table: usize,
    /// The address of the kernel's `Verdict`.
    verdict: usize,
    pieces: usize,
    guard: usize,
    copies: Vec<RectCopy<'static>>,
}

impl BuiltIn for GuardedCopy {
    fn function(&self) -> Function {
        Function::standing("guarded_copy")
    }

    fn launch(&self) -> Launch {
        Launch::new([self.pieces as u32, 1, 1], [THREADS, 1, 1])
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&[self.table, self.verdict, self.guard]).into()
    }

    unsafe fn run_on_host(&self) {
        // SAFETY, for both blocks: passed on to the caller.
        let guard = unsafe { &*(self.guard as *const AtomicU64) };
        for copy in self.copies.iter().take_while(|_| guard.load(Ordering::Acquire) == 0) {
            unsafe { copy_on_host(copy) };
        }
    }
}

struct BoundFold {
    table: usize,
    blocks: usize,
    fold: Fold,
    batch: Vec<Folding<'static>>,
}

impl BuiltIn for BoundFold {
    fn function(&self) -> Function {
        Function::standing("bound_fold")
    }

    fn launch(&self) -> Launch {
        Launch::new([self.blocks as u32, 1, 1], [THREADS, 1, 1])
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&[self.table, self.fold.operand as usize, self.fold.reduction as usize]).into()
    }

    unsafe fn run_on_host(&self) {
        // SAFETY: passed on to the caller.
        self.batch.iter().for_each(|sum| unsafe { fold_on_host(sum.to, &sum.terms, self.fold) });
    }
}

/// What a stream has captured.
pub(crate) struct CapturedWork(Box<dyn RawGraph>);

/// # Safety
/// For each unsafe method: the memory that the work uses must stay valid, and free of conflicting use outside this
/// stream, whenever the work runs.
impl Stream {
    pub(crate) unsafe fn launch_bound(&mut self, kernel: &BoundKernel) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.raw_detached().launch_bound(kernel) }
    }

    pub(crate) unsafe fn signal(&mut self, signals: &[Signal]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.raw_detached().signal(signals) }
    }

    /// Queues host code in place of a kernel. A GPU refuses.
    pub(crate) fn run_on_host(&mut self, work: impl FnMut() + Send + 'static) -> Result<()> {
        self.raw_detached().run_on_host(Box::new(work))
    }

    pub(crate) fn is_capturing(&mut self) -> Result<bool> {
        self.raw().is_capturing()
    }

    pub(crate) fn begin_capture(&mut self) -> Result<()> {
        self.raw().begin_capture()
    }

    pub(crate) fn end_capture(&mut self) -> Result<CapturedWork> {
        self.raw().end_capture().map(CapturedWork)
    }

    /// The work must have been captured on this stream.
    pub(crate) unsafe fn launch_graph(&mut self, work: &CapturedWork) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.raw_detached().launch_graph(&*work.0) }
    }
}

impl Device {
    /// Calls `body`, which may allocate and may wait for the library's streams, even if the program is capturing its own.
    pub(crate) fn despite_captures(&self, mut body: impl FnMut() -> Result<()>) -> Result<()> {
        self.driver().despite_captures(&mut body)
    }
}
