//! Borrows an array through the CUDA array interface, or through numpy's, on which that is modelled.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::{Array, Shape, dense_strides};
use crate::dtype::{Class, Dtype};
use crate::errors::{Result, ensure, invalid};
use crate::loan::Loan;

/// `None` if it has neither.
pub fn import(object: &Bound<'_, PyAny>) -> Result<Option<Loan>> {
    let on_device = object.getattr_opt("__cuda_array_interface__")?;
    let is_on_device = on_device.is_some();
    let Some(interface) =
        on_device.map_or_else(|| object.getattr_opt("__array_interface__"), |it| Ok(Some(it)))?
    else {
        return Ok(None);
    };
    let interface = interface.cast_into::<PyDict>().map_err(PyErr::from)?;
    let optional = |key: &str| interface.get_item(key).map(|value| value.filter(|value| !value.is_none()));
    let needed = |key: &str| -> Result<_> {
        Ok(optional(key)?.ok_or_else(|| invalid(format_args!("the array's interface has no `{key}`")))?)
    };
    ensure!(optional("mask")?.is_none(), "an array with a mask is not supported");
    let (address, is_read_only) = needed("data")?.extract::<(usize, bool)>()?;
    let shape = Shape::from(needed("shape")?.extract::<Vec<usize>>()?);
    let dtype = dtype_of(object, needed("typestr")?.extract()?)?;
    let strides = match optional("strides")? {
        Some(strides) => strides.extract::<Vec<isize>>()?.into(),
        None => dense_strides(&shape, dtype.size),
    };
    ensure!(strides.len() == shape.len(), "the array's interface has other strides than axes");
    // Its 1 and 2, for the two default streams, are the driver's handles too. Before version 3 it named no stream.
    let stream = match optional("stream")? {
        Some(stream) => Some(stream.extract()?),
        None => (is_on_device && !interface.contains("stream")?).then_some(0),
    };
    let array = Array { address, shape, strides, dtype, is_on_device };
    Ok(Some(Loan { array, is_read_only, stream, owner: Box::new(object.clone().unbind()) }))
}

/// `typestr` is a byte order, a letter and a size, such as `<f8`.
fn dtype_of(object: &Bound<'_, PyAny>, typestr: &str) -> Result<Dtype> {
    let numpy_dtype = object.py().import("numpy")?.getattr("dtype")?;
    // ml_dtypes gives all its types the letter `V`, so only the array's own type tells them apart.
    let dtype = match object.getattr_opt("dtype")? {
        Some(own) if own.is_instance(&numpy_dtype)? => own,
        _ => numpy_dtype.call1((typestr,))?,
    };
    ensure!(!dtype.getattr("hasobject")?.is_truthy()?, "an array of Python objects cannot be sent");
    let (name, size) = (dtype.to_string(), dtype.getattr("itemsize")?.extract()?);
    ensure!(size > 0, "the array's elements have no bytes");
    Ok(Dtype::named(&name).unwrap_or_else(|| Dtype::other(name, size)))
}

/// `None` for a type that the interface cannot name.
pub fn typestr(Dtype { class, size }: Dtype) -> Option<String> {
    let letter = match class {
        Class::Signed => 'i',
        Class::Unsigned => 'u',
        Class::Float => 'f',
        Class::Complex => 'c',
        Class::Bool => 'b',
        Class::BrainFloat | Class::Other(_) => return None,
    };
    Some(format!("{}{letter}{size}", if cfg!(target_endian = "little") { '<' } else { '>' }))
}
