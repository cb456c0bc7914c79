//! An NCCL communicator for collective calls alone.
//!
//! All ranks make those in the same order, so they can be launched at once, with no order to agree on.

use std::sync::Arc;

use parking_lot::Mutex;

use super::api::{NcclComm, UniqueId};
use crate::device::{Allocation, Device, Region, Space, Stream};

use crate::error::{Result, error};
use crate::transport::{Direction, Engine, Native};

pub(crate) struct Lane {
    /// `None` once aborted.
    comm: Mutex<Option<NcclComm>>,
    device: Device,
}

impl Engine {
    /// Blocks until all `size` ranks have called it.
    pub fn open_lane(&self, id: UniqueId, rank: usize, size: usize) -> Result<Arc<Lane>> {
        // Peers may still be receiving what a lane has sent when its communicator is dropped. So it
        // is kept until the next one has started, which takes far longer.
        let is_unused = |lane: &mut Arc<Lane>| Arc::strong_count(lane) == 1;
        let _unused: Vec<_> =
            self.state().nccl.iter_mut().flat_map(|nccl| nccl.lanes.extract_if(.., is_unused)).collect();
        let device = self.setup().device.clone();
        device.bind()?;
        let lane = Arc::new(Lane {
            comm: Mutex::new(Some(NcclComm::new(device.info().backend, id, rank, size)?)),
            device,
        });
        self.state().nccl.iter_mut().for_each(|nccl| nccl.lanes.push(lane.clone()));
        Ok(lane)
    }
}

impl Lane {
    fn with<T>(&self, call: impl FnOnce(&mut NcclComm) -> Result<T>) -> Result<T> {
        self.device.bind()?;
        call(self.comm.lock().as_mut().ok_or_else(|| error!(Internal, "NCCL has been stopped"))?)
    }

    /// # Safety
    /// As for [`NcclComm::exchange`].
    pub(in crate::transport) unsafe fn exchange<'a>(
        &self,
        stream: &mut Stream,
        pieces: impl IntoIterator<Item = (Direction, usize, Region<'a>)>,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.with(|comm| unsafe { comm.exchange(stream, pieces) })
    }

    /// Whether the work on `stream` has run.
    pub(in crate::transport) fn has_passed(&self, stream: &mut Stream) -> Result<bool> {
        Ok(stream.is_idle()? || self.with(NcclComm::check).map(|()| false)?)
    }

    /// Stops whatever is in flight.
    pub(super) fn abort(&self) {
        *self.comm.lock() = None;
    }

    /// Launches, and returns when nothing is in flight any more. The future must not be dropped.
    async fn run(
        &self,
        engine: &Engine,
        stream: &mut Stream,
        launch: impl FnOnce(&mut NcclComm, &mut Stream) -> Result<()>,
    ) -> Result<()> {
        let outcome = match self.with(|comm| launch(comm, stream)) {
            Ok(()) => engine.until(|| self.has_passed(stream)).await,
            Err(failure) => Err(engine.fail(failure)),
        };
        // The engine has aborted NCCL by now, and a device that has failed has also stopped.
        outcome.inspect_err(|_| drop(stream.synchronize()))
    }

    /// Moves one byte each way that is named.
    pub(in crate::transport) async fn connect(
        &self,
        engine: &Engine,
        stream: &mut Stream,
        ways: impl ExactSizeIterator<Item = (Direction, usize)>,
    ) -> Result<()> {
        let bytes = Allocation::new(&self.device, Space::Device, ways.len())?;
        let pieces = ways
            .enumerate()
            .map(|(at, (direction, peer))| (direction, peer, bytes.region().bytes(at..at + 1)));
        // SAFETY: the bytes outlive the run, and the peers name the same ways.
        self.run(engine, stream, |comm, stream| unsafe { comm.exchange(stream, pieces) }).await
    }

    /// Makes a call on contiguous device memory.
    pub async fn collect(
        &self,
        engine: &Engine,
        native: Native,
        send: Region<'_>,
        recv: Region<'_>,
    ) -> Result<()> {
        let mut stream = self.device.urgent_stream().map_err(|failure| engine.fail(failure))?;
        // SAFETY: the memory outlives the run.
        self.run(engine, &mut stream, |comm, stream| unsafe { comm.collect(stream, native, send, recv) })
            .await
    }
}
