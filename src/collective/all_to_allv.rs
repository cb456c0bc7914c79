//! all_to_allv: every rank sends a part of any size to every rank.

use super::Parts;
use crate::comm::{Ballot, Comm, decode, encode};
use crate::device::{Allocation, Region, Space, View, ViewMut};
use crate::element::Element;
use crate::error::{Result, error};
use crate::transport::{Key, Transfer, amount, progress};

/// The memory for each of some ranks, in order of rank.
pub(super) type Pieces<'a> = Vec<(usize, Region<'a>)>;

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

/// Fails on all ranks unless every part that is sent is expected, with its size.
pub(super) async fn check_sizes(
    comm: &Comm,
    key: Key,
    unit: usize,
    pieces: &Result<[Pieces<'_>; 2]>,
) -> Result<()> {
    let call = format!("all_to_allv({unit}-byte elements)");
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
            "all_to_allv: rank {peer} sends {sent} to rank {}, which expects {expected}",
            comm.rank()
        ))
    });
    comm.confirm(key, &call, verdict).await
}

/// Moves parts whose sizes the ranks have agreed on.
pub(crate) async fn exchange(comm: &Comm, key: Key, sends: &Pieces<'_>, receives: &Pieces<'_>) -> Result<()> {
    // Each rank starts with its successor, so that they do not all turn to one rank at once.
    let (earlier, later) = sends.split_at(sends.partition_point(|(peer, _)| *peer <= comm.rank()));
    let sends = later.iter().chain(earlier).map(|&(peer, piece)| comm.sending(peer, key, piece));
    let receives = receives.iter().map(|&(peer, piece)| comm.receiving(peer, key, piece));
    let transfers: Vec<Transfer<'_>> =
        sends.chain(receives).filter(|transfer| !transfer.region.is_empty()).collect();
    comm.or_poison(comm.engine().transfer(&transfers).await)
}

/// Sends the rows that `parts` name, and returns those that arrive, in order of rank, in new device
/// memory.
pub(crate) async fn deliver_rows(
    comm: &Comm,
    key: Key,
    rows: Result<(Region<'_>, &Parts)>,
) -> Result<(Allocation, Parts)> {
    let width = rows.as_ref().map_or(0, |(rows, _)| rows.geometry()[1]);
    let call = format!("all_to_allv(rows of {width} bytes)");
    let cut = rows.and_then(|(rows, parts)| {
        comm.device().check_owns(rows)?;
        Ok((parts.clone().of_rows().cut(rows, 1, comm.size(), "send")?, parts))
    });
    let counts = cut.as_ref().map(|(_, parts)| parts.iter().map(|(peer, span)| (peer, span.len())).collect());
    let arriving = Parts::packed(announce(comm, key, &call, counts.map_err(Clone::clone)).await?).of_rows();
    let room = Allocation::new(comm.device(), Space::Device, arriving.total().saturating_mul(width));
    let room = comm.confirm(key, &call, room).await?;
    let receives = arriving.cut(room.region().shaped(arriving.total(), width), 1, comm.size(), "receive")?;
    exchange(comm, key, &cut?.0, &receives).await?;
    Ok((room, arriving))
}

impl Comm {
    /// Sends a part of `send` to every rank, and receives a part of `recv` from every rank.
    ///
    /// The buffers may be in host or device memory. The sizes are checked against each other before
    /// any data moves, and a mismatch is the same error on all ranks.
    ///
    /// ```no_run
    /// # let comm = rankweave::Comm::init(&Default::default())?;
    /// // Rank r gets r + 1 elements from each rank.
    /// let send_counts: Vec<usize> = (1..=comm.size()).collect();
    /// let recv_counts = vec![comm.rank() + 1; comm.size()];
    /// let send = vec![comm.rank() as u32; send_counts.iter().sum()];
    /// let mut recv = vec![0u32; recv_counts.iter().sum()];
    /// comm.all_to_allv(&send, &send_counts, &mut recv, &recv_counts)?;
    /// # Ok::<(), rankweave::Error>(())
    /// ```
    pub fn all_to_allv<'a, T: Element>(
        &self,
        send: impl Into<View<'a, T>>,
        send_parts: impl Into<Parts>,
        recv: impl Into<ViewMut<'a, T>>,
        recv_parts: impl Into<Parts>,
    ) -> Result<()> {
        let (key, size, recv_parts) = (self.next_key(), size_of::<T>(), recv_parts.into());
        let pieces = recv_parts.check_apart().and_then(|()| {
            let sends = send_parts.into().cut(send.into().region(), size, self.size(), "send")?;
            Ok([sends, recv_parts.cut(recv.into().region(), size, self.size(), "receive")?])
        });
        progress::block_on(async {
            check_sizes(self, key, size, &pieces).await?;
            let [sends, receives] = pieces?;
            exchange(self, key, &sends, &receives).await
        })
    }
}
