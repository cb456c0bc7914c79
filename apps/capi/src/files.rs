//! Files and jobs.

use std::ffi::{c_char, c_int, c_void};

use hdf5_sys::h5e::{H5E_DEFAULT, H5Eget_auto2, H5Eset_auto2};
use weave::{Comm, DistView, Hdf5, Job, Overrides, Result};

use crate::arguments::{array, natural, optional_text, output, text};
use crate::boundary::exported;
use crate::context::Context;
use crate::elements::with_type;
use crate::header::{rankweave_context, rankweave_matrix};
use crate::matrix::Matrix;

/// Puts back the program's HDF5 error handler when it is dropped. Rankweave reports HDF5's errors itself.
pub struct Quiet {
    handler: hdf5_sys::h5e::H5E_auto2_t,
    client_data: *mut c_void,
}

impl Quiet {
    pub fn new(comm: &Comm) -> Result<Self> {
        // These may be the calls that start HDF5.
        Hdf5::with_mpi(comm, || {
            let _hdf5 = hdf5_sys::LOCK.lock();
            let mut kept = Self { handler: None, client_data: std::ptr::null_mut() };
            // SAFETY, here and in `drop`: these only get and set the handler.
            unsafe {
                H5Eget_auto2(H5E_DEFAULT, &mut kept.handler, &mut kept.client_data);
                H5Eset_auto2(H5E_DEFAULT, None, std::ptr::null_mut());
            }
            kept
        })
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        let _hdf5 = hdf5_sys::LOCK.lock();
        unsafe { H5Eset_auto2(H5E_DEFAULT, self.handler, self.client_data) };
    }
}

/// Runs the job at `job`, with the overrides that `overrides` makes.
unsafe fn run_job(
    context: rankweave_context,
    job: *const c_char,
    output: *const c_char,
    overrides: impl FnOnce() -> Result<Overrides>,
) -> Result<()> {
    let context = Context::of(context)?;
    let _quiet = Quiet::new(&context.comm)?;
    let job = context.agree(|| {
        // SAFETY: see the crate's contract.
        let (job, output) = unsafe { (text("job", job)?, optional_text("output", output)?) };
        Job::load(job, &output.into_iter().fold(overrides()?, Overrides::output))
    })?;
    job.run(&context.comm).map(drop)
}

exported! {
    fn rankweave_dataset_shape(context: rankweave_context, path: *const c_char, dataset: *const c_char, rows: *mut i64, cols: *mut i64) {
        let context = Context::of(context)?;
        let _quiet = Quiet::new(&context.comm)?;
        let (path, dataset, rows, cols) = context.agree(|| Ok((text("path", path)?, text("dataset", dataset)?, output("rows", rows)?, output("cols", cols)?)))?;
        [*rows, *cols] = Hdf5::at(&context.comm, path).shape(dataset)?.map(|len| len as i64);
        Ok(())
    }

    fn rankweave_read(context: rankweave_context, path: *const c_char, dataset: *const c_char, matrix: *const rankweave_matrix) {
        let context = Context::of(context)?;
        let _quiet = Quiet::new(&context.comm)?;
        let comm = &context.comm;
        let (path, dataset, matrix) = context.agree(|| Ok((text("path", path)?, text("dataset", dataset)?, Matrix::of_scalars(comm, "matrix", matrix)?)))?;
        with_type!(scalar matrix.element(), T => Hdf5::at(comm, path).read(dataset, matrix.view::<T>(comm)?))
    }

    fn rankweave_write(context: rankweave_context, path: *const c_char, count: c_int, datasets: *const *const c_char, matrices: *const rankweave_matrix) {
        let context = Context::of(context)?;
        let _quiet = Quiet::new(&context.comm)?;
        let comm = &context.comm;
        let (path, all) = context.agree(|| {
            let count = natural("count", count)?;
            let pairs = array("datasets", datasets, count)?.iter().zip(array("matrices", matrices, count)?);
            let all = pairs.map(|(&name, matrix)| text("datasets", name).and_then(|name| Ok((name, Matrix::of_scalars(comm, name, matrix)?))));
            Ok((text("path", path)?, all.collect::<Result<Vec<_>>>()?))
        })?;
        let add = |file: _, (name, matrix): &(&str, Matrix)| {
            with_type!(scalar matrix.element(), T => Ok(Hdf5::with(file, name, DistView::from(matrix.view::<T>(comm)?))))
        };
        all.iter().try_fold(Hdf5::at(comm, path), add)?.write()
    }

    fn rankweave_run_job(context: rankweave_context, job: *const c_char, output: *const c_char) {
        run_job(context, job, output, || Ok(Overrides::default()))
    }

    fn rankweave_run_job_with(
        context: rankweave_context, job: *const c_char, output: *const c_char, options: *const c_char,
        resume: c_int, force: c_int,
    ) {
        run_job(context, job, output, || {
            let settings = optional_text("options", options)?.unwrap_or_default().split([';', '\n']).map(str::trim);
            let flags = Overrides::default().resume(resume != 0).force(force != 0);
            Ok(settings.filter(|setting| !setting.is_empty()).fold(flags, Overrides::set))
        })
    }
}
