//! NCCL's functions, or the same in RCCL, loaded at run time. cudarc's loader never tries `libnccl.so.2`, which is the
//! only name in most installations.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use libloading::Library;

use super::communicator::{Communicator, Message, UniqueId};
use crate::device::{Backend, Stream, load_rocm};
use crate::element::{ElementType, Fold, Reduction};
use crate::error::{Result, error};
use crate::memory::Region;
use crate::progress::{CallCounter, StandingWatchdog, Watchdog};
use crate::transport::transfer::{Direction, Native};

type Status = c_int;

type RawComm = *mut c_void;

type RawStream = *mut c_void;

const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
const UINT8: c_int = 1;

/// `ncclConfig_t` as NCCL 2.14 has it. Later versions know it by its size and version.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

impl Config {
    const NON_BLOCKING: Self =
        Self { size: size_of::<Self>(), magic: 0xcafe_beef, version: 21400, blocking: 0 };
}

/// From this version on, communicators are non-blocking. Earlier ones keep a call in progress in the storage of
/// the calling thread, where another communicator, or an abort from another thread, can destroy it (`src/group.cc`).
const FIRST_NON_BLOCKING: c_int = 22700;

type InitRankConfig = unsafe extern "C" fn(*mut RawComm, c_int, UniqueId, c_int, *mut Config) -> Status;

macro_rules! functions {
    ($($field:ident = $symbol:literal: fn($($argument:ty),*) -> $result:ty;)*) => {
        struct Api {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
            /// NCCL 2.13 lacks it.
            init_rank_config: Option<InitRankConfig>,
            _library: Library,
        }

        impl Api {
            /// # Safety
            /// The library must be NCCL.
            unsafe fn bind(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of nccl.h.
                unsafe {
                    let init_rank_config = library.get("ncclCommInitRankConfig").ok().map(|function| *function);
                    Ok(Self { $($field: *library.get($symbol)?,)* init_rank_config, _library: library })
                }
            }
        }
    };
}

functions! {
    version = "ncclGetVersion": fn(*mut c_int) -> Status;
    error_string = "ncclGetErrorString": fn(Status) -> *const c_char;
    last_error = "ncclGetLastError": fn(RawComm) -> *const c_char;
    unique_id = "ncclGetUniqueId": fn(*mut UniqueId) -> Status;
    init_rank = "ncclCommInitRank": fn(*mut RawComm, c_int, UniqueId, c_int) -> Status;
    async_error = "ncclCommGetAsyncError": fn(RawComm, *mut Status) -> Status;
    abort = "ncclCommAbort": fn(RawComm) -> Status;
    group_start = "ncclGroupStart": fn() -> Status;
    group_end = "ncclGroupEnd": fn() -> Status;
    reduce = "ncclReduce": fn(*const c_void, *mut c_void, usize, c_int, c_int, c_int, RawComm, RawStream) -> Status;
    all_reduce = "ncclAllReduce": fn(*const c_void, *mut c_void, usize, c_int, c_int, RawComm, RawStream) -> Status;
    reduce_scatter = "ncclReduceScatter": fn(*const c_void, *mut c_void, usize, c_int, c_int, RawComm, RawStream) -> Status;
    broadcast = "ncclBroadcast": fn(*const c_void, *mut c_void, usize, c_int, c_int, RawComm, RawStream) -> Status;
    all_gather = "ncclAllGather": fn(*const c_void, *mut c_void, usize, c_int, RawComm, RawStream) -> Status;
    send = "ncclSend": fn(*const c_void, usize, c_int, c_int, RawComm, RawStream) -> Status;
    receive = "ncclRecv": fn(*mut c_void, usize, c_int, c_int, RawComm, RawStream) -> Status;
}

pub(crate) fn name(backend: Backend) -> &'static str {
    if backend == Backend::Hip { "RCCL" } else { "NCCL" }
}

fn api(backend: Backend) -> Result<&'static Api> {
    static APIS: [OnceLock<Result<Api>>; 2] = [const { OnceLock::new() }; 2];
    let (name, is_amd) = (name(backend), backend == Backend::Hip);
    let files = if is_amd { ["librccl.so.1", "librccl.so"] } else { ["libnccl.so.2", "libnccl.so"] };
    // SAFETY: these are NCCL's names.
    let bind = || unsafe {
        let library =
            if is_amd { load_rocm(&files) } else { files.iter().find_map(|file| Library::new(*file).ok()) };
        let library = library.ok_or_else(|| error!(Unavailable, "{name} ({}) was not found", files[0]))?;
        Api::bind(library).map_err(|cause| error!(Unavailable, "{name} 2.13 or later is needed: {cause}"))
    };
    APIS[usize::from(is_amd)].get_or_init(bind).as_ref().map_err(Clone::clone)
}

impl Api {
    fn version_code(&self) -> Result<c_int> {
        let mut code = 0;
        // SAFETY: the call fills in `code`.
        self.check("ncclGetVersion", unsafe { (self.version)(&mut code) }).map(|()| code)
    }

    /// A call that is still in progress has not failed.
    fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == SUCCESS || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both return static strings, and the second ignores its argument.
        let texts = unsafe {
            [(self.error_string)(status), (self.last_error)(null_mut())].map(|text| CStr::from_ptr(text))
        };
        let [what, why] = texts.map(CStr::to_string_lossy);
        Err(error!(Internal, "{call} failed with code {status}: {what} {}", why.trim()))
    }
}

