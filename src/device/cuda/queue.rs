//! CUDA streams and events.

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUresult};
use num_complex::Complex64;
use smallvec::SmallVec;

use super::blas::Blas;
use super::kernels::{Function, Kernels};
use super::memory::Table;
use super::replay::Replay;
use super::{Context, Raw, check, cu};
use crate::device::backend::{Folding, Gather, LocalGemm, RawEvent, RawQueue};
use crate::device::region::{Copy, Place, Region};
use crate::element::{Fold, ScalarType};
use crate::error::Result;

const THREADS: u32 = 256;
/// Enough blocks to fill any GPU several times over.
const BLOCKS: usize = 4096;
/// A block is not worth starting for less.
const SMALLEST_PIECE: usize = 16 << 10;
/// Across the bus, a copy engine beats the kernel from this size on, launch included.
const ENGINE_BYTES: usize = 256 << 10;
/// The copy engines are slow on rows shorter than this.
const ENGINE_WIDTH: usize = 512;

/// A rectangle as `kernels/copy.cu` takes it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    from: usize,
    to: usize,
    rows: usize,
    width: usize,
    from_pitch: usize,
    to_pitch: usize,
}

impl Piece {
    fn new(from: Region<'_>, to: Region<'_>) -> Self {
        let (rows, width) = (to.rows, to.width);
        Self { from: from.address, to: to.address, rows, width, from_pitch: from.pitch, to_pitch: to.pitch }
    }

    /// Cuts a copy into pieces of at most `size` bytes.
    fn cut(Copy { from, to }: &Copy<'_>, size: usize, pieces: &mut Vec<Self>) {
        let (height, width) = ((size / to.width).max(1), size.min(to.width));
        for row in (0..to.rows).step_by(height) {
            for byte in (0..to.width).step_by(width) {
                let (rows, bytes) = (row..to.rows.min(row + height), byte..to.width.min(byte + width));
                pieces.push(Self::new(from.part(rows.clone(), bytes.clone()), to.part(rows, bytes)));
            }
        }
    }
}

pub(super) struct CudaQueue {
    stream: Raw<sys::CUstream_st>,
    blas: Option<Blas>,
    pieces: Vec<Piece>,
    /// Tables of pieces, oldest first, each with an event after the last kernel that read it.
    tables: VecDeque<(Table, CudaEvent)>,
    replay: Option<Replay>,
    /// How often the latest replay has been looked at, if its kernel is going to tell the host.
    looks: Option<u32>,
    kernels: Arc<Kernels>,
    context: Arc<Context>,
}

impl CudaQueue {
    pub fn new(context: &Arc<Context>, kernels: &Arc<Kernels>, urgent: bool) -> Result<Self> {
        let (mut stream, mut lowest, mut highest) = (null_mut(), 0, 0);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        context.bind()?;
        // SAFETY: each call fills in the variables that it is given.
        unsafe {
            cu!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            cu!(cuStreamCreateWithPriority(&mut stream, flags, if urgent { highest } else { lowest }))?;
        }
        Ok(Self {
            stream: Raw(stream),
            blas: None,
            pieces: Vec::new(),
            tables: VecDeque::new(),
            replay: None,
            looks: None,
            kernels: kernels.clone(),
            context: context.clone(),
        })
    }

    /// # Safety
    /// `arguments` must point at values of the kernel's parameter types.
    unsafe fn launch(&self, kernel: &Function, blocks: usize, arguments: &mut [*const c_void]) -> Result<()> {
        let arguments = arguments.as_mut_ptr().cast();
        // SAFETY: passed on to the caller.
        unsafe {
            cu!(cuLaunchKernel(
                kernel.0,
                blocks as u32,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                self.stream.0,
                arguments,
                null_mut()
            ))
        }
    }

    /// # Safety
    /// As for [`RawQueue::copy`].
    unsafe fn copy_by_engine(&self, Copy { from, to }: &Copy<'_>) -> Result<()> {
        const MAX_PITCH: usize = i32::MAX as usize;
        let stream = self.stream.0;
        if to.rows == 1 || from.pitch.max(to.pitch) > MAX_PITCH {
            return (0..to.rows).try_for_each(|row| {
                let [source, target] = [from, to].map(|side| (side.address + row * side.pitch) as u64);
                // SAFETY: passed on to the caller.
                unsafe { cu!(cuMemcpyAsync(target, source, to.width, stream)) }
            });
        }
        let kind = |side: &Region<'_>| match side.place {
            Place::Device => sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            Place::Host | Place::Pinned => sys::CUmemorytype::CU_MEMORYTYPE_HOST,
        };
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: kind(from),
            srcHost: from.address as *const c_void,
            srcDevice: from.address as u64,
            srcArray: null_mut(),
            srcPitch: from.pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: kind(to),
            dstHost: to.address as *mut c_void,
            dstDevice: to.address as u64,
            dstArray: null_mut(),
            dstPitch: to.pitch,
            WidthInBytes: to.width,
            Height: to.rows,
        };
        // SAFETY: passed on to the caller.
        unsafe { cu!(cuMemcpy2DAsync_v2(&copy, stream)) }
    }

    /// Launches a kernel whose arguments are a table of these `bytes`, and then `values`.
    ///
    /// # Safety
    /// As for the methods of [`RawQueue`], with the memory that the table names.
    unsafe fn launch_on_table(
        &mut self,
        kernel: fn(&Kernels) -> &Function,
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
                (Table::new(&self.context, len)?, CudaEvent::new(&self.context)?)
            }
        };
        // SAFETY: no kernel is reading the table, and it is kept until this one has run.
        let launched = unsafe {
            bytes.as_ptr().copy_to_nonoverlapping(table.start.0.cast(), bytes.len());
            let mut arguments: SmallVec<[_; 3]> =
                [argument(&table.start.0)].into_iter().chain(values.iter().map(argument)).collect();
            self.launch(kernel(&self.kernels), blocks, &mut arguments)
                .and_then(|()| cu!(cuEventRecord(event.raw.0, self.stream.0)))
        };
        self.tables.push_back((table, event));
        launched
    }
}

