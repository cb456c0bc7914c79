//! Decides when a wait has lasted too long, and finds out whose fault that is.
//!
//! The peer that a rank waits for is often itself waiting. So shortly before the timeout the rank pings all
//! others: ranks that are waiting answer, and the error names those that do not. It also pings them at half time.
//! If any rank answers either ping that it is at work, the wait starts again.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::liveness::{ANSWER_TIME, Absent, Liveness};
use super::state::State;
use crate::error::{Error, error};
use crate::transport::transfer::{Direction, Transfer, amount};

/// A longer gap between two looks is time that the caller spent on something else.
const LONGEST_LOOK: Duration = Duration::from_millis(100);
/// After this long a rank asks its peer to say so if it closes.
const FIRST_ASKING: Duration = Duration::from_millis(500);

/// A peer that a wait depends on.
pub(crate) struct Awaited {
    pub peer: usize,
    /// What it has to do: "receive 8 bytes (tag 1)".
    pub task: String,
    /// Whether that needs no further call by the peer's program. The peer may then have done its half and closed,
    /// while this rank's half is still running.
    pub is_under_way: bool,
}

impl Awaited {
    /// A peer whose program has yet to make a call.
    pub fn call(peer: usize, task: impl Into<String>) -> Self {
        Self { peer, task: task.into(), is_under_way: false }
    }

    /// The peer of a transfer that has been matched or prepared.
    pub fn under_way(transfer: &Transfer<'_>) -> Self {
        let verb = if transfer.direction == Direction::Send { "receive" } else { "send" };
        let task = format!("{verb} {} ({})", amount(transfer.region.len(), transfer.unit), transfer.key.tag);
        Self { peer: transfer.peer, task, is_under_way: true }
    }

    /// Whether the peer has closed without doing it.
    fn is_hopeless(&self, liveness: &Liveness) -> bool {
        liveness.has_closed(self.peer) && (!self.is_under_way || liveness.has_left_out_a_run(self.peer))
    }
}

/// The time for which one wait has seen nothing happen.
#[derive(Default)]
pub(crate) struct Deadline {
    waited: Duration,
    last_look: Option<Instant>,
    /// Whether the awaited peers have been asked to say so if they close.
    asked: bool,
    /// How many closed peers the latest look knew of.
    closed_seen: usize,
    /// The numbers of the two pings, once they have been sent.
    half_time: Option<u64>,
    last_ping: Option<u64>,
}

impl Deadline {
    /// Notes that nothing has happened. Returns an error once it is time to give up.
    pub fn check(&mut self, state: &mut State, awaited: impl Fn(&State) -> Vec<Awaited>) -> Option<Error> {
        let (now, timeout) = (Instant::now(), state.setup.timeout);
        self.waited +=
            self.last_look.replace(now).map_or(Duration::ZERO, |last| (now - last).min(LONGEST_LOOK));
        if self.waited >= FIRST_ASKING && !std::mem::replace(&mut self.asked, true) {
            let peers: FxHashSet<_> = awaited(state).into_iter().map(|awaited| awaited.peer).collect();
            state.liveness.ping(&mut state.control, peers);
        }
        if self.asked
            && std::mem::replace(&mut self.closed_seen, state.liveness.closed.len()) != self.closed_seen
        {
            let left = awaited(state).into_iter().find(|awaited| awaited.is_hopeless(&state.liveness));
            if let Some(Awaited { peer, task, .. }) = left {
                let me = state.setup.rank;
                return Some(error!(
                    Invalid,
                    "rank {me} waits for rank {peer} to {task}, but that rank has dropped its communicator"
                ));
            }
        }
        if self.waited < timeout / 2 {
            return None;
        }
        let ranks = 0..state.setup.routes.len();
        let half_time =
            *self.half_time.get_or_insert_with(|| state.liveness.ping(&mut state.control, ranks.clone()));
        if self.waited < timeout - ANSWER_TIME.min(timeout / 4) {
            return None;
        }
        let ping =
            *self.last_ping.get_or_insert_with(|| state.liveness.ping(&mut state.control, ranks.clone()));
        let is_there = |awaited: &Awaited| !state.liveness.missed(awaited.peer, half_time);
        if self.waited >= timeout && state.liveness.busy >= half_time && awaited(state).iter().all(is_there) {
            *self = Self::default();
        }
        (self.waited >= timeout).then(|| {
            let absent: Vec<_> =
                ranks.filter(|&peer| peer != state.setup.rank && state.liveness.missed(peer, ping)).collect();
            let error = timed_out(state, awaited(state), &absent);
            state.liveness.absent = Absent { ping, ranks: absent };
            error
        })
    }
}

/// How long a rank that is closing waits for the others. They may go on without it for any time, so it pings them now
/// and then, and the wait starts again whenever one answers that it is at work.
pub(super) struct ClosingDeadline {
    since: Instant,
    last_ping: Instant,
    /// The latest ping that had been answered by a rank at work, at the last look.
    busy_seen: u64,
}

impl ClosingDeadline {
    pub fn new(state: &State) -> Self {
        Self { since: Instant::now(), last_ping: Instant::now(), busy_seen: state.liveness.busy }
    }

    pub fn has_passed(&mut self, state: &mut State) -> bool {
        let (now, timeout) = (Instant::now(), state.setup.timeout);
        if now - self.last_ping >= timeout / 4 {
            self.last_ping = now;
            state.liveness.ping(&mut state.control, 0..state.setup.routes.len());
        }
        if std::mem::replace(&mut self.busy_seen, state.liveness.busy) != self.busy_seen {
            self.since = now;
        }
        now - self.since >= state.liveness.closing_time(timeout)
    }
}

fn timed_out(state: &State, mut awaited: Vec<Awaited>, absent: &[usize]) -> Error {
    const NAMED: usize = 8;
    awaited.sort_by_key(|awaited| !absent.contains(&awaited.peer));
    let mut message = format!(
        "timed out: rank {} waited {}",
        state.setup.rank,
        humantime::format_duration(state.setup.timeout)
    );
    if let Some(Awaited { peer, task, .. }) = awaited.first() {
        message += &format!(" for rank {peer} to {task}");
    }
    if awaited.len() > 1 {
        message += &format!(", and for {} more", awaited.len() - 1);
    }
    if !absent.is_empty() {
        let names: Vec<_> = absent.iter().take(NAMED).map(|peer| format!("rank {peer}")).collect();
        let rest =
            if absent.len() > NAMED { format!(" and {} more", absent.len() - NAMED) } else { String::new() };
        message +=
            &format!("; no answer from {}{rest} (stopped, or busy outside Rankweave)", names.join(", "));
    }
    error!(Timeout, "{message}")
}
