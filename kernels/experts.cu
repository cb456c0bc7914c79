// Dispatch and combine for a mixture of experts. It follows copy.cu, numbers.cu, sort.cu and counted.cu.
// `src/collective/counted/expert_kernels.rs` describes the calls, and does the same on the host.

constexpr unsigned MOST_CHOICES = 256;

struct Routing {
    Site site;
    Sort by_expert, by_far_rank;
    u64 choices, local_experts, is_dispatch;
    // A discriminant of the host's `ElementType`.
    u64 element;
    // The bytes that all rows are aligned to, up to 16.
    u64 alignment;
    u64* is_sound;

    __device__ u64 owner_of(u64 token) const {
        u64 low = 0, high = site.ranks;
        while (high - low > 1) {
            const u64 middle = (low + high) / 2;
            if (site.parties[middle].first <= token) low = middle;
            else high = middle;
        }
        return low;
    }

    // The rank of an entry's expert. It is no rank if the entry has no expert.
    __device__ u64 host_of(u64 entry) const {
        return by_expert.keys[entry] < by_expert.kinds - 1 ? by_expert.keys[entry] / local_experts : ~0ull;
    }

    __device__ u64 first_place(u64 rank) const { return by_expert.starts[rank * local_experts]; }

    // Where the entry's row is among those of its expert's rank, in bytes.
    __device__ u64 row_offset(u64 entry) const { return (by_expert.places[entry] - first_place(host_of(entry))) * site.row_bytes; }

    // Where the rows with this key of `by_far_rank` begin in their box, in bytes; and where one entry's row is.
    __device__ u64 box_start(u64 key) const { return box_offset(key, by_far_rank.starts[key]); }
    __device__ u64 box_place(u64 entry) const { return box_offset(by_far_rank.keys[entry], by_far_rank.places[entry]); }

    __device__ u64 box_offset(u64 key, u64 place) const {
        return (place - by_far_rank.starts[key < site.ranks ? 0 : site.ranks]) * site.row_bytes;
    }

    __device__ u64 box_bytes(u64 key) const { return (by_far_rank.starts[key + 1] - by_far_rank.starts[key]) * site.row_bytes; }
};

extern "C" __global__ void find_far_keys(Routing call) {
    const u64 entry = own_entry();
    if (entry >= call.by_expert.entries) return;
    const Site& site = call.site;
    const u64 token = entry / call.choices, owner = call.owner_of(token), host = call.host_of(entry);
    unsigned key = NO_KEY;
    if (owner == site.me && host < site.ranks && site.is_far(host)) key = host;
    if (host == site.me && site.is_far(owner)) key = site.ranks + owner;
    for (u64 earlier = token * call.choices; call.is_dispatch && earlier < entry; ++earlier) {
        if (call.host_of(earlier) == host) key = NO_KEY;
    }
    call.by_far_rank.keys[entry] = key;
}

__device__ Fault check_choices(const Routing& call) {
    const Sort& sort = call.by_expert;
    const u64 first_bad = sort.starts[sort.kinds - 1];
    if (first_bad < sort.starts[sort.kinds]) {
        const u64 entry = sort.order[first_bad], token = entry / call.choices, owner = call.owner_of(token);
        return {NO_SUCH_EXPERT, owner, (u64)number_at(sort.numbers, sort.number_bytes, entry), token - call.site.parties[owner].first};
    }
    for (u64 rank = 0; rank < call.site.ranks; ++rank) {
        const Party& party = call.site.parties[rank];
        const u64 rows = call.first_place(rank + 1) - call.first_place(rank);
        if (call.is_dispatch && rows > party.target_rows) return {RECEIVES_TOO_MUCH, rank, rows, party.target_rows};
        if (!call.is_dispatch && rows > party.source_rows) return {SENDS_TOO_MUCH, rank, rows, party.source_rows};
    }
    return {NO_FAULT, 0, 0, 0};
}

// One block.
extern "C" __global__ void settle_routing(Routing call) {
    __shared__ bool is_live, is_sound;
    const Site& site = call.site;
    if (threadIdx.x == 0) {
        const Fault fault = check_choices(call);
        is_live = *site.guard == 0;
        *call.is_sound = is_sound = is_live && fault.kind == NO_FAULT;
        if (is_live && !is_sound) site.report(fault);
    }
    __syncthreads();
    for (u64 i = threadIdx.x; is_live && call.is_dispatch && i < site.served * call.local_experts; i += blockDim.x) {
        const u64* start = call.by_expert.starts + site.first_served * call.local_experts + i;
        site.parties[site.first_served + i / call.local_experts].counts[i % call.local_experts] = is_sound ? start[1] - start[0] : 0;
    }
    for (u64 rank = threadIdx.x; rank < site.ranks; rank += blockDim.x) {
        if (!site.is_far(rank)) continue;
        const u64 out = call.is_dispatch ? rank : site.ranks + rank, in = call.is_dispatch ? site.ranks + rank : rank;
        site.spans[rank] = is_sound ? Span{call.box_start(out), call.box_bytes(out), call.box_start(in), call.box_bytes(in)} : Span{0, 0, 0, 0};
    }
}

// Reads a row once, and writes it to each of the `targets` that is not null.
template <typename Word>
__device__ void fan_out_words(u64 source, const u64* targets, u64 count, u64 bytes) {
    for (u64 at = threadIdx.x * sizeof(Word); at < bytes; at += blockDim.x * sizeof(Word)) {
        const Word word = *(const Word*)(source + at);
        for (u64 i = 0; i < count; ++i) {
            if (targets[i]) *(Word*)(targets[i] + at) = word;
        }
    }
}

