/* A ScaLAPACK program that knows nothing of Rankweave.
 *
 *     pdgemm grids                             on four ranks: products on grids that come and go
 *     pdgemm time TRANSA M N K BLOCK ROWS REPEATS    prints the median seconds of one product, as JSON
 *
 * `time` takes turns between the pdgemm_ of the library that PEER names and the one that it is given. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef void Gemm(const char*, const char*, const int*, const int*, const int*, const double*, const double*, const int*,
                  const int*, const int*, const double*, const int*, const int*, const int*, const double*, double*,
                  const int*, const int*, const int*);
Gemm pdgemm_;
void Cblacs_get(int, int, int*), Cblacs_gridinit(int*, const char*, int, int), Cblacs_gridexit(int);
void Cblacs_gridmap(int*, int*, int, int, int), Cblacs_gridinfo(int, int*, int*, int*, int*);
int numroc_(const int*, const int*, const int*, const int*, const int*);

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
    const int block = matrix->descriptor[4], procs = matrix->grid[dim];
    return (local / block * procs + (matrix->at[dim] + procs - matrix->descriptor[6 + dim]) % procs) * block + local % block;
}

static Matrix make(int context, int which, int rows, int cols, int block, int source) {
    Matrix matrix = {.descriptor = {1, context, rows, cols, block, block}};
    Cblacs_gridinfo(context, &matrix.grid[0], &matrix.grid[1], &matrix.at[0], &matrix.at[1]);
    for (int dim = 0; dim < 2; ++dim) {
        matrix.descriptor[6 + dim] = source % matrix.grid[dim];
        matrix.local[dim] = numroc_(&matrix.descriptor[2 + dim], &block, &matrix.at[dim], &matrix.descriptor[6 + dim], &matrix.grid[dim]);
    }
    const long lead = matrix.descriptor[8] = matrix.local[0] > 0 ? matrix.local[0] : 1;
    matrix.data = malloc(sizeof(double) * lead * matrix.local[1] + 1);
    for (long j = 0; j < matrix.local[1]; ++j) {
        for (long i = 0; i < matrix.local[0]; ++i) {
            matrix.data[i + j * lead] = element(which, global_index(&matrix, 0, i), global_index(&matrix, 1, j));
        }
    }
    return matrix;
}

static int before(const void* one, const void* other) { return (*(double*)one > *(double*)other) - (*(double*)one < *(double*)other); }

/* Multiplies with each function in turn, gives their median seconds, and checks some thousand elements of the last one's result. */
static void multiply(int context, char op, int m, int n, int k, int block, int source, int count, Gemm** gemms, int repeats, double* medians) {
    Matrix a = make(context, 0, op == 'N' ? m : k, op == 'N' ? k : m, block, source), b = make(context, 1, k, n, block, 0);
    Matrix c = make(context, 2, m, n, block, source);
    const double alpha = 2, beta = 0;
    const long len = (long)c.local[0] * c.local[1], calls = 1 + 2e7 / ((double)m * n * k + 1e4);
    double* seconds = calloc(count * repeats, sizeof(double));
    for (int turn = 0; turn < count * repeats; ++turn) {
        double* own = &seconds[turn % count * repeats + turn / count];
        memset(c.data, 0xff, len * sizeof(double));
        if (medians) MPI_Barrier(MPI_COMM_WORLD);
        const double start = MPI_Wtime();
        for (int call = 0; call < (medians ? calls : 1); ++call) {
            gemms[turn % count](&op, "N", &m, &n, &k, &alpha, a.data, &ONE, &ONE, a.descriptor, b.data, &ONE, &ONE, b.descriptor, &beta, c.data, &ONE, &ONE, c.descriptor);
        }
        *own = (MPI_Wtime() - start) / calls;
        if (medians) MPI_Allreduce(MPI_IN_PLACE, own, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }
    for (long at = 0; at < len; at += 1 + len / 2003) {
        const long i = global_index(&c, 0, at % c.local[0]), j = global_index(&c, 1, at / c.local[0]);
        double sum = 0;
        for (long l = 0; l < k; ++l) sum += (op == 'N' ? element(0, i, l) : element(0, l, i)) * element(1, l, j);
        if (c.data[at] != alpha * sum) fprintf(stderr, "C(%ld, %ld) is wrong\n", i, j), MPI_Abort(MPI_COMM_WORLD, 1);
    }
    for (int which = 0; medians && which < count; ++which) {
        qsort(seconds + which * repeats, repeats, sizeof(double), before);
        medians[which] = seconds[which * repeats + repeats / 2];
    }
    free(a.data), free(b.data), free(c.data), free(seconds);
}

static int grid(const char* order, int rows, int cols, int* ranks) {
    int context;
    Cblacs_get(-1, 0, &context);
    if (ranks) Cblacs_gridmap(&context, ranks, rows, rows, cols);
    else Cblacs_gridinit(&context, order, rows, cols);
    return context;
}

/* Ranks 0 to 3 make 6, 6, 6 and 5 calls. Each grid but the last two gets the number that the one before it had. */
static void grids(int rank) {
    Gemm* gemm = pdgemm_;
    int scrambled[] = {2, 0, 3, 1}, some[] = {3, 1}, others[] = {2, 0};
    struct { const char* order; int rows, cols, *ranks; } all[] = {
        {"Row", 2, 2, NULL}, {"Col", 2, 2, NULL}, {"Row", 4, 1, NULL}, {"Row", 1, 3, NULL}, {NULL, 2, 2, scrambled},
    };
    for (int index = 0; index < 5; ++index) {
        const int context = grid(all[index].order, all[index].rows, all[index].cols, all[index].ranks);
        if (context < 0) continue;
        multiply(context, "NT"[index % 2], 37, 29, 41, 3 + index, index, 1, &gemm, 1, NULL);
        /* Giving a grid back waits for nobody. */
        if (index == 0 && rank > 0) MPI_Barrier(MPI_COMM_WORLD);
        Cblacs_gridexit(context);
        if (index == 0 && rank == 0) MPI_Barrier(MPI_COMM_WORLD);
    }
    /* Two at once, which are never given back. */
    const int one = grid(NULL, 2, 1, some), other = grid(NULL, 1, 2, others);
    multiply(one < 0 ? other : one, 'T', 20, 20, 900, 16, 1, 1, &gemm, 1, NULL);
}

int main(int argc, char** argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc == 9) {
        Gemm* gemms[] = {getenv("PEER") ? (Gemm*)dlsym(dlopen(getenv("PEER"), RTLD_NOW), "pdgemm_") : pdgemm_, pdgemm_};
        double medians[2];
        const int rows = atoi(argv[7]), context = grid("Row", rows, size / rows, NULL);
        multiply(context, argv[2][0], atoi(argv[3]), atoi(argv[4]), atoi(argv[5]), atoi(argv[6]), 0, 2, gemms, atoi(argv[8]), medians);
        if (rank == 0) {
            printf("{\"case\": \"pdgemm %sN %sx%sx%s, block %s, grid %dx%d\", \"seconds\": %g, \"baselines\": {\"scalapack\": %g}}\n",
                   argv[2], argv[3], argv[4], argv[5], argv[6], rows, size / rows, medians[1], medians[0]);
        }
        Cblacs_gridexit(context);
    } else {
        grids(rank);
    }
    return MPI_Finalize();
}
