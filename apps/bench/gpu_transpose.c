/* Transposes in device memory, against one copy of the whole cube within a GPU. */

#include <limits.h>

#include "gpu.h"
#include "kernels.h"
#include "transpose.h"

/* Only rank 0 has any bytes to copy. */
typedef struct {
    uint64_t *from, *to;
    size_t words;
    uint64_t version;
} Copy;

static void reset(void* state) {
    Copy* copy = state;
    fill_words(copy->from, copy->words, ++copy->version);
    finish_kernels();
}

static void copy_once(void* state) {
    const Copy* copy = state;
    if (copy->words > 0) CUDA(cudaMemcpy(copy->to, copy->from, copy->words * sizeof(uint64_t), cudaMemcpyDeviceToDevice));
    finish_kernels();
}

static int64_t verify(void* state) {
    const Copy* copy = state;
    compare_words(copy->to, copy->words, copy->version, 0, wrong_counter());
    return take_wrong();
}

static void run_case(rankweave_context context, int64_t side, bool is_rotated) {
    char name[NAME_BYTES];
    name_transpose(name, "gpu", side, is_rotated);
    if (!is_selected(name, 2, INT_MAX)) return;
    const size_t cube_bytes = rank == 0 ? ranks * slab_bytes(side) : 0;
    Copy copy = {allocate_as(context, OWN_DEVICE, cube_bytes), allocate_as(context, OWN_DEVICE, cube_bytes), cube_bytes / sizeof(uint64_t), 0};

    enum { OWN, LIBRARY, COPY };
    const MemoryKind kinds[] = {[OWN] = OWN_DEVICE, [LIBRARY] = LIBRARY_DEVICE};
    Transpose transposes[COPY];
    for (int i = 0; i < COPY; i++) {
        void *from = allocate_as(context, kinds[i], slab_bytes(side)), *to = allocate_as(context, kinds[i], slab_bytes(side));
        transposes[i] = prepare_transpose(context, side, is_rotated, from, to);
    }
    Method methods[] = {
        [OWN] = transpose_method("own, prepared", &transposes[OWN]),
        [LIBRARY] = transpose_method("library, prepared", &transposes[LIBRARY]),
        [COPY] = {.name = "one device copy", .state = &copy, .reset = reset, .step = copy_once, .verify = verify},
    };
    time_methods(name, methods, COUNT(methods));
    for (int i = 0; i < COPY; i++) {
        report(name, &methods[i], &methods[COPY], 1, 0.5);
        destroy_transpose(&transposes[i]);
        free_as(context, kinds[i], transposes[i].from);
        free_as(context, kinds[i], transposes[i].to);
    }
    free_as(context, OWN_DEVICE, copy.from);
    free_as(context, OWN_DEVICE, copy.to);
}

void gpu_transpose_cases(rankweave_context context) {
    const int64_t side = ((settings.is_tiny ? 40 : 512) + ranks - 1) / ranks * ranks;
    run_case(context, side, false);
    run_case(context, side, true);
}
