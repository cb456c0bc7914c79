//! Sorts a group's operations into those that are fused into one schedule, and those that each run starts beside it.

use std::cell::Cell;
use std::rc::Rc;

use super::runner::{Repeated, Runner};
use crate::collective::{BoundSchedule, Call, Fusing, Moves, UserMessage};
use crate::comm::Comm;
use crate::error::{Result, error};
use crate::group::operation::{CompositeMessage, Operation, Work};
use crate::progress::block_on;
use crate::transport::Message;

/// Every rank that the operations involve must call it. If `recorded` is an error, all get that.
///
/// A rank goes on after a fault, so that its peers hear of it and do not wait in vain.
pub(super) fn compile(operations: Vec<Operation<'_>>, recorded: Result<()>) -> Result<Runner<'_>> {
    // The tickets may own the memory, and so are declared first and dropped last.
    let mut tickets = Vec::with_capacity(operations.len());
    let (mut fusing, mut calls, mut repeated) = (Fusing::default(), Vec::new(), Vec::new());
    recorded.unwrap_or_else(|failure| fusing.refuse(failure));
    for (position, Operation { work, ticket, order, .. }) in operations.into_iter().enumerate() {
        tickets.push(ticket);
        match work {
            Work::Refused(refusal) => fusing.refuse(refusal),
            Work::RefusedMessage(comm, peer, refusal) => fusing.refuse_message(&comm, peer, refusal),
            Work::Message(comm, transfer) => {
                fusing.add_message(&comm, UserMessage { message: transfer.into(), on_matched: None })
            }
            Work::Composite(composite) => {
                let CompositeMessage { comm, transfer, parts, array, on_matched } = *composite;
                match array {
                    Some(array) => fusing.add_strided(&comm, transfer, array),
                    None => fusing.add_message(&comm, UserMessage { message: Message::new(transfer, parts), on_matched }),
                }
            }
            Work::Collective(collective) => {
                let (barrier, call) = *collective;
                calls.push((barrier.dismiss(), call));
            }
            Work::Repeatable(make) => {
                fusing.forbid_enqueuing(error!(Invalid, "only the host can make a put, a get, a signal, a wait or a custom operation"));
                repeated.push(Repeated { make, order });
            }
            Work::Transfers(_) | Work::Task(_) => fusing.refuse(error!(
                Invalid,
                "operation {position} of the group cannot be prepared: only sends, receives, collective calls on \
                 given buffers, puts, gets, signals, waits and `custom_each_run` can be repeated"
            )),
        }
    }
    // Each call waits for all ranks of its communicator, so all must take the communicators in one order.
    calls.sort_by_key(|(comm, _)| comm.identity());
    for (comm, call) in calls {
        add_call(&mut fusing, &mut repeated, comm, call).unwrap_or_else(|failure| fusing.refuse(failure));
    }
    match fusing.finish() {
        Ok((schedule, queued)) => {
            let owners = tickets.into_iter().filter_map(|ticket| ticket.keep_if_owner()).collect();
            Ok(Runner::new(schedule, queued, repeated, owners))
        }
        Err(failure) => {
            drop(repeated);
            tickets.into_iter().for_each(|ticket| ticket.end(Err(failure.clone())));
            Err(failure)
        }
    }
}

/// NCCL is fastest with all ranks' transfers in one of its groups, which no rank can cancel. So a collective call that
/// uses it is prepared as an [`Exchange`](crate::Exchange) is, and not fused with the rest. No enqueued run can be
/// cancelled, so for streams it is fused.
fn add_call<'a>(
    fusing: &mut Fusing<'a>,
    repeated: &mut Vec<Repeated<'a>>,
    comm: Comm,
    call: Call<'a>,
) -> Result<()> {
    let key = comm.next_key();
    // The call's own vote would not tell it from a blocking call.
    block_on(comm.confirm(key, "a collective operation of a prepared group", Ok(())))?;
    fusing.involve(&comm);
    let is_near_barrier = matches!(call, Call::Barrier) && comm.is_all_ipc();
    let mut schedule = match call {
        Call::Counted(call) => return fusing.add_counted(&comm, call),
        other => block_on(other.set_up(&comm, key, Moves::Later))?,
    };
    if is_near_barrier {
        fusing.add_barrier(&comm, schedule);
    } else if block_on(schedule.uses_nccl(&comm))? {
        block_on(schedule.prepare_for(&comm, true))?;
        fusing.forbid_cancelling();
        fusing.add_for_streams(&comm, &schedule);
        repeated.push(Repeated { make: each_run(schedule, comm), order: None });
    } else {
        fusing.add_schedule(&comm, schedule);
    }
    Ok(())
}

fn each_run<'a>(schedule: BoundSchedule<'a>, comm: Comm) -> Box<dyn Fn() -> Work<'a> + 'a> {
    // A run takes them out, and puts them back at its end.
    let shelf = Rc::new(Cell::new(Some((schedule, comm))));
    Box::new(move || {
        let shelf = shelf.clone();
        Work::task(|_| async move {
            let (mut schedule, comm) =
                shelf.take().ok_or_else(|| error!(Internal, "the previous run has not ended"))?;
            let outcome = schedule.run_async(&comm).await;
            shelf.set(Some((schedule, comm)));
            outcome
        })
    })
}
