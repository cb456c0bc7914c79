/* The transfers and collectives that random_groups.c leaves out, and wrong arguments to those that misuse.c leaves out.
 * On three ranks or more: calls OPTIONS */

#include "groups.h"

enum { F64 = RANKWEAVE_F64, I32 = RANKWEAVE_I32, SUM = RANKWEAVE_SUM, STRIDED = RANKWEAVE_STRIDED };

static int64_t ones[MOST_RANKS] = {1, 1, 1, 1, 1, 1, 1, 1};

static void contexts(void) {
    rankweave_context part;
    rankweave_group of_part;
    int own, ranks, sum = rank, expected = 0;
    REFUSED(rankweave_split(context, ON_1(-1, 0), 0, &part), "rank 1: `color` is -1");
    REFUSED(rankweave_split(context, 0, 0, ON_1(NULL, &part)), "`part` is null");
    OK(rankweave_split(context, rank % 2, size - rank, &part));
    OK(rankweave_rank(part, &own));
    OK(rankweave_size(part, &ranks));
    HOLDS(ranks == (size + 1 - rank % 2) / 2 && own == ranks - 1 - rank / 2);
    /* It may use the buffers of the first context, which then cannot be freed. */
    int* buffer = holding(LIBRARY_DEVICE, &sum, sizeof sum);
    OK(rankweave_group_create(part, &of_part));
    OK(rankweave_group_all_reduce(of_part, SUM, I32, buffer, 1));
    REFUSED(rankweave_free(context, buffer), "a group");
    OK(rankweave_group_wait(of_part));
    OK(rankweave_group_destroy(of_part));
    copy(&sum, buffer, sizeof sum);
    for (int other = rank % 2; other < size; other += 2) expected += other;
    HOLDS(sum == expected);
    REFUSED(rankweave_free(part, buffer), "on this context");
    OK(rankweave_free(context, buffer));
    OK(rankweave_destroy(part));
    REFUSED(rankweave_barrier(part), "destroyed");
    REFUSED(rankweave_barrier((rankweave_context)&part), "destroyed");

    OK(rankweave_agree(context, RANKWEAVE_OK, "unused"));
    FAILS(rankweave_agree(context, rank ? RANKWEAVE_IO + rank - 1 : 0, "no disk"), RANKWEAVE_IO, "rank 1: no disk");
    FAILS(rankweave_agree(context, ON_1(-5, 0), "odd"), RANKWEAVE_INTERNAL, "rank 1: odd");
    REFUSED(rankweave_agree(context, ON_1(rankweave_rank(context, NULL), 0), NULL), "rank 1: rankweave_rank: `rank` is null");

    rankweave_counters before, after;
    static double line[2][1000];
    REFUSED(rankweave_read_counters(context, NULL), "`counters` is null");
    OK(rankweave_read_counters(context, &before));
    begin();
    OK(rankweave_group_send(group, right, 0, F64, line[0], 1000));
    OK(rankweave_group_recv(group, left, 0, F64, line[1], 1000));
    end();
    OK(rankweave_read_counters(context, &after));
    HOLDS(after.operations - before.operations == 2 && after.bytes_sent - before.bytes_sent == 8000);
    OK(rankweave_free_idle_memory(context));
    REFUSED(rankweave_free_idle_memory(NULL), "null");
}

