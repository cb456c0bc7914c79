//! The product of distributed matrices.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};

use weave::half::{bf16, f16};
use weave::{
    Comm, DistViewMut, Element, Gemm, GemmReport, Multiplicand, Op, Reduction, Result, Scalar, Side, Triangle,
};

use crate::arguments::{array, optional_text, output};
use crate::arrays::Array;
use crate::boundary::{about, ensure, exported, invalid};
use crate::context::Context;
use crate::elements::with_type;
use crate::handles::Held;
use crate::header::{
    RANKWEAVE_BF16, RANKWEAVE_F16, RANKWEAVE_F32, rankweave_array, rankweave_context, rankweave_matrix,
};
use crate::matrix::{Matrix, op};

/// What a thread's latest product ran on.
#[derive(Default)]
struct Latest {
    text: CString,
    moduli: usize,
}

thread_local!(static LATEST: RefCell<Latest> = RefCell::default());

fn noted(report: GemmReport) -> GemmReport {
    LATEST.set(Latest { text: CString::new(report.to_string()).unwrap_or_default(), moduli: report.moduli });
    report
}

/// A matrix, or an array of two dimensions.
trait Operand: Sized {
    /// What the program passes for it.
    type Given;

    unsafe fn read(comm: &Comm, name: &str, given: Self::Given) -> Result<Self>;

    fn element(&self) -> c_int;

    fn overlaps(&self, other: &Self) -> bool;

    /// Calls `body` with it as a matrix of its type. Every rank must call it.
    unsafe fn with_view<T: Element, R>(
        &self,
        comm: &Comm,
        body: impl FnOnce(DistViewMut<'_, T>) -> Result<R>,
    ) -> Result<R>;
}

// SAFETY, for every block in both: see the crate's contract.
impl Operand for Matrix {
    type Given = *const rankweave_matrix;

    unsafe fn read(comm: &Comm, name: &str, given: Self::Given) -> Result<Self> {
        unsafe { Self::new(comm, name, given) }
    }

    fn element(&self) -> c_int {
        self.element()
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.overlaps(other)
    }

    unsafe fn with_view<T: Element, R>(
        &self,
        comm: &Comm,
        body: impl FnOnce(DistViewMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        body(unsafe { self.view(comm) }?)
    }
}

impl Operand for Held<Array> {
    type Given = rankweave_array;

    unsafe fn read(comm: &Comm, name: &str, given: Self::Given) -> Result<Self> {
        Array::of(comm, name, given)
    }

    fn element(&self) -> c_int {
        self.element
    }

    fn overlaps(&self, other: &Self) -> bool {
        Array::overlaps(self, other)
    }

    unsafe fn with_view<T: Element, R>(
        &self,
        _: &Comm,
        body: impl FnOnce(DistViewMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        body(unsafe { self.view::<T>() }.matrix_mut()?)
    }
}

/// The arguments of a product, whose operands have been checked.
struct Product<'o, O> {
    op_a: Op,
    op_b: Op,
    alpha: *const c_void,
    beta: *const c_void,
    a: O,
    b: O,
    c: O,
    options: Option<&'o str>,
}

impl<O: Operand> Product<'_, O> {
    unsafe fn new(
        comm: &Comm,
        [op_a, op_b]: [c_char; 2],
        [alpha, beta]: [*const c_void; 2],
        [a, b, c]: [O::Given; 3],
        options: *const c_char,
    ) -> Result<Self> {
        // SAFETY, for every block: see the crate's contract.
        let operand = |name, given| match unsafe { O::read(comm, name, given) }? {
            half if name != "c" && matches!(half.element(), RANKWEAVE_F16 | RANKWEAVE_BF16) => Ok(half),
            other => with_type!(scalar other.element(), _T => Ok(other)).map_err(|why| about(name, why)),
        };
        let (a, b, c) = (operand("a", a)?, operand("b", b)?, operand("c", c)?);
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
        Ok(noted(report))
    }

    /// Its factors, ops and options.
    unsafe fn gemm<T: Scalar>(&self) -> Result<Gemm<T>> {
        // SAFETY: see the crate's contract.
        let [alpha, beta] =
            [self.alpha, self.beta].map(|factor| unsafe { factor.cast::<T>().read_unaligned() });
        let gemm = Gemm::new().alpha(alpha).beta(beta).op_a(self.op_a).op_b(self.op_b);
        self.options.map_or(Ok(gemm), |text| gemm.options(text))
    }

    unsafe fn run_as<M: Multiplicand<T>, T: Scalar>(
        &self,
        comm: &Comm,
        is_checked: bool,
    ) -> Result<GemmReport> {
        // SAFETY, for both: see the crate's contract.
        let gemm = unsafe { self.gemm() }?;
        unsafe {
            self.a.with_view::<M, _>(comm, |a| {
                self.b.with_view::<M, _>(comm, |b| {
                    self.c.with_view(comm, |c| gemm.run_reported(a, b, c, is_checked))
                })
            })
        }
    }

