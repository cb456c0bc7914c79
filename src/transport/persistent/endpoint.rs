//! Describes this rank's end of a piece, and makes its memory available to the ranks that may copy it.

use super::message::Message;
use super::protocol::Endpoint;
use crate::device::Allocation;
use crate::memory::{Copies, Region, Space};
use crate::transport::carriers::{EAGER_BYTES, ExportedRegion};
use crate::transport::engine::Engine;
use crate::transport::transfer::Direction;

/// Cross-memory attach is slow into a buffer with gaps, so up to this size such a receive has room in the inbox.
const MOST_SCATTERED_BYTES: usize = 1 << 20;

/// Library memory that stands in for sends that a peer of the node can neither map nor read well: device memory that
/// cannot be exported, and the caller's host memory if it has gaps. Each run fills it before it lends anything.
#[derive(Default)]
pub(super) struct Bounces<'a> {
    pub copies: Copies<'a>,
    pub memory: Vec<Allocation>,
}

impl<'a> Bounces<'a> {
    /// Points a send at a bounce buffer. False if there is no memory for one, so that MPI has to carry it.
    fn take_over(&mut self, engine: &Engine, send: &mut Message<'a>, space: Space) -> bool {
        let Ok(buffer) = Allocation::new(&engine.setup().device, space, send.len()) else { return false };
        // SAFETY: the operations that use it are dropped before `memory`.
        let region = unsafe { buffer.region().unbound() };
        self.copies.pack(&std::mem::replace(&mut send.parts, vec![region]), region);
        self.memory.push(buffer);
        true
    }
}

fn is_contiguous(message: &Message<'_>) -> bool {
    matches!(message.parts[..], [only] if only.is_contiguous())
}

fn export(engine: &Engine, importer: usize, message: &Message<'_>) -> Option<Vec<ExportedRegion>> {
    let mut state = engine.state();
    message.parts.iter().map(|&part| state.ipc.export(importer, part)).collect()
}

/// Exports a send's memory to its peer, or else a bounce buffer's, if the two ranks can map each other's.
fn export_send<'a>(
    engine: &Engine,
    send: &mut Message<'a>,
    bounces: &mut Bounces<'a>,
) -> Option<Vec<ExportedRegion>> {
    let (setup, peer) = (engine.setup(), send.peer);
    if peer == setup.rank || !send.parts.iter().all(|part| setup.can_map(peer, part.on_device())) {
        return None;
    }
    export(engine, peer, send).or_else(|| {
        let space = match send.parts.iter().any(Region::on_device) {
            true => Space::Device,
            false if !is_contiguous(send) && send.len() > EAGER_BYTES => Space::Host,
            false => return None,
        };
        bounces.take_over(engine, send, space).then(|| export(engine, peer, send))?
    })
}

/// The protocol is not chosen yet, so the memory is exported both to the peer and to the leader of `team`.
pub(super) fn describe<'a>(
    engine: &Engine,
    team: &[usize],
    message: &mut Message<'a>,
    bounces: &mut Bounces<'a>,
) -> Endpoint {
    let is_send = message.direction == Direction::Send;
    let for_peer = if is_send { export_send(engine, message, bounces) } else { None };
    let on_device = message.parts.iter().all(Region::on_device);
    let for_leader =
        if on_device && team.contains(&message.peer) { export(engine, team[0], message) } else { None };

    let (setup, len, is_contiguous) = (engine.setup(), message.len(), is_contiguous(message));
    let on_host = !message.parts.iter().any(Region::on_device);
    let has_inbox = !is_send && on_host && setup.shares_host_memory[message.peer];
    let inbox_bytes = match len {
        _ if !has_inbox => 0,
        _ if message.accepts_shorter => len.min(EAGER_BYTES),
        ..=EAGER_BYTES => len,
        ..=MOST_SCATTERED_BYTES if !is_contiguous => len,
        _ => 0,
    };
    Endpoint {
        len,
        unit: message.unit,
        accepts_shorter: message.accepts_shorter,
        runs: message.runs,
        on_device,
        on_host,
        is_one_region: message.parts.len() == 1,
        is_contiguous,
        suits_mpi: is_contiguous && engine.state().mpi.takes(&message.parts[0]) && len <= setup.message_bytes,
        shared: for_leader.or(for_peer),
        address: message.parts.first().map_or(0, Region::address),
        inbox_bytes,
    }
}
