//! Decides which transfers form an NCCL group, and when a rank launches it. It makes no call itself.
//!
//! # What NCCL asks for
//!
//! 1. A group holds its stream until all of it has run. NCCL runs its transfers in an order of its
//!    own, so a group is sure to end only if each peer has the other halves in *one* group too.
//! 2. All ranks must issue their groups in one order, and serialise those of different communicators.
//! 3. A call may wait for its peers to make theirs, as it does to connect to them.
//!
//! # Rounds
//!
//! A *round* is a set of transfers of which each rank launches its part as exactly one group. That meets
//! rule 1. A round is either all that two ranks have matched with each other so far, or one exchange of
//! a collective call.
//!
//! Each process has one [`LaunchLock`]. A round is launched only when all its ranks hold their locks for
//! it at the same moment, and a rank keeps its lock until it has launched. So every rank launches rounds
//! in the order of those moments, which meets rule 2. The earliest unfinished round is then first on the
//! streams of all its ranks, and ends; so all do. Nothing here depends on NCCL's version or channels.
//!
//! A rank that launches has sent all its messages about the round, and its peers can do nothing else
//! with NCCL first. So a launch ends even if the host then blocks, in NCCL (rule 3) or in the driver.
//!
//! # Taking the locks
//!
//! In a pair, the process with the lower *lock order*, a random number, takes its lock and sends
//! [`Message::Propose`]. The other answers once it has its own. Waiting always leads to a higher
//! lock order, so it cannot go round in a circle. As the numbers are random, it does not go far either.
//!
//! The ranks of a collective call vote twice. The first vote shows that all have arrived, and holds no
//! lock. In the second each takes its lock if it can, and never waits for another agreement to end. If one
//! cannot, all let go and start again. From the first vote on a rank proposes no pairs and puts later
//! calls second, so the first call in [`Priority`] gets through. A rank with nothing to move takes its lock
//! too: it passes on votes, and so must not launch and block before this one is over.
//!
//! # Runs that start at once
//!
//! A prepared exchange asks nobody before it launches. That is safe for one communicator of a process,
//! whose ranks run their exchanges in one order, as long as no other round waits behind such a run: a peer
//! might need that round before it starts the run. So while a run is unfinished its rank turns down all
//! other rounds, and MPI carries them.

mod lock;
mod message;
#[cfg(test)]
mod model;
mod vote;

use std::collections::VecDeque;

use lock::{Busy, Immediate, Priority, Purpose, Reservation};
pub(crate) use lock::{Held, LaunchLock, Running, is_idle};
pub(crate) use message::{Message, Verdict};
use rustc_hash::FxHashMap;
pub(crate) use vote::Members;
use vote::Vote;

use crate::transport::queues::Queues;
use crate::transport::transfer::{Direction, Key};

/// What to do next with matched bundles `R`, or with a rank's part `C` of a collective round.
pub(super) enum Decision<R, C> {
    /// Launch the bundles as one group, in this order, and then give up the lock.
    LaunchPair(Vec<R>, Held),
    /// The same for a collective round.
    LaunchCall(C, Held),
    /// Have MPI carry the bundles, as the peer does.
    DivertPair(Vec<R>),
    /// This rank has no part in the round, which goes ahead.
    SkipCall(C),
    /// No rank launches the round.
    DeclineCall(C),
}

/// The bundles with one peer that are in no round yet, oldest first.
struct Pair<R> {
    sends: VecDeque<R>,
    receives: VecDeque<R>,
    /// This rank's proposal, until it is answered.
    proposal: Option<Proposal>,
}

struct Proposal {
    sends: usize,
    held: Option<Held>,
}

/// A peer's proposal that this rank has yet to answer.
struct Request {
    peer: usize,
    sends: usize,
    by_nccl: bool,
}

struct Collective<C> {
    key: Key,
    members: Members,
    /// What this rank says in the first vote.
    own_vote: Verdict,
    stage: Progress,
    /// Present once all ranks have arrived.
    reservation: Option<Reservation>,
    call: C,
}

enum Progress {
    Arriving(Vote),
    /// The lock is about to come free.
    BeforeLocking,
    Locking(Vote, Option<Held>),
    /// Some rank could not have its lock. Starting again is of no use until this one could have its own.
    BeforeRetry,
}

