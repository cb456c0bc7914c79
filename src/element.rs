//! Element types: which Rust types can be sent, reduced and multiplied, and their names at run time.
//!
//! [`ElementType`] lists every numeric type that the library computes with or reads from a file. [`ScalarType`] is the
//! public name of the four that GEMM multiplies.

use std::fmt;

use half::{bf16, f16};
use num_complex::{Complex32, Complex64};
pub(crate) use sealed::ElementType;
use serde::{Deserialize, Serialize};

/// Plain data that can be sent, received and kept in device memory.
///
/// Every [`bytemuck::Pod`] type is one, so a `#[repr(C)]` struct needs only
/// `#[derive(Clone, Copy, Pod, Zeroable)]`, with `bytemuck` and its `derive` feature among your dependencies.
pub trait Element: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync> Element for T {}

/// Names a [`Scalar`] at run time. Complex types count the bits of both parts, as numpy does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ScalarType {
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// [`Complex32`]: two `f32`.
    C64,
    /// [`Complex64`]: two `f64`.
    C128,
}

impl ScalarType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        ElementType::from(self).size()
    }

    /// Whether the type has an imaginary part.
    pub fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    pub(crate) fn is_double(self) -> bool {
        matches!(self, Self::F64 | Self::C128)
    }

    pub(crate) fn of(complex: bool, double: bool) -> Self {
        match (complex, double) {
            (false, false) => Self::F32,
            (false, true) => Self::F64,
            (true, false) => Self::C64,
            (true, true) => Self::C128,
        }
    }

    /// The real floating-point operations in one multiply-add of this type.
    pub(crate) fn flops(self) -> f64 {
        if self.is_complex() { 8.0 } else { 2.0 }
    }

    pub(crate) fn epsilon(self) -> f64 {
        if self.is_double() { f64::EPSILON } else { f32::EPSILON.into() }
    }
}

impl fmt::Display for ScalarType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ElementType::from(*self).fmt(f)
    }
}

impl From<ScalarType> for ElementType {
    fn from(scalar: ScalarType) -> Self {
        match scalar {
            ScalarType::F32 => Self::F32,
            ScalarType::F64 => Self::F64,
            ScalarType::C64 => Self::C64,
            ScalarType::C128 => Self::C128,
        }
    }
}

impl ElementType {
    /// The integer type of `size` bytes, if there is one.
    pub(crate) fn integer(signed: bool, size: usize) -> Option<Self> {
        let types = if signed {
            [Self::I8, Self::I16, Self::I32, Self::I64]
        } else {
            [Self::U8, Self::U16, Self::U32, Self::U64]
        };
        types.into_iter().find(|integer| integer.size() == size)
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(
            self,
            Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::U8 | Self::U16 | Self::U32 | Self::U64
        )
    }

    /// The bytes in one element.
    pub(crate) fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }

    /// The type of the real and imaginary parts of a complex type. A real type is returned unchanged.
    pub(crate) fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            real => real,
        }
    }

    /// The type that GEMM converts this one to by default. Integers become f64, and 16-bit floats become f32.
    pub(crate) fn scalar(self) -> ScalarType {
        match self {
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => ScalarType::F64,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => ScalarType::F64,
            Self::F16 | Self::Bf16 | Self::F32 => ScalarType::F32,
            Self::F64 => ScalarType::F64,
            Self::C64 => ScalarType::C64,
            Self::C128 => ScalarType::C128,
        }
    }

    /// The same type as a [`ScalarType`], if it is one of those four.
    pub(crate) fn as_scalar(self) -> Option<ScalarType> {
        let scalar = self.scalar();
        (Self::from(scalar) == self).then_some(scalar)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::C64 => "c64",
            Self::C128 => "c128",
        })
    }
}

/// An element type that GEMM multiplies: `f32`, `f64`, [`Complex32`] or [`Complex64`].
pub trait Scalar: Element + num_traits::NumAssign + fmt::Debug + sealed::Sealed {
    /// This type's run-time name.
    const TYPE: ScalarType;

    /// The same value in the widest scalar type.
    fn widen(self) -> Complex64;

    /// The nearest value of this type. A real type drops the imaginary part.
    fn narrow(value: Complex64) -> Self;
}

/// Items that public traits mention, and that other crates must not name or implement.
mod sealed {
    pub trait Sealed {}

    pub trait Reducible {
        const ELEMENT_TYPE: ElementType;
    }

