//! The heat equation in a periodic box, solved by 3-D FFTs over pencils. It reads the field `/u` from one file, and
//! appends a snapshot to another after each step.
//!
//!     cargo build --release --example fft
//!     mpirun -n 4 target/release/examples/fft in.h5 snapshots.h5 10
//!
//! A pencil has one axis whole, and the ranks form a grid over the other two. A transpose rotates the axes, so that the
//! whole one is always last and every 1-D FFT is of a contiguous row: (x, y, z), then (y, z, x), then (z, x, y).

use std::f64::consts::TAU;

use rankweave::ndarray::{Array3, ArrayViewMut3};
use rankweave::num_complex::Complex64;
use rankweave::{
    Comm, Decomposition, DistArray, DistArrayMut, Error, ErrorKind, Grid, Hdf5, NdViewMut, Options,
    PreparedGroup, Result,
};
use rustfft::{FftDirection, FftPlanner};

const TIME_STEP: f64 = 1e-4;

/// A prepared group that holds its source and its target.
type Transpose = PreparedGroup<'static, [Array3<Complex64>; 2]>;

/// A distributed 3-D FFT. Its input and output are both pencils along z.
struct Fft3 {
    /// The three kinds of pencils, each with its axes in their order in memory.
    cuts: Vec<Decomposition>,
    /// From each kind to the next, and from the last back to the first.
    transposes: Vec<Transpose>,
    planner: FftPlanner<f64>,
}

fn zeros(comm: &Comm, cut: &Decomposition) -> Array3<Complex64> {
    let own = cut.piece_shape(comm.rank());
    Array3::zeros([own[0], own[1], own[2]])
}

impl Fft3 {
    fn new(comm: &Comm, [x, y, z]: [usize; 3]) -> Result<Self> {
        let grid = Grid::for_shape(comm.size(), [x, y]);
        let cut = |shape: [usize; 3]| Decomposition::even(&shape, &[grid.rows(), grid.cols(), 1]);
        let cuts = vec![cut([x, y, z])?, cut([y, z, x])?, cut([z, x, y])?];
        let transpose = |kind: usize| {
            let (from, to) = (&cuts[kind], &cuts[(kind + 1) % 3]);
            PreparedGroup::over([zeros(comm, from), zeros(comm, to)], |group, [source, target]| {
                let rotated =
                    DistArray::new(comm, from, NdViewMut::from(source))?.permuted_axes(&[1, 2, 0])?;
                group.redistribute(rotated, DistArrayMut::new(comm, to, target)?);
                Ok(())
            })
        };
        let transposes = (0..3).map(transpose).collect::<Result<_>>()?;
        Ok(Self { cuts, transposes, planner: FftPlanner::new() })
    }

    /// Transforms `field` in place, without normalising it.
    fn run(&mut self, field: &mut Array3<Complex64>, direction: FftDirection) -> Result<()> {
        let mut latest = field.view_mut();
        for transpose in &mut self.transposes {
            let [mut source, _] = transpose.buffers_mut()?;
            source.assign(&latest);
            transform_rows(&mut self.planner, source, direction);
            transpose.run()?;
            [_, latest] = transpose.buffers_mut()?;
        }
        let result = latest.to_owned();
        *field = result;
        Ok(())
    }
}

fn transform_rows(
    planner: &mut FftPlanner<f64>,
    mut pencils: ArrayViewMut3<'_, Complex64>,
    direction: FftDirection,
) {
    let fft = planner.plan_fft(pencils.dim().2, direction);
    for mut row in pencils.rows_mut() {
        fft.process(row.as_slice_mut().expect("the last axis is contiguous"));
    }
}

/// The square of the wave number of mode `index` along an axis of `len` points.
fn wave_number_squared(index: usize, len: usize) -> f64 {
    (TAU * index.min(len - index) as f64).powi(2)
}

fn main() -> Result<()> {
    let comm = Comm::init(&Options::default())?;
    let usage =
        || Error::new(ErrorKind::Invalid, "usage: fft INPUT OUTPUT STEPS, where INPUT has a 3-D dataset /u");
    let [_, input, output, steps] = &Vec::from_iter(std::env::args())[..] else { return Err(usage()) };
    let steps: u32 = steps.parse().map_err(|_| usage())?;
    let input = Hdf5::at(&comm, input);
    let shape: [usize; 3] = input.dims("/u")?.try_into().map_err(|_| usage())?;

    let mut fft = Fft3::new(&comm, shape)?;
    let cut = fft.cuts[0].clone();
    let mut spectrum = zeros(&comm, &cut);
    input.read_array("/u", DistArrayMut::new(&comm, &cut, &mut spectrum)?)?;
    fft.run(&mut spectrum, FftDirection::Forward)?;
    Hdf5::at(&comm, output)
        .with_array("/spectrum", DistArray::new(&comm, &cut, &spectrum)?)
        .attribute("/", "time_step", TIME_STEP)
        .write()?;

    let (start, points) = (cut.piece_start(comm.rank()), shape.iter().product::<usize>() as f64);
    for step in 1..=steps {
        for ((i, j, k), mode) in spectrum.indexed_iter_mut() {
            let along = |axis: usize| wave_number_squared(start[axis] + [i, j, k][axis], shape[axis]);
            *mode *= (-TIME_STEP * (along(0) + along(1) + along(2))).exp();
        }
        let mut field = spectrum.clone();
        fft.run(&mut field, FftDirection::Inverse)?;
        let temperature = field.mapv(|value| value.re / points);
        Hdf5::at(&comm, output)
            .stack("/u", DistArray::new(&comm, &cut, &temperature)?)
            .gzip(4)
            .stack_scalar("/time", f64::from(step) * TIME_STEP)
            .add()?;
    }
    if comm.rank() == 0 {
        println!("{steps} snapshots of {shape:?} are in {output}");
    }
    Ok(())
}
