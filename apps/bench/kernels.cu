#include "kernels.h"

namespace {

constexpr unsigned THREADS = 256;

unsigned blocks_for(size_t count) { return count / THREADS < 2048 ? unsigned(count / THREADS) + 1 : 2048; }

#define FOR_EACH(i, count) \
    for (size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += size_t(gridDim.x) * blockDim.x)

__global__ void fill_words_kernel(uint64_t* words, size_t count, uint64_t seed) {
    FOR_EACH(i, count) words[i] = noise(seed, i);
}

__global__ void compare_words_kernel(const uint64_t* words, size_t count, uint64_t seed, size_t first, unsigned long long* wrong) {
    FOR_EACH(i, count) {
        if (words[i] != noise(seed, first + i)) atomicAdd(wrong, 1ull);
    }
}

__global__ void compare_buffers_kernel(const uint64_t* words, const uint64_t* others, size_t count, unsigned long long* wrong) {
    FOR_EACH(i, count) {
        if (words[i] != others[i]) atomicAdd(wrong, 1ull);
    }
}

__global__ void fill_brain_floats_kernel(uint64_t* words, size_t count, uint64_t seed) {
    FOR_EACH(i, count) words[i] = (noise(seed, i) & 0x807f807f807f807f) | 0x3f803f803f803f80;
}

__global__ void rewrite_words_kernel(volatile uint64_t* words, size_t count) {
    FOR_EACH(i, count) words[i] = words[i] + 0;
}

__device__ double seconds_now() {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds * 1e-9;
}

__global__ void keep_busy_kernel(double seconds) {
    for (const double start = seconds_now(); seconds_now() - start < seconds;) {
    }
}

__global__ void copy_for_all_kernel(SendBuffers sends, int ranks, int words) {
    const int from = blockIdx.x, to = blockIdx.y;
    for (int i = threadIdx.x; i < words; i += blockDim.x) sends.of[to][(ranks + from) * words + i] = sends.of[from][to * words + i];
}

__global__ void fill_fractions_kernel(double* numbers, size_t count, uint64_t seed) {
    FOR_EACH(i, count) numbers[i] = fraction(seed, i);
}

__global__ void compare_sums_kernel(const double* numbers, size_t count, uint64_t first_seed, int terms, double factor,
                                    unsigned long long* wrong) {
    FOR_EACH(i, count) {
        double sum = 0;
        for (int term = 0; term < terms; term++) sum += fraction(first_seed + term, i);
        if (!(fabs(numbers[i] / factor - sum) <= 1e-11 * sum)) atomicAdd(wrong, 1ull);
    }
}

__global__ void fill_tile_kernel(double* tile, Axis rows, Axis cols, uint64_t seed) {
    FOR_EACH(i, size_t(rows.len * cols.len)) {
        tile[i] = element(seed, 0, global_index(rows, i % rows.len), global_index(cols, i / rows.len));
    }
}

}  // namespace

void fill_words(uint64_t* words, size_t count, uint64_t seed) {
    fill_words_kernel<<<blocks_for(count), THREADS>>>(words, count, seed);
}

void compare_words(const uint64_t* words, size_t count, uint64_t seed, size_t first, unsigned long long* wrong) {
    compare_words_kernel<<<blocks_for(count), THREADS>>>(words, count, seed, first, wrong);
}

void compare_buffers(const uint64_t* words, const uint64_t* others, size_t count, unsigned long long* wrong) {
    compare_buffers_kernel<<<blocks_for(count), THREADS>>>(words, others, count, wrong);
}

void fill_brain_floats(uint64_t* words, size_t count, uint64_t seed) {
    fill_brain_floats_kernel<<<blocks_for(count), THREADS>>>(words, count, seed);
}

void rewrite_words(uint64_t* words, size_t count, cudaStream_t stream) {
    rewrite_words_kernel<<<blocks_for(count), THREADS, 0, stream>>>(words, count);
}

void keep_busy(double seconds, cudaStream_t stream) { keep_busy_kernel<<<1, 1, 0, stream>>>(seconds); }

void copy_for_all(SendBuffers sends, int ranks, int words, cudaStream_t stream) {
    copy_for_all_kernel<<<dim3(ranks, ranks), THREADS, 0, stream>>>(sends, ranks, words);
}

void fill_fractions(double* numbers, size_t count, uint64_t seed) {
    fill_fractions_kernel<<<blocks_for(count), THREADS>>>(numbers, count, seed);
}

void compare_sums(const double* numbers, size_t count, uint64_t first_seed, int terms, double factor, unsigned long long* wrong) {
    compare_sums_kernel<<<blocks_for(count), THREADS>>>(numbers, count, first_seed, terms, factor, wrong);
}

void fill_tile(double* tile, Axis rows, Axis cols, uint64_t seed) {
    fill_tile_kernel<<<blocks_for(rows.len * cols.len), THREADS>>>(tile, rows, cols, seed);
}
