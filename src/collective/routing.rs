//! all_to_allv by destination: each row names the rank that it goes to.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::all_to_allv::{ReceivedBytes, deliver};
use super::all_to_allv_setup::Side;
use super::counted::{Numbers, SortedRows};
use super::parts::Parts;
use crate::comm::Comm;
use crate::device::{Allocation, Device, DeviceBuffer, Gather, View};
use crate::element::{Element, Index};
use crate::error::{Result, counted, ensure, error};
use crate::memory::{Geometry, Region, Space};
use crate::plan::Plan;
use crate::progress;
use crate::transport::Key;

/// What [`Comm::route_rows`] brought to this rank.
#[derive(Debug)]
#[non_exhaustive]
pub struct Routed<T: Element> {
    /// The rows, in order of the rank that sent them, and then in the order they had there.
    pub rows: DeviceBuffer<T>,
    /// Which rows came from each rank.
    pub from: Parts,
    /// The way back, for [`Comm::route_back`].
    pub trail: Trail,
}

/// How rows were routed, so that results can be sent back to where they came from.
#[derive(Clone, Debug)]
pub struct Trail {
    pub(crate) sent: Parts,
    pub(crate) received: Parts,
    sorting: Sorting,
}

/// How a rank's rows were sorted by destination.
#[derive(Clone)]
enum Sorting {
    /// They were in order already.
    None,
    /// The row in each place.
    OnHost(Vec<u64>),
    /// The place of each row, as `u64`. Nothing writes it.
    OnDevice(Arc<AssertUnwindSafe<Allocation>>),
}

impl fmt::Debug for Sorting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::OnHost(order) => order.fmt(f),
            Self::OnDevice(_) => f.write_str("OnDevice"),
        }
    }
}

