//! The elements of an array in memory, and conversions between them. Pure.

use std::any::TypeId;
use std::cmp::Ordering;
use std::fmt;

use half::{bf16, f16};
use num_complex::{Complex32, Complex64};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::element::{Element, ElementType, Scalar, ScalarType};
use crate::error::{Result, error};

/// What each element of an array is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cell {
    Number(#[serde(with = "super::journal_type")] ElementType),
    /// So many bytes, exactly as a file has them.
    Opaque(usize),
}

impl Cell {
    /// A number if HDF5 has a type for `T`.
    pub(super) fn of<T: Element>() -> Self {
        use ElementType::*;
        macro_rules! table {
            ($($type:ty: $number:ident),*) => { [$((TypeId::of::<$type>(), $number)),*] };
        }
        let integers = table!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64, isize: I64, usize: U64);
        let others = table!(f16: F16, f32: F32, f64: F64, Complex32: C64, Complex64: C128);
        let found = integers.into_iter().chain(others).find(|&(id, _)| id == TypeId::of::<T>());
        found.map_or(Self::Opaque(size_of::<T>()), |(_, number)| Self::Number(number))
    }

    pub fn size(self) -> usize {
        match self {
            Self::Number(number) => number.size(),
            Self::Opaque(size) => size,
        }
    }

    pub fn number(self) -> Option<ElementType> {
        match self {
            Self::Number(number) => Some(number),
            Self::Opaque(_) => None,
        }
    }
}

impl From<ScalarType> for Cell {
    fn from(scalar: ScalarType) -> Self {
        Self::Number(scalar.into())
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Number(number) => number.fmt(f),
            Self::Opaque(size) => write!(f, "{size}-byte elements"),
        }
    }
}

/// The elements that one thread takes at a time.
pub(super) const GRAIN: usize = 1 << 14;

/// Refuses an integer that f64 cannot hold. `name` is what has it.
pub(super) fn check_exact(name: impl fmt::Display, number: ElementType, bytes: &[u8]) -> Result<()> {
    let signed = match number {
        ElementType::I64 => true,
        ElementType::U64 => false,
        _ => return Ok(()),
    };
    let values = bytemuck::cast_slice::<u8, u64>(bytes).par_iter().with_min_len(GRAIN);
    let is_rounded =
        |size: u64| size.leading_zeros() + size.trailing_zeros() < u64::BITS - f64::MANTISSA_DIGITS;
    let odd = values
        .map(|&bits| if signed { i128::from(bits as i64) } else { bits.into() })
        .find_first(|value| is_rounded(value.unsigned_abs() as u64));
    odd.map_or(Ok(()), |value| {
        Err(error!(Invalid, "{name} holds {value}, which f64 cannot; give `dtype` to have it rounded"))
    })
}

/// A type that numbers are converted to for a product.
pub(crate) trait Nearest: bytemuck::Pod + Send + Sync {
    fn nearest(value: Complex64) -> Self;
}

macro_rules! nearest {
    ($($Type:ty: $convert:expr),*) => {$(
        impl Nearest for $Type {
            #[inline]
            fn nearest(value: Complex64) -> Self {
                $convert(value)
            }
        }
    )*};
}

nearest!(f32: f32::narrow, f64: f64::narrow, Complex32: Complex32::narrow, Complex64: Complex64::narrow);

nearest!(f16: |value| f16::from_f32(rounded_to_odd(value)), bf16: |value| bf16::from_f32(rounded_to_odd(value)));

/// An f32 next to the real part, with its last bit set unless it is exact. Rounding that to fewer bits is as good as rounding once.
fn rounded_to_odd(Complex64 { re, .. }: Complex64) -> f32 {
    let single = re as f32;
    match f64::from(single).partial_cmp(&re) {
        _ if single.to_bits() % 2 == 1 => single,
        Some(Ordering::Less) => single.next_up(),
        Some(Ordering::Greater) => single.next_down(),
        _ => single,
    }
}

/// Evaluates `$body` with `$T` standing for a type that a product's operands can have.
macro_rules! with_multiplicand {
    ($type:expr, $T:ident => $body:expr) => {
        match $type {
            $crate::element::ElementType::F16 => {
                type $T = half::f16;
                $body
            }
            $crate::element::ElementType::Bf16 => {
                type $T = half::bf16;
                $body
            }
            other => $crate::element::with_scalar!(other.scalar(), $T => $body),
        }
    };
}

pub(crate) use with_multiplicand;

