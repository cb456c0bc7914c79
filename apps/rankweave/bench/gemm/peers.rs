//! The libraries that a program would otherwise multiply with, loaded where they are installed.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys as cuda;
use libloading::Library;
use libloading::os::unix;
use rankweave::{Comm, Error, ErrorKind, Result, Scalar, ScalarType, View, ViewMut};

use super::super::baselines::Baseline;
use super::super::time;
use super::case::{Case, Role};
use super::data::Whole;

fn load(names: &[&str]) -> Option<&'static Library> {
    // SAFETY: these libraries run no harmful code when they are loaded. They are never unloaded.
    names
        .iter()
        .find_map(|name| unsafe { Library::new(*name) }.ok())
        .map(|library| &*Box::leak(library.into()))
}

/// The cuBLAS that Rankweave has chosen and loaded. Another on the loader's path may not suit the driver.
pub fn loaded_cublas() -> Option<&'static Library> {
    // SAFETY: nothing new is loaded.
    let find = |name| unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    let library = ["libcublas.so.12", "libcublas.so.13", "libcublas.so"].into_iter().find_map(find)?;
    Some(Box::leak(Box::new(library.into())))
}

/// # Safety
/// `F` must be the function's type.
pub unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: passed on to the caller.
    unsafe { library.get::<F>(name) }
        .map(|function| *function)
        .map_err(|cause| Error::new(ErrorKind::Unavailable, cause.to_string()))
}

pub fn check(call: &str, status: c_int) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Internal, format!("{call} failed with status {status}")))
    }
}

/// BLAS's letter for the type.
fn letter<T: Scalar>() -> char {
    match T::TYPE {
        ScalarType::F32 => 's',
        ScalarType::F64 => 'd',
        ScalarType::C64 => 'c',
        _ => 'z',
    }
}

/// The setting with which `run` is quickest. Every rank must call it.
fn best<S: Copy>(comm: &Comm, settings: Vec<S>, mut run: impl FnMut(S) -> Result<f64>) -> Result<S> {
    let timed = settings.into_iter().map(|setting| Ok((run(setting)?, setting))).collect::<Result<Vec<_>>>();
    Ok(comm
        .agree(timed)?
        .into_iter()
        .min_by(|one, other| one.0.total_cmp(&other.0))
        .expect("there are settings")
        .1)
}

/// cuBLASXt on one rank's host memory, at its best block size. It writes `c`.
pub fn cublas_xt<'a, T: Scalar>(
    comm: &Comm,
    case: Case,
    a: View<'a, T>,
    b: View<'a, T>,
    c: ViewMut<'a, T>,
) -> Result<Option<Baseline<'a>>> {
    type Handle = *mut c_void;
    type Gemm<T> = unsafe extern "C" fn(
        Handle,
        c_int,
        c_int,
        usize,
        usize,
        usize,
        &T,
        *const T,
        usize,
        *const T,
        usize,
        &T,
        *mut T,
        usize,
    ) -> c_int;
    let Some(library) = loaded_cublas() else {
        return Ok(None);
    };
    let Case { m, n, k, .. } = case;
    let (mut handle, mut device) = (null_mut(), comm.device().info().ordinal as c_int);
    // SAFETY, here and below: the types are those of `cublasXt.h`, and the views hold the whole matrices.
    let (gemm, set_block) = unsafe {
        check(
            "cublasXtCreate",
            function::<unsafe extern "C" fn(&mut Handle) -> c_int>(library, "cublasXtCreate")?(&mut handle),
        )?;
        let select = function::<unsafe extern "C" fn(Handle, c_int, &mut c_int) -> c_int>(
            library,
            "cublasXtDeviceSelect",
        )?;
        check("cublasXtDeviceSelect", select(handle, 1, &mut device))?;
        (
            function::<Gemm<T>>(library, &format!("cublasXt{}gemm", letter::<T>().to_ascii_uppercase()))?,
            function::<unsafe extern "C" fn(Handle, c_int) -> c_int>(library, "cublasXtSetBlockDim")?,
        )
    };
    // It is column-major, and so computes C' = op(B)' op(A)'.
    let run = move |block| unsafe {
        let (op_a, op_b) = (case.op_a as c_int, case.op_b as c_int);
        let [from_a, from_b] = [a, b].map(|view| view.shape()[1]);
        check("cublasXtSetBlockDim", set_block(handle, block))?;
        check(
            "cublasXtgemm",
            gemm(
                handle,
                op_b,
                op_a,
                n,
                m,
                k,
                &T::one(),
                b.as_ptr(),
                from_b,
                a.as_ptr(),
                from_a,
                &T::zero(),
                c.as_ptr().cast_mut(),
                n,
            ),
        )
    };
    let blocks = [1024, 2048, 4096, 8192, 16384]
        .into_iter()
        .filter(|&block| block == 1024 || block as usize <= m.max(n).max(k));
    let block = best(comm, blocks.collect(), |block| run(block).and_then(|()| time(comm, || run(block))))?;
    log::info!("cuBLASXt is quickest with blocks of {block}");
    Ok(Some(("cublasxt", Box::new(move || run(block)))))
}

