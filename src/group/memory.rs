//! One-sided communication: registered memory that a peer can put to and get from, like an MPI window.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::Group;
use super::connection::{Connection, unique};
use super::operation::{Transfers, Work};
use super::pending::Pending;
use crate::device::{
    Allocation, DeviceBuffer, HostBuffer, Readable, View, ViewMut, Writable, hold, hold_mut,
};
use crate::element::Element;
use crate::error::{Result, counted, ensure};
use crate::memory::Region;
use crate::transport::{Access, Direction, ExportedRegion, Keep, Key, Tag, Transfer};

/// A buffer that peers can put to and get from, once it has been sent to them. Clones share it, and
/// it stays alive for as long as a peer has it.
///
/// A peer may write it at any time, so it is reached only through copies. Any thread may make them. Use
/// signals to keep a copy and a put of the same elements apart: where they meet, the values are not specified.
#[derive(Clone)]
pub struct Registration<T> {
    memory: Arc<Allocation>,
    element: PhantomData<T>,
}

impl<T: Element> From<DeviceBuffer<T>> for Registration<T> {
    fn from(buffer: DeviceBuffer<T>) -> Self {
        Self::of(buffer.into_allocation())
    }
}

impl<T: Element> From<HostBuffer<T>> for Registration<T> {
    fn from(buffer: HostBuffer<T>) -> Self {
        Self::of(buffer.into_allocation())
    }
}

/// The byte range of `count` elements from `offset`, checked against memory of `len` bytes.
fn span<T>(offset: usize, count: usize, len: usize) -> Result<std::ops::Range<usize>> {
    let (end, len) = (offset.saturating_add(count), len / size_of::<T>());
    ensure!(
        end <= len,
        "elements {offset}..{end} are outside registered memory of {}",
        counted(len, "element")
    );
    Ok(offset * size_of::<T>()..end * size_of::<T>())
}

impl<T: Element> Registration<T> {
    fn of(memory: Allocation) -> Self {
        memory.region().block().inspect(|block| block.register());
        Self { memory: memory.into(), element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.memory.len() / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn part(&self, offset: usize, count: usize) -> Result<Region<'_>> {
        span::<T>(offset, count, self.memory.len()).map(|bytes| self.memory.region().bytes(bytes))
    }

    /// Fills `to` with the elements from `offset` on.
    pub fn read<'a>(&'a self, offset: usize, to: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let to = to.into();
        let from = View::of(self.part(offset, to.len())?);
        self.memory.device().stream()?.scope(|queue| queue.copy(from, to))
    }

    /// Overwrites the elements from `offset` on with `from`.
    pub fn write<'a>(&'a self, offset: usize, from: impl Into<View<'a, T>>) -> Result<()> {
        let from = from.into();
        let to = ViewMut::of(self.part(offset, from.len())?);
        self.memory.device().stream()?.scope(|queue| queue.copy(from, to))
    }

    /// Runs one group that sends this over each connection and receives the peer's. Returns those in
    /// the order of the connections.
    pub fn swap(&self, connections: &[Connection]) -> Result<Vec<RemoteMemory<T>>> {
        let mut group = Group::new();
        connections.iter().for_each(|connection| drop(group.send_memory(connection, self)));
        let mut pending: Vec<_> =
            connections.iter().map(|connection| group.recv_memory(connection)).collect();
        group.run()?;
        pending.iter_mut().map(Pending::wait).collect()
    }
}

/// A peer's [`Registration`]. Clones share it.
///
/// Over IPC this rank copies by itself. Over other routes the peer does its half whenever it is in a
/// Rankweave call that waits.
#[derive(Clone)]
pub struct RemoteMemory<T> {
    window: Arc<Window>,
    element: PhantomData<T>,
}

struct Window {
    /// The peer's memory as this rank has mapped it, if it can, and what keeps the mapping open.
    mapped: Option<(Region<'static>, Keep)>,
    number: u64,
    len: usize,
    connection: Connection,
}

impl Drop for Window {
    fn drop(&mut self) {
        self.mapped = None;
        self.connection.comm.engine().let_go(self.connection.member(), self.number);
    }
}

impl<T: Element> RemoteMemory<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.window.len / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The connection that it came over.
    pub fn connection(&self) -> &Connection {
        &self.window.connection
    }

    /// An [`access`](Self::access) that a prepared group can repeat.
    fn repeatable<'a>(&self, offset: usize, direction: Direction, own: Region<'a>) -> Work<'a> {
        let memory = self.clone();
        Work::Repeatable(Box::new(move || memory.access(offset, direction, own).into()))
    }

    /// The transfers of a put if `direction` is `Send`, and otherwise of a get. `own` is the local buffer.
    fn access<'a>(&self, offset: usize, direction: Direction, own: Region<'a>) -> Result<Transfers<'a>> {
        let (window, connection, is_put) =
            (self.window.clone(), self.connection(), direction == Direction::Send);
        let (comm, bytes) = (&connection.comm, span::<T>(offset, own.len() / size_of::<T>(), window.len)?);
        let key = Key { context: comm.member(comm.rank()) as u64, tag: Tag::Access(unique()) };
        let mut transfers = if let Some((mapped, _)) = &window.mapped {
            // Posted as a send to self, the copy shares a kernel launch with the group's other copies.
            let (from, to) = if is_put { (own, mapped.bytes(bytes)) } else { (mapped.bytes(bytes), own) };
            Transfers::new(
                comm,
                comm.sending(comm.rank(), key, from),
                Some(comm.receiving(comm.rank(), key, to)),
            )?
        } else {
            let landed = is_put.then(|| connection.transfer(Direction::Receive, key, Region::of(&[])));
            let (engine, peer) = (comm.engine().clone(), connection.member());
            let access = Access { window: window.number, bytes, is_put, key, via: connection.via };
            let data = Transfer { unit: size_of::<T>(), ..connection.transfer(direction, key, own) };
            Transfers {
                before: Some(Box::new(move || engine.request(peer, access))),
                ..Transfers::new(comm, data, landed)?
            }
        };
        transfers.after = Some(Box::new(move |_| {
            drop(window);
            Ok(())
        }));
        Ok(transfers)
    }
}

