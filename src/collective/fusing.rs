//! Turns a group's messages and collective calls into one [`FusedSchedule`].
//!
//! Phase n of every collective call joins phase n of the others, and the messages join phase 0. So each phase takes one
//! launch and one small message for each peer, however many operations the group has.
//!
//! Only the ranks that the operations involve take part, and a rank knows only its own peers. So where all have to
//! agree, they use a [`neighbour_vote`].

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::bound_schedule::{BoundSchedule, Phase};
use super::fused::{FusedSchedule, Stage};
use super::local_work::LocalWork;
use super::pieces::transfers;
use crate::comm::{Comm, Edge, neighbour_vote};
use crate::device::{Allocation, Device};
use crate::error::{Error, Result, error};
use crate::memory::{Copies, Region, Space};
use crate::transport::{
    Built, Direction, Key, Message, Mode, PeerInfo, PersistentBuilder, Route, Tag, Unmappable,
};

/// Is told the bytes that a message moves.
type OnMatched<'a> = Box<dyn FnOnce(usize) + 'a>;

/// A send or receive of the program's.
pub(crate) struct UserMessage<'a> {
    pub message: Message<'a>,
    pub on_matched: Option<OnMatched<'a>>,
}

/// What a group does on one communicator and those that share its engine. Ranks here are the engine's.
struct OnEngine<'a> {
    /// Any of those communicators.
    comm: Comm,
    phases: Vec<Vec<Message<'a>>>,
    /// By the position of their message in phase 0.
    on_matched: Vec<(usize, OnMatched<'a>)>,
    /// The other ranks that this one prepares with, each with the lowest context that the two have in the group. Notes
    /// go under that, so that threads with communicators of their own can prepare at the same time.
    peers: BTreeMap<usize, u64>,
}

/// The ranks of the group that share this rank's GPU, as far as they are connected among themselves.
#[derive(Serialize, Deserialize)]
struct Team {
    ranks: BTreeSet<usize>,
    /// The most phases that any of them has, all of which the leader must run.
    phases: usize,
    /// For the notes between the leader and a rank that is no peer of it.
    context: u64,
}

/// How preparing has gone, on one rank or on all.
#[derive(Serialize, Deserialize)]
struct Outcome {
    /// That of the process with the lowest number that has one.
    failure: Option<(u64, Error)>,
    can_cancel: bool,
}

/// The fields drop in this order: the work before its memory.
#[derive(Default)]
pub(crate) struct Fusing<'a> {
    /// By the id of the engine, which all ranks go through in the same order.
    engines: BTreeMap<u128, OnEngine<'a>>,
    /// What comes before each phase.
    work: Vec<Vec<(LocalWork<'a>, Device)>>,
    memory: Vec<Allocation>,
    failure: Option<Error>,
    has_uncancellable: bool,
}

impl<'a> OnEngine<'a> {
    fn add_peer(&mut self, peer: usize, context: u64) {
        if peer != self.comm.engine().setup().rank {
            self.peers.entry(peer).and_modify(|lowest| *lowest = context.min(*lowest)).or_insert(context);
        }
    }

    fn add(&mut self, phase: usize, message: Message<'a>) {
        self.add_peer(message.peer, message.key.context);
        grown(&mut self.phases, phase).push(message);
    }

