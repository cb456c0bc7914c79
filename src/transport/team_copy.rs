//! Lets one rank make the copies of all the ranks that share its GPU, in a collective call that is not prepared.
//!
//! A GPU needs far longer to switch between processes than to do small copies. So each member of such a *team* describes
//! its memory in a note to the first, the *leader*. That copies with one launch, and answers which transfers it has done.
//!
//! The leader writes a member's memory, which cannot be undone. So a member opens two claims, and the leader closes one
//! before it touches the memory and the other afterwards. A member that gives up knows from them whether it must wait.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::carriers::{ExportedRegion, Keep};
use super::engine::Engine;
use super::transfer::{Direction, Id, Key, Transfer};
use super::wire_format::{decode, encode};
use crate::device::Stream;
use crate::error::{Error, Result, error};
use crate::memory::{Copies, Region};
use crate::progress;

/// After a failure, how long the leader has to finish a copy into this rank's memory.
pub(super) const LEADER_GRACE: Duration = Duration::from_secs(1);

/// Up to this size a batch runs as a replay, whose end the host learns of sooner.
const LATENCY_BOUND_BYTES: usize = 16 << 20;

/// A member's note. Without `ends` it gets no answer.
#[derive(Default, Serialize, Deserialize)]
struct Request {
    claims: Claims,
    ends: Vec<SharedEnd>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Claims {
    before: Id,
    after: Id,
}

#[derive(Serialize, Deserialize)]
struct SharedEnd {
    /// Its place among the member's transfers.
    position: usize,
    is_source: bool,
    peer: usize,
    memory: ExportedRegion,
}

impl Engine {
    /// Has `team[0]` copy `transfers`, which are of device memory and within the team, at most one each way for a peer.
    /// Returns those that it has not done, because it cannot map one of their ends. All of the team must call it.
    pub async fn copy_in_team<'a>(
        &self,
        team: &[usize],
        key: Key,
        transfers: Vec<Transfer<'a>>,
    ) -> Result<Vec<Transfer<'a>>> {
        let me = self.setup().rank;
        let done = match team[0] == me {
            true => self.lead(&team[1..], key, &transfers).await,
            false => self.follow(team[0], key, &transfers).await,
        }?;
        let mut is_left = vec![true; transfers.len()];
        let counters = &mut self.state().report.counters;
        for position in done {
            let Transfer { direction, peer, region, .. } = transfers[position];
            is_left[position] = false;
            counters.operations += 1;
            counters.bytes_sent +=
                if direction == Direction::Send && peer != me { region.len() as u64 } else { 0 };
        }
        Ok(transfers
            .into_iter()
            .zip(is_left)
            .filter_map(|(transfer, is_left)| is_left.then_some(transfer))
            .collect())
    }

    /// Returns the positions of the transfers that the leader has done.
    async fn follow(&self, leader: usize, key: Key, transfers: &[Transfer<'_>]) -> Result<Vec<usize>> {
        let request = self.lend_to(leader, transfers)?;
        if request.ends.is_empty() {
            return self.send_note(leader, key, encode(&request)).map(|()| Vec::new());
        }
        let _lending = Lending { engine: self, claims: request.claims, transfers };
        self.send_note(leader, key, encode(&request))?;
        let answer = self.recv_note(leader, key, || false, || "copy for the ranks on its GPU".into()).await;
        answer.and_then(|answer| decode(&answer)).map_err(|failure| self.fail(failure))
    }

    /// Describes the transfers that the leader can map, and opens their claims.
    fn lend_to(&self, leader: usize, transfers: &[Transfer<'_>]) -> Result<Request> {
        let state = &mut *self.usable_state()?;
        // The leader can still read the memory of a rank whose kernel has failed, and would pass on what that left.
        state.ipc.check_device()?;
        let describe = |(position, &Transfer { direction, peer, region, .. }): (usize, &Transfer<'_>)| {
            let memory = state.ipc.export(leader, region)?;
            Some(SharedEnd { position, is_source: direction == Direction::Send, peer, memory })
        };
        let ends = Vec::from_iter(transfers.iter().enumerate().filter_map(describe));
        let claims = Claims { before: state.tables.new_id(), after: state.tables.new_id() };
        if !ends.is_empty() && state.ipc.open_claim(claims.after) && state.ipc.open_claim(claims.before) {
            return Ok(Request { claims, ends });
        }
        state.ipc.close_claim(claims.after);
        Ok(Request::default())
    }

    /// Returns the positions of this rank's own transfers that it has done.
    async fn lead(&self, members: &[usize], key: Key, transfers: &[Transfer<'_>]) -> Result<Vec<usize>> {
        let (me, mut requests) = (self.setup().rank, Vec::new());
        for &member in members {
            let note = self.recv_note(member, key, || false, || format!("join {}", key.tag)).await?;
            requests.push((member, decode::<Request>(&note)?));
        }
        requests.retain(|(_, request)| !request.ends.is_empty());

        let mut batch = Batch { stream: None, engine: self, claimed: Vec::new(), mappings: Vec::new() };
        let mut pairs = Pairs::default();
        for (position, &Transfer { direction, peer, region, .. }) in transfers.iter().enumerate() {
            pairs.add(End { owner: me, position, region }, direction == Direction::Send, peer);
        }
        requests.iter().try_for_each(|(member, request)| batch.map(*member, request, &mut pairs))?;
        // SAFETY: this rank's memory is borrowed by the call, and a member's is claimed, until the batch is dropped.
        if !unsafe { batch.copy(pairs.copies) }.await? {
            // The member that gave up has poisoned its engine, and the news of that ends the transfers.
            pairs.done.clear();
        }
        drop(batch);

        let done_for = |rank: usize| {
            Vec::from_iter(pairs.done.iter().filter(|end| end.owner == rank).map(|end| end.position))
        };
        requests
            .iter()
            .try_for_each(|&(member, _)| self.send_note(member, key, encode(&done_for(member))))?;
        Ok(done_for(me))
    }
}

/// A member's memory while the leader may use it. Dropping this waits until the leader cannot.
struct Lending<'t, 'a> {
    engine: &'t Engine,
    claims: Claims,
    transfers: &'t [Transfer<'a>],
}

impl Lending<'_, '_> {
    #[cold]
    fn outwait_the_leader(&self, failure: &Error) {
        let since = Instant::now();
        while self.engine.state().ipc.is_claim_open(self.claims.after) {
            if since.elapsed() > LEADER_GRACE {
                let written =
                    self.transfers.iter().filter(|transfer| transfer.direction == Direction::Receive);
                let state = self.engine.state();
                return written
                    .for_each(|receive| state.leak_or_abort(Direction::Receive, receive.region, failure));
            }
            std::thread::yield_now();
        }
    }
}

impl Drop for Lending<'_, '_> {
    fn drop(&mut self) {
        let mut state = self.engine.state();
        if state.ipc.close_claim(self.claims.before) {
            state.ipc.close_claim(self.claims.after);
        } else if state.ipc.is_claim_open(self.claims.after) {
            let failure = state.fail(error!(Internal, "a collective call was left in the middle of a copy"));
            drop(state);
            self.outwait_the_leader(&failure);
        }
    }
}

/// One end of a transfer, as the leader sees it.
#[derive(Clone, Copy)]
struct End<'a> {
    owner: usize,
    position: usize,
    region: Region<'a>,
}

