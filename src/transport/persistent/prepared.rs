//! The handle that runs prepared transfers: it minds the timeout, and leaves no run half done.

use std::sync::Arc;
use std::time::Instant;

use super::executor::HostExecutor;
use super::handshake::Channel;
use super::list::{Mode, Program};
use super::operation::Operation;
use crate::device::Allocation;
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::Region;
use crate::progress;
use crate::transport::carriers::{Keep, Link};
use crate::transport::counters::Counters;
use crate::transport::engine::{Deadline, Engine, Lingering, Permit};
use crate::transport::team_copy::LEADER_GRACE;
use crate::transport::transfer::{Direction, Key};

/// An MPI tag that is kept for the messages to this rank, until this is dropped.
pub(in crate::transport) struct ReservedTag {
    pub tag: i32,
    /// Set once the engine has taken it back, to release it when the peers' last messages have come.
    is_lingering: bool,
    engine: Engine,
}

impl ReservedTag {
    pub fn new(engine: &Engine) -> Result<Self> {
        let mut state = engine.usable_state()?;
        state.sweep_lingering()?;
        Ok(Self { tag: state.mpi.reserve_tag()?, is_lingering: false, engine: engine.clone() })
    }

    /// Keeps it reserved for good.
    pub fn leak(&mut self) {
        self.is_lingering = true;
    }
}

impl Drop for ReservedTag {
    fn drop(&mut self) {
        if !self.is_lingering {
            self.engine.state().mpi.release_tag(self.tag);
        }
    }
}

/// The links and channels of a group that this rank has ended. Its peers may use them until they have ended it too.
struct Remains {
    links: Vec<Link>,
    channels: Vec<Channel>,
}

impl Lingering for Remains {
    fn is_over(&mut self) -> Result<bool> {
        let mut is_over = self.links.iter().all(Link::peer_has_revoked);
        for channel in &mut self.channels {
            is_over &= channel.is_over()?;
        }
        Ok(is_over)
    }
}

/// The fields drop in this order: the operations before their memory.
pub(crate) struct Prepared<'a> {
    executor: HostExecutor<'a>,
    is_running: bool,
    /// Whether the peers have to be told when this rank ends the group.
    owes_an_end: bool,
    needs_engine: bool,
    /// Present on all ranks if NCCL may have a piece to carry on any.
    permit: Option<Arc<Permit>>,
    written_by_leader: Vec<Region<'a>>,
    each_run: Counters,
    network_peers: Vec<usize>,
    _mappings: Vec<Keep>,
    _bounce_buffers: Vec<Allocation>,
    tag: ReservedTag,
    engine: Engine,
}

impl<'a> Prepared<'a> {
    pub(super) fn new(program: Program<'a>, tag: ReservedTag) -> Self {
        let Program { operations, neighbours, handshakes, mode, .. } = program;
        let (engine, is_group) = (tag.engine.clone(), matches!(mode, Mode::Group));
        Self {
            needs_engine: operations.iter().any(Operation::needs_engine),
            executor: HostExecutor::new(&engine, operations, neighbours, handshakes, is_group),
            is_running: false,
            owes_an_end: false,
            permit: if let Mode::Exchange { permit, .. } = mode { permit } else { None },
            written_by_leader: program.written_by_leader,
            each_run: program.each_run,
            network_peers: Vec::from_iter(program.network_peers),
            _mappings: program.mappings,
            _bounce_buffers: program.bounce_buffers,
            tag,
            engine,
        }
    }

    /// Says that all ranks have prepared theirs. It must come before the first run.
    pub fn confirm(&mut self) {
        let context = &mut self.executor.context;
        self.owes_an_end = context.is_group;
        for neighbour in context.neighbours.iter_mut().filter(|neighbour| neighbour.is_two_way) {
            neighbour.link.make_two_way();
        }
    }

    /// Whether a run moves only while the engine is advanced.
    pub fn needs_engine(&self) -> bool {
        self.needs_engine
    }

    /// Begins a run.
    ///
    /// # Safety
    /// The holder of the memory must leave it alone until [`advance`](Self::advance) or [`stop`](Self::stop) returns
    /// true, or this has been dropped.
    #[inline(always)]
    pub unsafe fn begin(&mut self) -> Result<()> {
        let mut state = self.engine.usable_state()?;
        state.report.counters += self.each_run;
        self.network_peers.iter().for_each(|&peer| state.liveness.count_run(peer));
        drop(state);
        self.is_running = true;
        // SAFETY: passed on to the caller.
        unsafe { self.executor.begin() }.map_err(|failure| self.give_up(failure))
    }

