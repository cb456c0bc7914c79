//! DLPack: borrows other libraries' arrays, and lends them Rankweave's memory.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

use dlpack_ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPACK_FLAG_BITMASK_IS_COPIED, DLPACK_FLAG_BITMASK_READ_ONLY, DLPackExchangeAPI, DLPackVersion, DLTensor,
};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use crate::array::{Array, Shape, dense_strides};
use crate::dtype::{Class, Dtype};
use crate::errors::{Result, ensure, invalid};
use crate::loan::{Loan, Source};

const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";

const CODES: [(Class, DLDataTypeCode); 6] = [
    (Class::Signed, DLDataTypeCode::kDLInt),
    (Class::Unsigned, DLDataTypeCode::kDLUInt),
    (Class::Float, DLDataTypeCode::kDLFloat),
    (Class::BrainFloat, DLDataTypeCode::kDLBfloat),
    (Class::Complex, DLDataTypeCode::kDLComplex),
    (Class::Bool, DLDataTypeCode::kDLBool),
];

fn is_gpu(device: DLDeviceType) -> Result<bool> {
    match device {
        DLDeviceType::kDLCPU | DLDeviceType::kDLCUDAHost | DLDeviceType::kDLROCMHost => Ok(false),
        DLDeviceType::kDLCUDA | DLDeviceType::kDLCUDAManaged | DLDeviceType::kDLROCM => Ok(true),
        DLDeviceType(other) => {
            Err(invalid(format_args!("DLPack's device type {other} is not supported")).into())
        }
    }
}

/// # Safety
/// The tensor must be valid.
unsafe fn array_of(tensor: &DLTensor) -> Result<Array> {
    let DLDataType { code, bits, lanes } = tensor.dtype;
    ensure!(bits > 0 && bits % 8 == 0 && lanes == 1, "elements of {lanes} x {bits} bits are not supported");
    let size = usize::from(bits / 8);
    let dtype = match CODES.iter().find(|(_, known)| known.0 == u32::from(code)) {
        Some(&(class, _)) => Dtype { class, size },
        // Such a type can only go back into DLPack, so it keeps its code.
        None => Dtype { class: Class::Other(code.into()), size },
    };
    // SAFETY: a list that is there has an entry for each axis.
    let list = |start: *mut i64| (0..tensor.ndim as usize).map(move |axis| unsafe { start.add(axis).read() });
    let shape = Shape::from_iter(list(tensor.shape).map(|len| len as usize));
    let strides = if tensor.strides.is_null() {
        dense_strides(&shape, size)
    } else {
        list(tensor.strides).map(|stride| (stride as isize).wrapping_mul(size as isize)).collect()
    };
    let address = tensor.data.addr() + tensor.byte_offset as usize;
    Ok(Array { address, shape, strides, dtype, is_on_device: is_gpu(tensor.device.device_type)? })
}

/// # Safety
/// The tensor must be valid for as long as `owner` lives.
unsafe fn loan_of(tensor: &DLManagedTensorVersioned, owner: impl Send + 'static) -> Result<Loan> {
    ensure!(tensor.version.major == 1, "DLPack {} is not supported", tensor.version.major);
    // What is written to a copy would be lost.
    let is_read_only =
        tensor.flags & u64::from(DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED) != 0;
    // SAFETY: passed on to the caller.
    Ok(Loan::settled(unsafe { array_of(&tensor.dl_tensor) }?, is_read_only, owner))
}

pub fn import(object: &Bound<'_, PyAny>, source: Source) -> Result<Loan> {
    let py = object.py();
    if source == Source::Torch {
        let needs_gradient = object.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        ensure!(
            !needs_gradient,
            "the tensor requires a gradient: use rankweave.torch, or pass tensor.detach()"
        );
        // DLPack cannot say that a tensor's memory holds the conjugates or the negatives of its values.
        for (test, remedy) in
            [(intern!(py, "is_conj"), "resolve_conj"), (intern!(py, "is_neg"), "resolve_neg")]
        {
            ensure!(
                !object.call_method0(test)?.is_truthy()?,
                "the tensor is a lazy view: pass tensor.{remedy}()"
            );
        }
    }
    let mut loan = match exchange_table(object, source)? {
        Some(table) => import_by_table(object, table)?,
        None => import_by_capsule(object)?,
    };
    loan.is_read_only |= source == Source::Jax;
    Ok(loan)
}

/// The functions of DLPack 1.3's exchange in C. They save PyTorch some 10 µs for each tensor.
fn exchange_table(object: &Bound<'_, PyAny>, source: Source) -> Result<Option<&'static DLPackExchangeAPI>> {
    if source != Source::Torch {
        return Ok(None);
    }
    let attribute = object.get_type().getattr_opt(intern!(object.py(), "__dlpack_c_exchange_api__"))?;
    let Some(capsule) = attribute.and_then(|attribute| attribute.cast_into::<PyCapsule>().ok()) else {
        return Ok(None);
    };
    // SAFETY: the table lasts as long as the process, and its header is the same in all versions.
    let table = unsafe {
        capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<DLPackExchangeAPI>().as_ref()
    };
    Ok((table.header.version.major == 1).then_some(table))
}

/// Calls a tensor's deleter.
struct Managed(NonNull<DLManagedTensorVersioned>);

// SAFETY: DLPack lets any thread call a deleter.
unsafe impl Send for Managed {}

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: the tensor is this value's own.
        unsafe { self.0.as_ref().deleter.into_iter().for_each(|delete| delete(self.0.as_ptr())) }
    }
}

