//! All that an engine keeps under its lock, and its round of progress.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashSet;

use super::control::Control;
use super::liveness::Liveness;
use super::matching::Matcher;
use super::message::ControlMessage;
use super::setup::Setup;
use super::tables::Tables;
use super::windows::Windows;
use crate::error::{Error, Result, error};
use crate::progress::Pace;
use crate::transport::carriers::{Bundle, Carrier, CarrierArgs, Ipc, MpiCarrier, Nccl, Report};
use crate::transport::transfer::{Direction, Id, Transfer};

/// What is left of a prepared group that this rank has ended, until its peers have ended it too.
pub(crate) trait Lingering: Send {
    fn is_over(&mut self) -> Result<bool>;
}

pub(crate) struct State {
    pub setup: Arc<Setup>,
    pub tables: Tables,
    pub liveness: Liveness,
    pub control: Control,
    pub ipc: Ipc,
    pub mpi: MpiCarrier,
    pub nccl: Option<Nccl>,
    pub windows: Windows,
    /// Each with the MPI tag that it keeps reserved.
    pub lingering: Vec<(i32, Box<dyn Lingering>)>,
    pub report: Report,
    /// The failure that poisoned the engine.
    pub failure: Option<Error>,
    pub(super) first_failure: Arc<OnceLock<Error>>,
    pub(super) messages: Vec<(usize, ControlMessage)>,
}

