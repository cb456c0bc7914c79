//! What the guard needs to know of a line, and the kernel that finds it in two passes.
//!
//! Every field is a maximum or a sum of integers. So the parts of a line may be summarised anywhere and merged in any order,
//! and always give the same bits.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::exponent::{bits_above, scaled};
use crate::device::{BuiltIn, DeviceRect, Function, Launch, Queue};
use crate::element::ElementType;
use crate::error::Result;
use crate::linalg::lines::{BAND, KernelLines, Lines, Piece, after_lines, function};
use crate::memory::Region;

const SOURCE: &str = after_lines!("summarise.cu");
/// An element is *significant* if its size is at least 2 to the minus this, in units.
pub(super) const SIGNIFICANT_BITS: i32 = 40;
/// Logarithms are counted in steps of one over this.
pub(super) const LOG_STEPS: u64 = 256;

/// An element's *size* is the larger magnitude of its real and imaginary parts. A line's *unit* is 2^−[`precision`] times the
/// least power of two above its largest size.
///
/// The first three fields are the bits of an f64. Where the least is wanted they are negated, which makes 0 stand for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Summary {
    largest: u64,
    negated_smallest: u64,
    negated_grain: u64,
    /// Of the elements' magnitudes in units, each rounded down. For a complex number that loses under 3 units.
    pub sum: u64,
    /// Of the squares of the same integers.
    pub squares: u64,
    /// Of log₂ size + [`SIGNIFICANT_BITS`] over the significant elements, each rounded down to a step.
    pub logs: u64,
    pub significant: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    /// Finds the first three fields.
    Extremes,
    /// Finds the others, given the largest size in the whole line.
    Sums,
}

/// The bits in the magnitudes of a line of `depth` elements: as many as leave room for the sum of their squares.
pub(super) fn precision(depth: usize) -> i32 {
    ((61 - depth.max(1).ilog2() as i32) / 2).min(20)
}

impl Summary {
    /// The largest size. It is NaN or infinite if any element is.
    pub fn largest(&self) -> f64 {
        f64::from_bits(self.largest)
    }

    /// The smallest size but 0.
    pub fn smallest(&self) -> f64 {
        f64::from_bits(self.negated_smallest.wrapping_neg())
    }

    /// The largest power of two of which all elements are multiples.
    pub fn grain(&self) -> f64 {
        f64::from_bits(self.negated_grain.wrapping_neg())
    }

    /// Takes in what `pass` has found in another part of the line.
    pub fn merge(&mut self, other: &Self, pass: Pass) {
        match pass {
            Pass::Extremes => {
                self.largest = self.largest.max(other.largest);
                self.negated_smallest = self.negated_smallest.max(other.negated_smallest);
                self.negated_grain = self.negated_grain.max(other.negated_grain);
            }
            Pass::Sums => {
                self.sum += other.sum;
                self.squares += other.squares;
                self.logs += other.logs;
                self.significant += other.significant;
            }
        }
    }

    pub(super) fn find_extremes(&mut self, re: &[f64], im: &[f64]) {
        let mut found = *self;
        for (index, re) in re.iter().enumerate() {
            let (re, im) = (re.abs().to_bits(), im.get(index).map_or(0, |im| im.abs().to_bits()));
            let size = re.max(im);
            found.largest = found.largest.max(size);
            found.negated_smallest = found.negated_smallest.max(size.wrapping_neg());
            let grain = grain_bits(re).wrapping_neg().max(grain_bits(im).wrapping_neg());
            found.negated_grain = found.negated_grain.max(grain);
        }
        *self = found;
    }

    pub(super) fn add_magnitudes(&mut self, re: &[f64], im: &[f64], precision: i32) {
        if self.largest == 0 || !self.largest().is_finite() {
            return;
        }
        let (mut found, to_units) = (*self, precision - bits_above(self.largest()));
        for (index, re) in re.iter().enumerate() {
            let re = scaled(re.abs(), to_units);
            let (units, size) = match im.get(index).map(|im| scaled(im.abs(), to_units)) {
                None => (re as u32, re),
                Some(im) => (
                    f64::sqrt(f64::from(re as u32).powi(2) + f64::from(im as u32).powi(2)) as u32,
                    re.max(im),
                ),
            };
            let log = (size.to_bits() >> 44) as i64 - (1023 - i64::from(SIGNIFICANT_BITS)) * LOG_STEPS as i64;
            found.sum += u64::from(units);
            found.squares += u64::from(units).pow(2);
            found.logs += log.max(0) as u64;
            found.significant += u64::from(log >= 0);
        }
        *self = found;
    }
}

/// The bits of the value of the lowest bit that is set.
#[inline]
fn grain_bits(magnitude: u64) -> u64 {
    if magnitude << 12 == 0 {
        return magnitude;
    }
    (f64::from_bits(magnitude) - f64::from_bits(magnitude & (magnitude - 1))).to_bits()
}

/// Queues a pass over `lines`, which adds to a summary for each. They are parts of lines of `whole_depth` elements.
pub(super) fn summarise<'a>(
    queue: &mut Queue<'_, 'a>,
    pass: Pass,
    lines: Lines<'a>,
    whole_depth: usize,
    summaries: Region<'a>,
) -> Result<()> {
    /// Enough to fill a GPU twice.
    const WANTED_THREADS: usize = 1 << 19;
    assert_eq!(summaries.len(), lines.count() * size_of::<Summary>());
    if lines.region.is_empty() {
        return Ok(());
    }
    let (element, lines) = (lines.element, lines.for_kernel(queue)?);
    // Each thread ends with atomics, which should count for little.
    let per_thread = (lines.count * lines.depth / WANTED_THREADS).next_power_of_two().clamp(16, 256);
    let parameter = Parameter {
        lines,
        summaries: queue.rect(summaries)?,
        span: per_thread * lines.lanes(),
        precision: precision(whole_depth) as usize,
    };
    // SAFETY: there is a summary for each line.
    unsafe { queue.built_in(Summarise { parameter, pass, element }) }
}

/// `Summarise` in the kernel's source.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameter {
    lines: KernelLines,
    summaries: DeviceRect,
    span: usize,
    precision: usize,
}

struct Summarise {
    parameter: Parameter,
    pass: Pass,
    element: ElementType,
}

impl BuiltIn for Summarise {
    fn function(&self) -> Function {
        function(
            SOURCE,
            if self.pass == Pass::Extremes { "find_extremes" } else { "add_magnitudes" },
            self.element,
        )
    }

    fn launch(&self) -> Launch {
        self.parameter.lines.walk(self.parameter.span)
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.parameter).into()
    }

    unsafe fn run_on_host(&self) {
        let Parameter { lines, summaries, precision, .. } = self.parameter;
        // SAFETY, for both blocks: passed on to the caller.
        let summaries = unsafe { summaries.row_mut::<Summary>(0) };
        summaries.par_chunks_mut(BAND).enumerate().for_each(|(band, summaries)| {
            let mut visit = |Piece { line, re, im, .. }: Piece<'_>| match self.pass {
                Pass::Extremes => summaries[line % BAND].find_extremes(re, im),
                Pass::Sums => summaries[line % BAND].add_magnitudes(re, im, precision as i32),
            };
            unsafe { lines.read_band(self.element, band * BAND, 0..lines.depth, &mut visit) };
        });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_compile_for_every_type() {
        for element in crate::linalg::lines::ELEMENTS {
            super::function(super::SOURCE, "find_extremes", element).assert_compiles();
        }
    }
}
