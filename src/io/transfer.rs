//! Takes all ranks through the pieces of one dataset in step.
//!
//! The ranks vote before each round of pieces. So none enters a collective HDF5 call that another
//! has given up on, and no wait lasts longer than one piece takes.

use std::path::Path;

use hdf5::{Dataset, Datatype, File, OpenMode, PropertyList};

use super::io_task::CancelToken;
use super::plain;
use super::raw::{self, Buffer};
use super::selection::{Piece, Stripes, pieces};
use crate::array::{OwnedTile, Tile, redistribute};
use crate::comm::{Agreement, Comm};
use crate::device::Staging;
use crate::error::{Error, Result};
use crate::layout::{GlobalRange, Grid, Layout, MatrixAxis};
use crate::memory::{Space, slabs};
use crate::progress;
use crate::transport::Library;

/// A dataset, and how to report a failure with it.
pub(super) struct Target<'a> {
    pub path: &'a Path,
    pub dataset: &'a str,
    pub mode: OpenMode,
    /// Whether each piece is one transfer, of long runs of a contiguous dataset. Collective MPI-IO is used only then.
    pub suits_mpi_io: bool,
    /// The bytes of a chunk that is to stay inflated from one piece to the next.
    pub chunk_cache: Option<usize>,
    /// The type in memory. Without one, the bytes move as the file has them.
    pub memory_type: Option<Datatype>,
    pub failed: &'a dyn Fn(hdf5::Error) -> Error,
}

/// A dataset that this rank has open. The file closes last.
pub(super) struct Open {
    memory_type: Datatype,
    /// The transfer property list, if transfers are collective.
    list: Option<PropertyList>,
    dataset: Dataset,
    file: File,
}