/* A wrong argument on one rank is an error on all, and the context goes on working. */
static void collectives(void) {
    double x[4 * MOST_RANKS] = {0}, y[4 * MOST_RANKS] = {0};
    int64_t wrong[MOST_RANKS] = {-1}, count;
    rankweave_plan plan;
    OK(rankweave_plan_parse("{\"name\": \"pairwise\", \"collective\": \"alltoallv\", \"algorithm\": \"pairwise\"}", &plan));
    /* The first round sets up shortcuts, which the second takes. */
    for (int round = 0; round < 2; ++round) {
        REFUSED(rankweave_all_reduce(context, ON_1(9, SUM), F64, x, 1), "rank 1: 9 is no reduction");
        REFUSED(rankweave_all_reduce(context, SUM, ON_1(-1, F64), x, 1), "-1 is no type");
        REFUSED(rankweave_all_reduce(context, SUM, F64, ON_1(NULL, x), 1), "`data`: the pointer is null");
        REFUSED(rankweave_all_reduce(context, SUM, F64, (char*)x + ON_1(1, 0), 1), "aligned");
        REFUSED(rankweave_all_reduce(context, SUM, F64, x, ON_1(-1, 1)), "`count` is -1");
        REFUSED(rankweave_all_reduce(context, SUM, F64, x, ON_1(INT64_MAX, 1)), "overflow");
        REFUSED(rankweave_all_reduce(context, SUM, F64, x, ON_1(2, 1)), "disagree");
        REFUSED(rankweave_all_reduce(context, SUM, ON_1(RANKWEAVE_I64, F64), x, 1), "disagree");
        REFUSED(rankweave_all_reduce(context, RANKWEAVE_MAX, RANKWEAVE_C64, x, 1), "complex");
        REFUSED(ON_1(rankweave_barrier(context), rankweave_all_reduce(context, SUM, F64, x, 1)), "disagree");
        REFUSED(rankweave_reduce(context, ON_1(size, 0), SUM, F64, x, 1), "`root`");
        REFUSED(rankweave_broadcast(context, ON_1(MPI_PROC_NULL, 0), F64, x, 1), "`root`");
        REFUSED(rankweave_reduce_scatter(context, SUM, F64, x, ON_1(wrong, ones), y), "`counts` is -1");
        REFUSED(rankweave_all_gather(context, F64, x, 1, ON_1(x, y)), "overlap");
        REFUSED(rankweave_all_gather(context, F64, x, ON_1(INT64_MAX, 1), y), "overflow");
        REFUSED(rankweave_all_gatherv(context, F64, x, 1, y, ON_1(NULL, ones), NULL), "`recv_counts` is null");
        REFUSED(rankweave_all_gatherv(context, F64, x, ON_1(2, 1), y, ones, NULL), "expects");
        REFUSED(rankweave_run_plan(context, ON_1(NULL, plan), F64, x, size, y, size), "the plan is null");
        REFUSED(rankweave_run_plan(context, plan, F64, x, size, y, ON_1(1, size)), "too small");
        REFUSED(rankweave_discover(context, ones, ON_1(NULL, wrong)), "`recv_counts` is null");
        x[0] = rank;
        OK(rankweave_all_reduce(context, SUM, F64, x, 1));
        HOLDS(x[0] == size * (size - 1) / 2);
    }
    OK(rankweave_plan_recv_count(plan, size, 2 * size, &count));
    HOLDS(count == 2 * size);
    REFUSED(rankweave_plan_recv_count(plan, 0, 1, &count), "`ranks`");
    REFUSED(rankweave_plan_parse("{", &plan), "");

    /* A group refuses them at once, and records nothing. */
    begin();
    REFUSED(rankweave_group_barrier(NULL), "null");
    REFUSED(rankweave_group_reduce(group, -7, SUM, F64, x, 1), "`root`");
    REFUSED(rankweave_group_reduce_scatter(group, SUM, F64, x, ones, x), "overlap");
    REFUSED(rankweave_group_all_gather(group, F64, NULL, 1, y), "`send`");
    REFUSED(rankweave_group_all_gatherv(group, F64, x, 1, y, ones, wrong), "`recv_offsets` is -1");
    REFUSED(rankweave_group_run_plan(group, plan, F64, x, -1, y, 1), "`send_count`");
    REFUSED(rankweave_group_bind(group, NULL), "the plan is null");
    end();
    OK(rankweave_plan_destroy(plan));
}

