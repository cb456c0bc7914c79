// A stable counting sort, in five launches. It uses no atomics, so its result is the same in every run.
// `src/collective/counted/sort.rs` describes the call, and does the same on the host.

typedef unsigned long long u64;

// The threads in a block, each of which takes one entry. A block's entries are a chunk.
constexpr unsigned CHUNK = 256;
constexpr unsigned NO_KEY = ~0u;

struct Sort {
    u64 numbers, number_bytes, drops;
    u64 entries, kinds;
    unsigned* keys;
    // For each key, a count for each chunk.
    u64* histogram;
    u64 *starts, *places, *order;

    __device__ u64 chunks() const { return (entries + CHUNK - 1) / CHUNK; }
};

__device__ u64 own_entry() { return (u64)blockIdx.x * CHUNK + threadIdx.x; }

__device__ long long number_at(u64 numbers, u64 number_bytes, u64 index) {
    return number_bytes == 4 ? ((const int*)numbers)[index] : ((const long long*)numbers)[index];
}

// The last key stands for all numbers that are out of range.
extern "C" __global__ void find_keys(Sort sort) {
    const u64 entry = own_entry();
    if (entry >= sort.entries) return;
    const long long number = number_at(sort.numbers, sort.number_bytes, entry);
    sort.keys[entry] = sort.drops && number == -1 ? NO_KEY : (u64)number < sort.kinds ? number : sort.kinds - 1;
}

// Counts each key in the block's chunk, and leaves in `places` how many equal keys come before each entry there.
extern "C" __global__ void count_keys(Sort sort) {
    __shared__ unsigned keys[CHUNK];
    if (blockIdx.x >= sort.chunks()) return;
    const u64 entry = own_entry();
    const unsigned key = keys[threadIdx.x] = entry < sort.entries ? sort.keys[entry] : NO_KEY;
    for (u64 kind = threadIdx.x; kind < sort.kinds; kind += CHUNK) sort.histogram[kind * sort.chunks() + blockIdx.x] = 0;
    __syncthreads();
    if (key == NO_KEY) return;
    unsigned before = 0, all = 0;
    for (unsigned other = 0; other < CHUNK; ++other) {
        all += keys[other] == key;
        before += keys[other] == key && other < threadIdx.x;
    }
    sort.places[entry] = before;
    if (before == 0) sort.histogram[key * sort.chunks() + blockIdx.x] = all;
}

// The block replaces each value by the sum of those before it, and stores the sum of all at `total`.
__device__ void exclusive_scan(u64* values, u64 len, u64* total) {
    __shared__ u64 sums[CHUNK];
    const u64 share = (len + CHUNK - 1) / CHUNK, first = threadIdx.x * share, end = first + share < len ? first + share : len;
    u64 sum = 0;
    for (u64 i = first; i < end; ++i) sum += values[i];
    sums[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (unsigned other = 0; other < threadIdx.x; ++other) sum += sums[other];
    for (u64 i = first; i < end; ++i) {
        const u64 value = values[i];
        values[i] = sum;
        sum += value;
    }
    if (threadIdx.x == CHUNK - 1) *total = sum;
}

// One block for each key.
extern "C" __global__ void scan_chunks(Sort sort) {
    exclusive_scan(sort.histogram + blockIdx.x * sort.chunks(), sort.chunks(), sort.starts + blockIdx.x);
}

extern "C" __global__ void scan_keys(Sort sort) { exclusive_scan(sort.starts, sort.kinds, sort.starts + sort.kinds); }

extern "C" __global__ void place_keys(Sort sort) {
    const u64 entry = own_entry();
    if (entry >= sort.entries || sort.keys[entry] == NO_KEY) return;
    const u64 key = sort.keys[entry];
    sort.places[entry] += sort.starts[key] + sort.histogram[key * sort.chunks() + blockIdx.x];
    sort.order[sort.places[entry]] = entry;
}
