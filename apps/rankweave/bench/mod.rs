//! `rankweave bench`: each operation beside its baselines, in one process and on the same data.

mod gemm;

use std::time::Instant;

use rankweave::{Comm, Result};

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// SUMMA over all ranks, beside one call of the local GEMM on rank 0; the data is on the device
    Gemm(gemm::Arguments),
}

impl Benchmark {
    pub fn main(&self) -> u8 {
        match self {
            Self::Gemm(arguments) => gemm::main(arguments),
        }
    }
}

/// The median seconds of each method, after one run that is not counted.
///
/// They take turns, forwards and then backwards, so that a device that throttles slows all alike.
fn compare<const N: usize>(
    comm: &Comm,
    repeats: usize,
    methods: [&mut dyn FnMut() -> Result<()>; N],
) -> Result<[f64; N]> {
    let mut seconds = [(); N].map(|()| Vec::new());
    for round in 0..=repeats {
        for place in 0..N {
            let index = if round % 2 == 0 { place } else { N - 1 - place };
            seconds[index].push(time(comm, &mut *methods[index])?);
        }
    }
    Ok(seconds.map(|mut seconds| median(seconds.split_off(1))))
}

/// The seconds that the slowest rank takes for `work`, which all start together.
fn time(comm: &Comm, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    comm.barrier()?;
    let start = Instant::now();
    let outcome = work();
    let own = vec![start.elapsed().as_secs_f64(); comm.size()];
    comm.agree(outcome)?;
    let (ones, mut all) = (vec![1; comm.size()], own.clone());
    comm.all_to_allv(&own, &ones, &mut all, &ones)?;
    Ok(all.into_iter().fold(0.0, f64::max))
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
