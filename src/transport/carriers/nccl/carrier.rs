//! Launches the rounds that [`Order`] decides on, one after another on one stream.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::communicator::{Communicator, Message, UniqueId};
use super::order::{self, Decision, Held, LaunchLock, Members, Order, Running, Verdict};
use crate::device::{Allocation, Device, Event, Stream};
use crate::error::{Result, error};
use crate::memory::{Copies, Place, Region, Space};
use crate::progress::{self, Backoff, Pace, Watchdog};
use crate::transport::carriers::carrier::{Bundle, Carrier, Report};
use crate::transport::transfer::{Direction, Id, Key, Native, Transfer};

/// An NCCL call that takes longer than this is connecting to peers, or loading its kernels.
const QUICK_CALL: Duration = Duration::from_millis(100);

/// What the NCCL carriers of two ranks tell each other.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum NcclMessage {
    Order(order::Message),
    /// The sender has finished with the NCCL communicator of this context.
    CollectiveCommDropped(u64),
}

/// The random numbers that each rank gives the others when NCCL starts.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The same for all engines of its process.
    lock_order: u64,
    /// Rank 0's names the engine.
    engine: u64,
}

impl Identity {
    pub fn new() -> Self {
        fn random() -> u64 {
            RandomState::new().hash_one(std::process::id())
        }
        static LOCK_ORDER: LazyLock<u64> = LazyLock::new(random);
        Self { lock_order: *LOCK_ORDER, engine: random() }
    }
}

/// A rank's part of a collective round.
///
/// `collective` names the NCCL communicator of one Rankweave communicator, by that communicator's context.
pub(crate) enum NcclCall {
    /// Sends and receives, on the NCCL communicator that it names, or else on the engine's own.
    Exchange {
        collective: Option<u64>,
        transfers: Arc<[Transfer<'static>]>,
    },
    Collect {
        collective: u64,
        native: Native,
        send: Region<'static>,
        recv: Region<'static>,
    },
    OpenCollectiveComm {
        collective: u64,
        id: UniqueId,
        members: Members,
    },
}

/// Numbers the calls of a carrier.
pub(crate) type Ticket = u64;

struct CollectiveEntry {
    comm: Box<dyn Communicator>,
    /// For each of the engine's ranks that is in it, its rank there.
    ranks: FxHashMap<usize, usize>,
}

/// A round from its launch to its end.
#[derive(Default)]
struct Launch {
    collective: Option<u64>,
    /// The matched transfers, or the call, that end with it.
    ids: Vec<Id>,
    ticket: Option<Ticket>,
    /// Holds the messages that are packed, because they are scattered or strided.
    scratch: Vec<Allocation>,
}

/// A launch that NCCL has yet to put on the stream.
struct Enqueuing {
    held: Held,
    since: Instant,
}

pub(crate) struct Nccl {
    /// `None` once abandoned.
    comm: Option<Box<dyn Communicator>>,
    collectives: FxHashMap<u64, CollectiveEntry>,
    /// For the NCCL communicator of each context, the ranks that have finished with it.
    collectives_dropped: FxHashMap<u64, usize>,
    order: Order<Bundle, (Ticket, NcclCall)>,
    latest_ticket: Ticket,
    /// For each call that has ended, whether NCCL made it. Its poster takes the entry.
    outcomes: FxHashMap<Ticket, bool>,
    /// The latest launch, and its parts. They are kept so that a launch allocates nothing.
    next: Launch,
    messages: Vec<Message>,
    packing: Copies<'static>,
    unpacking: Copies<'static>,
    enqueuing: Option<Enqueuing>,
    in_flight: VecDeque<(Launch, Event, Running)>,
    spare_events: Vec<Event>,
    /// Launches that have ended, for their empty lists.
    spare_launches: Vec<Launch>,
    stream: Stream,
    watchdog: Watchdog,
    device: Device,
}

impl Nccl {
    /// Blocks until all ranks have called it. `identities` has each one's.
    pub fn new(
        device: &Device,
        id: UniqueId,
        rank: usize,
        identities: &[Identity],
        watchdog: Watchdog,
    ) -> Result<Self> {
        let mut comm = super::start::join(device, id, rank, identities.len(), watchdog)?;
        let mut backoff = Backoff::default();
        while !comm.is_ready()? {
            backoff.pause(Pace::Idle);
        }
        let lock_orders = identities.iter().map(|identity| identity.lock_order).collect();
        Ok(Self {
            comm: Some(comm),
            collectives: FxHashMap::default(),
            collectives_dropped: FxHashMap::default(),
            order: Order::new(rank, lock_orders, LaunchLock::of_this_process(identities[0].engine)),
            latest_ticket: 0,
            outcomes: FxHashMap::default(),
            next: Launch::default(),
            messages: Vec::new(),
            packing: Copies::default(),
            unpacking: Copies::default(),
            enqueuing: None,
            in_flight: VecDeque::new(),
            spare_events: Vec::new(),
            spare_launches: Vec::new(),
            stream: device.urgent_stream()?,
            watchdog,
            device: device.clone(),
        })
    }

