//! `rankweave bench`: each operation beside its baselines, in one process and on the same data.

mod alltoallv;
mod baselines;
mod gemm;
mod group;
mod plan;
mod scatter;
mod table;

use std::time::Instant;

use rankweave::{Comm, Reduction, Result};

use crate::launch::{conclude, once};

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// GEMM over all ranks, beside one local GEMM on rank 0, copying, cuBLASXt and ScaLAPACK
    Gemm(gemm::Arguments),
    /// all_to_allv beside MPI's, and on a GPU beside staging, NCCL and a plain copy
    Alltoallv(alltoallv::Arguments),
    /// Many small transfers in one group, beside the same one at a time and MPI's own
    Group(group::Arguments),
    /// Scatter and gather over one process's devices, beside a plain copy; it needs no mpirun
    Scatter(scatter::Arguments),
    /// Checking large plans, and building one rank's part of a built-in one; it needs no mpirun
    Plan(plan::Arguments),
}

impl Benchmark {
    pub fn main(&self) -> u8 {
        match self {
            Self::Gemm(arguments) => gemm::main(arguments),
            Self::Alltoallv(arguments) => alltoallv::main(arguments),
            Self::Group(arguments) => group::main(arguments),
            Self::Scatter(arguments) => scatter::main(arguments),
            Self::Plan(arguments) => once(|| conclude(plan::main(arguments))),
        }
    }
}

type Method<'a> = &'a mut dyn FnMut() -> Result<()>;

/// The median seconds of each method, once it has warmed up.
///
/// They take turns, forwards and then backwards, so that a device that throttles slows all alike.
fn compare(comm: &Comm, repeats: usize, methods: &mut [Method<'_>]) -> Result<Vec<f64>> {
    /// A quick method is timed over as many calls as take this long.
    const SAMPLE_SECONDS: f64 = 5e-3;
    let (count, mut calls) = (methods.len(), vec![1; methods.len()]);
    let mut seconds = vec![Vec::new(); count];
    for round in 0..repeats + 2 {
        for index in (0..count).map(|place| if round % 2 == 0 { place } else { count - 1 - place }) {
            let each =
                time(comm, || (0..calls[index]).try_for_each(|_| methods[index]()))? / calls[index] as f64;
            if round < 2 {
                calls[index] = (SAMPLE_SECONDS / each).clamp(1.0, 1e5) as usize;
            } else {
                seconds[index].push(each);
            }
        }
    }
    Ok(seconds.into_iter().map(median).collect())
}

/// The seconds that the slowest rank takes for `work`, which all start together.
fn time(comm: &Comm, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    comm.barrier()?;
    let start = Instant::now();
    let outcome = work();
    let mut seconds = [start.elapsed().as_secs_f64()];
    comm.agree(outcome)?;
    comm.all_reduce(&mut seconds, Reduction::Max).map(|()| seconds[0])
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    (seconds[(seconds.len() - 1) / 2] + seconds[seconds.len() / 2]) / 2.0
}

/// A value in [-1, 1) with a full mantissa. A GPU draws less power, and so runs faster, on plainer data.
fn noise(index: u64) -> f64 {
    let product =
        u128::from(index ^ 0xa076_1d64_78bd_642f) * u128::from(index.rotate_left(32) ^ 0xe703_7ed1_a0b4_28db);
    ((product >> 64) as i64 ^ product as i64).wrapping_mul(0x2545_f491_4f6c_dd1d) as f64 / i64::MAX as f64
}
