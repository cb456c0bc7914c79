//! The product of a tile and a vector, in double precision and where the tile lies, with the sizes of its terms.

use bytemuck::{Pod, Zeroable};
use num_complex::Complex64;
use rayon::prelude::*;

use crate::array::Tile;
use crate::device::{Allocation, BuiltIn, DeviceRect, Function, GemmInput, Launch};
use crate::element::{ElementType, Op};
use crate::error::Result;
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{LocalRange, Side};
use crate::linalg::channel::event_done;
use crate::linalg::lines::{BAND, KernelLines, Lines, Piece, after_lines, function};
use crate::memory::Space;
use crate::progress;

const SOURCE: &str = after_lines!("apply.cu");
/// The most rows, and the most columns, that one call of the kernel takes.
const MOST_ROWS: usize = 1 << 14;
pub(super) const MOST_COLS: usize = 1 << 18;
/// A call sums each row in up to so many segments, of at least so many terms.
const SEGMENTS: usize = 16;
const SHORTEST_SEGMENT: usize = 256;

/// An element of the vector.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Factor {
    pub value: Complex64,
    /// What the magnitudes in its column are multiplied by.
    pub weight: f64,
}

/// The sums over a segment of a row.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Partial {
    value: Complex64,
    weighted: f64,
    terms: f64,
    /// The bits of the largest real or imaginary part. Those of NaN are above those of infinity.
    largest: u64,
}

/// The sums over some of a row.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowSums {
    /// Of the elements times their factors.
    pub value: Complex64,
    /// Of |re| + |im| times their weights.
    pub weighted: f64,
    /// Of |re| + |im| times the same of their factors.
    pub terms: f64,
    /// The largest real or imaginary part. It is NaN or infinite if any is.
    pub largest: f64,
    /// Of the magnitudes of the segments' values: about how large a running sum gets.
    pub running: f64,
}

/// The host memory that [`apply`] takes for a tile of this shape.
pub(super) fn memory([rows, cols]: [usize; 2]) -> usize {
    let index = size_of::<usize>();
    rows.min(MOST_ROWS) * (SEGMENTS * size_of::<Partial>() + size_of::<RowSums>() + index)
        + cols.min(MOST_COLS) * (size_of::<Factor>() + index)
}

/// Gives `take` the sums for each of this rank's rows of op(tile), in one part or several, with the row's global index.
/// `factor` gets a global column. Returns whether all elements are finite.
pub(super) fn apply(
    (tile, element, op): (&Tile<'_>, ElementType, Op),
    factor: &dyn Fn(usize) -> Factor,
    take: &mut dyn FnMut(usize, RowSums),
) -> Result<bool> {
    let device = tile.comm.device();
    let lines = Lines::of(GemmInput { region: tile.region, element, op }, Side::A);
    let [row_axis, col_axis] = if op == Op::N { [Rows, Cols] } else { [Cols, Rows] };
    let spans =
        |len: usize, step: usize| (0..len).step_by(step).map(move |start| start..len.min(start + step));
    let mut stream = device.stream_for(tile.region)?;
    let mut is_finite = true;
    for cols in spans(lines.depth(), MOST_COLS).filter(|_| lines.count() > 0) {
        let factors = Allocation::new(device, Space::Host, cols.len() * size_of::<Factor>())?;
        // SAFETY: the memory is new.
        let parts = unsafe { factors.as_mut_slice::<f64>() };
        for (nth, index) in tile.global(col_axis, LocalRange::new(cols.clone())).into_iter().enumerate() {
            let Factor { value, weight } = factor(index.get());
            [parts[nth], parts[cols.len() + nth], parts[2 * cols.len() + nth]] = [value.re, value.im, weight];
        }
        // A device that is full works in pinned memory, more slowly.
        let on_device =
            tile.region.on_device().then(|| Allocation::copy_of(device, factors.region()).ok()).flatten();
        let span = cols.len().div_ceil(SEGMENTS).max(SHORTEST_SEGMENT);
        let segments = cols.len().div_ceil(span);
        for rows in spans(lines.count(), MOST_ROWS) {
            let width = rows.len() * size_of::<Partial>();
            let allocate = |space| Allocation::new(device, space, segments * width);
            let partials = if on_device.is_some() {
                allocate(Space::Device).or_else(|_| allocate(Space::Host))
            } else {
                allocate(Space::Host)
            }?;
            let results = Allocation::new(device, Space::Host, rows.len() * size_of::<RowSums>())?;
            let mut queue = stream.queue();
            let factors =
                on_device.as_ref().unwrap_or(&factors).region().shaped(3, cols.len() * size_of::<f64>());
            let parameter = Parameter {
                lines: lines.part(rows.clone(), cols.clone()).for_kernel(&queue)?,
                factors: queue.rect(factors)?,
                partials: queue.rect(partials.region().shaped(segments, width))?,
                rows: queue.rect(results.region())?,
                span,
            };
            // SAFETY: there is a factor for each column, a partial sum for each segment of each row, and a result for each row.
            unsafe {
                queue.built_in(Apply { parameter, element })?;
                queue.built_in(AddSegments { parameter, element })?;
            }
            progress::block_on(event_done(&queue.record()?))?;
            // SAFETY: the kernels have run.
            for (row, sums) in tile
                .global(row_axis, LocalRange::new(rows))
                .into_iter()
                .zip(unsafe { results.as_slice::<RowSums>() })
            {
                is_finite &= sums.largest.is_finite();
                take(row.get(), *sums);
            }
        }
    }
    Ok(is_finite)
}

/// `Apply` in the kernel's source.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameter {
    lines: KernelLines,
    factors: DeviceRect,
    partials: DeviceRect,
    rows: DeviceRect,
    span: usize,
}

