//! What a rank's stream does in each run, as data. Ranks here are the engine's.

use std::collections::BTreeSet;

use crate::device::{Allocation, BoundKernel, Folding};
use crate::element::Fold;
use crate::memory::{Copies, Nest, Region};
use crate::transport::carriers::Keep;
use crate::transport::persistent::{Message, QueuedPhase};

/// A rank *lends* its memory to ranks of its node, which *borrow* it, use it and *release* it. The lender then *reclaims*
/// it. The two ranks of a pair must have their loans in the same order, and one must end before the next begins.
pub(crate) enum Action<'a> {
    /// Copies that do not depend on each other, between any kinds of memory.
    Copy(Copies<'a>),
    Fold(Vec<Folding<'a>>, Fold),
    /// Strided copies in host memory.
    HostNests(Vec<Nest>),
    Kernel(BoundKernel),
    Lend(Vec<usize>),
    /// Waits for these ranks to lend.
    Borrow(Vec<usize>),
    Release(Vec<usize>),
    /// Waits for these ranks to release.
    Reclaim(Vec<usize>),
    /// One NCCL group, of device memory.
    Nccl(Vec<Message<'a>>),
    /// Hands messages to the progress thread. The stream goes on until `FinishMpi`.
    StartMpi(Vec<Message<'a>>),
    StartCountedMpi(CountedExchange<'a>),
    FinishMpi,
}

/// An exchange over MPI between pinned buffers, whose sizes a kernel works out in each run. In that run, both ranks of
/// each pair must have exchanged an ordinary message before.
pub(crate) struct CountedExchange<'a> {
    pub outbox: Region<'a>,
    pub inbox: Region<'a>,
    /// Four words for each rank of the call: the offset and the length in bytes of what goes to it, and of what comes.
    pub spans: Region<'a>,
    /// The ranks that MPI reaches, each with its position in `spans` first.
    pub peers: Vec<(usize, usize)>,
}

/// The fields drop in this order: the actions before their memory.
#[derive(Default)]
pub(crate) struct Script<'a> {
    pub actions: Vec<Action<'a>>,
    /// The peers' memory that they use.
    pub mappings: Vec<Keep>,
    pub memory: Vec<Allocation>,
}

impl<'a> Script<'a> {
    /// Appends one exchange. All that lets a peer go on comes before the first wait.
    pub fn add_phase(&mut self, phase: QueuedPhase<'a>) {
        let QueuedPhase { bounces, copies, lenders, borrowers, by_nccl, by_mpi, mappings, memory } = phase;
        let [lenders, borrowers] = [lenders, borrowers].map(Vec::from_iter);
        self.actions.extend([
            Action::Copy(bounces),
            Action::Lend(borrowers.clone()),
            Action::StartMpi(by_mpi),
            Action::Borrow(lenders.clone()),
            Action::Copy(copies),
            Action::Release(lenders),
            Action::Nccl(by_nccl),
            Action::Reclaim(borrowers),
            Action::FinishMpi,
        ]);
        self.mappings.extend(mappings);
        self.memory.extend(memory);
    }

    pub fn append(&mut self, later: Self) {
        self.actions.extend(later.actions);
        self.mappings.extend(later.mappings);
        self.memory.extend(later.memory);
    }

    fn peers(&self, of: impl Fn(&Action<'a>) -> Vec<usize>) -> BTreeSet<usize> {
        self.actions.iter().flat_map(of).collect()
    }

    /// The ranks that this one lends to or borrows from.
    pub fn neighbours(&self) -> BTreeSet<usize> {
        self.peers(|action| match action {
            Action::Lend(ranks) | Action::Borrow(ranks) => ranks.clone(),
            _ => Vec::new(),
        })
    }

    pub fn mpi_peers(&self) -> BTreeSet<usize> {
        self.peers(|action| match action {
            Action::StartMpi(messages) => messages.iter().map(|message| message.peer).collect(),
            _ => Vec::new(),
        })
    }

    pub fn nccl_peers(&self) -> BTreeSet<usize> {
        self.peers(|action| match action {
            Action::Nccl(messages) => messages.iter().map(|message| message.peer).collect(),
            _ => Vec::new(),
        })
    }
}
