/* Redistribution and products in C, on memory of every kind, and wrong arguments to them.
 * On three ranks or more: matrices OPTIONS */

#include "check.h"

enum { F64 = RANKWEAVE_F64 };

static int64_t whole_index(int64_t local, int64_t block, int process, int processes) {
    return (local / block * processes + process) * block + local % block;
}

/* Writes a small whole number as an f64, an f32, a bf16 or an int16, and returns its bytes. */
static size_t encode(int type, double value, void* out) {
    const float single = (float)value;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    const uint16_t half = type == RANKWEAVE_BF16 ? (uint16_t)(bits >> 16) : (uint16_t)(int16_t)value;
    const size_t bytes = type == F64 ? sizeof value : type == RANKWEAVE_F32 ? sizeof single : sizeof half;
    memcpy(out, type == F64 ? (const void*)&value : type == RANKWEAVE_F32 ? (const void*)&single : (const void*)&half, bytes);
    return bytes;
}

/* Calls `element` for this rank's elements, and either stores the values in new memory or compares them. */
static void visit(rankweave_matrix* matrix, int memory, double (*element)(int64_t, int64_t)) {
    const int is_new = !matrix->data, by_column = matrix->storage == RANKWEAVE_COLUMN_MAJOR;
    char encoded[sizeof(double)];
    const size_t unit = encode(matrix->type, 0, encoded);
    int64_t rows, cols;
    OK(rankweave_local_shape(context, matrix, &rows, &cols));
    matrix->ld = (by_column ? rows : cols) + 1;
    const size_t bytes = (size_t)((rows + 1) * (cols + 1)) * unit;
    void* tile = calloc(bytes, 1);
    if (!is_new) copy(tile, matrix->data, bytes);
    for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < cols; ++j) {
            const int64_t at = by_column ? j * matrix->ld + i : i * matrix->ld + j;
            const double value = element(whole_index(i, matrix->block_rows, rank / matrix->grid_cols, matrix->grid_rows),
                                         whole_index(j, matrix->block_cols, rank % matrix->grid_cols, matrix->grid_cols));
            encode(matrix->type, value, encoded);
            if (is_new) memcpy((char*)tile + (size_t)at * unit, encoded, unit);
            else HOLDS(memcmp((char*)tile + (size_t)at * unit, encoded, unit) == 0);
        }
    }
    if (is_new) matrix->data = holding(memory, tile, bytes);
    free(tile);
}

enum { ROWS = 37, COLS = 22 };

static double zero(int64_t i, int64_t j) { return 0.0 * (double)(i + j); }
static double of_a(int64_t i, int64_t j) { return (double)(mix((uint64_t)(i * COLS + j)) % 19) - 9; }
static double of_transpose(int64_t i, int64_t j) { return of_a(j, i); }

static double of_gram(int64_t i, int64_t j) {
    double sum = 0;
    for (int l = 0; l < ROWS; ++l) sum += of_a(l, i) * of_a(l, j);
    return sum;
}

static void redistribution(int memory, int type) {
    rankweave_matrix a = {.rows = ROWS, .cols = COLS, .block_rows = 4, .block_cols = 3, .type = type, .grid_rows = size, .grid_cols = 1};
    rankweave_matrix b = {.rows = ROWS, .cols = COLS, .block_rows = 9, .block_cols = 2, .type = type, .grid_rows = 1, .grid_cols = size,
                          .storage = RANKWEAVE_COLUMN_MAJOR};
    rankweave_matrix t = a, odd;
    t.rows = COLS, t.cols = ROWS;
    visit(&a, memory, of_a), visit(&b, OWN_HOST, zero), visit(&t, memory, zero);
    REFUSED(rankweave_redistribute(context, ON_1('C', 'N'), &a, &b), "does not conjugate");
    REFUSED(rankweave_redistribute(context, 'N', ON_1(NULL, &a), &b), "`from` is null");
    REFUSED(rankweave_redistribute(context, 'N', &a, &t), "37x22 matrix cannot be assigned to a 22x37");
    REFUSED(rankweave_redistribute(context, 'N', &a, &a), "overlap");
    odd = b, odd.type = RANKWEAVE_U8;
    REFUSED(rankweave_redistribute(context, 'N', &a, &odd), "one type");
    odd = a, odd.block_cols = 5;
    REFUSED(rankweave_redistribute(context, 'N', &a, &odd), "overlap");
    OK(rankweave_redistribute(context, 'N', &a, &b));
    OK(rankweave_redistribute(context, 'T', &b, &t));
    visit(&b, OWN_HOST, of_a), visit(&t, memory, of_transpose);
    release(memory, a.data), release(OWN_HOST, b.data), release(memory, t.data);
}

