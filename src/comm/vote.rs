//! The vote: a small allreduce before data moves. By it the ranks of a communicator learn that all are making the same
//! call and that none has an error, and exchange small values: counts, or the call's own data.
//!
//! It is a dissemination algorithm. In round k a rank sends what it knows to the rank 2^k above it, so ⌈log₂ P⌉ rounds
//! reach all. A message for one rank moves in the rounds whose bits are set in its distance (Bruck's algorithm).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, error};
use crate::transport::{Engine, Key, decode, encode};

/// A rank's input to a vote, and also the vote's result.
#[derive(Debug)]
pub(crate) struct Agreement {
    /// Reduced as by `MPI_MIN`.
    pub min: u64,
    /// The size of the rank's largest message. Reduced as by `MPI_MAX`.
    pub most_bytes: usize,
    /// The number of peers that the rank sends to. Reduced as by `MPI_MAX`.
    pub most_peers: usize,
    /// The call that votes gives them their meaning. Reduced as by `MPI_BOR`.
    pub flags: u16,
    /// Reduced as by `MPI_SUM`, modulo 2⁶⁴.
    pub sum: u64,
    /// A sparse all-to-all. In the input each entry has its destination rank; in the result it has its source rank, and
    /// they are sorted by that.
    pub messages: Vec<(usize, Vec<u8>)>,
    /// An allgather: bytes for every rank. In the result these are among the messages.
    pub message_to_all: Option<Vec<u8>>,
}

impl Default for Agreement {
    fn default() -> Self {
        Self {
            min: u64::MAX,
            most_bytes: 0,
            most_peers: 0,
            flags: 0,
            sum: 0,
            messages: Vec::new(),
            message_to_all: None,
        }
    }
}

/// The partial result of a vote. Merging is idempotent, because a rank can be heard from twice.
#[derive(Serialize, Deserialize)]
struct Knowledge {
    /// The first and last of the ranks' calls in alphabetical order. They are equal if all make the same call.
    first_call: CallText,
    last_call: CallText,
    /// That of the lowest rank that has one.
    fault: Option<Fault>,
    any_healthy: bool,
    min: u64,
    most_bytes: usize,
    most_peers: usize,
    flags: u16,
    messages_to_all: std::collections::BTreeMap<usize, Vec<u8>>,
}

/// The description of a call, and the lowest rank that is known to make it.
#[derive(Serialize, Deserialize)]
struct CallText {
    text: String,
    rank: usize,
}

#[derive(Serialize, Deserialize)]
struct Fault {
    rank: usize,
    error: Error,
}

/// A message on its way through the rounds.
#[derive(Serialize, Deserialize)]
struct Addressed {
    from: usize,
    to: usize,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

impl Knowledge {
    fn merge(&mut self, other: Self) {
        let (first, last) = (other.first_call, other.last_call);
        // Between equal calls, the lower rank wins.
        if first.text.cmp(&self.first_call.text).then(first.rank.cmp(&self.first_call.rank)).is_lt() {
            self.first_call = first;
        }
        if self.last_call.text.cmp(&last.text).then(last.rank.cmp(&self.last_call.rank)).is_lt() {
            self.last_call = last;
        }
        self.fault = self.fault.take().into_iter().chain(other.fault).min_by_key(|fault| fault.rank);
        self.any_healthy |= other.any_healthy;
        self.min = self.min.min(other.min);
        self.most_bytes = self.most_bytes.max(other.most_bytes);
        self.most_peers = self.most_peers.max(other.most_peers);
        self.flags |= other.flags;
        self.messages_to_all.extend(other.messages_to_all);
    }

    fn verdict(&mut self) -> Result<()> {
        let CallText { text: one, rank } = &self.first_call;
        let CallText { text: other, rank: other_rank } = &self.last_call;
        let error = match self.fault.take() {
            Some(Fault { rank, error }) if self.any_healthy => error.within(format_args!("rank {rank}")),
            Some(fault) => fault.error,
            None if one == other => return Ok(()),
            None => error!(
                Invalid,
                "the ranks disagree: rank {rank} calls {one}, but rank {other_rank} calls {other}"
            ),
        };
        Err(error.agreed())
    }
}

/// A sum in which every rank counts exactly once, although the last round can bring news of some a second time.
///
/// Before round k, `window` covers the 2^k ranks up to this one, and `remainder` as many as the lowest k bits of P say.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Sum {
    window: u64,
    remainder: u64,
}

