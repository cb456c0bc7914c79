//! Barriers, broadcasts, reductions and gathers.

use std::ffi::{c_int, c_void};

use weave::{Element, Parts, Reducible, Reduction};

use crate::arguments::{area, natural, rank};
use crate::call::{Call, Checked, Data, Division, Len, collective, recorded};
use crate::elements::{self, Kind, with_type};

/// Without a `root` it is an all_reduce.
#[inline(always)]
unsafe fn reduce<T: Reducible>(
    call: &mut Call<'_>,
    root: Option<usize>,
    reduction: Reduction,
    data: Data,
    count: usize,
) -> Checked {
    let comm = call.comm();
    // SAFETY, for all three: passed on to the caller.
    if unsafe { data.has_gaps::<T>() }? {
        return unsafe { reduce_section::<T>(call, root, reduction, data, count) };
    }
    let data =
        unsafe { call.rows::<T>(data, Len::Exactly(count), |_| false)?.view_mut(call.context, data.name) }?;
    Ok(match (call.group(), root) {
        (None, None) => comm.all_reduce(data, reduction),
        (None, Some(root)) => comm.reduce(root, data, reduction),
        (Some(group), None) => recorded(group.all_reduce(comm, data, reduction)),
        (Some(group), Some(root)) => recorded(group.reduce(comm, root, data, reduction)),
    })
}

#[inline(never)]
unsafe fn reduce_section<T: Reducible>(
    call: &mut Call<'_>,
    root: Option<usize>,
    reduction: Reduction,
    data: Data,
    count: usize,
) -> Checked {
    // SAFETY: passed on to the caller.
    let (comm, data) = (call.comm(), unsafe { call.array::<T>(data, count) }?);
    Ok(match (call.group(), root) {
        (None, None) => comm.all_reduce_array(data, reduction),
        (None, Some(root)) => comm.reduce_array(root, data, reduction),
        (Some(group), None) => recorded(group.all_reduce_array(comm, data, reduction)),
        (Some(group), Some(root)) => recorded(group.reduce_array(comm, root, data, reduction)),
    })
}

unsafe fn broadcast<T: Element>(call: &mut Call<'_>, root: usize, data: Data, count: usize) -> Checked {
    let comm = call.comm();
    // SAFETY: passed on to the caller.
    let data =
        unsafe { call.rows::<T>(data, Len::Exactly(count), |_| true)?.view_mut(call.context, data.name) }?;
    Ok(match call.group() {
        None => comm.broadcast(root, data),
        Some(group) => recorded(group.broadcast(comm, root, data)),
    })
}

unsafe fn reduce_scatter<T: Reducible>(
    call: &mut Call<'_>,
    reduction: Reduction,
    send: Data,
    division: Division<'_>,
    recv: Data,
) -> Checked {
    let comm = call.comm();
    // The ranks of a blocking call must all count in rows, or none of them.
    let is_recorded = call.recording.is_some();
    let takes_gaps = |width| is_recorded && division.is_of_rows(width);
    // SAFETY, for all three: passed on to the caller.
    let send = unsafe { call.rows::<T>(send, Len::AtLeast(division.end()), takes_gaps) }?;
    let recv = unsafe { call.rows::<T>(recv, Len::Exactly(division.counts[comm.rank()]), |_| true) }?;
    let (parts, (send, recv)) = (division.parts_of(send), unsafe { call.apart(send, recv, "") }?);
    Ok(match call.group() {
        None => comm.reduce_scatter(send, parts, recv, reduction),
        Some(group) => recorded(group.reduce_scatter(comm, send, parts, recv, reduction)),
    })
}

unsafe fn all_gather<T: Element>(call: &mut Call<'_>, send: Data, count: usize, recv: Data) -> Checked {
    let (comm, ranks) = (call.comm(), call.context.ranks);
    // Only all_gatherv takes gaps. In a group it matches an all_gather of other ranks, but not in a blocking call.
    let is_recorded = call.recording.is_some();
    let takes_gaps = |width| is_recorded && count > 0 && count.is_multiple_of(width);
    // SAFETY, for all three: passed on to the caller.
    let send = unsafe { call.rows::<T>(send, Len::Exactly(count), |_| true) }?;
    let into = unsafe { call.rows::<T>(recv, Len::AtLeast(area(ranks, count)?), takes_gaps) }?;
    let (send, recv) = unsafe { call.apart(send, into, "") }?;
    Ok(match call.group() {
        None => comm.all_gather(send, recv),
        Some(group) if into.has_gaps() => recorded(group.all_gatherv(
            comm,
            send,
            recv,
            Parts::counts(&vec![count / into.width; ranks]).of_rows(),
        )),
        Some(group) => recorded(group.all_gather(comm, send, recv)),
    })
}

