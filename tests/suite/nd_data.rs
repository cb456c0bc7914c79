//! Random arrays of any number of dimensions, and the serial model that they are compared with.

use std::fmt::Debug;

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rankweave::ndarray::{ArrayD, Dimension, IxDyn};
use rankweave::{Comm, Decomposition, Element, NdView, NdViewMut, ViewMut};

use crate::data::{Buffer, PLACES, any_layout};

pub fn noise<T: Element>(rng: &mut SmallRng, shape: &[usize]) -> ArrayD<T> {
    let mut values = vec![T::zeroed(); shape.iter().product()];
    rng.fill(bytemuck::cast_slice_mut::<T, u8>(&mut values));
    ArrayD::from_shape_vec(shape, values).unwrap()
}

pub fn any_permutation(rng: &mut SmallRng, axes: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..axes);
    order.shuffle(rng);
    order
}

/// Mostly a few thousand elements, and now and then none.
pub fn any_shape(rng: &mut SmallRng) -> Vec<usize> {
    let axes = [1, 2, 2, 3, 3, 3, 4, 7][rng.random_range(0..8)];
    let longest = [0, 900, 130, 45, 12, 0, 0, 4][axes];
    (0..axes).map(|_| if rng.random_ratio(1, 40) { 0 } else { rng.random_range(1..=longest) }).collect()
}

/// A decomposition, with the global indices that each rank has along each axis, worked out without it.
pub struct Cut {
    pub decomposition: Decomposition,
    pub indices: Vec<Vec<Vec<usize>>>,
}

impl Cut {
    /// One block for each rank, of even or of any lengths.
    pub fn blocks(rng: &mut SmallRng, ranks: usize, shape: &[usize]) -> Self {
        let (mut grid, mut rest) = (vec![1; shape.len()], ranks);
        while let Some(factor) = (2..=rest).find(|&factor| rest.is_multiple_of(factor)) {
            grid[rng.random_range(0..shape.len())] *= factor;
            rest /= factor;
        }
        let is_even: bool = rng.random();
        let bounds = Vec::from_iter(shape.iter().zip(&grid).map(|(&len, &parts)| {
            let mut bounds =
                Vec::from_iter((0..=parts).map(|part| part * (len / parts) + part.min(len % parts)));
            if !is_even {
                bounds[1..parts].fill_with(|| rng.random_range(0..=len));
                bounds.sort_unstable();
            }
            bounds
        }));
        let lengths =
            Vec::from_iter(bounds.iter().map(|it| Vec::from_iter(it.windows(2).map(|two| two[1] - two[0]))));
        let decomposition =
            if is_even { Decomposition::even(shape, &grid) } else { Decomposition::of_lengths(&lengths) };
        let indices = rankweave::ndarray::indices(&grid[..]).into_iter().map(|position| {
            bounds
                .iter()
                .zip(position.slice())
                .map(|(bounds, &part)| (bounds[part]..bounds[part + 1]).collect())
                .collect()
        });
        Self { decomposition: decomposition.unwrap(), indices: indices.collect() }
    }

    /// The same, or for a matrix often a block-cyclic one.
    pub fn any(rng: &mut SmallRng, ranks: usize, shape: &[usize]) -> Self {
        let (&[rows, cols], true) = (shape, rng.random()) else { return Self::blocks(rng, ranks, shape) };
        let layout = any_layout(rng, ranks, [rows, cols]);
        let indices = (0..ranks).map(|rank| match layout.tile_shape(rank) {
            tile if tile.contains(&0) => tile.map(|len| vec![0; len]).into(),
            [height, width] => vec![
                (0..height).map(|i| layout.global_index(rank, [i, 0])[0]).collect(),
                (0..width).map(|j| layout.global_index(rank, [0, j])[1]).collect(),
            ],
        });
        Self { decomposition: Decomposition::from(&layout), indices: indices.collect() }
    }

    /// The piece of `whole` that `rank` has, between ghost cells of noise.
    pub fn piece<T: Element>(
        &self,
        rng: &mut SmallRng,
        rank: usize,
        whole: &ArrayD<T>,
        ghosts: &[usize],
    ) -> ArrayD<T> {
        let shape =
            Vec::from_iter(self.indices[rank].iter().zip(ghosts).map(|(own, width)| own.len() + 2 * width));
        let mut piece = noise(rng, &shape);
        self.fill(rank, whole, ghosts, &mut piece);
        piece
    }