/// The driver's own blocking copy, which is what `cudaMemcpy` is.
pub fn plain_copy<T: Scalar>(from: View<'_, T>, to: ViewMut<'_, T>) -> Result<()> {
    // SAFETY: both views are as long and have no gaps, and Rankweave has left its context current.
    check("cuMemcpy", unsafe {
        cuda::cuMemcpy(to.as_ptr() as u64, from.as_ptr() as u64, from.len() * size_of::<T>())
    } as c_int)
}

/// The whole matrices on a device, and one call of its GEMM.
pub fn resident<T: Scalar>(Whole { a, b, c }: &mut Whole<T>, case: Case) -> Result<()> {
    a.comm().device().stream()?.scope(|queue| {
        queue.gemm(T::one(), (a.tile(), case.op_a), (b.tile(), case.op_b), T::zero(), c.tile_mut())
    })
}

/// A rank's part of a ScaLAPACK matrix.
struct LocalArray<T> {
    values: Vec<T>,
    descriptor: [c_int; 9],
}

/// ScaLAPACK on the same values, with its best grid and block size. Every rank must call it.
pub fn scalapack<'a, T: Scalar>(comm: &Comm, case: Case) -> Result<Option<Baseline<'a>>> {
    type Int<'a> = &'a c_int;
    type Matrix<'a> = &'a [c_int; 9];
    type Gemm<T> = unsafe extern "C" fn(
        &c_char,
        &c_char,
        Int,
        Int,
        Int,
        &T,
        *const T,
        Int,
        Int,
        Matrix,
        *const T,
        Int,
        Int,
        Matrix,
        &T,
        *mut T,
        Int,
        Int,
        Matrix,
    );
    // One that is built for another MPI would abort the job.
    let is_open_mpi =
        rankweave::mpi::environment::library_version().is_ok_and(|name| name.contains("Open MPI"));
    let ours = format!("libscalapack-{}.so", if is_open_mpi { "openmpi" } else { "mpich" });
    let library = load(&[&ours, &format!("{ours}.2.2"), "libscalapack.so"]);
    let fits =
        Role::ALL.map(|role| case.shape(role)).iter().all(|[rows, cols]| rows * cols <= c_int::MAX as usize);
    let Ok(library) = comm.agree(library.filter(|_| fits).ok_or(Error::new(ErrorKind::Unavailable, "")))
    else {
        return Ok(None);
    };
    let (ranks, rank) = (comm.size(), comm.rank());
    // SAFETY, here and below: the types are ScaLAPACK's, and each array is as large as its descriptor says.
    let (get, start, gemm) = unsafe {
        if let Ok(set) = function::<unsafe extern "C" fn(c_int)>(library, "openblas_set_num_threads")
            .or_else(|why| function(load(&["libopenblas.so.0"]).ok_or(why)?, "openblas_set_num_threads"))
        {
            set(comm.topology().ranks()[rank].threads as c_int);
        }
        (
            function::<unsafe extern "C" fn(c_int, c_int, &mut c_int)>(library, "Cblacs_get")?,
            function::<unsafe extern "C" fn(&mut c_int, *const c_char, c_int, c_int)>(
                library,
                "Cblacs_gridinit",
            )?,
            function::<Gemm<T>>(library, &format!("p{}gemm_", letter::<T>()))?,
        )
    };
    let set_up = |(rows, block): (usize, usize)| {
        let (grid, mut context) = ([rows, ranks / rows], 0);
        unsafe {
            get(-1, 0, &mut context);
            start(&mut context, c"Row".as_ptr(), grid[0] as c_int, grid[1] as c_int);
        }
        let mut matrices = Role::ALL.map(|role| {
            let (shape, at) = (case.shape(role), [rank / grid[1], rank % grid[1]]);
            let [rows, cols] = [0, 1].map(|dim| {
                Vec::from_iter((0..shape[dim]).filter(|index| index / block % grid[dim] == at[dim]))
            });
            let values: Vec<T> =
                cols.iter().flat_map(|&j| rows.iter().map(move |&i| case.element(role, i, j))).collect();
            let descriptor = [1, context as usize, shape[0], shape[1], block, block, 0, 0, rows.len().max(1)]
                .map(|field| field as c_int);
            LocalArray { values, descriptor }
        });
        move || {
            let [op_a, op_b] = [case.op_a, case.op_b].map(|op| b"NTC"[op as usize] as c_char);
            let [m, n, k] = [case.m, case.n, case.k].map(|len| len as c_int);
            let [a, b, c] = &mut matrices;
            unsafe {
                gemm(
                    &op_a,
                    &op_b,
                    &m,
                    &n,
                    &k,
                    &T::one(),
                    a.values.as_ptr(),
                    &1,
                    &1,
                    &a.descriptor,
                    b.values.as_ptr(),
                    &1,
                    &1,
                    &b.descriptor,
                    &T::zero(),
                    c.values.as_mut_ptr(),
                    &1,
                    &1,
                    &c.descriptor,
                )
            };
            Ok(())
        }
    };
    let grids = (1..=ranks).filter(|&rows| ranks.is_multiple_of(rows));
    let (rows, block) = best(
        comm,
        grids.flat_map(|rows| [32, 64, 128, 256, 512].map(|block| (rows, block))).collect(),
        |setting| time(comm, set_up(setting)),
    )?;
    log::info!("ScaLAPACK is quickest with {rows} process rows and blocks of {block}");
    Ok(Some(("scalapack", Box::new(set_up((rows, block))))))
}
