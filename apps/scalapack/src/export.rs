//! Defines the exported functions, each of which handles a call or forwards it, and keeps their statistics.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use rankweave::mpi::ffi;

use crate::report::{fail, say};
use crate::settings::HAS_STATISTICS;

/// A function for all its types, such as `p?gemm`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Gemm,
    Syrk,
    Herk,
    Symm,
    Hemm,
    Gemr2d,
    Tran,
    Tranu,
    Tranc,
    Geadd,
}

const NAMES: [&str; 10] =
    ["p?gemm", "p?syrk", "p?herk", "p?symm", "p?hemm", "p?gemr2d", "p?tran", "p?tranu", "p?tranc", "p?geadd"];

struct Tally {
    calls: AtomicU64,
    nanoseconds: AtomicU64,
}

struct Tallies {
    handled: Tally,
    forwarded: Tally,
}

static TALLIES: [Tallies; NAMES.len()] =
    [const { Tallies { handled: Tally::new(), forwarded: Tally::new() } }; NAMES.len()];

impl Tally {
    const fn new() -> Self {
        Self { calls: AtomicU64::new(0), nanoseconds: AtomicU64::new(0) }
    }

    fn add(&self, started: Option<Instant>) {
        if let Some(started) = started {
            self.calls.fetch_add(1, Relaxed);
            self.nanoseconds.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        }
    }
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn report() {
        let mut is_rank = 0;
        // SAFETY: valid at any time, and alike in every MPI. A launcher or a shell that has this preloaded is no rank.
        unsafe { ffi::MPI_Initialized(&mut is_rank) };
        if is_rank == 0 || !*HAS_STATISTICS {
            return;
        }
        for (name, Tallies { handled, forwarded }) in NAMES.into_iter().zip(&TALLIES) {
            let calls = [handled, forwarded].map(|tally| tally.calls.load(Relaxed));
            let seconds = [handled, forwarded].map(|tally| tally.nanoseconds.load(Relaxed) as f64 / 1e9);
            if calls != [0, 0] || name == NAMES[Family::Gemm as usize] {
                say(format_args!("{name} handled {} forwarded {}", calls[0], calls[1]));
                say(format_args!("{name} seconds: {:.6} handled, {:.6} forwarded", seconds[0], seconds[1]));
            }
        }
    }
    report
};

impl Family {
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }

    /// Makes a call by `handle`, or by `forward` if that gives `None`.
    #[inline(always)]
    pub fn call(self, handle: impl FnOnce() -> Option<()>, forward: impl FnOnce()) {
        // ScaLAPACK's `p?gemr2d` for Fortran calls that for C.
        thread_local!(static IS_FORWARDING_A_COPY: Cell<bool> = const { Cell::new(false) });
        let is_copy = self == Self::Gemr2d;
        if is_copy && IS_FORWARDING_A_COPY.replace(true) {
            return forward();
        }
        let (started, tallies) = (HAS_STATISTICS.then(Instant::now), &TALLIES[self as usize]);
        match handle() {
            Some(()) => tallies.handled.add(started),
            None => {
                forward();
                tallies.forwarded.add(started);
            }
        }
        if is_copy {
            IS_FORWARDING_A_COPY.set(false);
        }
    }

    /// The end of a call that has begun to write its result.
    pub fn conclude<R>(self, outcome: rankweave::Result<R>) -> Option<()> {
        outcome.map(drop).map_err(|failure| fail(format_args!("{} failed: {failure}", self.name()))).ok()
    }
}

/// ScaLAPACK's own function of this name.
pub fn original(name: &CStr) -> usize {
    let missing = || fail(format_args!("cannot forward {name:?}: no shared ScaLAPACK library is loaded"));
    crate::symbols::find(name).unwrap_or_else(missing) as usize
}

/// Defines a function of ScaLAPACK's. The body handles the call, or gives `None` to have it forwarded.
macro_rules! exported {
    ($family:expr, fn $name:ident($($argument:ident: $Type:ty),* $(,)?) $body:block) => {
        /// # Safety
        /// As for ScaLAPACK's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $Type),*) {
            static ORIGINAL: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
            const NAME: &std::ffi::CStr = match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            };
            // SAFETY: passed on to the caller. The original is of this function's type.
            $family.call(|| unsafe { $body }, || unsafe {
                let address = *ORIGINAL.get_or_init(|| $crate::export::original(NAME));
                std::mem::transmute::<usize, unsafe extern "C" fn($($Type),*)>(address)($($argument),*)
            })
        }
    };
}

pub(crate) use exported;
