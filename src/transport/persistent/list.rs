//! Lists the [`Operation`]s that each [`Protocol`] takes, and merges those that can share a message or a launch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::endpoint::Bounces;
use super::handshake::{Cargo, Handshake};
use super::message::Message;
use super::mpi_messages::MpiMessages;
use super::neighbour::Neighbour;
use super::operation::{NeighbourIndex, Operation};
use super::protocol::{Piece, Protocol};
use crate::device::Allocation;
use crate::error::{Result, error};
use crate::memory::{Copies, Region};
use crate::transport::carriers::{FUSED_BYTES, Keep, Parcel, TWO_WAY_BYTES};
use crate::transport::counters::Counters;
use crate::transport::engine::{Engine, NcclGroup, Permit};
use crate::transport::transfer::{Direction, Key, Tag, Transfer};

/// The most bytes that travel with a handshake, each way.
const MOST_CARGO_BYTES: usize = 1 << 20;

/// What is being prepared.
#[derive(Clone)]
pub(crate) enum Mode {
    /// A phase of the collective call with this key, which has one piece at most each way for a peer. A run cannot be
    /// cancelled. The permit is there if NCCL may have a piece to carry.
    Exchange { key: Key, permit: Option<Arc<Permit>> },
    /// A phase of a group, which either rank of a pair can cancel.
    Group,
}

/// This rank's end of a piece.
pub(super) struct OwnEnd<'m, 'a> {
    pub message: &'m Message<'a>,
    /// The MPI tag that the peer has reserved.
    pub peer_tag: i32,
    pub peer_process: u32,
}

/// All that the runs of some prepared transfers need.
pub(super) struct Program<'a> {
    pub operations: Vec<Operation<'a>>,
    /// In the order of their ranks.
    pub neighbours: Vec<Neighbour>,
    pub handshakes: Vec<Handshake<'a>>,
    /// This rank's memory that the leader of its GPU writes into.
    pub written_by_leader: Vec<Region<'a>>,
    /// What a run adds to the counters, but for its launches.
    pub each_run: Counters,
    /// The peers with which it has transfers over MPI or NCCL, and no handshake.
    pub network_peers: BTreeSet<usize>,
    /// The peers' memory that the operations use.
    pub mappings: Vec<Keep>,
    pub bounce_buffers: Vec<Allocation>,
    pub mode: Mode,
}

pub(super) struct OperationList<'a> {
    program: Program<'a>,
    eager: BTreeMap<NeighbourIndex, Eager<'a>>,
    /// By the neighbour whose memory they read, if any.
    host_copies: BTreeMap<Option<NeighbourIndex>, Copies<'a>>,
    device_copies: Copies<'a>,
    device_lenders: BTreeSet<NeighbourIndex>,
    /// In a group, by peer. An exchange has no handshakes, and so one entry for all.
    for_network: BTreeMap<Option<usize>, ForNetwork<'a>>,
    own_tag: i32,
    engine: Engine,
}

#[derive(Default)]
struct Eager<'a> {
    sends: Parcel<'a>,
    receives: Parcel<'a>,
}

#[derive(Default)]
struct ForNetwork<'a> {
    peer_tag: i32,
    cargo: Cargo<'a>,
    sent_cargo_bytes: usize,
    received_cargo_bytes: usize,
    for_nccl: Vec<Transfer<'a>>,
    direct: MpiMessages<'a>,
    /// Each with its tag.
    staged: Vec<(Transfer<'a>, i32)>,
}

impl<'a> ForNetwork<'a> {
    /// Adds a small piece of host memory to the handshake, if that has room.
    fn try_load(&mut self, message: &Message<'a>) -> bool {
        let (parts, bytes) = match message.direction {
            Direction::Send => (&mut self.cargo.sends, &mut self.sent_cargo_bytes),
            Direction::Receive => (&mut self.cargo.receives, &mut self.received_cargo_bytes),
        };
        let fits = message.len() < FUSED_BYTES && *bytes + message.len() <= MOST_CARGO_BYTES;
        if fits {
            parts.extend(&message.parts);
            *bytes += message.len();
        }
        fits
    }
}

