/* Rankweave for C and C++. docs/embedding.md has the manual, and apps/examples/embed.c an example.
 *
 * Every function but the first two returns RANKWEAVE_OK or another status. A call that is "collective" must be
 * made by all ranks of the context, in the same order; if one rank's arguments are wrong, all get the error.
 *
 * A data pointer may be to host memory or to the memory of the context's GPU. Rankweave finds out which.
 */

#ifndef RANKWEAVE_H
#define RANKWEAVE_H

#include <stdint.h>
#ifndef RANKWEAVE_WITHOUT_MPI_H
#include <mpi.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Statuses. Later versions may add more. */
#define RANKWEAVE_OK 0
#define RANKWEAVE_INVALID 1       /* An argument, a job or a file is wrong. The context still works. */
#define RANKWEAVE_UNAVAILABLE 2   /* A back end or a library that was asked for is missing. */
#define RANKWEAVE_OUT_OF_MEMORY 3
#define RANKWEAVE_TIMEOUT 4
#define RANKWEAVE_CANCELLED 5
#define RANKWEAVE_POISONED 6      /* An earlier failure left the context unusable. */
#define RANKWEAVE_IO 7
#define RANKWEAVE_VERIFICATION 8
#define RANKWEAVE_INTERNAL 9

/* Element types. Matrices take the first four. */
#define RANKWEAVE_F32 1
#define RANKWEAVE_F64 2
#define RANKWEAVE_C64 3  /* Two floats. */
#define RANKWEAVE_C128 4 /* Two doubles. */
#define RANKWEAVE_I32 5
#define RANKWEAVE_I64 6
#define RANKWEAVE_BYTE 7

#define RANKWEAVE_HOST 1
#define RANKWEAVE_DEVICE 2

#define RANKWEAVE_SUM 1
#define RANKWEAVE_PRODUCT 2
#define RANKWEAVE_MIN 3
#define RANKWEAVE_MAX 4

#define RANKWEAVE_ROW_MAJOR 0
#define RANKWEAVE_COLUMN_MAJOR 1

/* Handles. One that is null or has been destroyed is an error, not a crash. */
typedef struct rankweave_context_s* rankweave_context;
typedef struct rankweave_group_s* rankweave_group;
typedef struct rankweave_plan_s* rankweave_plan;

/* The message of this thread's latest failure. It is never null, and lasts until the next failure. */
const char* rankweave_error_message(void);

const char* rankweave_version(void);

/* ---- Contexts ---- */

/* As rankweave_init, for a Fortran communicator handle. */
int rankweave_init_fortran(int comm, const char* options, rankweave_context* context);

#ifndef RANKWEAVE_WITHOUT_MPI_H
/* Collective over `comm`, which it duplicates. MPI must be running. `options` is null, or has keys of a job's
 * [runtime] table: "backend=cuda; timeout=30s". */
static inline int rankweave_init(MPI_Comm comm, const char* options, rankweave_context* context) {
    int has_started = 0, has_ended = 0;
    MPI_Initialized(&has_started);
    MPI_Finalized(&has_ended);
    return rankweave_init_fortran(has_started && !has_ended ? (int)MPI_Comm_c2f(comm) : 0, options, context);
}
#endif

/* Collective. Call it before MPI_Finalize, and after its groups have been destroyed. It frees its buffers. */
int rankweave_destroy(rankweave_context context);

int rankweave_rank(rankweave_context context, int* rank);
int rankweave_size(rankweave_context context, int* size);

/* The number of this rank's GPU, as cudaSetDevice and hipSetDevice take it, or -1 on the CPU. */
int rankweave_device_number(rankweave_context context, int* device);

/* From now on, each call first waits for the work on this cudaStream_t or hipStream_t, which must stay alive.
 * At first that is the default stream, which null also names. Results are complete when a call returns. */
int rankweave_set_stream(rankweave_context context, void* stream);

/* ---- Buffers ---- */

/* Zeroed memory that the ranks of a node copy straight from each other. RANKWEAVE_HOST memory is pinned. */
int rankweave_alloc(rankweave_context context, int64_t bytes, int memory, void** data);

/* Refuses memory that an unfinished group uses. */
int rankweave_free(rankweave_context context, void* data);

/* Between any two of host and device memory, which may not overlap. */
int rankweave_copy(rankweave_context context, void* to, const void* from, int64_t bytes);

/* ---- all_to_allv ---- */

/* Reads and checks a plan. It needs no context. */
int rankweave_plan_load(const char* path, rankweave_plan* plan);

/* Gives the plan's placeholder ${name} a value. */
int rankweave_plan_bind(rankweave_plan plan, const char* name, int64_t value);

