//! Makes room in a dataset for a [`Change`]: creates, checks or extends it. Only rank 0 does that.

use hdf5::dataset::{AllocTime, FillTime, Layout};
use hdf5::filters::Filter;
use hdf5::{Dataset, Extent, Extents, LocationType};
use serde::{Deserialize, Serialize};

use super::change::{Change, Data, Part, Storage};
use super::editor::Editor;
use crate::error::{Result, ensure, error};
use crate::io::attributes;
use crate::io::cell::Cell;
use crate::io::raw::{self, Buffer};
use crate::io::selection::Stripes;
use crate::io::slice::{Positions, Slice};
use crate::layout::MOST_DIMENSIONS;

/// The most bytes in a chunk whose shape the program leaves open. It fits the cache that readers have by default.
const LARGEST_CHUNK: usize = 1 << 20;
/// Such a chunk has room for several appends if one has fewer bytes than this.
const SMALLEST_CHUNK: usize = 4 << 10;

/// Where the elements of a change go.
#[derive(Serialize, Deserialize)]
pub(super) struct Room {
    /// The dataset's sizes, with the change.
    pub dims: Vec<usize>,
    /// Those that it has in the file as it was, if it is there.
    pub old_dims: Option<Vec<usize>>,
    pub positions: Vec<Positions>,
    pub form: Form,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Form {
    Contiguous { address: u64 },
    Chunked(Chunking),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Chunking {
    pub dims: Vec<usize>,
    pub is_shuffled: bool,
    pub gzip: Option<u32>,
    /// The bytes of an element that nobody has written.
    pub fill: Vec<u8>,
}

/// A dataset that an addition has changed. Links may give it several names.
pub(super) struct Touched {
    token: hdf5::LocationToken,
    name: String,
    is_written: bool,
}

/// An error of HDF5's outside, and inside it one that continues a sentence that names the dataset.
type Checked<T> = hdf5::Result<Result<T>>;

/// Whole rows of the fastest axes, as far as they fit. A dataset that `grows` gets appends of the sizes `dims`.
fn default_chunk(dims: &[usize], size: usize, grows: Option<usize>) -> Vec<usize> {
    let (mut chunk, mut room) = (dims.to_vec(), (LARGEST_CHUNK / size).max(1));
    for len in chunk.iter_mut().rev() {
        *len = len.div_ceil(len.div_ceil(room).max(1)).max(1);
        room /= *len;
    }
    if let Some(axis) = grows {
        chunk[axis] *= (SMALLEST_CHUNK / size / chunk.iter().product::<usize>()).max(1);
    }
    chunk
}

impl Change<'_> {
    /// The axis along which it extends its dataset, and its sizes with that axis.
    fn growth(&self) -> Option<(usize, Vec<usize>)> {
        match self.part {
            Part::Appended(axis) => Some((axis, self.shape())),
            Part::Stacked => Some((0, [vec![1], self.shape()].concat())),
            Part::Whole | Part::Slice(_) => None,
        }
    }

    /// The sizes of a new dataset, and of its chunks if it has any. One that is to grow starts with no entries.
    fn new_shape(&self) -> Result<(Extents, Option<Vec<usize>>)> {
        let (Storage { chunk, gzip }, size) = (&self.storage, self.cell.size());
        let (grows, dims) = self.growth().map_or((None, self.shape()), |(axis, dims)| (Some(axis), dims));
        let bytes = dims.iter().try_fold(size, |bytes, &len| bytes.checked_mul(len.max(1)));
        ensure!(bytes.is_some_and(|bytes| bytes < 1 << 62), "would be too large, with the sizes {dims:?}");
        ensure!(dims.len() <= MOST_DIMENSIONS, "cannot have more than {MOST_DIMENSIONS} dimensions");
        ensure!(gzip.is_none_or(|level| level <= 9), "cannot have a gzip level above 9");
        ensure!(
            chunk.as_ref().is_none_or(|chunk| chunk.len() == dims.len() && !chunk.contains(&0)),
            "has the sizes {dims:?}, which chunks of {:?} do not fit",
            chunk.as_deref().unwrap_or_default()
        );
        if grows.is_none() && (chunk.is_none() && gzip.is_none() || dims.is_empty() || dims.contains(&0)) {
            return Ok((dims.into(), None));
        }
        let mut chunk = chunk.clone().unwrap_or_else(|| default_chunk(&dims, size, grows));
        let extents = Vec::from_iter(dims.iter().enumerate().map(|(axis, &len)| {
            if grows == Some(axis) || len == 0 {
                return Extent::resizable(0);
            }
            chunk[axis] = chunk[axis].min(len);
            Extent::fixed(len)
        }));
        let bytes = chunk.iter().try_fold(size, |bytes, &len| bytes.checked_mul(len));
        ensure!(
            bytes.is_some_and(|bytes| bytes <= 1 << 31),
            "cannot have chunks of {chunk:?}: the limit is 2 GiB"
        );
        Ok((Extents::simple(extents), Some(chunk)))
    }

    fn create(&self, file: &hdf5::File, has_clean_space: bool) -> Checked<()> {
        let (extents, chunk) = match self.new_shape() {
            Ok(shape) => shape,
            Err(why) => return Ok(Err(why)),
        };
        let builder = file.new_dataset_builder().obj_track_times(false);
        let needs_fill = matches!(self.data, Data::Zeros(_)) && !has_clean_space;
        let builder = match (chunk, self.storage.gzip) {
            (Some(chunk), Some(level)) => builder.chunk(chunk).shuffle().deflate(level as u8),
            (Some(chunk), None) => builder.chunk(chunk),
            (None, _) => {
                let fill_time = if needs_fill { FillTime::Alloc } else { FillTime::Never };
                builder.no_chunk().alloc_time(Some(AllocTime::Early)).fill_time(fill_time)
            }
        };
        builder.empty_as(raw::type_for(self.cell)?).shape(extents).create(&*self.name).map(|_| Ok(()))
    }

    /// What it writes of a dataset of the sizes `dims`, which it extends as far as `limits` allow.
    fn positions(&self, dims: &mut [usize], limits: &[Option<usize>]) -> Result<Vec<Positions>> {
        let Some((axis, added)) = self.growth() else {
            let slice = if let Part::Slice(text) = &self.part { text.parse()? } else { Slice::default() };
            let (taken, shape) = (slice.take(dims)?, self.shape());
            ensure!(
                taken.dims == shape,
                "has {:?} elements in that slice, but the array is {shape:?}",
                taken.dims
            );
            return Ok(taken.positions);
        };
        let fits = dims.len() == added.len() && (0..dims.len()).all(|at| at == axis || dims[at] == added[at]);
        ensure!(fits, "has the sizes {dims:?}, so {added:?} cannot be appended along axis {axis}");
        let mut positions = Vec::from_iter(added.iter().map(|&len| Positions { start: 0, step: 1, len }));
        positions[axis].start = dims[axis];
        dims[axis] += added[axis];
        ensure!(
            limits[axis].is_none_or(|limit| dims[axis] <= limit),
            "cannot grow to {} along axis {axis}: it was not made to be appended to",
            dims[axis]
        );
        Ok(positions)
    }

    fn room_in(&self, dataset: &Dataset, is_old: bool) -> Checked<Room> {
        let (space, datatype) = (dataset.space()?, raw::type_of(dataset)?);
        let stored = raw::classify(&datatype)?;
        let has_type = match self.cell {
            Cell::Number(_) => datatype == raw::type_for(self.cell)?,
            Cell::Opaque(size) => stored.number.is_err() && stored.is_plain && stored.size == size,
        };
        if !has_type || space.is_null() {
            return Ok(Err(error!(Invalid, "has elements of another type or byte order than {}", self.cell)));
        }
        if attributes::text(dataset, "MATLAB_class").is_some() {
            return Ok(Err(error!(Invalid, "is MATLAB's, and can only be read")));
        }
        let (old_dims, mut dims) = (space.shape(), space.shape());
        let positions = match self.positions(&mut dims, &space.maxdims()) {
            Ok(positions) => positions,
            Err(why) => return Ok(Err(why)),
        };
        let form = form_of(dataset, &datatype)?;
        if form.is_ok() && dims != old_dims {
            dataset.resize(&dims[..])?;
        }
        Ok(form.map(|form| Room { dims, old_dims: is_old.then_some(old_dims), positions, form }))
    }

    /// `earlier` has the datasets of the addition's earlier changes, and gets this one's.
    pub(super) fn make_room(&self, editor: &Editor, earlier: &mut Vec<Touched>) -> Result<Room> {
        let about = |why| error!(Invalid, "the dataset {} {why}", self.name);
        let exists = editor.edit(|file| Ok(file.link_exists(&self.name)))?;
        match (&self.part, exists) {
            (Part::Whole, true) => return Err(about(error!(Invalid, "is in the file already"))),
            (Part::Slice(_), false) => {
                return Err(about(error!(Invalid, "does not exist, and so has no slice")));
            }
            (_, true) => {}
            (_, false) => {
                // A group's heap of names may move as it grows, and a new group must not take its old place.
                for (end, _) in self.name.match_indices('/').skip(1) {
                    let group = &self.name[..end];
                    let open = |file: &hdf5::File| match file.link_exists(group) {
                        true => Ok(file.group(group).is_ok()),
                        false => file.create_group(group).map(|_| true),
                    };
                    ensure!(
                        editor.edit(open)?,
                        "the dataset {} cannot be made: {group} is no group of the file",
                        self.name
                    );
                }
                editor.edit(|file| self.create(file, editor.has_clean_space))?.map_err(about)?;
            }
        }
        let room = editor.edit(|file| {
            let dataset = match file.dataset(&self.name) {
                Ok(dataset) => dataset,
                // A later HDF5 may have written it.
                Err(cause)
                    if file.loc_type_by_name(&self.name).is_ok_and(|kind| kind == LocationType::Dataset) =>
                {
                    return Ok(Err(error!(Invalid, "cannot be opened: {}", raw::cause(&cause))));
                }
                Err(_) => {
                    return Ok(Err(error!(Invalid, "is a group, or a link that leads out of the file")));
                }
            };
            let token = dataset.loc_info()?.token;
            let same = earlier.iter().rfind(|other| other.token == token);
            if let Some(Touched { name, is_written: true, .. }) = same {
                return Ok(Err(error!(Invalid, "is the same as {name}, and can be listed only once")));
            }
            let room = self.room_in(&dataset, exists && same.is_none());
            earlier.push(Touched {
                token,
                name: self.name.clone(),
                is_written: !matches!(self.data, Data::Zeros(_)),
            });
            room
        });
        room?.map_err(about)
    }
}

fn form_of(dataset: &Dataset, datatype: &hdf5::Datatype) -> Checked<Form> {
    let list = dataset.dcpl()?;
    match list.get_layout()? {
        Layout::Contiguous if list.get_external()?.is_empty() => {
            // HDF5 allocates a dataset at its first write, unless it was told to do so earlier.
            if dataset.storage_size() == 0 && dataset.size() > 0 {
                let (first, mut bytes) = (vec![Stripes::run(0..1); dataset.ndim()], vec![0; datatype.size()]);
                raw::transfer(dataset, None, datatype, Some(&first), Buffer::Into(&mut bytes))?;
                raw::transfer(dataset, None, datatype, Some(&first), Buffer::From(&bytes))?;
            }
            let address = if dataset.size() == 0 { Some(0) } else { dataset.offset() };
            Ok(Ok(Form::Contiguous { address: address.ok_or("HDF5 does not say where the dataset is")? }))
        }
        Layout::Chunked if list.get_chunk_opts()?.is_none_or(|options| options.is_empty()) => {
            let (is_shuffled, gzip) = match list.get_filters().as_deref() {
                Ok([]) => (false, None),
                Ok([Filter::Shuffle]) => (true, None),
                Ok([Filter::Deflate(level)]) => (false, Some(u32::from(*level))),
                Ok([Filter::Shuffle, Filter::Deflate(level)]) => (true, Some(u32::from(*level))),
                _ => {
                    return Ok(Err(error!(
                        Invalid,
                        "has a filter other than shuffle and gzip, and can only be read"
                    )));
                }
            };
            let (dims, fill) = (list.get_chunk()?.unwrap_or_default(), raw::fill_value(&list, datatype)?);
            Ok(Ok(Form::Chunked(Chunking { dims, is_shuffled, gzip, fill })))
        }
        _ => Ok(Err(error!(Invalid, "is neither contiguous nor plainly chunked, and can only be read"))),
    }
}
