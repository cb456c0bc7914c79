//! Makes every copy that a receiver does itself: straight out of the memory of a sender on its node, within its own process,
//! or from inline data of any rank to its device.
//!
//! | File | Its job |
//! |---|---|
//! | this one | Copies the transfers that the engine has matched |
//! | `claims` | Decides whether such a transfer is read or withdrawn |
//! | `link` | The shared-memory protocol for exchanges that need no matching |
//! | `departure` | Keeps a link's inbox alive while the peer may read it |
//! | `shared_blocks` | Keeps the library's memory alive while a peer has it mapped |
//! | `exports` | Exports the program's own device memory, and notices when that is freed |
//! | `mapping_cache` | Keeps the mappings of such memory open between transfers |
//! | `refusals` | Remembers what the driver would not map |
//! | `send_copies` | Bounces device memory that cannot be mapped through the library's |

mod claims;
mod departure;
mod exports;
pub(super) mod link;
mod mapping_cache;
mod refusals;
mod send_copies;
mod shared_blocks;

use std::collections::VecDeque;

use claims::Claims;
use exports::Exports;
#[cfg(feature = "testing")]
pub use mapping_cache::cached_mappings;
use refusals::Refusals;
use rustc_hash::FxHashMap;
use send_copies::SendCopies;
use serde::{Deserialize, Serialize};
use shared_blocks::SharedBlocks;
pub(crate) use shared_blocks::{ExportedRegion, MappingMessage};

use super::carrier::{Bundle, Carrier, CarrierArgs, Keep, Report};
use super::nccl;
use crate::device::{Device, Event, SharedWords, Stream};
use crate::error::{Result, error};
use crate::memory::{Copies, Export, Memory, PeerArena, Region, ShmSegment, ShmSegmentName, read_private};
use crate::progress::EnqueuedGroup;
use crate::transport::transfer::{Direction, Id};

/// How the ranks of a node reach one of them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct IpcName {
    claims: ShmSegmentName,
    /// Where the claims lie in its own address space.
    address: usize,
}

impl IpcName {
    /// Opens the rank's shared memory. It fails unless this rank can map that.
    pub fn open(self) -> Result<PeerArena> {
        ShmSegment::join(self.claims).and(self.claims.arena().open())
    }

    /// Maps a block of the rank's, for as long as the result lives.
    pub fn import(self, device: &Device, export: &Export) -> Result<Box<dyn Memory>> {
        mapping_cache::import(device, export, &self.open()?)
    }

    /// Whether this rank can read the private memory of one that it can [`open`](Self::open).
    pub fn can_read_private(self) -> bool {
        // SAFETY: the bytes are this function's own.
        unsafe { read_private(self.claims.arena().process(), self.address, Region::of_mut(&mut [0])) }.is_ok()
    }
}

/// Freeing and unmapping wait for the device, which NCCL or an enqueued group may be occupying until this rank does more.
fn may_wait_for_device() -> bool {
    nccl::is_idle() && !EnqueuedGroup::exists()
}

struct Peer {
    arena: PeerArena,
    claims: Claims<ShmSegment>,
}

/// The other ranks of the node. Each is opened when it is first needed.
#[derive(Default)]
struct Peers {
    names: FxHashMap<usize, IpcName>,
    opened: FxHashMap<usize, Peer>,
}

impl Peers {
    fn open(&mut self, peer: usize) -> Result<&Peer> {
        use std::collections::hash_map::Entry;
        Ok(match self.opened.entry(peer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let name =
                    self.names.get(&peer).ok_or_else(|| error!(Internal, "rank {peer} shares no memory"))?;
                let claims = Claims::of_receiver(ShmSegment::join(name.claims)?);
                unknown.insert(Peer { arena: name.claims.arena().open()?, claims })
            }
        })
    }

    fn close_cached_mappings(&self) {
        self.opened.values().for_each(|peer| mapping_cache::close_unused(&peer.arena));
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.close_cached_mappings();
    }
}

pub(crate) struct Ipc {
    /// `None` if this process cannot share memory.
    claims: Option<(Claims<ShmSegment>, IpcName)>,
    peers: Peers,
    shared_blocks: SharedBlocks,
    exports: Exports,
    refusals: Refusals,
    /// The allocations that peers' programs have freed, by peer and id, until their mappings have been closed.
    freed_by_peers: Vec<(usize, u64)>,
    send_copies: SendCopies,
    copies: Copies<'static>,
    next: PullBatch,
    in_flight: VecDeque<(Event, PullBatch)>,
    stream: Stream,
    device: Device,
}

