//! What the layers above ask of an engine: transfers and notes, and waiting for them.

use std::marker::PhantomData;
use std::ops::Range;

use super::Engine;
use super::deadline::{Awaited, Deadline};
use super::message::ControlMessage;
use super::state::State;
use super::tables::Ended;
use super::tables::{Entry, MatchState};
use crate::error::{Error, Result, error};
use crate::progress;
use crate::transport::transfer::{Id, Key, Tag, Transfer};

/// Transfers in flight. Dropping this withdraws those that are unmatched and waits for the rest,
/// so it may be forgotten only together with the memory that they use.
pub(crate) struct Posted<'a> {
    engine: Engine,
    ids: Range<Id>,
    deadline: Deadline,
    steps_seen: u64,
    memory: PhantomData<Transfer<'a>>,
}

impl Engine {
    pub fn post<'a>(&self, transfers: &[Transfer<'a>]) -> Result<Posted<'a>> {
        self.post_by(transfers, State::post)
    }

    /// Posts transfers that need no matching. They go straight to MPI, under `tags` that both sides have agreed on.
    pub(in crate::transport) fn post_matched<'a>(
        &self,
        transfers: &[Transfer<'a>],
        tags: &[i32],
    ) -> Result<Posted<'a>> {
        self.post_by(transfers, |state, transfers| state.matcher().post_matched(transfers, tags))
    }

    fn post_by<'a>(
        &self,
        transfers: &[Transfer<'a>],
        post: impl FnOnce(&mut State, &[Transfer<'static>]) -> Id,
    ) -> Result<Posted<'a>> {
        transfers.iter().try_for_each(|transfer| self.setup().device.check_owns(transfer.region))?;
        let mut state = self.usable_state()?;
        // SAFETY: only the lifetime changes, and `Posted` outlives the engine's use of the regions.
        let first = post(&mut state, unsafe {
            std::mem::transmute::<&[Transfer<'a>], &[Transfer<'static>]>(transfers)
        });
        state.advance();
        let ids = first..first + transfers.len() as Id;
        Ok(Posted {
            engine: self.clone(),
            ids,
            deadline: Deadline::default(),
            steps_seen: 0,
            memory: PhantomData,
        })
    }

    /// Runs the transfers together. One that fails does not stop the others.
    pub async fn transfer(&self, transfers: &[Transfer<'_>]) -> Result<()> {
        if transfers.is_empty() {
            return Ok(());
        }
        let mut posted = self.post(transfers)?;
        progress::until(|| posted.outcome()).await
    }

    /// Sends a note, which is complete at once.
    pub fn send_note(&self, peer: usize, key: Key, bytes: Vec<u8>) -> Result<()> {
        let mut state = self.usable_state()?;
        state.control.push(peer, ControlMessage::Note(key, bytes));
        state.flush().map_err(|failure| state.fail(failure))
    }

    /// The next note from `peer`, who has to do `task` for it to come. Time does not count while
    /// `is_untimed` says so.
    pub async fn recv_note(
        &self,
        peer: usize,
        key: Key,
        is_untimed: impl Fn() -> bool,
        task: impl Fn() -> String,
    ) -> Result<Vec<u8>> {
        let mut deadline = Deadline::default();
        progress::until(|| {
            let mut state = self.state();
            if let Some(note) = state.tables.notes.pop((peer, key)) {
                return Some(Ok(note));
            }
            if is_untimed() || state.failure.is_some() {
                return state.failure.clone().map(Err);
            }
            deadline.check(&mut state, |_| vec![Awaited::call(peer, task())]).map(Err)
        })
        .await
    }

    /// For a wait on something that the engine does not carry: fails once it is time to give up.
    pub(crate) fn watch(&self, deadline: &mut Deadline, awaited: impl Fn() -> Vec<Awaited>) -> Result<()> {
        let mut state = self.state();
        state.failure.clone().or_else(|| deadline.check(&mut state, |_| awaited())).map_or(Ok(()), Err)
    }

    /// Waits until `check` says yes, for no longer than the timeout. A failure poisons the engine.
    pub async fn until(&self, mut check: impl FnMut() -> Result<bool>) -> Result<()> {
        let mut deadline = Deadline::default();
        let wait =
            progress::until_true(|| Ok(check()? || self.watch(&mut deadline, Vec::new).map(|()| false)?));
        wait.await.map_err(|failure| self.fail(failure))
    }
}

impl Posted<'_> {
    /// Once all transfers have ended: the earliest failure, if there was one.
    pub fn outcome(&mut self) -> Option<Result<()>> {
        self.has_ended().then(|| {
            self.engine
                .state()
                .tables
                .batch(self.ids.start)
                .ended
                .iter()
                .try_for_each(|ended| ended.bytes.clone().map(drop))
        })
    }

    /// Appends the transfers that have ended since the last call.
    pub fn take_ended(&mut self, ended: &mut Vec<Ended>) {
        ended.append(&mut self.engine.state().tables.batch(self.ids.start).ended);
    }

    /// Whether all transfers have ended. This is also what notices a timeout.
    pub fn has_ended(&mut self) -> bool {
        let mut state = self.engine.state();
        let batch = state.tables.batch(self.ids.start);
        if batch.open == 0 {
            return true;
        }
        if std::mem::replace(&mut self.steps_seen, batch.steps) != self.steps_seen {
            self.deadline = Deadline::default();
        }
        if let Some(gave_up) = self.deadline.check(&mut state, |state| awaited(state, self.ids.clone()))
            && !self.withdraw_for(&mut state, &gave_up)
        {
            // What has been matched and still does not move can be neither finished nor undone.
            state.fail(gave_up);
        }
        false
    }

    /// Withdraws the unmatched transfers, which then fail with `reason`. False if no transfer ended.
    fn withdraw_for(&self, state: &mut State, reason: &Error) -> bool {
        let open = |state: &mut State| state.tables.batch(self.ids.start).open;
        let before = open(state);
        state.advance();
        self.ids.clone().for_each(|id| state.matcher().withdraw(id, reason));
        state.advance();
        open(state) < before
    }

    /// Withdraws what has not been matched.
    pub fn withdraw(&self) {
        self.withdraw_for(&mut self.engine.state(), &error!(Cancelled, "the transfer was cancelled"));
    }
}

fn awaited(state: &State, ids: Range<Id>) -> Vec<Awaited> {
    let peer_of = |entry: &Entry| {
        let is_matched = matches!(entry.state, MatchState::Matched | MatchState::Pulling(_));
        // The peer's engine posts the other half of a put or get by itself, even while it closes.
        let is_access = matches!(entry.transfer.key.tag, Tag::Access(_));
        Awaited { is_under_way: is_matched || is_access, ..Awaited::under_way(&entry.transfer) }
    };
    state.tables.open_entries(ids).map(peer_of).collect()
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        if !self.has_ended() {
            self.withdraw();
            progress::wait_for(|| self.has_ended().then_some(()));
        }
        self.engine.state().tables.remove_batch(self.ids.start);
    }
}
