//! Checks a product against a random vector (Freivalds' test), at the cost of reading each matrix
//! once. It runs on the host in double precision, and so shares no arithmetic with the product.

use num_complex::Complex64;
use rayon::prelude::*;

use super::Product;
use crate::element::{Op, Reduction, Scalar, ScalarType, uniform, with_scalar};
use crate::error::{Result, error};
use crate::matrix::Tile;

const SEED: u64 = 0x5eed;
/// A long sum that has drifted further than this is wrong, even if rounding is the cause.
const MOST_DRIFT: f64 = 0.01;

/// What C x has to be.
pub(crate) struct Check {
    scalar: ScalarType,
    x: Vec<Complex64>,
    expected: Vec<Complex64>,
    /// |alpha| ‖A‖ ‖B‖ + |beta| ‖C‖.
    scale: f64,
    k: usize,
}

impl Check {
    /// The host memory that a check takes on a rank, besides a slab.
    pub fn memory([m, n, k]: [usize; 3]) -> usize {
        size_of::<Complex64>().saturating_mul(4 * m + n + 2 * k.min(1 << 20))
    }

    /// Reads the operands, whose shapes the ranks have agreed on. Every rank must call it.
    pub fn before(product: &Product, a: &Tile<'_>, b: &Tile<'_>, c: &Tile<'_>) -> Result<Self> {
        let &Product { scalar, alpha, beta, ops, .. } = product;
        let [m, n, k] = product.dimensions(a.layout.shape(), b.layout.shape())?;
        let [m, n] = if m == 0 || n == 0 { [0, 0] } else { [m, n] };
        let x: Vec<Complex64> = (0..n as u64).map(|index| uniform(SEED, index).into()).collect();
        let operand = |name: &str, tile: &Tile<'_>, op, x: &[Complex64]| {
            match apply(scalar, tile, op, x)? {
            (_, norm) if norm.is_nan() => {
                Err(error!(Invalid, "{name} holds NaN or infinity, or values too large for {scalar}, so the product cannot be verified")
                    .agreed())
            }
            applied => Ok(applied),
        }
        };
        let (mut expected, mut scale) = (vec![Complex64::ZERO; m], 0.0);
        let mut add = |factor: Complex64, (term, norm): (Vec<Complex64>, f64)| {
            expected.iter_mut().zip(term).for_each(|(sum, term)| *sum += factor * term);
            scale += factor.norm() * norm;
        };
        if m > 0 && k > 0 && alpha != Complex64::ZERO {
            // A long k goes a part at a time, so that no rank needs a vector of all of it.
            let (mut abx, mut norms, step) =
                (vec![Complex64::ZERO; m], [0.0; 2], c.comm.limits().slab.div_ceil(64));
            let name = if a.region.address() == b.region.address() { "A" } else { "B" };
            for inner in (0..k).step_by(step).map(|start| start..k.min(start + step)) {
                let part = |op: Op, mut ranges: [_; 2]| {
                    ranges.rotate_left((op != Op::N).into());
                    ranges
                };
                let (bx, norm_b) =
                    operand(name, &b.clone().slice(part(ops[1], [inner.clone(), 0..n])), ops[1], &x)?;
                let (term, norm_a) =
                    operand("A", &a.clone().slice(part(ops[0], [0..m, inner])), ops[0], &bx)?;
                abx.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
                norms = [join(norms[0], norm_a), join(norms[1], norm_b)];
            }
            let [norm_a, norm_b] = norms;
            add(alpha, (abx, norm_a * norm_b));
        }
        if m > 0 && beta != Complex64::ZERO {
            add(beta, operand("C", c, Op::N, &x)?);
        }
        let is_finite = scale.is_finite() && !norm(&expected).is_nan();
        let check = Self { scalar, x, expected, scale, k };
        c.comm.agree_on(
            "verify",
            is_finite
                .then_some(check)
                .ok_or_else(|| error!(Invalid, "the values are too large to verify in double precision")),
        )
    }

    /// The residual of the result `c`, or an error if it is too large. Every rank must call it.
    pub fn after(&self, c: &Tile<'_>) -> Result<f64> {
        if self.expected.is_empty() {
            return Ok(0.0);
        }
        let (found, size) = apply(self.scalar, c, Op::N, &self.x)?;
        // MPI may round a sum differently on each rank, so one of them judges.
        c.comm.on_first("verify", || self.judge(found, size))
    }

    fn judge(&self, mut found: Vec<Complex64>, size: f64) -> Result<f64> {
        if size.is_nan() {
            return Err(error!(
                Verification,
                "the result holds NaN or infinity; it may have overflowed {}", self.scalar
            ));
        }
        found.iter_mut().zip(&self.expected).for_each(|(found, expected)| *found -= expected);
        let (distance, [m, n, k]) = (norm(&found), [found.len(), self.x.len(), self.k].map(|len| len as f64));
        // Roundings of either sign grow with the root of their number. Those in a sum of like terms
        // can all lean one way, but are then small beside the sum. The last term allows for underflow.
        let epsilon = self.scalar.epsilon();
        let smallest = if self.scalar.is_double() { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        let tolerance = epsilon * (8.0 + 2.0 * (k + n).sqrt()) * self.scale
            + (epsilon * k / 2.0).min(MOST_DRIFT) * norm(&self.expected)
            + smallest * (k + 1.0) * (m * n).sqrt();
        let scale = self.scale.max(f64::MIN_POSITIVE);
        if distance <= tolerance {
            return Ok(distance / scale);
        }
        let hint = if epsilon * k / 2.0 > MOST_DRIFT { "; sums this long need double precision" } else { "" };
        let (residual, limit) = (distance / scale, tolerance / scale);
        Err(error!(
            Verification,
            "the result is wrong: its residual is {residual:.2e}, and the limit is {limit:.2e}{hint}"
        ))
    }
}

