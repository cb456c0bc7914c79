//! Test data, and the plain answers to compare with.

use std::fmt::Debug;

use rand::{Rng, SeedableRng, rngs::SmallRng};
use rankweave::ndarray::Array2;
use rankweave::num_complex::Complex64;
use rankweave::{
    Comm, DeviceBuffer, DistMatrix, Element, ErrorKind, Grid, HostBuffer, Layout, Op, Result, Scalar, View,
    ViewMut,
};

/// Every rank draws the same numbers from it.
pub fn rng(seed: u64) -> SmallRng {
    SmallRng::seed_from_u64(seed)
}

/// A value that tells where it came from.
pub fn stamp(from: usize, to: usize, index: usize) -> u64 {
    let mixed = ((from * 64 + to) as u64) << 40 | index as u64;
    (mixed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Own,
    Pinned,
    Device,
}

pub const PLACES: [Place; 3] = [Place::Own, Place::Pinned, Place::Device];

pub enum Buffer<T> {
    Own(Vec<T>),
    Pinned(HostBuffer<T>),
    Device(DeviceBuffer<T>),
}

impl<T: Element> Buffer<T> {
    pub fn new(comm: &Comm, place: Place, values: &[T]) -> Self {
        match place {
            Place::Own => Self::Own(values.into()),
            Place::Pinned => Self::Pinned(HostBuffer::from_slice(comm.device(), values).unwrap()),
            Place::Device => Self::Device(DeviceBuffer::from_slice(comm.device(), values).unwrap()),
        }
    }

    pub fn view(&self) -> View<'_, T> {
        match self {
            Self::Own(values) => values.into(),
            Self::Pinned(values) => values.view(),
            Self::Device(values) => values.view(),
        }
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        match self {
            Self::Own(values) => values.into(),
            Self::Pinned(values) => values.view_mut(),
            Self::Device(values) => values.view_mut(),
        }
    }

    pub fn to_vec(&self) -> Vec<T> {
        match self {
            Self::Own(values) => values.clone(),
            Self::Pinned(values) => values.to_vec(),
            Self::Device(values) => values.to_vec().unwrap(),
        }
    }
}

/// Fails unless `outcome` is an error of this kind that has all these words.
#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

/// A small whole number, with which products are exact.
pub fn whole<T: Scalar>(rng: &mut SmallRng) -> T {
    T::narrow(Complex64::new(rng.random_range(-4..=4).into(), rng.random_range(-4..=4).into()))
}

pub fn whole_matrix<T: Scalar>(rng: &mut SmallRng, shape: [usize; 2]) -> Array2<T> {
    Array2::from_shape_simple_fn(shape, || whole(rng))
}

/// Any grid, any blocks, and either numbering of the ranks.
pub fn any_layout(rng: &mut SmallRng, ranks: usize, shape: [usize; 2]) -> Layout {
    let divisors: Vec<_> = (1..=ranks).filter(|&rows| ranks.is_multiple_of(rows)).collect();
    let rows = divisors[rng.random_range(0..divisors.len())];
    let (grid, block) = (Grid::new(rows, ranks / rows).unwrap(), [(); 2].map(|()| rng.random_range(1..12)));
    match rng.random_range(0..3) {
        0 => Layout::blocked(shape, grid).unwrap(),
        1 => Layout::block_cyclic(shape, block, grid).unwrap(),
        _ => Layout::block_cyclic([shape[1], shape[0]], block, grid).unwrap().transposed(),
    }
}

pub fn apply<T: Scalar>(op: Op, matrix: &Array2<T>) -> Array2<T> {
    match op {
        Op::N => matrix.clone(),
        Op::T => matrix.t().to_owned(),
        _ => matrix.t().mapv(|value| T::narrow(value.widen().conj())),
    }
}

/// The product by its definition.
pub fn product<T: Scalar>(a: &Array2<T>, b: &Array2<T>) -> Array2<T> {
    Array2::from_shape_fn((a.nrows(), b.ncols()), |(i, j)| {
        (0..a.ncols()).fold(T::zero(), |sum, l| sum + a[[i, l]] * b[[l, j]])
    })
}

/// Compares this rank's tile for equality, which NaN fails.
#[track_caller]
pub fn assert_holds<T: Element + PartialEq + Debug>(matrix: &DistMatrix<T>, expected: &Array2<T>) {
    assert_eq!(matrix.layout().shape(), expected.shape());
    for ((i, j), found) in matrix.to_local().unwrap().indexed_iter() {
        let index = matrix.layout().global_index(matrix.comm().rank(), [i, j]);
        assert_eq!(*found, expected[index], "at {index:?} of {}", matrix.layout());
    }
}
