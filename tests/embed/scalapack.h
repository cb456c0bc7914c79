/* What the tests and the benchmark of the drop-in share: ScaLAPACK's functions, and matrices of known elements. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef const int* Int;
typedef const double* Real;
typedef const char* Letter;

/* The parameters for a sub-matrix, and their names. */
#define MATRIX(x) double* x, Int i##x, Int j##x, Int desc##x
#define PASS(x) x, i##x, j##x, desc##x
/* The arguments for the whole of a Matrix. */
#define WHOLE(x) (x).data, &ONE, &ONE, (x).descriptor

void pdgemm_(Letter transa, Letter transb, Int m, Int n, Int k, Real alpha, MATRIX(a), MATRIX(b), Real beta, MATRIX(c));
void pdsyrk_(Letter uplo, Letter trans, Int n, Int k, Real alpha, MATRIX(a), Real beta, MATRIX(c));
void pdsymm_(Letter side, Letter uplo, Int m, Int n, Real alpha, MATRIX(a), MATRIX(b), Real beta, MATRIX(c));
void pdtran_(Int m, Int n, Real alpha, MATRIX(a), Real beta, MATRIX(c));
void pdgeadd_(Letter trans, Int m, Int n, Real alpha, MATRIX(a), Real beta, MATRIX(c));
void pdgemr2d_(Int m, Int n, MATRIX(a), MATRIX(b), Int context);
void Cpdgemr2d(int m, int n, double* a, int ia, int ja, Int desca, double* b, int ib, int jb, Int descb, int context);
void Cblacs_get(int, int, int*), Cblacs_gridinit(int*, const char*, int, int), Cblacs_gridexit(int);
void Cblacs_gridmap(int*, int*, int, int, int), Cblacs_gridinfo(int, int*, int*, int*, int*);
int numroc_(Int, Int, Int, Int, Int);

typedef struct {
    double* data;
    int descriptor[9], local[2], at[2], grid[2];
} Matrix;

static const int ONE = 1;

/* Whole numbers, with which a product is exact. */
static double element(int which, long i, long j) {
    const unsigned long mixed = (which + 3 * i + 1000003 * j + 1) * 0x9e3779b97f4a7c15ul;
    return (double)((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9ul >> 54) - 512;
}

static long global_index(const Matrix* matrix, int dim, long local) {
    const int block = matrix->descriptor[4 + dim], procs = matrix->grid[dim];
    return (local / block * procs + (matrix->at[dim] + procs - matrix->descriptor[6 + dim]) % procs) * block + local % block;
}

static long local_len(const Matrix* matrix) { return (long)matrix->local[0] * matrix->local[1]; }

static void fill(const Matrix* matrix, int which) {
    for (long j = 0; j < matrix->local[1]; ++j) {
        const long column = global_index(matrix, 1, j);
        for (long i = 0; i < matrix->local[0]; ++i) {
            matrix->data[i + j * matrix->local[0]] = element(which, global_index(matrix, 0, i), column);
        }
    }
}

/* On a rank outside the grid, the context is negative and the matrix is empty. */
static Matrix make(int context, int which, int rows, int cols, int row_block, int col_block, int source) {
    if (context < 0) return (Matrix){.descriptor = {0, -1}};
    Matrix matrix = {.descriptor = {1, context, rows, cols, row_block, col_block}};
    Cblacs_gridinfo(context, &matrix.grid[0], &matrix.grid[1], &matrix.at[0], &matrix.at[1]);
    for (int dim = 0; dim < 2; ++dim) {
        int* side = matrix.descriptor + dim;
        side[6] = source % matrix.grid[dim];
        matrix.local[dim] = numroc_(&side[2], &side[4], &matrix.at[dim], &side[6], &matrix.grid[dim]);
    }
    matrix.descriptor[8] = matrix.local[0] > 0 ? matrix.local[0] : 1;
    matrix.data = malloc(sizeof(double) * local_len(&matrix) + 1);
    fill(&matrix, which);
    return matrix;
}

/* A grid of the first ranks in this order, or else of those in the list. */
static int grid(const char* order, int rows, int cols, int* ranks) {
    int context;
    Cblacs_get(-1, 0, &context);
    if (ranks) Cblacs_gridmap(&context, ranks, rows, rows, cols);
    else Cblacs_gridinit(&context, order, rows, cols);
    return context;
}

static void require(int holds, const char* what, long i, long j) {
    if (!holds) fprintf(stderr, "%s is wrong at (%ld, %ld)\n", what, i, j), MPI_Abort(MPI_COMM_WORLD, 1);
}
