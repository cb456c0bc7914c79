//! Which of this rank's blocks its peers have mapped, and which of theirs it has.
//!
//! CUDA and HIP forbid freeing exported memory while a peer has it open. So a block that its owner has dropped
//! is *recalled*, and its memory is freed only when every borrower has *returned* it by closing its mapping.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::memory::{Export, Geometry, Loan, Memory, Place, Region, freed_blocks};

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

/// What a lender and a borrower tell each other about the export with this id.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum LoanMessage {
    Recall(u64),
    Returned(u64),
}

pub(super) type Mapping = Arc<Box<dyn Memory>>;

struct Lent {
    loan: Loan,
    borrowers: Vec<usize>,
    is_recalled: bool,
}

/// A peer's block that has been recalled.
struct Due {
    owner: usize,
    id: u64,
    mapping: Option<Mapping>,
}

#[derive(Default)]
pub(super) struct Loans {
    lent: FxHashMap<u64, Lent>,
    freed_blocks_seen: u64,
    /// By owner and id.
    mappings: FxHashMap<(usize, u64), Mapping>,
    due: Vec<Due>,
    /// Those that all borrowers have returned.
    returned: Vec<Loan>,
}

impl Loans {
    /// Describes `region` for `peer`, if it is memory that can be shared.
    pub fn lend(&mut self, peer: usize, region: Region<'_>) -> Option<ExportedRegion> {
        let block = region.block()?;
        let export = *block.export()?;
        let new = || Lent { loan: block.loan(), borrowers: Vec::new(), is_recalled: false };
        let Lent { borrowers, .. } = self.lent.entry(export.id).or_insert_with(new);
        if !borrowers.contains(&peer) {
            borrowers.push(peer);
        }
        Some(ExportedRegion::of(region, export))
    }

    /// What `owner` has lent, mapped by `import` unless it is already. The region is valid while the mapping lives.
    pub fn borrow(
        &mut self,
        owner: usize,
        shared: &ExportedRegion,
        import: impl FnOnce(&Export) -> Result<Box<dyn Memory>>,
    ) -> Result<(Region<'static>, Mapping)> {
        use std::collections::hash_map::Entry;
        let mapping = match self.mappings.entry((owner, shared.export.id)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(import(&shared.export)?.into()),
        };
        // SAFETY: the owner cut the region from this block, and the clone keeps the mapping.
        Ok((
            unsafe { Region::within(&***mapping, shared.offset, shared.geometry).unbound() },
            mapping.clone(),
        ))
    }

    pub fn on_message(&mut self, peer: usize, message: LoanMessage) {
        match message {
            LoanMessage::Recall(id) => {
                self.due.push(Due { owner: peer, id, mapping: self.mappings.remove(&(peer, id)) })
            }
            LoanMessage::Returned(id) => {
                let Some(Lent { borrowers, .. }) = self.lent.get_mut(&id) else { return };
                borrowers.retain(|&borrower| borrower != peer);
                if borrowers.is_empty() {
                    self.returned.extend(self.lent.remove(&id).map(|lent| lent.loan));
                }
            }
        }
    }

    /// Recalls the blocks that have been dropped, and returns the recalled ones that nothing uses any more.
    ///
    /// Freeing and unmapping wait for the device, so they are put off unless `may_wait` says yes.
    pub fn advance(&mut self, mut send: impl FnMut(usize, LoanMessage), may_wait: fn() -> bool) {
        if std::mem::replace(&mut self.freed_blocks_seen, freed_blocks()) != self.freed_blocks_seen {
            for (&id, lent) in
                self.lent.iter_mut().filter(|(_, lent)| !lent.is_recalled && lent.loan.is_over())
            {
                lent.is_recalled = true;
                lent.borrowers.iter().for_each(|&peer| send(peer, LoanMessage::Recall(id)));
            }
        }
        if self.due.is_empty() && self.returned.is_empty() || !may_wait() {
            return;
        }
        self.returned.clear();
        let is_unused =
            |due: &mut Due| due.mapping.as_ref().is_none_or(|mapping| Arc::strong_count(mapping) == 1);
        for Due { owner, id, mapping } in self.due.extract_if(.., is_unused) {
            drop(mapping);
            send(owner, LoanMessage::Returned(id));
        }
    }

    /// Closes this rank's mappings, as far as nothing else keeps them.
    pub fn close_mappings(&mut self) {
        self.mappings.clear();
        self.due.clear();
    }

    /// Ends all loans. Every peer must have closed its mappings.
    pub fn end_all(&mut self) {
        self.lent.clear();
    }
}

impl Drop for Loans {
    /// After a failure nobody says when the mappings are closed, so what is still lent can never be freed.
    fn drop(&mut self) {
        self.lent.drain().for_each(|(_, lent)| std::mem::forget(lent.loan));
    }
}
