/* A ScaLAPACK program that knows nothing of Rankweave. Its argument names one of the tests below. All but one check their own results. */

#include "scalapack.h"

#include <dirent.h>

static int rank, size;

/* C = 2 op(A) B. Some thousand elements are checked. */
static void multiply(int context, char op, int m, int n, int k, int block, int source) {
    const Matrix a = make(context, 0, op == 'N' ? m : k, op == 'N' ? k : m, block, block, source);
    const Matrix b = make(context, 1, k, n, block, block, 0), c = make(context, 2, m, n, block, block, source);
    const double alpha = 2, beta = 0;
    memset(c.data, 0xff, local_len(&c) * sizeof(double));
    pdgemm_(&op, "N", &m, &n, &k, &alpha, WHOLE(a), WHOLE(b), &beta, WHOLE(c));
    for (long at = 0; at < local_len(&c); at += 1 + local_len(&c) / 2003) {
        const long i = global_index(&c, 0, at % c.local[0]), j = global_index(&c, 1, at / c.local[0]);
        double sum = 0;
        for (long l = 0; l < k; ++l) sum += (op == 'N' ? element(0, i, l) : element(0, l, i)) * element(1, l, j);
        require(c.data[at] == alpha * sum, "a product", i, j);
    }
    free(a.data), free(b.data), free(c.data);
}

/* Four ranks make 6, 6, 6 and 5 calls. Each grid but the last two gets the number that the one before it had. */
static void grids(void) {
    int scrambled[] = {2, 0, 3, 1}, some[] = {3, 1}, others[] = {2, 0};
    struct { const char* order; int rows, cols, *ranks; } all[] = {
        {"Row", 2, 2, NULL}, {"Col", 2, 2, NULL}, {"Row", 4, 1, NULL}, {"Row", 1, 3, NULL}, {NULL, 2, 2, scrambled},
    };
    for (int index = 0; index < 5; ++index) {
        const int context = grid(all[index].order, all[index].rows, all[index].cols, all[index].ranks);
        if (context < 0) continue;
        multiply(context, "NT"[index % 2], 37, 29, 41, 3 + index, index);
        /* Giving a grid back waits for nobody. */
        if (index == 0 && rank > 0) MPI_Barrier(MPI_COMM_WORLD);
        Cblacs_gridexit(context);
        if (index == 0 && rank == 0) MPI_Barrier(MPI_COMM_WORLD);
    }
    /* Two at once, which are never given back. */
    const int one = grid(NULL, 2, 1, some), other = grid(NULL, 1, 2, others);
    multiply(one < 0 ? other : one, 'T', 20, 20, 900, 16, 1);
}

/* All ranks draw the same numbers. */
static int draw(int least, int most) {
    static long drawn;
    return least + (int)(element(7, ++drawn, 0) + 512) % (most - least + 1);
}

/* Some of the ranks, in any order and shape. */
static int random_grid(void) {
    int ranks[size];
    for (int i = 0; i < size; ++i) {
        const int other = draw(0, i);
        ranks[i] = other < i ? ranks[other] : i, ranks[other] = i;
    }
    const int rows = draw(1, size < 3 ? size : 3);
    return grid(NULL, rows, draw(1, size / rows), ranks);
}

static int entries(const char* path) {
    DIR* folder = opendir(path);
    int count = -2;
    while (readdir(folder)) ++count;
    closedir(folder);
    return count;
}

static void many_grids(void) {
    for (int index = 0; index < 400; ++index) {
        const int context = random_grid();
        if (context < 0) continue;
        multiply(context, 'N', 9, 8, 7, 2, index);
        Cblacs_gridexit(context);
    }
    printf("threads %d descriptors %d\n", entries("/proc/self/task"), entries("/proc/self/fd"));
}

