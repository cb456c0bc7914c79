//! A group that is checked once, and then runs any number of times.

mod compile;
mod runner;

use std::cell::{RefCell, RefMut};
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use runner::Runner;

use super::Group;
use super::buffers::Buffers;
use super::pending::{Status, check_may_wait};
use crate::device::Stream;
use crate::error::{Result, ensure, error};
use crate::progress;

/// A group whose sends have been matched with their receives, whose collective calls have been checked, and whose routes
/// are settled. It is the counterpart of MPI's persistent requests. [`over`](Self::over) makes one that holds its
/// buffers, and lends them back between runs.
///
/// ```no_run
/// use rankweave::{Comm, PreparedGroup, View};
///
/// let comm = Comm::init(&Default::default())?;
/// let (right, left) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
/// // 100 rows, whose first column is a copy of the left rank's last.
/// let mut halo = PreparedGroup::over(vec![0.0; 100 * 50], |group, field| {
///     let (ghosts, own) = field.matrix(100, 50).split_cols(1);
///     group.send(&comm, right, 0, View::from(own).block(.., 48..));
///     group.recv(&comm, left, 0, ghosts);
///     Ok(())
/// })?;
/// for step in 0..1000 {
///     halo.buffers_mut()?.into_slice().unwrap().fill(f64::from(step));
///     halo.run()?;
/// }
/// # Ok::<(), rankweave::Error>(())
/// ```
///
/// Each run meets the same run on the other ranks. A run that fails or is cancelled is the last: the group returns that
/// error from then on, and the ranks that wait for it get [`Cancelled`](crate::ErrorKind::Cancelled). Dropping the group
/// cancels a run that is under way.
pub struct PreparedGroup<'a, B = ()> {
    /// Mutably borrowed while it advances. A custom operation's closure that calls back in finds it so.
    runner: Rc<RefCell<Runner<'a>>>,
    /// Whether this thread's waits advance it.
    is_registered: bool,
    /// It drops after the runner.
    buffers: B,
}

impl<'a> Group<'a> {
    /// Checks and settles the operations once, so that they can run any number of times on the same memory.
    ///
    /// Every rank that they involve must call it, with the other halves of this group's sends and receives, and with the
    /// same collective calls. A fault on one is the same error on all of them, and the communicators still work.
    ///
    /// It refuses operations that make something new, such as a connection or the buffer of a discovering all_to_allv.
    /// The [`Pending`](super::Pending) of an operation on borrowed memory ends now, and that of one that owns its buffers
    /// when the prepared group is dropped.
    pub fn prepare(self) -> Result<PreparedGroup<'a>> {
        compile::compile(self.operations, Ok(())).map(|runner| PreparedGroup::new(runner, ()))
    }
}

impl<'a, B: Buffers + 'a> PreparedGroup<'a, B> {
    /// Lets `record` fill a group with operations on `buffers`, and [prepares](Group::prepare) it. If `record` fails, so
    /// does preparing, on the ranks that the operations so far involve.
    pub fn over(
        mut buffers: B,
        record: impl for<'g> FnOnce(&mut Group<'g>, B::Views<'g>) -> Result<()>,
    ) -> Result<Self> {
        let runner = {
            let mut group = Group::new();
            let recorded = record(&mut group, buffers.views());
            compile::compile(group.operations, recorded)?
        };
        // SAFETY: only the lifetime changes. `record` has to work for any, so the operations borrow nothing but the
        // buffers. Their elements do not move, they outlive the runner, and they are lent only between runs. What is
        // left of the operations holds addresses, and no reference to an element.
        let runner = unsafe { std::mem::transmute::<Runner<'_>, Runner<'a>>(runner) };
        Ok(Self::new(runner, buffers))
    }

    /// The buffers, to read and write between runs. It fails while a run is under way.
    pub fn buffers_mut(&mut self) -> Result<B::Views<'_>> {
        self.idle_buffers().map(B::views)
    }
}

impl<'a, B> PreparedGroup<'a, B> {
    fn new(runner: Runner<'a>, buffers: B) -> Self {
        Self { runner: Rc::new(runner.into()), is_registered: false, buffers }
    }

    #[inline]
    fn runner(&self) -> Result<RefMut<'_, Runner<'a>>> {
        self.runner
            .try_borrow_mut()
            .map_err(|_| error!(Invalid, "a prepared group cannot be used by its own operations"))
    }

    pub(super) fn idle_buffers(&mut self) -> Result<&mut B> {
        ensure!(
            !self.runner()?.is_running(),
            "the buffers of a prepared group are in use until its run has ended"
        );
        Ok(&mut self.buffers)
    }

    /// Fails with the reason if the group cannot be enqueued. The answer is the same on all its ranks.
    ///
    /// It is [`Unavailable`](crate::ErrorKind::Unavailable) if only MPI's thread level is in the way.
    pub fn can_be_enqueued(&self) -> Result<()> {
        self.runner()?.can_be_enqueued()
    }

