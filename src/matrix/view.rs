//! Borrows of a distributed matrix, or of a rectangle in it.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::{DistMatrix, Tile};
use crate::device::bounded;
use crate::element::Element;
use crate::layout::Layout;

/// A shared borrow of a [`DistMatrix`] or of a sub-matrix.
#[derive(Clone, Debug)]
pub struct DistView<'a, T> {
    pub(crate) tile: Tile<'a>,
    borrow: PhantomData<&'a [T]>,
}

/// An exclusive borrow of a [`DistMatrix`] or of a sub-matrix.
#[derive(Debug)]
pub struct DistViewMut<'a, T> {
    pub(crate) tile: Tile<'a>,
    borrow: PhantomData<&'a mut [T]>,
}

macro_rules! borrowing {
    ($View:ident) => {
        impl<'a, T: Element> $View<'a, T> {
            pub(crate) fn of(tile: Tile<'a>) -> Self {
                Self { tile, borrow: PhantomData }
            }

            /// Which rank holds each element.
            pub fn layout(&self) -> &Layout {
                &self.tile.layout
            }

            /// The sub-matrix with these rows and columns. Nothing moves: its elements stay where
            /// they are.
            ///
            /// # Panics
            /// If a range is outside the matrix.
            pub fn block(self, rows: impl RangeBounds<usize>, cols: impl RangeBounds<usize>) -> Self {
                let [height, width] = self.layout().shape();
                Self::of(self.tile.slice([bounded(rows, height), bounded(cols, width)]))
            }
        }
    };
}

borrowing!(DistView);
borrowing!(DistViewMut);

impl<'a, T: Element> From<&'a DistMatrix<T>> for DistView<'a, T> {
    fn from(matrix: &'a DistMatrix<T>) -> Self {
        matrix.view()
    }
}

impl<'a, T: Element> From<&'a mut DistMatrix<T>> for DistViewMut<'a, T> {
    fn from(matrix: &'a mut DistMatrix<T>) -> Self {
        matrix.view_mut()
    }
}