unsafe fn all_gatherv<T: Element>(
    call: &mut Call<'_>,
    send: Data,
    count: usize,
    recv: Data,
    division: Division<'_>,
) -> Checked {
    let comm = call.comm();
    // SAFETY, for all three: passed on to the caller.
    let send = unsafe { call.rows::<T>(send, Len::Exactly(count), |_| true) }?;
    let recv =
        unsafe { call.rows::<T>(recv, Len::AtLeast(division.end()), |width| division.is_of_rows(width)) }?;
    let (parts, (send, recv)) = (division.parts_of(recv), unsafe { call.apart(send, recv, "") }?);
    Ok(match call.group() {
        None => comm.all_gatherv(send, recv, parts),
        Some(group) => recorded(group.all_gatherv(comm, send, recv, parts)),
    })
}

collective! {
    fn rankweave_barrier, rankweave_group_barrier(call) {
        let comm = call.comm();
        Ok(match call.group() {
            None => comm.barrier(),
            Some(group) => recorded(group.barrier(comm)),
        })
    }

    fn rankweave_broadcast, rankweave_group_broadcast(call, root: c_int, kind: c_int, data: *mut c_void, count: i64) {
        let (root, kind, count) = (rank("root", root, call.context.ranks)?, Kind::of(kind), natural("count", count)?);
        with_type!(moved kind.element, T => broadcast::<T>(call, root, Data::output("data", kind, data), count))
    }

    fn rankweave_all_reduce, rankweave_group_all_reduce(
        call, reduction: c_int, kind: c_int, data: *mut c_void, count: i64,
    ) {
        let (reduction, kind, count) = (elements::reduction(reduction)?, Kind::of(kind), natural("count", count)?);
        let data = Data::output("data", kind, data);
        with_type!(reduced kind.element, T => reduce::<T>(call, None, reduction, data, count))
    }

    fn rankweave_reduce, rankweave_group_reduce(
        call, root: c_int, reduction: c_int, kind: c_int, data: *mut c_void, count: i64,
    ) {
        let root = rank("root", root, call.context.ranks)?;
        let (reduction, kind, count) = (elements::reduction(reduction)?, Kind::of(kind), natural("count", count)?);
        let data = Data::output("data", kind, data);
        with_type!(reduced kind.element, T => reduce::<T>(call, Some(root), reduction, data, count))
    }

    fn rankweave_reduce_scatter, rankweave_group_reduce_scatter(
        call, reduction: c_int, kind: c_int, send: *const c_void, counts: *const i64, recv: *mut c_void,
    ) {
        let (reduction, kind) = (elements::reduction(reduction)?, Kind::of(kind));
        let division = Division::read(call.context.ranks, ("counts", counts), ("", std::ptr::null()))?;
        let (send, recv) = (Data::input("send", kind, send), Data::output("recv", kind, recv));
        with_type!(reduced kind.element, T => reduce_scatter::<T>(call, reduction, send, division, recv))
    }

    fn rankweave_all_gather, rankweave_group_all_gather(
        call, kind: c_int, send: *const c_void, count: i64, recv: *mut c_void,
    ) {
        let (kind, count) = (Kind::of(kind), natural("count", count)?);
        let (send, recv) = (Data::input("send", kind, send), Data::output("recv", kind, recv));
        with_type!(moved kind.element, T => all_gather::<T>(call, send, count, recv))
    }

    fn rankweave_all_gatherv, rankweave_group_all_gatherv(
        call, kind: c_int, send: *const c_void, count: i64,
        recv: *mut c_void, recv_counts: *const i64, recv_offsets: *const i64,
    ) {
        let (kind, count) = (Kind::of(kind), natural("count", count)?);
        let division =
            Division::read(call.context.ranks, ("recv_counts", recv_counts), ("recv_offsets", recv_offsets))?;
        let (send, recv) = (Data::input("send", kind, send), Data::output("recv", kind, recv));
        with_type!(moved kind.element, T => all_gatherv::<T>(call, send, count, recv, division))
    }
}
