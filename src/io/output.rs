//! The output file. It is written in a [`Draft`], and takes its name only when it is whole.

use std::fmt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hdf5::OpenMode;
use serde::Serialize;

use super::attributes::{Attribute, annotate};
use super::compression::{Compression, compress};
use super::destination::{Destination, unwritable};
use super::draft::{Draft, flush_folder};
use super::file_system;
use super::io_task::IoTask;
use super::owner::{Owner, Process, Status};
use super::selection::has_short_runs;
use super::skeleton::{
    Extents, bytes_of, check_resumable, close, copy_ranges, lay_out, transplant, usual_type,
};
use super::slot::{Slot, Written};
use super::transfer::Target;
use super::writeback::EarlyWriteback;
use super::{plain, raw};
use crate::array::{OwnedTile, Tile};
use crate::comm::Comm;
use crate::device::Staging;
use crate::error::{Error, ErrorKind, Result};

/// An output file that is being written. Dropping it before [`finish`](Self::finish) removes the draft, unless it has
/// been told to [`keep`](Self::keep) that.
pub(crate) struct Output {
    path: PathBuf,
    temporary: PathBuf,
    extents: Extents,
    slots: Vec<Slot>,
    /// The attributes that say what made it.
    origin: Vec<(&'static str, Attribute)>,
    /// Whether only rank 0 writes, because the ranks are on several nodes whose caches of the file are not coherent.
    has_one_writer: bool,
    /// Only rank 0 has the destination and the draft.
    own: Option<(Destination, Draft)>,
    is_kept: std::cell::Cell<bool>,
    writeback: EarlyWriteback,
    comm: Comm,
}

impl Output {
    /// Makes the file with room for every result, so that a job that cannot write them fails before it computes.
    ///
    /// Rank 0 calls `find`. If that gives an earlier draft, the slots start with those that are `kept` in it.
    /// Every rank must call it.
    pub fn create(
        comm: &Comm,
        origin: &[(&'static str, Attribute)],
        slots: &[&Slot],
        kept: &[&Written],
        find: impl FnOnce() -> Result<(Destination, Option<Draft>)>,
    ) -> Result<Self> {
        let owner = Owner { ranks: comm.share("name the processes", Ok(Some(Process::current())))? };
        let mut output = Self {
            path: PathBuf::new(),
            temporary: PathBuf::new(),
            extents: Extents::new(),
            slots: slots.iter().copied().cloned().collect(),
            origin: origin.into(),
            has_one_writer: false,
            own: None,
            is_kept: false.into(),
            writeback: EarlyWriteback::default(),
            comm: comm.clone(),
        };
        // On rank 0, an earlier draft that some process may still write to. It is copied, and never changed.
        let mut original = None;
        (output.path, output.temporary) = comm.on_first("name the output", || {
            let (destination, earlier) = find()?;
            let path = destination.path.clone();
            let draft = match earlier {
                Some(draft) if draft.status == Status::Left => {
                    output.keep(true);
                    draft.claim(&path, &owner)
                }
                other => {
                    original = other;
                    Draft::create(&path, &owner)
                }
            };
            let draft = draft.map_err(|cause| unwritable(ErrorKind::Invalid, &path, &cause))?;
            let temporary = Draft::file_in(&draft.folder);
            output.own = Some((destination, draft));
            Ok((path, temporary))
        })?;
        let refused = |why: &dyn fmt::Display| unwritable(ErrorKind::Invalid, &output.path, why);
        let earlier =
            original.as_ref().map_or(output.temporary.clone(), |draft| Draft::file_in(&draft.folder));
        output.extents = comm.on_first("create the output", || {
            let is_in_place = !kept.is_empty() && original.is_none();
            let fresh =
                if is_in_place { output.temporary.with_extension("new") } else { output.temporary.clone() };
            let extents =
                lay_out(&fresh, origin, &output.slots).map_err(|cause| refused(&raw::cause(&cause)))?;
            check_resumable(&earlier, kept, &extents)?;
            if is_in_place {
                transplant(&fresh, &output.temporary, &extents).map_err(|cause| refused(&cause))?;
            }
            Ok(extents)
        })?;
        let file = std::fs::File::open(&output.temporary);
        let file = file.as_ref().map_err(|_| refused(&"its folder is not shared with rank 0"));
        output.has_one_writer = file_system::needs_one_writer(comm, file)?;
        let temporary = output.temporary.clone();
        let reserve = move || {
            raw::reserve(&std::fs::File::options().write(true).open(&temporary)?)?;
            temporary.ancestors().skip(1).take(2).for_each(flush_folder);
            Ok(())
        };
        output.on_first_disk("reserve", ErrorKind::Invalid, Ok(()), reserve).finish(comm)?;
        if !kept.is_empty() {
            output.copy_from(original, kept)?;
        }
        Ok(output)
    }

    /// Copies the `kept` datasets and then the journal from `original`, if rank 0 has one. Every rank must call it.
    fn copy_from(&self, original: Option<Draft>, kept: &[&Written]) -> Result<()> {
        let from = original.as_ref().map(|draft| Draft::file_in(&draft.folder));
        let (to, ranges) = (self.temporary.clone(), Vec::from_iter(bytes_of(kept, &self.extents)));
        let copy = move || from.map_or(Ok(()), |from| copy_ranges(&from, &to, &ranges));
        self.on_first_disk("copy", ErrorKind::Io, Ok(()), copy).finish(&self.comm)?;
        let noted = match (&self.own, &original) {
            (Some((_, own)), Some(original)) => own.append_entries_of(original),
            _ => Ok(()),
        };
        self.flush_journal(noted.map_err(|cause| unwritable(ErrorKind::Io, &self.path, &cause)))
            .finish(&self.comm)?;
        self.keep(true);
        original.into_iter().for_each(Draft::discard);
        Ok(())
    }

    /// Fails unless an output could be started there.
    pub fn probe(destination: &Destination) -> Result<()> {
        Draft::create(&destination.path, &Owner { ranks: vec![Process::current()] })
            .map(Draft::remove)
            .map_err(|cause| unwritable(ErrorKind::Invalid, &destination.path, &cause))
    }

    /// Where the file is until it is whole.
    pub fn unfinished(&self) -> &Path {
        &self.temporary
    }

    /// Says whether the draft is to stay if this is dropped.
    pub fn keep(&self, is_kept: bool) {
        self.is_kept.set(is_kept);
    }

    /// Appends to the draft's journal. Only rank 0 may call it.
    pub fn note(&self, entry: &impl Serialize) -> Result<()> {
        let (_, draft) = self.own.as_ref().expect("rank 0 has the draft");
        draft.append(entry).map_err(|cause| unwritable(ErrorKind::Io, &self.path, &cause))
    }

    /// Starts an `fsync` of the journal. If `noted` is rank 0's failure to append to it, the task fails with that
    /// instead.
    pub fn flush_journal(&self, noted: Result<()>) -> IoTask {
        let journal = self.temporary.parent().map(Draft::journal_in).unwrap_or_default();
        self.on_first_disk("journal", ErrorKind::Io, noted, || std::fs::File::open(journal)?.sync_data())
    }

    /// Starts a task in which rank 0 does `work`, unless `ready` is an error. It has no time limit, and the rank goes
    /// on answering its peers meanwhile.
    fn on_first_disk(
        &self,
        name: &str,
        kind: ErrorKind,
        ready: Result<()>,
        work: impl FnOnce() -> std::io::Result<()> + Send + 'static,
    ) -> IoTask {
        let (is_first, path) = (self.comm.rank() == 0, self.path.clone());
        IoTask::start(&self.comm, "write behind", name.into(), move |_| {
            ready.and_then(|()| {
                if is_first { work() } else { Ok(()) }.map_err(|cause| unwritable(kind, &path, &cause))
            })
        })
    }

    /// Only rank 0 may call it.
    pub fn written(&self, slot: &Slot) -> Result<Written> {
        let offset = self.extents.get(&slot.name).map(|extent| extent.bytes.start);
        Written::new(slot, offset).map_err(|cause| self.failed(&cause))
    }

    fn failed(&self, cause: &hdf5::Error) -> Error {
        unwritable(ErrorKind::Io, &self.path, &raw::cause(cause))
    }

    /// Fills a dataset. Every rank must call it.
    pub fn write(&self, slot: &Slot, tile: &Tile<'_>) -> Result<()> {
        if slot.dims.contains(&0) {
            return Ok(());
        }
        let (comm, failed) = (&self.comm, |cause| self.failed(&cause));
        let ready =
            usual_type(slot.cell()).map_err(failed).and_then(|kind| Ok((kind, Staging::new(comm.device())?)));
        let (memory_type, mut staging) = comm.agree_on("write", ready)?;
        let (path, dataset) = (&self.temporary, &slot.name);
        let target = Target {
            path,
            dataset,
            mode: OpenMode::ReadWrite,
            suits_mpi_io: true,
            chunk_cache: None,
            memory_type,
            failed: &failed,
        };
        let mut write = || {
            if self.has_one_writer {
                target.write_through_first(tile, &mut staging)
            } else if has_short_runs(&tile.layout, tile.size) {
                target.write_in_bands(tile, &mut staging)
            } else {
                target.write(tile, [0, 0], &mut staging)
            }
        };
        let is_large = slot.bytes() > comm.limits().slab as u64;
        // With only two cores, sending to the disk slows the writing by more than it shortens the flush.
        let has_spare_cores = comm.device().threads().current_num_threads() >= 4;
        match self.extents.get(&slot.name) {
            Some(extent) if is_large && has_spare_cores && comm.rank() == 0 => {
                self.writeback.during(path, extent.bytes.clone(), write)
            }
            _ => write(),
        }
    }

    /// Starts to write and flush a dataset in the background. Returns `None` if that needs HDF5 or MPI, which the
    /// thread cannot call: to convert elements, to join short runs, or to gather on rank 0. All ranks decide alike.
    pub fn write_behind(&self, slot: &Slot, tile: &Arc<OwnedTile>) -> Option<IoTask> {
        if self.has_one_writer || has_short_runs(&tile.layout, slot.cell().size()) {
            return None;
        }
        let has_long_rows = plain::has_long_rows(&tile.layout, slot.cell().size());
        let start =
            self.extents.get(&slot.name).filter(|extent| extent.is_plain && has_long_rows)?.bytes.start;
        let (temporary, path, tile) = (self.temporary.clone(), self.path.clone(), tile.clone());
        Some(IoTask::start(&self.comm, "write behind", slot.name.clone(), move |token| {
            let failed = |cause: std::io::Error| unwritable(ErrorKind::Io, &path, &cause);
            let (file, tile) = (
                std::fs::File::options().write(true).open(temporary).map_err(failed)?,
                OwnedTile::borrow(&tile),
            );
            tile.read_slabs(|slab, mut bytes| {
                token.check()?;
                plain::runs(&tile, slab).try_for_each(|run| {
                    let part = bytes.split_off(..run.len()).expect("the runs fill the slab");
                    file.write_all_at(part, start + run.start as u64).map_err(failed)
                })
            })?;
            token.flush(&file).map_err(failed)
        }))
    }

    /// Starts an `fsync` of the file. Every rank does one, as each node has a page cache of its own.
    pub fn flush(&self) -> IoTask {
        let (temporary, path) = (self.temporary.clone(), self.path.clone());
        IoTask::start(&self.comm, "write behind", "flush".into(), move |token| {
            std::fs::File::open(temporary)
                .and_then(|file| token.flush(&file))
                .map_err(|cause| unwritable(ErrorKind::Io, &path, &cause))
        })
    }

    /// Has rank 0 write a compressed copy of the file beside it, and returns its path. Every rank must call it.
    fn compress(&self) -> Result<PathBuf> {
        let (from, to) = (self.temporary.clone(), self.temporary.with_extension("gzip"));
        let (copy, path, is_first) = (to.clone(), self.path.clone(), self.comm.rank() == 0);
        let (origin, slots) = (self.origin.clone(), self.slots.clone());
        let task = IoTask::start(&self.comm, "write behind", "compress".into(), move |token| {
            let go_on = || token.check().map_err(|cause| cause.to_string().into());
            if is_first { compress(&from, &copy, &origin, &slots, go_on) } else { Ok(()) }
                .map_err(|cause| unwritable(ErrorKind::Io, &path, &raw::cause(&cause)))
        });
        task.finish(&self.comm).map(|()| to)
    }

    /// Gives each named dataset its attributes, and the file its name. Every rank must call it.
    pub fn finish<'a>(
        &self,
        notes: impl Iterator<Item = (String, &'a [(String, Attribute)])>,
        compression: Compression,
    ) -> Result<PathBuf> {
        let whole = if compression == Compression::Gzip { self.compress()? } else { self.temporary.clone() };
        self.comm.on_first("finish the output", || {
            let annotated = raw::open(&whole, OpenMode::ReadWrite).and_then(|file| {
                for (name, attributes) in notes {
                    let dataset = file.dataset(&name)?;
                    attributes.iter().try_for_each(|(key, value)| annotate(&dataset, key, value))?;
                }
                close(file)
            });
            annotated.map_err(|cause| self.failed(&cause))
        })?;
        // The name must not reach the disk before the data.
        if compression == Compression::Gzip {
            let copy = whole.clone();
            self.on_first_disk("flush", ErrorKind::Io, Ok(()), || std::fs::File::open(copy)?.sync_all())
        } else {
            self.flush()
        }
        .finish(&self.comm)?;
        self.comm.on_first("rename the output", || {
            self.own.iter().try_for_each(|(destination, _)| destination.publish(&whole))?;
            self.keep(false);
            Ok(())
        })?;
        let path = self.path.clone();
        let flush = move || {
            path.parent().into_iter().for_each(flush_folder);
            Ok(())
        };
        self.on_first_disk("flush", ErrorKind::Io, Ok(()), flush).finish(&self.comm)?;
        Ok(self.path.clone())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.writeback.finish();
        let Some((_, draft)) = self.own.take() else { return };
        if self.is_kept.get() {
            // After a timeout or a panic, another rank may still be in a write.
            draft.give_up(self.comm.engine().check_usable().is_ok() && !std::thread::panicking());
        } else {
            draft.remove();
        }
    }
}
