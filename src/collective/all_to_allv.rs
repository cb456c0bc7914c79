//! all_to_allv: every rank sends a part of any size to every rank.

use super::all_to_allv_setup::{AllToAllvSetup, Side, check_total, with_plan};
use super::bound_schedule::BoundSchedule;
use super::parts::Parts;
use super::pieces::Pieces;
use super::send_recv::SendRecv;
use super::shortcut::{call_blocking, exchange_directly};
use super::sizes::{Moves, SizedCall, Traffic, announce, sizes_of};
use crate::comm::Comm;
use crate::device::{Allocation, DeviceBuffer, View, ViewMut};
use crate::element::Element;
use crate::error::Result;
use crate::memory::{Copies, Space};
use crate::plan::{End, Plan};
use crate::progress;
use crate::transport::{Key, Signature};

pub(super) const CALL: &str = "all_to_allv";

/// What an exchange brought to a rank that did not know what was coming.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received<T: Element> {
    /// The parts, in order of rank.
    pub data: DeviceBuffer<T>,
    /// Which part came from each rank.
    pub from: Parts,
}

/// Checks both sides' parts, and cuts the buffers into a piece for each peer.
pub(super) fn cut<'a>(
    comm: &Comm,
    plan: Option<&Plan>,
    SendRecv { send, recv }: &SendRecv<Side<'a>>,
) -> Result<SendRecv<Pieces<'a>>> {
    if let Some(plan) = plan {
        plan.check_fits(comm.size())?;
        plan.check_parts(comm.rank(), End::Source, send.parts.iter()).and(plan.check_parts(
            comm.rank(),
            End::Destination,
            recv.parts.iter(),
        ))?;
    }
    recv.parts.check_apart()?;
    Ok(SendRecv { send: send.cut(comm, "send")?, recv: recv.cut(comm, "receive")? })
}

/// Checks the call `name` on all ranks, picks its algorithm, and binds that to the buffers. `pieces` are the result of
/// [`cut`] for `sides`. Every rank must call it.
///
/// The plan is `None` if the data has travelled with the vote, which leaves the schedule nothing to do.
pub(super) async fn set_up<'a>(
    comm: &Comm,
    key: Key,
    (name, moves): (&str, Moves),
    plan: Option<&Plan>,
    sides: &SendRecv<Side<'a>>,
    pieces: Result<SendRecv<Pieces<'a>>>,
) -> Result<(BoundSchedule<'a>, Option<Plan>)> {
    let unit = sides.recv.size;
    let text = &with_plan(&format!("{name}({unit}-byte elements)"), plan);
    let call = SizedCall { name, text, unit, moves: if plan.is_some() { Moves::Later } else { moves } };
    let sent = pieces.as_ref().map(|pieces| sizes_of(&pieces.send)).unwrap_or_default();
    let own = pieces.as_ref().map_err(Clone::clone).and_then(|pieces| {
        check_total(comm, plan, &sent, 1)?;
        Ok((pieces, Traffic::of(comm.rank(), &sent, 1, sides.send.buffer.on_device())))
    });
    let checked = call.check(comm, key, own).await?;
    if checked.has_moved {
        return Ok((BoundSchedule::new(key), None));
    }
    let pieces = pieces?;
    let sizes = SendRecv { send: sent, recv: sizes_of(&pieces.recv) };
    let setup = AllToAllvSetup::settle(comm, key, plan, sizes, 1, checked.traffic).await?;
    let schedule = setup.bind(comm, key, &sides.send, &sides.recv, pieces);
    // Only an algorithm that forwards needs memory, which one rank may lack.
    let schedule = if setup.plan.is_direct() { schedule } else { comm.confirm(key, text, schedule).await };
    Ok((schedule?, Some(setup.plan)))
}

pub(crate) async fn all_to_allv(
    comm: &Comm,
    key: Key,
    plan: Option<&Plan>,
    sides: SendRecv<Side<'_>>,
) -> Result<()> {
    let (mut schedule, _) =
        set_up(comm, key, (CALL, Moves::Now), plan, &sides, cut(comm, plan, &sides)).await?;
    schedule.run_async(comm).await
}

