#include "gpu_flags.h"

#include <cuda.h>

#define DRIVER(call) ((call) == CUDA_SUCCESS ? (void)0 : die("%s has failed", #call))

/* Sets `all` to each rank's `own`, which is the start of an allocation. */
static void map_all(void* own, void** all) {
    cudaIpcMemHandle_t handles[MOST_LED_RANKS];
    CUDA(cudaIpcGetMemHandle(&handles[rank], own));
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, handles, sizeof *handles, MPI_BYTE, MPI_COMM_WORLD);
    for (int peer = 0; peer < ranks; peer++) {
        all[peer] = own;
        if (peer != rank) CUDA(cudaIpcOpenMemHandle(&all[peer], handles[peer], cudaIpcMemLazyEnablePeerAccess));
    }
}

/* Its words are a flag for each rank, the send buffer and the receive buffer. */
ByHand open_by_hand(int words) {
    ByHand exchange = {.words = words};
    void* own;
    const size_t bytes = 2 * MIB + 2 * (size_t)ranks * words * sizeof(uint64_t);
    CUDA(cudaMalloc(&own, bytes));
    CUDA(cudaMemset(own, 0, bytes));
    finish_kernels();
    map_all(own, exchange.memory);
    exchange.send = (uint64_t*)own + MOST_LED_RANKS;
    exchange.recv = exchange.send + (size_t)ranks * words;
    return exchange;
}

static CUdeviceptr flag(const ByHand* exchange, int owner, int writer) { return (CUdeviceptr)((uint64_t*)exchange->memory[owner] + writer); }

static void raise_flag(const ByHand* exchange, int peer, cudaStream_t stream) {
    DRIVER(cuStreamWriteValue32(stream, flag(exchange, peer, rank), 1, CU_STREAM_WRITE_VALUE_DEFAULT));
}

static void take_flag(const ByHand* exchange, int peer, cudaStream_t stream) {
    DRIVER(cuStreamWaitValue32(stream, flag(exchange, rank, peer), 1, CU_STREAM_WAIT_VALUE_EQ));
    DRIVER(cuStreamWriteValue32(stream, flag(exchange, rank, peer), 0, CU_STREAM_WRITE_VALUE_DEFAULT));
}

void enqueue_by_hand(const ByHand* exchange, cudaStream_t stream) {
    if (rank > 0) {
        raise_flag(exchange, 0, stream);
        take_flag(exchange, 0, stream);
        return;
    }
    SendBuffers sends;
    for (int peer = 0; peer < ranks; peer++) sends.of[peer] = (uint64_t*)exchange->memory[peer] + MOST_LED_RANKS;
    for (int peer = 1; peer < ranks; peer++) take_flag(exchange, peer, stream);
    copy_for_all(sends, ranks, exchange->words, stream);
    for (int peer = 1; peer < ranks; peer++) raise_flag(exchange, peer, stream);
}

void close_by_hand(ByHand* exchange) {
    for (int peer = 0; peer < ranks; peer++) {
        if (peer != rank) CUDA(cudaIpcCloseMemHandle(exchange->memory[peer]));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CUDA(cudaFree(exchange->memory[rank]));
}
