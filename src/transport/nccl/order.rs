//! Puts the NCCL transfers of all ranks into one order.
//!
//! An NCCL kernel holds its stream until its peers have run theirs, so ranks that launch transfers
//! in different orders deadlock. Here each transfer gets a time that its two ranks agree on, by
//! Skeen's algorithm: the receiver proposes one, and the sender fixes it, no earlier. Both launch
//! in order of time, so the earliest unfinished transfer can always run.
//!
//! A rank launches only once its peer has said that it is ready, which that rank says only when its
//! peers in all earlier transfers have said so too. A launched kernel then never depends on further
//! messages from any host, which may by then be stuck in a driver call that waits for that kernel.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

/// The sending rank, and its number for the transfer.
pub(crate) type Name = (usize, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp {
    pub time: u64,
    pub name: Name,
}

struct Entry<T> {
    /// The peer and the work. `None` while the time is only proposed.
    work: Option<(usize, T)>,
    announced: bool,
    peer_ready: bool,
}

pub(super) struct Order<T> {
    clock: u64,
    entries: BTreeMap<Stamp, Entry<T>>,
    times: FxHashMap<Name, u64>,
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        Self { clock: 0, entries: BTreeMap::new(), times: FxHashMap::default() }
    }
}

impl<T> Order<T> {
    /// The receiver's proposal. It holds back all that is later until it is fixed or forgotten.
    pub fn propose(&mut self, name: Name) -> u64 {
        let time = self.decide(0);
        self.insert(Stamp { time, name }, None);
        time
    }

    /// The sender's answer to a proposal.
    pub fn decide(&mut self, proposal: u64) -> u64 {
        self.clock = proposal.max(self.clock + 1);
        self.clock
    }

    pub fn fix(&mut self, stamp: Stamp, peer: usize, work: T) {
        self.forget(stamp.name);
        self.clock = self.clock.max(stamp.time);
        self.insert(stamp, Some((peer, work)));
    }

    fn insert(&mut self, stamp: Stamp, work: Option<(usize, T)>) {
        self.times.insert(stamp.name, stamp.time);
        self.entries.insert(stamp, Entry { work, announced: false, peer_ready: false });
    }

    pub fn forget(&mut self, name: Name) {
        if let Some(time) = self.times.remove(&name) {
            self.entries.remove(&Stamp { time, name });
        }
    }

    /// Calls `tell` once for each transfer that this rank is ready for, with its peer.
    pub fn announce(&mut self, mut tell: impl FnMut(Name, usize)) {
        // A peer answers in order, so its own missing answers need not hold up what it is told.
        let mut unanswered = None;
        for (stamp, entry) in &mut self.entries {
            let Some((peer, _)) = entry.work else { break };
            if unanswered.is_some_and(|other| other != peer) {
                break;
            }
            if !std::mem::replace(&mut entry.announced, true) {
                tell(stamp.name, peer);
            }
            unanswered = unanswered.or((!entry.peer_ready).then_some(peer));
        }
    }

    pub fn peer_is_ready(&mut self, name: Name) {
        if let Some(entry) =
            self.times.get(&name).and_then(|&time| self.entries.get_mut(&Stamp { time, name }))
        {
            entry.peer_ready = true;
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// How many transfers may be launched now.
    pub fn ready(&self) -> usize {
        self.entries.values().take_while(|entry| entry.announced && entry.peer_ready).count()
    }

    /// Takes the first transfer, which must be ready.
    pub fn pop(&mut self) -> Option<T> {
        let (stamp, entry) = self.entries.pop_first()?;
        self.times.remove(&stamp.name);
        entry.work.map(|(_, work)| work)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    enum Message {
        Offer,
        Accept(u64),
        Start(u64),
        Ready,
    }

    /// Messages arrive in a random order, and a rank that has launched a transfer hears nothing
    /// until its peer has launched it too.
    #[test]
    fn launches_never_deadlock() {
        const RANKS: usize = 5;
        for seed in 0..200 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut orders: Vec<Order<(Name, usize)>> = (0..RANKS).map(|_| Order::default()).collect();
            let mut links: Vec<VecDeque<(Name, Message)>> =
                (0..RANKS * RANKS).map(|_| VecDeque::new()).collect();
            let (mut launched, mut open) = (vec![VecDeque::<(Name, usize)>::new(); RANKS], 40);
            for id in 0..open {
                let from = rng.random_range(0..RANKS);
                let to = (from + rng.random_range(1..RANKS)) % RANKS;
                links[from * RANKS + to].push_back(((from, id), Message::Offer));
            }
            for _ in 0..20_000 {
                let (from, me) = (rng.random_range(0..RANKS), rng.random_range(0..RANKS));
                if let Some(&(name, peer)) = launched[me].front() {
                    if launched[peer].front() == Some(&(name, me)) {
                        launched[me].pop_front();
                        launched[peer].pop_front();
                        open -= 1;
                    }
                    continue;
                }
                let Some((name, message)) = links[from * RANKS + me].pop_front() else { continue };
                let (order, reply) = (&mut orders[me], &mut links[me * RANKS + from]);
                match message {
                    Message::Offer => reply.push_back((name, Message::Accept(order.propose(name)))),
                    Message::Accept(proposal) => {
                        let time = order.decide(proposal);
                        order.fix(Stamp { time, name }, from, (name, from));
                        reply.push_back((name, Message::Start(time)));
                    }
                    Message::Start(time) => order.fix(Stamp { time, name }, from, (name, from)),
                    Message::Ready => order.peer_is_ready(name),
                }
                order.announce(|name, peer| links[me * RANKS + peer].push_back((name, Message::Ready)));
                launched[me].extend((0..order.ready()).map(|_| order.pop().unwrap()));
            }
            assert_eq!(open, 0, "seed {seed}");
        }
    }
}
