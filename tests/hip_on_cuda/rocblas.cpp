// The rocBLAS calls that Rankweave makes, on top of cuBLAS. For tests only: see scripts/hip-on-cuda.
//
// Debian has no rocblas.h, so its numbers are written out here.

#include <cublas_v2.h>

#include <cstdio>

namespace {

const int SUCCESS = 0, MEMORY_ERROR = 5, INTERNAL_ERROR = 6;

int told(cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS ? SUCCESS : status == CUBLAS_STATUS_ALLOC_FAILED ? MEMORY_ERROR : INTERNAL_ERROR;
}

// cuBLAS refuses what is none of the three.
cublasOperation_t operation(int number) {
    return number == 111 ? CUBLAS_OP_N : number == 112 ? CUBLAS_OP_T : number == 113 ? CUBLAS_OP_C : cublasOperation_t(7);
}

cudaDataType data_type(int number) {
    return number == 150 ? CUDA_R_16F : number == 151 ? CUDA_R_32F : number == 160 ? CUDA_R_8I : number == 162 ? CUDA_R_32I
         : number == 168 ? CUDA_R_16BF : cudaDataType(31);
}

}  // namespace

#define GEMM(name, call, Number)                                                                                          \
    int name(cublasHandle_t handle, int op_a, int op_b, int m, int n, int k, const Number* alpha, const Number* a, int lda, \
             const Number* b, int ldb, const Number* beta, Number* c, int ldc) {                                          \
        return told(call(handle, operation(op_a), operation(op_b), m, n, k, alpha, a, lda, b, ldb, beta, c, ldc));        \
    }

extern "C" {

int rocblas_get_version_string(char* text, size_t len) { return std::snprintf(text, len, "stand-in on cuBLAS"), SUCCESS; }
int rocblas_create_handle(cublasHandle_t* handle) { return told(cublasCreate(handle)); }
int rocblas_destroy_handle(cublasHandle_t handle) { return told(cublasDestroy(handle)); }
int rocblas_set_stream(cublasHandle_t handle, cudaStream_t stream) { return told(cublasSetStream(handle, stream)); }

int rocblas_gemm_ex(cublasHandle_t handle, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a, int type_a,
                    int lda, const void* b, int type_b, int ldb, const void* beta, const void* c, int type_c, int ldc, void* d,
                    int type_d, int ldd, int compute_type, int algorithm, int solution, unsigned flags) {
    if (c != d || type_c != type_d || ldc != ldd || compute_type != type_c || algorithm || solution || flags) return INTERNAL_ERROR;
    return told(cublasGemmEx(handle, operation(op_a), operation(op_b), m, n, k, alpha, a, data_type(type_a), lda, b, data_type(type_b),
                             ldb, beta, d, data_type(type_d), ldd, compute_type == 162 ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                             CUBLAS_GEMM_DEFAULT));
}

GEMM(rocblas_sgemm, cublasSgemm, float)
GEMM(rocblas_dgemm, cublasDgemm, double)
GEMM(rocblas_cgemm, cublasCgemm, cuComplex)
GEMM(rocblas_zgemm, cublasZgemm, cuDoubleComplex)
}
