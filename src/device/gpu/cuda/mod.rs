//! NVIDIA's calls. The driver, cuBLAS and NVRTC are loaded at run time.
//!
//! It uses cudarc's raw layer. The safe one uses the stream-ordered allocator, whose memory IPC and some MPIs reject,
//! and adds waits that cannot see what MPI does to the memory.

mod blas;
mod driver;
mod energy;
mod nvrtc;
mod pointer;
mod signal;
mod toolkit;

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use driver::{Version, attribute, check, compute_capability, cu, device, device_count, driver_version};
pub(crate) use energy::joules;

use super::compiler::Compiler;
use super::vendor::{Blas, Context, Kind, Pointer, Vendor, filled, written};
use crate::device::info::{Backend, DeviceInfo};
use crate::device::launch::Launch;
use crate::device::signal::Signal;
use crate::error::{Result, error};
use crate::memory::{Handle, RectCopy, Region};

// SAFETY, for every block from here on: the driver is loaded, each call fills in the variable that it is
// given, and the contract of `Context` covers the handles and the memory.
fn describe(ordinal: usize) -> Result<DeviceInfo> {
    let device = device(ordinal)?;
    let Version { major, minor } = compute_capability(device)?;
    let uuid = filled::<[u8; 16]>(|uuid| unsafe { cu!(cuDeviceGetUuid_v2(uuid.cast(), device)) })?;
    Ok(DeviceInfo {
        backend: Backend::Cuda,
        ordinal,
        name: written(|text, len| unsafe { cu!(cuDeviceGetName(text, len, device)) })?,
        id: format!("{:032x}", u128::from_be_bytes(uuid)),
        memory: filled(|bytes| unsafe { cu!(cuDeviceTotalMem_v2(bytes, device)) })?,
        architecture: format!("sm_{major}{minor}"),
        bus_id: written(|text, len| unsafe { cu!(cuDeviceGetPCIBusId(text, len, device)) }).ok(),
    })
}

pub(super) struct Cuda;

impl Vendor for Cuda {
    /// The driver has already applied `CUDA_VISIBLE_DEVICES`.
    fn list(&self) -> Result<Vec<DeviceInfo>> {
        driver_version()?;
        let all = device_count().and_then(|count| (0..count.max(1)).map(describe).collect());
        all.map_err(|cause| error!(Unavailable, "no usable GPU: {cause}"))
    }

    fn current(&self) -> Option<usize> {
        driver_version()
            .and_then(|_| filled(|device| unsafe { cu!(cuCtxGetDevice(device)) }))
            .ok()
            .map(|device| device as usize)
    }

    fn context(&self, ordinal: usize) -> Result<Arc<dyn Context>> {
        let context =
            Primary::retain(ordinal).map_err(|cause| error!(Unavailable, "no usable GPU: {cause}"))?;
        context.bind().map(|()| Arc::new(context) as _)
    }

