//! to = alpha from + beta to, for two tiles of one layout. `kernels/blend.cu` is the GPU's side.

use bytemuck::{Pod, Zeroable};
use num_complex::Complex64;
use rayon::prelude::*;

use super::tile::Tile;
use crate::device::{Allocation, BuiltIn, DeviceRect, Function, Launch};
use crate::element::{Scalar, ScalarType, with_scalar};
use crate::error::Result;
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{Staircase, Triangle};
use crate::memory::Region;

#[derive(Clone, Copy)]
pub(crate) struct Blend {
    pub scalar: ScalarType,
    /// With a factor of 0, its tile is not read.
    pub alpha: Complex64,
    pub beta: Complex64,
    /// Whether it takes the conjugates of `from`.
    pub conjugates: bool,
    /// The part that is read and written, if not all.
    pub triangle: Option<Triangle>,
    /// Whether the diagonal of that triangle loses its imaginary parts.
    pub has_real_diagonal: bool,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowSpan {
    start: usize,
    end: usize,
    real_column: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BlendArguments {
    from: DeviceRect,
    to: DeviceRect,
    spans: usize,
    alpha: Complex64,
    beta: Complex64,
    conjugates: u64,
    is_double: u64,
    is_complex: u64,
}

impl Blend {
    /// to = from.
    pub fn copy(scalar: ScalarType) -> Self {
        let (alpha, beta) = (Complex64::ONE, Complex64::ZERO);
        Self { scalar, alpha, beta, conjugates: false, triangle: None, has_real_diagonal: false }
    }

    /// The two are in one kind of memory, and are the same tile or do not overlap. Every rank must call it.
    pub fn run(&self, from: &Tile<'_>, to: &Tile<'_>) -> Result<()> {
        let outcome = if to.region.is_empty() { Ok(()) } else { self.run_here(from, to) };
        to.comm.or_poison(outcome)
    }

    fn spans(&self, tile: &Tile<'_>) -> Vec<RowSpan> {
        let ([height, width], layout) = (tile.shape(), &tile.layout);
        let at = layout.coords(tile.comm.rank());
        let span = |row| {
            let Some(triangle) = self.triangle else {
                return RowSpan { start: 0, end: width, real_column: width };
            };
            let stairs = Staircase { triangle, rows: layout.axis(Rows), cols: layout.axis(Cols), at };
            let real_column = stairs.diagonal(row).next().filter(|_| self.has_real_diagonal).unwrap_or(width);
            let columns = stairs.columns(row);
            RowSpan { start: columns.start, end: columns.end, real_column }
        };
        (0..height).map(span).collect()
    }

    fn run_here(&self, from: &Tile<'_>, to: &Tile<'_>) -> Result<()> {
        let (device, spans) = (to.comm.device(), self.spans(to));
        let on_host = Region::of(bytemuck::cast_slice(&spans));
        let uploaded = to.region.on_device().then(|| Allocation::copy_of(device, on_host)).transpose()?;
        device.stream_for(to.region)?.scope(|queue| {
            let call = BlendArguments {
                from: queue.rect(from.region)?,
                to: queue.rect(to.region)?,
                spans: queue.rect(uploaded.as_ref().map_or(on_host, Allocation::region))?.address,
                alpha: self.alpha,
                beta: self.beta,
                conjugates: self.conjugates.into(),
                is_double: self.scalar.is_double().into(),
                is_complex: self.scalar.is_complex().into(),
            };
            // SAFETY: each span lies within a row of both tiles.
            unsafe { queue.built_in(call) }
        })
    }
}

impl BlendArguments {
    /// # Safety
    /// As for [`BuiltIn::run_on_host`].
    unsafe fn blend_row<T: Scalar>(&self, row: usize) {
        // A factor of 0 hides even a NaN, and a real one cannot turn an infinity into one.
        let scaled = |factor: Complex64, element: Complex64| match factor {
            Complex64::ZERO => factor,
            Complex64 { re, im: 0.0 } => element * re,
            _ => element * factor,
        };
        let term = |element: T| {
            let element = if self.conjugates == 0 { element.widen() } else { element.widen().conj() };
            scaled(self.alpha, element)
        };
        let blended = |from: T, to: T| match self.beta {
            Complex64::ZERO => T::narrow(term(from)),
            beta => T::narrow(term(from) + scaled(beta, to.widen())),
        };
        // SAFETY: passed on to the caller. Only the span is borrowed, since the rest of a row may be in other use.
        unsafe {
            let RowSpan { start, end, real_column } = *(self.spans as *const RowSpan).add(row);
            let part = |rect: DeviceRect| DeviceRect {
                address: rect.address + start * size_of::<T>(),
                width: (end - start) * size_of::<T>(),
                ..rect
            };
            let to = part(self.to).row_mut::<T>(row);
            if self.from.address == self.to.address {
                to.iter_mut().for_each(|to| *to = blended(*to, *to));
            } else {
                to.iter_mut()
                    .zip(part(self.from).row::<T>(row))
                    .for_each(|(to, &from)| *to = blended(from, *to));
            }
            if let Some(element) = real_column.checked_sub(start).and_then(|index| to.get_mut(index)) {
                *element = T::narrow(element.widen().re.into());
            }
        }
    }
}

impl BuiltIn for BlendArguments {
    fn function(&self) -> Function {
        let source = concat!(include_str!("../../kernels/rect.cu"), include_str!("../../kernels/blend.cu"));
        Function { source, options: Vec::new(), name: "blend", cuda_target: None }
    }

    fn launch(&self) -> Launch {
        Launch::new([self.to.rows.min(1 << 16) as u32, 1, 1], [256, 1, 1])
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(self).into()
    }

    unsafe fn run_on_host(&self) {
        let rows = (0..self.to.rows).into_par_iter().with_min_len((1 << 17) / self.to.width.max(1) + 1);
        // SAFETY: passed on to the caller. The rows do not overlap.
        with_scalar!(ScalarType::of(self.is_complex != 0, self.is_double != 0), T => {
            rows.for_each(|row| unsafe { self.blend_row::<T>(row) })
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_compile() {
        BlendArguments::zeroed().function().assert_compiles();
    }
}
