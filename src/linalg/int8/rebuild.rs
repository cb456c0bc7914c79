//! The kernel that rebuilds exact integers from products of residues, adds them up, and rounds them into C.
//!
//! The host and a GPU must get the same bits. So the integers are exact, and every floating-point sum is an explicit fma.

use bytemuck::{Pod, Zeroable};
use num_complex::Complex64;
use rayon::prelude::*;

use super::encoding::Encoding;
use super::exponent::nearest;
use super::moduli::{Family, LIMB_BITS, MOST_MODULI, Weights};
use super::packing::{Packing, Planes};
use super::wide::Wide;
use crate::device::{BuiltIn, DeviceRect, Function, Launch, Queue};
use crate::element::ScalarType;
use crate::error::Result;
use crate::linalg::lines::{THREADS, after_lines, function};
use crate::linalg::roles::PerOperand;
use crate::memory::Region;

const SOURCE: &str = after_lines!("rebuild.cu");
/// The host rebuilds so many elements of a row at a time.
const CHUNK: usize = 64;

/// The products of one digit of A and one of B, in a plane for each of [`Encoding::planes`].
pub(super) struct ResidueSums<'a, 'w> {
    pub planes: Planes<'a>,
    pub weights: &'w Weights,
    /// The place of the two digits together, in bits.
    pub offset: usize,
}

/// Matrices of exact elements that are added in.
#[derive(Clone, Copy)]
pub(super) struct Addends<'a> {
    pub first: Region<'a>,
    pub count: usize,
    /// The bytes from one to the next.
    pub stride: usize,
}

/// C = alpha × the total × 2^−(the row's shift + the column's) + beta × C.
#[derive(Clone, Copy)]
pub(super) struct Rounding<'a> {
    pub c: Region<'a>,
    pub shifts: PerOperand<Region<'a>>,
    pub alpha: Complex64,
    pub beta: Complex64,
}

#[derive(Clone, Copy)]
pub(super) enum Destination<'a> {
    /// A matrix of exact elements, which may be the only addend.
    Exact(Region<'a>),
    Rounded(Rounding<'a>),
}

/// Queues the adding up of `sums` and `addends`, for a result of type `scalar`. They must be as large as the destination.
pub(super) fn rebuild<'a>(
    queue: &mut Queue<'_, 'a>,
    (scalar, encoding): (ScalarType, &Encoding),
    sums: Option<ResidueSums<'a, '_>>,
    addends: Option<Addends<'a>>,
    destination: Destination<'a>,
) -> Result<()> {
    let mut parameter = Parameter::zeroed();
    match destination {
        Destination::Exact(wide) => {
            parameter.wide = queue.rect(wide)?;
            [parameter.rows, parameter.cols] = [wide.rows, wide.width / encoding.wide_bytes()];
        }
        Destination::Rounded(Rounding { c, shifts, alpha, beta }) => {
            parameter.c = queue.rect(c)?;
            [parameter.rows, parameter.cols] = [c.rows, c.width / scalar.size()];
            assert_eq!([shifts.a.len(), shifts.b.len()], [parameter.rows, parameter.cols].map(|len| 4 * len));
            [parameter.row_shifts, parameter.col_shifts] = [queue.rect(shifts.a)?, queue.rect(shifts.b)?];
            [parameter.alpha, parameter.beta] = [alpha, beta];
        }
    }
    if parameter.rows == 0 || parameter.cols == 0 {
        return Ok(());
    }
    if let Some(Addends { first, count, stride }) = addends {
        assert_eq!([first.rows, first.width], [parameter.rows, parameter.cols * encoding.wide_bytes()]);
        parameter.addends = queue.rect(first)?;
        [parameter.addend_count, parameter.addend_stride] = [count, stride];
    }
    if let Some(ResidueSums { planes, weights, offset }) = &sums {
        let last = planes.get(encoding.planes() - 1);
        assert!(
            last.rows >= parameter.rows
                && last.width >= parameter.cols * planes.packing.sum_bytes(encoding.family)
        );
        parameter.sums = queue.rect(planes.get(0))?;
        [parameter.plane_stride, parameter.offset] = [planes.stride(), *offset];
        parameter.weights = **weights;
    }
    let encoding = Encoding { moduli: if sums.is_some() { encoding.moduli } else { 0 }, ..*encoding };
    let packing = sums.map_or(Packing::Rows, |sums| sums.planes.packing);
    // SAFETY: the sizes have been checked.
    unsafe { queue.built_in(Rebuild { parameter, scalar, encoding, packing }) }
}

