//! Turns [`Action`]s into the steps that a stream takes, and the tasks that it hands to the relay.

use std::collections::{BTreeMap, BTreeSet};

use super::action::{Action, CountedExchange};
use super::flags::{ANSWER, BUSY, Flags, HEALTH, Hold, IDLE, LENT, Neighbour, POSITION, RELEASED, REQUEST};
use super::peer_health::CheckPeers;
use super::relay::{HEADER_BYTES, Parcel, Task};
use crate::device::{Binder, BoundKernel, Folding, Signal};
use crate::element::Fold;
use crate::error::Result;
use crate::memory::{Copies, Geometry, Place, RectCopy, Region, Space};
use crate::transport::carriers::{FUSED_BYTES, nccl};
use crate::transport::persistent::Message;
use crate::transport::transfer::Direction;

pub(super) enum Step {
    Signals(Vec<Signal>),
    Kernel(BoundKernel),
    Nccl(Vec<nccl::Message>),
}

/// A place in a run where the stream may wait for other ranks. Its position is one more than its index among them.
pub(super) enum Stop {
    /// For the flag at this offset in the slot of each of these neighbours.
    Flags {
        flag: usize,
        neighbours: Vec<usize>,
    },
    Relay,
    Nccl(BTreeSet<usize>),
}

pub(super) struct Lowering<'p> {
    /// The last is always a list of signals.
    pub steps: Vec<Step>,
    pub stops: Vec<Stop>,
    pub tasks: Vec<Task>,
    /// Whether the latest position is that of a stop.
    is_at_stop: bool,
    /// Present while the relay has a task: the copies that the stream makes when that is done.
    after_task: Option<Copies<'static>>,
    /// The rank of each NCCL peer in the group's NCCL communicator. Without that, MPI carries their messages.
    nccl_ranks: Option<&'p BTreeMap<usize, usize>>,
    binder: &'p mut Binder,
    flags: &'p Flags,
    /// In the order of their ranks.
    neighbours: &'p [Neighbour],
}

/// Each peer's sends, and its receives, in order. Receives come first, so that MPI has them before their messages.
fn by_pair<'m>(messages: &'m [Message<'static>]) -> impl Iterator<Item = Vec<&'m Message<'static>>> {
    let mut pairs = BTreeMap::<_, Vec<_>>::new();
    for message in messages {
        pairs.entry((message.direction == Direction::Send, message.peer)).or_default().push(message);
    }
    pairs.into_values()
}

/// The copies into and out of the buffers that stand in for messages.
#[derive(Default)]
struct Packing {
    into: Copies<'static>,
    out_of: Copies<'static>,
}

