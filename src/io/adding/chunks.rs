//! Turns a block into the chunks that the file stores. Every rank compresses its own.

use std::io::{self, Write};
use std::ops::Range;

use flate2::write::ZlibEncoder;
use hdf5::Dataset;

use super::dataset::{Chunking, Room};
use crate::io::raw::{self, Buffer};
use crate::io::reshape::{Block, combinations, len_of};
use crate::io::selection::{ChunkEdges, Stripes};
use crate::memory::{Nest, Region, Strided, StridedCopy};

/// A whole chunk, also where it reaches past the dataset.
pub(super) struct Chunk {
    /// The indices of its first element.
    pub origin: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// Cuts blocks into chunks.
pub(super) struct Chunker<'r> {
    pub room: &'r Room,
    pub chunking: &'r Chunking,
    /// The dataset as it was, if it had elements.
    pub old: Option<Dataset>,
    /// The bytes in an element.
    pub size: usize,
}

fn lens(ranges: &[Range<usize>]) -> Vec<usize> {
    ranges.iter().map(Range::len).collect()
}

fn copy(from: Strided<'_>, to: Strided<'_>) {
    // SAFETY: both are of slices, and that of `to` is borrowed exclusively.
    Nest::of(&StridedCopy { from, to }).into_iter().for_each(|nest| unsafe { nest.run_on_host() });
}

impl Chunker<'_> {
    /// The chunks that `block` has elements of. Their other elements are as they were.
    pub fn cut(&self, block: &Block, bytes: &[u8]) -> hdf5::Result<Vec<Chunk>> {
        let along_axes =
            block.iter().zip(&self.room.positions).zip(&self.chunking.dims).map(|((range, &axis), &len)| {
                let next = |start: usize| {
                    (start < range.end)
                        .then(|| start..ChunkEdges::new(axis, len).after(start, 1).min(range.end))
                };
                Vec::from_iter(std::iter::successors(next(range.start), |last| next(last.end)))
            });
        let whole = Strided::dense(Region::of(bytes), &lens(block), self.size);
        let chunk = |part: Block| {
            let within =
                |axis: usize| part[axis].start - block[axis].start..part[axis].end - block[axis].start;
            self.chunk(
                &part,
                (0..part.len()).fold(whole.clone(), |values, axis| values.part(axis, within(axis))),
            )
        };
        combinations(along_axes.collect()).map(chunk).collect()
    }

    /// The chunk in which `part` lies, with `values` there.
    fn chunk(&self, part: &Block, values: Strided<'_>) -> hdf5::Result<Chunk> {
        let (Chunking { dims, fill, .. }, positions) = (self.chunking, &self.room.positions);
        let first = Vec::from_iter(part.iter().zip(positions).map(|(range, axis)| axis.at(range.start)));
        let origin = Vec::from_iter(first.iter().zip(dims).map(|(index, len)| index / len * len));
        let count = dims.iter().product();
        let mut bytes = if len_of(part) == count { vec![0; count * self.size] } else { fill.repeat(count) };
        self.keep_old(part, &origin, &mut bytes)?;

        let mut place = Strided::dense(Region::of_mut(&mut bytes), dims, self.size);
        for (axis, range) in part.iter().enumerate() {
            place.address = place.address_at(axis, first[axis] - origin[axis]);
            place.dims[axis].len = range.len();
            place.dims[axis].stride *= positions[axis].step.min(dims[axis]) as isize;
        }
        copy(values, place);
        Ok(Chunk { origin, bytes })
    }

    /// Reads the old elements of a chunk, unless `part` replaces them all.
    fn keep_old(&self, part: &Block, origin: &[usize], bytes: &mut [u8]) -> hdf5::Result<()> {
        let (Some(dataset), Some(old_dims)) = (&self.old, &self.room.old_dims) else { return Ok(()) };
        let dims = &self.chunking.dims;
        let old = Vec::from_iter(
            (0..dims.len()).map(|axis| origin[axis]..old_dims[axis].min(origin[axis] + dims[axis])),
        );
        let is_replaced = |axis: usize| {
            self.room.positions[axis].count_below(old[axis].end).saturating_sub(part[axis].start)
                == old[axis].len()
        };
        if len_of(&old) == 0 || (0..dims.len()).all(is_replaced) {
            return Ok(());
        }
        let (mut values, hyperslab) =
            (vec![0; len_of(&old) * self.size], Vec::from_iter(old.iter().cloned().map(Stripes::run)));
        raw::transfer(dataset, None, &dataset.dtype()?, Some(&hyperslab), Buffer::Into(&mut values))?;
        let chunk = Strided::dense(Region::of_mut(bytes), dims, self.size);
        let corner = (0..dims.len()).fold(chunk, |chunk, axis| chunk.part(axis, 0..old[axis].len()));
        copy(Strided::dense(Region::of(&values), &lens(&old), self.size), corner);
        Ok(())
    }
}

impl Chunk {
    /// Applies the dataset's filters, as HDF5 does.
    pub fn encode(&mut self, chunking: &Chunking, size: usize) -> io::Result<()> {
        if chunking.is_shuffled && size > 1 {
            // The first bytes of all elements come first, then their second bytes, and so on.
            let mut shuffled = vec![0; self.bytes.len()];
            for (byte, plane) in shuffled.chunks_mut(self.bytes.len() / size).enumerate() {
                plane
                    .iter_mut()
                    .zip(self.bytes.chunks_exact(size))
                    .for_each(|(to, element)| *to = element[byte]);
            }
            self.bytes = shuffled;
        }
        if let Some(level) = chunking.gzip {
            let mut encoder = ZlibEncoder::new(Vec::new(), flate2::Compression::new(level));
            encoder.write_all(&self.bytes)?;
            self.bytes = encoder.finish()?;
        }
        Ok(())
    }
}