__device__ void fan_out(const Routing& call, u64 source, const u64* targets, u64 count) {
    if (call.alignment == 16) fan_out_words<Bytes16>(source, targets, count, call.site.row_bytes);
    else if (call.alignment >= 4) fan_out_words<unsigned>(source, targets, count, call.site.row_bytes);
    else fan_out_words<unsigned char>(source, targets, count, call.site.row_bytes);
}

// Fills the outbox. The blocks take its rows in turn.
extern "C" __global__ void pack_rows(Routing call) {
    if (!*call.is_sound) return;
    const Site& site = call.site;
    const Party& own = site.parties[site.me];
    const u64* starts = call.by_far_rank.starts + (call.is_dispatch ? 0 : site.ranks);
    for (u64 place = starts[0] + blockIdx.x; place < starts[site.ranks]; place += gridDim.x) {
        const u64 entry = call.by_far_rank.order[place], target = site.outbox + call.box_place(entry);
        const u64 offset = call.is_dispatch ? (entry / call.choices - own.first) * site.row_bytes : call.row_offset(entry);
        fan_out(call, own.source + offset, &target, 1);
    }
}

// The blocks take the tokens of all ranks in turn.
extern "C" __global__ void deliver_rows(Routing call) {
    __shared__ u64 targets[MOST_CHOICES], source;
    if (!*call.is_sound) return;
    const Site& site = call.site;
    for (u64 token = blockIdx.x; token < site.parties[site.ranks].first; token += gridDim.x) {
        u64 target = 0;
        if (threadIdx.x < call.choices) {
            const u64 entry = token * call.choices + threadIdx.x, host = call.host_of(entry), owner = call.owner_of(token);
            if (site.serves(host)) target = site.parties[host].target + call.row_offset(entry);
            targets[threadIdx.x] = target;
            // One thread sets the source.
            if (!site.is_far(owner)) {
                if (threadIdx.x == 0) source = site.parties[owner].source + (token - site.parties[owner].first) * site.row_bytes;
            } else if (call.by_far_rank.keys[entry] != NO_KEY) {
                source = site.inbox + call.box_place(entry);
            }
        }
        if (__syncthreads_or(target != 0)) fan_out(call, source, targets, call.choices);
        __syncthreads();
    }
}

// Each product and each sum is rounded, as on the host.
__device__ float add_product(float sum, float a, float b) { return __fadd_rn(sum, __fmul_rn(a, b)); }
__device__ double add_product(double sum, double a, double b) { return __dadd_rn(sum, __dmul_rn(a, b)); }

// Each thread takes `LANES` numbers of a row with one load.
template <typename Number, int LANES>
__device__ void sum_lanes(const Routing& call, const u64* sources, const double* weights, u64 target) {
    typedef typename Number::Wrapping Sum;
    struct __attribute__((aligned(LANES * sizeof(typename Number::Stored)))) Word {
        typename Number::Stored lanes[LANES];
    };
    for (u64 at = threadIdx.x * sizeof(Word); at < call.site.row_bytes; at += blockDim.x * sizeof(Word)) {
        Sum sums[LANES] = {};
#pragma unroll 4
        for (unsigned choice = 0; choice < call.choices; ++choice) {
            if (!sources[choice]) continue;
            const Word word = *(const Word*)(sources[choice] + at);
            const Sum weight = weights[choice];
#pragma unroll
            for (int lane = 0; lane < LANES; ++lane) sums[lane] = add_product(sums[lane], weight, Number::load(word.lanes[lane]));
        }
        Word result;
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) result.lanes[lane] = Number::store(sums[lane]);
        *(Word*)(target + at) = result;
    }
}

template <typename Number>
__device__ void sum_rows_as(const Routing& call) {
    __shared__ u64 sources[MOST_CHOICES];
    __shared__ double weights[MOST_CHOICES];
    const Site& site = call.site;
    const u64 end = site.parties[site.first_served + site.served].first;
    for (u64 token = site.parties[site.first_served].first + blockIdx.x; token < end; token += gridDim.x) {
        const Party& owner = site.parties[call.owner_of(token)];
        if (threadIdx.x < call.choices) {
            const u64 entry = token * call.choices + threadIdx.x, host = call.host_of(entry);
            sources[threadIdx.x] = host >= site.ranks ? 0
                                   : site.is_far(host) ? site.inbox + call.box_place(entry)
                                                       : site.parties[host].source + call.row_offset(entry);
            weights[threadIdx.x] = ((const typename Number::Wrapping*)owner.weights)[entry - owner.first * call.choices];
        }
        __syncthreads();
        const u64 target = owner.target + (token - owner.first) * site.row_bytes;
        if (call.alignment == 16) sum_lanes<Number, 16 / sizeof(typename Number::Stored)>(call, sources, weights, target);
        else sum_lanes<Number, 1>(call, sources, weights, target);
        __syncthreads();
    }
}

// The blocks take the tokens of the served ranks in turn.
extern "C" __global__ void sum_rows(Routing call) {
    if (!*call.is_sound) return;
    if (call.element == 4) sum_rows_as<Plain<float, float>>(call);
    else if (call.element == 5) sum_rows_as<Plain<double, double>>(call);
    else if (call.element == 10) sum_rows_as<Half>(call);
    else sum_rows_as<Brain>(call);
}
