//! Follows a group's queued runs from the host: serves the relay, minds the timeout, and gives up.
//!
//! The host is not told when a graph is launched. So all that it knows comes from the words that the stream writes.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::flags::{BLAME, ENDED, Flags, GONE, Hold, IDLE, Neighbour, POSITION};
use super::lowering::Stop;
use super::relay::Relay;
use crate::error::{Error, error};
use crate::progress::{EnqueuedGroup, Pace};
use crate::transport::carriers::nccl::Communicator;
use crate::transport::engine::{ANSWER_TIME, Engine};

/// A longer gap between two looks is time in which the process did not run.
const LONGEST_LOOK: Duration = Duration::from_millis(100);
/// A stream that has stood for this long is really waiting, and is not merely between two writes.
const STALL: Duration = Duration::from_millis(200);
/// The time that a peer's copy kernel, if it had begun, or an abort of NCCL gets before this rank's stream is freed.
const GRACE: Duration = Duration::from_millis(250);

/// This rank's place among the others. Giving up needs no more.
pub(super) struct Links {
    pub flags: Arc<Flags>,
    /// In the order of their ranks.
    pub neighbours: Vec<Neighbour>,
    /// The group's own NCCL communicator, until it is aborted.
    pub nccl: Mutex<Option<Box<dyn Communicator>>>,
}

impl Links {
    fn hold_all(&self, hold: Hold) {
        self.neighbours.iter().for_each(|neighbour| neighbour.flags.hold(hold));
        self.flags.hold(hold);
    }
}

/// Those of all watches of the process, each with the id of its engine.
static ALL_LINKS: Mutex<Vec<(u128, Weak<Links>)>> = Mutex::new(Vec::new());

pub(super) struct Watch {
    pub links: Arc<Links>,
    pub failure: OnceLock<Error>,
    /// The runs that have been queued outside a capture.
    pub queued: AtomicU64,
    in_run: Mutex<Option<EnqueuedGroup>>,
    pub has_tasks: bool,
    pub uses_mpi: bool,
    seen: Mutex<Seen>,
    stops: Vec<Stop>,
    engine: Engine,
}

struct Seen {
    relay: Relay,
    position: u32,
    /// How often the position has been found written.
    moves: u64,
    /// The time since then, or since the relay got further.
    waited: Duration,
    last_look: Instant,
    /// The number of the ping that has been sent in that time, and the peers that have not answered it.
    ping: Option<(u64, Vec<usize>)>,
    /// Whether the thread that is looking may call MPI.
    may_call_mpi: bool,
}

/// What a look has found.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub pace: Pace,
    /// Whether all runs that the host knows of have ended.
    pub is_idle: bool,
    /// It changes with every run.
    pub moves: u64,
}

impl Watch {
    pub fn new(engine: &Engine, links: Arc<Links>, stops: Vec<Stop>, relay: Relay) -> Self {
        let mut all = ALL_LINKS.lock();
        all.retain(|(_, other)| other.strong_count() > 0);
        all.push((engine.setup().id, Arc::downgrade(&links)));
        Self {
            links,
            failure: OnceLock::new(),
            queued: 0.into(),
            in_run: Mutex::default(),
            has_tasks: relay.has_tasks(),
            uses_mpi: relay.uses_mpi(),
            seen: Mutex::new(Seen {
                relay,
                position: IDLE,
                moves: 0,
                waited: Duration::ZERO,
                last_look: Instant::now(),
                ping: None,
                may_call_mpi: false,
            }),
            stops,
            engine: engine.clone(),
        }
    }

    pub fn note_in_run(&self, is_in_run: bool) {
        let mut in_run = self.in_run.lock();
        if is_in_run != in_run.is_some() {
            *in_run = is_in_run.then(EnqueuedGroup::new);
        }
    }

