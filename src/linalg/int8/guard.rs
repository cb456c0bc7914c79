//! The guard: how finely each line must be rounded for the product to be within its bound. Pure.
//!
//! Line i is multiplied by 2^shift, and rounded to integers. That moves an element by at most δ. Write L for an entry of |A||B|.
//! The error that line i of A causes in an entry is at most ε L if any of these holds, and likewise for B:
//!
//! - All its elements are integers already.
//! - δ ≤ ε × its smallest element but 0.
//! - δ ≤ ε κ μ, where μ is the mean magnitude in the line, and every L is at least κ k μ(A's line) μ(B's line).
//!
//! `docs/int8.md` derives the two bounds for κ. All arithmetic here is IEEE's, on numbers that do not depend on the grid.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::exponent::{bits_above, exp2_from_below, log2_from_below, power, scaled};
use super::summary::{LOG_STEPS, SIGNIFICANT_BITS, Summary, precision};
use crate::element::ScalarType;
use crate::layout::Side;
use crate::linalg::product::Product;
use crate::linalg::roles::PerOperand;

/// Lines whose sizes, apart from 0, lie within 2 to this power can always be multiplied.
pub(super) const MOST_SPREAD: i32 = 256;
/// Every bound that is computed in floating point is made looser by this factor, which covers its own rounding.
const MARGIN: f64 = 1.0 + 1e-6;
/// The ways to divide the allowed error: the share of the product's first operand. Shifts are whole, so an uneven one may
/// need a bit less in all.
pub(super) const SHARES: [f64; 3] = [0.5, 0.38, 0.62];

/// What a product asks of the guard.
#[derive(Clone, Copy)]
pub(in crate::linalg) struct Demand {
    /// The type of the result.
    pub scalar: ScalarType,
    /// The k of the whole product, which sets the bound.
    pub k: usize,
    /// How often the result is rounded afterwards. Each takes one u from the bound.
    pub roundings: usize,
    /// Whether integers that are too long for the moduli may be cut into digits.
    pub allows_digits: bool,
    /// Whether sums may come near the end of the type's range, where the order of a native sum decides what overflows.
    pub allows_overflow: bool,
    /// Whether A and B have changed places since the caller named them. The result must not depend on that.
    pub is_swapped: bool,
}

impl Demand {
    /// For an engine that rounds the exact product once, and once more when it multiplies by alpha.
    pub fn of(product: &Product, k: usize) -> Self {
        Self {
            scalar: product.scalar,
            k,
            roundings: 2,
            allows_digits: product.tuning.reproducible,
            allows_overflow: product.tuning.demands_int8(),
            is_swapped: product.is_swapped,
        }
    }

    /// The operand that the caller named first, and then the other.
    pub(super) fn sides(&self) -> [Side; 2] {
        if self.is_swapped { [Side::B, Side::A] } else { Side::BOTH }
    }

    /// The relative error that rounding both operands may cause.
    fn allowed_error(&self) -> f64 {
        let units = (self.k as f64).sqrt().max(4.0) - self.roundings as f64;
        let allowed = units * self.scalar.epsilon() / 2.0;
        // This makes room for the product of the operands' errors, and for that of the error and the later roundings.
        allowed / (1.0 + allowed + self.roundings as f64 * self.scalar.epsilon()) / MARGIN
    }
}

/// Why the engine does not take a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::linalg) enum Refusal {
    /// An operand, by the caller's name for it, holds NaN or infinity.
    NotFinite(char),
    /// An operand's integers would be too long. The sizes in one of its lines span 2 to the power `spread`.
    TooWide {
        operand: char,
        spread: i32,
        allows_digits: bool,
    },
    MayOverflow,
    /// The roundings between the panels would use up the bound.
    TooManyPanels,
    /// The guard passes with this many moduli, but they would be slower than the native GEMM, or do not fit in memory.
    TooManyModuli(usize),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NotFinite(operand) => write!(f, "{operand} holds NaN or infinity"),
            Self::TooWide { operand, spread, allows_digits } => {
                let line = if operand == 'A' { "row" } else { "column" };
                write!(f, "the guard fails, as the magnitudes in a {line} of op({operand}) span 2^{spread}")?;
                if allows_digits { write!(f, ", and the limit is 2^{MOST_SPREAD}") } else { Ok(()) }
            }
            Self::MayOverflow => f.write_str("the sums may overflow"),
            Self::TooManyPanels => f.write_str("the guard fails, as the panels are too narrow"),
            Self::TooManyModuli(moduli) => {
                write!(f, "the guard asks for {moduli} moduli, which would be slower")
            }
        }
    }
}

