//! Starting and stopping MPI, and what it says about itself.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use mpi::ffi;
use parking_lot::{Mutex, ReentrantMutexGuard};
use rustc_hash::FxHashMap;

use super::call::{call, lock};
use super::{cray, finalisation, gpu_support};
use crate::device::Backend;
use crate::error::{Result, ensure, error};
use crate::progress::Watchdog;

/// MPI's name and version, which it tells at any time.
fn version() -> String {
    let text = mpi::environment::library_version().unwrap_or_default();
    let first = text.split([',', '\n', '\0']).next().unwrap_or_default();
    first.split_whitespace().collect::<Vec<_>>().join(" ")
}

const WRONG_THREAD: &str =
    "only MPI's main thread may communicate: initialise MPI with MPI_THREAD_SERIALIZED or above";

/// Whose MPI it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// Rankweave makes all its calls, and ends it.
    Rankweave,
    /// A host program may call it too, and says when it ends.
    Host,
}

/// A running MPI. If it is Rankweave's, dropping this stops it.
pub(crate) struct Library {
    owner: Owner,
    pub started_here: bool,
    /// MPI's main thread, if the thread level lets no other call MPI.
    only_thread: Option<libc::pthread_t>,
    /// Whether the thread level is `MPI_THREAD_MULTIPLE`.
    is_thread_safe: bool,
    world_rank: usize,
    timeout: Duration,
    /// Set when a rank is known to be lost, so that finalising would wait for ever.
    broken: AtomicBool,
    /// The answers so far, since finding one can be slow.
    gpu_support: Mutex<FxHashMap<Backend, Result<(), String>>>,
    /// It outlives MPI, and is called just before that ends.
    companion: Option<Box<dyn Fn() + Send + Sync>>,
}

