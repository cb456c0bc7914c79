/* Rankweave for C and C++. docs/embedding.md has the manual, and apps/examples/embed.c an example.
 *
 * Every function but the first two returns RANKWEAVE_OK or another status. A call that is "collective" must be
 * made by all ranks of the context, in the same order; if one rank's arguments are wrong, all get the error.
 *
 * A data pointer may be to host memory or to the memory of the context's GPU. Rankweave finds out which.
 * Counts and offsets are in elements. A list of them has one for each rank.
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

/* Element types. Products, and files of matrices, take the first four. */
#define RANKWEAVE_F32 1
#define RANKWEAVE_F64 2
#define RANKWEAVE_C64 3  /* Two floats. */
#define RANKWEAVE_C128 4 /* Two doubles. */
#define RANKWEAVE_I32 5
#define RANKWEAVE_I64 6
#define RANKWEAVE_BYTE 7 /* The same as RANKWEAVE_U8. */
#define RANKWEAVE_I8 8
#define RANKWEAVE_I16 9
#define RANKWEAVE_U8 7
#define RANKWEAVE_U16 10
#define RANKWEAVE_U32 11
#define RANKWEAVE_U64 12
#define RANKWEAVE_F16 13
#define RANKWEAVE_BF16 14

/* Add it to a `type` argument, and the data that the call reads and writes is given as a rankweave_section. */
#define RANKWEAVE_STRIDED 256
#define RANKWEAVE_MAX_DIMENSIONS 15

#define RANKWEAVE_HOST 1
#define RANKWEAVE_DEVICE 2

/* Reductions. Complex numbers have only the sum. */
#define RANKWEAVE_SUM 1
#define RANKWEAVE_PRODUCT 2
#define RANKWEAVE_MIN 3
#define RANKWEAVE_MAX 4

#define RANKWEAVE_ROW_MAJOR 0
#define RANKWEAVE_COLUMN_MAJOR 1

/* The transport that a connection prefers. */
#define RANKWEAVE_TRANSPORT_AUTO 0
#define RANKWEAVE_TRANSPORT_IPC 1
#define RANKWEAVE_TRANSPORT_MPI 2
#define RANKWEAVE_TRANSPORT_NCCL 3

/* Handles. One that is null or has been destroyed is an error, not a crash. */
typedef struct rankweave_context_s* rankweave_context;
typedef struct rankweave_group_s* rankweave_group;
typedef struct rankweave_plan_s* rankweave_plan;
typedef struct rankweave_trail_s* rankweave_trail;
typedef struct rankweave_connection_s* rankweave_connection;
typedef struct rankweave_remote_s* rankweave_remote;
typedef struct rankweave_array_s* rankweave_array;
typedef struct rankweave_file_s* rankweave_file;

/* Elements with gaps between them, such as a column of a matrix or a face of a 3-D array. They are taken in C's order,
 * with the last index changing fastest, and stand for a plain array of as many. So counts and offsets are still in
 * elements, a `count` must be the number of them, and the other end of a transfer may have any shape.
 *
 * Sends, receives, puts, gets, reductions in place and blocking calls take any section. Another collective call in a
 * group takes evenly spaced rows, if each rank's part is whole rows. */
typedef struct rankweave_section {
    void* data; /* The first element. */
    int64_t dimensions;
    int64_t shape[RANKWEAVE_MAX_DIMENSIONS];
    int64_t strides[RANKWEAVE_MAX_DIMENSIONS]; /* In bytes. They may be negative, but may not interleave. */
} rankweave_section;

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

/* Collective. Makes a context of the ranks that pass the same `color`, ordered by `key` and then by rank. Neither
 * may be negative. It starts with the stream of `context`, and may outlive that. */
int rankweave_split(rankweave_context context, int color, int key, rankweave_context* part);

/* Collective. Call it before MPI_Finalize, and after its groups, connections, remotes and arrays have been
 * destroyed. It frees its buffers. */
