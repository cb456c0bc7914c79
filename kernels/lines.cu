// A matrix seen as lines, as the host's `Lines` describes it. It follows rect.cu.
//
// The compiler's options define one of ELEMENT_F16, ELEMENT_BF16, ELEMENT_F32, ELEMENT_F64, ELEMENT_C64 and ELEMENT_C128.

#if defined(ELEMENT_F64) || defined(ELEMENT_C128)
typedef double Real;
#elif defined(ELEMENT_F32) || defined(ELEMENT_C64)
typedef float Real;
#else
typedef unsigned short Real;
#endif

#if defined(ELEMENT_C64) || defined(ELEMENT_C128)
constexpr int PARTS = 2;
#else
constexpr int PARTS = 1;
#endif

constexpr int THREADS = 256;

__device__ inline double widen(Real stored) {
#if defined(ELEMENT_BF16)
    return __uint_as_float((unsigned)stored << 16);
#elif defined(ELEMENT_F16) && defined(__HIP__)
    return (float)__builtin_bit_cast(_Float16, stored);
#elif defined(ELEMENT_F16)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
#else
    return stored;
#endif
}

// `im` is 0 for a real type.
struct Number {
    double re, im;
};

// value * 2^exponent, for an exponent of up to twice the range of a double. It rounds at most once.
struct PowerOfTwo {
    double first, second;

    __device__ explicit PowerOfTwo(int exponent) {
        first = __longlong_as_double((long long)(1023 + exponent / 2) << 52);
        second = __longlong_as_double((long long)(1023 + exponent - exponent / 2) << 52);
    }

    __device__ double times(double value) const { return value * first * second; }
};

struct Lines {
    Rect rect;
    // The number of lines, and of elements in each.
    u64 count, depth;
    u64 rows_are_lines, is_conjugated;

    __device__ const Real* address(u64 line, u64 index) const {
        return rows_are_lines ? rect.row<Real>(line) + PARTS * index : rect.row<Real>(index) + PARTS * line;
    }

    __device__ Number load(const Real* element) const {
        const double im = PARTS == 2 ? widen(element[PARTS - 1]) : 0.0;
        return {widen(element[0]), PARTS == 2 && is_conjugated ? -im : im};
    }
};

// A thread's share of a pass over all elements. Each block takes one segment, of `span` elements, of several lines. The
// threads that share a line are its *lanes*. Neighbouring threads read neighbouring memory, whichever way the lines run.
struct Walk {
    u64 line, segment;
    unsigned lane, lanes;

    __device__ explicit Walk(const Lines& lines) {
        const unsigned across = threadIdx.x % 32, down = threadIdx.x / 32;
        lanes = lines.rows_are_lines ? 32 : THREADS / 32;
        lane = lines.rows_are_lines ? across : down;
        const unsigned per_block = THREADS / lanes, bands = (lines.count + per_block - 1) / per_block;
        line = (u64)(blockIdx.x % bands) * per_block + (lines.rows_are_lines ? down : across);
        segment = blockIdx.x / bands;
    }

    // Calls visit(index, number) for this thread's elements. Its line must exist.
    template <typename Visit>
    __device__ void run(const Lines& lines, u64 span, Visit visit) const {
        const u64 first = segment * span + lane, end = min((segment + 1) * span, lines.depth);
        const u64 step = lanes * (lines.rows_are_lines ? PARTS * sizeof(Real) : lines.rect.pitch);
        const unsigned count = first < end ? (end - first + lanes - 1) / lanes : 0;
        const char* start = (const char*)lines.address(line, first);
        // The loads of a batch are all in flight before the first is used.
        constexpr unsigned BATCH = 8 / PARTS;
        unsigned done = 0;
        for (; done + BATCH <= count; done += BATCH) {
            Number batch[BATCH];
#pragma unroll
            for (unsigned i = 0; i < BATCH; i++) batch[i] = lines.load((const Real*)(start + (done + i) * step));
#pragma unroll
            for (unsigned i = 0; i < BATCH; i++) visit(first + (u64)(done + i) * lanes, batch[i]);
        }
        for (; done < count; done++) visit(first + (u64)done * lanes, lines.load((const Real*)(start + done * step)));
    }
};