    /// Adds this rank's part of a round that all `members` agree on first.
    pub(crate) fn add_collective(
        &mut self,
        key: Key,
        members: Members,
        own_vote: Verdict,
        call: NcclCall,
    ) -> Ticket {
        self.latest_ticket += 1;
        self.order.add_collective(key, members, own_vote, (self.latest_ticket, call));
        self.latest_ticket
    }

    /// Adds a run of a prepared exchange.
    pub(crate) fn add_immediate(&mut self, call: NcclCall) -> Ticket {
        self.latest_ticket += 1;
        self.order.add_immediate((self.latest_ticket, call));
        self.latest_ticket
    }

    /// Once the call has ended: whether NCCL made it.
    pub(crate) fn take_outcome(&mut self, ticket: Ticket) -> Option<bool> {
        self.outcomes.remove(&ticket)
    }

    /// Keeps a communicator of these `members` under the name `context`, until all of them have dropped it.
    pub(crate) fn retire(&mut self, context: u64, comm: Box<dyn Communicator>, members: &Members) {
        self.collectives.insert(
            context,
            CollectiveEntry { comm, ranks: members.ranks.iter().copied().zip(0..).collect() },
        );
    }

    /// An NCCL communicator is freed only when all its ranks have finished with it: until then NCCL's threads may be
    /// sending what this rank's kernels have long handed over.
    pub(crate) fn free_unused_comms(&mut self) {
        let is_unused = |context: &u64, collective: &mut CollectiveEntry| {
            self.collectives_dropped.get(context) == Some(&collective.ranks.len())
        };
        for (context, _) in self.collectives.extract_if(is_unused).collect::<Vec<_>>() {
            self.collectives_dropped.remove(&context);
        }
    }

    pub(crate) fn awaited_voter(&self, key: Key) -> Option<usize> {
        self.order.awaited_voter(key)
    }

    pub(in crate::transport) fn on_message(&mut self, peer: usize, message: NcclMessage) {
        match message {
            NcclMessage::Order(message) => self.order.on_message(peer, message),
            NcclMessage::CollectiveCommDropped(collective) => {
                *self.collectives_dropped.entry(collective).or_default() += 1
            }
        }
    }

    /// Takes the agreement on rounds further. `send` gets each message for a peer, and `divert` each bundle that
    /// MPI is to carry instead.
    pub(in crate::transport) fn agree(
        &mut self,
        mut send: impl FnMut(usize, NcclMessage),
        mut divert: impl FnMut(Bundle),
    ) {
        self.order.advance();
        self.order.outbox.drain(..).for_each(|(peer, message)| send(peer, NcclMessage::Order(message)));
        for _ in 0..self.order.decisions.len() {
            match self.order.decisions.pop_front() {
                Some(Decision::DivertPair(bundles)) => bundles.into_iter().for_each(&mut divert),
                Some(Decision::SkipCall((ticket, _))) => drop(self.outcomes.insert(ticket, true)),
                Some(Decision::DeclineCall((ticket, _))) => drop(self.outcomes.insert(ticket, false)),
                launch => self.order.decisions.extend(launch),
            }
        }
    }

