//! Carries transfers within a node: the receiver copies straight out of the sender's memory.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Carrier, Direction, Id, Report, Run, Terms};
use crate::device::{
    Board, BoardName, Copies, Device, Event, Export, Memory, PeerArena, Region, Stream, freed_blocks,
    read_private,
};
use crate::error::{Result, error};

/// The offers that a rank can have open to IPC at once. Further ones go by MPI.
const CLAIMS: usize = 1 << 16;

/// Whatever keeps the source of a copy alive.
pub(crate) type Keep = Arc<dyn Send + Sync>;

/// A region as its owner describes it to a peer on the same node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Shared {
    export: Export,
    offset: usize,
    geometry: [usize; 3],
}

/// How the ranks of a node reach one of them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct IpcName {
    claims: BoardName,
    /// Where the claims lie in its own address space.
    address: usize,
}

/// One word for each open offer, which holds its id until either side swaps it for 0: the receiver
/// before it reads the data, the sender to withdraw it. So a withdrawn buffer is never read, and
/// withdrawing needs no answer from a peer that may be busy.
struct Claims(Board);

impl Claims {
    const BYTES: usize = CLAIMS * size_of::<AtomicU64>();

    fn swap(&self, id: Id, from: u64, to: u64) -> bool {
        let word = self.0.word(id as usize % CLAIMS * size_of::<AtomicU64>());
        word.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}

struct Peer {
    arena: PeerArena,
    claims: Claims,
    mappings: FxHashMap<u64, (Export, Arc<Box<dyn Memory>>)>,
}

pub(crate) struct Ipc {
    /// `None` if this process cannot share memory.
    claims: Option<(Claims, BoardName)>,
    names: FxHashMap<usize, IpcName>,
    peers: FxHashMap<usize, Peer>,
    /// This rank's blocks that peers may have mapped, and which peers.
    lent: FxHashMap<u64, (Weak<()>, Vec<usize>)>,
    freed_blocks_seen: u64,
    copies: Copies<'static>,
    next: Batch,
    in_flight: VecDeque<(Event, Batch)>,
    stream: Stream,
    device: Device,
}

#[derive(Default)]
struct Batch {
    ids: Vec<Id>,
    keep: Vec<Keep>,
}

impl Ipc {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            claims: Board::new(Claims::BYTES).ok().map(|(board, name)| (Claims(board), name)),
            names: FxHashMap::default(),
            peers: FxHashMap::default(),
            lent: FxHashMap::default(),
            freed_blocks_seen: 0,
            copies: Copies::default(),
            next: Batch::default(),
            in_flight: VecDeque::new(),
            stream: device.urgent_stream()?,
            device: device.clone(),
        })
    }

    /// `None` if this process cannot share memory.
    pub fn name(&self) -> Option<IpcName> {
        self.claims
            .as_ref()
            .map(|(own, name)| IpcName { claims: *name, address: own.0.region(0..0).address() })
    }

    pub fn introduce(&mut self, peer: usize, name: IpcName) {
        self.names.insert(peer, name);
    }

    /// Fails unless this rank can map the peer's host memory, and `sample` if there is one.
    pub fn probe(&self, name: IpcName, sample: Option<&Export>) -> Result<()> {
        let arena = Board::join(name.claims).and(name.claims.arena().open())?;
        sample.map_or(Ok(()), |sample| self.device.import(sample, &arena).map(drop))
    }

    /// Whether this rank can read the private memory of a peer that [`probe`](Self::probe) has found.
    pub fn can_read_private(name: IpcName) -> bool {
        // SAFETY: the bytes are this function's own.
        unsafe { read_private(name.claims.arena().process(), name.address, Region::of_mut(&mut [0])) }.is_ok()
    }

    fn peer(&mut self, peer: usize) -> Result<&mut Peer> {
        use std::collections::hash_map::Entry;
        Ok(match self.peers.entry(peer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let name =
                    self.names.get(&peer).ok_or_else(|| error!(Internal, "rank {peer} shares no memory"))?;
                let (arena, claims) = (name.claims.arena().open()?, Claims(Board::join(name.claims)?));
                unknown.insert(Peer { arena, claims, mappings: FxHashMap::default() })
            }
        })
    }

    /// Describes `region` for `peer`, if it is memory that can be shared.
    pub(super) fn lend(&mut self, peer: usize, region: Region<'_>) -> Option<Shared> {
        let block = region.block()?;
        let export = *block.export()?;
        let (_, borrowers) = self.lent.entry(export.id).or_insert_with(|| (block.watch(), Vec::new()));
        if !borrowers.contains(&peer) {
            borrowers.push(peer);
        }
        Some(Shared { export, offset: region.address() - export.address, geometry: region.geometry() })
    }

    /// Maps what `peer` has lent. The region is valid while the second result lives.
    pub(super) fn borrow(&mut self, peer: usize, shared: &Shared) -> Result<(Region<'static>, Keep)> {
        let (device, export) = (self.device.clone(), shared.export);
        let Peer { arena, mappings, .. } = self.peer(peer)?;
        if !mappings.contains_key(&export.id) {
            // A driver refuses to map a block while the one that had its address is still mapped.
            let apart = |old: &Export| {
                old.address + old.len <= export.address || export.address + export.len <= old.address
            };
            mappings.retain(|_, (old, _)| apart(old));
            mappings.insert(export.id, (export, Arc::new(device.import(&export, arena)?)));
        }
        let memory = &mappings[&export.id].1;
        // SAFETY: the owner cut the region from this block, and the clone keeps the mapping.
        Ok((unsafe { Region::within(&***memory, shared.offset, shared.geometry).unbound() }, memory.clone()))
    }

    /// Calls `tell` with each peer and block that it may have mapped and that has been freed since.
    pub(super) fn recall_freed(&mut self, mut tell: impl FnMut(usize, u64)) {
        if std::mem::replace(&mut self.freed_blocks_seen, freed_blocks()) != self.freed_blocks_seen {
            for (id, (_, borrowers)) in self.lent.extract_if(|_, (alive, _)| alive.strong_count() == 0) {
                borrowers.into_iter().for_each(|peer| tell(peer, id));
            }
        }
    }

    pub(super) fn release(&mut self, peer: usize, block: u64) {
        if let Some(peer) = self.peers.get_mut(&peer) {
            peer.mappings.remove(&block);
        }
    }

    /// Opens this rank's offer `id` to a claim. False if its word is taken.
    pub(super) fn open_claim(&self, id: Id) -> bool {
        self.claims.as_ref().is_some_and(|(own, _)| own.swap(id, 0, id))
    }

    /// Closes this rank's offer `id`. False if the receiver has claimed it.
    pub(super) fn close_claim(&self, id: Id) -> bool {
        self.claims.as_ref().is_some_and(|(own, _)| own.swap(id, id, 0))
    }

    /// Claims the offer `id` of `peer`. False if it has been withdrawn.
    pub(super) fn claim(&mut self, peer: usize, id: Id) -> Result<bool> {
        Ok(self.peer(peer)?.claims.swap(id, id, 0))
    }
}

