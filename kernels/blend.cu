// to = alpha from + beta to, on all of a tile or on a triangle. It follows rect.cu.
// Written for CUDA and HIP alike. The host's side is `array/blend.rs`, which has the same fields.

// The columns of a row that are written. If `real_column` is among them, that element loses its imaginary part.
struct RowSpan {
    u64 start, end, real_column;
};

struct Blend {
    Rect from, to;
    // One for each row.
    const RowSpan* spans;
    double alpha[2], beta[2];
    u64 conjugates, is_double, is_complex;
};

template <typename Real>
struct Value {
    Real re, im;
};

// A factor of 0 hides even a NaN, and a real one cannot turn an infinity into one.
template <typename Real>
__device__ Value<Real> scaled(const double (&factor)[2], const Real* element, bool is_complex, bool conjugates) {
    const Real re = (Real)factor[0], im = (Real)factor[1];
    if (re == 0 && im == 0) return {0, 0};
    const Real x = element[0], y = !is_complex ? 0 : conjugates ? -element[1] : element[1];
    if (im == 0) return {x * re, y * re};
    return {x * re - y * im, x * im + y * re};
}

// A block takes a row at a time.
template <typename Real>
__device__ void blend_rows(const Blend& call) {
    const u64 parts = call.is_complex ? 2 : 1;
    const bool has_beta = call.beta[0] != 0 || call.beta[1] != 0;
    for (u64 row = blockIdx.x; row < call.to.rows; row += gridDim.x) {
        const RowSpan span = call.spans[row];
        for (u64 column = span.start + threadIdx.x; column < span.end; column += blockDim.x) {
            Real* to = call.to.row<Real>(row) + parts * column;
            Value<Real> sum = scaled(call.alpha, call.from.row<Real>(row) + parts * column, call.is_complex, call.conjugates);
            if (has_beta) {
                const Value<Real> old = scaled(call.beta, to, call.is_complex, false);
                sum = {sum.re + old.re, sum.im + old.im};
            }
            to[0] = sum.re;
            if (call.is_complex) to[1] = column == span.real_column ? 0 : sum.im;
        }
    }
}

extern "C" __global__ void blend(const Blend call) {
    if (call.is_double) blend_rows<double>(call);
    else blend_rows<float>(call);
}