    /// A numeric element type, in this machine's byte order.
    ///
    /// The reduction kernel in `kernels/fold.cu` takes the discriminant of a real type as an argument.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
    pub enum ElementType {
        I32 = 0,
        U32 = 1,
        I64 = 2,
        U64 = 3,
        F32 = 4,
        F64 = 5,
        I8 = 6,
        U8 = 7,
        I16 = 8,
        U16 = 9,
        F16 = 10,
        Bf16 = 11,
        C64,
        C128,
    }
}

macro_rules! scalar {
    ($type:ty, $name:ident, $widen:expr, $narrow:expr) => {
        impl sealed::Sealed for $type {}

        impl Scalar for $type {
            const TYPE: ScalarType = ScalarType::$name;

            #[inline]
            fn widen(self) -> Complex64 {
                $widen(self)
            }

            #[inline]
            fn narrow(value: Complex64) -> Self {
                $narrow(value)
            }
        }
    };
}

scalar!(f32, F32, |x: f32| Complex64::from(f64::from(x)), |z: Complex64| z.re as f32);

scalar!(f64, F64, Complex64::from, |z: Complex64| z.re);

scalar!(Complex32, C64, |z: Complex32| Complex64::new(z.re.into(), z.im.into()), |z: Complex64| {
    Complex32::new(z.re as f32, z.im as f32)
});

scalar!(Complex64, C128, std::convert::identity, std::convert::identity);

/// Evaluates `$body` with `$T` standing for the type that a [`ScalarType`] names.
macro_rules! with_scalar {
    ($type:expr, $T:ident => $body:expr) => {
        match $type {
            $crate::element::ScalarType::F32 => {
                type $T = f32;
                $body
            }
            $crate::element::ScalarType::F64 => {
                type $T = f64;
                $body
            }
            $crate::element::ScalarType::C64 => {
                type $T = num_complex::Complex32;
                $body
            }
            $crate::element::ScalarType::C128 => {
                type $T = num_complex::Complex64;
                $body
            }
        }
    };
}

/// What GEMM does to an operand before it multiplies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// Nothing.
    #[default]
    N,
    /// Transposes it.
    T,
    /// Transposes and conjugates it.
    C,
}

impl Op {
    /// The shape of op(X), given the shape of X.
    pub fn shape(self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        if self == Self::N { [rows, cols] } else { [cols, rows] }
    }
}

/// A pseudo-random value in [-1, 1), from the SplitMix64 generator.
///
/// It depends only on `seed` and `index`, so any rank can generate any part of a random array.
pub(crate) fn uniform(seed: u64, index: u64) -> f64 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |mut z: u64| {
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    let stream = mix(seed.wrapping_add(GOLDEN));
    let bits = mix(stream.wrapping_add(index.wrapping_mul(GOLDEN)));
    (bits >> 11) as f64 / (1u64 << 52) as f64 - 1.0
}

/// How a reduction combines values.
///
/// Integers wrap on overflow. Whether a minimum or maximum keeps a NaN is not specified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum. It is the only reduction of complex numbers.
    Sum,
    /// Their product.
    Product,
    /// The greatest.
    Max,
    /// The least.
    Min,
}

/// An element type that can be reduced: integers of 8 to 64 bits, [`f16`](struct@f16), [`bf16`], and every [`Scalar`].
/// Each step of a reduction rounds to the type.
pub trait Reducible: Element + sealed::Reducible {}

/// The type of expert numbers and destinations in device memory: `i32` or `i64`.
pub trait Index: Reducible {}

impl Index for i32 {}

impl Index for i64 {}

/// A reduction operator with the type that it is applied to, like an `MPI_Op` with an `MPI_Datatype`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fold {
    /// Always a real type. A complex element is reduced as two real numbers.
    pub operand: ElementType,
    pub reduction: Reduction,
}

macro_rules! reducible {
    ($($type:ty: $name:ident),*) => {$(
        impl sealed::Reducible for $type {
            const ELEMENT_TYPE: ElementType = ElementType::$name;
        }

        impl Reducible for $type {}
    )*};
}

reducible!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64);

reducible!(f16: F16, bf16: Bf16, f32: F32, f64: F64, Complex32: C64, Complex64: C128);

impl Fold {
    pub fn of<T: Reducible>(reduction: Reduction) -> Self {
        Self { operand: T::ELEMENT_TYPE.real(), reduction }
    }

    pub fn sum_of(element: impl Into<ElementType>) -> Self {
        Self { operand: element.into().real(), reduction: Reduction::Sum }
    }

    /// The bytes in one real number, which is half of a complex element.
    pub fn size(self) -> usize {
        self.operand.size()
    }
}

pub(crate) use with_scalar;
