//! Connections between two ranks, and the signals that order what they do to each other's memory.

use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::{Either, select};

use super::Group;
use super::operation::{ConnectionOrder, Transfers, Work};
use super::pending::Pending;
use crate::comm::Comm;
use crate::device::{hold, hold_mut};
use crate::error::{Result, error};
use crate::memory::Region;
use crate::progress;
use crate::transport::{Direction, Key, Route, Tag, Transfer, Transport};

/// Returns an id that is unique in this process.
pub(super) fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A link to one peer, over which the two can pass [`Registration`](super::Registration)s, and then
/// put, get, signal and wait. Clones share it.
///
/// Within a group, a signal or a wait starts after the operations that were recorded on its
/// connection before it have ended, and ends before later ones start.
#[derive(Clone, Debug)]
pub struct Connection {
    pub(super) comm: Comm,
    peer: usize,
    route: Route,
    /// The route that all transfers are forced to take, if the ranks preferred another to the pair's own.
    pub(super) via: Option<Route>,
    /// This rank's id for the connection.
    own_id: u64,
    /// The peer's id for it.
    peer_id: u64,
}

impl Connection {
    /// The rank at the other end.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// How device memory travels over it.
    pub fn route(&self) -> Route {
        self.route
    }

    /// The peer's rank in the first communicator, by which the engine knows it.
    pub(super) fn member(&self) -> usize {
        self.comm.member(self.peer)
    }

    /// The key that matches a message on this connection. Its context is the receiver's id for the connection.
    pub(super) fn key(&self, direction: Direction, tag: Tag) -> Key {
        let context = if direction == Direction::Send { self.peer_id } else { self.own_id };
        Key { context, tag }
    }

    pub(super) fn transfer<'a>(&self, direction: Direction, key: Key, region: Region<'a>) -> Transfer<'a> {
        Transfer { direction, via: self.via, ..self.comm.sending(self.peer, key, region) }
    }

    pub(super) fn order(&self, is_fence: bool) -> Option<ConnectionOrder> {
        Some(ConnectionOrder { connection: self.own_id, is_fence })
    }
}

/// The handshake that each side of a new connection sends.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Greeting {
    id: u64,
    /// The [`Transport`] that the sender prefers.
    preferred: u64,
}

impl<'a> Group<'a> {
    /// Records a connection to `peer`, which must record one to this rank with the same tag.
    ///
    /// Each side names the transport that it prefers. They get MPI if either prefers it, else NCCL if
    /// either prefers it and the communicator uses it, else the pair's own route.
    pub fn connect(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        preferred: Transport,
    ) -> Pending<Connection> {
        let pending = Pending::empty();
        let (own_view, own) = hold(vec![Greeting { id: unique(), preferred: preferred as u64 }]);
        let (their_view, theirs) = hold_mut(vec![Greeting::default()]);
        let (fill, key) = (pending.filler(), comm.key(Tag::Connect(tag)));
        let transfers = comm.check_rank("peer", peer).and_then(|()| {
            let greetings = Transfers::new(
                comm,
                comm.sending(peer, key, own_view.region()),
                Some(comm.receiving(peer, key, their_view.region())),
            )?;
            let comm = comm.clone();
            let after = move |_| {
                let (own, theirs) = (own[0], theirs[0]);
                let either =
                    |transport: Transport| [own.preferred, theirs.preferred].contains(&(transport as u64));
                let (usual, topology) = (comm.engine().setup().routes[comm.member(peer)], comm.topology());
                let via = match usual {
                    Route::Local => None,
                    _ if either(Transport::Mpi) => Some(topology.mpi_route()),
                    _ => (either(Transport::Nccl) && topology.has_nccl()).then_some(Route::Nccl),
                };
                fill(Connection {
                    comm,
                    peer,
                    route: via.unwrap_or(usual),
                    via,
                    own_id: own.id,
                    peer_id: theirs.id,
                });
                Ok(())
            };
            Ok(Transfers { after: Some(Box::new(after)), ..greetings })
        });
        self.record(pending, None, transfers.into())
    }

    /// Records a signal, which ends one [`wait`](Self::wait) of the peer's, now or later. By then the
    /// puts and gets that were recorded before it have ended.
    pub fn signal(&mut self, connection: &Connection) -> Pending<()> {
        let (comm, peer, key) =
            (connection.comm.clone(), connection.member(), connection.key(Direction::Send, Tag::Signal));
        let work = move || {
            let comm = comm.clone();
            Work::task(move |_| async move { comm.engine().send_note(peer, key, Vec::new()) })
        };
        self.record(Pending::holding(()), connection.order(true), Work::Repeatable(Box::new(work)))
    }

    /// Records a wait for one [`signal`](Self::signal) of the peer's.
    pub fn wait(&mut self, connection: &Connection) -> Pending<()> {
        let (comm, peer, key) =
            (connection.comm.clone(), connection.member(), connection.key(Direction::Receive, Tag::Signal));
        let work = move || {
            let comm = comm.clone();
            Work::task(move |is_cancelled| async move {
                comm.engine().check_usable()?;
                let signal = std::pin::pin!(comm.engine().recv_note(peer, key, || false, || "signal".into()));
                match select(signal, progress::until(|| is_cancelled.get().then_some(()))).await {
                    Either::Left((signal, _)) => signal.map(drop),
                    Either::Right(_) => Err(error!(Cancelled, "the wait was cancelled")),
                }
            })
        };
        self.record(Pending::holding(()), connection.order(true), Work::Repeatable(Box::new(work)))
    }
}

impl Comm {
    /// Runs one group of [`connect`](Group::connect)s, and returns the connections in that order.
    pub fn connect(
        &self,
        peers: impl IntoIterator<Item = usize>,
        tag: u32,
        preferred: Transport,
    ) -> Result<Vec<Connection>> {
        let mut group = Group::new();
        let mut pending: Vec<_> =
            peers.into_iter().map(|peer| group.connect(self, peer, tag, preferred)).collect();
        group.run()?;
        pending.iter_mut().map(Pending::wait).collect()
    }
}