/// One engine's rounds. Ranks are the engine's.
pub(super) struct Order<R, C> {
    rank: usize,
    /// Of each rank's process.
    lock_orders: Vec<u64>,
    lock: LaunchLock,
    pairs: FxHashMap<usize, Pair<R>>,
    /// The peers to which this rank is to make a proposal.
    to_propose: VecDeque<usize>,
    requests: VecDeque<Request>,
    collectives: Vec<Collective<C>>,
    votes: Queues<Verdict>,
    immediate: VecDeque<(C, Immediate)>,
    /// Messages to send, each with its receiver. They must leave before a decision is carried out.
    pub outbox: Vec<(usize, Message)>,
    pub decisions: VecDeque<Decision<R, C>>,
}

impl<R, C> Order<R, C> {
    pub fn new(rank: usize, lock_orders: Vec<u64>, lock: LaunchLock) -> Self {
        Self {
            rank,
            lock_orders,
            lock,
            pairs: FxHashMap::default(),
            to_propose: VecDeque::new(),
            requests: VecDeque::new(),
            collectives: Vec::new(),
            votes: Queues::default(),
            immediate: VecDeque::new(),
            outbox: Vec::new(),
            decisions: VecDeque::new(),
        }
    }

    /// Forgets all rounds, and lets go of the lock.
    pub fn clear(&mut self) {
        *self = Self::new(self.rank, std::mem::take(&mut self.lock_orders), self.lock.clone());
    }

    /// Adds a matched bundle. Its sender adds it first, and the message on which the receiver adds it leaves
    /// before any that this makes.
    pub fn add_bundle(&mut self, peer: usize, direction: Direction, bundle: R) {
        let is_junior = (self.lock_orders[self.rank], self.rank) < (self.lock_orders[peer], peer);
        let pair = self.pairs.entry(peer).or_insert_with(|| Pair {
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            proposal: None,
        });
        if is_junior && pair.is_empty() {
            self.to_propose.push_back(peer);
        }
        match direction {
            Direction::Send => pair.sends.push_back(bundle),
            Direction::Receive => pair.receives.push_back(bundle),
        }
    }

    /// Adds a collective round, as all `members` must. Rounds with one key come one after another.
    pub fn add_collective(&mut self, key: Key, members: Members, own_vote: Verdict, call: C) {
        let stage = Progress::Arriving(Vote::new(own_vote));
        self.collectives.push(Collective { key, members, own_vote, stage, reservation: None, call });
    }

    /// Adds a run of a prepared exchange, which is launched as soon as the lock is free.
    pub fn add_immediate(&mut self, call: C) {
        self.immediate.push_back((call, self.lock.begin_immediate()));
    }

    pub fn on_message(&mut self, peer: usize, message: Message) {
        match message {
            Message::Propose { sends, by_nccl } => self.requests.push_back(Request { peer, sends, by_nccl }),
            Message::Answer { sends: receives, by_nccl } => {
                let pair = self.pairs.get_mut(&peer).expect("a proposal is about bundles");
                let Proposal { sends, held } = pair.proposal.take().expect("an answer follows a proposal");
                let bundles = pair.sends.drain(..sends).chain(pair.receives.drain(..receives)).collect();
                if !pair.is_empty() {
                    self.to_propose.push_back(peer);
                }
                self.decide_pair(bundles, held.filter(|_| by_nccl));
            }
            Message::Vote(key, verdict) => self.votes.push((peer, key), verdict),
        }
    }

    fn decide_pair(&mut self, bundles: Vec<R>, held: Option<Held>) {
        self.decisions.push_back(match held {
            Some(held) => Decision::LaunchPair(bundles, held.commit()),
            None => Decision::DivertPair(bundles),
        });
    }

    /// Does what the messages so far and the lock allow.
    pub fn advance(&mut self) {
        if !self.immediate.is_empty()
            && let Ok(held) = self.lock.try_take(Purpose::Immediate)
            && let Some((call, immediate)) = self.immediate.pop_front()
        {
            self.decisions.push_back(Decision::LaunchCall(call, held.with(immediate).commit()));
        }
        self.advance_collectives();
        self.answer();
        self.propose();
    }

