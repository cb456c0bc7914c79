//! From a BLACS context to a Rankweave communicator, of which each rank keeps only a few.
//!
//! A communicator serves all grids with the same list of ranks. Closing one waits for all its ranks, which `blacs_gridexit` must
//! not do. So it is closed only to make room, during a call that all its ranks are in. If that makes none, the call's own
//! communicator lasts only for the call. Either way, all ranks of a list keep its communicator, or none does.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use rankweave::mpi::ffi;
use rankweave::{Backend, Comm, Error, ErrorKind};

use crate::blacs::Context;
use crate::model::{Setting, Work};
use crate::report::{fail, say};

const MOST_KEPT: usize = 4;

/// The ranks in `MPI_COMM_WORLD` of a grid, row by row.
type Members = Vec<c_int>;

/// `None` stands for a list on which Rankweave could not start.
fn kept() -> MutexGuard<'static, BTreeMap<Members, Option<Comm>>> {
    static KEPT: Mutex<BTreeMap<Members, Option<Comm>>> = Mutex::new(BTreeMap::new());
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The key of an attribute of a context's MPI communicator, which holds its [`Members`]. A later context with the same number has
/// none, and so looks again.
static KEY: LazyLock<c_int> = LazyLock::new(|| {
    unsafe extern "C" fn never_copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a variable.
        unsafe { *is_copied = 0 };
        0
    }
    unsafe extern "C" fn release(_: ffi::MPI_Comm, _: c_int, members: *mut c_void, _: *mut c_void) -> c_int {
        // SAFETY: `members_of` has boxed it, and MPI calls this once.
        let members = unsafe { Box::from_raw(members.cast::<Members>()) };
        if let Some(Some(comm)) = kept().get(&*members) {
            comm.devices().iter().for_each(|device| device.free_idle_memory());
        }
        0
    }
    let mut key = 0;
    // SAFETY: MPI is running.
    unsafe { ffi::MPI_Comm_create_keyval(Some(never_copy), Some(release), &mut key, std::ptr::null_mut()) };
    key
});

/// The first time for a context, every rank must call it.
fn members_of(context: &Context) -> &Members {
    let (mut members, mut is_there, mut own) = (std::ptr::null_mut::<Members>(), 0, 0);
    // SAFETY: the attribute lives as long as the context.
    unsafe {
        ffi::MPI_Comm_get_attr(context.mpi, *KEY, (&raw mut members).cast(), &mut is_there);
        if is_there == 0 {
            ffi::MPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut own);
            members = Box::into_raw(context.gather(&[own]).concat().into());
            ffi::MPI_Comm_set_attr(context.mpi, *KEY, members.cast());
        }
        &*members
    }
}

fn setting(context: &Context, comm: &Comm) -> Setting {
    let threads = comm.topology().ranks()[0].threads;
    Setting { ranks: context.place.ranks(), has_gpu: comm.topology().backend() != Backend::Cpu, threads }
}

/// The communicator of a context, numbered row by row, if the call is worth handling and all ranks find that `is_sound`. Every
/// rank must call it.
pub fn comm_for(context: &Context, work: &Work, is_sound: impl FnOnce() -> bool) -> Option<Comm> {
    let members = members_of(context);
    let known = kept().get(members).cloned();
    let comm = match known {
        Some(comm) => comm?,
        None => start_and_keep(context, members, work)?,
    };
    (work.is_wanted(&setting(context, &comm)) && context.all(is_sound())).then_some(comm)
}

fn start_and_keep(context: &Context, members: &Members, work: &Work) -> Option<Comm> {
    let has_room = || context.all(kept().len() < MOST_KEPT);
    let is_kept = has_room() || {
        // All ranks close them in the order of the table.
        let within = Vec::from_iter(
            kept().keys().filter(|list| list.iter().all(|rank| members.contains(rank))).cloned(),
        );
        for list in within {
            let closing = kept().remove(&list);
            drop(closing);
        }
        has_room()
    };
    if !is_kept && !work.is_worth_a_communicator(members.len()) {
        return None;
    }
    let comm = start(context);
    if is_kept {
        kept().insert(members.clone(), comm.clone());
    }
    comm
}

fn start(context: &Context) -> Option<Comm> {
    // SAFETY: the communicators are live, and Rankweave works on duplicates.
    let started = unsafe {
        let mut by_rows = ffi::RSMPI_COMM_NULL;
        ffi::MPI_Comm_split(context.mpi, 0, context.place.rank() as c_int, &mut by_rows);
        let started = Comm::agree_raw(by_rows, crate::settings::runtime())
            .and_then(|options| Comm::adopt_raw(by_rows, &options));
        ffi::MPI_Comm_free(&mut by_rows);
        started
    };
    match started {
        Ok(comm) => Some(comm),
        Err(why) if !why.is_agreed() => fail(format_args!("cannot start: {why}")),
        Err(why) if matches!(why.kind(), ErrorKind::Invalid | ErrorKind::Unavailable) => {
            // The first rank speaks for all.
            std::thread::sleep(std::time::Duration::from_secs(if context.place.rank() == 0 { 0 } else { 5 }));
            fail(format_args!("RANKWEAVE_RUNTIME: {why}"))
        }
        Err(why) => warn(context, why),
    }
}

/// Says, once, why a call is left to ScaLAPACK that could have gained.
pub fn warn<T>(context: &Context, why: Error) -> Option<T> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if context.place.rank() == 0 && !HAS_WARNED.swap(true, Ordering::Relaxed) {
        say(format_args!("a call is left to ScaLAPACK: {why}"));
    }
    None
}
