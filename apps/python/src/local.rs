//! What the package asks about, and does with, an array of any library on one rank.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rankweave::{Backend, binding};

use crate::borrow::borrow;
use crate::buffer::Buffer;
use crate::call::{Access, Call};
use crate::comm::Comm;
use crate::dtype::Dtype;
use crate::errors::{Result, invalid};
use crate::memory::Memory;
use crate::waiting::without_gil;

/// An array's shape, the name of its type, and whether it is on a device and contiguous.
#[pyfunction]
pub fn describe<'py>(object: &Bound<'py, PyAny>) -> Result<(Bound<'py, PyTuple>, String, bool, bool)> {
    let array = borrow(object)?.array;
    Ok((
        PyTuple::new(object.py(), &array.shape)?,
        array.dtype.to_string(),
        array.is_on_device,
        array.is_dense(),
    ))
}

/// New memory. `dtype` is a name, or an array of the type.
#[pyfunction]
pub fn allocate(comm: &Comm, shape: Vec<usize>, dtype: &Bound<'_, PyAny>, on_device: bool) -> Result<Buffer> {
    let (py, open) = (dtype.py(), comm.open()?);
    let dtype = match dtype.extract::<&str>() {
        Ok(name) => Dtype::named(name).ok_or_else(|| invalid(format_args!("there is no type `{name}`")))?,
        Err(_) => borrow(dtype)?.array.dtype,
    };
    let is_on_device = on_device && open.backend != Backend::Cpu;
    let (memory, array) = without_gil(py, || Memory::new(open.device(), shape.into(), dtype, is_on_device))?;
    Ok(Buffer::new(memory, array, open.device().info()))
}

/// Copies between any two arrays of one shape and type, which must not overlap.
#[pyfunction]
pub fn copy(comm: &Comm, source: &Bound<'_, PyAny>, target: &Bound<'_, PyAny>) -> Result<()> {
    let mut call = Call::blocking(source.py(), comm)?;
    let (from, to) = (call.array(source, Access::Read)?, call.array(target, Access::Write)?);
    from.check_apart(&to)?;
    // SAFETY: the call keeps both.
    call.finish(|comm| unsafe { from.copy_to(comm.device(), &to) })
}

#[pyfunction]
pub fn overlaps(one: &Bound<'_, PyAny>, other: &Bound<'_, PyAny>) -> Result<bool> {
    Ok(borrow(one)?.array.overlaps(&borrow(other)?.array))
}

/// Sets all its bytes to 0.
#[pyfunction]
pub fn clear(comm: &Comm, array: &Bound<'_, PyAny>) -> Result<()> {
    let mut call = Call::blocking(array.py(), comm)?;
    let array = call.dense(array, Access::Write)?;
    // SAFETY: the call keeps it.
    call.finish(|comm| binding::clear(comm.device(), unsafe { array.line(comm.device()) }?))
}
