//! The innermost loops of the product, which keep a small tile of C in vector registers.
//!
//! They are in assembly so that no compiler or optimisation level can spill a sum, which more than halves the speed.

use std::arch::{asm, is_x86_feature_detected};

/// The columns of a tile, for all kernels.
pub(super) const WIDTH: usize = 6;
/// The columns of A in one turn of a kernel's loop.
pub(super) const STEP: usize = 4;

/// C = alpha A B, or C += alpha A B, for one tile.
pub(super) struct Tile<T> {
    /// `depth` columns as tall as the tile, one after another.
    pub a: *const T,
    /// `depth` rows of [`WIDTH`], one after another.
    pub b: *const T,
    /// A multiple of [`STEP`], and not 0.
    pub depth: usize,
    pub alpha: T,
    /// If not, C is not read.
    pub adds: bool,
    /// Column-major, with `stride` elements from one column to the next.
    pub c: *mut T,
    pub stride: usize,
}

/// A kernel for tiles of `HEIGHT` rows, which this processor can run.
#[derive(Clone, Copy)]
pub(super) struct Kernel<T, const HEIGHT: usize> {
    /// The tile's pointers must be valid.
    pub run: unsafe fn(&Tile<T>),
    /// How much of A to keep in the second-level cache. It is about half of that in processors with these instructions.
    pub cached_bytes: usize,
}

/// Defines a kernel. A column of A is loaded into the registers of `parts`. Each column of the tile names the register for its
/// element of B, and for each part the register that holds the sums.
macro_rules! kernel {
    ($name:ident, $T:ty, $suffix:literal, $register:literal, $bytes:literal, parts $($load:literal)+,
     $(column $column:literal, factor $factor:literal, sums $($part:literal => $sum:literal)+,)+) => {
        unsafe fn $name(tile: &Tile<$T>) {
            // SAFETY: passed on to the caller.
            unsafe {
                asm!(
                    // C is needed last, and can come from memory meanwhile.
                    "mov {at}, {c}",
                    $(
                        $(concat!("vxorps ", $register, $sum, ", ", $register, $sum, ", ", $register, $sum),)+
                        $(concat!("prefetcht0 [{at} + {bytes} * ", $part, "]"),)+
                        "prefetcht0 [{at} + {height} - 1]",
                        "add {at}, {pitch}",
                    )+
                    ".p2align 6",
                    "2:",
                    ".irp step, 0, 1, 2, 3",
                    $(concat!("vmovups ", $register, $load, ", [{a} + {height} * \\step + {bytes} * ", $load, "]"),)+
                    $(
                        concat!("vbroadcasts", $suffix, " ", $register, $factor, ", [{b} + {size} * {width} * \\step + {size} * ", $column, "]"),
                        $(concat!("vfmadd231p", $suffix, " ", $register, $sum, ", ", $register, $part, ", ", $register, $factor),)+
                    )+
                    ".endr",
                    "add {a}, {height} * {step}",
                    "add {b}, {size} * {width} * {step}",
                    "sub {depth}, {step}",
                    "jnz 2b",

                    concat!("vbroadcasts", $suffix, " ", $register, "0, [{alpha}]"),
                    "test {adds}, {adds}",
                    "jz 3f",
                    "mov {at}, {c}",
                    $(
                        $(concat!("vfmadd213p", $suffix, " ", $register, $sum, ", ", $register, "0, [{at} + {bytes} * ", $part, "]"),)+
                        "add {at}, {pitch}",
                    )+
                    "jmp 4f",
                    "3:",
                    $($(concat!("vmulp", $suffix, " ", $register, $sum, ", ", $register, $sum, ", ", $register, "0"),)+)+
                    "4:",
                    $(
                        $(concat!("vmovups [{c} + {bytes} * ", $part, "], ", $register, $sum),)+
                        "add {c}, {pitch}",
                    )+
                    "vzeroupper",
                    a = inout(reg) tile.a => _,
                    b = inout(reg) tile.b => _,
                    c = inout(reg) tile.c => _,
                    depth = inout(reg) tile.depth => _,
                    at = out(reg) _,
                    pitch = in(reg) tile.stride * size_of::<$T>(),
                    alpha = in(reg) &tile.alpha,
                    adds = in(reg) usize::from(tile.adds),
                    bytes = const $bytes,
                    height = const $bytes * [$($load),+].len(),
                    size = const size_of::<$T>(),
                    width = const WIDTH,
                    step = const STEP,
                    out("zmm0") _, out("zmm1") _, out("zmm2") _, out("zmm3") _, out("zmm4") _, out("zmm5") _, out("zmm6") _,
                    out("zmm7") _, out("zmm8") _, out("zmm9") _, out("zmm10") _, out("zmm11") _, out("zmm12") _, out("zmm13") _,
                    out("zmm14") _, out("zmm15") _, out("zmm16") _, out("zmm17") _, out("zmm18") _, out("zmm19") _, out("zmm20") _,
                    out("zmm21") _, out("zmm22") _, out("zmm23") _, out("zmm24") _, out("zmm25") _, out("zmm26") _, out("zmm27") _,
                    out("zmm28") _, out("zmm29") _, out("zmm30") _, out("zmm31") _,
                    options(nostack),
                );
            }
        }
    };
}

/// Defines a function that gives the kernel for AVX2, and one that gives that for AVX-512, if the processor has them.
macro_rules! kernels {
    ($avx2:ident, $avx512:ident, $T:ty, $suffix:literal) => {
        pub(super) fn $avx2() -> Option<Kernel<$T, { 2 * 32 / size_of::<$T>() }>> {
            kernel!(run, $T, $suffix, "ymm", 32, parts 0 1,
                column 0, factor 2, sums 0 => 4 1 => 5,
                column 1, factor 3, sums 0 => 6 1 => 7,
                column 2, factor 2, sums 0 => 8 1 => 9,
                column 3, factor 3, sums 0 => 10 1 => 11,
                column 4, factor 2, sums 0 => 12 1 => 13,
                column 5, factor 3, sums 0 => 14 1 => 15,
            );
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"))
                .then_some(Kernel { run, cached_bytes: 288 << 10 })
        }

        pub(super) fn $avx512() -> Option<Kernel<$T, { 4 * 64 / size_of::<$T>() }>> {
            kernel!(run, $T, $suffix, "zmm", 64, parts 0 1 2 3,
                column 0, factor 4, sums 0 => 8 1 => 9 2 => 10 3 => 11,
                column 1, factor 5, sums 0 => 12 1 => 13 2 => 14 3 => 15,
                column 2, factor 4, sums 0 => 16 1 => 17 2 => 18 3 => 19,
                column 3, factor 5, sums 0 => 20 1 => 21 2 => 22 3 => 23,
                column 4, factor 4, sums 0 => 24 1 => 25 2 => 26 3 => 27,
                column 5, factor 5, sums 0 => 28 1 => 29 2 => 30 3 => 31,
            );
            (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq"))
                .then_some(Kernel { run, cached_bytes: 576 << 10 })
        }
    };
}

kernels!(f32_avx2, f32_avx512, f32, "s");
kernels!(f64_avx2, f64_avx512, f64, "d");
