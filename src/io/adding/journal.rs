//! The redo journal of an addition: a hidden file beside the HDF5 file. Only rank 0 uses it, with the file locked.
//!
//! While the addition writes past the file's old end, an empty file of the extension `adding` says that what lies there
//! is disposable. That file is then filled with the patches to the old part, and renamed to the extension `redo`. From
//! that moment the addition counts as made: if it is interrupted, the next one applies the patches.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::io::draft::flush_folder;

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
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let [begun, committed] =
            ["adding", "redo"].map(|extension| file.with_file_name(format!(".{name}.{extension}")));
        Self { begun, committed }
    }

    /// Completes an addition that was interrupted after it counted as made.
    pub fn recover(&self, file: &File) -> io::Result<()> {
        let bytes = match std::fs::read(&self.committed) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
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

    /// Ends an addition that has not been committed.
    pub fn cancel(&self) {
        let _ = std::fs::remove_file(&self.begun);
    }

    /// Applies `patches`. All that they point to must be on the disk.
    pub fn commit(&self, file: &File, patches: Vec<Patch>) -> io::Result<()> {
        let (redo, mut journal) = (Redo { len: file.metadata()?.len(), patches }, File::create(&self.begun)?);
        journal.write_all(&postcard::to_extend(&redo, SIGNATURE.to_vec()).map_err(io::Error::other)?)?;
        journal.sync_all()?;
        drop(journal);
        std::fs::rename(&self.begun, &self.committed)?;
        self.committed.parent().into_iter().for_each(flush_folder);
        redo.apply(file).and_then(|()| std::fs::remove_file(&self.committed))
    }
}
