/* An all_reduce of one double in host memory. */

#include <limits.h>
#include <stdlib.h>

#include "bench.h"

typedef struct {
    rankweave_context context;
    rankweave_group group;
    double* value;
    int64_t steps, wrong;
} Sum;

/* Each rank adds a whole number that changes at every step, so the sum is exact. */
static void contribute(Sum* sum) { *sum->value = (double)(++sum->steps + rank); }

static void check(Sum* sum) { sum->wrong += *sum->value != (double)(sum->steps * ranks + ranks * (ranks - 1) / 2); }

static void reset(void* sum) { ((Sum*)sum)->wrong = 0; }

static int64_t verify(void* sum) { return ((Sum*)sum)->wrong; }

static void one_off(void* state) {
    Sum* sum = state;
    contribute(sum);
    CHECK(rankweave_all_reduce(sum->context, RANKWEAVE_SUM, RANKWEAVE_F64, sum->value, 1));
    check(sum);
}

static void prepared(void* state) {
    Sum* sum = state;
    contribute(sum);
    CHECK(rankweave_group_start(sum->group));
    CHECK(rankweave_group_wait(sum->group));
    check(sum);
}

static void by_mpi(void* state) {
    Sum* sum = state;
    contribute(sum);
    MPI_Allreduce(MPI_IN_PLACE, sum->value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    check(sum);
}

void cpu_all_reduce_cases(rankweave_context context) {
    const char* name = "cpu/all_reduce/8B";
    if (!is_selected(name, 2, INT_MAX)) return;
    void* in_library;
    CHECK(rankweave_alloc(context, sizeof(double), RANKWEAVE_HOST, &in_library));
    Sum own = {.context = context, .value = allocate(sizeof(double))}, library = {.context = context, .value = in_library};
    CHECK(rankweave_group_create(context, &own.group));
    CHECK(rankweave_group_all_reduce(own.group, RANKWEAVE_SUM, RANKWEAVE_F64, own.value, 1));
    CHECK(rankweave_group_prepare(own.group));

    enum { OWN, LIBRARY, PREPARED, BY_MPI };
    Method methods[] = {
        [OWN] = {"own, one-off", &own, reset, one_off, NULL, verify, 0, 0},
        [LIBRARY] = {"library, one-off", &library, reset, one_off, NULL, verify, 0, 0},
        [PREPARED] = {"own, prepared", &own, reset, prepared, NULL, verify, 0, 0},
        [BY_MPI] = {"MPI_Allreduce", &own, reset, by_mpi, NULL, verify, 0, 0},
    };
    time_methods(name, methods, COUNT(methods));
    for (int i = 0; i < BY_MPI; i++) report(name, &methods[i], &methods[BY_MPI], 1, 0.7);

    CHECK(rankweave_group_destroy(own.group));
    CHECK(rankweave_free(context, in_library));
    free(own.value);
}
