// The two passes that summarise each line for the int8 engine's guard. It follows lines.cu.
// `src/linalg/int8/summary.rs` defines the fields, and must get the same bits.

struct Summary {
    u64 largest, negated_smallest, negated_grain;
    u64 sum, squares, logs, significant;
};

struct Summarise {
    Lines lines;
    Rect summaries;
    u64 span, precision;
};

constexpr int SIGNIFICANT_BITS = 40;

__device__ inline u64 bits_of(double value) { return __double_as_longlong(value); }

__device__ inline u64 magnitude_bits(double value) { return bits_of(value) & ~0ull >> 1; }

// The bits of the value of the lowest bit that is set.
__device__ inline u64 grain_bits(u64 magnitude) {
    if (magnitude << 12 == 0) return magnitude;
    return bits_of(__longlong_as_double(magnitude) - __longlong_as_double(magnitude & (magnitude - 1)));
}

extern "C" __global__ void __launch_bounds__(THREADS) find_extremes(const Summarise call) {
    const Walk walk(call.lines);
    if (walk.line >= call.lines.count) return;
    u64 largest = 0, smallest = 0, grain = 0;
    walk.run(call.lines, call.span, [&](u64, Number number) {
        const u64 re = magnitude_bits(number.re), im = magnitude_bits(number.im), size = max(re, im);
        largest = max(largest, size);
        smallest = max(smallest, 0 - size);
        grain = max(grain, max(0 - grain_bits(re), 0 - grain_bits(im)));
    });
    if (largest == 0) return;
    Summary* summary = call.summaries.row<Summary>(0) + walk.line;
    atomicMax(&summary->largest, largest);
    atomicMax(&summary->negated_smallest, smallest);
    atomicMax(&summary->negated_grain, grain);
}

extern "C" __global__ void __launch_bounds__(THREADS) add_magnitudes(const Summarise call) {
    const Walk walk(call.lines);
    if (walk.line >= call.lines.count) return;
    Summary* summary = call.summaries.row<Summary>(0) + walk.line;
    const u64 largest = summary->largest;
    if (largest == 0 || largest >> 52 == 2047) return;
    const int top = largest >> 52 ? (int)(largest >> 52) - 1022 : 64 - __clzll(largest) - 1074;
    const PowerOfTwo to_units((int)call.precision - top);

    u64 sum = 0, squares = 0, logs = 0, significant = 0;
    walk.run(call.lines, call.span, [&](u64, Number number) {
        const double re = to_units.times(fabs(number.re)), im = PARTS == 2 ? to_units.times(fabs(number.im)) : 0.0;
        // These products and their sum are exact.
        const unsigned units = PARTS == 2 ? sqrt(floor(re) * floor(re) + floor(im) * floor(im)) : re;
        const int log = (int)(bits_of(PARTS == 2 ? fmax(re, im) : re) >> 44) - ((1023 - SIGNIFICANT_BITS) << 8);
        sum += units;
        squares += (u64)units * units;
        logs += max(log, 0);
        significant += log >= 0;
    });
    if (significant == 0) return;
    atomicAdd(&summary->sum, sum);
    atomicAdd(&summary->squares, squares);
    atomicAdd(&summary->logs, logs);
    atomicAdd(&summary->significant, significant);
}
