//! The output file. It is written in a [`Draft`], and takes its name only when it is whole.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hdf5::dataset::{AllocTime, FillTime};
use hdf5::types::VarLenUnicode;
use hdf5::{Datatype, File, Location, OpenMode};
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::destination::{Destination, unwritable};
use super::draft::{Draft, flush_folder};
use super::file_system;
use super::io_task::IoTask;
use super::names::FORMAT_KEY;
use super::owner::{Owner, Process, Status};
use super::raw::{self, Buffer};
use super::transfer::Target;
use crate::array::{OwnedTile, Tile};
use crate::comm::{Agreement, Comm};
use crate::device::Staging;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{LocalIndex, LocalRange};
use crate::progress;

const FORMAT: i64 = 1;

/// A dataset that the file is to have.
pub(crate) struct Slot {
    pub name: String,
    pub dims: Vec<usize>,
    pub cell: Cell,
    /// Its HDF5 type in the file, unless that is the usual one for the cell. Only rank 0 has it.
    pub datatype: Option<Datatype>,
}

impl Slot {
    pub fn bytes(&self) -> u64 {
        self.dims.iter().fold(self.cell.size(), |bytes, &len| bytes.saturating_mul(len)) as u64
    }
}

/// The journal's record of a [`Slot`] that has been written.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Written {
    name: String,
    dims: Vec<usize>,
    cell: Cell,
    /// The slot's HDF5 type, serialised by `H5Tencode`.
    datatype: Option<Vec<u8>>,
    /// The dataset's byte offset in the file. `None` if it is empty.
    offset: Option<u64>,
}