#[derive(Default)]
struct PullBatch {
    ids: Vec<Id>,
    keep: Vec<Keep>,
    /// The peers whose memory it reads.
    senders: Vec<usize>,
}

impl PullBatch {
    /// Reports the transfers once their copies have run, and empties the batch.
    ///
    /// A sender that has given up on them may have changed its memory. It has also poisoned its engine, so
    /// the transfers end when its `Failed` message arrives.
    fn finish(&mut self, peers: &Peers, report: &mut Report) {
        if self.senders.drain(..).all(|sender| peers.opened[&sender].claims.is_sender_valid()) {
            report.finished.append(&mut self.ids);
        }
        self.ids.clear();
        self.keep.clear();
    }
}

impl Ipc {
    /// Peers may map `export_limit` bytes of the program's own device memory, or by default half of the device's memory.
    pub fn new(device: &Device, export_limit: Option<usize>) -> Result<Self> {
        let claims = ShmSegment::new(claims::BYTES).ok().map(|(segment, name)| {
            let address = segment.region(0..0).address();
            (Claims::of_sender(segment), IpcName { claims: name, address })
        });
        Ok(Self {
            claims,
            peers: Peers::default(),
            shared_blocks: SharedBlocks::default(),
            exports: Exports::new(device, export_limit.unwrap_or(device.info().memory / 2)),
            refusals: Refusals::default(),
            freed_by_peers: Vec::new(),
            send_copies: SendCopies::default(),
            copies: Copies::default(),
            next: PullBatch::default(),
            in_flight: VecDeque::new(),
            stream: device.urgent_stream()?,
            device: device.clone(),
        })
    }

    /// `None` if this process cannot share memory.
    pub fn name(&self) -> Option<IpcName> {
        self.claims.as_ref().map(|(_, name)| *name)
    }

    pub fn introduce(&mut self, peer: usize, name: IpcName) {
        self.peers.names.insert(peer, name);
    }

    /// Describes `region` for `peer`, if that can map it: the library's memory, or the program's own from `cudaMalloc`.
    pub(crate) fn export(&mut self, peer: usize, region: Region<'_>) -> Option<ExportedRegion> {
        match region.block() {
            Some(_) => self.shared_blocks.export(peer, region),
            None => self.exports.export(peer, region).map(|export| ExportedRegion::of(region, export)),
        }
    }

    /// As [`export`](Self::export), for the send `id`. Device memory that cannot be mapped is replaced by a copy that can.
    ///
    /// Call [`fill_copies`](Self::fill_copies) before the peer hears of it, and [`end_send`](Self::end_send) afterwards.
    pub(crate) fn export_send(
        &mut self,
        id: Id,
        peer: usize,
        region: Region<'static>,
    ) -> Option<ExportedRegion> {
        match self.export(peer, region) {
            None if region.on_device() => {
                let copy = self.send_copies.reserve(&self.device, id, region)?;
                self.shared_blocks.export(peer, copy)
            }
            shared => shared,
        }
    }

    /// Makes the copies that [`export_send`](Self::export_send) has exported, with one launch, and waits for them.
    pub(crate) fn fill_copies(&mut self, report: &mut Report) -> Result<()> {
        self.send_copies.fill(&mut self.stream, report)
    }

    /// Frees what was kept for a transfer that has ended.
    #[inline]
    pub(crate) fn end_send(&mut self, id: Id) {
        self.send_copies.release(id);
    }

    /// Maps what `peer` has exported. The region is valid while the second result lives. If it is the program's own memory,
    /// it may be used only while `peer` is inside the transfer for which it exported it.
    ///
    /// `None` if the driver refuses, so that MPI has to carry the data.
    pub(crate) fn import(
        &mut self,
        peer: usize,
        shared: &ExportedRegion,
    ) -> Result<Option<(Region<'static>, Keep)>> {
        let Peer { arena, .. } = self.peers.open(peer)?;
        let id = shared.export().id;
        if self.refusals.is_recent(peer, id) {
            return Ok(None);
        }
        let imported = if Export::is_foreign(id) {
            mapping_cache::import_cached(&self.device, shared.export(), arena)
                // SAFETY: the mapping is closed only when it has no user, or after its owner has freed the memory.
                .map(|(origin, user)| (unsafe { shared.mapped_at(origin) }, user as Keep))
        } else {
            let map = |export: &Export| mapping_cache::import(&self.device, export, arena);
            self.shared_blocks.import(peer, shared, map).map(|(region, mapping)| (region, mapping as Keep))
        };
        Ok(imported.map_err(|why| self.refusals.note(peer, id, &why)).ok())
    }

