//! The choices that a user may make in place of the cost model.

use std::fmt;

use serde::Serialize;

/// How matrices in host memory get to a GPU, and back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transfer {
    /// Whichever is quicker at these sizes, and fits. From pageable memory, it may also copy an operand and stream the
    /// other matrices.
    #[default]
    Auto,
    /// Upload all, multiply, download. All must fit in device memory.
    Copy,
    /// A panel at a time, while others are multiplied. Little device memory is needed.
    Stream,
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What multiplies on each rank. `docs/int8.md` describes the int8 engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// The int8 engine where it is faster and its guard passes, and otherwise the native GEMM.
    #[default]
    Auto,
    /// The device's own floating-point GEMM: cuBLAS, rocBLAS, or faer on the CPU.
    Native,
    /// Exact products of small integers. If the guard cannot prove the result accurate, the product is an error.
    Int8,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How the work is divided among the ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Whichever of the others the cost model finds quickest.
    #[default]
    Auto,
    /// A stays where it is. B is broadcast, and C is summed over the ranks.
    KeepA,
    /// B stays where it is. A is broadcast, and C is summed over the ranks.
    KeepB,
    /// C stays where it is, and A and B are broadcast.
    KeepC,
    /// m, n and k are each divided among so many ranks. The product of the three is the number of ranks.
    Grid([usize; 3]),
}

impl Strategy {
    /// The same division of the work, for the transposed product.
    pub(super) fn transposed(self) -> Self {
        match self {
            Self::KeepA => Self::KeepB,
            Self::KeepB => Self::KeepA,
            Self::Grid([p, q, layers]) => Self::Grid([q, p, layers]),
            other => other,
        }
    }
}

/// All of a user's choices. `Auto` and `None` leave a choice to the cost model.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tuning {
    pub transfer: Transfer,
    pub strategy: Strategy,
    pub panel: Option<usize>,
    pub look_ahead: Option<usize>,
    pub method: Method,
    pub reproducible: bool,
    pub tf32: bool,
}

impl Tuning {
    /// Whether the product must run on the int8 engine, or fail.
    pub fn demands_int8(&self) -> bool {
        self.method == Method::Int8 || self.reproducible
    }
}
