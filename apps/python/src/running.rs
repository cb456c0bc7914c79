//! Groups that have started, or have been prepared.
//!
//! Such a group belongs to its thread, and ending it may wait for other ranks. So Python's object is only a number in that
//! thread's table. If the object is collected, the group goes on and keeps its arrays. A later call removes it once it is idle.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use pyo3::prelude::*;
use rankweave::{Backend, Error, ErrorKind, Flight, Group, PreparedGroup, Status};

use crate::borrow::borrow;
use crate::call::{Owners, Streams, synchronize};
use crate::comm::{Comm, Open};
use crate::errors::{Failure, Result, ensure, invalid};
use crate::loan::Source;
use crate::waiting::without_gil;

/// Adds an operation to a group. It may first make a collective call, and so fail on all ranks.
pub type Recorded = Box<dyn FnOnce(&rankweave::Comm, &mut Group<'static>) -> rankweave::Result<()> + Send>;

/// The same for an operation that only records.
pub fn recorded<R>(
    record: impl FnOnce(&rankweave::Comm, &mut Group<'static>) -> R + Send + 'static,
) -> Recorded {
    Box::new(|comm, group| {
        record(comm, group);
        Ok(())
    })
}

#[derive(Default)]
pub struct Recording {
    pub operations: Vec<Recorded>,
    pub owners: Owners,
}

impl Recording {
    /// Takes the operations. They must have ended before `owners` is dropped.
    pub fn group(&mut self, comm: &rankweave::Comm) -> rankweave::Result<Group<'static>> {
        let mut group = Group::new();
        self.operations.drain(..).try_for_each(|record| record(comm, &mut group)).map(|()| group)
    }
}

enum Work {
    Once(Flight<'static>),
    Prepared(PreparedGroup<'static>),
}

struct Active {
    work: Work,
    open: Arc<Open>,
}

/// The fields drop in this order: the work before its memory.
struct Entry {
    /// `None` once it has been closed.
    active: Option<Active>,
    owners: Owners,
    /// Whether a graph may have captured it, and so may use it at any time.
    is_enqueued: bool,
    /// On the CPU: the failure of an enqueued run, which a GPU would report at the next wait.
    unreported: Option<Error>,
    handle: Weak<()>,
}

type Table = BTreeMap<u64, Rc<RefCell<Entry>>>;

thread_local! {
    /// What is left when the thread ends is leaked.
    static GROUPS: ManuallyDrop<RefCell<Table>> = const { ManuallyDrop::new(RefCell::new(BTreeMap::new())) };
}

/// An entry that has left the table. It holds its arrays until it is dropped, which needs the GIL.
pub struct Taken(Rc<RefCell<Entry>>);

impl Taken {
    /// Cancels what can be cancelled, and waits for the rest.
    pub fn end(&mut self) {
        self.0.borrow_mut().active = None;
    }
}

/// Takes this thread's entries that `is_wanted` picks. It leaves one that is in a call, as it is during a signal handler.
fn take_if(is_wanted: impl Fn(u64, &mut Entry) -> bool) -> Vec<Taken> {
    GROUPS.with(|all| {
        let mut all = all.borrow_mut();
        let is_picked = |(number, entry): (&u64, &Rc<RefCell<Entry>>)| {
            entry.try_borrow_mut().is_ok_and(|mut entry| is_wanted(*number, &mut entry)).then_some(*number)
        };
        let numbers = Vec::from_iter(all.iter().filter_map(is_picked));
        numbers.iter().filter_map(|number| all.remove(number)).map(Taken).collect()
    })
}

pub fn take_all_of(open: &Arc<Open>) -> Vec<Taken> {
    take_if(|_, entry| entry.active.as_ref().is_some_and(|active| Arc::ptr_eq(&active.open, open)))
}

/// Removes the groups that nothing can use any more.
fn sweep(py: Python<'_>) {
    let mut idle = take_if(|_, entry| {
        entry.handle.strong_count() == 0
            && !entry.is_enqueued
            && entry.active.as_mut().is_none_or(|active| active.work.advance(Some(Duration::ZERO)).is_some())
    });
    if !idle.is_empty() {
        without_gil(py, || idle.iter_mut().for_each(Taken::end));
    }
}

impl Work {
    /// Waits for up to `limit`. Returns the outcome, unless the run goes on.
    fn advance(&mut self, limit: Option<Duration>) -> Option<rankweave::Result<()>> {
        let status = limit.map(|limit| match self {
            Self::Once(flight) if limit.is_zero() => flight.test(),
            Self::Once(flight) => flight.wait_timeout(limit),
            Self::Prepared(group) if limit.is_zero() => group.test(),
            Self::Prepared(group) => group.wait_timeout(limit),
        });
        (status != Some(Status::InProgress)).then(|| match self {
            Self::Once(flight) => flight.wait(),
            Self::Prepared(group) => group.wait(),
        })
    }

    fn prepared(&mut self) -> rankweave::Result<&mut PreparedGroup<'static>> {
        match self {
            Self::Prepared(group) => Ok(group),
            Self::Once(_) => Err(invalid("the group has not been prepared")),
        }
    }
}

/// The streams on which the libraries of these arrays are working now.
fn current_streams(py: Python<'_>, owners: &Owners) -> Result<Streams> {
    let mut streams = Streams::new();
    for array in &owners.on_gpu {
        streams.extend(borrow(array.bind(py))?.stream.filter(|stream| !streams.contains(stream)));
    }
    Ok(streams)
}

/// Keeps one array of PyTorch's and one of CuPy's to ask for the stream, since each has one for all its arrays.
fn thin_out(py: Python<'_>, owners: &mut Owners) {
    let mut seen = Vec::new();
    owners.on_gpu.retain(|array| match Source::of(array.bind(py)) {
        Ok(source @ (Source::Torch | Source::Cupy)) => {
            let is_new = !seen.contains(&source);
            seen.extend(is_new.then_some(source));
            is_new
        }
        _ => true,
    });
}

#[pyclass(frozen, module = "rankweave._native")]
pub struct Running {
    number: u64,
    _handle: Arc<()>,
}

impl Running {
    fn new(
        py: Python<'_>,
        comm: &Comm,
        mut recording: Recording,
        begin: fn(Group<'static>) -> rankweave::Result<Work>,
    ) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        sweep(py);
        thin_out(py, &mut recording.owners);
        let (open, streams) = (comm.open()?, current_streams(py, &recording.owners)?);
        let work = open.wait(py, || {
            synchronize(open.device(), &streams)?;
            begin(recording.group(&open.comm)?)
        })?;
        let (number, handle) = (NEXT.fetch_add(1, Ordering::Relaxed), Arc::new(()));
        let entry = Entry {
            active: Some(Active { work, open }),
            owners: recording.owners,
            is_enqueued: false,
            unreported: None,
            handle: Arc::downgrade(&handle),
        };
        GROUPS.with(|all| all.borrow_mut().insert(number, Rc::new(entry.into())));
        Ok(Self { number, _handle: handle })
    }

    pub fn start(py: Python<'_>, comm: &Comm, recording: Recording) -> Result<Self> {
        Self::new(py, comm, recording, |group| Ok(Work::Once(group.launch())))
    }

    pub fn prepare(py: Python<'_>, comm: &Comm, recording: Recording) -> Result<Self> {
        Self::new(py, comm, recording, |group| group.prepare().map(Work::Prepared))
    }

    fn with_entry<R>(&self, body: impl FnOnce(&mut Entry) -> Result<R>) -> Result<R> {
        let entry = GROUPS.with(|all| all.borrow().get(&self.number).cloned());
        let entry = entry.ok_or_else(|| {
            invalid("the group or its communicator has been closed, or it is another thread's")
        })?;
        let mut entry = entry.try_borrow_mut().map_err(|_| invalid("the group is in another call"))?;
        body(&mut entry)
    }

    /// Calls `begin` without the GIL, after the work that the arrays' libraries have queued.
    fn begin_run(
        &self,
        py: Python<'_>,
        begin: fn(&mut PreparedGroup<'static>) -> rankweave::Result<()>,
    ) -> Result<()> {
        self.with_entry(|entry| {
            let streams = current_streams(py, &entry.owners)?;
            let Active { work, open } = entry.active();
            open.wait(py, || synchronize(open.device(), &streams).and_then(|()| begin(work.prepared()?)))
        })
    }
}

impl Entry {
    fn active(&mut self) -> &mut Active {
        self.active.as_mut().expect("an entry in the table has not ended")
    }
}

#[pymethods]
impl Running {
    fn run(&self, py: Python<'_>) -> Result<()> {
        self.begin_run(py, PreparedGroup::run)
    }

    #[pyo3(name = "start")]
    fn start_run(&self, py: Python<'_>) -> Result<()> {
        self.begin_run(py, PreparedGroup::start)
    }

    /// Whether it has ended within so many seconds, and its failure. It raises only if the wait itself fails.
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> Result<(bool, Option<PyErr>)> {
        ensure!(seconds.is_none_or(|seconds| seconds >= 0.0), "a timeout must be 0 or more seconds");
        let limit = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let outcome = self.with_entry(|entry| {
            let unreported = entry.unreported.take().map(Err);
            let Active { work, open } = entry.active();
            open.wait(py, || Ok(unreported.or_else(|| work.advance(limit))))
        })?;
        Ok((outcome.is_some(), outcome.and_then(Result::err).map(|error| Failure::from(error).into())))
    }

    fn cancel(&self, py: Python<'_>) -> Result<()> {
        self.with_entry(|entry| {
            let Active { work, open } = entry.active();
            open.wait(py, || {
                match work {
                    Work::Once(flight) => flight.cancel(),
                    Work::Prepared(group) => group.cancel(),
                };
                Ok(())
            })
        })
    }

    /// The arrays whose libraries have streams: one for each of PyTorch and CuPy, and all others.
    fn arrays_on_gpu(&self, py: Python<'_>) -> Result<Vec<Py<PyAny>>> {
        self.with_entry(|entry| Ok(entry.owners.on_gpu.iter().map(|array| array.clone_ref(py)).collect()))
    }

    fn enqueue(&self, py: Python<'_>, stream: usize) -> Result<()> {
        self.with_entry(|entry| {
            let Active { work, open } = entry.active();
            let (group, is_cpu) = (work.prepared()?, open.backend == Backend::Cpu);
            let unreported = open.wait(py, || {
                // SAFETY: the manual asks the caller for a live stream of the device, and for the order of a graph's launches.
                // The entry keeps the memory until it is closed.
                let mut stream = unsafe { open.device().adopt_stream(stream as _) }?;
                if is_cpu {
                    run_in_place_of_enqueuing(group)
                } else {
                    unsafe { group.enqueue(&mut stream) }.map(|()| None)
                }
            })?;
            entry.is_enqueued |= !is_cpu;
            entry.unreported = entry.unreported.take().or(unreported);
            Ok(())
        })
    }

    /// Ends the group, and lets go of its arrays. It does nothing the second time.
    fn close(&self, py: Python<'_>) -> Result<()> {
        let Some(mut taken) = take_if(|number, _| number == self.number).pop() else { return Ok(()) };
        let open = taken.0.borrow_mut().active().open.clone();
        open.wait(py, || {
            taken.end();
            Ok(())
        })
    }
}

/// On the CPU the program's "kernels" are its own code, so the run must have ended before that goes on. Returns wrong sizes,
/// which a GPU would report only at the next wait.
fn run_in_place_of_enqueuing(group: &mut PreparedGroup<'static>) -> rankweave::Result<Option<Error>> {
    match group.run() {
        Err(fault) if fault.is_agreed() && fault.kind() == ErrorKind::Invalid => Ok(Some(fault)),
        outcome => outcome.map(|()| None),
    }
}
