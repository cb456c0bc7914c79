/* Random operations through the C interface, against a plain model: random_groups OPTIONS FIRST_SEED SEEDS [PLAN.json]
 *
 * Each seed gives a list of operations, which run as blocking calls, as a group, or as a prepared group that runs
 * several times on new data: from the host, or also on a stream and, with CUDA, from a graph. All ranks draw the operations from one generator. Each draws from another where its own
 * data lies, and with what gaps. Every input is a function of its place, so a rank knows what the others send. After a
 * run, every byte of every allocation must be as the model says, also in the gaps.
 *
 * PLAN.json is an allreduce for this number of ranks. */

#include "check.h"

enum { SEND, BARRIER, BROADCAST, ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_GATHERV, ALL_TO_ALLV, RUN_PLAN, KINDS };
enum { BLOCKING, ONCE, PREPARED, ON_STREAM, MODES };
enum { MOST_OPERATIONS = 12, NO_GAPS = 0, ANY_GAPS = -1 };

static const struct Type {
    int code, size;
    /* Signed, unsigned, floating, complex, f16 or bf16. */
    char family;
} TYPES[] = {
    {RANKWEAVE_I8, 1, 's'},   {RANKWEAVE_I16, 2, 's'},   {RANKWEAVE_I32, 4, 's'}, {RANKWEAVE_I64, 8, 's'},
    {RANKWEAVE_U8, 1, 'u'},   {RANKWEAVE_U16, 2, 'u'},   {RANKWEAVE_U32, 4, 'u'}, {RANKWEAVE_U64, 8, 'u'},
    {RANKWEAVE_F32, 4, 'f'},  {RANKWEAVE_F64, 8, 'f'},   {RANKWEAVE_C64, 8, 'c'}, {RANKWEAVE_C128, 16, 'c'},
    {RANKWEAVE_F16, 2, 'h'},  {RANKWEAVE_BF16, 2, 'b'},
};

/* One allocation, and the elements in it that an operation uses. */
typedef struct {
    int memory;
    char* base;
    size_t bytes;
    int64_t count;
    rankweave_section section;
    /* The model: the whole allocation before and after a run. */
    unsigned char *before, *after;
} Data;

typedef struct {
    int kind, reduction, is_strided, is_in_place, has_offsets, has_plan;
    struct Type type;
    /* A send goes from `root` to `peer`. Either may be MPI_PROC_NULL. */
    int root, peer, tag;
    /* Every count is a multiple of `unit`. */
    int64_t unit, count, counts[MOST_RANKS][MOST_RANKS];
    /* A receive that has `slack` accepts a shorter message. */
    int64_t slack, received;
    int64_t send_counts[MOST_RANKS], send_offsets[MOST_RANKS], recv_counts[MOST_RANKS], recv_offsets[MOST_RANKS];
    Data send, recv;
    uint64_t salt;
} Operation;

static uint64_t shared, own;
static int mode;
static rankweave_plan bruck, allreduce;

/* ---- Memory ---- */

static int64_t divisor_of(int64_t count) {
    for (int64_t divisor = 1 + below(&own, 9); ; --divisor) {
        if (count % divisor == 0) return divisor;
    }
}

/* `gaps` is NO_GAPS, ANY_GAPS, or the width of evenly spaced rows. */
static Data lay_out(const Operation* op, int64_t count, int64_t gaps) {
    const int64_t size = op->type.size, alignment = op->type.family == 'c' ? size / 2 : size;
    Data data = {.memory = below(&own, MEMORY_KINDS), .count = count, .section = {.dimensions = 1, .shape = {count}, .strides = {size}}};
    rankweave_section* section = &data.section;
    int64_t first = alignment * below(&own, 3), reach = size * count;
    if (mode == BLOCKING && op->kind != SEND) gaps = below(&own, 2) ? ANY_GAPS : gaps;
    if (op->is_strided && gaps == ANY_GAPS && count > 0) {
        /* Many pieces take long, so a large section has long rows. */
        const int is_large = count > 1000;
        section->dimensions = 3, reach = size;
        section->shape[0] = divisor_of(count), section->shape[1] = divisor_of(count / section->shape[0]);
        section->shape[2] = count / section->shape[0] / section->shape[1];
        const int fastest = is_large ? 2 : below(&own, 3);
        for (int turn = 0; turn < 3; ++turn) {
            const int along = (fastest + 3 - turn) % 3, is_tight = is_large && turn == 0;
            const int64_t stride = reach + (is_tight ? 0 : alignment * below(&own, 3)), span = stride * (section->shape[along] - 1);
            const int is_reversed = !is_tight && below(&own, 6) == 0;
            section->strides[along] = is_reversed ? -stride : stride;
            first += is_reversed ? span : 0, reach += span;
        }
    } else if (op->is_strided && gaps > 0) {
        const int64_t pitch = size * (gaps + below(&own, 3));
        *section = (rankweave_section){.dimensions = 2, .shape = {count / gaps, gaps}, .strides = {pitch, size}};
        reach = pitch * (count / gaps);
    }
    data.bytes = (size_t)(reach + 4 * alignment);
    data.base = allocate(data.memory, data.bytes), section->data = data.base + first;
    data.before = malloc(data.bytes), data.after = malloc(data.bytes);
    return data;
}

