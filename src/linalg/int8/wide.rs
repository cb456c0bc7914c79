//! Integers of several words, in which exact sums are held. `kernels/rebuild.cu` has the same for GPUs. Pure.

use super::exponent::scaled;

/// In two's complement, lowest word first. Arithmetic wraps.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Wide<const WORDS: usize>([u64; WORDS]);

impl<const WORDS: usize> Wide<WORDS> {
    #[inline]
    pub fn of(value: i64) -> Self {
        Self(std::array::from_fn(|index| if index == 0 { value } else { value >> 63 } as u64))
    }

    #[inline]
    pub fn add(&mut self, other: Self) {
        let mut carry = 0;
        for (word, other) in self.0.iter_mut().zip(other.0) {
            let total = u128::from(*word) + u128::from(other) + carry;
            *word = total as u64;
            carry = total >> 64;
        }
    }

    /// By 1 to 63 bits.
    #[inline]
    pub fn shift_left(&mut self, bits: u32) {
        for index in (1..WORDS).rev() {
            self.0[index] = self.0[index] << bits | self.0[index - 1] >> (64 - bits);
        }
        self.0[0] <<= bits;
    }

    /// The nearest f64 to this integer × 2^`exponent`. A subnormal one is rounded from the nearest with 53 bits.
    #[inline]
    pub fn rounded(self, exponent: i32) -> f64 {
        let sign = self.0[WORDS - 1] >> 63;
        let mut size = Self(self.0.map(|word| word ^ sign.wrapping_neg()));
        size.add(Self::of(sign as i64));
        let Some(highest) = size.0.iter().rposition(|&word| word != 0) else { return 0.0 };
        let (next, rest) = size.0[..highest].split_last().map_or((0, &[][..]), |(&next, rest)| (next, rest));
        let zeros = size.0[highest].leading_zeros();
        let both = (u128::from(size.0[highest]) << 64 | u128::from(next)) << zeros;
        // The lowest of the 64 bits stands for all that are cut off, which is enough to break a tie.
        let top = (both >> 64) as u64 | u64::from(both as u64 != 0 || rest.iter().any(|&word| word != 0));
        let value = scaled(top as f64, (exponent + 64 * highest as i32 - zeros as i32).clamp(-1200, 1100));
        f64::from_bits(value.to_bits() | sign << 63)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_rounds_as_a_cast_does() {
        let mut rng = SmallRng::seed_from_u64(3);
        for _ in 0..100_000 {
            // With few bits set there are many ties.
            let sparse =
                (0..3).map(|_| 1i128 << rng.random_range(0..124)).sum::<i128>() * rng.random_range(-1..=1);
            let value = if rng.random() { sparse } else { rng.random::<i128>() >> rng.random_range(0..128) };
            let extension = (value >> 127) as u64;
            let mut wide = Wide([value as u64, (value >> 64) as u64, extension, extension]);
            let shifts = [rng.random_range(1..64), rng.random_range(1..64)];
            shifts.into_iter().for_each(|bits| wide.shift_left(bits));
            assert_eq!(wide.rounded(-((shifts[0] + shifts[1]) as i32)), value as f64);
        }
        assert_eq!(
            [-1074, -1076, 1022, 1023].map(|exponent| Wide::<1>::of(-3).rounded(exponent)),
            [-1.5e-323, -5e-324, -3.0 * 2f64.powi(1022), f64::NEG_INFINITY]
        );
    }
}
