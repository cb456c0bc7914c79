// The HIP and hipRTC calls that Rankweave makes, on top of CUDA. For tests only: see scripts/hip-on-cuda.
//
// It is compiled against ROCm's own headers, so its types and constants are not Rankweave's idea of them.
// It refuses flags that the back end has no reason to pass.

#include <cuda.h>
#include <nvrtc.h>

#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <cstring>
#include <string>
#include <vector>

namespace {

const std::string ARCHITECTURE = "gfx90a:sramecc+:xnack-";
// The runtime gives codes that no header of ROCm 5 knows, as a later one may.
const int UNKNOWN_CODES = 5000;

thread_local hipError_t last_error = hipSuccess;

hipError_t told(CUresult status) {
    switch (status) {
    case CUDA_SUCCESS: return hipSuccess;
    case CUDA_ERROR_INVALID_VALUE: return last_error = hipErrorInvalidValue;
    case CUDA_ERROR_OUT_OF_MEMORY: return last_error = hipErrorOutOfMemory;
    case CUDA_ERROR_NO_DEVICE: return last_error = hipErrorNoDevice;
    case CUDA_ERROR_NOT_READY: return last_error = hipErrorNotReady;
    case CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: return last_error = hipErrorPeerAccessAlreadyEnabled;
    default: return last_error = hipError_t(UNKNOWN_CODES + status);
    }
}

#define ONLY_IF(condition, call) told((condition) ? (call) : CUDA_ERROR_INVALID_VALUE)

// Each is kept for the life of the process, as HIP keeps its devices.
CUcontext context_of(int device) {
    static thread_local CUcontext contexts[64];
    if (!contexts[device] && cuInit(0) == CUDA_SUCCESS) cuDevicePrimaryCtxRetain(&contexts[device], device);
    return contexts[device];
}

CUdeviceptr address(const void* pointer) { return CUdeviceptr(pointer); }

hiprtcResult told(nvrtcResult status) {
    if (status == NVRTC_SUCCESS) return HIPRTC_SUCCESS;
    return status == NVRTC_ERROR_COMPILATION ? HIPRTC_ERROR_COMPILATION : HIPRTC_ERROR_INVALID_INPUT;
}

}  // namespace

hipError_t hipRuntimeGetVersion(int* version) { return *version = HIP_VERSION, hipSuccess; }

hipError_t hipGetLastError() {
    const hipError_t error = last_error;
    last_error = hipSuccess;
    return error;
}

const char* hipGetErrorString(hipError_t error) {
    const char* text = "unknown";
    cuGetErrorString(CUresult(error % UNKNOWN_CODES), &text);
    return text ? text : "unknown";
}

hipError_t hipGetDeviceCount(int* count) {
    const CUresult status = cuInit(0);
    return told(status ? status : cuDeviceGetCount(count));
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
    *properties = {};
    std::strcpy(properties->gcnArchName, ARCHITECTURE.c_str());
    return told(cuDeviceGetName(properties->name, sizeof properties->name, device));
}

hipError_t hipGetDevice(int* device) { return cuCtxGetDevice(device) == CUDA_SUCCESS ? hipSuccess : (*device = 0, hipSuccess); }

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* found, const void* pointer) {
    CUmemorytype kind = CU_MEMORYTYPE_HOST;
    const CUresult status = cuPointerGetAttribute(&kind, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address(pointer));
    found->memoryType = kind == CU_MEMORYTYPE_DEVICE ? hipMemoryTypeDevice : hipMemoryTypeHost;
    found->isManaged = 0;
    if (status) return told(status);
    cuPointerGetAttribute(&found->devicePointer, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address(pointer));
    cuPointerGetAttribute(&found->isManaged, CU_POINTER_ATTRIBUTE_IS_MANAGED, address(pointer));
    return told(cuPointerGetAttribute(&found->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(pointer)));
}

hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute attribute, hipDeviceptr_t pointer) {
    return ONLY_IF(attribute == HIP_POINTER_ATTRIBUTE_BUFFER_ID,
                   cuPointerGetAttribute(value, CU_POINTER_ATTRIBUTE_BUFFER_ID, address(pointer)));
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t* start, size_t* len, hipDeviceptr_t pointer) {
    return told(cuMemGetAddressRange((CUdeviceptr*)start, len, address(pointer)));
}

