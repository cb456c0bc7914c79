//! Heat diffusion on a torus, with the halo exchange hidden behind the interior's update.
//!
//!     cargo build --release --example stencil
//!     mpirun -n 4 target/release/examples/stencil
//!
//! Each rank has a band of columns, so the edges that it sends are strided.

use std::f64::consts::TAU;

use rankweave::ndarray::{Array2, s};
use rankweave::{Comm, Error, ErrorKind, Group, Options, Reduction, Result, View};

const ROWS: usize = 256;
const COLS_PER_RANK: usize = 64;
const STEPS: i32 = 200;
const RATE: f64 = 0.2;

/// The next value of a cell, given its neighbours to the left and right.
fn diffuse(heat: &Array2<f64>, [row, col]: [usize; 2], left: f64, right: f64) -> f64 {
    let around = left + right + heat[[(row + ROWS - 1) % ROWS, col]] + heat[[(row + 1) % ROWS, col]];
    heat[[row, col]] + RATE * (around - 4.0 * heat[[row, col]])
}

fn step(comm: &Comm, heat: &Array2<f64>, next: &mut Array2<f64>) -> Result<()> {
    const LAST: usize = COLS_PER_RANK - 1;
    let [left, right] = [comm.size() - 1, 1].map(|step| (comm.rank() + step) % comm.size());
    let (mut from_left, mut from_right) = ([0.0; ROWS], [0.0; ROWS]);
    let mut group = Group::new();
    group.send(comm, left, 0, View::try_from(heat.slice(s![.., ..1]))?);
    group.send(comm, right, 1, View::try_from(heat.slice(s![.., LAST..]))?);
    group.recv(comm, right, 0, &mut from_right);
    group.recv(comm, left, 1, &mut from_left);
    group.overlap(|flight| {
        for row in 0..ROWS {
            for col in 1..LAST {
                next[[row, col]] = diffuse(heat, [row, col], heat[[row, col - 1]], heat[[row, col + 1]]);
            }
            // Transfers advance only during calls like this one.
            if row % 64 == 0 {
                flight.test();
            }
        }
    })?;
    for row in 0..ROWS {
        next[[row, 0]] = diffuse(heat, [row, 0], from_left[row], heat[[row, 1]]);
        next[[row, LAST]] = diffuse(heat, [row, LAST], heat[[row, LAST - 1]], from_right[row]);
    }
    Ok(())
}

fn main() -> Result<()> {
    let comm = Comm::init(&Options::default())?;
    let [down, across] = [ROWS, COLS_PER_RANK * comm.size()].map(|len| TAU / len as f64);
    let wave = Array2::from_shape_fn((ROWS, COLS_PER_RANK), |(row, col)| {
        (down * row as f64 + across * (comm.rank() * COLS_PER_RANK + col) as f64).sin()
    });
    let (mut heat, mut next) = (wave.clone(), wave.clone());
    for _ in 0..STEPS {
        step(&comm, &heat, &mut next)?;
        std::mem::swap(&mut heat, &mut next);
    }

    // A plane wave keeps its shape, and decays by a known factor in each step.
    let decay = (1.0 - RATE * (4.0 - 2.0 * down.cos() - 2.0 * across.cos())).powi(STEPS);
    let mut error = [(heat - decay * wave).mapv(f64::abs).sum()];
    comm.all_reduce(&mut error, Reduction::Sum)?;
    if comm.rank() == 0 {
        println!(
            "after {STEPS} steps the wave is at {decay:.6} of its height; the summed error is {:.1e}",
            error[0]
        );
    }
    if error[0] < 1e-8 {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Verification, "the wave has lost its shape"))
    }
}
