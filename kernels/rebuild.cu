// Rebuilds exact integers from products of residues, adds them up, and rounds them into C. It follows lines.cu.
// `src/linalg/int8/rebuild.rs` describes the call, and must get the same bits.
//
// The compiler's options define MODULI, which may be 0, LIMBS and WORDS, and BRICKS as 1 if the sums are the bytes of
// hopper_gemm.cu.

constexpr int MOST_MODULI = 32, MOST_LIMBS = 7, LIMB_BITS = 37;
constexpr double MAGIC = 0x1.8p52;

struct Weights {
    double modulus[MOST_MODULI], inverse[MOST_MODULI], fraction[MOST_MODULI];
    double limb[MOST_MODULI][MOST_LIMBS];
    double product[MOST_LIMBS];
};

struct Rebuild {
    u64 rows, cols;
    Rect sums;
    u64 plane_stride, offset;
    Rect addends;
    u64 addend_count, addend_stride;
    // The result goes to `c`, unless that has no rows.
    Rect wide, c;
    Rect row_shifts, col_shifts;
    Number alpha, beta;
    Weights weights;
};

// An integer in two's complement, lowest word first.
struct Wide {
    u64 word[WORDS];

    __device__ void add(const Wide& other) {
        u64 carry = 0;
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const u64 partial = word[i] + other.word[i], total = partial + carry;
            carry = (partial < other.word[i]) | (total < partial);
            word[i] = total;
        }
    }

    __device__ void add(long long value) {
        Wide other;
#pragma unroll
        for (int i = 0; i < WORDS; i++) other.word[i] = i == 0 ? value : value >> 63;
        add(other);
    }

    // By 1 to 63 bits.
    __device__ void shift_left(int bits) {
#pragma unroll
        for (int i = WORDS - 1; i > 0; i--) word[i] = word[i] << bits | word[i - 1] >> (64 - bits);
        word[0] <<= bits;
    }

    // The nearest double to this integer times 2^exponent.
    __device__ double rounded(int exponent) const {
        const bool is_negative = (long long)word[WORDS - 1] < 0;
        Wide size;
#pragma unroll
        for (int i = 0; i < WORDS; i++) size.word[i] = is_negative ? ~word[i] : word[i];
        size.add((long long)is_negative);

        // The highest word that is not 0, the one below it, and whether any below those is not 0.
        u64 high = size.word[0], low = 0, rest = 0, below = 0;
        int position = 0;
#pragma unroll
        for (int i = 1; i < WORDS; i++) {
            if (size.word[i] != 0) high = size.word[i], low = size.word[i - 1], rest = below, position = 64 * i;
            below |= size.word[i - 1];
        }
        if (high == 0) return 0;
        const int zeros = __clzll(high);
        const u64 top = high << zeros | low >> 1 >> (63 - zeros) | (u64)((low << zeros | rest) != 0);
        const double value = PowerOfTwo(max(-1200, min(exponent + position - zeros, 1100))).times((double)top);
        return is_negative ? -value : value;
    }
};

__device__ inline double nearest(double value) { return (value + MAGIC) - MAGIC; }

// The integer of least magnitude that is congruent to each of the sums, by the Chinese Remainder Theorem. The residues are
// below 2^9, so the columns are exact.
__device__ inline Wide from_residues(const int* sums, const Weights& weights) {
    Wide integer = {};
    if (MODULI == 0) return integer;
    double multiples = 0, column[LIMBS] = {};
#pragma unroll
    for (int t = 0; t < MODULI; t++) {
        // Putting the bits under an exponent is quicker than a conversion.
        double residue = __hiloint2double(0x43300000, sums[t] + 0x80000000) - (0x1p52 + 0x1p31);
        if (!BRICKS) residue = fma(-nearest(residue * weights.inverse[t]), weights.modulus[t], residue);
        multiples = fma(residue, weights.fraction[t], multiples);
#pragma unroll
        for (int j = 0; j < LIMBS; j++) column[j] = fma(residue, weights.limb[t][j], column[j]);
    }
    const double quotient = nearest(multiples);
#pragma unroll
    for (int j = LIMBS - 1; j >= 0; j--) {
        integer.shift_left(LIMB_BITS);
        integer.add((long long)fma(-quotient, weights.product[j], column[j]));
    }
    return integer;
}

