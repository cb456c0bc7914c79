//! The distributed matrix product.

mod check;
mod panels;
mod summa;

use num_complex::Complex64;

use crate::comm::Ballot;
use crate::element::{Op, Scalar, ScalarType};
use crate::error::{Result, bytes, ensure, error};
use crate::layout::Layout;
use crate::matrix::{DistView, DistViewMut, Tile, redistribute, redistribution_scratch};
use crate::transport::progress;
pub(crate) use check::Check;
use summa::Schedule;

/// C = alpha op(A) op(B) + beta C over all ranks, by SUMMA.
///
/// The three matrices may have any layouts. C stays where it is; an operand whose layout does not
/// line up with C's is first copied into one that does.
///
/// ```no_run
/// use rankweave::{Comm, DistMatrix, Gemm, Grid, Layout, Op, Options};
///
/// let comm = Comm::init(&Options::default())?;
/// let grid = Grid::for_shape(comm.size(), [500, 500]);
/// let a = DistMatrix::from_fn(&comm, &Layout::blocked([800, 500], grid)?, |i, j| (i + j) as f64)?;
/// let mut gram = DistMatrix::zeros(&comm, &Layout::blocked([500, 500], grid)?)?;
/// Gemm::new().op_a(Op::T).run(&a, &a, &mut gram)?;
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Gemm<T> {
    product: Product,
    scalar: std::marker::PhantomData<T>,
}

impl<T: Scalar> Default for Gemm<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Scalar> Gemm<T> {
    /// C = A B.
    pub fn new() -> Self {
        let product =
            Product { scalar: T::TYPE, alpha: 1.0.into(), beta: 0.0.into(), ops: [Op::N; 2], panel: None };
        Self { product, scalar: std::marker::PhantomData }
    }

    /// The factor of the product. With 0, A and B are not read.
    #[must_use]
    pub fn alpha(mut self, alpha: T) -> Self {
        self.product.alpha = alpha.widen();
        self
    }

    /// The factor of C. With 0, the default, C is not read.
    #[must_use]
    pub fn beta(mut self, beta: T) -> Self {
        self.product.beta = beta.widen();
        self
    }

    /// What to do to A.
    #[must_use]
    pub fn op_a(mut self, op: Op) -> Self {
        self.product.ops[0] = op;
        self
    }

    /// What to do to B.
    #[must_use]
    pub fn op_b(mut self, op: Op) -> Self {
        self.product.ops[1] = op;
        self
    }

    /// The most of k that one step broadcasts and multiplies. The default suits the device.
    #[must_use]
    pub fn panel(mut self, width: usize) -> Self {
        self.product.panel = Some(width.max(1));
        self
    }

    /// Multiplies. Every rank must call it with the same settings.
    pub fn run<'a>(
        &self,
        a: impl Into<DistView<'a, T>>,
        b: impl Into<DistView<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Result<()> {
        self.product.run(&a.into().tile, &b.into().tile, &c.into().tile)
    }

    /// Multiplies, and checks the result against a random vector x, in double precision on the host.
    ///
    /// Returns the residual ‖C x − (alpha op(A) (op(B) x) + beta C₀ x)‖ over
    /// |alpha| ‖A‖ ‖B‖ + |beta| ‖C₀‖. A residual that rounding cannot explain is an
    /// [`ErrorKind::Verification`](crate::ErrorKind::Verification) error. NaN or infinity in an
    /// operand that is read is [`ErrorKind::Invalid`](crate::ErrorKind::Invalid).
    pub fn run_checked<'a>(
        &self,
        a: impl Into<DistView<'a, T>>,
        b: impl Into<DistView<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Result<f64> {
        let (a, b, c) = (a.into().tile, b.into().tile, c.into().tile);
        self.product.agree(&a, &b, &c)?;
        let check = Check::before(&self.product, &a, &b, &c)?;
        self.product.run(&a, &b, &c)?;
        check.after(&c)
    }
}

/// A [`Gemm`] whose scalar type is chosen at run time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub scalar: ScalarType,
    pub alpha: Complex64,
    pub beta: Complex64,
    pub ops: [Op; 2],
    pub panel: Option<usize>,
}