    fn libraries(&self) -> [(&'static str, Result<String>); 2] {
        [("CUDA driver", driver_version().map(|version| version.to_string())), ("cuBLAS", blas::version())]
    }

    fn compiler(&self) -> (&'static str, Result<&'static Compiler>) {
        ("NVRTC", nvrtc::compiler())
    }
}

/// A GPU's primary context, which the host program and other libraries share.
struct Primary {
    raw: usize,
    device: sys::CUdevice,
}

impl Primary {
    fn retain(ordinal: usize) -> Result<Self> {
        let device = device(ordinal)?;
        Ok(Self {
            raw: filled::<usize>(|raw| unsafe { cu!(cuDevicePrimaryCtxRetain(raw.cast(), device)) })?,
            device,
        })
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

impl Context for Primary {
    fn bind(&self) -> Result<()> {
        unsafe { cu!(cuCtxSetCurrent(self.raw as _)) }
    }

    fn free_memory(&self) -> Result<usize> {
        filled(|free| unsafe { cu!(cuMemGetInfo_v2(free, &mut 0)) })
    }

    fn synchronize(&self) -> Result<()> {
        unsafe { cu!(cuCtxSynchronize()) }
    }

    fn processors(&self) -> Result<usize> {
        attribute(self.device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
            .map(|count| count as usize)
    }

    unsafe fn allow_shared_memory(&self, function: usize, bytes: u32) -> Result<()> {
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        unsafe { cu!(cuFuncSetAttribute(function as _, limit, bytes as i32)) }
    }

    fn can_reach(&self, peer: usize) -> Result<bool> {
        filled(|can| unsafe { cu!(cuDeviceCanAccessPeer(can, self.device, device(peer)?)) })
            .map(|can| can != 0)
    }

    fn reach(&self, peer: usize) -> Result<()> {
        let peer = Self::retain(peer)?;
        match unsafe { sys::cuCtxEnablePeerAccess(peer.raw as _, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => check("cuCtxEnablePeerAccess", status),
        }
    }

    fn identify(&self, address: usize) -> Result<Option<Pointer>> {
        pointer::attributes(address)
    }

    fn address_range(&self, address: usize) -> Result<Range<usize>> {
        let (mut start, mut len) = (0, 0);
        unsafe { cu!(cuMemGetAddressRange_v2(&mut start, &mut len, address as u64)) }?;
        Ok(start as usize..start as usize + len)
    }

    fn allocate(&self, len: usize) -> Result<usize> {
        filled::<usize>(|address| unsafe { cu!(cuMemAlloc_v2(address.cast(), len)) })
    }

    #[cfg(feature = "testing")]
    fn allocate_in_stream_order(&self, len: usize) -> Result<usize> {
        filled::<usize>(|address| unsafe {
            cu!(cuMemAllocAsync(address.cast(), len, null_mut()))?;
            cu!(cuStreamSynchronize(null_mut()))
        })
    }

    fn allocate_table(&self, len: usize) -> Result<usize> {
        filled::<usize>(|address| unsafe {
            cu!(cuMemHostAlloc(address.cast(), len, sys::CU_MEMHOSTALLOC_DEVICEMAP))
        })
    }

    unsafe fn register(&self, address: usize, len: usize) -> Result<()> {
        if attribute(self.device, Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)?
            == 0
        {
            return Err(error!(Unavailable, "the GPU cannot use it at its own address"));
        }
        unsafe {
            cu!(cuMemHostRegister_v2(
                address as _,
                len,
                sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP
            ))
        }
    }

    fn seen_from_kernels(&self, address: usize) -> Result<usize> {
        Ok(address)
    }

    unsafe fn export(&self, address: usize) -> Result<Handle> {
        filled::<Handle>(|handle| unsafe { cu!(cuIpcGetMemHandle(handle.cast(), address as u64)) })
    }

    fn import(&self, handle: &Handle) -> Result<usize> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(*handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        filled::<usize>(|address| unsafe { cu!(cuIpcOpenMemHandle_v2(address.cast(), handle, flags)) })
    }

    fn stream(&self, is_urgent: bool) -> Result<usize> {
        let (flags, mut lowest, mut highest) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, 0, 0);
        unsafe { cu!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest)) }?;
        filled::<usize>(|stream| unsafe {
            cu!(cuStreamCreateWithPriority(stream.cast(), flags, if is_urgent { highest } else { lowest }))
        })
    }

    fn event(&self) -> Result<usize> {
        filled::<usize>(|event| unsafe {
            cu!(cuEventCreate(event.cast(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
        })
    }

    unsafe fn module(&self, code: &[u8]) -> Result<usize> {
        filled::<usize>(|module| unsafe { cu!(cuModuleLoadData(module.cast(), code.as_ptr().cast())) })
    }

    unsafe fn function(&self, module: usize, name: &CStr) -> Result<usize> {
        filled::<usize>(|function| unsafe {
            cu!(cuModuleGetFunction(function.cast(), module as _, name.as_ptr()))
        })
    }

    unsafe fn destroy(&self, kind: Kind, handle: usize) -> Result<()> {
        unsafe {
            match kind {
                Kind::Memory => cu!(cuMemFree_v2(handle as _)),
                Kind::Import => cu!(cuIpcCloseMemHandle(handle as _)),
                Kind::Registration => cu!(cuMemHostUnregister(handle as _)),
                Kind::Table => cu!(cuMemFreeHost(handle as _)),
                Kind::Stream => cu!(cuStreamDestroy_v2(handle as _)),
                Kind::Event => cu!(cuEventDestroy_v2(handle as _)),
                Kind::Module => cu!(cuModuleUnload(handle as _)),
                Kind::Graph => cu!(cuGraphExecDestroy(handle as _)),
            }
        }
    }

    unsafe fn copy(&self, stream: usize, from: usize, to: usize, len: usize) -> Result<()> {
        unsafe { cu!(cuMemcpyAsync(to as u64, from as u64, len, stream as _)) }
    }

    unsafe fn copy_rows(&self, stream: usize, RectCopy { from, to }: &RectCopy<'_>) -> Result<()> {
        let kind = |side: &Region<'_>| match side.on_device() {
            true => sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            false => sys::CUmemorytype::CU_MEMORYTYPE_HOST,
        };
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: kind(from),
            srcHost: from.address as *const c_void,
            srcDevice: from.address as u64,
            srcArray: null_mut(),
            srcPitch: from.pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: kind(to),
            dstHost: to.address as *mut c_void,
            dstDevice: to.address as u64,
            dstArray: null_mut(),
            dstPitch: to.pitch,
            WidthInBytes: to.width,
            Height: to.rows,
        };
        unsafe { cu!(cuMemcpy2DAsync_v2(&copy, stream as _)) }
    }

    unsafe fn zero(&self, stream: usize, region: Region<'_>) -> Result<()> {
        let address = region.address as u64;
        if region.is_contiguous() {
            unsafe { cu!(cuMemsetD8Async(address, 0, region.len(), stream as _)) }
        } else {
            unsafe {
                cu!(cuMemsetD2D8Async(address, region.pitch, 0, region.width, region.rows, stream as _))
            }
        }
    }

    unsafe fn launch(
        &self,
        stream: usize,
        function: usize,
        launch: &Launch,
        arguments: &mut [*const c_void],
    ) -> Result<()> {
        let (&Launch { grid: [x, y, z], block: [i, j, k], shared }, arguments) =
            (launch, arguments.as_mut_ptr().cast());
        unsafe {
            cu!(cuLaunchKernel(function as _, x, y, z, i, j, k, shared, stream as _, arguments, null_mut()))
        }
    }

    unsafe fn record(&self, stream: usize, event: usize) -> Result<()> {
        unsafe { cu!(cuEventRecord(event as _, stream as _)) }
    }

    unsafe fn wait(&self, stream: usize, event: usize) -> Result<()> {
        unsafe { cu!(cuStreamWaitEvent(stream as _, event as _, 0)) }
    }

    unsafe fn signal(&self, stream: usize, signals: &[Signal]) -> Option<Result<()>> {
        Some(unsafe { signal::queue(stream, signals) })
    }

    unsafe fn is_capturing(&self, stream: usize) -> Result<bool> {
        filled::<u32>(|status| unsafe { cu!(cuStreamIsCapturing(stream as _, status.cast())) })
            .map(|status| status != 0)
    }

    unsafe fn begin_capture(&self, stream: usize) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        unsafe { cu!(cuStreamBeginCapture_v2(stream as _, mode)) }
    }

    unsafe fn end_capture(&self, stream: usize) -> Result<usize> {
        let graph = filled::<usize>(|graph| unsafe { cu!(cuStreamEndCapture(stream as _, graph.cast())) })?;
        let executable =
            filled::<usize>(|new| unsafe { cu!(cuGraphInstantiateWithFlags(new.cast(), graph as _, 0)) });
        unsafe { cu!(cuGraphDestroy(graph as _)) }.and(executable)
    }

    unsafe fn launch_graph(&self, stream: usize, graph: usize) -> Result<()> {
        unsafe { cu!(cuGraphLaunch(graph as _, stream as _)) }
    }

    fn exchange_capture_mode(&self, mut mode: u32) -> Result<u32> {
        unsafe { cu!(cuThreadExchangeStreamCaptureMode((&raw mut mode).cast())) }.map(|()| mode)
    }

    unsafe fn has_run(&self, kind: Kind, handle: usize, blocks: bool) -> Result<bool> {
        let status = match (kind, blocks) {
            (Kind::Stream, true) => unsafe { sys::cuStreamSynchronize(handle as _) },
            (Kind::Stream, false) => unsafe { sys::cuStreamQuery(handle as _) },
            (_, true) => unsafe { sys::cuEventSynchronize(handle as _) },
            (_, false) => unsafe { sys::cuEventQuery(handle as _) },
        };
        if status == CUresult::CUDA_ERROR_NOT_READY {
            Ok(false)
        } else {
            check("work on the GPU", status).map(|()| true)
        }
    }

    unsafe fn blas(&self, stream: usize) -> Result<Box<dyn Blas>> {
        Ok(Box::new(unsafe { blas::Cublas::new(stream) }?))
    }
}
