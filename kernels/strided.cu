// Copies between arrays with any strides: packing, unpacking and transposing.
// Written for CUDA and HIP alike: no headers, and no assumption about the warp size.
// The host's side is `device/strided_copy.rs`, which has the same constants and fields.

typedef unsigned long long u64;
typedef long long i64;

#define LOOPS 5
#define NESTS 31
#define SIDE 32
#define THREADS 256

struct __attribute__((aligned(16))) Bytes16 {
    u64 low, high;
};

// Loops over words, the fastest first, with their steps in bytes. It has fewer than 2^31 words.
struct Nest {
    u64 from, to;
    i64 from_steps[LOOPS], to_steps[LOOPS];
    unsigned lens[LOOPS];
    // The bytes in a word: 1, 2, 4, 8 or 16.
    unsigned word;
    // Whether loop 0 is the fastest in the target, and loop 1 in the source.
    unsigned transposes;
    // The tiles in this nest and those before it. A tile is up to SIDE * SIDE words.
    unsigned end;
};

struct CopyArguments {
    Nest nests[NESTS];
    u64 count;
};

struct Addresses {
    u64 from, to;
};

// Where pass `number` through the loops from `first` on reads and writes.
__device__ Addresses locate(const Nest& nest, int first, unsigned number) {
    Addresses at = {nest.from, nest.to};
#pragma unroll
    for (int loop = 0; loop < LOOPS; loop++) {
        if (loop >= first && number != 0) {
            const unsigned rest = number / nest.lens[loop], index = number - rest * nest.lens[loop];
            at.from += index * nest.from_steps[loop];
            at.to += index * nest.to_steps[loop];
            number = rest;
        }
    }
    return at;
}

// A tile is consecutive passes. Each thread has all its loads in flight before its first store.
template <typename Word>
__device__ void copy_tile(const Nest& nest, unsigned tile) {
    const int EACH = SIDE * SIDE / THREADS;
    const unsigned count = nest.lens[0] * nest.lens[1] * nest.lens[2] * nest.lens[3] * nest.lens[4];
    const unsigned first = tile * SIDE * SIDE + threadIdx.x;
    Word words[EACH];
    u64 targets[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (first + i * THREADS < count) {
            const Addresses at = locate(nest, 0, first + i * THREADS);
            words[i] = *(const Word*)at.from;
            targets[i] = at.to;
        }
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (first + i * THREADS < count) *(Word*)targets[i] = words[i];
    }
}

// A tile is a square of loops 0 and 1. It goes through shared memory, so that both the loads and the stores coalesce.
template <typename Word>
__device__ void transpose_tile(const Nest& nest, unsigned tile, Word* square) {
    const unsigned wide = (nest.lens[0] + SIDE - 1) / SIDE, high = (nest.lens[1] + SIDE - 1) / SIDE;
    const unsigned x = tile % wide * SIDE, y = tile / wide % high * SIDE, lane = threadIdx.x % SIDE;
    const Addresses at = locate(nest, 2, tile / wide / high);
#pragma unroll
    for (unsigned step = 0; step < SIDE; step += THREADS / SIDE) {
        const unsigned line = step + threadIdx.x / SIDE;
        if (x + line < nest.lens[0] && y + lane < nest.lens[1]) {
            square[line * (SIDE + 1) + lane] =
                *(const Word*)(at.from + (x + line) * nest.from_steps[0] + (y + lane) * nest.from_steps[1]);
        }
    }
    __syncthreads();
#pragma unroll
    for (unsigned step = 0; step < SIDE; step += THREADS / SIDE) {
        const unsigned line = step + threadIdx.x / SIDE;
        if (x + lane < nest.lens[0] && y + line < nest.lens[1]) {
            *(Word*)(at.to + (x + lane) * nest.to_steps[0] + (y + line) * nest.to_steps[1]) =
                square[lane * (SIDE + 1) + line];
        }
    }
    __syncthreads();
}

template <typename Word>
__device__ void move_tile(const Nest& nest, unsigned tile, Bytes16* square) {
    if (nest.transposes) transpose_tile<Word>(nest, tile, (Word*)square);
    else copy_tile<Word>(nest, tile);
}

// Four blocks on a multiprocessor keep enough loads in flight.
extern "C" __global__ void __launch_bounds__(THREADS, 4) strided_copy(const CopyArguments call) {
    // The extra column keeps the threads that read a column out of each other's banks.
    __shared__ Bytes16 square[SIDE * (SIDE + 1)];
    unsigned tile = blockIdx.x, start = 0;
    for (unsigned index = 0; index < call.count; index++) {
        const Nest nest = call.nests[index];
        for (; tile < nest.end; tile += gridDim.x) {
            if (nest.word == 16) move_tile<Bytes16>(nest, tile - start, square);
            else if (nest.word == 8) move_tile<u64>(nest, tile - start, square);
            else if (nest.word == 4) move_tile<unsigned>(nest, tile - start, square);
            else if (nest.word == 2) move_tile<unsigned short>(nest, tile - start, square);
            else move_tile<unsigned char>(nest, tile - start, square);
        }
        start = nest.end;
    }
}