    /// Puts one run on `stream`, in order with the work before and after it, and returns at once. The stream may be capturing.
    /// [`Stream::chain`] does the same without `unsafe`.
    ///
    /// All ranks of the group must make that run on a stream too. It cannot be cancelled. If a peer does not come in time, the
    /// stream goes on, what was to be received is not specified, and the communicator is poisoned. So call
    /// [`wait`](Self::wait) before trusting a result.
    ///
    /// # Safety
    /// Only work that is ordered with the run may use the group's memory, until the run has ended. The group must not be
    /// leaked before that. A graph that captures the run must be launched only in order with the group's other runs, and must
    /// have finished before the group is run from the host, lends its buffers, or is dropped.
    pub unsafe fn enqueue(&mut self, stream: &mut Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.runner()?.enqueue(stream) }
    }

    /// One run, which has ended when this returns.
    #[inline]
    pub fn run(&mut self) -> Result<()> {
        check_may_wait()?;
        // SAFETY: `wait` returns only when the run has ended, and no code of the program's can unwind through it.
        unsafe { self.runner()?.start() }?;
        self.wait()
    }

    /// Starts a run, calls `meanwhile`, and returns when the run has ended. If `meanwhile` panics, it is cancelled.
    pub fn overlap<R>(&mut self, meanwhile: impl FnOnce() -> R) -> Result<R> {
        struct CancelOnDrop<'g, 'a, B>(&'g mut PreparedGroup<'a, B>);

        impl<B> Drop for CancelOnDrop<'_, '_, B> {
            fn drop(&mut self) {
                self.0.cancel();
            }
        }

        check_may_wait()?;
        // SAFETY: the guard ends the run.
        unsafe { self.runner()?.start() }?;
        let guard = CancelOnDrop(self);
        let result = progress::alongside(&*guard.0.runner, meanwhile);
        guard.0.wait().map(|()| result)
    }

    fn poll(&self) -> Option<Result<()>> {
        let mut runner = self.runner.try_borrow_mut().ok()?;
        Some(runner.poll()?.and_then(|()| runner.fault()))
    }

    /// Advances all outstanding work, and says how the latest run stands.
    pub fn test(&mut self) -> Status {
        let outcome = self.poll().or_else(|| {
            progress::advance_once();
            self.poll()
        });
        outcome.as_ref().map_or(Status::InProgress, Status::of)
    }

    /// Waits until the latest run has ended, and returns its failure. That covers enqueued runs, but a graph's only once they
    /// have begun.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        // By the end of the first looks a device has usually been given its copies, which then hide the round of progress.
        let first_looks = progress::quick_looks() / 8;
        let has_ended = self.runner()?.ends_within(first_looks);
        progress::advance_if_due();
        if has_ended || self.runner()?.ends_within(progress::quick_looks() - first_looks) {
            return Ok(());
        }
        self.poll().unwrap_or_else(|| check_may_wait().and_then(|()| progress::wait_for(|| self.poll())))
    }

    /// Waits for no longer than `limit`. If that runs out the run goes on, and is [`Status::InProgress`].
    pub fn wait_timeout(&mut self, limit: Duration) -> Status {
        let start = Instant::now();
        progress::wait_for(|| {
            self.poll()
                .as_ref()
                .map(Status::of)
                .or_else(|| (start.elapsed() >= limit).then_some(Status::InProgress))
        })
    }

    /// Cancels a run that is under way, waits for the transfers that both of their ranks have begun, and says how the run
    /// has ended. What it was to receive is then not specified.
    ///
    /// A run on a stream cannot be cancelled, nor can a group in which NCCL carries a collective call, so this waits for the whole run.
    pub fn cancel(&mut self) -> Status {
        let cancelled = self.runner().map(|mut runner| runner.cancel());
        Status::of(&cancelled.and_then(|()| self.wait()))
    }
}

impl<B> PreparedGroup<'static, B> {
    /// Starts a run, and returns at once. It advances during every Rankweave call of this thread that waits, and during
    /// [`test`](Self::test).
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_registered, true) {
            progress::register_on_thread(Rc::downgrade(&self.runner) as _);
        }
        // SAFETY: the memory is this group's, or is borrowed for ever. Dropping the group ends the run.
        unsafe { self.runner()?.start() }
    }
}

impl<B> Drop for PreparedGroup<'_, B> {
    fn drop(&mut self) {
        // A closure of its own that drops it would free the memory of a run that nothing can end.
        let Ok(mut runner) = self.runner.try_borrow_mut() else {
            eprintln!("rankweave: a prepared group was dropped by one of its own operations");
            std::process::abort()
        };
        if runner.is_running() {
            runner.cancel();
            drop(runner);
            drop(progress::wait_for(|| self.poll()));
        }
    }
}

impl<B> fmt::Debug for PreparedGroup<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_running = self.runner.try_borrow().map(|runner| runner.is_running()).ok();
        f.debug_struct("PreparedGroup").field("is_running", &is_running).finish_non_exhaustive()
    }
}
