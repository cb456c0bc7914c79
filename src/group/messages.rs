//! Sends and receives, as operations of a group.

use std::rc::Rc;

use super::Group;
use super::operation::{CompositeMessage, Transfers, Work};
use super::pending::Pending;
use crate::collective::Packed;
use crate::comm::Comm;
use crate::device::{Allocation, Device, Readable, View, ViewMut, Writable, hold, hold_mut};
use crate::element::Element;
use crate::error::{Error, Result, ensure};
use crate::memory::{Copies, Region, Space, Strided};
use crate::transport::{Direction, Tag, Transfer};

/// The transfer of a send or receive, if its arguments are right.
#[inline]
fn transfer<'a, T>(
    comm: &Comm,
    direction: Direction,
    peer: usize,
    tag: u32,
    region: Region<'a>,
) -> Result<Transfer<'a>> {
    comm.check_rank("peer", peer)?;
    comm.device().check_owns(region)?;
    Ok(Transfer { direction, unit: size_of::<T>(), ..comm.sending(peer, comm.key(Tag::User(tag)), region) })
}

fn refused<'a>(comm: &Comm, peer: usize) -> impl FnOnce(Error) -> Work<'a> {
    move |refusal| Work::RefusedMessage(comm.clone(), peer, refusal)
}

fn vectored<'a, T>(
    comm: &Comm,
    direction: Direction,
    peer: usize,
    tag: u32,
    regions: impl Iterator<Item = Region<'a>>,
) -> Work<'a> {
    let parts = Vec::from_iter(regions.filter(|region| !region.is_empty()));
    let composite = transfer::<T>(comm, direction, peer, tag, Region::of(&[])).and_then(|transfer| {
        parts.iter().try_for_each(|&part| comm.device().check_owns(part))?;
        Ok(CompositeMessage { comm: comm.clone(), transfer, parts, array: None, on_matched: None })
    });
    composite.map_or_else(refused(comm, peer), |composite| Work::Composite(composite.into()))
}

impl<'a> Group<'a> {
    #[inline]
    fn record_message<R: 'a>(
        &mut self,
        comm: &Comm,
        peer: usize,
        kept: R,
        transfer: Result<Transfer<'a>>,
    ) -> Pending<R> {
        let shared =
            self.latest_comm.take().filter(|latest| latest.is(comm)).unwrap_or_else(|| Rc::new(comm.clone()));
        self.latest_comm = Some(shared.clone());
        let work = transfer.map_or_else(refused(comm, peer), |transfer| Work::Message(shared, transfer));
        self.record(Pending::holding(kept), None, work)
    }

    pub(super) fn record_strided<T>(
        &mut self,
        comm: &Comm,
        direction: Direction,
        peer: usize,
        tag: u32,
        array: Strided<'a>,
    ) -> Pending<()> {
        if let Some(region) = array.region() {
            return self.record_message(comm, peer, (), transfer::<T>(comm, direction, peer, tag, region));
        }
        let composite =
            transfer::<T>(comm, direction, peer, tag, array.home).map(|transfer| CompositeMessage {
                comm: comm.clone(),
                transfer,
                parts: Vec::new(),
                array: Some(array),
                on_matched: None,
            });
        let work = composite.map_or_else(refused(comm, peer), |composite| Work::Composite(composite.into()));
        self.record(Pending::holding(()), None, work)
    }

    /// Records a send to `peer`. It matches the oldest receive from this rank with the same tag,
    /// which must be of the same size. Like `MPI_Ssend`, it ends only after the receive has been posted.
    pub fn send<T: Element, B: Readable<'a, T>>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        data: B,
    ) -> Pending<B::Kept> {
        let (view, kept) = hold(data);
        self.record_message(comm, peer, kept, transfer::<T>(comm, Direction::Send, peer, tag, view.region()))
    }

    /// Records a receive from `peer`, of exactly as many elements as `data` has.
    pub fn recv<T: Element, B: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        data: B,
    ) -> Pending<B::Kept> {
        let (view, kept) = hold_mut(data);
        self.record_message(
            comm,
            peer,
            kept,
            transfer::<T>(comm, Direction::Receive, peer, tag, view.region()),
        )
    }

    /// Records a receive that also takes a shorter send, as MPI's does. The result has the number of elements that
    /// came, and the rest of `data` stays as it was. `data` cannot have gaps.
    pub fn recv_up_to<T: Element, B: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        data: B,
    ) -> Pending<(B::Kept, usize)> {
        let (view, kept) = hold_mut(data);
        let (pending, region) = (Pending::holding((kept, 0)), view.region());
        let set_count = pending.changer(|(_, count), bytes: usize| *count = bytes / size_of::<T>());
        let composite = transfer::<T>(comm, Direction::Receive, peer, tag, region).and_then(|transfer| {
            ensure!(region.is_contiguous(), "a receive that takes a shorter send cannot have gaps");
            Ok(CompositeMessage {
                comm: comm.clone(),
                transfer: Transfer { accepts_shorter: true, ..transfer },
                parts: vec![region],
                array: None,
                on_matched: Some(Box::new(set_count)),
            })
        });
        self.record(
            pending,
            None,
            composite.map_or_else(refused(comm, peer), |composite| Work::Composite(composite.into())),
        )
    }

    /// Records one send of the elements of all `views`, in order. It matches any receive of as many elements.
    pub fn send_vectored<T: Element>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        views: impl IntoIterator<Item = View<'a, T>>,
    ) -> Pending<()> {
        let regions = views.into_iter().map(|view| view.region());
        self.record(Pending::holding(()), None, vectored::<T>(comm, Direction::Send, peer, tag, regions))
    }

    /// Records one receive that fills all `views`, in order.
    pub fn recv_vectored<T: Element>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        views: impl IntoIterator<Item = ViewMut<'a, T>>,
    ) -> Pending<()> {
        let regions = views.into_iter().map(|view| view.region());
        self.record(Pending::holding(()), None, vectored::<T>(comm, Direction::Receive, peer, tag, regions))
    }
}

