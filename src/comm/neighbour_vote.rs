//! A vote among ranks that know only their neighbours, as those of a halo exchange do.
//!
//! In each round a rank tells its neighbours all that it knows, so news travels one edge a round. The difficulty is to
//! know when it has reached everyone. For that the ranks elect the one with the lowest number, and report their distances
//! back to it (Peleg's algorithm). Once it has heard of no rank beyond distance d for 2(d + 1) rounds, there is none,
//! and it names the round in which all stop. That takes about three times the graph's diameter, with messages of a
//! fixed size.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::progress;
use crate::transport::{Engine, Key, decode, encode};

/// The way to a neighbour, which must have an edge with the same key to this rank.
#[derive(Clone, Copy)]
pub(crate) struct Edge<'e> {
    pub engine: &'e Engine,
    pub peer: usize,
    pub key: Key,
    /// What the neighbour has to do for its notes to come.
    pub task: &'static str,
}

impl Edge<'_> {
    pub fn send(&self, value: &impl Serialize) -> Result<()> {
        self.engine.send_note(self.peer, self.key, encode(value))
    }

    /// A failure poisons the engine, since the note might still come and be taken for a later one.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let note = self.engine.recv_note(self.peer, self.key, || false, || self.task.into());
        progress::block_on(note).and_then(|note| decode(&note)).map_err(|failure| self.engine.fail(failure))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Election {
    /// The lowest number so far.
    leader: u64,
    /// The greatest distance from it so far.
    reach: usize,
    last_round: Option<usize>,
}

impl Election {
    fn new(own: u64) -> Self {
        Self { leader: own, reach: 0, last_round: None }
    }

    /// Takes in what the neighbours have said in `round`, which counts from 1. True if that was the last.
    fn update(&mut self, own: u64, round: usize, heard: &[Self]) -> bool {
        for other in heard {
            if other.leader < self.leader {
                // The news has come the shortest way.
                *self = Self { reach: round, ..Self::new(other.leader) };
            }
            if other.leader == self.leader {
                self.reach = self.reach.max(other.reach);
                self.last_round = self.last_round.or(other.last_round);
            }
        }
        if self.leader == own && round >= 2 * (self.reach + 1) {
            self.last_round.get_or_insert(round + self.reach);
        }
        self.last_round == Some(round)
    }
}

/// Merges `value` over all ranks that `edges` connect, however indirectly. All of them must call it.
///
/// `own` is a number that no other rank has. `merge` must give the same result in any order, and if it sees a value twice.
pub(crate) fn neighbour_vote<T: Serialize + DeserializeOwned>(
    edges: &[Edge<'_>],
    own: u64,
    mut value: T,
    merge: impl Fn(&mut T, T),
) -> Result<T> {
    let (mut election, mut heard) = (Election::new(own), Vec::with_capacity(edges.len()));
    for round in 1.. {
        edges.iter().try_for_each(|edge| edge.send(&(election, &value)))?;
        heard.clear();
        for edge in edges {
            let (theirs, other) = edge.receive()?;
            heard.push(theirs);
            merge(&mut value, other);
        }
        if election.update(own, round, &heard) {
            break;
        }
    }
    Ok(value)
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::SliceRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn all_ranks_stop_in_one_round_and_have_heard_from_all() {
        let rng = &mut SmallRng::seed_from_u64(0);
        for _ in 0..2000 {
            let (ranks, span) = (rng.random_range(1..40usize), rng.random_range(1..8usize));
            // A random tree, which is a chain if `span` is 1, and a few more edges.
            let mut edges = Vec::from_iter(
                (1..ranks).map(|rank| [rank, rng.random_range(rank.saturating_sub(span)..rank)]),
            );
            edges.extend((0..rng.random_range(0..3)).map(|_| [(); 2].map(|()| rng.random_range(0..ranks))));
            let mut numbers = Vec::from_iter(0..ranks as u64);
            numbers.shuffle(rng);
            let mut states = Vec::from_iter(numbers.iter().map(|&own| (Election::new(own), 1u64 << own)));
            for round in 1.. {
                assert!(round <= 3 * ranks);
                let said = states.clone();
                let step = |(rank, (election, known)): (usize, &mut (Election, u64))| {
                    let neighbours =
                        edges.iter().filter(|edge| edge.contains(&rank)).map(|[a, b]| said[a + b - rank]);
                    let (heard, values): (Vec<_>, Vec<_>) = neighbours.unzip();
                    *known = values.into_iter().fold(*known, |all, value| all | value);
                    election.update(numbers[rank], round, &heard)
                };
                let stopped =
                    states.iter_mut().enumerate().map(step).filter(|&has_stopped| has_stopped).count();
                if stopped > 0 {
                    assert_eq!(stopped, ranks);
                    break;
                }
            }
            assert!(states.iter().all(|(_, known)| *known == (1 << ranks) - 1));
        }
    }
}
