//! Takes a prepared group through its runs, and through the cancelling or failure that ends them.

use std::cell::RefCell;

use crate::collective::{FusedSchedule, QueuedRuns};
use crate::device::Stream;
use crate::error::{Error, Result, error};
use crate::group::flight::Flight;
use crate::group::operation::{ConnectionOrder, Operation, Work};
use crate::group::pending::{Pending, Ticket};
use crate::progress::{Pace, ThreadWork};

/// An operation that is not fused. Each run starts it as a group that is not prepared would.
pub(super) struct Repeated<'a> {
    pub make: Box<dyn Fn() -> Work<'a> + 'a>,
    pub order: Option<ConnectionOrder>,
}

enum State {
    /// The latest run, if any, has succeeded.
    Ready,
    Running,
    /// The run has failed or been cancelled, and what cannot be undone is finishing.
    Stopping(Error),
    /// It runs no more.
    Stopped(Error),
}

/// The fields drop in this order: the work before its memory.
pub(super) struct Runner<'a> {
    /// Of the runs that the host makes.
    state: State,
    queued: QueuedRuns<'a>,
    /// This run's `repeated` operations, until they have ended.
    flight: Option<Flight<'a>>,
    repeated: Vec<Repeated<'a>>,
    schedule: FusedSchedule<'a>,
    /// They keep the buffers that operations own.
    _owners: Vec<Ticket<'a>>,
}

impl<'a> Runner<'a> {
    pub fn new(
        schedule: FusedSchedule<'a>,
        queued: QueuedRuns<'a>,
        repeated: Vec<Repeated<'a>>,
        owners: Vec<Ticket<'a>>,
    ) -> Self {
        Self { state: State::Ready, queued, flight: None, repeated, schedule, _owners: owners }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running | State::Stopping(_))
            || self.queued.is_used && self.queued.poll().is_none()
    }

    #[inline]
    fn check_ready(&self) -> Result<()> {
        match &self.state {
            State::Ready => Ok(()),
            State::Stopped(failure) => Err(failure.clone()),
            _ => Err(error!(Invalid, "the prepared group has a run that has not ended")),
        }
    }

    /// # Safety
    /// As for [`PreparedGroup::enqueue`](super::PreparedGroup::enqueue).
    pub unsafe fn enqueue(&mut self, stream: &mut Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.check_ready().and_then(|()| unsafe { self.queued.enqueue(stream) })
    }

    pub fn can_be_enqueued(&self) -> Result<()> {
        self.queued.can_be_enqueued()
    }

    /// See [`QueuedRuns::fault`].
    pub fn fault(&mut self) -> Result<()> {
        self.queued.fault()
    }

    /// Starts a run. A failure of the run itself comes from [`look`](Self::look).
    ///
    /// # Safety
    /// The memory must be left alone for as long as [`is_running`](Self::is_running).
    #[inline]
    pub unsafe fn start(&mut self) -> Result<()> {
        self.check_ready()?;
        // SAFETY: passed on to the caller.
        if self.queued.is_involved() && unsafe { self.queued.start_plain_run() }? {
            return Ok(());
        }
        self.state = State::Running;
        // SAFETY: passed on to the caller.
        unsafe { self.schedule.begin() };
        if !self.repeated.is_empty() {
            self.start_repeated();
        }
        self.advance();
        Ok(())
    }

    fn start_repeated(&mut self) {
        let operation = |Repeated { make, order }: &Repeated<'a>| Operation {
            work: make(),
            ticket: Pending::holding(()).ticket(),
            number: 0,
            order: *order,
        };
        self.flight = Some(Flight::start(self.repeated.iter().map(operation).collect()));
    }

    /// Advances a run that is going well.
    #[inline]
    fn advance(&mut self) {
        match self.schedule.advance() {
            Ok(true) if self.flight.is_none() => self.state = State::Ready,
            Ok(_) => {}
            Err(failure) => self.stop(failure),
        }
    }

    /// Spins for so many looks, since a run within a node takes less time than one round of all other progress. True if the
    /// latest run has succeeded.
    #[inline]
    pub fn ends_within(&mut self, looks: u32) -> bool {
        if !self.schedule.needs_engine && self.flight.is_none() {
            for _ in 0..looks {
                if !matches!(self.state, State::Running) {
                    break;
                }
                std::hint::spin_loop();
                self.advance();
            }
        }
        matches!(self.state, State::Ready) && !self.queued.is_used
    }

    /// Advances the run, and minds the timeout. Its outcome, once it has ended.
    pub fn poll(&mut self) -> Option<Result<()>> {
        if self.queued.is_used
            && matches!(self.state, State::Ready)
            && let Err(failure) = self.queued.poll()?
        {
            self.state = State::Stopping(failure);
        }
        if let Some(outcome) = self.flight.as_ref().and_then(Flight::poll) {
            self.flight = None;
            outcome.unwrap_or_else(|failure| self.stop(failure));
        }
        if matches!(self.state, State::Running) {
            self.advance();
        }
        if matches!(self.state, State::Running) {
            self.schedule.watch().unwrap_or_else(|failure| self.stop(failure));
        }
        if let State::Stopping(failure) = &self.state {
            match self.schedule.stop() {
                Ok(true) if self.flight.is_none() => self.state = State::Stopped(failure.clone()),
                Ok(_) => {}
                // That a communicator is poisoned matters more than why the run was stopped.
                Err(poison) => self.state = State::Stopping(poison),
            }
        }
        match &self.state {
            State::Ready => Some(Ok(())),
            State::Stopped(failure) => Some(Err(failure.clone())),
            State::Running | State::Stopping(_) => None,
        }
    }

    /// Begins to cancel a run, unless it can end at once or must run to its end.
    pub fn cancel(&mut self) {
        if self.poll().is_none() && self.schedule.can_cancel {
            self.stop(error!(Cancelled, "the prepared group was cancelled"));
        }
    }

    #[cold]
    fn stop(&mut self, failure: Error) {
        if matches!(self.state, State::Running) {
            self.state = State::Stopping(failure);
            self.flight.iter().for_each(Flight::begin_to_cancel);
        }
    }
}

impl ThreadWork for RefCell<Runner<'_>> {
    fn advance(&self) -> Pace {
        match self.try_borrow_mut() {
            Ok(ref mut runner) if runner.is_running() => runner.poll().map_or(Pace::Idle, |_| Pace::Moved),
            _ => Pace::Idle,
        }
    }
}