int rankweave_plan_destroy(rankweave_plan plan);

/* Collective. Counts and offsets are in elements, one for each rank. With null offsets the parts follow each other.
 * With a null plan an algorithm is picked. `send` and `recv` are either the same pointer or do not overlap. */
int rankweave_all_to_allv(rankweave_context context, rankweave_plan plan, int type,
                          const void* send, const int64_t* send_counts, const int64_t* send_offsets,
                          void* recv, const int64_t* recv_counts, const int64_t* recv_offsets);

/* ---- Groups ----
 *
 * A group records operations, and then runs them together, so that their order cannot deadlock. It belongs to the
 * thread that made it. Its operations' memory must be left alone until it has ended. An operation that is refused
 * is not recorded. */

int rankweave_group_create(rankweave_context context, rankweave_group* group);

/* A send matches the oldest receive from its rank with the same tag, which must be as large. */
int rankweave_group_send(rankweave_group group, int peer, int tag, int type, const void* data, int64_t count);
int rankweave_group_recv(rankweave_group group, int peer, int tag, int type, void* data, int64_t count);
int rankweave_group_broadcast(rankweave_group group, int root, int type, void* data, int64_t count);
int rankweave_group_all_reduce(rankweave_group group, int reduction, int type, void* data, int64_t count);
int rankweave_group_all_to_allv(rankweave_group group, rankweave_plan plan, int type,
                                const void* send, const int64_t* send_counts, const int64_t* send_offsets,
                                void* recv, const int64_t* recv_counts, const int64_t* recv_offsets);

/* Starts the operations. They advance during rankweave_group_test, and during every call of this thread that waits. */
int rankweave_group_start(rankweave_group group);

/* Sets `has_ended` to 0 or 1. Once it has ended, the status is that of its first failure. */
int rankweave_group_test(rankweave_group group, int* has_ended);

/* Starts the operations if need be, and returns when all have ended. */
int rankweave_group_wait(rankweave_group group);

/* Cancels what can be cancelled, and waits for the rest. */
int rankweave_group_destroy(rankweave_group group);

/* ---- Matrices ---- */

/* A matrix whose blocks are dealt round a grid of ranks, as in ScaLAPACK, in the caller's own memory.
 * Start from all zeros, which is right for each field marked "may be 0". */
typedef struct rankweave_matrix {
    void* data;                     /* This rank's elements. */
    int64_t rows, cols;             /* Of the part that is used. */
    int64_t block_rows, block_cols;
    int64_t row_offset, col_offset; /* Where that part starts in the whole matrix, from 0. May be 0. */
    int64_t ld;                     /* From one local row to the next, or one column if column-major. */
    int type;
    int storage;                    /* RANKWEAVE_ROW_MAJOR or RANKWEAVE_COLUMN_MAJOR. May be 0. */
    int grid_rows, grid_cols;       /* Their product is the number of ranks. */
    int grid_order;                 /* How the ranks are numbered, as for `storage`. May be 0. */
    int source_row, source_col;     /* The process that has the first block. May be 0. */
    int reserved[9];                /* Must be 0. */
} rankweave_matrix;

/* The rows and columns that this rank stores of the matrix, up to the end of the part that is used.
 * It does not look at `data` and `ld`. */
int rankweave_local_shape(rankweave_context context, const rankweave_matrix* matrix, int64_t* rows, int64_t* cols);

/* Collective. C = alpha op(A) op(B) + beta C, where an op is 'N', 'T' or 'C'. The factors are in host memory, and
 * all five are of one type. The part of C that is used may not overlap A or B. */
int rankweave_gemm(rankweave_context context, char op_a, char op_b, const void* alpha, const rankweave_matrix* a,
                   const rankweave_matrix* b, const void* beta, const rankweave_matrix* c);

/* ---- Files and jobs. All are collective. A dataset means what h5py shows, whatever `storage` is. ---- */

int rankweave_dataset_shape(rankweave_context context, const char* path, const char* dataset, int64_t* rows, int64_t* cols);

int rankweave_read(rankweave_context context, const char* path, const char* dataset, const rankweave_matrix* matrix);

/* Writes a file of just these `count` datasets. When it is whole it replaces an earlier Rankweave output; any other
 * file of that name is refused. */
int rankweave_write(rankweave_context context, const char* path, int count, const char* const* datasets,
                    const rankweave_matrix* matrices);

/* Runs a job file on this context, whose options stand in place of the job's [runtime]. `output` may be null. */
int rankweave_run_job(rankweave_context context, const char* job, const char* output);

#ifdef __cplusplus
}
#endif

#endif
