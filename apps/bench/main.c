/* Times Rankweave as a C program meets it, beside what that program would otherwise call. */

#include <stdio.h>

#include "bench.h"
#ifdef WITH_CUDA
#include "gpu.h"
#endif

static const char USAGE[] =
    "usage: rankweave-bench [--json] [--tiny] [--options OPTIONS] [NAME...]\n"
    "\n"
    "  NAME       Runs only the cases whose names contain it: cpu/, gpu/, host/, stream/, cpu/halo, gpu/gemm/4096\n"
    "  --json     Prints one object on each line\n"
    "  --tiny     Uses small sizes and few repeats, to test the program\n"
    "  --options  Passes keys of a job's [runtime] table to rankweave_init: \"transport=mpi\"\n";

static void run_cpu_cases(void) {
    const rankweave_context context = open_context("cpu");
    cpu_all_reduce_cases(context);
    cpu_exchange_cases(context);
    cpu_transpose_cases(context);
    CHECK(rankweave_destroy(context));
}

#ifdef WITH_CUDA
static void run_gpu_cases(void) {
    const rankweave_context context = open_gpu_context();
    gpu_all_reduce_cases(context);
    gpu_gemm_cases(context);
    gpu_stream_cases(context);
    gpu_expert_cases(context);
    gpu_transpose_cases(context);
    /* These come last. A CUDA-aware MPI keeps its mappings of their buffers, which can get in the way of Rankweave's. */
    gpu_all_to_allv_cases(context);
    CHECK(rankweave_destroy(context));
}
#else
static bool select_gpu(void) { return false; }
static void run_gpu_cases(void) {}
#endif

int main(int argc, char** argv) {
    const bool has_gpu = select_gpu();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (!read_settings(argc, argv)) {
        if (rank == 0) fputs(USAGE, stderr);
        MPI_Finalize();
        return 2;
    }
    int all_have_gpus = has_gpu;
    MPI_Allreduce(MPI_IN_PLACE, &all_have_gpus, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);

    run_cpu_cases();
    if (all_have_gpus) {
        run_gpu_cases();
    } else if (rank == 0) {
        fputs("The gpu/, host/ and stream/ cases are skipped: they need a build with CUDA, and a GPU\n", stderr);
    }
    if (selected_cases == 0 && rank == 0) fputs("rankweave-bench: no case has run\n", stderr);
    MPI_Finalize();
    return selected_cases == 0 ? 2 : 0;
}
