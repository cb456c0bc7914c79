/* Dispatch and combine of bf16 tokens on own device memory. The experts change nothing and a token's weights add up to 1, so
 * each token must come back as it was. */

#include <stdio.h>
#include <stdlib.h>

#include "gpu.h"
#include "kernels.h"

enum { EXPERTS = 256, CHOICES = 8, WIDTH = 7168, ROW_BYTES = 2 * WIDTH };

typedef struct {
    int64_t token_count;
    uint64_t *tokens, *rows, *sums;
    int64_t *ids, *counts;
    float* weights;
    uint64_t version;
    rankweave_group dispatch, combine;
} Layer;

static size_t words_of(const Layer* layer) { return (size_t)layer->token_count * ROW_BYTES / 8; }

/* New tokens, each with new experts that differ from each other. */
static void reset(void* state) {
    Layer* layer = state;
    const uint64_t seed = ++layer->version * ranks + rank;
    int64_t* ids = allocate(layer->token_count * CHOICES * sizeof *ids);
    for (int64_t at = 0, draws = 0; at < layer->token_count * CHOICES;) {
        ids[at] = (int64_t)(noise(seed, draws++) % EXPERTS);
        bool is_new = true;
        for (int64_t earlier = at - at % CHOICES; earlier < at; earlier++) is_new &= ids[earlier] != ids[at];
        at += is_new;
    }
    CUDA(cudaMemcpy(layer->ids, ids, layer->token_count * CHOICES * sizeof *ids, cudaMemcpyHostToDevice));
    free(ids);
    fill_brain_floats(layer->tokens, words_of(layer), seed);
    finish_kernels();
}

static void both_ways(void* state) {
    const Layer* layer = state;
    CHECK(rankweave_group_enqueue(layer->dispatch, NULL));
    CHECK(rankweave_group_enqueue(layer->combine, NULL));
    finish_kernels();
    CHECK(rankweave_group_wait(layer->dispatch));
    CHECK(rankweave_group_wait(layer->combine));
}

static int64_t verify(void* state) {
    const Layer* layer = state;
    compare_buffers(layer->sums, layer->tokens, words_of(layer), wrong_counter());
    return take_wrong();
}

/* Rank 0 copies as many bytes as the experts of all ranks get. */
static void copy_rows(void* state) {
    const Layer* layer = state;
    const size_t words = words_of(layer) * CHOICES / 2;
    for (int i = 0; i < 2 * ranks && rank == 0; i++) CUDA(cudaMemcpyAsync(layer->rows + words, layer->rows, 8 * words, cudaMemcpyDeviceToDevice, NULL));
    finish_kernels();
}

static int64_t nothing_to_verify(void* state) { return (void)state, 0; }

static void run_case(rankweave_context context, int64_t tokens) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "stream/experts/%lld", (long long)tokens);
    if (EXPERTS % ranks != 0 || !is_selected(name, 2, MOST_LED_RANKS)) return;
    const int64_t entries = tokens * CHOICES, capacity = 2 * entries;
    Layer layer = {
        .token_count = tokens,
        .tokens = allocate_as(context, OWN_DEVICE, tokens * ROW_BYTES),
        .sums = allocate_as(context, OWN_DEVICE, tokens * ROW_BYTES),
        .rows = allocate_as(context, OWN_DEVICE, capacity * ROW_BYTES),
        .ids = allocate_as(context, OWN_DEVICE, entries * sizeof(int64_t)),
        .counts = allocate_as(context, OWN_DEVICE, EXPERTS / ranks * sizeof(int64_t)),
        .weights = allocate_as(context, OWN_DEVICE, entries * sizeof(float)),
    };
    float* weights = allocate(entries * sizeof(float));
    for (int64_t at = 0; at < entries; at++) weights[at] = 1.0f / CHOICES;
    CUDA(cudaMemcpy(layer.weights, weights, entries * sizeof(float), cudaMemcpyHostToDevice));
    free(weights);
    CHECK(rankweave_group_create(context, &layer.dispatch));
    CHECK(rankweave_group_dispatch(layer.dispatch, EXPERTS, CHOICES, RANKWEAVE_BF16, WIDTH, layer.tokens, tokens, RANKWEAVE_I64, layer.ids,
                                   layer.rows, capacity, layer.counts));
    CHECK(rankweave_group_prepare(layer.dispatch));
    CHECK(rankweave_group_create(context, &layer.combine));
    CHECK(rankweave_group_combine(layer.combine, EXPERTS, CHOICES, RANKWEAVE_BF16, WIDTH, layer.rows, capacity, RANKWEAVE_I64, layer.ids,
                                  layer.weights, layer.sums, tokens));
    CHECK(rankweave_group_prepare(layer.combine));

    Method methods[] = {
        {.name = "dispatch and combine", .state = &layer, .reset = reset, .step = both_ways, .verify = verify, .most_steps = 1},
        {.name = "one copy of the rows", .state = &layer, .reset = reset, .step = copy_rows, .verify = nothing_to_verify, .most_steps = 1},
    };
    time_methods(name, methods, COUNT(methods));
    report(name, &methods[0], &methods[1], 1, NO_TARGET);

    CHECK(rankweave_group_destroy(layer.dispatch));
    CHECK(rankweave_group_destroy(layer.combine));
    void* buffers[] = {layer.tokens, layer.sums, layer.rows, layer.ids, layer.counts, layer.weights};
    for (int i = 0; i < COUNT(buffers); i++) free_as(context, OWN_DEVICE, buffers[i]);
}

void gpu_expert_cases(rankweave_context context) {
    run_case(context, 128);
    if (!settings.is_tiny) run_case(context, 4096);
}
