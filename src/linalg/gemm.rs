//! The public interface to one product.

use std::marker::PhantomData;

use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use super::agreement::Arguments;
use super::call::GemmCall;
use super::check::Check;
use super::machine::Machine;
use super::product::Product;
use super::report::GemmReport;
use super::roles::{PerMatrix, PerOperand};
use super::summary::GemmSchedule;
use super::tuning::{Method, Strategy, Transfer, Tuning};
use crate::array::{DistView, DistViewMut, Stored};
use crate::element::{Op, Reducible, Scalar};
use crate::error::Result;

/// C = alpha op(A) op(B) + beta C over all ranks, by SUMMA.
///
/// The three matrices may have any layouts, and may each be in host or in device memory. A cost model picks
/// what stays where it is; a matrix that does not line up with that is first copied into a layout that does.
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
    pub(crate) product: Product,
    scalar: PhantomData<T>,
}

/// A type that A and B may have if C is of type `T`: `T` itself, and for `f32` also [`f16`](struct@f16) and [`bf16`].
pub trait Multiplicand<T: Scalar>: Reducible + sealed::Sealed<T> {}

mod sealed {
    pub trait Sealed<T> {}
}

macro_rules! multiplicands {
    ($($Operand:ty => $Sum:ty),*) => {$(
        impl sealed::Sealed<$Sum> for $Operand {}

        impl Multiplicand<$Sum> for $Operand {}
    )*};
}

multiplicands!(f32 => f32, f64 => f64, Complex32 => Complex32, Complex64 => Complex64, f16 => f32, bf16 => f32);

impl<T: Scalar> Default for Gemm<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Scalar> Gemm<T> {
    /// C = A B.
    pub fn new() -> Self {
        let product = Product {
            scalar: T::TYPE,
            operand: T::TYPE.into(),
            alpha: 1.0.into(),
            beta: 0.0.into(),
            ops: PerOperand { a: Op::N, b: Op::N },
            tuning: Tuning::default(),
            triangle: None,
            is_swapped: false,
        };
        Self { product, scalar: PhantomData }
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
        self.product.ops.a = op;
        self
    }

    /// What to do to B.
    #[must_use]
    pub fn op_b(mut self, op: Op) -> Self {
        self.product.ops.b = op;
        self
    }

    /// The most of k that one step broadcasts and multiplies. It is narrowed if memory is short.
    #[must_use]
    pub fn panel(mut self, width: usize) -> Self {
        self.product.tuning.panel = Some(width.max(1));
        self
    }

    /// How many panels travel while one is multiplied: at most 63, and fewer if memory is short.
    #[must_use]
    pub fn look_ahead(mut self, panels: usize) -> Self {
        self.product.tuning.look_ahead = Some(panels);
        self
    }

