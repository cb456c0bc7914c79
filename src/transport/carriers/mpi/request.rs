//! Non-blocking operations, and what becomes of them when MPI is finalised.

use std::cell::{RefCell, RefMut};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use mpi::ffi;
use parking_lot::ReentrantMutexGuard;
use slab::Slab;

use super::call::{call, lock};
use crate::error::Result;
use crate::progress::{CallCounter, StandingWatchdog, Watchdog};

/// The calls that start, test or cancel a request. MPI's lock keeps them from overlapping.
static NONBLOCKING_CALLS: CallCounter = CallCounter::new();

/// A message that has been received.
pub(crate) struct Arrival {
    pub source: usize,
    pub tag: i32,
    pub len: usize,
}

/// An operation in flight. Dropping it does not stop it.
pub(crate) struct Request {
    raw: ffi::MPI_Request,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// With its key among the [`active`] requests.
    Active(usize),
    Complete,
    /// A test has failed.
    Failed,
}

// SAFETY: the handle is used only under `Library::lock`, from threads that MPI allows.
unsafe impl Send for Request {}

/// The requests that MPI has not completed, whoever owns them. MPI's lock guards them, since a second lock would add
/// to the latency of every message.
fn active<'m>(_mpi: &'m ReentrantMutexGuard<'static, ()>) -> RefMut<'m, Slab<Entry>> {
    struct UnderLock(RefCell<Slab<Entry>>);
    // SAFETY: only the thread that holds the lock can borrow it, and only for as long as it does.
    unsafe impl Sync for UnderLock {}

    static ACTIVE: UnderLock = UnderLock(RefCell::new(Slab::new()));
    ACTIVE.0.borrow_mut()
}

struct Entry {
    raw: ffi::MPI_Request,
    /// True for a receive that has not been cancelled yet.
    can_cancel: bool,
}

impl Request {
    /// Watches the calls on all requests. They should return at once, but an MPI may spin in one for a neighbour
    /// that has stopped halfway through writing to their shared memory. Open MPI does.
    pub fn watch_all(watchdog: Watchdog) -> StandingWatchdog {
        StandingWatchdog::new(watchdog, "for a non-blocking MPI call to return", &NONBLOCKING_CALLS)
    }

    /// Starts a send or a collective call, with the MPI call that fills in the handle.
    #[inline]
    pub(super) fn start(call: impl FnOnce(&mut ffi::MPI_Request) -> Result<()>) -> Result<Self> {
        Self::new(call, false)
    }

    #[inline]
    pub(super) fn start_receive(call: impl FnOnce(&mut ffi::MPI_Request) -> Result<()>) -> Result<Self> {
        Self::new(call, true)
    }

    #[inline(always)]
    fn new(call: impl FnOnce(&mut ffi::MPI_Request) -> Result<()>, can_cancel: bool) -> Result<Self> {
        let mpi = lock();
        // SAFETY: a constant.
        let mut raw = unsafe { ffi::RSMPI_REQUEST_NULL };
        NONBLOCKING_CALLS.count(|| call(&mut raw))?;
        let key = active(&mpi).insert(Entry { raw, can_cancel });
        Ok(Self { raw, state: State::Active(key) })
    }

    /// Whether it is complete. After an error MPI has let go of its memory.
    #[inline(always)]
    pub fn test(&mut self) -> Result<bool> {
        // SAFETY: a constant that `MPI_Test` accepts.
        unsafe { self.test_into(ffi::RSMPI_STATUS_IGNORE) }
    }

    #[inline(always)]
    unsafe fn test_into(&mut self, status: *mut ffi::MPI_Status) -> Result<bool> {
        if self.state == State::Complete {
            return Ok(true);
        }
        let (mpi, mut flag) = (lock(), 0);
        if super::call::has_begun() && self.is_held_by_finalisation() {
            return Ok(false);
        }
        // SAFETY: the request is live while MPI runs, and the caller vouches for `status`.
        let outcome =
            NONBLOCKING_CALLS.count(|| unsafe { call!(MPI_Test(&mut self.raw, &mut flag, status)) });
        if outcome.is_ok() && flag == 0 {
            return Ok(false);
        }
        if let State::Active(key) = self.state {
            // `finish_all` may have removed it. No request starts after that, so the key is nobody else's.
            active(&mpi).try_remove(key);
        }
        self.state = if outcome.is_ok() { State::Complete } else { State::Failed };
        outcome.map(|()| true)
    }

    /// Whether [`finish_all`] has left it active, and `MPI_Finalize` may still be using its memory. Ask only once
    /// finalisation has begun.
    #[cold]
    fn is_held_by_finalisation(&self) -> bool {
        !super::call::has_returned()
            && matches!(self.state, State::Active(key) if active(&lock()).contains(key))
    }

    /// Tests a receive that no earlier test has found complete.
    pub fn test_arrival(&mut self) -> Result<Option<Arrival>> {
        let (_mpi, mut status, mut len) = (lock(), MaybeUninit::<ffi::MPI_Status>::zeroed(), 0);
        // SAFETY: a status is plain integers, and is read after MPI has filled it in.
        unsafe {
            if !self.test_into(status.as_mut_ptr())? {
                return Ok(None);
            }
            let status = status.assume_init();
            call!(MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut len))?;
            Ok(Some(Arrival { source: status.MPI_SOURCE as usize, tag: status.MPI_TAG, len: len as usize }))
        }
    }

    /// Tries to stop a receive. True if MPI has let go of its memory.
    pub fn cancel(&mut self) -> bool {
        let mpi = lock();
        if super::call::has_begun() {
            return !self.is_held_by_finalisation();
        }
        if let State::Active(key) = self.state {
            active(&mpi)[key].cancel();
        }
        self.test().unwrap_or(false)
    }
}

impl Entry {
    /// A test tells whether it has worked.
    fn cancel(&mut self) {
        if std::mem::take(&mut self.can_cancel) {
            // SAFETY: the request is live while it has an entry.
            let _ = NONBLOCKING_CALLS.count(|| unsafe { call!(MPI_Cancel(&mut self.raw)) });
        }
    }

    fn is_active(&mut self) -> bool {
        let mut flag = 0;
        // SAFETY: as above. Once MPI has freed it, its `Request` makes no more calls.
        let outcome = NONBLOCKING_CALLS
            .count(|| unsafe { call!(MPI_Test(&mut self.raw, &mut flag, ffi::RSMPI_STATUS_IGNORE)) });
        outcome.is_ok() && flag == 0
    }
}

/// Cancels all receives and gives the other requests a moment to complete, since MPI must not be finalised with any
/// active. Needs [`Library::lock`], and no call may be allowed after it.
pub(super) fn finish_all() {
    let deadline = Instant::now() + Duration::from_secs(1);
    let mpi = lock();
    let mut entries = active(&mpi);
    entries.iter_mut().for_each(|(_, entry)| entry.cancel());
    while !entries.is_empty() && Instant::now() < deadline {
        entries.retain(|_, entry| entry.is_active());
        std::thread::yield_now();
    }
}
