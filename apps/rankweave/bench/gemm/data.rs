//! The matrices that `rankweave bench gemm` multiplies, in each kind of memory.

use std::cell::RefCell;

use rankweave::ndarray::Array2;
use rankweave::{
    Comm, DistMatrix, DistView, DistViewMut, Gemm, Layout, Pipeline, Result, Scalar, ScalarType, View,
    ViewMut,
};

use super::arguments::{Arguments, Memory};
use super::case::{Case, Role};
use super::own_memory::CudaTile;

/// Where and how the matrices are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Storage {
    pub memory: Memory,
    pub is_column_major: bool,
}

pub struct Matrix<T> {
    tile: Tile<T>,
    /// That of the transpose, if the matrix is column-major.
    stored: Layout,
    is_column_major: bool,
}

enum Tile<T> {
    Library(DistMatrix<T>),
    Pageable(Array2<T>),
    Cuda(CudaTile<T>),
}

impl<T: Scalar> Matrix<T> {
    pub fn new(
        comm: &Comm,
        arguments: &Arguments,
        Storage { memory, is_column_major }: Storage,
        role: Role,
        case: Case,
    ) -> Result<Self> {
        let layout = comm.agree(arguments.layout(comm.size(), case.shape(role)))?;
        let stored = if is_column_major { layout.transposed() } else { layout };
        let mut matrix = if memory.is_on_device() {
            DistMatrix::zeros(comm, &stored)
        } else {
            DistMatrix::zeros_on_host(comm, &stored)
        }?;
        let value = |i, j| if is_column_major { case.element(role, j, i) } else { case.element(role, i, j) };
        comm.agree(matrix.fill(value))?;
        let tile = match memory {
            Memory::Device | Memory::Pinned => Tile::Library(matrix),
            Memory::Pageable => Tile::Pageable(comm.agree(matrix.to_local())?),
            Memory::OwnPinned | Memory::OwnDevice => {
                Tile::Cuda(comm.agree(CudaTile::new(comm.device(), matrix.tile(), memory.is_on_device()))?)
            }
        };
        Ok(Self { tile, stored, is_column_major })
    }

    pub fn view<'a>(&'a self, comm: &'a Comm) -> Result<DistView<'a, T>> {
        let view = match &self.tile {
            Tile::Library(matrix) => matrix.view(),
            Tile::Pageable(tile) => DistView::from_local(comm, &self.stored, tile.view())?,
            Tile::Cuda(tile) => DistView::from_tile(comm, &self.stored, tile.view()?)?,
        };
        Ok(if self.is_column_major { view.t() } else { view })
    }

    pub fn view_mut<'a>(&'a mut self, comm: &'a Comm) -> Result<DistViewMut<'a, T>> {
        let view = match &mut self.tile {
            Tile::Library(matrix) => matrix.view_mut(),
            Tile::Pageable(tile) => DistViewMut::from_local(comm, &self.stored, tile.view_mut())?,
            Tile::Cuda(tile) => DistViewMut::from_tile(comm, &self.stored, tile.view_mut()?)?,
        };
        Ok(if self.is_column_major { view.t() } else { view })
    }

    /// The row and column in the matrix of an element of this rank's [`tile`](Self::tile).
    pub fn place(&self, rank: usize, local: [usize; 2]) -> [usize; 2] {
        let [i, j] = self.stored.global_index(rank, local);
        if self.is_column_major { [j, i] } else { [i, j] }
    }

    /// As it is stored.
    pub fn tile(&self) -> Result<View<'_, T>> {
        match &self.tile {
            Tile::Library(matrix) => Ok(matrix.tile()),
            Tile::Pageable(tile) => tile.view().try_into(),
            Tile::Cuda(tile) => tile.view(),
        }
    }

    pub fn tile_mut(&mut self) -> Result<ViewMut<'_, T>> {
        match &mut self.tile {
            Tile::Library(matrix) => Ok(matrix.tile_mut()),
            Tile::Pageable(tile) => tile.view_mut().try_into(),
            Tile::Cuda(tile) => tile.view_mut(),
        }
    }
}

/// The whole matrices, on one device.
pub struct Whole<T: Scalar> {
    pub a: DistMatrix<T>,
    pub b: DistMatrix<T>,
    pub c: DistMatrix<T>,
}

/// The matrices of all the products that are timed together.
pub struct Products<T> {
    pub operands: Vec<[Matrix<T>; 2]>,
    pub results: RefCell<Vec<Matrix<T>>>,
}

impl<T: Scalar> Products<T> {
    pub fn new(count: usize, make: impl Fn(Role) -> Result<Matrix<T>>) -> Result<Self> {
        Ok(Self {
            operands: (0..count).map(|_| Ok([make(Role::A)?, make(Role::B)?])).collect::<Result<_>>()?,
            results: RefCell::new((0..count).map(|_| make(Role::C)).collect::<Result<_>>()?),
        })
    }

    pub fn run(&self, comm: &Comm, gemm: Gemm<T>) -> Result<()> {
        let mut results = self.results.borrow_mut();
        if let ([[a, b]], [c]) = (&self.operands[..], &mut results[..]) {
            return gemm.run(a.view(comm)?, b.view(comm)?, c.view_mut(comm)?);
        }
        let mut pipeline = Pipeline::new();
        for ([a, b], c) in self.operands.iter().zip(&mut *results) {
            pipeline.push(gemm, a.view(comm)?, b.view(comm)?, c.view_mut(comm)?);
        }
        pipeline.run()
    }
}

/// Fails unless two tiles, which are sums of `terms` products of numbers below 1, agree but for rounding.
pub fn check_alike<T: Scalar>(comm: &Comm, one: View<'_, T>, other: View<'_, T>, terms: usize) -> Result<()> {
    let (mut rows, mut stream) = ([(); 2].map(|()| vec![T::zero(); one.shape()[1]]), comm.device().stream()?);
    let limit =
        terms as f64 * if matches!(T::TYPE, ScalarType::F64 | ScalarType::C128) { 1e-14 } else { 1e-5 };
    for row in 0..one.shape()[0] {
        let [first, second] = &mut rows;
        stream.scope(|queue| {
            queue.copy(one.block(row..=row, ..), first).and(queue.copy(other.block(row..=row, ..), second))
        })?;
        if !rows[0].iter().zip(&rows[1]).all(|(x, y)| (x.widen() - y.widen()).norm_sqr() <= limit * limit) {
            return Err(rankweave::Error::new(
                rankweave::ErrorKind::Verification,
                format!("a pipelined result is wrong in row {row}"),
            ));
        }
    }
    Ok(())
}
