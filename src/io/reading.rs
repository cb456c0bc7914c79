//! The calls with which a program reads a file.

use super::attributes::{self, Attribute};
use super::cell::Cell;
use super::file::{Hdf5, named};
use super::input::Input;
use super::library::start_hdf5;
use super::window::View;
use super::{lookup, raw, redo};
use crate::array::{DistArrayMut, DistViewMut, Piece};
use crate::element::{Element, ElementType, Scalar};
use crate::error::{Result, ensure, error};
use crate::memory::Region;

impl Hdf5<'_> {
    fn inspect(&self, dataset: &str, slice: &str, is_array: bool) -> Result<Input> {
        start_hdf5(self.comm)?;
        let call = format!("read {dataset}[{slice}] in {}", self.path.display());
        let (name, slice) =
            self.comm.agree_on(&call, named(dataset).and_then(|name| Ok((name, slice.parse()?))))?;
        Input::inspect(
            self.comm,
            &self.path,
            &name,
            &View { slice, is_raw: true, is_array, ..View::default() },
        )
    }

    /// The rows and columns of a dataset. One of one dimension counts as a column.
    pub fn shape(&self, dataset: &str) -> Result<[usize; 2]> {
        self.inspect(dataset, "", false).map(|input| input.shape())
    }

    /// The sizes of a dataset of any number of dimensions.
    pub fn dims(&self, dataset: &str) -> Result<Vec<usize>> {
        self.inspect(dataset, "", true).map(|input| input.window.dims)
    }

    /// The sizes of `dataset[slice]`, and the type of its elements if they are numbers.
    pub(crate) fn contents(&self, dataset: &str, slice: &str) -> Result<(Vec<usize>, Option<ElementType>)> {
        let input = self.inspect(dataset, slice, true)?;
        Ok((input.window.dims, input.facts.stored.number.ok()))
    }

    /// Overwrites a matrix with a dataset of its shape. Numbers are converted to its type, unless only they are complex.
    pub fn read<'b, T: Scalar>(&self, dataset: &str, matrix: impl Into<DistViewMut<'b, T>>) -> Result<()> {
        let (input, stored) = (self.inspect(dataset, "", false)?, matrix.into().stored);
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

    /// Overwrites an array, but not its ghost cells, with a dataset of its shape.
    ///
    /// Numbers are rounded to its type. It refuses complex numbers for a real type, floating-point numbers for an
    /// integer type, and a number beyond the type's range. After a failure the array's elements are not specified.
    pub fn read_array<'b, T: Element>(
        &self,
        dataset: &str,
        array: impl Into<DistArrayMut<'b, T>>,
    ) -> Result<()> {
        self.read_slice(dataset, "", array)
    }

    /// As [`read_array`](Self::read_array), for the part that numpy's `dataset[slice]` gives, such as `"-1, :, ::2"`. It
    /// reads only that part.
    pub fn read_slice<'b, T: Element>(
        &self,
        dataset: &str,
        slice: &str,
        array: impl Into<DistArrayMut<'b, T>>,
    ) -> Result<()> {
        let (input, piece) = (self.inspect(dataset, slice, true)?, array.into().piece);
        self.comm.agree_on("read", self.check_comm(&piece, "the array"))?;
        input.read_array(&piece, Cell::of::<T>())
    }

    /// The one element of `dataset[slice]`, on every rank. For a scalar, `slice` is empty.
    pub fn read_scalar<T: Element>(&self, dataset: &str, slice: &str) -> Result<T> {
        let (mut input, mut value) = (self.inspect(dataset, slice, true)?, T::zeroed());
        let dims = std::mem::take(&mut input.window.dims);
        if dims.iter().any(|&len| len != 1) {
            return Err(error!(Invalid, "{input} has {dims:?} elements to read, and not one").agreed());
        }
        let piece = Piece::on_first(self.comm, Region::of_mut(bytemuck::bytes_of_mut(&mut value)))?;
        input.read_array(&piece, Cell::of::<T>())?;
        self.comm.broadcast(0, std::slice::from_mut(&mut value)).map(|()| value)
    }

    /// The attribute `key` of a dataset or group, on every rank. The file's own attributes are those of `"/"`.
    pub fn read_attribute(&self, object: &str, key: &str) -> Result<Attribute> {
        start_hdf5(self.comm)?;
        let about = format!("the attribute {key} of {object} in {}", self.path.display());
        self.comm.on_first(&format!("read {about}"), || {
            redo::complete(&self.path)?;
            let file = lookup::open(&self.path)?;
            let value = attributes::holder(&file, object).and_then(|holder| attributes::read(&holder, key));
            value.map_err(|cause| error!(Invalid, "{about} cannot be read: {}", raw::cause(&cause)))
        })
    }
}
