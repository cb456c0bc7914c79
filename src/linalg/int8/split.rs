//! The kernel that scales lines to integers, and writes their residues.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::encoding::{Digits, Encoding};
use super::exponent::{nearest, power, scaled};
use super::moduli::{Family, MOST_MODULI};
use super::packing::{Packing, Planes};
use crate::device::{BuiltIn, DeviceRect, Function, Launch, Queue};
use crate::element::ElementType;
use crate::error::Result;
use crate::linalg::lines::{BAND, KernelLines, Lines, PIECE, Piece, THREADS, after_lines, function};
use crate::memory::Region;

const SOURCE: &str = after_lines!("split.cu");
/// On the host an integer is cut into four limbs of so many bits, whose products with a residue of 22 bits are exact.
const HOST_LIMB_BITS: i32 = 28;

/// Queues the writing of [`Encoding::planes`] planes for each digit.
pub(super) fn split<'a>(
    queue: &mut Queue<'_, 'a>,
    lines: Lines<'a>,
    shifts: Region<'a>,
    (encoding, digits): (&Encoding, Digits),
    planes: Planes<'a>,
) -> Result<()> {
    assert!(!planes.get(digits.count * encoding.planes() - 1).is_empty());
    assert!(shifts.len() == size_of::<i32>() * lines.count() && planes.rows >= lines.count());
    assert!(
        planes.width >= lines.depth() * encoding.family.residue().size() && planes.width.is_multiple_of(4)
    );
    let mut modulus = [Modulus::zeroed(); MOST_MODULI];
    for (entry, &value) in modulus.iter_mut().zip(&encoding.family.moduli()[..encoding.moduli]) {
        let (middle, high) = (residue_of_power(36, value), residue_of_power(72, value));
        *entry = Modulus { inverse: 1.0 / f64::from(value), middle, high, value: value.into() };
    }
    for digit in 0..digits.count {
        let parameter = Parameter {
            lines: lines.for_kernel(queue)?,
            shifts: queue.rect(shifts)?,
            plane: queue.rect(planes.get(digit * encoding.planes()))?,
            plane_stride: planes.stride(),
            moduli: encoding.moduli,
            digit_offset: digit * digits.bits,
            digit_bits: digits.bits,
            are_short: digits.are_short.into(),
            is_bricks: (planes.packing == Packing::Bricks).into(),
            modulus,
        };
        // SAFETY: the sizes have been checked.
        unsafe { queue.built_in(Split { parameter, element: lines.element, encoding: *encoding }) }?;
    }
    Ok(())
}

/// The residue of least magnitude of 2^`exponent`.
fn residue_of_power(exponent: i32, modulus: u32) -> f64 {
    let residue = ((1u128 << exponent) % u128::from(modulus)) as u32;
    f64::from(residue) - if residue > modulus / 2 { f64::from(modulus) } else { 0.0 }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Modulus {
    inverse: f64,
    middle: f64,
    high: f64,
    value: i64,
}

/// `Split` in the kernel's source.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameter {
    lines: KernelLines,
    shifts: DeviceRect,
    plane: DeviceRect,
    plane_stride: usize,
    moduli: usize,
    digit_offset: usize,
    digit_bits: usize,
    are_short: usize,
    is_bricks: usize,
    modulus: [Modulus; MOST_MODULI],
}

struct Split {
    parameter: Parameter,
    element: ElementType,
    encoding: Encoding,
}

impl BuiltIn for Split {
    fn function(&self) -> Function {
        function(SOURCE, "split", self.element)
    }

    fn launch(&self) -> Launch {
        // These are `TILE_LINES`, `TILE_DEPTH` and `RUN` of the source.
        let (tile_lines, tile_depth, run) = (128 / self.element.size().max(4), 128, 16);
        let DeviceRect { rows, width, .. } = self.parameter.plane;
        let along = width.div_ceil(tile_depth);
        Launch::covering(THREADS * rows.div_ceil(tile_lines) * along.next_multiple_of(run.min(along)))
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.parameter).into()
    }

    unsafe fn run_on_host(&self) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.encoding.family {
                // The residue 128 of 256 wraps to −128.
                Family::Bytes => self.write_planes(|residue| residue as i32 as i8),
                Family::Doubles => self.write_planes(|residue| residue),
            }
            if self.parameter.is_bricks != 0 {
                self.rearrange_as_bricks();
            }
        }
    }
}

/// Integers of up to 112 bits, each cut into limbs, lowest first.
struct Limbs([[f64; PIECE]; 4]);

