//! An NCCL communicator of just the ranks of one Rankweave communicator.
//!
//! NCCL's own collective calls need one. So do prepared exchanges: NCCL pairs sends with receives in order,
//! and their runs have no agreed place among the engine's other transfers.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Engine;
use super::message::ControlMessage;
use super::nccl_round::{NcclGroup, Round};
use crate::device::Allocation;
use crate::error::Result;
use crate::memory::{Region, Space};
use crate::transport::carriers::{Members, Nccl, NcclCall, UniqueId, Verdict, nccl};
use crate::transport::transfer::{Key, Native, Transfer};

/// The carrier has the NCCL communicator itself, and frees it some time after all ranks have dropped this.
///
/// All ranks must make each call that takes a key. Where one returns `None` or false, it does so on all:
/// some rank is busy with a prepared exchange, and nothing has been done.
pub(crate) struct CollectiveComm {
    engine: Engine,
    /// Of the communicator.
    context: u64,
    members: Members,
}

impl CollectiveComm {
    pub async fn open(engine: &Engine, key: Key, members: Members, id: UniqueId) -> Result<Option<Self>> {
        let call = NcclCall::OpenCollectiveComm { collective: key.context, id, members: members.clone() };
        let add = |nccl: &mut Nccl| nccl.add_collective(key, members.clone(), Verdict::Launch, call);
        let is_open = Round::post(engine, key, None, add)?.end().await?;
        Ok(is_open.then(|| Self { engine: engine.clone(), context: key.context, members }))
    }

    /// Makes one of NCCL's collective calls, on contiguous device memory.
    pub async fn collect(
        &self,
        key: Key,
        native: Native,
        send: Region<'_>,
        recv: Region<'_>,
    ) -> Result<bool> {
        // SAFETY: the round ends, or stops NCCL, before this returns.
        let (send, recv) = unsafe { (send.unbound(), recv.unbound()) };
        let call = NcclCall::Collect { collective: self.context, native, send, recv };
        let add = |nccl: &mut Nccl| nccl.add_collective(key, self.members.clone(), Verdict::Launch, call);
        Round::post(&self.engine, key, None, add)?.end().await
    }

    /// Moves one byte in place of each of `transfers`, so that NCCL connects to the peers now.
    pub(in crate::transport) async fn connect(&self, key: Key, transfers: &[Transfer<'_>]) -> Result<bool> {
        let setup = self.engine.setup();
        let bytes = Allocation::new(&setup.device, Space::Device, transfers.len())?;
        let shrunk = transfers.iter().enumerate();
        let shrunk =
            shrunk.map(|(at, &transfer)| Transfer { region: bytes.region().bytes(at..at + 1), ..transfer });
        let group = NcclGroup::new(setup.rank, shrunk.collect());
        let (own_vote, call) = (group.own_vote(), group.call(Some(self.context)));
        let add = |nccl: &mut Nccl| nccl.add_collective(key, self.members.clone(), own_vote, call);
        Round::post(&self.engine, key, Some(group), add)?.end().await
    }
}

impl Drop for CollectiveComm {
    fn drop(&mut self) {
        self.engine.tell_dropped(self.context, &self.members);
    }
}

impl Engine {
    fn tell_dropped(&self, context: u64, members: &Members) {
        let control = &mut self.state().control;
        for &member in &*members.ranks {
            control.push(member, ControlMessage::Nccl(nccl::NcclMessage::CollectiveCommDropped(context)));
        }
    }

    /// Has the carrier free an NCCL communicator some time after all its `members` have called this, with one `name`.
    pub(in crate::transport) fn retire_nccl_comm(
        &self,
        name: u64,
        comm: Box<dyn nccl::Communicator>,
        members: &Members,
    ) {
        if let Some(nccl) = &mut self.state().nccl {
            nccl.retire(name, comm, members);
        }
        self.tell_dropped(name, members);
    }

    pub(in crate::transport) fn free_unused_nccl_comms(&self) {
        self.state().nccl.iter_mut().for_each(Nccl::free_unused_comms);
    }
}

/// The right to launch on a [`CollectiveComm`] without asking the other ranks first. Only one in a process has it
/// at a time, since the ranks order their prepared exchanges only within a communicator.
pub(crate) struct Permit(Arc<CollectiveComm>);

impl Permit {
    /// `None` while another communicator has it.
    pub fn take(collective: &Arc<CollectiveComm>) -> Option<Arc<Self>> {
        static HOLDER: Mutex<Weak<Permit>> = Mutex::new(Weak::new());

        let mut holder = HOLDER.lock();
        let permit = holder.upgrade().unwrap_or_else(|| Arc::new(Self(collective.clone())));
        *holder = Arc::downgrade(&permit);
        Arc::ptr_eq(&permit.0, collective).then_some(permit)
    }

    pub(in crate::transport) fn collective(&self) -> &CollectiveComm {
        &self.0
    }

    /// Starts one run of a prepared exchange. All ranks of the communicator must hold the permit.
    pub(in crate::transport) fn start<'a>(&self, key: Key, group: &NcclGroup<'a>) -> Result<Round<'a>> {
        let call = group.call(Some(self.0.context));
        Round::post(&self.0.engine, key, Some(group.clone()), |nccl| nccl.add_immediate(call))
    }
}
