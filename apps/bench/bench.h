/* What the files of the benchmark share. docs/performance.md describes its method. */

#ifndef BENCH_H
#define BENCH_H

#include <rankweave.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* ---- settings.c: the command line ---- */

typedef struct {
    bool is_json;
    bool is_tiny;        /* Small sizes and few repeats, to test the program. */
    const char* options; /* For rankweave_init. */
    char** patterns;     /* A case runs if its name contains one of these, or if there are none. */
    int pattern_count;
} Settings;

extern Settings settings;
extern int rank, ranks;

/* False if the arguments are wrong. */
bool read_settings(int argc, char** argv);

/* ---- support.c: errors and memory ---- */

/* Prints a message, and ends all ranks. */
_Noreturn void die(const char* format, ...);

/* For calls of Rankweave. */
#define CHECK(call) ((call) == RANKWEAVE_OK ? (void)0 : die("%s: %s", #call, rankweave_error_message()))

/* Zeroed pageable memory, which starts on a cache line. */
void* allocate(size_t bytes);

/* A context on all ranks, with the options of the command line. */
rankweave_context open_context(const char* backend);

/* ---- timing.c ---- */

/* One way to do the work of a case. Its functions are given `state`. */
typedef struct {
    const char* name;
    void* state;
    void (*reset)(void* state);     /* Gives it new data before a batch of steps. */
    void (*step)(void* state);      /* Does the work once. Only this and `finish` are timed. */
    void (*finish)(void* state);    /* Waits for the steps of a batch, or is null. */
    int64_t (*verify)(void* state); /* Counts the wrong results of the batch. */
    int most_steps;                 /* In one batch, or 0 for no limit. */
    double seconds;                 /* For one step. time_methods sets it. */
} Method;

/* Times the methods in turn, and ends the program if one gives a wrong result. */
void time_methods(const char* name, Method* methods, int count);

/* ---- report.c ---- */

#define NO_TARGET 0.0

/* Whether the case with this name is to run. It needs from `least_ranks` to `most_ranks` ranks. */
bool is_selected(const char* name, int least_ranks, int most_ranks);

/* The number of cases that have been selected so far. */
extern int selected_cases;

/* Writes a name such as "cpu/halo/8KiB". */
#define NAME_BYTES 64
void name_case(char name[NAME_BYTES], const char* family, size_t bytes);

/* Prints one row: `ours` against the fastest of `count` baselines, and the ratio that it should reach. */
void report(const char* name, const Method* ours, const Method* baselines, int count, double target);

/* ---- The cases ---- */

void cpu_all_reduce_cases(rankweave_context context);
void cpu_exchange_cases(rankweave_context context);
void cpu_transpose_cases(rankweave_context context);

void gpu_all_to_allv_cases(rankweave_context context);
void gpu_all_reduce_cases(rankweave_context context);
void gpu_gemm_cases(rankweave_context context);
void gpu_stream_cases(rankweave_context context);
void gpu_expert_cases(rankweave_context context);
void gpu_transpose_cases(rankweave_context context);

#endif
