//! `p?gemm` for an unmodified ScaLAPACK program. `docs/embedding.md` describes it.
//!
//! All ranks of a grid must make the same choice between handling a call and forwarding it. So that rests on the
//! arguments that are global, and on a vote about the rest.

mod blacs;
mod operand;
mod symbols;

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, OnceLock};

use blacs::Context;
use operand::Operand;
use rankweave::mpi::ffi;
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{Gemm, Op, Result, Scalar};

static HANDLED: AtomicU64 = AtomicU64::new(0);
static FORWARDED: AtomicU64 = AtomicU64::new(0);

/// The size of the smallest call that is handled.
struct Threshold {
    flops: f64,
    /// The least of m, n and k.
    side: c_int,
}

/// A gemm step's keys for every product.
static OPTIONS: LazyLock<String> = LazyLock::new(|| std::env::var(OPTIONS_NAME).unwrap_or_default());
const OPTIONS_NAME: &str = "RANKWEAVE_SCALAPACK_GEMM";

fn with_options<T: Scalar>(gemm: Gemm<T>) -> Gemm<T> {
    if OPTIONS.is_empty() {
        return gemm;
    }
    gemm.options(&OPTIONS).unwrap_or_else(|why| fail(format_args!("{OPTIONS_NAME}: {why}")))
}

static LEAST: LazyLock<Threshold> = LazyLock::new(|| {
    const NAME: &str = "RANKWEAVE_SCALAPACK_MIN_FLOPS";
    let Ok(text) = std::env::var(NAME) else {
        // ScaLAPACK's result would have other bits.
        let keeps_all = with_options(Gemm::<f64>::new()).requires_int8();
        return if keeps_all {
            Threshold { flops: 0.0, side: 0 }
        } else {
            Threshold { flops: 2.5e8, side: 128 }
        };
    };
    let flops = text.trim().parse().ok().filter(|flops: &f64| *flops >= 0.0);
    let flops =
        flops.unwrap_or_else(|| fail(format_args!("{NAME} is {text:?}, and not a number of 0 or more")));
    Threshold { flops, side: 0 }
});

/// Prints in one write, so that the lines of several ranks cannot mingle.
fn say(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("rankweave: {message}\n").as_bytes());
}

/// `p?gemm` has no way to return an error, so this ends the program as ScaLAPACK would.
fn fail(message: impl std::fmt::Display) -> ! {
    say(message);
    // SAFETY: a program that multiplies has started MPI.
    unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
    std::process::abort()
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn report() {
        let mut is_rank = 0;
        // SAFETY: valid at any time. A launcher or a shell that has this preloaded is no rank.
        unsafe { ffi::MPI_Initialized(&mut is_rank) };
        if is_rank != 0 && std::env::var_os("RANKWEAVE_SCALAPACK_STATS").is_some_and(|value| value == "1") {
            let [handled, forwarded] = [&HANDLED, &FORWARDED].map(|count| count.load(Ordering::Relaxed));
            say(format_args!("p?gemm handled {handled} forwarded {forwarded}"));
        }
    }
    report
};

/// A matrix as the arguments give it.
struct Given<T> {
    data: *mut T,
    /// Its first row and column, counted from 1.
    start: [c_int; 2],
    descriptor: *const c_int,
}

/// The arguments of `p?gemm`.
struct Call<T> {
    transa: c_char,
    transb: c_char,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: T,
    a: Given<T>,
    b: Given<T>,
    beta: T,
    c: Given<T>,
}