/// As [`set_up`], where the parts to send may overlap those to receive.
pub(super) async fn set_up_in_place<'a>(
    comm: &Comm,
    key: Key,
    plan: Option<&Plan>,
    sides: &SendRecv<Side<'a>>,
) -> Result<BoundSchedule<'a>> {
    // Each run first makes a packed copy of the parts to send, which receiving cannot overwrite.
    let (mut packing, mut apart) = (BoundSchedule::new(key), sides.clone());
    let pieces = cut(comm, plan, sides).and_then(|SendRecv { send: sends, recv: receives }| {
        let originals: Vec<_> = sends.iter().map(|(_, piece)| *piece).collect();
        let parts = Parts::packed(sizes_of(&sends));
        let buffer = packing.allocate(comm, sides.send.buffer.on_device(), parts.total())?;
        let mut copies = Copies::default();
        copies.pack(&originals, buffer);
        packing.after.copy(copies);
        apart.send = Side { buffer, parts, size: 1 };
        Ok(SendRecv { send: apart.send.cut(comm, "send")?, recv: receives })
    });
    let (schedule, _) = set_up(comm, key, (CALL, Moves::Later), plan, &apart, pieces).await?;
    Ok(packing.then(schedule))
}

/// As [`all_to_allv`], where the parts to send may overlap those to receive.
pub(crate) async fn in_place(
    comm: &Comm,
    key: Key,
    plan: Option<&Plan>,
    sides: SendRecv<Side<'_>>,
) -> Result<()> {
    set_up_in_place(comm, key, plan, &sides).await?.run_async(comm).await
}

/// The result of [`deliver`].
pub(crate) struct ReceivedBytes {
    /// The received parts in order of rank, in device memory.
    pub data: Allocation,
    /// Which part came from each rank. The parts count rows if those that were sent do.
    pub from: Parts,
    /// The plan that ran: the caller's, or the built-in one that was picked.
    pub plan: Plan,
}

/// An all_to_allv whose receivers do not know the counts. It allocates the receive buffer.
pub(crate) async fn deliver(
    comm: &Comm,
    key: Key,
    plan: Option<&Plan>,
    send: Result<Side<'_>>,
) -> Result<ReceivedBytes> {
    let (of_rows, unit) = send.as_ref().map_or((false, 0), |send| (send.parts.counts_rows(), send.unit()));
    let call = format!("{CALL}(discovering {} of {unit} bytes)", if of_rows { "rows" } else { "elements" });
    let cut = send.and_then(|send| {
        plan.map_or(Ok(()), |plan| plan.check_parts(comm.rank(), End::Source, send.parts.iter()))?;
        Ok((send.cut(comm, "send")?, send))
    });
    let counts = cut.as_ref().map(|(_, send)| send.parts.sizes()).map_err(Clone::clone);
    let is_on_device = cut.as_ref().is_ok_and(|(_, send)| send.buffer.on_device());
    let setup = AllToAllvSetup::agree(comm, key, &call, plan, counts, unit, is_on_device).await?;
    let (sends, send) = cut?;
    let from = Parts::packed(setup.coming.iter().copied());
    let data = Allocation::new(comm.device(), Space::Device, from.total().saturating_mul(unit));
    let schedule = data.as_ref().map_err(Clone::clone).and_then(|data| {
        plan.map_or(Ok(()), |plan| plan.check_parts(comm.rank(), End::Destination, from.iter()))?;
        let recv =
            Side { buffer: data.region().shaped(from.total(), unit), parts: from.clone().of_rows(), size: 1 };
        let pieces = SendRecv { send: sends, recv: recv.cut(comm, "receive")? };
        setup.bind(comm, key, &send, &recv, pieces)
    });
    comm.confirm(key, &call, schedule).await?.run_async(comm).await?;
    Ok(ReceivedBytes { data: data?, from: if of_rows { from.of_rows() } else { from }, plan: setup.plan })
}

impl<T: Element> Received<T> {
    pub(crate) fn of(ReceivedBytes { data, from, .. }: ReceivedBytes) -> Result<Self> {
        Ok(Self { data: DeviceBuffer::of(data)?, from })
    }
}