/* Checks that the m x n elements of C from `to` on are alpha op(A) + beta C, for A from `from` on, and that the rest are as before. */
static void check_sum(const char* what, const Matrix* c, const int to[2], const int from[2], int m, int n, char op, double alpha, double beta) {
    for (long at = 0; at < local_len(c); ++at) {
        const long i = global_index(c, 0, at % c->local[0]), j = global_index(c, 1, at / c->local[0]);
        const long row = i + 1 - to[0], col = j + 1 - to[1];
        const double term = element(0, from[0] - 1 + (op == 'N' ? row : col), from[1] - 1 + (op == 'N' ? col : row));
        const int is_inside = row >= 0 && row < m && col >= 0 && col < n;
        require(c->data[at] == (is_inside ? alpha * term + beta * element(1, i, j) : element(1, i, j)), what, i, j);
    }
}

static Matrix random_matrix(int context, int which) {
    const int row_block = draw(1, 20), col_block = draw(1, 20);
    return make(context, which, 70, 70, row_block, col_block, draw(0, 5));
}

/* Every rank makes 30 copies between two grids, and 30 transposes. */
static void copies(void) {
    const int all = grid("Row", 1, size, NULL), square = grid("Col", 2, size / 2, NULL);
    for (int index = 0; index < 30; ++index) {
        const int one = random_grid(), other = random_grid(), m = draw(1, 50), n = draw(1, 50);
        int from[2], to[2];
        for (int dim = 0; dim < 2; ++dim) from[dim] = draw(1, 20), to[dim] = draw(1, 20);
        Matrix a = random_matrix(one, 0), c = random_matrix(other, 1);
        if (index % 2) pdgemr2d_(&m, &n, a.data, from, from + 1, a.descriptor, c.data, to, to + 1, c.descriptor, &all);
        else Cpdgemr2d(m, n, a.data, from[0], from[1], a.descriptor, c.data, to[0], to[1], c.descriptor, all);
        check_sum("a copy", &c, to, from, m, n, 'N', 1, 0);
        free(a.data), free(c.data);
        if (one >= 0) Cblacs_gridexit(one);
        if (other >= 0) Cblacs_gridexit(other);

        a = random_matrix(square, 0), c = random_matrix(square, 1);
        const double alpha = draw(0, 2), beta = draw(0, 2);
        pdtran_(&m, &n, &alpha, a.data, from, from + 1, a.descriptor, &beta, c.data, to, to + 1, c.descriptor);
        check_sum("a transpose", &c, to, from, m, n, 'T', alpha, beta);
        free(a.data), free(c.data);
    }
}

/* The routines of the other types. A factor or an element is one or two numbers of that type. */
typedef void Copy(Int m, Int n, void* a, Int ia, Int ja, Int desca, void* b, Int ib, Int jb, Int descb, Int context);
typedef void CopyByValue(int m, int n, void* a, int ia, int ja, Int desca, void* b, int ib, int jb, Int descb, int context);
typedef void Transpose(Int m, Int n, void* alpha, void* a, Int ia, Int ja, Int desca, void* beta, void* c, Int ic, Int jc, Int descc);
Copy pigemr2d_, psgemr2d_, pcgemr2d_, pzgemr2d_;
CopyByValue Cpigemr2d, Cpsgemr2d, Cpcgemr2d, Cpzgemr2d;
Transpose pstran_, pctranu_, pctranc_, pztranu_, pztranc_;

typedef struct {
    enum { INT, FLOAT, DOUBLE } number;
    int numbers_per_element;
    Copy* copy;
    CopyByValue* copy_by_value;
    Transpose* transposes[2];
} Type;

/* An array of `count` random elements. Their parts are whole numbers, so that every result is exact. */
static void* random_elements(const Type* type, long count, int seed) {
    void* data = malloc(2 * sizeof(double) * count + 1);
    for (long at = 0; at < count * type->numbers_per_element; ++at) {
        const double value = element(seed, at, 0);
        if (type->number == INT) ((int*)data)[at] = (int)value;
        else if (type->number == FLOAT) ((float*)data)[at] = (float)value;
        else ((double*)data)[at] = value;
    }
    return data;
}

static void print_and_free(FILE* file, const Type* type, void* data, long count) {
    for (long at = 0; at < count * type->numbers_per_element; ++at) {
        const double value = type->number == INT ? ((int*)data)[at] : type->number == FLOAT ? ((float*)data)[at] : ((double*)data)[at];
        /* Adding zero takes the sign off a zero. */
        fprintf(file, "%.17g\n", value + 0.0);
    }
    free(data);
}