int rankweave_destroy(rankweave_context context);

int rankweave_rank(rankweave_context context, int* rank);
int rankweave_size(rankweave_context context, int* size);

/* The number of this rank's GPU, as cudaSetDevice and hipSetDevice take it, or -1 on the CPU. */
int rankweave_device_number(rankweave_context context, int* device);

/* From now on, each call first waits for the work on this cudaStream_t or hipStream_t, which must stay alive.
 * At first that is the default stream, which null also names. Results are complete when a call returns. */
int rankweave_set_stream(rankweave_context context, void* stream);

/* What a rank has done since rankweave_init, summed over that context and all that were split from it. */
typedef struct rankweave_counters {
    int64_t operations;       /* Sends and receives, with those inside collective calls. */
    int64_t messages;         /* Of data, handed to MPI or NCCL. IPC needs none. */
    int64_t control_messages; /* Small MPI messages that match transfers. */
    int64_t launches;         /* Kernels, copies and NCCL groups queued on the device. */
    int64_t synchronisations; /* Waits for the device. */
    int64_t bytes_sent;
    int64_t reserved[10];
} rankweave_counters;

int rankweave_read_counters(rankweave_context context, rankweave_counters* counters);

/* Collective. The first starts a timeline of products and job steps. The second ends it, and writes it for Perfetto. */
int rankweave_start_trace(rankweave_context context);
int rankweave_write_trace(rankweave_context context, const char* path);

/* ---- Buffers ---- */

/* Zeroed memory that the ranks of a node copy straight from each other. RANKWEAVE_HOST memory is pinned. */
int rankweave_alloc(rankweave_context context, int64_t bytes, int memory, void** data);

/* Refuses memory that an unfinished group uses. */
int rankweave_free(rankweave_context context, void* data);

/* Between any two of host and device memory, which may not overlap. */
int rankweave_copy(rankweave_context context, void* to, const void* from, int64_t bytes);

/* Gives back the memory that Rankweave keeps from earlier buffers and products. */
int rankweave_free_idle_memory(rankweave_context context);

/* ---- Plans ---- */

/* Reads and checks a plan, from a file or from its text. It needs no context. */
int rankweave_plan_load(const char* path, rankweave_plan* plan);
int rankweave_plan_parse(const char* json, rankweave_plan* plan);

/* Gives the plan's placeholder ${name} a value. */
int rankweave_plan_bind(rankweave_plan plan, const char* name, int64_t value);

/* The elements that rankweave_run_plan gives each of `ranks` ranks, when each sends `send_count`. */
int rankweave_plan_recv_count(rankweave_plan plan, int ranks, int64_t send_count, int64_t* recv_count);

int rankweave_plan_destroy(rankweave_plan plan);

/* ---- Collective calls ----
 *
 * All are collective and blocking. `send` and `recv` may not overlap, unless the call says so. With null offsets the
 * parts follow each other. */

int rankweave_barrier(rankweave_context context);

/* Returns RANKWEAVE_OK if that is every rank's `status`. Otherwise all ranks return the status and the message of the
 * lowest rank that has failed. A null `message` is that of this thread's latest failure. A number that is no status
 * counts as RANKWEAVE_INTERNAL. */
int rankweave_agree(rankweave_context context, int status, const char* message);

int rankweave_broadcast(rankweave_context context, int root, int type, void* data, int64_t count);

/* Both work in place. rankweave_reduce changes only the root's data. */
int rankweave_all_reduce(rankweave_context context, int reduction, int type, void* data, int64_t count);
int rankweave_reduce(rankweave_context context, int root, int reduction, int type, void* data, int64_t count);

/* `recv` gets the reduction of the parts that all ranks' `send` have for this rank. */
int rankweave_reduce_scatter(rankweave_context context, int reduction, int type,
                             const void* send, const int64_t* counts, void* recv);

