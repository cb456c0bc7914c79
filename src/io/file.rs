//! An HDF5 file as a program sees it, outside a job, and the calls that write it.

use std::path::{Path, PathBuf};

use super::adding::{Addition, Change, Data, Note, Part, Storage};
use super::attributes::Attribute;
use super::cell::Cell;
use super::library::{self, start_hdf5};
use super::names::{Names, canonical_name};
use super::slice::Slice;
use crate::array::{DistArray, DistView, Piece};
use crate::comm::{Comm, LibraryInfo};
use crate::element::{Element, Scalar};
use crate::error::{Result, ensure, error};

pub(super) fn named(name: &str) -> Result<String> {
    canonical_name(name).ok_or_else(|| error!(Invalid, "{name:?} is not a dataset's name such as \"/C\""))
}

/// An HDF5 file that all ranks of a communicator read or write together, each its own part.
///
/// A dataset means what h5py shows, or what MATLAB shows if it is MATLAB's, whatever the storage order in memory.
/// Every rank must make the same calls.
///
/// To write, list the contents, and then [`write`](Self::write) them as a new file or [`add`](Self::add) them to one.
/// Integers, floating-point and complex numbers keep their type. Other elements, and `bf16`, are stored as opaque bytes.
///
/// ```no_run
/// use rankweave::{Comm, DistMatrix, Grid, Hdf5, Layout, Options};
///
/// let comm = Comm::init(&Options::default())?;
/// let input = Hdf5::at(&comm, "in.h5");
/// let shape = input.shape("/A")?;
/// let mut a = DistMatrix::<f64>::zeros(&comm, &Layout::blocked(shape, Grid::for_shape(comm.size(), shape))?)?;
/// input.read("/A", &mut a)?;
/// Hdf5::at(&comm, "out.h5").with("/A", &a).with("/transposed", a.view().t()).write()?;
/// Hdf5::at(&comm, "out.h5").stack("/history", &a).gzip(4).stack_scalar("/time", 0.5).add()?;
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing is written until `write` or `add`"]
pub struct Hdf5<'a> {
    pub(super) comm: &'a Comm,
    pub(super) path: PathBuf,
    changes: Vec<Change<'a>>,
    notes: Vec<Note>,
    /// Whether chunks or compression were asked for before any dataset.
    has_stray_storage: bool,
}

impl<'a> Hdf5<'a> {
    /// The file of this name, which is not opened yet.
    pub fn at(comm: &'a Comm, path: impl AsRef<Path>) -> Self {
        Self {
            comm,
            path: path.as_ref().into(),
            changes: Vec::new(),
            notes: Vec::new(),
            has_stray_storage: false,
        }
    }

    /// The library that files are read and written with.
    pub fn library() -> LibraryInfo {
        library::info()
    }

    /// Makes a direct call into HDF5 that may be the first, in which a parallel HDF5 calls MPI. It is for the C library.
    #[doc(hidden)]
    pub fn with_mpi<T>(comm: &Comm, call: impl FnOnce() -> T) -> Result<T> {
        library::with_mpi(comm, call)
    }

    fn list<T: Element>(mut self, name: &str, part: Part, data: Data<'a>) -> Self {
        self.changes.push(Change {
            name: name.into(),
            part,
            cell: Cell::of::<T>(),
            data,
            storage: Storage::default(),
        });
        self
    }

    /// Lists a matrix as a new dataset.
    pub fn with<T: Scalar>(self, dataset: &str, matrix: impl Into<DistView<'a, T>>) -> Self {
        self.with_array(dataset, matrix.into())
    }

    /// Lists an array, without its ghost cells, as a new dataset.
    pub fn with_array<T: Element>(self, dataset: &str, array: impl Into<DistArray<'a, T>>) -> Self {
        self.list::<T>(dataset, Part::Whole, Data::Array(array.into().piece))
    }

    /// Lists a new dataset of no dimensions, with the value of rank 0.
    pub fn with_scalar<T: Element>(self, dataset: &str, value: T) -> Self {
        self.list::<T>(dataset, Part::Whole, Data::Scalar(bytemuck::bytes_of(&value).into()))
    }

    /// Lists a new dataset of zeros, to be filled by [`with_slice`](Self::with_slice) now or later.
    pub fn with_zeros<T: Element>(self, dataset: &str, shape: &[usize]) -> Self {
        self.list::<T>(dataset, Part::Whole, Data::Zeros(shape.into()))
    }

    /// Lists numpy's `dataset[slice] = array`, with a slice such as `"3, :, 10:20"`. The dataset must have the array's type.
    ///
    /// Unless the dataset is compressed, it is overwritten in place: after a failure each element of the slice is either
    /// the old one or the new.
    pub fn with_slice<T: Element>(
        self,
        dataset: &str,
        slice: &str,
        array: impl Into<DistArray<'a, T>>,
    ) -> Self {
        self.list::<T>(dataset, Part::Slice(slice.into()), Data::Array(array.into().piece))
    }