impl Split {
    fn integers(&self, values: &[f64], shift: i32, limbs: &mut Limbs) {
        let Parameter { digit_offset, digit_bits, .. } = self.parameter;
        let [low, second, third, high] = &mut limbs.0;
        low.iter_mut().zip(values).for_each(|(rest, &value)| *rest = scaled(value, shift));
        let rests = &mut low[..values.len()];
        if digit_bits > 0 {
            for rest in &mut *rests {
                let upper = (rest.round_ties_even() * power(-(digit_offset as i32))).trunc();
                *rest = upper % power(digit_bits as i32);
            }
        }
        for (limbs, place) in [(high, 3), (third, 2), (second, 1)] {
            for (limb, rest) in limbs.iter_mut().zip(&mut *rests) {
                *limb = nearest(*rest * power(-place * HOST_LIMB_BITS));
                *rest -= *limb * power(place * HOST_LIMB_BITS);
            }
        }
        rests.iter_mut().for_each(|rest| *rest = nearest(*rest));
    }

    /// Only the strict test device has bricks on the host.
    unsafe fn rearrange_as_bricks(&self) {
        let DeviceRect { address, rows, width, .. } = self.parameter.plane;
        // SAFETY: passed on to the caller.
        let all = unsafe {
            std::slice::from_raw_parts_mut(address as *mut u8, self.encoding.planes() * rows * width)
        };
        let in_rows = all.to_owned();
        for (place, residue) in in_rows.into_iter().enumerate() {
            all[Packing::place_in_bricks(place / width, place % width, width)] = residue;
        }
    }

    unsafe fn write_planes<Residue: Zeroable + Copy>(&self, store: impl Fn(f64) -> Residue + Sync) {
        let Parameter { lines, shifts, plane, plane_stride, moduli, .. } = self.parameter;
        let with_powers = |&modulus: &u32| {
            (f64::from(modulus), [1, 2, 3].map(|place| residue_of_power(place * HOST_LIMB_BITS, modulus)))
        };
        let constants = Vec::from_iter(self.encoding.family.moduli()[..moduli].iter().map(with_powers));
        // SAFETY, here and below: passed on to the caller. Each row of each plane belongs to one band.
        let row = |index: usize, line: usize| unsafe {
            DeviceRect { address: plane.address + index * plane_stride, ..plane }.row_mut::<Residue>(line)
        };
        let shifts = unsafe { shifts.row::<i32>(0) };
        (0..plane.rows.div_ceil(BAND)).into_par_iter().for_each(|band| {
            let (mut re_limbs, mut im_limbs) = (Limbs([[0.0; PIECE]; 4]), Limbs([[0.0; PIECE]; 4]));
            let mut visit = |Piece { line, start, re, im }: Piece<'_>| {
                self.integers(re, shifts[line], &mut re_limbs);
                self.integers(im, shifts[line], &mut im_limbs);
                for (t, &(modulus, [second, third, high])) in constants.iter().enumerate() {
                    let inverse = 1.0 / modulus;
                    let reduced = |folded: f64| folded - nearest(folded * inverse) * modulus;
                    let residue = |Limbs(limbs): &Limbs, at: usize| {
                        reduced(
                            limbs[0][at] + limbs[1][at] * second + limbs[2][at] * third + limbs[3][at] * high,
                        )
                    };
                    let out = |part: usize| {
                        (0..PIECE).zip(&mut row(part * moduli + t, line)[start..start + re.len()])
                    };
                    out(0).for_each(|(at, out)| *out = store(residue(&re_limbs, at)));
                    if !im.is_empty() {
                        out(1).for_each(|(at, out)| *out = store(residue(&im_limbs, at)));
                        out(2).for_each(|(at, out)| {
                            *out = store(reduced(residue(&re_limbs, at) + residue(&im_limbs, at)))
                        });
                    }
                }
            };
            if band * BAND < lines.count {
                unsafe { lines.read_band(self.element, band * BAND, 0..lines.depth, &mut visit) };
            }
            for line in band * BAND..plane.rows.min((band + 1) * BAND) {
                let written = if line < lines.count { lines.depth } else { 0 };
                (0..self.encoding.planes())
                    .for_each(|index| row(index, line)[written..].fill(Residue::zeroed()));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_compile_for_every_type() {
        for element in crate::linalg::lines::ELEMENTS {
            super::function(super::SOURCE, "split", element).assert_compiles();
        }
    }
}