/* Every rank sends `count` elements to all. In rankweave_all_gather that is the same number on all ranks. */
int rankweave_all_gather(rankweave_context context, int type, const void* send, int64_t count, void* recv);
int rankweave_all_gatherv(rankweave_context context, int type, const void* send, int64_t count,
                          void* recv, const int64_t* recv_counts, const int64_t* recv_offsets);

/* With a null plan an algorithm is picked. If `send` and `recv` are the same, the parts may overlap in any way. */
int rankweave_all_to_allv(rankweave_context context, rankweave_plan plan, int type,
                          const void* send, const int64_t* send_counts, const int64_t* send_offsets,
                          void* recv, const int64_t* recv_counts, const int64_t* recv_offsets);

/* Runs the collective that the plan declares, such as an allreduce. If `send` and `recv` are the same it runs in place,
 * where an allgather's input and a reducescatter's output are this rank's share of the larger count. */
int rankweave_run_plan(rankweave_context context, rankweave_plan plan, int type,
                       const void* send, int64_t send_count, void* recv, int64_t recv_count);

/* Exchanges only the counts of an all_to_allv. */
int rankweave_discover(rankweave_context context, const int64_t* send_counts, int64_t* recv_counts);

/* An all_to_allv whose receivers do not know the counts. It sets them, and sets `arrived` to a new RANKWEAVE_DEVICE
 * buffer with the parts in order of rank. Free that with rankweave_free. */
int rankweave_all_to_allv_discover(rankweave_context context, int type,
                                   const void* send, const int64_t* send_counts, const int64_t* send_offsets,
                                   void** arrived, int64_t* recv_counts);

/* Sends each of `rows` rows of `width` elements to the rank that `destinations` names for it. It sets `arrived` as
 * above, to the rows in order of their sender and then in the order that they had there, and `recv_rows` to the number
 * from each rank. `trail` gets the way back, unless it is null. Destinations in device memory are sorted there. */
int rankweave_route_rows(rankweave_context context, int type,
                         const void* send, int64_t rows, int64_t width, const int* destinations,
                         void** arrived, int64_t* recv_rows, rankweave_trail* trail);

/* `send` has an answer of `width` elements for each row that arrived. `recv` gets one for each row that this rank
 * routed, in their order. A trail can be used many times. */
int rankweave_route_back(rankweave_context context, rankweave_trail trail, int type,
                         const void* send, int64_t width, void* recv);

/* Not collective. */
int rankweave_trail_destroy(rankweave_trail trail);

/* ---- Groups ----
 *
 * A group records operations, and then runs them together, so that their order cannot deadlock. It belongs to the
 * thread that made it. An operation that is refused is not recorded.
 *
 * A group runs once, unless it has been prepared. After that, a wait or a test only repeats how it ended, and moves
 * nothing.
 *
 * Counts, offsets and sections are copied when an operation is recorded. Its data must be left alone until the group
 * has ended. Its other results are set by the call that reports the end, so their variables must last until then. */

int rankweave_group_create(rankweave_context context, rankweave_group* group);

/* A send matches the oldest receive from its rank with the same tag, which must be exactly as long. The peer may be
 * MPI_PROC_NULL, and the operation then does nothing. */
int rankweave_group_send(rankweave_group group, int peer, int tag, int type, const void* data, int64_t count);
int rankweave_group_recv(rankweave_group group, int peer, int tag, int type, void* data, int64_t count);

/* A receive that also takes a shorter send, as MPI's does. `received` gets the number of elements that came, and the
 * rest of `data` stays as it was. `data` cannot have gaps. */
int rankweave_group_recv_up_to(rankweave_group group, int peer, int tag, int type, void* data, int64_t count,
                               int64_t* received);

