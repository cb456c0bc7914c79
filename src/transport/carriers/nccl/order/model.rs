//! Runs [`Order`] for random programs against a model of the least that NCCL promises.
//!
//! - A stream runs its groups one after another, and a process runs one stream at a time.
//! - A group runs its transfers in the worst order: first any whose other half is not in the peer's running
//!   group. So a group ends only together with all that it touches, and these must all be complete.
//! - Sends meet receives in the order in which they were issued, with no tags.
//! - A launch may block the host until its group has ended, and messages take any time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::lock::{LaunchLock, Running};
use super::message::{Message, Verdict};
use super::vote::Members;
use super::{Decision, Order};
use crate::transport::transfer::{Direction, Key, Tag};

/// The independent engines, each of all ranks, in every process.
const ENGINES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Transfer {
    from: usize,
    to: usize,
    /// The operation of the program that it belongs to.
    operation: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// One send and its receive.
    Matched,
    Collective,
    /// A run of a prepared exchange. These are all of one communicator.
    Immediate,
}

struct Operation {
    kind: Kind,
    engine: usize,
    members: Arc<[usize]>,
    transfers: Vec<Transfer>,
    /// A rank whose memory does not suit NCCL.
    decliner: Option<usize>,
}

/// A rank's part of one NCCL group.
struct Group {
    /// The engine, and whether the communicator is the prepared exchanges' own.
    communicator: (usize, bool),
    transfers: Vec<Transfer>,
    blocks_host: bool,
    _running: Option<Running>,
}

/// The ranks' streams.
struct Nccl {
    streams: Vec<VecDeque<Group>>,
    /// For each rank, the longest chain of groups that has led up to its latest.
    depths: Vec<usize>,
}

impl Nccl {
    fn new(ranks: usize) -> Self {
        Self { streams: (0..ranks).map(|_| VecDeque::new()).collect(), depths: vec![0; ranks] }
    }

    /// Ends the first group of `rank` and those that it touches, if they can end. Returns them with their ranks.
    fn run(&mut self, rank: usize) -> Vec<(usize, Group)> {
        let (mut touched, mut unchecked) = (BTreeSet::from([rank]), vec![rank]);
        while let Some(rank) = unchecked.pop() {
            let Some(group) = self.streams[rank].front() else { return Vec::new() };
            let peers: BTreeSet<_> = group.transfers.iter().map(|one| one.from + one.to - rank).collect();
            for peer in peers {
                let with = |group: &Group, other: usize| {
                    Vec::from_iter(
                        group.transfers.iter().copied().filter(|one| [one.from, one.to].contains(&other)),
                    )
                };
                let own = with(group, peer);
                let theirs =
                    self.streams[peer].front().filter(|other| other.communicator == group.communicator);
                let Some(theirs) = theirs.map(|other| with(other, rank)).filter(|all| all.len() == own.len())
                else {
                    return Vec::new();
                };
                assert_eq!(own, theirs, "a send has met the wrong receive");
                unchecked.extend(touched.insert(peer).then_some(peer));
            }
        }
        let depth = 1 + touched.iter().map(|&rank| self.depths[rank]).max().unwrap();
        touched.iter().for_each(|&rank| self.depths[rank] = depth);
        touched.into_iter().map(|rank| (rank, self.streams[rank].pop_front().unwrap())).collect()
    }
}

/// The engine's own messages, as far as they bear on the order.
enum Control {
    Accept(Transfer),
    Start(Transfer),
    Order(Message),
}

struct Process {
    orders: Vec<Order<Transfer, usize>>,
    /// By engine and sender.
    inbox: BTreeMap<(usize, usize), VecDeque<Control>>,
    /// The operations that it starts together and waits for. The last is next.
    batches: Vec<Vec<usize>>,
    unfinished: BTreeSet<usize>,
    /// Sends that were accepted before they were posted, as an offer would have found their receives.
    accepted: BTreeSet<Transfer>,
}

#[derive(Debug, Default)]
struct Tally {
    diverted: usize,
    declined: usize,
    launched_calls: usize,
    depth: usize,
}

struct World {
    operations: Vec<Operation>,
    processes: Vec<Process>,
    nccl: Nccl,
    rng: SmallRng,
    /// For each operation, whether NCCL has carried it, as the first rank to end it found.
    by_nccl: BTreeMap<usize, bool>,
    tally: Tally,
}

