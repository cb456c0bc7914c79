//! Streams and events.

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use num_complex::Complex64;
use smallvec::SmallVec;

use super::graph::GpuGraph;
use super::kernels::Kernels;
use super::memory::Table;
use super::replay::Replay;
use super::vendor::{Blas, Context, Kind, Owned};
use crate::device::backend::{Folding, Gather, LocalGemm, RawEvent, RawGraph, RawKernel, RawQueue};
use crate::device::built_in::{BoundKernel, BuiltIn};
use crate::device::launch::Launch;
use crate::device::signal::Signal;
use crate::device::tables::{BLOCKS, FoldTable, Piece, THREADS, piece_size};
use crate::element::{Fold, ScalarType};
use crate::error::Result;
use crate::memory::{Memory, Place, RectCopy, Region};

/// Between host and device, a copy engine beats the copy kernel from this size on, launch included.
const ENGINE_BYTES: usize = 256 << 10;
/// The copy engines are slow on rows shorter than this.
const ENGINE_WIDTH: usize = 512;

pub(super) struct GpuQueue {
    blas: Option<Box<dyn Blas>>,
    stream: Owned,
    pieces: Vec<Piece>,
    /// Tables of pieces, oldest first, each with an event after the last kernel that read it.
    tables: VecDeque<(Table, GpuEvent)>,
    replay: Option<Replay>,
    /// How often the latest replay has been polled. `None` if it ran as a plain copy, which sets no completion flag.
    polls: Option<u32>,
    /// Whether [`RawQueue::begin_capture`] is in force. A graph cannot use the tables, which are soon reused.
    is_capturing: bool,
    kernels: Arc<Kernels>,
}

impl GpuQueue {
    pub fn new(stream: Owned, kernels: &Arc<Kernels>) -> Self {
        Self {
            blas: None,
            stream,
            pieces: Vec::new(),
            tables: VecDeque::new(),
            replay: None,
            polls: None,
            is_capturing: false,
            kernels: kernels.clone(),
        }
    }

    /// # Safety
    /// `arguments` must point at values of the kernel's parameter types.
    unsafe fn launch_own(&self, kernel: usize, blocks: usize, arguments: &mut [*const c_void]) -> Result<()> {
        let launch = Launch::new([blocks as u32, 1, 1], [THREADS, 1, 1]);
        // SAFETY: passed on to the caller.
        unsafe { self.stream.bound()?.launch(self.stream.handle, kernel, &launch, arguments) }
    }

    /// # Safety
    /// As for [`RawQueue::copy`].
    unsafe fn copy_by_engine(&self, copy @ RectCopy { from, to }: &RectCopy<'_>) -> Result<()> {
        const MAX_PITCH: usize = i32::MAX as usize;
        let (context, stream) = (self.stream.bound()?, self.stream.handle);
        // ROCm 5 copies a rectangle of pageable memory to another at once, ahead of the stream.
        if to.rows == 1 || [from.place, to.place] == [Place::Host; 2] || from.pitch.max(to.pitch) > MAX_PITCH
        {
            return (0..to.rows).try_for_each(|row| {
                let [source, target] = [from, to].map(|side| side.address + row * side.pitch);
                // SAFETY: passed on to the caller.
                unsafe { context.copy(stream, source, target, to.width) }
            });
        }
        // SAFETY: passed on to the caller.
        unsafe { context.copy_rows(stream, copy) }
    }

