//! A draft's HDF5 file apart from its elements: where each dataset lies, and carrying finished ones into a resumed run.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use hdf5::dataset::{AllocTime, FillTime};
use hdf5::{Datatype, File, OpenMode};
use serde::{Deserialize, Serialize};

use super::attributes::{Attribute, annotate, write_packing};
use super::cell::Cell;
use super::names::FORMAT_KEY;
use super::raw;
use super::slot::{Elements, Slot, Written};
use crate::error::{Result, ensure, error};

const FORMAT: i64 = 1;

/// The extent of each dataset that is not empty, by name.
pub(super) type Extents = BTreeMap<String, Extent>;

#[derive(Serialize, Deserialize)]
pub(super) struct Extent {
    /// Where the dataset's elements are in the file.
    pub bytes: Range<u64>,
    /// Whether they are stored exactly as in memory, and so can be written without HDF5.
    pub is_plain: bool,
}

/// Where each of these datasets lies, unless it is empty.
pub(super) fn bytes_of(datasets: &[&Written], extents: &Extents) -> impl Iterator<Item = Range<u64>> {
    datasets.iter().filter_map(|written| extents.get(&written.name)).map(|extent| extent.bytes.clone())
}

/// Fails unless the file `earlier` has the `kept` datasets whole, and where `extents` puts them.
pub(super) fn check_resumable(earlier: &Path, kept: &[&Written], extents: &Extents) -> Result<()> {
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
pub(super) fn copy_ranges(from: &Path, to: &Path, ranges: &[Range<u64>]) -> std::io::Result<()> {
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
pub(super) fn transplant(fresh: &Path, old: &Path, extents: &Extents) -> std::io::Result<()> {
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

pub(super) fn usual_type(cell: Cell) -> hdf5::Result<Option<Datatype>> {
    match cell {
        Cell::Number(number) => raw::datatype(number, &raw::usual_parts()).map(Some),
        Cell::Opaque(_) => Ok(None),
    }
}

/// Creates the file with every dataset contiguous and allocated early, so that writing one changes nothing else in the
/// file. A dataset's offset depends only on the slots before it.
pub(super) fn lay_out(path: &Path, origin: &[(&str, Attribute)], slots: &[Slot]) -> hdf5::Result<Extents> {
    // A file with no slots is one that is added to. The others keep the library's default, which their drafts' offsets depend on.
    let file = if slots.is_empty() { raw::create_earliest(path) } else { raw::open(path, OpenMode::Create) }?;
    let mut extents = Extents::new();
    for slot in slots {
        let Elements { cell, datatype, .. } = &slot.elements;
        let is_plain = datatype.is_none();
        let datatype = datatype.clone().or(usual_type(*cell)?).ok_or("a record has no type")?;
        let builder = file
            .new_dataset_builder()
            .no_chunk()
            .alloc_time(Some(AllocTime::Early))
            .fill_time(FillTime::Never);
        let dataset = builder.empty_as(datatype).shape(&slot.dims[..]).create(&*slot.name)?;
        let bytes = dataset.offset().map(|start| start..start + dataset.storage_size());
        extents.extend(bytes.map(|bytes| (slot.name.clone(), Extent { bytes, is_plain })));
    }
    // The attributes come last, so that they move no dataset.
    describe(&file, origin, slots)?;
    close(file).map(|()| extents)
}

/// Writes the attributes that are known before any step has run.
pub(super) fn describe(file: &File, origin: &[(&str, Attribute)], slots: &[Slot]) -> hdf5::Result<()> {
    file.new_attr::<i64>().create(FORMAT_KEY)?.write_scalar(&FORMAT)?;
    annotate(file, "rankweave_version", &Attribute::Text(env!("CARGO_PKG_VERSION").into()))?;
    origin.iter().try_for_each(|(key, value)| annotate(file, key, value))?;
    slots.iter().try_for_each(|slot| write_packing(&*file.dataset(&slot.name)?, &slot.elements.packing))
}

pub(super) fn close(file: File) -> hdf5::Result<()> {
    file.flush().and(file.close())
}
