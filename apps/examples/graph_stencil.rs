//! Heat diffusion on a torus, where a whole time step is one graph: the halo exchange, a kernel and a copy.
//!
//!     cargo build --release --example graph_stencil
//!     mpirun -n 4 target/release/examples/graph_stencil
//!
//! Each rank has a band of rows, with a ghost row above and below. The host only replays the graph.

use std::f64::consts::TAU;

use rankweave::{
    Backend, Comm, DeviceBuffer, Error, ErrorKind, Kernel, Launch, Options, PreparedGroup, Reduction, Result,
    View,
};

const ROWS_PER_RANK: usize = 64;
const COLS: usize = 256;
const CELLS: usize = ROWS_PER_RANK * COLS;
const STEPS: i32 = 200;
const RATE: f64 = 0.2;

/// The same for CUDA and HIP.
const SOURCE: &str = r#"
extern "C" __global__ void diffuse(const double* heat, double* next, int cols, double rate) {
    const int cell = blockIdx.x * blockDim.x + threadIdx.x, col = cell % cols;
    const double* row = heat + cols + cell - col;
    const double around = row[(col + cols - 1) % cols] + row[(col + 1) % cols] + row[col - cols] + row[col + cols];
    next[cell] = row[col] + rate * (around - 4 * row[col]);
}"#;

fn diffuse_on_cpu(heat: &[f64], next: &mut [f64]) {
    for (cell, next) in next.iter_mut().enumerate() {
        let (here, col) = (COLS + cell, cell % COLS);
        let [left, right] = [COLS - 1, 1].map(|step| heat[here - col + (col + step) % COLS]);
        *next = heat[here] + RATE * (left + right + heat[here - COLS] + heat[here + COLS] - 4.0 * heat[here]);
    }
}

fn main() -> Result<()> {
    let comm = Comm::init(&Options::default())?;
    let (device, [above, below]) =
        (comm.device(), [comm.size() - 1, 1].map(|step| (comm.rank() + step) % comm.size()));
    let [down, across] = [ROWS_PER_RANK * comm.size(), COLS].map(|len| TAU / len as f64);
    let height = |cell: usize| {
        (down * (comm.rank() * ROWS_PER_RANK + cell / COLS) as f64 + across * (cell % COLS) as f64).sin()
    };
    let wave = Vec::from_iter((0..CELLS).map(height));

    let heat = DeviceBuffer::from_slice(device, &[&[0.0; COLS][..], &wave, &[0.0; COLS]].concat())?;
    let mut halo = PreparedGroup::over(heat, |group, heat| {
        let (top_ghosts, rest) = heat.split_at(COLS);
        let (own, bottom_ghosts) = rest.split_at(CELLS);
        let own = View::from(own);
        group.send(&comm, above, 0, own.slice(..COLS));
        group.send(&comm, below, 1, own.slice(CELLS - COLS..));
        group.recv(&comm, below, 0, bottom_ghosts);
        group.recv(&comm, above, 1, top_ghosts);
        Ok(())
    })?;
    let mut next = DeviceBuffer::<f64>::zeros(device, CELLS)?;
    let kernel = (device.info().backend != Backend::Cpu)
        .then(|| Kernel::compile(device, SOURCE, "diffuse", &[]))
        .transpose()?;

    let heat = device.stream()?.chain(|chain| {
        let ((halo, heat), next) = (chain.group(&mut halo)?, chain.buffer(&mut next)?);
        let own = heat.slice(COLS..COLS + CELLS);
        // If NCCL is to carry a group, it must be enqueued once before it is captured.
        chain.enqueue(halo)?;
        let step = chain.capture(|chain| {
            chain.enqueue(halo)?;
            match &kernel {
                // SAFETY: these are the kernel's arguments, and it has a thread for each cell.
                Some(kernel) => unsafe {
                    chain.launch(
                        kernel,
                        Launch::covering(CELLS),
                        &[heat.into(), next.into(), (COLS as i32).into(), RATE.into()],
                    )
                },
                None => chain.run_on_cpu(move |memory| diffuse_on_cpu(memory.read(heat), memory.write(next))),
            }?;
            chain.copy(next, own)
        })?;
        (0..STEPS).try_for_each(|_| chain.replay(step))?;
        chain.to_vec(own)
    })?;

    // A plane wave keeps its shape, and decays by a known factor in each step.
    let decay = (1.0 - RATE * (4.0 - 2.0 * down.cos() - 2.0 * across.cos())).powi(STEPS);
    let mut error = [heat.iter().zip(&wave).map(|(found, first)| (found - decay * first).abs()).sum::<f64>()];
    comm.all_reduce(&mut error, Reduction::Sum)?;
    if comm.rank() == 0 {
        println!(
            "after {STEPS} replays the wave is at {decay:.6} of its height; the summed error is {:.1e}",
            error[0]
        );
    }
    if error[0] < 1e-8 {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Verification, "the wave has lost its shape"))
    }
}