impl Sum {
    /// Takes in that of the rank `distance` below.
    fn merge(&mut self, other: Self, distance: usize, ranks: usize) {
        if ranks & distance != 0 {
            self.remainder = self.window.wrapping_add(other.remainder);
        }
        self.window = self.window.wrapping_add(other.window);
    }

    fn total(self, ranks: usize) -> u64 {
        if ranks.is_power_of_two() { self.window } else { self.remainder }
    }
}

/// The part of a communicator that a vote needs. Unlike a `Comm`, it does not keep the communicator open.
#[derive(Clone)]
pub(super) struct Voters {
    pub engine: Engine,
    /// For each rank here, its rank in the first communicator, by which the engine knows it.
    pub members: Arc<[usize]>,
    pub rank: usize,
    /// While this flag is set, nobody is waiting for the vote, and so it has no timeout.
    pub is_untimed: Option<Arc<AtomicBool>>,
}

impl Voters {
    pub async fn vote(&self, key: Key, call: &str, agreement: Result<Agreement>) -> Result<Agreement> {
        let (me, size) = (self.rank, self.members.len());
        self.engine.check_usable()?;
        let (agreement, fault) = match agreement {
            Ok(agreement) => (agreement, None),
            Err(error) => (Agreement::default(), Some(Fault { rank: me, error })),
        };
        let mut known = Knowledge {
            first_call: CallText { text: call.into(), rank: me },
            last_call: CallText { text: call.into(), rank: me },
            any_healthy: fault.is_none(),
            fault,
            min: agreement.min,
            most_bytes: agreement.most_bytes,
            most_peers: agreement.most_peers,
            flags: agreement.flags,
            messages_to_all: agreement.message_to_all.map(|bytes| (me, bytes)).into_iter().collect(),
        };
        let mut sum = Sum { window: agreement.sum, remainder: 0 };
        let mut messages: Vec<_> =
            agreement.messages.into_iter().map(|(to, bytes)| Addressed { from: me, to, bytes }).collect();
        for distance in (0..usize::BITS).map(|round| 1 << round).take_while(|&distance| distance < size) {
            let onward: Vec<_> = messages
                .extract_if(.., |message| ((message.to + size - me) % size) & distance != 0)
                .collect();
            self.engine.send_note(
                self.members[(me + distance) % size],
                key,
                encode(&(&known, sum, onward)),
            )?;
            let is_untimed = || self.is_untimed.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
            let from = self.members[(me + size - distance) % size];
            let note = self.engine.recv_note(from, key, is_untimed, || format!("join {call}")).await?;
            let (heard, their_sum, arrived): (Knowledge, Sum, Vec<Addressed>) = decode(&note)?;
            known.merge(heard);
            sum.merge(their_sum, distance, size);
            messages.extend(arrived);
        }
        known.verdict()?;
        let mut messages: Vec<_> = messages
            .into_iter()
            .map(|message| (message.from, message.bytes))
            .chain(known.messages_to_all)
            .collect();
        messages.sort_by_key(|(from, _)| *from);
        Ok(Agreement {
            min: known.min,
            most_bytes: known.most_bytes,
            most_peers: known.most_peers,
            flags: known.flags,
            sum: sum.total(size),
            messages,
            message_to_all: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_counts_every_rank_once() {
        for ranks in 1..=64usize {
            let mut sums = Vec::from_iter((0..ranks).map(|rank| Sum { window: 1 << rank, remainder: 0 }));
            for distance in (0..6).map(|round| 1 << round).take_while(|&distance| distance < ranks) {
                let sent = sums.clone();
                for (rank, sum) in sums.iter_mut().enumerate() {
                    sum.merge(sent[(rank + ranks - distance) % ranks], distance, ranks);
                }
            }
            assert!(sums.iter().all(|sum| sum.total(ranks) == u64::MAX >> (64 - ranks)), "{ranks} ranks");
        }
    }
}