/* Where element `index` lies in the allocation. */
static int64_t place(const Data* data, int64_t index) {
    int64_t at = (char*)data->section.data - data->base;
    for (int64_t along = data->section.dimensions - 1; along >= 0; --along) {
        at += index % data->section.shape[along] * data->section.strides[along];
        index /= data->section.shape[along];
    }
    return at;
}

static void* argument(const Operation* op, Data* data) { return op->is_strided ? &data->section : data->section.data; }

/* ---- Drawing operations ---- */

/* Deals the parts in a random order with room between them, if the operation has offsets. Returns their end. */
static int64_t deal(const Operation* op, const int64_t* counts, int64_t* offsets) {
    int64_t end = 0;
    const int first = op->has_offsets ? below(&own, size) : 0;
    for (int turn = 0; turn < size; ++turn) {
        const int peer = (first + turn) % size;
        offsets[peer] = end + (op->has_offsets ? op->unit * below(&own, 2) : 0);
        end = offsets[peer] + counts[peer];
    }
    return end;
}

static void draw(Operation* op) {
    static const int UNITS[] = {1, 3, 8}, MOST_UNITS[] = {3, 3, 40, 40, 40, 2000};
    *op = (Operation){.received = -1};
    op->kind = below(&shared, 3) ? below(&shared, KINDS - !allreduce) : SEND;
    op->type = TYPES[below(&shared, sizeof TYPES / sizeof *TYPES)];
    op->reduction = op->type.family == 'c' || op->kind == RUN_PLAN ? RANKWEAVE_SUM : RANKWEAVE_SUM + below(&shared, 4);
    op->root = below(&shared, size), op->peer = below(&shared, size), op->tag = below(&shared, 2);
    op->is_in_place = below(&shared, 4) == 0, op->has_plan = below(&shared, 4) == 0;
    op->unit = UNITS[below(&shared, 3)];
    const int most = MOST_UNITS[below(&shared, 6)];
    op->count = op->unit * below(&shared, most);
    for (int at = 0; at < size * size; ++at) op->counts[at / size][at % size] = op->unit * below(&shared, most);
    op->is_strided = below(&own, 2), op->has_offsets = below(&own, 2);

    int64_t sent = 0, coming = 0;
    switch (op->kind) {
    case SEND:
        if (below(&shared, 8) == 0) *(below(&shared, 2) ? &op->root : &op->peer) = MPI_PROC_NULL;
        op->slack = below(&own, 4) ? 0 : 1 + below(&own, 2) * below(&own, 9000);
        if (rank == op->root) op->send = lay_out(op, op->count, ANY_GAPS);
        if (rank == op->peer) op->recv = lay_out(op, op->count + op->slack, op->slack ? NO_GAPS : ANY_GAPS);
        break;
    case BROADCAST: op->recv = lay_out(op, op->count, op->unit); break;
    case ALL_REDUCE:
    case REDUCE: op->recv = lay_out(op, op->count, ANY_GAPS); break;
    case REDUCE_SCATTER:
        op->has_offsets = 0;
        memcpy(op->send_counts, op->counts[0], sizeof op->send_counts);
        op->send = lay_out(op, deal(op, op->send_counts, op->send_offsets), op->unit);
        op->recv = lay_out(op, op->send_counts[rank], op->unit);
        break;
    case ALL_GATHER:
    case ALL_GATHERV:
        op->has_offsets &= op->kind == ALL_GATHERV;
        for (int peer = 0; peer < size; ++peer) op->recv_counts[peer] = op->kind == ALL_GATHER ? op->count : op->counts[0][peer];
        op->send = lay_out(op, op->recv_counts[rank], op->unit);
        op->recv = lay_out(op, deal(op, op->recv_counts, op->recv_offsets), op->unit);
        break;
    case ALL_TO_ALLV:
        for (int peer = 0; peer < size; ++peer) op->send_counts[peer] = op->counts[rank][peer], op->recv_counts[peer] = op->counts[peer][rank];
        sent = deal(op, op->send_counts, op->send_offsets), coming = deal(op, op->recv_counts, op->recv_offsets);
        if (!op->is_in_place) op->send = lay_out(op, sent, op->unit);
        op->recv = lay_out(op, op->is_in_place && sent > coming ? sent : coming, op->unit);
        break;
    case RUN_PLAN:
        op->count = size * (op->count + 1);
        if (!op->is_in_place) op->send = lay_out(op, op->count, NO_GAPS);
        op->recv = lay_out(op, op->count, NO_GAPS);
        break;
    }
}