impl Carrier for Ipc {
    fn start(&mut self, Run { ids, parts, terms, .. }: Run) {
        let Terms::Pull(source, keep) = terms else { unreachable!("an IPC run has a source") };
        self.copies.push(source, parts[0]);
        self.next.ids.extend(ids);
        self.next.keep.extend(keep);
    }

    fn advance(&mut self, report: &mut Report) -> Result<()> {
        if !self.next.ids.is_empty() {
            // SAFETY: the transfers stay posted, and the sources kept, until the event is complete.
            let launches = unsafe { self.stream.start_copies(&mut self.copies) }?;
            report.launched(launches);
            if launches == 0 {
                report.finished.append(&mut self.next.ids);
                self.next.keep.clear();
            } else {
                self.in_flight.push_back((self.stream.record()?, std::mem::take(&mut self.next)));
            }
        }
        while let Some((event, batch)) = self.in_flight.front_mut()
            && event.is_complete()?
        {
            report.finished.append(&mut batch.ids);
            self.in_flight.pop_front();
        }
        Ok(())
    }

    fn abandon(&mut self) -> Vec<(Direction, Region<'static>)> {
        // A device that has failed has also stopped.
        let _ = self.stream.synchronize();
        self.copies.clear();
        self.next = Batch::default();
        self.in_flight.clear();
        Vec::new()
    }
}