/// `Rebuild` in the kernel's source.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameter {
    rows: usize,
    cols: usize,
    sums: DeviceRect,
    plane_stride: usize,
    offset: usize,
    addends: DeviceRect,
    addend_count: usize,
    addend_stride: usize,
    wide: DeviceRect,
    c: DeviceRect,
    row_shifts: DeviceRect,
    col_shifts: DeviceRect,
    alpha: Complex64,
    beta: Complex64,
    weights: Weights,
}

struct Rebuild {
    parameter: Parameter,
    scalar: ScalarType,
    /// It has no moduli if there are no sums.
    encoding: Encoding,
    packing: Packing,
}

impl BuiltIn for Rebuild {
    fn function(&self) -> Function {
        let mut function = function(SOURCE, "rebuild", self.scalar.into());
        function.options.extend([
            format!("-DMODULI={}", self.encoding.moduli),
            format!("-DLIMBS={}", self.parameter.weights.limbs()),
            format!("-DWORDS={}", self.encoding.words),
            format!("-DBRICKS={}", u8::from(self.packing == Packing::Bricks)),
        ]);
        function
    }

    fn launch(&self) -> Launch {
        let Parameter { rows, cols, .. } = self.parameter;
        Launch::new(
            [cols.div_ceil(THREADS) as u32, rows.min(u16::MAX.into()) as u32, 1],
            [THREADS as u32, 1, 1],
        )
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.parameter).into()
    }

    unsafe fn run_on_host(&self) {
        let run_row = match self.encoding.words {
            1 => Self::run_row::<1>,
            2 => Self::run_row::<2>,
            4 => Self::run_row::<4>,
            _ => Self::run_row::<12>,
        };
        // SAFETY: passed on to the caller. Each row is written by one thread.
        (0..self.parameter.rows).into_par_iter().for_each(|row| unsafe { run_row(self, row) });
    }
}

/// For each modulus, the residues of [`CHUNK`] real or imaginary parts.
type ChunkSums = [[i64; CHUNK]; MOST_MODULI];

// SAFETY, for every block in it: see `run_on_host`.
impl Rebuild {
    unsafe fn run_row<const WORDS: usize>(&self, row: usize) {
        let Parameter { cols, addends, addend_count, addend_stride, wide, c, .. } = self.parameter;
        let parts = if self.encoding.is_complex { 2 } else { 1 };
        let mut sums = [[0; CHUNK]; MOST_MODULI];
        for first in (0..cols).step_by(CHUNK) {
            let len = CHUNK.min(cols - first);
            let mut products = [[0.0; CHUNK]; 2];
            for (part, products) in products[..parts].iter_mut().enumerate() {
                unsafe { self.read_sums(row, first..first + len, part, &mut sums) };
                let mut totals = [Wide::<WORDS>::of(0); CHUNK];
                self.integers_of(&sums, &mut totals[..len]);
                for (nth, total) in totals[..len].iter_mut().enumerate() {
                    let at = (first + nth) * parts + part;
                    for index in 0..addend_count {
                        let addend =
                            DeviceRect { address: addends.address + index * addend_stride, ..addends };
                        total.add(unsafe { addend.row::<Wide<WORDS>>(row) }[at]);
                    }
                    if c.rows == 0 {
                        (unsafe { wide.row_mut::<Wide<WORDS>>(row) })[at] = *total;
                    } else {
                        let Parameter { row_shifts, col_shifts, .. } = &self.parameter;
                        let shift =
                            unsafe { row_shifts.row::<i32>(0)[row] + col_shifts.row::<i32>(0)[first + nth] };
                        products[nth] = total.rounded(-shift);
                    }
                }
            }
            if c.rows > 0 && self.scalar.is_double() {
                let narrow = |value: f64| if value.is_nan() { f64::from_bits(0x7ff8 << 48) } else { value };
                self.store(&products, &mut unsafe { c.row_mut(row) }[first * parts..][..len * parts], narrow);
            } else if c.rows > 0 {
                let narrow =
                    |value: f64| if value.is_nan() { f32::from_bits(0x7fc0 << 16) } else { value as f32 };
                self.store(&products, &mut unsafe { c.row_mut(row) }[first * parts..][..len * parts], narrow);
            }
        }
    }