static void sections(void) {
    double grid[MOST_RANKS][4] = {{0}};
    const rankweave_section column = {.data = grid, .dimensions = 1, .shape = {size}, .strides = {sizeof *grid}};
    rankweave_section odd, next = column;
    begin();
#define ODD(change, count, words) odd = column, change, REFUSED(rankweave_group_recv(group, left, 0, F64 + STRIDED, &odd, count), words)
    ODD(odd.dimensions = 16, size, "0 to 15 dimensions");
    ODD(odd.shape[0] = -1, size, "`shape` is -1");
    ODD(odd.strides[0] = 4, size, "strides are in bytes");
    ODD(odd.strides[0] = 0, size, "a stride of 0");
    ODD(odd.strides[0] = 12, size, "aligned");
    ODD(odd.strides[0] = INT64_MIN, size, "overflow");
    ODD(odd.data = NULL, size, "null");
    ODD(odd.shape[0] = 2, 3, "has 2 elements, but the call takes 3");
    REFUSED(rankweave_group_send(group, right, 0, F64 + STRIDED, NULL, 1), "`data` is null");
    REFUSED(rankweave_group_send(group, right, 0, STRIDED, &column, size), "0 is no type");
    REFUSED(rankweave_group_send(group, MPI_PROC_NULL, -1, F64, grid, 1), "`tag`");
    OK(rankweave_group_send(group, MPI_PROC_NULL, 0, F64, NULL, 5));
    odd = column;
    odd.data = grid[size - 1];
    odd.strides[0] = -odd.strides[0];
    REFUSED(rankweave_group_broadcast(group, 0, F64 + STRIDED, &odd, size), "cannot take in a group");
    odd = column;

    /* Two columns of one array do not overlap, but the rest of a column does. */
    odd.data = grid[1];
    REFUSED(rankweave_group_all_to_allv(group, NULL, F64 + STRIDED, &column, ones, NULL, &odd, ones, NULL), "overlap");
    next.data = &grid[0][1];
    for (int peer = 0; peer < size; ++peer) grid[peer][0] = 10 * rank + peer;
    OK(rankweave_group_all_to_allv(group, NULL, F64 + STRIDED, &column, ones, NULL, &next, ones, NULL));
    end();
    for (int peer = 0; peer < size; ++peer) HOLDS(grid[peer][1] == 10 * peer + rank);
    next.shape[0] = ON_1(1, size);
    REFUSED(rankweave_all_to_allv(context, NULL, F64 + STRIDED, &column, ones, NULL, &next, ones, NULL), "`recv` has 1 elements");
}

/* Rank 0 sends nothing and gets nothing. */
static int64_t count_between(int from, int to) { return from * to % 4; }

static void discovery(int memory, int is_grouped) {
    int32_t values[4 * MOST_RANKS] = {0};
    int64_t counts[MOST_RANKS], coming[MOST_RANKS], len = 0;
    void* arrived;
    rankweave_plan plan;
    for (int to = 0; to < size; ++to) {
        counts[to] = count_between(rank, to);
        for (int i = 0; i < counts[to]; ++i) values[len++] = 100 * rank + 10 * to + i;
    }
    void* send = holding(memory, values, sizeof values);
    OK(rankweave_discover(context, counts, coming));
    for (int from = 0; from < size; ++from) HOLDS(coming[from] == count_between(from, rank));
    memset(coming, -1, sizeof coming);
    if (is_grouped) {
        OK(rankweave_plan_parse("{\"name\": \"bruck\", \"collective\": \"alltoallv\", \"algorithm\": \"bruck\"}", &plan));
        begin();
        OK(rankweave_group_bind(group, plan));
        OK(rankweave_plan_destroy(plan));
        REFUSED(rankweave_group_all_to_allv_discover(group, I32, send, counts, NULL, &arrived, NULL), "`recv_counts` is null");
        OK(rankweave_group_all_to_allv_discover(group, I32, send, counts, NULL, &arrived, coming));
        end();
    } else {
        REFUSED(rankweave_all_to_allv_discover(context, I32, send, counts, NULL, ON_1(NULL, &arrived), coming), "`arrived` is null");
        OK(rankweave_all_to_allv_discover(context, I32, send, counts, NULL, &arrived, coming));
    }
    len = 0;
    for (int from = 0; from < size; ++from) {
        HOLDS(coming[from] == count_between(from, rank));
        copy(values, (int32_t*)arrived + len, (size_t)coming[from] * sizeof *values);
        for (int i = 0; i < coming[from]; ++i, ++len) HOLDS(values[i] == 100 * from + 10 * rank + i);
    }
    OK(rankweave_free(context, arrived));
    release(memory, send);
}

