//! Turns a group's messages and collective calls into one [`FusedSchedule`], and into the [`QueuedRuns`] that do the
//! same on a stream.
//!
//! Phase n of every collective call joins phase n of the others, and the messages join phase 0. So each phase takes one
//! launch and one small message for each peer, however many operations the group has.
//!
//! Only the ranks that the operations involve take part, and a rank knows only its own peers. So where all have to
//! agree, they use a [`neighbour_vote`].

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use super::bound_schedule::{BoundSchedule, Phase};
use super::counted::CountedCall;
use super::fused::{FusedSchedule, Stage};
use super::local_work::LocalWork;
use super::packed::Packed;
use super::pieces::transfers;
use super::queued_runs::{Bound, QueuedRuns};
use super::queuing::Queuing;
use crate::comm::{Comm, Edge, neighbour_vote};
use crate::device::{Allocation, Device};
use crate::error::{Error, Result, ensure, error};
use crate::memory::{Copies, Region, Space, Strided};
use crate::transport::{
    Built, Direction, Introduction, Key, Message, Mode, PeerInfo, PersistentBuilder, ProgramBuilder, Route,
    Runs, Tag, Transfer, Unmappable,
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
    failure: Objection,
    can_cancel: bool,
    /// Why no stream can run the group, and why none can while the program goes on.
    not_on_streams: Objection,
    no_thread: Objection,
    has_counted_calls: bool,
    /// The least of all ranks' random numbers.
    group_id: u64,
}

/// That of the process with the lowest number that has one, with that number.
type Objection = Option<(u64, Error)>;

impl Outcome {
    fn merge(&mut self, other: Self) {
        let first = |own: &mut Objection, other| {
            *own = own.take().into_iter().chain(other).min_by_key(|(process, _)| *process)
        };
        first(&mut self.failure, other.failure);
        first(&mut self.not_on_streams, other.not_on_streams);
        first(&mut self.no_thread, other.no_thread);
        self.can_cancel &= other.can_cancel;
        self.has_counted_calls |= other.has_counted_calls;
        self.group_id = self.group_id.min(other.group_id);
    }
}

