//! The folder in which an output is made, beside its place. Only rank 0 uses this.
//!
//! It holds the file and a journal, of JSON lines that are only ever appended. The journal's lock tells a draft that
//! is in use from one that was left. Where locks fail, renaming the folder still keeps two jobs from having one draft.

use std::fs::{DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Error, Result, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

const SUFFIX: &str = ".part";

pub(crate) struct Draft {
    pub folder: PathBuf,
    journal: File,
    /// `None` if the file system cannot tell.
    pub is_in_use: Option<bool>,
}

/// What the name of each of an output's drafts starts with. The journal has the whole name.
fn prefix(output: &Path) -> String {
    format!(
        ".{}.",
        String::from_iter(output.file_name().unwrap_or_default().to_string_lossy().chars().take(32))
    )
}

fn new_name(output: &Path) -> PathBuf {
    output.with_file_name(format!(
        "{}{:016x}{SUFFIX}",
        prefix(output),
        RandomState::new().hash_one(std::process::id())
    ))
}

/// Makes the names in a folder last. Some file systems have nothing to do, and say so with an error.
pub(super) fn flush_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

impl Draft {
    pub fn file_in(folder: &Path) -> PathBuf {
        folder.join("out.h5")
    }

    pub fn journal_in(folder: &Path) -> PathBuf {
        folder.join("journal")
    }

    fn open(folder: PathBuf, is_new: bool) -> Result<Self> {
        let journal =
            File::options().read(true).append(true).create_new(is_new).open(Self::journal_in(&folder))?;
        // SAFETY: the file is open.
        let is_in_use = match unsafe { libc::flock(journal.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } {
            0 => Some(false),
            _ => (Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock).then_some(true),
        };
        Ok(Self { folder, journal, is_in_use })
    }

    pub fn create(output: &Path) -> Result<Self> {
        let folder = new_name(output);
        DirBuilder::new().mode(0o700).create(&folder)?;
        let name = output.file_name().unwrap_or_default().to_string_lossy();
        let made = Self::open(folder.clone(), true).and_then(|draft| draft.append(&name).map(|()| draft));
        made.inspect_err(|_| drop(std::fs::remove_dir_all(folder)))
    }

    /// This user's drafts of an output. Those that are not in use are locked from here on.
    pub fn all_of(output: &Path) -> Vec<Self> {
        let (prefix, name) = (prefix(output), output.file_name().unwrap_or_default());
        let entries =
            output.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        let named = entries.filter(|entry| {
            entry.file_name().to_str().is_some_and(|name| name.starts_with(&prefix) && name.ends_with(SUFFIX))
        });
        // SAFETY: it has no preconditions.
        let own = named.filter(|entry| {
            entry.metadata().is_ok_and(|found| found.is_dir() && found.uid() == unsafe { libc::geteuid() })
        });
        // The name is written once its maker has the lock, so looking at that first cannot take the lock from it.
        let is_for_it = |folder: &PathBuf| {
            lines(folder)
                .next()
                .and_then(|line| serde_json::from_str::<String>(&line).ok())
                .is_some_and(|own| *own == *name)
        };
        own.map(|entry| entry.path())
            .filter(is_for_it)
            .filter_map(|folder| Self::open(folder, false).ok())
            .collect()
    }

    /// What was appended, without the lines that a crash has torn.
    pub fn entries<T: DeserializeOwned>(&self) -> Vec<T> {
        lines(&self.folder).skip(1).filter_map(|line| serde_json::from_str(&line).ok()).collect()
    }

    pub fn append(&self, entry: &impl Serialize) -> Result<()> {
        (&self.journal).write_all(format!("{}\n", serde_json::to_string(entry)?).as_bytes())
    }

    /// Takes it from whoever had it.
    pub fn claim(mut self, output: &Path) -> Result<Self> {
        let folder = new_name(output);
        std::fs::rename(&self.folder, &folder)?;
        self.folder = folder;
        // This ends a line that was torn.
        (&self.journal).write_all(b"\n").map(|()| self)
    }

    pub fn remove(self) {
        // NFS would keep an open file, and with it the folder.
        drop(self.journal);
        let _ = std::fs::remove_dir_all(self.folder);
    }
}

fn lines(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let lines =
        File::open(Draft::journal_in(folder)).into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    lines.map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).into())
}
