/* An all_to_allv of own device memory on the program's stream: queued, replayed from a graph, and with its counts on the device. */

#include <stdlib.h>

#include "gpu_flags.h"

typedef struct {
    rankweave_group group; /* Null for the exchange by hand. */
    const ByHand* by_hand;
    bool has_kernel;
    int words; /* For each pair of ranks. */
    uint64_t *send, *recv;
    uint64_t version; /* Of what `send` holds. */
    cudaStream_t stream;
    cudaGraphExec_t graph;
} Exchange;

static void reset(void* state) {
    Exchange* exchange = state;
    static uint64_t versions;
    exchange->version = ++versions;
    fill_words(exchange->send, (size_t)ranks * exchange->words, exchange->version * ranks + rank);
    finish_kernels();
}

/* The kernel writes the same words again, since a graph has its arguments fixed. */
static void queued(void* state) {
    const Exchange* exchange = state;
    if (exchange->has_kernel) rewrite_words(exchange->send, (size_t)ranks * exchange->words, exchange->stream);
    if (exchange->group) {
        CHECK(rankweave_group_enqueue(exchange->group, exchange->stream));
    } else {
        enqueue_by_hand(exchange->by_hand, exchange->stream);
    }
}

static void replayed(void* state) {
    const Exchange* exchange = state;
    CUDA(cudaGraphLaunch(exchange->graph, exchange->stream));
}

static void finish(void* state) {
    const Exchange* exchange = state;
    CUDA(cudaStreamSynchronize(exchange->stream));
    if (exchange->group) CHECK(rankweave_group_wait(exchange->group));
}

static int64_t verify(void* state) {
    const Exchange* exchange = state;
    const size_t words = exchange->words;
    for (int peer = 0; peer < ranks; peer++) {
        compare_words(exchange->recv + peer * words, words, exchange->version * ranks + peer, rank * words, wrong_counter());
    }
    return take_wrong();
}

static Method method(const char* name, Exchange* exchange, void (*step)(void*)) {
    return (Method){.name = name, .state = exchange, .reset = reset, .step = step, .finish = finish, .verify = verify};
}

/* `counts` is in device memory, with room for two lists. If it is null, the group is told the counts. */
static Exchange create(rankweave_context context, int words, bool has_kernel, int64_t* counts) {
    Exchange exchange = {.words = words, .has_kernel = has_kernel};
    const int64_t all = (int64_t)ranks * words;
    int64_t* known = allocate(ranks * sizeof(int64_t));
    for (int peer = 0; peer < ranks; peer++) known[peer] = words;
    exchange.send = allocate_as(context, OWN_DEVICE, all * sizeof(uint64_t));
    exchange.recv = allocate_as(context, OWN_DEVICE, all * sizeof(uint64_t));
    CUDA(cudaStreamCreateWithFlags(&exchange.stream, cudaStreamNonBlocking));
    CHECK(rankweave_group_create(context, &exchange.group));
    if (counts) {
        CUDA(cudaMemcpy(counts, known, ranks * sizeof(int64_t), cudaMemcpyHostToDevice));
        CHECK(rankweave_group_all_to_allv_counted(exchange.group, RANKWEAVE_I64, 1, exchange.send, all, counts, exchange.recv, all, counts + ranks));
    } else {
        CHECK(rankweave_group_all_to_allv(exchange.group, NULL, RANKWEAVE_I64, exchange.send, known, NULL, exchange.recv, known, NULL));
    }
    CHECK(rankweave_group_prepare(exchange.group));
    free(known);
    return exchange;
}

static void destroy(Exchange* exchange) {
    CHECK(rankweave_group_destroy(exchange->group));
    CUDA(cudaStreamDestroy(exchange->stream));
    CUDA(cudaFree(exchange->send));
    CUDA(cudaFree(exchange->recv));
}

