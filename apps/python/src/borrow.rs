//! Borrows the memory of any Python array, through the first protocol that it has.

use pyo3::buffer::PyUntypedBuffer;
use pyo3::intern;
use pyo3::prelude::*;

use crate::array::Array;
use crate::buffer::Buffer;
use crate::dtype::{Class, Dtype};
use crate::errors::{Result, ensure, invalid};
use crate::loan::{Loan, Source};
use crate::{dlpack, interface};

pub fn borrow(object: &Bound<'_, PyAny>) -> Result<Loan> {
    let py = object.py();
    if let Ok(buffer) = object.cast::<Buffer>() {
        return Ok(Loan::settled(buffer.get().array.clone(), false, object.clone().unbind()));
    }
    let source = Source::of(object)?;
    if source != Source::Numpy && object.hasattr(intern!(py, "__dlpack__"))? {
        return dlpack::import(object, source);
    }
    // numpy has no buffer format for dates, or for the types of ml_dtypes.
    if let Ok(buffer) = PyUntypedBuffer::get(object) {
        return from_buffer(buffer);
    }
    interface::import(object)?.ok_or_else(|| {
        let class = object.get_type().name().map_or("it".into(), |name| format!("a `{name}`"));
        invalid(format_args!("{class} is not an array: it has no DLPack, buffer or array interface")).into()
    })
}

fn from_buffer(buffer: PyUntypedBuffer) -> Result<Loan> {
    ensure!(buffer.suboffsets().is_none(), "a buffer with suboffsets is not supported");
    let array = Array {
        address: buffer.buf_ptr().addr(),
        shape: buffer.shape().into(),
        strides: buffer.strides().into(),
        dtype: dtype_of(buffer.format().to_bytes(), buffer.item_size())?,
        is_on_device: false,
    };
    Ok(Loan::settled(array, buffer.readonly(), buffer))
}

/// `format` is as in Python's `struct` module.
fn dtype_of(format: &[u8], size: usize) -> Result<Dtype> {
    let own_order = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let code = match format {
        [order, code @ ..] if [b'@', b'=', own_order].contains(order) => code,
        code => code,
    };
    let class = match code {
        b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => Class::Signed,
        b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => Class::Unsigned,
        b"e" | b"f" | b"d" => Class::Float,
        b"Zf" | b"Zd" => Class::Complex,
        b"?" => Class::Bool,
        _ => {
            // A record has its fields' names between colons.
            let mut codes = format.split(|&byte| byte == b':').step_by(2);
            ensure!(!codes.any(|code| code.contains(&b'O')), "an array of Python objects cannot be sent");
            ensure!(size > 0, "the array's elements have no bytes");
            // numpy marks the fields of a record that is not aligned.
            let plain = format.iter().filter(|byte| !b"@=".contains(byte));
            return Ok(Dtype::other(Vec::from_iter(plain), size));
        }
    };
    Ok(Dtype { class, size })
}
