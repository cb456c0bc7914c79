//! The product of distributed matrices.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};

use weave::half::{bf16, f16};
use weave::{Comm, Gemm, GemmReport, Multiplicand, Op, Reduction, Result, Scalar};

use crate::arguments::{array, optional_text, output};
use crate::boundary::{ensure, exported};
use crate::context::Context;
use crate::elements::with_type;
use crate::header::{RANKWEAVE_BF16, RANKWEAVE_F16, RANKWEAVE_F32, rankweave_context, rankweave_matrix};
use crate::matrix::{Matrix, op};

/// What a thread's latest product ran on.
#[derive(Default)]
struct Latest {
    text: CString,
    moduli: usize,
}

thread_local!(static LATEST: RefCell<Latest> = RefCell::default());

/// The arguments of a product, whose matrices have been checked.
struct Product<'o> {
    op_a: Op,
    op_b: Op,
    alpha: *const c_void,
    beta: *const c_void,
    a: Matrix,
    b: Matrix,
    c: Matrix,
    options: Option<&'o str>,
}

impl Product<'_> {
    unsafe fn new(
        comm: &Comm,
        [op_a, op_b]: [c_char; 2],
        [alpha, beta]: [*const c_void; 2],
        [a, b, c]: [*const rankweave_matrix; 3],
        options: *const c_char,
    ) -> Result<Self> {
        // SAFETY, for every block: see the crate's contract.
        let operand = |name, given| match unsafe { Matrix::new(comm, name, given) }? {
            half if matches!(half.element(), RANKWEAVE_F16 | RANKWEAVE_BF16) => Ok(half),
            _ => unsafe { Matrix::of_scalars(comm, name, given) },
        };
        let (a, b, c) = (operand("a", a)?, operand("b", b)?, unsafe { Matrix::of_scalars(comm, "c", c) }?);
        let sum =
            if matches!(a.element(), RANKWEAVE_F16 | RANKWEAVE_BF16) { RANKWEAVE_F32 } else { a.element() };
        ensure!(
            a.element() == b.element() && c.element() == sum,
            "the three matrices must be of one type, or `a` and `b` of one half-precision type and `c` of f32"
        );
        ensure!(!a.overlaps(&c) && !b.overlaps(&c), "`c` overlaps an operand");
        unsafe { array("alpha", alpha.cast::<u8>(), 1).and(array("beta", beta.cast::<u8>(), 1)) }?;
        let options = unsafe { optional_text("options", options) }?;
        Ok(Self { op_a: op("op_a", op_a)?, op_b: op("op_b", op_b)?, alpha, beta, a, b, c, options })
    }

    /// Refuses options that are wrong.
    fn checked(self) -> Result<Self> {
        self.options.map_or(Ok(()), |text| Gemm::<f64>::new().options(text).map(drop)).map(|()| self)
    }

    /// Every rank must call it.
    unsafe fn run(&self, comm: &Comm, is_checked: bool) -> Result<GemmReport> {
        // SAFETY: passed on to the caller.
        let report = unsafe {
            match self.a.element() {
                RANKWEAVE_F16 => self.run_as::<f16, f32>(comm, is_checked),
                RANKWEAVE_BF16 => self.run_as::<bf16, f32>(comm, is_checked),
                element => with_type!(scalar element, T => self.run_as::<T, T>(comm, is_checked)),
            }
        }?;
        LATEST.set(Latest {
            text: CString::new(report.to_string()).unwrap_or_default(),
            moduli: report.moduli,
        });
        Ok(report)
    }

    unsafe fn run_as<M: Multiplicand<T>, T: Scalar>(
        &self,
        comm: &Comm,
        is_checked: bool,
    ) -> Result<GemmReport> {
        // SAFETY, for both: see the crate's contract.
        let [alpha, beta] =
            [self.alpha, self.beta].map(|factor| unsafe { factor.cast::<T>().read_unaligned() });
        let (a, b, c) = unsafe { (self.a.view::<M>(comm)?, self.b.view::<M>(comm)?, self.c.view(comm)?) };
        let gemm = Gemm::new().alpha(alpha).beta(beta).op_a(self.op_a).op_b(self.op_b);
        self.options.map_or(Ok(gemm), |text| gemm.options(text))?.run_reported(a, b, c, is_checked)
    }
}

/// Fails unless all ranks check the product, or none.
fn agree_on_check(comm: &Comm, is_checked: bool) -> Result<()> {
    let mut wishes = [u32::from(is_checked), u32::from(!is_checked)];
    comm.all_reduce(&mut wishes, Reduction::Max)?;
    ensure!(wishes != [1, 1], "the ranks disagree: `residual` is null on some, and not on others");
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn rankweave_gemm_report() -> *const c_char {
    LATEST.try_with(|latest| latest.borrow().text.as_ptr()).unwrap_or(c"".as_ptr())
}

exported! {
    fn rankweave_gemm(
        context: rankweave_context, op_a: c_char, op_b: c_char, alpha: *const c_void, a: *const rankweave_matrix,
        b: *const rankweave_matrix, beta: *const c_void, c: *const rankweave_matrix,
    ) {
        LATEST.take();
        let context = Context::of(context)?;
        let comm = &context.comm;
        let product = context.check(|| Product::new(comm, [op_a, op_b], [alpha, beta], [a, b, c], std::ptr::null()))?;
        product.run(comm, false).map(drop)
    }

    fn rankweave_gemm_with(
        context: rankweave_context, op_a: c_char, op_b: c_char, alpha: *const c_void, a: *const rankweave_matrix,
        b: *const rankweave_matrix, beta: *const c_void, c: *const rankweave_matrix,
        options: *const c_char, residual: *mut f64,
    ) {
        LATEST.take();
        let context = Context::of(context)?;
        let comm = &context.comm;
        let product = context.check(|| Product::new(comm, [op_a, op_b], [alpha, beta], [a, b, c], options)?.checked())?;
        agree_on_check(comm, !residual.is_null())?;
        if let Some(found) = product.run(comm, !residual.is_null())?.residual {
            *residual = found;
        }
        Ok(())
    }

    fn rankweave_gemm_moduli(moduli: *mut c_int) {
        *output("moduli", moduli)? = LATEST.with_borrow(|latest| latest.moduli as c_int);
        Ok(())
    }
}