impl<'a> OperationList<'a> {
    pub fn new(engine: &Engine, mode: Mode, own_tag: i32, neighbours: Vec<Neighbour>) -> Self {
        let program = Program {
            operations: Vec::new(),
            neighbours,
            handshakes: Vec::new(),
            written_by_leader: Vec::new(),
            each_run: Counters::default(),
            network_peers: BTreeSet::new(),
            mappings: Vec::new(),
            bounce_buffers: Vec::new(),
            mode,
        };
        Self {
            program,
            eager: BTreeMap::new(),
            host_copies: BTreeMap::new(),
            device_copies: Copies::default(),
            device_lenders: BTreeSet::new(),
            for_network: BTreeMap::new(),
            own_tag,
            engine: engine.clone(),
        }
    }

    fn index_of(&self, peer: usize) -> NeighbourIndex {
        let found = self.program.neighbours.binary_search_by_key(&peer, |neighbour| neighbour.link.peer);
        found.expect("ranks that share memory have a link")
    }

    /// Adds the copy of a piece that this rank makes. `send` and `receive` are the ends that are its own.
    pub fn add_copy(
        &mut self,
        piece: &Piece<'_>,
        send: Option<&Message<'a>>,
        receive: Option<&Message<'a>>,
    ) -> Result<()> {
        let (from, to) = piece.regions(&self.engine, send, receive, &mut self.program.mappings)?;
        let lent_ends = [(send, piece.id.sender), (receive, piece.id.receiver)]
            .into_iter()
            .filter(|(own, _)| own.is_none());
        let mut lenders = Vec::from_iter(lent_ends.map(|(_, rank)| self.index_of(rank)));
        if piece.both(|end| end.on_host) {
            self.host_copies.entry(lenders.pop()).or_default().push_lists(&from, &to);
        } else {
            self.device_copies.push_lists(&from, &to);
            self.device_lenders.extend(lenders);
        }
        Ok(())
    }

    /// Adds what this rank does for its own end of a piece, apart from [`add_copy`](Self::add_copy).
    pub fn add_end(&mut self, piece: &Piece<'_>, protocol: Protocol, end: OwnEnd<'_, 'a>) {
        let OwnEnd { message, peer_process, .. } = end;
        let (me, peer) = (self.engine.setup().rank, message.peer);
        let is_send = message.direction == Direction::Send;
        match protocol {
            Protocol::Copy { by } if by == me => {}
            Protocol::Copy { by } if is_send => self.lend_to(by).is_borrower = true,
            Protocol::Copy { by } => {
                let leader = self.lend_to(by);
                (leader.is_borrower, leader.is_writer) = (true, true);
                self.program.written_by_leader.extend(&message.parts);
            }
            Protocol::Eager => {
                let Eager { sends, receives } = self.eager.entry(self.index_of(peer)).or_default();
                if is_send { sends } else { receives }.extend(&message.parts);
            }
            Protocol::CrossMemory if is_send => self.lend_to(peer).is_borrower = true,
            Protocol::CrossMemory => self.program.operations.push(Operation::CrossMemoryRead {
                lender: self.index_of(peer),
                process: peer_process,
                address: piece.source.address,
                to: message.parts[0],
            }),
            Protocol::Nccl | Protocol::Mpi | Protocol::MpiStaged => {
                return self.add_network_end(piece, protocol, end);
            }
        }
        self.count(message, 0);
    }