fn import_by_table(object: &Bound<'_, PyAny>, table: &DLPackExchangeAPI) -> Result<Loan> {
    let functions = table.managed_tensor_from_py_object_no_sync.zip(table.current_work_stream);
    let (export, current_stream) =
        functions.ok_or_else(|| invalid("the array's DLPack table lacks a function"))?;
    let (mut tensor, mut stream) = (null_mut(), null_mut::<c_void>());
    // SAFETY: the GIL is held, and the object is of the table's type. A function that fails sets an exception.
    unsafe {
        let status = export(object.as_ptr().cast(), &mut tensor);
        let tensor = NonNull::new(tensor).filter(|_| status == 0).ok_or_else(|| PyErr::fetch(object.py()))?;
        let loan = loan_of(tensor.as_ref(), Managed(tensor))?;
        let DLDevice { device_type, device_id } = tensor.as_ref().dl_tensor.device;
        if loan.array.is_on_device && current_stream(device_type, device_id, &mut stream) != 0 {
            return Err(PyErr::fetch(object.py()).into());
        }
        Ok(Loan { stream: loan.array.is_on_device.then_some(stream.addr()), ..loan })
    }
}

/// The capsule is kept as it is, and so calls the tensor's deleter itself.
fn import_by_capsule(object: &Bound<'_, PyAny>) -> Result<Loan> {
    let py = object.py();
    let (device, _) = object.call_method0(intern!(py, "__dlpack_device__"))?.extract::<(u32, i64)>()?;
    let (is_on_gpu, keywords) = (is_gpu(DLDeviceType(device))?, PyDict::new(py));
    if is_on_gpu {
        // The producer puts the legacy default stream behind its own. DLPack calls that 1 for CUDA, and 0 for ROCm.
        keywords.set_item(intern!(py, "stream"), u8::from(DLDeviceType(device) != DLDeviceType::kDLROCM))?;
    }
    keywords.set_item(intern!(py, "max_version"), (1, 1))?;
    let export = || object.call_method(intern!(py, "__dlpack__"), (), Some(&keywords));
    let capsule = match export() {
        // That is how a producer says that it is from before version 1.
        Err(refusal) if refusal.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item(intern!(py, "max_version")).and_then(|()| export())
        }
        outcome => outcome,
    };
    let capsule = capsule?.cast_into::<PyCapsule>().map_err(PyErr::from)?;
    // SAFETY: a capsule of either name holds a valid tensor of that kind.
    let loan = unsafe {
        if capsule.is_valid_checked(Some(VERSIONED)) {
            loan_of(capsule.pointer_checked(Some(VERSIONED))?.cast().as_ref(), capsule.unbind())?
        } else {
            let tensor = capsule.pointer_checked(Some(UNVERSIONED))?.cast::<DLManagedTensor>().as_ref();
            Loan::settled(array_of(&tensor.dl_tensor)?, false, capsule.unbind())
        }
    };
    Ok(Loan { stream: is_on_gpu.then_some(0), ..loan })
}

/// A tensor that has been lent, with all that it points to.
#[repr(C)]
struct Lent<M> {
    managed: M,
    _lists: Box<[i64]>,
    _owner: Box<dyn Send>,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a `Lent` that `lend` has boxed.
    drop(unsafe { Box::from_raw(managed.cast::<Lent<M>>()) });
}

/// A consumer renames the capsule when it takes the tensor over.
unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: the name tells what the capsule holds.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) != 0 {
            delete::<DLManagedTensorVersioned>(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
        } else if ffi::PyCapsule_IsValid(capsule, UNVERSIONED.as_ptr()) != 0 {
            delete::<DLManagedTensor>(ffi::PyCapsule_GetPointer(capsule, UNVERSIONED.as_ptr()).cast());
        }
    }
}

fn lend<'py, M>(py: Python<'py>, name: &'static CStr, lent: Lent<M>) -> PyResult<Bound<'py, PyCapsule>> {
    let pointer = NonNull::from(Box::leak(Box::new(lent))).cast();
    // SAFETY: the destructor knows both names.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, pointer, name, Some(delete_if_unused)) }
}

/// A capsule for `array`, whose memory `owner` keeps. A consumer may drop that on any thread, without the GIL.
pub fn export<'py>(
    py: Python<'py>,
    array: &Array,
    device: DLDevice,
    is_versioned: bool,
    owner: Box<dyn Send>,
) -> Result<Bound<'py, PyCapsule>> {
    let Dtype { class, size } = array.dtype;
    let code = match class {
        Class::Other(code) => u8::try_from(code).ok(),
        _ => CODES.iter().find(|(known, _)| *known == class).map(|(_, code)| code.0 as u8),
    };
    let code = code.ok_or_else(|| invalid(format_args!("DLPack has no {}", array.dtype)))?;
    let strides = array.strides.iter().map(|&stride| stride as i64 / size as i64);
    let mut lists: Box<[i64]> = array.shape.iter().map(|&len| len as i64).chain(strides).collect();
    let shape = lists.as_mut_ptr();
    let dl_tensor = DLTensor {
        data: array.address as _,
        device,
        ndim: array.shape.len() as i32,
        dtype: DLDataType { code, bits: 8 * size as u8, lanes: 1 },
        shape,
        strides: shape.wrapping_add(array.shape.len()),
        byte_offset: 0,
    };
    let manager_ctx = null_mut();
    Ok(if is_versioned {
        let version = DLPackVersion { major: 1, minor: 1 };
        let managed =
            DLManagedTensorVersioned { version, manager_ctx, deleter: Some(delete), flags: 0, dl_tensor };
        lend(py, VERSIONED, Lent { managed, _lists: lists, _owner: owner })?
    } else {
        let managed = DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(delete) };
        lend(py, UNVERSIONED, Lent { managed, _lists: lists, _owner: owner })?
    })
}
