//! The options of `rankweave bench gemm`.

use std::num::NonZeroUsize;

use rankweave::{Gemm, Grid, Layout, Method, Op, Result, Scalar, Strategy, Transfer};

use crate::Common;

#[derive(clap::Args)]
pub struct Arguments {
    /// N or MxNxK, several with commas [default: 16384 on a GPU, 2048 on the CPU]
    #[arg(long, value_delimiter = ',', value_parser = sizes::<3>)]
    pub size: Vec<[usize; 3]>,
    /// Instead, each power of two from 256 to that, in pinned memory: it shows where streaming starts to win
    #[arg(long, conflicts_with = "size")]
    pub sweep: bool,
    /// Where the matrices start and end [default: device]
    #[arg(long)]
    pub memory: Option<Memory>,
    /// Store them by columns, as ScaLAPACK does
    #[arg(long)]
    pub column_major: bool,
    /// How they get from the host to a GPU
    #[arg(long, default_value = "auto")]
    pub transfer: Mode,
    /// Multiply the transpose of A
    #[arg(long)]
    pub transa: bool,
    /// Multiply the transpose of B
    #[arg(long)]
    pub transb: bool,
    /// Time a pipeline of so many products, each with matrices of its own
    #[arg(long, default_value = "1")]
    pub products: NonZeroUsize,
    /// The element type
    #[arg(long, default_value = "f64", ignore_case = true)]
    pub dtype: Dtype,
    /// What multiplies
    #[arg(long, default_value = "auto")]
    pub method: Engine,
    /// Ask for the same bits on any ranks and back end
    #[arg(long)]
    pub reproducible: bool,
    /// Allow TF32
    #[arg(long)]
    pub tf32: bool,
    /// Multiply each element by exp(S x), where x is normally distributed
    #[arg(long, value_name = "S", default_value = "0")]
    pub spread: f64,
    /// Scale k by factors from 2^-G to 2^G in A, and by their inverses in B. A G of 60 fails the int8 engine's guard
    #[arg(long, value_name = "G", default_value = "0")]
    pub grade: f64,
    /// The process grid, PxQ [default: chosen from each matrix's shape]
    #[arg(long, value_parser = sizes::<2>)]
    pub grid: Option<[usize; 2]>,
    /// The block size, N or RxC [default: one block for each rank]
    #[arg(long, value_parser = sizes::<2>)]
    pub block: Option<[usize; 2]>,
    /// The matrix that stays where it is [default: chosen by the cost model, as are the next two]
    #[arg(long, ignore_case = true)]
    pub stationary: Option<Kept>,
    /// The panel width
    #[arg(long)]
    pub panel: Option<NonZeroUsize>,
    /// The panels that travel while one is multiplied
    #[arg(long)]
    pub look_ahead: Option<usize>,
    /// Time only these baselines, several with commas [default: all that apply, but for native, emulated and checked]
    #[arg(long, value_delimiter = ',', value_parser = ["cublas", "rocblas", "faer", "copy", "stream", "library", "cublasxt", "memcpy", "link", "scalapack", "native", "emulated", "checked", "none"])]
    pub baselines: Vec<String>,
    /// Write a timeline of one more run of the last case to this file
    #[arg(long, value_name = "FILE")]
    pub trace: Option<std::path::PathBuf>,
    /// How often to time each method
    #[arg(long, default_value = "9")]
    pub repeats: NonZeroUsize,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Dtype {
    F32,
    F64,
    C64,
    C128,
    F16,
    Bf16,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Engine {
    Auto,
    Native,
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Memory {
    Device,
    /// Rankweave's host memory
    Pinned,
    /// Ordinary ndarray arrays
    Pageable,
    /// From cudaMallocHost
    OwnPinned,
    /// From cudaMalloc
    OwnDevice,
}

impl Memory {
    pub fn is_on_device(self) -> bool {
        matches!(self, Self::Device | Self::OwnDevice)
    }

    /// The kind of Rankweave's memory that is nearest to it.
    pub fn of_library(self) -> Self {
        if self.is_on_device() { Self::Device } else { Self::Pinned }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::Pageable => "pageable",
            Self::OwnPinned => "own pinned",
            Self::OwnDevice => "own device",
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Mode {
    Auto,
    Copy,
    Stream,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kept {
    A,
    B,
    C,
}

/// `N` sizes with an x between them, or one that stands for all.
fn sizes<const N: usize>(text: &str) -> Result<[usize; N], String> {
    let sizes: Option<Vec<_>> =
        text.split('x').map(|size| size.parse().ok().filter(|&size| size > 0)).collect();
    let all =
        sizes.and_then(|sizes| if let [only] = sizes[..] { Some([only; N]) } else { sizes.try_into().ok() });
    all.ok_or_else(|| format!("expected one positive number, or {N} with an x between them"))
}

impl Arguments {
    pub fn gemm<T: Scalar>(&self, op_a: Op, op_b: Op) -> Gemm<T> {
        let strategy = self.stationary.map_or(Strategy::Auto, |kept| {
            [Strategy::KeepA, Strategy::KeepB, Strategy::KeepC][kept as usize]
        });
        let transfer = [Transfer::Auto, Transfer::Copy, Transfer::Stream][self.transfer as usize];
        let method = [Method::Auto, Method::Native, Method::Int8][self.method as usize];
        let gemm = Gemm::new().op_a(op_a).op_b(op_b).strategy(strategy).transfer(transfer);
        let gemm = gemm.method(method).reproducible(self.reproducible).tf32(self.tf32);
        self.look_ahead
            .into_iter()
            .fold(self.panel.iter().fold(gemm, |gemm, width| gemm.panel(width.get())), Gemm::look_ahead)
    }

    /// The layout of a matrix of this shape.
    pub fn layout(&self, ranks: usize, shape: [usize; 2]) -> Result<Layout> {
        let grid = self.grid.map_or(Ok(Grid::for_shape(ranks, shape)), |[p, q]| Grid::new(p, q))?;
        self.block
            .map_or_else(|| Layout::blocked(shape, grid), |block| Layout::block_cyclic(shape, block, grid))
    }

    pub fn wants(&self, baseline: &str) -> bool {
        let is_usual = !["native", "emulated", "checked"].contains(&baseline);
        self.baselines.is_empty() && is_usual || self.baselines.iter().any(|name| name == baseline)
    }
}
