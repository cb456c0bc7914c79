//! How the ranks of a collective call learn or check the sizes of their pieces.

use super::pieces::Pieces;
use super::send_recv::SendRecv;
use crate::comm::{Agreement, Comm};
use crate::error::{Result, error};
use crate::memory::{Region, bytes_of, fill_from};
use crate::transport::{Key, amount, balance, decode, encode};

/// Pairs of a peer and a size, in order of rank.
pub(crate) type Sizes = Vec<(usize, usize)>;

/// A rank's data can travel with the vote if it sends no more bytes than this in all.
pub(super) const MOST_IN_VOTE: usize = 4 << 10;

// The flags of a vote.
const IS_ON_DEVICE: u16 = 1;
pub(super) const DATA_STAYS: u16 = 2;

/// When a call's data is to move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moves {
    /// At once, so that small data can travel with the vote.
    Now,
    /// In later runs, or after other work.
    Later,
}

pub(super) fn sizes_of(pieces: &Pieces<'_>) -> Sizes {
    pieces.iter().map(|(peer, piece)| (*peer, piece.len())).collect()
}

pub(super) fn size_for(sizes: &Sizes, peer: usize) -> usize {
    sizes.binary_search_by_key(&peer, |&(rank, _)| rank).map_or(0, |at| {
        let (_, size) = sizes[at];
        size
    })
}

/// The facts about a rank's sends from which the algorithm of an all_to_allv is picked.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    /// The most bytes that it sends to one peer.
    pub largest: usize,
    /// The number of peers that it sends to.
    pub peers: usize,
    pub is_on_device: bool,
}

impl Traffic {
    /// `sent` counts units of `unit` bytes.
    pub fn of(me: usize, sent: &Sizes, unit: usize, is_on_device: bool) -> Self {
        let others = sent.iter().filter(|&&(peer, count)| peer != me && count * unit > 0);
        let largest = others.clone().map(|(_, count)| count * unit).fold(0, usize::max);
        Self { largest, peers: others.count(), is_on_device }
    }

    fn to_agreement(self) -> Agreement {
        let flags = if self.is_on_device { IS_ON_DEVICE } else { 0 };
        Agreement { most_bytes: self.largest, most_peers: self.peers, flags, ..Agreement::default() }
    }

    /// The maximum of all ranks' traffic, field by field.
    fn from_agreement(agreement: &Agreement) -> Self {
        let is_on_device = agreement.flags & IS_ON_DEVICE != 0;
        Self { largest: agreement.most_bytes, peers: agreement.most_peers, is_on_device }
    }
}

/// Exchanges counts, as `MPI_Alltoall` does before an `MPI_Alltoallv`. Returns the size that each rank sends to this
/// one, and the maximum of all ranks' traffic.
pub(super) async fn announce(
    comm: &Comm,
    key: Key,
    call: &str,
    sent: Result<(&Sizes, Traffic)>,
) -> Result<(Sizes, Traffic)> {
    let agreement = sent.map(|(sizes, traffic)| Agreement {
        messages: sizes.iter().map(|(peer, size)| (*peer, encode(size))).collect(),
        ..traffic.to_agreement()
    });
    let agreement = comm.vote(key, call, agreement).await?;
    let coming = agreement.messages.iter().map(|(peer, size)| Ok((*peer, decode(size)?)));
    Ok((coming.collect::<Result<_>>()?, Traffic::from_agreement(&agreement)))
}

/// A collective call whose receivers know the sizes.
pub(super) struct SizedCall<'t> {
    /// For the error about a wrong size.
    pub name: &'t str,
    /// The name, and all else that the ranks must agree on.
    pub text: &'t str,
    /// The bytes in an element.
    pub unit: usize,
    pub moves: Moves,
}

/// The result of [`SizedCall::check`]. It is the same on all ranks.
pub(super) struct Checked {
    /// The maximum of all ranks' traffic.
    pub traffic: Traffic,
    /// Whether the pieces have travelled with the vote.
    pub has_moved: bool,
}

