//! Runs one product by itself: brings its matrices into the schedule's layouts and memories, and calls SUMMA.

use std::time::Instant;

use super::aligned::{AlignedProduct, Outcome};
use super::machine::Machine;
use super::problem::Problem;
use super::product::Product;
use super::roles::{PerMatrix, PerOperand};
use super::schedule::{Placement, Schedule};
use super::workspace::sum;
use crate::array::{OwnedTile, Tile, redistribute, transpose};
use crate::comm::Comm;
use crate::device::StagedCopier;
use crate::error::Result;
use crate::layout::{Role, Side};
use crate::memory::{Region, Space};
use crate::progress;

/// A product that the ranks have agreed on, and its matrices, all row-major.
pub(crate) struct GemmCall<'a> {
    pub product: Product,
    /// What its schedule was chosen for.
    pub problem: Problem,
    pub tiles: PerMatrix<Tile<'a>>,
    /// How many products of its pipeline must be complete before each operand is read.
    pub after_products: PerOperand<usize>,
    /// Whether an operand must first be transposed into a temporary. That is so for the conjugate transpose of a
    /// column-major matrix, because BLAS cannot conjugate without transposing.
    pub needs_transpose: PerOperand<bool>,
    /// `None` if there is nothing to multiply.
    pub schedule: Option<Schedule>,
}

impl<'a> GemmCall<'a> {
    pub fn comm(&self) -> &'a Comm {
        self.tiles.c.comm
    }

    /// The bytes of host memory in the whole tiles that it allocates, on the rank that has most.
    pub(super) fn temporaries_on_host(&self) -> usize {
        let size = self.tiles.a.size;
        let transposed = Side::BOTH.into_iter().filter(|&side| self.needs_transpose[side]);
        let transposed = transposed.map(|side| self.tiles[side.role()].layout.max_tile_bytes(size));
        sum(transposed.chain(self.schedule.as_ref().map(Schedule::temporaries_on_host)))
    }

    /// Calls `then` with A and B, transposed if they need to be. Every rank must call it.
    pub fn with_operands<R>(&self, then: impl FnOnce(PerOperand<Tile<'_>>) -> Result<R>) -> Result<R> {
        let transposed = PerOperand { a: self.transposed(Side::A)?, b: self.transposed(Side::B)? };
        then(PerOperand::from_fn(|side| temporary_or(&transposed[side], &self.tiles[side.role()])))
    }

    fn transposed(&self, side: Side) -> Result<Option<OwnedTile>> {
        if !self.needs_transpose[side] {
            return Ok(None);
        }
        let tile = &self.tiles[side.role()];
        let allocated = OwnedTile::new(self.comm(), &tile.layout.transposed(), tile.size, Space::Host);
        let transposed = self.comm().agree_on("gemm", allocated)?;
        transpose(tile, &transposed.borrow())?;
        Ok(Some(transposed))
    }

    /// Runs it, with the operands that [`with_operands`](Self::with_operands) gave. Every rank must call it.
    pub fn run(&self, operands: PerOperand<Tile<'_>>) -> Result<Outcome> {
        let Some(schedule) = &self.schedule else { return self.scale_c().map(|()| Outcome::NO_PRODUCT) };
        let given = PerMatrix { a: operands.a, b: operands.b, c: self.tiles.c.clone() };
        let temporaries = self.allocate(schedule, |matrix| {
            matrix.is_redistributed.then_some(if matrix.on_host { Space::Host } else { Space::Device })
        })?;
        let aligned = PerMatrix::from_fn(|role| temporary_or(&temporaries[role], &given[role]));
        let redistribute_traced =
            |from: &Tile<'_>, to: &Tile<'_>| traced(self.comm(), "redistribute", || redistribute(from, to));
        for role in self.inputs().filter(|&role| schedule.matrices[role].is_redistributed) {
            redistribute_traced(&given[role], &aligned[role])?;
        }
        let outcome = self.run_aligned(schedule, &aligned)?;
        if schedule.matrices.c.is_redistributed {
            redistribute_traced(&aligned.c, &given.c)?;
        }
        Ok(outcome)
    }

    /// Uploads the tiles that are copied whole, multiplies, and downloads C if it is one of them.
    fn run_aligned(&self, schedule: &Schedule, tiles: &PerMatrix<Tile<'_>>) -> Result<Outcome> {
        let comm = self.comm();
        let temporaries = self.allocate(schedule, |matrix| matrix.is_copied.then_some(Space::Device))?;
        let usable = PerMatrix::from_fn(|role| temporary_or(&temporaries[role], &tiles[role]));
        let uploads: Vec<_> = self
            .inputs()
            .filter(|&role| schedule.matrices[role].is_copied)
            .map(|role| TileCopy { from: tiles[role].region, to: usable[role].region })
            .collect();
        if !uploads.is_empty() {
            copy_tiles(comm, "upload", &uploads)?;
        }
        let outcome =
            AlignedProduct { product: self.product, problem: &self.problem, schedule, tiles: usable.clone() }
                .run()?;
        if schedule.matrices.c.is_copied {
            copy_tiles(comm, "download", &[TileCopy { from: usable.c.region, to: tiles.c.region }])?;
        }
        Ok(outcome)
    }

    /// C = beta C.
    fn scale_c(&self) -> Result<()> {
        let c = self.tiles.c.region;
        let stream = self.comm().device().stream_for(c);
        let scaled = stream
            .and_then(|mut stream| stream.scope(|queue| queue.local_gemm(&self.product.beta_times_c(c))));
        self.comm().or_poison(scaled)
    }

    /// The matrices that are read.
    fn inputs(&self) -> impl Iterator<Item = Role> {
        Role::ALL.into_iter().filter(|&role| role != Role::C || self.product.reads_c())
    }

    /// A temporary tile in the schedule's layout for each matrix that `space_for` names a memory for. If one rank
    /// fails, all do.
    fn allocate(
        &self,
        schedule: &Schedule,
        space_for: impl Fn(&Placement) -> Option<Space>,
    ) -> Result<PerMatrix<Option<OwnedTile>>> {
        let allocated = PerMatrix::try_from_fn(|role| {
            let matrix = &schedule.matrices[role];
            let Some(space) = space_for(matrix) else { return Ok(None) };
            let stored = matrix.layout.under(self.product.op(role));
            OwnedTile::new(self.comm(), &stored, self.tiles[role].size, space).map(Some)
        });
        let allocates = schedule.matrices.iter().any(|matrix| space_for(matrix).is_some());
        if allocates { self.comm().agree_on("gemm", allocated) } else { allocated }
    }
}

fn temporary_or<'t>(temporary: &'t Option<OwnedTile>, original: &Tile<'t>) -> Tile<'t> {
    temporary.as_ref().map_or_else(|| original.clone(), OwnedTile::borrow)
}

fn traced(comm: &Comm, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let started = Instant::now();
    work().inspect(|()| comm.monitor().span("whole tiles", started, || name.into()))
}

struct TileCopy<'t> {
    from: Region<'t>,
    to: Region<'t>,
}

/// Copies whole tiles between host and device, and waits for them. `name` is for the trace.
fn copy_tiles(comm: &Comm, name: &str, copies: &[TileCopy<'_>]) -> Result<()> {
    let staging_bytes = Machine::of(comm).staging_bytes;
    comm.or_poison(traced(comm, name, || {
        let mut copier = StagedCopier::new(comm.device(), staging_bytes)?;
        for copy in copies {
            copier.push(copy.from, copy.to);
        }
        progress::block_on(progress::until_true(|| {
            progress::skip_next_sleep();
            copier.has_arrived()
        }))
    }))
}
