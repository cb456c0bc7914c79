//! Sizes at which work is cut up.

/// Sizes at which work is cut up. Tests lower them, so that small data takes the paths of large.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    /// The most bytes in one MPI message, whose count is 32 bits wide.
    pub message: usize,
    /// The bytes in each stage of a pipelined transfer.
    pub piece: usize,
    /// The most bytes in one HDF5 transfer, or in one trip of a tile through host memory.
    pub slab: usize,
    /// The multiplications from which a GEMM takes the lock of a GPU that ranks share.
    pub locked_gemm: usize,
    /// The multiplications from which a block of C is split over a rank's devices.
    pub split_gemm: usize,
    /// Whether `auto` takes the int8 engine at any size and on any device.
    pub favours_int8: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message: 1 << 30,
            piece: 2 << 20,
            slab: 64 << 20,
            locked_gemm: 1 << 35,
            split_gemm: 1 << 32,
            favours_int8: false,
        }
    }
}
