//! Density-matrix purification: from a Hamiltonian to the projector on its occupied states, by repeated GEMM.
//!
//!     mpirun -n 4 purification [SITES]
//!
//! The Hamiltonian is a ring of sites whose bonds are weak and strong in turn. Half its states lie below a
//! gap at zero. McWeeny's iteration P <- 3 P² - 2 P³ drives each eigenvalue of P to 0 or 1. The matrices
//! stay in device memory until the end, when the energy is compared with the one known in closed form.

use rankweave::{Comm, DistMatrix, Error, ErrorKind, Gemm, Grid, Layout, Options, Reduction, Result};

const BONDS: [f64; 2] = [1.0, 0.5];

fn main() -> Result<()> {
    let sites = std::env::args()
        .nth(1)
        .and_then(|sites| sites.parse::<usize>().ok())
        .unwrap_or(400)
        .max(4)
        .next_multiple_of(2);
    let comm = Comm::init(&Options::default())?;
    let layout = Layout::blocked([sites; 2], Grid::for_shape(comm.size(), [sites; 2]))?;
    let bond = |from: usize, to: usize| if (from + 1) % sites == to { -BONDS[from % 2] } else { 0.0 };
    let hamiltonian = |i: usize, j: usize| bond(i, j) + bond(j, i);

    // This maps the spectrum into [0, 1], with the occupied states above a half.
    let (width, gap) = (BONDS[0] + BONDS[1], BONDS[0] - BONDS[1]);
    let mut density =
        DistMatrix::from_fn(&comm, &layout, |i, j| (f64::from(i == j) - hamiltonian(i, j) / width) / 2.0)?;
    let (mut square, mut next) = (DistMatrix::zeros(&comm, &layout)?, DistMatrix::zeros(&comm, &layout)?);

    // The eigenvalue at the edge of the gap is the last to converge.
    let (mut slowest, mut steps) = ((1.0 - gap / width) / 2.0, 0);
    while slowest > 1e-15 {
        Gemm::new().run(&density, &density, &mut square)?;
        next.view_mut().assign(&square)?;
        Gemm::new().alpha(-2.0).beta(3.0).run(&square, &density, &mut next)?;
        std::mem::swap(&mut density, &mut next);
        (slowest, steps) = (slowest * slowest * (3.0 - 2.0 * slowest), steps + 1);
    }

    let mut sums = [0.0; 2];
    for ((i, j), value) in density.to_local()?.indexed_iter() {
        let [i, j] = layout.global_index(comm.rank(), [i, j]);
        sums = [sums[0] + value * f64::from(i == j), sums[1] + value * hamiltonian(j, i)];
    }
    comm.all_reduce(&mut sums, Reduction::Sum)?;
    let ([electrons, energy], cells) = (sums, sites / 2);
    let phases = (0..cells).map(|cell| std::f64::consts::TAU * cell as f64 / cells as f64);
    let exact: f64 =
        phases.map(|phase| -(BONDS[0] + BONDS[1] * phase.cos()).hypot(BONDS[1] * phase.sin())).sum();
    if comm.rank() == 0 {
        println!(
            "{steps} steps: {electrons:.6} electrons on {sites} sites, energy {energy:.10}, exact {exact:.10}"
        );
    }
    let is_right = (electrons - cells as f64).abs() < 1e-8 && (energy / exact - 1.0).abs() < 1e-10;
    comm.agree(if is_right {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Verification, "the density matrix is wrong"))
    })
}
