//! A communicator, from its bootstrap to its closing. Garbage collection never closes one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankweave::binding::{self, Poisoner};
use rankweave::{Backend, Device, Error, ErrorKind, Options};

use crate::errors::{Result, error_of, invalid};
use crate::waiting::{self, Limit, without_gil};
use crate::{memory, process, running};

/// How long a rank that has failed waits for the others to take its error in a collective call, and then to close.
const GRACE: Duration = Duration::from_secs(2);

/// A communicator that is open. Each call, and each group that has started, holds it.
pub struct Open {
    pub comm: rankweave::Comm,
    pub backend: Backend,
    poisoner: Poisoner,
}

impl Open {
    pub fn device(&self) -> &Device {
        self.comm.device()
    }

    pub fn wait<R>(&self, py: Python<'_>, work: impl FnOnce() -> rankweave::Result<R>) -> Result<R> {
        waiting::wait(py, &self.poisoner, None, work)
    }
}

#[pyclass(frozen, module = "rankweave._native")]
pub struct Comm {
    open: Mutex<Option<Arc<Open>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    backend: String,
    #[pyo3(get)]
    device: usize,
}

impl Comm {
    fn of(comm: rankweave::Comm) -> Self {
        let &rankweave::DeviceInfo { backend, ordinal, .. } = comm.device().info();
        let (rank, size, poisoner) = (comm.rank(), comm.size(), Poisoner::of(&comm));
        let open = Some(Arc::new(Open { comm, backend, poisoner }));
        Self { open: open.into(), rank, size, backend: backend.to_string(), device: ordinal }
    }

    pub fn open(&self) -> rankweave::Result<Arc<Open>> {
        self.open.lock().clone().ok_or_else(|| invalid("the communicator has been closed"))
    }
}

impl Drop for Comm {
    /// The package closes every communicator by the end. Only a forked child leaves one open, and must not touch it.
    fn drop(&mut self) {
        std::mem::forget(self.open.get_mut().take());
    }
}

#[pymethods]
impl Comm {
    /// `handle` is that of a communicator in Fortran, or `None` for the world. All ranks raise a `refusal` that one has.
    #[new]
    fn new(py: Python<'_>, handle: Option<i32>, options: &str, refusal: Option<&str>) -> Result<Self> {
        let options = refusal.map_or_else(|| options.parse::<Options>(), |message| Err(invalid(message)));
        let comm = without_gil(py, || {
            let runtime =
                process::runtime(options.as_ref().unwrap_or(&Options::default().backend(Backend::Cpu)))?;
            let Some(handle) = handle else { return runtime.world(&runtime.agree(options)?) };
            // SAFETY: MPI is running, and the handle is from a communicator that the caller holds.
            unsafe {
                let raw = rankweave::mpi::ffi::RSMPI_Comm_f2c(handle);
                rankweave::Comm::adopt_raw(raw, &rankweave::Comm::agree_raw(raw, options)?)
            }
        });
        Ok(Self::of(comm?))
    }

    #[getter]
    fn closed(&self) -> bool {
        self.open.lock().is_none()
    }

    fn split(&self, py: Python<'_>, color: usize, key: usize) -> Result<Self> {
        let open = self.open()?;
        open.wait(py, || open.comm.split(color, key)).map(Self::of)
    }

    /// Raises on all ranks unless all give the same `call`.
    fn agree_on(&self, py: Python<'_>, call: &str) -> Result<()> {
        let open = self.open()?;
        open.wait(py, || binding::agree_on(&open.comm, call))
    }

    /// Takes the place of the collective call that the other ranks are making, and has all raise `error`.
    fn refuse(&self, py: Python<'_>, error: &Bound<'_, PyAny>) -> Result<()> {
        let (open, error) = (self.open()?, error_of(error)?);
        open.wait(py, || open.comm.agree(Err(error)))
    }

    fn counters(&self) -> Result<[(&'static str, u64); 6]> {
        let counted = self.open()?.comm.counters();
        Ok([
            ("operations", counted.operations),
            ("messages", counted.messages),
            ("control_messages", counted.control_messages),
            ("launches", counted.launches),
            ("synchronisations", counted.synchronisations),
            ("bytes_sent", counted.bytes_sent),
        ])
    }

    fn free_idle_memory(&self, py: Python<'_>) -> Result<()> {
        let open = self.open()?;
        without_gil(py, || {
            memory::free_retired()?;
            open.comm.devices().iter().for_each(Device::free_idle_memory);
            Ok(())
        })
    }

    /// Ends this thread's groups, and waits for the other ranks to close. After a `failure` of this rank, they get that
    /// as an error instead. `is_known` says that they have it already.
    fn close(&self, py: Python<'_>, failure: Option<String>, is_known: bool) -> Result<()> {
        let Some(open) = self.open.lock().take() else { return Ok(()) };
        let reason = failure.map(|message| Error::new(ErrorKind::Cancelled, message));
        let limit = reason.map(|reason| Limit { end: Instant::now() + GRACE, reason });
        let (poisoner, mut groups) = (open.poisoner.clone(), running::take_all_of(&open));
        waiting::wait(py, &poisoner, limit.as_ref(), || {
            if let Some(limit) = limit.as_ref().filter(|_| !is_known) {
                drop(open.comm.agree(Err::<(), _>(limit.reason.clone())));
            }
            groups.iter_mut().for_each(running::Taken::end);
            if Arc::into_inner(open).is_none() {
                // This rank cannot come to the closing, so the others must not wait for it.
                poisoner.poison(invalid("the communicator was closed while another thread was using it"));
            }
            memory::free_retired()
        })
    }
}
