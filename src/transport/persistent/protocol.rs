//! Chooses how a prepared piece travels. Both of its ranks know both of its ends, so they choose alike.

use serde::{Deserialize, Serialize};

use super::message::{Message, PieceId, Runs};
use crate::error::{Result, error};
use crate::memory::Region;
use crate::transport::carriers::{ExportedRegion, Keep, Path, PathInputs};
use crate::transport::engine::{Engine, Setup};

/// Up to this size, two copies through an inbox beat one copy from mapped memory that the sender has to wait for.
const EAGER_BYTES_IF_MAPPED: usize = 512;

/// What a rank says of its memory for a piece.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Endpoint {
    pub len: usize,
    /// The bytes in an element.
    pub unit: usize,
    pub accepts_shorter: bool,
    pub runs: Runs,
    /// Whether all of it is device memory.
    pub on_device: bool,
    /// Whether none of it is.
    pub on_host: bool,
    pub is_one_region: bool,
    /// Whether it is one region without gaps.
    pub is_contiguous: bool,
    /// Whether MPI can take it as it lies, in one message.
    pub suits_mpi: bool,
    /// Its regions, if other ranks of the node can map them.
    pub shared: Option<Vec<ExportedRegion>>,
    pub address: usize,
    /// For a receive: the bytes that it has room for in its rank's inbox.
    pub inbox_bytes: usize,
}

/// A send and the receive that it matches.
#[derive(Clone, Copy)]
pub(super) struct Piece<'e> {
    pub id: PieceId,
    pub source: &'e Endpoint,
    pub target: &'e Endpoint,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    /// One copy between mapped memory, by the receiver or by the leader of a shared GPU.
    Copy {
        by: usize,
    },
    /// Two copies, through an inbox in shared memory.
    Eager,
    /// The receiver reads the sender's private memory.
    CrossMemory,
    Nccl,
    Mpi,
    /// MPI, through bounce buffers.
    MpiStaged,
}

impl Piece<'_> {
    pub fn both(&self, test: fn(&Endpoint) -> bool) -> bool {
        test(self.source) && test(self.target)
    }

    /// Its source and its target, for the rank that copies it. `send` and `receive` are the ends that are that rank's own,
    /// and the others are valid for as long as `mappings` is kept.
    pub fn regions<'a>(
        &self,
        engine: &Engine,
        send: Option<&Message<'a>>,
        receive: Option<&Message<'a>>,
        mappings: &mut Vec<Keep>,
    ) -> Result<(Vec<Region<'a>>, Vec<Region<'a>>)> {
        let mut memory = |own: Option<&Message<'a>>, rank: usize, endpoint: &Endpoint| {
            let map = |shared| {
                let imported = engine.state().ipc.import(rank, shared)?;
                let (region, mapping) =
                    imported.ok_or_else(|| error!(Internal, "a mapping of rank {rank} has gone"))?;
                mappings.push(mapping);
                Ok(region)
            };
            match (own, &endpoint.shared) {
                (Some(own), _) => Ok(own.parts.clone()),
                (None, Some(shared)) => shared.iter().map(map).collect(),
                (None, None) => Err(error!(Internal, "rank {rank} has not shared its memory")),
            }
        };
        Ok((memory(send, self.id.sender, self.source)?, memory(receive, self.id.receiver, self.target)?))
    }

    /// `None` if this rank has nothing to do for the piece: it is empty, or of two other ranks that do without their leader.
    pub fn protocol_for(&self, setup: &Setup, team: &[usize]) -> Option<Protocol> {
        let PieceId { sender, receiver, .. } = self.id;
        match self.leader(team) {
            _ if self.source.len == 0 => None,
            Some(leader) => Some(Protocol::Copy { by: leader }),
            None if sender == setup.rank => Some(self.protocol(setup, receiver)),
            None if receiver == setup.rank => Some(self.protocol(setup, sender)),
            None => None,
        }
    }

    /// The leader of `team`, if that rank copies the piece.
    fn leader(&self, team: &[usize]) -> Option<usize> {
        let is_within_team = team.contains(&self.id.sender) && team.contains(&self.id.receiver);
        (is_within_team && self.both(|end| end.on_device && end.shared.is_some())).then(|| team[0])
    }

    /// For a piece between this rank and `peer`, which no leader copies.
    fn protocol(&self, setup: &Setup, peer: usize) -> Protocol {
        let Self { source, target, .. } = self;
        let eager_bytes = if source.shared.is_some() { EAGER_BYTES_IF_MAPPED } else { usize::MAX };
        let is_near_host_memory = setup.shares_host_memory[peer] && self.both(|end| end.on_host);
        let inputs = PathInputs {
            route: setup.routes[peer],
            is_eager: is_near_host_memory && source.len <= target.inbox_bytes.min(eager_bytes),
            is_readable: is_near_host_memory
                && setup.reads_private_memory
                && self.both(|end| end.is_contiguous),
            suits_nccl: self.both(|end| end.on_device && end.is_one_region),
        };
        match inputs.choose(|| source.shared.as_ref().map(|regions| regions[0])) {
            Path::Local | Path::Mapped(_) => Protocol::Copy { by: self.id.receiver },
            Path::Eager => Protocol::Eager,
            Path::CrossMemory => Protocol::CrossMemory,
            Path::Nccl => Protocol::Nccl,
            Path::Mpi if self.both(|end| end.suits_mpi) => Protocol::Mpi,
            Path::Mpi => Protocol::MpiStaged,
        }
    }
}