    fn mark(&self, event: &GpuEvent) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { self.stream.bound()?.record(self.stream.handle, event.0.handle) }
    }

    /// Launches a kernel whose arguments are a table of these `bytes`, and then `values`.
    ///
    /// # Safety
    /// As for the methods of [`RawQueue`], with the memory that the table names.
    unsafe fn launch_on_table(
        &mut self,
        kernel: usize,
        blocks: usize,
        bytes: &[u8],
        values: &[usize],
    ) -> Result<()> {
        let free = match self.tables.front() {
            Some((_, event)) if event.is_complete()? => self.tables.pop_front(),
            _ => None,
        };
        let (table, event) = match free {
            Some((table, event)) if table.len >= bytes.len() => (table, event),
            _ => {
                let len = bytes.len().max(2 * BLOCKS * size_of::<Piece>()).next_power_of_two();
                (Table::new(&self.stream.context, len)?, GpuEvent::new(&self.stream.context)?)
            }
        };
        // SAFETY: no kernel is reading the table, and it is kept until this one has run.
        let launched = unsafe {
            let address = table.address();
            bytes.as_ptr().copy_to_nonoverlapping(address as *mut u8, bytes.len());
            let mut arguments: SmallVec<[_; 3]> =
                [&address].into_iter().chain(values).map(argument).collect();
            self.launch_own(kernel, blocks, &mut arguments).and_then(|()| self.mark(&event))
        };
        self.tables.push_back((table, event));
        launched
    }
}

fn argument<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

/// The blocks for a kernel that strides over `bytes` bytes.
fn blocks_for(bytes: usize) -> usize {
    bytes.div_ceil(16 * THREADS as usize).clamp(1, BLOCKS)
}

// SAFETY, for every block below: the stream is alive, the caller keeps the regions valid until the
// work has run, and the arguments are those of the kernels in `kernels/`.
impl RawQueue for GpuQueue {
    unsafe fn copy(&mut self, copies: &[RectCopy<'_>]) -> Result<usize> {
        let by_engine = |RectCopy { from, to }: &RectCopy<'_>| {
            let suits_engine = to.rows == 1 || to.width >= ENGINE_WIDTH;
            let crosses_bus = !(from.on_device() && to.on_device());
            [from.place, to.place].contains(&Place::Host)
                || suits_engine && (copies.len() == 1 || crosses_bus && to.len() >= ENGINE_BYTES)
        };
        let size = piece_size(copies);
        let mut launches = 0;
        self.pieces.clear();
        for copy in copies {
            if self.is_capturing || by_engine(copy) {
                unsafe { self.copy_by_engine(copy) }?;
                launches += 1;
            } else {
                let [from, to] = [copy.from, copy.to]
                    .map(|side| self.seen_from_kernels(side).map(|address| Region { address, ..side }));
                Piece::cut(&RectCopy { from: from?, to: to? }, size, &mut self.pieces);
            }
        }
        if !self.pieces.is_empty() {
            let pieces = std::mem::take(&mut self.pieces);
            unsafe {
                self.launch_on_table(
                    self.kernels.copy_pieces,
                    pieces.len(),
                    bytemuck::cast_slice(&pieces),
                    &[],
                )
            }?;
            self.pieces = pieces;
            launches += 1;
        }
        Ok(launches)
    }