impl Written {
    pub fn slot(&self) -> Result<Slot> {
        let datatype = self.datatype.as_deref().map(raw::decode_type).transpose();
        let datatype = datatype.map_err(|cause| {
            error!(Invalid, "the type of {} is damaged: {}", self.name, raw::cause(&cause))
        })?;
        Ok(Slot { name: self.name.clone(), dims: self.dims.clone(), cell: self.cell, datatype })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Attribute {
    Text(String),
    Real(f64),
    Integers(Vec<i64>),
    Integer(i64),
}

/// The extent of each dataset that is not empty, by name.
type Extents = BTreeMap<String, Extent>;

#[derive(Serialize, Deserialize)]
struct Extent {
    /// Where the dataset's elements are in the file.
    bytes: Range<u64>,
    /// Whether they are stored exactly as in memory, and so can be written without HDF5.
    is_plain: bool,
}

/// An output file that is being written. Dropping it before [`finish`](Self::finish) removes the draft, unless it has
/// been told to [`keep`](Self::keep) that.
pub(crate) struct Output {
    path: PathBuf,
    temporary: PathBuf,
    extents: Extents,
    /// Whether only rank 0 writes, because the ranks are on several nodes whose caches of the file are not coherent.
    has_one_writer: bool,
    /// Only rank 0 has the destination and the draft.
    own: Option<(Destination, Draft)>,
    is_kept: std::cell::Cell<bool>,
    comm: Comm,
}

impl Output {
    /// Makes the file with room for every result, so that a job that cannot write them fails before it computes.
    ///
    /// Rank 0 calls `find`. If that gives an earlier draft, the slots start with those that are `kept` in it.
    /// Every rank must call it.
    pub fn create(
        comm: &Comm,
        job: &str,
        slots: &[&Slot],
        kept: &[&Written],
        find: impl FnOnce() -> Result<(Destination, Option<Draft>)>,
    ) -> Result<Self> {
        let owner = Owner { ranks: comm.share("name the processes", Ok(Some(Process::current())))? };
        let mut output = Self {
            path: PathBuf::new(),
            temporary: PathBuf::new(),
            extents: Extents::new(),
            has_one_writer: false,
            own: None,
            is_kept: false.into(),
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
            let extents = lay_out(&fresh, job, slots).map_err(|cause| refused(&raw::cause(&cause)))?;
            check_resumable(&earlier, kept, &extents)?;
            if is_in_place {
                transplant(&fresh, &output.temporary, &extents).map_err(|cause| refused(&cause))?;
            }
            Ok(extents)
        })?;
        // Every rank has a say, since an NFS server sees its own disk where the other nodes see NFS.
        let agreement = std::fs::File::open(&output.temporary)
            .map(|file| Agreement { least: file_system::is_coherent(&file).into(), ..Agreement::default() })
            .map_err(|_| refused(&"its folder is not shared with rank 0"));
        let is_coherent =
            progress::block_on(comm.vote(comm.next_key(), "find the output", agreement))?.least == 1;
        let nodes = comm.nodes();
        output.has_one_writer = !is_coherent && nodes.iter().any(|&node| node != nodes[0]);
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
    pub fn written(&self, Slot { name, dims, cell, datatype }: &Slot) -> Result<Written> {
        let datatype =
            datatype.as_ref().map(raw::encode_type).transpose().map_err(|cause| self.failed(&cause))?;
        let offset = self.extents.get(name).map(|extent| extent.bytes.start);
        Ok(Written { name: name.clone(), dims: dims.clone(), cell: *cell, datatype, offset })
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
            usual_type(slot.cell).map_err(failed).and_then(|kind| Ok((kind, Staging::new(comm.device())?)));
        let (memory_type, mut staging) = comm.agree_on("write", ready)?;
        let (path, dataset) = (&self.temporary, &slot.name);
        let target = Target {
            path,
            dataset,
            mode: OpenMode::ReadWrite,
            is_contiguous: true,
            memory_type,
            failed: &failed,
        };
        if self.has_one_writer {
            return target.write_through_first(tile, &mut staging);
        }
        target.run(comm, &tile.layout, comm.limits().slab / tile.size, |piece, transfer| {
            let slab = tile.region.cells(piece.each_ref().map(|stripes| stripes.local.clone()), tile.size);
            transfer(Buffer::From(staging.read(slab)?))
        })
    }

    /// Starts to write and flush a dataset in the background. Returns `None` if that needs HDF5 or MPI, which the
    /// thread cannot call: to convert elements, to join short runs, or to gather on rank 0. All ranks decide alike.
    pub fn write_behind(&self, slot: &Slot, tile: &Arc<OwnedTile>) -> Option<IoTask> {
        const LEAST_RUN: usize = 4096;
        if self.has_one_writer {
            return None;
        }
        let (size, columns) = (slot.cell.size(), tile.layout.axis(Cols));
        let has_long_runs =
            columns.procs() == 1 || columns.is_in_order() && columns.max_local_len() * size >= LEAST_RUN;
        let start =
            self.extents.get(&slot.name).filter(|extent| extent.is_plain && has_long_runs)?.bytes.start;
        let (temporary, path, tile) = (self.temporary.clone(), self.path.clone(), tile.clone());
        Some(IoTask::start(&self.comm, "write behind", slot.name.clone(), move |token| {
            let failed = |cause: std::io::Error| unwritable(ErrorKind::Io, &path, &cause);
            let (file, tile) = (
                std::fs::File::options().write(true).open(temporary).map_err(failed)?,
                OwnedTile::borrow(&tile),
            );
            let (at, width) = (tile.layout.coords(tile.comm.rank()), tile.layout.shape()[Cols]);
            tile.read_slabs(|[rows, cols], mut bytes| {
                token.check()?;
                let first = tile.layout.axis(Cols).global(at[Cols], LocalIndex::new(cols.start)).get();
                for run in tile.layout.axis(Rows).runs(at[Rows], LocalRange::new(rows)) {
                    // Whole rows follow each other in the file.
                    let together = if cols.len() == width { run.len() } else { 1 };
                    for row in run.get().step_by(together) {
                        let part;
                        (part, bytes) = bytes.split_at(together * cols.len() * size);
                        file.write_all_at(part, start + ((row * width + first) * size) as u64)
                            .map_err(failed)?;
                    }
                }
                Ok(())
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

    /// Gives each named dataset its attributes, and the file its name. Every rank must call it.
    pub fn finish<'a>(
        &self,
        notes: impl Iterator<Item = (&'a str, &'a [(String, Attribute)])>,
    ) -> Result<PathBuf> {
        self.comm.on_first("finish the output", || {
            let annotated = raw::open(&self.temporary, OpenMode::ReadWrite).and_then(|file| {
                for (name, attributes) in notes {
                    let dataset = file.dataset(name)?;
                    attributes.iter().try_for_each(|(key, value)| annotate(&dataset, key, value))?;
                }
                close(file)
            });
            annotated.map_err(|cause| self.failed(&cause))
        })?;
        // The name must not reach the disk before the data.
        self.flush().finish(&self.comm)?;
        self.comm.on_first("rename the output", || {
            self.own.iter().try_for_each(|(destination, _)| destination.check())?;
            if let Ok(earlier) = std::fs::metadata(&self.path) {
                // Some file systems have no permissions to set.
                let _ = std::fs::set_permissions(&self.temporary, earlier.permissions());
            }
            std::fs::rename(&self.temporary, &self.path)
                .map_err(|cause| unwritable(ErrorKind::Io, &self.path, &cause))?;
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
        let Some((_, draft)) = self.own.take() else { return };
        if self.is_kept.get() {
            // After a timeout or a panic, another rank may still be in a write.
            draft.give_up(self.comm.engine().check_usable().is_ok() && !std::thread::panicking());
        } else {
            draft.remove();
        }
    }
}

/// Where each of these datasets lies, unless it is empty.
fn bytes_of(datasets: &[&Written], extents: &Extents) -> impl Iterator<Item = Range<u64>> {
    datasets.iter().filter_map(|written| extents.get(&written.name)).map(|extent| extent.bytes.clone())
}

/// Fails unless the file `earlier` has the `kept` datasets whole, and where `extents` puts them.
fn check_resumable(earlier: &Path, kept: &[&Written], extents: &Extents) -> Result<()> {
    let name = earlier.display();
    let has_moved =
        |written: &&Written| written.offset != extents.get(&written.name).map(|extent| extent.bytes.start);
    ensure!(!kept.iter().any(has_moved), "cannot resume: another version of HDF5 wrote {name}");
    let Some(end) = bytes_of(kept, extents).map(|bytes| bytes.end).max() else { return Ok(()) };
    let found = earlier.metadata().map_err(|cause| error!(Invalid, "cannot resume from {name}: {cause}"))?;
    ensure!(
        found.len() >= end,
        "cannot resume: {name} has been cut short; without --resume the job starts afresh"
    );
    Ok(())
}

/// Copies parts of one file to the same places in another, and brings them to the disk.
fn copy_ranges(from: &Path, to: &Path, ranges: &[Range<u64>]) -> std::io::Result<()> {
    let unreadable = |cause| std::io::Error::other(format!("cannot resume from {}: {cause}", from.display()));
    let mut source = std::fs::File::open(from).map_err(unreadable)?;
    let mut target = std::fs::File::options().write(true).open(to)?;
    for bytes in ranges {
        source.seek(SeekFrom::Start(bytes.start))?;
        target.seek(SeekFrom::Start(bytes.start))?;
        let len = bytes.end - bytes.start;
        if std::io::copy(&mut (&source).take(len), &mut target)? != len {
            return Err(unreadable(std::io::ErrorKind::UnexpectedEof.into()));
        }
    }
    target.sync_all()
}

/// Copies the HDF5 metadata (all but the datasets' elements) from the file `fresh` into `old`, and removes `fresh`. So
/// `old` is valid whatever a crash has done to it, and can have other datasets after those that it keeps.
fn transplant(fresh: &Path, old: &Path, extents: &Extents) -> std::io::Result<()> {
    let (source, old, mut at) =
        (std::fs::File::open(fresh)?, std::fs::File::options().write(true).open(old)?, 0);
    let (len, mut elements) =
        (source.metadata()?.len(), Vec::from_iter(extents.values().map(|extent| extent.bytes.clone())));
    elements.sort_by_key(|bytes| bytes.start);
    for bytes in elements.into_iter().chain(std::iter::once(len..len)) {
        let mut between = vec![0; (bytes.start - at) as usize];
        source.read_exact_at(&mut between, at).and_then(|()| old.write_all_at(&between, at))?;
        at = bytes.end;
    }
    old.set_len(len).and_then(|()| std::fs::remove_file(fresh))
}

fn usual_type(cell: Cell) -> hdf5::Result<Option<Datatype>> {
    match cell {
        Cell::Number(number) => raw::datatype(number, &raw::usual_parts()).map(Some),
        Cell::Opaque(_) => Ok(None),
    }
}

/// Creates the file with every dataset contiguous and allocated early, so that writing one changes nothing else in the
/// file. A dataset's offset depends only on the slots before it.
fn lay_out(path: &Path, job: &str, slots: &[&Slot]) -> hdf5::Result<Extents> {
    let (file, mut extents) = (raw::open(path, OpenMode::Create)?, Extents::new());
    for slot in slots {
        let datatype = slot.datatype.clone().or(usual_type(slot.cell)?).ok_or("a record has no type")?;
        let builder = file
            .new_dataset_builder()
            .no_chunk()
            .alloc_time(Some(AllocTime::Early))
            .fill_time(FillTime::Never);
        let dataset = builder.empty_as(datatype).shape(&slot.dims[..]).create(&*slot.name)?;
        let bytes = dataset.offset().map(|start| start..start + dataset.storage_size());
        extents.extend(
            bytes.map(|bytes| (slot.name.clone(), Extent { bytes, is_plain: slot.datatype.is_none() })),
        );
    }
    file.new_attr::<i64>().create(FORMAT_KEY)?.write_scalar(&FORMAT)?;
    annotate(&file, "rankweave_version", &Attribute::Text(env!("CARGO_PKG_VERSION").into()))?;
    annotate(&file, "job", &Attribute::Text(job.into()))?;
    close(file).map(|()| extents)
}

fn close(file: File) -> hdf5::Result<()> {
    file.flush().and(file.close())
}

fn annotate(object: &Location, key: &str, value: &Attribute) -> hdf5::Result<()> {
    match value {
        Attribute::Text(text) => {
            let text: VarLenUnicode = text.parse().map_err(|cause| format!("{cause}"))?;
            object.new_attr::<VarLenUnicode>().create(key)?.write_scalar(&text)
        }
        Attribute::Real(value) => object.new_attr::<f64>().create(key)?.write_scalar(value),
        Attribute::Integer(value) => object.new_attr::<i64>().create(key)?.write_scalar(value),
        Attribute::Integers(values) => object.new_attr_builder().with_data(values).create(key).map(drop),
    }
}
