/* What the C tests share: checks, random numbers, and memory of every kind.
 * With -DWITH_CUDA and -lcudart, OWN_DEVICE memory comes from cudaMalloc. Otherwise it is the library's. */

#include <rankweave.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#define FAILS(call, status, words) expect(__FILE__, __LINE__, call, status, words)
#define OK(call) FAILS(call, RANKWEAVE_OK, "")
#define REFUSED(call, words) FAILS(call, RANKWEAVE_INVALID, words)
#define HOLDS(condition) FAILS(!(condition), 0, "")
/* Rank 1 alone passes the wrong argument. */
#define ON_1(wrong, right) (rank == 1 ? (wrong) : (right))

enum { MOST_RANKS = 8 };

static rankweave_context context;
static int rank, size;
/* What `start` asks of MPI. */
static int thread_level = MPI_THREAD_SINGLE;
/* What a failure is to say besides its line. */
static char situation[100];

static inline void expect(const char* file, int line, int status, int expected, const char* words) {
    if (status != expected || !strstr(rankweave_error_message(), words)) {
        fprintf(stderr, "rank %d, %s:%d %s: status %d, \"%s\"\n", rank, file, line, situation, status, rankweave_error_message());
        exit(1);
    }
}

static inline void start(int* argc, char*** argv) {
    int provided;
    MPI_Init_thread(argc, argv, thread_level, &provided);
    HOLDS(provided == thread_level);
    OK(rankweave_init(MPI_COMM_WORLD, (*argv)[1], &context));
    OK(rankweave_rank(context, &rank));
    OK(rankweave_size(context, &size));
    HOLDS(size <= MOST_RANKS);
#ifdef WITH_CUDA
    int device;
    OK(rankweave_device_number(context, &device));
    HOLDS(cudaSetDevice(device) == cudaSuccess);
#endif
}

static inline int finish(void) {
    OK(rankweave_destroy(context));
    MPI_Finalize();
    return puts("passed") < 0;
}

/* SplitMix64's finaliser. */
static inline uint64_t mix(uint64_t z) {
    z += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

/* A random number from 0 to `bound` - 1. */
static inline int below(uint64_t* state, int bound) { return (int)((*state = mix(*state)) % (uint64_t)bound); }

enum { OWN_HOST, LIBRARY_HOST, LIBRARY_DEVICE, OWN_DEVICE, MEMORY_KINDS };

static inline void* allocate(int kind, size_t bytes) {
    void* data = NULL;
    if (kind == OWN_HOST) return calloc(bytes + 1, 1);
#ifdef WITH_CUDA
    if (kind == OWN_DEVICE) {
        HOLDS(cudaMalloc(&data, bytes + 1) == cudaSuccess && cudaMemset(data, 0, bytes) == cudaSuccess);
        return data;
    }
#endif
    OK(rankweave_alloc(context, (int64_t)bytes, kind == LIBRARY_HOST ? RANKWEAVE_HOST : RANKWEAVE_DEVICE, &data));
    return data;
}

static inline void release(int kind, void* data) {
    if (kind == OWN_HOST) {
        free(data);
#ifdef WITH_CUDA
    } else if (kind == OWN_DEVICE) {
        HOLDS(cudaFree(data) == cudaSuccess);
#endif
    } else {
        OK(rankweave_free(context, data));
    }
}

/* Between any two kinds of memory. With CUDA it may return before the copy has landed, which Rankweave must wait for. */
static inline void copy(void* to, const void* from, size_t bytes) {
#ifdef WITH_CUDA
    HOLDS(cudaMemcpy(to, from, bytes, cudaMemcpyDefault) == cudaSuccess);
#else
    OK(rankweave_copy(context, to, from, (int64_t)bytes));
#endif
}

/* New memory with these values. */
static inline void* holding(int kind, const void* values, size_t bytes) {
    void* data = allocate(kind, bytes);
    copy(data, values, bytes);
    return data;
}