/* Each is as the blocking call of its name. All ranks must have it in a group, and start those in the same order. */
int rankweave_group_barrier(rankweave_group group);
int rankweave_group_broadcast(rankweave_group group, int root, int type, void* data, int64_t count);
int rankweave_group_all_reduce(rankweave_group group, int reduction, int type, void* data, int64_t count);
int rankweave_group_reduce(rankweave_group group, int root, int reduction, int type, void* data, int64_t count);
int rankweave_group_reduce_scatter(rankweave_group group, int reduction, int type,
                                   const void* send, const int64_t* counts, void* recv);
int rankweave_group_all_gather(rankweave_group group, int type, const void* send, int64_t count, void* recv);
int rankweave_group_all_gatherv(rankweave_group group, int type, const void* send, int64_t count,
                                void* recv, const int64_t* recv_counts, const int64_t* recv_offsets);
int rankweave_group_all_to_allv(rankweave_group group, rankweave_plan plan, int type,
                                const void* send, const int64_t* send_counts, const int64_t* send_offsets,
                                void* recv, const int64_t* recv_counts, const int64_t* recv_offsets);
int rankweave_group_run_plan(rankweave_group group, rankweave_plan plan, int type,
                             const void* send, int64_t send_count, void* recv, int64_t recv_count);
int rankweave_group_all_to_allv_discover(rankweave_group group, int type,
                                         const void* send, const int64_t* send_counts, const int64_t* send_offsets,
                                         void** arrived, int64_t* recv_counts);
int rankweave_group_route_rows(rankweave_group group, int type,
                               const void* send, int64_t rows, int64_t width, const int* destinations,
                               void** arrived, int64_t* recv_rows, rankweave_trail* trail);
int rankweave_group_route_back(rankweave_group group, rankweave_trail trail, int type,
                               const void* send, int64_t width, void* recv);

/* Has the group's later all_to_allv with a null plan, all_to_allv_discover and route_rows go by `plan`. */
int rankweave_group_bind(rankweave_group group, rankweave_plan plan);

/* The steps of an operation of your own. They run on the group's thread, inside a call of Rankweave's, and must not
 * block. A status other than RANKWEAVE_OK ends the operation with that status. */
typedef int (*rankweave_start_function)(void* state);
typedef int (*rankweave_test_function)(void* state, int* has_ended);
typedef void (*rankweave_cancel_function)(void* state);

/* `start` is called when the group starts, and then `test` until it sets `has_ended` or the context's timeout runs out.
 * `cancel` is called once if the operation is cancelled or times out. If it is null, cancelling waits for the end. */
int rankweave_group_custom(rankweave_group group, rankweave_start_function start, rankweave_test_function test,
                           rankweave_cancel_function cancel, void* state);

/* Checks and settles the recorded operations once. All ranks that they involve must call it, and a fault on one is the
 * same error on all. From then on the group runs any number of times on the same memory, each run being one
 * rankweave_group_start and one rankweave_group_wait. A run that fails or is cancelled is the last.
 *
 * It sets the `received` of each rankweave_group_recv_up_to. It refuses operations that make something new: a
 * connection, a remote, a trail or an `arrived` buffer. */
int rankweave_group_prepare(rankweave_group group);

/* Puts one run of a prepared group on a cudaStream_t or hipStream_t, which may be capturing, and returns at once. All ranks
 * of the group must make that run on a stream too. On the CPU `stream` must be null, and the call makes the whole run.
 *
 * If a peer does not come in time, the stream goes on, what was to be received is not specified, and the context is poisoned.
 * So call rankweave_group_wait before you trust a result. It waits for the enqueued runs, and needs no start before it.
 *
 * Launch a graph only in order with the group's other runs. It must have finished before the group is started, waited for or
 * destroyed. Destroy the graph first.
 *
 * It refuses a group with puts, gets, signals or custom operations. If MPI has to carry some of the data, as it does all host
 * memory, MPI must have been started with MPI_THREAD_MULTIPLE. Over NCCL, the first call waits for the peers to make theirs. */
