//! The local GEMM, through cuBLAS.

use std::sync::Arc;

use cudarc::cublas::sys::{self, cublasOperation_t as Operation, cublasStatus_t as Status};
use cudarc::driver::sys::CUstream;

use super::{Context, Raw};
use crate::device::backend::LocalGemm;
use crate::device::region::Region;
use crate::element::{Op, Scalar, ScalarType};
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

/// A cuBLAS handle bound to one stream. It keeps the default math mode, in which f32 is true f32.
pub(super) struct Blas {
    raw: Raw<sys::cublasContext>,
    context: Arc<Context>,
}

impl Blas {
    pub fn new(context: &Arc<Context>, stream: CUstream) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the context is current, and the stream outlives the handle.
        unsafe {
            check("cublasCreate", sys::cublasCreate_v2(&mut raw))?;
            let blas = Self { raw: Raw(raw), context: context.clone() };
            check("cublasSetStream", sys::cublasSetStream_v2(raw, stream.cast()))?;
            Ok(blas)
        }
    }

    /// cuBLAS is column-major and so sees each matrix transposed: it computes C' = op(B)' op(A)'.
    ///
    /// # Safety
    /// As for [`RawQueue::gemm`](crate::device::backend::RawQueue::gemm).
    pub unsafe fn gemm(&self, gemm: &LocalGemm<'_>) -> Result<()> {
        let [m, n, k] = gemm.dimensions().map(|dimension| dimension as i64);
        let lead = |region: Region<'_>| (region.pitch.max(region.width) / gemm.scalar.size()) as i64;
        let operation = |op| match op {
            Op::N => Operation::CUBLAS_OP_N,
            Op::T => Operation::CUBLAS_OP_T,
            Op::C => Operation::CUBLAS_OP_C,
        };
        let ((a, op_a), (b, op_b), c) = (gemm.a, gemm.b, gemm.c);
        macro_rules! call {
            ($function:ident, $T:ty) => {{
                // cuBLAS's complex types are aligned to their whole size.
                #[repr(align(16))]
                struct Aligned($T);
                let [alpha, beta] = [gemm.alpha, gemm.beta].map(|value| Aligned(<$T>::narrow(value)));
                // SAFETY: passed on to the caller. The scalars are read before the call returns.
                unsafe {
                    sys::$function(
                        self.raw.0,
                        operation(op_b),
                        operation(op_a),
                        n,
                        m,
                        k,
                        (&raw const alpha.0).cast(),
                        b.address as *const _,
                        lead(b),
                        a.address as *const _,
                        lead(a),
                        (&raw const beta.0).cast(),
                        c.address as *mut _,
                        lead(c),
                    )
                }
            }};
        }
        let status = match gemm.scalar {
            ScalarType::F32 => call!(cublasSgemm_v2_64, f32),
            ScalarType::F64 => call!(cublasDgemm_v2_64, f64),
            ScalarType::C64 => call!(cublasCgemm_v2_64, num_complex::Complex32),
            ScalarType::C128 => call!(cublasZgemm_v2_64, num_complex::Complex64),
        };
        check("cuBLAS GEMM", status)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: `new` made the handle.
        self.context.release(|| check("cublasDestroy", unsafe { sys::cublasDestroy_v2(self.raw.0) }));
    }
}