/// The worst of an operand's lines in each respect. Lines of zeros do not count.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Overview {
    pub is_finite: bool,
    /// Whether all elements are integers.
    is_whole: bool,
    /// All sizes are below 2 to this power.
    top: i32,
    /// log₂ of the largest ratio of sizes within a line, roughly.
    pub spread: i32,
    /// The least ratio of the mean of the rounded magnitudes to μ.
    fullness: f64,
    /// The largest ratio of their standard deviation to μ, squared.
    variance: f64,
    /// The largest share of elements that are not significant.
    gaps: f64,
    /// The largest sum over the significant elements of log₂(2^top of the line / size), divided by k.
    deficit: f64,
    /// The least log₂(2^top of the line / μ) − that line's deficit. Without gaps it is log₂(geometric mean / μ).
    evenness: f64,
}

impl Overview {
    pub const EMPTY: Self = Self {
        is_finite: true,
        is_whole: true,
        top: -1074,
        spread: 0,
        fullness: 1.0,
        variance: 0.0,
        gaps: 0.0,
        deficit: 0.0,
        evenness: 64.0,
    };

    #[inline]
    pub fn merge(self, other: Self) -> Self {
        Self {
            is_finite: self.is_finite && other.is_finite,
            is_whole: self.is_whole && other.is_whole,
            top: self.top.max(other.top),
            spread: self.spread.max(other.spread),
            fullness: self.fullness.min(other.fullness),
            variance: self.variance.max(other.variance),
            gaps: self.gaps.max(other.gaps),
            deficit: self.deficit.max(other.deficit),
            evenness: self.evenness.min(other.evenness),
        }
    }
}

/// κ, or 0 if nothing can be said. It is the same if the operands change places.
fn density(PerOperand { a, b }: PerOperand<Overview>) -> f64 {
    let by_variance = a.fullness * b.fullness / MARGIN - (a.variance * b.variance).sqrt() * MARGIN;
    // At least this share of the terms of an entry have two significant factors.
    let overlap = 1.0 - (a.gaps + b.gaps);
    let by_geometric_mean = if overlap > 0.01 {
        overlap * exp2_from_below((a.evenness + b.evenness) - (a.deficit + b.deficit) * (1.0 / overlap - 1.0))
    } else {
        0.0
    };
    by_variance.max(by_geometric_mean)
}

/// One line, in its units.
#[derive(Clone, Copy)]
struct Line {
    /// log₂ of the unit.
    unit: i32,
    /// The least shift that makes all elements integers.
    exact_shift: i32,
    /// At least the Euclidean norm. It is 0 for a line of zeros.
    norm: f64,
    /// μ: at least the mean magnitude.
    mean: f64,
    smallest: f64,
}

/// This rank's lines of one operand.
pub(super) struct OperandLines {
    lines: Vec<Line>,
    pub overview: Overview,
    depth: usize,
}

