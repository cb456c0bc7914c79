//! The running MPI, and the communicators that start from it.

use std::fmt;
use std::sync::Arc;

use mpi::topology::Communicator;

use super::Comm;
use super::options::{LEAST_START, Options};
use super::topology::LibraryInfo;
use crate::device::{Backend, Device, Devices};
use crate::error::Result;
use crate::transport::{Library, MpiComm, Owner, launcher, nccl};

/// Keeps MPI running.
///
/// MPI can start only once in a process. If Rankweave started it, it is finalised when the last
/// `Runtime` or [`Comm`] is dropped; if the host program did, Rankweave never finalises it.
/// A program with one communicator needs only [`Comm::init`].
///
/// If the host program finalises MPI first, whatever would communicate afterwards is an error, and
/// dropping is harmless.
#[derive(Clone)]
pub struct Runtime(Arc<Library>);

impl Runtime {
    /// Starts MPI, unless it is running already. `options` tell whether a GPU will be used.
    pub fn start(options: &Options) -> Result<Self> {
        Self::start_for(Owner::Rankweave, options)
    }

    /// As [`start`](Self::start), but MPI then counts as a host program's, and only [`finalise`](Self::finalise) ends it.
    pub(crate) fn start_for_host(options: &Options) -> Result<Self> {
        Self::start_for(Owner::Host, options)
    }

    pub(crate) fn finalise(&self) {
        self.0.finalise();
    }

    fn start_for(owner: Owner, options: &Options) -> Result<Self> {
        // A GPU-aware MPI binds to the GPU that is current when it starts.
        let select_gpu = || {
            let local_rank = launcher::local_rank()?;
            let visible = Device::list(options.backend).ok()?;
            let listed = options
                .devices
                .as_ref()
                .map_or(Ok(visible.clone()), |ordinals| Devices::pick(&visible, ordinals))
                .ok()?;
            let chosen = match (owner, &options.devices) {
                (Owner::Host, None) => Device::current(listed[0].backend).unwrap_or(local_rank),
                _ => local_rank,
            };
            Device::preselect(&listed[chosen % listed.len()]).map(|context| Box::new(context) as _)
        };
        Library::start(owner, options.timeout.max(LEAST_START), select_gpu).map(Self)
    }

    /// A communicator of all ranks. Every rank must call it.
    pub fn world(&self, options: &Options) -> Result<Comm> {
        Comm::bootstrap(
            self.0.watchdog().guard("for all ranks to start", || MpiComm::world(&self.0))?,
            options,
        )
    }

    /// As [`Comm::agree`] over all ranks, for what can fail before there is a communicator.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.0
            .watchdog()
            .guard("for all ranks to start", || super::outcomes::agree(&MpiComm::world(&self.0)?, outcome))
    }

    /// Whether `MPI_Finalize` has begun, if a `Runtime` was started before that. It costs one load.
    #[doc(hidden)]
    #[inline]
    pub fn is_finalising() -> bool {
        Library::has_ended()
    }

    /// This process's rank in `MPI_COMM_WORLD`.
    pub fn rank(&self) -> usize {
        self.0.world_rank()
    }

    /// Ends all ranks at once with this exit status; or only this one, if MPI has been finalised.
    pub fn abort(&self, status: i32) -> ! {
        self.0.abort(status)
    }

    /// The libraries for computing and communicating, as this rank finds them.
    pub fn libraries(&self) -> Vec<LibraryInfo> {
        let aware = [(Backend::Cuda, "CUDA-aware"), (Backend::Hip, "ROCm-aware")]
            .into_iter()
            .find(|(backend, _)| self.0.gpu_support(*backend).is_ok());
        let mpi = (
            "MPI",
            Ok(format!("{}, {}", self.0.version(), aware.map_or("host memory only", |(_, word)| word))),
        );
        let vendors = Backend::GPUS.iter().flat_map(|&backend| {
            Device::libraries(backend).chain([(nccl::name(backend), nccl::version(backend))])
        });
        let all = [mpi].into_iter().chain(vendors);
        all.map(|(name, version)| LibraryInfo {
            name,
            found: version.is_ok(),
            detail: version.unwrap_or_else(|missing| missing.to_string()),
        })
        .collect()
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").finish_non_exhaustive()
    }
}

impl Comm {
    /// Starts MPI if need be, and sets up a communicator of all ranks. Every rank must call it.
    pub fn init(options: &Options) -> Result<Self> {
        Runtime::start(options)?.world(options)
    }

    /// Sets up a communicator of the ranks of a host program's. Every one of them must call it.
    ///
    /// Rankweave works on duplicates, so the program's own messages are not disturbed. Drop the
    /// result before finalising MPI.
    pub fn adopt(comm: &impl Communicator, options: &Options) -> Result<Self> {
        // SAFETY: the borrow keeps the communicator alive.
        unsafe { Self::adopt_raw(comm.as_raw(), options) }
    }

    /// As [`agree`](Self::agree) over the ranks of a raw communicator, for what can fail before it is adopted.
    ///
    /// # Safety
    /// As for [`adopt_raw`](Self::adopt_raw).
    #[doc(hidden)]
    pub unsafe fn agree_raw<T>(comm: mpi::ffi::MPI_Comm, outcome: Result<T>) -> Result<T> {
        // SAFETY: passed on to the caller.
        super::outcomes::agree(&unsafe { duplicate(comm) }?, outcome)
    }

    /// As [`adopt`](Self::adopt), for a raw handle.
    ///
    /// # Safety
    /// MPI must be running, and `comm` must be a live communicator or `MPI_COMM_NULL`.
    pub unsafe fn adopt_raw(comm: mpi::ffi::MPI_Comm, options: &Options) -> Result<Self> {
        // SAFETY: passed on to the caller.
        Self::bootstrap(unsafe { duplicate(comm) }?, options)
    }
}

/// # Safety
/// As for [`Comm::adopt_raw`].
unsafe fn duplicate(comm: mpi::ffi::MPI_Comm) -> Result<MpiComm> {
    // SAFETY: passed on to the caller.
    unsafe {
        MpiComm::duplicate_raw(&Library::start(Owner::Host, Options::default().timeout, || None)?, comm)
    }
}