    pub(crate) fn on_message(&mut self, peer: usize, message: MappingMessage) {
        match message {
            MappingMessage::Close(id) if Export::is_foreign(id) => self.freed_by_peers.push((peer, id)),
            MappingMessage::Closed(id) if Export::is_foreign(id) => self.exports.on_closed(peer, id),
            _ => self.shared_blocks.on_message(peer, message),
        }
    }

    /// Sends and answers the requests to close mappings of freed memory. `send` gets each message for a peer.
    pub(crate) fn advance_unmapping(&mut self, mut send: impl FnMut(usize, MappingMessage)) {
        self.exports.take_close_requests().for_each(|(peer, id)| send(peer, MappingMessage::Close(id)));
        if !self.freed_by_peers.is_empty() && may_wait_for_device() {
            for (peer, id) in self.freed_by_peers.drain(..) {
                self.peers.opened.get(&peer).inspect(|owner| mapping_cache::close_freed(&owner.arena, id));
                send(peer, MappingMessage::Closed(id));
            }
        }
        self.shared_blocks.advance(send, may_wait_for_device);
        SharedWords::free_dropped(may_wait_for_device);
    }

    /// The first step of closing, once all ranks have begun to.
    pub(crate) fn close_mappings(&mut self) {
        self.shared_blocks.close_mappings();
        self.peers.close_cached_mappings();
    }

    /// The second, once all ranks have taken the first.
    pub(crate) fn end_exports(&mut self) {
        self.shared_blocks.end_all();
        self.exports.end_all();
    }

    /// Fails if this rank's device has, as after a kernel that trapped.
    pub(crate) fn check_device(&mut self) -> Result<()> {
        self.stream.is_idle().map(drop)
    }

    /// Opens this rank's offer `id` to a claim. False if its word is taken.
    pub(crate) fn open_claim(&self, id: Id) -> bool {
        self.claims.as_ref().is_some_and(|(own, _)| own.open(id))
    }

    /// Closes this rank's offer `id`. False if the receiver has claimed it.
    pub(crate) fn close_claim(&self, id: Id) -> bool {
        self.claims.as_ref().is_some_and(|(own, _)| own.close(id))
    }

    pub(crate) fn is_claim_open(&self, id: Id) -> bool {
        self.claims.as_ref().is_some_and(|(own, _)| own.is_open(id))
    }

    /// Whether all that this rank has read of the memory that it has claimed from `peer` is what was offered.
    pub(crate) fn is_sender_valid(&self, peer: usize) -> bool {
        self.peers.opened[&peer].claims.is_sender_valid()
    }

    /// Claims the offer `id` of `peer`. False if it has been withdrawn.
    pub(crate) fn claim(&mut self, peer: usize, id: Id) -> Result<bool> {
        Ok(self.peers.open(peer)?.claims.close(id))
    }
}

impl Carrier for Ipc {
    fn start(&mut self, Bundle { peer, ids, parts, args, .. }: Bundle) {
        let CarrierArgs::Ipc { source, keep, is_mapped } = args else {
            unreachable!("an IPC bundle has a source")
        };
        self.copies.push(source, parts[0]);
        self.next.ids.extend(ids);
        self.next.keep.extend(keep);
        if is_mapped && self.next.senders.last() != Some(&peer) {
            self.next.senders.push(peer);
        }
    }

    fn advance(&mut self, report: &mut Report) -> Result<()> {
        if !self.next.ids.is_empty() {
            // SAFETY: the transfers stay posted, and the sources kept, until the event is complete.
            let launches = unsafe { self.stream.start_copies(&mut self.copies) }?;
            report.launched(launches);
            if launches == 0 {
                self.next.finish(&self.peers, report);
            } else {
                self.in_flight.push_back((self.stream.record()?, std::mem::take(&mut self.next)));
            }
        }
        while let Some((event, batch)) = self.in_flight.front_mut()
            && event.is_complete()?
        {
            batch.finish(&self.peers, report);
            self.in_flight.pop_front();
        }
        Ok(())
    }

    fn abandon(&mut self) -> Vec<(Direction, Region<'static>)> {
        self.claims.iter().for_each(|(own, _)| own.give_up());
        // A device that has failed has also stopped.
        let _ = self.stream.synchronize();
        self.copies.clear();
        self.next = PullBatch::default();
        self.in_flight.clear();
        Vec::new()
    }
}