    fn answer(&mut self) {
        for _ in 0..self.requests.len() {
            let Some(request) = self.requests.pop_front() else { break };
            let held = match request.by_nccl.then(|| self.lock.try_take(Purpose::Answer)) {
                Some(Ok(held)) => Some(held),
                None | Some(Err(Busy::Immediate)) => None,
                Some(Err(Busy::Briefly | Busy::Contended)) => {
                    self.requests.push_back(request);
                    continue;
                }
            };
            let pair = self.pairs.get_mut(&request.peer).expect("a proposal is about bundles");
            let answer = Message::Answer { sends: pair.sends.len(), by_nccl: held.is_some() };
            // Both ranks issue the junior's sends first.
            let bundles = pair.receives.drain(..request.sends).chain(pair.sends.drain(..)).collect();
            self.outbox.push((request.peer, answer));
            self.decide_pair(bundles, held);
        }
    }

    fn propose(&mut self) {
        while let Some(&peer) = self.to_propose.front() {
            let held = match self.lock.try_take(Purpose::Proposal) {
                Ok(held) => Some(held),
                Err(Busy::Immediate) => None,
                Err(Busy::Briefly | Busy::Contended) => break,
            };
            self.to_propose.pop_front();
            let pair = self.pairs.get_mut(&peer).expect("a proposal is about bundles");
            let sends = pair.sends.len();
            self.outbox.push((peer, Message::Propose { sends, by_nccl: held.is_some() }));
            pair.proposal = Some(Proposal { sends, held });
        }
    }

    fn advance_collectives(&mut self) {
        let mut index = 0;
        while let Some(collective) = self.collectives.get_mut(index) {
            let Some(verdict) = collective.advance(&self.lock, &mut self.votes, &mut self.outbox) else {
                index += 1;
                continue;
            };
            let Collective { own_vote, stage, call, .. } = self.collectives.remove(index);
            self.decisions.push_back(match (verdict, stage) {
                (Verdict::Decline, _) => Decision::DeclineCall(call),
                (_, Progress::Locking(_, Some(held))) if own_vote == Verdict::Launch => {
                    Decision::LaunchCall(call, held.commit())
                }
                _ => Decision::SkipCall(call),
            });
        }
    }

    /// The rank whose vote the collective round with this key is waiting for, if it is.
    pub fn awaited_voter(&self, key: Key) -> Option<usize> {
        let collective = self.collectives.iter().find(|collective| collective.key == key)?;
        match &collective.stage {
            Progress::Arriving(vote) | Progress::Locking(vote, _) => Some(vote.awaited(&collective.members)),
            Progress::BeforeLocking | Progress::BeforeRetry => None,
        }
    }
}

impl<R> Pair<R> {
    fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }
}

impl<C> Collective<C> {
    /// The verdict of all ranks, once it is final.
    fn advance(
        &mut self,
        lock: &LaunchLock,
        inbox: &mut Queues<Verdict>,
        outbox: &mut Vec<(usize, Message)>,
    ) -> Option<Verdict> {
        let priority: Priority = lock.priority(self.key);
        let purpose = Purpose::Collective(priority);
        loop {
            self.stage = match &mut self.stage {
                Progress::Arriving(vote) => match vote.advance(self.key, &self.members, inbox, outbox)? {
                    Verdict::Launch => {
                        self.reservation.get_or_insert_with(|| lock.reserve(priority));
                        Progress::BeforeLocking
                    }
                    verdict => return Some(verdict),
                },
                Progress::BeforeLocking => match lock.try_take(purpose) {
                    Ok(held) => Progress::Locking(Vote::new(Verdict::Launch), Some(held)),
                    Err(Busy::Briefly) => return None,
                    Err(Busy::Contended) => Progress::Locking(Vote::new(Verdict::Retry), None),
                    Err(Busy::Immediate) => Progress::Locking(Vote::new(Verdict::Decline), None),
                },
                Progress::Locking(vote, _) => match vote.advance(self.key, &self.members, inbox, outbox)? {
                    Verdict::Retry => Progress::BeforeRetry,
                    verdict => return Some(verdict),
                },
                Progress::BeforeRetry if lock.check(purpose) == Err(Busy::Contended) => return None,
                Progress::BeforeRetry => Progress::Arriving(Vote::new(self.own_vote)),
            };
        }
    }
}
