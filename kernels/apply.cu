// The matrix-vector product of the check. It follows lines.cu. `src/linalg/check/apply.rs` defines the fields.

struct Partial {
    double re, im, weighted, terms;
    u64 largest;
};

struct RowSums {
    Partial total;
    double running;
};

struct Apply {
    Lines lines;
    // Three rows: the real parts, the imaginary parts and the weights.
    Rect factors;
    // A row for each segment, and in it an entry for each line.
    Rect partials;
    Rect rows;
    u64 span;
};

__device__ inline Partial operator+(const Partial& one, const Partial& other) {
    return {one.re + other.re, one.im + other.im, one.weighted + other.weighted, one.terms + other.terms, max(one.largest, other.largest)};
}

extern "C" __global__ void __launch_bounds__(THREADS) apply(const Apply call) {
    __shared__ Partial of_thread[THREADS];
    const Walk walk(call.lines);
    const bool has_line = walk.line < call.lines.count;
    Partial own = {};
    if (has_line) {
        walk.run(call.lines, call.span, [&](u64 index, Number number) {
            const Number factor = {call.factors.row<double>(0)[index], PARTS == 2 ? call.factors.row<double>(1)[index] : 0.0};
            const double weight = call.factors.row<double>(2)[index];
            own.re += number.re * factor.re;
            own.weighted += fabs(number.re) * weight;
            own.terms += PARTS == 2 ? (fabs(number.re) + fabs(number.im)) * (fabs(factor.re) + fabs(factor.im)) : fabs(number.re) * fabs(factor.re);
            own.largest = max(own.largest, (u64)__double_as_longlong(fabs(number.re)));
            if (PARTS == 2) {
                own.re -= number.im * factor.im;
                own.im += number.re * factor.im + number.im * factor.re;
                own.weighted += fabs(number.im) * weight;
                own.largest = max(own.largest, (u64)__double_as_longlong(fabs(number.im)));
            }
        });
    }
    of_thread[threadIdx.x] = own;
    __syncthreads();
    if (!has_line || walk.lane != 0) return;
    const unsigned to_next_lane = call.lines.rows_are_lines ? 1 : 32;
    for (unsigned lane = 1; lane < walk.lanes; lane++) own = own + of_thread[threadIdx.x + lane * to_next_lane];
    call.partials.row<Partial>(walk.segment)[walk.line] = own;
}

extern "C" __global__ void __launch_bounds__(THREADS) add_segments(const Apply call) {
    const u64 line = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (line >= call.lines.count) return;
    RowSums sums = {};
    for (u64 segment = 0; segment < call.partials.rows; segment++) {
        const Partial partial = call.partials.row<Partial>(segment)[line];
        sums = {sums.total + partial, sums.running + fabs(partial.re) + fabs(partial.im)};
    }
    call.rows.row<RowSums>(0)[line] = sums;
}
