//! Exact arithmetic for products, and the kinds of data that try the int8 engine.

use rand::{Rng, rngs::SmallRng};
use rankweave::ndarray::Array2;
use rankweave::num_complex::Complex64;
use rankweave::{Comm, DistMatrix, Element, Layout, Scalar, ScalarType};

/// A fixed-point number that holds any sum of products of two doubles. Limb i counts 2^(32 i − 2148).
struct LongSum([i128; 136]);

impl LongSum {
    fn add(&mut self, x: f64, y: f64) {
        let parts = |value: f64| {
            assert!(value.is_finite(), "{value}");
            let (exponent, fraction) = (value.to_bits() >> 52 & 0x7ff, value.to_bits() & ((1 << 52) - 1));
            let mantissa = i128::from(if exponent == 0 { fraction } else { fraction | 1 << 52 });
            (if value < 0.0 { -mantissa } else { mantissa }, exponent.max(1) as usize - 1)
        };
        let ((x, x_place), (y, y_place)) = (parts(x), parts(y));
        let (product, place) = (x * y, x_place + y_place);
        self.0[place / 32] += (product & u64::MAX as i128) << (place % 32);
        self.0[place / 32 + 2] += (product >> 64) << (place % 32);
    }

    /// log₂ of its magnitude.
    fn log2(mut self) -> f64 {
        // This leaves each limb within ±2³¹, so that the highest two give the size.
        for index in 0..self.0.len() - 1 {
            let carry = (self.0[index] + (1 << 31)) >> 32;
            self.0[index] -= carry << 32;
            self.0[index + 1] += carry;
        }
        let Some(top) = self.0.iter().rposition(|&limb| limb != 0) else { return f64::NEG_INFINITY };
        let next = if top > 0 { self.0[top - 1] as f64 / 2f64.powi(32) } else { 0.0 };
        (self.0[top] as f64 + next).abs().log2() + 32.0 * top as f64 - 2148.0
    }
}

pub fn is_double<T: Scalar>() -> bool {
    matches!(T::TYPE, ScalarType::F64 | ScalarType::C128)
}

/// The largest error of `c` as the product of `a` and `b`, in units of u |A||B|. Errors below the smallest subnormal do not count.
pub fn error_in_units<T: Scalar>(a: &Array2<T>, b: &Array2<T>, c: &Array2<T>) -> f64 {
    let (bits, smallest) = if is_double::<T>() { (53.0, -1074.0) } else { (24.0, -149.0) };
    let error = |((i, j), found): ((usize, usize), &T)| {
        let [mut re, mut im, mut size] = [(); 3].map(|()| LongSum([0; 136]));
        re.add(found.widen().re, -1.0);
        im.add(found.widen().im, -1.0);
        for (x, y) in a.row(i).iter().zip(b.column(j)).map(|(x, y)| (x.widen(), y.widen())) {
            re.add(x.re, y.re);
            size.add(x.norm(), y.norm());
            if T::TYPE.is_complex() {
                re.add(-x.im, y.im);
                im.add(x.re, y.im);
                im.add(x.im, y.re);
            }
        }
        let size = size.log2();
        let [re, im] = [re, im]
            .map(LongSum::log2)
            .map(|log| if log <= smallest { 0.0 } else { (log - size + bits).exp2() });
        re.hypot(im)
    };
    c.indexed_iter().map(error).max_by(f64::total_cmp).unwrap_or(0.0)
}

#[track_caller]
pub fn assert_within_bound<T: Scalar>(a: &Array2<T>, b: &Array2<T>, c: &Array2<T>, what: &str) {
    let (error, bound) = (error_in_units(a, b, c), (a.ncols() as f64).sqrt().max(4.0));
    assert!(error <= bound, "{what} in {}: the error is {error} u, and the bound {bound}", T::TYPE);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Uniform,
    /// Each element has an exponent of its own, within this many bits of 0.
    Wide(f64),
    /// A D and D⁻¹ B, where D spans this many bits either way.
    Graded(f64),
    /// The rows of A and the columns of B span most of the type's range.
    ScaledLines,
    /// The second half of each sum takes back the first.
    Cancelling,
    AllEqual,
    ZeroLines,
    Sparse,
    Triangular,
    /// The results are subnormal, and so is A.
    Subnormal,
}

