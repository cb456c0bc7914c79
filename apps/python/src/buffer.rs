//! Rankweave's memory as a Python array, which other libraries take over without a copy.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dlpack_ffi::{DLDevice, DLDeviceType};
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use rankweave::{Backend, DeviceInfo};

use crate::array::Array;
use crate::errors::Result;
use crate::memory::Memory;
use crate::{dlpack, interface};

/// An array in Rankweave's memory. It is the result of a call on a GPU array from a library that Rankweave does not know.
///
/// It has DLPack and the CUDA array interface. No work on it is outstanding when a call returns it.
#[pyclass(frozen, module = "rankweave")]
pub struct Buffer {
    pub array: Array,
    memory: Arc<Memory>,
    device: DLDevice,
}

impl Buffer {
    pub fn new(memory: Memory, array: Array, info: &DeviceInfo) -> Self {
        let device_type = match info.backend {
            _ if !array.is_on_device => DLDeviceType::kDLCPU,
            Backend::Cuda => DLDeviceType::kDLCUDA,
            Backend::Hip => DLDeviceType::kDLROCM,
            _ => DLDeviceType::kDLExtDev,
        };
        let device_id = if array.is_on_device { info.ordinal as i32 } else { 0 };
        Self { array, memory: memory.into(), device: DLDevice { device_type, device_id } }
    }
}

#[pymethods]
impl Buffer {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.array.shape)
    }

    /// numpy's name for the type of its elements.
    #[getter]
    fn dtype(&self) -> String {
        self.array.dtype.to_string()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let place = if self.array.is_on_device { "device" } else { "host" };
        Ok(format!("<rankweave.Buffer {} of {}, in {place} memory>", self.shape(py)?, self.dtype()))
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        (self.device.device_type.0, self.device.device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        // There is no work for it to wait for.
        let _ = stream;
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err(
                "a rankweave.Buffer is lent only where it is, without a copy",
            )
            .into());
        }
        self.memory.is_lent.store(true, Ordering::Relaxed);
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        dlpack::export(py, &self.array, self.device, is_versioned, Box::new(self.memory.clone()))
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let is_on_gpu = matches!(self.device.device_type, DLDeviceType::kDLCUDA | DLDeviceType::kDLROCM);
        let typestr = interface::typestr(self.array.dtype).filter(|_| is_on_gpu);
        let typestr =
            typestr.ok_or_else(|| PyAttributeError::new_err("this array has no CUDA array interface"))?;
        self.memory.is_lent.store(true, Ordering::Relaxed);
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("typestr", typestr)?;
        interface.set_item("data", (if self.array.len() == 0 { 0 } else { self.array.address }, false))?;
        interface.set_item("stream", py.None())?;
        Ok(interface)
    }

    /// Host memory, as bytes.
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let array = &this.get().array;
        if array.is_on_device {
            return Err(PyBufferError::new_err("the array is in device memory"));
        }
        let bytes = (array.len() * array.dtype.size) as isize;
        // SAFETY: the view holds this object, which holds the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), array.address as _, bytes, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