/// The fields drop in this order: the work before its memory.
#[derive(Default)]
pub(crate) struct Fusing<'a> {
    /// By the id of the engine, which all ranks go through in the same order.
    engines: BTreeMap<u128, OnEngine<'a>>,
    /// What comes before each phase.
    work: Vec<Vec<(LocalWork<'a>, Device)>>,
    queuing: Queuing<'a>,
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
        Edge {
            engine: self.comm.engine(),
            peer,
            key: Key { context, tag: Tag::Preparing },
            task: "prepare a group",
        }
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
        in_team.for_each(|&rank| _ = self.peers.entry(rank).or_insert(context));
        let edges = Vec::from_iter(self.edges());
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

    /// Exchanges what the ranks' streams need to know of each other, once all have prepared the group.
    fn introduce(&self, builder: ProgramBuilder<'a>, group_id: u64) -> Result<Bound<'a>> {
        let (own, edge) = (builder.introductions(), |peer: usize| self.edge(peer, self.peers[&peer]));
        own.iter().try_for_each(|(&peer, introduction)| edge(peer).send(introduction))?;
        let theirs = own.keys().map(|&peer| Ok((peer, edge(peer).receive::<Introduction>()?)));
        let program = builder.finish(theirs.collect::<Result<_>>()?, group_id);
        let mut program = self.comm.or_poison(program)?;
        // The first enqueuing is then as quick as any. If it fails, that one tries again.
        if program.is_local() && !self.comm.device().is_cpu() {
            program.lower().unwrap_or_else(|why| log::debug!("{why}"));
        }
        Ok(Bound { program, comm: self.comm.clone(), group_id })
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
            self.queuing.add_work(phase, &work);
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

    /// Says that the group has an operation that only the host can start.
    pub fn forbid_enqueuing(&mut self, why: Error) {
        self.queuing.refusal.get_or_insert(why);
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

    /// Adds a send or receive of `array`, through a buffer.
    pub fn add_strided(&mut self, comm: &Comm, transfer: Transfer<'a>, array: Strided<'a>) {
        let region = Packed::new(comm.device(), &[array]).and_then(|packed| {
            match transfer.direction {
                Direction::Send => self.add_work(comm, 0, packed.work(packed.packing())?),
                Direction::Receive => self.add_work(comm, 1, packed.work(packed.unpacking())?),
            }
            self.memory.push(packed.memory);
            Ok(packed.region)
        });
        // After a failure the message is added all the same, so that its peer is told.
        let parts = region.map_err(|failure| self.refuse(failure));
        self.add_message(comm, UserMessage { message: Message::new(transfer, parts), on_matched: None });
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

    fn add_phases(&mut self, comm: &Comm, schedule: &BoundSchedule<'a>, runs: Runs) {
        let on_engine = self.on_engine(comm);
        for (phase, Phase { pieces, .. }) in schedule.phases.iter().enumerate() {
            let transfers = transfers(comm, schedule.key, &pieces.send, &pieces.recv);
            let are_joined = |one: &Transfer<'_>, next: &Transfer<'_>| {
                schedule.joins_pieces && (one.peer, one.direction) == (next.peer, next.direction)
            };
            for parts in transfers.chunk_by(are_joined) {
                on_engine.add(
                    phase,
                    Message { runs, ..Message::new(parts[0], parts.iter().map(|part| part.region)) },
                );
            }
        }
    }

    fn add_all_peers(&mut self, comm: &Comm) {
        let (on_engine, (_, context)) = (self.on_engine(comm), comm.identity());
        (0..comm.size()).for_each(|rank| on_engine.add_peer(comm.member(rank), context));
    }

    /// Adds a collective call. All ranks of `comm` must call it, as they must the next three.
    pub fn add_schedule(&mut self, comm: &Comm, schedule: BoundSchedule<'a>) {
        self.add_phases(comm, &schedule, Runs::All);
        let BoundSchedule { phases, after, memory, .. } = schedule;
        self.memory.extend(memory);
        let all_work = phases.into_iter().map(|phase| phase.before).chain([after]);
        all_work.enumerate().for_each(|(phase, work)| self.add_work(comm, phase, work));
    }

    /// Adds a barrier among ranks that IPC joins. Its messages are of host memory, which streams do without.
    pub fn add_barrier(&mut self, comm: &Comm, schedule: BoundSchedule<'a>) {
        self.add_phases(comm, &schedule, Runs::FromHost);
        self.memory.extend(schedule.memory);
        self.add_all_peers(comm);
        self.queuing.add_barrier(comm);
    }

    /// Adds a collective call for streams alone. The schedule must outlive the result of [`finish`](Self::finish).
    pub fn add_for_streams(&mut self, comm: &Comm, schedule: &BoundSchedule<'a>) {
        self.add_phases(comm, schedule, Runs::OnStreams);
        let all_work = schedule.phases.iter().map(|phase| &phase.before).chain([&schedule.after]);
        all_work.enumerate().for_each(|(phase, work)| self.queuing.add_work(phase, work));
    }

    pub fn add_counted(&mut self, comm: &Comm, call: CountedCall<'a>) -> Result<()> {
        self.add_all_peers(comm);
        self.queuing.add_counted(comm, call)
    }

    /// This rank's script for streams, and why it needs a progress thread that it cannot have.
    fn script(&mut self) -> Result<Option<(ProgramBuilder<'a>, Option<Error>)>> {
        self.queuing.refusal.take().map_or(Ok(()), Err)?;
        let Some(OnEngine { comm, .. }) = self.engines.values().next() else { return Ok(None) };
        ensure!(self.engines.len() == 1, "its communicators are not all split from one");
        let (builder, uses_mpi) = self.queuing.finish(comm)?;
        let because = format!(
            "rank {} has host memory for a peer, or a peer that only MPI reaches",
            comm.engine().setup().rank
        );
        let no_thread = comm.engine().allows_progress_thread().err().filter(|_| uses_mpi);
        Ok(Some((builder, no_thread.map(|why| why.within(because)))))
    }

    /// Prepares it all with the peers. A failure on one rank is the same error on all that are connected to it.
    pub fn finish(mut self) -> Result<(FusedSchedule<'a>, QueuedRuns<'a>)> {
        let mut stages =
            Vec::from_iter(self.work.drain(..).map(|work| Stage { work, exchanges: Vec::new() }));
        let mut has_failed = self.failure.is_some();
        for on_engine in self.engines.values_mut() {
            on_engine.comm.engine().check_usable()?;
            let phases = on_engine.build(has_failed)?.unwrap_or_else(|cause| {
                (has_failed, self.failure) = (true, self.failure.take().or(cause));
                Vec::new()
            });
            for (phase, Built { prepared, queued, lens }) in phases.into_iter().enumerate() {
                on_engine.on_matched.drain(..).for_each(|(position, tell)| tell(lens[position]));
                grown(&mut stages, phase).exchanges.push(prepared);
                self.queuing.phases.push(queued);
            }
        }

        let script = if has_failed { Ok(None) } else { self.script() };
        let edges = Vec::from_iter(self.engines.values().flat_map(OnEngine::edges));
        let process = self.engines.values().next().map_or(0, OnEngine::process_number);
        let objection = |why: Option<&Error>| why.map(|why| (process, why.clone()));
        let own = Outcome {
            failure: objection(self.failure.as_ref()),
            can_cancel: !self.has_uncancellable,
            not_on_streams: objection(script.as_ref().err()),
            no_thread: objection(script.iter().flatten().find_map(|(_, no_thread)| no_thread.as_ref())),
            has_counted_calls: !self.queuing.faults.is_empty(),
            group_id: RandomState::new().hash_one(process),
        };
        let all = neighbour_vote(&edges, process, own, Outcome::merge)?;
        match (all.failure, &all.not_on_streams) {
            (Some((_, failure)), _) => return Err(failure),
            _ if has_failed => {
                return Err(error!(Internal, "a peer could not prepare its group, and has not said why"));
            }
            (_, Some((_, why))) if all.has_counted_calls => {
                return Err(why
                    .clone()
                    .within("a group with sizes on the device runs on a stream, and this one cannot"));
            }
            _ => {}
        }

        let mut queued = QueuedRuns::default();
        let can_run = all.not_on_streams.is_none() && (all.no_thread.is_none() || all.has_counted_calls);
        if let (true, Ok(Some((builder, _))), Some(on_engine)) =
            (can_run, script, self.engines.values().next())
        {
            queued.bound = Some(on_engine.introduce(builder, all.group_id)?);
            queued.own_stream = on_engine.comm.or_poison(
                all.has_counted_calls.then(|| on_engine.comm.device().urgent_stream()).transpose(),
            )?;
        }
        queued.refusal =
            all.not_on_streams.or(all.no_thread).map(|(_, why)| why.within("the group cannot be enqueued"));
        queued.faults = self.queuing.faults;
        let comms = self.engines.into_values().map(|on_engine| on_engine.comm).collect();
        Ok((FusedSchedule::new(stages, self.memory, comms, all.can_cancel), queued))
    }
}
