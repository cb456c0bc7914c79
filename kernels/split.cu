// Scales lines to integers, and writes their residues as int8. It follows lines.cu.
// `src/linalg/int8/split.rs` describes the call, and does the same on the host.

constexpr int MOST_MODULI = 32;
// Adding it to a double below 2^51 rounds that to an integer, which is then in the low bits of the sum.
constexpr double MAGIC = 0x1.8p52;

struct Modulus {
    double inverse;
    // The residues of 2^36 and 2^72.
    double middle, high;
    long long value;
};

struct Split {
    Lines lines;
    Rect shifts;
    // The first plane, with its padding.
    Rect plane;
    u64 plane_stride, moduli;
    // With `digit_bits` 0, the integers are taken whole.
    u64 digit_offset, digit_bits;
    u64 are_short, is_bricks;
    Modulus modulus[MOST_MODULI];
};

// A block takes a tile of so many lines and elements through shared memory, which makes the way that they run immaterial.
constexpr int TILE_LINES = 128 / (PARTS * (sizeof(Real) < 4 ? 4 : sizeof(Real))), TILE_DEPTH = 128;
// Consecutive blocks take so many tiles along the same lines, so that both reads and writes come in long runs.
constexpr unsigned RUN = 16;
// The residues that a thread writes in one word.
constexpr int PACKED = 4;

// An integer of up to 110 bits, as high * 2^72 + middle * 2^36 + low. A short one has no high limb.
template <bool IS_SHORT>
struct Limbs {
    double high, middle, low;

    __device__ void set(double integer) {
        high = IS_SHORT ? 0 : fma(integer, 0x1p-72, MAGIC) - MAGIC;
        const double rest = IS_SHORT ? integer : fma(high, -0x1p72, integer);
        middle = fma(rest, 0x1p-36, MAGIC) - MAGIC;
        low = fma(middle, -0x1p36, rest);
    }

    // An integer below 2^46 that has the same residue.
    __device__ double folded(const Modulus& modulus) const {
        const double lower = fma(middle, modulus.middle, low);
        return IS_SHORT ? lower : fma(high, modulus.high, lower);
    }
};

// The low byte is the residue of least magnitude.
__device__ inline unsigned residue(double folded, const Modulus& modulus) {
    const unsigned quotient = __double2loint(fma(folded, modulus.inverse, MAGIC));
    return __double2loint(folded + MAGIC) - quotient * (unsigned)modulus.value;
}

__device__ inline unsigned packed_residues(const double (&folded)[PACKED], const Modulus& modulus) {
    const unsigned low = __byte_perm(residue(folded[0], modulus), residue(folded[1], modulus), 0x40);
    const unsigned high = __byte_perm(residue(folded[2], modulus), residue(folded[3], modulus), 0x40);
    return __byte_perm(low, high, 0x5410);
}

__device__ inline double digit_of(double integer, const Split& call) {
    if (call.digit_bits == 0) return integer;
    const double upper = trunc(PowerOfTwo(-(int)call.digit_offset).times(integer));
    const double above = trunc(PowerOfTwo(-(int)call.digit_bits).times(upper));
    return upper - PowerOfTwo(call.digit_bits).times(above);
}

// As `Packing::place_in_bricks` on the host.
__device__ inline u64 place_in_bricks(u64 line, u64 index, u64 width) {
    return ((line / 128 * (width / 128) + index / 128) * 128 + line % 128) * 128 + (index % 128 ^ line % 8 * 16);
}

// For the PACKED elements of a line from `index` on.
template <bool IS_SHORT>
__device__ inline void write_residues(const Split& call, const Real* elements, u64 line, u64 index) {
    const PowerOfTwo scale(line < call.lines.count ? call.shifts.row<int>(0)[line] : 0);
    Limbs<IS_SHORT> re[PACKED], im[PACKED];
#pragma unroll
    for (int i = 0; i < PACKED; i++) {
        const Number number = call.lines.load(elements + i * PARTS);
        re[i].set(digit_of(rint(scale.times(number.re)), call));
        if (PARTS == 2) im[i].set(digit_of(rint(scale.times(number.im)), call));
    }
    char* out = call.is_bricks ? call.plane.row<char>(0) + place_in_bricks(line, index, call.plane.width)
                               : call.plane.row<char>(line) + index;
    const u64 part_stride = call.moduli * call.plane_stride;
#pragma unroll 2
    for (int t = 0; t < call.moduli; t++, out += call.plane_stride) {
        const Modulus modulus = call.modulus[t];
        double of_re[PACKED], of_im[PACKED], of_both[PACKED];
#pragma unroll
        for (int i = 0; i < PACKED; i++) {
            of_re[i] = re[i].folded(modulus);
            if (PARTS == 2) of_im[i] = im[i].folded(modulus), of_both[i] = of_re[i] + of_im[i];
        }
        *(unsigned*)out = packed_residues(of_re, modulus);
        if (PARTS == 2) {
            *(unsigned*)(out + part_stride) = packed_residues(of_im, modulus);
            *(unsigned*)(out + 2 * part_stride) = packed_residues(of_both, modulus);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) split(const Split call) {
    __shared__ Real tile[TILE_LINES][TILE_DEPTH + 1][PARTS];
    const Lines& lines = call.lines;
    const unsigned bands = (call.plane.rows + TILE_LINES - 1) / TILE_LINES;
    const unsigned run = min((u64)RUN, (call.plane.width + TILE_DEPTH - 1) / TILE_DEPTH);
    const u64 first_line = (u64)(blockIdx.x / run % bands) * TILE_LINES;
    const u64 first_index = (u64)(blockIdx.x / run / bands * run + blockIdx.x % run) * TILE_DEPTH;
    if (first_index >= call.plane.width) return;

#pragma unroll
    for (int round = 0; round < TILE_LINES * TILE_DEPTH / THREADS; round++) {
        const int at = round * THREADS + threadIdx.x;
        const int line = lines.rows_are_lines ? at / TILE_DEPTH : at % TILE_LINES;
        const int index = lines.rows_are_lines ? at % TILE_DEPTH : at / TILE_LINES;
        const bool exists = first_line + line < lines.count && first_index + index < lines.depth;
        const Real* element = lines.address(first_line + line, first_index + index);
        for (int part = 0; part < PARTS; part++) tile[line][index][part] = exists ? element[part] : Real(0);
    }
    __syncthreads();

    constexpr int LANES = TILE_DEPTH / PACKED;
    const int index = threadIdx.x % LANES * PACKED;
    if (first_index + index >= call.plane.width) return;
    for (int line = threadIdx.x / LANES; line < TILE_LINES && first_line + line < call.plane.rows; line += THREADS / LANES) {
        if (call.are_short) write_residues<true>(call, tile[line][index], first_line + line, first_index + index);
        else write_residues<false>(call, tile[line][index], first_line + line, first_index + index);
    }
}