/// Fills `to` with the nearest values of the type `target` to the numbers in `from`.
pub(super) fn convert((number, from): (ElementType, &[u8]), (target, to): (ElementType, &mut [u8])) {
    fn each<S: bytemuck::Pod + Sync, T: Nearest>(
        from: &[u8],
        to: &mut [u8],
        widen: impl Fn(S) -> Complex64 + Sync,
    ) {
        let pairs =
            bytemuck::cast_slice_mut::<u8, T>(to).par_iter_mut().zip(bytemuck::cast_slice::<u8, S>(from));
        pairs.with_min_len(GRAIN).for_each(|(to, &from)| *to = T::nearest(widen(from)));
    }
    macro_rules! integer {
        ($S:ty, $T:ty) => {
            each::<$S, $T>(from, to, |value| (value as f64).into())
        };
    }
    with_multiplicand!(target, T => match number {
        ElementType::I8 => integer!(i8, T),
        ElementType::I16 => integer!(i16, T),
        ElementType::I32 => integer!(i32, T),
        ElementType::I64 => integer!(i64, T),
        ElementType::U8 => integer!(u8, T),
        ElementType::U16 => integer!(u16, T),
        ElementType::U32 => integer!(u32, T),
        ElementType::U64 => integer!(u64, T),
        ElementType::F16 => each::<f16, T>(from, to, |value| value.to_f64().into()),
        ElementType::Bf16 => each::<bf16, T>(from, to, |value| value.to_f64().into()),
        ElementType::F32 => each::<f32, T>(from, to, Scalar::widen),
        ElementType::F64 => each::<f64, T>(from, to, Scalar::widen),
        ElementType::C64 => each::<Complex32, T>(from, to, Scalar::widen),
        ElementType::C128 => each::<Complex64, T>(from, to, Scalar::widen),
    });
}

/// Fails if [`convert`] has made a finite number infinite. `name` is what has the numbers.
pub(super) fn check_range(
    name: &str,
    before: (ElementType, &[u8]),
    after @ (target, values): (ElementType, &[u8]),
) -> Result<()> {
    let has_infinity = match target.real() {
        ElementType::F16 => bytemuck::cast_slice::<u8, f16>(values).iter().any(|value| value.is_infinite()),
        ElementType::F32 => bytemuck::cast_slice::<u8, f32>(values).iter().any(|value| value.is_infinite()),
        _ => false,
    };
    if !has_infinity {
        return Ok(());
    }
    let [before, after] = [before, after].map(|numbers| {
        let mut wide = vec![Complex64::ZERO; values.len() / target.size()];
        convert(numbers, (ElementType::C128, bytemuck::cast_slice_mut(&mut wide)));
        bytemuck::cast_vec::<Complex64, f64>(wide)
    });
    let lost = before.iter().zip(after).find(|(before, after)| before.is_finite() && after.is_infinite());
    lost.map_or(Ok(()), |(value, _)| {
        Err(error!(Invalid, "{name} holds {value:e}, which is too large for {target}"))
    })
}

/// As [`convert`], between integer types. It fails at a value that does not fit. `name` is what has the numbers.
pub(super) fn convert_integers(
    name: &str,
    (number, from): (ElementType, &[u8]),
    (target, to): (ElementType, &mut [u8]),
) -> Result<()> {
    macro_rules! with_integer {
        ($number:expr, $T:ident => $body:expr) => {
            with_integer!($number, $T => $body, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
        };
        ($number:expr, $T:ident => $body:expr, $($name:ident $type:ty),*) => {
            match $number {
                $(ElementType::$name => {
                    type $T = $type;
                    $body
                })*
                other => unreachable!("{other} is no integer"),
            }
        };
    }
    fn each<S: bytemuck::Pod + Into<i128>, T: bytemuck::Pod + TryFrom<i128>>(
        from: &[u8],
        to: &mut [u8],
    ) -> Result<(), i128> {
        let mut pairs =
            bytemuck::cast_slice_mut::<u8, T>(to).iter_mut().zip(bytemuck::cast_slice::<u8, S>(from));
        pairs.try_for_each(|(to, &from)| {
            T::try_from(from.into()).map(|value| *to = value).map_err(|_| from.into())
        })
    }
    with_integer!(number, S => with_integer!(target, T => each::<S, T>(from, to)))
        .map_err(|value| error!(Invalid, "{name} holds {value}, which is no {target}"))
}

/// Fills `to`, which has `rows` rows of `cols` elements, with the transpose of `from`.
pub(crate) fn transpose(from: &[u8], to: &mut [u8], [rows, cols]: [usize; 2], size: usize) {
    /// A band of rows is filled column by column, so that each line read from `from` is used whole.
    const BAND: usize = 16;
    to.par_chunks_mut(BAND * cols * size).enumerate().for_each(|(band, to)| {
        let mut fill = |size: usize| {
            for col in 0..cols {
                let source = from[(col * rows + band * BAND) * size..].chunks_exact(size);
                for (row, value) in to.chunks_exact_mut(cols * size).zip(source) {
                    row[col * size..][..size].copy_from_slice(value);
                }
            }
        };
        // A constant size turns each copy into one move.
        match size {
            4 => fill(4),
            8 => fill(8),
            16 => fill(16),
            size => fill(size),
        }
    });
}
