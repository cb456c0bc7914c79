/* Rankweave inside a C program that owns MPI and its arrays. It is also valid C++.
 *
 *     mpicc embed.c $(pkg-config --cflags --libs rankweave) -o embed && mpirun -n 4 ./embed result.h5
 *
 * With -DWITH_CUDA and -lcudart, the arrays come from cudaMalloc and are filled on the program's own stream.
 */

#include <rankweave.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#define TRY(call) require((call) == RANKWEAVE_OK, rankweave_error_message)

enum { N = 300, BLOCK = 32, MOST_RANKS = 64 };

static rankweave_context context;
static int rank, size;

static const char* wrong_result(void) { return "a result is wrong"; }

static void require(int holds, const char* (*why)(void)) {
    if (!holds) {
        fprintf(stderr, "rank %d: %s\n", rank, why());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

#ifdef WITH_CUDA
static cudaStream_t stream;

static const char* cuda_failed(void) { return cudaGetErrorString(cudaGetLastError()); }

static void* on_device(const void* values, size_t bytes) {
    void* data = NULL;
    require(!cudaMalloc(&data, bytes + 1) && !cudaMemcpyAsync(data, values, bytes, cudaMemcpyHostToDevice, stream), cuda_failed);
    return data;
}

static void release(void* data) { require(!cudaFree(data), cuda_failed); }
#else
static void* on_device(const void* values, size_t bytes) {
    void* data = NULL;
    TRY(rankweave_alloc(context, (int64_t)bytes, RANKWEAVE_DEVICE, &data));
    TRY(rankweave_copy(context, data, values, (int64_t)bytes));
    return data;
}

static void release(void* data) { TRY(rankweave_free(context, data)); }
#endif

/* Passes a number round a ring, and sums the ranks, in one group. */
static void ring(void) {
    int32_t from = -1, sum = rank, own = rank;
    void* mine = on_device(&own, sizeof own);
    rankweave_group group;
    TRY(rankweave_group_create(context, &group));
    TRY(rankweave_group_send(group, (rank + 1) % size, 0, RANKWEAVE_I32, mine, 1));
    TRY(rankweave_group_recv(group, (rank + size - 1) % size, 0, RANKWEAVE_I32, &from, 1));
    TRY(rankweave_group_all_reduce(group, RANKWEAVE_SUM, RANKWEAVE_I32, &sum, 1));
    TRY(rankweave_group_wait(group));
    TRY(rankweave_group_destroy(group));
    require(from == (rank + size - 1) % size && sum == size * (size - 1) / 2, wrong_result);
    release(mine);
}

/* Rank r gets r + 1 numbers from each rank. */
static void exchange(void) {
    static double values[MOST_RANKS * MOST_RANKS];
    int64_t to[MOST_RANKS], from[MOST_RANKS];
    int len = 0;
    for (int peer = 0; peer < size; ++peer) {
        to[peer] = peer + 1, from[peer] = rank + 1;
        for (int i = 0; i <= peer; ++i) values[len++] = 1e4 * rank + 1e2 * peer + i;
    }
    void *send = on_device(values, sizeof values), *recv = on_device(values, sizeof values);
    TRY(rankweave_all_to_allv(context, NULL, RANKWEAVE_F64, send, to, NULL, recv, from, NULL));
    TRY(rankweave_copy(context, values, recv, sizeof values));
    for (int i = 0; i < size * (rank + 1); ++i) {
        require(values[i] == 1e4 * (i / (rank + 1)) + 1e2 * rank + i % (rank + 1), wrong_result);
    }
    release(send), release(recv);
}

static double element(int64_t i, int64_t j) { return (double)((7 * i + 3 * j + i * j) % 11 - 5); }

static int64_t global_index(int64_t local, int process, int processes) {
    return (local / BLOCK * processes + process) * BLOCK + local % BLOCK;
}

/* Computes the transpose of A times A in block-cyclic device arrays, writes it, and reads it back into host memory. */
static void multiply(const char* path) {
    rankweave_matrix a, c, back;
    int64_t rows, cols;
    memset(&a, 0, sizeof a);
    a.rows = a.cols = N, a.block_rows = a.block_cols = BLOCK, a.type = RANKWEAVE_F64;
    a.grid_rows = size % 2 ? 1 : 2, a.grid_cols = size / a.grid_rows;
    TRY(rankweave_local_shape(context, &a, &rows, &cols));
    a.ld = cols;

    const int row = rank / a.grid_cols, col = rank % a.grid_cols;
    const size_t bytes = (size_t)(rows * cols) * sizeof(double);
    double* tile = (double*)malloc(bytes + 1);
    for (int64_t at = 0; at < rows * cols; ++at) {
        tile[at] = element(global_index(at / cols, row, a.grid_rows), global_index(at % cols, col, a.grid_cols));
    }
    c = back = a;
    a.data = on_device(tile, bytes), c.data = on_device(tile, bytes), back.data = tile;

    const double one = 1, zero = 0;
    const char* name = "/gram";
    TRY(rankweave_gemm(context, 'T', 'N', &one, &a, &a, &zero, &c));
    TRY(rankweave_write(context, path, 1, &name, &c));
    TRY(rankweave_read(context, path, name, &back));
    for (int64_t at = 0; at < rows * cols; ++at) {
        const int64_t i = global_index(at / cols, row, a.grid_rows), j = global_index(at % cols, col, a.grid_cols);
        double sum = 0;
        for (int l = 0; l < N; ++l) sum += element(l, i) * element(l, j);
        require(tile[at] == sum, wrong_result);
    }
    release(a.data), release(c.data), free(tile);
}

int main(int argc, char** argv) {
    int device;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc < 2 || size > MOST_RANKS) {
        if (rank == 0) fprintf(stderr, "usage: embed OUTPUT.h5 [OPTIONS], on at most %d ranks\n", MOST_RANKS);
        MPI_Finalize();
        return 2;
    }
    TRY(rankweave_init(MPI_COMM_WORLD, argc > 2 ? argv[2] : NULL, &context));
    TRY(rankweave_device_number(context, &device));
#ifdef WITH_CUDA
    require(!cudaSetDevice(device) && !cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cuda_failed);
    TRY(rankweave_set_stream(context, stream));
#endif
    ring();
    exchange();
    multiply(argv[1]);
    TRY(rankweave_destroy(context));

    /* MPI is still the program's. */
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("Rankweave %s on %d ranks, device %d: all results are right\n", rankweave_version(), size, device);
    MPI_Finalize();
    return 0;
}
