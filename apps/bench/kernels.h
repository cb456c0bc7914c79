/* Kernels that fill and check device memory, on the default stream unless they take one. The fills return before they have run. */

#ifndef KERNELS_H
#define KERNELS_H

#include <cuda_runtime_api.h>
#include <stddef.h>

#include "noise.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Word i becomes noise(seed, i). */
void fill_words(uint64_t* words, size_t count, uint64_t seed);

/* Adds 1 to `wrong`, which is in device memory, for each word i that is not noise(seed, first + i). */
void compare_words(const uint64_t* words, size_t count, uint64_t seed, size_t first, unsigned long long* wrong);

/* The same for each word that differs between two buffers. */
void compare_buffers(const uint64_t* words, const uint64_t* others, size_t count, unsigned long long* wrong);

/* Each word becomes four random bf16 numbers from 1 to 2, of either sign. */
void fill_brain_floats(uint64_t* words, size_t count, uint64_t seed);

/* Reads each word, and writes it back. */
void rewrite_words(uint64_t* words, size_t count, cudaStream_t stream);

/* One thread runs for so long. */
void keep_busy(double seconds, cudaStream_t stream);

/* An all-to-all of `words` for each pair of ranks. Each rank's receive buffer follows its send buffer. */
#define MOST_LED_RANKS 8
typedef struct {
    uint64_t* of[MOST_LED_RANKS];
} SendBuffers;
void copy_for_all(SendBuffers sends, int ranks, int words, cudaStream_t stream);

/* Number i becomes fraction(seed, i). */
void fill_fractions(double* numbers, size_t count, uint64_t seed);

/* As compare_words, against `factor` times the sum of the fractions with `terms` seeds from `first_seed` on. */
void compare_sums(const double* numbers, size_t count, uint64_t first_seed, int terms, double factor, unsigned long long* wrong);

/* Fills a rank's column-major tile with version 0 of the matrix with this seed. */
void fill_tile(double* tile, Axis rows, Axis cols, uint64_t seed);

#ifdef __cplusplus
}
#endif

#endif
