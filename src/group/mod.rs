//! Groups: operations are recorded, and then run together.

mod collectives;
mod connection;
mod custom;
mod flight;
mod memory;
mod pending;
mod planned;
pub mod thread_group;

use std::cell::Cell;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;

pub use connection::Connection;
pub use custom::Custom;
pub use flight::Flight;
pub use memory::{Registration, RemoteMemory};
use pending::Ticket;
pub use pending::{Pending, Status};

use crate::comm::Comm;
use crate::device::{Readable, Region, Writable, hold, hold_mut};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::transport::{Direction, Tag, Transfer};

/// Operations that run together, on any communicators, so that their order cannot deadlock.
///
/// A group only records. Nothing happens until it ends, in one of these ways:
///
/// | End | Buffers | Returns |
/// |---|---|---|
/// | [`run`](Self::run), or the end of a [`scope`](Self::scope) | borrowed or owned | when all has ended |
/// | [`overlap`](Self::overlap) | borrowed or owned | when all has ended; a closure runs meanwhile |
/// | [`launch`](Self::launch) | owned | at once |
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
}

/// The work is dropped before the ticket, which may own its memory.
struct Operation<'a> {
    work: Work<'a>,
    ticket: Ticket<'a>,
    /// Its place among all that this thread has recorded.
    number: u64,
    turn: Option<Turn>,
}

/// On a connection, an operation that is a fence runs after those before it, and before those after.
#[derive(Clone, Copy)]
struct Turn {
    connection: u64,
    is_fence: bool,
}

#[expect(clippy::large_enum_variant, reason = "transfers are the common case, and come in thousands")]
enum Work<'a> {
    Refused(Error),
    /// These are posted together with all others of the group, so that they can be fused.
    Transfers(Transfers<'a>),
    /// Makes a future, which must end soon after the flag is set or else run to its own end.
    Task(Box<dyn FnOnce(Rc<Cell<bool>>) -> Task<'a> + 'a>),
}

type Task<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;
type Hook<'a> = Option<Box<dyn FnOnce() -> Result<()> + 'a>>;

struct Transfers<'a> {
    comm: Comm,
    /// One or two.
    transfers: [Option<Transfer<'a>>; 2],
    /// Runs just before they are posted.
    before: Hook<'a>,
    /// Runs if all succeed. It is kept until they have ended.
    after: Hook<'a>,
}

impl<'a> Transfers<'a> {
    fn new(comm: &Comm, first: Transfer<'a>, second: Option<Transfer<'a>>) -> Result<Self> {
        let transfers = [Some(first), second];
        transfers.iter().flatten().try_for_each(|transfer| comm.device().check_owns(transfer.region))?;
        Ok(Self { comm: comm.clone(), transfers, before: None, after: None })
    }
}

impl<'a> From<Result<Transfers<'a>>> for Work<'a> {
    fn from(transfers: Result<Transfers<'a>>) -> Self {
        transfers.map_or_else(Self::Refused, Self::Transfers)
    }
}

impl<'a> Work<'a> {
    fn task<F: Future<Output = Result<()>> + 'a>(make: impl FnOnce(Rc<Cell<bool>>) -> F + 'a) -> Self {
        Self::Task(Box::new(|is_cancelled| Box::pin(make(is_cancelled))))
    }
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets `record` fill a group, and then runs it. If `record` fails or panics, the group ends all
    /// the same: nothing of it runs, and its operations are cancelled.
    ///
    /// Scopes nest, and an inner one runs at its own end. A routine joins its caller's group instead
    /// by taking it as an argument, or through [`thread_group::join`].
    pub fn scope<R>(record: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let (frame, mut group) = (thread_group::Scope::open(), Self::new());
        let recorded = record(&mut group)?;
        group.append(frame.close()?);
        group.run().map(|()| recorded)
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
        self.operations.extend(other.operations.into_iter().map(
            |Operation { work, ticket, number, turn }| {
                let work = match work {
                    Work::Refused(refusal) => Work::Refused(refusal),
                    Work::Transfers(transfers) => Work::Transfers(transfers),
                    Work::Task(make) => Work::Task(Box::new(|is_cancelled| make(is_cancelled))),
                };
                Operation { work, ticket, number, turn }
            },
        ));
        if !is_in_order {
            self.operations.sort_by_key(|operation| operation.number);
        }
    }

    fn record<R: 'a>(&mut self, pending: Pending<R>, turn: Option<Turn>, work: Work<'a>) -> Pending<R> {
        thread_local!(static RECORDED: Cell<u64> = const { Cell::new(0) });
        let number = RECORDED.replace(RECORDED.get() + 1);
        self.operations.push(Operation { work, ticket: pending.ticket(), number, turn });
        pending
    }

    /// Records a send to `peer`. It matches the oldest receive from this rank with the same tag,
    /// which must be of the same size. It ends when that has been made, however small it is.
    pub fn send<T: Element, B: Readable<'a, T>>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        data: B,
    ) -> Pending<B::Kept> {
        let (view, kept) = hold(data);
        self.record(
            Pending::holding(kept),
            None,
            message::<T>(comm, Direction::Send, peer, tag, view.region()).into(),
        )
    }

    /// Records a receive from `peer`.
    pub fn recv<T: Element, B: Writable<'a, T>>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        data: B,
    ) -> Pending<B::Kept> {
        let (view, kept) = hold_mut(data);
        self.record(
            Pending::holding(kept),
            None,
            message::<T>(comm, Direction::Receive, peer, tag, view.region()).into(),
        )
    }
}

impl Group<'static> {
    /// Starts the operations, and returns at once. They advance during every Rankweave call of this
    /// thread that waits, and during [`Flight::test`].
    pub fn launch(self) -> Flight<'static> {
        Flight::launch(self.operations)
    }
}

fn message<'a, T>(
    comm: &Comm,
    direction: Direction,
    peer: usize,
    tag: u32,
    region: Region<'a>,
) -> Result<Transfers<'a>> {
    comm.check_rank("peer", peer)?;
    let transfer =
        Transfer { direction, unit: size_of::<T>(), ..comm.sending(peer, comm.key(Tag::User(tag)), region) };
    Transfers::new(comm, transfer, None)
}

impl Comm {
    /// Runs one group of these sends and receives, each given as a peer, a tag and the data.
    pub fn send_recv<'a, T: Element>(
        &self,
        sends: impl IntoIterator<Item = (usize, u32, impl Readable<'a, T, Kept = ()>)>,
        receives: impl IntoIterator<Item = (usize, u32, impl Writable<'a, T, Kept = ()>)>,
    ) -> Result<()> {
        let mut group = Group::new();
        sends.into_iter().for_each(|(peer, tag, data)| drop(group.send(self, peer, tag, data)));
        receives.into_iter().for_each(|(peer, tag, data)| drop(group.recv(self, peer, tag, data)));
        group.run()
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("operations", &self.len()).finish_non_exhaustive()
    }
}
