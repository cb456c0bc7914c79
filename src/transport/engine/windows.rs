//! The memory that this rank has exposed for puts and gets, and the accesses that it is serving.
//!
//! A peer that cannot map the memory asks for an [`Access`], and this rank posts the other half of its transfer. A put
//! is answered with an empty message once it has landed.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::message::Access;
use super::tables::{Ended, Tables};
use crate::device::Allocation;
use crate::error::{Result, error};
use crate::memory::Region;
use crate::transport::transfer::{Direction, Id, Transfer};

/// This rank's half of a peer's put or get.
pub(super) struct Service {
    pub transfer: Transfer<'static>,
    pub window: u64,
    /// Keeps the transfer's memory alive until it has ended.
    pub memory: Option<Arc<Allocation>>,
}

#[derive(Default)]
pub(crate) struct Windows {
    /// By peer and number. Memory stays until the peer lets go of it, whatever its owner does.
    pub(super) exposed: FxHashMap<(usize, u64), Arc<Allocation>>,
    /// Those that have yet to be posted.
    due: Vec<Service>,
    /// Those that have been posted, by the id of their batch.
    serving: FxHashMap<Id, Vec<Service>>,
}

impl Windows {
    pub fn on_access(
        &mut self,
        peer: usize,
        Access { window, bytes, is_put, key, via }: Access,
    ) -> Result<()> {
        let memory = self
            .exposed
            .get(&(peer, window))
            .filter(|memory| bytes.start <= bytes.end && bytes.end <= memory.len());
        let memory =
            memory.ok_or_else(|| error!(Internal, "rank {peer} asked for memory that it was not given"))?;
        // SAFETY: the service keeps the memory until its transfer has ended.
        let region = unsafe { memory.region().bytes(bytes).unbound() };
        let direction = if is_put { Direction::Receive } else { Direction::Send };
        let transfer = Transfer { direction, peer, key, region, unit: 1, via, accepts_shorter: false };
        self.due.push(Service { transfer, window, memory: Some(memory.clone()) });
        Ok(())
    }

    /// The peer has finished with a window, and has cancelled any access that is still open. Returns this rank's
    /// halves of those, which have to be withdrawn.
    pub fn on_let_go(&mut self, peer: usize, window: u64) -> Vec<Id> {
        let is_stale = |service: &Service| service.transfer.peer == peer && service.window == window;
        self.exposed.remove(&(peer, window));
        self.due.retain(|service| !is_stale(service));
        let all = self.serving.iter().flat_map(|(&batch, services)| (batch..).zip(services));
        all.filter(|(_, service)| is_stale(service)).map(|(id, _)| id).collect()
    }

    /// Forgets the transfers that have ended, and returns those to post next: what has been asked for, and the answers
    /// to puts that have landed.
    pub(super) fn take_due(&mut self, tables: &mut Tables) -> Vec<Service> {
        self.serving.retain(|first, services| {
            let batch = tables.batch(*first);
            for Ended { position, bytes } in batch.ended.drain(..) {
                let Service { transfer, window, memory } = &mut services[position];
                if transfer.direction == Direction::Receive && bytes.is_ok() {
                    let answer =
                        Transfer { direction: Direction::Send, region: Region::of(&[]), ..*transfer };
                    self.due.push(Service { transfer: answer, window: *window, memory: None });
                }
                *memory = None;
            }
            let is_open = batch.open > 0;
            if !is_open {
                tables.remove_batch(*first);
            }
            is_open
        });
        std::mem::take(&mut self.due)
    }

    /// Keeps the services that were due until their batch has ended.
    pub(super) fn on_posted(&mut self, batch: Id, services: Vec<Service>) {
        self.serving.insert(batch, services);
    }
}
