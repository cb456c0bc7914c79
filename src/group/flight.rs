//! Runs the operations of a group.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::callback::call;
use super::operation::{After, Operation, SPARE_OPERATIONS, Task, Transfers, Work};
use super::pending::{Status, Ticket, check_may_wait};
use super::spare;
use crate::comm::Comm;
use crate::error::{Error, Result, error};
use crate::progress::{self, Pace, ThreadWork};
use crate::transport::{Ended, Posted, Transfer};

/// A group that has started. Dropping it cancels what has not ended, and waits for what cannot be
/// cancelled any more.
#[must_use = "dropping a flight cancels it"]
pub struct Flight<'a>(Rc<Shared<'a>>);

struct Shared<'a> {
    /// Mutably borrowed while the group advances. A custom operation's closure that calls back in finds it so.
    running: RefCell<Running<'a>>,
    is_cancelled: Rc<Cell<bool>>,
    /// A reference to itself. It is set if one of the group's own closures drops the flight, and keeps the state alive
    /// until all operations have ended.
    orphan: Cell<Option<Rc<Self>>>,
}

/// What is needed to end a started operation, of whatever kind.
struct Started<'a> {
    ticket: Ticket<'a>,
    connection: Option<u64>,
}

/// A batch of transfers that was posted to one engine in one call.
struct PostedTransfers<'a> {
    posted: Posted<'a>,
    /// For each transfer, the index of its operation in `operations`.
    owners: Vec<usize>,
    operations: Vec<Option<Posting<'a>>>,
    is_withdrawn: bool,
    _comm: Comm,
}

/// The transfers that are being collected for one engine, and their operations.
struct UnpostedTransfers<'a> {
    comm: Comm,
    transfers: Vec<Transfer<'a>>,
    owners: Vec<usize>,
    operations: Vec<Option<Posting<'a>>>,
}

thread_local! {
    static SPARE_TRANSFERS: Cell<Vec<Transfer<'static>>> = Cell::default();
    static SPARE_OUTCOMES: Cell<Vec<Ended>> = Cell::default();
    static SPARE_POSTINGS: Cell<Vec<Option<Posting<'static>>>> = Cell::default();
}

impl<'a> UnpostedTransfers<'a> {
    fn new(comm: Comm) -> Self {
        let (transfers, operations) = (spare::take(&SPARE_TRANSFERS), spare::take(&SPARE_POSTINGS));
        Self { comm, transfers, owners: Vec::new(), operations }
    }

    #[inline]
    fn push(&mut self, transfers: &[Transfer<'a>], after: After<'a>, started: Started<'a>) {
        self.transfers.extend_from_slice(transfers);
        self.owners.extend(transfers.iter().map(|_| self.operations.len()));
        self.operations.push(Some(Posting { open: transfers.len(), outcome: Ok(0), after, started }));
    }
}

/// An operation that consists of transfers.
struct Posting<'a> {
    /// The number of its transfers that have not ended.
    open: usize,
    /// Its first failure, or else the bytes in the latest transfer to end.
    outcome: Result<usize>,
    after: After<'a>,
    started: Started<'a>,
}

/// The queue of operations on one connection.
#[derive(Default)]
struct ConnectionQueue<'a> {
    waiting: VecDeque<Operation<'a>>,
    open: usize,
    is_fenced: bool,
    has_failed: bool,
}

#[derive(Default)]
struct Running<'a> {
    batches: Vec<PostedTransfers<'a>>,
    tasks: VecDeque<(Task<'a>, Started<'a>)>,
    queues: FxHashMap<u64, ConnectionQueue<'a>>,
    /// The number of operations that have not ended.
    open: usize,
    first_failure: Option<Error>,
}

impl<'a> Running<'a> {
    fn end(&mut self, Started { ticket, connection }: Started<'a>, outcome: Result<()>) {
        if let Some(queue) = connection.and_then(|connection| self.queues.get_mut(&connection)) {
            queue.open -= 1;
            queue.has_failed |= outcome.is_err();
        }
        if let Err(failure) = &outcome {
            self.first_failure.get_or_insert_with(|| failure.clone());
        }
        self.open -= 1;
        // This drops the result if nobody wants it. If that destructor panics, the outcome stands.
        let _ = call(|| {
            ticket.end(outcome);
            Ok(())
        });
    }

