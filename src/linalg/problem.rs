//! What the cost model knows about a product.

use super::roles::{PerMatrix, PerOperand};
use crate::element::{ElementType, ScalarType};
use crate::layout::{Layout, Mnk, Triangle};

/// One of op(A), op(B) and C.
#[derive(Clone, Debug)]
pub(crate) struct Matrix {
    /// `None` if it has yet to be loaded, and can take the layout that suits the schedule.
    pub layout: Option<Layout>,
    pub on_host: bool,
    /// Whether it has yet to be allocated, so that it counts against the available memory.
    pub is_new: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub scalar: ScalarType,
    /// The type of A and B.
    pub operand: ElementType,
    /// None of them is 0.
    pub sizes: Mnk,
    pub matrices: PerMatrix<Matrix>,
    pub aliasing: Aliasing,
    pub reads_c: bool,
    /// If only one triangle of C is wanted.
    pub triangle: Option<Triangle>,
    /// Whether some rank has its tile in host memory that is not pinned.
    pub is_pageable: PerMatrix<bool>,
    /// See [`Product::rows_are_outer`](super::product::Product::rows_are_outer).
    pub rows_are_outer: PerOperand<bool>,
    /// Whether other products run just before or after it.
    pub is_pipelined: bool,
}

/// Whether A and B are one matrix that has yet to be loaded.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Aliasing {
    /// They are two matrices, or have been loaded.
    Distinct,
    /// op(B) is op(A).
    Same,
    /// op(B) is the transpose of op(A).
    Transposed,
}

impl Problem {
    /// The bytes in an element of each matrix.
    pub fn element_bytes(&self) -> PerMatrix<usize> {
        PerMatrix { a: self.operand.size(), b: self.operand.size(), c: self.scalar.size() }
    }

    /// The layouts that the matrices come in. If B is A, its layout follows from the one, `a`, that A is loaded in.
    pub(super) fn given_layouts(&self, a: &Layout) -> PerMatrix<Option<Layout>> {
        let mut layouts = PerMatrix::from_fn(|role| self.matrices[role].layout.clone());
        match self.aliasing {
            Aliasing::Distinct => {}
            Aliasing::Same => layouts.b = Some(a.clone()),
            Aliasing::Transposed => layouts.b = Some(a.transposed()),
        }
        layouts
    }
}