    /// Sets all but the ghost cells of `piece`.
    pub fn fill<T: Element>(&self, rank: usize, whole: &ArrayD<T>, ghosts: &[usize], piece: &mut ArrayD<T>) {
        for (at, value) in piece.indexed_iter_mut() {
            let global =
                |axis: usize| self.indices[rank][axis].get(at[axis].checked_sub(ghosts[axis])?).copied();
            if let Some(index) = (0..ghosts.len()).map(global).collect::<Option<Vec<_>>>() {
                *value = whole[&index[..]];
            }
        }
    }
}

/// How an array lies in a flat buffer: in any order of the axes, with padding, steps and reversals.
#[derive(Clone, Debug)]
pub struct Strides {
    shape: Vec<usize>,
    /// For each axis of the array, its place among those of the buffer.
    places: Vec<usize>,
    /// For each axis of the array.
    pads: Vec<usize>,
    steps: Vec<isize>,
}

macro_rules! shaped {
    ($NdView:ident, $strides:expr, $flat:expr) => {{
        let Strides { places, pads, steps, .. } = $strides;
        let whole = $NdView::shaped($flat, &$strides.buffer_shape()).permuted_axes(places);
        (0..places.len()).fold(whole, |view, axis| view.slice(axis, pads[axis]..).step(axis, steps[axis]))
    }};
}

impl Strides {
    pub fn any(rng: &mut SmallRng, shape: &[usize]) -> Self {
        let (axes, oddity) = (shape.len(), rng.random_range(0..4));
        let places = if oddity > 0 { any_permutation(rng, axes) } else { (0..axes).collect() };
        let pads =
            (0..axes).map(|_| if oddity > 1 && axes < 5 { rng.random_range(0..3) } else { 0 }).collect();
        let steps = (0..axes)
            .map(|_| if oddity > 2 { [1, 1, -1, 2, -2][rng.random_range(0..5)] } else { 1 })
            .collect();
        Self { shape: shape.into(), places, pads, steps }
    }

    fn buffer_shape(&self) -> Vec<usize> {
        let mut shape = vec![0; self.shape.len()];
        for (axis, &place) in self.places.iter().enumerate() {
            shape[place] = self.pads[axis] + self.shape[axis] * self.steps[axis].unsigned_abs();
        }
        shape
    }

    /// The position in the buffer of the element at `index`.
    fn position(&self, index: &IxDyn, buffer_shape: &[usize]) -> usize {
        let along = |axis: usize| {
            let (step, place) = (self.steps[axis], self.places[axis]);
            let distance = index[axis] * step.unsigned_abs();
            let at = if step > 0 { self.pads[axis] + distance } else { buffer_shape[place] - 1 - distance };
            at * buffer_shape[place + 1..].iter().product::<usize>()
        };
        (0..self.shape.len()).map(along).sum()
    }

    pub fn store<T: Element>(&self, values: &ArrayD<T>, flat: &mut [T]) {
        let buffer_shape = self.buffer_shape();
        values.indexed_iter().for_each(|(index, &value)| flat[self.position(&index, &buffer_shape)] = value);
    }

    pub fn view_mut<'a, T: Element>(&self, flat: ViewMut<'a, T>) -> NdViewMut<'a, T> {
        shaped!(NdViewMut, self, flat)
    }
}

/// An array with any strides in any kind of memory, with noise in its gaps.
pub struct Stored<T> {
    pub strides: Strides,
    pub buffer: Buffer<T>,
    at_first: Vec<T>,
}

impl<T: Element + Debug> Stored<T> {
    pub fn new(comm: &Comm, rng: &mut SmallRng, values: &ArrayD<T>) -> Self {
        let strides = Strides::any(rng, values.shape());
        let (mut at_first, _) = noise(rng, &strides.buffer_shape()).into_raw_vec_and_offset();
        strides.store(values, &mut at_first);
        let buffer = Buffer::new(comm, PLACES[rng.random_range(0..4).min(2)], &at_first);
        Self { strides, buffer, at_first }
    }

    pub fn view(&self) -> NdView<'_, T> {
        shaped!(NdView, &self.strides, self.buffer.view())
    }

    pub fn view_mut(&mut self) -> NdViewMut<'_, T> {
        self.strides.view_mut(self.buffer.view_mut())
    }

    /// Compares the bits of the elements, and sees that the gaps are unchanged.
    #[track_caller]
    pub fn assert_holds(&self, values: &ArrayD<T>, case: &str) {
        let (mut expected, found) = (self.at_first.clone(), self.buffer.to_vec());
        self.strides.store(values, &mut expected);
        let differs = |at: &usize| bytemuck::bytes_of(&found[*at]) != bytemuck::bytes_of(&expected[*at]);
        if let Some(at) = (0..found.len()).find(differs) {
            panic!("{case}: {:?} and not {:?} at {at} of {:?}", found[at], expected[at], self.strides);
        }
    }
}