    /// Takes the operations that no fence on their connection holds back any more.
    fn due(&mut self, is_cancelled: bool) -> Vec<Operation<'a>> {
        let mut due = Vec::new();
        for queue in self.queues.values_mut() {
            let is_off = queue.open == 0 && (is_cancelled || queue.has_failed);
            while let Some(is_fence) =
                queue.waiting.front().and_then(|next| next.order).map(|order| order.is_fence)
                && (is_off || queue.open == 0 || !(is_fence || queue.is_fenced))
                && let Some(mut operation) = queue.waiting.pop_front()
            {
                if is_off {
                    operation.work = Work::Refused(error!(
                        Cancelled,
                        "the operation was cancelled, or one before it on its connection failed"
                    ));
                }
                (queue.open, queue.is_fenced) = (queue.open + 1, is_fence);
                due.push(operation);
            }
        }
        due
    }

    fn start(&mut self, mut operations: Vec<Operation<'a>>, is_cancelled: &Rc<Cell<bool>>) {
        let mut engines: Vec<UnpostedTransfers<'a>> = Vec::new();
        for Operation { work, ticket, order, .. } in operations.drain(..) {
            let started = Started { ticket, connection: order.map(|order| order.connection) };
            let mut post = |comm: &Comm, transfers: &[Transfer<'a>], after, started| {
                let at = engines
                    .iter()
                    .position(|other| other.comm.engine().is(comm.engine()))
                    .unwrap_or_else(|| {
                        engines.push(UnpostedTransfers::new(comm.clone()));
                        engines.len() - 1
                    });
                engines[at].push(transfers, after, started);
            };
            let work = match work {
                Work::Repeatable(make) => make(),
                Work::Composite(composite) => composite.into_transfers().into(),
                other => other,
            };
            match work {
                Work::Refused(refusal) | Work::RefusedMessage(_, _, refusal) => {
                    self.end(started, Err(refusal))
                }
                Work::Message(comm, transfer) => post(&comm, &[transfer], None, started),
                Work::Transfers(transfers) => {
                    let Transfers { comm, transfers, before, after } = *transfers;
                    match before.map_or(Ok(()), |before| before()) {
                        Ok(()) => {
                            post(&comm, &Vec::from_iter(transfers.into_iter().flatten()), after, started)
                        }
                        Err(failure) => self.end(started, Err(failure)),
                    }
                }
                Work::Collective(collective) => {
                    let ((mut barrier, call), is_cancelled) = (*collective, is_cancelled.clone());
                    let key = barrier.start();
                    let task = async move { call.run(&barrier.pass(&is_cancelled).await?, key).await };
                    self.tasks.push_back((Box::pin(task), started));
                }
                Work::Task(make) => self.tasks.push_back((make(is_cancelled.clone()), started)),
                Work::Repeatable(_) | Work::Composite(_) => {
                    unreachable!("these have been turned into other work")
                }
            }
        }
        spare::keep(&SPARE_OPERATIONS, operations);
        for UnpostedTransfers { comm, transfers, owners, operations } in engines {
            let posted = comm.engine().post(&transfers);
            spare::keep(&SPARE_TRANSFERS, transfers);
            match posted {
                Ok(posted) => {
                    self.batches.push(PostedTransfers {
                        posted,
                        owners,
                        operations,
                        is_withdrawn: false,
                        _comm: comm,
                    });
                }
                Err(failure) => operations
                    .into_iter()
                    .flatten()
                    .for_each(|operation| self.end(operation.started, Err(failure.clone()))),
            }
        }
    }

    /// Ends the operations whose transfers have all ended. Returns false once the batch has no transfer left.
    fn advance_batch(&mut self, batch: &mut PostedTransfers<'a>, is_cancelled: bool) -> bool {
        if is_cancelled && !std::mem::replace(&mut batch.is_withdrawn, true) {
            batch.posted.withdraw();
        }
        let has_ended = batch.posted.has_ended();
        let mut ended = spare::take(&SPARE_OUTCOMES);
        batch.posted.take_ended(&mut ended);
        for Ended { position, bytes } in ended.drain(..) {
            let is_last = |operation: &mut Posting<'a>| {
                if operation.outcome.is_ok() {
                    operation.outcome = bytes;
                }
                operation.open -= 1;
                operation.open == 0
            };
            if let Some(Posting { outcome, after, started, .. }) =
                batch.operations[batch.owners[position]].take_if(is_last)
            {
                self.end(started, outcome.and_then(|len| after.map_or(Ok(()), |after| after(len))));
            }
        }
        spare::keep(&SPARE_OUTCOMES, ended);
        if has_ended {
            spare::keep(&SPARE_POSTINGS, std::mem::take(&mut batch.operations));
        }
        !has_ended
    }

    fn advance(&mut self, is_cancelled: &Rc<Cell<bool>>) -> Pace {
        let before = self.open;
        let mut batches = std::mem::take(&mut self.batches);
        batches.retain_mut(|batch| self.advance_batch(batch, is_cancelled.get()));
        self.batches = batches;
        let due = self.due(is_cancelled.get());
        self.start(due, is_cancelled);
        // Tasks are first polled in order, which is the order of their launches on all ranks.
        for _ in 0..self.tasks.len() {
            let Some((mut task, started)) = self.tasks.pop_front() else { break };
            match call(|| Ok(progress::poll_once(&mut task))).unwrap_or_else(|panic| Some(Err(panic))) {
                Some(outcome) => {
                    drop(task);
                    self.end(started, outcome);
                }
                None => self.tasks.push_back((task, started)),
            }
        }
        if self.open < before { Pace::Moved } else { Pace::Idle }
    }

    fn outcome(&self) -> Option<Result<()>> {
        let is_idle = self.batches.is_empty()
            && self.tasks.is_empty()
            && self.queues.values().all(|queue| queue.waiting.is_empty());
        is_idle.then(|| self.first_failure.clone().map_or(Ok(()), Err))
    }
}