    unsafe fn replay(&mut self, copies: &[RectCopy<'_>]) -> Result<usize> {
        let size = piece_size(copies);
        self.pieces.clear();
        copies.iter().for_each(|copy| Piece::cut(copy, size, &mut self.pieces));
        let table: &[u8] = bytemuck::cast_slice(&self.pieces);
        // The kernel cannot reach pageable memory, and across the bus a copy engine may be faster.
        let suits = copies.iter().all(|copy| copy.from.on_device() && copy.to.on_device());
        self.polls = (suits && (1..=Replay::MOST_BYTES).contains(&table.len())).then_some(0);
        if self.polls.is_none() {
            return unsafe { self.copy(copies) };
        }
        let replay = match &mut self.replay {
            Some(replay) => replay,
            unset => unset.insert(Replay::new(&self.stream.context)?),
        };
        let context = self.stream.bound()?;
        let values @ [.., table_is_on_host] = replay.next(table, &self.stream)?;
        let count = self.pieces.len() as u32;
        // So that a row of threads reads its piece at once, with four loads of 16 bytes in each.
        let fits_a_row = |piece: &Piece| piece.bytes() <= 64 * (THREADS / count) as usize;
        let launch = match table_is_on_host == 0 && count <= THREADS && self.pieces.iter().all(fits_a_row) {
            true => Launch::new([1; 3], [THREADS / count, count, 1]),
            false => Launch::new([count, 1, 1], [THREADS, 1, 1]),
        };
        let (kernel, mut arguments) = (self.kernels.copy_pieces_and_tell, values.each_ref().map(argument));
        unsafe { context.launch(self.stream.handle, kernel, &launch, &mut arguments) }.map(|()| 1)
    }

    fn has_replayed(&mut self) -> Result<bool> {
        let (Some(polls), Some(replay)) = (&mut self.polls, &self.replay) else { return self.is_idle() };
        *polls = polls.wrapping_add(1);
        // A kernel that has failed never sets the flag, so the driver is asked now and then.
        Ok(replay.has_run() || polls.is_multiple_of(1024) && self.is_idle()?)
    }

    unsafe fn zero(&mut self, region: Region<'_>) -> Result<()> {
        unsafe { self.stream.bound()?.zero(self.stream.handle, region) }
    }

    unsafe fn gather(&mut self, gather: &Gather<'_>) -> Result<()> {
        let piece = Piece::new(gather.from, gather.to);
        let [rows, cols] = [gather.rows, gather.cols].map(|list| list.map_or(0, |list| list.address));
        let values = [rows, cols, gather.size, gather.is_transposing.into()];
        let mut arguments: SmallVec<[_; 5]> =
            [argument(&piece)].into_iter().chain(values.iter().map(argument)).collect();
        unsafe { self.launch_own(self.kernels.gather, blocks_for(gather.to.len()), &mut arguments) }
    }

    unsafe fn scale(&mut self, region: Region<'_>, scalar: ScalarType, by: Complex64) -> Result<()> {
        let (parts, double) = (1 + usize::from(scalar.is_complex()), usize::from(scalar.is_double()));
        let (re, im) = (by.re.to_bits() as usize, by.im.to_bits() as usize);
        let values = [region.address, region.rows, region.width, region.pitch, parts, double, re, im];
        unsafe {
            self.launch_own(
                self.kernels.scale,
                blocks_for(region.len()),
                &mut values.each_ref().map(argument),
            )
        }
    }

    unsafe fn fold(&mut self, batch: &[Folding<'_>], fold: Fold) -> Result<()> {
        let FoldTable { words, blocks, rest } = FoldTable::new(batch);
        let values = [fold.operand as usize, fold.reduction as usize];
        unsafe { self.launch_on_table(self.kernels.fold, blocks, bytemuck::cast_slice(&words), &values) }?;
        if rest.is_empty() { Ok(()) } else { unsafe { self.fold(&rest, fold) } }
    }

    unsafe fn gemm(&mut self, gemm: &LocalGemm<'_>) -> Result<()> {
        let context = self.stream.bound()?;
        let blas = match &mut self.blas {
            Some(blas) => blas,
            unset => unset.insert(unsafe { context.blas(self.stream.handle) }?),
        };
        unsafe { blas.gemm(gemm) }
    }

    unsafe fn built_in(&mut self, call: Box<dyn BuiltIn>) -> Result<()> {
        let (function, parameter) = (self.kernels.on_demand(call.function())?, call.parameter());
        let (context, launch) = (self.stream.bound()?, call.launch());
        if launch.shared > 0 {
            unsafe { context.allow_shared_memory(function, launch.shared) }?;
        }
        unsafe { context.launch(self.stream.handle, function, &launch, &mut [parameter.as_ptr().cast()]) }
    }

    unsafe fn launch(
        &mut self,
        kernel: &dyn RawKernel,
        launch: &Launch,
        arguments: &mut [*const c_void],
    ) -> Result<()> {
        unsafe { self.stream.bound()?.launch(self.stream.handle, kernel.handle(), launch, arguments) }
    }

    unsafe fn launch_bound(&mut self, kernel: &BoundKernel) -> Result<()> {
        let BoundKernel { function, launch, parameter, .. } = kernel;
        let arguments = &mut [parameter.as_ptr().cast()];
        unsafe { self.stream.bound()?.launch(self.stream.handle, *function, launch, arguments) }
    }

    unsafe fn signal(&mut self, signals: &[Signal]) -> Result<()> {
        /// As in `kernels/signal.cu`.
        const MOST_IN_A_LAUNCH: usize = 32;
        let context = self.stream.bound()?;
        if let Some(outcome) = unsafe { context.signal(self.stream.handle, signals) } {
            return outcome;
        }
        signals.chunks(MOST_IN_A_LAUNCH).try_for_each(|signals| {
            let mut batch = [[0; 3]; MOST_IN_A_LAUNCH];
            for (entry, signal) in batch.iter_mut().zip(signals) {
                *entry = match *signal {
                    Signal::Wait { address, least } => [1, address, least as usize],
                    Signal::SetLower { address, value } => [2, address, value as usize],
                    Signal::Set { address, value } => [3, address, value as usize],
                };
            }
            let (launch, kernel) = (Launch::new([1; 3], [1; 3]), self.kernels.run_signals);
            unsafe { context.launch(self.stream.handle, kernel, &launch, &mut [argument(&batch)]) }
        })
    }

    fn is_capturing(&self) -> Result<bool> {
        unsafe { self.stream.bound()?.is_capturing(self.stream.handle) }
    }

    fn begin_capture(&mut self) -> Result<()> {
        unsafe { self.stream.bound()?.begin_capture(self.stream.handle) }.map(|()| self.is_capturing = true)
    }

    fn end_capture(&mut self) -> Result<Box<dyn RawGraph>> {
        self.is_capturing = false;
        Ok(Box::new(GpuGraph::captured_on(&self.stream)?))
    }

    unsafe fn launch_graph(&mut self, graph: &dyn RawGraph) -> Result<()> {
        unsafe { self.stream.bound()?.launch_graph(self.stream.handle, GpuGraph::handle_of(graph)) }
    }

    fn processors(&self) -> Result<usize> {
        self.stream.bound()?.processors()
    }

    fn seen_from_kernels(&self, region: Region<'_>) -> Result<usize> {
        if region.place == Place::Pinned {
            self.stream.bound()?.seen_from_kernels(region.address)
        } else {
            Ok(region.address)
        }
    }

    fn record(&mut self) -> Result<Box<dyn RawEvent>> {
        let event = GpuEvent::new(&self.stream.context)?;
        self.mark(&event).map(|()| Box::new(event) as _)
    }

    fn record_again(&mut self, event: &mut Arc<dyn RawEvent>) -> Result<()> {
        self.mark(GpuEvent::of(&**event))
    }

    fn wait(&mut self, event: &dyn RawEvent) -> Result<()> {
        unsafe { self.stream.bound()?.wait(self.stream.handle, GpuEvent::of(event).0.handle) }
    }

    fn is_idle(&mut self) -> Result<bool> {
        self.stream.has_run(false)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.stream.has_run(true).map(drop)
    }

    fn handle(&self) -> usize {
        self.stream.handle
    }
}

impl Drop for GpuQueue {
    fn drop(&mut self) {
        // The BLAS handle is dropped next, and needs its GPU current.
        let _ = self.stream.bound();
    }
}

struct GpuEvent(Owned);

impl GpuEvent {
    fn new(context: &Arc<dyn Context>) -> Result<Self> {
        Owned::new(context, Kind::Event, |context| context.event()).map(Self)
    }

    fn of(event: &dyn RawEvent) -> &Self {
        (event as &dyn Any).downcast_ref().expect("the devices are of one kind")
    }
}

impl RawEvent for GpuEvent {
    fn is_complete(&self) -> Result<bool> {
        self.0.has_run(false)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.has_run(true).map(drop)
    }
}
