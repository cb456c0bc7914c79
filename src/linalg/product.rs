//! The arguments of a product other than its matrices, with the scalar type chosen at run time.

use num_complex::Complex64;

use super::roles::PerOperand;
use super::tuning::{Method, Tuning};
use crate::device::{GemmInput, GemmOutput, LocalGemm};
use crate::element::{ElementType, Op, ScalarType};
use crate::error::{Result, ensure};
use crate::layout::{Mnk, Role, Triangle};
use crate::memory::{Geometry, Region};

/// C = alpha op(A) op(B) + beta C.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    /// The type of C, of the factors and of the sums.
    pub scalar: ScalarType,
    /// The type of A and B: `scalar`, or for f32 also f16 or bf16.
    pub operand: ElementType,
    pub alpha: Complex64,
    pub beta: Complex64,
    pub ops: PerOperand<Op>,
    pub tuning: Tuning,
    /// If only one triangle of C is wanted. What the other gets is then not specified, so beta must be 0.
    pub triangle: Option<Triangle>,
    /// Whether it is the transpose of the caller's product, so that its A is the caller's B.
    pub is_swapped: bool,
}

impl Product {
    /// Refuses settings that contradict each other.
    pub fn check_settings(&self) -> Result<()> {
        let Tuning { method, reproducible, tf32, .. } = self.tuning;
        ensure!(
            !(reproducible && method == Method::Native),
            "a reproducible product runs on the int8 engine, so its method cannot be native"
        );
        ensure!(
            !(tf32 && self.tuning.demands_int8()),
            "TF32 is for native products, not for int8 or reproducible ones"
        );
        let is_single = matches!(self.operand, ElementType::F32 | ElementType::C64);
        ensure!(!tf32 || is_single, "TF32 is for operands of f32 and c64, not of {}", self.operand);
        Ok(())
    }

    /// m, n and k, given the shapes of A and B as they are stored.
    pub fn dimensions(&self, a: [usize; 2], b: [usize; 2]) -> Result<Mnk> {
        let [m, k] = self.ops.a.shape(a);
        let [inner, n] = self.ops.b.shape(b);
        ensure!(
            k == inner,
            "op(A) is {m}x{k} and op(B) is {inner}x{n}: the inner sizes {k} and {inner} differ"
        );
        Ok(Mnk { m, n, k })
    }

    /// The op of a matrix. C is never transposed.
    pub fn op(&self, role: Role) -> Op {
        match role {
            Role::A => self.ops.a,
            Role::B => self.ops.b,
            Role::C => Op::N,
        }
    }

    /// For each operand, whether its rows in memory are m or n. Its panels are then columns in memory.
    pub fn rows_are_outer(&self) -> PerOperand<bool> {
        PerOperand { a: self.ops.a == Op::N, b: self.ops.b != Op::N }
    }

    pub fn reads_c(&self) -> bool {
        self.beta != Complex64::ZERO
    }

    /// Whether there is anything to multiply.
    pub fn multiplies(&self, sizes: Mnk) -> bool {
        !sizes.to_array().contains(&0) && self.alpha != Complex64::ZERO
    }

    /// C = beta C, written as a GEMM with k = 0.
    pub(super) fn beta_times_c<'a>(&self, c: Region<'a>) -> LocalGemm<'a> {
        let Geometry { rows, width, .. } = c.geometry();
        let element = self.scalar.into();
        LocalGemm {
            alpha: self.alpha,
            a: GemmInput { region: c.part(0..rows, 0..0), element, op: Op::N },
            b: GemmInput { region: c.part(0..0, 0..width), element, op: Op::N },
            beta: self.beta,
            c: GemmOutput { region: c, element },
            allows_tf32: false,
        }
    }
}
