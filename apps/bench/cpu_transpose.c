/* Transposes in host memory, against MPI_Alltoallw with subarray types. */

#include <limits.h>
#include <stdlib.h>

#include "transpose.h"

/* The side of the blocks in which the baseline rotates. */
#define BLOCK 16

typedef struct {
    Transpose transpose; /* It comes first, so that the methods of a Transpose take this too. */
    Complex* upright;    /* For a rotated result: where MPI delivers it. */
    int *ones, *zeros;
    MPI_Datatype *sent, *received;
} ByMpi;

static MPI_Datatype subarray(const int sizes[3], int cut_axis, int part, int thickness) {
    const int subsizes[3] = {thickness, thickness, sizes[2]};
    int starts[3] = {0, 0, 0};
    starts[cut_axis] = part * thickness;
    MPI_Datatype type;
    MPI_Type_create_subarray(3, sizes, subsizes, starts, MPI_ORDER_C, MPI_C_DOUBLE_COMPLEX, &type);
    MPI_Type_commit(&type);
    return type;
}

static ByMpi create_by_mpi(Transpose transpose) {
    const int side = (int)transpose.side, thickness = (int)transpose.thickness;
    ByMpi mpi = {transpose, transpose.is_rotated ? allocate(slab_bytes(side)) : NULL, allocate(ranks * sizeof(int)),
                 allocate(ranks * sizeof(int)), allocate(ranks * sizeof(MPI_Datatype)), allocate(ranks * sizeof(MPI_Datatype))};
    for (int peer = 0; peer < ranks; peer++) {
        mpi.ones[peer] = 1;
        mpi.sent[peer] = subarray((int[]){thickness, side, side}, 1, peer, thickness);
        mpi.received[peer] = subarray((int[]){side, thickness, side}, 0, peer, thickness);
    }
    return mpi;
}

static void destroy_by_mpi(ByMpi* mpi) {
    for (int peer = 0; peer < ranks; peer++) {
        MPI_Type_free(&mpi->sent[peer]);
        MPI_Type_free(&mpi->received[peer]);
    }
    free(mpi->upright);
    free(mpi->ones);
    free(mpi->zeros);
    free(mpi->sent);
    free(mpi->received);
}

/* A subarray type cannot permute axes, so for a rotated result a blocked loop follows. */
static void alltoallw(void* state) {
    const ByMpi* mpi = state;
    const Transpose* transpose = &mpi->transpose;
    MPI_Alltoallw(transpose->from, mpi->ones, mpi->zeros, mpi->sent, mpi->upright ? mpi->upright : transpose->to, mpi->ones,
                  mpi->zeros, mpi->received, MPI_COMM_WORLD);
    const int64_t side = transpose->side, rest = mpi->upright ? transpose->thickness * side : 0;
    for (int64_t i0 = 0; i0 < rest; i0 += BLOCK) {
        for (int64_t x0 = 0; x0 < side; x0 += BLOCK) {
            for (int64_t i = i0; i < i0 + BLOCK && i < rest; i++) {
                for (int64_t x = x0; x < x0 + BLOCK && x < side; x++) transpose->to[i * side + x] = mpi->upright[x * rest + i];
            }
        }
    }
}

static void run_case(rankweave_context context, int64_t side, bool is_rotated) {
    char name[NAME_BYTES];
    name_transpose(name, "cpu", side, is_rotated);
    if (!is_selected(name, 2, INT_MAX)) return;
    void *memory[4] = {allocate(slab_bytes(side)), allocate(slab_bytes(side))};
    for (int i = 2; i < 4; i++) CHECK(rankweave_alloc(context, slab_bytes(side), RANKWEAVE_HOST, &memory[i]));
    Transpose library = prepare_transpose(context, side, is_rotated, memory[2], memory[3]);
    ByMpi own = create_by_mpi(prepare_transpose(context, side, is_rotated, memory[0], memory[1]));

    enum { OWN, LIBRARY, BY_MPI };
    Method methods[] = {
        [OWN] = transpose_method("own, prepared", &own.transpose),
        [LIBRARY] = transpose_method("library, prepared", &library),
        [BY_MPI] = transpose_method("MPI_Alltoallw", &own.transpose),
    };
    methods[BY_MPI].step = alltoallw;
    time_methods(name, methods, COUNT(methods));
    report(name, &methods[OWN], &methods[BY_MPI], 1, 1.0);
    report(name, &methods[LIBRARY], &methods[BY_MPI], 1, 1.3);

    destroy_transpose(&library);
    destroy_transpose(&own.transpose);
    destroy_by_mpi(&own);
    for (int i = 0; i < 2; i++) free(memory[i]);
    for (int i = 2; i < 4; i++) CHECK(rankweave_free(context, memory[i]));
}

void cpu_transpose_cases(rankweave_context context) {
    const int64_t side = ((settings.is_tiny ? 20 : 256) + ranks - 1) / ranks * ranks;
    run_case(context, side, false);
    run_case(context, side, true);
}
