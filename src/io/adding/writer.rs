//! Takes all ranks through the changes of an addition. Rank 0 finds places in the file, and all ranks write to them.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;

use super::change::{Change, Data, Note};
use super::chunks::{Chunk, Chunker};
use super::contiguous;
use super::dataset::{Chunking, Form, Room};
use super::editor::{Editor, Unplaced, open_old};
use crate::array::Piece;
use crate::comm::{Agreement, Comm};
use crate::error::{Error, ErrorKind, Result};
use crate::io::destination::unwritable;
use crate::io::rounds::Rounds;
use crate::io::{file_system, raw};
use crate::memory::Region;
use crate::progress;
use crate::transport::{decode, encode};

pub(super) struct Writer<'w> {
    comm: &'w Comm,
    /// The file as it was, which keeps its name throughout.
    path: &'w Path,
    /// The file that is written: that one, or a draft.
    file: File,
    /// Only rank 0 has it.
    editor: Option<&'w Editor>,
    /// How many ranks write.
    workers: usize,
}

impl<'w> Writer<'w> {
    /// Every rank must call it, as they must the other methods.
    pub fn new(comm: &'w Comm, path: &'w Path, written: &Path, editor: Option<&'w Editor>) -> Result<Self> {
        let file = File::options().read(true).write(true).open(written);
        let file = file.map_err(|cause| unwritable(ErrorKind::Invalid, path, &cause));
        let workers = if file_system::needs_one_writer(comm, file.as_ref().map_err(Clone::clone))? {
            1
        } else {
            comm.size()
        };
        Ok(Self { comm, path, file: file?, editor, workers })
    }

    fn failed(&self, why: &dyn fmt::Display) -> Error {
        unwritable(ErrorKind::Io, self.path, why)
    }

    fn editor(&self) -> &Editor {
        self.editor.expect("rank 0 has the editor")
    }

    /// Returns false, with no element written, if the file cannot be changed in place.
    pub fn write_all(&self, changes: &[Change<'_>], notes: &[Note]) -> Result<bool> {
        // All that may be refused comes before the first element, which may overwrite an old one.
        let (mut touched, mut rooms) = (Vec::new(), Vec::new());
        for change in changes {
            rooms.push(
                self.comm
                    .on_first("make room in a file", || change.make_room(self.editor(), &mut touched))?,
            );
        }
        let annotate =
            || notes.iter().try_fold(true, |is_safe, note| Ok(is_safe && self.editor().annotate(note)?));
        if !self.comm.on_first("set attributes", annotate)? {
            return Ok(false);
        }
        for (Change { name, data, .. }, room) in changes.iter().zip(&rooms) {
            match data {
                Data::Array(piece) => self.write(name, room, piece)?,
                Data::Scalar(bytes) => {
                    self.write(name, room, &Piece::on_first(self.comm, Region::of(bytes))?)?
                }
                Data::Zeros(_) => {}
            }
        }
        Ok(true)
    }

    fn write(&self, name: &str, room: &Room, piece: &Piece<'_>) -> Result<()> {
        let address = match &room.form {
            Form::Contiguous { address } => *address,
            Form::Chunked(chunking) => return self.write_chunks(name, room, chunking, piece),
        };
        let mut rounds = Rounds::new(piece, &room.positions, None, self.workers)?;
        (0..rounds.count).try_for_each(|round| {
            rounds.gather(round)?;
            self.on_disk(|| {
                let write = |(block, bytes): (_, &mut [u8])| {
                    contiguous::write(&self.file, address, room, block, piece.memory.size, bytes)
                };
                rounds.own(round).map_or(Ok(()), write)
            })
        })
    }

    /// Does this rank's writes of one round, and fails on all ranks if they fail on one.
    fn on_disk(&self, write: impl FnOnce() -> std::io::Result<()>) -> Result<()> {
        let written = self.comm.watchdog().guard(&format!("for {}", self.path.display()), write);
        progress::note_work();
        self.comm.agree_on("write a block", written.map_err(|cause| self.failed(&cause)))
    }

    fn write_chunks(&self, name: &str, room: &Room, chunking: &Chunking, piece: &Piece<'_>) -> Result<()> {
        let (comm, size, unreadable) =
            (self.comm, piece.memory.size, |cause| self.failed(&raw::cause(&cause)));
        let old = (room.old_dims.is_some() && comm.rank() < self.workers).then(|| open_old(self.path, name));
        let old = comm.agree_on("open a dataset", old.transpose().map_err(unreadable))?;
        let chunker = Chunker { room, chunking, old, size };
        let mut rounds = Rounds::new(piece, &room.positions, Some(&chunking.dims), self.workers)?;
        (0..rounds.count).try_for_each(|round| {
            rounds.gather(round)?;
            let chunks = rounds.own(round).map_or(Ok(Vec::new()), |(block, bytes)| {
                let mut chunks = chunker.cut(block, bytes).map_err(unreadable)?;
                let encode = || chunks.par_iter_mut().try_for_each(|chunk| chunk.encode(chunking, size));
                comm.device().threads().install(encode).map(|()| chunks).map_err(|cause| self.failed(&cause))
            });
            progress::note_work();
            let addresses =
                self.place(name, chunks.as_deref().map_err(Clone::clone), chunking.gzip.is_some())?;
            let chunks = chunks?;
            self.on_disk(|| {
                chunks
                    .iter()
                    .zip(addresses)
                    .try_for_each(|(chunk, at)| self.file.write_all_at(&chunk.bytes, at))
            })
        })
    }

    /// Asks rank 0 for the addresses of this rank's chunks.
    fn place(&self, name: &str, chunks: Result<&[Chunk]>, are_compressed: bool) -> Result<Vec<u64>> {
        let vote = |messages: Result<Vec<(usize, Vec<u8>)>>| {
            let agreement = messages.map(|messages| Agreement { messages, ..Agreement::default() });
            progress::block_on(self.comm.vote(self.comm.next_key(), "place chunks", agreement))
                .map(|all| all.messages)
        };
        let request = |chunks: &[Chunk]| {
            let unplaced = |chunk: &Chunk| Unplaced { origin: chunk.origin.clone(), len: chunk.bytes.len() };
            Vec::from_iter(
                (!chunks.is_empty()).then(|| (0, encode(&Vec::from_iter(chunks.iter().map(unplaced))))),
            )
        };
        let answer = |(rank, bytes): (usize, Vec<u8>)| {
            let addresses =
                self.editor().place_all(name, &decode::<Vec<Unplaced>>(&bytes)?, are_compressed)?;
            Ok((rank, encode(&addresses)))
        };
        let answers = vote(vote(chunks.map(request))?.into_iter().map(answer).collect())?;
        answers.first().map_or(Ok(Vec::new()), |(_, bytes)| decode(bytes))
    }

    pub fn into_file(self) -> File {
        self.file
    }
}