    /// Whether peers are waiting for a launch that this rank has agreed to.
    pub(in crate::transport) fn owes_a_launch(&self) -> bool {
        !self.order.decisions.is_empty()
    }

    /// Makes the launch that is due, if there is one. The messages from [`agree`](Self::agree) must have left.
    pub(in crate::transport) fn launch(&mut self, report: &mut Report) -> Result<()> {
        let held = match self.order.decisions.pop_front() {
            Some(Decision::LaunchPair(bundles, held)) => {
                for bundle in bundles {
                    self.add_message(bundle.direction, bundle.peer, &bundle.parts)?;
                    self.next.ids.extend(bundle.ids);
                }
                self.exchange(report).map(|()| held)
            }
            Some(Decision::LaunchCall((ticket, call), held)) => {
                self.next.ticket = Some(ticket);
                self.make_call(call, report).map(|()| held)
            }
            Some(_) => unreachable!("`agree` has carried out all other decisions"),
            None => return Ok(()),
        }?;
        self.enqueuing = Some(Enqueuing { held, since: Instant::now() });
        Ok(())
    }

    fn make_call(&mut self, call: NcclCall, report: &mut Report) -> Result<()> {
        match call {
            NcclCall::Exchange { collective, transfers } => {
                self.next.collective = collective;
                for &Transfer { direction, peer, region, .. } in &*transfers {
                    let peer =
                        collective.map_or(peer, |collective| self.collectives[&collective].ranks[&peer]);
                    self.add_message(direction, peer, &[region])?;
                    report.counters.operations += 1;
                    report.counters.bytes_sent +=
                        if direction == Direction::Send { region.len() as u64 } else { 0 };
                }
                self.exchange(report)
            }
            NcclCall::Collect { collective, native, send, recv } => {
                self.next.collective = Some(collective);
                self.device.bind()?;
                let comm = select(&mut self.comm, &mut self.collectives, Some(collective))?;
                // SAFETY: the poster keeps the memory until the call has ended, or the carrier is abandoned.
                unsafe { comm.collect(&mut self.stream, native, send, recv) }
            }
            NcclCall::OpenCollectiveComm { collective, id, members } => {
                self.free_unused_comms();
                self.next.collective = Some(collective);
                let comm =
                    super::start::join(&self.device, id, members.own, members.ranks.len(), self.watchdog)?;
                let ranks = members.ranks.iter().copied().zip(0..).collect();
                self.collectives.insert(collective, CollectiveEntry { comm, ranks });
                Ok(())
            }
        }
    }

