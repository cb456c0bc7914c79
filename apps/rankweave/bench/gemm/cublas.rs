//! cuBLAS called directly, in the modes that `Queue::gemm` does not have.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys as cuda;
use rankweave::{Element, Result, View, ViewMut};

use super::case::Case;
use super::peers::{check, function, loaded_cublas};

type Handle = *mut c_void;

type GemmEx = unsafe extern "C" fn(
    handle: Handle,
    op_a: c_int,
    op_b: c_int,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: *const c_void,
    a: *const c_void,
    type_a: c_int,
    lda: c_int,
    b: *const c_void,
    type_b: c_int,
    ldb: c_int,
    beta: *const c_void,
    c: *mut c_void,
    type_c: c_int,
    ldc: c_int,
    compute_type: c_int,
    algorithm: c_int,
) -> c_int;

/// A call's `cudaDataType`s and its `cublasComputeType_t`.
#[derive(Clone, Copy)]
pub struct Types {
    operands: c_int,
    result: c_int,
    compute: c_int,
}

impl Types {
    pub const F16: Self = Self { operands: 2, result: 0, compute: 68 };
    pub const BF16: Self = Self { operands: 14, result: 0, compute: 68 };
    const F64: Self = Self { operands: 1, result: 1, compute: 70 };
}

/// A handle, which lives until the process ends.
pub struct Cublas {
    handle: Handle,
    gemm: GemmEx,
    types: Types,
}

// SAFETY, for every block in it: the types are those of `cublas_api.h`.
impl Cublas {
    /// `None` if Rankweave has not loaded cuBLAS.
    pub fn new(types: Types) -> Result<Option<Self>> {
        let Some(library) = loaded_cublas() else { return Ok(None) };
        let mut handle = null_mut();
        let create =
            unsafe { function::<unsafe extern "C" fn(&mut Handle) -> c_int>(library, "cublasCreate_v2") }?;
        check("cublasCreate", unsafe { create(&mut handle) })?;
        Ok(Some(Self { handle, gemm: unsafe { function(library, "cublasGemmEx") }?, types }))
    }

    /// For f64 by cuBLAS's own emulation in fixed point, wherever it can. That needs cuBLAS 13.1.
    pub fn emulating() -> Result<Option<Self>> {
        const FP64_EMULATED_FIXEDPOINT_MATH: c_int = 8;
        const STRATEGY_EAGER: c_int = 2;
        let (Some(cublas), Some(library)) = (Self::new(Types::F64)?, loaded_cublas()) else {
            return Ok(None);
        };
        for (name, value) in [
            ("cublasSetMathMode", FP64_EMULATED_FIXEDPOINT_MATH),
            ("cublasSetEmulationStrategy", STRATEGY_EAGER),
        ] {
            check(name, unsafe {
                function::<unsafe extern "C" fn(Handle, c_int) -> c_int>(library, name)?(cublas.handle, value)
            })?;
        }
        Ok(Some(cublas))
    }

    /// Multiplies whole matrices on the device, and waits. It is column-major, and so computes C' = op(B)' op(A)'.
    ///
    /// # Safety
    /// The matrices must be of its types.
    pub unsafe fn run<M: Element, T: Element>(
        &self,
        case: Case,
        [a, b]: [View<'_, M>; 2],
        c: ViewMut<'_, T>,
        one: T,
    ) -> Result<()> {
        let Types { operands, result, compute } = self.types;
        let [m, n, k, lda, ldb] =
            [case.m, case.n, case.k, a.shape()[1], b.shape()[1]].map(|len| len as c_int);
        let (op_a, op_b, zero) = (case.op_a as c_int, case.op_b as c_int, T::zeroed());
        let (alpha, beta) = ((&raw const one).cast(), (&raw const zero).cast());
        let (a, b, c) = (a.as_ptr().cast(), b.as_ptr().cast(), c.as_ptr().cast_mut().cast());
        let status = unsafe {
            (self.gemm)(
                self.handle,
                op_b,
                op_a,
                n,
                m,
                k,
                alpha,
                b,
                operands,
                ldb,
                a,
                operands,
                lda,
                beta,
                c,
                result,
                n,
                compute,
                -1,
            )
        };
        check("cublasGemmEx", status)?;
        check("cuCtxSynchronize", unsafe { cuda::cuCtxSynchronize() } as c_int)
    }
}
