// Multiplies a matrix by a scalar: what GEMM comes to when it has no product to add.

typedef unsigned long long u64;

// A product that is rounded before it is added, as on the host, so that both get the same bits.
#ifdef __HIP__
template <typename Real>
__device__ Real times(Real x, Real y) {
#pragma clang fp contract(off)
    return x * y;
}
#else
__device__ float times(float x, float y) { return __fmul_rn(x, y); }
__device__ double times(double x, double y) { return __dmul_rn(x, y); }
#endif

template <typename Real>
__device__ void scale_matrix(u64 data, u64 rows, u64 width, u64 pitch, u64 parts, Real re, Real im) {
    const u64 cols = width / (parts * sizeof(Real)), step = (u64)gridDim.x * blockDim.x;
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < rows * cols; i += step) {
        Real* value = (Real*)(data + i / cols * pitch) + i % cols * parts;
        if (parts == 1) {
            value[0] *= re;
        } else {
            const Real x = value[0], y = value[1];
            value[0] = times(x, re) - times(y, im);
            value[1] = times(x, im) + times(y, re);
        }
    }
}

// `width` and `pitch` are in bytes. `parts` is 1 for real elements and 2 for complex ones.
extern "C" __global__ void scale(u64 data, u64 rows, u64 width, u64 pitch, u64 parts, u64 is_double, double re, double im) {
    if (is_double) scale_matrix<double>(data, rows, width, pitch, parts, re, im);
    else scale_matrix<float>(data, rows, width, pitch, parts, (float)re, (float)im);
}
