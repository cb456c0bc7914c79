//! This process's mappings of device memory that peers' programs have allocated themselves.
//!
//! Opening an IPC handle takes far longer than a small transfer, so a mapping stays open for the next one. It goes
//! *stale* when the owner frees the memory. A stale mapping is never used, since a mapping is found by the id of its
//! allocation and not by its address. But the driver may refuse to open whatever has taken its place, so it is closed
//! first. That is why all engines of a process share one cache.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::device::Device;
use crate::error::Result;
use crate::memory::{Export, Memory, PeerArena};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    /// The owner's process.
    process: u32,
    id: u64,
    /// The key of the device on which it is mapped.
    device: u64,
}

struct Mapping {
    memory: Box<dyn Memory>,
    export: Export,
    /// Each user has a clone.
    users: Arc<()>,
}

impl Mapping {
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.users) == 1
    }
}

type Mappings = FxHashMap<Key, Mapping>;

static MAPPINGS: LazyLock<Mutex<Mappings>> = LazyLock::new(Mutex::default);

/// The address at which a foreign allocation of the owner of `arena` is mapped. The mapping stays while the second
/// result lives, unless the owner frees the memory.
pub(super) fn import_cached(device: &Device, export: &Export, arena: &PeerArena) -> Result<(usize, Arc<()>)> {
    let key = Key { process: arena.process(), id: export.id, device: device.key() };
    let mut mappings = MAPPINGS.lock();
    if !mappings.contains_key(&key) {
        let memory = open(&mut mappings, device, export, arena)?;
        mappings.insert(key, Mapping { memory, export: *export, users: Arc::default() });
    }
    let mapping = &mappings[&key];
    Ok((mapping.memory.address(), mapping.users.clone()))
}

/// Maps a peer's block without caching it. The block too may have taken the place of a foreign allocation.
pub(super) fn import(device: &Device, export: &Export, arena: &PeerArena) -> Result<Box<dyn Memory>> {
    if export.on_device == 0 {
        device.import(export, arena)
    } else {
        open(&mut MAPPINGS.lock(), device, export, arena)
    }
}

fn open(
    mappings: &mut Mappings,
    device: &Device,
    new: &Export,
    arena: &PeerArena,
) -> Result<Box<dyn Memory>> {
    // Two allocations cannot overlap, so the older one has been freed. A prepared exchange that has not been dropped yet
    // may still hold its mapping, but cannot run again.
    let is_replaced = |old: &Export| {
        old.id != new.id && old.address < new.address + new.len && new.address < old.address + old.len
    };
    mappings.retain(|key, mapping| key.process != arena.process() || !is_replaced(&mapping.export));
    device.import(new, arena).or_else(|_| {
        // The driver maps small allocations in whole blocks, so a stale neighbour can be in the way too.
        mappings.retain(|key, mapping| key.process != arena.process() || !mapping.is_unused());
        device.import(new, arena)
    })
}

/// Closes the mapping of an allocation that the owner of `arena` has freed.
pub(super) fn close_freed(arena: &PeerArena, id: u64) {
    MAPPINGS.lock().retain(|key, _| key.process != arena.process() || key.id != id);
}

/// Closes the mappings of memory of the owner of `arena` that nothing is using.
pub(super) fn close_unused(arena: &PeerArena) {
    MAPPINGS.lock().retain(|key, mapping| key.process != arena.process() || !mapping.is_unused());
}

/// The number of allocations of peers' programs that this process has mapped.
#[cfg(feature = "testing")]
pub fn cached_mappings() -> usize {
    MAPPINGS.lock().len()
}
