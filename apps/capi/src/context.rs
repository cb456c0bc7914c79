//! Contexts.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use weave::mpi::ffi;
use weave::{Backend, Comm, Options, Result, Runtime, Stream};

use crate::arguments::{natural, optional_text, output, text};
use crate::boundary::{ensure, exported, invalid, latest_message, outcome_of};
use crate::buffers;
use crate::handles::{Held, Kept, SharedHandles};
use crate::header::{rankweave_context, rankweave_counters};

static CONTEXTS: SharedHandles<Context> = SharedHandles::new();

const UNKNOWN: &str = "the context is null, or has been destroyed";

pub struct Context {
    /// The program's stream.
    pub stream: Mutex<Stream>,
    pub comm: Comm,
    /// Tells its buffers from those of other contexts.
    pub id: u64,
    pub ranks: usize,
    pub is_cpu: bool,
}

#[cold]
fn check_mpi_runs() -> Result<()> {
    let (mut has_started, mut has_ended) = (0, 0);
    // SAFETY: both calls are valid at any time.
    unsafe {
        ffi::MPI_Initialized(&mut has_started);
        ffi::MPI_Finalized(&mut has_ended);
    }
    ensure!(has_started != 0, "MPI is not running: call MPI_Init first");
    ensure!(has_ended == 0, "MPI has been finalised");
    Ok(())
}

/// As [`check_mpi_runs`], once there has been a context. MPI is asked only after `MPI_Finalize` has begun, since the
/// callbacks of the program's own attributes may still destroy contexts then.
#[inline]
pub fn check_mpi_still_runs() -> Result<()> {
    if Runtime::is_finalising() { check_mpi_runs() } else { Ok(()) }
}

impl Context {
    /// Makes a context, and returns its handle. Every rank of `comm` must call it.
    unsafe fn create(comm: Comm, stream: *mut c_void) -> Result<rankweave_context> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // SAFETY: the header has the stream stay alive.
        let stream = comm.agree(unsafe { comm.device().adopt_stream(stream) })?;
        CONTEXTS.insert(Self {
            stream: stream.into(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            ranks: comm.size(),
            is_cpu: comm.device().info().backend == Backend::Cpu,
            comm,
        })
    }

    #[inline]
    pub fn of(handle: rankweave_context) -> Result<Held<Self>> {
        let context = CONTEXTS.hold(handle).ok_or_else(|| invalid(UNKNOWN))?;
        check_mpi_still_runs()?;
        Ok(context)
    }

    /// Waits for the work that the program has queued. The CPU has no queue.
    #[inline]
    pub fn catch_up(&self) -> Result<()> {
        if self.is_cpu { Ok(()) } else { self.synchronize() }
    }

    #[inline(never)]
    fn synchronize(&self) -> Result<()> {
        self.stream.lock().synchronize()
    }

    /// Starts a collective call that needs a vote: the outcome of `arguments`, unless that is an error on some rank.
    pub fn agree<T>(&self, arguments: impl FnOnce() -> Result<T>) -> Result<T> {
        self.comm.agree(self.catch_up().and_then(|()| arguments()))
    }

    /// Starts a collective call that goes on with one of the communicator's. If `arguments` fails, its refusal meets
    /// that call of the other ranks, and all get the error. So sound arguments pay for no vote of their own.
    #[inline(always)]
    pub fn check<T>(&self, arguments: impl FnOnce() -> Result<T>) -> Result<T> {
        self.catch_up().and_then(|()| arguments()).map_err(|refusal| self.refuse(refusal))
    }

    #[cold]
    fn refuse(&self, refusal: weave::Error) -> weave::Error {
        self.comm.agree(Err::<(), _>(refusal.clone())).err().unwrap_or(refusal)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        buffers::free_all_of(self);
    }
}

/// The output for a new context, which is null until that has been made.
unsafe fn cleared<'a>(name: &str, context: *mut rankweave_context) -> Result<&'a mut rankweave_context> {
    // SAFETY: see the crate's contract.
    let context = unsafe { output(name, context) }?;
    *context = std::ptr::null_mut();
    Ok(context)
}

exported! {
    fn rankweave_init_fortran(comm: c_int, options: *const c_char, context: *mut rankweave_context) {
        check_mpi_runs()?;
        let (context, comm) = (cleared("context", context), ffi::RSMPI_Comm_f2c(comm));
        let options = optional_text("options", options).and_then(|text| text.unwrap_or_default().parse::<Options>());
        let (context, options) = Comm::agree_raw(comm, context.and_then(|context| Ok((context, options?))))?;
        *context = Context::create(Comm::adopt_raw(comm, &options)?, std::ptr::null_mut())?;
        Ok(())
    }

    fn rankweave_split(context: rankweave_context, color: c_int, key: c_int, part: *mut rankweave_context) {
        let context = Context::of(context)?;
        let (part, color, key) =
            context.check(|| Ok((cleared("part", part)?, natural("color", color)?, natural("key", key)?)))?;
        let stream = context.stream.lock().as_raw();
        *part = Context::create(context.comm.split(color, key)?, stream)?;
        Ok(())
    }

    fn rankweave_destroy(context: rankweave_context) {
        match CONTEXTS.remove(context) {
            Ok(context) => {
                // Dropping it waits for the other ranks.
                drop(context);
                check_mpi_runs()
            }
            Err(Kept::InUse) => {
                Err(invalid("the context is in use: destroy its groups first, and its connections, remotes and arrays"))
            }
            Err(Kept::Unknown) => Err(invalid(UNKNOWN)),
        }
    }

    fn rankweave_rank(context: rankweave_context, rank: *mut c_int) {
        *output("rank", rank)? = Context::of(context)?.comm.rank() as c_int;
        Ok(())
    }

    fn rankweave_size(context: rankweave_context, size: *mut c_int) {
        *output("size", size)? = Context::of(context)?.ranks as c_int;
        Ok(())
    }

    fn rankweave_device_number(context: rankweave_context, device: *mut c_int) {
        let context = Context::of(context)?;
        let info = context.comm.device().info();
        let is_gpu = matches!(info.backend, Backend::Cuda | Backend::Hip);
        *output("device", device)? = if is_gpu { info.ordinal as c_int } else { -1 };
        Ok(())
    }

    fn rankweave_set_stream(context: rankweave_context, stream: *mut c_void) {
        let context = Context::of(context)?;
        *context.stream.lock() = context.comm.device().adopt_stream(stream)?;
        Ok(())
    }

    fn rankweave_agree(context: rankweave_context, status: c_int, message: *const c_char) {
        Context::of(context)?.agree(|| {
            let message = optional_text("message", message)?;
            outcome_of(status, || message.map_or_else(latest_message, String::from))
        })
    }

    fn rankweave_read_counters(context: rankweave_context, counters: *mut rankweave_counters) {
        let counted = Context::of(context)?.comm.counters();
        *output("counters", counters)? = rankweave_counters {
            operations: counted.operations as i64,
            messages: counted.messages as i64,
            control_messages: counted.control_messages as i64,
            launches: counted.launches as i64,
            synchronisations: counted.synchronisations as i64,
            bytes_sent: counted.bytes_sent as i64,
            reserved: Default::default(),
        };
        Ok(())
    }

    fn rankweave_start_trace(context: rankweave_context) {
        Context::of(context)?.comm.start_trace()
    }

    fn rankweave_write_trace(context: rankweave_context, path: *const c_char) {
        let context = Context::of(context)?;
        context.comm.write_trace(context.agree(|| text("path", path))?)
    }
}