pub(crate) fn version(backend: Backend) -> Result<String> {
    let code = api(backend)?.version_code()?;
    Ok(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
}

pub(super) fn unique_id(backend: Backend) -> Result<UniqueId> {
    let (api, mut id) = (api(backend)?, UniqueId::default());
    // SAFETY: the call fills in `id`.
    api.check("ncclGetUniqueId", unsafe { (api.unique_id)(&mut id) })?;
    Ok(id)
}

pub(super) struct NcclComm {
    raw: RawComm,
    api: &'static Api,
    connecting_calls: Arc<CallCounter>,
    /// Present if those calls may block: with an earlier NCCL, or with `NCCL_COMM_BLOCKING=1`.
    _watchdog: Option<StandingWatchdog>,
}

// SAFETY: NCCL allows any thread, one at a time, and every call takes `&mut self`.
unsafe impl Send for NcclComm {}

impl NcclComm {
    /// The device must be bound.
    pub fn join(
        backend: Backend,
        id: UniqueId,
        rank: usize,
        size: usize,
        watchdog: Watchdog,
    ) -> Result<Self> {
        let (api, mut raw, mut config) = (api(backend)?, null_mut(), Config::NON_BLOCKING);
        let (rank, size) = (rank as c_int, size as c_int);
        let can_be_non_blocking = api.version_code()? >= FIRST_NON_BLOCKING;
        // SAFETY: either call fills in `raw`.
        let status = watchdog.guard("to start NCCL", || unsafe {
            match api.init_rank_config.filter(|_| can_be_non_blocking) {
                Some(init) => init(&mut raw, size, id, rank, &mut config),
                None => (api.init_rank)(&mut raw, size, id, rank),
            }
        });
        api.check("ncclCommInitRank", status)?;
        let connecting_calls = Arc::new(CallCounter::new());
        let _watchdog = (status != IN_PROGRESS).then(|| {
            StandingWatchdog::new(watchdog, "for NCCL to reach its peers", connecting_calls.clone())
        });
        Ok(Self { raw, api, connecting_calls, _watchdog })
    }

    /// Makes a call that may have to connect to peers.
    fn connecting(&self, name: &str, call: impl FnOnce() -> Status) -> Result<()> {
        self.api.check(name, self.connecting_calls.count(call))
    }
}

impl Communicator for NcclComm {
    unsafe fn exchange(&mut self, stream: &mut Stream, messages: &[Message]) -> Result<()> {
        let (api, stream) = (self.api, stream.as_raw());
        // SAFETY: passed on to the caller. The group is closed whatever happens inside it.
        unsafe {
            api.check("ncclGroupStart", (api.group_start)())?;
            let queued = messages.iter().try_for_each(|&Message { direction, peer, region }| {
                let (start, len, peer) = (region.address() as *mut c_void, region.len(), peer as c_int);
                match direction {
                    Direction::Send => {
                        api.check("ncclSend", (api.send)(start, len, UINT8, peer, self.raw, stream))
                    }
                    Direction::Receive => {
                        api.check("ncclRecv", (api.receive)(start, len, UINT8, peer, self.raw, stream))
                    }
                }
            });
            queued.and(self.connecting("ncclGroupEnd", || (api.group_end)()))
        }
    }

    unsafe fn collect(
        &mut self,
        stream: &mut Stream,
        native: Native,
        send: Region<'static>,
        recv: Region<'static>,
    ) -> Result<()> {
        let (api, comm, stream) = (self.api, self.raw, stream.as_raw());
        let (from, to) = (send.address() as *const c_void, recv.address() as *mut c_void);
        let len = |fold: Fold| recv.len() / fold.size();
        let operand = |fold: Fold| match fold.operand {
            ElementType::I32 => 2,
            ElementType::U32 => 3,
            ElementType::I64 => 4,
            ElementType::U64 => 5,
            ElementType::F32 => 7,
            ElementType::F64 => 8,
            _ => unreachable!("narrow numbers are not left to NCCL"),
        };
        let op = |fold: Fold| match fold.reduction {
            Reduction::Sum => 0,
            Reduction::Product => 1,
            Reduction::Max => 2,
            Reduction::Min => 3,
        };
        // SAFETY: passed on to the caller.
        self.connecting("an NCCL collective", || unsafe {
            match native {
                Native::Reduce(fold, Some(root)) => {
                    (api.reduce)(from, to, len(fold), operand(fold), op(fold), root as c_int, comm, stream)
                }
                Native::Reduce(fold, None) => {
                    (api.all_reduce)(from, to, len(fold), operand(fold), op(fold), comm, stream)
                }
                Native::ReduceScatter(fold) => {
                    (api.reduce_scatter)(from, to, len(fold), operand(fold), op(fold), comm, stream)
                }
                Native::Broadcast(root) => {
                    (api.broadcast)(from, to, send.len(), UINT8, root as c_int, comm, stream)
                }
                Native::AllGather => (api.all_gather)(from, to, send.len(), UINT8, comm, stream),
            }
        })
    }

    fn is_ready(&mut self) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the communicator is live.
        self.api.check("ncclCommGetAsyncError", unsafe { (self.api.async_error)(self.raw, &mut status) })?;
        self.api.check("an NCCL call", status).map(|()| status == SUCCESS)
    }
}

impl Drop for NcclComm {
    fn drop(&mut self) {
        // SAFETY: the communicator is live. Unlike `ncclCommDestroy`, this waits for no peer.
        unsafe { (self.api.abort)(self.raw) };
    }
}
