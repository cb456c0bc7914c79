//! The collective start of a product: the ranks compare their arguments, and each picks the same schedule.

use super::call::GemmCall;
use super::machine::Machine;
use super::model::CostModel;
use super::problem::{Aliasing, Matrix, Problem};
use super::product::Product;
use super::roles::{PerMatrix, PerOperand};
use crate::array::Stored;
use crate::comm::{Agreement, Comm};
use crate::element::Op;
use crate::error::{Error, Result, ensure, error};
use crate::layout::{Mnk, Role, Side, Triangle};
use crate::memory::Place;
use crate::progress;

/// A product as this rank's caller gave it.
pub(super) struct Arguments<'a> {
    pub product: Product,
    pub matrices: PerMatrix<Stored<'a>>,
    /// See [`GemmCall::after_products`].
    pub after_products: PerOperand<usize>,
    /// See [`Problem::is_pipelined`].
    pub is_pipelined: bool,
}

/// What the ranks learn from each other.
struct Survey {
    /// The least device memory that is available on any rank.
    available: usize,
    /// Whether any rank has elements of a matrix in host memory.
    on_host: PerMatrix<bool>,
    /// The same for device memory.
    on_device: PerMatrix<bool>,
    /// The same for host memory that is not pinned.
    is_pageable: PerMatrix<bool>,
}

impl<'a> Arguments<'a> {
    /// Checks them on all ranks, and picks the schedule. Every rank must call it.
    pub fn agree(mut self) -> Result<GemmCall<'a>> {
        let comm = self.comm();
        let mut survey = self.survey()?;
        self.settle_places(&survey)?;
        if self.matrices.c.is_transposed {
            self = self.transposed();
            std::mem::swap(&mut survey.is_pageable.a, &mut survey.is_pageable.b);
        }
        let sizes = self.sizes()?;
        let Self { mut product, matrices, after_products, is_pipelined } = self;