    /// Lists an array to go at the end of a dataset's `axis`, as by numpy's `concatenate`. The first one creates the dataset.
    pub fn append<T: Element>(self, dataset: &str, axis: usize, array: impl Into<DistArray<'a, T>>) -> Self {
        self.list::<T>(dataset, Part::Appended(axis), Data::Array(array.into().piece))
    }

    /// Lists an array as the next entry of a time series, which has one more axis in front, as by numpy's `stack`. The
    /// first one creates the dataset.
    pub fn stack<T: Element>(self, dataset: &str, array: impl Into<DistArray<'a, T>>) -> Self {
        self.list::<T>(dataset, Part::Stacked, Data::Array(array.into().piece))
    }

    /// As [`stack`](Self::stack), for the value of rank 0.
    pub fn stack_scalar<T: Element>(self, dataset: &str, value: T) -> Self {
        self.list::<T>(dataset, Part::Stacked, Data::Scalar(bytemuck::bytes_of(&value).into()))
    }

    fn stored(mut self, set: impl FnOnce(&mut Storage)) -> Self {
        match self.changes.last_mut() {
            Some(change) => set(&mut change.storage),
            None => self.has_stray_storage = true,
        }
        self
    }

    /// Has the dataset that was listed last stored in chunks of this shape, if it is new. Without this, one that is
    /// compressed or can grow gets chunks of up to 1 MiB, and any other is contiguous.
    pub fn chunks(self, shape: &[usize]) -> Self {
        self.stored(|storage| storage.chunk = Some(shape.into()))
    }

    /// Has the dataset that was listed last shuffled and compressed, if it is new. The `level` is from 0 to 9, and h5py's
    /// default is 4.
    pub fn gzip(self, level: u32) -> Self {
        self.stored(|storage| storage.gzip = Some(level))
    }

    /// Lists an attribute of a dataset or group, with the value of rank 0. It replaces one of that name. The file's own
    /// attributes are those of `"/"`.
    pub fn attribute(mut self, object: &str, key: &str, value: impl Into<Attribute>) -> Self {
        self.notes.push(Note { object: object.into(), key: key.into(), value: value.into() });
        self
    }

    /// Writes a file of just what was listed. It gets its name when it is whole, and then replaces an earlier Rankweave
    /// output; any other file of that name is refused.
    pub fn write(mut self) -> Result<()> {
        self.agree("write")?;
        if self.changes.is_empty() {
            return Err(error!(Invalid, "there is no dataset to write to {}", self.path.display()).agreed());
        }
        self.addition().write(&self.path)
    }

    /// Adds what was listed to any HDF5 file, or to a new one if there is none of that name. It is on the disk when
    /// this returns. After an error or a kill, what the file held is still there.
    ///
    /// It first completes an addition that was killed in its last step, so it has a use even with nothing listed.
    pub fn add(mut self) -> Result<()> {
        self.agree("add")?;
        self.addition().add(&self.path)
    }

    fn addition(&self) -> Addition<'_, 'a> {
        Addition { comm: self.comm, changes: &self.changes, notes: &self.notes }
    }

    pub(super) fn check_comm(&self, piece: &Piece<'_>, name: &str) -> Result<()> {
        ensure!(piece.comm.is(self.comm), "{name} is on another communicator than the file");
        Ok(())
    }

    /// Checks what was listed, on all ranks.
    fn agree(&mut self, verb: &str) -> Result<()> {
        start_hdf5(self.comm)?;
        let datasets = self.changes.iter().map(Change::describe);
        let all = Vec::from_iter(
            datasets.chain(self.notes.iter().map(|note| format!("{} of {}", note.key, note.object))),
        );
        let checked = self.check();
        self.comm.agree_on(&format!("{verb} [{}] to {}", all.join(", "), self.path.display()), checked)
    }

    /// It also makes the names canonical.
    fn check(&mut self) -> Result<()> {
        ensure!(!self.has_stray_storage, "chunks and gzip are for the dataset that is listed before them");
        for change in &mut self.changes {
            change.name = named(&change.name)?;
        }
        let (mut names, mut unwritten) = (Names::default(), std::collections::BTreeSet::new());
        for change @ Change { name, part, data, .. } in &self.changes {
            match data {
                Data::Array(piece) => self.check_comm(piece, name)?,
                Data::Zeros(_) | Data::Scalar(_) => {}
            }
            match part {
                Part::Slice(text) => drop(text.parse::<Slice>()?),
                Part::Appended(axis) => {
                    ensure!(*axis < change.shape().len(), "the array for {name} has no axis {axis}")
                }
                Part::Whole | Part::Stacked => {}
            }
            // A chunk is written once in an addition, so only a dataset of zeros can be listed again.
            if !(matches!(part, Part::Slice(_)) && unwritten.remove(name)) {
                names
                    .insert(name)
                    .map_err(|other| error!(Invalid, "the dataset {name} clashes with {other}"))?;
                unwritten.extend(matches!(data, Data::Zeros(_)).then_some(name));
            }
        }
        let reserved = self.notes.iter().find(|note| note.key.starts_with("rankweave_"));
        reserved.map_or(Ok(()), |note| Err(error!(Invalid, "the attribute {} is Rankweave's own", note.key)))
    }
}
