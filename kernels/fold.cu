// Combines the rows of a matrix into its first, in order: the arithmetic of a reduction.

typedef unsigned long long u64;

// `Wrapping` is the type in which sums and products of `T` overflow without harm.
template <typename T, typename Wrapping>
__device__ void fold_rows(u64 data, u64 rows, u64 width, u64 pitch, u64 reduction) {
    const u64 cols = width / sizeof(T), step = (u64)gridDim.x * blockDim.x;
    for (u64 col = (u64)blockIdx.x * blockDim.x + threadIdx.x; col < cols; col += step) {
        T all = ((T*)data)[col];
        for (u64 row = 1; row < rows; ++row) {
            const T next = ((T*)(data + row * pitch))[col];
            if (reduction == 0) all = (T)((Wrapping)all + (Wrapping)next);
            else if (reduction == 1) all = (T)((Wrapping)all * (Wrapping)next);
            else if (reduction == 2) all = next > all ? next : all;
            else all = next < all ? next : all;
        }
        ((T*)data)[col] = all;
    }
}

// `operand` and `reduction` count the variants of the host's `Operand` and `Reduction`.
extern "C" __global__ void fold(u64 data, u64 rows, u64 width, u64 pitch, u64 operand, u64 reduction) {
    if (operand == 0) fold_rows<int, unsigned>(data, rows, width, pitch, reduction);
    else if (operand == 1) fold_rows<unsigned, unsigned>(data, rows, width, pitch, reduction);
    else if (operand == 2) fold_rows<long long, u64>(data, rows, width, pitch, reduction);
    else if (operand == 3) fold_rows<u64, u64>(data, rows, width, pitch, reduction);
    else if (operand == 4) fold_rows<float, float>(data, rows, width, pitch, reduction);
    else fold_rows<double, double>(data, rows, width, pitch, reduction);
}
