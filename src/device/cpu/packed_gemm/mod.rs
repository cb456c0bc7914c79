//! Large products of real matrices on one x86-64 core, by Goto's method.
//!
//! Pieces of both factors are packed in the order in which a kernel reads them. faer packs only one, and so loses up to a third of
//! its speed where the other is transposed, or has a power of two as its stride.

mod kernels;
#[cfg(test)]
mod tests;

use std::ptr::copy_nonoverlapping;

use faer::reborrow::ReborrowMut;
use faer::{MatMut, MatRef};
use kernels::{Kernel, STEP, Tile, WIDTH};

/// The most columns of A in a packed piece. That many rows of a tile's part of B stay in the first-level cache.
const DEPTH: usize = 384;
/// The most columns of B in a packed piece, which stays in the last-level cache.
const BREADTH: usize = 2052;

/// C = alpha A B, or C += alpha A B. C is column-major, and no side is empty.
pub(super) struct Product<'a, T> {
    pub alpha: T,
    pub a: MatRef<'a, T>,
    pub b: MatRef<'a, T>,
    pub c: MatMut<'a, T>,
    /// If not, C is not read.
    pub adds: bool,
}

pub(super) trait Real: Copy + Default {
    /// Does nothing and returns false if it is too small to gain, or if the processor has no kernel.
    fn multiply(product: Product<'_, Self>) -> bool;
}

macro_rules! real {
    ($T:ty, $avx2:ident, $avx512:ident) => {
        impl Real for $T {
            fn multiply(product: Product<'_, Self>) -> bool {
                match (kernels::$avx512(), kernels::$avx2()) {
                    (Some(kernel), _) if product.gains(kernel) => product.run(kernel),
                    (None, Some(kernel)) if product.gains(kernel) => product.run(kernel),
                    _ => return false,
                }
                true
            }
        }
    };
}

real!(f32, f32_avx2, f32_avx512);
real!(f64, f64_avx2, f64_avx512);

/// The length of the equal pieces, of at most about `most`, into which `len` is cut. It is a multiple of `unit`.
fn piece_length(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most)).next_multiple_of(unit)
}

impl<T: Real> Product<'_, T> {
    /// Packing pays if each element is then used often enough, and if few tiles reach over the edge.
    fn gains<const HEIGHT: usize>(&self, _: Kernel<T, HEIGHT>) -> bool {
        let (rows, cols) = self.c.shape();
        let is_filled = 16 * rows >= 15 * rows.next_multiple_of(HEIGHT);
        is_filled && rows >= 8 * HEIGHT && cols >= WIDTH && self.a.ncols() >= 16 && rows * cols >= 4096
    }

    fn run<const HEIGHT: usize>(mut self, kernel: Kernel<T, HEIGHT>) {
        let ((m, n), k) = (self.c.shape(), self.a.ncols());
        assert!(self.a.nrows() == m && self.b.shape() == (k, n) && self.c.row_stride() == 1);
        let depth = piece_length(k, DEPTH, STEP);
        let rows = piece_length(m, kernel.cached_bytes / size_of::<T>() / DEPTH, HEIGHT);
        let cols = piece_length(n, BREADTH, WIDTH);
        let (mut a, mut b) = (Packed::<T, HEIGHT>::new(rows, depth), Packed::<T, WIDTH>::new(cols, depth));
        for left in (0..n).step_by(cols) {
            for start in (0..k).step_by(depth) {
                let (cols, depth) = (cols.min(n - left), depth.min(k - start));
                b.fill(self.b.submatrix(start, left, depth, cols).transpose());
                for top in (0..m).step_by(rows) {
                    let rows = rows.min(m - top);
                    a.fill(self.a.submatrix(top, start, rows, depth));
                    let c = self.c.rb_mut().submatrix_mut(top, left, rows, cols);
                    multiply_packed(kernel, self.alpha, &a, &b, c, self.adds || start > 0);
                }
            }
        }
    }
}

