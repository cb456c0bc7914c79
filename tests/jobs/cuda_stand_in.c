/* Enough of the CUDA driver, NVRTC and cuBLAS for `rankweave info` to name them. MAJOR is the version of CUDA. */

#include <stdlib.h>
#include <string.h>

/* No real library has this minor version. */
enum { MINOR = 77 };
enum { COMPUTE_CAPABILITY_MAJOR = 75 };

/* GPUS has two digits of compute capability for each GPU, and a space after them. */
static const char* gpus(void) { return getenv("GPUS"); }

static int answer(int* where, int value) {
    *where = value;
    return 0;
}

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { return answer(version, 1000 * MAJOR); }
int cuDeviceGetCount(int* count) { return answer(count, (strlen(gpus()) + 1) / 3); }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    int capability = atoi(gpus() + 3 * device);
    return answer(value, attribute == COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10);
}

int nvrtcVersion(int* major, int* minor) { return answer(major, MAJOR) + answer(minor, MINOR); }
int cublasGetProperty(int property, int* value) { return answer(value, property == 0 ? MAJOR : MINOR); }

#define NEVER_CALLED(name) \
    void name(void) { abort(); }

NEVER_CALLED(nvrtcCreateProgram)
NEVER_CALLED(nvrtcCompileProgram)
NEVER_CALLED(nvrtcDestroyProgram)
NEVER_CALLED(nvrtcGetErrorString)
NEVER_CALLED(nvrtcGetProgramLogSize)
NEVER_CALLED(nvrtcGetProgramLog)
NEVER_CALLED(nvrtcGetCUBINSize)
NEVER_CALLED(nvrtcGetCUBIN)
NEVER_CALLED(cublasGetStatusName)
NEVER_CALLED(cublasCreate_v2)
NEVER_CALLED(cublasDestroy_v2)
NEVER_CALLED(cublasSetStream_v2)
NEVER_CALLED(cublasSgemm_v2_64)
NEVER_CALLED(cublasDgemm_v2_64)
NEVER_CALLED(cublasCgemm_v2_64)
NEVER_CALLED(cublasZgemm_v2_64)
NEVER_CALLED(cublasGemmEx_64)
