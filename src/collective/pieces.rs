//! What every collective call comes down to: a piece of memory for each of some ranks.

use crate::comm::{Ballot, Comm, decode, encode};
use crate::device::Region;
use crate::error::{Result, error};
use crate::transport::{Key, Transfer, amount};

/// The memory for each of some ranks, in order of rank.
pub(crate) type Pieces<'a> = Vec<(usize, Region<'a>)>;

/// Tells each rank what this one has for it, and returns what each has for this one.
pub(super) async fn announce(
    comm: &Comm,
    key: Key,
    call: &str,
    sizes: Result<Vec<(usize, usize)>>,
) -> Result<Vec<(usize, usize)>> {
    let ballot = sizes.map(|sizes| Ballot {
        parcels: sizes.into_iter().map(|(peer, size)| (peer, encode(&size))).collect(),
        ..Ballot::default()
    });
    let ballot = comm.vote(key, call, ballot).await?;
    ballot.parcels.iter().map(|(peer, size)| Ok((*peer, decode(size)?))).collect()
}

/// Returns `pieces`, or fails on all ranks unless every piece that is sent is expected, with its size.
pub(super) async fn check_sizes<'a>(
    comm: &Comm,
    key: Key,
    name: &str,
    unit: usize,
    pieces: Result<[Pieces<'a>; 2]>,
) -> Result<[Pieces<'a>; 2]> {
    let call = format!("{name}({unit}-byte elements)");
    let sizes = |side: usize| -> Result<Vec<_>> {
        let pieces = &pieces.as_ref().map_err(Clone::clone)?[side];
        pieces.iter().try_for_each(|(_, piece)| comm.device().check_owns(*piece))?;
        Ok(pieces.iter().map(|(peer, piece)| (*peer, piece.len())).collect())
    };
    let coming = announce(comm, key, &call, sizes(1).and(sizes(0))).await?;
    let expected = sizes(1)?;
    let of = |list: &[(usize, usize)], peer| {
        list.binary_search_by_key(&peer, |entry| entry.0).map_or(0, |at| list[at].1)
    };
    let odd = coming
        .iter()
        .chain(&expected)
        .map(|&(peer, _)| peer)
        .find(|&peer| of(&coming, peer) != of(&expected, peer));
    let verdict = odd.map_or(Ok(()), |peer| {
        let [sent, expected] = [&coming, &expected].map(|list| amount(of(list, peer), unit));
        Err(error!(
            Invalid,
            "{name}: rank {peer} sends {sent} to rank {}, which expects {expected}",
            comm.rank()
        ))
    });
    comm.confirm(key, &call, verdict).await.and(pieces)
}

/// The transfers of pieces.
pub(super) fn transfers<'a>(
    comm: &Comm,
    key: Key,
    sends: &Pieces<'a>,
    receives: &Pieces<'a>,
) -> Vec<Transfer<'a>> {
    // Each rank starts with its successor, so that they do not all turn to one rank at once.
    let (earlier, later) = sends.split_at(sends.partition_point(|(peer, _)| *peer <= comm.rank()));
    let sends = later.iter().chain(earlier).map(|&(peer, piece)| comm.sending(peer, key, piece));
    let receives = receives.iter().map(|&(peer, piece)| comm.receiving(peer, key, piece));
    sends.chain(receives).filter(|transfer| !transfer.region.is_empty()).collect()
}

/// Moves pieces whose sizes the ranks have agreed on.
pub(crate) async fn exchange(comm: &Comm, key: Key, sends: &Pieces<'_>, receives: &Pieces<'_>) -> Result<()> {
    comm.or_poison(comm.engine().transfer(&transfers(comm, key, sends, receives)).await)
}