/// `a` holds as many rows as `c` has, and `b` the transpose of as many columns.
fn multiply_packed<T: Real, const HEIGHT: usize>(
    kernel: Kernel<T, HEIGHT>,
    alpha: T,
    a: &Packed<T, HEIGHT>,
    b: &Packed<T, WIDTH>,
    mut c: MatMut<'_, T>,
    adds: bool,
) {
    let ((rows, cols), stride, depth) = (c.shape(), c.col_stride() as usize, a.depth);
    let mut edge = [[T::default(); HEIGHT]; WIDTH];
    for left in (0..cols).step_by(WIDTH) {
        for top in (0..rows).step_by(HEIGHT) {
            let (height, width) = (HEIGHT.min(rows - top), WIDTH.min(cols - left));
            let corner = c.rb_mut().ptr_at_mut(top, left);
            let tile = Tile { a: a.sliver(top), b: b.sliver(left), depth, alpha, adds, c: corner, stride };
            // SAFETY: the slivers are whole, and a tile that reaches over the edge of C goes through a copy.
            unsafe {
                if (height, width) == (HEIGHT, WIDTH) {
                    (kernel.run)(&tile);
                    continue;
                }
                for (index, column) in edge[..width].iter_mut().enumerate().filter(|_| adds) {
                    copy_nonoverlapping(corner.add(index * stride), column.as_mut_ptr(), height);
                }
                (kernel.run)(&Tile { c: edge.as_mut_ptr().cast(), stride: HEIGHT, ..tile });
                for (index, column) in edge[..width].iter().enumerate() {
                    copy_nonoverlapping(column.as_ptr(), corner.add(index * stride), height);
                }
            }
        }
    }
}

#[repr(align(64))]
struct CacheLine(#[expect(dead_code)] [u8; 64]);

/// A copy of a matrix in slivers of `ROWS` rows, each column after column. Zeros fill up the last sliver, and the columns to a
/// multiple of [`STEP`].
struct Packed<T, const ROWS: usize> {
    /// The elements are in its spare capacity.
    memory: Vec<CacheLine>,
    depth: usize,
    element: std::marker::PhantomData<T>,
}

impl<T: Real, const ROWS: usize> Packed<T, ROWS> {
    fn lines(rows: usize, depth: usize) -> usize {
        (rows.next_multiple_of(ROWS) * depth * size_of::<T>()).div_ceil(size_of::<CacheLine>())
    }

    fn new(rows: usize, depth: usize) -> Self {
        Self { memory: Vec::with_capacity(Self::lines(rows, depth)), depth: 0, element: Default::default() }
    }

    /// The sliver that starts with the row `top`.
    fn sliver(&self, top: usize) -> *const T {
        self.memory.as_ptr().cast::<T>().wrapping_add(top * self.depth)
    }

    fn fill(&mut self, from: MatRef<'_, T>) {
        /// The columns that are read side by side: few enough for the processor to prefetch them all.
        const BAND: usize = 8;
        let ((rows, depth), down, across) = (from.shape(), from.row_stride(), from.col_stride());
        let padded = depth.next_multiple_of(STEP);
        assert!(Self::lines(rows, padded) <= self.memory.capacity());
        self.depth = padded;
        let (to, whole) = (self.memory.as_mut_ptr().cast::<[T; ROWS]>(), rows / ROWS);
        let at = |row: usize, col: usize| {
            from.as_ptr().wrapping_offset(row as isize * down + col as isize * across)
        };
        // SAFETY: all reads are within `from`, and there is room for its slivers.
        unsafe {
            if down == 1 {
                for left in (0..depth).step_by(BAND) {
                    for sliver in 0..whole {
                        for col in left..depth.min(left + BAND) {
                            to.add(sliver * padded + col)
                                .write(at(sliver * ROWS, col).cast::<[T; ROWS]>().read());
                        }
                    }
                }
            } else {
                for sliver in 0..whole {
                    for first in (0..ROWS).step_by(BAND) {
                        for col in 0..depth {
                            for row in first..first + BAND.min(ROWS) {
                                to.add(sliver * padded + col)
                                    .cast::<T>()
                                    .add(row)
                                    .write(*at(sliver * ROWS + row, col));
                            }
                        }
                    }
                }
            }
            for col in (0..depth).filter(|_| rows > whole * ROWS) {
                let element =
                    |row| if whole * ROWS + row < rows { *at(whole * ROWS + row, col) } else { T::default() };
                to.add(whole * padded + col).write(std::array::from_fn(element));
            }
            for sliver in 0..rows.div_ceil(ROWS) {
                (depth..padded).for_each(|col| to.add(sliver * padded + col).write([T::default(); ROWS]));
            }
        }
    }
}