/* Every rank makes 8 copies and 5 transposes, and prints its part of each result to the file results.RANK. */
static void other_types(void) {
    const Type types[] = {
        {INT, 1, pigemr2d_, Cpigemr2d, {NULL}},
        {FLOAT, 1, psgemr2d_, Cpsgemr2d, {pstran_}},
        {FLOAT, 2, pcgemr2d_, Cpcgemr2d, {pctranu_, pctranc_}},
        {DOUBLE, 2, pzgemr2d_, Cpzgemr2d, {pztranu_, pztranc_}},
    };
    const int all = grid("Row", 1, size, NULL), square = grid("Col", 2, size / 2, NULL);
    char name[32];
    snprintf(name, sizeof name, "results.%d", rank);
    FILE* file = fopen(name, "w");
    for (const Type* type = types; type < types + 4; ++type) {
        for (int call = 0; call < 4; ++call) {
            Transpose* transpose = call < 2 ? NULL : type->transposes[call - 2];
            if (call >= 2 && !transpose) break;
            const int m = draw(10, 50), n = draw(10, 50);
            int from[2], to[2];
            for (int dim = 0; dim < 2; ++dim) from[dim] = draw(1, 20), to[dim] = draw(1, 20);
            const Matrix a = random_matrix(transpose ? square : all, 0), c = random_matrix(square, 1);
            void* input = random_elements(type, local_len(&a), 100000 * (1 + rank));
            void* output = random_elements(type, local_len(&c), -100000 * (1 + rank));
            void *alpha = random_elements(type, 1, 100), *beta = random_elements(type, 1, 200);
            if (transpose) transpose(&m, &n, alpha, input, from, from + 1, a.descriptor, beta, output, to, to + 1, c.descriptor);
            else if (call == 0) type->copy(&m, &n, input, from, from + 1, a.descriptor, output, to, to + 1, c.descriptor, &all);
            else type->copy_by_value(m, n, input, from[0], from[1], a.descriptor, output, to[0], to[1], c.descriptor, all);
            print_and_free(file, type, output, local_len(&c));
            free(input), free(alpha), free(beta), free(a.data), free(c.data);
        }
    }
    fclose(file);
}

/* The update of LU, whose three matrices are apart in one array; and then the same with a C that overlaps A. */
static void overlaps(void) {
    const Matrix x = make(grid("Row", 2, size / 2, NULL), 0, 40, 40, 4, 4, 0);
    const int rest = 32, width = 8, after = 9;
    const double one = 1;
    pdgemm_("N", "N", &rest, &rest, &width, &one, x.data, &after, &ONE, x.descriptor, x.data, &ONE, &after, x.descriptor, &one, x.data, &after, &after, x.descriptor);
    for (long at = 0; at < local_len(&x); ++at) {
        const long i = global_index(&x, 0, at % x.local[0]), j = global_index(&x, 1, at / x.local[0]);
        double sum = element(0, i, j);
        for (int l = 0; l < width && i >= width && j >= width; ++l) sum += element(0, i, l) * element(0, l, j);
        require(x.data[at] == sum, "an update", i, j);
    }
    pdgemm_("N", "N", &rest, &rest, &width, &one, x.data, &after, &after, x.descriptor, x.data, &ONE, &after, x.descriptor, &one, x.data, &after, &after, x.descriptor);
}

int main(int argc, char** argv) {
    const char* test = argc > 1 ? argv[1] : "grids";
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!strcmp(test, "grids")) grids();
    else if (!strcmp(test, "many-grids")) many_grids();
    else if (!strcmp(test, "copies")) copies();
    else if (!strcmp(test, "other-types")) other_types();
    else if (!strcmp(test, "overlaps")) overlaps();
    else if (!strcmp(test, "large")) multiply(grid("Row", 1, size, NULL), 'T', 400, 400, 8000, 32, 0);
    else MPI_Abort(MPI_COMM_WORLD, 2);
    return MPI_Finalize();
}
