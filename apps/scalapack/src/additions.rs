//! `p?geadd`, and `p?tran`, `p?tranu` and `p?tranc`, which are cases of it.

use std::ffi::{c_char, c_int};

use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{Op, Scalar, binding};

use crate::blacs::Context;
use crate::descriptor::{Given, length, op};
use crate::export::{Family, exported};
use crate::kept;
use crate::model::Work;
use crate::operand::Operand;

/// C = alpha op(A) + beta C, where C has this `shape`. `None` if the call is invalid, or is not taken.
unsafe fn add<T: Scalar>(
    family: Family,
    op: Op,
    shape: [&c_int; 2],
    [alpha, beta]: [T; 2],
    a: Given<T>,
    c: Given<T>,
) -> Option<()> {
    let shape @ [m, n] = [length(shape[0])?, length(shape[1])?];
    let work = Work::movement::<T>(m, n);
    // SAFETY, here and below: see the crate's contract.
    let context = Context::find(work.may_gain().then(|| unsafe { a.context() })?)?;
    let (a, c) = unsafe { (Operand::new(&context, a, op.shape(shape))?, Operand::new(&context, c, shape)?) };
    let work = if op == Op::N && a.lies_like(&c) { work.without_movement() } else { work };
    let comm = kept::comm_for(&context, &work, || c.can_be_made_from(&[&a]))?;
    family.conclude((|| unsafe {
        let (term, mut sum) = (a.view(&comm)?, c.view(&comm)?);
        binding::add(alpha, op, term.view(), beta, sum.reborrow())?;
        c.replicate(&comm, sum.into())
    })())
}

macro_rules! geadd {
    ($($name:ident: $T:ty),*) => {$(
        exported!(Family::Geadd, fn $name(
            trans: &c_char, m: &c_int, n: &c_int, alpha: &$T, a: *mut $T, ia: &c_int, ja: &c_int, desca: *const c_int,
            beta: &$T, c: *mut $T, ic: &c_int, jc: &c_int, descc: *const c_int,
        ) {
            add(Family::Geadd, op(trans)?, [m, n], [*alpha, *beta], Given::new(a, ia, ja, desca), Given::new(c, ic, jc, descc))
        });
    )*};
}

geadd!(psgeadd_: f32, pdgeadd_: f64, pcgeadd_: Complex32, pzgeadd_: Complex64);

macro_rules! tran {
    ($family:expr, $op:expr; $($name:ident: $T:ty),*) => {$(
        exported!($family, fn $name(
            m: &c_int, n: &c_int, alpha: &$T, a: *mut $T, ia: &c_int, ja: &c_int, desca: *const c_int,
            beta: &$T, c: *mut $T, ic: &c_int, jc: &c_int, descc: *const c_int,
        ) {
            add($family, $op, [m, n], [*alpha, *beta], Given::new(a, ia, ja, desca), Given::new(c, ic, jc, descc))
        });
    )*};
}

tran!(Family::Tran, Op::T; pstran_: f32, pdtran_: f64);
tran!(Family::Tranu, Op::T; pctranu_: Complex32, pztranu_: Complex64);
tran!(Family::Tranc, Op::C; pctranc_: Complex32, pztranc_: Complex64);