impl Product {
    /// m, n and k, given the shapes of A and B as they are stored.
    pub fn dimensions(&self, a: [usize; 2], b: [usize; 2]) -> Result<[usize; 3]> {
        let ([m, k], [inner, n]) = (self.ops[0].shape(a), self.ops[1].shape(b));
        ensure!(
            k == inner,
            "op(A) is {m}x{k} and op(B) is {inner}x{n}: the inner sizes {k} and {inner} differ"
        );
        Ok([m, n, k])
    }

    /// The layout in which operand `index` (0 for A, 1 for B) lines up with `c`.
    pub fn natural_layout(&self, index: usize, c: &Layout, k: usize) -> Layout {
        let inner = 1 - index;
        c.with_axis(inner, c.axis(inner).resized(k)).under(self.ops[index])
    }

    /// Where an operand has to be moved before SUMMA can use it, if anywhere.
    fn move_for(&self, index: usize, operand: &Layout, c: &Layout) -> Option<Layout> {
        let used = operand.under(self.ops[index]);
        let lines_up = used.arrangement() == c.arrangement() && used.axis(index).deals_like(c.axis(index));
        (!lines_up).then(|| self.natural_layout(index, c, used.shape()[1 - index]))
    }

    /// The device memory that a rank needs at least, besides its tiles of these three layouts.
    pub fn least_workspace(&self, a: &Layout, b: &Layout, c: &Layout) -> usize {
        let size = self.scalar.size();
        let (mut copies, mut scratch) = (0usize, 0);
        for (index, operand) in [a, b].into_iter().enumerate() {
            if let Some(moved) = self.move_for(index, operand, c) {
                copies = copies.saturating_add(moved.max_tile_bytes(size));
                scratch = scratch.max(redistribution_scratch(operand, &moved, size));
            }
        }
        copies.saturating_add(scratch.max(Schedule::NARROWEST.memory(c, size)))
    }

    /// Checks the arguments on all ranks. Returns the least device memory that any has available.
    fn agree(&self, a: &Tile<'_>, b: &Tile<'_>, c: &Tile<'_>) -> Result<usize> {
        let (comm, Self { scalar, alpha, beta, ops: [op_a, op_b], panel }) = (c.comm, self);
        let call = format!(
            "gemm({scalar}, {alpha} x {op_a:?}({}) x {op_b:?}({}) + {beta} x ({}), panel {panel:?})",
            a.layout, b.layout, c.layout
        );
        let ballot = self.dimensions(a.layout.shape(), b.layout.shape()).and_then(|[m, n, _]| {
            let [rows, cols] = c.layout.shape();
            ensure!([rows, cols] == [m, n], "the product is {m}x{n}, but C is {rows}x{cols}");
            ensure!(a.comm.is(comm) && b.comm.is(comm), "A, B and C must be on one communicator");
            Ok(Ballot { least: comm.device().available_memory() as u64, ..Ballot::default() })
        });
        Ok(progress::block_on(comm.vote(comm.next_key(), &call, ballot))?.least as usize)
    }

    pub fn run(&self, a: &Tile<'_>, b: &Tile<'_>, c: &Tile<'_>) -> Result<()> {
        let mut available = self.agree(a, b, c)?;
        let [m, n, k] = self.dimensions(a.layout.shape(), b.layout.shape())?;
        if [m, n, k].contains(&0) || self.alpha == 0.0.into() {
            return c.comm.or_poison(summa::scale(self, c));
        }
        let needed = self.least_workspace(&a.layout, &b.layout, &c.layout);
        if needed > available {
            let (needed, available) = (bytes(needed), bytes(available));
            let refusal = error!(
                OutOfMemory,
                "the product needs {needed} of device memory on a rank besides its operands, and {available} is available"
            );
            return Err(refusal.agreed());
        }
        let mut line_up = |index, operand: &Tile<'_>| {
            let layout = self.move_for(index, &operand.layout, &c.layout)?;
            available -= layout.max_tile_bytes(operand.size);
            Some(redistribute(operand, &layout))
        };
        let moved = [line_up(0, a).transpose()?, line_up(1, b).transpose()?];
        let [a, b] = [(&moved[0], a), (&moved[1], b)]
            .map(|(moved, own)| moved.as_ref().map_or(own.clone(), |moved| moved.borrow()));
        summa::multiply(self, Schedule::choose(self, c, k, available), [&a, &b], c)
    }
}