hipError_t hipMallocAsync(void** pointer, size_t len, hipStream_t stream) {
    return told(cuMemAllocAsync((CUdeviceptr*)pointer, len, CUstream(stream)));
}

hipError_t hipSetDevice(int device) { return ONLY_IF(context_of(device), cuCtxSetCurrent(context_of(device))); }
hipError_t hipDeviceGetName(char* name, int len, hipDevice_t device) { return told(cuDeviceGetName(name, len, device)); }
hipError_t hipDeviceGetPCIBusId(char* id, int len, int device) { return told(cuDeviceGetPCIBusId(id, len, device)); }
hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t device) { return told(cuDeviceTotalMem(bytes, device)); }
hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) { return told(cuDeviceCanAccessPeer(can, device, peer)); }
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) { return told(cuCtxEnablePeerAccess(context_of(peer), flags)); }

hipError_t hipDeviceSynchronize() { return told(cuCtxSynchronize()); }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return told(cuMemGetInfo(free, total)); }
hipError_t hipMalloc(void** pointer, size_t len) { return told(cuMemAlloc((CUdeviceptr*)pointer, len)); }
hipError_t hipFree(void* pointer) { return told(cuMemFree(address(pointer))); }
hipError_t hipHostFree(void* pointer) { return told(cuMemFreeHost(pointer)); }
hipError_t hipHostUnregister(void* pointer) { return told(cuMemHostUnregister(pointer)); }

hipError_t hipHostMalloc(void** pointer, size_t len, unsigned flags) {
    return ONLY_IF(flags == (hipHostMallocMapped | hipHostMallocCoherent), cuMemHostAlloc(pointer, len, CU_MEMHOSTALLOC_DEVICEMAP));
}

hipError_t hipHostRegister(void* pointer, size_t len, unsigned flags) {
    return ONLY_IF(flags == (hipHostRegisterPortable | hipHostRegisterMapped),
                   cuMemHostRegister(pointer, len, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
}

hipError_t hipHostGetDevicePointer(void** seen, void* pointer, unsigned flags) {
    return told(cuMemHostGetDevicePointer((CUdeviceptr*)seen, pointer, flags));
}

static_assert(sizeof(hipIpcMemHandle_t) == sizeof(CUipcMemHandle), "a handle is passed on as it is");

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* pointer) {
    return told(cuIpcGetMemHandle((CUipcMemHandle*)handle, address(pointer)));
}

hipError_t hipIpcOpenMemHandle(void** pointer, hipIpcMemHandle_t handle, unsigned flags) {
    CUipcMemHandle same;
    std::memcpy(&same, &handle, sizeof same);
    return ONLY_IF(flags == hipIpcMemLazyEnablePeerAccess,
                   cuIpcOpenMemHandle((CUdeviceptr*)pointer, same, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
}

hipError_t hipIpcCloseMemHandle(void* pointer) { return told(cuIpcCloseMemHandle(address(pointer))); }

hipError_t hipDeviceGetStreamPriorityRange(int* least, int* greatest) { return told(cuCtxGetStreamPriorityRange(least, greatest)); }

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority) {
    return ONLY_IF(flags == hipStreamNonBlocking, cuStreamCreateWithPriority((CUstream*)stream, CU_STREAM_NON_BLOCKING, priority));
}

hipError_t hipStreamDestroy(hipStream_t stream) { return told(cuStreamDestroy(CUstream(stream))); }
hipError_t hipStreamQuery(hipStream_t stream) { return told(cuStreamQuery(CUstream(stream))); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return told(cuStreamSynchronize(CUstream(stream))); }

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    return told(cuStreamWaitEvent(CUstream(stream), CUevent(event), flags));
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
    return ONLY_IF(flags == hipEventDisableTiming, cuEventCreate((CUevent*)event, CU_EVENT_DISABLE_TIMING));
}

hipError_t hipEventDestroy(hipEvent_t event) { return told(cuEventDestroy(CUevent(event))); }
hipError_t hipEventQuery(hipEvent_t event) { return told(cuEventQuery(CUevent(event))); }
hipError_t hipEventSynchronize(hipEvent_t event) { return told(cuEventSynchronize(CUevent(event))); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return told(cuEventRecord(CUevent(event), CUstream(stream))); }

hipError_t hipMemcpyAsync(void* to, const void* from, size_t len, hipMemcpyKind kind, hipStream_t stream) {
    return ONLY_IF(kind == hipMemcpyDefault, cuMemcpyAsync(address(to), address(from), len, CUstream(stream)));
}

hipError_t hipMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows,
                            hipMemcpyKind kind, hipStream_t stream) {
    CUDA_MEMCPY2D copy = {};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.srcDevice = address(from), copy.srcPitch = from_pitch;
    copy.dstDevice = address(to), copy.dstPitch = to_pitch;
    copy.WidthInBytes = width, copy.Height = rows;
    return ONLY_IF(kind == hipMemcpyDefault, cuMemcpy2DAsync(&copy, CUstream(stream)));
}

