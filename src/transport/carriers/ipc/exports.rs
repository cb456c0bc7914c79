//! The program's own device allocations that this rank has exported, and which peers may have them mapped.
//!
//! The program frees them without telling anyone, and a peer's mapping then keeps the memory from the driver. So this
//! rank asks the driver now and then whether each is still there, and if not asks the peers to close their mappings.
//! It also limits how much is exported, which is the most that peers can keep.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::device::Device;
use crate::memory::{Export, Region, export_guard};

/// The most allocations that are exported at once, which bounds the time of a check.
const MOST_ALLOCATIONS: usize = 1024;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

struct Exported {
    export: Export,
    importers: Vec<usize>,
    /// Set once the program has freed it. An allocation that finds the device full waits for this to be dropped.
    freed: Option<Arc<()>>,
}

pub(super) struct Exports {
    /// By the id of the export.
    exported: FxHashMap<u64, Exported>,
    /// The ids of allocations that could not be exported, so that the driver is not asked at every call.
    refused: FxHashSet<u64>,
    /// The bytes that may still be exported.
    room: usize,
    latest_check: Instant,
    shortages_seen: u64,
    /// The requests to close a mapping that have yet to be sent, by peer and id.
    close_requests: Vec<(usize, u64)>,
    device: Device,
}

impl Exports {
    pub fn new(device: &Device, limit: usize) -> Self {
        Self {
            exported: FxHashMap::default(),
            refused: FxHashSet::default(),
            room: limit,
            latest_check: Instant::now(),
            shortages_seen: 0,
            close_requests: Vec::new(),
            device: device.clone(),
        }
    }

    /// The export of the allocation around `region`, if that is the program's and `peer` may map it.
    pub fn export(&mut self, peer: usize, region: Region<'_>) -> Option<Export> {
        if !region.on_device() || region.foreign_id == 0 {
            return None;
        }
        let id = Export::id_of_foreign(region.foreign_id);
        if !self.exported.contains_key(&id) && !self.refused.contains(&id) {
            self.add(id, region.address());
        }
        let Exported { export, importers, .. } = self.exported.get_mut(&id)?;
        if !importers.contains(&peer) {
            importers.push(peer);
        }
        (region.end() <= export.address + export.len).then_some(*export)
    }

    fn add(&mut self, id: u64, address: usize) {
        let export = self.device.export_foreign(address).filter(|export| export.id == id);
        if export.is_some() {
            // A new allocation often takes the place of an old one.
            self.notice_freed();
        }
        match export.filter(|export| export.len <= self.room && self.exported.len() < MOST_ALLOCATIONS) {
            Some(export) => {
                self.room -= export.len;
                self.exported.insert(id, Exported { export, importers: Vec::new(), freed: None });
            }
            None => {
                if self.refused.len() >= 16 * MOST_ALLOCATIONS {
                    self.refused.clear();
                }
                self.refused.insert(id);
            }
        }
    }

    fn notice_freed(&mut self) {
        for (&id, exported) in &mut self.exported {
            if exported.freed.is_none() && !self.device.still_has(&exported.export) {
                exported.freed = Some(export_guard::note_freed_by_program());
                self.close_requests.extend(exported.importers.iter().map(|&peer| (peer, id)));
            }
        }
        self.latest_check = Instant::now();
    }

    /// The requests to close a mapping that are due, by peer and id.
    pub fn take_close_requests(&mut self) -> impl Iterator<Item = (usize, u64)> {
        if !self.exported.is_empty() {
            let shortages = export_guard::shortages();
            let is_short = std::mem::replace(&mut self.shortages_seen, shortages) != shortages;
            if is_short || self.latest_check.elapsed() > CHECK_INTERVAL {
                self.notice_freed();
            }
        }
        self.close_requests.drain(..)
    }

    /// Notes that `peer` has closed its mapping of a freed allocation.
    pub fn on_closed(&mut self, peer: usize, id: u64) {
        let Some(Exported { export, importers, .. }) = self.exported.get_mut(&id) else { return };
        importers.retain(|&importer| importer != peer);
        if importers.is_empty() {
            self.room += export.len;
            self.exported.remove(&id);
            // Some may have been refused only for lack of room.
            self.refused.clear();
        }
    }

    /// Forgets them all. Every peer must have closed its mappings.
    pub fn end_all(&mut self) {
        self.exported.clear();
        self.room = 0;
    }
}