/// A rank for each row.
#[derive(Clone, Copy)]
pub(crate) enum Destinations<'a> {
    OnHost(&'a [usize]),
    OnDevice(Numbers<'a>),
}

/// The untyped result of [`route_rows`].
pub(crate) struct RoutedBytes {
    pub rows: Allocation,
    pub trail: Trail,
    /// The plan that ran: the caller's, or the built-in one that was picked.
    pub plan: Plan,
}

impl<T: Element> Routed<T> {
    pub(crate) fn of(RoutedBytes { rows, trail, .. }: RoutedBytes) -> Result<Self> {
        Ok(Self { rows: DeviceBuffer::of(rows)?, from: trail.received.clone(), trail })
    }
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

fn upload(device: &Device, order: &[u64]) -> Result<Allocation> {
    Allocation::copy_of(device, Region::of(bytemuck::cast_slice(order)))
}

/// Copies `rows` to new device memory, in the order that a list of `u64` gives.
fn reorder(device: &Device, rows: Region<'_>, order: &Allocation) -> Result<Allocation> {
    device.check_owns(rows)?;
    let Geometry { rows: count, width, .. } = rows.geometry();
    let sorted = Allocation::new(device, Space::Device, rows.len())?;
    let uploaded =
        (!rows.on_device() && !device.is_cpu()).then(|| Allocation::copy_of(device, rows)).transpose()?;
    let from = uploaded.as_ref().map_or(rows, |copy| copy.region().shaped(count, width));
    let to = sorted.region().shaped(count, width);
    device.stream()?.scope(|queue| {
        queue.gather(&Gather {
            from,
            to,
            rows: Some(order.region()),
            cols: None,
            size: 1,
            is_transposing: false,
        })
    })?;
    Ok(sorted)
}

/// Sends each of `rows` to its destination.
pub(crate) async fn route_rows(
    comm: &Comm,
    key: Key,
    plan: Option<&Plan>,
    rows: Region<'_>,
    destinations: Destinations<'_>,
) -> Result<RoutedBytes> {
    let Geometry { rows: count, width, .. } = rows.geometry();
    let packed = (|| {
        let given = match destinations {
            Destinations::OnHost(ranks) => ranks.len(),
            Destinations::OnDevice(ranks) => ranks.len(),
        };
        ensure!(count == given, "there are {} for {}", counted(given, "destination"), counted(count, "row"));
        let (parts, order, sorting) = match destinations {
            Destinations::OnHost(ranks) => match sort(ranks, comm.size())? {
                (parts, Some(order)) => (parts, Some(upload(comm.device(), &order)?), Sorting::OnHost(order)),
                (parts, None) => (parts, None, Sorting::None),
            },
            Destinations::OnDevice(ranks) => {
                let SortedRows { counts, places, order } =
                    SortedRows::new(comm.device(), ranks, comm.size())?;
                let parts =
                    Parts::packed(counts.into_iter().enumerate().filter(|&(_, count)| count > 0)).of_rows();
                (parts, Some(order), Sorting::OnDevice(AssertUnwindSafe(places).into()))
            }
        };
        let sorted = order.as_ref().map(|order| reorder(comm.device(), rows, order)).transpose()?;
        Ok((parts, sorting, sorted))
    })();
    let outgoing = packed.as_ref().map_err(Clone::clone).map(|(parts, _, sorted)| {
        Side::of::<u8>(sorted.as_ref().map_or(rows, |sorted| sorted.region().shaped(count, width)), parts)
    });
    let ReceivedBytes { data, from, plan } = deliver(comm, key, plan, outgoing).await?;
    packed.map(|(sent, sorting, _)| RoutedBytes {
        rows: data,
        trail: Trail { sent, received: from, sorting },
        plan,
    })
}

/// Sends each of `rows` back along `trail`. Returns what arrived, in the order that was routed.
pub(crate) async fn route_back(comm: &Comm, key: Key, trail: &Trail, rows: Region<'_>) -> Result<Allocation> {
    let Geometry { rows: count, width, .. } = rows.geometry();
    let came = trail.received.total();
    let wrong = || error!(Invalid, "there are {} to send back, but {came} came", counted(count, "row"));
    let send = (count == came).then(|| Side::of::<u8>(rows, &trail.received)).ok_or_else(wrong);
    let ReceivedBytes { data: arrived, from, .. } = deliver(comm, key, None, send).await?;
    let unsorted = (|| {
        ensure!(from == trail.sent, "the ranks' trails are not from the same call");
        let unsort =
            |places| reorder(comm.device(), arrived.region().shaped(trail.sent.total(), width), places);
        match &trail.sorting {
            Sorting::None => Ok(arrived),
            Sorting::OnHost(order) => {
                let mut places = vec![0; order.len()];
                order.iter().enumerate().for_each(|(place, &row)| places[row as usize] = place as u64);
                unsort(&upload(comm.device(), &places)?)
            }
            Sorting::OnDevice(places) => {
                comm.device().check_owns(places.region()).and_then(|()| unsort(places))
            }
        }
    })();
    comm.confirm(key, "route_back", unsorted).await
}

impl Comm {
    /// Sends each row of the view `rows` to the rank that `destinations` names for it. Every rank
    /// must call it, with rows of the same length. The rows are packed on the device.
    pub fn route_rows<'a, T: Element>(
        &self,
        rows: impl Into<View<'a, T>>,
        destinations: &[usize],
    ) -> Result<Routed<T>> {
        let routing =
            route_rows(self, self.next_key(), None, rows.into().region(), Destinations::OnHost(destinations));
        progress::block_on(routing).and_then(Routed::of)
    }

    /// As [`route_rows`](Self::route_rows), with the destinations in device memory. They are sorted there, and only the
    /// counts come to the host.
    pub fn route_rows_on_device<'a, T: Element, I: Index>(
        &self,
        rows: impl Into<View<'a, T>>,
        destinations: impl Into<View<'a, I>>,
    ) -> Result<Routed<T>> {
        let destinations = Destinations::OnDevice(Numbers::of(destinations.into()));
        progress::block_on(route_rows(self, self.next_key(), None, rows.into().region(), destinations))
            .and_then(Routed::of)
    }

    /// Sends back one row, of any type and length, for each that [`route_rows`](Self::route_rows)
    /// brought. Returns a row for each that this rank routed, in their order. Every rank must call it.
    pub fn route_back<'a, T: Element>(
        &self,
        trail: &Trail,
        rows: impl Into<View<'a, T>>,
    ) -> Result<DeviceBuffer<T>> {
        progress::block_on(route_back(self, self.next_key(), trail, rows.into().region()))
            .and_then(DeviceBuffer::of)
    }
}
