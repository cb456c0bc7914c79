//! The local GEMM, through cuBLAS.

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

use libloading::Library;

use super::driver::Version;
use super::toolkit::{Component, Loaded};
use crate::device::backend::LocalGemm;
use crate::device::gpu::compiler::function;
use crate::device::gpu::vendor::{Blas, ColumnMajor, filled};
use crate::element::ElementType;
use crate::error::{Result, error};

type Handle = usize;

type Status = c_int;

/// A pointer to a factor or to a matrix.
type Data = usize;

type Gemm = unsafe extern "C" fn(
    handle: Handle,
    op_a: c_int,
    op_b: c_int,
    m: i64,
    n: i64,
    k: i64,
    alpha: Data,
    a: Data,
    lda: i64,
    b: Data,
    ldb: i64,
    beta: Data,
    c: Data,
    ldc: i64,
) -> Status;

/// `cublasGemmEx`, which names the types.
type MixedGemm = unsafe extern "C" fn(
    handle: Handle,
    op_a: c_int,
    op_b: c_int,
    m: i64,
    n: i64,
    k: i64,
    alpha: Data,
    a: Data,
    type_a: c_int,
    lda: i64,
    b: Data,
    type_b: c_int,
    ldb: i64,
    beta: Data,
    c: Data,
    type_c: c_int,
    ldc: i64,
    compute_type: c_int,
    algorithm: c_int,
) -> Status;

/// Three values of `cublasComputeType_t`.
const COMPUTE_32F: c_int = 68;
const COMPUTE_32I: c_int = 72;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const DEFAULT_ALGORITHM: c_int = -1;
const ALLOC_FAILED: Status = 3;
/// `CUBLAS_OP_N`, `_T` and `_C`.
const OPERATIONS: [c_int; 3] = [0, 1, 2];
/// Two values of `libraryPropertyType`.
const MAJOR_VERSION: c_int = 0;
const MINOR_VERSION: c_int = 1;

struct Api {
    version: Version,
    status_name: unsafe extern "C" fn(Status) -> *const c_char,
    create: unsafe extern "C" fn(*mut Handle) -> Status,
    destroy: unsafe extern "C" fn(Handle) -> Status,
    set_stream: unsafe extern "C" fn(Handle, usize) -> Status,
    sgemm: Gemm,
    dgemm: Gemm,
    cgemm: Gemm,
    zgemm: Gemm,
    mixed_gemm: MixedGemm,
}

/// Its `cudaDataType`.
fn data_type(element: ElementType) -> c_int {
    match element {
        ElementType::F32 => 0,
        ElementType::F16 => 2,
        ElementType::I8 => 3,
        ElementType::C64 => 4,
        ElementType::I32 => 10,
        ElementType::Bf16 => 14,
        other => unreachable!("no mixed GEMM has {other}"),
    }
}

fn examine(library: &Library) -> Result<Version> {
    let mut version = Version::default();
    // SAFETY: the type is that of cublas_api.h.
    unsafe {
        let ask =
            function::<unsafe extern "C" fn(c_int, &mut c_int) -> Status>(library, "cublasGetProperty")?;
        ask(MAJOR_VERSION, &mut version.major);
        ask(MINOR_VERSION, &mut version.minor);
    }
    Ok(version)
}

fn api() -> Result<&'static Api> {
    static API: LazyLock<Result<Api>> = LazyLock::new(|| {
        let Loaded { library, version } =
            Component { name: "cuBLAS", file: "libcublas.so", examine }.load()?;
        // SAFETY: the types are those of cublas_api.h.
        unsafe {
            Ok(Api {
                version,
                status_name: function(library, "cublasGetStatusName")?,
                create: function(library, "cublasCreate_v2")?,
                destroy: function(library, "cublasDestroy_v2")?,
                set_stream: function(library, "cublasSetStream_v2")?,
                sgemm: function(library, "cublasSgemm_v2_64")?,
                dgemm: function(library, "cublasDgemm_v2_64")?,
                cgemm: function(library, "cublasCgemm_v2_64")?,
                zgemm: function(library, "cublasZgemm_v2_64")?,
                mixed_gemm: function(library, "cublasGemmEx_64")?,
            })
        }
    });
    API.as_ref().map_err(Clone::clone)
}

impl Api {
    fn check(&self, call: &str, status: Status) -> Result<()> {
        match status {
            0 => Ok(()),
            ALLOC_FAILED => Err(error!(OutOfMemory, "{call} found no GPU memory")),
            _ => {
                // SAFETY: it returns a constant string.
                let name = unsafe { CStr::from_ptr((self.status_name)(status)) };
                Err(error!(Internal, "{call} failed: {}", name.to_string_lossy()))
            }
        }
    }
}

pub(super) fn version() -> Result<String> {
    api().map(|api| api.version.to_string())
}

/// A cuBLAS handle. It keeps the default math mode, so f32 uses TF32 only where a call allows it.
pub(super) struct Cublas {
    handle: Handle,
    api: &'static Api,
}

impl Cublas {
    /// # Safety
    /// The stream must outlive it.
    pub unsafe fn new(stream: usize) -> Result<Self> {
        let api = api()?;
        // SAFETY: passed on to the caller.
        unsafe {
            let blas =
                Self { handle: filled(|handle| api.check("cublasCreate", (api.create)(handle)))?, api };
            api.check("cublasSetStream", (api.set_stream)(blas.handle, stream)).map(|()| blas)
        }
    }
}

impl Blas for Cublas {
    unsafe fn gemm(&self, gemm: &LocalGemm<'_>) -> Result<()> {
        let ColumnMajor { operand, result, op_a, op_b, sizes, alpha, a, b, beta, c } =
            &ColumnMajor::of(gemm)?;
        let [op_a, op_b] = [*op_a, *op_b].map(|op| OPERATIONS[op as usize]);
        let [m, n, k] = sizes.to_array().map(|len| len as i64);
        let [alpha, beta] = [alpha, beta].map(|factor| std::ptr::from_ref::<u128>(factor) as Data);
        let [(a, lda), (b, ldb), (c, ldc)] = [a, b, c].map(|matrix| (matrix.address, matrix.lead as i64));
        let plain = match operand {
            ElementType::F32 if !gemm.allows_tf32 => Some(self.api.sgemm),
            ElementType::C64 if !gemm.allows_tf32 => Some(self.api.cgemm),
            ElementType::F64 => Some(self.api.dgemm),
            ElementType::C128 => Some(self.api.zgemm),
            _ => None,
        };
        // SAFETY, for both: passed on to the caller. The factors are read before the call returns.
        let status = if let Some(call) = plain {
            unsafe { call(self.handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) }
        } else {
            let compute = match operand {
                ElementType::I8 => COMPUTE_32I,
                ElementType::F16 | ElementType::Bf16 => COMPUTE_32F,
                _ => COMPUTE_32F_FAST_TF32,
            };
            let (call, handle, from, to) =
                (self.api.mixed_gemm, self.handle, data_type(*operand), data_type(*result));
            unsafe {
                call(
                    handle,
                    op_a,
                    op_b,
                    m,
                    n,
                    k,
                    alpha,
                    a,
                    from,
                    lda,
                    b,
                    from,
                    ldb,
                    beta,
                    c,
                    to,
                    ldc,
                    compute,
                    DEFAULT_ALGORITHM,
                )
            }
        };
        self.api.check("cuBLAS GEMM", status)
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: `new` made the handle.
        unsafe { (self.api.destroy)(self.handle) };
    }
}
