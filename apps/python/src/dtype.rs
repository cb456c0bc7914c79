//! Element types, under numpy's names.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Complex,
    Bool,
    /// Any other, which can only be moved: a record, a date, or a number in the other byte order. The number tells
    /// such types apart.
    Other(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dtype {
    pub class: Class,
    /// In bytes.
    pub size: usize,
}

/// The start of the names of each class, and the sizes that it has.
const NAMED: [(Class, &str, &[usize]); 5] = [
    (Class::Signed, "int", &[1, 2, 4, 8]),
    (Class::Unsigned, "uint", &[1, 2, 4, 8]),
    (Class::Float, "float", &[2, 4, 8]),
    (Class::BrainFloat, "bfloat", &[2]),
    (Class::Complex, "complex", &[8, 16]),
];

impl Dtype {
    /// A type that `description` tells from the others.
    pub fn other(description: impl std::hash::Hash, size: usize) -> Self {
        Self { class: Class::Other(fingerprint(description)), size }
    }

    pub fn named(name: &str) -> Option<Self> {
        let numbers =
            NAMED.iter().flat_map(|&(class, _, sizes)| sizes.iter().map(move |&size| Self { class, size }));
        numbers.chain([Self { class: Class::Bool, size: 1 }]).find(|dtype| dtype.to_string() == name)
    }
}

/// A hash that is the same in every process.
pub fn fingerprint(value: impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new(), value)
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.class, NAMED.iter().find(|(class, ..)| *class == self.class)) {
            (_, Some((_, name, _))) => write!(f, "{name}{}", 8 * self.size),
            (Class::Other(number), _) => {
                write!(f, "{}-byte elements (type {:04x})", self.size, number as u16)
            }
            _ => f.write_str("bool"),
        }
    }
}

/// Evaluates `$body`, which is a `Result`, with `$T` as the Rust type for `$dtype`.
///
/// | First word | Takes | `$T` is |
/// |---|---|---|
/// | `number` | Integers, floats and complex numbers | That type |
/// | `index` | The two types of expert numbers | That type |
/// | `weighted` | Real floats | That type |
/// | `moved` | Any of 1, 2, 4, 8 or 16 bytes | So many bytes |
macro_rules! with_type {
    (number $dtype:expr, $T:ident => $body:expr) => {
        with_type!(@ $dtype, $T => $body, "numbers in this machine's byte order";
            (Signed, 1) => i8, (Signed, 2) => i16, (Signed, 4) => i32, (Signed, 8) => i64,
            (Unsigned, 1) => u8, (Unsigned, 2) => u16, (Unsigned, 4) => u32, (Unsigned, 8) => u64,
            (Float, 2) => rankweave::half::f16, (BrainFloat, 2) => rankweave::half::bf16,
            (Float, 4) => f32, (Float, 8) => f64,
            (Complex, 8) => rankweave::num_complex::Complex32, (Complex, 16) => rankweave::num_complex::Complex64)
    };
    (index $dtype:expr, $T:ident => $body:expr) => {
        with_type!(@ $dtype, $T => $body, "int32 or int64"; (Signed, 4) => i32, (Signed, 8) => i64)
    };
    (weighted $dtype:expr, $T:ident => $body:expr) => {
        with_type!(@ $dtype, $T => $body, "real floating-point numbers";
            (Float, 2) => rankweave::half::f16, (BrainFloat, 2) => rankweave::half::bf16, (Float, 4) => f32, (Float, 8) => f64)
    };
    (moved $dtype:expr, $T:ident => $body:expr) => {
        with_type!(@ $dtype, $T => $body, "elements of 1, 2, 4, 8 or 16 bytes";
            (_, 1) => u8, (_, 2) => [u8; 2], (_, 4) => [u8; 4], (_, 8) => [u8; 8], (_, 16) => [u8; 16])
    };
    (@ $dtype:expr, $T:ident => $body:expr, $what:literal; $($pattern:pat => $Type:ty),*) => {{
        #[allow(unused_imports)]
        use $crate::dtype::Class::*;
        let dtype: $crate::dtype::Dtype = $dtype;
        match (dtype.class, dtype.size) {
            $($pattern => {
                type $T = $Type;
                $body
            })*
            _ => Err($crate::errors::invalid(format_args!("this call needs {}, not {dtype}", $what)).into()),
        }
    }};
}

pub(crate) use with_type;
