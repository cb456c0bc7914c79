/* Enqueuing, and sizes in device memory, in a program that has started MPI without threads: streams OPTIONS
 *
 * random_groups.c enqueues all the other operations. */

#include "check.h"

#define VALUES(type, ...) holding(OWN_DEVICE, (type[]){__VA_ARGS__}, sizeof (type[]){__VA_ARGS__})
#define IS(data, type, ...) equals(data, (type[]){__VA_ARGS__}, sizeof (type[]){__VA_ARGS__})

/* Whether enqueuing needs no progress thread. */
static int needs_no_thread;

static int equals(const void* data, const void* expected, size_t bytes) {
    char found[100];
    copy(found, data, bytes);
    return memcmp(found, expected, bytes) == 0;
}

/* Returns the status of the wait. */
static int run(rankweave_group group) {
    if (needs_no_thread) {
        OK(rankweave_group_enqueue(group, NULL));
    } else {
        FAILS(rankweave_group_enqueue(group, NULL), RANKWEAVE_UNAVAILABLE, "MPI_THREAD_MULTIPLE");
        OK(rankweave_group_start(group));
    }
    return rankweave_group_wait(group);
}

static void counts(void) {
    rankweave_group group;
    int32_t *send = VALUES(int32_t, 10 * rank, 10 * rank + 1, 10 * rank + 2), *recv = VALUES(int32_t, -1, -1, -1, -1);
    int64_t *sent = VALUES(int64_t, 1, 2), *due = VALUES(int64_t, 9, 9);
    OK(rankweave_group_create(context, &group));
    REFUSED(rankweave_group_all_to_allv_counted(group, RANKWEAVE_I32, 1, send, -3, sent, recv, 4, due), "send_capacity");
    REFUSED(rankweave_group_all_to_allv_counted(group, RANKWEAVE_I32, 1, send, 3, NULL, recv, 4, due), "send_counts");
    OK(rankweave_group_all_to_allv_counted(group, RANKWEAVE_I32, 1, send, 3, sent, recv, 4, due));
    REFUSED(rankweave_group_enqueue(group, NULL), "prepare");
    OK(rankweave_group_prepare(group));
    OK(run(group));
    HOLDS(rank == 0 ? IS(recv, int32_t, 0, 10, -1, -1) && IS(due, int64_t, 1, 1) : IS(recv, int32_t, 1, 2, 11, 12) && IS(due, int64_t, 2, 2));
    copy(sent, (int64_t[]){0, 3}, 2 * sizeof *sent);
    REFUSED(run(group), "rank 1 is to receive 6 rows");
    HOLDS(IS(due, int64_t, 0, 0));
    copy(sent, (int64_t[]){2, 0}, 2 * sizeof *sent);
    OK(run(group));
    HOLDS(rank == 1 || IS(recv, int32_t, 0, 1, 10, 11));
    OK(rankweave_group_destroy(group));
}

/* Two tokens of one number on each rank, and an expert on each that changes nothing. */
static void experts(void) {
    rankweave_group dispatch, combine;
    float *tokens = VALUES(float, 1 + 2 * rank, 2 + 2 * rank), *rows = VALUES(float, 0, 0, 0, 0, 0), *sums = VALUES(float, 0, 0);
    float* weights = VALUES(float, 1, 10, 100, 1000);
    int64_t *ids = VALUES(int64_t, 1, 0, -1, 1), *count = VALUES(int64_t, 0);
    OK(rankweave_group_create(context, &dispatch));
    OK(rankweave_group_create(context, &combine));
    REFUSED(rankweave_group_dispatch(dispatch, 2, 2, RANKWEAVE_F32, 1, tokens, 2, RANKWEAVE_U8, ids, rows, 5, count), "expert numbers");
    OK(rankweave_group_dispatch(dispatch, 2, 2, RANKWEAVE_F32, 1, tokens, 2, RANKWEAVE_I64, ids, rows, 5, count));
    REFUSED(rankweave_group_combine(combine, 2, 2, RANKWEAVE_I32, 1, rows, 5, RANKWEAVE_I64, ids, weights, sums, 2), "floating-point");
    OK(rankweave_group_combine(combine, 2, 2, RANKWEAVE_F32, 1, rows, 5, RANKWEAVE_I64, ids, weights, sums, 2));
    OK(rankweave_group_prepare(dispatch));
    OK(rankweave_group_prepare(combine));
    OK(run(dispatch));
    HOLDS(rank == 0 ? IS(rows, float, 1, 3, 0, 0, 0) && IS(count, int64_t, 2) : IS(rows, float, 1, 2, 3, 4, 0) && IS(count, int64_t, 4));
    OK(run(combine));
    HOLDS(IS(sums, float, 11 * (1 + 2 * rank), 1000 * (2 + 2 * rank)));
    OK(rankweave_group_destroy(dispatch));
    OK(rankweave_group_destroy(combine));
}

static void destinations(void) {
    int16_t *rows = VALUES(int16_t, 10 * rank, 10 * rank + 1, 10 * rank + 2), *back = VALUES(int16_t, 0, 0, 0);
    void* arrived;
    int64_t from[2];
    rankweave_trail trail;
    OK(rankweave_route_rows(context, RANKWEAVE_I16, rows, 3, 1, VALUES(int, 1, 0, 1), &arrived, from, &trail));
    HOLDS(from[0] == 1 + rank && (rank == 0 ? IS(arrived, int16_t, 1, 11) : IS(arrived, int16_t, 0, 2, 10, 12)));
    OK(rankweave_route_back(context, trail, RANKWEAVE_I16, arrived, 1, back));
    HOLDS(IS(back, int16_t, 10 * rank, 10 * rank + 1, 10 * rank + 2));
    OK(rankweave_trail_destroy(trail));
    REFUSED(rankweave_route_rows(context, RANKWEAVE_I16, rows, 3, 1, VALUES(int, 1, 2 * rank, 1), &arrived, from, NULL), "2");
}

static int do_nothing(void* state) { return (void)state, RANKWEAVE_OK; }
static int say_ended(void* state, int* has_ended) { return (void)state, *has_ended = 1, RANKWEAVE_OK; }

static void operations_of_the_host(void) {
    rankweave_group group;
    OK(rankweave_group_create(context, &group));
    OK(rankweave_group_barrier(group));
    if (rank == 1) OK(rankweave_group_custom(group, do_nothing, say_ended, NULL, NULL));
    OK(rankweave_group_prepare(group));
    REFUSED(rankweave_group_enqueue(group, NULL), "custom operation");
    OK(rankweave_group_destroy(group));
}

int main(int argc, char** argv) {
    HOLDS(argc == 2);
    start(&argc, &argv);
    HOLDS(size == 2);
    needs_no_thread = strstr(argv[1], "backend=cpu") || strstr(argv[1], "transport=ipc");
    counts();
    experts();
    destinations();
    operations_of_the_host();
    return finish();
}
