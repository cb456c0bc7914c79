//! Which peers still answer. A rank that has waited long pings them, and each answers from within its own wait.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::control::Control;
use super::message::ControlMessage;
use super::setup::Setup;
use crate::progress;

/// How long the peers have to answer a ping.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(1);

/// What an engine knows about which peers are still there.
#[derive(Default)]
pub(crate) struct Liveness {
    /// Pings are numbered from 1. This is the latest.
    last_ping: u64,
    /// The latest ping that each peer has answered.
    answered: FxHashMap<usize, u64>,
    /// The latest ping that some peer has answered while it was computing, reading or writing.
    pub(super) busy: u64,
    /// The ranks that did not answer before the latest timeout.
    pub(super) absent: Absent,
    /// The peers that have pinged this rank, and so are told when it closes.
    askers: FxHashSet<usize>,
    /// For each peer, the prepared runs that this rank has begun with it over MPI or NCCL. Nothing matches those, so
    /// only this count shows whether a peer that has closed made its half.
    runs: Vec<u64>,
    /// The peers that have dropped their communicators, each with its count of such runs with this rank.
    pub(super) closed: FxHashMap<usize, u64>,
    closing: bool,
}

#[derive(Default)]
pub(super) struct Absent {
    pub ping: u64,
    pub ranks: Vec<usize>,
}

impl Liveness {
    /// Asks `peers` to answer, and returns the number of this ping.
    pub fn ping(&mut self, control: &mut Control, peers: impl IntoIterator<Item = usize>) -> u64 {
        self.last_ping += 1;
        for peer in peers {
            control.push(peer, ControlMessage::Ping(self.last_ping));
        }
        self.last_ping
    }

    /// Answers a ping, and says whether this rank has computed, read or written lately.
    pub fn on_ping(&mut self, control: &mut Control, setup: &Setup, peer: usize, ping: u64) {
        self.askers.insert(peer);
        let is_busy = peer != setup.rank && progress::has_worked_within(setup.timeout / 4);
        control.push(peer, ControlMessage::Pong { number: ping, is_busy });
        if self.closing {
            self.tell_closed(control, peer);
        }
    }

    /// Tells the peers that have asked, and those that ask from now on, that this rank is closing.
    pub fn say_goodbye(&mut self, control: &mut Control) {
        if std::mem::replace(&mut self.closing, true) {
            return;
        }
        for &peer in &self.askers {
            self.tell_closed(control, peer);
        }
    }

    fn tell_closed(&self, control: &mut Control, peer: usize) {
        control.push(peer, ControlMessage::Closed { runs: self.runs_with(peer) });
    }

    /// Counts a prepared run that has transfers with `peer` over MPI or NCCL.
    pub fn count_run(&mut self, peer: usize) {
        if self.runs.len() <= peer {
            self.runs.resize(peer + 1, 0);
        }
        self.runs[peer] += 1;
    }

    fn runs_with(&self, peer: usize) -> u64 {
        self.runs.get(peer).copied().unwrap_or_default()
    }

    pub fn on_answer(&mut self, peer: usize, ping: u64, is_busy: bool) {
        self.answered.insert(peer, ping);
        self.busy = self.busy.max(ping * u64::from(is_busy));
    }

    pub fn on_closed(&mut self, peer: usize, runs: u64) {
        self.closed.insert(peer, runs);
    }

    pub(super) fn has_closed(&self, peer: usize) -> bool {
        self.closed.contains_key(&peer)
    }

    /// Whether `peer` has closed after fewer prepared runs with this rank than this rank has begun with it.
    pub(super) fn has_left_out_a_run(&self, peer: usize) -> bool {
        self.closed.get(&peer).is_some_and(|&runs| runs < self.runs_with(peer))
    }

    pub(super) fn missed(&self, peer: usize, ping: u64) -> bool {
        self.answered.get(&peer).is_none_or(|&answered| answered < ping)
    }

    /// Whether a rank that missed a ping has not been heard from since.
    pub fn has_absentees(&self) -> bool {
        self.absent.ranks.iter().any(|&peer| self.missed(peer, self.absent.ping))
    }

    /// How long to wait for the others to close.
    pub fn closing_time(&self, timeout: Duration) -> Duration {
        if self.has_absentees() { timeout.min(5 * ANSWER_TIME) } else { timeout }
    }
}
