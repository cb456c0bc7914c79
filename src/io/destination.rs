//! The name that an output is to have, and whether a file of that name may be replaced.

use std::fmt;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hdf5::OpenMode;

use super::names::FORMAT_KEY;
use super::raw;
use crate::error::{Error, ErrorKind, Result, ensure, printable};

pub(super) fn unwritable(kind: ErrorKind, path: &Path, why: &dyn fmt::Display) -> Error {
    Error::new(kind, printable(format_args!("cannot write {}: {why}", path.display())))
}

pub(crate) struct Destination {
    /// Absolute, and with links followed.
    pub path: PathBuf,
    inputs: Vec<PathBuf>,
    /// Whether any existing file may be replaced. `None` if the caller has no `--force` for an error to suggest.
    force: Option<bool>,
    /// Whether no file may be replaced, not even an output.
    pub(super) must_be_free: bool,
}

impl Destination {
    pub fn new(given: &Path, inputs: Vec<PathBuf>, force: Option<bool>) -> Result<Self> {
        let path = resolve(given).map_err(|cause| unwritable(ErrorKind::Invalid, given, &cause))?;
        ensure!(path.to_str().is_some(), "cannot write {}: its name is not UTF-8", path.display());
        let destination = Self { path, inputs, force, must_be_free: false };
        destination.check().map(|()| destination)
    }

    /// Gives the file `whole` this name.
    pub(super) fn publish(&self, whole: &Path) -> Result<()> {
        // Unlike a rename, a link fails if the name is taken. Some file systems have no links.
        if self.must_be_free && std::fs::hard_link(whole, &self.path).is_ok() {
            return Ok(());
        }
        self.check()?;
        if let Ok(earlier) = std::fs::metadata(&self.path) {
            // Some file systems have no permissions to set.
            let _ = std::fs::set_permissions(whole, earlier.permissions());
        }
        std::fs::rename(whole, &self.path).map_err(|cause| unwritable(ErrorKind::Io, &self.path, &cause))
    }

    pub fn check(&self) -> Result<()> {
        let name = self.path.display();
        let existing = match std::fs::metadata(&self.path) {
            Ok(existing) => existing,
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            Err(cause) => return Err(unwritable(ErrorKind::Invalid, &self.path, &cause)),
        };
        ensure!(existing.is_file(), "cannot write {name}: it exists and is not a file");
        ensure!(!self.must_be_free, "cannot write {name}: another program has just created it");
        if self.force == Some(true) {
            return Ok(());
        }
        let way_out = if self.force.is_some() { "name another, or give --force" } else { "name another" };
        let is_it = |other: Metadata| (other.dev(), other.ino()) == (existing.dev(), existing.ino());
        let is_input = self.inputs.iter().any(|input| std::fs::metadata(input).is_ok_and(is_it));
        ensure!(!is_input, "the output {name} is a file that the job reads; {way_out}");
        let is_ours = raw::open(&self.path, OpenMode::Read).is_ok_and(|file| file.attr(FORMAT_KEY).is_ok());
        ensure!(is_ours, "{name} exists and is not a Rankweave output; {way_out}");
        Ok(())
    }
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
