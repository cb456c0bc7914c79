//! Writes arrays, scalars and attributes to a new file, or adds them to one that exists.
//!
//! An addition is a transaction. HDF5 runs on rank 0 alone, over an [`overlay`] of the file, and says where the elements
//! go. All ranks write them there, past the file's old end. Only then does rank 0 patch the few old structures that
//! must point to the new, behind a [`redo`] journal. `docs/arrays.md` has the limits.

mod change;
mod chunks;
mod contiguous;
mod dataset;
mod driver;
mod editor;
mod overlay;
mod writer;

use std::path::Path;

pub(super) use change::{Change, Data, Note, Part, Storage};
use editor::{Editor, reuses_space};
use writer::Writer;

use super::attributes::Attribute;
use super::compression::Compression;
use super::destination::{Destination, unwritable};
use super::io_task::IoTask;
use super::output::Output;
use super::redo;
use crate::comm::Comm;
use crate::error::{ErrorKind, Result};

/// What all ranks are to write together. They have agreed on it.
pub(super) struct Addition<'c, 'a> {
    pub comm: &'c Comm,
    pub changes: &'c [Change<'a>],
    pub notes: &'c [Note],
}

/// How a file is written.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
enum Way {
    /// As a new file, which may replace an earlier output.
    Replacing,
    /// As a new file, whose name must stay free.
    New,
    InPlace,
    InCopy,
}

impl Addition<'_, '_> {
    /// Writes a new file, which replaces an earlier output of that name once it is whole.
    pub fn write(&self, path: &Path) -> Result<()> {
        self.in_draft(path, Way::Replacing)
    }

    /// Adds to a file, which is created if there is none.
    pub fn add(&self, path: &Path) -> Result<()> {
        let mut locked = None;
        let (path, way) = self.comm.on_first("open a file", || {
            let path = Destination::new(path, Vec::new(), Some(true))?.path;
            if !path.exists() {
                return Ok((path, Way::New));
            }
            locked = Some(redo::open_locked(&path)?);
            let way = if reuses_space(&path)? { Way::InCopy } else { Way::InPlace };
            Ok((path, way))
        })?;
        if way != Way::InPlace {
            return self.in_draft(&path, way);
        }
        // The editor holds the lock to the end.
        let mut editor = None;
        let begin = || locked.map(|file| Editor::in_place(&path, file)).transpose().map(|it| editor = it);
        let is_done =
            self.comm.on_first("begin to add", begin).and_then(|()| self.in_place(&path, editor.as_ref()));
        // After a timeout another rank may still be writing. The next addition then cleans up.
        if is_done.as_ref().map_or_else(|failure| failure.is_agreed(), |is_done| !is_done) {
            editor.iter().for_each(Editor::cancel);
        }
        if is_done? { Ok(()) } else { self.in_draft(&path, Way::InCopy) }
    }

    /// Does `work` on each rank that has any. It has no time limit, as it lasts as long as the disk needs.
    fn on_disk(
        &self,
        path: &Path,
        work: Option<impl FnOnce() -> std::io::Result<()> + Send + 'static>,
    ) -> Result<()> {
        let path = path.to_owned();
        let task = IoTask::start(self.comm, "write behind", "flush".into(), move |_| {
            work.map_or(Ok(()), |work| work()).map_err(|cause| unwritable(ErrorKind::Io, &path, &cause))
        });
        task.finish(self.comm)
    }

    /// Returns false if it cannot be done safely.
    fn in_place(&self, path: &Path, editor: Option<&Editor>) -> Result<bool> {
        let writer = Writer::new(self.comm, path, path, editor)?;
        if !writer.write_all(self.changes, self.notes)? {
            return Ok(false);
        }
        let file = writer.into_file();
        // Each node has a page cache of its own.
        self.on_disk(path, Some(move || file.sync_all()))?;
        let commit = self.comm.agree_on("commit", editor.map(Editor::commit).transpose())?;
        self.on_disk(path, commit).map(|()| true)
    }

    fn in_draft(&self, path: &Path, way: Way) -> Result<()> {
        let is_copy = way == Way::InCopy;
        let find = || {
            let mut destination = Destination::new(path, Vec::new(), is_copy.then_some(true))?;
            destination.must_be_free = way == Way::New;
            Ok((destination, None))
        };
        let output = Output::create(self.comm, &[("job", Attribute::Text(String::new()))], &[], &[], find)?;
        let (is_first, draft) = (self.comm.rank() == 0, output.unfinished());
        if is_copy {
            let (from, to) = (path.to_owned(), draft.to_owned());
            self.on_disk(path, is_first.then_some(move || std::fs::copy(from, to).map(drop)))?;
        }
        let editor = is_first.then(|| Editor::of_draft(path, draft, !is_copy)).transpose();
        let editor = self.comm.agree_on("open a draft", editor)?;
        let writer = Writer::new(self.comm, path, draft, editor.as_ref())?;
        writer.write_all(self.changes, self.notes)?;
        let file = writer.into_file();
        drop(editor);
        self.on_disk(path, Some(move || file.sync_all()))?;
        output.finish(std::iter::empty(), Compression::None).map(drop)
    }
}