impl World {
    /// Each rank cuts its operations into batches at random, unless `cuts` is 0, and shuffles each batch.
    fn new(ranks: usize, operations: Vec<Operation>, cuts: f64, mut rng: SmallRng) -> Self {
        let lock_orders: Vec<u64> = (0..ranks).map(|_| rng.random()).collect();
        let process = |rank: usize| {
            let mut batches = vec![Vec::new()];
            for index in (0..operations.len()).filter(|&index| operations[index].members.contains(&rank)) {
                batches.extend(rng.random_bool(cuts).then(Vec::new));
                batches.last_mut().unwrap().push(index);
            }
            for batch in &mut batches {
                let is_immediate = |index: &usize| operations[*index].kind == Kind::Immediate;
                let mut in_order = batch.clone().into_iter().filter(is_immediate);
                batch.shuffle(&mut rng);
                batch
                    .iter_mut()
                    .filter(|index| is_immediate(index))
                    .for_each(|index| *index = in_order.next().unwrap());
            }
            batches.reverse();
            let state = Arc::default();
            let order = |engine| Order::new(rank, lock_orders.clone(), LaunchLock::sharing(&state, engine));
            Process {
                orders: (0..ENGINES as u64).map(order).collect(),
                inbox: BTreeMap::new(),
                batches,
                unfinished: BTreeSet::new(),
                accepted: BTreeSet::new(),
            }
        };
        let processes = (0..ranks).map(process).collect();
        Self {
            operations,
            processes,
            nccl: Nccl::new(ranks),
            rng,
            by_nccl: BTreeMap::new(),
            tally: Tally::default(),
        }
    }

    fn send(&mut self, engine: usize, from: usize, to: usize, message: Control) {
        self.processes[to].inbox.entry((engine, from)).or_default().push_back(message);
    }

    fn start_send(&mut self, transfer: Transfer) {
        let engine = self.operations[transfer.operation].engine;
        self.processes[transfer.from].orders[engine].add_bundle(transfer.to, Direction::Send, transfer);
        self.send(engine, transfer.from, transfer.to, Control::Start(transfer));
    }

    fn own_transfers(&self, rank: usize, operation: usize) -> Vec<Transfer> {
        let all = self.operations[operation].transfers.iter().copied();
        all.filter(|one| one.from == rank || one.to == rank).collect()
    }

    fn post(&mut self, rank: usize, index: usize) {
        let own = self.own_transfers(rank, index);
        let (&Operation { kind, engine, ref members, decliner, .. }, process) =
            (&self.operations[index], &mut self.processes[rank]);
        match kind {
            Kind::Matched if own[0].to == rank => {
                self.send(engine, rank, own[0].from, Control::Accept(own[0]))
            }
            Kind::Matched if process.accepted.remove(&own[0]) => self.start_send(own[0]),
            Kind::Matched => {}
            Kind::Immediate if own.is_empty() => return,
            Kind::Immediate => process.orders[engine].add_immediate(index),
            Kind::Collective => {
                let own_vote = match own.len() {
                    _ if decliner == Some(rank) => Verdict::Decline,
                    0 => Verdict::Nothing,
                    _ => Verdict::Launch,
                };
                let place = members.iter().position(|&member| member == rank).unwrap();
                let key = Key {
                    context: (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15),
                    tag: Tag::Collective(0),
                };
                process.orders[engine].add_collective(
                    key,
                    Members { ranks: members.clone(), own: place },
                    own_vote,
                    index,
                );
            }
        }
        self.processes[rank].unfinished.insert(index);
    }

    fn end(&mut self, rank: usize, operation: usize, by_nccl: bool) {
        assert_eq!(
            *self.by_nccl.entry(operation).or_insert(by_nccl),
            by_nccl,
            "the ranks chose different carriers"
        );
        assert!(self.processes[rank].unfinished.remove(&operation));
    }

    /// Delivers one message to `rank`. False if there is none.
    fn deliver(&mut self, rank: usize) -> bool {
        let process = &mut self.processes[rank];
        if process.inbox.is_empty() {
            return false;
        }
        let line @ (engine, from) =
            *process.inbox.keys().nth(self.rng.random_range(0..process.inbox.len())).unwrap();
        let message = process.inbox.get_mut(&line).unwrap().pop_front().unwrap();
        process.inbox.retain(|_, messages| !messages.is_empty());
        match message {
            Control::Accept(transfer) if process.unfinished.contains(&transfer.operation) => {
                self.start_send(transfer)
            }
            Control::Accept(transfer) => drop(process.accepted.insert(transfer)),
            Control::Start(transfer) => process.orders[engine].add_bundle(from, Direction::Receive, transfer),
            Control::Order(message) => process.orders[engine].on_message(from, message),
        }
        true
    }