impl Library {
    /// Joins the running MPI, or starts it for `owner` after calling `prepare`, whose result it keeps. `timeout`
    /// is for starting and ending it.
    pub fn start(
        owner: Owner,
        timeout: Duration,
        prepare: impl FnOnce() -> Option<Box<dyn Fn() + Send + Sync>>,
    ) -> Result<Arc<Self>> {
        static RUNNING: Mutex<Weak<Library>> = Mutex::new(Weak::new());

        let _mpi = Self::lock();
        let mut running = RUNNING.lock();
        let has_ended = Self::has_ended() || super::call::is_reported();
        ensure!(!has_ended, "MPI has been finalised and cannot start again; keep a Runtime alive");
        if let Some(library) = running.upgrade() {
            return Ok(library);
        }
        let (mut initialised, mut level, mut is_main, mut companion) = (0, 0, 0, None);
        // SAFETY: these calls are valid before and after initialisation, as used.
        unsafe {
            call!(MPI_Initialized(&mut initialised))?;
            if initialised == 0 {
                cray::check_can_start(&version())?;
                companion = prepare();
                // All of Rankweave's calls go through `lock`, so for those MPI need not pay for locks of its own.
                let wanted = if owner == Owner::Host {
                    ffi::RSMPI_THREAD_MULTIPLE
                } else {
                    ffi::RSMPI_THREAD_SERIALIZED
                };
                let watchdog = Watchdog { rank: super::launcher::local_rank().unwrap_or(0), timeout };
                watchdog.guard("for MPI to start", || {
                    call!(MPI_Init_thread(null_mut(), null_mut(), wanted, &mut level))
                })?;
            }
            call!(MPI_Query_thread(&mut level))?;
            call!(MPI_Is_thread_main(&mut is_main))?;
        }
        // SAFETY: a constant.
        let any_thread = level >= unsafe { ffi::RSMPI_THREAD_SERIALIZED };
        ensure!(any_thread || is_main != 0, "{WRONG_THREAD}");
        finalisation::watch()?;
        let (mut rank, mut size) = (0, 0);
        // SAFETY: MPI is running.
        unsafe {
            call!(MPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut rank))?;
            call!(MPI_Comm_size(ffi::RSMPI_COMM_WORLD, &mut size))?;
        }
        let library = Arc::new(Self {
            owner: if initialised == 0 { owner } else { Owner::Host },
            started_here: initialised == 0,
            only_thread: (!any_thread).then(super::call::this_thread),
            // SAFETY: a constant.
            is_thread_safe: level >= unsafe { ffi::RSMPI_THREAD_MULTIPLE },
            world_rank: rank as usize,
            timeout,
            broken: false.into(),
            gpu_support: Mutex::default(),
            companion,
        });
        if library.started_here && size == 1 {
            super::launcher::check_alone(&version())?;
        }
        *running = Arc::downgrade(&library);
        Ok(library)
    }

    /// Held around every call into MPI, and into libraries that call it.
    #[inline]
    pub fn lock() -> ReentrantMutexGuard<'static, ()> {
        lock()
    }

    /// Whether MPI has been finalised, as a host program may do before it drops its communicators. A no holds
    /// for as long as the caller has the [`lock`](Self::lock).
    #[inline]
    pub fn has_ended() -> bool {
        super::call::has_begun()
    }

    /// Fails if this thread may not call MPI: because of the host program's thread level, or because MPI has ended.
    #[inline]
    pub fn check_thread(&self) -> Result<()> {
        super::call::check_running()?;
        ensure!(self.only_thread.is_none_or(|main| main == super::call::this_thread()), "{WRONG_THREAD}");
        Ok(())
    }

    /// Fails unless a thread of the library's may call MPI while the program goes on. A program that has started MPI makes
    /// calls that do not pass the [`lock`](Self::lock).
    pub fn allows_progress_thread(&self) -> Result<()> {
        if self.is_thread_safe || !self.is_guest() && self.only_thread.is_none() {
            return Ok(());
        }
        Err(error!(
            Unavailable,
            "MPI's thread level allows no progress thread; initialise MPI with MPI_THREAD_MULTIPLE"
        ))
    }

    /// Whether MPI is a host program's.
    pub fn is_guest(&self) -> bool {
        self.owner == Owner::Host
    }

    /// Ends MPI if this has started it. It waits for every rank.
    pub fn finalise(&self) {
        let _mpi = Self::lock();
        if self.started_here && !Self::has_ended() {
            self.companion.iter().for_each(|restore| restore());
            // SAFETY: MPI is running. A communicator that is left finds that it has ended.
            unsafe { ffi::MPI_Finalize() };
        }
    }

    pub fn watchdog(&self) -> Watchdog {
        Watchdog { rank: self.world_rank, timeout: self.timeout }
    }

    pub fn mark_broken(&self) {
        self.broken.store(true, Ordering::Relaxed);
    }

    pub fn world_rank(&self) -> usize {
        self.world_rank
    }

    /// Tells this process from the others, also where MPI has connected several worlds.
    pub fn process_number(&self) -> u64 {
        (self.world_rank as u64) << 32 | u64::from(std::process::id())
    }

    pub fn host_name(&self) -> Result<String> {
        let _mpi = Self::lock();
        self.check_thread().map(|()| mpi::environment::processor_name().unwrap_or_default())
    }

    /// Ends every rank of the job, or only this one if MPI has ended.
    pub fn abort(&self, status: i32) -> ! {
        let _mpi = Self::lock();
        // SAFETY: the call is made only while MPI runs.
        let _ = unsafe { call!(MPI_Abort(ffi::RSMPI_COMM_WORLD, status)) };
        std::process::exit(status)
    }

    pub fn version(&self) -> String {
        version()
    }

    /// Succeeds if MPI takes pointers to the memory of this back end's GPUs. The error is a reason that goes
    /// on from "MPI is not GPU-aware: ".
    pub fn gpu_support(&self, backend: Backend) -> Result<(), String> {
        let _mpi = Self::lock();
        let mut known = self.gpu_support.lock();
        if !known.contains_key(&backend) {
            self.check_thread().map_err(|why| why.to_string())?;
        }
        known.entry(backend).or_insert_with(|| gpu_support::check(&version(), backend)).clone()
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // Finalising waits for every rank. A rank that exits without it makes the launcher end the job.
        let others_will_come = !std::thread::panicking() && !self.broken.load(Ordering::Relaxed);
        if self.owner == Owner::Rankweave && others_will_come {
            self.watchdog().guard("for MPI to end", || self.finalise());
        }
    }
}