/// Whether the call has been made. It has not if it is invalid, or if Rankweave cannot take it.
///
/// # Safety
/// The arguments must be as `p?gemm` needs them, but for what ScaLAPACK itself checks.
unsafe fn handle<T: Scalar>(call: Call<T>) -> Option<()> {
    let op = |letter: c_char| match (letter as u8).to_ascii_uppercase() {
        b'N' => Some(Op::N),
        b'T' => Some(Op::T),
        b'C' => Some(Op::C),
        _ => None,
    };
    let (op_a, op_b) = (op(call.transa)?, op(call.transb)?);
    let size = |len: c_int| usize::try_from(len).ok();
    let (m, n, k) = (size(call.m)?, size(call.n)?, size(call.k)?);
    // SAFETY, here and below: passed on to the caller.
    let context = Context::find(unsafe { operand::context_of(call.a.descriptor) }?)?;
    let a = unsafe { Operand::new(&context, call.a, op_a.shape([m, k])) };
    let b = unsafe { Operand::new(&context, call.b, op_b.shape([k, n])) };
    let c = unsafe { Operand::new(&context, call.c, [m, n]) };
    let [a, b, c] = [a?, b?, c?];
    let comm = context.comm_if_all([&a, &b, &c].iter().all(|operand| operand.is_sound))?;

    let gemm = with_options(Gemm::new().alpha(call.alpha).beta(call.beta).op_a(op_a).op_b(op_b));
    let views = || unsafe { Ok((a.view(comm, [0; 2])?, b.view(comm, [0; 2])?, c.view(comm, [0; 2])?)) };
    let planned: Result<_> =
        views().and_then(|(a, b, c)| gemm.schedule(a.view(), b.view(), c.view()).map(|_| (a, b, c)));
    let made = match planned {
        Ok((a, b, mut sum)) => {
            gemm.run(a, b, sum.reborrow()).and_then(|()| unsafe { c.replicate(comm, sum.into()) })
        }
        Err(obstacle) if obstacle.is_agreed() && !gemm.requires_int8() => return context.warn(obstacle),
        Err(failure) => Err(failure),
    };
    made.map_err(|failure| fail(format_args!("p?gemm failed: {failure}"))).ok()
}

/// ScaLAPACK's own function of this name.
fn original(name: &CStr) -> usize {
    symbols::find(name).unwrap_or_else(|| {
        fail(format_args!("cannot forward {name:?}: no shared ScaLAPACK library is loaded"))
    }) as usize
}

macro_rules! gemm {
    ($($name:ident, $symbol:literal: $T:ty;)*) => {$(
        gemm!(@ $name, $symbol, $T, transa: &c_char, transb: &c_char, m: &c_int, n: &c_int, k: &c_int, alpha: &$T,
            a: *mut $T, ia: &c_int, ja: &c_int, desca: *const c_int, b: *mut $T, ib: &c_int, jb: &c_int, descb: *const c_int,
            beta: &$T, c: *mut $T, ic: &c_int, jc: &c_int, descc: *const c_int;
            Call {
                transa: *transa, transb: *transb, m: *m, n: *n, k: *k, alpha: *alpha, beta: *beta,
                a: Given { data: a, start: [*ia, *ja], descriptor: desca },
                b: Given { data: b, start: [*ib, *jb], descriptor: descb },
                c: Given { data: c, start: [*ic, *jc], descriptor: descc },
            });
    )*};
    (@ $name:ident, $symbol:literal, $T:ty, $($argument:ident: $Type:ty),*; $call:expr) => {
        /// # Safety
        /// As for ScaLAPACK's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $Type),*) {
            static ORIGINAL: OnceLock<usize> = OnceLock::new();
            let call = $call;
            // SAFETY: passed on to the caller.
            if can_gain(&call) && unsafe { handle(call) }.is_some() {
                HANDLED.fetch_add(1, Ordering::Relaxed);
            } else {
                FORWARDED.fetch_add(1, Ordering::Relaxed);
                let address = *ORIGINAL.get_or_init(|| original($symbol));
                // SAFETY: the function is of this one's type.
                unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($Type),*)>(address)($($argument),*) }
            }
        }
    };
}

fn can_gain<T: Scalar>(call: &Call<T>) -> bool {
    let Threshold { flops, side } = *LEAST;
    let sizes = [call.m, call.n, call.k];
    let each = if T::TYPE.is_complex() { 8.0 } else { 2.0 };
    sizes.iter().all(|&len| len >= side) && sizes.iter().fold(each, |all, &len| all * f64::from(len)) >= flops
}

gemm! {
    psgemm_, c"psgemm_": f32;
    pdgemm_, c"pdgemm_": f64;
    pcgemm_, c"pcgemm_": Complex32;
    pzgemm_, c"pzgemm_": Complex64;
}
