//! Rank 0's hold on the file that is added to. All of HDF5's changes to it go through here.

use std::fmt;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hdf5::OpenMode;
use hdf5::file::FileSpaceStrategy;

use super::change::Note;
use super::driver::{SharedOverlay, open_overlay};
use super::overlay::{Overlay, Placing};
use crate::error::{Error, ErrorKind, Result};
use crate::io::destination::unwritable;
use crate::io::redo::Journal;
use crate::io::{attributes, lookup, raw};

/// A chunk that needs a place in the file.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct Unplaced {
    /// The indices of its first element.
    pub origin: Vec<usize>,
    /// The bytes that are stored.
    pub len: usize,
}

/// Whether HDF5 would put new things into the old part of a file, as it does if that records its free space.
pub(super) fn reuses_space(path: &Path) -> Result<bool> {
    let strategy = lookup::open(path)?.fcpl().and_then(|list| list.get_file_space_strategy());
    let strategy = strategy.map_err(|cause| unwritable(ErrorKind::Invalid, path, &raw::cause(&cause)))?;
    Ok(matches!(strategy, FileSpaceStrategy::FreeSpaceManager { paged, persist, .. } if paged || persist))
}

pub(super) struct Editor {
    /// The name for messages.
    path: PathBuf,
    overlay: SharedOverlay,
    /// Present for a change in place.
    journal: Option<Journal>,
    /// Whether space that HDF5 allocates holds zeros.
    pub has_clean_space: bool,
}

impl Editor {
    /// For the file `draft`, which nobody reads until it has the name `path`.
    pub fn of_draft(path: &Path, draft: &Path, is_new: bool) -> Result<Self> {
        let file = File::options().read(true).write(true).open(draft);
        let overlay = Overlay::new(file.map_err(|cause| unwritable(ErrorKind::Io, path, &cause))?, 0);
        Ok(Self {
            path: path.into(),
            overlay: Arc::new(overlay.into()),
            journal: None,
            has_clean_space: is_new,
        })
    }

    /// For a locked file that stays as it is until the [`commit`](Self::commit).
    pub fn in_place(path: &Path, file: File) -> Result<Self> {
        let (journal, failed) = (Journal::beside(path), |cause| unwritable(ErrorKind::Io, path, &cause));
        let len = file.metadata().map_err(failed)?.len();
        let overlay = Arc::new(Overlay::new(file, len).into());
        let mut editor = Self { path: path.into(), overlay, journal: None, has_clean_space: true };
        // Bytes after the end that the file states are dropped only if they are known to be of an interrupted addition.
        if journal.has_begun() {
            let stated = editor.edit(|_| Ok(editor.overlay.lock().end))?;
            let mut overlay = editor.overlay.lock();
            overlay.kept = stated;
            overlay.file.set_len(stated).map_err(failed)?;
        }
        journal
            .begin()
            .map_err(|cause| unwritable(ErrorKind::Invalid, path, &format!("its folder: {cause}")))?;
        editor.journal = Some(journal);
        Ok(editor)
    }

    /// Opens the file, calls `change`, and closes it. On closing, HDF5 forgets the space that it has freed, which the
    /// file as it was may still need. So it must free and allocate space of one kind in different calls of this.
    pub fn edit<T>(&self, change: impl FnOnce(&hdf5::File) -> hdf5::Result<T>) -> Result<T> {
        let outcome = open_overlay(&self.overlay).and_then(|file| {
            if self.journal.is_some() {
                // The file may be longer than it states.
                let mut overlay = self.overlay.lock();
                overlay.end = overlay.end.max(overlay.kept);
            }
            let outcome = change(&file).and_then(|value| self.check_length(&file).map(|()| value));
            let closed = file.close();
            outcome.and_then(|value| closed.map(|()| value))
        });
        match self.overlay.lock().failure.take() {
            Some(failure) => Err(self.failed(&failure)),
            None => outcome.map_err(|cause| unwritable(ErrorKind::Invalid, &self.path, &raw::cause(&cause))),
        }
    }

    /// HDF5 would store an address that is too long for the file without its upper bytes.
    fn check_length(&self, file: &hdf5::File) -> hdf5::Result<()> {
        let sizes = file.fcpl()?.get_sizes()?;
        let bytes = (sizes.sizeof_addr as u32).min(sizes.sizeof_size as u32);
        match self.overlay.lock().end.checked_shr(8 * bytes) {
            None | Some(0) => Ok(()),
            Some(_) => Err(format!("it would outgrow its addresses and lengths of {bytes} bytes").into()),
        }
    }

