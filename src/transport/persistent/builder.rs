//! Turns a rank's messages into a list of operations, in three steps.
//!
//! 1. [`PersistentBuilder::new`] describes this rank's memory in a [`PeerInfo`] for each peer. The caller exchanges these.
//! 2. [`PersistentBuilder::map`] maps the memory that this rank is to copy. The caller tells the peers what it could not.
//! 3. [`PersistentBuilder::finish`] matches the two ends of each piece, chooses its [`Protocol`], and lists what that takes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::endpoint::{Bounces, describe};
use super::list::{Mode, OperationList, OwnEnd};
use super::message::{Message, PieceId, Runs};
use super::neighbour::Neighbour;
use super::prepared::{Prepared, ReservedTag};
use super::protocol::{Endpoint, Piece, Protocol};
use super::queued_phase::QueuedPhase;
use crate::error::{Result, error};
use crate::memory::{ShmSegment, ShmSegmentName};
use crate::transport::carriers::{Inbox, Keep, Link, SlotLayout};
use crate::transport::engine::Engine;
use crate::transport::transfer::{Direction, Length, amount};

/// What one rank tells another while they prepare.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    /// Where the other rank writes its flags and eager pieces, if the two share a node.
    inbox: Option<InboxName>,
    process: u32,
    /// For the MPI messages to this rank.
    tag: i32,
    ends: Vec<DescribedEnd>,
}

/// Pieces whose memory the rank that would copy them cannot map. They travel as if it had not been exported.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Unmappable(BTreeSet<PieceId>);

impl Unmappable {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct InboxName {
    segment: ShmSegmentName,
    offset: usize,
    /// The bytes that a slot holds.
    eager: usize,
}

#[derive(Clone, Serialize, Deserialize)]
struct DescribedEnd {
    id: PieceId,
    is_source: bool,
    endpoint: Endpoint,
}

struct OwnInbox {
    inbox: Inbox,
    name: InboxName,
}

/// Ranks here are the engine's.
pub(crate) struct PersistentBuilder<'a> {
    engine: Engine,
    tag: ReservedTag,
    messages: Vec<Message<'a>>,
    /// One for each message.
    ends: Vec<DescribedEnd>,
    /// The ranks that share this one's GPU and can map its memory, if there are any. All list them alike.
    ///
    /// A GPU needs far longer to switch between processes than to do small copies. So the first
    /// of them, the leader, copies all pieces among them with one kernel.
    team: Vec<usize>,
    inboxes: BTreeMap<usize, OwnInbox>,
    bounces: Bounces<'a>,
    /// Those of the messages that only streams move.
    stream_bounces: Bounces<'a>,
    /// Keeps what [`map`](Self::map) has mapped.
    mappings: Vec<Keep>,
}

/// The result of [`PersistentBuilder::finish`].
pub(crate) struct Built<'a> {
    pub prepared: Prepared<'a>,
    /// The same for a stream. It is empty for an exchange.
    pub queued: QueuedPhase<'a>,
    /// The bytes that each message moves, which a receive that accepts a shorter one could not know.
    pub lens: Vec<usize>,
}

