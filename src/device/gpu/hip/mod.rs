//! AMD's calls. The runtime is linked, and hipRTC and rocBLAS are loaded at run time.
//!
//! It keeps to calls whose ABI is the same from ROCm 5.2 to 7, and reads no structure by hip-sys's layout.
//! hip-sys's `bindgen` feature must stay off: later headers hide `hipGetDeviceProperties`, which is still exported.

mod blas;
mod graph;
mod runtime;
mod status;

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};

use hip_sys::hiprt as sys;
use runtime::{load, version};
use status::{INVALID_VALUE, NOT_READY, PEER_ACCESS_ALREADY_ENABLED, check, hip, status};

use super::compiler::Compiler;
use super::vendor::{Blas, Context, Kind, Pointer, Vendor, filled, written};
use crate::device::info::{Backend, DeviceInfo};
use crate::device::launch::Launch;
use crate::error::{Result, error};
use crate::memory::{Foreign, Handle, Place, RectCopy, Region};

// SAFETY, for every block from here on: each call fills in the variable that it is given, and the contract
// of `Context` covers the handles and the memory.

/// The last text in a `hipDeviceProp_t` that names an architecture, such as `gfx90a:sramecc+:xnack-`. The
/// structure's layout changed in ROCm 6, and no attribute gives the name.
fn architecture_in(properties: &[u8]) -> Option<String> {
    let start = properties.windows(3).rposition(|text| text == b"gfx")?;
    Some(CStr::from_bytes_until_nul(&properties[start..]).ok()?.to_str().ok()?.into())
}

fn describe(ordinal: usize) -> Result<DeviceInfo> {
    let device = ordinal as i32;
    // The buffer is several times as large as any version of `hipDeviceProp_t`.
    let properties =
        filled::<[u64; 1024]>(|all| unsafe { hip!(hipGetDeviceProperties(all.cast(), device)) })?;
    let bus_id = written(|text, len| unsafe { hip!(hipDeviceGetPCIBusId(text, len, device)) })?;
    Ok(DeviceInfo {
        backend: Backend::Hip,
        ordinal,
        name: written(|text, len| unsafe { hip!(hipDeviceGetName(text, len, device)) })?,
        id: bus_id.clone(),
        memory: filled(|bytes| unsafe { hip!(hipDeviceTotalMem(bytes, device)) })?,
        architecture: architecture_in(bytemuck::cast_slice(&properties))
            .ok_or_else(|| error!(Unavailable, "HIP names no architecture"))?,
        bus_id: Some(bus_id),
    })
}

pub(super) struct Hip;

impl Vendor for Hip {
    /// The runtime has already applied `ROCR_VISIBLE_DEVICES` and `HIP_VISIBLE_DEVICES`.
    fn list(&self) -> Result<Vec<DeviceInfo>> {
        let count = filled(|count| unsafe { hip!(hipGetDeviceCount(count)) });
        let all = count.and_then(|count| (0..count.max(1) as usize).map(describe).collect());
        all.map_err(|cause| error!(Unavailable, "no usable AMD GPU: {cause}"))
    }

    /// `hipGetDevice` also returns 0 if the program has chosen no device, so 0 counts as none.
    fn current(&self) -> Option<usize> {
        filled(|device| unsafe { hip!(hipGetDevice(device)) })
            .ok()
            .filter(|&device| device > 0)
            .map(|device| device as usize)
    }

    fn context(&self, ordinal: usize) -> Result<Arc<dyn Context>> {
        let context = Ordinal(ordinal as i32);
        context.bind().map(|()| Arc::new(context) as _)
    }

    fn libraries(&self) -> [(&'static str, Result<String>); 2] {
        [
            ("HIP runtime", version().map(|[major, minor, _]| format!("{major}.{minor}"))),
            ("rocBLAS", blas::version()),
        ]
    }

    fn compiler(&self) -> (&'static str, Result<&'static Compiler>) {
        static HIPRTC: LazyLock<Result<Compiler>> = LazyLock::new(|| {
            // Early versions of ROCm 5 have hipRTC in the runtime library.
            let version = version()?;
            let [own, runtime] = ["libhiprtc", "libamdhip64"].map(|name| format!("{name}.so.{}", version[0]));
            let library =
                load(&[&own, &runtime]).ok_or_else(|| error!(Unavailable, "hipRTC ({own}) was not found"))?;
            unsafe { Compiler::bind(library, "hiprtc", "Code", format!("{version:?}")) }
        });
        ("hipRTC", HIPRTC.as_ref().map_err(Clone::clone))
    }
}

struct Ordinal(i32);

const EITHER_WAY: sys::hipMemcpyKind = sys::hipMemcpyKind::hipMemcpyDefault;

impl Context for Ordinal {
    fn bind(&self) -> Result<()> {
        unsafe { hip!(hipSetDevice(self.0)) }
    }

    fn free_memory(&self) -> Result<usize> {
        filled(|free| unsafe { hip!(hipMemGetInfo(free, &mut 0)) })
    }

