//! Which of this rank's blocks its peers have mapped, and which of theirs it has.
//!
//! CUDA and HIP forbid freeing exported memory while a peer has it open. So when the owner drops a block, it asks
//! every importer to close its mapping, and frees the memory only when all have answered.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::memory::{Export, ExportGuard, Geometry, Memory, Place, Region, freed_blocks};

/// A region as its owner describes it to a peer on the same node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct ExportedRegion {
    export: Export,
    offset: usize,
    geometry: Geometry,
}

impl ExportedRegion {
    pub(super) fn of(region: Region<'_>, export: Export) -> Self {
        Self { export, offset: region.address() - export.address, geometry: region.geometry() }
    }

    pub(super) fn export(&self) -> &Export {
        &self.export
    }

    /// The region in a mapping of its device allocation that starts at `origin`.
    ///
    /// # Safety
    /// The result must not be used after the mapping has been closed.
    pub(super) unsafe fn mapped_at(&self, origin: usize) -> Region<'static> {
        // SAFETY: the owner cut the region from this allocation.
        Region { origin, ..unsafe { Region::new(origin + self.offset, self.geometry, Place::Device) } }
    }
}

/// What an owner and an importer tell each other about the export with this id.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum MappingMessage {
    /// From the owner, which no longer uses the memory.
    Close(u64),
    /// The importer's answer.
    Closed(u64),
}

pub(super) type Mapping = Arc<Box<dyn Memory>>;

struct ExportedBlock {
    guard: ExportGuard,
    importers: Vec<usize>,
    is_closing: bool,
}

/// A peer's request to close the mapping of its block.
struct CloseRequest {
    owner: usize,
    id: u64,
    mapping: Option<Mapping>,
}

#[derive(Default)]
pub(super) struct SharedBlocks {
    exported: FxHashMap<u64, ExportedBlock>,
    freed_blocks_seen: u64,
    /// By owner and id.
    mappings: FxHashMap<(usize, u64), Mapping>,
    close_requests: Vec<CloseRequest>,
    /// This rank's dropped blocks that no peer has mapped any more.
    unmapped: Vec<ExportGuard>,
}

impl SharedBlocks {
    /// Describes `region` for `peer`, if it is memory that can be shared.
    pub fn export(&mut self, peer: usize, region: Region<'_>) -> Option<ExportedRegion> {
        let block = region.block()?;
        let export = *block.export()?;
        let new = || ExportedBlock { guard: block.export_guard(), importers: Vec::new(), is_closing: false };
        let ExportedBlock { importers, .. } = self.exported.entry(export.id).or_insert_with(new);
        if !importers.contains(&peer) {
            importers.push(peer);
        }
        Some(ExportedRegion::of(region, export))
    }

    /// What `owner` has exported, mapped by `map` unless it is already. The region is valid while the mapping lives.
    pub fn import(
        &mut self,
        owner: usize,
        shared: &ExportedRegion,
        map: impl FnOnce(&Export) -> Result<Box<dyn Memory>>,
    ) -> Result<(Region<'static>, Mapping)> {
        use std::collections::hash_map::Entry;
        let mapping = match self.mappings.entry((owner, shared.export.id)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(map(&shared.export)?.into()),
        };
        // SAFETY: the owner cut the region from this block, and the clone keeps the mapping.
        Ok((
            unsafe { Region::within(&***mapping, shared.offset, shared.geometry).unbound() },
            mapping.clone(),
        ))
    }

    pub fn on_message(&mut self, peer: usize, message: MappingMessage) {
        match message {
            MappingMessage::Close(id) => self.close_requests.push(CloseRequest {
                owner: peer,
                id,
                mapping: self.mappings.remove(&(peer, id)),
            }),
            MappingMessage::Closed(id) => {
                let Some(ExportedBlock { importers, .. }) = self.exported.get_mut(&id) else { return };
                importers.retain(|&importer| importer != peer);
                if importers.is_empty() {
                    self.unmapped.extend(self.exported.remove(&id).map(|exported| exported.guard));
                }
            }
        }
    }

    /// Asks peers to close their mappings of the blocks that this rank has dropped. Closes those of its own mappings that
    /// peers have asked for, once nothing uses them.
    ///
    /// Freeing and unmapping wait for the device, so they are put off unless `may_wait` says yes.
    pub fn advance(&mut self, mut send: impl FnMut(usize, MappingMessage), may_wait: fn() -> bool) {
        if std::mem::replace(&mut self.freed_blocks_seen, freed_blocks()) != self.freed_blocks_seen {
            for (&id, exported) in self
                .exported
                .iter_mut()
                .filter(|(_, exported)| !exported.is_closing && exported.guard.is_block_dropped())
            {
                exported.is_closing = true;
                exported.importers.iter().for_each(|&peer| send(peer, MappingMessage::Close(id)));
            }
        }
        if self.close_requests.is_empty() && self.unmapped.is_empty() || !may_wait() {
            return;
        }
        self.unmapped.clear();
        let is_unused = |request: &mut CloseRequest| {
            request.mapping.as_ref().is_none_or(|mapping| Arc::strong_count(mapping) == 1)
        };
        for CloseRequest { owner, id, mapping } in self.close_requests.extract_if(.., is_unused) {
            drop(mapping);
            send(owner, MappingMessage::Closed(id));
        }
    }

    /// Closes this rank's mappings, as far as nothing else keeps them.
    pub fn close_mappings(&mut self) {
        self.mappings.clear();
        self.close_requests.clear();
    }

    /// Forgets all exported blocks, so that the dropped ones are freed. Every peer must have closed its mappings.
    pub fn end_all(&mut self) {
        self.exported.clear();
    }
}

impl Drop for SharedBlocks {
    /// After a failure nobody says when the mappings are closed, so what is still exported can never be freed.
    fn drop(&mut self) {
        self.exported.drain().for_each(|(_, exported)| std::mem::forget(exported.guard));
    }
}
