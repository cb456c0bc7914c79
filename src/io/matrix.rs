//! Reading and writing distributed matrices outside a job.

use std::path::{Path, PathBuf};

use super::attributes::Attribute;
use super::compression::Compression;
use super::destination::Destination;
use super::input::Input;
use super::library::{self, start_hdf5};
use super::names::{Names, canonical_name};
use super::output::Output;
use super::slot::Slot;
use super::window::View;
use crate::array::{DistView, DistViewMut, OwnedTile, Stored, redistribute};
use crate::comm::{Comm, LibraryInfo};
use crate::element::{ElementType, Scalar, ScalarType};
use crate::error::{Result, ensure, error};
use crate::memory::Space;

fn named(name: &str) -> Result<String> {
    canonical_name(name).ok_or_else(|| error!(Invalid, "{name:?} is not a dataset's name such as \"/C\""))
}

/// An HDF5 file that all ranks of a communicator read or write together, each its own part.
///
/// A dataset means what h5py shows, or what MATLAB shows if it is MATLAB's, whatever the storage order in memory.
/// Every rank must make the same calls.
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
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing is written until `write`"]
pub struct Hdf5<'a> {
    comm: &'a Comm,
    path: PathBuf,
    datasets: Vec<Added<'a>>,
}

/// A matrix that is to be written as a dataset.
#[derive(Debug)]
struct Added<'a> {
    name: String,
    scalar: ScalarType,
    stored: Stored<'a>,
}

impl<'a> Hdf5<'a> {
    /// The file of this name, which is not opened yet.
    pub fn at(comm: &'a Comm, path: impl AsRef<Path>) -> Self {
        Self { comm, path: path.as_ref().into(), datasets: Vec::new() }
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

    fn inspect(&self, dataset: &str) -> Result<Input> {
        start_hdf5(self.comm)?;
        let name =
            self.comm.agree_on(&format!("read {dataset} in {}", self.path.display()), named(dataset))?;
        Input::inspect(self.comm, &self.path, &name, &View { is_raw: true, ..View::default() })
    }

    /// The rows and columns of a dataset. One of one dimension counts as a column.
    pub fn shape(&self, dataset: &str) -> Result<[usize; 2]> {
        self.inspect(dataset).map(|input| input.shape())
    }

    /// Overwrites a matrix with a dataset of its shape. Numbers are converted to its type, unless only they are complex.
    pub fn read<'b, T: Scalar>(&self, dataset: &str, matrix: impl Into<DistViewMut<'b, T>>) -> Result<()> {
        let (input, stored) = (self.inspect(dataset)?, matrix.into().stored);
        let (number, [rows, cols], [height, width]) =
            (input.number()?, input.shape(), stored.layout().shape());
        let fits = (|| {
            ensure!(stored.tile.comm.is(self.comm), "the matrix is on another communicator than the file");
            ensure!(
                [rows, cols] == [height, width],
                "{input} is {rows}x{cols}, but the matrix is {height}x{width}"
            );
            ensure!(
                T::TYPE.is_complex() || !number.scalar().is_complex(),
                "{input} is complex, and the matrix is {}",
                T::TYPE
            );
            Ok(())
        })();
        self.comm.agree_on(&format!("read {}", stored.describe(T::TYPE)), fits)?;
        if stored.is_transposed { input.transposed() } else { input }.read(&stored.tile, T::TYPE.into(), None)
    }

    /// Adds a dataset for [`write`](Self::write).
    pub fn with<T: Scalar>(mut self, dataset: &str, matrix: impl Into<DistView<'a, T>>) -> Self {
        self.datasets.push(Added { name: dataset.into(), scalar: T::TYPE, stored: matrix.into().stored });
        self
    }

    /// Writes a file of just the datasets that were added. It gets its name when it is whole, and then replaces an
    /// earlier Rankweave output; any other file of that name is refused. A column-major matrix is copied on the way.
    pub fn write(self) -> Result<()> {
        start_hdf5(self.comm)?;
        let slot = |Added { name, scalar, stored }: &Added<'_>| {
            ensure!(stored.tile.comm.is(self.comm), "{name} is on another communicator than the file");
            Ok(Slot {
                name: named(name)?,
                dims: stored.layout().shape().into(),
                elements: ElementType::from(*scalar).into(),
            })
        };
        let all = Vec::from_iter(
            self.datasets.iter().map(|Added { name, scalar, stored }| (name, stored.describe(*scalar))),
        );
        let slots = self.datasets.iter().map(slot).collect::<Result<Vec<_>>>().and_then(|slots| {
            ensure!(!slots.is_empty(), "there is no dataset to write to {}", self.path.display());
            let mut names = Names::default();
            for Slot { name, .. } in &slots {
                names
                    .insert(name)
                    .map_err(|other| error!(Invalid, "the dataset {name} clashes with {other}"))?;
            }
            Ok(slots)
        });
        let slots = self.comm.agree_on(&format!("write {all:?} to {}", self.path.display()), slots)?;
        let find = || Ok((Destination::new(&self.path, Vec::new(), None)?, None));
        let output = Output::create(
            self.comm,
            &[("job", Attribute::Text(String::new()))],
            &Vec::from_iter(&slots),
            &[],
            find,
        )?;
        for (slot, Added { stored, .. }) in slots.iter().zip(&self.datasets) {
            if stored.is_transposed {
                let rows = OwnedTile::new(self.comm, &stored.layout(), stored.tile.size, Space::Host);
                let rows = self.comm.agree_on("write", rows)?;
                redistribute(&stored.tile, &rows.borrow(), true)
                    .and_then(|()| output.write(slot, &rows.borrow()))?;
            } else {
                output.write(slot, &stored.tile)?;
            }
        }
        output.finish(std::iter::empty(), Compression::None).map(drop)
    }
}
