//! HDF5 files, and jobs.

use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rankweave::{Attribute, Element, Hdf5, Job, Overrides, binding};

use crate::array::Array;
use crate::call::{Access, Call};
use crate::comm::Comm;
use crate::distributed::{Distributed, Piece};
use crate::dtype::with_type;
use crate::errors::{Result, invalid};

/// The fields of `_files.py`'s `Dataset`.
#[derive(FromPyObject)]
pub struct Dataset<'py> {
    name: String,
    /// An array, or else a `scalar`: one of numpy's with no dimensions.
    array: Option<Distributed<'py>>,
    scalar: Option<Bound<'py, PyAny>>,
    slice: Option<String>,
    is_appended: bool,
    /// The axis to append along. Without one, the series has one more in front.
    axis: Option<usize>,
    chunks: Option<Vec<usize>>,
    gzip: Option<u32>,
}

#[derive(FromPyObject)]
pub enum Value {
    Text(String),
    Integer(i64),
    Real(f64),
    Integers(Vec<i64>),
    Reals(Vec<f64>),
    Texts(Vec<String>),
}

impl From<Value> for Attribute {
    fn from(value: Value) -> Self {
        match value {
            Value::Text(text) => Self::Text(text),
            Value::Integer(number) => Self::Integer(number),
            Value::Real(number) => Self::Real(number),
            Value::Integers(numbers) => Self::Integers(numbers),
            Value::Reals(numbers) => Self::Reals(numbers),
            Value::Texts(texts) => Self::Texts(texts),
        }
    }
}

/// Adds a dataset to the list of a file. For an array, that is a collective call.
type Lister = Box<dyn for<'c> FnOnce(&rankweave::Comm, Hdf5<'c>) -> rankweave::Result<Hdf5<'c>>>;

/// # Safety
/// The array must be in host memory, and have one element of the type `T`.
unsafe fn value_of<T: Element>(array: &Array) -> T {
    // SAFETY: passed on to the caller.
    unsafe { (array.address as *const T).read_unaligned() }
}

fn scalar(call: &mut Call<'_>, object: &Bound<'_, PyAny>, access: Access) -> Result<Array> {
    let array = call.array(object, access)?;
    if array.is_on_device || array.len() != 1 {
        Err(invalid("a scalar is one number on the host").into())
    } else {
        Ok(array)
    }
}

fn lister(call: &mut Call<'_>, dataset: Dataset<'_>) -> Result<Lister> {
    let Dataset { name, array, slice, is_appended, axis, chunks, gzip, .. } = dataset;
    if let Some(object) = &dataset.scalar {
        let array = scalar(call, object, Access::Read)?;
        return with_type!(number array.dtype, T => {
            // SAFETY: `scalar` has checked it.
            let value = unsafe { value_of::<T>(&array) };
            let list: Lister = Box::new(move |_, file| {
                Ok(if is_appended { file.stack_scalar(&name, value) } else { file.with_scalar(&name, value) })
            });
            Ok(list)
        });
    }
    let piece = Piece::new(call, &array.ok_or_else(|| invalid("a dataset needs a value"))?, Access::Read)?;
    with_type!(number piece.array.dtype, T => {
        let list: Lister = Box::new(move |comm, file| {
            // SAFETY: the call keeps the array until the file has been written.
            let array = unsafe { piece.whole::<T>(comm) }?;
            let file = match (slice, is_appended, axis) {
                (Some(slice), ..) => file.with_slice(&name, &slice, array),
                (None, true, Some(axis)) => file.append(&name, axis, array),
                (None, true, None) => file.stack(&name, array),
                (None, false, _) => file.with_array(&name, array),
            };
            let file = chunks.iter().fold(file, |file, shape| file.chunks(shape));
            Ok(gzip.into_iter().fold(file, Hdf5::gzip))
        });
        Ok(list)
    })
}