/* ---- The model ---- */

/* The bits of element `index` of what `from` has for `to`. Complex numbers have a second `part`. */
static uint64_t bits(const Operation* op, int from, int to, int64_t index, int part) {
    return mix(op->salt + (uint64_t)(((index * MOST_RANKS + from) * MOST_RANKS + to) * 2 + part));
}

static void put_bits(const Operation* op, unsigned char* at, int from, int to, int64_t index) {
    const uint64_t both[] = {bits(op, from, to, index, 0), bits(op, from, to, index, 1)};
    memcpy(at, both, (size_t)op->type.size);
}

/* A term of a reduction. Sums and products of these are exact in every type, and no product is a negative zero. */
static int64_t term(const Operation* op, int from, int to, int64_t index, int part) {
    static const int TERMS[] = {-2, -1, 1, 2};
    return TERMS[bits(op, from, to, index, part) % 4];
}

static void put_number(struct Type type, unsigned char* at, int64_t number) {
    const float single = (float)number;
    const double twice = (double)number;
    uint32_t word;
    memcpy(&word, &single, sizeof word);
    const uint16_t brain = (uint16_t)(word >> 16);
    const uint16_t half = number ? (uint16_t)((word >> 16 & 0x8000) | (((word & 0x7fffffff) >> 13) - (112 << 10))) : 0;
    switch (type.family) {
    case 'h': memcpy(at, &half, 2); break;
    case 'b': memcpy(at, &brain, 2); break;
    case 'f': memcpy(at, type.size == 4 ? (const void*)&single : &twice, (size_t)type.size); break;
    default: memcpy(at, &number, (size_t)type.size);
    }
}

/* The reduction of the terms that the ranks `first` to `last` have for `to`. */
static void put_reduced(const Operation* op, unsigned char* at, int first, int last, int to, int64_t index) {
    const int parts = op->type.family == 'c' ? 2 : 1;
    const struct Type real = parts == 2 ? (struct Type){0, op->type.size / 2, 'f'} : op->type;
    for (int part = 0; part < parts; ++part) {
        int64_t result = term(op, first, to, index, part);
        for (int from = first + 1; from <= last; ++from) {
            const int64_t next = term(op, from, to, index, part);
            const int is_less = real.family == 'u' ? (uint64_t)next < (uint64_t)result : next < result;
            if (op->reduction == RANKWEAVE_SUM) result += next;
            else if (op->reduction == RANKWEAVE_PRODUCT) result *= next;
            else if (is_less == (op->reduction == RANKWEAVE_MIN)) result = next;
        }
        put_number(real, at + part * real.size, result);
    }
}

#define EACH(index, count) for (int64_t index = 0; index < (count); ++index)
#define BEFORE(data, index) ((data)->before + place(data, index))
#define AFTER(data, index) ((data)->after + place(data, index))

