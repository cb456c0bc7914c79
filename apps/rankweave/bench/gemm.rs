//! `rankweave bench gemm`.

use std::num::NonZeroUsize;

use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{Backend, Comm, DistMatrix, Gemm, Grid, Layout, Op, Result, Scalar};
use serde_json::json;

use super::{compare, noise};
use crate::launch::{Failure, Ranks, launch, say};
use crate::{Common, info};

#[derive(clap::Args)]
pub struct Arguments {
    /// N or MxNxK, several with commas [default: 16384 on a GPU, 2048 on the CPU]
    #[arg(long, value_delimiter = ',', value_parser = sizes::<3>)]
    size: Vec<[usize; 3]>,
    /// The element type
    #[arg(long, default_value = "f64", ignore_case = true)]
    dtype: Dtype,
    /// The process grid, PxQ [default: chosen from the shape]
    #[arg(long, value_parser = sizes::<2>)]
    grid: Option<[usize; 2]>,
    /// The block size, N or RxC [default: one block for each rank]
    #[arg(long, value_parser = sizes::<2>)]
    block: Option<[usize; 2]>,
    /// The panel width [default: chosen for the device]
    #[arg(long)]
    panel: Option<NonZeroUsize>,
    /// How often to time each method
    #[arg(long, default_value = "20")]
    repeats: NonZeroUsize,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Dtype {
    F32,
    F64,
    C64,
    C128,
}

/// `N` sizes with an x between them, or one that stands for all.
fn sizes<const N: usize>(text: &str) -> Result<[usize; N], String> {
    let sizes: Option<Vec<_>> =
        text.split('x').map(|size| size.parse().ok().filter(|&size| size > 0)).collect();
    let all =
        sizes.and_then(|sizes| if let [only] = sizes[..] { Some([only; N]) } else { sizes.try_into().ok() });
    all.ok_or_else(|| format!("expected one positive number, or {N} with an x between them"))
}

pub fn main(arguments: &Arguments) -> u8 {
    let work = |Ranks { comm, .. }: &Ranks, ()| {
        let usual = [[if comm.topology().backend() == Backend::Cuda { 16384 } else { 2048 }; 3]];
        if !arguments.common.json {
            say(info::summary(comm));
            say(format_args!(
                "{:<36} {:>10} {:>9} {:>10} {:>9} {:>6} {:>9}",
                "case",
                "seconds",
                "GFLOP/s",
                baseline_name(comm),
                "GFLOP/s",
                "ratio",
                "residual"
            ));
        }
        let sizes = if arguments.size.is_empty() { &usual[..] } else { &arguments.size };
        let outcome = sizes.iter().try_for_each(|&size| match arguments.dtype {
            Dtype::F32 => measure::<f32>(comm, arguments, size),
            Dtype::F64 => measure::<f64>(comm, arguments, size),
            Dtype::C64 => measure::<Complex32>(comm, arguments, size),
            Dtype::C128 => measure::<Complex64>(comm, arguments, size),
        });
        outcome.map_err(Failure::at_start)
    };
    launch(arguments.common.overrides().options().map(|options| (options, ())), work, |_| None)
}

fn baseline_name(comm: &Comm) -> &'static str {
    if comm.topology().backend() == Backend::Cuda { "cublas" } else { "faer" }
}

/// A, B and C. They hold the same values on any grid.
fn matrices<T: Scalar>(
    comm: &Comm,
    [m, n, k]: [usize; 3],
    grid: Grid,
    block: Option<[usize; 2]>,
) -> Result<[DistMatrix<T>; 3]> {
    let matrix = |seed: u64, shape: [usize; 2]| {
        let layout = block
            .map_or_else(|| Layout::blocked(shape, grid), |block| Layout::block_cyclic(shape, block, grid));
        DistMatrix::from_fn(comm, &comm.agree(layout)?, |i, j| {
            let index = seed << 60 | (2 * (i * shape[1] + j)) as u64;
            T::narrow(Complex64::new(noise(index), noise(index + 1)))
        })
    };
    Ok([matrix(1, [m, k])?, matrix(2, [k, n])?, matrix(3, [m, n])?])
}

fn measure<T: Scalar>(comm: &Comm, arguments: &Arguments, size: [usize; 3]) -> Result<()> {
    let [m, n, k] = size;
    let grid = comm
        .agree(arguments.grid.map_or(Ok(Grid::for_shape(comm.size(), [m, n])), |[p, q]| Grid::new(p, q)))?;
    let [a, b, mut c] = matrices::<T>(comm, size, grid, arguments.block)?;
    let alone = comm.split(comm.rank(), 0)?;
    let whole = (comm.rank() == 0)
        .then(|| Ok((matrices::<T>(&alone, size, Grid::new(1, 1)?, None)?, comm.device().stream()?)));
    let mut whole = comm.agree(whole.transpose())?;
    let mut one_call = || match &mut whole {
        Some(([a, b, c], stream)) => stream.scope(|queue| {
            queue.gemm(T::one(), (a.tile(), Op::N), (b.tile(), Op::N), T::zero(), c.tile_mut())
        }),
        None => Ok(()),
    };
    let gemm = arguments.panel.iter().fold(Gemm::<T>::new(), |gemm, width| gemm.panel(width.get()));

    let medians =
        compare(comm, arguments.repeats.get(), &mut [&mut || gemm.run(&a, &b, &mut c), &mut one_call])?;
    let (seconds, baseline) = (medians[0], medians[1]);
    let residual = gemm.run_checked(&a, &b, &mut c)?;

    let gigaflop = if T::TYPE.is_complex() { 8e-9 } else { 2e-9 } * m as f64 * n as f64 * k as f64;
    let (case, rate, ratio) =
        (format!("gemm {} {m}x{n}x{k} on {grid}", T::TYPE), gigaflop / seconds, baseline / seconds);
    say(match arguments.common.json {
        true => json!({
            "case": case, "seconds": seconds, "baselines": {baseline_name(comm): baseline}, "gflops": rate,
            "residual": residual, "ranks": comm.size(), "backend": comm.topology().backend(), "device": comm.device().info().name,
        })
        .to_string(),
        false => format!(
            "{case:<36} {seconds:>10.6} {rate:>9.1} {baseline:>10.6} {:>9.1} {ratio:>6.3} {residual:>9.1e}",
            gigaflop / baseline
        ),
    });
    Ok(())
}
