//! all_to_allv whose receivers do not know the counts: discovering them, and routing rows by destination.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;
use weave::{DeviceBuffer, Element, Group, Parts, Pending, Received, Result, Routed, Trail, View};

use crate::arguments::{Later, LaterCounts, area, natural, naturals, rank};
use crate::boundary::exported;
use crate::buffers;
use crate::call::{Call, Checked, Data, Division, Len, collective};
use crate::context::Context;
use crate::data::Rows;
use crate::elements::{Kind, with_type};
use crate::handles::Handles;
use crate::header::{rankweave_context, rankweave_trail};

static TRAILS: Mutex<Handles<Arc<WayBack>>> =
    Mutex::new(Handles::new("the trail is null, or has been destroyed"));

/// What a trail's handle stands for.
struct WayBack {
    trail: Trail,
    rows_sent: usize,
    rows_arrived: usize,
}

/// The outputs for a new buffer and its parts.
struct Arrival {
    buffer: Later<*mut c_void>,
    counts: LaterCounts,
}

impl Arrival {
    fn set<T: Element>(&self, context: &Context, data: DeviceBuffer<T>, from: &Parts) -> Result<()> {
        self.buffer.set(buffers::adopt(context, data)?);
        self.counts.set(from);
        Ok(())
    }
}

/// Makes a call that has a result. `block` and `record` are its two forms, and `deliver` hands the result to the
/// program.
fn make<R: 'static>(
    call: &mut Call<'_>,
    record: impl FnOnce(&mut Group<'static>) -> Pending<R>,
    block: impl FnOnce() -> Result<R>,
    deliver: impl Fn(&Context, R) -> Result<()> + 'static,
) -> Result<()> {
    let Some(recording) = &mut call.recording else { return deliver(call.context, block()?) };
    let pending = record(&mut recording.group);
    recording.on_end(pending, deliver);
    Ok(())
}

unsafe fn discover<T: Element>(
    call: &mut Call<'_>,
    send: Data,
    division: Division<'_>,
    arrival: Arrival,
) -> Checked {
    let comm = call.comm();
    // The receivers count as the senders do, so this takes no rows with gaps.
    // SAFETY: passed on to the caller.
    let send = unsafe {
        call.rows::<T>(send, Len::AtLeast(division.end()), |_| false)?.view(call.context, send.name)
    }?;
    Ok(make(
        call,
        |group| group.all_to_allv_discover(comm, send, division.parts()),
        || comm.all_to_allv_discover(send, division.parts()),
        move |context, Received { data, from, .. }| arrival.set(context, data, &from),
    ))
}

enum Destinations {
    OnHost(Vec<usize>),
    OnDevice(View<'static, c_int>),
}

impl Destinations {
    unsafe fn read(call: &mut Call<'_>, start: *const c_int, rows: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let view = unsafe { Rows::<c_int>::line(start.cast(), rows).view(call.context, "destinations") }?;
        let Some(list) = view.into_slice() else {
            call.recording.iter_mut().for_each(|recording| recording.keep_buffer_at(start.addr()));
            return Ok(Self::OnDevice(view));
        };
        list.iter()
            .map(|&to| rank("destinations", to, call.context.ranks))
            .collect::<Result<_>>()
            .map(Self::OnHost)
    }