    /// Any thread may call it. One that may not call MPI leaves a relay that needs it to the others.
    pub fn poll(&self, may_call_mpi: bool) -> Observation {
        let (seen, flags) = (&mut *self.seen.lock(), &self.links.flags);
        let has_ended = flags.word(ENDED).load(Acquire) >= self.queued.load(Acquire);
        let mut pace = Pace::Idle;
        seen.may_call_mpi = may_call_mpi;
        if flags.word(POSITION).load(Acquire) != 0 {
            (seen.position, pace) = (flags.word(POSITION).swap(0, AcqRel) as u32, Pace::Moved);
            seen.moves += 1;
        }
        if self.failure.get().is_none() && (may_call_mpi || !self.uses_mpi) {
            match seen.relay.advance(flags) {
                Ok(relayed) => pace = pace.max(relayed),
                Err(failure) => self.give_up_on(seen, failure, None),
            }
        }
        let now = Instant::now();
        seen.waited += (now - std::mem::replace(&mut seen.last_look, now)).min(LONGEST_LOOK);
        if pace == Pace::Moved {
            (seen.waited, seen.ping) = (Duration::ZERO, None);
            flags.word(BLAME).store(0, Release);
        }
        let is_idle = has_ended && seen.position == IDLE;
        if self.failure.get().is_none() {
            self.judge(seen, is_idle);
        }
        self.note_in_run(!is_idle);
        Observation { pace, is_idle, moves: seen.moves }
    }

    /// Gives up if the runs cannot go on.
    fn judge(&self, seen: &mut Seen, is_idle: bool) {
        let (Links { flags, neighbours, .. }, setup) = (&*self.links, self.engine.setup());
        if let Some(hold) = flags.held() {
            let failure = self.engine.first_failure().unwrap_or_else(|| self.describe(hold));
            return self.give_up_on(seen, failure, Some(hold));
        }
        if let Some(failure) = self.engine.first_failure() {
            return self.give_up_on(seen, failure, None);
        }
        if is_idle || seen.waited < STALL.min(setup.timeout / 4) {
            return;
        }
        if let Some(failure) = seen.may_call_mpi.then(|| self.engine.serve_pings()).flatten() {
            return self.give_up_on(seen, failure, None);
        }
        let awaited = self.awaited(seen);
        let Some(&peer) = awaited.first() else { return seen.waited = Duration::ZERO };
        if seen.may_call_mpi
            && seen.ping.is_none()
            && seen.waited >= setup.timeout - ANSWER_TIME.min(setup.timeout / 2)
        {
            seen.ping = self.engine.ping(seen.relay.peers()).map(|ping| (ping, seen.relay.peers().collect()));
        }
        if let Some((ping, silent)) = &mut seen.ping {
            self.engine.note_answers(*ping, silent);
        }
        let blamed = self.blame(seen, &awaited);
        flags.word(BLAME).store(blamed.unwrap_or(peer) as u64 + 1, Release);
        let is_gone = |one: &&Neighbour| {
            awaited.contains(&one.rank) && flags.word(one.slot_here + GONE).load(Acquire) != 0
        };
        if let Some(&Neighbour { rank, .. }) = neighbours.iter().find(is_gone) {
            let failure =
                error!(Cancelled, "rank {rank} has dropped a prepared group that other ranks have enqueued");
            self.give_up_on(seen, failure, Some(Hold { by: rank, blamed: rank }));
        } else if seen.waited >= setup.timeout {
            let named = blamed.map_or(format!("one of the ranks {awaited:?}"), |rank| format!("rank {rank}"));
            let hold = Hold { by: setup.rank, blamed: blamed.unwrap_or(peer) };
            self.give_up_on(seen, self.timed_out(setup.rank, &named), Some(hold));
        } else if let Some(Err(failure)) =
            self.links.nccl.try_lock().and_then(|mut nccl| nccl.as_mut().map(|nccl| nccl.is_ready()))
        {
            self.give_up_on(seen, failure, None);
        }
    }

