//! Large contiguous datasets whose elements are stored as in memory. They are read and written without HDF5, which lets
//! only one thread in at a time.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::selection::LEAST_RUN;
use crate::array::Tile;
use crate::device::Staging;
use crate::error::{Error, Result};
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{Layout, LocalIndex, LocalRange};
use crate::memory::slabs;
use crate::progress;

/// More threads than this do not read the page cache any faster.
const MOST_READERS: usize = 8;
/// The bytes that one of them reads at a time.
pub(super) const SLAB: usize = 4 << 20;

/// Whether each row of each tile is one run of the file, and long enough for a system call of its own.
pub(super) fn has_long_rows(layout: &Layout, size: usize) -> bool {
    let columns = layout.axis(Cols);
    columns.procs() == 1 || columns.is_in_order() && columns.max_local_len() * size >= LEAST_RUN
}

/// The runs of the dataset, in bytes from its start, that make up a slab of a tile with [long rows](has_long_rows).
pub(super) fn runs(tile: &Tile<'_>, [rows, cols]: [Range<usize>; 2]) -> impl Iterator<Item = Range<usize>> {
    let (layout, size) = (&tile.layout, tile.size);
    let (at, width) = (layout.coords(tile.comm.rank()), layout.shape()[Cols]);
    let (first, len) = (layout.axis(Cols).global(at[Cols], LocalIndex::new(cols.start)).get(), cols.len());
    layout.axis(Rows).runs(at[Rows], LocalRange::new(rows)).flat_map(move |run| {
        // Whole rows follow each other in the file.
        let together = if len == width { run.len() } else { 1 };
        run.get().step_by(together).map(move |row| {
            let start = (row * width + first) * size;
            start..start + together * len * size
        })
    })
}

/// Does a step that may block on the file. It is told how much of the tile has been begun.
pub(super) type Supervisor<'s> = &'s dyn Fn(f64, &mut dyn FnMut() -> Result<()>) -> Result<()>;

/// Fills a tile with [long rows](has_long_rows) from the dataset at `address`. It takes several of the rank's threads, so
/// that reading also overlaps with the copies to a device. The calling thread's steps go through `supervise`.
pub(super) fn read(
    tile: &Tile<'_>,
    path: &Path,
    address: u64,
    supervise: Supervisor<'_>,
    failed: &(dyn Fn(io::Error) -> Error + Sync),
) -> Result<()> {
    let (file, device) = (File::open(path).map_err(failed)?, tile.comm.device());
    let limit = (SLAB.min(tile.comm.limits().slab) / tile.size).max(1);
    let (slabs, next) = (Vec::from_iter(slabs(tile.shape(), limit)), AtomicUsize::new(0));
    let read_slab = |staging: &mut Staging, slab: &[Range<usize>; 2]| {
        staging.write(tile.region.cells(slab.clone(), tile.size), |mut bytes| {
            runs(tile, slab.clone()).try_for_each(|run| {
                let part = bytes.split_off_mut(..run.len()).expect("the runs fill the slab");
                file.read_exact_at(part, address + run.start as u64).map_err(failed)
            })
        })
    };
    let read_some = |supervise: Supervisor<'_>| {
        let mut staging = Staging::new(device)?;
        let indices =
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < slabs.len());
        let mut steps = indices.map(|index| {
            supervise(index as f64 / slabs.len() as f64, &mut || read_slab(&mut staging, &slabs[index]))
        });
        steps.try_for_each(|outcome| outcome).inspect_err(|_| next.store(slabs.len(), Relaxed))
    };
    std::thread::scope(|scope| {
        let helper = || {
            let builder = std::thread::Builder::new().name(progress::HELPER_THREAD.into());
            builder.spawn_scoped(scope, || read_some(&|_, step| step()))
        };
        // A thread that cannot start leaves its slabs to the others.
        let mut helpers = Vec::from_iter(
            (1..device.threads().current_num_threads().min(MOST_READERS)).flat_map(|_| helper()),
        );
        read_some(supervise)?;
        supervise(1.0, &mut || {
            helpers.drain(..).try_for_each(|helper| helper.join().expect("it does not panic"))
        })
    })
}
