//! Writes a block into a contiguous dataset, without HDF5.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::dataset::Room;
use crate::io::reshape::Block;
use crate::io::selection::LEAST_RUN;

/// The most bytes that are read and written back for the sake of short runs in them.
const WINDOW: u64 = 1 << 20;

/// The length in bytes of the runs that `block` has in the dataset, and the offset of each, in ascending order.
fn runs(room: &Room, block: &Block, size: usize) -> (usize, impl Iterator<Item = u64> + Clone + use<>) {
    // Each loop is a count and a stride. The fastest is first.
    let (mut first, mut run, mut pitch, mut loops) = (0, size, size, Vec::new());
    for ((range, positions), &len) in block.iter().zip(&room.positions).zip(&room.dims).rev() {
        first += positions.at(range.start) * pitch;
        if loops.is_empty() && positions.step * pitch == run {
            run *= range.len();
        } else if range.len() > 1 {
            loops.push((range.len(), positions.step * pitch));
        }
        pitch *= len;
    }
    let count = loops.iter().map(|&(count, _)| count).product();
    let offsets = (0..count).map(move |mut number: usize| {
        let mut offset = first;
        for &(count, stride) in &loops {
            (offset, number) = (offset + number % count * stride, number / count);
        }
        offset as u64
    });
    (run, offsets)
}

/// Writes `bytes`, the elements of `block`, into the dataset at `address`. Between short runs it writes back what it
/// finds. That is safe because blocks follow each other in the file, so no other rank has elements there.
pub(super) fn write(
    file: &File,
    address: u64,
    room: &Room,
    block: &Block,
    size: usize,
    bytes: &[u8],
) -> io::Result<()> {
    let (run, offsets) = runs(room, block, size);
    let mut runs = offsets.map(|offset| address + offset).zip(bytes.chunks(run)).peekable();
    let (mut near, mut window) = (Vec::new(), Vec::new());
    while let Some((start, first)) = runs.next() {
        let mut end = start + run as u64;
        near.clear();
        while let Some((at, next)) =
            runs.next_if(|&(at, _)| at + run as u64 - end < LEAST_RUN as u64 && at - start < WINDOW)
        {
            near.push(((at - start) as usize, next));
            end = at + run as u64;
        }
        if near.is_empty() {
            file.write_all_at(first, start)?;
            continue;
        }
        window.resize((end - start) as usize, 0);
        file.read_exact_at(&mut window, start)?;
        for &(offset, run) in [(0, first)].iter().chain(&near) {
            window[offset..][..run.len()].copy_from_slice(run);
        }
        file.write_all_at(&window, start)?;
    }
    Ok(())
}
