//! The local GEMM, through cuBLAS.

use cudarc::cublas::sys::{self, cublasOperation_t as Operation, cublasStatus_t as Status};

use super::super::vendor::{Blas, ColumnMajor, filled};
use crate::device::backend::LocalGemm;
use crate::element::ScalarType;
use crate::error::{Result, error};

fn check(call: &str, status: Status) -> Result<()> {
    match status {
        Status::CUBLAS_STATUS_SUCCESS => Ok(()),
        Status::CUBLAS_STATUS_ALLOC_FAILED => Err(error!(OutOfMemory, "{call} found no GPU memory")),
        _ => Err(error!(Internal, "{call} failed: {status:?}")),
    }
}

pub(super) fn version() -> Result<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: cudarc panics on a missing library, so it is probed first.
    unsafe {
        if !sys::is_culib_present() {
            return Err(error!(Unavailable, "cuBLAS (libcublas.so) was not found"));
        }
        sys::cublasGetProperty(sys::libraryPropertyType::MAJOR_VERSION, &mut major);
        sys::cublasGetProperty(sys::libraryPropertyType::MINOR_VERSION, &mut minor);
    }
    if major < 12 {
        return Err(error!(Unavailable, "cuBLAS is {major}.{minor}; 64-bit sizes need 12.0 or later"));
    }
    Ok(format!("{major}.{minor}"))
}

/// It keeps the default math mode, in which f32 is true f32.
pub(super) struct Cublas(usize);

impl Cublas {
    /// # Safety
    /// The stream must outlive it.
    pub unsafe fn new(stream: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe {
            let blas =
                Self(filled::<usize>(|handle| check("cublasCreate", sys::cublasCreate_v2(handle.cast())))?);
            check("cublasSetStream", sys::cublasSetStream_v2(blas.0 as _, stream as _)).map(|()| blas)
        }
    }
}

impl Blas for Cublas {
    unsafe fn gemm(&self, gemm: &LocalGemm<'_>) -> Result<()> {
        let ColumnMajor { ops, sizes, matrices, factors } = &ColumnMajor::of(gemm);
        let [op_a, op_b] =
            ops.map(|op| [Operation::CUBLAS_OP_N, Operation::CUBLAS_OP_T, Operation::CUBLAS_OP_C][op]);
        let ([m, n, k], [alpha, beta]) =
            (sizes.map(|len| len as i64), factors.each_ref().map(std::ptr::from_ref));
        let [(a, lda), (b, ldb), (c, ldc)] = matrices.map(|[address, lead]| (address, lead as i64));
        macro_rules! call {
            ($function:ident) => {
                // SAFETY: passed on to the caller. The factors are read before the call returns.
                unsafe {
                    sys::$function(
                        self.0 as _,
                        op_a,
                        op_b,
                        m,
                        n,
                        k,
                        alpha.cast(),
                        a as _,
                        lda,
                        b as _,
                        ldb,
                        beta.cast(),
                        c as _,
                        ldc,
                    )
                }
            };
        }
        let status = match gemm.scalar {
            ScalarType::F32 => call!(cublasSgemm_v2_64),
            ScalarType::F64 => call!(cublasDgemm_v2_64),
            ScalarType::C64 => call!(cublasCgemm_v2_64),
            ScalarType::C128 => call!(cublasZgemm_v2_64),
        };
        check("cuBLAS GEMM", status)
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: `new` made the handle.
        unsafe { sys::cublasDestroy_v2(self.0 as _) };
    }
}
