//! The collective calls, as operations of a group.

use super::Group;
use super::operation::Work;
use super::pending::Pending;
use crate::collective::{
    self, Call, Combine, Destinations, Exchange, Numbers, Parts, Received, Routed, SendRecv, Side, Trail,
};
use crate::comm::{CancelBarrier, Comm};
use crate::device::{DeviceBuffer, Readable, Writable, hold, hold_mut};
use crate::element::{Element, Index, Reducible, Reduction};
use crate::error::Result;
use crate::transport::Key;

/// Each is as the [`Comm`] method of its name. All ranks must have it in a group, and must start the
/// collective calls of a communicator in the same order. One whose group is dropped counts as started
/// and cancelled.
impl<'a> Group<'a> {
    /// Records a collective call on the caller's buffers, which `kept` owns if they are not borrowed.
    pub(crate) fn collective<K: 'a>(&mut self, comm: &Comm, kept: K, call: Call<'a>) -> Pending<K> {
        self.record(
            Pending::holding(kept),
            None,
            Work::Collective(Box::new((CancelBarrier::new(comm), call))),
        )
    }

    /// Records a collective call that allocates its result. `kept` keeps its input alive until it ends.
    fn allocating_collective<K: 'a, R: 'a>(
        &mut self,
        comm: &Comm,
        kept: K,
        call: impl AsyncFnOnce(&Comm, Key) -> Result<R> + 'a,
    ) -> Pending<R> {
        let pending = Pending::empty();
        let fill = pending.filler();
        let mut barrier = CancelBarrier::new(comm);
        let work = Work::task(move |is_cancelled| {
            let key = barrier.start();
            async move {
                let _kept = kept;
                call(&barrier.pass(&is_cancelled).await?, key).await.map(fill)
            }
        });
        self.record(pending, None, work)
    }

    /// Records a [`Comm::barrier`].
    pub fn barrier(&mut self, comm: &Comm) -> Pending<()> {
        self.collective(comm, (), Call::Barrier)
    }

    /// Records a [`Comm::broadcast`].
    pub fn broadcast<T: Element, B: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        root: usize,
        data: B,
    ) -> Pending<B::Kept> {
        let (data, kept) = hold_mut(data);
        let data = data.region();
        self.collective(comm, kept, Call::Broadcast { root, data })
    }

    /// Records a [`Comm::all_to_allv`].
    pub fn all_to_allv<T: Element, S: Readable<'a, T>, R: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        send: S,
        send_parts: impl Into<Parts>,
        recv: R,
        recv_parts: impl Into<Parts>,
    ) -> Pending<(S::Kept, R::Kept)> {
        let ((send, sent), (recv, received), plan) = (hold(send), hold_mut(recv), self.plan.clone());
        let sides = SendRecv {
            send: Side::of::<T>(send.region(), send_parts),
            recv: Side::of::<T>(recv.region(), recv_parts),
        };
        self.collective(comm, (sent, received), Call::AllToAllv { plan, sides, is_in_place: false })
    }

    /// Records a [`Comm::all_to_allv_in_place`].
    pub fn all_to_allv_in_place<T: Element, B: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        data: B,
        send_parts: impl Into<Parts>,
        recv_parts: impl Into<Parts>,
    ) -> Pending<B::Kept> {
        let ((data, kept), plan) = (hold_mut(data), self.plan.clone());
        let sides = SendRecv {
            send: Side::of::<T>(data.region(), send_parts),
            recv: Side::of::<T>(data.region(), recv_parts),
        };
        self.collective(comm, kept, Call::AllToAllv { plan, sides, is_in_place: true })
    }

    /// Records a [`Comm::all_to_allv_discover`]. A buffer that it owns is dropped at its end.
    pub fn all_to_allv_discover<T: Element>(
        &mut self,
        comm: &Comm,
        send: impl Readable<'a, T>,
        parts: impl Into<Parts>,
    ) -> Pending<Received<T>> {
        let ((send, kept), plan) = (hold(send), self.plan.clone());
        let send = Side::of::<T>(send.region(), parts);
        self.allocating_collective(comm, kept, async move |comm, key| {
            collective::deliver(comm, key, plan.as_ref(), Ok(send)).await.and_then(Received::of)
        })
    }

    /// Records a [`Comm::route_rows`].
    pub fn route_rows<T: Element>(
        &mut self,
        comm: &Comm,
        rows: impl Readable<'a, T>,
        destinations: impl AsRef<[usize]> + 'a,
    ) -> Pending<Routed<T>> {
        let ((rows, kept), plan) = (hold(rows), self.plan.clone());
        self.allocating_collective(comm, kept, async move |comm, key| {
            collective::route_rows(
                comm,
                key,
                plan.as_ref(),
                rows.region(),
                Destinations::OnHost(destinations.as_ref()),
            )
            .await
            .and_then(Routed::of)
        })
    }

    /// Records a [`Comm::route_rows_on_device`].
    pub fn route_rows_on_device<T: Element, I: Index>(
        &mut self,
        comm: &Comm,
        rows: impl Readable<'a, T>,
        destinations: impl Readable<'a, I>,
    ) -> Pending<Routed<T>> {
        let ((rows, kept), (destinations, also_kept), plan) =
            (hold(rows), hold(destinations), self.plan.clone());
        self.allocating_collective(comm, (kept, also_kept), async move |comm, key| {
            let destinations = Destinations::OnDevice(Numbers::of(destinations));
            collective::route_rows(comm, key, plan.as_ref(), rows.region(), destinations)
                .await
                .and_then(Routed::of)
        })
    }

    /// Records a [`Comm::route_back`].
    pub fn route_back<T: Element>(
        &mut self,
        comm: &Comm,
        trail: &'a Trail,
        rows: impl Readable<'a, T>,
    ) -> Pending<DeviceBuffer<T>> {
        let (rows, kept) = hold(rows);
        self.allocating_collective(comm, kept, async move |comm, key| {
            collective::route_back(comm, key, trail, rows.region()).await.and_then(DeviceBuffer::of)
        })
    }

    /// Records a run of a prepared exchange. Once its group has started it cannot be cancelled.
    pub fn exchange<T: Element>(&mut self, exchange: &'a mut Exchange<'_, T>) -> Pending<()> {
        self.record(Pending::holding(()), None, Work::task(|_| exchange.run_async()))
    }

    /// As [`exchange`](Self::exchange), for a group that is to be launched. The result is the exchange.
    pub fn exchange_owned<T: Element>(&mut self, mut exchange: Exchange<'a, T>) -> Pending<Exchange<'a, T>> {
        let pending = Pending::empty();
        let fill = pending.filler();
        let work = Work::task(|_| async move {
            let outcome = exchange.run_async().await;
            fill(exchange);
            outcome
        });
        self.record(pending, None, work)
    }

    /// Records a [`Comm::all_gather`].
    pub fn all_gather<T: Element, S: Readable<'a, T>, R: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        send: S,
        recv: R,
    ) -> Pending<(S::Kept, R::Kept)> {
        self.gather(comm, send, recv, None)
    }

    /// Records a [`Comm::all_gatherv`].
    pub fn all_gatherv<T: Element, S: Readable<'a, T>, R: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        send: S,
        recv: R,
        parts: impl Into<Parts>,
    ) -> Pending<(S::Kept, R::Kept)> {
        self.gather(comm, send, recv, Some(parts.into()))
    }

    fn gather<T: Element, S: Readable<'a, T>, R: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        send: S,
        recv: R,
        parts: Option<Parts>,
    ) -> Pending<(S::Kept, R::Kept)> {
        let ((send, sent), (recv, received)) = (hold(send), hold_mut(recv));
        let buffers = SendRecv { send: send.region(), recv: recv.region() };
        self.collective(comm, (sent, received), Call::AllGather { size: size_of::<T>(), buffers, parts })
    }

    /// Records a [`Comm::reduce`].
    pub fn reduce<T: Reducible, B: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        root: usize,
        data: B,
        reduction: Reduction,
    ) -> Pending<B::Kept> {
        self.reduction(comm, Some(root), data, reduction)
    }

    /// Records a [`Comm::all_reduce`].
    pub fn all_reduce<T: Reducible, B: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        data: B,
        reduction: Reduction,
    ) -> Pending<B::Kept> {
        self.reduction(comm, None, data, reduction)
    }

    fn reduction<T: Reducible, B: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        root: Option<usize>,
        data: B,
        reduction: Reduction,
    ) -> Pending<B::Kept> {
        let ((data, kept), combine) = (hold_mut(data), Combine::of::<T>(reduction));
        self.collective(comm, kept, Call::Reduce { combine, root, data: data.region() })
    }

    /// Records a [`Comm::reduce_scatter`].
    pub fn reduce_scatter<T: Reducible, S: Readable<'a, T>, R: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        send: S,
        parts: impl Into<Parts>,
        recv: R,
        reduction: Reduction,
    ) -> Pending<(S::Kept, R::Kept)> {
        let ((send, sent), (recv, received), parts) = (hold(send), hold_mut(recv), parts.into());
        let (combine, buffers) =
            (Combine::of::<T>(reduction), SendRecv { send: send.region(), recv: recv.region() });
        self.collective(comm, (sent, received), Call::ReduceScatter { combine, buffers, parts })
    }
}