/* The last rank routes no row, and rank 0 gets none. */
static int rows_of(int from) { return from == size - 1 ? 0 : 5 + 3 * from; }
static int destination(int from, int row) { return 1 + (int)(mix((uint64_t)(100 * from + row)) % (uint64_t)(size - 1)); }

static void routing(int memory, int is_grouped) {
    enum { MOST = 30 * MOST_RANKS };
    /* A row is two of three numbers, and an answer is one. */
    int32_t table[MOST][3] = {{0}}, came[MOST][2];
    double answers[MOST] = {0};
    int destinations[MOST] = {0}, wrong[MOST] = {size}, rows = rows_of(rank), len = 0;
    int64_t coming[MOST_RANKS];
    void* arrived;
    rankweave_trail trail;
    for (int row = 0; row < rows; ++row) table[row][0] = rank, table[row][1] = row, destinations[row] = destination(rank, row);
    rankweave_section send = {.data = holding(memory, table, sizeof table), .dimensions = 2, .shape = {rows, 2}, .strides = {12, 4}};
    if (is_grouped) {
        begin();
        REFUSED(rankweave_group_route_rows(group, I32, table, 1, -2, destinations, &arrived, coming, NULL), "`width`");
        OK(rankweave_group_route_rows(group, I32 + STRIDED, &send, rows, 2, destinations, &arrived, coming, &trail));
        end();
    } else {
        REFUSED(rankweave_route_rows(context, I32, table, rows, 3, ON_1(wrong, destinations), &arrived, coming, NULL), "`destinations`");
        REFUSED(rankweave_route_rows(context, I32, table, rows, ON_1(2, 3), destinations, &arrived, coming, NULL), "disagree");
        OK(rankweave_route_rows(context, I32 + STRIDED, &send, rows, 2, destinations, &arrived, coming, &trail));
    }
    for (int from = 0; from < size; ++from) {
        int seen = 0;
        copy(came, (int32_t*)arrived + 2 * len, (size_t)coming[from] * sizeof *came);
        for (int row = 0; row < rows_of(from); ++row) {
            if (destination(from, row) != rank) continue;
            HOLDS(came[seen][0] == from && came[seen][1] == row);
            answers[len++] = 1000 * rank + 100 * from + row, ++seen;
        }
        HOLDS(coming[from] == seen);
    }
    void *replies = holding(memory, answers, sizeof answers), *returned = allocate(memory, sizeof answers);
    if (is_grouped) {
        begin();
        REFUSED(rankweave_group_route_back(group, NULL, F64, replies, 1, returned), "the trail is null");
        OK(rankweave_group_route_back(group, trail, F64, replies, 1, returned));
        OK(rankweave_trail_destroy(trail));
        end();
    } else {
        REFUSED(rankweave_route_back(context, trail, F64, replies, 1, ON_1(NULL, returned)), "`recv`");
        OK(rankweave_route_back(context, trail, F64, replies, 1, returned));
        OK(rankweave_trail_destroy(trail));
    }
    REFUSED(rankweave_trail_destroy(trail), "destroyed");
    copy(answers, returned, sizeof answers);
    for (int row = 0; row < rows; ++row) HOLDS(answers[row] == 1000 * destination(rank, row) + 100 * rank + row);
    OK(rankweave_free(context, arrived));
    release(memory, send.data), release(memory, replies), release(memory, returned);
}