    /// Adds one message to the next group, packed unless it is one contiguous region.
    fn add_message(&mut self, direction: Direction, peer: usize, parts: &[Region<'static>]) -> Result<()> {
        let region = match parts {
            [only] if only.is_contiguous() => *only,
            _ => {
                let scratch = self.packing_space(parts.iter().map(Region::len).sum())?;
                // SAFETY: the launch keeps the scratch until it has run.
                let packed = unsafe { scratch.region().unbound() };
                self.next.scratch.push(scratch);
                match direction {
                    Direction::Send => self.packing.pack(parts, packed),
                    Direction::Receive => self.unpacking.unpack(packed, parts),
                }
                packed
            }
        };
        self.messages.push(Message { direction, peer, region });
        Ok(())
    }

    fn packing_space(&self, len: usize) -> Result<Allocation> {
        // NCCL's kernels can use pinned memory too, which the cap does not count.
        let is_usable = |host: &Allocation| {
            let is_pinned = host.region().place() == Place::Pinned || !self.device.info().backend.is_gpu();
            is_pinned && self.stream.seen_from_kernels(host.region()) == Ok(host.region().address())
        };
        let pinned = || Allocation::at_once(&self.device, Space::Host, len).ok().filter(is_usable);
        Allocation::at_once(&self.device, Space::Device, len).or_else(|full| pinned().ok_or(full))
    }

    /// Packs the messages that were added, and hands them to NCCL as one group.
    fn exchange(&mut self, report: &mut Report) -> Result<()> {
        let comm = select(&mut self.comm, &mut self.collectives, self.next.collective)?;
        self.device.bind()?;
        // SAFETY: the transfers stay posted, and the scratch kept, until the launch has run or `abandon`
        // has stopped the stream.
        unsafe {
            report.launched(1 + self.stream.start_copies(&mut self.packing)?);
            comm.exchange(&mut self.stream, &self.messages)?;
        }
        let sends = self.messages.drain(..).filter(|message| message.direction == Direction::Send);
        report.counters.messages += sends.count() as u64;
        Ok(())
    }

    /// Finishes the latest launch once NCCL has put it on the stream.
    fn finish_enqueuing(&mut self, report: &mut Report) -> Result<()> {
        let Some(Enqueuing { since, .. }) = &self.enqueuing else { return Ok(()) };
        if !select(&mut self.comm, &mut self.collectives, self.next.collective)?.is_ready()? {
            // A thread of NCCL's does the work, and may need this core.
            report.pace = report.pace.max(Pace::KeepPolling);
            if (QUICK_CALL..self.watchdog.timeout).contains(&since.elapsed()) {
                progress::note_work();
            }
            return Ok(());
        }
        // SAFETY: as in `exchange`.
        report.counters.launches += unsafe { self.stream.start_copies(&mut self.unpacking) }? as u64;
        let event = self.stream.record_reusing(self.spare_events.pop())?;
        if let Some(Enqueuing { held, .. }) = self.enqueuing.take() {
            let launch = std::mem::replace(&mut self.next, self.spare_launches.pop().unwrap_or_default());
            self.in_flight.push_back((launch, event, held.launched()));
        }
        report.pace = Pace::Moved;
        Ok(())
    }
}

/// The NCCL communicator of a context, or else the engine's own.
fn select<'a>(
    own: &'a mut Option<Box<dyn Communicator>>,
    collectives: &'a mut FxHashMap<u64, CollectiveEntry>,
    collective: Option<u64>,
) -> Result<&'a mut Box<dyn Communicator>> {
    let comm = collective.map_or(own.as_mut(), |collective| {
        collectives.get_mut(&collective).map(|collective| &mut collective.comm)
    });
    comm.ok_or_else(|| error!(Internal, "NCCL has been stopped"))
}

impl Carrier for Nccl {
    fn start(&mut self, bundle: Bundle) {
        self.order.add_bundle(bundle.peer, bundle.direction, bundle);
    }

    fn advance(&mut self, report: &mut Report) -> Result<()> {
        self.finish_enqueuing(report)?;
        while let Some((launch, event, _)) = self.in_flight.front() {
            if !event.is_complete()? {
                return select(&mut self.comm, &mut self.collectives, launch.collective)?
                    .is_ready()
                    .map(drop);
            }
            if let Some((Launch { mut ids, ticket, mut scratch, .. }, event, _)) = self.in_flight.pop_front()
            {
                report.finished.append(&mut ids);
                self.outcomes.extend(ticket.map(|ticket| (ticket, true)));
                scratch.clear();
                self.spare_launches.push(Launch { ids, scratch, ..Launch::default() });
                self.spare_events.push(event);
                report.pace = Pace::Moved;
            }
        }
        Ok(())
    }

    fn abandon(&mut self) -> Vec<(Direction, Region<'static>)> {
        // Aborting one NCCL communicator waits for the kernels of all, so all are aborted at once.
        std::thread::scope(|scope| {
            self.collectives.drain().for_each(|(_, collective)| drop(scope.spawn(|| drop(collective))));
            self.comm = None;
        });
        // A device that has failed has also stopped.
        let _ = self.stream.synchronize();
        self.order.clear();
        self.next = Launch::default();
        self.enqueuing = None;
        self.in_flight.clear();
        Vec::new()
    }
}
