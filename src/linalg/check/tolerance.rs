//! How far rounding may move an entry of C x from its exact value. Pure. `docs/gemm.md` explains the terms.

use crate::element::ScalarType;
use crate::layout::Mnk;

/// A long sum that has drifted further than this is wrong, even if rounding is the cause.
const MOST_DRIFT: f64 = 0.01;
/// Errors times the random vector add up to more than this many times their Euclidean norm with a chance below 10⁻¹².
const DEVIATIONS: f64 = 6.0;
/// The relative error in a product of two operands that have been cut to TF32.
const TF32_ERROR: f64 = 1.0 / 512.0;

pub(super) struct Tolerance {
    /// Times the size of the entry's terms. It covers the int8 engine's bound, and native errors of either sign.
    random: f64,
    /// Times the size of its running sum. In a sum of like terms, the errors can all have one sign.
    drift: f64,
    /// For each row in the entry.
    underflow: f64,
}

impl Tolerance {
    /// `gain` is the largest element of x, times the largest of |alpha|, |beta| and 1.
    pub fn new(scalar: ScalarType, allows_tf32: bool, sizes: Mnk, gain: f64) -> Self {
        let [_, n, k] = sizes.to_array().map(|len| len as f64);
        let (unit, own_unit) = (scalar.epsilon() / 2.0, f64::EPSILON / 2.0);
        let in_an_entry = (k.sqrt().max(4.0) + 4.0) * unit + if allows_tf32 { TF32_ERROR } else { 0.0 };
        let smallest = if scalar.is_double() { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        Self {
            random: DEVIATIONS * (in_an_entry + n.sqrt() * own_unit),
            drift: k * unit,
            underflow: (smallest * gain * n).max(f64::MIN_POSITIVE) * (k + 1.0),
        }
    }

    pub fn limit(&self, size: f64, running: f64, rows: usize) -> f64 {
        self.random * size + self.drift.min(MOST_DRIFT) * running + self.underflow * rows as f64
    }

    /// Whether a right sum could drift further than is allowed.
    pub fn is_capped(&self) -> bool {
        self.drift > MOST_DRIFT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_sum_in_single_precision_may_not_drift_far() {
        let tolerance = Tolerance::new(ScalarType::F32, false, Mnk { m: 1, n: 1, k: 40_000_000 }, 1.0);
        // A sum of ones stops growing at 2²⁴, and two such halves at 2²⁵.
        assert!((1e5..4e7 - 33_554_432.0).contains(&tolerance.limit(4e7, 4e7, 1)) && tolerance.is_capped());
    }
}
