//! The local GEMM, through rocBLAS.

use std::ffi::{c_char, c_int};
use std::sync::LazyLock;

use crate::device::backend::LocalGemm;
use crate::device::gpu::compiler::function;
use crate::device::gpu::vendor::{Blas, ColumnMajor, filled, written};
use crate::element::ElementType;
use crate::error::{Result, error};

type Handle = usize;

type Status = c_int;

/// A pointer to a factor or to a matrix.
type Data = usize;

type Gemm = unsafe extern "C" fn(
    Handle,
    c_int,
    c_int,
    i32,
    i32,
    i32,
    Data,
    Data,
    i32,
    Data,
    i32,
    Data,
    Data,
    i32,
) -> Status;

/// `rocblas_gemm_ex`, which names the types, and writes D = alpha op(A) op(B) + beta C.
type MixedGemm = unsafe extern "C" fn(
    handle: Handle,
    op_a: c_int,
    op_b: c_int,
    m: i32,
    n: i32,
    k: i32,
    alpha: Data,
    a: Data,
    type_a: c_int,
    lda: i32,
    b: Data,
    type_b: c_int,
    ldb: i32,
    beta: Data,
    c: Data,
    type_c: c_int,
    ldc: i32,
    d: Data,
    type_d: c_int,
    ldd: i32,
    compute_type: c_int,
    algorithm: c_int,
    solution: i32,
    flags: u32,
) -> Status;

const MEMORY_ERROR: Status = 5;
/// `rocblas_operation_none`, `_transpose` and `_conjugate_transpose`.
const OPERATIONS: [c_int; 3] = [111, 112, 113];

struct Api {
    version: unsafe extern "C" fn(*mut c_char, usize) -> Status,
    create: unsafe extern "C" fn(*mut Handle) -> Status,
    destroy: unsafe extern "C" fn(Handle) -> Status,
    set_stream: unsafe extern "C" fn(Handle, usize) -> Status,
    sgemm: Gemm,
    dgemm: Gemm,
    cgemm: Gemm,
    zgemm: Gemm,
    mixed_gemm: MixedGemm,
}

/// Its `rocblas_datatype`.
fn data_type(element: ElementType) -> c_int {
    match element {
        ElementType::F16 => 150,
        ElementType::F32 => 151,
        ElementType::I8 => 160,
        ElementType::I32 => 162,
        ElementType::Bf16 => 168,
        other => unreachable!("no mixed GEMM has {other}"),
    }
}

fn api() -> Result<&'static Api> {
    static API: LazyLock<Result<Api>> = LazyLock::new(|| {
        // rocBLAS must be the version that was built for the linked HIP runtime.
        let names: &[_] = match super::runtime::version()?[0] {
            ..=5 => &["librocblas.so.3", "librocblas.so.0", "librocblas.so"],
            6 => &["librocblas.so.4", "librocblas.so"],
            7 => &["librocblas.so.5", "librocblas.so"],
            _ => &["librocblas.so"],
        };
        let library = super::runtime::load(names)
            .ok_or_else(|| error!(Unavailable, "rocBLAS (librocblas.so) was not found"))?;
        // SAFETY: the types are those of rocblas.h.
        unsafe {
            let gemm = |letter| function(library, &format!("rocblas_{letter}gemm"));
            Ok(Api {
                version: function(library, "rocblas_get_version_string")?,
                create: function(library, "rocblas_create_handle")?,
                destroy: function(library, "rocblas_destroy_handle")?,
                set_stream: function(library, "rocblas_set_stream")?,
                sgemm: gemm('s')?,
                dgemm: gemm('d')?,
                cgemm: gemm('c')?,
                zgemm: gemm('z')?,
                mixed_gemm: function(library, "rocblas_gemm_ex")?,
            })
        }
    });
    API.as_ref().map_err(Clone::clone)
}

fn check(call: &str, status: Status) -> Result<()> {
    match status {
        0 => Ok(()),
        MEMORY_ERROR => Err(error!(OutOfMemory, "{call} found no GPU memory")),
        _ => Err(error!(Internal, "{call} failed with status {status}")),
    }
}

pub(super) fn version() -> Result<String> {
    // SAFETY: the buffer is as long as stated.
    written(|text, len| check("rocblas_get_version_string", unsafe { (api()?.version)(text, len as usize) }))
}

/// A rocBLAS handle. It keeps the default modes: f32 has full precision, and alpha and beta are in host memory.
pub(super) struct Rocblas {
    handle: Handle,
    api: &'static Api,
}

impl Rocblas {
    /// # Safety
    /// The stream must outlive it.
    pub unsafe fn new(stream: usize) -> Result<Self> {
        let api = api()?;
        // SAFETY: passed on to the caller.
        unsafe {
            let blas =
                Self { handle: filled(|handle| check("rocblas_create_handle", (api.create)(handle)))?, api };
            check("rocblas_set_stream", (api.set_stream)(blas.handle, stream)).map(|()| blas)
        }
    }
}

impl Blas for Rocblas {
    unsafe fn gemm(&self, gemm: &LocalGemm<'_>) -> Result<()> {
        let ColumnMajor { operand, result, op_a, op_b, sizes, alpha, a, b, beta, c } =
            &ColumnMajor::of(gemm)?;
        let int = |len: usize| {
            i32::try_from(len)
                .map_err(|_| error!(Invalid, "rocBLAS takes no tile with a side of {len} elements"))
        };
        let [op_a, op_b] = [*op_a, *op_b].map(|op| OPERATIONS[op as usize]);
        let [alpha, beta] = [alpha, beta].map(|factor| std::ptr::from_ref::<u128>(factor) as Data);
        let plain = match operand {
            ElementType::F32 => Some(self.api.sgemm),
            ElementType::F64 => Some(self.api.dgemm),
            ElementType::C64 => Some(self.api.cgemm),
            ElementType::C128 => Some(self.api.zgemm),
            _ => None,
        };
        let (m, n, k) = (int(sizes.m)?, int(sizes.n)?, int(sizes.k)?);
        let (lda, ldb, ldc) = (int(a.lead)?, int(b.lead)?, int(c.lead)?);
        let (a, b, c) = (a.address, b.address, c.address);
        // SAFETY, for both: passed on to the caller. The factors are read before the call returns.
        let status = if let Some(call) = plain {
            unsafe { call(self.handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) }
        } else {
            let (call, handle, from, to) =
                (self.api.mixed_gemm, self.handle, data_type(*operand), data_type(*result));
            // The zeros ask for the standard algorithm, with no flags.
            unsafe {
                call(
                    handle, op_a, op_b, m, n, k, alpha, a, from, lda, b, from, ldb, beta, c, to, ldc, c, to,
                    ldc, to, 0, 0, 0,
                )
            }
        };
        check("rocBLAS GEMM", status)
    }
}

impl Drop for Rocblas {
    fn drop(&mut self) {
        // SAFETY: `new` made the handle.
        unsafe { (self.api.destroy)(self.handle) };
    }
}