impl OperandLines {
    /// From the summaries of lines of `depth` elements.
    pub fn new(summaries: &[Summary], depth: usize, is_complex: bool) -> Self {
        let (k, precision) = (depth as f64, precision(depth));
        let lost = if is_complex { 3.0 } else { 1.0 };
        let per_element = 1.0 / k;
        let mut overview = Overview::EMPTY;
        let describe = |summary: &Summary| {
            let largest = summary.largest();
            overview.is_finite &= largest.is_finite();
            if largest == 0.0 || !largest.is_finite() {
                return Line { unit: 0, exact_shift: 0, norm: 0.0, mean: 0.0, smallest: 0.0 };
            }
            let top = bits_above(largest);
            let (sum, squares) = (summary.sum as f64, summary.squares as f64);
            let (rounded_mean, mean_square) = (sum * per_element, squares * per_element);
            let mean = rounded_mean + lost;
            let per_mean = 1.0 / mean;
            let most_logs = summary.significant * (precision + SIGNIFICANT_BITS) as u64 * LOG_STEPS;
            let deficit = (most_logs - summary.logs) as f64 / LOG_STEPS as f64 * per_element;
            overview = overview.merge(Overview {
                is_finite: true,
                is_whole: summary.grain() >= 1.0,
                top,
                spread: top - bits_above(summary.smallest()),
                fullness: rounded_mean * per_mean,
                variance: (mean_square * MARGIN - rounded_mean * rounded_mean) * per_mean * per_mean,
                gaps: (depth as u64 - summary.significant) as f64 * per_element,
                deficit,
                evenness: log2_from_below(power(precision) * per_mean) - deficit,
            });
            Line {
                unit: top - precision,
                exact_shift: 1 - bits_above(summary.grain()),
                norm: (squares + lost * (2.0 * sum + lost * k)).sqrt() * MARGIN,
                mean,
                smallest: scaled(summary.smallest(), precision - top),
            }
        };
        let lines = summaries.iter().map(describe).collect();
        Self { lines, overview, depth }
    }
}

/// Chooses the shifts for two operands, given what all ranks have seen of them.
pub(super) struct Guard {
    demand: Demand,
    density: f64,
    /// Whether nothing may be rounded, since the operands are whole numbers that a native product could hold.
    is_exact: bool,
    /// The most that rounding moves an element.
    half: f64,
}

impl Guard {
    /// The lines have `depth` elements.
    pub fn new(demand: Demand, overviews: PerOperand<Overview>, depth: usize) -> Result<Self, Refusal> {
        for (side, name) in demand.sides().into_iter().zip(['A', 'B']) {
            if !overviews[side].is_finite {
                return Err(Refusal::NotFinite(name));
            }
        }
        let (mantissa, range) = if demand.scalar.is_double() { (53, 1024) } else { (24, 128) };
        if !demand.allows_overflow
            && overviews.a.top + overviews.b.top + bits_above(2.0 * depth as f64) >= range
        {
            return Err(Refusal::MayOverflow);
        }
        if demand.allowed_error() <= 0.0 {
            return Err(Refusal::TooManyPanels);
        }
        Ok(Self {
            demand,
            density: density(overviews),
            is_exact: Side::BOTH
                .iter()
                .all(|&side| overviews[side].is_whole && overviews[side].top <= mantissa),
            half: if demand.scalar.is_complex() { std::f64::consts::FRAC_1_SQRT_2 } else { 0.5 },
        })
    }

    /// The error that `side` may cause, with the first operand's `share` of the whole.
    fn error_of(&self, side: Side, share: f64) -> f64 {
        self.demand.allowed_error() * if side == self.demand.sides()[0] { share } else { 1.0 - share }
    }

    /// The least shift that keeps the line's error within `error`.
    #[inline]
    fn least_shift(&self, line: &Line, error: f64) -> i32 {
        let step = line.smallest.max(self.density * line.mean) * (error / self.half);
        if self.is_exact || step < f64::MIN_POSITIVE {
            return line.exact_shift;
        }
        // The largest power of two that is at most `step`.
        line.exact_shift.min(1 - bits_above(step) - line.unit)
    }

    /// At least the Euclidean norm of each of the operand's lines, once they are integers.
    pub fn norm(&self, operand: &OperandLines, side: Side, share: f64) -> f64 {
        let error = self.error_of(side, share);
        let rounding = self.half * (operand.depth as f64).sqrt() * MARGIN;
        let norm = |line: &Line| {
            let shift = self.least_shift(line, error);
            let before = line.norm * power((shift + line.unit).min(900));
            // Rounding to the nearest integer at most doubles an element.
            if shift == line.exact_shift { before } else { before + rounding.min(before) }
        };
        operand.lines.iter().filter(|line| line.norm > 0.0).map(norm).fold(1.0, f64::max)
    }

