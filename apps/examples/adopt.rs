//! Rankweave inside a Rust program that owns MPI, its arrays, its device memory and its stream.
//!
//!     mpirun -n 4 adopt
//!
//! The odd and the even ranks each multiply on a communicator of their own, at the same time.

use rankweave::mpi::collective::SystemOperation;
use rankweave::mpi::topology::Color;
use rankweave::mpi::traits::{Communicator, CommunicatorCollectives};
use rankweave::ndarray::{Array2, ShapeBuilder};
use rankweave::{Comm, DeviceBuffer, DistView, DistViewMut, Gemm, Grid, Layout, Options, Result, ViewMut};

const LEN: usize = 120;

/// The elements of A² that this rank has, and finds wrong.
fn wrong_elements(comm: &Comm, salt: usize) -> Result<usize> {
    let element = |i: usize, j: usize| ((salt + 7 * i + i * j) % 9) as f64 - 4.0;
    let layout = Layout::block_cyclic([LEN; 2], [16; 2], Grid::new(comm.size(), 1)?)?;
    let (shape, global) = (layout.tile_shape(comm.rank()), |(i, j)| layout.global_index(comm.rank(), [i, j]));
    let by_columns =
        Array2::from_shape_fn((shape[0], shape[1]).f(), |at| element(global(at)[0], global(at)[1]));
    let (values, mut c) = (Vec::from_iter(by_columns.iter().copied()), Array2::<f64>::zeros(shape));

    // These two stand for what cudaMalloc and cudaStreamCreate gave the program.
    let (mut memory, own_stream) =
        (DeviceBuffer::<f64>::zeros(comm.device(), values.len())?, comm.device().stream()?);
    let (pointer, handle) = (memory.view_mut().as_ptr().cast_mut(), own_stream.as_raw());
    // SAFETY: the memory and the stream outlive their uses, which follow each other.
    let b = unsafe {
        let tile = ViewMut::from_raw_parts(comm.device(), pointer, shape, shape[1])?;
        comm.device().adopt_stream(handle)?.scope(|queue| queue.copy(&values, tile))?;
        DistView::from_raw_parts(comm, &layout, pointer, shape[1])?
    };
    Gemm::new().run(
        DistView::from_local(comm, &layout, by_columns.view())?,
        b,
        DistViewMut::from_local(comm, &layout, c.view_mut())?,
    )?;

    let expected = |[i, j]: [usize; 2]| (0..LEN).map(|l| element(i, l) * element(l, j)).sum::<f64>();
    Ok(c.indexed_iter().filter(|&(at, &found)| found != expected(global(at))).count())
}

fn main() -> Result<()> {
    let universe = rankweave::mpi::initialize().expect("MPI starts once");
    let (world, mut wrong) = (universe.world(), 0usize);
    let half = world.split_by_color(Color::with_value(world.rank() % 2)).expect("each rank has a colour");
    let own = wrong_elements(&Comm::adopt(&half, &Options::default())?, world.rank() as usize % 2)?;

    // MPI, and the choice of a logger, are still the program's.
    world.all_reduce_into(&own, &mut wrong, SystemOperation::sum());
    assert!(wrong == 0 && log::max_level() == log::LevelFilter::Off, "{wrong} elements are wrong");
    if world.rank() == 0 {
        println!("both products are right");
    }
    Ok(())
}