// alpha * product + beta * old. Every sum is an fma, so the compiler has nothing to contract. A real factor does
// not mix the parts, of which one may be infinite.
__device__ inline Number combine(const Rebuild& call, Number product, const Real* old) {
    const Number alpha = call.alpha, beta = call.beta;
    const bool reads_c = beta.re != 0 || beta.im != 0;
    if (PARTS == 1) return {reads_c ? fma(alpha.re, product.re, beta.re * old[0]) : alpha.re * product.re, 0};
    Number sum = {0, 0};
    if (reads_c) {
        const double re = old[0], im = old[PARTS - 1];
        sum = beta.im == 0 ? Number{beta.re * re, beta.re * im} : Number{fma(beta.re, re, -beta.im * im), fma(beta.re, im, beta.im * re)};
    }
    if (alpha.im != 0) sum = {fma(-alpha.im, product.im, sum.re), fma(alpha.im, product.re, sum.im)};
    return {fma(alpha.re, product.re, sum.re), fma(alpha.re, product.im, sum.im)};
}

// Processors differ in the NaN that they make.
__device__ inline Real narrow(double value) {
    if (value == value) return value;
    return sizeof(Real) == 8 ? (Real)__longlong_as_double(0x7ff8000000000000) : (Real)__uint_as_float(0x7fc00000);
}

__device__ inline void rebuild_one(const Rebuild& call, u64 row, u64 col) {
    int sums[PARTS][MODULI + 1];
    // As `Packing::place_of_sum` on the host.
    const u64 place = BRICKS ? col / 64 * 64 + col % 8 / 2 * 16 + col % 64 / 8 * 2 + col % 2 : col * sizeof(int);
    const auto plane = [&](int index) {
        const unsigned char* sum = call.sums.row<unsigned char>(row) + place + index * call.plane_stride;
        return BRICKS ? *sum : *(const int*)sum;
    };
#pragma unroll
    for (int t = 0; t < MODULI; t++) {
        sums[0][t] = plane(t);
        if (PARTS == 2) {
            const int of_im = plane(MODULI + t);
            sums[PARTS - 1][t] = plane(2 * MODULI + t) - sums[0][t] - of_im;
            sums[0][t] -= of_im;
        }
    }

    double product[2] = {};
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        Wide total = from_residues(sums[part], call.weights);
#pragma unroll 1
        for (int left = call.offset; left > 0; left -= 32) total.shift_left(min(left, 32));
        const char* addend = (const char*)(call.addends.row<Wide>(row) + col * PARTS + part);
#pragma unroll 1
        for (int i = 0; i < call.addend_count; i++) total.add(*(const Wide*)(addend + i * call.addend_stride));
        if (call.c.rows == 0) {
            call.wide.row<Wide>(row)[col * PARTS + part] = total;
        } else {
            product[part] = total.rounded(-call.row_shifts.row<int>(0)[row] - call.col_shifts.row<int>(0)[col]);
        }
    }
    if (call.c.rows == 0) return;
    Real* element = call.c.row<Real>(row) + col * PARTS;
    const Number result = combine(call, {product[0], product[1]}, element);
    element[0] = narrow(result.re);
    if (PARTS == 2) element[PARTS - 1] = narrow(result.im);
}

// Room for four blocks leaves the registers to have all of an element's loads in flight.
extern "C" __global__ void __launch_bounds__(THREADS, PARTS * WORDS > 2 ? 2 : 4) rebuild(const Rebuild call) {
    const u64 col = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (col >= call.cols) return;
    for (u64 row = blockIdx.y; row < call.rows; row += gridDim.y) rebuild_one(call, row, col);
}
