//! Where an array's elements are, and the views of them that Rankweave takes.
//!
//! # Safety
//! An `Array` is no borrow. Whoever makes a view of one keeps the memory alive for as long as the view is used, and makes a
//! mutable view only of an array that may be written.

use std::ops::Range;

use rankweave::{Device, Element, NdView, NdViewMut, Result, View, ViewMut};
use smallvec::SmallVec;

use crate::dtype::{Class, Dtype, with_type};
use crate::errors::{ensure, invalid};

pub type Shape = SmallVec<[usize; 4]>;
pub type Strides = SmallVec<[isize; 4]>;

#[derive(Clone, Debug)]
pub struct Array {
    /// That of the first element.
    pub address: usize,
    pub shape: Shape,
    /// In bytes.
    pub strides: Strides,
    pub dtype: Dtype,
    /// False for host memory, and on the CPU back end.
    pub is_on_device: bool,
}

/// The strides of a row-major array without gaps.
pub fn dense_strides(shape: &[usize], size: usize) -> Strides {
    let mut strides = Strides::from_elem(size as isize, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].wrapping_mul(shape[axis] as isize);
    }
    strides
}

impl Array {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of the first axis.
    pub fn rows(&self) -> Result<usize> {
        self.shape.first().copied().ok_or_else(|| invalid("an array of no dimensions has no rows"))
    }

    pub fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    /// The elements in a row.
    pub fn width(&self) -> usize {
        self.row_shape().iter().product()
    }

    /// Whether the axes from `first` on are row-major, without gaps.
    fn is_dense_from(&self, first: usize) -> bool {
        let dense = dense_strides(&self.shape, self.dtype.size);
        self.len() == 0
            || (first..dense.len()).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
    }

    pub fn is_dense(&self) -> bool {
        self.is_dense_from(0)
    }

    /// Whether each row is dense, and starts after the end of the one before.
    pub fn has_dense_rows(&self) -> bool {
        let size = self.dtype.size as isize;
        self.is_dense()
            || self.is_dense_from(1)
                && self.strides[0] >= self.width() as isize * size
                && self.strides[0] % size == 0
    }

    /// The same elements with the axes reversed.
    pub fn transposed(&self) -> Self {
        let (shape, strides) = (self.shape.iter().rev().copied(), self.strides.iter().rev().copied());
        Self { shape: shape.collect(), strides: strides.collect(), ..*self }
    }

    /// The same memory with an element size that `with_type!(moved)` takes. Any other becomes a last axis of bytes.
    pub fn movable(mut self) -> Self {
        if !matches!(self.dtype.size, 1 | 2 | 4 | 8 | 16) || self.shape.is_empty() {
            let parts =
                if self.dtype.size.is_power_of_two() && self.dtype.size <= 16 { 1 } else { self.dtype.size };
            self.dtype = Dtype { class: Class::Unsigned, size: self.dtype.size / parts };
            self.shape.push(parts);
            self.strides.push(self.dtype.size as isize);
        }
        self
    }

    /// Refuses the argument `name` unless it is `shape` elements of `dtype`.
    pub fn expect(&self, name: &str, shape: &[usize], dtype: Dtype) -> Result<()> {
        ensure!(
            (&self.shape[..], self.dtype) == (shape, dtype),
            "`{name}` must be {shape:?} {dtype}, and is {:?} {}",
            self.shape,
            self.dtype
        );
        Ok(())
    }

    fn span(&self) -> Range<usize> {
        let mut span = self.address..self.address + self.dtype.size;
        for (&len, &stride) in self.shape.iter().zip(&self.strides) {
            let end = if stride < 0 { &mut span.start } else { &mut span.end };
            *end = end.wrapping_add_signed(stride * (len as isize - 1));
        }
        span
    }

    /// Whether one reaches into the addresses between the other's first and last element.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (self.span(), other.span());
        self.len() > 0 && other.len() > 0 && own.start < others.end && others.start < own.end
    }

    pub fn check_apart(&self, output: &Self) -> Result<()> {
        ensure!(!self.overlaps(output), "the input and the output overlap");
        Ok(())
    }

    /// All elements of a dense array, as one row of `T`.
    pub unsafe fn line<T: Element>(&self, device: &Device) -> Result<ViewMut<'static, T>> {
        debug_assert!(self.is_dense());
        let len = self.len() * self.dtype.size / size_of::<T>();
        // SAFETY, here and below: passed on to the caller.
        unsafe { ViewMut::from_raw_parts(device, self.address as _, [1, len], len) }
    }

    /// A dense array that is only read.
    pub unsafe fn input<T: Element>(&self, device: &Device) -> Result<View<'static, T>> {
        unsafe { self.line(device) }.map(View::from)
    }

    /// An array with [dense rows](Self::has_dense_rows), as a matrix of `T`.
    pub unsafe fn matrix<T: Element>(&self, device: &Device) -> Result<ViewMut<'static, T>> {
        debug_assert!(self.has_dense_rows());
        let width = self.width() * self.dtype.size / size_of::<T>();
        let pitch = if self.is_dense() { width } else { self.strides[0] as usize / size_of::<T>() };
        unsafe { ViewMut::from_raw_parts(device, self.address as _, [self.rows()?, width], pitch) }
    }

    pub unsafe fn strided<T: Element>(&self, device: &Device) -> Result<NdView<'static, T>> {
        unsafe { NdView::from_raw_parts(device, self.address as _, &self.shape, &self.strides) }
    }

    pub unsafe fn strided_mut<T: Element>(&self, device: &Device) -> Result<NdViewMut<'static, T>> {
        unsafe { NdViewMut::from_raw_parts(device, self.address as _, &self.shape, &self.strides) }
    }

    /// Overwrites `to`, which has the same shape and element size.
    pub unsafe fn copy_to(&self, device: &Device, to: &Self) -> Result<()> {
        ensure!(self.dtype.size == to.dtype.size, "cannot copy {} into {}", self.dtype, to.dtype);
        if self.shape == to.shape && self.is_dense() && to.is_dense() {
            let (from, to) = unsafe { (self.input::<u8>(device)?, to.line(device)?) };
            return device.stream()?.scope(|queue| queue.copy(from, to));
        }
        let (from, to) = (self.clone().movable(), to.clone().movable());
        with_type!(moved from.dtype, T => unsafe {
            rankweave::binding::copy_array::<T>(device, from.strided(device)?, to.strided_mut(device)?)
        })
    }
}