/* Each rank puts the corners of a cube into its right neighbour's buffer, and gets that one's last number. */
static void one_sided(int memory, int window_memory, int transport) {
    rankweave_connection to_left, to_right, nowhere;
    rankweave_remote theirs, nothing;
    double cube[3][3][3], values[10] = {[9] = rank + 0.5};
    int64_t bytes;
    for (int at = 0; at < 27; ++at) cube[at / 9][at / 3 % 3][at % 3] = 100 * rank + at;
    double *window = holding(window_memory, values, sizeof values), *got = allocate(memory, sizeof *got);
    rankweave_section corners = {.data = holding(memory, cube, sizeof cube), .dimensions = 3, .shape = {2, 2, 2}, .strides = {144, 48, 16}};

    begin();
    REFUSED(rankweave_group_connect(group, right, 0, 17, &to_right), "17 is no transport");
    REFUSED(rankweave_group_connect(group, size, 0, transport, &to_right), "`peer`");
    REFUSED(rankweave_group_connect(group, right, 0, transport, NULL), "`connection` is null");
    OK(rankweave_group_connect(group, right, 0, transport, &to_right));
    OK(rankweave_group_connect(group, left, 0, transport, &to_left));
    OK(rankweave_group_connect(group, MPI_PROC_NULL, 0, transport, &nowhere));
    REFUSED(rankweave_group_signal(group, to_right), "the connection is null");
    end();
    REFUSED(rankweave_destroy(context), "connections");

    begin();
    REFUSED(rankweave_group_send_memory(group, to_left, values), "not from rankweave_alloc");
    REFUSED(rankweave_group_recv_memory(group, to_right, NULL), "`remote` is null");
    OK(rankweave_group_send_memory(group, to_left, window));
    OK(rankweave_group_recv_memory(group, to_right, &theirs));
    OK(rankweave_group_send_memory(group, nowhere, window));
    OK(rankweave_group_recv_memory(group, nowhere, &nothing));
    end();
    REFUSED(rankweave_remote_size(theirs, NULL), "`bytes` is null");
    OK(rankweave_remote_size(theirs, &bytes));
    HOLDS(bytes == sizeof values);

    begin();
    REFUSED(rankweave_group_put(group, theirs, 3, F64 + STRIDED, &corners, 8), "3..11 are outside a remote of 10");
    REFUSED(rankweave_group_put(group, theirs, INT64_MAX, F64, cube, INT64_MAX), "outside");
    REFUSED(rankweave_group_get(group, theirs, -1, F64, got, 1), "`offset`");
    REFUSED(rankweave_group_get(group, (rankweave_remote)to_right, 0, F64, got, 1), "the remote is null");
    REFUSED(rankweave_group_wait_signal(group, NULL), "the connection is null");
    OK(rankweave_group_put(group, theirs, 1, F64 + STRIDED, &corners, 8));
    OK(rankweave_group_get(group, theirs, 9, F64, got, 1));
    OK(rankweave_group_signal(group, to_right));
    OK(rankweave_group_wait_signal(group, to_left));
    OK(rankweave_group_get(group, nothing, 9, F64, got, 1));
    OK(rankweave_group_signal(group, nowhere));
    OK(rankweave_group_wait_signal(group, nowhere));
    end();
    copy(values, window, sizeof values);
    HOLDS(values[0] == 0 && values[9] == rank + 0.5);
    for (int at = 0; at < 8; ++at) HOLDS(values[1 + at] == 100 * left + 18 * (at / 4) + 6 * (at / 2 % 2) + 2 * (at % 2));
    copy(values, got, sizeof *got);
    HOLDS(values[0] == right + 0.5);

    /* A buffer that has been freed lasts for as long as its remote. */
    release(window_memory, window);
    OK(rankweave_barrier(context));
    begin();
    OK(rankweave_group_get(group, theirs, 1, F64, values, 1));
    end();
    HOLDS(values[0] == 100 * rank);
    OK(rankweave_barrier(context));

    OK(rankweave_remote_destroy(theirs));
    OK(rankweave_remote_destroy(nothing));
    OK(rankweave_connection_destroy(to_left));
    OK(rankweave_connection_destroy(to_right));
    OK(rankweave_connection_destroy(nowhere));
    REFUSED(rankweave_remote_destroy(theirs), "destroyed");
    REFUSED(rankweave_connection_destroy(to_left), "destroyed");
    release(memory, got), release(memory, corners.data);
}

int main(int argc, char** argv) {
    HOLDS(argc == 2);
    start(&argc, &argv);
    HOLDS(size >= 3);
    find_neighbours();
    contexts();
    collectives();
    sections();
    for (int memory = 0; memory < MEMORY_KINDS; ++memory) {
        snprintf(situation, sizeof situation, "memory %d", memory);
        for (int way = 0; way < 2; ++way) {
            discovery(memory, way);
            routing(memory, way);
            one_sided(memory, way ? LIBRARY_DEVICE : LIBRARY_HOST, memory == OWN_HOST ? RANKWEAVE_TRANSPORT_MPI : RANKWEAVE_TRANSPORT_AUTO);
        }
    }
    return finish();
}
