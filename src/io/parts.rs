//! The files that a dataset takes its values from: finding them, and seeing that they are all there and unchanged.

use std::collections::{BTreeSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hdf5::Dataset;

use super::lookup::{open, resolve};
use super::raw::{self, VirtualSource};
use super::slice::Positions;
use crate::error::{Result, ensure, error};

/// Where HDF5 looks, in turn, for the source `file` of a virtual dataset in `home`, as `H5Pset_virtual` documents.
fn places(home: &Path, file: &str) -> Vec<PathBuf> {
    if file == "." {
        return vec![home.into()];
    }
    let (file, beside) = (Path::new(file), home.parent().unwrap_or(Path::new("")));
    let relative = if file.is_absolute() { file.file_name().map_or(file, Path::new) } else { file };
    let prefixes = std::env::var("HDF5_VDS_PREFIX").unwrap_or_default();
    let prefixes = prefixes.split(':').filter(|prefix| !prefix.is_empty()).map(|prefix| {
        prefix
            .strip_prefix("${ORIGIN}")
            .map_or(prefix.into(), |rest| beside.join(rest.trim_start_matches('/')))
    });
    let folders = prefixes.chain([beside.into(), PathBuf::new()]);
    let as_given = file.is_absolute().then(|| file.into());
    as_given.into_iter().chain(folders.map(|folder| folder.join(relative))).collect()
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
            for VirtualSource { file, dataset: name, .. } in raw::virtual_sources(&list) {
                queue.extend(places(&home, &file).into_iter().map(|path| (path, name.clone())));
            }
        }
    }
    files
}

/// Fails if `dataset` is virtual, and a part of it that holds any of the `taken` positions is gone or has shrunk. HDF5
/// would give the fill value for that part. An error continues a sentence that names the dataset.
pub(super) fn check_parts(dataset: &Dataset, taken: &[Positions]) -> Result<()> {
    let (mut queue, mut seen) = (VecDeque::from([(dataset.clone(), Some(taken))]), BTreeSet::new());
    while let Some((whole, taken)) = queue.pop_front() {
        let home = PathBuf::from(whole.filename());
        let sources = whole.dcpl().map(|list| raw::virtual_sources(&list)).unwrap_or_default();
        // A mapping without a fixed extent is for parts that are yet to come.
        for (source, extent) in sources.iter().filter_map(|source| Some((source, source.extent.as_ref()?))) {
            let is_taken = taken.is_none_or(|taken| {
                let mut axes = taken.iter().zip(&extent.place);
                axes.all(|(taken, place)| taken.count_below(place.start) < taken.count_below(place.end))
            });
            if !is_taken {
                continue;
            }
            let lost = |how: &str| {
                error!(Invalid, "is a virtual dataset whose part {} in {} {how}", source.dataset, source.file)
            };
            let file = places(&home, &source.file).iter().find_map(|path| open(path).ok());
            let file = file.ok_or_else(|| lost("is lost: that file is missing or cannot be read"))?;
            let part =
                file.dataset(&source.dataset).map_err(|_| lost("is lost: the file has no such dataset"))?;
            let is_large_enough = part.size() >= extent.elements
                && extent.needed.iter().zip(part.shape()).all(|(&needed, len)| needed <= len);
            if !is_large_enough {
                return Err(lost(&format!("has the sizes {:?}, and so is too small", part.shape())));
            }
            let is_virtual = part.dcpl().is_ok_and(|list| !raw::virtual_sources(&list).is_empty());
            if is_virtual && seen.insert((Path::new(&part.filename()).canonicalize().ok(), part.name())) {
                queue.push_back((part, None));
            }
        }
    }
    Ok(())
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
