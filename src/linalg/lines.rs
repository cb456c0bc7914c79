//! A matrix seen as *lines*: the rows of op(A), or the columns of op(B). Kernels that work line by line take it so,
//! whatever its type and the way that it is stored. `kernels/lines.cu` is the same for GPUs.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::device::{DeviceRect, Function, GemmInput, Launch, Queue};
use crate::element::{ElementType, Op};
use crate::error::Result;
use crate::layout::Side;
use crate::memory::Region;

/// The source of a kernel in `kernels/` that follows `lines.cu`.
macro_rules! after_lines {
    ($file:literal) => {
        concat!(
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/rect.cu")),
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/lines.cu")),
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $file))
        )
    };
}

pub(super) use after_lines;

/// The threads in a block of those kernels.
pub(super) const THREADS: usize = 256;
/// The host reads so many lines side by side, which fills the cache lines that it touches.
pub(super) const BAND: usize = 16;
/// And so many elements of each at a time.
pub(super) const PIECE: usize = 256;

/// A function of such a source, for matrices of one type.
pub(super) fn function(source: &'static str, name: &'static str, element: ElementType) -> Function {
    Function {
        source,
        name,
        options: vec![format!("-DELEMENT_{}", element.to_string().to_uppercase())],
        cuda_target: None,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Lines<'a> {
    pub region: Region<'a>,
    pub element: ElementType,
    pub rows_are_lines: bool,
    pub is_conjugated: bool,
}

impl<'a> Lines<'a> {
    pub fn of(GemmInput { region, element, op }: GemmInput<'a>, side: Side) -> Self {
        Self {
            region,
            element,
            rows_are_lines: (op == Op::N) == (side == Side::A),
            is_conjugated: op == Op::C,
        }
    }

    pub fn count(&self) -> usize {
        if self.rows_are_lines { self.region.rows } else { self.region.width / self.element.size() }
    }

    /// The elements in a line.
    pub fn depth(&self) -> usize {
        if self.rows_are_lines { self.region.width / self.element.size() } else { self.region.rows }
    }

    /// These elements of these lines.
    pub fn part(self, lines: Range<usize>, indices: Range<usize>) -> Self {
        let stored = if self.rows_are_lines { [lines, indices] } else { [indices, lines] };
        Self { region: self.region.cells(stored, self.element.size()), ..self }
    }

    pub fn for_kernel(&self, queue: &Queue<'_, 'a>) -> Result<KernelLines> {
        Ok(KernelLines {
            rect: queue.rect(self.region)?,
            count: self.count(),
            depth: self.depth(),
            rows_are_lines: self.rows_are_lines.into(),
            is_conjugated: self.is_conjugated.into(),
        })
    }
}

/// [`Lines`] as the argument of a kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct KernelLines {
    rect: DeviceRect,
    pub count: usize,
    pub depth: usize,
    rows_are_lines: usize,
    is_conjugated: usize,
}

/// Up to [`PIECE`] neighbouring elements of a line.
pub(super) struct Piece<'p> {
    pub line: usize,
    /// The index in the line of the first.
    pub start: usize,
    pub re: &'p [f64],
    /// Empty for a real type.
    pub im: &'p [f64],
}

impl KernelLines {
    /// The threads that share a line in a `Walk` of `kernels/lines.cu`.
    pub fn lanes(&self) -> usize {
        if self.rows_are_lines != 0 { 32 } else { THREADS / 32 }
    }

    /// The launch of a kernel that makes such a walk, in segments of `span` elements.
    pub fn walk(&self, span: usize) -> Launch {
        Launch::covering(THREADS * self.count.div_ceil(THREADS / self.lanes()) * self.depth.div_ceil(span))
    }

    /// Visits these elements of the [`BAND`] lines from `first_line` on, as far as they exist.
    ///
    /// # Safety
    /// The lines must be valid host memory of type `element` that nothing writes.
    pub unsafe fn read_band(
        &self,
        element: ElementType,
        first_line: usize,
        indices: Range<usize>,
        visit: &mut dyn FnMut(Piece<'_>),
    ) {
        let band = first_line..self.count.min(first_line + BAND);
        // SAFETY: passed on to the caller.
        unsafe {
            match element {
                ElementType::F16 => self.read::<f16, 1>(band, indices, visit),
                ElementType::Bf16 => self.read::<bf16, 1>(band, indices, visit),
                ElementType::F32 => self.read::<f32, 1>(band, indices, visit),
                ElementType::F64 => self.read::<f64, 1>(band, indices, visit),
                ElementType::C64 => self.read::<f32, 2>(band, indices, visit),
                ElementType::C128 => self.read::<f64, 2>(band, indices, visit),
                other => unreachable!("no product has operands of {other}"),
            }
        }
    }

    unsafe fn read<Real: Copy + Into<f64>, const PARTS: usize>(
        &self,
        band: Range<usize>,
        indices: Range<usize>,
        visit: &mut dyn FnMut(Piece<'_>),
    ) {
        // The padding keeps the lines from mapping to the same few cache sets.
        let stride = PIECE.min(indices.len()) + 8;
        let mut re = vec![0.0; band.len() * stride];
        let mut im = vec![0.0; (PARTS - 1) * re.len()];
        let sign = if self.is_conjugated != 0 { -1.0 } else { 1.0 };
        for start in indices.clone().step_by(PIECE) {
            let piece = start..indices.end.min(start + PIECE);
            // SAFETY: passed on to the caller.
            let row = |index| unsafe { self.rect.row::<[Real; PARTS]>(index) };
            if self.rows_are_lines != 0 {
                for (nth, line) in band.clone().enumerate() {
                    let elements = &row(line)[piece.clone()];
                    re[nth * stride..]
                        .iter_mut()
                        .zip(elements)
                        .for_each(|(re, element)| *re = element[0].into());
                    if PARTS == 2 {
                        let pairs = im[nth * stride..].iter_mut().zip(elements);
                        pairs.for_each(|(im, element)| *im = sign * element[PARTS - 1].into());
                    }
                }
            } else {
                for (at, index) in piece.clone().enumerate() {
                    for (nth, element) in row(index)[band.clone()].iter().enumerate() {
                        re[nth * stride + at] = element[0].into();
                        if PARTS == 2 {
                            im[nth * stride + at] = sign * element[PARTS - 1].into();
                        }
                    }
                }
            }
            for (nth, line) in band.clone().enumerate() {
                let filled = nth * stride..nth * stride + piece.len();
                visit(Piece { line, start, im: im.get(filled.clone()).unwrap_or_default(), re: &re[filled] });
            }
        }
    }
}

#[cfg(test)]
pub(super) const ELEMENTS: [ElementType; 6] = {
    use ElementType::{Bf16, C64, C128, F16, F32, F64};
    [F16, Bf16, F32, F64, C64, C128]
};