/// Each attribute is an object, a key and a value.
#[pyfunction]
pub fn write_file(
    py: Python<'_>,
    comm: &Comm,
    path: PathBuf,
    datasets: Vec<Dataset<'_>>,
    attributes: Vec<(String, String, Value)>,
    is_addition: bool,
) -> Result<()> {
    let mut call = Call::blocking(py, comm)?;
    let listers =
        datasets.into_iter().map(|dataset| lister(&mut call, dataset)).collect::<Result<Vec<_>>>()?;
    call.finish(|comm| {
        let file = listers.into_iter().try_fold(Hdf5::at(comm, path), |file, list| list(comm, file))?;
        let file = attributes
            .into_iter()
            .fold(file, |file, (object, key, value)| file.attribute(&object, &key, value));
        if is_addition { file.add() } else { file.write() }
    })
}

/// The shape of `dataset[slice]`, and a job's name for its type if it holds numbers.
#[pyfunction]
pub fn dataset_contents(
    py: Python<'_>,
    comm: &Comm,
    path: PathBuf,
    dataset: &str,
    slice: &str,
) -> Result<(Vec<usize>, Option<String>)> {
    let contents =
        Call::blocking(py, comm)?.finish(|comm| binding::contents(&Hdf5::at(comm, path), dataset, slice))?;
    Ok((contents.dims, contents.dtype))
}

#[pyfunction]
pub fn read_array(
    py: Python<'_>,
    comm: &Comm,
    path: PathBuf,
    dataset: &str,
    slice: &str,
    out: Distributed<'_>,
) -> Result<()> {
    let mut call = Call::blocking(py, comm)?;
    let piece = Piece::new(&mut call, &out, Access::Write)?;
    with_type!(number piece.array.dtype, T => call.finish(|comm| {
        // SAFETY: the call keeps the array, which may be written.
        Hdf5::at(comm, path).read_slice(dataset, slice, unsafe { piece.whole_mut::<T>(comm) }?)
    }))
}

#[pyfunction]
pub fn read_scalar(
    comm: &Comm,
    path: PathBuf,
    dataset: &str,
    slice: &str,
    out: &Bound<'_, PyAny>,
) -> Result<()> {
    let mut call = Call::blocking(out.py(), comm)?;
    let out = scalar(&mut call, out, Access::Write)?;
    with_type!(number out.dtype, T => call.finish(|comm| {
        let value = Hdf5::at(comm, path).read_scalar::<T>(dataset, slice)?;
        // SAFETY: `scalar` has checked it, and the call keeps it.
        unsafe { (out.address as *mut T).write_unaligned(value) };
        Ok(())
    }))
}

#[pyfunction]
pub fn read_attribute(
    py: Python<'_>,
    comm: &Comm,
    path: PathBuf,
    object: &str,
    key: &str,
) -> Result<Py<PyAny>> {
    Ok(match Call::blocking(py, comm)?.finish(|comm| Hdf5::at(comm, path).read_attribute(object, key))? {
        Attribute::Text(text) => text.into_py_any(py),
        Attribute::Texts(texts) => texts.into_py_any(py),
        Attribute::Real(number) => number.into_py_any(py),
        Attribute::Reals(numbers) => numbers.into_py_any(py),
        Attribute::Integer(number) => number.into_py_any(py),
        Attribute::Integers(numbers) => numbers.into_py_any(py),
        other => return Err(invalid(format_args!("the attribute {other:?} has no type in Python")).into()),
    }?)
}

/// Returns the steps' reports as JSON.
#[pyfunction]
pub fn run_job(
    py: Python<'_>,
    comm: &Comm,
    path: PathBuf,
    settings: Vec<String>,
    output: Option<PathBuf>,
    resume: bool,
    force: bool,
) -> Result<String> {
    let overrides =
        settings.into_iter().fold(Overrides::default().resume(resume).force(force), Overrides::set);
    let overrides = output.into_iter().fold(overrides, Overrides::output);
    let reports =
        Call::blocking(py, comm)?.finish(|comm| comm.agree(Job::load(path, &overrides))?.run(comm))?;
    Ok(serde_json::json!(reports).to_string())
}
