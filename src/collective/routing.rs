//! all_to_allv by destination: each row names the rank that it goes to.

use rustc_hash::FxHashMap;

use super::Parts;
use super::all_to_allv::deliver_rows;
use crate::comm::Comm;
use crate::device::{Allocation, Device, DeviceBuffer, Gather, Region, Space, View};
use crate::element::Element;
use crate::error::{Result, counted, ensure};
use crate::transport::{Key, progress};

/// What [`Comm::route_rows`] brought to this rank.
#[derive(Debug)]
#[non_exhaustive]
pub struct Routed<T: Element> {
    /// The rows, in order of the rank that sent them, and then in the order they had there.
    pub rows: DeviceBuffer<T>,
    /// Which rows came from each rank.
    pub from: Parts,
}

/// Sorts rows by destination, stably. Returns the part for each rank, and the rows' order unless
/// they are in order already.
pub(super) fn sort(destinations: &[usize], ranks: usize) -> Result<(Parts, Option<Vec<u64>>)> {
    let mut counts = FxHashMap::<usize, usize>::default();
    for (row, &rank) in destinations.iter().enumerate() {
        ensure!(rank < ranks, "row {row} is for rank {rank}, but the ranks are 0 to {}", ranks - 1);
        *counts.entry(rank).or_default() += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_unstable();
    let parts = Parts::packed(counts).of_rows();
    if destinations.is_sorted() {
        return Ok((parts, None));
    }
    let mut next: FxHashMap<_, _> = parts.iter().map(|(rank, span)| (rank, span.start)).collect();
    let mut order = vec![0; destinations.len()];
    for (row, rank) in destinations.iter().enumerate() {
        let place = next.entry(*rank).or_default();
        order[*place] = row as u64;
        *place += 1;
    }
    Ok((parts, Some(order)))
}

/// `rows` in the given order, in new device memory.
fn reorder(device: &Device, rows: Region<'_>, order: &[u64]) -> Result<Allocation> {
    device.check_owns(rows)?;
    let [count, width, _] = rows.geometry();
    let (order, sorted) =
        (DeviceBuffer::from_slice(device, order)?, Allocation::new(device, Space::Device, rows.len())?);
    let uploaded =
        (!rows.on_device() && !device.is_cpu()).then(|| Allocation::copy_of(device, rows)).transpose()?;
    let from = uploaded.as_ref().map_or(rows, |copy| copy.region().shaped(count, width));
    let to = sorted.region().shaped(count, width);
    device.stream()?.scope(|queue| {
        queue.gather(&Gather { from, to, rows: Some(order.view().region()), cols: None, size: 1 })
    })?;
    Ok(sorted)
}

/// Sends each of `rows` to its destination. Returns what arrived, and the parts sent and received.
pub(crate) async fn route_rows(
    comm: &Comm,
    key: Key,
    rows: Region<'_>,
    destinations: &[usize],
) -> Result<(Allocation, [Parts; 2])> {
    let [count, width, _] = rows.geometry();
    let packed = (|| {
        ensure!(
            count == destinations.len(),
            "there are {} for {}",
            counted(destinations.len(), "destination"),
            counted(count, "row")
        );
        let (parts, order) = sort(destinations, comm.size())?;
        Ok((parts, order.map(|order| reorder(comm.device(), rows, &order)).transpose()?))
    })();
    let outgoing = packed.as_ref().map_err(Clone::clone).map(|(parts, sorted)| {
        (sorted.as_ref().map_or(rows, |sorted| sorted.region().shaped(count, width)), parts)
    });
    let (arrived, from) = deliver_rows(comm, key, outgoing).await?;
    Ok((arrived, [packed?.0, from]))
}

impl Comm {
    /// Sends each row of the view `rows` to the rank that `destinations` names for it. Every rank
    /// must call it, with rows of the same length. The rows are packed on the device.
    pub fn route_rows<'a, T: Element>(
        &self,
        rows: impl Into<View<'a, T>>,
        destinations: &[usize],
    ) -> Result<Routed<T>> {
        let routing = route_rows(self, self.next_key(), rows.into().region(), destinations);
        let (arrived, [_, from]) = progress::block_on(routing)?;
        Ok(Routed { rows: DeviceBuffer::of(arrived), from })
    }
}