impl State {
    pub(super) fn matcher(&mut self) -> Matcher<'_> {
        let Self { setup, tables, control, ipc, mpi, nccl, report, .. } = self;
        Matcher { setup, tables, control, ipc, mpi, nccl: nccl.as_mut(), report }
    }

    /// Posts transfers, and returns their batch.
    pub(super) fn post(&mut self, transfers: &[Transfer<'static>]) -> Id {
        let batch = self.matcher().offer_sends(transfers);
        let is_offered = self.ipc.fill_copies(&mut self.report).and_then(|()| self.flush());
        // Messages are read first, because an offer that has been withdrawn must not meet the new receives.
        let is_up_to_date = is_offered.and_then(|()| self.receive());
        if let Err(failure) = is_up_to_date.and_then(|()| self.matcher().expect_receives(batch, transfers)) {
            self.fail(failure);
        }
        batch
    }

    /// One round of progress.
    pub fn advance(&mut self) -> Pace {
        if self.failure.is_none()
            && let Err(failure) = self.try_advance()
        {
            self.fail(failure);
        }
        std::mem::take(&mut self.report.pace)
    }

    fn try_advance(&mut self) -> Result<()> {
        self.receive()?;
        self.serve();
        if self.failure.is_some() {
            return Ok(());
        }
        self.matcher().dispatch()?;
        self.ipc.advance_unmapping(|peer, message| self.control.push(peer, ControlMessage::Mapping(message)));
        self.agree_on_nccl_rounds();
        // Peers can start on what was decided above while this rank copies.
        self.flush()?;
        self.mpi.advance(&mut self.report)?;
        self.ipc.advance(&mut self.report)?;
        if let Some(nccl) = &mut self.nccl {
            // A launch may wait for peers, who must have heard of it.
            if !self.control.owes_replies() {
                nccl.launch(&mut self.report)?;
            }
            nccl.advance(&mut self.report)?;
        }
        self.matcher().settle();
        self.flush()
    }

    /// Posts this rank's halves of its peers' puts and gets.
    fn serve(&mut self) {
        let services = self.windows.take_due(&mut self.tables);
        if !services.is_empty() {
            let batch = self.post(&Vec::from_iter(services.iter().map(|service| service.transfer)));
            self.windows.on_posted(batch, services);
        }
    }

    fn agree_on_nccl_rounds(&mut self) {
        let (piece, tag) = (self.setup.staged_piece_bytes(), MpiCarrier::DIVERTED);
        if let Some(nccl) = &mut self.nccl {
            nccl.agree(
                |peer, message| self.control.push(peer, ControlMessage::Nccl(message)),
                |bundle| self.mpi.start(Bundle { args: CarrierArgs::Mpi { piece, tag }, ..bundle }),
            );
        }
    }

    /// Drops what has lingered long enough. Nobody waits for that, so it is no part of a round of progress.
    pub fn sweep_lingering(&mut self) -> Result<()> {
        for index in (0..self.lingering.len()).rev() {
            let (tag, remains) = &mut self.lingering[index];
            if remains.is_over()? {
                self.mpi.release_tag(*tag);
                self.lingering.swap_remove(index);
            }
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.report.counters.control_messages += self.control.flush()?;
        Ok(())
    }

    /// Acts on the messages that have arrived.
    pub fn receive(&mut self) -> Result<()> {
        let mut messages = std::mem::take(&mut self.messages);
        self.control.receive(&mut messages)?;
        // An offer that was withdrawn while this rank was busy must not meet a receive.
        let revoked = |(peer, message): &(usize, ControlMessage)| {
            if let ControlMessage::Revoke(_, id) = message { Some((*peer, *id)) } else { None }
        };
        let revoked: FxHashSet<_> = messages.iter().filter_map(revoked).collect();
        for (peer, message) in messages.drain(..) {
            self.report.pace = Pace::Moved;
            match message {
                ControlMessage::Offer(_, offer) if revoked.contains(&(peer, offer.id)) => {}
                ControlMessage::Offer(key, offer) => self.matcher().on_offer(peer, key, offer)?,
                ControlMessage::Revoke(key, id) => self.matcher().on_revoke(peer, key, id),
                ControlMessage::Refuse(id, error) => self.matcher().finish(id, Err(error)),
                ControlMessage::Accept { ids, network } => self.matcher().on_accept(peer, ids, network),
                ControlMessage::Start { ids, network } => self.matcher().on_start(peer, &ids, network),
                ControlMessage::Nccl(message) => {
                    if let Some(nccl) = &mut self.nccl {
                        nccl.on_message(peer, message);
                    }
                }
                ControlMessage::Done(ids) => ids.for_each(|id| self.matcher().finish(id, Ok(()))),
                ControlMessage::Mapping(message) => self.ipc.on_message(peer, message),
                ControlMessage::Note(key, bytes) => self.tables.notes.push((peer, key), bytes),
                ControlMessage::Access(access) => self.windows.on_access(peer, *access)?,
                ControlMessage::ReleaseWindow { window } => {
                    for id in self.windows.on_let_go(peer, window) {
                        self.matcher().withdraw(id, &error!(Cancelled, "the access was cancelled"));
                    }
                }
                ControlMessage::Ping(number) => {
                    self.liveness.on_ping(&mut self.control, &self.setup, peer, number)
                }
                ControlMessage::Pong { number, is_busy } => self.liveness.on_answer(peer, number, is_busy),
                ControlMessage::Closed { runs } => self.liveness.on_closed(peer, runs),
                ControlMessage::Failed(failure) => return Err(self.stop(failure)),
            }
        }
        self.messages = messages;
        Ok(())
    }

    /// Poisons this engine and every peer's. Returns the first failure.
    pub fn fail(&mut self, failure: Error) -> Error {
        if self.failure.is_some() {
            return self.stop(failure);
        }
        let failure = failure.within(format_args!("rank {}", self.setup.rank));
        self.tell_failure(&failure);
        self.stop(failure)
    }

    pub(super) fn tell_failure(&mut self, failure: &Error) {
        for peer in 0..self.setup.routes.len() {
            self.control.push(peer, ControlMessage::Failed(failure.clone()));
        }
        // Peers that cannot be told will time out.
        let _ = self.flush();
    }

    fn stop(&mut self, failure: Error) -> Error {
        if let Some(first) = &self.failure {
            return first.clone();
        }
        // Stopping a carrier may wait for the device, and so for streams that only this releases.
        self.first_failure.get_or_init(|| failure.clone());
        let carriers: [Option<&mut dyn Carrier>; 3] =
            [self.nccl.as_mut().map(|nccl| nccl as _), Some(&mut self.ipc), Some(&mut self.mpi)];
        let stuck: Vec<_> = carriers.into_iter().flatten().flat_map(Carrier::abandon).collect();
        stuck.into_iter().for_each(|(direction, region)| self.leak_or_abort(direction, region, &failure));
        self.matcher().finish_all(&failure);
        self.failure.insert(failure).clone()
    }

    /// Deals with memory that MPI or a peer may still touch after its transfer has failed.
    pub fn leak_or_abort(&self, direction: Direction, region: crate::memory::Region<'_>, failure: &Error) {
        match region.block().filter(|_| direction == Direction::Send || region.on_device()) {
            Some(block) => block.abandon(),
            None => {
                // Returning would hand the caller memory that can change under it.
                eprintln!(
                    "rankweave: {failure}; MPI or another rank still holds the caller's memory, so the job ends here"
                );
                self.control.comm().library().abort(1)
            }
        }
    }
}
