//! One triangle of a square matrix, and a rank's part of it.

use std::ops::Range;

use super::axis::Axis;
use super::index::{GlobalIndex, LocalIndex};

/// The half of a square matrix that a symmetric product reads or writes. Each has the diagonal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// The elements whose column is not after their row.
    Lower,
    /// Those whose column is not before their row.
    Upper,
}

impl Triangle {
    /// The one that holds the same elements in the transpose.
    pub(crate) fn transposed(self) -> Self {
        match self {
            Self::Lower => Self::Upper,
            Self::Upper => Self::Lower,
        }
    }
}

/// A rank's part of a triangle. A rank keeps its columns in order, so in each of its rows that is one range of them, which
/// moves right from row to row.
#[derive(Clone, Copy)]
pub(crate) struct Staircase<'a> {
    pub triangle: Triangle,
    pub rows: &'a Axis,
    pub cols: &'a Axis,
    /// The rank's process row and column.
    pub at: [usize; 2],
}

impl Staircase<'_> {
    /// The local columns of a local row that lie on the diagonal: one or none. If none, they are where it would be.
    pub fn diagonal(&self, row: usize) -> Range<usize> {
        let [process_row, process_col] = self.at;
        let index = self.rows.global(process_row, LocalIndex::new(row)).get();
        let local = |index: usize| self.cols.local(process_col, GlobalIndex::new(index)).get();
        local(index)..local(index + 1)
    }

    /// The local columns of a local row that lie in the triangle.
    pub fn columns(&self, row: usize) -> Range<usize> {
        let [_, process_col] = self.at;
        match self.triangle {
            Triangle::Lower => 0..self.diagonal(row).end,
            Triangle::Upper => self.diagonal(row).start..self.cols.local_len(process_col),
        }
    }

    /// Covers the triangle's part of these local rows and columns with rectangles that do not overlap, and are as large as they
    /// can be. One that crosses the diagonal reaches at most `step` rows or columns beyond it.
    pub fn cover(
        &self,
        rows: Range<usize>,
        cols: Range<usize>,
        step: usize,
        visit: &mut impl FnMut([Range<usize>; 2]),
    ) {
        if rows.is_empty() {
            return;
        }
        let clip =
            |span: Range<usize>| span.start.clamp(cols.start, cols.end)..span.end.clamp(cols.start, cols.end);
        let (first, last) = (clip(self.columns(rows.start)), clip(self.columns(rows.end - 1)));
        let (in_all, in_some) = match self.triangle {
            Triangle::Lower => (first.clone(), first.end..last.end),
            Triangle::Upper => (last.clone(), first.start..last.start),
        };
        let is_fine_enough = rows.len().min(in_some.len()) <= step;
        let whole = if is_fine_enough { first.start..last.end } else { in_all };
        if !whole.is_empty() {
            visit([rows.clone(), whole]);
        }
        if !is_fine_enough {
            // Kernels are fastest on multiples of 16.
            let middle = rows.start + (rows.len() / 2).next_multiple_of(if rows.len() > 32 { 16 } else { 1 });
            self.cover(rows.start..middle, in_some.clone(), step, visit);
            self.cover(middle..rows.end, in_some, step, visit);
        }
    }

    /// About the most elements of a triangle that any rank has.
    pub fn largest(triangle: Triangle, rows: &Axis, cols: &Axis) -> f64 {
        const SAMPLES: usize = 16;
        let elements = |at @ [process_row, _]: [usize; 2]| {
            let (stairs, height) = (Staircase { triangle, rows, cols, at }, rows.local_len(process_row));
            let samples = SAMPLES.min(height);
            let widths =
                (0..samples).map(|sample| stairs.columns((2 * sample + 1) * height / (2 * samples)).len());
            widths.sum::<usize>() as f64 * height as f64 / samples.max(1) as f64
        };
        (0..rows.procs())
            .flat_map(|row| (0..cols.procs()).map(move |col| [row, col]))
            .map(elements)
            .fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn the_cover_has_each_element_of_the_triangle_once_and_little_else() {
        let mut rng = SmallRng::seed_from_u64(5);
        for triangle in [Triangle::Lower, Triangle::Upper].repeat(200) {
            let (len, step) = (rng.random_range(1..200), rng.random_range(1..9));
            let [rows, cols] =
                [(); 2].map(|()| Axis::cyclic(len, rng.random_range(1..4), rng.random_range(1..40)));
            let at @ [process_row, process_col] =
                [&rows, &cols].map(|axis| rng.random_range(0..axis.procs()));
            let (height, width) = (rows.local_len(process_row), cols.local_len(process_col));
            let mut visits = vec![vec![0; width]; height];
            Staircase { triangle, rows: &rows, cols: &cols, at }.cover(
                0..height,
                0..width,
                step,
                &mut |[down, across]| {
                    visits[down]
                        .iter_mut()
                        .for_each(|row| row[across.clone()].iter_mut().for_each(|count| *count += 1));
                },
            );
            let mut wasted = 0;
            for (i, row) in rows.indices(process_row).zip(&visits) {
                for (j, &count) in cols.indices(process_col).zip(row) {
                    let is_inside = if triangle == Triangle::Lower { j <= i } else { j >= i };
                    assert!(count == 1 || count == 0 && !is_inside);
                    wasted += usize::from(count == 1 && !is_inside);
                }
            }
            assert!(wasted <= step * (height + width));
        }
    }
}
