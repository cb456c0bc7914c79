//! The operations whose sizes are in device memory: a counted all_to_allv, dispatch and combine.
//!
//! # Safety
//! As in `operations`.

use pyo3::prelude::*;
use rankweave::{Comm, ExpertLayer, Group, Weighted, binding};

use crate::array::Array;
use crate::call::Access::{Read, Write};
use crate::call::Call;
use crate::dtype::{Class, Dtype, with_type};
use crate::errors::{Result, invalid};
use crate::rows::check_rows_alike;
use crate::running::Recorded;

const COUNT: Dtype = Dtype { class: Class::Signed, size: 8 };

/// The choices of each token.
fn choices(expert_ids: &Array, tokens: &Array) -> rankweave::Result<usize> {
    let count = tokens.rows()?;
    match expert_ids.shape[..] {
        [rows, choices] if rows == count => Ok(choices),
        _ => Err(invalid(format_args!(
            "`expert_ids` must have the shape ({count}, k), and has {:?}",
            expert_ids.shape
        ))),
    }
}

/// The library is given rows of bytes, so the ranks first compare their types and shapes.
fn recorded(
    name: &str,
    rows: &Array,
    record: impl FnOnce(&Comm, &mut Group<'static>) + Send + 'static,
) -> Recorded {
    let call = format!("{name}(rows of {:?} {})", rows.row_shape(), rows.dtype);
    Box::new(move |comm, group| binding::agree_on(comm, &call).map(|()| record(comm, group)))
}

pub fn all_to_allv(
    call: &mut Call<'_>,
    rows: &Bound<'_, PyAny>,
    send_counts: &Bound<'_, PyAny>,
    out: &Bound<'_, PyAny>,
    recv_counts: &Bound<'_, PyAny>,
) -> Result<Recorded> {
    let (rows, out) = (call.dense(rows, Read)?, call.dense(out, Write)?);
    let (sent, received) = (call.dense(send_counts, Read)?, call.dense(recv_counts, Write)?);
    check_rows_alike(&rows, &out)?;
    let (device, ranks, width) = (call.device(), call.open.comm.size(), rows.width() * rows.dtype.size);
    sent.expect("send_counts", &[ranks], COUNT).and(received.expect("recv_counts", &[ranks], COUNT))?;
    let (send, out) = unsafe { (rows.input::<u8>(device)?, out.line(device)?) };
    let (sent, received) = unsafe { (sent.input(device)?, received.line(device)?) };
    Ok(recorded("all_to_allv_counted", &rows, move |comm, group| {
        group.all_to_allv_counted(comm, width, send, sent, out, received)
    }))
}

pub fn dispatch(
    call: &mut Call<'_>,
    tokens: &Bound<'_, PyAny>,
    expert_ids: &Bound<'_, PyAny>,
    experts: usize,
    rows: &Bound<'_, PyAny>,
    counts: &Bound<'_, PyAny>,
) -> Result<Recorded> {
    let (tokens, ids) = (call.dense(tokens, Read)?, call.dense(expert_ids, Read)?);
    let (rows, counts, device) = (call.dense(rows, Write)?, call.dense(counts, Write)?, call.device());
    check_rows_alike(&tokens, &rows).and(counts.expect("counts", &counts.shape, COUNT))?;
    let layer = ExpertLayer::new(experts, choices(&ids, &tokens)?, tokens.width() * tokens.dtype.size);
    let (sent, rows, counts) =
        unsafe { (tokens.input::<u8>(device)?, rows.line(device)?, counts.line(device)?) };
    with_type!(index ids.dtype, I => {
        let ids = unsafe { ids.input::<I>(device) }?;
        Ok(recorded("dispatch", &tokens, move |comm, group| group.dispatch(comm, layer, sent, ids, rows, counts)))
    })
}

pub fn combine(
    call: &mut Call<'_>,
    answers: &Bound<'_, PyAny>,
    expert_ids: &Bound<'_, PyAny>,
    experts: usize,
    weights: &Bound<'_, PyAny>,
    out: &Bound<'_, PyAny>,
) -> Result<Recorded> {
    let (answers, ids) = (call.dense(answers, Read)?, call.dense(expert_ids, Read)?);
    let (weights, sums, device) = (call.dense(weights, Read)?, call.dense(out, Write)?, call.device());
    check_rows_alike(&answers, &sums)?;
    let layer = ExpertLayer::new(experts, choices(&ids, &sums)?, answers.width());
    with_type!(weighted answers.dtype, T => with_type!(index ids.dtype, I => {
        let size = size_of::<<T as Weighted>::Weight>();
        weights.expect("weights", &ids.shape, Dtype { class: Class::Float, size })?;
        let (sent, sums) = unsafe { (answers.input::<T>(device)?, sums.line(device)?) };
        let (ids, weights) = unsafe { (ids.input::<I>(device)?, weights.input(device)?) };
        Ok(recorded("combine", &answers, move |comm, group| group.combine(comm, layer, sent, ids, weights, sums)))
    }))
}
