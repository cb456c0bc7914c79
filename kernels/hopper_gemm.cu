// Multiplies planes of int8 residues on Hopper's tensor cores, and reduces each sum to a byte before it leaves the registers.
// It is for sm_90a alone. `src/linalg/int8/hopper.rs` describes the call, and `packing.rs` the planes.
//
// A cluster of two blocks computes 256 x 256 results at a time. Each block has its own 128 rows of A, fetches half of the 256
// lines of B, and multicasts that half to both. In a block, one warp only fetches, and two warpgroups each multiply 64 rows.

typedef unsigned long long u64;

constexpr int MOST_MODULI = 32;
// A brick is 128 lines of 128 residues, stored as shared memory needs it, so that it is fetched in one piece.
constexpr unsigned BRICK_LINES = 128, BRICK_DEPTH = 128, BRICK_BYTES = BRICK_LINES * BRICK_DEPTH;
// A stage holds a brick of A and two of B.
constexpr unsigned STAGES = 4, STAGE_BYTES = 3 * BRICK_BYTES;
constexpr unsigned TILE = 256, CLUSTER = 2, MULTIPLYING_WARPS = 8;
// The clusters that run together take tiles from so many rows of tiles, so that they share their bricks in the L2 cache.
constexpr unsigned BAND = 8;

struct HopperGemm {
    u64 a, b, sums;
    unsigned tiles_down, tiles_across, bricks_deep, moduli;
    // The tiles of all planes are numbered through.
    unsigned first_tile, end_tile;
    unsigned modulus[MOST_MODULI];
};

struct Tile {
    unsigned plane, row, col;

    __device__ Tile(const HopperGemm& call, unsigned number) {
        const unsigned in_plane = call.tiles_down * call.tiles_across, in_band = BAND * call.tiles_across;
        plane = number / in_plane;
        const unsigned top = number % in_plane / in_band * BAND, at = number % in_plane % in_band;
        const unsigned height = min(BAND, call.tiles_down - top);
        row = top + at % height;
        col = at / height;
    }
};

// An mbarrier, by its address in shared memory.
struct Barrier {
    unsigned address;

    __device__ void init(unsigned arrivals) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)); }

    __device__ void expect(unsigned bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // Arrives at the barrier with this address in a block of the cluster.
    __device__ void arrive_in(unsigned block) const {
        asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                     ::"r"(address), "r"(block) : "memory");
    }

    __device__ void wait(unsigned parity) const {
        for (unsigned is_over = 0; !is_over;) {
            asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2; selp.u32 %0, 1, 0, over; }"
                         : "=r"(is_over) : "r"(address), "r"(parity) : "memory");
        }
    }
};

// The ring of stages. The bricks of step s go to stage s % STAGES.
struct Ring {
    unsigned start;

    __device__ unsigned bricks(unsigned step) const { return start + step % STAGES * STAGE_BYTES; }
    // Completes when the bricks have arrived.
    __device__ Barrier filled(unsigned step) const { return {start + STAGES * STAGE_BYTES + step % STAGES * 16}; }
    // Completes when the multiplying warps of both blocks have read them.
    __device__ Barrier drained(unsigned step) const { return {filled(step).address + 8}; }
    __device__ static unsigned parity(unsigned step) { return step / STAGES % 2; }
};

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

__device__ void fetch(const HopperGemm& call, Ring ring, unsigned block) {
    unsigned step = 0;
    for (unsigned number = call.first_tile + blockIdx.x / CLUSTER; number < call.end_tile; number += gridDim.x / CLUSTER) {
        const Tile tile(call, number);
        const u64 band_bytes = (u64)call.bricks_deep * BRICK_BYTES;
        u64 a = call.a + ((u64)(tile.plane * call.tiles_down + tile.row) * CLUSTER + block) * band_bytes;
        u64 b = call.b + ((u64)(tile.plane * call.tiles_across + tile.col) * CLUSTER + block) * band_bytes;
        for (unsigned brick = 0; brick < call.bricks_deep; brick++, step++, a += BRICK_BYTES, b += BRICK_BYTES) {
            // On the first lap this passes at once.
            ring.drained(step).wait(Ring::parity(step) ^ 1);
            const Barrier filled = ring.filled(step);
            filled.expect(STAGE_BYTES);
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                         ::"r"(ring.bricks(step)), "l"(a), "r"(BRICK_BYTES), "r"(filled.address) : "memory");
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
                         ::"r"(ring.bricks(step) + (1 + block) * BRICK_BYTES), "l"(b), "r"(BRICK_BYTES), "r"(filled.address),
                         "h"((unsigned short)((1 << CLUSTER) - 1)) : "memory");
        }
    }
}

