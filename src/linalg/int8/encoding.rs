//! How the integers of a product are held: in how many digits and residues, and how wide their sums are. Pure.

use super::exponent::{bits_above, power};
use super::moduli::Family;
use crate::element::ScalarType;
use crate::linalg::roles::PerOperand;

/// The longest integer whose residues the kernels can find. A longer one is cut into digits.
pub(super) const DIGIT_BITS: i32 = 110;
/// The longest integer in all. A line of 2⁴⁰ complex doubles that span 2²⁵⁶ needs 330 bits.
pub(super) const MOST_BITS: i32 = 3 * DIGIT_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::linalg) struct Digits {
    pub count: usize,
    /// The bits in each, or 0 if there is only one.
    pub(super) bits: usize,
    /// Whether each is below 2⁷², so that its residues are quicker to find.
    pub(super) are_short: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::linalg) struct Encoding {
    pub family: Family,
    pub moduli: usize,
    pub digits: PerOperand<Digits>,
    /// The 64-bit words in an exact sum, or in each part of a complex one.
    pub(super) words: usize,
    pub(super) is_complex: bool,
}

impl Encoding {
    /// For lines of integers with at most these Euclidean norms. By Cauchy–Schwarz, their product bounds every sum.
    pub(super) fn new(family: Family, norms: PerOperand<f64>, is_complex: bool) -> Self {
        let digits = PerOperand::from_fn(|side| {
            let bits = bits_above(norms[side]) as usize;
            let count = bits.div_ceil(DIGIT_BITS as usize);
            Digits {
                count,
                bits: if count == 1 { 0 } else { bits.div_ceil(count) },
                are_short: bits.div_ceil(count) <= 72,
            }
        });
        let digit_norms = PerOperand::from_fn(|side| match digits[side] {
            Digits { count: 1, .. } => norms[side],
            Digits { bits, .. } => power(bits as i32) * (2.0 * family.most_depth() as f64).sqrt(),
        });
        let sum_bits = bits_above(norms.a * norms.b) as usize + 1;
        // A kernel is compiled for each width, so there are few.
        let words = [1, 2, 4, 12].into_iter().find(|words| 64 * words >= sum_bits);
        Self {
            family,
            moduli: family.count_for(digit_norms.a * digit_norms.b),
            digits,
            words: words.expect("the guard limits the norms"),
            is_complex,
        }
    }

    /// What dense data of this type needs, with `spare_bits` more in each operand.
    pub fn usual(family: Family, scalar: ScalarType, spare_bits: i32) -> Self {
        let norm = 2.5 * power(spare_bits + if scalar.is_double() { 53 } else { 24 });
        Self::new(family, PerOperand { a: norm, b: norm }, scalar.is_complex())
    }

    /// The matrices of residues for one digit of an operand. Complex numbers have three for each modulus: of the real parts,
    /// of the imaginary parts, and of their sums.
    pub(super) fn planes(&self) -> usize {
        self.moduli * if self.is_complex { 3 } else { 1 }
    }

    /// The products of a digit of A and one of B.
    pub fn digit_pairs(&self) -> usize {
        self.digits.a.count * self.digits.b.count
    }

    /// The bytes in an exact element of C.
    pub fn wide_bytes(&self) -> usize {
        8 * self.words * if self.is_complex { 2 } else { 1 }
    }
}