    /// Complex sums are those of Gauss's three products: re = P₀ − P₁, and im = P₂ − P₀ − P₁.
    unsafe fn read_sums(&self, row: usize, cols: std::ops::Range<usize>, part: usize, out: &mut ChunkSums) {
        let Encoding { family, moduli, is_complex, .. } = self.encoding;
        let signs: &[f64] = match (is_complex, part) {
            (false, _) => &[1.0],
            (true, 0) => &[1.0, -1.0],
            (true, _) => &[-1.0, -1.0, 1.0],
        };
        let Parameter { sums, plane_stride, weights, .. } = &self.parameter;
        for (t, out) in out[..moduli].iter_mut().enumerate() {
            let reduced = |sum: f64| sum - nearest(sum * weights.inverse[t]) * weights.modulus[t];
            let mut total = [0.0; CHUNK];
            for (index, &sign) in signs.iter().enumerate() {
                let plane =
                    DeviceRect { address: sums.address + (index * moduli + t) * plane_stride, ..*sums };
                if self.packing == Packing::Bricks {
                    let sums =
                        cols.clone().map(|col| unsafe { plane.row::<u8>(row) }[Packing::place_of_sum(col)]);
                    total.iter_mut().zip(sums).for_each(|(total, sum)| *total += sign * f64::from(sum));
                } else if family == Family::Bytes {
                    let sums = &unsafe { plane.row::<i32>(row) }[cols.clone()];
                    total.iter_mut().zip(sums).for_each(|(total, &sum)| *total += sign * f64::from(sum));
                } else {
                    let sums = &unsafe { plane.row::<f64>(row) }[cols.clone()];
                    total.iter_mut().zip(sums).for_each(|(total, &sum)| *total += sign * reduced(sum));
                }
            }
            *out = total.map(|total| reduced(total) as i64);
        }
    }

    /// Sets `totals`, which are 0, to the integers of least magnitude that are congruent to the sums, at their digits' place.
    fn integers_of<const WORDS: usize>(&self, sums: &ChunkSums, totals: &mut [Wide<WORDS>]) {
        let (sums, weights) = (&sums[..self.encoding.moduli], &self.parameter.weights);
        let mut multiples = [0.0; CHUNK];
        for (sums, fraction) in sums.iter().zip(weights.fraction) {
            multiples.iter_mut().zip(sums).for_each(|(multiples, &sum)| *multiples += sum as f64 * fraction);
        }
        let quotients = multiples.map(|multiples| nearest(multiples) as i64);
        for limb in (0..weights.limbs()).rev() {
            let mut column = quotients.map(|quotient| -quotient * weights.product[limb] as i64);
            for (sums, limbs) in sums.iter().zip(&weights.limb) {
                column.iter_mut().zip(sums).for_each(|(column, &sum)| *column += sum * limbs[limb] as i64);
            }
            for (total, column) in totals.iter_mut().zip(column) {
                total.shift_left(LIMB_BITS);
                total.add(Wide::of(column));
            }
        }
        let offset = self.parameter.offset as u32;
        for done in (0..offset).step_by(32) {
            totals.iter_mut().for_each(|total| total.shift_left(32.min(offset - done)));
        }
    }

    /// As `combine` in the kernel's source, operation for operation.
    fn store<Real: Copy + Into<f64>>(
        &self,
        [real_parts, imaginary_parts]: &[[f64; CHUNK]; 2],
        c: &mut [Real],
        narrow: impl Fn(f64) -> Real,
    ) {
        let Parameter { alpha, beta, .. } = self.parameter;
        let reads_c = beta != Complex64::ZERO;
        if !self.encoding.is_complex {
            for (&product, old) in real_parts.iter().zip(c) {
                *old = narrow(if reads_c {
                    alpha.re.mul_add(product, beta.re * (*old).into())
                } else {
                    alpha.re * product
                });
            }
            return;
        }
        for ((&re, &im), old) in real_parts.iter().zip(imaginary_parts).zip(c.chunks_exact_mut(2)) {
            let mut sum = [0.0; 2];
            if reads_c {
                let (re, im): (f64, f64) = (old[0].into(), old[1].into());
                sum = if beta.im == 0.0 {
                    [beta.re * re, beta.re * im]
                } else {
                    [beta.re.mul_add(re, -beta.im * im), beta.re.mul_add(im, beta.im * re)]
                };
            }
            if alpha.im != 0.0 {
                sum = [(-alpha.im).mul_add(im, sum[0]), alpha.im.mul_add(re, sum[1])];
            }
            [old[0], old[1]] = [narrow(alpha.re.mul_add(re, sum[0])), narrow(alpha.re.mul_add(im, sum[1]))];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_compile_for_every_type_and_width() {
        use ScalarType::{C64, C128, F32, F64};
        for (scalar, moduli, words) in [(F32, 7, 1), (F64, 14, 2), (C64, 0, 4), (C128, 32, 12)] {
            let weights = Weights::new(&Family::Bytes.moduli()[..moduli]);
            let encoding = Encoding { moduli, words, ..Encoding::usual(Family::Bytes, scalar, 0) };
            for packing in [Packing::Rows, Packing::Bricks] {
                let parameter = Parameter { weights, ..Parameter::zeroed() };
                Rebuild { parameter, scalar, encoding, packing }.function().assert_compiles();
            }
        }
    }
}
