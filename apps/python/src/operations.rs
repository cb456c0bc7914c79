//! The operations on given arrays, which a communicator makes at once or a group records.
//!
//! Recording only notes an operation. It reaches a `rankweave::Group` when the group runs, so that dropping a group that
//! never does means nothing to the other ranks.
//!
//! # Safety
//! Throughout, the `Call` that has borrowed an array keeps its memory until the operation has ended, and has checked that
//! what is written may be.

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankweave::{Group, Parts, Pending, Reduction, View, binding};

use crate::call::Access::{Read, Write};
use crate::call::{Call, Owners};
use crate::comm::Comm;
use crate::counted;
use crate::distributed::{Distributed, Piece};
use crate::dtype::with_type;
use crate::errors::{Result, error_of, invalid};
use crate::plan::Plan;
use crate::rows::{check_alike, check_rows_alike, checked_counts};
use crate::running::{Recorded, Recording, Running, recorded};

/// Calls `$method` on the group if there is one, and otherwise on the communicator.
macro_rules! on_either {
    ($group:ident, $comm:ident, $method:ident($($argument:expr),*)) => {
        match $group {
            Some(group) => noted(group.$method($comm, $($argument),*)),
            None => $comm.$method($($argument),*),
        }
    };
}

#[pyclass(frozen, module = "rankweave._native")]
pub struct Operations {
    comm: Py<Comm>,
    /// `None` if they are made at once.
    recording: Option<Mutex<Recording>>,
}

/// The outcome of recording an operation. Its failure would be its group's.
fn noted<R>(_: Pending<R>) -> rankweave::Result<()> {
    Ok(())
}

fn reduction(name: &str) -> rankweave::Result<Reduction> {
    match name {
        "sum" => Ok(Reduction::Sum),
        "product" | "prod" => Ok(Reduction::Product),
        "min" => Ok(Reduction::Min),
        "max" => Ok(Reduction::Max),
        _ => Err(invalid(format_args!(
            "`op` is \"{name}\", and must be \"sum\", \"product\", \"min\" or \"max\""
        ))),
    }
}

impl Operations {
    fn call<'py>(&self, py: Python<'py>) -> Result<Call<'py>> {
        Call::new(py, self.comm.get(), self.recording.is_some())
    }

    fn make(
        &self,
        call: Call<'_>,
        operation: impl FnOnce(&rankweave::Comm, Option<&mut Group<'static>>) -> rankweave::Result<()>
        + Send
        + 'static,
    ) -> Result<()> {
        match self.recording {
            Some(_) => self.record(call.owners, Box::new(|comm, group| operation(comm, Some(group)))),
            None => call.finish(|comm| operation(comm, None)),
        }
    }

    fn record(&self, owners: Owners, operation: Recorded) -> Result<()> {
        let mut recording =
            self.recording.as_ref().ok_or_else(|| invalid("this operation needs a group"))?.lock();
        recording.operations.push(operation);
        recording.owners.append(owners);
        Ok(())
    }

    fn take(&self) -> Recording {
        self.recording.as_ref().map(|recording| std::mem::take(&mut *recording.lock())).unwrap_or_default()
    }
}

#[pymethods]
impl Operations {
    #[new]
    fn new(comm: Py<Comm>, is_group: bool) -> Self {
        Self { comm, recording: is_group.then(Mutex::default) }
    }

    fn start(&self, py: Python<'_>) -> Result<Running> {
        Running::start(py, self.comm.get(), self.take())
    }

    fn prepare(&self, py: Python<'_>) -> Result<Running> {
        Running::prepare(py, self.comm.get(), self.take())
    }

    /// Cancels what has been recorded, so that the other ranks do not wait for its collective calls.
    fn discard(&self, py: Python<'_>) -> Result<()> {
        let (open, mut recording) = (self.comm.get().open()?, self.take());
        open.wait(py, || recording.group(&open.comm).map(drop))
    }

    /// Takes the place of a collective operation whose arguments are wrong. One on distributed arrays, or with sizes on the
    /// device, begins with a blocking call, and so `is_blocking`.
    fn refuse(&self, error: &Bound<'_, PyAny>, is_blocking: bool) -> Result<()> {
        let error = error_of(error)?;
        let operation: Recorded = if is_blocking {
            Box::new(|comm, _| comm.agree(Err(error)))
        } else {
            recorded(|comm, group| binding::refuse_collective(group, comm, error))
        };
        self.record(Owners::default(), operation)
    }