int rankweave_group_enqueue(rankweave_group group, void* stream);

/* Starts the operations. They advance during rankweave_group_test, and during every call of this thread that waits. */
int rankweave_group_start(rankweave_group group);

/* Sets `has_ended` to 0 or 1. Once it has ended, the status is that of its first failure. */
int rankweave_group_test(rankweave_group group, int* has_ended);

/* Returns when all operations have ended. It starts a group that runs once, if need be. A prepared group must have been
 * started since its last wait, unless it has ever been enqueued. */
int rankweave_group_wait(rankweave_group group);

/* As rankweave_group_wait, for at most `seconds`. If they run out, it sets `has_ended` to 0, and the group goes on. */
int rankweave_group_wait_timeout(rankweave_group group, double seconds, int* has_ended);

/* Cancels what can be cancelled, and waits for the rest. Returns how the group has ended: RANKWEAVE_CANCELLED, or
 * RANKWEAVE_OK if it was too late. */
int rankweave_group_cancel(rankweave_group group);

/* Cancels the group, and frees it. */
int rankweave_group_destroy(rankweave_group group);

/* ---- Sizes in device memory ----
 *
 * These operations read their counts or expert numbers anew in each run, so their group must be prepared. All their pointers
 * are to device memory, and a row has `width` elements. They are collective, and follow the group's other operations in the
 * order in which they were recorded.
 *
 * If a count or a number is wrong, or a capacity is too small, the run moves nothing on any rank, and sets the received counts
 * to 0. The next rankweave_group_wait returns the same RANKWEAVE_INVALID on all ranks, and the group still works. */

/* An all_to_allv whose parts follow each other in order of rank. Capacities and counts are of rows. */
int rankweave_group_all_to_allv_counted(rankweave_group group, int type, int64_t width,
                                        const void* send, int64_t send_capacity, const int64_t* send_counts,
                                        void* recv, int64_t recv_capacity, int64_t* recv_counts);

/* Sends each token, a row, to the `choices` experts that `expert_ids` names for it. `id_type` is RANKWEAVE_I32 or
 * RANKWEAVE_I64, and -1 drops a choice. Expert e is on rank e / (experts / ranks).
 *
 * `rows` has room for `capacity`, and gets them by local expert, then by the rank that they come from, and then in the order
 * that they had there. `counts` gets the number for each local expert. */
int rankweave_group_dispatch(rankweave_group group, int experts, int choices, int type, int64_t width,
                             const void* tokens, int64_t token_count, int id_type, const void* expert_ids,
                             void* rows, int64_t capacity, int64_t* counts);

/* The way back, with the same `expert_ids`. `answers` has a row for each that the dispatch has brought, and `sums` gets one for
 * each token: its answers times their `weights`, added in the order of its choices. `type` is RANKWEAVE_F16, RANKWEAVE_BF16 or
 * RANKWEAVE_F32, whose weights and sums are computed as floats, or RANKWEAVE_F64, with weights of that type. */
int rankweave_group_combine(rankweave_group group, int experts, int choices, int type, int64_t width,
                            const void* answers, int64_t capacity, int id_type, const void* expert_ids,
                            const void* weights, void* sums, int64_t token_count);

/* ---- One-sided access ----
 *
 * Two ranks open a connection, and send each other buffers over it. A rank can then put to and get from the other's
 * buffer, which it knows as a "remote". Within a node the peer takes no part; otherwise it does its half during any call
 * that waits. A connection to MPI_PROC_NULL does nothing, and neither does its remote. */

/* The peer must record one to this rank, with the same tag. `transport` is a RANKWEAVE_TRANSPORT constant. */
int rankweave_group_connect(rankweave_group group, int peer, int tag, int transport, rankweave_connection* connection);
int rankweave_connection_destroy(rankweave_connection connection);

/* Registers a whole buffer from rankweave_alloc, and matches the peer's oldest rankweave_group_recv_memory on this
 * connection. After rankweave_free, the memory lasts until the peer has destroyed its remote. */