    /// Does what can be done without waiting. True once the run has ended. After an error a group must be
    /// [stopped](Self::stop), and an exchange has been.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<bool> {
        if self.is_running {
            self.is_running = !self.executor.advance().map_err(|failure| self.on_failure(failure))?;
        }
        Ok(!self.is_running)
    }

    /// For a run that has not ended: fails if it never will, or once the timeout has run out.
    pub fn watch(&mut self, deadline: &mut Deadline) -> Result<()> {
        let deserter =
            if self.is_running && self.executor.context.is_group { self.executor.deserter() } else { None };
        match deserter {
            Some(deserter) => Err(self.executor.context.stopped_by(deserter)),
            None if self.is_running => self.check(deadline).map_err(|failure| self.on_failure(failure)),
            None => Ok(()),
        }
    }

    fn check(&self, deadline: &mut Deadline) -> Result<()> {
        let verdict = self.engine.watch(deadline, || self.executor.awaited());
        // Only the engine knows whether a long transfer of its own is still moving.
        if self.executor.waits_for_engine() {
            *deadline = Deadline::default();
        }
        if self.executor.waits_for_mpi() {
            progress::skip_next_sleep();
        }
        verdict
    }

    /// A group can be stopped cleanly if a peer has cancelled it, or has not come in time and is owed nothing. Any other
    /// failure poisons the engine.
    #[cold]
    fn on_failure(&mut self, failure: Error) -> Error {
        let can_stop = self.executor.context.is_group
            && self.engine.check_usable().is_ok()
            && match failure.kind() {
                ErrorKind::Cancelled => true,
                ErrorKind::Timeout | ErrorKind::Invalid => self.executor.wind_down() == Ok(true),
                _ => false,
            };
        if can_stop { failure } else { self.give_up(failure) }
    }

    /// Poisons the engine, and makes sure that nothing of this run touches memory that is reused.
    #[cold]
    fn give_up(&mut self, failure: Error) -> Error {
        let failure = self.engine.fail(failure);
        (self.is_running, self.owes_an_end) = (false, false);
        let since = Instant::now();
        while !self.executor.has_stopped_the_leader() && since.elapsed() < LEADER_GRACE {
            std::thread::yield_now();
        }
        if !self.executor.has_stopped_the_leader() {
            for &region in &self.written_by_leader {
                self.engine.state().leak_or_abort(Direction::Receive, region, &failure);
            }
        }
        self.executor.abandon(&failure);
        failure
    }
}

/// As a phase of a group.
impl Prepared<'_> {
    /// Ends the group for good, and cancels a run that is under way. False while this rank has to finish what it is
    /// committed to. An error has poisoned the engine.
    pub fn stop(&mut self, deadline: &mut Deadline) -> Result<bool> {
        if self.is_running {
            let outcome = self.executor.wind_down().and_then(|has_stopped| match has_stopped {
                true => Ok(true),
                false => self.check(deadline).map(|()| false),
            });
            self.is_running = !outcome.map_err(|failure| self.give_up(failure))?;
        }
        if !self.is_running {
            self.tell_end().map_err(|failure| self.engine.fail(failure))?;
        }
        Ok(!self.is_running)
    }

    fn tell_end(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.owes_an_end) {
            return Ok(());
        }
        let context = &mut self.executor.context;
        let links: Vec<_> = context.neighbours.drain(..).map(|neighbour| neighbour.link).collect();
        links.iter().for_each(Link::revoke);
        let mut channels: Vec<_> = context.handshakes.drain(..).map(|handshake| handshake.channel).collect();
        let Ok(mut state) = self.engine.usable_state() else { return Ok(()) };
        channels.iter_mut().try_for_each(Channel::end)?;
        self.tag.is_lingering = true;
        state.lingering.push((self.tag.tag, Box::new(Remains { links, channels })));
        state.sweep_lingering()
    }
}

/// As a phase of an exchange.
impl Prepared<'_> {
    /// Has NCCL connect to the peers now, and not in the first run. Every rank must call it.
    pub async fn connect(&self, key: Key) -> Result<()> {
        let Some(permit) = &self.permit else { return Ok(()) };
        let transfers = self.executor.operations().find_map(|operation| match operation {
            Operation::NcclGroup { group, .. } => Some(group.transfers()),
            _ => None,
        });
        permit.collective().connect(key, transfers.unwrap_or_default()).await.map(drop)
    }

    /// One run, blocking.
    pub fn run(&mut self) -> Result<()> {
        // SAFETY: the memory is borrowed for as long as this lives, and its holder touches it only between runs.
        unsafe { self.begin() }?;
        let run = Run(self);
        // A run within a node takes less time than one round of all other progress.
        for _ in 0..=if run.0.needs_engine { 0 } else { progress::quick_looks() } {
            if run.0.advance()? {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        let mut deadline = Deadline::default();
        progress::wait_for(|| run.0.poll(&mut deadline))
    }

    /// One run, beside other work. It begins when it is first polled.
    pub async fn run_async(&mut self) -> Result<()> {
        // SAFETY: as in `run`.
        unsafe { self.begin() }?;
        let (run, mut deadline) = (Run(self), Deadline::default());
        progress::until(|| run.0.poll(&mut deadline)).await
    }

    /// Advances the run, and checks the timeout. `None` while it goes on.
    fn poll(&mut self, deadline: &mut Deadline) -> Option<Result<()>> {
        match self.advance() {
            Ok(false) => self.watch(deadline).err().map(Err),
            outcome => Some(outcome.map(drop)),
        }
    }

    #[inline]
    fn give_up_if_running(&mut self) {
        if self.is_running {
            self.give_up(error!(Internal, "a prepared exchange was left in the middle of a run"));
        }
    }
}

/// A run of an exchange. Dropping it before its end poisons the engine.
struct Run<'p, 'a>(&'p mut Prepared<'a>);

impl Drop for Run<'_, '_> {
    fn drop(&mut self) {
        self.0.give_up_if_running();
    }
}

impl Drop for Prepared<'_> {
    fn drop(&mut self) {
        self.give_up_if_running();
        if let Err(failure) = self.tell_end() {
            self.engine.fail(failure);
        }
    }
}
