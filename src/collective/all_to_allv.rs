//! all_to_allv: every rank sends a part of any size to every rank.

use super::Parts;
use super::pieces::{Pieces, announce, check_sizes, exchange};
use crate::comm::Comm;
use crate::device::{Allocation, Copies, DeviceBuffer, Region, Space, View, ViewMut};
use crate::element::Element;
use crate::error::Result;
use crate::transport::{Key, progress};

const CALL: &str = "all_to_allv";

/// What an exchange brought to a rank that did not know what was coming.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received<T: Element> {
    /// The parts, in order of rank.
    pub data: DeviceBuffer<T>,
    /// Which part came from each rank.
    pub from: Parts,
}

/// The pieces to send and to receive, of elements of `size` bytes.
pub(crate) fn cut<'a>(
    comm: &Comm,
    size: usize,
    send: (Region<'a>, &Parts),
    recv: (Region<'a>, &Parts),
) -> Result<[Pieces<'a>; 2]> {
    recv.1.check_apart()?;
    Ok([send.1.cut(send.0, size, comm.size(), "send")?, recv.1.cut(recv.0, size, comm.size(), "receive")?])
}

pub(crate) async fn all_to_allv(
    comm: &Comm,
    key: Key,
    size: usize,
    pieces: Result<[Pieces<'_>; 2]>,
) -> Result<()> {
    let [sends, receives] = check_sizes(comm, key, CALL, size, pieces).await?;
    exchange(comm, key, &sends, &receives).await
}

/// As [`all_to_allv`], where the pieces to send may overlap those to receive.
pub(crate) async fn in_place(
    comm: &Comm,
    key: Key,
    size: usize,
    pieces: Result<[Pieces<'_>; 2]>,
) -> Result<()> {
    let mut spare = None;
    let pieces = pieces.and_then(|[sends, receives]| {
        let (device, originals): (_, Vec<_>) =
            (comm.device(), sends.iter().map(|(_, piece)| *piece).collect());
        originals.iter().try_for_each(|piece| device.check_owns(*piece))?;
        let space = if originals.iter().any(Region::on_device) { Space::Device } else { Space::Host };
        let len = originals.iter().fold(0, |len: usize, piece| len.saturating_add(piece.len()));
        let (spare, mut copies) =
            (spare.insert(Allocation::new(device, space, len)?).region(), Copies::default());
        copies.pack(&originals, spare);
        device.stream()?.scope(|queue| queue.copies(&copies))?;
        let packed = Parts::packed(sends.iter().map(|(peer, piece)| (*peer, piece.len())));
        Ok([packed.cut(spare, 1, comm.size(), "send")?, receives])
    });
    all_to_allv(comm, key, size, pieces).await
}

/// Sends `parts` of memory whose elements have `size` bytes. Returns what arrives, in order of rank
/// and in new device memory, and its parts, which count rows if `parts` do.
pub(crate) async fn deliver(
    comm: &Comm,
    key: Key,
    size: usize,
    send: Result<(Region<'_>, &Parts)>,
) -> Result<(Allocation, Parts)> {
    let of_rows = send.as_ref().is_ok_and(|(_, parts)| parts.counts_rows());
    let unit = send.as_ref().map_or(0, |(data, _)| if of_rows { data.geometry()[1] } else { size });
    let call = format!("{CALL}(discovering {} of {unit} bytes)", if of_rows { "rows" } else { "elements" });
    let cut = send.and_then(|(data, parts)| {
        comm.device().check_owns(data)?;
        Ok((parts.cut(data, size, comm.size(), "send")?, parts))
    });
    let counts = cut.as_ref().map(|(_, parts)| parts.iter().map(|(peer, span)| (peer, span.len())).collect());
    let arriving = Parts::packed(announce(comm, key, &call, counts.map_err(Clone::clone)).await?);
    let room = Allocation::new(comm.device(), Space::Device, arriving.total().saturating_mul(unit));
    let room = comm.confirm(key, &call, room).await?;
    let receives = arriving.clone().of_rows().cut(
        room.region().shaped(arriving.total(), unit),
        1,
        comm.size(),
        "receive",
    )?;
    exchange(comm, key, &cut?.0, &receives).await?;
    Ok((room, if of_rows { arriving.of_rows() } else { arriving }))
}

impl<T: Element> Received<T> {
    pub(crate) fn of((data, from): (Allocation, Parts)) -> Self {
        Self { data: DeviceBuffer::of(data), from }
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
        let (meeting, size) = (self.meeting(CALL)?, size_of::<T>());
        let (key, send, recv) = (self.next_key(), send.into().region(), recv.into().region());
        let pieces = cut(self, size, (send, &send_parts.into()), (recv, &recv_parts.into()));
        let shown = pieces.as_ref().ok().map(|[sends, receives]| [&sends[..], &receives[..]]);
        if meeting.map_or(Ok(false), |meeting| meeting.exchange(self.engine(), key, size, shown))? {
            return Ok(());
        }
        progress::block_on(all_to_allv(self, key, size, pieces))
    }

    /// As [`all_to_allv`](Self::all_to_allv) within one buffer, where the parts to send and to
    /// receive may overlap in any way. It takes as much memory again as it sends.
    pub fn all_to_allv_in_place<'a, T: Element>(
        &self,
        data: impl Into<ViewMut<'a, T>>,
        send_parts: impl Into<Parts>,
        recv_parts: impl Into<Parts>,
    ) -> Result<()> {
        // The other ranks may be in `all_to_allv`, whose first call sets this up.
        self.meeting(CALL)?;
        let (data, size) = (data.into().region(), size_of::<T>());
        let pieces = cut(self, size, (data, &send_parts.into()), (data, &recv_parts.into()));
        progress::block_on(in_place(self, self.next_key(), size, pieces))
    }

    /// As [`all_to_allv`](Self::all_to_allv) where the receivers do not know the sizes. What
    /// arrives is put in new device memory.
    pub fn all_to_allv_discover<'a, T: Element>(
        &self,
        send: impl Into<View<'a, T>>,
        parts: impl Into<Parts>,
    ) -> Result<Received<T>> {
        let (send, parts) = (send.into().region(), parts.into());
        progress::block_on(deliver(self, self.next_key(), size_of::<T>(), Ok((send, &parts))))
            .map(Received::of)
    }

    /// The parts that this rank would receive, packed in order of rank, if each rank sent its `parts`.
    pub fn discover(&self, parts: impl Into<Parts>) -> Result<Parts> {
        let parts = parts.into();
        let counts = parts
            .check_ranks(self.size(), "send")
            .map(|()| parts.iter().map(|(peer, span)| (peer, span.len())).collect());
        let arriving =
            Parts::packed(progress::block_on(announce(self, self.next_key(), "discover", counts))?);
        Ok(if parts.counts_rows() { arriving.of_rows() } else { arriving })
    }
}
