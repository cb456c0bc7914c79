//! The same pieces, sorted by how they travel when a stream makes the run.

use std::collections::BTreeSet;

use super::endpoint::Bounces;
use super::message::Message;
use super::protocol::{Piece, Protocol};
use crate::device::Allocation;
use crate::error::Result;
use crate::memory::Copies;
use crate::transport::carriers::Keep;
use crate::transport::engine::Engine;

#[derive(Default)]
pub(crate) struct QueuedPhase<'a> {
    /// They fill the bounce buffers.
    pub bounces: Copies<'a>,
    /// Within this rank's memory, and from and to that of the `lenders`.
    pub copies: Copies<'a>,
    pub lenders: BTreeSet<usize>,
    /// The ranks that copy from or to this one's memory.
    pub borrowers: BTreeSet<usize>,
    pub by_nccl: Vec<Message<'a>>,
    pub by_mpi: Vec<Message<'a>>,
    pub mappings: Vec<Keep>,
    /// The bounce buffers of the pieces that only streams move.
    pub memory: Vec<Allocation>,
}

impl<'a> QueuedPhase<'a> {
    /// `own` has the bounces of the pieces that only streams move, and `shared` the copies of the others.
    pub(super) fn new(shared: &Copies<'a>, own: Bounces<'a>) -> Self {
        Self {
            bounces: Copies([&shared.0[..], &own.copies.0].concat()),
            memory: own.memory,
            ..Self::default()
        }
    }

    /// Adds what this rank does for a piece. `protocol` is that of a run from the host, and `send` and `receive` are the
    /// ends that are its own.
    pub(super) fn add(
        &mut self,
        engine: &Engine,
        piece: &Piece<'_>,
        protocol: Protocol,
        send: Option<&Message<'a>>,
        receive: Option<&Message<'a>>,
    ) -> Result<()> {
        let (me, own_ends) = (engine.setup().rank, send.into_iter().chain(receive).cloned());
        // A kernel can use a peer's memory only if that is the device's.
        let is_for_kernel = engine.setup().device.is_cpu() || piece.both(|end| end.on_device);
        let copier = match protocol {
            Protocol::Copy { by } if is_for_kernel || piece.id.sender == piece.id.receiver => by,
            Protocol::Eager if is_for_kernel && piece.source.shared.is_some() => piece.id.receiver,
            _ => {
                if protocol == Protocol::Nccl { &mut self.by_nccl } else { &mut self.by_mpi }
                    .extend(own_ends);
                return Ok(());
            }
        };
        if copier == me {
            let (from, to) = piece.regions(engine, send, receive, &mut self.mappings)?;
            self.copies.push_lists(&from, &to);
            self.lenders.extend([piece.id.sender, piece.id.receiver].into_iter().filter(|&rank| rank != me));
        } else {
            self.borrowers.insert(copier);
        }
        Ok(())
    }
}