impl Comm {
    /// Sends a part of `send` to every rank, and receives a part of `recv` from every rank.
    ///
    /// The buffers may be in host or device memory. A part that is not as large as its receiver
    /// expects is the same error on all ranks; other parts may have arrived all the same.
    /// To repeat an exchange, [`prepare`](Self::prepare) it.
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
    ///
    /// The two buffers cannot overlap. [`all_to_allv_in_place`](Self::all_to_allv_in_place) is for that.
    ///
    /// ```compile_fail,E0502
    /// # let comm = rankweave::Comm::init(&Default::default())?;
    /// let mut data = vec![0u32; 2];
    /// comm.all_to_allv(&data, &[1, 1], &mut data, &[1, 1])?;
    /// # Ok::<(), rankweave::Error>(())
    /// ```
    pub fn all_to_allv<'a, T: Element>(
        &self,
        send: impl Into<View<'a, T>>,
        send_parts: impl Into<Parts>,
        recv: impl Into<ViewMut<'a, T>>,
        recv_parts: impl Into<Parts>,
    ) -> Result<()> {
        let sides = SendRecv {
            send: Side::of::<T>(send.into().region(), send_parts),
            recv: Side::of::<T>(recv.into().region(), recv_parts),
        };
        let signature = Signature::AllToAllv { unit: size_of::<T>() };
        call_blocking(
            self,
            CALL,
            |shm, key| exchange_directly(self, shm, key, signature, cut(self, None, &sides)),
            |key| progress::block_on(all_to_allv(self, key, None, sides.clone())),
        )
    }

    /// As [`all_to_allv`](Self::all_to_allv), along the way that an alltoall `plan` gives each pair's part.
    /// Every rank must hold the same plan. If that states sizes, the parts must be [those](Plan::parts).
    pub fn all_to_allv_with<'a, T: Element>(
        &self,
        plan: &Plan,
        send: impl Into<View<'a, T>>,
        send_parts: impl Into<Parts>,
        recv: impl Into<ViewMut<'a, T>>,
        recv_parts: impl Into<Parts>,
    ) -> Result<()> {
        let sides = SendRecv {
            send: Side::of::<T>(send.into().region(), send_parts),
            recv: Side::of::<T>(recv.into().region(), recv_parts),
        };
        progress::block_on(all_to_allv(self, self.next_key(), Some(plan), sides))
    }

    /// As [`all_to_allv`](Self::all_to_allv) within one buffer, where the parts to send and to
    /// receive may overlap in any way. It takes as much memory again as it sends.
    pub fn all_to_allv_in_place<'a, T: Element>(
        &self,
        data: impl Into<ViewMut<'a, T>>,
        send_parts: impl Into<Parts>,
        recv_parts: impl Into<Parts>,
    ) -> Result<()> {
        let data = data.into().region();
        let sides = SendRecv { send: Side::of::<T>(data, send_parts), recv: Side::of::<T>(data, recv_parts) };
        // The other ranks may be in `all_to_allv`.
        call_blocking(
            self,
            CALL,
            |shm, key| shm.decline(self.engine(), key),
            |key| progress::block_on(in_place(self, key, None, sides)),
        )
    }

    /// As [`all_to_allv_in_place`](Self::all_to_allv_in_place), by a plan as in
    /// [`all_to_allv_with`](Self::all_to_allv_with).
    pub fn all_to_allv_in_place_with<'a, T: Element>(
        &self,
        plan: &Plan,
        data: impl Into<ViewMut<'a, T>>,
        send_parts: impl Into<Parts>,
        recv_parts: impl Into<Parts>,
    ) -> Result<()> {
        let data = data.into().region();
        let sides = SendRecv { send: Side::of::<T>(data, send_parts), recv: Side::of::<T>(data, recv_parts) };
        progress::block_on(in_place(self, self.next_key(), Some(plan), sides))
    }

    /// As [`all_to_allv`](Self::all_to_allv) where the receivers do not know the sizes. What
    /// arrives is put in new device memory.
    pub fn all_to_allv_discover<'a, T: Element>(
        &self,
        send: impl Into<View<'a, T>>,
        parts: impl Into<Parts>,
    ) -> Result<Received<T>> {
        let send = Side::of::<T>(send.into().region(), parts);
        progress::block_on(deliver(self, self.next_key(), None, Ok(send))).and_then(Received::of)
    }

    /// The parts that this rank would receive, packed in order of rank, if each rank sent its `parts`.
    pub fn discover(&self, parts: impl Into<Parts>) -> Result<Parts> {
        let parts = parts.into();
        let counts = parts.check_ranks(self.size(), "send").map(|()| parts.sizes());
        let sent = counts.as_ref().map(|counts| (counts, Traffic::default())).map_err(Clone::clone);
        let (coming, _) = progress::block_on(announce(self, self.next_key(), "discover", sent))?;
        let arriving = Parts::packed(coming);
        Ok(if parts.counts_rows() { arriving.of_rows() } else { arriving })
    }
}