    /// The ranks that the stream is waiting for. NCCL does not say which of its peers have come.
    fn awaited(&self, seen: &Seen) -> Vec<usize> {
        match self.stops.get(seen.position as usize - 1) {
            Some(Stop::Flags { flag, neighbours }) => {
                let neighbours = neighbours.iter().map(|&at| &self.links.neighbours[at]);
                let late =
                    neighbours.filter(|one| self.links.flags.word(one.slot_here + flag).load(Acquire) == 0);
                late.map(|one| one.rank).collect()
            }
            Some(Stop::Relay) => Vec::from_iter(BTreeSet::from_iter(seen.relay.awaited())),
            Some(Stop::Nccl(peers)) => Vec::from_iter(peers.iter().copied()),
            None => Vec::new(),
        }
    }

    /// The rank that holds up the `awaited` ones, if it can be told. A rank that is itself waiting is not to blame: a neighbour
    /// says so in its flags, and any rank by answering a ping.
    fn blame(&self, seen: &Seen, awaited: &[usize]) -> Option<usize> {
        let me = self.engine.setup().rank;
        let near = Vec::from_iter(self.links.neighbours.iter().filter(|one| awaited.contains(&one.rank)));
        let blamed_by =
            |one: &&Neighbour| one.flags.word(BLAME).load(Acquire).checked_sub(1).map(|rank| rank as usize);
        let is_absent = |rank: &usize| seen.ping.as_ref().is_some_and(|(_, silent)| silent.contains(rank));
        (near.iter().find(|one| blamed_by(one).is_none()).map(|one| one.rank))
            .or_else(|| near.iter().filter_map(blamed_by).find(|&rank| rank != me))
            .or_else(|| awaited.iter().copied().chain(seen.relay.peers()).find(is_absent))
            .or(if let [only] = awaited { Some(*only) } else { None })
    }

    fn timed_out(&self, by: usize, named: &str) -> Error {
        error!(
            Timeout,
            "timed out: the stream of rank {by} waited {} for {named} to run a prepared group; that rank has not enqueued it, \
             has stopped, or has other work ahead of it on its stream",
            humantime::format_duration(self.engine.setup().timeout)
        )
    }

    fn describe(&self, Hold { by, blamed }: Hold) -> Error {
        if by == blamed {
            return error!(
                Cancelled,
                "rank {by} has dropped a prepared group that was enqueued, or has given up on it"
            );
        }
        self.timed_out(by, &format!("rank {blamed}"))
    }

    /// For a failure of the thread that queues the runs.
    pub fn give_up(&self, failure: Error) -> Error {
        let seen = &mut self.seen.lock();
        seen.may_call_mpi = self.engine.may_call_mpi();
        if self.failure.get().is_none() {
            self.give_up_on(seen, failure.clone(), None);
        }
        self.failure.get().cloned().unwrap_or(failure)
    }

    /// Poisons the engine, holds the neighbours, and then frees the stream. `hold` is for a failure of another rank.
    fn give_up_on(&self, seen: &mut Seen, failure: Error, hold: Option<Hold>) {
        let (me, links) = (self.engine.setup().rank, self.links.clone());
        self.engine.fail_later(self.failure.get_or_init(|| failure), seen.may_call_mpi);
        let hold = hold.unwrap_or(Hold { by: me, blamed: me });
        let of_engine =
            |(id, other): &(u128, Weak<Links>)| other.upgrade().filter(|_| *id == self.engine.setup().id);
        ALL_LINKS.lock().iter().filter_map(of_engine).for_each(|other| other.hold_all(hold));
        seen.relay.abandon();
        // Aborting NCCL may last until the program has destroyed its graphs, and other groups need this thread meanwhile.
        let aborting = links.clone();
        let _ = std::thread::Builder::new().spawn(move || {
            let nccl = aborting.nccl.lock().take();
            drop(nccl);
        });
        let free = move || {
            std::thread::sleep(GRACE);
            links.flags.free(links.neighbours.len());
        };
        if std::thread::Builder::new().spawn(free.clone()).is_err() {
            free();
        }
    }
}
