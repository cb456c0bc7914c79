//! Prepares one phase of messages: the ranks describe their memory to each other, and confirm that all are ready.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::pieces::{Pieces, transfers};
use crate::comm::{Agreement, Comm};
use crate::error::Result;
use crate::transport::{
    Key, Message, Mode, PeerInfo, Permit, PersistentBuilder, Prepared, Unmappable, decode, encode,
};

/// The ranks have agreed on the pieces' sizes, and on whether they have a `permit` for NCCL. Every rank must call it.
pub(super) async fn wire<'a>(
    comm: &Comm,
    key: Key,
    sends: &Pieces<'a>,
    receives: &Pieces<'a>,
    permit: Option<&Arc<Permit>>,
) -> Result<Prepared<'a>> {
    const CALL: &str = "prepare";
    let team = comm.team();
    let mates = team.iter().map(|&rank| comm.member(rank)).collect();
    let messages = transfers(comm, key, sends, receives).into_iter().map(Message::from).collect();
    let builder = PersistentBuilder::new(comm.engine(), mates, messages);
    let peers = sends.iter().chain(receives).map(|(peer, _)| *peer).chain(team.iter().copied());
    let ranks: FxHashMap<_, _> = peers.map(|rank| (comm.member(rank), rank)).collect();
    let agreement = builder.as_ref().map_err(Clone::clone).map(|builder| Agreement {
        messages: builder.peer_infos().iter().map(|(member, info)| (ranks[member], encode(info))).collect(),
        ..Agreement::default()
    });
    let agreement = comm.vote(key, CALL, agreement).await?;
    let peer_infos = agreement.messages.iter().map(|(rank, info)| Ok((comm.member(*rank), decode(info)?)));
    let (mut builder, peer_infos) = (builder?, peer_infos.collect::<Result<BTreeMap<usize, PeerInfo>>>());
    let refused = peer_infos.as_ref().map_err(Clone::clone).and_then(|peer_infos| builder.map(peer_infos));
    let agreement = refused.map(|own| Agreement {
        message_to_all: (!own.is_empty()).then(|| encode(&own)),
        ..Agreement::default()
    });
    let mut unmappable = Unmappable::default();
    for (_, message) in comm.vote(key, CALL, agreement).await?.messages {
        unmappable.merge(comm.or_poison(decode(&message))?);
    }
    let prepared = builder.finish(peer_infos?, &unmappable, Mode::Exchange { key, permit: permit.cloned() });
    let mut prepared = comm.confirm(key, CALL, prepared).await?.prepared;
    prepared.confirm();
    comm.or_poison(prepared.connect(key).await).map(|()| prepared)
}
