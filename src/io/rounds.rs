//! Moves a distributed array to or from a part of a dataset in rounds. In each, a rank has one *block* of the dataset in
//! a buffer: whole chunks, or a stretch of a contiguous dataset. So the file is used in the way that suits it, however
//! the array is cut.

use std::ops::Range;

use super::reshape::{Block, cut, len_of};
use super::selection::{ChunkEdges, MOST_CHUNKS};
use super::slice::Positions;
use crate::array::Piece;
use crate::collective::Shuffle;
use crate::device::Allocation;
use crate::error::Result;
use crate::memory::{Space, Strided};
use crate::progress;

/// The most bytes in a block, unless it is one chunk. Such a buffer stays in the cache between its two copies.
const BLOCK: usize = 4 << 20;

pub(super) struct Rounds<'p, 'a> {
    piece: &'p Piece<'a>,
    /// For each axis of the array, that of the dataset. An axis of length 1 has none.
    axes: Vec<Option<usize>>,
    /// In the order of the file. Each worker takes a consecutive stretch of them.
    blocks: Vec<Block>,
    /// The number of rounds.
    pub count: usize,
    buffer: Allocation,
}

impl<'p, 'a> Rounds<'p, 'a> {
    /// The array must have the lengths of `positions`, apart from lengths of 1. Only the first `workers` ranks get
    /// blocks. Every rank must call it.
    pub fn new(
        piece: &'p Piece<'a>,
        positions: &[Positions],
        chunk: Option<&[usize]>,
        workers: usize,
    ) -> Result<Self> {
        let (comm, size) = (&piece.comm, piece.memory.size);
        let whole = Vec::from_iter(positions.iter().map(|axis| 0..axis.len));
        let mut long_axes = (0..whole.len()).filter(|&axis| whole[axis].len() != 1);
        let axes =
            piece.cut.shape().into_iter().map(|len| (len != 1).then(|| long_axes.next()).flatten()).collect();

        let limit = (BLOCK.min(comm.limits().slab) / size).min(len_of(&whole).div_ceil(workers)).max(1);
        let blocks = match chunk {
            _ if len_of(&whole) == 0 => Vec::new(),
            None => cut(&whole, &vec![ChunkEdges::EVERY_INDEX; whole.len()], limit, usize::MAX).collect(),
            Some(chunk) => {
                let edges = Vec::from_iter(
                    positions.iter().zip(chunk).map(|(&axis, &len)| ChunkEdges::new(axis, len)),
                );
                // A block with steps may have few elements of each chunk, and its chunks are in memory whole.
                let most_chunks = (BLOCK / size / chunk.iter().product::<usize>()).clamp(1, MOST_CHUNKS);
                cut(&whole, &edges, limit, most_chunks).collect()
            }
        };
        let largest = blocks.iter().map(|block| len_of(block)).max().unwrap_or(0);
        let buffer = Allocation::new(
            comm.device(),
            Space::Host,
            if comm.rank() < workers { largest * size } else { 0 },
        );
        let buffer = comm.agree_on("allocate a block", buffer)?;
        Ok(Self { piece, axes, count: blocks.len().div_ceil(workers), blocks, buffer })
    }

    fn block(&self, rank: usize, round: usize) -> Option<&Block> {
        self.blocks.get(rank * self.count + round)
    }

    /// This rank's block in `round`, if it has one, with its elements in row-major order.
    pub fn own(&mut self, round: usize) -> Option<(&Block, &mut [u8])> {
        let block = self.block(self.piece.comm.rank(), round)?;
        // SAFETY: it is host memory, and only `gather` and `scatter` use it otherwise, which end before they return.
        Some((block, unsafe { &mut self.buffer.as_mut_slice()[..len_of(block) * self.piece.memory.size] }))
    }

    /// Fills each rank's block from the array. Every rank must call it.
    pub fn gather(&mut self, round: usize) -> Result<()> {
        self.shuffle(round, Ok(()), |piece, blocks, memory| piece.gathering(blocks, memory))
    }

    /// Copies each rank's block into the array, unless `filled` is an error on some rank. Every rank must call it.
    pub fn scatter(&mut self, round: usize, filled: Result<()>) -> Result<()> {
        self.shuffle(round, filled, |piece, blocks, memory| piece.scattering(blocks, memory))
    }

    fn shuffle(
        &self,
        round: usize,
        ready: Result<()>,
        make: impl for<'m> FnOnce(&Piece<'m>, &[Option<Block>], &Strided<'m>) -> Shuffle<'m>,
    ) -> Result<()> {
        progress::note_work();
        let comm = &self.piece.comm;
        let in_array = |block: &Block| -> Block {
            self.axes.iter().map(|axis| axis.map_or(0..1, |axis| block[axis].clone())).collect()
        };
        let blocks = Vec::from_iter((0..comm.size()).map(|rank| self.block(rank, round).map(in_array)));
        let shape =
            blocks[comm.rank()].as_ref().map_or(vec![0], |block| block.iter().map(Range::len).collect());
        let memory = Strided::dense(self.buffer.region(), &shape, self.piece.memory.size);
        Shuffle::run(ready.map(|()| make(self.piece, &blocks, &memory)), "move a block of a file", comm)
    }
}
