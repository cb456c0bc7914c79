//! Powers of two and logarithms. They are made of bit operations, since `powi` and `log2` differ between machines.

/// Adding it to a number below 2⁵¹ and subtracting it again rounds that to an integer, with ties to even.
const MAGIC: f64 = (3u64 << 51) as f64;

/// The nearest integer to a `value` below 2⁵¹. Unlike `round_ties_even`, it needs no library call on any processor.
#[inline]
pub(super) fn nearest(value: f64) -> f64 {
    (value + MAGIC) - MAGIC
}

/// 2^`exponent`, for an exponent from −1022 to 1023.
#[inline]
pub(super) const fn power(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// `value` × 2^`exponent`, for an exponent of up to twice that range.
#[inline]
pub(super) fn scaled(value: f64, exponent: i32) -> f64 {
    value * power(exponent / 2) * power(exponent - exponent / 2)
}

/// The least e with `value` < 2^e, for a positive value. Infinity gives 1025.
#[inline]
pub(super) fn bits_above(value: f64) -> i32 {
    let bits = value.to_bits();
    if bits >> 52 == 0 { 64 - bits.leading_zeros() as i32 - 1074 } else { (bits >> 52) as i32 - 1022 }
}

/// At most log₂ of a normal `value`, and within 0.09 of it: the chord between two powers of two.
#[inline]
pub(super) fn log2_from_below(value: f64) -> f64 {
    value.to_bits() as i64 as f64 * power(-52) - 1023.0
}

/// At most 2^`exponent`, and within 6% of it down to 2⁻¹⁰⁰⁰.
pub(super) fn exp2_from_below(exponent: f64) -> f64 {
    let whole = exponent.floor();
    if whole < -1000.0 { 0.0 } else { 0.94 * (1.0 + exponent - whole) * power(whole.min(1000.0) as i32) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bounds_are_on_the_safe_side() {
        for step in -3000..3000 {
            let exponent = f64::from(step) / 71.0;
            let value = exponent.exp2();
            assert!((0.93..=1.0).contains(&(exp2_from_below(exponent) / value)));
            assert!((-1e-12..0.09).contains(&(exponent - log2_from_below(value))));
            assert!((0.5..1.0).contains(&scaled(value, -bits_above(value))));
        }
        assert_eq!([5e-324, 1.5e-323, f64::MIN_POSITIVE, 1.0].map(bits_above), [-1073, -1072, -1021, 1]);
    }
}