impl<'a> PersistentBuilder<'a> {
    pub fn new(engine: &Engine, team: Vec<usize>, mut messages: Vec<Message<'a>>) -> Result<Self> {
        let (me, tag) = (engine.setup().rank, ReservedTag::new(engine)?);
        let (mut bounces, mut stream_bounces, mut counts) =
            (Bounces::default(), Bounces::default(), BTreeMap::new());
        let end = |message: &mut Message<'a>| {
            let is_source = message.direction == Direction::Send;
            let (sender, receiver) = if is_source { (me, message.peer) } else { (message.peer, me) };
            let count = counts.entry((is_source, message.peer, message.key)).or_insert(0);
            let id = PieceId { sender, receiver, key: message.key, nth: *count };
            *count += 1;
            let bounces = if message.runs == Runs::OnStreams { &mut stream_bounces } else { &mut bounces };
            DescribedEnd { id, is_source, endpoint: describe(engine, &team, message, bounces) }
        };
        let ends: Vec<_> = messages.iter_mut().map(end).collect();
        let inboxes = make_inboxes(engine, &team, &messages, &ends)?;
        Ok(Self {
            engine: engine.clone(),
            tag,
            messages,
            ends,
            team,
            inboxes,
            bounces,
            stream_bounces,
            mappings: Vec::new(),
        })
    }

    /// What each peer has to be told.
    pub fn peer_infos(&self) -> BTreeMap<usize, PeerInfo> {
        let mut infos = BTreeMap::<usize, PeerInfo>::new();
        for (&Message { peer, .. }, end) in self.messages.iter().zip(&self.ends) {
            infos.entry(peer).or_default().ends.push(end.clone());
            if self.team.contains(&peer) && self.team[0] != peer {
                infos.entry(self.team[0]).or_default().ends.push(end.clone());
            }
        }
        for (&peer, own) in &self.inboxes {
            infos.entry(peer).or_default().inbox = Some(own.name);
        }
        infos.remove(&self.engine.setup().rank);
        for info in infos.values_mut() {
            info.process = std::process::id();
            info.tag = self.tag.tag;
        }
        infos
    }

    /// Takes what the peers have told this rank. It fails unless each send and its receive fit each other.
    pub fn map(&mut self, infos: &BTreeMap<usize, PeerInfo>) -> Result<Unmappable> {
        let (setup, mut unmappable) = (self.engine.setup(), Unmappable::default());
        let me = setup.rank;
        for piece in pair_up(me, self.ends.iter().chain(infos.values().flat_map(|info| &info.ends)))? {
            if piece.protocol_for(setup, &self.team) != Some(Protocol::Copy { by: me }) {
                continue;
            }
            let ends = [(piece.id.sender, piece.source), (piece.id.receiver, piece.target)];
            for (owner, end) in ends.into_iter().filter(|&(owner, _)| owner != me) {
                for shared in end.shared.iter().flatten() {
                    match self.engine.state().ipc.import(owner, shared)? {
                        Some((_, mapping)) => self.mappings.push(mapping),
                        None => drop(unmappable.0.insert(piece.id)),
                    }
                }
            }
        }
        Ok(unmappable)
    }

    /// `unmappable` has what this rank and all of its peers have found.
    pub fn finish(
        self,
        mut infos: BTreeMap<usize, PeerInfo>,
        unmappable: &Unmappable,
        mode: Mode,
    ) -> Result<Built<'a>> {
        let Self {
            engine,
            tag,
            mut messages,
            mut ends,
            team,
            inboxes,
            bounces,
            stream_bounces,
            mappings: _mappings,
        } = self;
        for end in ends.iter_mut().chain(infos.values_mut().flat_map(|info| &mut info.ends)) {
            if unmappable.0.contains(&end.id) {
                end.endpoint.shared = None;
            }
        }
        let setup = engine.setup();
        let pieces = pair_up(setup.rank, ends.iter().chain(infos.values().flat_map(|info| &info.ends)))?;
        let positions: BTreeMap<_, _> =
            ends.iter().enumerate().map(|(position, end)| ((end.id, end.is_source), position)).collect();
        let (mut queued, is_group) =
            (QueuedPhase::new(&bounces.copies, stream_bounces), matches!(mode, Mode::Group));
        let mut list = OperationList::new(&engine, mode, tag.tag, open_links(inboxes, &infos)?);
        for piece in pieces {
            let [send, receive] = [true, false].map(|is_source| positions.get(&(piece.id, is_source)));
            if let Some(&receive) = receive {
                messages[receive].shorten(piece.source.len);
            }
            let [send, receive] = [send, receive].map(|position| position.map(|&at| &messages[at]));
            let Some(protocol) = piece.protocol_for(setup, &team) else { continue };
            if is_group && piece.source.runs != Runs::FromHost {
                queued.add(&engine, &piece, protocol, send, receive)?;
            }
            if piece.source.runs == Runs::OnStreams {
                continue;
            }
            if protocol == (Protocol::Copy { by: setup.rank }) {
                list.add_copy(&piece, send, receive)?;
            }
            for message in send.into_iter().chain(receive) {
                let (peer_tag, peer_process) =
                    infos.get(&message.peer).map_or((tag.tag, 0), |peer| (peer.tag, peer.process));
                list.add_end(&piece, protocol, OwnEnd { message, peer_tag, peer_process });
            }
        }
        let prepared = Prepared::new(list.close(bounces)?, tag);
        Ok(Built { prepared, queued, lens: messages.iter().map(Message::len).collect() })
    }
}

