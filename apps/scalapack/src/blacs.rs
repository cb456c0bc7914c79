//! A BLACS context: its grid, and the collective calls of its MPI communicator.
//!
//! Like ScaLAPACK, and unlike Rankweave's own calls, these wait for a late rank for any length of time.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use rankweave::mpi::ffi;

use crate::symbols::find;

type GridInfo = unsafe extern "C" fn(&c_int, &mut c_int, &mut c_int, &mut c_int, &mut c_int);
type Get = unsafe extern "C" fn(&c_int, &c_int, &mut c_int);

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

/// A process grid, as one of its ranks sees it.
#[derive(Clone, Copy)]
pub struct Place {
    /// The process rows and columns.
    pub grid: [usize; 2],
    pub at: [usize; 2],
}

impl Place {
    /// `None` unless this rank is in a grid of that number.
    pub fn in_context(number: c_int) -> Option<Self> {
        let ((grid_info, _), mut info) = ((*BLACS)?, [-1; 4]);
        let [p, q, row, col] = &mut info;
        // SAFETY: it answers -1 for a number that is no context.
        unsafe { grid_info(&number, p, q, row, col) };
        let [p, q, row, col] = info.map(|value| usize::try_from(value).ok());
        Some(Self { grid: [p?, q?], at: [row?, col?] })
    }

    pub fn ranks(self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// Its number when the grid is counted row by row.
    pub fn rank(self) -> usize {
        self.at[0] * self.grid[1] + self.at[1]
    }
}

pub struct Context {
    pub number: c_int,
    pub place: Place,
    /// It lives as long as the context.
    pub mpi: ffi::MPI_Comm,
}

impl Context {
    /// `None` unless this rank is in a grid of that number, under the MPI that this library was built for.
    pub fn find(number: c_int) -> Option<Self> {
        let (place, (_, get)) =
            (Place::in_context(number)?, (*BLACS).filter(|_| crate::other_mpi::is_own_running())?);
        let (mut handle, mut size) = (0, 0);
        // SAFETY: the context exists.
        let mpi = unsafe {
            get(&number, &COMMUNICATOR, &mut handle);
            let mpi = ffi::RSMPI_Comm_f2c(handle);
            ffi::MPI_Comm_size(mpi, &mut size);
            mpi
        };
        (size as usize == place.ranks()).then_some(Self { number, place, mpi })
    }

    /// Whether all ranks say yes. Every rank must call it.
    pub fn all(&self, own: bool) -> bool {
        let (own, mut all) = (i32::from(own), 0i32);
        // SAFETY: each buffer has one number.
        unsafe {
            ffi::MPI_Allreduce(
                (&raw const own).cast(),
                (&raw mut all).cast(),
                1,
                ffi::RSMPI_INT32_T,
                ffi::RSMPI_MIN,
                self.mpi,
            )
        };
        all != 0
    }

    /// The numbers of each rank, row by row through the grid. Every rank must call it, with as many.
    pub fn gather(&self, own: &[c_int]) -> Vec<Vec<c_int>> {
        let sent = [&[self.place.rank() as c_int], own].concat();
        let (mut all, count) = (vec![0; sent.len() * self.place.ranks()], sent.len() as c_int);
        // SAFETY: `all` has room for as many numbers from each rank.
        unsafe {
            let int = ffi::RSMPI_INT32_T;
            ffi::MPI_Allgather(
                sent.as_ptr().cast(),
                count,
                int,
                all.as_mut_ptr().cast(),
                count,
                int,
                self.mpi,
            )
        };
        let mut lists = Vec::from_iter(all.chunks(sent.len()));
        lists.sort_unstable_by_key(|list| list[0]);
        lists.into_iter().map(|list| list[1..].to_vec()).collect()
    }
}