hipError_t hipMemsetAsync(void* to, int value, size_t len, hipStream_t stream) {
    return told(cuMemsetD8Async(address(to), value, len, CUstream(stream)));
}

hipError_t hipMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t rows, hipStream_t stream) {
    return told(cuMemsetD2D8Async(address(to), pitch, value, width, rows, CUstream(stream)));
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* code) { return told(cuModuleLoadData((CUmodule*)module, code)); }
hipError_t hipModuleUnload(hipModule_t module) { return told(cuModuleUnload(CUmodule(module))); }

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
    return told(cuModuleGetFunction((CUfunction*)function, CUmodule(module), name));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k,
                                 unsigned shared, hipStream_t stream, void** arguments, void** extra) {
    return told(cuLaunchKernel(CUfunction(function), x, y, z, i, j, k, shared, CUstream(stream), arguments, extra));
}

hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long*) {
    return told(cuStreamIsCapturing(CUstream(stream), (CUstreamCaptureStatus*)status));
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    return ONLY_IF(mode == hipStreamCaptureModeRelaxed, cuStreamBeginCapture(CUstream(stream), CU_STREAM_CAPTURE_MODE_RELAXED));
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) { return told(cuStreamEndCapture(CUstream(stream), (CUgraph*)graph)); }

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long flags) {
    return ONLY_IF(flags == 0, cuGraphInstantiateWithFlags((CUgraphExec*)executable, CUgraph(graph), 0));
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return told(cuGraphDestroy(CUgraph(graph))); }
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) { return told(cuGraphLaunch(CUgraphExec(executable), CUstream(stream))); }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return told(cuGraphExecDestroy(CUgraphExec(executable))); }

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
    static_assert(int(hipStreamCaptureModeRelaxed) == int(CU_STREAM_CAPTURE_MODE_RELAXED), "the modes are numbered alike");
    return told(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode));
}

hiprtcResult hiprtcVersion(int* major, int* minor) { return told(nvrtcVersion(major, minor)); }

const char* hiprtcGetErrorString(hiprtcResult result) {
    return result == HIPRTC_ERROR_COMPILATION ? "HIPRTC_ERROR_COMPILATION" : "HIPRTC_ERROR_INVALID_INPUT";
}

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char* name, int count, const char** headers,
                                 const char** names) {
    return told(nvrtcCreateProgram((nvrtcProgram*)program, source, name, count, headers, names));
}

// The first option must name the architecture that the device was said to have. The real one takes its place.
hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char** options) {
    if (count < 1 || options[0] != "--gpu-architecture=" + ARCHITECTURE) return HIPRTC_ERROR_INVALID_OPTION;
    int major = 0, minor = 0;
    cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0);
    cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0);
    const std::string real = "--gpu-architecture=sm_" + std::to_string(10 * major + minor);
    std::vector<const char*> all(options, options + count);
    all[0] = real.c_str();
    return told(nvrtcCompileProgram(nvrtcProgram(program), count, all.data()));
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) { return told(nvrtcDestroyProgram((nvrtcProgram*)program)); }
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* len) { return told(nvrtcGetProgramLogSize(nvrtcProgram(program), len)); }
hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) { return told(nvrtcGetProgramLog(nvrtcProgram(program), log)); }
hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* len) { return told(nvrtcGetCUBINSize(nvrtcProgram(program), len)); }
hiprtcResult hiprtcGetCode(hiprtcProgram program, char* code) { return told(nvrtcGetCUBIN(nvrtcProgram(program), code)); }
