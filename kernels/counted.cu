// What the exchanges whose sizes are on the device share, and the all_to_allv among them. It follows copy.cu.
// `src/collective/counted/` describes the structures and the calls, and does the same on the host.

struct Party {
    u64 first, source_rows, target_rows;
    u64 source, weights, target;
    long long* counts;
    volatile u64* fault;
};

struct Span {
    u64 sent_at, sent, due_at, due;
};

enum FaultKind { NO_FAULT, NEGATIVE_COUNT, SENDS_TOO_MUCH, RECEIVES_TOO_MUCH, NO_SUCH_EXPERT };

struct Fault {
    u64 kind, rank, value, limit;
};

struct Site {
    const Party* parties;
    u64 ranks, me, first_served, served;
    u64 lists, row_bytes;
    const volatile u64* guard;
    Span* spans;
    u64 outbox, inbox;

    __device__ bool serves(u64 rank) const { return rank - first_served < served; }
    __device__ bool is_far(u64 rank) const { return parties[rank].source == 0; }

    // A rank keeps its first fault until its host has read it.
    __device__ void report(const Fault& found) const {
        for (u64 rank = first_served; rank < first_served + served; ++rank) {
            volatile u64* fault = parties[rank].fault;
            if (fault[0] != NO_FAULT) continue;
            fault[1] = found.rank, fault[2] = found.value, fault[3] = found.limit;
            __threadfence_system();
            fault[0] = found.kind;
        }
    }
};

struct Move {
    u64 from, to, len;
};

struct PlanMoves {
    Site site;
    // One for each rank.
    Fault* faults;
    // One into the outbox for each rank, and then one from each rank for each that is served.
    Move* moves;
};

// The sum of `len` counts that are `step` apart. It saturates, and takes negative ones as 0.
__device__ u64 sum_counts(const long long* counts, u64 len, u64 step) {
    u64 sum = 0;
    for (u64 i = 0; i < len; ++i) {
        const u64 count = counts[i * step] < 0 ? 0 : counts[i * step];
        sum = sum + count < sum ? ~0ull : sum + count;
    }
    return sum;
}

__device__ Fault check_counts(const Site& site, u64 rank) {
    const long long* counts = (const long long*)site.lists;
    const Party& party = site.parties[rank];
    for (u64 peer = 0; peer < site.ranks; ++peer) {
        if (counts[rank * site.ranks + peer] < 0) return {NEGATIVE_COUNT, rank, (u64)counts[rank * site.ranks + peer], peer};
    }
    const u64 sent = sum_counts(counts + rank * site.ranks, site.ranks, 1), due = sum_counts(counts + rank, site.ranks, site.ranks);
    if (sent > party.source_rows) return {SENDS_TOO_MUCH, rank, sent, party.source_rows};
    if (due > party.target_rows) return {RECEIVES_TOO_MUCH, rank, due, party.target_rows};
    return {NO_FAULT, 0, 0, 0};
}

// One block.
extern "C" __global__ void plan_moves(PlanMoves call) {
    __shared__ bool is_live, is_sound;
    const Site& site = call.site;
    const u64 ranks = site.ranks, bytes = site.row_bytes;
    const long long* counts = (const long long*)site.lists;
    for (u64 rank = threadIdx.x; rank < ranks; rank += blockDim.x) call.faults[rank] = check_counts(site, rank);
    __syncthreads();
    if (threadIdx.x == 0) {
        u64 rank = 0;
        while (rank < ranks && call.faults[rank].kind == NO_FAULT) ++rank;
        is_live = *site.guard == 0;
        is_sound = is_live && rank == ranks;
        if (is_live && !is_sound) site.report(call.faults[rank]);
    }
    __syncthreads();
    // Both boxes are laid out as the buffers that they stand for.
    const auto span = [&](u64 from, u64 to) -> Span {
        if (!is_sound) return {0, 0, 0, 0};
        const u64 len = counts[from * ranks + to] * bytes;
        return {sum_counts(counts + from * ranks, to, 1) * bytes, len, sum_counts(counts + to, from, ranks) * bytes, len};
    };
    for (u64 rank = threadIdx.x; rank < ranks; rank += blockDim.x) {
        call.moves[rank] = {0, 0, 0};
        if (!site.is_far(rank)) continue;
        const Span out = span(site.me, rank), in = span(rank, site.me);
        call.moves[rank] = {site.parties[site.me].source + out.sent_at, site.outbox + out.sent_at, out.sent};
        site.spans[rank] = {out.sent_at, out.sent, in.due_at, in.due};
    }
    for (u64 pair = threadIdx.x; pair < site.served * ranks; pair += blockDim.x) {
        const u64 from = pair % ranks, to = site.first_served + pair / ranks;
        const Span part = span(from, to);
        const u64 source = site.is_far(from) ? site.inbox + part.due_at : site.parties[from].source + part.sent_at;
        call.moves[ranks + pair] = {source, site.parties[to].target + part.due_at, part.due};
        if (is_live) site.parties[to].counts[from] = is_sound ? counts[from * ranks + to] : 0;
    }
}

struct MakeMoves {
    const Move* moves;
    u64 count, piece_bytes;
};

// The pieces of all moves are dealt round the blocks.
extern "C" __global__ void make_moves(MakeMoves call) {
    u64 piece = blockIdx.x;
    for (u64 i = 0; i < call.count; ++i) {
        const Move move = call.moves[i];
        const u64 pieces = (move.len + call.piece_bytes - 1) / call.piece_bytes;
        for (; piece < pieces; piece += gridDim.x) {
            const u64 start = piece * call.piece_bytes, rest = move.len - start;
            copy_piece({move.from + start, move.to + start, 1, rest < call.piece_bytes ? rest : call.piece_bytes, 0, 0});
        }
        piece -= pieces;
    }
}
