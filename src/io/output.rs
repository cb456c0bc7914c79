//! The output file. It is written under a temporary name, and takes its own only when it is whole.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::Metadata;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hdf5::dataset::{AllocTime, FillTime};
use hdf5::types::VarLenUnicode;
use hdf5::{Datatype, File, Location, OpenMode};

use super::Errand;
use super::cell::Cell;
use super::raw::{self, Buffer};
use super::transfer::Target;
use crate::comm::Comm;
use crate::device::Staging;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::matrix::{OwnedTile, Tile};

const FORMAT_KEY: &str = "rankweave_format";
const FORMAT: i64 = 1;

/// A dataset that the file is to have.
pub(crate) struct Slot {
    pub name: String,
    pub dims: Vec<usize>,
    pub cell: Cell,
    /// On rank 0, its type in the file, unless that is the usual one for the cell.
    pub datatype: Option<Datatype>,
}

pub(crate) enum Attribute {
    Text(String),
    Real(f64),
    Integers(Vec<i64>),
}

/// What decides whether a file may be replaced.
#[derive(Clone)]
struct Destination {
    path: PathBuf,
    inputs: Vec<PathBuf>,
    force: bool,
}

/// Dropping it before [`finish`](Self::finish) removes what was written.
pub(crate) struct Output {
    destination: Destination,
    temporary: PathBuf,
    /// Where in the file each dataset lies that holds its elements just as memory does.
    offsets: BTreeMap<String, u64>,
    comm: Comm,
}

impl Output {
    /// Makes the temporary file with room for every result, so that a job that cannot write them
    /// fails before it computes. Every rank must call it; only rank 0 needs the `inputs`.
    pub fn create(
        comm: &Comm,
        path: &Path,
        inputs: Vec<PathBuf>,
        force: bool,
        job: &str,
        slots: &[&Slot],
    ) -> Result<Self> {
        let (path, temporary) = comm.on_first("name the output", || {
            let path = resolve(path).map_err(|cause| unwritable(ErrorKind::Invalid, path, &cause))?;
            Destination { path: path.clone(), inputs: inputs.clone(), force }.check()?;
            let unique = RandomState::new().hash_one(std::process::id());
            let stem: String =
                path.file_name().unwrap_or_default().to_string_lossy().chars().take(32).collect();
            let temporary = path.with_file_name(format!(".{stem}.{unique:016x}.part"));
            ensure!(
                temporary.to_str().and(path.to_str()).is_some(),
                "cannot write {}: its name is not UTF-8",
                path.display()
            );
            Ok((path, temporary))
        })?;
        let mut output = Self {
            destination: Destination { path, inputs, force },
            temporary,
            offsets: BTreeMap::new(),
            comm: comm.clone(),
        };
        let refused = |why: &dyn fmt::Display| unwritable(ErrorKind::Invalid, output.path(), why);
        let offsets = comm.on_first("create the output", || {
            let offsets =
                lay_out(&output.temporary, job, slots).map_err(|cause| refused(&raw::cause(&cause)))?;
            let file = std::fs::File::options().write(true).open(&output.temporary);
            file.and_then(|file| raw::reserve(&file)).map_err(|cause| refused(&cause)).map(|()| offsets)
        })?;
        let seen = std::fs::File::open(&output.temporary);
        comm.agree_on("find the output", seen.map_err(|_| refused(&"its folder is not shared with rank 0")))?;
        output.offsets = offsets;
        Ok(output)
    }

    /// Where the file will be.
    pub fn path(&self) -> &Path {
        &self.destination.path
    }

    fn failed(&self, cause: &hdf5::Error) -> Error {
        unwritable(ErrorKind::Io, self.path(), &raw::cause(cause))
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
        target.run(comm, &tile.layout, comm.limits().slab / tile.size, |piece, transfer| {
            let slab = tile.region.cells(piece.each_ref().map(|stripes| stripes.local.clone()), tile.size);
            transfer(Buffer::From(staging.read(slab)?))
        })
    }

    /// Starts to fill a dataset while the ranks go on, unless it needs HDF5 or MPI-IO, which they cannot leave to a
    /// thread: to convert its elements, or to join short runs. All ranks decide alike.
    pub fn write_behind(&self, slot: &Slot, tile: &Arc<OwnedTile>) -> Option<Errand> {
        const LEAST_RUN: usize = 4096;
        let (size, columns) = (slot.cell.size(), tile.layout.axis(1));
        let has_long_runs =
            columns.procs() == 1 || columns.is_in_order() && columns.max_local_len() * size >= LEAST_RUN;
        let start = *self.offsets.get(&slot.name).filter(|_| has_long_runs)?;
        let (temporary, path, tile) = (self.temporary.clone(), self.path().to_owned(), tile.clone());
        Some(Errand::start(&self.comm, "write behind", slot.name.clone(), move |leash| {
            let failed = |cause: std::io::Error| unwritable(ErrorKind::Io, &path, &cause);
            let (file, tile) = (
                std::fs::File::options().write(true).open(temporary).map_err(failed)?,
                OwnedTile::borrow(&tile),
            );
            let (at, width) = (tile.layout.coords(tile.comm.rank()), tile.layout.shape()[1]);
            tile.read_slabs(|[rows, cols], mut bytes| {
                leash.check()?;
                let first = tile.layout.axis(1).global(at[1], cols.start);
                for run in tile.layout.axis(0).runs(at[0], rows) {
                    // Whole rows follow each other in the file.
                    let together = if cols.len() == width { run.len() } else { 1 };
                    for row in run.step_by(together) {
                        let part;
                        (part, bytes) = bytes.split_at(together * cols.len() * size);
                        file.write_all_at(part, start + ((row * width + first) * size) as u64)
                            .map_err(failed)?;
                    }
                }
                Ok(())
            })
        }))
    }