static void capture(Exchange* exchange) {
    cudaGraph_t graph;
    CUDA(cudaStreamBeginCapture(exchange->stream, cudaStreamCaptureModeGlobal));
    queued(exchange);
    CUDA(cudaStreamEndCapture(exchange->stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&exchange->graph, graph, 0));
    CUDA(cudaGraphDestroy(graph));
}

static void small_case(rankweave_context context, bool has_kernel) {
    const char* name = has_kernel ? "stream/kernel+all_to_allv/4KiB" : "stream/all_to_allv/4KiB";
    if (!is_selected(name, 2, MOST_LED_RANKS)) return;
    Exchange ours = create(context, (int)(4 * KIB / 8 / ranks), has_kernel, NULL), theirs = ours;
    ByHand by_hand = open_by_hand(ours.words);
    theirs.group = NULL, theirs.by_hand = &by_hand, theirs.send = by_hand.send, theirs.recv = by_hand.recv;
    capture(&ours);
    capture(&theirs);
    Method methods[] = {
        method("queued", &ours, queued),
        method("by hand, queued", &theirs, queued),
        method("replayed", &ours, replayed),
        method("by hand, replayed", &theirs, replayed),
    };
    time_methods(name, methods, COUNT(methods));
    for (int i = 0; i < COUNT(methods); i += 2) report(name, &methods[i], &methods[i + 1], 1, 1 / 1.25);
    CUDA(cudaGraphExecDestroy(ours.graph));
    CUDA(cudaGraphExecDestroy(theirs.graph));
    close_by_hand(&by_hand);
    destroy(&ours);
}

/* The host's time in a group's first call of rankweave_group_enqueue, and in its second, while the stream is busy. */
static void behind_kernel_case(rankweave_context context) {
    const char* name = "stream/behind_a_kernel";
    if (!is_selected(name, 2, MOST_LED_RANKS)) return;
    Exchange exchange = create(context, (int)(4 * KIB / 8 / ranks), false, NULL);
    Method calls[] = {{.name = "first call"}, {.name = "second call"}};
    reset(&exchange);
    keep_busy(settings.is_tiny ? 0.01 : 1, exchange.stream);
    for (int i = 0; i < COUNT(calls); i++) {
        const double start = MPI_Wtime();
        queued(&exchange);
        calls[i].seconds = MPI_Wtime() - start;
    }
    finish(&exchange);
    if (verify(&exchange)) die("%s: the results are wrong", name);
    for (int i = 0; i < COUNT(calls); i++) {
        MPI_Allreduce(MPI_IN_PLACE, &calls[i].seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        report(name, &calls[i], &(Method){.name = "the limit", .seconds = 100e-6}, 1, 1);
    }
    destroy(&exchange);
}

/* Each rank sends `bytes` in all. */
static void counted_case(rankweave_context context, size_t bytes) {
    char name[NAME_BYTES];
    name_case(name, "stream/counted", bytes);
    if (!is_selected(name, 2, MOST_LED_RANKS)) return;
    int64_t* counts = allocate_as(context, OWN_DEVICE, 2 * ranks * sizeof(int64_t));
    const int words = (int)(bytes / 8 / ranks);
    Exchange counted = create(context, words, false, counts), known = create(context, words, false, NULL);
    Method methods[] = {method("counts on the device", &counted, queued), method("known counts", &known, queued)};
    time_methods(name, methods, COUNT(methods));
    report(name, &methods[0], &methods[1], 1, bytes >= 16 * MIB ? 0.85 : NO_TARGET);
    destroy(&counted);
    destroy(&known);
    CUDA(cudaFree(counts));
}

void gpu_stream_cases(rankweave_context context) {
    const size_t sizes[] = {64 * KIB, 16 * MIB, 256 * MIB};
    behind_kernel_case(context);
    small_case(context, false);
    small_case(context, true);
    for (int i = 0; i < (settings.is_tiny ? 1 : COUNT(sizes)); i++) counted_case(context, sizes[i]);
}
