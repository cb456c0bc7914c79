/* The least that an all-to-all on a stream can do among the ranks of a node: flags in device memory, and one kernel by the first
 * rank. It has no timeout and no checks. */

#ifndef GPU_FLAGS_H
#define GPU_FLAGS_H

#include "gpu.h"
#include "kernels.h"

typedef struct {
    int words; /* For each pair of ranks. */
    uint64_t *send, *recv;
    void* memory[MOST_LED_RANKS];
} ByHand;

/* All ranks must call each of these. */
ByHand open_by_hand(int words);
void enqueue_by_hand(const ByHand* exchange, cudaStream_t stream);
void close_by_hand(ByHand* exchange);

#endif
