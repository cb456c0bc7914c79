//! The local GEMM on the host's cores. It is faer's, but for the large real products of one x86-64 core.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use faer::linalg::matmul::matmul_with_conj;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::traits::ComplexField;
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par};
use half::{bf16, f16};
use rayon::prelude::*;

use super::kernels::scale;
use crate::device::backend::{GemmInput, LocalGemm};
use crate::element::{ElementType, Op, Scalar, ScalarType, with_scalar};
use crate::layout::Mnk;
use crate::memory::{Region, row};

/// The rows that a transposition reads side by side: enough to fill the cache lines that it writes, and few enough to
/// prefetch.
const BAND: usize = 16;
/// The most columns in a copy of part of A.
const WIDEST: usize = 2048;
/// A thread takes so many elements at a time of a result that is one long row or column.
const VECTOR_PIECE: usize = 16 << 10;

/// # Safety
/// The regions must be host memory that nothing else is writing, and C must not be read meanwhile. Their types must go
/// together.
pub(super) unsafe fn gemm(gemm: &LocalGemm<'_>, threads: &rayon::ThreadPool) {
    // SAFETY: passed on to the caller.
    unsafe {
        match gemm.a.element {
            ElementType::I8 => threads.install(|| of_bytes(gemm)),
            ElementType::F16 => of_halves::<f16>(gemm, threads),
            ElementType::Bf16 => of_halves::<bf16>(gemm, threads),
            element => of_scalars(gemm, element.scalar(), threads),
        }
    }
}

/// Only the strict test device multiplies bytes on the host.
unsafe fn of_bytes(gemm: &LocalGemm<'_>) {
    let Mnk { m, n, k } = gemm.dimensions();
    let has_usual_form =
        [gemm.a.op, gemm.b.op] == [Op::N, Op::T] && [gemm.alpha.re, gemm.beta.re] == [1.0, 0.0];
    assert!(has_usual_form && [m, n, k].iter().all(|len| len.is_multiple_of(4)), "cuBLAS would refuse this");
    // SAFETY, for both: passed on to the caller.
    let line =
        |matrix: &GemmInput<'_>, index| unsafe { from_raw_parts(row(&matrix.region, index).cast::<i8>(), k) };
    (0..m).into_par_iter().for_each(|i| {
        for (j, sum) in
            unsafe { from_raw_parts_mut(row(&gemm.c.region, i).cast::<i32>(), n) }.iter_mut().enumerate()
        {
            let products = line(&gemm.a, i)
                .iter()
                .zip(line(&gemm.b, j))
                .map(|(&a, &b)| i32::from(a).wrapping_mul(b.into()));
            *sum = products.fold(0, i32::wrapping_add);
        }
    });
}

/// Widens the operands to f32, a slab of each at a time.
unsafe fn of_halves<Half: Copy + Into<f32>>(gemm: &LocalGemm<'_>, threads: &rayon::ThreadPool) {
    const DEPTH: usize = 512;
    let widen = |from: GemmInput<'_>, to: &mut Vec<f32>| {
        let Region { rows, width, .. } = from.region;
        let cols = width / size_of::<Half>();
        to.resize(rows * cols, 0.0);
        threads.install(|| {
            to.par_chunks_mut(cols).enumerate().for_each(|(index, to)| {
                // SAFETY: passed on to the caller.
                let halves = unsafe { from_raw_parts(row(&from.region, index).cast::<Half>(), cols) };
                to.iter_mut().zip(halves).for_each(|(to, &half)| *to = half.into());
            });
        });
        // SAFETY: `to` is left alone while the result is in use.
        let region =
            unsafe { Region::of(bytemuck::cast_slice(to)).shaped(rows, cols * size_of::<f32>()).unbound() };
        GemmInput { region, element: ElementType::F32, op: from.op }
    };
    let Mnk { m, n, k } = gemm.dimensions();
    let spans =
        |len: usize, step: usize| (0..len).step_by(step).map(move |start| start..len.min(start + step));
    let (mut wide_a, mut wide_b) = (Vec::new(), Vec::new());
    for (inner, cols) in
        spans(k, DEPTH).flat_map(|inner| spans(n, WIDEST).map(move |cols| (inner.clone(), cols)))
    {
        let b = widen(gemm.b.part(inner.clone(), cols.clone()), &mut wide_b);
        let beta = if inner.start == 0 { gemm.beta } else { 1.0.into() };
        for rows in spans(m, WIDEST) {
            let a = widen(gemm.a.part(rows.clone(), inner.clone()), &mut wide_a);
            // SAFETY: passed on to the caller.
            unsafe {
                of_scalars(
                    &LocalGemm { a, b, beta, c: gemm.c.part(rows, cols.clone()), ..*gemm },
                    ScalarType::F32,
                    threads,
                )
            };
        }
    }
}

unsafe fn of_scalars(gemm: &LocalGemm<'_>, scalar: ScalarType, threads: &rayon::ThreadPool) {
    let accumulate = gemm.beta != 0.0.into();
    if accumulate && gemm.beta != 1.0.into() {
        // SAFETY: passed on to the caller.
        unsafe { scale(&gemm.c.region, scalar, gemm.beta) };
    }
    let accum = if accumulate { Accum::Add } else { Accum::Replace };
    // SAFETY: passed on to the caller.
    let run = |par| with_scalar!(scalar, T => unsafe { multiply::<T>(gemm, accum, par) });
    match threads.current_num_threads() {
        // SAFETY, for both: passed on to the caller.
        #[cfg(target_arch = "x86_64")]
        1 if scalar == ScalarType::F32 && unsafe { by_packing::<f32>(gemm, accumulate) } => (),
        #[cfg(target_arch = "x86_64")]
        1 if scalar == ScalarType::F64 && unsafe { by_packing::<f64>(gemm, accumulate) } => (),
        1 => run(Par::Seq),
        count => threads.install(|| run(Par::rayon(count))),
    }
}

