//! The CUDA back end. The driver, cuBLAS and NVRTC are loaded at run time.
//!
//! It uses cudarc's raw layer: the safe one allocates in stream order, which IPC and some MPIs
//! reject, and adds waits that cannot see what MPI does to the memory.

mod blas;
mod energy;
mod kernels;
mod memory;
mod queue;
mod replay;

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::backend::{Driver, Handle, Memory, RawQueue};
use super::shared::PeerArena;
use super::{Backend, DeviceInfo};
use crate::error::{Error, ErrorKind, Result, error};
use kernels::Kernels;

/// Calls the driver, and turns a failure into an [`Error`] that names the call.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}

use cu;

fn check(call: &str, status: CUresult) -> Result<()> {
    let kind = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        _ => ErrorKind::Internal,
    };
    let failure = cudarc::driver::DriverError(status);
    let text = failure.error_string().map(CStr::to_string_lossy).unwrap_or_default();
    Err(Error::new(kind, format!("{call} failed: {text} ({status:?})")))
}

/// A handle that its library lets any thread use.
#[derive(Clone, Copy)]
struct Raw<T>(*mut T);

// SAFETY: see the type's description.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: see the type's description.
unsafe impl<T> Sync for Raw<T> {}

fn driver_version() -> Result<String> {
    let mut version = 0;
    // SAFETY: cudarc panics on a missing library, so it is probed first.
    unsafe {
        if !sys::is_culib_present() {
            return Err(error!(Unavailable, "no CUDA driver (libcuda.so.1) was found"));
        }
        cu!(cuDriverGetVersion(&mut version))?;
    }
    let name = format!("{}.{}", version / 1000, version % 1000 / 10);
    if version < 12000 {
        return Err(error!(Unavailable, "the driver is for CUDA {name}; 12.0 or later is needed"));
    }
    Ok(name)
}

pub(super) fn joules(id: &str) -> Option<f64> {
    energy::joules(id)
}

pub(super) fn libraries() -> Vec<(&'static str, Result<String>)> {
    vec![("CUDA driver", driver_version()), ("cuBLAS", blas::version()), ("NVRTC", kernels::version())]
}

/// A GPU's primary context, which the host program and other libraries share.
pub(super) struct Context {
    raw: Raw<sys::CUctx_st>,
    device: sys::CUdevice,
    ordinal: usize,
}

impl Context {
    /// Deals the visible GPUs to the ranks of a node in turn. The driver has already applied
    /// `CUDA_VISIBLE_DEVICES`.
    pub fn for_rank(local_rank: usize) -> Result<Self> {
        driver_version()?;
        let unusable = |cause: Error| error!(Unavailable, "no usable GPU: {cause}");
        let (mut count, mut device, mut raw) = (0, 0, std::ptr::null_mut());
        // SAFETY: the driver is loaded, and each call fills in the variable that it is given.
        let context = unsafe {
            cu!(cuInit(0)).and_then(|()| cu!(cuDeviceGetCount(&mut count))).map_err(unusable)?;
            let ordinal = local_rank % count.max(1) as usize;
            cu!(cuDeviceGet(&mut device, ordinal as i32)).map_err(unusable)?;
            cu!(cuDevicePrimaryCtxRetain(&mut raw, device)).map_err(unusable)?;
            Self { raw: Raw(raw), device, ordinal }
        };
        context.bind()?;
        Ok(context)
    }

    fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { cu!(cuCtxSetCurrent(self.raw.0)) }
    }

    /// Releases something of this context. After a fatal error there is nothing left to release.
    fn release(&self, release: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.bind().and_then(|()| release()) {
            log::debug!("{error}");
        }
    }

    fn attribute(&self, attribute: Attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the call fills in `value`.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.device)) }?;
        Ok(value)
    }

    fn describe(&self) -> Result<DeviceInfo> {
        let (mut name, mut uuid) = ([0 as c_char; 256], sys::CUuuid { bytes: [0; 16] });
        // SAFETY: the buffers are as long as stated, and the name keeps its last NUL.
        let name = unsafe {
            cu!(cuDeviceGetName(name.as_mut_ptr(), 255, self.device))?;
            cu!(cuDeviceGetUuid_v2(&mut uuid, self.device))?;
            CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned()
        };
        let id = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
        Ok(DeviceInfo { backend: Backend::Cuda, ordinal: self.ordinal, name, id })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the retain in `for_rank`.
        self.release(|| unsafe { cu!(cuDevicePrimaryCtxRelease_v2(self.device)) });
    }
}

struct Cuda {
    kernels: Arc<Kernels>,
    context: Arc<Context>,
}

pub(super) fn open(local_rank: usize) -> Result<(Box<dyn Driver>, DeviceInfo)> {
    let context = Arc::new(Context::for_rank(local_rank)?);
    blas::version()?;
    let kernels = Arc::new(Kernels::load(&context)?);
    let info = context.describe()?;
    Ok((Box::new(Cuda { kernels, context }), info))
}

impl Driver for Cuda {
    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        self.context.bind()?;
        // SAFETY: the call fills in both variables.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::DeviceMemory::allocate(&self.context, bytes)?))
    }

    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::PinnedMemory::new(&self.context, bytes)?))
    }

    fn import(&self, handle: &Handle, _bytes: usize, _arena: &PeerArena) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::DeviceMemory::import(&self.context, handle)?))
    }

    fn queue(&self, urgent: bool) -> Result<Box<dyn RawQueue>> {
        Ok(Box::new(queue::CudaQueue::new(&self.context, &self.kernels, urgent)?))
    }

    fn bind(&self) -> Result<()> {
        self.context.bind()
    }
}