static void model_inputs(Operation* op) {
    Data* input = op->send.base || op->kind == SEND ? &op->send : &op->recv;
    switch (op->kind) {
    case SEND:
    case BROADCAST:
    case ALL_GATHER:
    case ALL_GATHERV: EACH(i, input->count) put_bits(op, BEFORE(input, i), rank, 0, i); break;
    case ALL_REDUCE:
    case REDUCE:
    case RUN_PLAN: EACH(i, op->count) put_reduced(op, BEFORE(input, i), rank, rank, 0, i); break;
    case REDUCE_SCATTER:
        for (int to = 0; to < size; ++to) EACH(i, op->send_counts[to]) put_reduced(op, BEFORE(input, op->send_offsets[to] + i), rank, rank, to, i);
        break;
    case ALL_TO_ALLV:
        for (int to = 0; to < size; ++to) EACH(i, op->send_counts[to]) put_bits(op, BEFORE(input, op->send_offsets[to] + i), rank, to, i);
        break;
    }
}

static void model_outputs(Operation* op) {
    Data* output = &op->recv;
    switch (op->kind) {
    case SEND:
    case BROADCAST:
        if (output->base && op->root != MPI_PROC_NULL) EACH(i, op->count) put_bits(op, AFTER(output, i), op->root, 0, i);
        break;
    case ALL_REDUCE:
    case REDUCE:
    case RUN_PLAN:
        if (op->kind != REDUCE || rank == op->root) EACH(i, op->count) put_reduced(op, AFTER(output, i), 0, size - 1, 0, i);
        break;
    case REDUCE_SCATTER: EACH(i, output->count) put_reduced(op, AFTER(output, i), 0, size - 1, rank, i); break;
    case ALL_GATHER:
    case ALL_GATHERV:
    case ALL_TO_ALLV:
        for (int from = 0; from < size; ++from) {
            EACH(i, op->recv_counts[from]) put_bits(op, AFTER(output, op->recv_offsets[from] + i), from, op->kind == ALL_TO_ALLV ? rank : 0, i);
        }
        break;
    }
}

/* Gives the operation new inputs, and works out what it must make of them. */
static void refill(Operation* op) {
    Data* both[] = {&op->send, &op->recv};
    op->salt = shared = mix(shared);
    for (int side = 0; side < 2; ++side) EACH(i, (int64_t)both[side]->bytes) both[side]->before[i] = (unsigned char)(op->salt + 7 * (uint64_t)i);
    model_inputs(op);
    for (int side = 0; side < 2; ++side) {
        if (!both[side]->base) continue;
        memcpy(both[side]->after, both[side]->before, both[side]->bytes);
        copy(both[side]->base, both[side]->before, both[side]->bytes);
    }
    model_outputs(op);
}

static void compare(Data* data) {
    if (!data->base) return;
    copy(data->before, data->base, data->bytes);
    HOLDS(memcmp(data->before, data->after, data->bytes) == 0);
}

/* ---- Running ---- */

#define CALL(name, ...) OK(mode == BLOCKING ? rankweave_##name(context, __VA_ARGS__) : rankweave_group_##name(group, __VA_ARGS__))

static void issue(rankweave_group group, Operation* op) {
    const int type = op->type.code + (op->is_strided ? RANKWEAVE_STRIDED : 0);
    void *recv = argument(op, &op->recv), *send = op->send.base ? argument(op, &op->send) : recv;
    const int64_t *send_offsets = op->has_offsets ? op->send_offsets : NULL, *recv_offsets = op->has_offsets ? op->recv_offsets : NULL;
    switch (op->kind) {
    case SEND:
        if (rank == op->root) OK(rankweave_group_send(group, op->peer, op->tag, type, send, op->count));
        if (rank == op->peer && !op->slack) OK(rankweave_group_recv(group, op->root, op->tag, type, recv, op->count));
        if (rank == op->peer && op->slack) {
            OK(rankweave_group_recv_up_to(group, op->root, op->tag, type, recv, op->count + op->slack, &op->received));
        }
        break;
    case BARRIER: OK(mode == BLOCKING ? rankweave_barrier(context) : rankweave_group_barrier(group)); break;
    case BROADCAST: CALL(broadcast, op->root, type, recv, op->count); break;
    case ALL_REDUCE: CALL(all_reduce, op->reduction, type, recv, op->count); break;
    case REDUCE: CALL(reduce, op->root, op->reduction, type, recv, op->count); break;
    case REDUCE_SCATTER: CALL(reduce_scatter, op->reduction, type, send, op->send_counts, recv); break;
    case ALL_GATHER: CALL(all_gather, type, send, op->count, recv); break;
    case ALL_GATHERV: CALL(all_gatherv, type, send, op->send.count, recv, op->recv_counts, recv_offsets); break;
    case ALL_TO_ALLV:
        CALL(all_to_allv, op->has_plan ? bruck : NULL, type, send, op->send_counts, send_offsets, recv, op->recv_counts, recv_offsets);
        break;
    case RUN_PLAN: CALL(run_plan, allreduce, type, send, op->count, recv, op->count); break;
    }
}

