//! Matches sends with receives, picks the carrier, and fuses what can travel together.
//! The messages that it exchanges are described in [`super::message`].

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::control::Control;
use super::message::{ControlMessage, Inline, Network, Offer, Source};
use super::setup::Setup;
use super::tables::{Entry, Match, MatchState, RemoteSend, Tables};
use crate::error::{Error, Result, error};
use crate::memory::{Region, fill_from};
use crate::progress::Pace;
use crate::transport::carriers::{
    Bundle, Carrier, CarrierArgs, FUSED_BYTES, Ipc, MpiCarrier, Nccl, Path, PathInputs, Report,
};
use crate::transport::transfer::{Direction, Id, Key, Length, Transfer};

/// Sends to one peer are sent inline with their offers if together they are no larger than this.
const INLINE_BYTES: usize = 3072;
/// A send up to this size always is, since its data is no longer than the description of mapped memory.
const TINY_BYTES: usize = 128;

/// Receives from one peer whose memory touches on both ranks. A [`Bundle`] is one large stretch, or all the small ones.
#[derive(Default)]
struct Stretch {
    ids: Vec<Id>,
    parts: Vec<Region<'static>>,
    len: usize,
}

impl Stretch {
    /// Adds the receive of `offer` into `region` to the last of the `stretches` if it continues that, or else to a new one.
    fn add(stretches: &mut Vec<Self>, offer: &Offer, region: Region<'static>) {
        let adjoins = matches!(offer.source, Source::Network { adjoins: true, .. });
        if !stretches.last().is_some_and(|stretch| adjoins && stretch.parts[0].joined(region).is_some()) {
            stretches.push(Self::default());
        }
        let stretch = stretches.last_mut().expect("there is a stretch to continue");
        stretch.ids.push(offer.id);
        stretch.len += region.len();
        Region::append(&mut stretch.parts, region);
    }
}

/// Only receives that agree in both of these can share a bundle.
#[derive(PartialEq, Eq, Hash)]
struct BundleKey {
    peer: usize,
    nccl: bool,
}

/// What one batch sends to one peer.
#[derive(Default)]
struct SendsToPeer {
    /// The total of the sends that could each be sent inline.
    small_bytes: usize,
    /// The memory of the send that was offered last.
    latest: Option<Region<'static>>,
}

/// The transfers of a batch that go in one direction, each with its id.
fn with_ids<'t>(
    batch: Id,
    transfers: &'t [Transfer<'static>],
    direction: Direction,
) -> impl Iterator<Item = (Id, &'t Transfer<'static>)> {
    (batch..).zip(transfers).filter(move |(_, transfer)| transfer.direction == direction)
}

/// The parts of an engine that matching works on, borrowed from its state.
pub(super) struct Matcher<'s> {
    pub setup: &'s Setup,
    pub tables: &'s mut Tables,
    pub control: &'s mut Control,
    pub ipc: &'s mut Ipc,
    pub mpi: &'s mut MpiCarrier,
    pub nccl: Option<&'s mut Nccl>,
    pub report: &'s mut Report,
}