int rankweave_group_send_memory(rankweave_group group, rankweave_connection connection, void* buffer);
int rankweave_group_recv_memory(rankweave_group group, rankweave_connection connection, rankweave_remote* remote);
int rankweave_remote_size(rankweave_remote remote, int64_t* bytes);
int rankweave_remote_destroy(rankweave_remote remote);

/* Copy to and from the remote's elements from `offset` on. They end when the data has arrived. */
int rankweave_group_put(rankweave_group group, rankweave_remote remote, int64_t offset,
                        int type, const void* data, int64_t count);
int rankweave_group_get(rankweave_group group, rankweave_remote remote, int64_t offset,
                        int type, void* data, int64_t count);

/* A signal ends one wait of the peer's, now or later. Both are fences: they run after the operations that the group
 * has recorded on the connection before them, and before the later ones. */
int rankweave_group_signal(rankweave_group group, rankweave_connection connection);
int rankweave_group_wait_signal(rankweave_group group, rankweave_connection connection);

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
 * all five are of one type, except that for RANKWEAVE_F32, A and B may both be RANKWEAVE_F16 or both RANKWEAVE_BF16.
 * The part of C that is used may not overlap A or B. */
int rankweave_gemm(rankweave_context context, char op_a, char op_b, const void* alpha, const rankweave_matrix* a,
                   const rankweave_matrix* b, const void* beta, const rankweave_matrix* c);

/* As rankweave_gemm. `options` is null, or has a gemm step's keys for the method and the schedule:
 * "reproducible=true; transfer=stream; panel=1024". Unless `residual` is null, the product is checked against a random vector, and one that is wrong is
 * RANKWEAVE_VERIFICATION. */
int rankweave_gemm_with(rankweave_context context, char op_a, char op_b, const void* alpha, const rankweave_matrix* a,
                        const rankweave_matrix* b, const void* beta, const rankweave_matrix* c,
                        const char* options, double* residual);

/* Collective. A rank-k update of one `triangle` of C, 'L' or 'U', in about half a product's time. The other triangle is left alone.
 * syrk: C = alpha A A^T + beta C for the `op` 'N', and alpha A^T A + beta C for 'T'.
 * herk: the same with A^H and the op 'C'. Its factors are of the matrices' type too, with imaginary parts of 0.
 * They take memory for another C. The rest is as for rankweave_gemm_with, without half precision. */
int rankweave_syrk(rankweave_context context, char triangle, char op, const void* alpha, const rankweave_matrix* a,
                   const void* beta, const rankweave_matrix* c, const char* options);
int rankweave_herk(rankweave_context context, char triangle, char op, const void* alpha, const rankweave_matrix* a,
                   const void* beta, const rankweave_matrix* c, const char* options);

/* Collective. C = alpha A B + beta C for the `side` 'L', and alpha B A + beta C for 'R'. A is symmetric, or for hemm Hermitian, and
 * only its `triangle` is read. They take memory for another A. The rest is as for rankweave_syrk. */
int rankweave_symm(rankweave_context context, char side, char triangle, const void* alpha, const rankweave_matrix* a,
                   const rankweave_matrix* b, const void* beta, const rankweave_matrix* c, const char* options);
int rankweave_hemm(rankweave_context context, char side, char triangle, const void* alpha, const rankweave_matrix* a,
                   const rankweave_matrix* b, const void* beta, const rankweave_matrix* c, const char* options);

/* What this thread's latest product ran on: "int8, with 14 moduli", or "native, because" and a reason. It is empty if that
 * product failed, and valid until the next. */
const char* rankweave_gemm_report(void);
/* The moduli that the int8 engine used for that product, or 0 if it was native. */
int rankweave_gemm_moduli(int* moduli);

/* Collective. to = op(from), where op is 'N' or 'T'. The two are of one type, which may be any. They may differ in
 * blocks, grid, storage and memory, and may not overlap. */
