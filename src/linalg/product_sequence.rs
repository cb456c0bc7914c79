//! The public interface to a sequence of products.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use super::agreement::Arguments;
use super::call::GemmCall;
use super::gemm::Gemm;
use super::product::Product;
use super::roles::{PerMatrix, PerOperand};
use super::sequence;
use crate::array::{DistMatrix, DistView, DistViewMut, Stored};
use crate::element::Scalar;
use crate::error::{Result, ensure};

/// Products that run in order, with the operands of each loading while the one before it computes, and
/// its result leaving while the next does.
///
/// ```no_run
/// # use rankweave::{Comm, DistMatrix, Gemm, Grid, Layout, Options, Pipeline};
/// # let comm = Comm::init(&Options::default())?;
/// # let layout = Layout::blocked([4096; 2], Grid::for_shape(comm.size(), [4096; 2]))?;
/// # let on_host = || DistMatrix::<f64>::zeros_on_host(&comm, &layout);
/// let (a, b, c, mut abc) = (on_host()?, on_host()?, on_host()?, on_host()?);
/// // A B stays on the device.
/// let mut between = DistMatrix::zeros(&comm, &layout)?;
/// let mut pipeline = Pipeline::new();
/// let ab = pipeline.push(Gemm::new(), &a, &b, &mut between);
/// pipeline.push(Gemm::new(), ab, &c, &mut abc);
/// pipeline.run()?;
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a pipeline does nothing until it is run"]
pub struct Pipeline<'a, T> {
    id: u64,
    products: Vec<Entry<'a, T>>,
}

/// The arguments of one [`Pipeline::push`].
#[derive(Debug)]
struct Entry<'a, T> {
    product: Product,
    operands: PerOperand<Operand<'a, T>>,
    c: Stored<'a>,
}

/// What a product of a [`Pipeline`] reads: a matrix, a view, or what [`Pipeline::push`] returned.
#[derive(Clone, Debug)]
pub struct Operand<'a, T> {
    stored: Stored<'a>,
    /// `None` unless it is the result of a product.
    source: Option<Source>,
    scalar: PhantomData<&'a [T]>,
}

/// The product that writes an operand.
#[derive(Clone, Copy, Debug)]
struct Source {
    pipeline: u64,
    /// Counted from 1, so that it is also how many products must be complete before the operand is read.
    number: usize,
}

impl<'a, T: Scalar> From<DistView<'a, T>> for Operand<'a, T> {
    fn from(view: DistView<'a, T>) -> Self {
        Self { stored: view.stored, source: None, scalar: PhantomData }
    }
}

impl<'a, T: Scalar> From<&'a DistMatrix<T>> for Operand<'a, T> {
    fn from(matrix: &'a DistMatrix<T>) -> Self {
        matrix.view().into()
    }
}

impl<T: Scalar> Default for Pipeline<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T: Scalar> Pipeline<'a, T> {
    /// An empty pipeline.
    pub fn new() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self { id: MADE.fetch_add(1, Ordering::Relaxed), products: Vec::new() }
    }

    /// Adds a product. Returns its result, for later products of this pipeline to read.
    pub fn push(
        &mut self,
        gemm: Gemm<T>,
        a: impl Into<Operand<'a, T>>,
        b: impl Into<Operand<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Operand<'a, T> {
        let stored = c.into().stored;
        let operands = PerOperand { a: a.into(), b: b.into() };
        self.products.push(Entry { product: gemm.product, operands, c: stored.clone() });
        let source = Source { pipeline: self.id, number: self.products.len() };
        Operand { stored, source: Some(source), scalar: PhantomData }
    }

    /// Checks all the products, and then runs them. Every rank must call it, with the same ones.
    pub fn run(self) -> Result<()> {
        let Some(comm) = self.products.first().map(|entry| entry.c.tile.comm) else { return Ok(()) };
        let is_own =
            |operand: &Operand<'_, T>| operand.source.is_none_or(|source| source.pipeline == self.id);
        let is_sound = self.products.iter().try_for_each(|Entry { operands, c, .. }| {
            ensure!(c.tile.comm.is(comm), "all products of a pipeline must be on one communicator");
            ensure!(
                is_own(&operands.a) && is_own(&operands.b),
                "a product reads the result of another pipeline"
            );
            Ok(())
        });
        let count = self.products.len();
        comm.agree_on(&format!("a pipeline of {count} products"), is_sound)?;
        let mut calls = Vec::with_capacity(count);
        for (index, entry) in self.products.into_iter().enumerate() {
            let call = entry.agree(count > 1);
            calls.push(call.map_err(|why| why.within(format_args!("product {}", index + 1)))?);
        }
        sequence::run(comm, &calls)
    }
}

impl<'a, T> Entry<'a, T> {
    fn agree(self, is_pipelined: bool) -> Result<GemmCall<'a>> {
        let Self { product, operands, c } = self;
        let after_products =
            PerOperand::from_fn(|side| operands[side].source.map_or(0, |source| source.number));
        let matrices = PerMatrix { a: operands.a.stored, b: operands.b.stored, c };
        Arguments { product, matrices, after_products, is_pipelined }.agree()
    }
}