/// Matches the ends that rank `me` knows: those of its own pieces, and on a leader those of its team.
fn pair_up<'e>(me: usize, ends: impl Iterator<Item = &'e DescribedEnd>) -> Result<Vec<Piece<'e>>> {
    #[derive(Default)]
    struct Found<'e> {
        source: Option<&'e Endpoint>,
        target: Option<&'e Endpoint>,
    }
    let mut all = BTreeMap::<PieceId, Found<'e>>::new();
    for DescribedEnd { id, is_source, endpoint } in ends {
        let found = all.entry(*id).or_default();
        *if *is_source { &mut found.source } else { &mut found.target } = Some(endpoint);
    }
    let complete = |(id @ PieceId { sender, receiver, key, .. }, Found { source, target })| {
        let size = |end: &Endpoint| amount(end.len, end.unit);
        match (source, target) {
            (Some(source), Some(target)) => {
                let [sent, expected] = [source, target].map(|end| Length { bytes: end.len, unit: end.unit });
                expected.check_takes(sent, target.accepts_shorter, sender, receiver, key)?;
                Ok(Piece { id, source, target })
            }
            (Some(source), None) => Err(error!(
                Invalid,
                "rank {sender} sends {} to rank {receiver}, whose prepared group has no receive for it ({})",
                size(source),
                key.tag
            )),
            (None, target) => Err(error!(
                Invalid,
                "rank {receiver} expects {} from rank {sender}, whose prepared group has no such send ({})",
                target.map(size).unwrap_or_default(),
                key.tag
            )),
        }
    };
    let mut pieces = all.into_iter().map(complete).collect::<Result<Vec<_>>>()?;
    // Each rank starts with its predecessor, so that they do not all turn to one rank at once. The sort is stable, so
    // the two ranks of a pair have its pieces in the same order.
    pieces.sort_by_key(|&Piece { id: PieceId { sender, receiver, .. }, .. }| {
        (sender == me, Reverse((sender < receiver, sender)), receiver)
    });
    Ok(pieces)
}

fn open_links(own: BTreeMap<usize, OwnInbox>, infos: &BTreeMap<usize, PeerInfo>) -> Result<Vec<Neighbour>> {
    let open = |(peer, own): (usize, OwnInbox)| {
        let name = infos.get(&peer).and_then(|info| info.inbox);
        let InboxName { segment, offset, eager } =
            name.ok_or_else(|| error!(Internal, "rank {peer} has no inbox"))?;
        let theirs =
            Inbox::new(ShmSegment::join(segment)?.into(), offset, SlotLayout::without_envelopes(eager));
        Ok(Neighbour::new(Link::new(peer, own.inbox, theirs)))
    };
    own.into_iter().map(open).collect()
}

/// An inbox for each peer on this node, and between a team and its leader. All lie on one segment.
fn make_inboxes(
    engine: &Engine,
    team: &[usize],
    messages: &[Message<'_>],
    ends: &[DescribedEnd],
) -> Result<BTreeMap<usize, OwnInbox>> {
    let setup = engine.setup();
    let linked_in_team = team.iter().filter(|&&rank| rank == team[0] || setup.rank == team[0]);
    let mut slot_bytes: BTreeMap<usize, usize> = linked_in_team.map(|&rank| (rank, 0)).collect();
    for (message, end) in messages.iter().zip(ends) {
        if setup.shares_host_memory[message.peer] {
            *slot_bytes.entry(message.peer).or_default() += end.endpoint.inbox_bytes;
        }
    }
    slot_bytes.remove(&setup.rank);
    let mut inboxes = BTreeMap::new();
    if !slot_bytes.is_empty() {
        let (segment, name) = ShmSegment::new(
            slot_bytes.values().map(|&bytes| SlotLayout::without_envelopes(bytes).inbox_len()).sum(),
        )?;
        let (segment, mut offset) = (Arc::new(segment), 0);
        for (peer, bytes) in slot_bytes {
            let layout = SlotLayout::without_envelopes(bytes);
            let inbox = Inbox::new(segment.clone(), offset, layout);
            inboxes.insert(peer, OwnInbox { inbox, name: InboxName { segment: name, offset, eager: bytes } });
            offset += layout.inbox_len();
        }
    }
    Ok(inboxes)
}