/// The Euclidean norm, without overflow or underflow on the way. NaN if a value is not finite.
fn norm<T: Scalar>(values: &[T]) -> f64 {
    let squares: f64 = values.iter().map(|value| value.widen().norm_sqr()).sum();
    if (1e-280..1e280).contains(&squares) || squares.is_nan() {
        return squares.sqrt();
    }
    let largest = values
        .iter()
        .map(|value| value.widen())
        .fold(f64::MIN_POSITIVE, |max, z| max.max(z.re.abs()).max(z.im.abs()));
    largest * values.iter().map(|value| (value.widen() / largest).norm_sqr()).sum::<f64>().sqrt()
}

/// The norm of two parts together. Unlike `hypot`, it never loses a NaN.
fn join(one: f64, other: f64) -> f64 {
    if one.is_nan() || other.is_nan() { f64::NAN } else { one.hypot(other) }
}

/// op(M) x and the Frobenius norm of M, on every rank.
fn apply(scalar: ScalarType, tile: &Tile<'_>, op: Op, x: &[Complex64]) -> Result<(Vec<Complex64>, f64)> {
    let comm = tile.comm;
    let (mut y, mut own) = (vec![Complex64::ZERO; op.shape(tile.layout.shape())[0]], 0.0);
    let outcome = tile.read_slabs(|[rows, cols], bytes| {
        let (rows, cols) = (tile.global(0, rows), tile.global(1, cols));
        let (from, to) = if op == Op::N { (cols, rows) } else { (rows, cols) };
        let x: Vec<_> = from.into_iter().map(|index| x[index]).collect();
        let (sums, size) = comm.device().threads().install(
            || with_scalar!(scalar, T => apply_slab::<T>(bytemuck::cast_slice(bytes), op, &x, to.len())),
        );
        to.into_iter().zip(sums).for_each(|(index, sum)| y[index] += sum);
        own = join(own, size);
        Ok(())
    });
    let norms = comm.share("verify", outcome.map(|()| Some(own)))?;
    comm.all_reduce(&mut y, Reduction::Sum)?;
    Ok((y, norms.into_iter().fold(0.0, join)))
}

/// op(S) x, which has `len` elements, and the norm of the row-major slab S.
fn apply_slab<T: Scalar>(slab: &[T], op: Op, x: &[Complex64], len: usize) -> (Vec<Complex64>, f64) {
    const STRIP: usize = 256;
    let times = |value: T, factor: Complex64| match (T::TYPE.is_complex(), op) {
        (false, _) => Complex64::from(value.widen().re * factor.re),
        (true, Op::C) => value.widen().conj() * factor,
        (true, _) => value.widen() * factor,
    };
    let size = slab.par_chunks(1 << 14).map(norm).reduce(|| 0.0, join);
    if op == Op::N {
        let dot =
            |row: &[T]| row.iter().zip(x).map(|(&value, &factor)| times(value, factor)).sum::<Complex64>();
        return (slab.par_chunks(x.len()).map(dot).collect(), size);
    }
    let mut sums = vec![Complex64::ZERO; len];
    sums.par_chunks_mut(STRIP).enumerate().for_each(|(strip, sums)| {
        for (row, &factor) in slab.chunks(len).zip(x) {
            sums.iter_mut().zip(&row[strip * STRIP..]).for_each(|(sum, &value)| *sum += times(value, factor));
        }
    });
    (sums, size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn norms_survive_extreme_values_and_keep_nan() {
        for scale in [1.0, 1e200, 1e-200] {
            assert!((norm::<f64>(&[3.0 * scale, -4.0 * scale]) / scale - 5.0).abs() < 1e-14);
        }
        assert_eq!(norm::<f32>(&[0.0, 0.0]), 0.0);
        assert!(norm(&[1.0, f64::NAN]).is_nan() && norm(&[1.0, f64::INFINITY]).is_nan());
        assert!(join(f64::INFINITY, f64::NAN).is_nan());
    }

    #[test]
    fn a_long_sum_in_single_precision_may_not_drift_far() {
        let expected = vec![Complex64::from(4e7)];
        let check =
            Check { scalar: ScalarType::F32, x: vec![Complex64::ONE], expected, scale: 4e7, k: 40_000_000 };
        assert!(check.judge(vec![3.99e7.into()], 1.0).is_ok());
        assert!(
            check.judge(vec![33_554_432.0.into()], 1.0).unwrap_err().to_string().contains("double precision")
        );
    }

    #[test]
    fn a_small_error_or_a_nan_fails() {
        let expected: Vec<Complex64> = (0..100).map(|index| uniform(1, index).into()).collect();
        let check = Check {
            scalar: ScalarType::F64,
            x: expected.clone(),
            expected: expected.clone(),
            scale: 300.0,
            k: 100,
        };
        let verdict = |error: f64, size| {
            let mut found = expected.clone();
            found[17] += error;
            check.judge(found, size).map_err(|failure| failure.kind())
        };
        assert!(verdict(1e-14, 1.0).unwrap() < 1e-15);
        for (error, size) in [(1e-9, 1.0), (f64::NAN, 1.0), (0.0, f64::NAN)] {
            assert_eq!(verdict(error, size), Err(ErrorKind::Verification));
        }
    }
}
