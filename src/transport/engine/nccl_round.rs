//! A rank's part of a collective NCCL round, from posting it to its end.

use std::marker::PhantomData;
use std::sync::Arc;

use super::Engine;
use super::deadline::{Awaited, Deadline};
use crate::error::{Result, error};
use crate::progress;
use crate::transport::carriers::{Members, Nccl, NcclCall, Ticket, Verdict};
use crate::transport::route::Route;
use crate::transport::transfer::{Direction, Key, Transfer};

/// The sends and receives of one NCCL group. Clones share them.
#[derive(Clone)]
pub(crate) struct NcclGroup<'a> {
    transfers: Arc<[Transfer<'static>]>,
    memory: PhantomData<Transfer<'a>>,
}

impl<'a> NcclGroup<'a> {
    /// `transfers` are of device memory, at most one each way for a peer. `rank` is this one.
    pub fn new(rank: usize, mut transfers: Vec<Transfer<'a>>) -> Self {
        // All ranks issue their calls in one order: by sender, and then by receiver.
        transfers.sort_by_key(|transfer| match transfer.direction {
            Direction::Send => (rank, transfer.peer),
            Direction::Receive => (transfer.peer, rank),
        });
        // SAFETY: the carrier uses the regions only while a `Round<'a>` lives.
        let unbound =
            |transfer: Transfer<'a>| Transfer { region: unsafe { transfer.region.unbound() }, ..transfer };
        Self { transfers: transfers.into_iter().map(unbound).collect(), memory: PhantomData }
    }

    pub fn transfers(&self) -> &[Transfer<'a>] {
        &self.transfers
    }

    pub(super) fn call(&self, collective: Option<u64>) -> NcclCall {
        NcclCall::Exchange { collective, transfers: self.transfers.clone() }
    }

    /// How a rank votes on a round in which this is its part.
    pub(super) fn own_vote(&self) -> Verdict {
        if self.transfers.is_empty() { Verdict::Nothing } else { Verdict::Launch }
    }
}

/// A round that has been posted. It cannot be withdrawn, so dropping it before its end poisons the engine.
pub(crate) struct Round<'a> {
    engine: Engine,
    /// `None` once it has ended.
    ticket: Option<Ticket>,
    key: Key,
    /// Its transfers, if it has any, to say what it waits for.
    group: Option<NcclGroup<'a>>,
}

impl<'a> Round<'a> {
    /// `add` gives the carrier a call whose memory is valid for `'a`.
    pub(super) fn post(
        engine: &Engine,
        key: Key,
        group: Option<NcclGroup<'a>>,
        add: impl FnOnce(&mut Nccl) -> Ticket,
    ) -> Result<Self> {
        let mut state = engine.usable_state()?;
        let ticket = add(state.nccl.as_mut().ok_or_else(|| error!(Internal, "NCCL has not been started"))?);
        state.advance();
        Ok(Self { engine: engine.clone(), ticket: Some(ticket), key, group })
    }

    /// Once it has ended: whether NCCL has carried it, which is the same on all its ranks.
    pub fn outcome(&mut self) -> Option<Result<bool>> {
        let mut state = self.engine.state();
        let ended = state.nccl.as_mut().zip(self.ticket).and_then(|(nccl, ticket)| nccl.take_outcome(ticket));
        let outcome = ended.map(Ok).or_else(|| state.failure.clone().map(Err))?;
        self.ticket = None;
        Some(outcome)
    }

    /// The peers of its transfers, and what each has to do.
    pub fn peers(&self) -> impl Iterator<Item = Awaited> {
        self.group.iter().flat_map(NcclGroup::transfers).map(Awaited::under_way)
    }

    /// Waits for the [`outcome`](Self::outcome), for no longer than the timeout.
    pub(super) async fn end(mut self) -> Result<bool> {
        let mut deadline = Deadline::default();
        progress::until(|| {
            self.outcome().or_else(|| {
                let mut state = self.engine.state();
                let gave_up = deadline.check(&mut state, |state| {
                    match state.nccl.as_ref().and_then(|nccl| nccl.awaited_voter(self.key)) {
                        Some(voter) => vec![Awaited::call(voter, format!("join {}", self.key.tag))],
                        None => self.peers().collect(),
                    }
                })?;
                Some(Err(state.fail(gave_up)))
            })
        })
        .await
    }
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        if self.ticket.is_some() && self.outcome().is_none() {
            self.engine.fail(error!(Internal, "a collective call was left in the middle of an NCCL round"));
        }
    }
}

impl Engine {
    /// Runs one exchange of a collective call, among `members` of which NCCL joins some. All must call it, with
    /// sizes that they have agreed on.
    ///
    /// NCCL's transfers form one group on every rank, with no matching. If some rank has host memory among
    /// them, or is busy with a prepared exchange, they are matched like any others.
    pub async fn exchange_with_nccl(
        &self,
        members: Members,
        key: Key,
        transfers: &[Transfer<'_>],
    ) -> Result<()> {
        let setup = self.setup();
        transfers.iter().try_for_each(|transfer| setup.device.check_owns(transfer.region))?;
        let is_for_nccl = |transfer: &Transfer<'_>| setup.routes[transfer.peer] == Route::Nccl;
        let suits = transfers.iter().all(|transfer| !is_for_nccl(transfer) || transfer.region.on_device());
        let (grouped, matched): (Vec<_>, Vec<_>) =
            transfers.iter().partition(|transfer| suits && is_for_nccl(transfer));
        let group = NcclGroup::new(setup.rank, grouped);
        let own_vote = if suits { group.own_vote() } else { Verdict::Decline };
        let by_nccl = async {
            let add = |nccl: &mut Nccl| nccl.add_collective(key, members, own_vote, group.call(None));
            let is_carried = Round::post(self, key, Some(group.clone()), add)?.end().await?;
            if is_carried { Ok(()) } else { self.transfer(group.transfers()).await }
        };
        // A failure of either half is everyone's at once, so that the other need not time out as well.
        let by_matching = async { self.transfer(&matched).await.map_err(|failure| self.fail(failure)) };
        let (first, second) = futures_util::future::join(by_nccl, by_matching).await;
        first.and(second)
    }
}
