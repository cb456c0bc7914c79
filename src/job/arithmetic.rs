//! The keys that the `gemm` and `add` steps share, and the type that such a step computes in.

use num_complex::Complex64;

use super::tree::{Node, Table, Value};
use crate::element::{ElementType, Op, Scalar, ScalarType, with_scalar};
use crate::error::{Result, ensure, error};
use crate::linalg::PerOperand;

#[derive(Clone, Copy, Debug)]
pub(super) struct Arithmetic {
    pub alpha: Complex64,
    pub beta: Complex64,
    pub ops: PerOperand<Op>,
    pub dtype: Option<ElementType>,
}

fn factor(node: &Node) -> Result<Complex64> {
    match &node.value {
        Value::Array(parts) if parts.len() == 2 => Ok(Complex64::new(parts[0].real()?, parts[1].real()?)),
        _ => node.real().map(Complex64::from).map_err(|_| node.expected("a finite number, or [re, im]")),
    }
}

impl Arithmetic {
    /// `dtypes` are the types that the step can be asked for.
    pub fn parse(table: Table<'_>, default_beta: f64, dtypes: &[(&str, ElementType)]) -> Result<Self> {
        let op = |key| table.read(key, |node| node.choice(&[("N", Op::N), ("T", Op::T), ("C", Op::C)]));
        Ok(Self {
            alpha: table.read("alpha", factor)?.unwrap_or(Complex64::ONE),
            beta: table.read("beta", factor)?.unwrap_or(default_beta.into()),
            ops: PerOperand { a: op("transa")?.unwrap_or_default(), b: op("transb")?.unwrap_or_default() },
            dtype: table.read("dtype", |node| node.choice(dtypes))?,
        })
    }

    /// The type of A and B: the one that was asked for, or else the widest of the inputs.
    pub fn operand(&self, inputs: &[(&str, Option<ElementType>)]) -> Result<ElementType> {
        let scalars = || inputs.iter().filter_map(|&(name, number)| Some((name, number?.scalar())));
        let factors =
            [("alpha", self.alpha), ("beta", self.beta)].into_iter().filter(|(_, factor)| factor.im != 0.0);
        let mut complex = scalars()
            .filter(|(_, scalar)| scalar.is_complex())
            .map(|(name, _)| name)
            .chain(factors.map(|(name, _)| name));
        let double = scalars().map(|(_, scalar)| scalar.is_double()).max().unwrap_or(true);
        match (self.dtype, complex.next()) {
            (Some(dtype), Some(name)) if !dtype.scalar().is_complex() => Err(error!(
                Invalid,
                "`{name}` is complex, and dtype = \"{dtype}\" would drop its imaginary part"
            )),
            (dtype, complex) => Ok(dtype.unwrap_or(ScalarType::of(complex.is_some(), double).into())),
        }
    }

    /// The same with its factors rounded to `scalar`, unless they are out of its range.
    pub fn rounded_to(self, scalar: ScalarType) -> Result<Self> {
        let [alpha, beta] =
            [self.alpha, self.beta].map(|factor| with_scalar!(scalar, T => T::narrow(factor).widen()));
        let is_kept = |given: Complex64, kept: Complex64| {
            kept.is_finite() && (kept == Complex64::ZERO) == (given == Complex64::ZERO)
        };
        ensure!(
            is_kept(self.alpha, alpha) && is_kept(self.beta, beta),
            "`alpha` or `beta` is out of the range of {scalar}"
        );
        Ok(Self { alpha, beta, ..self })
    }
}
