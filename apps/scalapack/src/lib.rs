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

/// The least operations in a call that is handled, and the least of m, n and k.
static LEAST: LazyLock<(f64, c_int)> = LazyLock::new(|| {
    const NAME: &str = "RANKWEAVE_SCALAPACK_MIN_FLOPS";
    let Ok(text) = std::env::var(NAME) else { return (2.5e8, 128) };
    let flops = text.trim().parse().ok().filter(|flops: &f64| *flops >= 0.0);
    (flops.unwrap_or_else(|| fail(format_args!("{NAME} is {text:?}, and not a number of 0 or more"))), 0)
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

/// A matrix as the arguments give it: its elements, its first row and column, and its descriptor.
type Given<T> = (*mut T, [c_int; 2], *const c_int);

/// Whether the call has been made. It has not if it is invalid, or if Rankweave cannot take it.
///
/// # Safety
/// The arguments must be as `p?gemm` needs them, but for what ScaLAPACK itself checks.
unsafe fn handle<T: Scalar>(
    letters: [c_char; 2],
    sizes: [c_int; 3],
    [alpha, beta]: [T; 2],
    given: [Given<T>; 3],
) -> Option<()> {
    let op = |letter: c_char| {
        Some(
            [Op::N, Op::T, Op::C]
                [b"NTC".iter().position(|&known| known == (letter as u8).to_ascii_uppercase())?],
        )
    };
    let (ops, [m, n, k]) = ([op(letters[0])?, op(letters[1])?], sizes.map(|len| usize::try_from(len).ok()));
    let shapes = [ops[0].shape([m?, k?]), ops[1].shape([k?, n?]), [m?, n?]];
    // SAFETY, here and below: passed on to the caller.
    let context = Context::find(unsafe { operand::context_of(given[0].2) }?)?;
    let [a, b, c] = [0, 1, 2].map(|index| unsafe { Operand::new(&context, given[index], shapes[index]) });
    let [a, b, c] = [a?, b?, c?];
    let comm = context.comm_if_all([&a, &b, &c].iter().all(|operand| operand.is_sound))?;

    let gemm = Gemm::new().alpha(alpha).beta(beta).op_a(ops[0]).op_b(ops[1]);
    let views = || unsafe { Ok((a.view(comm, [0; 2])?, b.view(comm, [0; 2])?, c.view(comm, [0; 2])?)) };
    let planned: Result<_> = views()
        .and_then(|views| gemm.schedule(views.0.view(), views.1.view(), views.2.view()).map(|_| views));
    let made = match planned {
        Ok((a, b, mut sum)) => {
            gemm.run(a, b, sum.reborrow()).and_then(|()| unsafe { c.replicate(comm, sum.into()) })
        }
        Err(obstacle) if obstacle.is_agreed() => return context.warn(obstacle),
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
            [*transa, *transb], [*m, *n, *k], [*alpha, *beta], [(a, [*ia, *ja], desca), (b, [*ib, *jb], descb), (c, [*ic, *jc], descc)]);
    )*};
    (@ $name:ident, $symbol:literal, $T:ty, $($argument:ident: $Type:ty),*; $letters:expr, $sizes:expr, $factors:expr, $given:expr) => {
        /// # Safety
        /// As for ScaLAPACK's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $Type),*) {
            static ORIGINAL: OnceLock<usize> = OnceLock::new();
            // SAFETY: passed on to the caller.
            if can_gain::<$T>($sizes) && unsafe { handle($letters, $sizes, $factors, $given) }.is_some() {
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

fn can_gain<T: Scalar>(sizes: [c_int; 3]) -> bool {
    let ((flops, side), each) = (*LEAST, if T::TYPE.is_complex() { 8.0 } else { 2.0 });
    sizes.iter().all(|&len| len >= side) && sizes.iter().fold(each, |all, &len| all * f64::from(len)) >= flops
}

gemm! {
    psgemm_, c"psgemm_": f32;
    pdgemm_, c"pdgemm_": f64;
    pcgemm_, c"pcgemm_": Complex32;
    pzgemm_, c"pzgemm_": Complex64;
}
