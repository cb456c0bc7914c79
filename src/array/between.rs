//! Copies a matrix between two process grids, each of which may have any of a communicator's ranks.

use super::piece::share;
use crate::collective::{SendRecv, Shuffle};
use crate::comm::Comm;
use crate::error::Result;
use crate::layout::{Decomposition, Wanted};
use crate::memory::Strided;

/// A matrix on some of a communicator's ranks.
pub(crate) struct Placed<'a> {
    pub cut: Decomposition,
    /// The rank in the communicator of each of the cut's.
    pub ranks: Vec<usize>,
    /// This rank's piece. If it has none, any memory.
    pub piece: Strided<'a>,
}

/// The two must have one shape, and not overlap. Elements travel in the order of their indices, and so should lie in that
/// order in `to`. Every rank must call it.
pub(crate) fn copy_between<'a>(comm: &Comm, from: &Placed<'a>, to: &Placed<'a>) -> Result<()> {
    let own = |matrix: &Placed<'_>| matrix.ranks.iter().position(|&rank| rank == comm.rank());
    let blocks = |source: usize, target: usize| Wanted::piece(&to.cut, target).found_in(&from.cut, source);
    let sent = own(from).into_iter().flat_map(|source| {
        let to_each = to.ranks.iter().enumerate();
        to_each.filter_map(move |(target, &peer)| {
            share(peer, &blocks(source, target), &from.piece, |run| run.source, &[0, 1])
        })
    });
    let received = own(to).into_iter().flat_map(|target| {
        let from_each = from.ranks.iter().enumerate();
        from_each.filter_map(move |(source, &peer)| {
            share(peer, &blocks(source, target), &to.piece, |run| run.target, &[0, 1])
        })
    });
    let mut shares = SendRecv { send: Vec::from_iter(sent), recv: Vec::from_iter(received) };
    shares.send.sort_by_key(|share| share.peer);
    shares.recv.sort_by_key(|share| share.peer);
    let call = format!("copy({} on {:?} to {} on {:?})", from.cut, from.ranks, to.cut, to.ranks);
    Shuffle::run(Ok(Shuffle { shares, is_in_place: false }), &call, comm)
}