    /// The whole of a call that has options, which `arguments` gives.
    unsafe fn call(
        context: rankweave_context,
        residual: *mut f64,
        arguments: impl FnOnce(&Comm) -> Result<Self>,
    ) -> Result<()> {
        LATEST.take();
        let context = Context::of(context)?;
        let product = context.check(|| arguments(&context.comm)?.checked())?;
        agree_on_check(&context.comm, !residual.is_null())?;
        // SAFETY, for both: see the crate's contract.
        if let Some(found) = unsafe { product.run(&context.comm, !residual.is_null()) }?.residual {
            unsafe { *residual = found };
        }
        Ok(())
    }
}

/// Which of the symmetric products a call is. One with a side is `symm` or `hemm`.
struct Symmetric {
    side: Option<c_char>,
    triangle: c_char,
    is_hermitian: bool,
}

/// The one of `choices` that the letter `given` names.
fn choice<T: Copy>(name: &str, given: c_char, choices: [(char, T); 2]) -> Result<T> {
    let (letter, [(one, _), (other, _)]) = (char::from(given as u8).to_ascii_uppercase(), choices);
    let chosen = choices.iter().find(|(known, _)| *known == letter).map(|&(_, value)| value);
    chosen.ok_or_else(|| invalid(format_args!("`{name}` is {letter:?}, and neither {one:?} nor {other:?}")))
}

impl Symmetric {
    /// The whole of the call. A rank-k update has A for its B too.
    unsafe fn call<'o>(
        self,
        context: rankweave_context,
        arguments: impl FnOnce(&Comm) -> Result<Product<'o, Matrix>>,
    ) -> Result<()> {
        LATEST.take();
        let context = Context::of(context)?;
        let comm = &context.comm;
        let (product, side, triangle) = context.check(|| {
            let product = arguments(comm)?.checked()?;
            ensure!(
                product.a.element() == product.c.element(),
                "a symmetric product takes no half precision"
            );
            let side = self
                .side
                .map(|side| choice("side", side, [('L', Side::Left), ('R', Side::Right)]))
                .transpose()?;
            Ok((
                product,
                side,
                choice("triangle", self.triangle, [('L', Triangle::Lower), ('U', Triangle::Upper)])?,
            ))
        })?;
        // SAFETY: see the crate's contract.
        let report = with_type!(scalar product.c.element(), T => unsafe {
            let (gemm, a, b, c) = (product.gemm::<T>()?, product.a.view(comm)?, product.b.view(comm)?, product.c.view(comm)?);
            match (side, self.is_hermitian) {
                (None, false) => gemm.syrk(triangle, a, c),
                (None, true) => gemm.herk(triangle, a, c),
                (Some(side), false) => gemm.symm(side, triangle, a, b, c),
                (Some(side), true) => gemm.hemm(side, triangle, a, b, c),
            }
        });
        report.map(noted).map(drop)
    }
}

const NO_OP: c_char = b'N' as c_char;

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
        let product = context.check(|| Product::<Matrix>::new(comm, [op_a, op_b], [alpha, beta], [a, b, c], std::ptr::null()))?;
        product.run(comm, false).map(drop)
    }

    fn rankweave_gemm_with(
        context: rankweave_context, op_a: c_char, op_b: c_char, alpha: *const c_void, a: *const rankweave_matrix,
        b: *const rankweave_matrix, beta: *const c_void, c: *const rankweave_matrix,
        options: *const c_char, residual: *mut f64,
    ) {
        Product::<Matrix>::call(context, residual, |comm| Product::new(comm, [op_a, op_b], [alpha, beta], [a, b, c], options))
    }

    fn rankweave_gemm_arrays(
        context: rankweave_context, op_a: c_char, op_b: c_char, alpha: *const c_void, a: rankweave_array, b: rankweave_array,
        beta: *const c_void, c: rankweave_array, options: *const c_char, residual: *mut f64,
    ) {
        Product::<Held<Array>>::call(context, residual, |comm| Product::new(comm, [op_a, op_b], [alpha, beta], [a, b, c], options))
    }

    fn rankweave_syrk(
        context: rankweave_context, triangle: c_char, op: c_char, alpha: *const c_void, a: *const rankweave_matrix,
        beta: *const c_void, c: *const rankweave_matrix, options: *const c_char,
    ) {
        let kind = Symmetric { side: None, triangle, is_hermitian: false };
        kind.call(context, |comm| Product::new(comm, [op, NO_OP], [alpha, beta], [a, a, c], options))
    }

    fn rankweave_herk(
        context: rankweave_context, triangle: c_char, op: c_char, alpha: *const c_void, a: *const rankweave_matrix,
        beta: *const c_void, c: *const rankweave_matrix, options: *const c_char,
    ) {
        let kind = Symmetric { side: None, triangle, is_hermitian: true };
        kind.call(context, |comm| Product::new(comm, [op, NO_OP], [alpha, beta], [a, a, c], options))
    }

    fn rankweave_symm(
        context: rankweave_context, side: c_char, triangle: c_char, alpha: *const c_void, a: *const rankweave_matrix,
        b: *const rankweave_matrix, beta: *const c_void, c: *const rankweave_matrix, options: *const c_char,
    ) {
        let kind = Symmetric { side: Some(side), triangle, is_hermitian: false };
        kind.call(context, |comm| Product::new(comm, [NO_OP; 2], [alpha, beta], [a, b, c], options))
    }

    fn rankweave_hemm(
        context: rankweave_context, side: c_char, triangle: c_char, alpha: *const c_void, a: *const rankweave_matrix,
        b: *const rankweave_matrix, beta: *const c_void, c: *const rankweave_matrix, options: *const c_char,
    ) {
        let kind = Symmetric { side: Some(side), triangle, is_hermitian: true };
        kind.call(context, |comm| Product::new(comm, [NO_OP; 2], [alpha, beta], [a, b, c], options))
    }

    fn rankweave_gemm_moduli(moduli: *mut c_int) {
        *output("moduli", moduli)? = LATEST.with_borrow(|latest| latest.moduli as c_int);
        Ok(())
    }
}
