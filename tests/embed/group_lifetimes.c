/* A group in C from its creation to its end: custom operations, waiting, cancelling, and running it again.
 * On three ranks or more: group_lifetimes OPTIONS */

#include <math.h>
#include <pthread.h>

#include "groups.h"

enum { I32 = RANKWEAVE_I32 };

typedef struct {
    int starts, tests, cancels, tests_needed, start_status, test_status;
} Task;

static int start_task(void* state) {
    Task* task = state;
    ++task->starts;
    REFUSED(rankweave_group_destroy(group), "a custom operation");
    return task->start_status;
}

static int test_task(void* state, int* has_ended) {
    Task* task = state;
    *has_ended = ++task->tests == task->tests_needed;
    return task->test_status;
}

static void cancel_task(void* state) { ++((Task*)state)->cancels; }

static void custom_operations(void) {
    Task sound = {.tests_needed = 5}, endless = {0}, unfit = {.start_status = RANKWEAVE_IO}, broken = {.test_status = 77};
    begin();
    REFUSED(rankweave_group_custom(group, NULL, test_task, NULL, &sound), "`start` is null");
    REFUSED(rankweave_group_custom(group, start_task, NULL, NULL, &sound), "`test` is null");
    OK(rankweave_group_custom(group, start_task, test_task, NULL, &sound));
    HOLDS(sound.starts == 0);
    end();
    HOLDS(sound.starts == 1 && sound.tests == 5);

    begin();
    OK(rankweave_group_custom(group, start_task, test_task, cancel_task, &unfit));
    FAILS(rankweave_group_wait(group), RANKWEAVE_IO, "`start` of a custom operation returned 7");
    OK(rankweave_group_destroy(group));
    begin();
    OK(rankweave_group_custom(group, start_task, test_task, cancel_task, &broken));
    FAILS(rankweave_group_wait(group), RANKWEAVE_INTERNAL, "`test` of a custom operation returned 77");
    OK(rankweave_group_destroy(group));
    HOLDS(unfit.tests == 0 && broken.tests == 1);

    begin();
    OK(rankweave_group_custom(group, start_task, test_task, cancel_task, &endless));
    OK(rankweave_group_start(group));
    FAILS(rankweave_group_cancel(group), RANKWEAVE_CANCELLED, "cancelled");
    OK(rankweave_group_destroy(group));
    HOLDS(endless.cancels == 1);
}

static void* use_from_another_thread(void* unused) {
    REFUSED(rankweave_group_wait(group), "another thread's");
    return unused;
}

static void group_lives(void) {
    int has_ended = 1, mine[2] = {rank, rank}, theirs[2] = {-1, -1};
    pthread_t thread;
    begin();
    OK(rankweave_group_recv(group, left, 1, I32, theirs, 1));
    HOLDS(!pthread_create(&thread, NULL, use_from_another_thread, NULL) && !pthread_join(thread, NULL));
    REFUSED(rankweave_group_wait_timeout(group, -1, &has_ended), "`seconds`");
    REFUSED(rankweave_group_wait_timeout(group, NAN, &has_ended), "`seconds`");
    REFUSED(rankweave_group_wait_timeout(group, 1, NULL), "`has_ended` is null");
    OK(rankweave_group_wait_timeout(group, 0.01, &has_ended));
    HOLDS(!has_ended);
    FAILS(rankweave_group_cancel(group), RANKWEAVE_CANCELLED, "");
    FAILS(rankweave_group_wait(group), RANKWEAVE_CANCELLED, "");
    OK(rankweave_group_destroy(group));
    REFUSED(rankweave_group_cancel(group), "destroyed");
    OK(rankweave_barrier(context));

    begin();
    OK(rankweave_group_send(group, right, 1, I32, mine, 1));
    FAILS(rankweave_group_cancel(group), RANKWEAVE_CANCELLED, "before it ran");
    REFUSED(rankweave_group_start(group), "rankweave_group_prepare");
    OK(rankweave_group_destroy(group));

    /* A group runs once. */
    begin();
    OK(rankweave_group_send(group, right, 1, I32, mine, 1));
    OK(rankweave_group_recv(group, left, 1, I32, theirs, 1));
    OK(rankweave_group_wait_timeout(group, INFINITY, &has_ended));
    HOLDS(has_ended && theirs[0] == left);
    theirs[0] = -1;
    REFUSED(rankweave_group_start(group), "rankweave_group_prepare");
    OK(rankweave_group_cancel(group));
    end();
    HOLDS(theirs[0] == -1);

    /* A plain receive must be exactly as long. */
    begin();
    OK(rankweave_group_send(group, right, 1, I32, mine, 1));
    OK(rankweave_group_recv(group, left, 1, I32, theirs, 2));
    REFUSED(rankweave_group_wait(group), "2 elements");
    OK(rankweave_group_destroy(group));
}

static void prepared_lives(void) {
    int has_ended = 1, mine = 0, theirs[2] = {-1, -1};
    int64_t received = -1;
    Task task = {.tests_needed = 1};
    begin();
    REFUSED(rankweave_group_recv_up_to(group, left, 1, I32, theirs, 2, NULL), "`received` is null");
    OK(rankweave_group_send(group, right, 1, I32, &mine, 1));
    OK(rankweave_group_recv_up_to(group, left, 1, I32, theirs, 2, &received));
    OK(rankweave_group_custom(group, start_task, test_task, NULL, &task));
    OK(rankweave_group_prepare(group));
    HOLDS(received == 1 && task.starts == 0);
    REFUSED(rankweave_group_prepare(group), "already");
    REFUSED(rankweave_group_barrier(group), "no more operations");
    for (int run = 0; run < 3; ++run) {
        REFUSED(rankweave_group_wait(group), "call rankweave_group_start");
        mine = 10 * rank + run, task.tests = 0;
        OK(rankweave_group_start(group));
        OK(rankweave_group_wait(group));
        HOLDS(theirs[0] == 10 * left + run && theirs[1] == -1 && task.starts == run + 1);
    }
    if (rank == 1) {
        task.tests = 0;
        OK(rankweave_group_start(group));
        REFUSED(rankweave_group_start(group), "has not ended");
        OK(rankweave_group_wait_timeout(group, 0.01, &has_ended));
        HOLDS(!has_ended);
        FAILS(rankweave_group_cancel(group), RANKWEAVE_CANCELLED, "cancelled");
        FAILS(rankweave_group_start(group), RANKWEAVE_CANCELLED, "cancelled");
    }
    OK(rankweave_barrier(context));
    OK(rankweave_group_destroy(group));

    begin();
    OK(rankweave_group_send(group, right, 1, I32, &mine, 1));
    OK(rankweave_group_recv(group, left, 1, I32, theirs, ON_1(2, 1)));
    REFUSED(rankweave_group_prepare(group), "2 elements");
    REFUSED(rankweave_group_wait(group), "2 elements");
    OK(rankweave_group_destroy(group));
}

int main(int argc, char** argv) {
    HOLDS(argc == 2);
    start(&argc, &argv);
    HOLDS(size >= 3);
    find_neighbours();
    custom_operations();
    group_lives();
    prepared_lives();
    return finish();
}