fn argument<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

fn piece_size(copies: &[Copy<'_>]) -> usize {
    let total: usize = copies.iter().map(|copy| copy.to.len()).sum();
    (total / BLOCKS).clamp(SMALLEST_PIECE, 1 << 30).next_multiple_of(4096)
}

/// The blocks for a kernel that strides over `bytes` bytes.
fn blocks_for(bytes: usize) -> usize {
    bytes.div_ceil(16 * THREADS as usize).clamp(1, BLOCKS)
}

fn has_finished(call: &str, status: CUresult) -> Result<bool> {
    if status == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(call, status).map(|()| true) }
}

// SAFETY, for every block below: the stream is alive, the caller keeps the regions valid until the
// work has run, and the arguments are those of the kernels in `kernels/`.
impl RawQueue for CudaQueue {
    unsafe fn copy(&mut self, copies: &[Copy<'_>]) -> Result<usize> {
        let by_engine = |Copy { from, to }: &Copy<'_>| {
            let suits_engine = to.rows == 1 || to.width >= ENGINE_WIDTH;
            let crosses_bus = !(from.on_device() && to.on_device());
            [from.place, to.place].contains(&Place::Host)
                || suits_engine && (copies.len() == 1 || crosses_bus && to.len() >= ENGINE_BYTES)
        };
        self.context.bind()?;
        let size = piece_size(copies);
        let mut launches = 0;
        self.pieces.clear();
        for copy in copies {
            if by_engine(copy) {
                unsafe { self.copy_by_engine(copy) }?;
                launches += 1;
            } else {
                Piece::cut(copy, size, &mut self.pieces);
            }
        }
        if !self.pieces.is_empty() {
            let pieces = std::mem::take(&mut self.pieces);
            unsafe {
                self.launch_on_table(|all| &all.copy_pieces, pieces.len(), bytemuck::cast_slice(&pieces), &[])
            }?;
            self.pieces = pieces;
            launches += 1;
        }
        Ok(launches)
    }

