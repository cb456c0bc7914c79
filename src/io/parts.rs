//! The files that a dataset takes its values from: finding them, and seeing that they are all there and unchanged.

use std::collections::{BTreeSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hdf5::Dataset;
use serde::{Deserialize, Serialize};

use super::lookup::{open, resolve};
use super::mappings::{VirtualSource, virtual_sources};
use super::raw;
use super::selection::Stripes;
use super::slice::Positions;
use crate::error::{Result, ensure, error};

/// The folder that one of HDF5's prefixes names. `${ORIGIN}` at its start is the folder of the file `home`.
fn expand(prefix: &str, home: &Path) -> PathBuf {
    let beside = |rest: &str| home.with_file_name(rest.trim_start_matches('/'));
    prefix.strip_prefix("${ORIGIN}").map_or(prefix.into(), beside)
}

/// Where HDF5 looks, in turn, for the source `file` of a virtual dataset in `home`, as `H5Pset_virtual` documents.
fn places(home: &Path, file: &str) -> Vec<PathBuf> {
    if file == "." {
        return vec![home.into()];
    }
    let (file, beside) = (Path::new(file), home.parent().unwrap_or(Path::new("")));
    let relative = if file.is_absolute() { file.file_name().map_or(file, Path::new) } else { file };
    let prefixes = std::env::var("HDF5_VDS_PREFIX").unwrap_or_default();
    let prefixes = prefixes.split(':').filter(|prefix| !prefix.is_empty()).map(|prefix| expand(prefix, home));
    let beside_target = home.canonicalize().ok().and_then(|real| Some(real.parent()?.into()));
    let folders = prefixes.chain([beside.into(), PathBuf::new()]).chain(beside_target);
    let as_given = file.is_absolute().then(|| file.into());
    as_given.into_iter().chain(folders.map(|folder| folder.join(relative))).collect()
}

/// HDF5 opens the parts of a virtual dataset that may grow by itself, with its default locking. It then refuses to open
/// them again without that.
fn open_part(path: &Path) -> Option<hdf5::File> {
    let with_default_locking = || hdf5::FileBuilder::new().with_fapl(|list| list.sec2()).open(path).ok();
    open(path).ok().or_else(|| path.is_file().then(with_default_locking)?)
}

/// `path`, and the files that a dataset in it may take its values from: through an external link, as a
/// virtual dataset at any depth, or as raw external storage.
pub(crate) fn files_behind(path: &Path, name: &str) -> Vec<PathBuf> {
    let (mut files, mut seen) = (Vec::new(), BTreeSet::new());
    let mut queue = VecDeque::from([(PathBuf::from(path), String::from(name))]);
    while let Some((path, name)) = queue.pop_front() {
        files.push(path.clone());
        let is_new = path.canonicalize().is_ok_and(|real| seen.insert((real, name.clone())));
        let find = || {
            let file = open(&path).ok()?;
            file.dataset(&resolve(&file, &path, &name).ok()?).ok()
        };
        let Some(dataset) = is_new.then(find).flatten() else { continue };
        let home = PathBuf::from(dataset.filename());
        files.push(home.clone());
        if let Ok(list) = dataset.dcpl() {
            let external = list.external().into_iter();
            files.extend(external.flat_map(|part| [home.with_file_name(&part.name), part.name.into()]));
            for VirtualSource { file, dataset: name, .. } in virtual_sources(&list) {
                queue.extend(places(&home, &file).into_iter().map(|path| (path, name.clone())));
            }
        }
    }
    files
}

/// Fails if a part of `dataset` that holds any of the `taken` positions is gone or has shrunk. HDF5 would give zeros or
/// the fill value for that part. An error continues a sentence that names the dataset.
pub(super) fn check_parts(dataset: &Dataset, taken: &[Positions]) -> Result<()> {
    check_external(dataset, Some(taken))?;
    let (mut queue, mut seen) = (VecDeque::from([(dataset.clone(), Some(taken))]), BTreeSet::new());
    while let Some((whole, taken)) = queue.pop_front() {
        let home = PathBuf::from(whole.filename());
        let all = Vec::from_iter(whole.shape().into_iter().map(|len| Positions { start: 0, step: 1, len }));
        let is_taken = |source: &VirtualSource| {
            let meets = |place: &Vec<Stripes>| {
                place.iter().zip(taken.unwrap_or(&all)).all(|(it, &taken)| it.meets(taken))
            };
            !source.is_pattern && source.place.as_ref().is_some_and(meets)
        };
        for source in whole.dcpl().iter().flat_map(|list| virtual_sources(list)).filter(is_taken) {
            let lost = |how: &str| {
                error!(Invalid, "is a virtual dataset whose part {} in {} {how}", source.dataset, source.file)
            };
            let file = places(&home, &source.file).iter().find_map(|path| open_part(path));
            let file = file.ok_or_else(|| lost("is lost: that file is missing or cannot be read"))?;
            let part =
                file.dataset(&source.dataset).map_err(|_| lost("is lost: the file has no such dataset"))?;
            let is_large_enough = part.size() >= source.elements
                && source.needed.iter().zip(part.shape()).all(|(&needed, len)| needed <= len);
            if !is_large_enough {
                return Err(lost(&format!("has the sizes {:?}, and so is too small", part.shape())));
            }
            check_external(&part, None).map_err(|why| lost(&why.to_string()))?;
            let is_virtual = part.dcpl().is_ok_and(|list| !virtual_sources(&list).is_empty());
            if is_virtual && seen.insert((Path::new(&part.filename()).canonicalize().ok(), part.name())) {
                queue.push_back((part, None));
            }
        }
    }
    Ok(())
}

/// Fails if `dataset` is stored in raw files, and one of them ends before the last of the `taken` positions.
fn check_external(dataset: &Dataset, taken: Option<&[Positions]>) -> Result<()> {
    let Ok((list, datatype)) = dataset.dcpl().and_then(|list| Ok((list, dataset.dtype()?))) else {
        return Ok(());
    };
    let elements = match taken {
        _ if list.external().is_empty() => return Ok(()),
        Some(taken) if taken.iter().any(|axis| axis.len == 0) => 0,
        Some(taken) => {
            1 + taken
                .iter()
                .zip(dataset.shape())
                .fold(0, |last, (axis, len)| last * len + axis.at(axis.len - 1))
        }
        None => dataset.size(),
    };
    let (mut left, home) = (elements.saturating_mul(datatype.size()), PathBuf::from(dataset.filename()));
    let folder = expand(&std::env::var("HDF5_EXTFILE_PREFIX").unwrap_or_default(), &home);
    for part in list.external() {
        // A size of 0 stands for all the rest.
        let needed = if part.size == 0 { left } else { left.min(part.size) };
        left -= needed;
        let (name, end) = (&part.name, (part.offset + needed) as u64);
        let len = folder.join(name).metadata().map_or(0, |found| found.len());
        ensure!(
            needed == 0 || len >= end,
            "is stored in {name}, which is missing or has fewer than {end} bytes"
        );
    }
    Ok(())
}

/// The unit in which a dataset is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Chunk {
    pub dims: Vec<usize>,
    pub bytes: usize,
    /// Whether it is compressed or otherwise filtered, and so can only be read whole.
    pub is_filtered: bool,
}