        let needs_transpose = PerOperand::from_fn(|side| {
            matrices[side.role()].is_transposed && product.ops[side] == Op::C && product.scalar.is_complex()
        });
        let mut described = PerMatrix::from_fn(|role| Matrix {
            layout: Some(matrices[role].layout().under(product.op(role))),
            on_host: !matrices[role].tile.region.on_device() && !comm.device().is_cpu(),
            is_new: false,
        });
        for side in Side::BOTH {
            if needs_transpose[side] {
                // The temporary is in host memory, where it takes none of what the schedule counts on.
                described[side.role()].on_host = true;
                survey.is_pageable[side.role()] = false;
            } else if matrices[side.role()].is_transposed {
                // A column-major matrix is the transpose of a row-major one.
                product.ops[side] = if product.ops[side] == Op::N { Op::T } else { Op::N };
            }
        }
        let problem = Problem {
            scalar: product.scalar,
            operand: product.operand,
            sizes,
            matrices: described,
            aliasing: Aliasing::Distinct,
            triangle: product.triangle,
            reads_c: product.reads_c(),
            is_pageable: survey.is_pageable,
            rows_are_outer: product.rows_are_outer(),
            is_pipelined,
        };
        let schedule = if product.multiplies(sizes) {
            let model = CostModel { problem: &problem, machine: &Machine::of(comm), tuning: &product.tuning };
            Some(model.choose(survey.available).map_err(Error::agreed)?)
        } else {
            None
        };
        let tiles = matrices.map(|matrix| matrix.tile);
        let call = GemmCall { product, problem, tiles, after_products, needs_transpose, schedule };
        comm.device().keep_pinned(call.temporaries_on_host());
        Ok(call)
    }

    fn comm(&self) -> &'a Comm {
        self.matrices.c.tile.comm
    }

    /// m, n and k, if the matrices fit together.
    fn sizes(&self) -> Result<Mnk> {
        let PerMatrix { a, b, c } = PerMatrix::from_fn(|role| self.matrices[role].layout().shape());
        self.product.check_settings()?;
        let sizes @ Mnk { m, n, .. } = self.product.dimensions(a, b)?;
        let [rows, cols] = c;
        ensure!([rows, cols] == [m, n], "the product is {m}x{n}, but C is {rows}x{cols}");
        ensure!(
            self.matrices.iter().all(|matrix| matrix.tile.comm.is(self.comm())),
            "A, B and C must be on one communicator"
        );
        Ok(sizes)
    }

    /// The text that must be equal on all ranks.
    fn describe(&self) -> String {
        let Product { operand, alpha, beta, ops: PerOperand { a: op_a, b: op_b }, tuning, .. } = self.product;
        let PerMatrix { a, b, c } = PerMatrix::from_fn(|role| self.matrices[role].layout());
        let storage =
            Role::ALL.map(|role| if self.matrices[role].is_transposed { "columns" } else { "rows" });
        let after = [self.after_products.a, self.after_products.b];
        format!(
            "gemm({operand}, {alpha} x {op_a:?}({a}) x {op_b:?}({b}) + {beta} x ({c}), {storage:?}, {after:?}, {tuning:?})"
        )
    }

    /// The vote on a product's arguments. It fails on all ranks if any has wrong arguments, or other ones than the rest.
    fn survey(&self) -> Result<Survey> {
        let comm = self.comm();
        // The flags of the vote say where each matrix lies: there is a group of bits for each kind of memory.
        const FIRST_PAGEABLE_BIT: usize = 4;
        const FIRST_DEVICE_BIT: usize = 8;
        let host_bit = |role: Role| 1 << role.index();
        let pageable_bit = |role: Role| 1 << (FIRST_PAGEABLE_BIT + role.index());
        let device_bit = |role: Role| 1 << (FIRST_DEVICE_BIT + role.index());
        let mut agreement =
            Agreement { min: comm.device().available_memory() as u64, ..Agreement::default() };
        for role in Role::ALL {
            let region = self.matrices[role].tile.region;
            // An empty tile may claim to be in any memory.
            if region.is_empty() {
                continue;
            }
            agreement.flags |=
                if region.place() == Place::Device { device_bit(role) } else { host_bit(role) };
            if region.place() == Place::Host {
                agreement.flags |= pageable_bit(role);
            }
        }
        let agreement = self.sizes().map(|_| agreement);
        let agreement = progress::block_on(comm.vote(comm.next_key(), &self.describe(), agreement))?;
        Ok(Survey {
            available: agreement.min as usize,
            is_pageable: PerMatrix::from_fn(|role| agreement.flags & pageable_bit(role) != 0),
            on_host: PerMatrix::from_fn(|role| agreement.flags & host_bit(role) != 0),
            on_device: PerMatrix::from_fn(|role| agreement.flags & device_bit(role) != 0),
        })
    }

    /// Checks that each matrix is in one kind of memory on all ranks, and marks empty tiles as being there too.
    fn settle_places(&mut self, survey: &Survey) -> Result<()> {
        for role in Role::ALL {
            if survey.on_host[role] && survey.on_device[role] {
                let name = role.name();
                let why =
                    error!(Invalid, "{name} is in host memory on some ranks, and in device memory on others");
                return Err(why.agreed());
            }
            let region = &mut self.matrices[role].tile.region;
            if region.is_empty() {
                *region = region.placed(if survey.on_device[role] { Place::Device } else { Place::Host });
            }
        }
        Ok(())
    }

    /// The product Cᵀ = op(B)ᵀ op(A)ᵀ, which makes a column-major C row-major.
    fn transposed(self) -> Self {
        let PerMatrix { a, b, c } = self.matrices.map(Stored::transposed);
        let mut product = self.product;
        product.ops = product.ops.swapped();
        product.is_swapped = true;
        product.triangle = product.triangle.map(Triangle::transposed);
        product.tuning.strategy = product.tuning.strategy.transposed();
        Self {
            product,
            matrices: PerMatrix { a: b, b: a, c },
            after_products: self.after_products.swapped(),
            is_pipelined: self.is_pipelined,
        }
    }
}
