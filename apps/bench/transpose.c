#include "transpose.h"

#include <stdio.h>
#include <stdlib.h>

#include "noise.h"

size_t slab_bytes(int64_t side) { return (size_t)(side / ranks * side * side) * sizeof(Complex); }

static rankweave_array array_of(rankweave_context context, Complex* data, const int64_t shape[3], int cut_axis) {
    const int64_t size = sizeof(Complex);
    const rankweave_section piece = {data, 3, {shape[0], shape[1], shape[2]}, {shape[1] * shape[2] * size, shape[2] * size, size}};
    int grid[3] = {1, 1, 1};
    grid[cut_axis] = ranks;
    rankweave_array array;
    CHECK(rankweave_array_create(context, RANKWEAVE_C128, &piece, grid, NULL, &array));
    return array;
}

Transpose prepare_transpose(rankweave_context context, int64_t side, bool is_rotated, void* from, void* to) {
    Transpose transpose = {context, side, side / ranks, is_rotated, from, to, allocate(slab_bytes(side)), NULL, 0};
    const int64_t slab[3] = {transpose.thickness, side, side}, upright[3] = {side, transpose.thickness, side};
    const rankweave_array source = array_of(context, from, slab, 0);
    const rankweave_array target = is_rotated ? array_of(context, to, slab, 0) : array_of(context, to, upright, 1);
    const int rotation[3] = {1, 2, 0};
    CHECK(rankweave_group_create(context, &transpose.group));
    CHECK(rankweave_group_redistribute_array(transpose.group, source, is_rotated ? rotation : NULL, target));
    CHECK(rankweave_group_prepare(transpose.group));
    CHECK(rankweave_array_destroy(source));
    CHECK(rankweave_array_destroy(target));
    return transpose;
}

void destroy_transpose(Transpose* transpose) {
    CHECK(rankweave_group_destroy(transpose->group));
    free(transpose->on_host);
}

/* The element at this position in the whole cube, in row-major order. */
static Complex element_at(const Transpose* transpose, int64_t position) {
    const uint64_t bits = noise(transpose->version, position);
    return (Complex){bits, ~bits};
}

static void reset(void* state) {
    Transpose* transpose = state;
    const int64_t bytes = slab_bytes(transpose->side), count = bytes / sizeof(Complex);
    transpose->version++;
    for (int64_t i = 0; i < count; i++) transpose->on_host[i] = element_at(transpose, rank * count + i);
    CHECK(rankweave_copy(transpose->context, transpose->from, transpose->on_host, bytes));
}

static int64_t verify(void* state) {
    const Transpose* transpose = state;
    const int64_t side = transpose->side, thickness = transpose->thickness;
    CHECK(rankweave_copy(transpose->context, transpose->on_host, transpose->to, slab_bytes(side)));
    int64_t wrong = 0;
    const Complex* found = transpose->on_host;
    for (int64_t row = 0; row < side * thickness; row++) {
        const bool is_rotated = transpose->is_rotated;
        const int64_t y = rank * thickness + (is_rotated ? row / side : row % thickness);
        const int64_t first = is_rotated ? y * side + row % side : (row / thickness * side + y) * side;
        for (int64_t i = 0; i < side; i++, found++) {
            const Complex expected = element_at(transpose, first + i * (is_rotated ? side * side : 1));
            wrong += found->real != expected.real || found->imaginary != expected.imaginary;
        }
    }
    return wrong;
}

static void run_prepared(void* state) {
    const Transpose* transpose = state;
    CHECK(rankweave_group_start(transpose->group));
    CHECK(rankweave_group_wait(transpose->group));
}

Method transpose_method(const char* name, Transpose* transpose) {
    return (Method){.name = name, .state = transpose, .reset = reset, .step = run_prepared, .verify = verify};
}

void name_transpose(char name[NAME_BYTES], const char* device, int64_t side, bool is_rotated) {
    snprintf(name, NAME_BYTES, "%s/transpose/%s/%d", device, is_rotated ? "rotated" : "slabs", (int)side);
}