    /// Gives each named dataset its attributes, and the file its name. Every rank must call it.
    pub fn finish<'a>(
        self,
        notes: impl Iterator<Item = (&'a str, Vec<(&'static str, Attribute)>)>,
    ) -> Result<PathBuf> {
        let failed = |cause: std::io::Error| unwritable(ErrorKind::Io, self.path(), &cause);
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
        // Each node has its own cache, and the name must not reach the disk before the data.
        self.comm.agree_on(
            "flush the output",
            std::fs::File::open(&self.temporary).and_then(|file| file.sync_all()).map_err(failed),
        )?;
        self.comm.on_first("rename the output", || {
            self.destination.check()?;
            if let Ok(earlier) = std::fs::metadata(self.path()) {
                // Some file systems have no permissions to set.
                let _ = std::fs::set_permissions(&self.temporary, earlier.permissions());
            }
            std::fs::rename(&self.temporary, self.path()).map_err(failed)
        })?;
        Ok(self.path().into())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // Every rank tries, since the job may end before rank 0 gets here. After `finish` it is gone.
        let _ = std::fs::remove_file(&self.temporary);
    }
}

fn unwritable(kind: ErrorKind, path: &Path, why: &dyn fmt::Display) -> Error {
    Error::new(kind, format!("cannot write {}: {why}", path.display()))
}

/// The absolute name of the file that `path` leads to, so that a link is written through.
fn resolve(path: &Path) -> std::io::Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { break };
        path = path.parent().unwrap_or(&path).join(target);
    }
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if !path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            let missing = |cause| std::io::Error::other(format!("the folder {}: {cause}", folder.display()));
            Ok(folder.canonicalize().map_err(missing)?.join(name))
        }
        _ => Err(std::io::Error::other("it names a folder")),
    }
}

impl Destination {
    fn check(&self) -> Result<()> {
        let name = self.path.display();
        let existing = match std::fs::metadata(&self.path) {
            Ok(existing) => existing,
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            Err(cause) => return Err(unwritable(ErrorKind::Invalid, &self.path, &cause)),
        };
        ensure!(existing.is_file(), "cannot write {name}: it exists and is not a file");
        let is_it = |other: Metadata| (other.dev(), other.ino()) == (existing.dev(), existing.ino());
        let is_input = self.inputs.iter().any(|input| std::fs::metadata(input).is_ok_and(is_it));
        ensure!(
            self.force || !is_input,
            "the output {name} is a file that the job reads; name another, or give --force"
        );
        let is_ours =
            || raw::open(&self.path, OpenMode::Read).is_ok_and(|file| file.attr(FORMAT_KEY).is_ok());
        ensure!(
            self.force || is_ours(),
            "{name} exists and is not a Rankweave output; name another, or give --force"
        );
        Ok(())
    }
}

fn usual_type(cell: Cell) -> hdf5::Result<Option<Datatype>> {
    match cell {
        Cell::Number(number) => raw::datatype(number, &raw::usual_parts()).map(Some),
        Cell::Opaque(_) => Ok(None),
    }
}

/// Every dataset gets its place at once, so that writing it changes nothing else in the file.
fn lay_out(path: &Path, job: &str, slots: &[&Slot]) -> hdf5::Result<BTreeMap<String, u64>> {
    let (file, mut offsets) = (raw::open(path, OpenMode::CreateExcl)?, BTreeMap::new());
    file.new_attr::<i64>().create(FORMAT_KEY)?.write_scalar(&FORMAT)?;
    annotate(&file, "rankweave_version", &Attribute::Text(env!("CARGO_PKG_VERSION").into()))?;
    annotate(&file, "job", &Attribute::Text(job.into()))?;
    for slot in slots {
        let datatype = slot.datatype.clone().or(usual_type(slot.cell)?).ok_or("a record has no type")?;
        let builder = file
            .new_dataset_builder()
            .no_chunk()
            .alloc_time(Some(AllocTime::Early))
            .fill_time(FillTime::Never);
        let offset = builder.empty_as(datatype).shape(&slot.dims[..]).create(&*slot.name)?.offset();
        offsets.extend(offset.filter(|_| slot.datatype.is_none()).map(|offset| (slot.name.clone(), offset)));
    }
    close(file).map(|()| offsets)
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
        Attribute::Integers(values) => object.new_attr_builder().with_data(values).create(key).map(drop),
    }
}