impl Matcher<'_> {
    /// Gives the transfers consecutive ids. Returns the first, which is also the id of their batch.
    fn enter(&mut self, transfers: &[Transfer<'static>], state: MatchState) -> Id {
        self.report.counters.operations += transfers.len() as u64;
        self.tables.enter(transfers, state)
    }

    /// Posts transfers that go straight to MPI, under tags that both sides have agreed on. Neighbours in the list that
    /// have the same peer and direction become one bundle.
    pub fn post_matched(&mut self, transfers: &[Transfer<'static>], tags: &[i32]) -> Id {
        let (batch, piece) = (self.enter(transfers, MatchState::Matched), self.setup.staged_piece_bytes());
        let mut first = 0;
        for fused in transfers.chunk_by(|one, next| (one.direction, one.peer) == (next.direction, next.peer))
        {
            self.mpi.start(Bundle {
                direction: fused[0].direction,
                peer: fused[0].peer,
                ids: (batch + first as Id..).take(fused.len()).collect(),
                parts: fused.iter().map(|transfer| transfer.region).collect(),
                args: CarrierArgs::Mpi { piece, tag: tags[first] },
            });
            first += fused.len();
        }
        batch
    }

    /// The first half of posting: enters the transfers, and queues an offer for each send. Returns their batch.
    pub fn offer_sends(&mut self, transfers: &[Transfer<'static>]) -> Id {
        let batch = self.enter(transfers, MatchState::Unmatched);
        let sends = || with_ids(batch, transfers, Direction::Send);
        let mut peers = FxHashMap::<usize, SendsToPeer>::default();
        for (_, send) in sends().filter(|(_, send)| send.region.len() <= INLINE_BYTES) {
            peers.entry(send.peer).or_default().small_bytes += send.region.len();
        }
        for (id, send) in sends() {
            let to_peer = peers.entry(send.peer).or_default();
            let previous = to_peer.latest.replace(send.region);
            let adjoins = previous.is_some_and(|previous| previous.joined(send.region).is_some());
            let len = send.region.len();
            let is_small = len <= TINY_BYTES || len.max(to_peer.small_bytes) <= INLINE_BYTES;
            let source = self.source(id, send, is_small, adjoins);
            let is_inline = matches!(source, Source::Inline(_));
            let offer = ControlMessage::Offer(send.key, Offer { id, len, unit: send.unit, source });
            if is_inline {
                // SAFETY: the send's memory is the host's, or empty, and is not being written.
                unsafe { self.control.push_with_data(send.peer, offer, send.region) };
            } else {
                self.control.push(send.peer, offer);
            }
        }
        batch
    }

    /// The second half: pairs each receive with an offer that has already come, or queues it until one does.
    pub fn expect_receives(&mut self, batch: Id, transfers: &[Transfer<'static>]) -> Result<()> {
        for (id, receive) in with_ids(batch, transfers, Direction::Receive) {
            let queue = (receive.peer, receive.key);
            // Offers wait only where no earlier receive does, so this one is next.
            loop {
                let Some(offer) = self.tables.unexpected_offers.pop(queue) else {
                    break self.tables.posted_receives.push(queue, id);
                };
                if self.claim(receive.peer, &offer)? {
                    break self.pair(id, offer);
                }
            }
        }
        Ok(())
    }

    /// How the receiver can get the data of a send. `adjoins` says that it begins where the previous one ends.
    fn source(&mut self, id: Id, send: &Transfer<'static>, is_small: bool, adjoins: bool) -> Source {
        let Transfer { peer, region, via, .. } = *send;
        let inputs = PathInputs {
            route: via.unwrap_or(self.setup.routes[peer]),
            is_eager: region.is_empty() || is_small && !region.on_device(),
            // Cross-memory attach needs the address of the data, which an offer does not carry.
            is_readable: false,
            suits_nccl: region.on_device(),
        };
        let may_map = via.is_none() && self.setup.can_map(peer, region.on_device());
        let export = || {
            let shared = if may_map { self.ipc.export_send(id, peer, region) } else { None };
            shared.filter(|_| self.ipc.open_claim(id))
        };
        match inputs.choose(export) {
            Path::Local => Source::Local,
            Path::Eager => Source::Inline(None),
            Path::Mapped(shared) => {
                self.tables.set_state(id, MatchState::Claimable);
                Source::Mapped(shared.into())
            }
            Path::Nccl => Source::Network { nccl: true, adjoins },
            Path::CrossMemory | Path::Mpi => Source::Network { nccl: false, adjoins },
        }
    }

    /// Pairs an offer with the oldest receive for its peer and key, or keeps it until there is one.
    pub fn on_offer(&mut self, peer: usize, key: Key, offer: Offer) -> Result<()> {
        if self.tables.posted_receives.front((peer, key)).is_none() {
            self.tables.unexpected_offers.push((peer, key), offer);
        } else if self.claim(peer, &offer)?
            && let Some(id) = self.tables.posted_receives.pop((peer, key))
        {
            self.pair(id, offer);
        }
        Ok(())
    }

    /// Keeps the sender from withdrawing an offer unnoticed. False if it has done so already.
    #[inline]
    fn claim(&mut self, peer: usize, offer: &Offer) -> Result<bool> {
        match offer.source {
            Source::Local => Ok(self.tables.set_state(offer.id, MatchState::Matched).is_some()),
            Source::Mapped(_) => self.ipc.claim(peer, offer.id),
            Source::Inline(_) | Source::Network { .. } => Ok(true),
        }
    }

    /// Matches the receive `id` with a claimed offer, unless their sizes do not fit. If the data was sent inline and
    /// is for host memory, that ends the receive.
    fn pair(&mut self, id: Id, offer: Offer) {
        let Entry { transfer: receive, state } = self.tables.entry_mut(id).expect("a posted receive is open");
        let (peer, expected) = (receive.peer, Length { bytes: receive.region.len(), unit: receive.unit });
        let sent = Length { bytes: offer.len, unit: offer.unit };
        *state = MatchState::Matched;
        if let Err(refusal) =
            expected.check_takes(sent, receive.accepts_shorter, peer, self.setup.rank, receive.key)
        {
            self.control.push(peer, ControlMessage::Refuse(offer.id, refusal.clone()));
            return self.finish(id, Err(refusal));
        }
        if sent.bytes < expected.bytes {
            receive.region = receive.region.bytes(0..sent.bytes);
        }
        match &offer.source {
            Source::Inline(Some(Inline { arrived, start })) if !receive.region.on_device() => {
                // SAFETY: the receive has borrowed its memory, which is the host's.
                unsafe { fill_from(receive.region, &arrived[*start..][..offer.len]) };
                self.control.push_done(peer, offer.id);
                self.finish(id, Ok(()));
            }
            _ => self.tables.matches.push(Match { receive: id, offer }),
        }
    }

    /// Starts the copy of each new match that this rank can read. Fuses the others into bundles, and accepts them.
    pub fn dispatch(&mut self) -> Result<()> {
        if self.tables.matches.is_empty() {
            return Ok(());
        }
        let mut stretches = FxHashMap::<BundleKey, Vec<Stretch>>::default();
        for Match { receive: id, offer } in std::mem::take(&mut self.tables.matches) {
            let Transfer { peer, region, .. } = *self.tables.transfer(id);
            let is_mapped = matches!(offer.source, Source::Mapped(_));
            let readable = match &offer.source {
                Source::Local => Some((self.tables.transfer(offer.id).region, None)),
                Source::Mapped(shared) => {
                    self.ipc.import(peer, shared)?.map(|(source, keep)| (source, Some(keep)))
                }
                Source::Inline(data) => {
                    let Inline { arrived, start } =
                        data.as_ref().expect("an offer that has arrived has its data");
                    // SAFETY: the bundle keeps the bytes for as long as it uses the region.
                    let source = unsafe { Region::of(&arrived[*start..][..offer.len]).unbound() };
                    Some((source, Some(arrived.clone() as _)))
                }
                Source::Network { .. } => None,
            };
            let Some((source, keep)) = readable else {
                self.tables.accepted.insert(RemoteSend { peer, id: offer.id }, id);
                let nccl = matches!(offer.source, Source::Network { nccl: true, .. }) && region.on_device();
                Stretch::add(stretches.entry(BundleKey { peer, nccl }).or_default(), &offer, region);
                continue;
            };
            self.tables.set_state(id, MatchState::Pulling(offer.id));
            let args = CarrierArgs::Ipc { source, keep, is_mapped };
            self.ipc.start(Bundle {
                direction: Direction::Receive,
                peer,
                ids: smallvec![id],
                parts: smallvec![region],
                args,
            });
        }
        for (BundleKey { peer, nccl }, stretches) in stretches {
            let (small, large): (Vec<_>, Vec<_>) =
                stretches.into_iter().partition(|stretch| stretch.len < FUSED_BYTES);
            let fused = small.into_iter().reduce(|mut all, stretch| {
                all.ids.extend(stretch.ids);
                all.parts.extend(stretch.parts);
                all
            });
            for Stretch { ids, parts, .. } in fused.into_iter().chain(large) {
                let network =
                    if nccl { Network::Nccl } else { Network::Mpi { piece: self.piece_for(&parts) } };
                self.control.push(peer, ControlMessage::Accept { ids, network });
            }
        }
        Ok(())
    }

    /// The bytes in each MPI message of a bundle. Memory that MPI takes as it lies needs no small pieces.
    fn piece_for(&self, parts: &[Region<'_>]) -> usize {
        if matches!(parts, [only] if self.mpi.takes(only)) {
            self.setup.message_bytes
        } else {
            self.setup.staged_piece_bytes()
        }
    }

    /// On the sender: starts the accepted sends that have not been withdrawn, and tells the receiver which they are.
    pub fn on_accept(&mut self, peer: usize, mut ids: Vec<Id>, proposal: Network) {
        let mut parts = Vec::new();
        ids.retain(|&id| {
            self.tables
                .set_state(id, MatchState::Matched)
                .map(|send| Region::append(&mut parts, send.region))
                .is_some()
        });
        let network = match proposal {
            Network::Nccl => Network::Nccl,
            Network::Mpi { piece } => Network::Mpi { piece: piece.min(self.piece_for(&parts)) },
        };
        self.control.push(peer, ControlMessage::Start { ids: ids.clone(), network });
        self.carry(Direction::Send, peer, ids, parts, network);
    }

    /// On the receiver: starts the receives of the sends that the peer has started.
    pub fn on_start(&mut self, peer: usize, sends: &[Id], network: Network) {
        let ids: Vec<_> =
            sends.iter().filter_map(|&id| self.tables.accepted.remove(&RemoteSend { peer, id })).collect();
        let mut parts = Vec::new();
        for &id in &ids {
            Region::append(&mut parts, self.tables.transfer(id).region);
        }
        self.carry(Direction::Receive, peer, ids, parts, network);
    }

    /// Hands a bundle to the MPI or the NCCL carrier.
    fn carry(
        &mut self,
        direction: Direction,
        peer: usize,
        ids: Vec<Id>,
        parts: Vec<Region<'static>>,
        network: Network,
    ) {
        if ids.is_empty() {
            return;
        }
        let bundle = |args| Bundle { direction, peer, ids: ids.into(), parts: parts.into(), args };
        match (network, &mut self.nccl) {
            (Network::Mpi { piece }, _) => {
                self.mpi.start(bundle(CarrierArgs::Mpi { piece, tag: MpiCarrier::MATCHED }))
            }
            (Network::Nccl, Some(nccl)) => nccl.start(bundle(CarrierArgs::Nccl)),
            (Network::Nccl, None) => unreachable!("NCCL is accepted only where it was offered"),
        }
    }

    /// Withdraws the transfer if it has not been matched. A matched one runs to its end.
    pub fn withdraw(&mut self, id: Id, reason: &Error) {
        let Some(&Entry { transfer: Transfer { direction, peer, key, .. }, state, .. }) =
            self.tables.entry(id)
        else {
            return;
        };
        if state == MatchState::Unmatched || state == MatchState::Claimable && self.ipc.close_claim(id) {
            match direction {
                Direction::Send => self.control.push(peer, ControlMessage::Revoke(key, id)),
                Direction::Receive => {
                    self.tables.posted_receives.take((peer, key), |&other| other == id);
                }
            }
            self.finish(id, Err(reason.clone()));
        }
    }

    /// On the receiver: forgets a withdrawn offer, or fails the receive that has just been matched with it.
    pub fn on_revoke(&mut self, peer: usize, key: Key, send: Id) {
        if self.tables.unexpected_offers.take((peer, key), |offer| offer.id == send).is_some() {
            return;
        }
        // The offer was matched before the revocation came. If its data was sent inline, the receive still succeeds.
        let is_it = |Match { receive, offer }: &Match| {
            offer.id == send
                && matches!(offer.source, Source::Network { .. })
                && self.tables.transfer(*receive).peer == peer
        };
        let undispatched =
            self.tables.matches.iter().position(is_it).map(|index| self.tables.matches.remove(index).receive);
        if let Some(id) = undispatched.or_else(|| self.tables.accepted.remove(&RemoteSend { peer, id: send }))
        {
            self.finish(
                id,
                Err(error!(Cancelled, "rank {peer} withdrew its send ({}) just as it was matched", key.tag)),
            );
        }
    }

    /// Acts on what the carriers have reported.
    pub fn settle(&mut self) {
        while let Some(id) = self.report.moving.pop() {
            self.tables.note_step(id);
        }
        // In the order of their ids, so that consecutive ones share one `Done`.
        self.report.finished.reverse();
        while let Some(id) = self.report.finished.pop() {
            match self.tables.entry(id) {
                Some(&Entry { transfer, state: MatchState::Pulling(send), .. })
                    if transfer.peer == self.setup.rank =>
                {
                    self.finish(send, Ok(()));
                }
                Some(&Entry { transfer, state: MatchState::Pulling(send), .. }) => {
                    self.control.push_done(transfer.peer, send)
                }
                _ => {}
            }
            self.finish(id, Ok(()));
        }
    }

    /// Ends a transfer, and leaves its outcome in its batch.
    pub fn finish(&mut self, id: Id, outcome: Result<()>) {
        let has_succeeded = outcome.is_ok();
        let Some(Entry { transfer, state }) = self.tables.end(id, outcome) else { return };
        if state == MatchState::Claimable && !has_succeeded {
            self.ipc.close_claim(id);
        }
        self.ipc.end_send(id);
        if has_succeeded && transfer.direction == Direction::Send && transfer.peer != self.setup.rank {
            self.report.counters.bytes_sent += transfer.region.len() as u64;
        }
        self.report.pace = Pace::Moved;
    }

    pub fn finish_all(&mut self, failure: &Error) {
        for id in self.tables.open_ids() {
            self.finish(id, Err(failure.clone()));
        }
    }
}
