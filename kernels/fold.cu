// Combines runs of numbers element by element, from left to right: the arithmetic of a reduction. It follows numbers.cu.

typedef unsigned long long u64;

// `reduction` counts the variants of the host's `Reduction`.
template <typename Number>
__device__ typename Number::Stored combine(typename Number::Stored all, typename Number::Stored next, u64 reduction) {
    typedef typename Number::Wrapping Wrapping;
    const auto a = Number::load(all), b = Number::load(next);
    if (reduction == 0) return Number::store((Wrapping)a + (Wrapping)b);
    if (reduction == 1) return Number::store((Wrapping)a * (Wrapping)b);
    return (reduction == 2 ? b > a : b < a) ? next : all;
}

// One block's work: bytes `start..end` of `count` terms, whose addresses are at `terms`.
struct Stretch {
    u64 to, start, end, terms, count;
};

// Each thread takes `LANES` numbers with one load.
template <typename Number, int LANES>
__device__ void fold_lanes(const Stretch& stretch, const u64* terms, u64 reduction) {
    struct __attribute__((aligned(LANES * sizeof(typename Number::Stored)))) Word {
        typename Number::Stored lanes[LANES];
    };
#pragma unroll 1
    for (u64 at = stretch.start + threadIdx.x * sizeof(Word); at < stretch.end; at += blockDim.x * sizeof(Word)) {
        Word all = *(const Word*)(terms[0] + at);
#pragma unroll 1
        for (unsigned term = 1; term < stretch.count; ++term) {
            const Word next = *(const Word*)(terms[term] + at);
#pragma unroll
            for (int lane = 0; lane < LANES; ++lane) {
                all.lanes[lane] = combine<Number>(all.lanes[lane], next.lanes[lane], LANES > 1 ? 0 : reduction);
            }
        }
        *(Word*)(stretch.to + at) = all;
    }
}

template <typename Number>
__device__ void fold_as(Stretch stretch, const u64* terms, u64 reduction) {
    u64 odd = stretch.to | stretch.start;
    for (unsigned term = 0; term < stretch.count; ++term) odd |= terms[term];
    if (odd % 16 == 0 && reduction == 0) {
        Stretch aligned = stretch;
        stretch.start = aligned.end = stretch.end / 16 * 16;
        fold_lanes<Number, 16 / sizeof(typename Number::Stored)>(aligned, terms, reduction);
    }
    fold_lanes<Number, 1>(stretch, terms, reduction);
}

// One block for each stretch, which has no more terms than the block has threads. `operand` is a
// discriminant of the host's `ElementType`.
__device__ void fold_table(const u64* table, u64 operand, u64 reduction) {
    // The table may be in host memory, so each word of it crosses the bus once.
    __shared__ Stretch stretch;
    __shared__ u64 terms[256];
    const u64 words = sizeof(Stretch) / sizeof(u64);
    if (threadIdx.x < words) ((u64*)&stretch)[threadIdx.x] = table[blockIdx.x * words + threadIdx.x];
    __syncthreads();
    if (threadIdx.x < stretch.count) terms[threadIdx.x] = table[gridDim.x * words + stretch.terms + threadIdx.x];
    __syncthreads();
    if (operand == 0) fold_as<Plain<int, unsigned>>(stretch, terms, reduction);
    else if (operand == 1) fold_as<Plain<unsigned, unsigned>>(stretch, terms, reduction);
    else if (operand == 2) fold_as<Plain<long long, u64>>(stretch, terms, reduction);
    else if (operand == 3) fold_as<Plain<u64, u64>>(stretch, terms, reduction);
    else if (operand == 4) fold_as<Plain<float, float>>(stretch, terms, reduction);
    else if (operand == 5) fold_as<Plain<double, double>>(stretch, terms, reduction);
    else if (operand == 6) fold_as<Plain<signed char, unsigned>>(stretch, terms, reduction);
    else if (operand == 7) fold_as<Plain<unsigned char, unsigned>>(stretch, terms, reduction);
    else if (operand == 8) fold_as<Plain<short, unsigned>>(stretch, terms, reduction);
    else if (operand == 9) fold_as<Plain<unsigned short, unsigned>>(stretch, terms, reduction);
    else if (operand == 10) fold_as<Half>(stretch, terms, reduction);
    else fold_as<Brain>(stretch, terms, reduction);
}

extern "C" __global__ void fold(const u64* table, u64 operand, u64 reduction) { fold_table(table, operand, reduction); }

struct BoundFold {
    const u64* table;
    u64 operand, reduction;
};

extern "C" __global__ void bound_fold(BoundFold call) { fold_table(call.table, call.operand, call.reduction); }
