//! Making a compressed copy of a finished draft.
//!
//! A draft's datasets are contiguous, so that all ranks can write them at once and a killed job can resume.

use std::path::Path;

use hdf5::OpenMode;

use super::attributes::Attribute;
use super::raw::{self, Buffer};
use super::selection::Stripes;
use super::skeleton::{close, describe};
use super::slot::Slot;
use super::window::shape_of;
use crate::memory::slabs;

/// How an output's datasets are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Gzip,
}

/// h5py's default.
const GZIP_LEVEL: u8 = 4;
/// The most bytes in a chunk. With no more, a chunk fits the cache that readers have by default.
const CHUNK: usize = 1 << 20;

/// Writes the file `to`, with the datasets `slots` of the file `from` shuffled and compressed. It calls `go_on` before
/// each chunk.
pub(super) fn compress(
    from: &Path,
    to: &Path,
    origin: &[(&str, Attribute)],
    slots: &[Slot],
    go_on: impl Fn() -> hdf5::Result<()>,
) -> hdf5::Result<()> {
    let (source, file) = (raw::open(from, OpenMode::Read)?, raw::open(to, OpenMode::Create)?);
    let mut bytes = Vec::new();
    for slot in slots {
        let (plain, size) = (source.dataset(&slot.name)?, slot.cell().size());
        let datatype = raw::type_of(&plain)?;
        let mut chunks = slabs(shape_of(&slot.dims), (CHUNK / size).max(1)).peekable();
        let builder = match chunks.peek() {
            Some(first) => {
                let chunk = Vec::from_iter(first[..slot.dims.len()].iter().map(|range| range.len()));
                file.new_dataset_builder().chunk(chunk).shuffle().deflate(GZIP_LEVEL)
            }
            None => file.new_dataset_builder().no_chunk(),
        };
        let packed = builder.empty_as(datatype.clone()).shape(&slot.dims[..]).create(&*slot.name)?;
        for chunk in chunks {
            go_on()?;
            bytes.resize(chunk[0].len() * chunk[1].len() * size, 0);
            let hyperslab = chunk.map(Stripes::run);
            raw::transfer(&plain, None, &datatype, Some(&hyperslab), Buffer::Into(&mut bytes))?;
            raw::transfer(&packed, None, &datatype, Some(&hyperslab), Buffer::From(&bytes))?;
        }
        // The last chunks wait in the dataset's cache, and dropping it would hide their failure.
        file.flush()?;
    }
    describe(&file, origin, slots)?;
    close(file)
}
