/* Times a ScaLAPACK routine with and without the preloaded drop-in, in turns on the same arrays, and compares the results.
 *
 *     bench_scalapack ROUTINE M N K BLOCK GRID_ROWS REPEATS [TARGET]      prints one line of JSON
 *
 * The routines are gemm, gemm-t (A'B), syrk, symm, tran, getrf, syevd, and gemr2d, which copies to blocks of K on the transposed
 * grid. PEER names ScaLAPACK's library. Without it, only the drop-in runs. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>

#include "../tests/embed/scalapack.h"

void dgemm_(Letter, Letter, Int, Int, Int, Real, Real, Int, Real, Int, Real, double*, Int);
void pdgetrf_(Int m, Int n, MATRIX(a), int* pivots, int* info);
void pdsyevd_(Letter job, Letter uplo, Int n, MATRIX(a), double* w, MATRIX(z), double* work, Int len, int* iwork, Int ilen, int* info, size_t, size_t);

/* This tunes ScaLAPACK: the PBLAS ask for their panel width here, and Netlib's answer is 32. */
int pilaenv_(void) { return 512; }

enum { SCALAPACK, DROP_IN };
static void* libraries[2];
static int turn;

/* The program's own definitions come first, also for ScaLAPACK's calls to itself. They go on to the library whose turn it is. */
#define IN_TURN(name, parameters, arguments)                                \
    void name parameters {                                                  \
        static void(*found[2]) parameters;                                  \
        if (!found[turn]) *(void**)&found[turn] = dlsym(libraries[turn], #name); \
        found[turn] arguments;                                              \
    }

IN_TURN(pdgemm_, (Letter ta, Letter tb, Int m, Int n, Int k, Real x, MATRIX(a), MATRIX(b), Real y, MATRIX(c)), (ta, tb, m, n, k, x, PASS(a), PASS(b), y, PASS(c)))
IN_TURN(pdsyrk_, (Letter uplo, Letter t, Int n, Int k, Real x, MATRIX(a), Real y, MATRIX(c)), (uplo, t, n, k, x, PASS(a), y, PASS(c)))
IN_TURN(pdsymm_, (Letter side, Letter uplo, Int m, Int n, Real x, MATRIX(a), MATRIX(b), Real y, MATRIX(c)), (side, uplo, m, n, x, PASS(a), PASS(b), y, PASS(c)))
IN_TURN(pdtran_, (Int m, Int n, Real x, MATRIX(a), Real y, MATRIX(c)), (m, n, x, PASS(a), y, PASS(c)))
IN_TURN(pdgeadd_, (Letter t, Int m, Int n, Real x, MATRIX(a), Real y, MATRIX(c)), (t, m, n, x, PASS(a), y, PASS(c)))
IN_TURN(pdgemr2d_, (Int m, Int n, MATRIX(a), MATRIX(b), Int all), (m, n, PASS(a), PASS(b), all))
IN_TURN(Cpdgemr2d, (int m, int n, double* a, int ia, int ja, Int desca, double* b, int ib, int jb, Int descb, int all), (m, n, PASS(a), PASS(b), all))

static const char* routine;
static int is(const char* name) { return !strcmp(routine, name); }
static int before(const void* one, const void* other) { return (*(double*)one > *(double*)other) - (*(double*)one < *(double*)other); }

static double median(double* values, int count) {
    qsort(values, count, sizeof(double), before);
    return values[count / 2];
}

/* With all ranks at work, as they are in a product. */
static double one_core_rate(void) {
    const int n = 1536;
    const double one = 1;
    double *x = malloc(sizeof(double) * 3 * n * n), rates[5];
    for (int at = 0; at < 3 * n * n; ++at) x[at] = element(0, at, 0);
    for (int repeat = 0; repeat < 5; ++repeat) {
        const double start = MPI_Wtime();
        dgemm_("N", "N", &n, &n, &n, &one, x, &n, x + n * n, &n, &one, x + 2 * n * n, &n);
        rates[repeat] = 2e-9 * n * n * n / (MPI_Wtime() - start);
    }
    free(x);
    return median(rates, 5);
}

/* The result is in C, or for syevd in `work`, which starts with the eigenvalues. */
static void call(int m, int n, int k, Matrix a, Matrix b, Matrix c, double* work, int len, int* iwork, int ilen) {
    const double alpha = 1, beta = 0;
    int info = 0;
    if (is("gemm") || is("gemm-t")) pdgemm_(is("gemm") ? "N" : "T", "N", &m, &n, &k, &alpha, WHOLE(a), WHOLE(b), &beta, WHOLE(c));
    else if (is("syrk")) pdsyrk_("L", "N", &n, &k, &alpha, WHOLE(a), &beta, WHOLE(c));
    else if (is("symm")) pdsymm_("L", "L", &m, &n, &alpha, WHOLE(a), WHOLE(b), &beta, WHOLE(c));
    else if (is("tran")) pdtran_(&m, &n, &alpha, WHOLE(a), &beta, WHOLE(c));
    else if (is("gemr2d")) pdgemr2d_(&m, &n, WHOLE(a), WHOLE(c), &a.descriptor[1]);
    else if (is("getrf")) pdgetrf_(&m, &n, WHOLE(c), iwork, &info);
    else if (is("syevd")) pdsyevd_("V", "L", &n, WHOLE(c), work, WHOLE(b), work + n, &len, iwork, &ilen, &info, 1, 1);
    else info = 1;
    require(info == 0, "the routine", info, 0);
}

static void measure(int m, int n, int k, int block, int rows, int cols, int repeats, double medians[2]) {
    const int context = grid("Row", rows, cols, NULL), is_product = is("gemm") || is("gemm-t") || is("syrk") || is("symm");
    const int a_cols = is_product ? k : n, is_turned = is("gemm-t") || is("tran"), c_block = is("gemr2d") ? k : block;
    const Matrix a = make(context, 0, is_turned ? a_cols : m, is_turned ? m : a_cols, block, block, 0);
    const Matrix b = make(context, 1, k, n, block, block, 0);
    const Matrix c = make(is("gemr2d") ? grid("Row", cols, rows, NULL) : context, 2, m, n, c_block, c_block, 0);
    const int len = is("syevd") ? 4 * n * n + 100000 : 0, ilen = 8 * (m + block) + 100, first = libraries[SCALAPACK] ? SCALAPACK : DROP_IN;
    const int is_in_place = is("getrf") || is("syevd");
    const long calls = is_in_place ? 1 : 1 + 2e8 / ((double)m * n * (is_product ? k + 50 : 200) + 1e5), count = is("syevd") ? n : local_len(&c);
    double *work = malloc(sizeof(double) * (n + len)), *expected = malloc(sizeof(double) * count + 1), seconds[2][repeats];
    const double* result = is("syevd") ? work : c.data;
    int* iwork = malloc(sizeof(int) * ilen);
    /* The first round warms up, and its results are compared. */
    for (int round = -1; round < repeats; ++round) {
        for (turn = first; turn <= DROP_IN; ++turn) {
            if (round < 0 || is_in_place) fill(&c, 2);
            MPI_Barrier(MPI_COMM_WORLD);
            double time = -MPI_Wtime();
            for (int index = 0; index < calls; ++index) call(m, n, k, a, b, c, work, len, iwork, ilen);
            time = (time + MPI_Wtime()) / calls;
            MPI_Allreduce(&time, &seconds[turn][round < 0 ? 0 : round], 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
            if (round < 0 && turn == first) memcpy(expected, result, sizeof(double) * count);
            for (long at = 0; round < 0 && at < count; ++at) require(fabs(result[at] - expected[at]) <= 1e-4 * is_in_place, routine, at, 0);
        }
    }
    for (int which = first; which <= DROP_IN; ++which) medians[which] = median(seconds[which], repeats);
}

int main(int argc, char** argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    libraries[SCALAPACK] = getenv("PEER") ? dlopen(getenv("PEER"), RTLD_NOW) : NULL, libraries[DROP_IN] = RTLD_NEXT;
    require(argc >= 8, "the number of arguments", argc, 0);
    routine = argv[1];
    const int m = atoi(argv[2]), n = atoi(argv[3]), k = atoi(argv[4]), block = atoi(argv[5]), rows = atoi(argv[6]);
    double medians[2];
    measure(m, n, k, block, rows, size / rows, atoi(argv[7]), medians);
    const double rate = libraries[SCALAPACK] ? one_core_rate() : 0, ratio = libraries[SCALAPACK] ? medians[SCALAPACK] / medians[DROP_IN] : 0;
    if (rank == 0) {
        printf("{\"case\": \"%s %dx%dx%d, block %d, grid %dx%d\", \"seconds\": %.4g", routine, m, n, k, block, rows, size / rows, medians[DROP_IN]);
        if (ratio) printf(", \"baselines\": {\"scalapack\": %.4g}, \"one_core_gflops\": %.1f, \"ratio\": %.2f", medians[SCALAPACK], rate, ratio);
        if (ratio && argc > 8) printf(", \"target\": %s, \"missed\": %s", argv[8], ratio < atof(argv[8]) ? "true" : "false");
        puts("}");
    }
    return MPI_Finalize();
}