    fn send(&self, data: &Bound<'_, PyAny>, peer: usize, tag: u32) -> Result<()> {
        let mut call = self.call(data.py())?;
        let data = call.array(data, Read)?.movable();
        with_type!(moved data.dtype, T => if data.is_dense() {
            let view = unsafe { data.input::<T>(call.device()) }?;
            self.record(call.owners, recorded(move |comm, group| group.send(comm, peer, tag, view)))
        } else {
            let view = unsafe { data.strided::<T>(call.device()) }?;
            self.record(call.owners, recorded(move |comm, group| group.send_array(comm, peer, tag, view)))
        })
    }

    fn recv(&self, data: &Bound<'_, PyAny>, peer: usize, tag: u32) -> Result<()> {
        let mut call = self.call(data.py())?;
        let data = call.array(data, Write)?.movable();
        with_type!(moved data.dtype, T => if data.is_dense() {
            let view = unsafe { data.line::<T>(call.device()) }?;
            self.record(call.owners, recorded(move |comm, group| group.recv(comm, peer, tag, view)))
        } else {
            let view = unsafe { data.strided_mut::<T>(call.device()) }?;
            self.record(call.owners, recorded(move |comm, group| group.recv_array(comm, peer, tag, view)))
        })
    }

    fn barrier(&self, py: Python<'_>) -> Result<()> {
        self.make(self.call(py)?, |comm, group| on_either!(group, comm, barrier()))
    }

    fn broadcast(&self, data: &Bound<'_, PyAny>, root: usize) -> Result<()> {
        let mut call = self.call(data.py())?;
        let access = if root == call.open.comm.rank() { Read } else { Write };
        let data = call.dense(data, access)?;
        let view = unsafe { data.line::<u8>(call.device()) }?;
        self.make(call, move |comm, group| {
            if group.is_none() {
                check_alike(comm, "broadcast", &data)?;
            }
            on_either!(group, comm, broadcast(root, view))
        })
    }

    /// Without a `root`, all ranks get the result.
    fn reduce(&self, data: &Bound<'_, PyAny>, op: &str, root: Option<usize>) -> Result<()> {
        let (mut call, op) = (self.call(data.py())?, reduction(op)?);
        let data = call.array(data, Write)?;
        with_type!(number data.dtype, T => if data.is_dense() {
            let view = unsafe { data.line::<T>(call.device()) }?;
            self.make(call, move |comm, group| match root {
                None => on_either!(group, comm, all_reduce(view, op)),
                Some(root) => on_either!(group, comm, reduce(root, view, op)),
            })
        } else {
            let view = unsafe { data.strided_mut::<T>(call.device()) }?;
            self.make(call, move |comm, group| match root {
                None => on_either!(group, comm, all_reduce_array(view, op)),
                Some(root) => on_either!(group, comm, reduce_array(root, view, op)),
            })
        })
    }

    fn all_to_allv(
        &self,
        rows: &Bound<'_, PyAny>,
        send_counts: Vec<i64>,
        out: &Bound<'_, PyAny>,
        recv_counts: Vec<i64>,
        plan: Option<&Plan>,
    ) -> Result<()> {
        let mut call = self.call(rows.py())?;
        let (rows, out, ranks) = (call.rows(rows, Read)?, call.rows(out, Write)?, call.open.comm.size());
        check_rows_alike(&rows, &out)?;
        let sent = Parts::counts(&checked_counts("send_counts", send_counts, ranks, &rows)?).of_rows();
        let received = Parts::counts(&checked_counts("recv_counts", recv_counts, ranks, &out)?).of_rows();
        let (send, recv) = unsafe { (rows.matrix::<u8>(call.device())?, out.matrix::<u8>(call.device())?) };
        let (send, plan) = (View::from(send), plan.map(|plan| plan.0.clone()));
        self.make(call, move |comm, group| match &plan {
            None => on_either!(group, comm, all_to_allv(send, sent, recv, received)),
            Some(plan) => on_either!(group, comm, all_to_allv_with(plan, send, sent, recv, received)),
        })
    }

