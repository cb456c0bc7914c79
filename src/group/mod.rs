//! Groups: operations are recorded, and then run together.

mod arrays;
mod buffers;
mod callback;
mod chain;
mod chained;
mod collectives;
mod connection;
mod counted;
mod custom;
mod flight;
mod memory;
mod messages;
mod operation;
mod pending;
mod planned;
mod prepared;
mod spare;
pub mod thread_group;

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

pub use buffers::Buffers;
pub use chain::{Chain, ChainedGroup, Graph};
pub use chained::{Chained, CpuAccess};
pub use connection::Connection;
pub use counted::Weighted;
pub use custom::Custom;
pub use flight::Flight;
pub use memory::{Registration, RemoteMemory};
use operation::{ConnectionOrder, Operation, SPARE_OPERATIONS, Work};
pub use pending::{Pending, Status};
pub use prepared::PreparedGroup;

use crate::comm::Comm;
use crate::error::Result;
use crate::plan::Plan;

/// Operations that run together, on any communicators, so that their order cannot deadlock.
///
/// A group only records. Nothing happens until it ends, in one of these ways:
///
/// | End | Buffers | Returns |
/// |---|---|---|
/// | [`run`](Self::run), or the end of a [`scope`](Self::scope) | borrowed or owned | when all has ended |
/// | [`overlap`](Self::overlap) | borrowed or owned | when all has ended; a closure runs meanwhile |
/// | [`launch`](Self::launch) | owned | at once |
/// | [`prepare`](Self::prepare) | borrowed or owned | a group that runs any number of times |
///
/// Dropping it instead cancels everything. Each operation has a [`Pending`] result; one that fails
/// does not stop the others, and the end returns the first failure.
///
/// ```no_run
/// # let comm = rankweave::Comm::init(&Default::default())?;
/// # let (left, right) = (0, 0);
/// let (edge, mut halo) = (vec![1.0; 100], vec![0.0; 100]);
/// rankweave::Group::scope(|group| {
///     group.send(&comm, right, 0, &edge);
///     group.recv(&comm, left, 0, &mut halo);
///     Ok(())
/// })?;
/// # Ok::<(), rankweave::Error>(())
/// ```
#[doc = include_str!("misuse.md")]
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    operations: Vec<Operation<'a>>,
    plan: Option<Plan>,
    /// The communicator of the latest send or receive. The next ones share it, which unlike a clone needs no atomic operation.
    latest_comm: Option<Rc<Comm>>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs the operations, and returns when all have ended.
    pub fn run(self) -> Result<()> {
        self.overlap(|_| ())
    }

    /// Starts the operations, calls `meanwhile`, and returns when all have ended. If `meanwhile`
    /// panics they are cancelled.
    ///
    /// They advance during every Rankweave call that waits, and during [`Flight::test`].
    pub fn overlap<R>(self, meanwhile: impl FnOnce(&Flight<'a>) -> R) -> Result<R> {
        Flight::scope(self.operations, meanwhile)
    }

    /// The number of operations.
    pub fn len(&self) -> usize {
        self.operations.len()
    }

    /// Whether there are no operations.
    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// Takes over the operations of `other`, in the order in which all were recorded.
    fn append(&mut self, other: Group<'static>) {
        let is_in_order = self
            .operations
            .last()
            .zip(other.operations.first())
            .is_none_or(|(last, next)| last.number < next.number);
        let shortened = |Operation { work, ticket, number, order }| Operation {
            work: work.shortened(),
            ticket,
            number,
            order,
        };
        self.operations.extend(other.operations.into_iter().map(shortened));
        if !is_in_order {
            self.operations.sort_by_key(|operation| operation.number);
        }
    }

    #[inline]
    fn record<R: 'a>(
        &mut self,
        pending: Pending<R>,
        order: Option<ConnectionOrder>,
        work: Work<'a>,
    ) -> Pending<R> {
        thread_local!(static RECORDED: Cell<u64> = const { Cell::new(0) });
        let number = RECORDED.replace(RECORDED.get() + 1);
        if self.operations.capacity() == 0 {
            self.operations = spare::take(&SPARE_OPERATIONS);
        }
        self.operations.push(Operation { work, ticket: pending.ticket(), number, order });
        pending
    }
}

impl Group<'static> {
    /// Starts the operations, and returns at once. They advance during every Rankweave call of this
    /// thread that waits, and during [`Flight::test`].
    pub fn launch(self) -> Flight<'static> {
        Flight::launch(self.operations)
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("operations", &self.len()).finish_non_exhaustive()
    }
}
