//! Contexts and their buffers.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use weave::mpi::ffi;
use weave::{Backend, Comm, DeviceBuffer, Element, HostBuffer, Options, Result, Stream, ViewMut};

use crate::boundary::{exported, invalid, natural, optional_text, output};
use crate::handles::Handles;
use crate::header::{RANKWEAVE_DEVICE, RANKWEAVE_HOST, rankweave_context};

static CONTEXTS: Mutex<Handles<Arc<Context>>> =
    Mutex::new(Handles::new("the context is null, or has been destroyed"));

/// A buffer of either kind. Whoever uses it holds a clone.
pub type Buffer = Arc<dyn Send + Sync>;

pub struct Context {
    /// By their start, each with its length.
    buffers: Mutex<BTreeMap<usize, (usize, Buffer)>>,
    stream: Mutex<Stream>,
    pub comm: Comm,
}

fn check_mpi_runs() -> Result<()> {
    let (mut has_started, mut has_ended) = (0, 0);
    // SAFETY: both calls are valid at any time.
    unsafe {
        ffi::MPI_Initialized(&mut has_started);
        ffi::MPI_Finalized(&mut has_ended);
    }
    match (has_started, has_ended) {
        (0, _) => Err(invalid("MPI is not running: call MPI_Init first")),
        (_, 0) => Ok(()),
        _ => Err(invalid("MPI has been finalised")),
    }
}

impl Context {
    pub fn of(handle: rankweave_context) -> Result<Arc<Self>> {
        let context = CONTEXTS.lock().get(handle)?.clone();
        context.check_usable().map(|()| context)
    }

    pub fn check_usable(&self) -> Result<()> {
        check_mpi_runs()
    }

    /// Waits for the work that the program has queued.
    pub fn catch_up(&self) -> Result<()> {
        self.stream.lock().synchronize()
    }

    /// Starts a collective call: the outcome of `arguments`, unless that is an error on some rank.
    pub fn agree<T>(&self, arguments: impl FnOnce() -> Result<T>) -> Result<T> {
        self.comm.agree(self.catch_up().and_then(|()| arguments()))
    }

    /// The buffer that has this address, if one has.
    pub fn buffer_at(&self, address: *const c_void) -> Option<Buffer> {
        let buffers = self.buffers.lock();
        let (start, (len, buffer)) = buffers.range(..=address.addr()).next_back()?;
        (address.addr() - start < *len).then(|| buffer.clone())
    }

    /// Memory that is only read goes through this too, and is then only read.
    pub unsafe fn view<T: Element>(
        &self,
        name: &str,
        data: *const c_void,
        len: usize,
    ) -> Result<ViewMut<'static, T>> {
        // SAFETY: see the crate's contract.
        let view =
            unsafe { ViewMut::from_raw_parts(self.comm.device(), data.cast_mut().cast(), [1, len], len) };
        view.map_err(|why| weave::Error::new(why.kind(), format!("`{name}`: {why}")))
    }
}

exported! {
    fn rankweave_init_fortran(comm: c_int, options: *const c_char, context: *mut rankweave_context) {
        check_mpi_runs()?;
        let (context, comm) = (output("context", context).map(|context| { *context = std::ptr::null_mut(); context }), ffi::RSMPI_Comm_f2c(comm));
        let options = optional_text("options", options).and_then(|text| text.unwrap_or_default().parse::<Options>());
        let (context, options) = Comm::agree_raw(comm, context.and_then(|context| Ok((context, options?))))?;
        let comm = Comm::adopt_raw(comm, &options)?;
        let stream = comm.agree(comm.device().adopt_stream(std::ptr::null_mut()))?.into();
        *context = CONTEXTS.lock().insert(Context { buffers: Mutex::default(), stream, comm }.into());
        Ok(())
    }

    fn rankweave_destroy(context: rankweave_context) {
        let mut all = CONTEXTS.lock();
        if Arc::strong_count(all.get(context)?) > 1 {
            return Err(invalid("the context is in use: destroy its groups first"));
        }
        let context = all.remove(context);
        // Dropping it waits for the other ranks.
        drop(all);
        context.map(drop).and(check_mpi_runs())
    }

    fn rankweave_rank(context: rankweave_context, rank: *mut c_int) {
        *output("rank", rank)? = Context::of(context)?.comm.rank() as c_int;
        Ok(())
    }

    fn rankweave_size(context: rankweave_context, size: *mut c_int) {
        *output("size", size)? = Context::of(context)?.comm.size() as c_int;
        Ok(())
    }

    fn rankweave_device_number(context: rankweave_context, device: *mut c_int) {
        let context = Context::of(context)?;
        let info = context.comm.device().info();
        *output("device", device)? = if matches!(info.backend, Backend::Cuda | Backend::Hip) { info.ordinal as c_int } else { -1 };
        Ok(())
    }

    fn rankweave_set_stream(context: rankweave_context, stream: *mut c_void) {
        let context = Context::of(context)?;
        *context.stream.lock() = context.comm.device().adopt_stream(stream)?;
        Ok(())
    }

    fn rankweave_alloc(context: rankweave_context, bytes: i64, memory: c_int, data: *mut *mut c_void) {
        // Even an empty buffer has an address of its own.
        let (context, len, data) = (Context::of(context)?, natural("bytes", bytes)?.max(1), output("data", data)?);
        let (start, buffer): (*const u8, Buffer) = match memory {
            RANKWEAVE_HOST => HostBuffer::zeros(context.comm.device(), len).map(|buffer| (buffer.view().as_ptr(), Arc::new(buffer) as _)),
            RANKWEAVE_DEVICE => DeviceBuffer::zeros(context.comm.device(), len).map(|buffer| (buffer.view().as_ptr(), Arc::new(buffer) as _)),
            other => Err(invalid(format!("`memory` is {other}, and neither RANKWEAVE_HOST nor RANKWEAVE_DEVICE"))),
        }?;
        context.buffers.lock().insert(start.addr(), (len, buffer));
        *data = start.cast_mut().cast();
        Ok(())
    }

    fn rankweave_free(context: rankweave_context, data: *mut c_void) {
        let context = Context::of(context)?;
        let mut buffers = context.buffers.lock();
        match buffers.get(&data.addr()).map(|(_, buffer)| Arc::strong_count(buffer)) {
            None => Err(invalid("`data` is not from rankweave_alloc on this context, or has been freed")),
            Some(1) => context.catch_up().map(|()| drop(buffers.remove(&data.addr()))),
            Some(_) => Err(invalid("a group that has not ended uses this buffer")),
        }
    }

    fn rankweave_copy(context: rankweave_context, to: *mut c_void, from: *const c_void, bytes: i64) {
        let (context, len) = (Context::of(context)?, natural("bytes", bytes)?);
        let (source, target) = (context.view::<u8>("from", from, len)?, context.view::<u8>("to", to, len)?);
        if from.addr().abs_diff(to.addr()) < len {
            return Err(invalid("`from` and `to` overlap"));
        }
        context.stream.lock().scope(|queue| queue.copy(source, target))
    }
}