int rankweave_redistribute(rankweave_context context, char op, const rankweave_matrix* from, const rankweave_matrix* to);

/* ---- Arrays of any number of dimensions. docs/arrays.md has the manual. ----
 *
 * A list has one entry for each axis, and axes count from 0. */

/* Where part `part` of `parts` starts along an axis of `length`, and its length, as numpy's array_split cuts. */
int rankweave_even_part(int64_t length, int parts, int part, int64_t* start, int64_t* count);

/* Collective. Makes an array of the ranks' pieces, which stay where they are and must outlive it. `grid[i]` ranks stand
 * along axis i, numbered as by MPI_Cart_create. A piece may have any lengths, also 0, but ranks with the same part of an
 * axis have the same length along it. Unless `ghosts` is null, `piece` has ghosts[i] more cells at both ends of axis i. */
int rankweave_array_create(rankweave_context context, int type, const rankweave_section* piece, const int* grid,
                           const int64_t* ghosts, rankweave_array* array);

/* Collective. The same for a block-cyclic matrix. */
int rankweave_array_of_matrix(rankweave_context context, const rankweave_matrix* matrix, rankweave_array* array);

/* `sizes` are those of the whole array, and `starts` say where this rank's piece starts in it. Either may be null. */
int rankweave_array_describe(rankweave_array array, int* type, int* dimensions, int64_t* sizes, int64_t* starts);

/* A group that has recorded the array goes on using its memory. */
int rankweave_array_destroy(rankweave_array array);

/* Collective. to = numpy's transpose(from, axes), or to = from if `axes` is null. The two are of one type, and may share
 * memory. Ghost cells are neither read nor written. */
int rankweave_redistribute_array(rankweave_context context, rankweave_array from, const int* axes, rankweave_array to);
int rankweave_group_redistribute_array(rankweave_group group, rankweave_array from, const int* axes, rankweave_array to);

/* Collective. Fills the ghost cells, edges and corners included. Beyond the ends of axis i they wrap around, or stay as
 * they are if periodic[i] is 0. */
int rankweave_exchange_halo(rankweave_context context, rankweave_array array, const int* periodic);
int rankweave_group_exchange_halo(rankweave_group group, rankweave_array array, const int* periodic);

/* Collective. As rankweave_gemm_with, for arrays of two dimensions. In each array the rows of all pieces must be
 * contiguous, or else the columns. */
int rankweave_gemm_arrays(rankweave_context context, char op_a, char op_b, const void* alpha, rankweave_array a,
                          rankweave_array b, const void* beta, rankweave_array c, const char* options, double* residual);

/* ---- Writing arrays to files ----
 *
 * Every rank begins a file, lists the same contents, and ends it. Only the end is collective, and it reads the arrays. If
 * a call in between is refused on one rank, the end fails on all. A scalar or an attribute has the value of rank 0. A
 * slice is numpy's, such as "3, :, 10:20". */

int rankweave_file_begin(rankweave_context context, const char* path, rankweave_file* file);

/* These list new datasets. An array is written without its ghost cells. */
int rankweave_file_with_array(rankweave_file file, const char* dataset, rankweave_array array);
int rankweave_file_with_zeros(rankweave_file file, const char* dataset, int type, int dimensions, const int64_t* shape);
int rankweave_file_with_real(rankweave_file file, const char* dataset, double value);
int rankweave_file_with_integer(rankweave_file file, const char* dataset, int64_t value);

/* dataset[slice] = array. Unless the dataset is compressed, it is overwritten in place. */
int rankweave_file_with_slice(rankweave_file file, const char* dataset, const char* slice, rankweave_array array);

/* These extend a dataset, which the first of them creates. `append` is numpy's concatenate along `axis`. `stack` adds an
 * entry to a time series, which has one more axis in front. */