    fn edge(&self, peer: usize, context: u64) -> Edge<'_> {
        Edge { engine: self.comm.engine(), peer, key: Key { context, tag: Tag::Preparing } }
    }

    fn edges(&self) -> impl Iterator<Item = Edge<'_>> {
        self.peers.iter().map(|(&peer, &context)| self.edge(peer, context))
    }

    fn process_number(&self) -> u64 {
        self.comm.mpi().library().process_number()
    }

    fn find_team(&self) -> Result<Team> {
        let edges = Vec::from_iter(self.edges().filter(|edge| self.comm.shares_gpu_with(edge.peer)));
        let own = Team {
            ranks: [self.comm.engine().setup().rank].into(),
            phases: self.phases.len(),
            context: edges.iter().map(|edge| edge.key.context).min().unwrap_or_default(),
        };
        neighbour_vote(&edges, self.process_number(), own, |team, other| {
            team.ranks.extend(other.ranks);
            (team.phases, team.context) = (team.phases.max(other.phases), team.context.min(other.context));
        })
    }

    /// Exchanges descriptions with the peers, and builds each phase.
    ///
    /// The outer error has poisoned the engine. The inner one is for the vote, and is `None` if a peer has the cause.
    fn build(&mut self, has_failed: bool) -> Result<Result<Vec<Built<'a>>, Option<Error>>> {
        let (me, Team { ranks, phases, context }) = (self.comm.engine().setup().rank, self.find_team()?);
        let team = if ranks.len() > 1 { Vec::from_iter(ranks) } else { Vec::new() };
        self.phases.resize_with(phases, Vec::new);
        let builder = |messages| PersistentBuilder::new(self.comm.engine(), team.clone(), messages);
        let builders = match has_failed {
            true => Err(None),
            false => self.phases.drain(..).map(builder).collect::<Result<Vec<_>>>().map_err(Some),
        };

        let in_team = team.iter().filter(|&&rank| rank != me && (rank == team[0] || me == team[0]));
        let strangers = in_team.filter(|rank| !self.peers.contains_key(rank));
        let edges = Vec::from_iter(self.edges().chain(strangers.map(|&rank| self.edge(rank, context))));
        let mut own_infos = Vec::from_iter(builders.iter().flatten().map(PersistentBuilder::peer_infos));
        for edge in &edges {
            let for_peer = Vec::from_iter(own_infos.iter_mut().map(|infos| infos.remove(&edge.peer)));
            edge.send(&builders.is_ok().then_some(for_peer))?;
        }
        let (mut infos, mut all_are_sound) = (Vec::<BTreeMap<usize, PeerInfo>>::new(), true);
        for edge in &edges {
            let theirs: Option<Vec<Option<PeerInfo>>> = edge.receive()?;
            all_are_sound &= theirs.is_some();
            for (phase, info) in theirs.into_iter().flatten().enumerate() {
                grown(&mut infos, phase).extend(info.map(|info| (edge.peer, info)));
            }
        }
        infos.resize_with(phases.max(infos.len()), BTreeMap::new);
        let mut builders = builders.and_then(|builders| if all_are_sound { Ok(builders) } else { Err(None) });
        let mapped = builders.iter_mut().flatten().zip(&infos).map(|(builder, infos)| builder.map(infos));
        let mut unmappable = mapped.collect::<Result<Vec<_>>>().unwrap_or_else(|failure| {
            builders = Err(Some(failure));
            Vec::new()
        });
        edges.iter().try_for_each(|edge| edge.send(&unmappable))?;
        for edge in &edges {
            let theirs: Vec<Unmappable> = edge.receive()?;
            unmappable.iter_mut().zip(theirs).for_each(|(own, theirs)| own.merge(theirs));
        }
        Ok(builders.and_then(|builders| {
            let phases = builders.into_iter().zip(infos).zip(&unmappable);
            phases
                .map(|((builder, infos), unmappable)| {
                    builder.finish(infos, unmappable, Mode::Group).map_err(Some)
                })
                .collect()
        }))
    }
}

/// The entry at `index`, for which the list grows if need be.
fn grown<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    list.resize_with(list.len().max(index + 1), T::default);
    &mut list[index]
}

