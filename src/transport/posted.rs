//! What the layers above ask of an engine: transfers and notes, and waiting for them.

use std::marker::PhantomData;
use std::ops::Range;

use super::engine::{Engine, State};
use super::matching::amount;
use super::patience::{Awaited, Patience};
use super::progress;
use super::record::Record;
use super::{Direction, Id, Key, Transfer};
use crate::error::{Error, Result, error};

/// Transfers in flight. Dropping this withdraws those that are unmatched and waits for the rest,
/// so it must never be forgotten: it is not public, and nothing public can leak it.
pub(crate) struct Posted<'a> {
    engine: &'a Engine,
    ids: Range<Id>,
    patience: Patience,
    steps_seen: u64,
    memory: PhantomData<Transfer<'a>>,
}

impl Engine {
    pub fn post<'a>(&'a self, transfers: &[Transfer<'a>]) -> Result<Posted<'a>> {
        transfers.iter().try_for_each(|transfer| self.setup().device.check_owns(transfer.region))?;
        let mut state = self.usable_state()?;
        // SAFETY: only the lifetime changes, and `Posted` outlives the engine's use of the regions.
        let first =
            state.post(unsafe { std::mem::transmute::<&[Transfer<'a>], &[Transfer<'static>]>(transfers) });
        state.advance();
        let ids = first..first + transfers.len() as Id;
        Ok(Posted { engine: self, ids, patience: Patience::default(), steps_seen: 0, memory: PhantomData })
    }

    /// Runs the transfers together. One that fails does not stop the others.
    pub async fn transfer(&self, transfers: &[Transfer<'_>]) -> Result<()> {
        if transfers.is_empty() {
            return Ok(());
        }
        let mut posted = self.post(transfers)?;
        let failures = progress::until(|| posted.failures()).await;
        failures.into_iter().next().map_or(Ok(()), |(_, failure)| Err(failure))
    }

    /// Sends a note, which is complete at once.
    pub fn tell(&self, peer: usize, key: Key, bytes: Vec<u8>) -> Result<()> {
        let mut state = self.usable_state()?;
        state.control.push(peer, Record::Note(key, bytes));
        state.flush().map_err(|failure| state.fail(failure))
    }

    /// The next note from `peer`, who has to do `task` for it to come.
    pub async fn hear(&self, peer: usize, key: Key, task: impl Fn() -> String) -> Result<Vec<u8>> {
        let mut patience = Patience::default();
        progress::until(|| {
            let mut state = self.state();
            if let Some(note) = state.tables.notes.pop((peer, key)) {
                return Some(Ok(note));
            }
            state.failure.clone().or_else(|| patience.look(&mut state, |_| vec![(peer, task())])).map(Err)
        })
        .await
    }
}

impl Posted<'_> {
    /// Once all transfers have ended: the position and error of each that failed, earliest first.
    pub fn failures(&mut self) -> Option<Vec<(usize, Error)>> {
        self.has_ended().then(|| {
            let mut state = self.engine.state();
            let batch = state.tables.batches.get_mut(&self.ids.start);
            batch.map(|batch| std::mem::take(&mut batch.failures)).unwrap_or_default()
        })
    }

    fn has_ended(&mut self) -> bool {
        let mut state = self.engine.state();
        let batch = &state.tables.batches[&self.ids.start];
        if batch.open == 0 {
            return true;
        }
        if std::mem::replace(&mut self.steps_seen, batch.steps) != self.steps_seen {
            self.patience = Patience::default();
        }
        if let Some(gave_up) = self.patience.look(&mut state, |state| awaited(state, self.ids.clone()))
            && !self.withdraw(&mut state, &gave_up)
        {
            // What has been matched and still does not move can be neither finished nor undone.
            state.fail(gave_up);
        }
        false
    }

    /// Withdraws what has not been matched. False if that ended nothing.
    fn withdraw(&self, state: &mut State, reason: &Error) -> bool {
        let open = |state: &State| state.tables.batches[&self.ids.start].open;
        let before = open(state);
        state.advance();
        self.ids.clone().for_each(|id| state.withdraw(id, reason));
        state.advance();
        open(state) < before
    }

    /// Withdraws what has not been matched, and waits for the rest.
    pub fn cancel(&mut self) {
        if !self.has_ended() {
            self.withdraw(&mut self.engine.state(), &error!(Cancelled, "the transfer was cancelled"));
            progress::wait_for(|| self.has_ended().then_some(()));
        }
    }
}

fn awaited(state: &State, ids: Range<Id>) -> Vec<Awaited> {
    let describe = |transfer: &Transfer<'_>| {
        let verb = if transfer.direction == Direction::Send { "receive" } else { "send" };
        (
            transfer.peer,
            format!("{verb} {} ({})", amount(transfer.region.len(), transfer.unit), transfer.key.tag),
        )
    };
    state.tables.open_transfers(ids).map(describe).collect()
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        self.cancel();
        self.engine.state().tables.batches.remove(&self.ids.start);
    }
}
