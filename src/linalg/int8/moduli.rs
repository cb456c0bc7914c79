//! The moduli, and the constants with which the Chinese Remainder Theorem rebuilds an integer from its residues. Pure.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};

use crate::element::ElementType;

pub(super) const MOST_MODULI: usize = 32;
/// Long constants are held in limbs of so many bits. A limb times a residue, added over all moduli, is exact in f64 for moduli
/// of a byte, and in i64 for the others.
pub(super) const LIMB_BITS: u32 = 37;
const MOST_LIMBS: usize = 7;

/// A series of moduli, and the arithmetic in which their residues are multiplied. Both give the same integers in the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::linalg) enum Family {
    /// Moduli up to 256: int8 GEMMs, with sums in int32.
    Bytes,
    /// Moduli of 22 bits: f64 GEMMs, of which the CPU needs a third as many.
    Doubles,
}

/// Counts down from `largest`, and keeps the numbers that are coprime to all before.
fn coprimes(largest: u32, count: usize) -> Vec<u32> {
    fn gcd(one: u32, other: u32) -> u32 {
        if other == 0 { one } else { gcd(other, one % other) }
    }
    let mut kept = Vec::new();
    for candidate in (2..=largest).rev() {
        if kept.len() == count {
            break;
        } else if kept.iter().all(|&modulus| gcd(modulus, candidate) == 1) {
            kept.push(candidate);
        }
    }
    kept
}

impl Family {
    /// The product of all of them is above 2²³⁹.
    pub(super) fn moduli(self) -> &'static [u32] {
        static BYTES: LazyLock<Vec<u32>> = LazyLock::new(|| coprimes(256, MOST_MODULI));
        static DOUBLES: LazyLock<Vec<u32>> = LazyLock::new(|| coprimes((1 << 22) - 3, 11));
        if self == Self::Bytes { &BYTES } else { &DOUBLES }
    }

    /// The most terms for which a sum of products of residues is exact, and for bytes also a difference of three sums.
    pub fn most_depth(self) -> usize {
        if self == Self::Bytes { 1 << 15 } else { 1 << 11 }
    }

    pub(super) fn residue(self) -> ElementType {
        if self == Self::Bytes { ElementType::I8 } else { ElementType::F64 }
    }

    pub(super) fn sum(self) -> ElementType {
        if self == Self::Bytes { ElementType::I32 } else { ElementType::F64 }
    }

    /// The largest magnitude that the first `count` moduli can rebuild. It is short of half their product, by more than the
    /// error of the quotient that rebuilding estimates in floating point.
    pub(super) fn capacity(self, count: usize) -> f64 {
        self.moduli()[..count].iter().fold(0.499, |capacity, &modulus| capacity * f64::from(modulus))
    }

    /// The fewest moduli with this capacity.
    pub(super) fn count_for(self, magnitude: f64) -> usize {
        let enough = (1..=self.moduli().len()).find(|&count| self.capacity(count) >= magnitude);
        enough.expect("digits are short enough for the moduli")
    }
}

/// With P the product of the moduli, weight t is 1 modulo modulus t and 0 modulo the others. An integer is then
/// Σ weight × residue − P × round(Σ weight / P × residue).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Weights {
    pub modulus: [f64; MOST_MODULI],
    /// One over each.
    pub inverse: [f64; MOST_MODULI],
    /// Each weight over P.
    pub fraction: [f64; MOST_MODULI],
    /// Each weight, lowest limb first.
    pub limb: [[f64; MOST_LIMBS]; MOST_MODULI],
    /// P.
    pub product: [f64; MOST_LIMBS],
}

impl Weights {
    pub fn new(moduli: &[u32]) -> Self {
        let mut weights = Self { product: limbs_of_product(moduli.iter().copied()), ..Self::zeroed() };
        for (t, &modulus) in moduli.iter().enumerate() {
            let others = || moduli.iter().copied().filter(|&other| other != modulus);
            let residue = others().fold(1, |product, other| product * i64::from(other) % i64::from(modulus));
            let inverse = inverse_modulo(residue, modulus.into());
            weights.modulus[t] = modulus.into();
            weights.inverse[t] = 1.0 / f64::from(modulus);
            weights.fraction[t] = f64::from(inverse) / f64::from(modulus);
            weights.limb[t] = limbs_of_product(others().chain([inverse]));
        }
        weights
    }

    /// The limbs in use.
    pub fn limbs(&self) -> usize {
        self.product.iter().rposition(|&limb| limb != 0.0).map_or(1, |last| last + 1)
    }
}

fn limbs_of_product(factors: impl Iterator<Item = u32>) -> [f64; MOST_LIMBS] {
    let mut limbs = [0; MOST_LIMBS];
    limbs[0] = 1;
    for factor in factors {
        let mut carry = 0;
        for limb in &mut limbs {
            carry += *limb * i64::from(factor);
            *limb = carry % (1 << LIMB_BITS);
            carry >>= LIMB_BITS;
        }
        assert_eq!(carry, 0);
    }
    limbs.map(|limb| limb as f64)
}

/// By the extended Euclidean algorithm.
fn inverse_modulo(value: i64, modulus: i64) -> u32 {
    let (mut remainders, mut factors) = ([modulus, value], [0, 1]);
    while remainders[1] != 0 {
        let quotient = remainders[0] / remainders[1];
        remainders = [remainders[1], remainders[0] - quotient * remainders[1]];
        factors = [factors[1], factors[0] - quotient * factors[1]];
    }
    factors[0].rem_euclid(modulus) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_weight_is_one_for_its_modulus_and_zero_for_the_others() {
        for family in [Family::Bytes, Family::Doubles] {
            let all = family.moduli();
            assert!(family.capacity(all.len()).log2() > 237.0);
            for moduli in (1..=all.len()).map(|count| &all[..count]) {
                let weights = Weights::new(moduli);
                for (t, s) in (0..moduli.len()).flat_map(|t| (0..moduli.len()).map(move |s| (t, s))) {
                    let step =
                        |high: i64, &limb: &f64| ((high << LIMB_BITS) + limb as i64) % i64::from(moduli[s]);
                    assert_eq!(weights.limb[t].iter().rev().fold(0, step), i64::from(s == t));
                }
            }
        }
        assert_eq!(Family::Bytes.moduli()[..8], [256, 255, 253, 251, 247, 241, 239, 233]);
    }
}