    fn synchronize(&self) -> Result<()> {
        unsafe { hip!(hipDeviceSynchronize()) }
    }

    fn can_reach(&self, peer: usize) -> Result<bool> {
        filled(|can| unsafe { hip!(hipDeviceCanAccessPeer(can, self.0, peer as i32)) }).map(|can| can != 0)
    }

    fn reach(&self, peer: usize) -> Result<()> {
        match unsafe { status!(hipDeviceEnablePeerAccess(peer as i32, 0)) } {
            PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => check("hipDeviceEnablePeerAccess", status),
        }
    }

    fn identify(&self, address: usize) -> Result<Option<Pointer>> {
        // The structure is several times as large as any version of `hipPointerAttribute_t`. It fails for pageable
        // memory before ROCm 6.
        let Ok(found) =
            filled::<[u64; 32]>(|all| unsafe { hip!(hipPointerGetAttributes(all.cast(), address as _)) })
        else {
            return Ok(None);
        };
        // It has always begun with the memory type, the device, the device and host pointers, and `isManaged`. But ROCm 6
        // renumbered the types.
        let [kind, ordinal, _, _, _, _, is_managed, _]: [u32; 8] =
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&found[..4]));
        let (has_device_pointer, is_managed) = (found[1] != 0, is_managed != 0);
        let (host, device) = if version()?[0] < 6 { (0, 1) } else { (1, 2) };
        let place = match kind {
            kind if kind == device => Place::Device,
            kind if kind == host && has_device_pointer && !is_managed => Place::Pinned,
            _ => return Ok(None),
        };
        // Some versions write only the lower half.
        let id = filled::<u64>(|id| unsafe {
            let what = sys::hipPointer_attribute::HIP_POINTER_ATTRIBUTE_BUFFER_ID;
            hip!(hipPointerGetAttribute(id.cast(), what, address as _))
        });
        let (id, range) = (id.unwrap_or(0), self.address_range(address).unwrap_or_default());
        Ok(Some(Pointer {
            // HIP does not tell a plain allocation from one piece of a mapped range.
            allocation: Foreign { place, id, range, is_whole: false },
            ordinal: ordinal as usize,
            may_be_exported: !is_managed,
        }))
    }

    fn address_range(&self, address: usize) -> Result<Range<usize>> {
        let (mut start, mut len) = (null_mut(), 0);
        unsafe { hip!(hipMemGetAddressRange(&raw mut start, &raw mut len, address as _)) }?;
        Ok(start as usize..start as usize + len)
    }

    fn allocate(&self, len: usize) -> Result<usize> {
        filled::<usize>(|address| unsafe { hip!(hipMalloc(address.cast(), len)) })
    }

    #[cfg(feature = "testing")]
    fn allocate_in_stream_order(&self, len: usize) -> Result<usize> {
        filled::<usize>(|address| unsafe {
            hip!(hipMallocAsync(address.cast(), len, null_mut()))?;
            hip!(hipStreamSynchronize(null_mut()))
        })
    }

    fn allocate_table(&self, len: usize) -> Result<usize> {
        let flags = sys::hipHostMallocMapped | sys::hipHostMallocCoherent;
        filled::<usize>(|address| unsafe { hip!(hipHostMalloc(address.cast(), len, flags)) })
    }

    unsafe fn register(&self, address: usize, len: usize) -> Result<()> {
        unsafe {
            hip!(hipHostRegister(
                address as _,
                len,
                sys::hipHostRegisterPortable | sys::hipHostRegisterMapped
            ))
        }
    }

    fn seen_from_kernels(&self, address: usize) -> Result<usize> {
        filled::<usize>(|seen| unsafe { hip!(hipHostGetDevicePointer(seen.cast(), address as _, 0)) })
    }

    unsafe fn export(&self, address: usize) -> Result<Handle> {
        filled::<Handle>(|handle| unsafe { hip!(hipIpcGetMemHandle(handle.cast(), address as _)) })
    }

    fn import(&self, handle: &Handle) -> Result<usize> {
        let handle = sys::hipIpcMemHandle_t { reserved: bytemuck::cast(*handle) };
        filled::<usize>(|address| {
            // `hipIpcMemLazyEnablePeerAccess` went from 0 to 1 after ROCm 5.4, and each runtime takes only its own.
            let open = |flags| unsafe { status!(hipIpcOpenMemHandle(address.cast(), handle, flags)) };
            check(
                "hipIpcOpenMemHandle",
                Some(open(1)).filter(|&status| status != INVALID_VALUE).unwrap_or_else(|| open(0)),
            )
        })
    }

    fn stream(&self, is_urgent: bool) -> Result<usize> {
        let (mut lowest, mut highest) = (0, 0);
        unsafe { hip!(hipDeviceGetStreamPriorityRange(&mut lowest, &mut highest)) }?;
        // Unlike CUDA's, the lowest priority is below the usual one.
        let priority = if is_urgent { highest } else { 0 };
        filled::<usize>(|stream| unsafe {
            hip!(hipStreamCreateWithPriority(stream.cast(), sys::hipStreamNonBlocking, priority))
        })
    }

    fn event(&self) -> Result<usize> {
        filled::<usize>(|event| unsafe {
            hip!(hipEventCreateWithFlags(event.cast(), sys::hipEventDisableTiming))
        })
    }

    unsafe fn module(&self, code: &[u8]) -> Result<usize> {
        filled::<usize>(|module| unsafe { hip!(hipModuleLoadData(module.cast(), code.as_ptr().cast())) })
    }

    unsafe fn function(&self, module: usize, name: &CStr) -> Result<usize> {
        filled::<usize>(|function| unsafe {
            hip!(hipModuleGetFunction(function.cast(), module as _, name.as_ptr()))
        })
    }

    unsafe fn destroy(&self, kind: Kind, handle: usize) -> Result<()> {
        unsafe {
            match kind {
                Kind::Memory => hip!(hipFree(handle as _)),
                Kind::Import => hip!(hipIpcCloseMemHandle(handle as _)),
                Kind::Registration => hip!(hipHostUnregister(handle as _)),
                Kind::Table => hip!(hipHostFree(handle as _)),
                Kind::Stream => hip!(hipStreamDestroy(handle as _)),
                Kind::Event => hip!(hipEventDestroy(handle as _)),
                Kind::Module => hip!(hipModuleUnload(handle as _)),
                Kind::Graph => graph::destroy(handle),
            }
        }
    }

    unsafe fn copy(&self, stream: usize, from: usize, to: usize, len: usize) -> Result<()> {
        unsafe { hip!(hipMemcpyAsync(to as _, from as _, len, EITHER_WAY, stream as _)) }
    }

    unsafe fn copy_rows(&self, stream: usize, RectCopy { from, to }: &RectCopy<'_>) -> Result<()> {
        let (source, target) = (from.address as _, to.address as _);
        unsafe {
            hip!(hipMemcpy2DAsync(
                target,
                to.pitch,
                source,
                from.pitch,
                to.width,
                to.rows,
                EITHER_WAY,
                stream as _
            ))
        }
    }

    unsafe fn zero(&self, stream: usize, region: Region<'_>) -> Result<()> {
        let address = region.address as _;
        if region.is_contiguous() {
            unsafe { hip!(hipMemsetAsync(address, 0, region.len(), stream as _)) }
        } else {
            unsafe {
                hip!(hipMemset2DAsync(address, region.pitch, 0, region.width, region.rows, stream as _))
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
            hip!(hipModuleLaunchKernel(
                function as _,
                x,
                y,
                z,
                i,
                j,
                k,
                shared,
                stream as _,
                arguments,
                null_mut()
            ))
        }
    }

    unsafe fn record(&self, stream: usize, event: usize) -> Result<()> {
        unsafe { hip!(hipEventRecord(event as _, stream as _)) }
    }

    unsafe fn wait(&self, stream: usize, event: usize) -> Result<()> {
        unsafe { hip!(hipStreamWaitEvent(stream as _, event as _, 0)) }
    }

    unsafe fn is_capturing(&self, stream: usize) -> Result<bool> {
        unsafe { graph::is_capturing(stream) }
    }

    unsafe fn begin_capture(&self, stream: usize) -> Result<()> {
        unsafe { graph::begin_capture(stream) }
    }

    unsafe fn end_capture(&self, stream: usize) -> Result<usize> {
        unsafe { graph::end_capture(stream) }
    }

    unsafe fn launch_graph(&self, stream: usize, graph: usize) -> Result<()> {
        unsafe { graph::launch_graph(stream, graph) }
    }

    fn exchange_capture_mode(&self, mode: u32) -> Result<u32> {
        graph::exchange_capture_mode(mode)
    }

    unsafe fn has_run(&self, kind: Kind, handle: usize, blocks: bool) -> Result<bool> {
        let status = match (kind, blocks) {
            (Kind::Stream, true) => unsafe { status!(hipStreamSynchronize(handle as _)) },
            (Kind::Stream, false) => unsafe { status!(hipStreamQuery(handle as _)) },
            (_, true) => unsafe { status!(hipEventSynchronize(handle as _)) },
            (_, false) => unsafe { status!(hipEventQuery(handle as _)) },
        };
        if status == NOT_READY { Ok(false) } else { check("work on the GPU", status).map(|()| true) }
    }

    unsafe fn blas(&self, stream: usize) -> Result<Box<dyn Blas>> {
        Ok(Box::new(unsafe { blas::Rocblas::new(stream) }?))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_architecture_is_found_behind_a_name_that_is_like_one() {
        let properties = [&b"gfx90a\0\0"[..], &[7; 300], b"gfx942:sramecc+:xnack-\0\0\0\x01"].concat();
        assert_eq!(super::architecture_in(&properties).unwrap(), "gfx942:sramecc+:xnack-");
        assert_eq!(super::architecture_in(&[0; 99]), None);
    }
}