/// Moves a hyperslab, which has stripes for each axis, between the file and a buffer.
pub(super) type Move<'a> = &'a mut dyn FnMut(&[Stripes], Buffer<'_>) -> Result<()>;

impl Target<'_> {
    /// Calls `step` with each of this rank's pieces, and with the function that moves it. `share` gives a piece's part of
    /// the work, for the progress bar. Every rank must call it.
    pub fn run<P>(
        &self,
        comm: &Comm,
        pieces: impl Iterator<Item = P>,
        share: impl Fn(&P) -> f64,
        mut step: impl FnMut(&P, Move<'_>) -> Result<()>,
    ) -> Result<()> {
        let (doing, mut done) = (if self.mode == OpenMode::Read { "reading" } else { "writing" }, 0.0);
        let mut pieces = pieces.inspect(|piece| {
            comm.monitor().progress(doing, done);
            done += share(piece);
        });
        if self.suits_mpi_io && comm.size() > 1 && raw::can_open_together(self.path) {
            comm.barrier()?;
            let opened = self.together(comm, true, || {
                raw::open_together(comm.mpi(), self.path, self.mode)
                    .and_then(|(file, list)| self.open_in(file, Some(list)))
            });
            // Closing is collective too, so the file stays open unless all ranks can close it.
            let opened = std::mem::ManuallyDrop::new(opened.map_err(self.failed));
            match comm.agree_on("open a file", opened.as_ref().map_err(Clone::clone)) {
                Ok(open) => {
                    let outcome = self.rounds(comm, Ok(Some(open)), &mut pieces, &mut step);
                    if outcome.as_ref().is_err_and(|failure| !failure.is_agreed()) {
                        return outcome;
                    }
                    let closed =
                        std::mem::ManuallyDrop::into_inner(opened).and_then(|open| self.close(comm, open));
                    return outcome.and(comm.agree_on("close a file", closed));
                }
                Err(failure) if failure.is_agreed() => log::info!("going on without MPI-IO: {failure}"),
                Err(failure) => return Err(failure),
            }
        }
        // Without MPI-IO any number of ranks can read a file, but only one can write it.
        let turns = if self.mode == OpenMode::Read { 1 } else { comm.size() };
        (0..turns).try_for_each(|turn| {
            let open = || self.open_alone();
            let open = (turns == 1 || turn == comm.rank())
                .then(|| self.together(comm, false, open))
                .transpose()
                .map_err(self.failed);
            self.rounds(
                comm,
                open.as_ref().map(Option::as_ref).map_err(Clone::clone),
                &mut pieces,
                &mut step,
            )?;
            comm.agree_on("close a file", open?.map_or(Ok(()), |open| self.close(comm, open)))
        })
    }

    /// Writes a matrix, whose first element goes to row and column `origin`. Every rank must call it.
    pub fn write(&self, tile: &Tile<'_>, origin: [usize; 2], staging: &mut Staging) -> Result<()> {
        let comm = tile.comm;
        // Large pieces spare the ranks votes and collective calls. A lone rank has neither, and pinning a large staging
        // buffer would take it as long as writing a hundred MiB.
        let is_staged_alone = comm.size() == 1 && tile.region.on_device();
        let piece_bytes =
            if is_staged_alone { comm.limits().slab.min(plain::SLAB) } else { comm.limits().slab };
        let pieces = pieces(&tile.layout, comm.rank(), piece_bytes / tile.size);
        let share = |piece: &Piece| piece.len() as f64 / tile.shape().iter().product::<usize>() as f64;
        self.run(comm, pieces, share, |Piece { local, stripes }, transfer| {
            let placed = MatrixAxis::BOTH
                .map(|dim| Stripes { start: origin[dim] + stripes[dim].start, ..stripes[dim] });
            transfer(&placed, Buffer::From(staging.read(tile.region.cells(local.clone(), tile.size))?))
        })
    }

    /// Writes a matrix whose tiles are many short runs of the file. The ranks exchange a band of it at a time, so that
    /// each has long runs to write. Every rank must call it.
    pub fn write_in_bands(&self, tile: &Tile<'_>, staging: &mut Staging) -> Result<()> {
        let (comm, ranks) = (tile.comm, tile.comm.size());
        // A rank's whole rows may come to twice its even share.
        for band in slabs(tile.layout.shape(), comm.limits().slab / tile.size / 2 * ranks) {
            let shape = band.each_ref().map(|range| range.len());
            let grid = if shape[0] >= ranks { Grid::new(ranks, 1) } else { Grid::new(1, ranks) };
            let joined = OwnedTile::new(comm, &Layout::blocked(shape, grid?)?, tile.size, Space::Host);
            let joined = comm.agree_on("write", joined)?;
            let origin = band.each_ref().map(|range| range.start);
            redistribute(&tile.clone().slice(band.map(GlobalRange::new)), &joined.borrow())?;
            self.write(&joined.borrow(), origin, staging)?;
        }
        Ok(())
    }

    /// Writes a matrix through rank 0, which gathers it a slab at a time. No other rank opens the file. Every rank
    /// must call it.
    pub fn write_through_first(&self, tile: &Tile<'_>, staging: &mut Staging) -> Result<()> {
        let (comm, shape) = (tile.comm, tile.layout.shape());
        for [rows, cols] in slabs(shape, comm.limits().slab / tile.size) {
            comm.monitor().progress("writing", rows.start as f64 / shape[0] as f64);
            // The slab is a single block, and the first block is rank 0's.
            let block = [rows.len(), cols.len()];
            let layout = Layout::block_cyclic(block, block, Grid::new(comm.size(), 1)?)?;
            let gathered = comm.agree_on("write", OwnedTile::new(comm, &layout, tile.size, Space::Host))?;
            let slab = [rows, cols];
            redistribute(&tile.clone().slice(slab.clone().map(GlobalRange::new)), &gathered.borrow())?;
            let written = if comm.rank() == 0 {
                let bytes = staging.read(gathered.borrow().region);
                bytes.and_then(|bytes| self.write_alone(comm, &slab.map(Stripes::run), bytes))
            } else {
                Ok(())
            };
            progress::note_work();
            comm.agree_on("write a slab", written)?;
        }
        Ok(())
    }

    /// Opens the file, writes one piece and closes it. On NFS closing waits for the server, and so for one piece only.
    fn write_alone(&self, comm: &Comm, piece: &[Stripes; 2], bytes: &[u8]) -> Result<()> {
        let write = || {
            let open = self.open_alone()?;
            raw::transfer(&open.dataset, None, &open.memory_type, Some(piece), Buffer::From(bytes))
                .map(|()| open)
        };
        self.close(comm, self.together(comm, false, write).map_err(self.failed)?)
    }

    /// As [`run`](Self::run) for reading, by this rank alone and with no MPI call.
    pub fn read_alone<P>(
        &self,
        token: &CancelToken,
        mut pieces: impl Iterator<Item = P>,
        mut step: impl FnMut(&P, Move<'_>) -> Result<()>,
    ) -> Result<()> {
        let open = self.open_alone().map_err(self.failed)?;
        pieces.try_for_each(|piece| {
            token.check()?;
            step(&piece, &mut |hyperslab, buffer| {
                raw::transfer(&open.dataset, None, &open.memory_type, Some(hyperslab), buffer)
                    .map_err(self.failed)
            })
        })
    }

    fn open_alone(&self) -> hdf5::Result<Open> {
        self.open_in(raw::open_with_cache(self.path, self.mode, self.chunk_cache)?, None)
    }

    fn open_in(&self, file: File, list: Option<PropertyList>) -> hdf5::Result<Open> {
        let dataset = file.dataset(self.dataset)?;
        let memory_type = self.memory_type.clone().map_or_else(|| dataset.dtype(), Ok)?;
        Ok(Open { memory_type, list, dataset, file })
    }

    /// Makes an HDF5 call under the watchdog. With `is_collective` it is an MPI-IO call that all ranks make together.
    fn together<T>(
        &self,
        comm: &Comm,
        is_collective: bool,
        call: impl FnOnce() -> hdf5::Result<T>,
    ) -> hdf5::Result<T> {
        let (_mpi, doing) =
            (is_collective.then(Library::lock), if is_collective { "in MPI-IO on" } else { "for" });
        if is_collective && Library::has_ended() {
            // The closure may own a file, whose closing would call MPI.
            std::mem::forget(call);
            return Err("MPI has been finalised".into());
        }
        comm.watchdog().guard(&format!("{doing} {}", self.path.display()), call)
    }

    fn close(&self, comm: &Comm, Open { memory_type, list, dataset, file }: Open) -> Result<()> {
        // Small writes wait in the dataset's buffer, and dropping it would hide their failure.
        let flushed = if self.mode == OpenMode::Read || list.is_some() { Ok(()) } else { file.flush() };
        let closed = self.together(comm, list.is_some(), || {
            drop((memory_type, dataset));
            file.close()
        });
        flushed.and(closed).map_err(self.failed)
    }

    /// Rounds of one piece from each rank that has the dataset open, until none has any left.
    fn rounds<P>(
        &self,
        comm: &Comm,
        open: Result<Option<&Open>>,
        pieces: &mut impl Iterator<Item = P>,
        step: &mut impl FnMut(&P, Move<'_>) -> Result<()>,
    ) -> Result<()> {
        let (open, mut outcome) = open.map_or_else(|failure| (None, Err(failure)), |open| (open, Ok(())));
        loop {
            let piece = open.and_then(|_| pieces.next());
            let agreement =
                outcome.map(|()| Agreement { min: piece.is_none().into(), ..Agreement::default() });
            if progress::block_on(comm.vote(comm.next_key(), "read or write a slab", agreement))?.min == 1 {
                return Ok(());
            }
            outcome = open.map_or(Ok(()), |open| self.round(comm, open, piece.as_ref(), step));
            progress::note_work();
        }
    }

    fn round<P>(
        &self,
        comm: &Comm,
        open: &Open,
        piece: Option<&P>,
        step: &mut impl FnMut(&P, Move<'_>) -> Result<()>,
    ) -> Result<()> {
        let transfer = |hyperslab: Option<&[Stripes]>, buffer: Buffer<'_>| {
            let list = open.list.as_ref();
            let call = || raw::transfer(&open.dataset, list, &open.memory_type, hyperslab, buffer);
            self.together(comm, list.is_some(), call).map_err(self.failed)
        };
        let mut joined = false;
        let outcome = piece.map_or(Ok(()), |piece| {
            step(piece, &mut |hyperslab, buffer| {
                joined = true;
                transfer(Some(hyperslab), buffer)
            })
        });
        if joined || open.list.is_none() {
            return outcome;
        }
        let nothing = if self.mode == OpenMode::Read { Buffer::Into(&mut []) } else { Buffer::From(&[]) };
        outcome.and(transfer(None, nothing))
    }
}
