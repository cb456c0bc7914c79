//! Matches sends with receives, hands them to the carriers, and decides when a wait has lasted too long.
//!
//! | File | Its job |
//! |---|---|
//! | this one | The handle that the layers above hold, and its two ends: failure and closing |
//! | `setup`, `state` | What the bootstrap gives it; what it keeps under its lock, and its round of progress |
//! | `posted` | Posting transfers and notes, and waiting for them |
//! | `matching`, `tables` | The rendezvous of a send and its receive; the queues in which they wait |
//! | `message`, `control` | The control messages; the channel that carries them over MPI |
//! | `deadline`, `liveness` | The timeout; the pings that find whose fault it is |
//! | `access`, `windows` | Puts and gets: the side that asks, and the side that serves |
//! | `nccl_round`, `collective_comm` | A collective exchange as one NCCL group; NCCL's communicator for collectives |
//! | `mpi_collective` | MPI's own collective calls |
//! | `nonblocking` | The calls for the progress thread |

mod access;
mod collective_comm;
mod control;
mod deadline;
mod liveness;
mod matching;
mod message;
mod mpi_collective;
mod nccl_round;
mod nonblocking;
mod posted;
mod setup;
mod state;
mod tables;
mod windows;

use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub(crate) use collective_comm::{CollectiveComm, Permit};
use control::Control;
use deadline::ClosingDeadline;
pub(crate) use deadline::{Awaited, Deadline};
pub(super) use liveness::ANSWER_TIME;
use liveness::Liveness;
pub(crate) use message::Access;
pub(crate) use nccl_round::{NcclGroup, Round};
use parking_lot::{Mutex, MutexGuard};
pub(crate) use posted::Posted;
pub(crate) use setup::Setup;
pub(crate) use state::Lingering;
use state::State;
pub(crate) use tables::Ended;
use tables::Tables;
use windows::Windows;

use super::carriers::{Ipc, Library, MpiCarrier, MpiComm, Nccl, Report, Request};
use super::counters::Counters;
use crate::error::{Error, Result, error};
use crate::memory::Region;
use crate::progress::{self, Backoff, Outstanding, Pace, StandingWatchdog, Watchdog};

/// One rank's transfers, for a communicator and all that were split from it. Clones share them.
#[derive(Clone)]
pub(crate) struct Engine {
    core: Arc<Core>,
}

struct Core {
    state: Mutex<State>,
    /// The first failure, shared with `State`. It can be set and read without the lock.
    first_failure: Arc<OnceLock<Error>>,
    setup: Arc<Setup>,
    library: Arc<Library>,
    /// A rank that is stuck inside MPI cannot notice its own timeout. A rank alone has no peer to be stuck on.
    _mpi_watchdog: Option<StandingWatchdog>,
}

