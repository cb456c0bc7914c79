//! The redo journal of an addition: a hidden file beside the HDF5 file. Only rank 0 uses it, with the file locked.
//!
//! While the addition writes past the file's old end, an empty file of the extension `adding` says that what lies there
//! is disposable. That file is then filled with the patches to the old part, and renamed to the extension `redo`. From
//! that moment the addition counts as made: if it is interrupted, the next one, or the next read, applies the patches.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::destination::unwritable;
use super::draft::flush_folder;
use crate::error::{ErrorKind, Result};

/// It starts a journal, and has the number of its format. The rest is a [`Redo`] in postcard's encoding.
const SIGNATURE: &[u8] = b"rankweave redo 1\n";

/// One write to the old part of the file.
#[derive(Serialize, Deserialize)]
pub(super) struct Patch {
    pub address: u64,
    pub old: Vec<u8>,
    pub new: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Redo {
    /// The length of the file with the addition.
    len: u64,
    patches: Vec<Patch>,
}

impl Redo {
    /// Whether `file` is still as this addition left it. Another program may have changed or replaced it since.
    fn is_for(&self, file: &File) -> io::Result<bool> {
        if file.metadata()?.len() != self.len {
            return Ok(false);
        }
        for Patch { address, old, new } in &self.patches {
            let mut found = vec![0; old.len()];
            file.read_exact_at(&mut found, *address)?;
            // A write may be torn, and a place may be patched twice.
            let is_known = |(at, byte): (usize, &u8)| {
                let mut others = self.patches.iter().filter(|other| other.address == *address);
                [old[at], new[at]].contains(byte) || others.any(|other| other.new.get(at) == Some(byte))
            };
            if !found.iter().enumerate().all(is_known) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn apply(&self, file: &File) -> io::Result<()> {
        self.patches.iter().try_for_each(|patch| file.write_all_at(&patch.new, patch.address))?;
        file.sync_all()
    }
}

#[derive(Clone)]
pub(super) struct Journal {
    begun: PathBuf,
    committed: PathBuf,
}

impl Journal {
    pub fn beside(file: &Path) -> Self {
        const LONGEST_NAME: usize = 240;
        let mut name = file.file_name().unwrap_or_default().to_string_lossy();
        if name.len() > LONGEST_NAME {
            let mut checksum = flate2::Crc::new();
            checksum.update(name.as_bytes());
            name = format!("{}.{:08x}", String::from_iter(name.chars().take(32)), checksum.sum()).into();
        }
        let [begun, committed] =
            ["adding", "redo"].map(|extension| file.with_file_name(format!(".{name}.{extension}")));
        Self { begun, committed }
    }

    /// Completes an addition that was interrupted after it counted as made.
    fn recover(&self, file: &File) -> io::Result<()> {
        let bytes = match std::fs::read(&self.committed) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
            other => other?,
        };
        let redo = bytes.strip_prefix(SIGNATURE).and_then(|rest| postcard::from_bytes::<Redo>(rest).ok());
        let unknown = || {
            io::Error::other(format!("{} is no journal that this version knows", self.committed.display()))
        };
        let redo = redo.ok_or_else(unknown)?;
        if redo.is_for(file)? {
            redo.apply(file)?;
        } else {
            log::warn!("{} is dropped: its file has been changed by other means", self.committed.display());
        }
        std::fs::remove_file(&self.committed)
    }

    /// Whether an addition was interrupted before it counted as made.
    pub fn has_begun(&self) -> bool {
        self.begun.exists()
    }

    pub fn begin(&self) -> io::Result<()> {
        File::create(&self.begun).map(drop)
    }

    /// Takes back an addition to a file that had `len` bytes, unless it counts as made. No rank may be writing.
    pub fn cancel(&self, file: &File, len: u64) {
        if self.has_begun() && file.set_len(len).is_ok() {
            let _ = std::fs::remove_file(&self.begun);
        }
    }

    /// Applies `patches`. All that they point to must be on the disk.
    pub fn commit(&self, file: &File, patches: Vec<Patch>) -> io::Result<()> {
        let (redo, mut journal) = (Redo { len: file.metadata()?.len(), patches }, File::create(&self.begun)?);
        journal.write_all(&postcard::to_extend(&redo, SIGNATURE.to_vec()).map_err(io::Error::other)?)?;
        journal.sync_all()?;
        drop(journal);
        std::fs::rename(&self.begun, &self.committed)?;
        self.committed.parent().into_iter().for_each(flush_folder);
        let applied = redo.apply(file).and_then(|()| std::fs::remove_file(&self.committed));
        applied.map_err(|cause| {
            io::Error::other(format!("{cause}; the next read or addition will complete this one"))
        })
    }
}

/// Opens a file that no other program is using through HDF5 or adding to, and completes any interrupted addition.
///
/// It takes the lock that HDF5 takes. Where the file system has no locks, it goes on without.
pub(super) fn open_locked(path: &Path) -> Result<File> {
    let refused = |why: &dyn std::fmt::Display| unwritable(ErrorKind::Invalid, path, why);
    let file = File::options().read(true).write(true).open(path).map_err(|cause| refused(&cause))?;
    // SAFETY: the file is open.
    let has_lock = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } == 0;
    if !has_lock && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock {
        return Err(refused(&"a program has it open"));
    }
    if file.metadata().map(|it| it.ino()).ok() != path.metadata().map(|it| it.ino()).ok() {
        return Err(refused(&"another program has just replaced it"));
    }
    Journal::beside(path).recover(&file).map_err(|cause| unwritable(ErrorKind::Io, path, &cause))?;
    Ok(file)
}

/// Makes sure that a file which is to be read has all of its latest addition, or none.
pub(super) fn complete(path: &Path) -> Result<()> {
    match path.canonicalize() {
        Ok(path) if Journal::beside(&path).committed.exists() => {
            open_locked(&path).map(drop).map_err(|why| why.within("an addition to the file is not complete"))
        }
        _ => Ok(()),
    }
}