// Describes lines of 128 bytes to wgmma: their address, 1024 bytes from each eight to the next, and the 128-byte swizzle.
__device__ inline u64 descriptor(unsigned address) { return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

#define FOUR(at) "+r"(sums[at]), "+r"(sums[at + 1]), "+r"(sums[at + 2]), "+r"(sums[at + 3])
#define THIRTY_TWO(at) FOUR(at), FOUR(at + 4), FOUR(at + 8), FOUR(at + 12), FOUR(at + 16), FOUR(at + 20), FOUR(at + 24), FOUR(at + 28)

// Starts the product of 64 lines of A and 256 of B, over 32 residues.
__device__ inline void start_product(int (&sums)[128], u64 a, u64 b, bool adds) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %130, 0; wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
        "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "
        "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, "
        "%68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, "
        "%90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, "
        "%110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127 "
        "}, %128, %129, adds; }"
        : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)
        : "l"(a), "l"(b), "r"((int)adds));
}

// A thread has two neighbouring columns of every eight, in two rows. It stores those of 64 columns side by side.
__device__ inline void store(const HopperGemm& call, const Tile& tile, unsigned block, const int (&sums)[128]) {
    const unsigned modulus = call.modulus[tile.plane % call.moduli], inverse = 0xffffffffu / modulus;
    const auto reduced = [&](int sum) {
        // A sum is at most 2^29 in magnitude, and a modulus above 64.
        const unsigned positive = sum + (modulus << 23), nearly = positive - __umulhi(positive, inverse) * modulus;
        return min(nearly, nearly - modulus);
    };
    const unsigned lane = threadIdx.x % 32;
    const u64 pitch = (u64)call.tiles_across * TILE;
    const u64 row = (u64)(tile.plane * call.tiles_down + tile.row) * TILE + block * BRICK_LINES + threadIdx.x / 32 * 16 + lane / 4;
    char* start = (char*)call.sums + row * pitch + tile.col * TILE + lane % 4 * 16;
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
#pragma unroll
        for (int group = 0; group < 4; group++) {
            unsigned words[4];
#pragma unroll
            for (int word = 0; word < 4; word++) {
                const int at = 32 * group + 8 * word + 2 * lower;
                words[word] = reduced(sums[at]) | reduced(sums[at + 1]) << 8 | reduced(sums[at + 4]) << 16 | reduced(sums[at + 5]) << 24;
            }
            *(uint4*)(start + 8 * lower * pitch + 64 * group) = make_uint4(words[0], words[1], words[2], words[3]);
        }
    }
}

__device__ void multiply(const HopperGemm& call, Ring ring, unsigned block) {
    const unsigned lane = threadIdx.x % 32, own_rows = __shfl_sync(~0u, threadIdx.x / 128, 0) * 64 * BRICK_DEPTH;
    int sums[128] = {};
    unsigned step = 0;
    for (unsigned number = call.first_tile + blockIdx.x / CLUSTER; number < call.end_tile; number += gridDim.x / CLUSTER) {
        for (unsigned brick = 0; brick < call.bricks_deep; brick++, step++) {
            ring.filled(step).wait(Ring::parity(step));
            const u64 a = descriptor(ring.bricks(step) + own_rows), b = descriptor(ring.bricks(step) + BRICK_BYTES);
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
            for (int part = 0; part < BRICK_DEPTH / 32; part++) start_product(sums, a + 2 * part, b + 2 * part, brick > 0 || part > 0);
            // The step before this one is then over.
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
            if (brick > 0 && lane < CLUSTER) ring.drained(step - 1).arrive_in(lane);
        }
        // Naming the sums keeps the compiler from reading them sooner.
        asm volatile("wgmma.wait_group.sync.aligned 0;" : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)::"memory");
        if (lane < CLUSTER) ring.drained(step - 1).arrive_in(lane);
        store(call, Tile(call, number), block, sums);
    }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(32 * (MULTIPLYING_WARPS + 1), 1)
    hopper_gemm(const __grid_constant__ HopperGemm call) {
    extern __shared__ char memory[];
    // The swizzle repeats every 1024 bytes.
    const Ring ring = {((unsigned)__cvta_generic_to_shared(memory) + 1023) / 1024 * 1024};
    const unsigned block = blockIdx.x % CLUSTER;
    if (threadIdx.x < STAGES) {
        ring.filled(threadIdx.x).init(1);
        ring.drained(threadIdx.x).init(CLUSTER * MULTIPLYING_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async;" ::: "memory");
    }
    sync_cluster();
    if (threadIdx.x < 32 * MULTIPLYING_WARPS) {
        multiply(call, ring, block);
    } else if (threadIdx.x % 32 == 0) {
        fetch(call, ring, block);
    }
    // Neither block may end while the other can still arrive at its barriers.
    sync_cluster();
}
