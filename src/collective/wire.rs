//! The talks that turn one phase of messages into a prepared exchange.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::pieces::{Pieces, transfers};
use crate::comm::{Ballot, Comm, decode, encode};
use crate::error::Result;
use crate::transport::{Card, Key, Prepared, Wiring};

/// The ranks have agreed on the pieces' sizes. Every rank must call it.
pub(super) async fn wire<'a>(
    comm: &Comm,
    key: Key,
    sends: &Pieces<'a>,
    receives: &Pieces<'a>,
) -> Result<Prepared<'a>> {
    const CALL: &str = "prepare";
    let team = comm.team();
    let mates = team.iter().map(|&rank| comm.member(rank)).collect();
    let wiring = Wiring::new(comm.engine(), mates, &transfers(comm, key, sends, receives));
    let peers = sends.iter().chain(receives).map(|(peer, _)| *peer).chain(team);
    let ranks: FxHashMap<_, _> = peers.map(|rank| (comm.member(rank), rank)).collect();
    let ballot = wiring.as_ref().map_err(Clone::clone).map(|wiring| Ballot {
        parcels: wiring.cards().iter().map(|(member, card)| (ranks[member], encode(card))).collect(),
        least: (!sends.iter().any(|(_, piece)| piece.on_device())).into(),
        ..Ballot::default()
    });
    let ballot = comm.vote(key, CALL, ballot).await?;
    let lane = if ballot.least == 0 { comm.lane()? } else { None };
    let cards = ballot.parcels.iter().map(|(rank, card)| Ok((comm.member(*rank), decode(card)?)));
    let rank_of = |member| ranks[&member];
    let prepared = cards
        .collect::<Result<BTreeMap<usize, Card>>>()
        .and_then(|cards| wiring?.finish(&cards, lane.map(|lane| (lane, &rank_of as _))));
    let mut prepared = comm.confirm(key, CALL, prepared).await?;
    comm.or_poison(prepared.connect().await).map(|()| prepared)
}
