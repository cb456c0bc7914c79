//! What the layers above ask of an engine to use a peer's memory. The serving side of puts and gets is in [`super::windows`].

use std::sync::Arc;

use super::Engine;
use super::message::{Access, ControlMessage};
use crate::device::Allocation;
use crate::error::Result;
use crate::memory::Region;
use crate::transport::carriers::{ExportedRegion, Keep};

impl Engine {
    /// Lets `peer` reach `memory` as `window`. Returns how it can map it, if it can.
    pub fn expose(
        &self,
        peer: usize,
        window: u64,
        memory: &Arc<Allocation>,
    ) -> Result<Option<ExportedRegion>> {
        let mut state = self.usable_state()?;
        state.windows.exposed.insert((peer, window), memory.clone());
        let is_near = self.setup().can_map(peer, memory.region().on_device());
        Ok(is_near.then(|| state.ipc.export(peer, memory.region())).flatten())
    }

    /// What `peer` has exposed, if this rank can address it. The second result keeps it valid.
    pub fn reach(
        &self,
        peer: usize,
        window: u64,
        shared: Option<&ExportedRegion>,
    ) -> Result<Option<(Region<'static>, Keep)>> {
        let mut state = self.usable_state()?;
        if peer != self.setup().rank {
            return shared.map_or(Ok(None), |shared| state.ipc.import(peer, shared));
        }
        let own = state.windows.exposed.get(&(peer, window));
        // SAFETY: the caller uses the region only while it holds the second result.
        Ok(own.map(|memory| (unsafe { memory.region().unbound() }, memory.clone() as _)))
    }

    /// Describes `region` for `peer`, if that rank of this node can map it.
    pub fn export(&self, peer: usize, region: Region<'_>) -> Option<ExportedRegion> {
        self.state().ipc.export(peer, region)
    }

    /// Maps what `peer` has exported, unless the driver refuses. The second result keeps it valid.
    pub fn import(&self, peer: usize, shared: &ExportedRegion) -> Result<Option<(Region<'static>, Keep)>> {
        self.usable_state()?.ipc.import(peer, shared)
    }

    /// Asks `peer` for the other half of a transfer. The request leaves with the next post.
    pub fn request(&self, peer: usize, access: Access) -> Result<()> {
        self.usable_state().map(|mut state| state.control.push(peer, ControlMessage::Access(access.into())))
    }

    /// Tells `peer` that this rank is done with `window`.
    pub fn let_go(&self, peer: usize, window: u64) {
        self.state().control.push(peer, ControlMessage::ReleaseWindow { window });
    }
}