impl<'a> Fusing<'a> {
    fn on_engine(&mut self, comm: &Comm) -> &mut OnEngine<'a> {
        let new = || OnEngine {
            comm: comm.clone(),
            phases: Vec::new(),
            on_matched: Vec::new(),
            peers: BTreeMap::new(),
        };
        self.engines.entry(comm.engine().setup().id).or_insert_with(new)
    }

    fn add_work(&mut self, comm: &Comm, phase: usize, work: LocalWork<'a>) {
        if !work.is_empty() {
            grown(&mut self.work, phase).push((work, comm.device().clone()));
        }
    }

    /// Makes preparing fail, on all ranks.
    pub fn refuse(&mut self, failure: Error) {
        self.failure.get_or_insert(failure);
    }

    /// The same, for the sake of a send or receive. Its `peer` is told, if there is such a rank.
    pub fn refuse_message(&mut self, comm: &Comm, peer: usize, failure: Error) {
        if peer < comm.size() {
            let (_, context) = comm.identity();
            self.on_engine(comm).add_peer(comm.member(peer), context);
        }
        self.refuse(failure);
    }

    /// Says that the group has an operation of its own beside the schedule, which all ranks must finish in each run.
    pub fn forbid_cancelling(&mut self) {
        self.has_uncancellable = true;
    }

    /// Has all ranks of `comm` take part in the vote, by joining them in a binary tree. All of them must call it.
    pub fn involve(&mut self, comm: &Comm) {
        let (me, (_, context)) = (comm.rank(), comm.identity());
        let relatives = [me.checked_sub(1).map(|before| before / 2), Some(2 * me + 1), Some(2 * me + 2)];
        let on_engine = self.on_engine(comm);
        for rank in relatives.into_iter().flatten().filter(|&rank| rank < comm.size()) {
            on_engine.add_peer(comm.member(rank), context);
        }
    }

    pub fn add_message(&mut self, comm: &Comm, UserMessage { mut message, on_matched }: UserMessage<'a>) {
        let is_for_nccl = comm.engine().setup().routes[message.peer] == Route::Nccl;
        if is_for_nccl && message.parts.len() > 1 && message.parts.iter().all(Region::on_device) {
            self.pack(comm, &mut message).unwrap_or_else(|failure| self.refuse(failure));
        }
        let on_engine = self.on_engine(comm);
        on_engine.add(0, message);
        on_engine.on_matched.extend(on_matched.map(|tell| (on_engine.phases[0].len() - 1, tell)));
    }

    /// Puts one buffer in place of a message's parts, since NCCL takes no list.
    fn pack(&mut self, comm: &Comm, message: &mut Message<'a>) -> Result<()> {
        let buffer = Allocation::new(comm.device(), Space::Device, message.len())?;
        // SAFETY: the schedule keeps it for as long as the work that uses it.
        let packed = unsafe { buffer.region().unbound() };
        self.memory.push(buffer);
        let (parts, is_send) =
            (std::mem::replace(&mut message.parts, vec![packed]), message.direction == Direction::Send);
        let (mut copies, mut work) = (Copies::default(), LocalWork::default());
        if is_send {
            copies.pack(&parts, packed)
        } else {
            copies.unpack(packed, &parts)
        }
        work.copy(copies);
        self.add_work(comm, if is_send { 0 } else { 1 }, work);
        Ok(())
    }

    /// Adds a collective call, which all ranks of `comm` must do.
    pub fn add_schedule(
        &mut self,
        comm: &Comm,
        BoundSchedule { phases, after, key, memory }: BoundSchedule<'a>,
    ) {
        self.memory.extend(memory);
        self.add_work(comm, phases.len(), after);
        for (phase, Phase { before, pieces, .. }) in phases.into_iter().enumerate() {
            self.add_work(comm, phase, before);
            let on_engine = self.on_engine(comm);
            for transfer in transfers(comm, key, &pieces.send, &pieces.recv) {
                on_engine.add(phase, transfer.into());
            }
        }
    }

    /// Prepares it all with the peers. A failure on one rank is the same error on all that are connected to it.
    pub fn finish(mut self) -> Result<FusedSchedule<'a>> {
        let mut stages =
            Vec::from_iter(self.work.drain(..).map(|work| Stage { work, exchanges: Vec::new() }));
        let mut has_failed = self.failure.is_some();
        for on_engine in self.engines.values_mut() {
            on_engine.comm.engine().check_usable()?;
            let phases = on_engine.build(has_failed)?.unwrap_or_else(|cause| {
                (has_failed, self.failure) = (true, self.failure.take().or(cause));
                Vec::new()
            });
            for (phase, Built { prepared, lens }) in phases.into_iter().enumerate() {
                on_engine.on_matched.drain(..).for_each(|(position, tell)| tell(lens[position]));
                grown(&mut stages, phase).exchanges.push(prepared);
            }
        }

        let edges = Vec::from_iter(self.engines.values().flat_map(OnEngine::edges));
        let process = self.engines.values().next().map_or(0, OnEngine::process_number);
        let own = Outcome {
            failure: self.failure.take().map(|failure| (process, failure)),
            can_cancel: !self.has_uncancellable,
        };
        let Outcome { failure, can_cancel } = neighbour_vote(&edges, process, own, |all, other| {
            all.failure =
                all.failure.take().into_iter().chain(other.failure).min_by_key(|(process, _)| *process);
            all.can_cancel &= other.can_cancel;
        })?;
        match failure {
            Some((_, failure)) => Err(failure),
            None if has_failed => {
                Err(error!(Internal, "a peer could not prepare its group, and has not said why"))
            }
            None => {
                let comms = self.engines.into_values().map(|on_engine| on_engine.comm).collect();
                Ok(FusedSchedule::new(stages, self.memory, comms, can_cancel))
            }
        }
    }
}