    fn all_gather(&self, rows: &Bound<'_, PyAny>, out: &Bound<'_, PyAny>, counts: Vec<i64>) -> Result<()> {
        let mut call = self.call(rows.py())?;
        let (rows, out) = (call.rows(rows, Read)?, call.rows(out, Write)?);
        check_rows_alike(&rows, &out)?;
        let parts = Parts::counts(&checked_counts("counts", counts, call.open.comm.size(), &out)?).of_rows();
        let (send, recv) = unsafe { (rows.matrix::<u8>(call.device())?, out.matrix::<u8>(call.device())?) };
        let send = View::from(send);
        self.make(call, move |comm, group| on_either!(group, comm, all_gatherv(send, recv, parts)))
    }

    fn reduce_scatter(
        &self,
        rows: &Bound<'_, PyAny>,
        counts: Vec<i64>,
        out: &Bound<'_, PyAny>,
        op: &str,
    ) -> Result<()> {
        let (mut call, op) = (self.call(rows.py())?, reduction(op)?);
        let (rows, out) = (call.dense(rows, Read)?, call.dense(out, Write)?);
        check_rows_alike(&rows, &out)?;
        let counts = checked_counts("counts", counts, call.open.comm.size(), &rows)?;
        let parts = Parts::counts(&Vec::from_iter(counts.iter().map(|count| count * rows.width())));
        with_type!(number rows.dtype, T => {
            let (send, recv) = unsafe { (rows.input::<T>(call.device())?, out.line::<T>(call.device())?) };
            self.make(call, move |comm, group| on_either!(group, comm, reduce_scatter(send, parts, recv, op)))
        })
    }

    fn run_plan(&self, plan: &Plan, data: &Bound<'_, PyAny>, out: &Bound<'_, PyAny>) -> Result<()> {
        let (mut call, plan) = (self.call(data.py())?, plan.0.clone());
        let (data, out) = (call.dense(data, Read)?, call.dense(out, Write)?);
        out.expect("out", &out.shape, data.dtype).and_then(|()| data.check_apart(&out))?;
        with_type!(number data.dtype, T => {
            let (send, recv) = unsafe { (data.input::<T>(call.device())?, out.line::<T>(call.device())?) };
            self.make(call, move |comm, group| on_either!(group, comm, run_plan(&plan, send, recv)))
        })
    }

    fn redistribute(&self, py: Python<'_>, source: Distributed<'_>, target: Distributed<'_>) -> Result<()> {
        let mut call = self.call(py)?;
        let (from, to) = (Piece::new(&mut call, &source, Read)?, Piece::new(&mut call, &target, Write)?);
        to.array.expect("target", &to.array.shape, from.array.dtype)?;
        with_type!(moved from.array.dtype, T => self.make(call, move |comm, group| {
            let (from, mut to) = unsafe { (from.whole::<T>(comm)?, to.whole_mut::<T>(comm)?) };
            match group {
                Some(group) => noted(group.redistribute(from, to)),
                None => to.assign(from),
            }
        }))
    }

    fn exchange_halo(&self, py: Python<'_>, array: Distributed<'_>, periodic: Vec<bool>) -> Result<()> {
        let mut call = self.call(py)?;
        let piece = Piece::new(&mut call, &array, Write)?;
        with_type!(moved piece.array.dtype, T => self.make(call, move |comm, group| {
            let mut array = unsafe { piece.whole_mut::<T>(comm) }?;
            match group {
                Some(group) => noted(group.exchange_halo(array, &periodic)),
                None => array.exchange_halo(&periodic),
            }
        }))
    }

    fn all_to_allv_counted(
        &self,
        rows: &Bound<'_, PyAny>,
        send_counts: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
        recv_counts: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let mut call = self.call(rows.py())?;
        let operation = counted::all_to_allv(&mut call, rows, send_counts, out, recv_counts)?;
        self.record(call.owners, operation)
    }

    fn dispatch(
        &self,
        tokens: &Bound<'_, PyAny>,
        expert_ids: &Bound<'_, PyAny>,
        experts: usize,
        rows: &Bound<'_, PyAny>,
        counts: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let mut call = self.call(tokens.py())?;
        let operation = counted::dispatch(&mut call, tokens, expert_ids, experts, rows, counts)?;
        self.record(call.owners, operation)
    }

    fn combine(
        &self,
        answers: &Bound<'_, PyAny>,
        expert_ids: &Bound<'_, PyAny>,
        experts: usize,
        weights: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let mut call = self.call(answers.py())?;
        let operation = counted::combine(&mut call, answers, expert_ids, experts, weights, out)?;
        self.record(call.owners, operation)
    }
}
