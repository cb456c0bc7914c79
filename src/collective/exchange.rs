//! An all_to_allv that is checked once and then repeated.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use rustc_hash::FxHashMap;

use super::Parts;
use super::all_to_allv::cut;
use super::pieces::{check_sizes, transfers};
use crate::comm::{Ballot, Comm, decode, encode};
use crate::device::{Region, View, ViewMut, Writable, hold_mut};
use crate::element::Element;
use crate::error::Result;
use crate::transport::{Card, Prepared, Wiring, progress};

/// An all_to_allv between two buffers, which it holds. [`Comm::prepare`] has checked the sizes and
/// settled the routes, so a run asks the other ranks nothing.
///
/// Every rank must run it equally often, and the exchanges of a communicator in the same order.
///
/// ```no_run
/// use rankweave::{Comm, HostBuffer};
///
/// let comm = Comm::init(&Default::default())?;
/// let (counts, len) = (vec![100; comm.size()], 100 * comm.size());
/// let buffer = || HostBuffer::<f64>::zeros(comm.device(), len);
/// let mut exchange = comm.prepare(buffer()?, &counts, buffer()?, &counts)?;
/// for step in 0..1000 {
///     exchange.send_mut().into_slice().unwrap().fill(step.into());
///     exchange.run()?;
///     assert_eq!(exchange.recv().into_slice().unwrap()[0], f64::from(step));
/// }
/// # Ok::<(), rankweave::Error>(())
/// ```
pub struct Exchange<'a, T> {
    pub(crate) prepared: Prepared<'a>,
    /// To send and to receive.
    buffers: [(Region<'a>, Parts); 2],
    /// The buffers that it owns.
    _kept: Box<dyn Send + 'a>,
    comm: Comm,
    element: PhantomData<&'a mut [T]>,
}

impl Comm {
    /// Prepares an [`all_to_allv`](Self::all_to_allv) between two buffers, borrowed or owned.
    /// Every rank must call it. [`discover`](Self::discover) finds the parts to receive.
    pub fn prepare<'a, T: Element>(
        &self,
        send: impl Writable<'a, T, Kept: Send>,
        send_parts: impl Into<Parts>,
        recv: impl Writable<'a, T, Kept: Send>,
        recv_parts: impl Into<Parts>,
    ) -> Result<Exchange<'a, T>> {
        let ((send, kept_send), (recv, kept_recv)) = (hold_mut(send), hold_mut(recv));
        let buffers = [(send.region(), send_parts.into()), (recv.region(), recv_parts.into())];
        let prepared = progress::block_on(self.wire(size_of::<T>(), &buffers))?;
        Ok(Exchange {
            prepared,
            buffers,
            _kept: Box::new((kept_send, kept_recv)),
            comm: self.clone(),
            element: PhantomData,
        })
    }

    async fn wire<'a>(&self, size: usize, [send, recv]: &[(Region<'a>, Parts); 2]) -> Result<Prepared<'a>> {
        const CALL: &str = "prepare";
        let (key, pieces) = (self.next_key(), cut(self, size, (send.0, &send.1), (recv.0, &recv.1)));
        let [sends, receives] = check_sizes(self, key, CALL, size, pieces).await?;
        let team = self.team();
        let wiring = Wiring::new(
            self.engine(),
            team.iter().map(|&rank| self.member(rank)).collect(),
            &transfers(self, key, &sends, &receives),
        );
        let peers = sends.iter().chain(&receives).map(|(peer, _)| *peer).chain(team);
        let ranks: FxHashMap<_, _> = peers.map(|rank| (self.member(rank), rank)).collect();
        let ballot = wiring.as_ref().map_err(Clone::clone).map(|wiring| Ballot {
            parcels: wiring.cards().iter().map(|(member, card)| (ranks[member], encode(card))).collect(),
            least: (!send.0.on_device()).into(),
            notice: None,
        });
        let ballot = self.vote(key, CALL, ballot).await?;
        let lane = if ballot.least == 0 { self.lane()? } else { None };
        let cards = ballot.parcels.iter().map(|(rank, card)| Ok((self.member(*rank), decode(card)?)));
        let rank_of = |member| ranks[&member];
        let prepared = cards
            .collect::<Result<BTreeMap<usize, Card>>>()
            .and_then(|cards| wiring?.finish(&cards, lane.map(|lane| (lane, &rank_of as _))));
        let mut prepared = self.confirm(key, CALL, prepared).await?;
        self.or_poison(prepared.connect().await).map(|()| prepared)
    }
}

impl<T: Element> Exchange<'_, T> {
    /// Exchanges what the buffer to send holds now.
    pub fn run(&mut self) -> Result<()> {
        self.prepared.run()
    }

    /// The buffer to send.
    pub fn send_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::of(self.buffers[0].0)
    }

    /// The buffer that receives.
    pub fn recv(&self) -> View<'_, T> {
        View::of(self.buffers[1].0)
    }

    /// Both buffers at once: the one to send, and the one that receives.
    pub fn buffers_mut(&mut self) -> (ViewMut<'_, T>, ViewMut<'_, T>) {
        (ViewMut::of(self.buffers[0].0), ViewMut::of(self.buffers[1].0))
    }

    /// Prepares the way back: each part of `send` goes to the rank that this exchange receives that
    /// part from, and lands in `recv` where that rank sends it from. Every rank must call it.
    ///
    /// The elements may be of another type, and rows of another length.
    pub fn reversed<'b, U: Element>(
        &self,
        send: impl Writable<'b, U, Kept: Send>,
        recv: impl Writable<'b, U, Kept: Send>,
    ) -> Result<Exchange<'b, U>> {
        self.comm.prepare(send, &self.buffers[1].1, recv, &self.buffers[0].1)
    }
}

impl<T> fmt::Debug for Exchange<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("send", &self.buffers[0].1)
            .field("recv", &self.buffers[1].1)
            .finish()
    }
}