    fn add_network_end(&mut self, piece: &Piece<'_>, protocol: Protocol, end: OwnEnd<'_, 'a>) {
        let OwnEnd { message, peer_tag, .. } = end;
        let (is_send, is_group) =
            (message.direction == Direction::Send, matches!(self.program.mode, Mode::Group));
        let tag = if is_send { peer_tag } else { self.own_tag };
        let for_network = self.for_network.entry(is_group.then_some(message.peer)).or_default();
        for_network.peer_tag = peer_tag;
        if !is_group {
            self.program.network_peers.insert(message.peer);
        }
        // The engine counts what it carries.
        if is_group && piece.both(|end| end.on_host) && for_network.try_load(message) {
            return self.count(message, 0);
        }
        for_network.cargo.has_other_pieces = true;
        if protocol == Protocol::Nccl {
            // While the receiver has the tag reserved, no other transfer to it has this key.
            let key = if is_group { Key { context: tag as u64, tag: Tag::Prepared } } else { message.key };
            for_network.for_nccl.extend(message.transfers().map(|transfer| Transfer { key, ..transfer }));
        } else if protocol == Protocol::Mpi && (!is_group || message.len() >= FUSED_BYTES) {
            message.transfers().for_each(|transfer| for_network.direct.push(transfer, tag));
            self.count(message, is_send.into());
        } else {
            for_network.staged.extend(message.transfers().map(|transfer| (transfer, tag)));
        }
    }

    fn count(&mut self, message: &Message<'_>, messages: u64) {
        let leaves = message.direction == Direction::Send && message.peer != self.engine.setup().rank;
        let bytes_sent = if leaves { message.len() as u64 } else { 0 };
        self.program.each_run += Counters { operations: 1, messages, bytes_sent, ..Counters::default() };
    }

    fn lend_to(&mut self, peer: usize) -> &mut Neighbour {
        let borrower = self.index_of(peer);
        &mut self.program.neighbours[borrower]
    }

    /// Adds the merged operations, once all pieces have been added.
    pub fn close(mut self, Bounces { copies, memory }: Bounces<'a>) -> Result<Program<'a>> {
        let (setup, Program { operations, neighbours, handshakes, each_run, mode, .. }) =
            (self.engine.setup(), &mut self.program);
        if !copies.is_empty() {
            let stream = copies.uses_device().then(|| setup.device.urgent_stream()).transpose()?;
            operations.push(Operation::Bounce { copies, stream });
        }
        for (neighbour, Eager { sends, receives }) in self.eager {
            // Both ranks see alike whether the lengths are equal, and then each inbox has room for either parcel.
            neighbours[neighbour].is_two_way = sends.len() == receives.len() && sends.len() >= TWO_WAY_BYTES;
            operations
                .extend((!sends.is_empty()).then_some(Operation::EagerSend { neighbour, parcel: sends }));
            operations.extend(
                (!receives.is_empty()).then_some(Operation::EagerReceive { neighbour, parcel: receives }),
            );
        }
        for (lender, copies) in self.host_copies {
            operations.push(Operation::HostCopy { copies, lenders: Vec::from_iter(lender) });
        }
        if !self.device_copies.is_empty() {
            operations.push(Operation::DeviceCopy {
                copies: self.device_copies,
                lenders: Vec::from_iter(self.device_lenders),
                stream: setup.device.urgent_stream()?,
            });
        }
        let mpi = self.engine.state().mpi.comm().clone();
        for (peer, ForNetwork { peer_tag, cargo, for_nccl, direct, mut staged, .. }) in self.for_network {
            let after = peer.map(|peer| {
                handshakes.push(Handshake::new(&mpi, peer, self.own_tag, peer_tag, &cargo));
                each_run.messages += 1 + u64::from(cargo.has_other_pieces);
                handshakes.len() - 1
            });
            if !for_nccl.is_empty() {
                operations.push(match mode.clone() {
                    Mode::Group => Operation::Matched { transfers: for_nccl, after },
                    Mode::Exchange { key, permit } => Operation::NcclGroup {
                        group: NcclGroup::new(setup.rank, for_nccl),
                        permit: permit.ok_or_else(|| error!(Internal, "NCCL has not been started"))?,
                        key,
                    },
                });
            }
            operations.extend((!direct.is_empty()).then_some(Operation::Mpi { messages: direct, after }));
            // The engine fuses neighbouring transfers of one peer and direction.
            staged.sort_by_key(|(transfer, _)| transfer.direction == Direction::Send);
            let (transfers, tags): (Vec<_>, _) = staged.into_iter().unzip();
            operations.extend((!transfers.is_empty()).then_some(Operation::MpiStaged {
                transfers,
                tags,
                after,
            }));
        }
        Ok(Program { bounce_buffers: memory, ..self.program })
    }
}