impl<'a> CompositeMessage<'a> {
    /// Its transfer in a group that runs once. Several parts go through one buffer, in the same kind of memory.
    pub(super) fn into_transfers(self) -> Result<Transfers<'a>> {
        let Self { comm, transfer, parts, array, on_matched } = self;
        if let Some(array) = array {
            let packed = Packed::new(comm.device(), &[array])?;
            let is_send = transfer.direction == Direction::Send;
            packed.run(if is_send { packed.packing() } else { Vec::new() })?;
            let transfers = Transfers::new(&comm, Transfer { region: packed.region, ..transfer }, None)?;
            let after = move |_| packed.run(if is_send { Vec::new() } else { packed.unpacking() });
            return Ok(Transfers { after: Some(Box::new(after)), ..transfers });
        }
        if parts.len() <= 1 {
            let region = parts.first().copied().unwrap_or(transfer.region);
            let after = move |len| {
                on_matched.into_iter().for_each(|tell| tell(len));
                Ok(())
            };
            let transfers = Transfers::new(&comm, Transfer { region, ..transfer }, None)?;
            return Ok(Transfers { after: Some(Box::new(after)), ..transfers });
        }
        let space = if parts.iter().any(Region::on_device) { Space::Device } else { Space::Host };
        let buffer = Allocation::new(comm.device(), space, parts.iter().map(Region::len).sum())?;
        // SAFETY: `after` has the buffer, and is kept until the transfer has ended.
        let packed = unsafe { buffer.region().unbound() };
        let (mut packing, mut unpacking) = (Copies::default(), Copies::default());
        match transfer.direction {
            Direction::Send => packing.pack(&parts, packed),
            Direction::Receive => unpacking.unpack(packed, &parts),
        }
        copy_now(comm.device(), packing)?;
        let transfers = Transfers::new(&comm, Transfer { region: packed, ..transfer }, None)?;
        Ok(Transfers { after: Some(Box::new(move |_| copy_now(buffer.device(), unpacking))), ..transfers })
    }
}

fn copy_now(device: &Device, mut copies: Copies<'_>) -> Result<()> {
    // SAFETY: the group has borrowed one side of each copy, and owns the other.
    unsafe { copies.run_on_host() };
    if copies.is_empty() { Ok(()) } else { device.urgent_stream()?.scope(|queue| queue.copies(&copies)) }
}

impl Comm {
    /// Runs one group of these sends and receives, each given as a peer, a tag and the data.
    pub fn send_recv<'a, T: Element>(
        &self,
        sends: impl IntoIterator<Item = (usize, u32, impl Readable<'a, T, Kept = ()>)>,
        receives: impl IntoIterator<Item = (usize, u32, impl Writable<'a, T, Kept = ()>)>,
    ) -> Result<()> {
        let mut group = Group::new();
        sends.into_iter().for_each(|(peer, tag, data)| drop(group.send(self, peer, tag, data)));
        receives.into_iter().for_each(|(peer, tag, data)| drop(group.recv(self, peer, tag, data)));
        group.run()
    }
}