struct Apply {
    parameter: Parameter,
    element: ElementType,
}

impl BuiltIn for Apply {
    fn function(&self) -> Function {
        function(SOURCE, "apply", self.element)
    }

    fn launch(&self) -> Launch {
        self.parameter.lines.walk(self.parameter.span)
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.parameter).into()
    }

    unsafe fn run_on_host(&self) {
        let Parameter { lines, factors, partials, span, .. } = self.parameter;
        // SAFETY, for all three blocks: passed on to the caller. Each partial sum belongs to one band of one segment.
        let factors = [0, 1, 2].map(|index| unsafe { factors.row::<f64>(index) });
        (0..partials.rows).into_par_iter().for_each(|segment| {
            let indices = segment * span..lines.depth.min((segment + 1) * span);
            unsafe { partials.row_mut::<Partial>(segment) }.par_chunks_mut(BAND).enumerate().for_each(
                |(band, partials)| {
                    partials.fill(Partial::default());
                    let mut visit = |piece: Piece<'_>| {
                        partials[piece.line % BAND].add(&piece, factors.map(|part| &part[piece.start..]))
                    };
                    unsafe { lines.read_band(self.element, band * BAND, indices.clone(), &mut visit) };
                },
            );
        });
    }
}

/// The second kernel, which sums each row's segments.
struct AddSegments {
    parameter: Parameter,
    element: ElementType,
}

impl BuiltIn for AddSegments {
    fn function(&self) -> Function {
        function(SOURCE, "add_segments", self.element)
    }

    fn launch(&self) -> Launch {
        Launch::covering(self.parameter.lines.count)
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.parameter).into()
    }

    unsafe fn run_on_host(&self) {
        let Parameter { partials, rows, .. } = self.parameter;
        // SAFETY, for both: passed on to the caller.
        let rows = unsafe { rows.row_mut::<RowSums>(0) };
        rows.fill(RowSums::default());
        for segment in 0..partials.rows {
            for (sums, partial) in rows.iter_mut().zip(unsafe { partials.row::<Partial>(segment) }) {
                sums.value += partial.value;
                sums.weighted += partial.weighted;
                sums.terms += partial.terms;
                sums.largest = f64::from_bits(sums.largest.to_bits().max(partial.largest));
                sums.running += partial.value.l1_norm();
            }
        }
    }
}

impl Partial {
    fn add(&mut self, piece: &Piece<'_>, [re, im, weights]: [&[f64]; 3]) {
        for (parts, unit) in [(piece.re, Complex64::ONE), (piece.im, Complex64::I)] {
            let mut own = Self::default();
            for (((part, &re), &im), weight) in parts.iter().zip(re).zip(im).zip(weights) {
                own.value += part * Complex64::new(re, im);
                own.weighted += part.abs() * weight;
                own.terms += part.abs() * (re.abs() + im.abs());
                own.largest = own.largest.max(part.abs().to_bits());
            }
            self.value += unit * own.value;
            self.weighted += own.weighted;
            self.terms += own.terms;
            self.largest = self.largest.max(own.largest);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_compile_for_every_type() {
        for element in crate::linalg::lines::ELEMENTS {
            super::function(super::SOURCE, "apply", element).assert_compiles();
        }
    }
}