/// The transposes of a product's matrices, for C' = op(B)' op(A)'. The kernels are fastest on column-major data, and a row-major
/// matrix read as column-major is its transpose.
struct Transposes<'a, T> {
    a: MatRef<'a, T>,
    b: MatRef<'a, T>,
    c: MatMut<'a, T>,
}

impl<T> Transposes<'_, T> {
    unsafe fn of(gemm: &LocalGemm<'_>) -> Self {
        let parts = |region: Region<'_>| {
            let size = size_of::<T>();
            (region.address as *mut T, region.width / size, region.rows, (region.pitch / size) as isize)
        };
        let operand = |GemmInput { region, op, .. }: GemmInput<'_>| {
            let (start, rows, cols, stride) = parts(region);
            // SAFETY: passed on to the caller.
            let matrix = unsafe { MatRef::from_raw_parts(start, rows, cols, 1, stride) };
            if op == Op::N { matrix } else { matrix.transpose() }
        };
        let (start, rows, cols, stride) = parts(gemm.c.region);
        // SAFETY: passed on to the caller.
        let c = unsafe { MatMut::from_raw_parts_mut(start, rows, cols, 1, stride) };
        Self { a: operand(gemm.a), b: operand(gemm.b), c }
    }
}

/// Returns false, having done nothing, where faer is faster.
#[cfg(target_arch = "x86_64")]
unsafe fn by_packing<T: Scalar + super::packed_gemm::Real>(gemm: &LocalGemm<'_>, adds: bool) -> bool {
    // SAFETY: passed on to the caller.
    let Transposes { a, b, c } = unsafe { Transposes::of(gemm) };
    T::multiply(super::packed_gemm::Product { alpha: T::narrow(gemm.alpha), a: b, b: a, c, adds })
}

unsafe fn multiply<T: Scalar + ComplexField>(gemm: &LocalGemm<'_>, accum: Accum, par: Par) {
    // SAFETY: passed on to the caller.
    let Transposes { a, b, mut c } = unsafe { Transposes::<T>::of(gemm) };
    let [conj_a, conj_b] = [gemm.a.op, gemm.b.op].map(|op| if op == Op::C { Conj::Yes } else { Conj::No });
    let add = |c: MatMut<'_, T>, accum: Accum, b: MatRef<'_, T>, a: MatRef<'_, T>| {
        matmul_with_conj(c, accum, b, conj_b, a, conj_a, T::narrow(gemm.alpha), par);
    };
    let Mnk { m, n, k } = gemm.dimensions();
    // Where the result is a vector, faer divides k and gives each thread a copy of the whole result.
    if par != Par::Seq && m.min(n) == 1 && m.max(n) > VECTOR_PIECE {
        let piece =
            |c, b, a| matmul_with_conj(c, accum, b, conj_b, a, conj_a, T::narrow(gemm.alpha), Par::Seq);
        return match m {
            1 => c
                .par_row_chunks_mut(VECTOR_PIECE)
                .zip(b.par_row_chunks(VECTOR_PIECE))
                .for_each(|(c, b)| piece(c, b, a)),
            _ => c
                .par_col_chunks_mut(VECTOR_PIECE)
                .zip(a.par_col_chunks(VECTOR_PIECE))
                .for_each(|(c, a)| piece(c, b, a)),
        };
    }
    // The threads synchronise after each copy and each product, so with threads copying pays only at larger sizes.
    let (narrowest, depth) = if par == Par::Seq { (128, k.min(128)) } else { (1024, k.min(512)) };
    if gemm.a.op == Op::N || m < narrowest || n < BAND || k < 4 * BAND {
        return add(c, accum, b, a);
    }
    // faer does not pack its right operand, and runs at half its speed if that is transposed, so it gets transposed
    // copies. The padding rows keep the columns from mapping to the same few cache sets.
    let mut spare = Mat::<T>::zeros(depth + BAND, m.min(WIDEST));
    for left in (0..m).step_by(WIDEST) {
        for top in (0..k).step_by(depth) {
            let (rows, cols) = (depth.min(k - top), WIDEST.min(m - left));
            let mut slab = spare.submatrix_mut(0, 0, rows, cols);
            copy_in_bands(a.submatrix(top, left, rows, cols), slab.rb_mut(), par);
            let accum = if top == 0 { accum } else { Accum::Add };
            add(c.rb_mut().subcols_mut(left, cols), accum, b.subcols(top, rows), slab.rb());
        }
    }
}

fn copy_in_bands<T: ComplexField>(from: MatRef<'_, T>, mut to: MatMut<'_, T>, par: Par) {
    if par == Par::Seq {
        for top in (0..from.nrows()).step_by(BAND) {
            let rows = BAND.min(from.nrows() - top);
            to.rb_mut().subrows_mut(top, rows).copy_from(from.subrows(top, rows));
        }
    } else {
        let bands = from.par_row_chunks(BAND).zip(to.par_row_chunks_mut(BAND));
        bands.for_each(|(from, mut to)| to.copy_from(from));
    }
}
