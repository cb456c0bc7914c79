//! Blocking calls that first find out how many rows are coming, and have the package allocate them.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use rankweave::{Parts, Reduction, binding};

use crate::array::{Array, dense_strides};
use crate::call::{Access, Call};
use crate::comm::Comm;
use crate::dtype::{fingerprint, with_type};
use crate::errors::{Result, ensure, invalid};
use crate::plan::Plan;

/// The elements of an array of int32 or int64, in any memory.
fn to_host(call: &mut Call<'_>, object: &Bound<'_, PyAny>) -> Result<Vec<i64>> {
    let array = call.array(object, Access::Read)?;
    with_type!(index array.dtype, I => {
        let mut values = vec![0 as I; array.len()];
        let (address, strides) = (values.as_mut_ptr().addr(), dense_strides(&array.shape, size_of::<I>()));
        let copy = Array { address, strides, is_on_device: false, ..array.clone() };
        // SAFETY: the call keeps the array.
        call.work(|comm| unsafe { array.copy_to(comm.device(), &copy) })?;
        #[allow(clippy::useless_conversion)]
        Ok(values.into_iter().map(i64::from).collect())
    })
}

/// The elements of an array of int32 or int64, as a list.
#[pyfunction]
pub fn integers(comm: &Comm, array: &Bound<'_, PyAny>) -> Result<Vec<i64>> {
    to_host(&mut Call::blocking(array.py(), comm)?, array)
}

/// Checks that there is a count for each rank, and that they add up to the rows of `array`.
pub fn checked_counts(
    name: &str,
    counts: Vec<i64>,
    ranks: usize,
    array: &Array,
) -> rankweave::Result<Vec<usize>> {
    ensure!(counts.len() == ranks, "`{name}` has {} counts, and there are {ranks} ranks", counts.len());
    let natural =
        |count| usize::try_from(count).map_err(|_| invalid(format_args!("`{name}` has the count {count}")));
    let counts = counts.into_iter().map(natural).collect::<rankweave::Result<Vec<_>>>()?;
    let (total, rows) =
        (counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count)), array.rows()?);
    ensure!(total == rows, "`{name}` adds up to {total} rows, and its array has {rows}");
    Ok(counts)
}

/// Refuses two arrays whose rows are not alike.
pub fn check_rows_alike(input: &Array, output: &Array) -> rankweave::Result<()> {
    ensure!(
        (input.dtype, input.row_shape()) == (output.dtype, output.row_shape()),
        "the input has rows of {:?} {}, and the output of {:?} {}",
        input.row_shape(),
        input.dtype,
        output.row_shape(),
        output.dtype
    );
    input.check_apart(output)
}

/// Fails on all ranks unless their arrays have one shape and type. The library compares only their sizes.
pub fn check_alike(comm: &rankweave::Comm, name: &str, array: &Array) -> rankweave::Result<()> {
    let kind = fingerprint((name, array.dtype, &array.shape));
    let mut greatest = [kind, !kind];
    comm.all_reduce(&mut greatest, Reduction::Max)?;
    if greatest[0] == !greatest[1] {
        return Ok(());
    }
    binding::agree_on(comm, &format!("{name}({:?} {})", array.shape, array.dtype))
}

/// Tells each rank its count, and returns those that they have for this one. With the count goes a hash of the call and the
/// kind of row, so that all ranks find out if one differs.
fn announce(call: &Call<'_>, name: &str, rows: &Array, counts: &[usize]) -> Result<Vec<usize>> {
    let (comm, kind) = (&call.open.comm, fingerprint((name, rows.dtype, rows.row_shape())));
    let sent = Vec::from_iter(counts.iter().map(|&count| [count as u64, kind]));
    let (mut received, ones) = (sent.clone(), vec![1; counts.len()]);
    call.open.wait(call.py, || {
        comm.all_to_allv(&sent, &ones, &mut received, &ones)?;
        if received.iter().any(|&[_, theirs]| theirs != kind) {
            binding::agree_on(comm, &format!("{name}(rows of {:?} {})", rows.row_shape(), rows.dtype))?;
        }
        Ok(received.iter().map(|&[count, _]| count as usize).collect())
    })
}