static void products(int memory) {
    rankweave_matrix a = {.rows = ROWS, .cols = COLS, .block_rows = 4, .block_cols = 3, .type = F64, .grid_rows = size, .grid_cols = 1};
    rankweave_matrix c = a, odd;
    const double one = 1, none = 0, huge = 1e308;
    double residual = -1;
    int moduli = -1;
    c.rows = COLS;
    visit(&a, memory, of_a), visit(&c, memory, zero);
#define GRAM(alpha, options, residual) rankweave_gemm_with(context, 'T', 'N', alpha, &a, &a, &none, &c, options, residual)
    REFUSED(GRAM(&one, ON_1("pannel=8", NULL), NULL), "panel");
    REFUSED(GRAM(&one, "transfer=sideways", NULL), "stream");
    REFUSED(GRAM(&one, "grid=[1, 1]", NULL), "[P, Q, L]");
    REFUSED(GRAM(&one, "grid=[5, 5, 5]", NULL), "5");
    REFUSED(GRAM(&one, ON_1("panel=8", "panel=4"), NULL), "disagree");
    REFUSED(GRAM(&one, NULL, ON_1(NULL, &residual)), "`residual`");
    REFUSED(GRAM(&huge, NULL, &residual), "too large to verify");
    odd = a, odd.type = RANKWEAVE_I64;
    REFUSED(rankweave_gemm_with(context, 'T', 'N', &one, &odd, &a, &none, &c, NULL, NULL), "`a`: 6 is no type of a product");

    REFUSED(rankweave_start_trace(NULL), "null");
    OK(rankweave_start_trace(context));
    OK(GRAM(&one, "stationary=A; panel=5; look_ahead=1; transfer=stream", &residual));
    HOLDS(residual >= 0 && residual < 1e-15);
    visit(&c, memory, of_gram);
    REFUSED(rankweave_write_trace(context, ON_1(NULL, "trace.json")), "`path` is null");
    OK(rankweave_write_trace(context, "trace.json"));
    release(memory, c.data), c.data = NULL, visit(&c, memory, zero);
    OK(GRAM(&one, NULL, NULL));
    visit(&c, memory, of_gram);
    OK(rankweave_gemm_moduli(&moduli));
    HOLDS(moduli == 0 && strstr(rankweave_gemm_report(), "native, because"));

    release(memory, c.data), c.data = NULL, visit(&c, memory, zero);
    REFUSED(GRAM(&one, "reproducible=true; method=native", NULL), "cannot be native");
    HOLDS(*rankweave_gemm_report() == 0);
    OK(GRAM(&one, "reproducible=true; stationary=B", &residual));
    visit(&c, memory, of_gram);
    OK(rankweave_gemm_moduli(&moduli));
    HOLDS(moduli > 0 && strstr(rankweave_gemm_report(), "int8, with"));
    release(memory, a.data), release(memory, c.data);

    a.type = RANKWEAVE_BF16, a.data = NULL, visit(&a, memory, of_a);
    REFUSED(GRAM(&one, NULL, NULL), "`c` of f32");
    c.type = RANKWEAVE_F32, c.data = NULL, visit(&c, memory, zero);
    OK(rankweave_gemm_with(context, 'T', 'N', &(float){1}, &a, &a, &(float){0}, &c, NULL, &residual));
    visit(&c, memory, of_gram);
    release(memory, a.data), release(memory, c.data);
}

static double of_lower_gram(int64_t i, int64_t j) { return i >= j ? of_gram(i, j) : 0; }

static double of_a_by_gram(int64_t i, int64_t j) {
    double sum = 0;
    for (int l = 0; l < COLS; ++l) sum += of_a(i, l) * of_gram(l, j);
    return sum;
}

/* For real matrices, herk and hemm are syrk and symm. */
static void symmetric_products(int memory, int is_hermitian) {
    rankweave_matrix a = {.rows = ROWS, .cols = COLS, .block_rows = 4, .block_cols = 3, .type = F64, .grid_rows = size, .grid_cols = 1,
                          .storage = is_hermitian ? RANKWEAVE_COLUMN_MAJOR : RANKWEAVE_ROW_MAJOR};
    rankweave_matrix gram = a, c = a;
    const double one = 1, none = 0;
    gram.rows = COLS;
    visit(&a, memory, of_a), visit(&gram, memory, zero), visit(&c, memory, zero);
    REFUSED(rankweave_syrk(context, ON_1('X', 'L'), 'T', &one, &a, &none, &gram, NULL), "`triangle`");
    REFUSED(rankweave_syrk(context, ON_1('U', 'L'), 'T', &one, &a, &none, &gram, NULL), "disagree");
    REFUSED(rankweave_symm(context, ON_1('X', 'R'), 'L', &one, &gram, &a, &none, &c, NULL), "`side`");
    OK((is_hermitian ? rankweave_herk : rankweave_syrk)(context, 'L', is_hermitian ? 'C' : 'T', &one, &a, &none, &gram, NULL));
    visit(&gram, memory, of_lower_gram);
    OK((is_hermitian ? rankweave_hemm : rankweave_symm)(context, 'R', 'L', &one, &gram, &a, &none, &c, NULL));
    visit(&c, memory, of_a_by_gram);
    release(memory, a.data), release(memory, gram.data), release(memory, c.data);
}

int main(int argc, char** argv) {
    HOLDS(argc == 2);
    start(&argc, &argv);
    HOLDS(size >= 3);
    for (int memory = 0; memory < MEMORY_KINDS; ++memory) {
        snprintf(situation, sizeof situation, "memory %d", memory);
        for (int way = 0; way < 2; ++way) {
            redistribution(memory, way ? F64 : RANKWEAVE_I16);
            symmetric_products(memory, way);
        }
        products(memory);
    }
    return finish();
}
