//! `p?gemm`, `p?syrk`, `p?herk`, `p?symm` and `p?hemm`.

use std::ffi::{c_char, c_int};

use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{DistView, DistViewMut, Gemm, Op, Result, Scalar, Side, Triangle};

use crate::blacs::Context;
use crate::descriptor::{Given, length, letter, op};
use crate::export::{Family, exported};
use crate::model::Work;
use crate::operand::Operand;
use crate::{kept, settings};

/// A matrix argument, with the shape that the call gives it.
type Shaped<T> = (Given<T>, [usize; 2]);

/// A product as `p?gemm` would be given it.
struct Product<T> {
    family: Family,
    work: Work,
    alpha: T,
    beta: T,
    ops: [Op; 2],
    a: Shaped<T>,
    b: Shaped<T>,
    c: Shaped<T>,
}

impl<T: Scalar> Product<T> {
    /// `multiply` gets the factors without the ops, and the three matrices. `None` if the call is invalid, or is not taken.
    unsafe fn handle(
        self,
        multiply: impl for<'a> FnOnce(Gemm<T>, DistView<'a, T>, DistView<'a, T>, DistViewMut<'a, T>) -> Result<()>,
    ) -> Option<()> {
        let Self { family, work, ops: [op_a, op_b], .. } = self;
        // SAFETY, here and below: see the crate's contract.
        let context = Context::find(work.may_gain().then(|| unsafe { self.a.0.context() })?)?;
        let [a, b, c] =
            [self.a, self.b, self.c].map(|(given, shape)| unsafe { Operand::new(&context, given, shape) });
        let [a, b, c] = [a?, b?, c?];
        let comm = kept::comm_for(&context, &work, || c.can_be_made_from(&[&a, &b]))?;

        let gemm = settings::gemm().alpha(self.alpha).beta(self.beta);
        let views = || unsafe { Ok((a.view(&comm)?, b.view(&comm)?, c.view(&comm)?)) };
        let planned: Result<_> = views().and_then(|(a, b, c)| {
            gemm.op_a(op_a).op_b(op_b).schedule(a.view(), b.view(), c.view()).map(|_| (a, b, c))
        });
        family.conclude(match planned {
            Ok((a, b, mut sum)) => multiply(gemm, a.view(), b.view(), sum.reborrow())
                .and_then(|()| unsafe { c.replicate(&comm, sum.into()) }),
            Err(obstacle) if obstacle.is_agreed() && !gemm.requires_int8() => {
                return kept::warn(&context, obstacle);
            }
            Err(failure) => Err(failure),
        })
    }
}

fn triangle(argument: &c_char) -> Option<Triangle> {
    match letter(argument) {
        b'L' => Some(Triangle::Lower),
        b'U' => Some(Triangle::Upper),
        _ => None,
    }
}

macro_rules! gemm {
    ($($name:ident: $T:ty),*) => {$(
        exported!(Family::Gemm, fn $name(
            transa: &c_char, transb: &c_char, m: &c_int, n: &c_int, k: &c_int, alpha: &$T,
            a: *mut $T, ia: &c_int, ja: &c_int, desca: *const c_int, b: *mut $T, ib: &c_int, jb: &c_int, descb: *const c_int,
            beta: &$T, c: *mut $T, ic: &c_int, jc: &c_int, descc: *const c_int,
        ) {
            let (ops @ [op_a, op_b], m, n, k) = ([op(transa)?, op(transb)?], length(m)?, length(n)?, length(k)?);
            let product = Product {
                family: Family::Gemm, work: Work::product(m, n, k, *beta), alpha: *alpha, beta: *beta, ops,
                a: (Given::new(a, ia, ja, desca), op_a.shape([m, k])),
                b: (Given::new(b, ib, jb, descb), op_b.shape([k, n])),
                c: (Given::new(c, ic, jc, descc), [m, n]),
            };
            product.handle(|gemm, a, b, c| gemm.op_a(op_a).op_b(op_b).run(a, b, c))
        });
    )*};
}

gemm!(psgemm_: f32, pdgemm_: f64, pcgemm_: Complex32, pzgemm_: Complex64);

/// `$transpose` is the op that a complex A may have besides N, and `$Factor` the type of alpha and beta.
macro_rules! rank_k_update {
    ($family:expr, $method:ident, $transpose:expr; $($name:ident: $T:ty, $Factor:ty);*) => {$(
        exported!($family, fn $name(
            uplo: &c_char, trans: &c_char, n: &c_int, k: &c_int, alpha: &$Factor,
            a: *mut $T, ia: &c_int, ja: &c_int, desca: *const c_int,
            beta: &$Factor, c: *mut $T, ic: &c_int, jc: &c_int, descc: *const c_int,
        ) {
            let (triangle, n, k) = (triangle(uplo)?, length(n)?, length(k)?);
            let op = op(trans).filter(|op| [Op::N, $transpose].contains(op) || !<$T>::TYPE.is_complex())?;
            let a = || (Given::new(a, ia, ja, desca), op.shape([n, k]));
            let product = Product {
                family: $family, work: Work::rank_k_update::<$T>(n, k), alpha: (*alpha).into(), beta: (*beta).into(),
                ops: [op, if op == Op::N { $transpose } else { Op::N }],
                a: a(), b: a(), c: (Given::new(c, ic, jc, descc), [n, n]),
            };
            product.handle(|gemm, a, _, c| gemm.op_a(op).$method(triangle, a, c).map(drop))
        });
    )*};
}

rank_k_update!(Family::Syrk, syrk, Op::T;
    pssyrk_: f32, f32; pdsyrk_: f64, f64; pcsyrk_: Complex32, Complex32; pzsyrk_: Complex64, Complex64);
rank_k_update!(Family::Herk, herk, Op::C; pcherk_: Complex32, f32; pzherk_: Complex64, f64);

macro_rules! symmetric_product {
    ($family:expr, $method:ident; $($name:ident: $T:ty),*) => {$(
        exported!($family, fn $name(
            side: &c_char, uplo: &c_char, m: &c_int, n: &c_int, alpha: &$T,
            a: *mut $T, ia: &c_int, ja: &c_int, desca: *const c_int, b: *mut $T, ib: &c_int, jb: &c_int, descb: *const c_int,
            beta: &$T, c: *mut $T, ic: &c_int, jc: &c_int, descc: *const c_int,
        ) {
            let (triangle, m, n) = (triangle(uplo)?, length(m)?, length(n)?);
            let symmetric = |k| (Given::new(a, ia, ja, desca), [k, k]);
            let general = (Given::new(b, ib, jb, descb), [m, n]);
            let (side, k, left, right) = match letter(side) {
                b'L' => (Side::Left, m, symmetric(m), general),
                b'R' => (Side::Right, n, general, symmetric(n)),
                _ => return None,
            };
            let product = Product {
                family: $family, work: Work::symmetric::<$T>(m, n, k), alpha: *alpha, beta: *beta, ops: [Op::N; 2],
                a: left, b: right, c: (Given::new(c, ic, jc, descc), [m, n]),
            };
            product.handle(|gemm, left, right, c| {
                let (a, b) = if side == Side::Left { (left, right) } else { (right, left) };
                gemm.$method(side, triangle, a, b, c).map(drop)
            })
        });
    )*};
}

symmetric_product!(Family::Symm, symm; pssymm_: f32, pdsymm_: f64, pcsymm_: Complex32, pzsymm_: Complex64);
symmetric_product!(Family::Hemm, hemm; pchemm_: Complex32, pzhemm_: Complex64);
