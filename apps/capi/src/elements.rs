//! From the header's numbers for element types and reductions to Rust's types.

use std::ffi::c_int;

use weave::{Error, Reduction, Result};

use crate::boundary::invalid;
use crate::header::{RANKWEAVE_MAX, RANKWEAVE_MIN, RANKWEAVE_PRODUCT, RANKWEAVE_STRIDED, RANKWEAVE_SUM};

/// Evaluates `$body` with `$T` as the element type that `$code` names.
///
/// | First word | Takes | `$T` is |
/// |---|---|---|
/// | `scalar` | The four types of a product | That type |
/// | `reduced` | Every type | That type |
/// | `index` | The two types of expert numbers | That type |
/// | `moved` | Every type | One with its size and alignment, so that the library has fewer copies of `$body` |
macro_rules! with_type {
    (scalar $code:expr, $T:ident => $body:expr) => {
        with_type!(@ $code, $T => $body, "type of a product or a file";
            RANKWEAVE_F32 => f32, RANKWEAVE_F64 => f64,
            RANKWEAVE_C64 => weave::num_complex::Complex32, RANKWEAVE_C128 => weave::num_complex::Complex64)
    };
    (reduced $code:expr, $T:ident => $body:expr) => {
        with_type!(@ $code, $T => $body, "type";
            RANKWEAVE_I8 => i8, RANKWEAVE_I16 => i16, RANKWEAVE_I32 => i32, RANKWEAVE_I64 => i64,
            RANKWEAVE_U8 => u8, RANKWEAVE_U16 => u16, RANKWEAVE_U32 => u32, RANKWEAVE_U64 => u64,
            RANKWEAVE_F16 => weave::half::f16, RANKWEAVE_BF16 => weave::half::bf16,
            RANKWEAVE_F32 => f32, RANKWEAVE_F64 => f64,
            RANKWEAVE_C64 => weave::num_complex::Complex32, RANKWEAVE_C128 => weave::num_complex::Complex64)
    };
    (index $code:expr, $T:ident => $body:expr) => {
        with_type!(@ $code, $T => $body, "type of expert numbers"; RANKWEAVE_I32 => i32, RANKWEAVE_I64 => i64)
    };
    (moved $code:expr, $T:ident => $body:expr) => {
        with_type!(@ $code, $T => $body, "type";
            RANKWEAVE_I8 | RANKWEAVE_U8 => u8,
            RANKWEAVE_I16 | RANKWEAVE_U16 | RANKWEAVE_F16 | RANKWEAVE_BF16 => u16,
            RANKWEAVE_I32 | RANKWEAVE_U32 | RANKWEAVE_F32 => u32,
            RANKWEAVE_I64 | RANKWEAVE_U64 | RANKWEAVE_F64 => u64,
            RANKWEAVE_C64 => weave::num_complex::Complex32, RANKWEAVE_C128 => weave::num_complex::Complex64)
    };
    (@ $code:expr, $T:ident => $body:expr, $what:literal; $($($NAME:ident)|+ => $Type:ty),*) => {
        match $code {
            $($($crate::header::$NAME)|+ => {
                type $T = $Type;
                $body
            })*
            other => Err($crate::elements::unknown(other, $what)),
        }
    };
}

pub(crate) use with_type;

#[cold]
pub fn unknown(code: c_int, what: &str) -> Error {
    invalid(format_args!("{code} is no {what}"))
}

/// A `type` argument.
#[derive(Clone, Copy)]
pub struct Kind {
    /// It may name no type, which [`with_type`] finds.
    pub element: c_int,
    pub is_strided: bool,
}

impl Kind {
    #[inline]
    pub fn of(code: c_int) -> Self {
        let is_strided = code > 0 && code & RANKWEAVE_STRIDED != 0;
        Self { element: if is_strided { code - RANKWEAVE_STRIDED } else { code }, is_strided }
    }
}

#[inline]
pub fn reduction(code: c_int) -> Result<Reduction> {
    match code {
        RANKWEAVE_SUM => Ok(Reduction::Sum),
        RANKWEAVE_PRODUCT => Ok(Reduction::Product),
        RANKWEAVE_MIN => Ok(Reduction::Min),
        RANKWEAVE_MAX => Ok(Reduction::Max),
        other => Err(unknown(other, "reduction")),
    }
}
