//! The symmetric and Hermitian products of the BLAS, on SUMMA's panel pipeline.
//!
//! A rank-k update is a product whose engine leaves out the other triangle. That goes to a temporary, of which one triangle
//! is then added to C. A product with a symmetric matrix first completes a copy of it.

use num_complex::Complex64;

use super::gemm::Gemm;
use super::product::Product;
use super::report::GemmReport;
use super::roles::PerOperand;
use crate::array::{Blend, DistView, DistViewMut, Mirror, OwnedTile, Stored};
use crate::element::{Op, Scalar};
use crate::error::{Result, ensure};
use crate::layout::Triangle;

/// Which factor of a product is the symmetric one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// C = alpha A B + beta C.
    Left,
    /// C = alpha B A + beta C.
    Right,
}

/// The same triangle in the memory of `matrix`, which holds the transpose if that is column-major.
fn as_stored(triangle: Triangle, matrix: &Stored<'_>) -> Triangle {
    if matrix.is_transposed { triangle.transposed() } else { triangle }
}

/// Each takes its factors, its method and its schedule from the `Gemm`, and says what ran. Every rank must call it.
impl<T: Scalar> Gemm<T> {
    /// C = alpha A Aᵀ + beta C, or with [`op_a`](Self::op_a) as [`Op::T`], alpha Aᵀ A + beta C. It reads and writes only one
    /// triangle of C.
    ///
    /// Natively it does about half the work of [`run`](Self::run). It needs memory for another C, where that is.
    ///
    /// ```no_run
    /// # use rankweave::{Comm, DistMatrix, Gemm, Grid, Layout, Op, Triangle};
    /// # let comm = Comm::init(&Default::default())?;
    /// # let layout = |shape| Layout::blocked(shape, Grid::for_shape(comm.size(), shape));
    /// let a = DistMatrix::from_fn(&comm, &layout([8000, 500])?, |i, j| (i % (j + 2)) as f64)?;
    /// let mut gram = DistMatrix::zeros(&comm, &layout([500, 500])?)?;
    /// Gemm::new().op_a(Op::T).syrk(Triangle::Lower, &a, &mut gram)?;
    /// # Ok::<(), rankweave::Error>(())
    /// ```
    pub fn syrk<'a>(
        &self,
        triangle: Triangle,
        a: impl Into<DistView<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Result<GemmReport> {
        update(self.product, Op::T, triangle, a.into().stored, c.into().stored)
    }

    /// As [`syrk`](Self::syrk), with the conjugate transpose, [`Op::C`]. The factors must be real, and the diagonal becomes so.
    pub fn herk<'a>(
        &self,
        triangle: Triangle,
        a: impl Into<DistView<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Result<GemmReport> {
        update(self.product, Op::C, triangle, a.into().stored, c.into().stored)
    }

    /// The product of B and a symmetric A, of which only the values in `triangle` count. Neither may have an op. It needs memory
    /// for another A, where that is.
    pub fn symm<'a>(
        &self,
        side: Side,
        triangle: Triangle,
        a: impl Into<DistView<'a, T>>,
        b: impl Into<DistView<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Result<GemmReport> {
        let mirror = Mirror { scalar: T::TYPE, stored: triangle, is_hermitian: false };
        multiply(self.product, side, mirror, a.into().stored, b.into().stored, c.into().stored)
    }

    /// As [`symm`](Self::symm) for a Hermitian A. The imaginary parts of its diagonal count as 0.
    pub fn hemm<'a>(
        &self,
        side: Side,
        triangle: Triangle,
        a: impl Into<DistView<'a, T>>,
        b: impl Into<DistView<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Result<GemmReport> {
        let mirror = Mirror { scalar: T::TYPE, stored: triangle, is_hermitian: true };
        multiply(self.product, side, mirror, a.into().stored, b.into().stored, c.into().stored)
    }
}

/// `transpose` is the op that the other factor has when A has none.
fn update(
    product: Product,
    transpose: Op,
    triangle: Triangle,
    a: Stored<'_>,
    c: Stored<'_>,
) -> Result<GemmReport> {
    let Product { scalar, alpha, beta, ops, .. } = product;
    let (name, comm) = (if transpose == Op::C { "herk" } else { "syrk" }, c.tile.comm);
    let is_hermitian = transpose == Op::C && scalar.is_complex();
    let sums = (|| {
        ensure!(ops.b == Op::N, "{name} has no B to take an op");
        ensure!(
            ops.a == Op::N || ops.a == transpose || !scalar.is_complex(),
            "{name} of complex numbers takes A with the op N or {transpose:?}"
        );
        ensure!(!is_hermitian || alpha.im == 0.0 && beta.im == 0.0, "the factors of herk must be real");
        OwnedTile::like(&c.tile)
    })();
    let sums = comm.agree_on(&format!("{name}({triangle:?}, beta = {beta})"), sums)?;

    let ops = PerOperand { a: ops.a, b: if ops.a == Op::N { transpose } else { Op::N } };
    let part = Product { ops, beta: Complex64::ZERO, triangle: Some(triangle), ..product };
    let report = part.run(a.clone(), a, Stored { tile: sums.borrow(), ..c }, false)?;
    // As in the BLAS, a call that changes nothing leaves even the imaginary parts of the diagonal.
    if report.schedule.is_some() || beta != Complex64::ONE {
        let triangle = Some(as_stored(triangle, &c));
        Blend { beta, triangle, has_real_diagonal: is_hermitian, ..Blend::copy(scalar) }
            .run(&sums.borrow(), &c.tile)?;
    }
    Ok(report)
}

fn multiply(
    product: Product,
    side: Side,
    mirror: Mirror,
    a: Stored<'_>,
    b: Stored<'_>,
    c: Stored<'_>,
) -> Result<GemmReport> {
    let name = if mirror.is_hermitian { "hemm" } else { "symm" };
    let (comm, [rows, cols]) = (c.tile.comm, a.layout().shape());
    let whole = (|| {
        ensure!([product.ops.a, product.ops.b] == [Op::N; 2], "{name} takes no ops");
        ensure!(rows == cols, "{name} needs a square A, and that is {rows}x{cols}");
        ensure!(a.tile.comm.is(comm), "A, B and C must be on one communicator");
        OwnedTile::like(&a.tile)
    })();
    let is_read = product.alpha != Complex64::ZERO;
    let call =
        format!("{name}({side:?}, {:?} of {}, read: {is_read})", mirror.stored, a.describe(product.scalar));
    let whole = comm.agree_on(&call, whole)?;
    if is_read {
        let stored = as_stored(mirror.stored, &a);
        Blend { triangle: Some(stored), ..Blend::copy(product.scalar) }.run(&a.tile, &whole.borrow())?;
        Mirror { stored, ..mirror }.run(&whole.borrow())?;
    }
    let a = Stored { tile: whole.borrow(), ..a };
    match side {
        Side::Left => product.run(a, b, c, false),
        Side::Right => product.run(b, a, c, false),
    }
}