int rankweave_file_append(rankweave_file file, const char* dataset, int axis, rankweave_array array);
int rankweave_file_stack(rankweave_file file, const char* dataset, rankweave_array array);
int rankweave_file_stack_real(rankweave_file file, const char* dataset, double value);
int rankweave_file_stack_integer(rankweave_file file, const char* dataset, int64_t value);

/* These say how the dataset that was listed last is stored, if it is new. `level` is from 0 to 9. */
int rankweave_file_chunks(rankweave_file file, int dimensions, const int64_t* shape);
int rankweave_file_gzip(rankweave_file file, int level);

/* These set or replace an attribute of a dataset or group, or of "/". A `count` of 1 makes a scalar. */
int rankweave_file_text_attribute(rankweave_file file, const char* object, const char* key, const char* value);
int rankweave_file_real_attribute(rankweave_file file, const char* object, const char* key, int64_t count, const double* values);
int rankweave_file_integer_attribute(rankweave_file file, const char* object, const char* key, int64_t count,
                                     const int64_t* values);

/* These end it, and destroy the handle also if they fail. `write` makes a new file, as rankweave_write does. `add` adds to
 * any HDF5 file or makes one, and after an error or a kill what the file held is still there. `discard` does nothing
 * else, and is not collective. */
int rankweave_file_write(rankweave_file file);
int rankweave_file_add(rankweave_file file);
int rankweave_file_discard(rankweave_file file);

/* ---- Reading arrays from files. All are collective, and `slice` may be null. ---- */

/* Unless it is null, `sizes` has room for RANKWEAVE_MAX_DIMENSIONS. */
int rankweave_dataset_dims(rankweave_context context, const char* path, const char* dataset, int* dimensions, int64_t* sizes);

/* array = dataset[slice]. Numbers are rounded to its type, but not from complex to real or from real to integer, and
 * must be within its range. */
int rankweave_read_array(rankweave_context context, const char* path, const char* dataset, const char* slice,
                         rankweave_array array);

/* The one element of dataset[slice]. */
int rankweave_read_real(rankweave_context context, const char* path, const char* dataset, const char* slice, double* value);
int rankweave_read_integer(rankweave_context context, const char* path, const char* dataset, const char* slice, int64_t* value);

/* The text lasts until this thread's next call of this. */
int rankweave_read_text_attribute(rankweave_context context, const char* path, const char* object, const char* key,
                                  const char** value);

/* `count` is set also if it is more than `capacity`, which is refused. */
int rankweave_read_real_attribute(rankweave_context context, const char* path, const char* object, const char* key,
                                  int64_t capacity, double* values, int64_t* count);
int rankweave_read_integer_attribute(rankweave_context context, const char* path, const char* object, const char* key,
                                     int64_t capacity, int64_t* values, int64_t* count);

/* ---- Files of matrices, and jobs. All are collective. A dataset means what h5py shows, whatever `storage` is. ---- */

int rankweave_dataset_shape(rankweave_context context, const char* path, const char* dataset, int64_t* rows, int64_t* cols);

int rankweave_read(rankweave_context context, const char* path, const char* dataset, const rankweave_matrix* matrix);

/* Writes a file of just these `count` datasets. When it is whole it replaces an earlier Rankweave output; any other
 * file of that name is refused. */
int rankweave_write(rankweave_context context, const char* path, int count, const char* const* datasets,
                    const rankweave_matrix* matrices);

/* Runs a job file on this context, whose options stand in place of the job's [runtime]. `output` may be null. */
int rankweave_run_job(rankweave_context context, const char* job, const char* output);

/* The same with the command's flags. `options` is null, or has values for --set: "step.1.alpha=2; step.1.verify=false".
 * `resume` and `force` are 0 or 1. */
int rankweave_run_job_with(rankweave_context context, const char* job, const char* output, const char* options,
                           int resume, int force);

#ifdef __cplusplus
}
#endif

#endif
