//! One operation as a group records it.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;

use super::pending::Ticket;
use crate::collective::Call;
use crate::comm::{CancelBarrier, Comm};
use crate::error::{Error, Result};
use crate::memory::{Region, Strided};
use crate::transport::Transfer;

/// A recorded operation. The fields are ordered so that the work drops before the ticket, which may own its memory.
pub(super) struct Operation<'a> {
    pub(super) work: Work<'a>,
    pub(super) ticket: Ticket<'a>,
    /// Its sequence number among all operations that this thread has recorded.
    pub(super) number: u64,
    pub(super) order: Option<ConnectionOrder>,
}

thread_local!(pub(super) static SPARE_OPERATIONS: Cell<Vec<Operation<'static>>> = Cell::default());

/// How an operation is ordered on its connection. A fence starts after the earlier operations have ended, and ends
/// before the later ones start.
#[derive(Clone, Copy)]
pub(super) struct ConnectionOrder {
    pub(super) connection: u64,
    pub(super) is_fence: bool,
}

pub(super) enum Work<'a> {
    Refused(Error),
    /// A send or receive that was refused, with its peer. If the group is prepared, the peer has to hear of it.
    RefusedMessage(Comm, usize, Error),
    /// A send or receive of the program's. It is posted together with all other transfers of the group, so that they can
    /// be fused.
    Message(Rc<Comm>, Transfer<'a>),
    /// A send or receive that is in several parts, is packed, or may be shorter than its buffer.
    Composite(Box<CompositeMessage<'a>>),
    /// The transfers of a connection, which are posted in the same way.
    Transfers(Box<Transfers<'a>>),
    /// A collective call on the caller's buffers.
    Collective(Box<(CancelBarrier, Call<'a>)>),
    /// Makes a future from a cancellation flag. Once that is set, the future must end soon or else run to completion.
    Task(Box<dyn FnOnce(Rc<Cell<bool>>) -> Task<'a> + 'a>),
    /// Makes the work, which a prepared group does anew for each run.
    Repeatable(Box<dyn Fn() -> Work<'a> + 'a>),
}

/// What to do after an operation's transfers. It is given the bytes that the last of them has moved.
pub(super) type After<'a> = Option<Box<dyn FnOnce(usize) -> Result<()> + 'a>>;

pub(super) type Task<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

/// A message that one [`Transfer`] does not describe.
pub(super) struct CompositeMessage<'a> {
    pub(super) comm: Comm,
    /// Its region is not used.
    pub(super) transfer: Transfer<'a>,
    pub(super) parts: Vec<Region<'a>>,
    /// Its data, in place of `parts`, if that has to be packed.
    pub(super) array: Option<Strided<'a>>,
    /// Is told the bytes that it has moved.
    pub(super) on_matched: Option<Box<dyn FnOnce(usize) + 'a>>,
}

pub(super) struct Transfers<'a> {
    pub(super) comm: Comm,
    /// One or two transfers.
    pub(super) transfers: [Option<Transfer<'a>>; 2],
    /// Runs just before they are posted.
    pub(super) before: Option<Box<dyn FnOnce() -> Result<()> + 'a>>,
    /// Runs if all succeed. It is kept until they have ended.
    pub(super) after: After<'a>,
}

impl<'a> Transfers<'a> {
    pub(super) fn new(comm: &Comm, first: Transfer<'a>, second: Option<Transfer<'a>>) -> Result<Self> {
        let transfers = [Some(first), second];
        transfers.iter().flatten().try_for_each(|transfer| comm.device().check_owns(transfer.region))?;
        Ok(Self { comm: comm.clone(), transfers, before: None, after: None })
    }
}

impl<'a> From<Result<Transfers<'a>>> for Work<'a> {
    fn from(transfers: Result<Transfers<'a>>) -> Self {
        transfers.map_or_else(Self::Refused, |transfers| Self::Transfers(transfers.into()))
    }
}

impl<'a> Work<'a> {
    pub(super) fn task<F: Future<Output = Result<()>> + 'a>(
        make: impl FnOnce(Rc<Cell<bool>>) -> F + 'a,
    ) -> Self {
        Self::Task(Box::new(|is_cancelled| Box::pin(make(is_cancelled))))
    }
}

impl Work<'static> {
    /// The same work, for a group that does not last as long.
    pub(super) fn shortened<'a>(self) -> Work<'a> {
        match self {
            Self::Refused(refusal) => Work::Refused(refusal),
            Self::RefusedMessage(comm, peer, refusal) => Work::RefusedMessage(comm, peer, refusal),
            Self::Message(comm, transfer) => Work::Message(comm, transfer),
            Self::Composite(composite) => Work::Composite(composite),
            Self::Transfers(transfers) => Work::Transfers(transfers),
            Self::Collective(call) => Work::Collective(call),
            Self::Task(make) => Work::Task(Box::new(|is_cancelled| make(is_cancelled))),
            Self::Repeatable(make) => Work::Repeatable(Box::new(move || make().shortened())),
        }
    }
}