impl Engine {
    /// Collective over `comm`. `watchdog` ends the process if a non-blocking MPI call does not return.
    pub fn new(
        comm: &MpiComm,
        setup: Setup,
        ipc: Ipc,
        nccl: Option<Nccl>,
        watchdog: Watchdog,
    ) -> Result<Self> {
        let (control, data, setup) = (comm.duplicate()?, comm.duplicate()?, Arc::new(setup));
        let first_failure = Arc::<OnceLock<Error>>::default();
        let state = State {
            setup: setup.clone(),
            tables: Tables::default(),
            liveness: Liveness::default(),
            control: Control::new(control),
            ipc,
            mpi: MpiCarrier::new(data, &setup.device, setup.mpi_takes_device_memory)?,
            nccl,
            windows: Windows::default(),
            lingering: Vec::new(),
            report: Report::default(),
            failure: None,
            first_failure: first_failure.clone(),
            messages: Vec::new(),
        };
        let core = Arc::new(Core {
            state: Mutex::new(state),
            first_failure,
            setup,
            library: comm.library().clone(),
            _mpi_watchdog: (comm.size() > 1).then(|| Request::watch_all(watchdog)),
        });
        progress::register(Arc::downgrade(&core) as _);
        Ok(Self { core })
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.core, &other.core)
    }

    pub fn setup(&self) -> &Setup {
        &self.core.setup
    }

    pub fn counters(&self) -> Counters {
        self.state().report.counters
    }

    /// Counts an exchange that needed no transfers. Each piece comes with its peer, and `me` is this rank among those.
    #[inline]
    pub fn count_exchange(&self, me: usize, sends: &[(usize, Region<'_>)], receives: &[(usize, Region<'_>)]) {
        let to_others = sends.iter().filter(|(peer, _)| *peer != me);
        self.count(sends.len() + receives.len(), to_others.map(|(_, piece)| piece.len()).sum());
    }

    #[inline]
    pub(super) fn count(&self, operations: usize, bytes_sent: usize) {
        let counters = &mut self.state().report.counters;
        counters.operations += operations as u64;
        counters.bytes_sent += bytes_sent as u64;
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.core.state.lock()
    }

    /// The state, if this thread may start work on it.
    #[inline(always)]
    pub(super) fn usable_state(&self) -> Result<MutexGuard<'_, State>> {
        self.core.library.check_thread()?;
        let mut state = self.state();
        self.core.take_up_failure(&mut state);
        match &state.failure {
            Some(failure) => {
                Err(error!(Poisoned, "the communicator is unusable after an earlier failure: {failure}"))
            }
            None => Ok(state),
        }
    }

    pub fn check_usable(&self) -> Result<()> {
        self.usable_state().map(drop)
    }

    /// Gives up after a failure that the other ranks cannot know of, and makes them give up too.
    pub fn fail(&self, failure: Error) -> Error {
        self.state().fail(failure)
    }

    pub(super) fn may_call_mpi(&self) -> bool {
        self.core.library.check_thread().is_ok()
    }

    /// Fails unless a thread of the library's may call MPI while the program goes on.
    pub fn allows_progress_thread(&self) -> Result<()> {
        self.core.library.allows_progress_thread()
    }

    /// Waits for all ranks to begin closing. False if some never did.
    fn wait_for_the_others(&self, owes_notes: impl Fn() -> bool) -> Result<bool> {
        let mut barrier = self.usable_state()?.control.comm().start_barrier()?;
        let mut deadline = ClosingDeadline::new(&self.state());
        progress::wait_for(|| {
            let has_said_all = !owes_notes();
            let mut poll = || {
                let state = &mut *self.usable_state()?;
                if has_said_all {
                    state.liveness.say_goodbye(&mut state.control);
                }
                Ok(if barrier.test()? { Some(true) } else { deadline.has_passed(state).then_some(false) })
            };
            poll().transpose()
        })
    }

    /// Waits for all ranks to close, and then for their last messages. False if some never came.
    fn wait_for_all(&self, owes_notes: impl Fn() -> bool) -> Result<bool> {
        const LAST_WORDS: Duration = Duration::from_secs(10);
        if !self.wait_for_the_others(owes_notes)? {
            return Ok(false);
        }
        let state = &mut *self.state();
        // The sum below ends only when all ranks have come to it, and so have closed their mappings.
        state.ipc.close_mappings();
        // A rank that has given up waiting does no more, so this stage needs a deadline too.
        let (deadline, mut backoff) =
            (Instant::now() + LAST_WORDS.min(self.setup().timeout), Backoff::default());
        let mut words = ManuallyDrop::new([state.control.frames_sent(), vec![0]].concat());
        // SAFETY: the words are leaked unless the request completes.
        let mut summed = unsafe { state.control.comm().start_sum_for_me(&mut words) }?;
        while !(summed.test()? && state.control.drain(words[words.len() - 1])? && state.lingering.is_empty())
        {
            state.sweep_lingering()?;
            if Instant::now() > deadline {
                return Ok(false);
            }
            backoff.pause(Pace::KeepPolling);
        }
        drop(ManuallyDrop::into_inner(words));
        state.ipc.end_exports();
        Ok(true)
    }

    /// Ends this rank's part, once all ranks do. Nothing works afterwards. While `owes_notes` holds, the caller still has
    /// [notes](Self::send_note) to send, so peers are not told that this rank has closed.
    pub fn close(&self, owes_notes: impl Fn() -> bool) {
        if Library::has_ended() {
            return;
        }
        let closed = if std::thread::panicking() {
            Err(self.fail(error!(Internal, "panicked")))
        } else {
            self.wait_for_all(owes_notes)
        };
        let mut state = self.state();
        if closed != Ok(true) {
            state.control.comm().leak();
            state.mpi.comm().leak();
            if closed.is_err() || state.liveness.has_absentees() {
                self.core.library.mark_broken();
            }
        }
        // Another thread's wait may still hold the core for a moment.
        state.failure.get_or_insert_with(|| error!(Invalid, "the communicator has been dropped"));
    }
}

impl Core {
    #[inline]
    fn take_up_failure(&self, state: &mut State) {
        if let Some(failure) = self.first_failure.get() {
            state.fail(failure.clone());
        }
    }
}

impl Outstanding for Core {
    fn advance(&self) -> Pace {
        match self.state.try_lock() {
            // Once MPI has ended, a round makes no MPI call and fails all that is outstanding.
            Some(mut state) if self.library.check_thread().is_ok() || Library::has_ended() => {
                self.take_up_failure(&mut state);
                state.advance()
            }
            _ => Pace::Idle,
        }
    }

    fn owes_replies(&self) -> bool {
        let owes = |state: &State| {
            state.control.owes_replies() || state.nccl.as_ref().is_some_and(Nccl::owes_a_launch)
        };
        self.state.try_lock().is_some_and(|state| state.failure.is_none() && owes(&state))
    }
}