    fn carry_out(&mut self, rank: usize, engine: usize, decision: Decision<Transfer, usize>) {
        let (transfers, held, is_immediate) = match decision {
            Decision::LaunchPair(bundles, held) => (bundles, held, false),
            Decision::LaunchCall(call, held) => {
                self.tally.launched_calls += 1;
                (self.own_transfers(rank, call), held, self.operations[call].kind == Kind::Immediate)
            }
            Decision::DivertPair(bundles) => {
                self.tally.diverted += 1;
                return bundles.into_iter().for_each(|bundle| self.end(rank, bundle.operation, false));
            }
            Decision::SkipCall(call) => return self.end(rank, call, true),
            Decision::DeclineCall(call) => {
                self.tally.declined += 1;
                return self.end(rank, call, false);
            }
        };
        let stream = &mut self.nccl.streams[rank];
        assert!(stream.iter().all(|group| group.communicator.0 == engine), "two streams run at once");
        stream.push_back(Group {
            communicator: (engine, is_immediate),
            transfers,
            // A run that starts at once has connected when it was prepared.
            blocks_host: !is_immediate && self.rng.random_bool(0.5),
            _running: Some(held.launched()),
        });
    }

    /// Lets the GPU and the host of `rank` each do something. False if neither could.
    fn step(&mut self, rank: usize) -> bool {
        let ended = self.nccl.run(rank);
        let mut has_moved = !ended.is_empty();
        for (rank, group) in ended {
            let operations: BTreeSet<_> = group.transfers.iter().map(|transfer| transfer.operation).collect();
            operations.into_iter().for_each(|operation| self.end(rank, operation, true));
        }
        if self.nccl.streams[rank].iter().any(|group| group.blocks_host) {
            return has_moved;
        }
        if self.processes[rank].unfinished.is_empty()
            && let Some(batch) = self.processes[rank].batches.pop()
        {
            batch.into_iter().for_each(|index| self.post(rank, index));
            has_moved = true;
        }
        for _ in 0..self.rng.random_range(1..4) {
            has_moved |= self.deliver(rank);
        }
        for engine in 0..ENGINES {
            let order = &mut self.processes[rank].orders[engine];
            order.advance();
            let (outbox, decisions) =
                (std::mem::take(&mut order.outbox), std::mem::take(&mut order.decisions));
            has_moved |= !(outbox.is_empty() && decisions.is_empty());
            outbox
                .into_iter()
                .for_each(|(peer, message)| self.send(engine, rank, peer, Control::Order(message)));
            decisions.into_iter().for_each(|decision| self.carry_out(rank, engine, decision));
        }
        has_moved
    }

    /// Runs the program to its end, with ranks of very different speeds.
    fn run(mut self, case: &str) -> Tally {
        const MOST_SWEEPS: usize = 100_000;
        let mut ranks: Vec<_> = (0..self.processes.len()).collect();
        let speeds: Vec<_> =
            ranks.iter().map(|_| [0.1, 0.5, 1.0][self.rng.random_range(0..3usize)]).collect();
        let mut idle_sweeps = 0;
        for _ in 0..MOST_SWEEPS {
            ranks.shuffle(&mut self.rng);
            let mut has_moved = false;
            for &rank in &ranks {
                has_moved |= (idle_sweeps > 0 || self.rng.random_bool(speeds[rank])) && self.step(rank);
            }
            if self
                .processes
                .iter()
                .all(|process| process.unfinished.is_empty() && process.batches.is_empty())
            {
                return Tally { depth: self.nccl.depths.into_iter().max().unwrap(), ..self.tally };
            }
            idle_sweeps = if has_moved { 0 } else { idle_sweeps + 1 };
            assert!(idle_sweeps < 4, "deadlock with {case}");
        }
        panic!("livelock with {case}");
    }
}

fn matched(operation: usize, engine: usize, from: usize, to: usize) -> Operation {
    let transfers = vec![Transfer { from, to, operation }];
    Operation { kind: Kind::Matched, engine, members: [from, to].into(), transfers, decliner: None }
}

/// Each member sends to about `peers` others.
fn exchange(
    operation: usize,
    kind: Kind,
    members: Arc<[usize]>,
    peers: usize,
    rng: &mut SmallRng,
) -> Operation {
    let share = (peers as f64 / members.len() as f64).min(1.0);
    let pairs =
        members.iter().flat_map(|&from| members.iter().map(move |&to| Transfer { from, to, operation }));
    let transfers = pairs.filter(|one| one.from != one.to && rng.random_bool(share)).collect();
    Operation { kind, engine: 0, members, transfers, decliner: None }
}