impl Data {
    /// Those that the guard passes without `reproducible`.
    pub const TAME: [Self; 9] = [
        Self::Uniform,
        Self::Wide(8.0),
        Self::ScaledLines,
        Self::Cancelling,
        Self::AllEqual,
        Self::ZeroLines,
        Self::Sparse,
        Self::Triangular,
        Self::Subnormal,
    ];

    pub fn operands<T: Scalar>(self, rng: &mut SmallRng, [m, n, k]: [usize; 3]) -> [Array2<T>; 2] {
        let range: f64 = if is_double::<T>() { 1022.0 } else { 126.0 };
        // The division fills the mantissas of the small values too.
        let uniform = |rng: &mut SmallRng| {
            Complex64::new(rng.random_range(-3.0..3.0), rng.random_range(-3.0..3.0)) / 3.0
        };
        // Both are made as lines along k. `sign` is 1 for A and −1 for B.
        let mut lines = |count: usize, sign: f64| {
            let (same, scales) =
                (uniform(rng), Vec::from_iter((0..count).map(|_| rng.random_range(-0.4..0.4) * range)));
            let mut lines = Array2::from_shape_fn((count, k), |(line, inner)| {
                let value = uniform(rng);
                T::narrow(match self {
                    Self::Wide(bits) => value * rng.random_range(-bits..bits).exp2(),
                    Self::Graded(bits) => {
                        value * (sign * bits * (2.0 * inner as f64 / k as f64 - 1.0)).exp2()
                    }
                    Self::ScaledLines => value * scales[line].exp2(),
                    Self::AllEqual => same,
                    Self::ZeroLines if line % 3 == 1 => Complex64::ZERO,
                    Self::Sparse if rng.random_bool(0.9) => Complex64::ZERO,
                    Self::Triangular if sign * (inner as f64 - line as f64) > 0.0 => Complex64::ZERO,
                    Self::Subnormal if sign > 0.0 => value * (-range).exp2() / 1024.0,
                    _ => value,
                })
            });
            for (line, inner) in (0..count).flat_map(|line| (0..k / 2).map(move |inner| (line, inner))) {
                if self == Self::Cancelling {
                    lines[[line, k - 1 - inner]] = T::narrow(sign * lines[[line, inner]].widen());
                }
            }
            lines
        };
        [lines(m, 1.0), lines(n, -1.0).reversed_axes()]
    }
}

pub fn distributed<T: Element>(
    comm: &Comm,
    layout: &Layout,
    whole: &Array2<T>,
    on_host: bool,
) -> DistMatrix<T> {
    let mut matrix =
        if on_host { DistMatrix::zeros_on_host(comm, layout) } else { DistMatrix::zeros(comm, layout) }
            .unwrap();
    matrix.fill(|i, j| whole[[i, j]]).unwrap();
    matrix
}

/// The bits of all the elements, row by row.
pub fn bits<T: Element>(matrix: &Array2<T>) -> Vec<u8> {
    matrix.iter().flat_map(|value| bytemuck::bytes_of(value).to_owned()).collect()
}

#[test]
fn the_exact_error_is_that_of_hand_worked_cases() {
    let one = |values: &[f64]| Array2::from_shape_vec((1, values.len()), values.to_vec()).unwrap();
    let (a, b) = (one(&[1e300, 3.0, -1e300]), one(&[1e-300, 2.0, 1e-300]).reversed_axes());
    assert_eq!(error_in_units(&a, &b, &one(&[6.0])), 0.0);
    // One step from 6 is 2⁻⁵⁰, and |A||B| is 8.
    for wrong in [6f64.next_up(), 6f64.next_down()] {
        assert!((error_in_units(&a, &b, &one(&[wrong])) - 1.0).abs() < 1e-6);
    }
}