    /// Sets an attribute. Returns false if the patches for that cannot be ordered safely.
    pub fn annotate(&self, Note { object, key, value }: &Note) -> Result<bool> {
        let before = self.overlay.lock().held_headers();
        let has_deleted = self.edit(|file| {
            let holder = attributes::holder(file, object)?;
            match holder.attr(key).ok().map(|old| attributes::overwrite(&old, value)).transpose()? {
                Some(true) => Ok(false),
                Some(false) => holder
                    .delete_attr(key)
                    .and_then(|()| attributes::annotate(&holder, key, value))
                    .map(|()| true),
                None => attributes::annotate(&holder, key, value).map(|()| false),
            }
        })?;
        // After a deletion, HDF5 may move other messages between the blocks of the object's header.
        let changed =
            self.overlay.lock().held_headers().iter().filter(|block| !before.contains(block)).count();
        Ok(!has_deleted || changed <= 1)
    }

    fn failed(&self, why: &dyn fmt::Display) -> Error {
        unwritable(ErrorKind::Io, &self.path, why)
    }

    /// Enters a chunk in a dataset's index, and returns the address that its bytes must be written to.
    fn place(&self, dataset: &hdf5::Dataset, origin: &[usize], placeholder: &[u8]) -> hdf5::Result<u64> {
        self.overlay.lock().placing = Some(Placing { len: placeholder.len(), addresses: Vec::new() });
        let outcome = raw::write_chunk(dataset, origin, placeholder);
        let placing = self.overlay.lock().placing.take();
        match placing.as_ref().map(|placing| &placing.addresses[..]) {
            Some(&[address]) => outcome.map(|()| address),
            _ => outcome.and(Err("this HDF5 does not write a chunk in one piece".into())),
        }
    }

    /// The addresses for `chunks` of a dataset.
    ///
    /// An uncompressed chunk that exists keeps its place, and its old elements are written again unchanged. A
    /// compressed one must not overwrite what the file as it was still needs.
    pub fn place_all(&self, name: &str, chunks: &[Unplaced], are_compressed: bool) -> Result<Vec<u64>> {
        // It is never read, and so takes no memory.
        let zeros = vec![0; chunks.iter().map(|chunk| chunk.len + 1).max().unwrap_or(0)];
        let is_taken = |address: u64| are_compressed && address < self.overlay.lock().kept;
        let mut addresses = Vec::new();
        while addresses.len() < chunks.len() {
            let unsettled = self.edit(|file| {
                let dataset = file.dataset(name)?;
                for chunk in &chunks[addresses.len()..] {
                    match self.place(&dataset, &chunk.origin, &zeros[..chunk.len])? {
                        address if is_taken(address) => return Ok(Some(chunk)),
                        address => addresses.push(address),
                    }
                }
                Ok(None)
            })?;
            // One byte more fits none of the space that HDF5 then knows of, and so moves the chunk to the end.
            if let Some(Unplaced { origin, len }) = unsettled
                && is_taken(self.edit(|file| self.place(&file.dataset(name)?, origin, &zeros[..len + 1]))?)
            {
                return Err(self.failed(&"this HDF5 puts a new chunk over an old one"));
            }
        }
        Ok(addresses)
    }

    /// The work that makes the changes part of the file. All ranks' data must be on the disk when it starts.
    pub fn commit(&self) -> Result<impl FnOnce() -> io::Result<()> + Send + use<>> {
        let length_size = self.edit(|file| Ok(file.fcpl()?.get_sizes()?.sizeof_size as usize))?;
        let (journal, overlay) = (self.journal.clone(), self.overlay.clone());
        Ok(move || {
            let mut overlay = overlay.lock();
            let patches = overlay.take_patches(length_size)?;
            journal.map_or(Ok(()), |journal| journal.commit(&overlay.file, patches))
        })
    }

    /// Takes back a change in place that has not been committed. No rank may be writing.
    pub fn cancel(&self) {
        let overlay = self.overlay.lock();
        self.journal.iter().for_each(|journal| journal.cancel(&overlay.file, overlay.kept));
    }
}

/// The old state of a dataset, for the elements that an addition keeps of a chunk.
pub(super) fn open_old(path: &Path, name: &str) -> hdf5::Result<hdf5::Dataset> {
    raw::open(path, OpenMode::Read)?.dataset(name)
}