/// Calls `allocate` with the shape of `rows` rows like those of `input`.
fn new_output<'py>(
    call: &mut Call<'py>,
    allocate: impl FnOnce(Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>>,
    input: &Array,
    rows: usize,
) -> Result<(Bound<'py, PyAny>, Array)> {
    let mut shape = input.shape.clone();
    shape[0] = rows;
    let object = allocate(PyTuple::new(call.py, shape)?)?;
    let output = call.rows(&object, Access::Write)?;
    check_rows_alike(input, &output)?;
    ensure!(output.rows()? == rows, "{rows} rows are coming, and the output has {}", output.rows()?);
    Ok((object, output))
}

/// `empty` is the `empty_to_receive` of the array's kind, here and below.
#[pyfunction]
pub fn all_to_allv<'py>(
    comm: &Bound<'py, Comm>,
    rows: &Bound<'py, PyAny>,
    counts: &Bound<'py, PyList>,
    plan: Option<&Plan>,
    empty: &Bound<'py, PyAny>,
) -> Result<(Bound<'py, PyAny>, Vec<usize>)> {
    let mut call = Call::blocking(rows.py(), comm.get())?;
    let allocate = |shape| empty.call1((comm, rows, shape));
    let input = call.rows(rows, Access::Read)?;
    let sent = checked_counts("send_counts", counts.extract()?, call.open.comm.size(), &input)?;
    let received = announce(&call, "all_to_allv", &input, &sent)?;
    let (result, output) = new_output(&mut call, allocate, &input, received.iter().sum())?;
    // SAFETY: the call keeps both, and the input is only read.
    let (send, recv) = unsafe { (input.matrix::<u8>(call.device())?, output.matrix::<u8>(call.device())?) };
    let [send_parts, recv_parts] = [&sent, &received].map(|counts| Parts::counts(counts).of_rows());
    call.finish(|comm| match plan {
        None => comm.all_to_allv(send, send_parts, recv, recv_parts),
        Some(plan) => comm.all_to_allv_with(&plan.0, send, send_parts, recv, recv_parts),
    })?;
    Ok((result, received))
}

#[pyfunction]
pub fn all_gather<'py>(
    comm: &Bound<'py, Comm>,
    rows: &Bound<'py, PyAny>,
    empty: &Bound<'py, PyAny>,
) -> Result<Bound<'py, PyAny>> {
    let mut call = Call::blocking(rows.py(), comm.get())?;
    let allocate = |shape| empty.call1((comm, rows, shape));
    let input = call.rows(rows, Access::Read)?;
    let counts = announce(&call, "all_gather", &input, &vec![input.rows()?; call.open.comm.size()])?;
    let (result, output) = new_output(&mut call, allocate, &input, counts.iter().sum())?;
    // SAFETY: the call keeps both, and the input is only read.
    let (send, recv) = unsafe { (input.matrix::<u8>(call.device())?, output.matrix::<u8>(call.device())?) };
    call.finish(|comm| comm.all_gatherv(send, recv, Parts::counts(&counts).of_rows()))?;
    Ok(result)
}

/// The rows that a dispatch will bring to this rank. It leaves wrong arguments for the dispatch to report.
#[pyfunction]
pub fn rows_for_experts(comm: &Comm, expert_ids: &Bound<'_, PyAny>, experts: usize) -> Result<u64> {
    let mut call = Call::blocking(expert_ids.py(), comm)?;
    let ids = to_host(&mut call, expert_ids)?;
    call.finish(|comm| {
        let (mut rows, each) = (vec![0u64; comm.size()], experts.div_ceil(comm.size()));
        for id in ids.into_iter().filter_map(|id| usize::try_from(id).ok()).filter(|&id| id < experts) {
            rows[id / each] += 1;
        }
        comm.all_reduce(&mut rows, Reduction::Sum).map(|()| rows[comm.rank()])
    })
}