fn random_program(ranks: usize, rng: &mut SmallRng) -> Vec<Operation> {
    let some_ranks = |rng: &mut SmallRng| -> Arc<[usize]> {
        let mut all: Vec<_> = (0..ranks).collect();
        all.shuffle(rng);
        all[..rng.random_range(2..=ranks)].into()
    };
    let (prepared_ranks, immediate_share) = (some_ranks(rng), [0.0, 0.3][rng.random_range(0..2usize)]);
    let operation = |index| {
        let (engine, peers) = (rng.random_range(0..ENGINES), [1, 3, 12][rng.random_range(0..3usize)]);
        if rng.random_ratio(ranks as u32, ranks as u32 + 3) {
            let from = rng.random_range(0..ranks);
            matched(index, engine, from, (from + rng.random_range(1..ranks)) % ranks)
        } else if rng.random_bool(immediate_share) {
            exchange(index, Kind::Immediate, prepared_ranks.clone(), peers, rng)
        } else {
            let members = some_ranks(rng);
            let decliner = rng.random_bool(0.1).then(|| members[0]);
            Operation { engine, decliner, ..exchange(index, Kind::Collective, members, peers, rng) }
        }
    };
    (0..4 * ranks + 12).map(operation).collect()
}

#[test]
fn random_programs_end_in_nccls_worst_order() {
    let mut total = Tally::default();
    for (ranks, seeds) in [(2, 400), (3, 600), (5, 400), (16, 60), (67, 6), (256, 3)] {
        for seed in 0..seeds {
            let mut rng = SmallRng::seed_from_u64(seed);
            let (program, cuts) = (random_program(ranks, &mut rng), [0.0, 0.2, 0.7][seed as usize % 3]);
            let tally = World::new(ranks, program, cuts, rng).run(&format!("{ranks} ranks and seed {seed}"));
            total.diverted += tally.diverted;
            total.declined += tally.declined;
            total.launched_calls += tally.launched_calls;
        }
    }
    assert!(total.diverted > 0 && total.declined > 0 && total.launched_calls > 0, "{total:?}");
}

#[test]
fn an_all_to_all_is_one_group_on_every_rank() {
    for ranks in [2, 16, 256] {
        let mut rng = SmallRng::seed_from_u64(0);
        let program = vec![exchange(0, Kind::Collective, (0..ranks).collect(), ranks, &mut rng)];
        let tally = World::new(ranks, program, 0.0, rng).run("an all-to-all");
        assert_eq!([tally.launched_calls, tally.depth], [ranks, 1]);
    }
}

#[test]
fn a_halo_exchange_does_not_run_round_its_ring() {
    const RANKS: usize = 256;
    for seed in 0..10 {
        let ends = (0..RANKS).flat_map(|rank| [[rank, (rank + 1) % RANKS], [(rank + 1) % RANKS, rank]]);
        let program = ends.enumerate().map(|(index, [from, to])| matched(index, 0, from, to)).collect();
        let tally = World::new(RANKS, program, 0.0, SmallRng::seed_from_u64(seed)).run("a ring");
        assert!(tally.depth <= 16, "{tally:?}");
    }
}

/// The model must be able to fail. These ranks launch three transfers in one order, but cut it differently.
#[test]
fn the_model_stops_at_groups_that_peers_cut_differently() {
    let [first, second, third] =
        [[0, 1], [1, 2], [0, 2]].map(|[from, to]| Transfer { from, to, operation: 0 });
    let ends = |cuts: [&[&[Transfer]]; 3]| {
        let mut nccl = Nccl::new(3);
        for (stream, groups) in nccl.streams.iter_mut().zip(cuts) {
            stream.extend(groups.iter().map(|transfers| Group {
                communicator: (0, false),
                transfers: transfers.to_vec(),
                blocks_host: false,
                _running: None,
            }));
        }
        while (0..3).any(|rank| !nccl.run(rank).is_empty()) {}
        nccl.streams.iter().all(VecDeque::is_empty)
    };
    assert!(ends([&[&[first], &[third]], &[&[first], &[second]], &[&[second], &[third]]]));
    assert!(ends([&[&[first, third]], &[&[first, second]], &[&[second, third]]]));
    assert!(!ends([&[&[first, third]], &[&[first], &[second]], &[&[second], &[third]]]));
}