    unsafe fn replay(&mut self, copies: &[Copy<'_>]) -> Result<usize> {
        let size = piece_size(copies);
        self.pieces.clear();
        copies.iter().for_each(|copy| Piece::cut(copy, size, &mut self.pieces));
        let table: &[u8] = bytemuck::cast_slice(&self.pieces);
        // The kernel's fences make its writes visible on this GPU, and no further.
        let suits = copies.iter().all(|copy| copy.from.on_device() && copy.to.on_device());
        self.looks = (suits && (1..=Replay::MOST_BYTES).contains(&table.len())).then_some(0);
        if self.looks.is_none() {
            return unsafe { self.copy(copies) };
        }
        self.context.bind()?;
        let replay = match &mut self.replay {
            Some(replay) => replay,
            unset => unset.insert(Replay::new(&self.context)?),
        };
        let values = replay.next(table, self.stream.0)?;
        unsafe {
            self.launch(
                &self.kernels.copy_pieces_and_tell,
                self.pieces.len(),
                &mut values.each_ref().map(argument),
            )
        }
        .map(|()| 1)
    }

    fn has_replayed(&mut self) -> Result<bool> {
        let (Some(looks), Some(replay)) = (&mut self.looks, &self.replay) else { return self.is_idle() };
        *looks = looks.wrapping_add(1);
        // A kernel that has failed tells nothing, so the driver is asked now and then.
        Ok(replay.has_run() || looks.is_multiple_of(1024) && self.is_idle()?)
    }

    unsafe fn zero(&mut self, region: Region<'_>) -> Result<()> {
        let (address, stream) = (region.address as u64, self.stream.0);
        self.context.bind()?;
        if region.is_contiguous() {
            unsafe { cu!(cuMemsetD8Async(address, 0, region.len(), stream)) }
        } else {
            unsafe { cu!(cuMemsetD2D8Async(address, region.pitch, 0, region.width, region.rows, stream)) }
        }
    }

    unsafe fn gather(&mut self, gather: &Gather<'_>) -> Result<()> {
        let piece = Piece::new(gather.from, gather.to);
        let [rows, cols] = [gather.rows, gather.cols].map(|list| list.map_or(0, |list| list.address));
        let values = [rows, cols, gather.size, gather.is_transposing.into()];
        let mut arguments: SmallVec<[_; 5]> =
            [argument(&piece)].into_iter().chain(values.iter().map(argument)).collect();
        self.context.bind()?;
        unsafe { self.launch(&self.kernels.gather, blocks_for(gather.to.len()), &mut arguments) }
    }

    unsafe fn scale(&mut self, region: Region<'_>, scalar: ScalarType, by: Complex64) -> Result<()> {
        let (parts, double) = (1 + usize::from(scalar.is_complex()), usize::from(scalar.is_double()));
        let (re, im) = (by.re.to_bits() as usize, by.im.to_bits() as usize);
        let values = [region.address, region.rows, region.width, region.pitch, parts, double, re, im];
        self.context.bind()?;
        unsafe {
            self.launch(&self.kernels.scale, blocks_for(region.len()), &mut values.each_ref().map(argument))
        }
    }

    unsafe fn fold(&mut self, batch: &[Folding<'_>], fold: Fold) -> Result<()> {
        const MOST_TERMS: usize = THREADS as usize;
        let total: usize = batch.iter().map(|folding| folding.to.len()).sum();
        let size = (total / BLOCKS).max(SMALLEST_PIECE / 2).next_multiple_of(4096);
        // The table of `kernels/fold.cu`, and the terms that are left for another launch.
        let (mut stretches, mut addresses, mut rest) = (Vec::new(), Vec::new(), Vec::new());
        for Folding { to, terms } in batch {
            let (now, later) = terms.split_at(terms.len().min(MOST_TERMS));
            let stretch = |start| [to.address, start, to.len().min(start + size), addresses.len(), now.len()];
            stretches.extend((0..to.len()).step_by(size).map(stretch));
            addresses.extend(now.iter().map(Region::address));
            rest.extend((!later.is_empty()).then(|| Folding { to: *to, terms: [&[*to], later].concat() }));
        }
        let (table, values) = (
            [stretches.as_flattened(), &addresses].concat(),
            [fold.operand as usize, fold.reduction as usize],
        );
        self.context.bind()?;
        unsafe {
            self.launch_on_table(|all| &all.fold, stretches.len(), bytemuck::cast_slice(&table), &values)
        }?;
        if rest.is_empty() { Ok(()) } else { unsafe { self.fold(&rest, fold) } }
    }

    unsafe fn gemm(&mut self, gemm: &LocalGemm<'_>) -> Result<()> {
        self.context.bind()?;
        let blas = match &mut self.blas {
            Some(blas) => blas,
            unset => unset.insert(Blas::new(&self.context, self.stream.0)?),
        };
        unsafe { blas.gemm(gemm) }
    }

    fn record(&mut self) -> Result<Box<dyn RawEvent>> {
        self.context.bind()?;
        let event = CudaEvent::new(&self.context)?;
        unsafe { cu!(cuEventRecord(event.raw.0, self.stream.0)) }?;
        Ok(Box::new(event))
    }

    fn record_again(&mut self, event: &mut Arc<dyn RawEvent>) -> Result<()> {
        let event: &CudaEvent = (&**event as &dyn Any).downcast_ref().expect("the devices are of one kind");
        self.context.bind()?;
        unsafe { cu!(cuEventRecord(event.raw.0, self.stream.0)) }
    }

    fn wait(&mut self, event: &dyn RawEvent) -> Result<()> {
        let event: &CudaEvent = (event as &dyn Any).downcast_ref().expect("the devices are of one kind");
        self.context.bind()?;
        unsafe { cu!(cuStreamWaitEvent(self.stream.0, event.raw.0, 0)) }
    }

    fn is_idle(&mut self) -> Result<bool> {
        self.context.bind()?;
        has_finished("work on the GPU", unsafe { sys::cuStreamQuery(self.stream.0) })
    }

    fn synchronize(&mut self) -> Result<()> {
        self.context.bind()?;
        check("work on the GPU", unsafe { sys::cuStreamSynchronize(self.stream.0) })
    }

    fn handle(&self) -> usize {
        self.stream.0 as usize
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        self.blas = None;
        // SAFETY: `new` made the stream.
        self.context.release(|| unsafe { cu!(cuStreamDestroy_v2(self.stream.0)) });
    }
}

struct CudaEvent {
    raw: Raw<sys::CUevent_st>,
    context: Arc<Context>,
}

impl CudaEvent {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the call fills in `raw`.
        unsafe { cu!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self { raw: Raw(raw), context: context.clone() })
    }
}

impl RawEvent for CudaEvent {
    fn is_complete(&self) -> Result<bool> {
        self.context.bind()?;
        // SAFETY: the event is alive.
        has_finished("work on the GPU", unsafe { sys::cuEventQuery(self.raw.0) })
    }

    fn synchronize(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the event is alive.
        check("work on the GPU", unsafe { sys::cuEventSynchronize(self.raw.0) })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: `new` made the event.
        self.context.release(|| unsafe { cu!(cuEventDestroy_v2(self.raw.0)) });
    }
}