    /// How the work is divided among the ranks.
    #[must_use]
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.product.tuning.strategy = strategy;
        self
    }

    /// How matrices in host memory get to a GPU, and back.
    #[must_use]
    pub fn transfer(mut self, transfer: Transfer) -> Self {
        self.product.tuning.transfer = transfer;
        self
    }

    /// What multiplies: the device's own GEMM, or the int8 engine.
    #[must_use]
    pub fn method(mut self, method: Method) -> Self {
        self.product.tuning.method = method;
        self
    }

    /// Whether the result must have the same bits for any ranks, layouts, schedule and back end. It then runs on the int8
    /// engine, and A and B must be finite.
    #[must_use]
    pub fn reproducible(mut self, reproducible: bool) -> Self {
        self.product.tuning.reproducible = reproducible;
        self
    }

    /// Whether an NVIDIA GPU may round operands of `f32` or [`Complex32`] to TF32, which has 11 significant bits.
    #[must_use]
    pub fn tf32(mut self, tf32: bool) -> Self {
        self.product.tuning.tf32 = tf32;
        self
    }

    /// Whether it must run on the int8 engine: its method is [`Method::Int8`], or it is [reproducible](Self::reproducible).
    pub fn requires_int8(&self) -> bool {
        self.product.tuning.demands_int8()
    }

    /// Multiplies. Every rank must call it with the same settings.
    pub fn run<'a>(
        &self,
        a: impl Into<DistView<'a, T>>,
        b: impl Into<DistView<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Result<()> {
        let call = self.product.agree(a.into().stored, b.into().stored, c.into().stored)?;
        call.with_operands(|operands| call.run(operands)).map(drop)
    }

    /// How [`run`](Self::run) would go now, unless there is nothing to multiply. For a column-major C it
    /// describes the transposed product. Every rank must call it.
    pub fn schedule<'a>(
        &self,
        a: impl Into<DistView<'a, T>>,
        b: impl Into<DistView<'a, T>>,
        c: impl Into<DistView<'a, T>>,
    ) -> Result<Option<GemmSchedule>> {
        let call = self.product.agree(a.into().stored, b.into().stored, c.into().stored)?;
        let machine = Machine::of(call.comm());
        Ok(call.schedule.map(|schedule| GemmSchedule::new(&schedule, &call.problem, &machine)))
    }

    /// Multiplies, and checks the result against a random vector x, in double precision.
    ///
    /// Returns the residual: the largest difference between an entry of C x and of alpha op(A) (op(B) x) + beta C₀ x, over
    /// the size of its terms. A difference that rounding cannot explain is an
    /// [`ErrorKind::Verification`](crate::ErrorKind::Verification) error. NaN or infinity in an
    /// operand that is read is [`ErrorKind::Invalid`](crate::ErrorKind::Invalid).
    pub fn run_checked<'a>(
        &self,
        a: impl Into<DistView<'a, T>>,
        b: impl Into<DistView<'a, T>>,
        c: impl Into<DistViewMut<'a, T>>,
    ) -> Result<f64> {
        let report = self.product.run(a.into().stored, b.into().stored, c.into().stored, true)?;
        Ok(report.residual.expect("it has been checked"))
    }

    /// As [`run`](Self::run), or with `is_checked` as [`run_checked`](Self::run_checked), and says what ran. It also takes
    /// operands of half precision.
    ///
    /// ```no_run
    /// # use rankweave::{Comm, DistMatrix, Gemm, Grid, Layout, Options, half::bf16};
    /// # let comm = Comm::init(&Options::default())?;
    /// # let layout = Layout::blocked([512; 2], Grid::for_shape(comm.size(), [512; 2]))?;
    /// let a = DistMatrix::from_fn(&comm, &layout, |i, j| bf16::from_f32((i + j) as f32))?;
    /// let mut c = DistMatrix::<f32>::zeros(&comm, &layout)?;
    /// println!("{}", Gemm::new().run_reported(&a, &a, &mut c, true)?);
    /// # Ok::<(), rankweave::Error>(())
    /// ```
    pub fn run_reported<'a, M: Multiplicand<T>>(
        &self,
        a: impl Into<DistView<'a, M>>,
        b: impl Into<DistView<'a, M>>,
        c: impl Into<DistViewMut<'a, T>>,
        is_checked: bool,
    ) -> Result<GemmReport> {
        let product = Product { operand: M::ELEMENT_TYPE, ..self.product };
        product.run(a.into().stored, b.into().stored, c.into().stored, is_checked)
    }

    /// Checks `c` as the result of this product with beta = 0, without multiplying.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn check<'a>(
        &self,
        a: impl Into<DistView<'a, T>>,
        b: impl Into<DistView<'a, T>>,
        c: impl Into<DistView<'a, T>>,
    ) -> Result<f64> {
        let call = self.product.agree(a.into().stored, b.into().stored, c.into().stored)?;
        call.with_operands(|operands| {
            Check::before(&call.product, &operands, &call.tiles.c)?.after(&call.tiles.c)
        })
    }
}

impl Product {
    /// Multiplies, perhaps with the check, and says what ran. Every rank must call it.
    pub(super) fn run<'a>(
        self,
        a: Stored<'a>,
        b: Stored<'a>,
        c: Stored<'a>,
        is_checked: bool,
    ) -> Result<GemmReport> {
        let call = self.agree(a, b, c)?;
        call.with_operands(|operands| {
            let check =
                is_checked.then(|| Check::before(&call.product, &operands, &call.tiles.c)).transpose()?;
            let report = call.run(operands)?.report(call.comm(), call.schedule.as_ref(), &call.problem);
            Ok(GemmReport { residual: check.map(|check| check.after(&call.tiles.c)).transpose()?, ..report })
        })
    }

    fn agree<'a>(self, a: Stored<'a>, b: Stored<'a>, c: Stored<'a>) -> Result<GemmCall<'a>> {
        let arguments = Arguments {
            product: self,
            matrices: PerMatrix { a, b, c },
            after_products: PerOperand::default(),
            is_pipelined: false,
        };
        arguments.agree()
    }
}