impl SizedCall<'_> {
    /// Fails on all ranks unless every piece that is sent is expected, with its size. A sound call takes one vote.
    pub async fn check(
        &self,
        comm: &Comm,
        key: Key,
        pieces: Result<(&SendRecv<Pieces<'_>>, Traffic)>,
    ) -> Result<Checked> {
        let own = pieces.clone().and_then(|(pieces, traffic)| self.agreement(comm, pieces, traffic));
        let agreement = comm.vote(key, self.text, own).await?;
        let (pieces, _) = pieces?;
        if agreement.sum != 0 {
            return Err(self.explain(comm, key, pieces).await);
        }
        let (traffic, has_moved) = (Traffic::from_agreement(&agreement), agreement.flags & DATA_STAYS == 0);
        if has_moved {
            let coming = agreement.messages.iter().map(|(peer, bytes)| (*peer, bytes.len())).collect();
            comm.or_poison(self.check_expected(comm, &coming, &pieces.recv))?;
            for ((_, piece), (_, bytes)) in not_empty(&pieces.recv).zip(&agreement.messages) {
                // SAFETY: the call has borrowed the piece, and it is host memory.
                unsafe { fill_from(*piece, bytes) };
            }
            comm.engine().count_exchange(comm.rank(), &pieces.send, &pieces.recv);
        }
        Ok(Checked { traffic, has_moved })
    }

    fn agreement(&self, comm: &Comm, pieces: &SendRecv<Pieces<'_>>, traffic: Traffic) -> Result<Agreement> {
        let SendRecv { send, recv } = pieces;
        let mut all = send.iter().chain(recv).map(|(_, piece)| *piece);
        all.clone().try_for_each(|piece| comm.device().check_owns(piece))?;
        let mut agreement = Agreement { sum: balance(comm.rank(), send, recv), ..traffic.to_agreement() };
        let sent = send.iter().map(|(_, piece)| piece.len()).fold(0, usize::saturating_add);
        if self.moves == Moves::Now && sent <= MOST_IN_VOTE && all.all(|piece| is_on_host(&piece)) {
            // SAFETY: the call has borrowed the pieces, and they are host memory.
            agreement.messages =
                not_empty(send).map(|(peer, piece)| (*peer, unsafe { bytes_of(*piece) })).collect();
        } else {
            agreement.flags |= DATA_STAYS;
        }
        Ok(agreement)
    }

    /// Finds a pair of ranks whose sizes differ, with two more votes.
    async fn explain(&self, comm: &Comm, key: Key, pieces: &SendRecv<Pieces<'_>>) -> crate::error::Error {
        let search = async {
            let (coming, _) =
                announce(comm, key, self.text, Ok((&sizes_of(&pieces.send), Traffic::default()))).await?;
            comm.confirm(key, self.text, self.check_expected(comm, &coming, &pieces.recv)).await
        };
        search
            .await
            .err()
            .unwrap_or_else(|| error!(Internal, "{}: the sizes do not balance", self.name).agreed())
    }

    /// Fails unless the size that each peer sends is that of its piece in `receives`.
    fn check_expected(&self, comm: &Comm, coming: &Sizes, receives: &Pieces<'_>) -> Result<()> {
        let expected = &sizes_of(receives);
        let mut peers = coming.iter().chain(expected).map(|&(peer, _)| peer);
        peers.find(|&peer| size_for(coming, peer) != size_for(expected, peer)).map_or(Ok(()), |peer| {
            let [sent, expected] = [coming, expected].map(|sizes| amount(size_for(sizes, peer), self.unit));
            Err(error!(
                Invalid,
                "{}: rank {peer} sends {sent} to rank {}, which expects {expected}",
                self.name,
                comm.rank()
            ))
        })
    }
}

pub(super) fn is_on_host(piece: &Region<'_>) -> bool {
    piece.is_empty() || !piece.on_device()
}

fn not_empty<'p, 'a>(pieces: &'p Pieces<'a>) -> impl Iterator<Item = &'p (usize, Region<'a>)> {
    pieces.iter().filter(|(_, piece)| !piece.is_empty())
}