    fn len(&self) -> usize {
        match self {
            Self::OnHost(list) => list.len(),
            Self::OnDevice(view) => view.len(),
        }
    }
}

unsafe fn route_rows<T: Element>(
    call: &mut Call<'_>,
    send: Data,
    width: usize,
    destinations: Destinations,
    arrival: Arrival,
    way_back: Option<Later<rankweave_trail>>,
) -> Checked {
    let (comm, rows_sent) = (call.comm(), destinations.len());
    // SAFETY, for both: passed on to the caller.
    let rows = unsafe { call.rows::<T>(send, Len::Exactly(area(rows_sent, width)?), |row| row == width) }?;
    let rows = unsafe { rows.reshaped(rows_sent, width).view(call.context, send.name) }?;
    Ok(make(
        call,
        |group| match &destinations {
            Destinations::OnHost(list) => group.route_rows(comm, rows, list.clone()),
            Destinations::OnDevice(view) => group.route_rows_on_device(comm, rows, *view),
        },
        || match &destinations {
            Destinations::OnHost(list) => comm.route_rows(rows, list),
            Destinations::OnDevice(view) => comm.route_rows_on_device(rows, *view),
        },
        move |context, Routed { rows, from, trail, .. }| {
            arrival.set(context, rows, &from)?;
            if let Some(way_back) = &way_back {
                way_back.set(TRAILS.lock().insert(Arc::new(WayBack {
                    trail,
                    rows_sent,
                    rows_arrived: from.total(),
                }))?);
            }
            Ok(())
        },
    ))
}

unsafe fn route_back<T: Element>(
    call: &mut Call<'_>,
    way_back: Arc<WayBack>,
    send: Data,
    width: usize,
    recv: Data,
) -> Checked {
    let (comm, context) = (call.comm(), call.context);
    let WayBack { rows_sent, rows_arrived, .. } = *way_back;
    // SAFETY, for all four: passed on to the caller.
    let answers =
        unsafe { call.rows::<T>(send, Len::Exactly(area(rows_arrived, width)?), |row| row == width) }?;
    let answers = unsafe { answers.reshaped(rows_arrived, width).view(context, send.name) }?;
    let target = unsafe { call.rows::<T>(recv, Len::Exactly(area(rows_sent, width)?), |_| true) }?;
    unsafe { target.view_mut(context, recv.name) }?;
    // SAFETY: `deliver` keeps the trail, and lasts longer than the operation.
    let trail: &'static Trail = unsafe { &*std::ptr::from_ref(&way_back.trail) };
    let deliver = move |context: &Context, returned: DeviceBuffer<T>| {
        let _kept = &way_back;
        // SAFETY: the header has the memory last until the call, or its group, has ended.
        let target = unsafe { target.view_mut(context, recv.name) }?;
        context.comm.device().stream()?.scope(|queue| queue.copy(&returned, target))
    };
    Ok(make(
        call,
        |group| group.route_back(comm, trail, answers),
        || comm.route_back(trail, answers),
        deliver,
    ))
}

exported! {
    fn rankweave_discover(context: rankweave_context, send_counts: *const i64, recv_counts: *mut i64) {
        let context = Context::of(context)?;
        let (counts, discovered) = context.check(|| {
            let counts = naturals("send_counts", send_counts, context.ranks)?;
            Ok((counts, LaterCounts::new("recv_counts", recv_counts, context.ranks)?))
        })?;
        discovered.set(&context.comm.discover(counts)?);
        Ok(())
    }

    fn rankweave_trail_destroy(trail: rankweave_trail) {
        TRAILS.lock().remove(trail).map(drop)
    }
}

collective! {
    fn rankweave_all_to_allv_discover, rankweave_group_all_to_allv_discover(
        call, kind: c_int, send: *const c_void, send_counts: *const i64, send_offsets: *const i64,
        arrived: *mut *mut c_void, recv_counts: *mut i64,
    ) {
        let (ranks, kind) = (call.context.ranks, Kind::of(kind));
        let arrival = Arrival {
            buffer: Later::new("arrived", arrived, null_mut())?,
            counts: LaterCounts::new("recv_counts", recv_counts, ranks)?,
        };
        let division = Division::read(ranks, ("send_counts", send_counts), ("send_offsets", send_offsets))?;
        let send = Data::input("send", kind, send);
        with_type!(moved kind.element, T => discover::<T>(call, send, division, arrival))
    }

    fn rankweave_route_rows, rankweave_group_route_rows(
        call, kind: c_int, send: *const c_void, rows: i64, width: i64, destinations: *const c_int,
        arrived: *mut *mut c_void, recv_rows: *mut i64, trail: *mut rankweave_trail,
    ) {
        let (ranks, kind) = (call.context.ranks, Kind::of(kind));
        let arrival = Arrival {
            buffer: Later::new("arrived", arrived, null_mut())?,
            counts: LaterCounts::new("recv_rows", recv_rows, ranks)?,
        };
        let trail = (!trail.is_null()).then(|| Later::new("trail", trail, null_mut())).transpose()?;
        let destinations = Destinations::read(call, destinations, natural("rows", rows)?)?;
        let (send, width) = (Data::input("send", kind, send), natural("width", width)?);
        with_type!(moved kind.element, T => route_rows::<T>(call, send, width, destinations, arrival, trail))
    }

    fn rankweave_route_back, rankweave_group_route_back(
        call, trail: rankweave_trail, kind: c_int, send: *const c_void, width: i64, recv: *mut c_void,
    ) {
        let (way_back, kind, width) = (TRAILS.lock().get(trail)?.clone(), Kind::of(kind), natural("width", width)?);
        let (send, recv) = (Data::input("send", kind, send), Data::output("recv", kind, recv));
        with_type!(moved kind.element, T => route_back::<T>(call, way_back, send, width, recv))
    }
}