/// The message that describes a registration to a peer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Description {
    window: u64,
    len: usize,
    unit: usize,
    is_shared: u64,
    shared: ExportedRegion,
}

impl<'a> Group<'a> {
    /// Records the sending of a registration, which matches the peer's oldest
    /// [`recv_memory`](Self::recv_memory) on this connection. If it is cancelled after it has started, the peer may
    /// have it all the same, and so the memory is kept for as long as the communicator.
    pub fn send_memory<T: Element>(
        &mut self,
        connection: &Connection,
        memory: &Registration<T>,
    ) -> Pending<()> {
        let (memory, over, key) =
            (memory.memory.clone(), connection.clone(), connection.key(Direction::Send, Tag::Memory));
        let work = Work::task(move |is_cancelled| async move {
            let (window, engine) = (unique(), over.comm.engine());
            over.comm.device().check_owns(memory.region())?;
            let shared = engine.expose(over.member(), window, &memory)?;
            let (is_shared, shared) =
                (shared.is_some().into(), shared.unwrap_or_else(ExportedRegion::zeroed));
            let description =
                Description { window, len: memory.len(), unit: size_of::<T>(), is_shared, shared };
            send_unless(&over, key, bytemuck::bytes_of(&description), &is_cancelled).await
        });
        self.record(Pending::holding(()), None, work)
    }

    /// Records the receiving of a registration.
    pub fn recv_memory<T: Element>(&mut self, connection: &Connection) -> Pending<RemoteMemory<T>> {
        let (pending, (view, description)) = (Pending::empty(), hold_mut(vec![Description::zeroed()]));
        let transfer = connection.transfer(
            Direction::Receive,
            connection.key(Direction::Receive, Tag::Memory),
            view.region(),
        );
        let (fill, transfers, connection) =
            (pending.filler(), Transfers::new(&connection.comm, transfer, None), connection.clone());
        let after = move |_| {
            let Description { window: number, len, unit, is_shared, shared } = description[0];
            let mut window = Window { mapped: None, number, len, connection };
            let (connection, size) = (&window.connection, size_of::<T>());
            ensure!(
                unit == size,
                "rank {} registered elements of {unit} bytes, but these have {size}",
                connection.peer()
            );
            if connection.via.is_none() {
                window.mapped = connection.comm.engine().reach(
                    connection.member(),
                    number,
                    (is_shared == 1).then_some(&shared),
                )?;
            }
            fill(RemoteMemory { window: window.into(), element: PhantomData });
            Ok(())
        };
        self.record(
            pending,
            None,
            transfers.map(|transfers| Transfers { after: Some(Box::new(after)), ..transfers }).into(),
        )
    }

    /// Records a copy of `data` into the peer's memory, from `offset` on. It ends when the data is
    /// there. If it is cancelled, the data may have got there all the same.
    pub fn put<T: Element, B: Readable<'a, T>>(
        &mut self,
        to: &RemoteMemory<T>,
        offset: usize,
        data: B,
    ) -> Pending<B::Kept> {
        let (view, kept) = hold(data);
        self.record(
            Pending::holding(kept),
            to.connection().order(false),
            to.repeatable(offset, Direction::Send, view.region()),
        )
    }

    /// Records a copy into `data` of the peer's memory, from `offset` on.
    pub fn get<T: Element, B: Writable<'a, T>>(
        &mut self,
        from: &RemoteMemory<T>,
        offset: usize,
        data: B,
    ) -> Pending<B::Kept> {
        let (view, kept) = hold_mut(data);
        self.record(
            Pending::holding(kept),
            from.connection().order(false),
            from.repeatable(offset, Direction::Receive, view.region()),
        )
    }
}

/// Sends `bytes`, and withdraws them if the flag is set before they are matched.
async fn send_unless(
    connection: &Connection,
    key: Key,
    bytes: &[u8],
    is_cancelled: &Rc<Cell<bool>>,
) -> Result<()> {
    let mut posted =
        connection.comm.engine().post(&[connection.transfer(Direction::Send, key, Region::of(bytes))])?;
    crate::progress::until(|| {
        if is_cancelled.get() {
            posted.withdraw();
        }
        posted.outcome()
    })
    .await
}

impl<T: Element> fmt::Debug for Registration<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl<T: Element> fmt::Debug for RemoteMemory<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteMemory")
            .field("len", &self.len())
            .field("peer", &self.connection().peer())
            .finish()
    }
}