/// Pairs each source with its target.
#[derive(Default)]
struct Pairs<'a> {
    /// The ends whose other end has not come, by sender and receiver.
    single: FxHashMap<(usize, usize), End<'a>>,
    copies: Copies<'a>,
    done: Vec<End<'a>>,
}

impl<'a> Pairs<'a> {
    fn add(&mut self, end: End<'a>, is_source: bool, peer: usize) {
        let pair = if is_source { (end.owner, peer) } else { (peer, end.owner) };
        // Ends of different sizes are left to the engine, which refuses them.
        if let Some(other) = self.single.insert(pair, end)
            && other.region.len() == end.region.len()
        {
            let (source, target) = if is_source { (end, other) } else { (other, end) };
            self.copies.push(source.region, target.region);
            self.done.extend([source, target]);
        }
    }
}

/// The leader's hold on its members' memory. Dropping it waits for the copies, and then lets go.
struct Batch<'e> {
    /// Present while copies may be running on it.
    stream: Option<Stream>,
    engine: &'e Engine,
    /// Each member whose memory it holds, and the claim to close afterwards.
    claimed: Vec<(usize, Id)>,
    mappings: Vec<Keep>,
}

impl Batch<'_> {
    /// Claims and maps a member's ends, unless the member has given up.
    fn map(
        &mut self,
        member: usize,
        Request { claims, ends }: &Request,
        pairs: &mut Pairs<'_>,
    ) -> Result<()> {
        let ipc = &mut self.engine.usable_state()?.ipc;
        if ipc.claim(member, claims.before)? {
            self.claimed.push((member, claims.after));
            for &SharedEnd { position, is_source, peer, ref memory } in ends {
                if let Some((region, mapping)) = ipc.import(member, memory)? {
                    self.mappings.push(mapping);
                    pairs.add(End { owner: member, position, region }, is_source, peer);
                }
            }
        }
        Ok(())
    }

    /// Makes the copies. False if a member has given up meanwhile, and so may have changed what they read.
    ///
    /// # Safety
    /// Their memory must be left alone until the batch is dropped.
    async unsafe fn copy(&mut self, mut copies: Copies<'_>) -> Result<bool> {
        if copies.is_empty() {
            return Ok(true);
        }
        let stream = self.stream.insert(self.engine.setup().device.urgent_stream()?);
        let is_small = copies.0.iter().map(|copy| copy.to.len()).sum::<usize>() <= LATENCY_BOUND_BYTES;
        // SAFETY: passed on to the caller.
        let launches =
            unsafe { if is_small { stream.replay(&copies) } else { stream.start_copies(&mut copies) } }?;
        self.engine.state().report.launched(launches);
        progress::until_true(|| {
            progress::skip_next_sleep();
            if is_small { stream.has_replayed() } else { stream.is_idle() }
        })
        .await?;
        self.stream = None;
        let ipc = &self.engine.state().ipc;
        Ok(self.claimed.iter().all(|&(member, _)| ipc.is_sender_valid(member)))
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        // A device that has failed has also stopped.
        drop(self.stream.take().map(|mut stream| stream.synchronize()));
        let ipc = &mut self.engine.state().ipc;
        // It cannot fail, since the first claim has opened the member's shared memory.
        self.claimed.iter().for_each(|&(member, claim)| drop(ipc.claim(member, claim)));
    }
}
