//! From a BLACS context to a Rankweave communicator.
//!
//! There is one for each list of ranks that has made a grid, and it is never dropped: that would wait for the other ranks,
//! and `blacs_gridexit` does not. A context's own MPI communicator points to it by an attribute, so a later context with
//! the same number looks again.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};

use rankweave::mpi::ffi;
use rankweave::{Comm, Error, ErrorKind, Options};

use crate::symbols::find;
use crate::{fail, say};

type GridInfo = unsafe extern "C" fn(&c_int, &mut c_int, &mut c_int, &mut c_int, &mut c_int);
type Get = unsafe extern "C" fn(&c_int, &c_int, &mut c_int);
/// `None` if Rankweave could not start on that grid.
type Kept = Option<Comm>;

/// What `blacs_get` takes to give the Fortran handle of a context's communicator.
const COMMUNICATOR: c_int = 10;

/// They are looked up, not linked, so that this can be preloaded into a launcher too.
static BLACS: LazyLock<Option<(GridInfo, Get)>> = LazyLock::new(|| {
    // SAFETY: the types are those of the BLACS' Fortran interface.
    unsafe {
        Some((
            std::mem::transmute::<*mut c_void, GridInfo>(find(c"blacs_gridinfo_")?),
            std::mem::transmute::<*mut c_void, Get>(find(c"blacs_get_")?),
        ))
    }
});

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
    unsafe extern "C" fn release(_: ffi::MPI_Comm, _: c_int, kept: *mut c_void, _: *mut c_void) -> c_int {
        // SAFETY: `comm_if_all` set the attribute to what lives for ever.
        let comm = unsafe { &*kept.cast::<Kept>() };
        comm.iter().flat_map(|comm| comm.devices().iter()).for_each(|device| device.free_idle_memory());
        0
    }
    let mut key = 0;
    // SAFETY: MPI is running.
    unsafe { ffi::MPI_Comm_create_keyval(Some(never_copy), Some(release), &mut key, std::ptr::null_mut()) };
    key
});

pub struct Context {
    pub number: c_int,
    /// The process rows and columns, and this rank's place among them.
    pub grid: [usize; 2],
    pub at: [usize; 2],
    mpi: ffi::MPI_Comm,
}

impl Context {
    /// `None` unless this rank is in a grid of that number.
    pub fn find(number: c_int) -> Option<Self> {
        let ((grid_info, get), mut info, mut handle, mut size) = ((*BLACS)?, [-1; 4], 0, 0);
        let [p, q, row, col] = &mut info;
        // SAFETY: it answers -1 for a number that is no context.
        unsafe { grid_info(&number, p, q, row, col) };
        let [p, q, row, col] = info.map(|value| usize::try_from(value).ok());
        let (grid, at) = ([p?, q?], [row?, col?]);
        // SAFETY: the context exists.
        let mpi = unsafe {
            get(&number, &COMMUNICATOR, &mut handle);
            let mpi = ffi::RSMPI_Comm_f2c(handle);
            ffi::MPI_Comm_size(mpi, &mut size);
            mpi
        };
        (size as usize == grid[0] * grid[1]).then_some(Self { number, grid, at, mpi })
    }

    /// The communicator, numbered row by row, if all ranks agree and Rankweave can start. Every rank must call it.
    ///
    /// Like ScaLAPACK, and unlike Rankweave's own calls, it waits for a late rank for any length of time.
    pub fn comm_if_all(&self, agrees: bool) -> Option<&Comm> {
        let (own, mut all, mut kept, mut is_there) =
            (i32::from(agrees), 0i32, std::ptr::null_mut::<Kept>(), 0);
        // SAFETY: the communicator lives as long as the context, and what the attribute points to for ever.
        unsafe {
            ffi::MPI_Allreduce(
                (&raw const own).cast(),
                (&raw mut all).cast(),
                1,
                ffi::RSMPI_INT32_T,
                ffi::RSMPI_MIN,
                self.mpi,
            );
            if all == 0 {
                return None;
            }
            ffi::MPI_Comm_get_attr(self.mpi, *KEY, (&raw mut kept).cast(), &mut is_there);
            if is_there == 0 {
                kept = std::ptr::from_ref(self.kept()).cast_mut();
                ffi::MPI_Comm_set_attr(self.mpi, *KEY, kept.cast());
            }
            (*kept).as_ref()
        }
    }

    /// All of the grid's ranks have met before in this order, or none has.
    fn kept(&self) -> &'static Kept {
        static ALL: Mutex<BTreeMap<Vec<[i32; 2]>, &'static Kept>> = Mutex::new(BTreeMap::new());
        let (mut own, mut ranks) = ([self.place(), 0], vec![[0; 2]; self.grid[0] * self.grid[1]]);
        // SAFETY: there are two numbers for each rank.
        unsafe {
            ffi::MPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut own[1]);
            ffi::MPI_Allgather(
                own.as_ptr().cast(),
                2,
                ffi::RSMPI_INT32_T,
                ranks.as_mut_ptr().cast(),
                2,
                ffi::RSMPI_INT32_T,
                self.mpi,
            );
        }
        ranks.sort_unstable();
        ALL.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(ranks)
            .or_insert_with(|| Box::leak(self.start().into()))
    }

    fn place(&self) -> c_int {
        (self.at[0] * self.grid[1] + self.at[1]) as c_int
    }

    fn start(&self) -> Kept {
        let options = std::env::var("RANKWEAVE_RUNTIME").unwrap_or_default().parse::<Options>();
        // SAFETY: the communicators are live, and Rankweave works on duplicates.
        let started = unsafe {
            let mut by_rows = ffi::RSMPI_COMM_NULL;
            ffi::MPI_Comm_split(self.mpi, 0, self.place(), &mut by_rows);
            let started =
                Comm::agree_raw(by_rows, options).and_then(|options| Comm::adopt_raw(by_rows, &options));
            ffi::MPI_Comm_free(&mut by_rows);
            started
        };
        match started {
            Ok(comm) => Some(comm),
            Err(why) if !why.is_agreed() => fail(format_args!("cannot start: {why}")),
            Err(why) if matches!(why.kind(), ErrorKind::Invalid | ErrorKind::Unavailable) => {
                // The first rank speaks for all.
                std::thread::sleep(std::time::Duration::from_secs(if self.at == [0; 2] { 0 } else { 5 }));
                fail(format_args!("RANKWEAVE_RUNTIME: {why}"))
            }
            Err(why) => self.warn(why),
        }
    }

    /// Says, once, why a call is left to ScaLAPACK that could have gained.
    pub fn warn<T>(&self, why: Error) -> Option<T> {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if self.at == [0; 2] && !HAS_WARNED.swap(true, Ordering::Relaxed) {
            say(format_args!("p?gemm is left to ScaLAPACK: {why}"));
        }
        None
    }
}
