//! Rankweave's memory, for results and for packed copies.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rankweave::{Device, DeviceBuffer, Error, ErrorKind, HostBuffer, Result, binding};

use crate::array::{Array, Shape, dense_strides};
use crate::dtype::Dtype;

/// Device memory that other libraries have had and dropped. Their streams may still be using it.
static RETIRED: Mutex<Vec<DeviceBuffer<u8>>> = Mutex::new(Vec::new());

/// Waits for the devices that have retired memory, and returns that to the pools.
pub fn free_retired() -> Result<()> {
    let retired = std::mem::take(&mut *RETIRED.lock());
    retired.iter().try_for_each(|buffer| binding::synchronize(buffer.device()))
}

pub struct Memory {
    _on_host: Option<HostBuffer<u8>>,
    on_device: Option<DeviceBuffer<u8>>,
    /// Whether another library has been given its address.
    pub is_lent: AtomicBool,
}

impl Memory {
    /// Memory for a dense array, which holds whatever it last did. It may wait for the device.
    pub fn new(device: &Device, shape: Shape, dtype: Dtype, is_on_device: bool) -> Result<(Self, Array)> {
        let bytes = shape.iter().try_fold(dtype.size, |bytes, &len| bytes.checked_mul(len));
        let too_large =
            || Error::new(ErrorKind::OutOfMemory, format!("an array of {shape:?} overflows an address"));
        // Even an empty array has an address of its own.
        let bytes = bytes.filter(|&bytes| bytes <= isize::MAX as usize).ok_or_else(too_large)?.max(1);
        let (address, on_host, on_device) = if is_on_device {
            free_retired()?;
            binding::unset_on_device(device, bytes).map(|new| (new.view().as_ptr(), None, Some(new)))?
        } else {
            binding::unset_on_host(device, bytes).map(|new| (new.view().as_ptr(), Some(new), None))?
        };
        let strides = dense_strides(&shape, dtype.size);
        let array = Array { address: address.addr(), shape, strides, dtype, is_on_device };
        Ok((Self { _on_host: on_host, on_device, is_lent: false.into() }, array))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.is_lent.load(Ordering::Relaxed) {
            RETIRED.lock().extend(self.on_device.take());
        }
    }
}
