/* Transposes of a cube of complex doubles, which starts cut into slabs along x. */

#ifndef TRANSPOSE_H
#define TRANSPOSE_H

#include "bench.h"

typedef struct {
    uint64_t real, imaginary; /* Only their bits count. */
} Complex;

typedef struct {
    rankweave_context context;
    int64_t side, thickness; /* Of the cube, and of a slab. */
    /* The result is cut along y. It is stored as (y, z, x) if rotated, and otherwise as (x, y, z). */
    bool is_rotated;
    Complex *from, *to; /* In any memory. */
    Complex* on_host;   /* As large as a slab. */
    rankweave_group group;
    uint64_t version;
} Transpose;

/* The bytes in a rank's slab. The ranks must divide the side. */
size_t slab_bytes(int64_t side);

Transpose prepare_transpose(rankweave_context context, int64_t side, bool is_rotated, void* from, void* to);
void destroy_transpose(Transpose* transpose);

/* Runs the prepared group. With another `step`, it checks that. */
Method transpose_method(const char* name, Transpose* transpose);

void name_transpose(char name[NAME_BYTES], const char* device, int64_t side, bool is_rotated);

#endif
