//! The engine's calls for the progress thread. They never wait for the engine's lock and never call the device, since the
//! program's own threads may be blocked in either while a stream waits.

use super::Engine;
use super::message::ControlMessage;
use super::state::State;
use crate::error::{Error, Result};

impl State {
    /// Acts on the pings and answers that have come, and keeps all other messages for the next round of progress.
    fn serve_pings(&mut self) -> Result<()> {
        self.control.receive(&mut self.messages)?;
        let is_ping = |(_, message): &mut (usize, _)| {
            matches!(message, ControlMessage::Ping(_) | ControlMessage::Pong { .. })
        };
        for (peer, message) in self.messages.extract_if(.., is_ping) {
            match message {
                ControlMessage::Ping(number) => {
                    self.liveness.on_ping(&mut self.control, &self.setup, peer, number)
                }
                ControlMessage::Pong { number, is_busy } => self.liveness.on_answer(peer, number, is_busy),
                _ => {}
            }
        }
        self.flush()
    }
}

/// All but `fail_later` and `first_failure` need a thread that may call MPI.
impl Engine {
    /// Has the next thread that uses the engine [`fail`](Self::fail). All ranks are told now, if that is possible.
    pub(in crate::transport) fn fail_later(&self, failure: &Error, may_call_mpi: bool) {
        let is_first = self.core.first_failure.set(failure.clone()).is_ok();
        if let Some(mut state) = self.core.state.try_lock().filter(|_| is_first && may_call_mpi) {
            state.tell_failure(failure);
        }
    }

    /// The failure that has poisoned the engine, or is about to.
    pub(in crate::transport) fn first_failure(&self) -> Option<Error> {
        self.core.first_failure.get().cloned()
    }

    /// Answers the ranks that ask whether this one is alive. Returns a failure that one of them has told of.
    pub(in crate::transport) fn serve_pings(&self) -> Option<Error> {
        let mut state = self.core.state.try_lock().filter(|state| state.failure.is_none())?;
        state.serve_pings().err().or_else(|| {
            state.messages.iter().find_map(|(_, message)| match message {
                ControlMessage::Failed(failure) => Some(failure.clone()),
                _ => None,
            })
        })
    }

    /// Asks `peers` to answer, and returns the number of this ping.
    pub(in crate::transport) fn ping(&self, peers: impl IntoIterator<Item = usize>) -> Option<u64> {
        let state = &mut *self.core.state.try_lock()?;
        Some(state.liveness.ping(&mut state.control, peers))
    }

    /// Takes the ranks that have answered that ping out of `silent`, unless another thread has the engine just now.
    pub(in crate::transport) fn note_answers(&self, ping: u64, silent: &mut Vec<usize>) {
        if let Some(state) = self.core.state.try_lock() {
            silent.retain(|&peer| state.liveness.missed(peer, ping));
        }
    }
}