/// The chunk of a dataset. That of a virtual one is taken to be its first part's, along its last axes. If the parts
/// are not aligned to that, a chunk is still read only a few times.
pub(super) fn chunk_of(dataset: &Dataset) -> Option<Chunk> {
    let own = |dataset: &Dataset| {
        let dims = dataset.chunk()?;
        let bytes = dims.iter().product::<usize>() * dataset.dtype().ok()?.size();
        Some(Chunk { dims, bytes, is_filtered: !raw::filters(dataset).ok()?.is_empty() })
    };
    own(dataset).or_else(|| {
        let VirtualSource { file, dataset: name, .. } =
            virtual_sources(&*dataset.dcpl().ok()?).into_iter().next()?;
        let file = places(Path::new(&dataset.filename()), &file).iter().find_map(|path| open_part(path))?;
        let mut chunk = own(&file.dataset(&name).ok()?)?;
        chunk.dims.reverse();
        chunk.dims.resize(dataset.ndim(), 1);
        chunk.dims.reverse();
        Some(chunk)
    })
}

/// The files behind a dataset, as they were at one time.
#[derive(Clone, Debug, Default)]
pub(super) struct Snapshot(Vec<(PathBuf, Option<Version>)>);

/// What tells one state of a file from another.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Version {
    inode: u64,
    len: u64,
    modified: SystemTime,
}

fn version_of(path: &Path) -> Option<Version> {
    let found = path.metadata().ok()?;
    Some(Version { inode: found.ino(), len: found.len(), modified: found.modified().ok()? })
}

impl Snapshot {
    pub fn take(path: &Path, name: &str) -> Self {
        let files = BTreeSet::from_iter(files_behind(path, name));
        Self(files.into_iter().map(|file| (file.clone(), version_of(&file))).collect())
    }

    pub fn check_unchanged(&self) -> Result<()> {
        for (file, version) in &self.0 {
            ensure!(version_of(file) == *version, "{} has changed since it was first opened", file.display());
        }
        Ok(())
    }
}