impl Packing {
    fn add(&mut self, direction: Direction, parts: &[Region<'static>], buffer: Region<'static>) {
        match direction {
            Direction::Send => self.into.pack(parts, buffer),
            Direction::Receive => self.out_of.unpack(buffer, parts),
        }
    }
}

impl<'p> Lowering<'p> {
    pub fn of(
        actions: &[Action<'static>],
        binder: &'p mut Binder,
        flags: &'p Flags,
        neighbours: &'p [Neighbour],
        nccl_ranks: Option<&'p BTreeMap<usize, usize>>,
    ) -> Result<Self> {
        let (steps, stops, tasks) = Default::default();
        let mut lowering = Self {
            steps,
            stops,
            tasks,
            is_at_stop: true,
            after_task: None,
            nccl_ranks,
            binder,
            flags,
            neighbours,
        };
        actions.iter().try_for_each(|action| lowering.add(action))?;
        lowering.set_own(POSITION, IDLE)?;
        Ok(lowering)
    }

    fn add(&mut self, action: &Action<'static>) -> Result<()> {
        match action {
            Action::Copy(copies) => self.copy(copies),
            Action::Fold(batch, fold) => self.fold(batch, *fold),
            Action::HostNests(nests) => {
                self.start_task(Task { nests: nests.clone(), ..Task::default() }, Copies::default())?;
                self.finish_task()
            }
            Action::Kernel(kernel) => self.launch(kernel.clone()),
            Action::Lend(ranks) => self.tell(ranks, LENT),
            Action::Borrow(ranks) => self.wait_for(ranks, LENT),
            Action::Release(ranks) | Action::Reclaim(ranks) if ranks.is_empty() => Ok(()),
            Action::Release(ranks) => self.check_health().and_then(|()| self.tell(ranks, RELEASED)),
            Action::Reclaim(ranks) => self.wait_for(ranks, RELEASED).and_then(|()| self.check_health()),
            Action::Nccl(messages) | Action::StartMpi(messages) if messages.is_empty() => Ok(()),
            Action::Nccl(messages) => match self.nccl_ranks {
                Some(ranks) => self.nccl(messages, ranks),
                None => self.start_mpi(messages).and_then(|()| self.finish_task()),
            },
            Action::StartMpi(messages) => self.start_mpi(messages),
            Action::StartCountedMpi(counted) => {
                let counted = Some(CountedExchange { peers: counted.peers.clone(), ..*counted });
                self.start_task(Task { counted, ..Task::default() }, Copies::default())
            }
            Action::FinishMpi => self.finish_task(),
        }
    }

    fn signal(&mut self, signal: Signal) {
        match self.steps.last_mut() {
            Some(Step::Signals(signals)) => signals.push(signal),
            _ => self.steps.push(Step::Signals(vec![signal])),
        }
    }

    fn set_own(&mut self, offset: usize, value: u32) -> Result<()> {
        let address = self.flags.0.on_device(offset)?;
        self.signal(Signal::SetLower { address, value });
        Ok(())
    }

    fn check_health(&mut self) -> Result<()> {
        self.flags.0.on_device(HEALTH).map(|address| self.signal(Signal::Wait { address, least: 0 }))
    }

    fn neighbour(&self, rank: usize) -> usize {
        self.neighbours
            .binary_search_by_key(&rank, |neighbour| neighbour.rank)
            .expect("it has been introduced")
    }

    fn tell(&mut self, ranks: &[usize], flag: usize) -> Result<()> {
        for &rank in ranks {
            let Neighbour { flags, slot_there, .. } = &self.neighbours[self.neighbour(rank)];
            let address = flags.0.on_device(slot_there + flag)?;
            self.signal(Signal::SetLower { address, value: 1 });
        }
        Ok(())
    }

    /// Says where the stream is, waits for the flags at these offsets, and clears them.
    fn stop(&mut self, stop: Stop, flags: &[usize]) -> Result<()> {
        self.stops.push(stop);
        self.is_at_stop = true;
        self.set_own(POSITION, self.stops.len() as u32)?;
        for &flag in flags {
            self.signal(Signal::Wait { address: self.flags.0.on_device(flag)?, least: 1 });
        }
        flags.iter().try_for_each(|&flag| self.set_own(flag, 0))
    }

    fn wait_for(&mut self, ranks: &[usize], flag: usize) -> Result<()> {
        let neighbours = Vec::from_iter(ranks.iter().map(|&rank| self.neighbour(rank)));
        let flags = Vec::from_iter(neighbours.iter().map(|&at| self.neighbours[at].slot_here + flag));
        if ranks.is_empty() { Ok(()) } else { self.stop(Stop::Flags { flag, neighbours }, &flags) }
    }

    fn launch(&mut self, kernel: BoundKernel) -> Result<()> {
        if std::mem::take(&mut self.is_at_stop) {
            self.set_own(POSITION, BUSY)?;
        }
        self.steps.push(Step::Kernel(kernel));
        Ok(())
    }

    fn copy_on_stream(&mut self, copies: &Copies<'_>) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        let kernel = self.binder.copies(&copies.0, self.flags.guard()?)?;
        self.launch(kernel)
    }

    fn copy(&mut self, copies: &Copies<'static>) -> Result<()> {
        let (mut first, mut on_host, mut last) = <(Copies<'_>, Copies<'_>, Copies<'_>)>::default();
        for &copy @ RectCopy { from, to } in &copies.0 {
            if self.binder.reaches(&from) && self.binder.reaches(&to) {
                first.0.push(copy);
            } else if !from.on_device() && !to.on_device() {
                on_host.0.push(copy);
            } else {
                let pinned = self.binder.allocate(Space::Host, to.len())?;
                if from.on_device() { &mut first } else { &mut on_host }.push(from, pinned);
                if from.on_device() { &mut on_host } else { &mut last }.push(pinned, to);
            }
        }
        self.copy_on_stream(&first)?;
        if on_host.is_empty() {
            return Ok(());
        }
        self.start_task(Task { before: on_host, ..Task::default() }, last).and_then(|()| self.finish_task())
    }

    fn fold(&mut self, batch: &[Folding<'static>], fold: Fold) -> Result<()> {
        if batch
            .iter()
            .flat_map(|sum| sum.terms.iter().chain([&sum.to]))
            .all(|term| self.binder.reaches(term))
        {
            return self.binder.folds(batch, fold)?.into_iter().try_for_each(|kernel| self.launch(kernel));
        }
        self.start_task(Task { sums: Some((batch.to_vec(), fold)), ..Task::default() }, Copies::default())?;
        self.finish_task()
    }

    fn start_task(&mut self, task: Task, after: Copies<'static>) -> Result<()> {
        self.finish_task()?;
        self.tasks.push(task);
        self.after_task = Some(after);
        self.set_own(REQUEST, self.tasks.len() as u32)
    }

    fn finish_task(&mut self) -> Result<()> {
        let Some(after) = self.after_task.take() else { return Ok(()) };
        self.stop(Stop::Relay, &[ANSWER]).and_then(|()| self.copy_on_stream(&after))
    }

    fn start_mpi(&mut self, messages: &[Message<'static>]) -> Result<()> {
        let pairs = Vec::from_iter(by_pair(messages));
        let len =
            |pair: &[&Message<'_>]| HEADER_BYTES + pair.iter().map(|message| message.len()).sum::<usize>();
        let room = |pair: &Vec<&Message<'_>>| len(pair).next_multiple_of(HEADER_BYTES);
        let all = self.binder.allocate(Space::Host, pairs.iter().map(room).sum())?;
        let (mut by_stream, mut by_host, mut parcels, mut start) =
            (Packing::default(), Packing::default(), Vec::new(), 0);
        for pair in &pairs {
            let (&Message { direction, peer, .. }, buffer) = (pair[0], all.bytes(start..start + len(pair)));
            let mut at = HEADER_BYTES;
            for &part in pair.iter().flat_map(|message| &message.parts) {
                let packing = if self.binder.reaches(&part) { &mut by_stream } else { &mut by_host };
                packing.add(direction, &[part], buffer.bytes(at..at + part.len()));
                at += part.len();
            }
            parcels.push(Parcel { direction, peer, buffer });
            start += room(pair);
        }
        self.copy_on_stream(&by_stream.into)?;
        let task = Task { before: by_host.into, parcels, after: by_host.out_of, ..Task::default() };
        self.start_task(task, by_stream.out_of)
    }

    /// A pair's small messages travel as one. Both ranks know the lengths, and so join them alike.
    fn nccl(&mut self, messages: &[Message<'static>], ranks: &BTreeMap<usize, usize>) -> Result<()> {
        let (mut packing, mut group) = (Packing::default(), Vec::new());
        for pair in by_pair(messages) {
            let Message { direction, peer, .. } = *pair[0];
            let (small, large): (Vec<&Message<'_>>, Vec<_>) =
                pair.iter().partition(|message| message.len() < FUSED_BYTES);
            let joined = Vec::from_iter(small.iter().flat_map(|message| &message.parts).copied());
            for parts in large.iter().map(|message| &message.parts).chain([&joined]) {
                let region = match parts[..] {
                    [] => continue,
                    [only] if only.is_contiguous() => only,
                    _ => {
                        let packed =
                            self.binder.allocate(Space::Device, parts.iter().map(Region::len).sum())?;
                        packing.add(direction, parts, packed);
                        packed
                    }
                };
                group.push(nccl::Message { direction, peer: ranks[&peer], region });
            }
        }
        let check = self.add_healths(&mut group, ranks)?;
        self.copy_on_stream(&packing.into)?;
        self.stop(Stop::Nccl(messages.iter().map(|message| message.peer).collect()), &[])?;
        self.steps.push(Step::Nccl(group));
        check.map_or(Ok(()), |kernel| self.launch(kernel))?;
        self.check_health().and_then(|()| self.copy_on_stream(&packing.out_of))
    }

    /// Adds the sender's health to what each pair has in an NCCL group. Returns the kernel that looks at those that come.
    fn add_healths(
        &mut self,
        group: &mut Vec<nccl::Message>,
        ranks: &BTreeMap<usize, usize>,
    ) -> Result<Option<BoundKernel>> {
        let peers = |direction| {
            BTreeSet::from_iter(group.iter().filter(|one| one.direction == direction).map(|one| one.peer))
        };
        let (receivers, senders, own_health) =
            (peers(Direction::Send), peers(Direction::Receive), self.flags.guard()?);
        // SAFETY: the flags outlive the steps.
        let own = unsafe { Region::new(own_health, Geometry::line(8), Place::Pinned) };
        let theirs = self.binder.allocate(Space::Device, 8 * senders.len())?;
        group.extend(receivers.into_iter().map(|peer| nccl::Message {
            direction: Direction::Send,
            peer,
            region: own,
        }));
        for (at, &peer) in senders.iter().enumerate() {
            group.push(nccl::Message {
                direction: Direction::Receive,
                peer,
                region: theirs.bytes(8 * at..8 * (at + 1)),
            });
        }
        // Both numberings of the ranks have the same order.
        let failed = ranks.iter().filter(|(_, peer)| senders.contains(peer));
        let holds = Vec::from_iter(failed.map(|(&rank, _)| Hold { by: rank, blamed: rank }.health()));
        let (healths, holds, count) =
            (self.binder.address(theirs)?, self.binder.upload(&holds)?, senders.len());
        (count > 0).then(|| self.binder.bind(CheckPeers { own_health, count, healths, holds })).transpose()
    }
}
