/* The loops in C that bench_python.py times beside Python's. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "rankweave.h"

static rankweave_context context;
static rankweave_group group;
static void *sent, *received;
static int64_t counts[1024];

static void check(int status) {
    if (status == RANKWEAVE_OK) return;
    fprintf(stderr, "%s\n", rankweave_error_message());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* An all_to_allv of so many doubles for each pair, between two buffers of the program's. If they are null, it is between two of the library's. */
void set_up(const char* options, void* send, void* recv, int64_t doubles) {
    int ranks;
    check(rankweave_init(MPI_COMM_WORLD, options, &context));
    check(rankweave_size(context, &ranks));
    for (int peer = 0; peer < ranks; peer++) counts[peer] = doubles;
    sent = send, received = recv;
    if (!send) check(rankweave_alloc(context, 8 * ranks * doubles, RANKWEAVE_DEVICE, &sent));
    if (!recv) check(rankweave_alloc(context, 8 * ranks * doubles, RANKWEAVE_DEVICE, &received));
    check(rankweave_group_create(context, &group));
    check(rankweave_group_all_to_allv(group, NULL, RANKWEAVE_F64, sent, counts, NULL, received, counts, NULL));
    check(rankweave_group_prepare(group));
}

void run_prepared(int times) {
    while (times--) {
        check(rankweave_group_start(group));
        check(rankweave_group_wait(group));
    }
}

void run_one_off(int times) {
    while (times--) check(rankweave_all_to_allv(context, NULL, RANKWEAVE_F64, sent, counts, NULL, received, counts, NULL));
}

void tear_down(void) {
    check(rankweave_group_destroy(group));
    check(rankweave_destroy(context));
}