impl ThreadWork for Shared<'_> {
    fn advance(&self) -> Pace {
        let Ok(mut running) = self.running.try_borrow_mut() else { return Pace::Idle };
        let pace = running.advance(&self.is_cancelled);
        if running.open == 0 {
            self.orphan.set(None);
        }
        pace
    }
}

impl<'a> Flight<'a> {
    pub(super) fn start(mut operations: Vec<Operation<'a>>) -> Self {
        let (mut running, is_cancelled) =
            (Running { open: operations.len(), ..Running::default() }, Rc::default());
        operations.iter().for_each(|operation| operation.ticket.start());
        for operation in operations.extract_if(.., |operation| operation.order.is_some()) {
            let connection = operation.order.map_or(0, |order| order.connection);
            running.queues.entry(connection).or_default().waiting.push_back(operation);
        }
        operations.extend(running.due(false));
        running.start(operations, &is_cancelled);
        let flight = Self(Rc::new(Shared { running: running.into(), is_cancelled, orphan: None.into() }));
        flight.0.advance();
        progress::send_replies();
        flight
    }

    pub(super) fn scope<R>(operations: Vec<Operation<'a>>, meanwhile: impl FnOnce(&Self) -> R) -> Result<R> {
        let flight = Self::start(operations);
        let result = progress::alongside(&*flight.0, || meanwhile(&flight));
        progress::wait_for(|| flight.poll()).map(|()| result)
    }

    /// Advances this group alone. Its outcome, once it has ended.
    pub(super) fn poll(&self) -> Option<Result<()>> {
        self.0.advance();
        self.0.running.try_borrow().ok()?.outcome()
    }

    /// As [`cancel`](Self::cancel), without waiting.
    pub(super) fn begin_to_cancel(&self) {
        self.0.is_cancelled.set(true);
    }

    /// Advances all outstanding work, and says how the group stands. Once it has ended, that is how
    /// its first failure does.
    pub fn test(&self) -> Status {
        progress::advance_once();
        self.poll().as_ref().map_or(Status::InProgress, Status::of)
    }

    /// Waits until all operations have ended, and returns the first failure.
    pub fn wait(&self) -> Result<()> {
        self.poll().unwrap_or_else(|| check_may_wait().and_then(|()| progress::wait_for(|| self.poll())))
    }

    /// Waits for no longer than `limit`. If that runs out the group goes on, and is
    /// [`Status::InProgress`].
    pub fn wait_timeout(&self, limit: Duration) -> Status {
        let start = Instant::now();
        progress::wait_for(|| {
            self.poll()
                .as_ref()
                .map(Status::of)
                .or_else(|| (start.elapsed() >= limit).then_some(Status::InProgress))
        })
    }

    /// Cancels what can be cancelled, waits for the rest, and says how the group has ended.
    ///
    /// A transfer that has been matched runs to its end, and so does a prepared exchange. A collective
    /// operation can be cancelled until all ranks have started it; it is then cancelled on all.
    pub fn cancel(&self) -> Status {
        self.0.is_cancelled.set(true);
        Status::of(&self.wait())
    }
}

impl Flight<'static> {
    pub(super) fn launch(operations: Vec<Operation<'static>>) -> Self {
        let flight = Self::start(operations);
        progress::register_on_thread(Rc::downgrade(&flight.0) as _);
        flight
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.0.is_cancelled.set(true);
        match self.0.running.try_borrow().map(|running| running.outcome().is_some()) {
            Ok(true) => {}
            Ok(false) => drop(progress::wait_for(|| self.poll())),
            Err(_) => self.0.orphan.set(Some(self.0.clone())),
        }
    }
}

impl fmt::Debug for Flight<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let open = self.0.running.try_borrow().map(|running| running.open).ok();
        f.debug_struct("Flight").field("open", &open).finish_non_exhaustive()
    }
}