    /// Fills in the lines' shifts, each `extra` more than it has to be. That multiplies [`norm`](Self::norm) by 2^`extra`.
    pub fn write_shifts(
        &self,
        operand: &OperandLines,
        (side, share): (Side, f64),
        extra: i32,
        shifts: &mut [i32],
    ) {
        let error = self.error_of(side, share);
        for (shift, line) in shifts.iter_mut().zip(&operand.lines) {
            *shift = if line.norm > 0.0 { self.least_shift(line, error) + extra } else { 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Two lines with gaps and a spread of their own. The second may be large just where the first is small.
    fn random_lines(rng: &mut SmallRng) -> PerOperand<Vec<f64>> {
        let depth = rng.random_range(1..300);
        let mut lines = PerOperand::from_fn(|_| {
            let gaps = [0.0, 0.0, 0.05, 0.4][rng.random_range(0..4)];
            let (spread, least) = ([0.0, 1.0, 6.0, 50.0][rng.random_range(0..4)], rng.random_range(0.0..1.0));
            let mut element =
                || rng.random_range(least..1.0) * f64::exp2(spread * rng.random_range(-1.0..1.0));
            let values = Vec::from_iter((0..depth).map(|_| element()));
            Vec::from_iter(values.into_iter().map(|value| if rng.random_bool(gaps) { 0.0 } else { value }))
        });
        if rng.random() {
            lines.a.sort_by(f64::total_cmp);
            lines.b.sort_by(|one, other| other.total_cmp(one));
        }
        lines
    }

    fn described(values: &[f64]) -> OperandLines {
        let mut summary = Summary::default();
        summary.find_extremes(values, &[]);
        summary.add_magnitudes(values, &[], precision(values.len()));
        OperandLines::new(&[summary], values.len(), false)
    }

    /// The errors are added with one sign, which no data can exceed.
    #[test]
    fn the_worst_error_and_the_norms_are_within_their_bounds() {
        let mut rng = SmallRng::seed_from_u64(16);
        let mut dense = 0;
        for _ in 0..20_000 {
            let values = random_lines(&mut rng);
            let k = values.a.len();
            let demand = Demand {
                scalar: ScalarType::F32,
                k,
                roundings: 2,
                allows_digits: true,
                allows_overflow: true,
                is_swapped: rng.random(),
            };
            let lines = PerOperand::from_fn(|side| described(&values[side]));
            let guard = Guard::new(demand, PerOperand::from_fn(|side| lines[side].overview), k).unwrap();
            let share = SHARES[rng.random_range(0..SHARES.len())];
            let moved = PerOperand::from_fn(|side| {
                let mut shift = [0];
                guard.write_shifts(&lines[side], (side, share), 0, &mut shift);
                let integers =
                    Vec::from_iter(values[side].iter().map(|&x| scaled(x, shift[0]).round_ties_even()));
                assert!(
                    integers.iter().map(|x| x * x).sum::<f64>().sqrt()
                        <= guard.norm(&lines[side], side, share)
                );
                Vec::from_iter(
                    values[side].iter().zip(integers).map(|(x, y)| (x - scaled(y, -shift[0])).abs()),
                )
            });
            let dot = |one: &[f64], other: &[f64]| one.iter().zip(other).map(|(x, y)| x * y).sum::<f64>();
            let entry = dot(&values.a, &values.b);
            let error = dot(&moved.a, &values.b) + dot(&values.a, &moved.b) + dot(&moved.a, &moved.b);
            assert!(error <= ((k as f64).sqrt().max(4.0) - 2.0) * power(-24) * entry);
            let [a, b] = Side::BOTH.map(|side| lines[side].lines[0]);
            assert!(guard.density * k as f64 * scaled(a.mean * b.mean, a.unit + b.unit) <= entry);
            dense += usize::from(guard.density > 0.1);
        }
        assert!(dense > 2000, "only {dense} cases have tried the bounds for dense lines");
    }
}
