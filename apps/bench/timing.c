/* Times methods against each other. */

#include <stdlib.h>

#include "bench.h"

/* A batch has as many steps as fill this time, so that the clock and the barrier count for little. */
#define BATCH_SECONDS 5e-3
/* A case gets as many rounds as fit this time, within the two limits. */
#define CASE_SECONDS 1.0
#define FEWEST_ROUNDS 3
#define MOST_ROUNDS 41

/* Runs and verifies one batch. Returns the time of the slowest rank. */
static double time_batch(const char* name, const Method* method, int steps) {
    method->reset(method->state);
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int i = 0; i < steps; i++) method->step(method->state);
    if (method->finish) method->finish(method->state);
    double seconds = MPI_Wtime() - start;
    /* This also keeps a rank's verifying from taking a shared GPU while another is still being timed. */
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    const long long wrong = method->verify(method->state);
    if (wrong) die("%s, %s: %lld results are wrong", name, method->name, wrong);
    return seconds;
}

/* Warms a method up, and finds the steps for its batches. */
static int count_steps(const char* name, const Method* method) {
    const int most = settings.is_tiny ? 3 : 1 << 20;
    const int limit = method->most_steps > 0 && method->most_steps < most ? method->most_steps : most;
    int steps = limit < 2 ? limit : 2;
    time_batch(name, method, steps);
    /* A second try tells a batch that is long enough from one that was disturbed. */
    while (steps < limit && (time_batch(name, method, steps) < BATCH_SECONDS || time_batch(name, method, steps) < BATCH_SECONDS)) {
        steps = 2 * steps < limit ? 2 * steps : limit;
    }
    return steps;
}

static int ascending(const void* a, const void* b) {
    const double x = *(const double*)a, y = *(const double*)b;
    return (x > y) - (x < y);
}

void time_methods(const char* name, Method* methods, int count) {
    struct {
        int steps;
        double seconds[MOST_ROUNDS];
    }* runs = allocate(count * sizeof *runs);
    for (int i = 0; i < count; i++) runs[i].steps = count_steps(name, &methods[i]);

    const double start = MPI_Wtime();
    int rounds = 0;
    for (int is_done = false; !is_done;) {
        /* Each round starts with another method, so that none always follows the same one. */
        for (int turn = 0; turn < count; turn++) {
            const int i = (turn + rounds) % count;
            runs[i].seconds[rounds] = time_batch(name, &methods[i], runs[i].steps) / runs[i].steps;
        }
        rounds++;
        const bool is_late = settings.is_tiny || MPI_Wtime() - start > CASE_SECONDS;
        is_done = rounds == MOST_ROUNDS || (is_late && rounds >= FEWEST_ROUNDS && rounds % 2 == 1);
        MPI_Bcast(&is_done, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    for (int i = 0; i < count; i++) {
        qsort(runs[i].seconds, rounds, sizeof(double), ascending);
        methods[i].seconds = runs[i].seconds[rounds / 2];
    }
    free(runs);
}
