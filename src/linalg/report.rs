//! The public account of a product that has run.

use std::fmt;

use serde::Serialize;

use super::summary::GemmSchedule;
use super::tuning::Method;
use crate::error::counted;

/// What a product did. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GemmReport {
    /// What ran: [`Method::Native`] or [`Method::Int8`].
    pub method: Method,
    /// The moduli that the int8 engine used, or 0. The CPU's are wider, and so fewer, than a GPU's.
    pub moduli: usize,
    /// The products that the int8 engine made for each modulus, or 0. It is 1 unless it cut operands of very different
    /// magnitudes into digits.
    pub digit_pairs: usize,
    /// Why the product was native. It is empty for one on the int8 engine.
    pub reason: String,
    /// Whether it multiplied only for one triangle of the result.
    pub one_triangle: bool,
    /// The schedule that ran, unless there was nothing to multiply.
    #[serde(skip)]
    pub schedule: Option<GemmSchedule>,
    /// What the check found, if there was one.
    #[serde(skip)]
    pub residual: Option<f64>,
}

impl fmt::Display for GemmReport {
    /// The method, with its moduli or its reason.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { method: Method::Int8, moduli: 1, .. } => write!(f, "int8, with 1 modulus"),
            Self { method: Method::Int8, moduli, .. } => write!(f, "int8, with {moduli} moduli"),
            Self { reason, .. } => write!(f, "native, because {reason}"),
        }?;
        if self.one_triangle {
            write!(f, ", on one triangle")
        } else if self.digit_pairs > 1 {
            write!(f, " and {} of digits", counted(self.digit_pairs, "pair"))
        } else {
            Ok(())
        }
    }
}