/* In one of the ways that a program may. */
static void run(rankweave_group group) {
    int has_ended = 0;
    const int way = below(&own, 4);
    if (way < 2 || mode >= PREPARED) OK(rankweave_group_start(group));
    while (way == 0 && !has_ended) OK(rankweave_group_test(group, &has_ended));
    while (way == 2 && !has_ended) OK(rankweave_group_wait_timeout(group, 1e-3, &has_ended));
    if (way != 2) OK(rankweave_group_wait(group));
}

static void run_on_stream(rankweave_group group, int is_replayed) {
#ifdef WITH_CUDA
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    HOLDS(cudaStreamCreate(&stream) == cudaSuccess);
    if (is_replayed) HOLDS(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
    OK(rankweave_group_enqueue(group, stream));
    if (is_replayed) {
        HOLDS(cudaStreamEndCapture(stream, &graph) == cudaSuccess && cudaGraphInstantiateWithFlags(&replay, graph, 0) == cudaSuccess);
        HOLDS(cudaGraphLaunch(replay, stream) == cudaSuccess && cudaStreamSynchronize(stream) == cudaSuccess);
        HOLDS(cudaGraphExecDestroy(replay) == cudaSuccess && cudaGraphDestroy(graph) == cudaSuccess);
    }
    HOLDS(cudaStreamDestroy(stream) == cudaSuccess);
#else
    (void)is_replayed;
    OK(rankweave_group_enqueue(group, NULL));
#endif
    OK(rankweave_group_wait(group));
}

static void try_seed(int seed) {
    static Operation ops[MOST_OPERATIONS];
    rankweave_group group;
    shared = (uint64_t)seed, own = mix(shared) + 1 + (uint64_t)rank, mode = seed % MODES;
    const int count = 1 + below(&shared, MOST_OPERATIONS);
    snprintf(situation, sizeof situation, "seed %d", seed);
    OK(rankweave_group_create(context, &group));
    for (int at = 0; at < count; ++at) draw(&ops[at]);
    for (int turn = 0; turn < (mode >= PREPARED ? 3 : 1); ++turn) {
        for (int at = 0; at < count; ++at) refill(&ops[at]);
        for (int at = 0; at < count && turn == 0; ++at) issue(group, &ops[at]);
        if (mode >= PREPARED && turn == 0) OK(rankweave_group_prepare(group));
        const int way = mode == ON_STREAM ? (seed / MODES + turn) % 3 : 0;
        if (way == 0) run(group);
        else run_on_stream(group, way == 2);
        for (int at = 0; at < count; ++at) {
            Operation* op = &ops[at];
            snprintf(situation, sizeof situation, "seed %d, run %d, operation %d of kind %d", seed, turn, at, op->kind);
            compare(&op->send), compare(&op->recv);
            HOLDS(!op->slack || rank != op->peer || op->received == (op->root == MPI_PROC_NULL ? 0 : op->count));
        }
    }
    OK(rankweave_group_destroy(group));
    for (int at = 0; at < 2 * count; ++at) {
        Data* data = at % 2 ? &ops[at / 2].send : &ops[at / 2].recv;
        if (data->base) release(data->memory, data->base), free(data->before), free(data->after);
    }
}

int main(int argc, char** argv) {
    HOLDS(argc == 4 || argc == 5);
    thread_level = MPI_THREAD_MULTIPLE;
    start(&argc, &argv);
    OK(rankweave_plan_parse("{\"name\": \"bruck\", \"collective\": \"alltoallv\", \"algorithm\": \"bruck\"}", &bruck));
    if (argc == 5) OK(rankweave_plan_load(argv[4], &allreduce));
    for (int seed = atoi(argv[2]); seed < atoi(argv[2]) + atoi(argv[3]); ++seed) try_seed(seed);
    return finish();
}
