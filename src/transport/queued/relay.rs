//! The tasks that a stream hands to the host, one at a time.
//!
//! MPI is given only pinned buffers of the library's. So it needs no GPU support, and a failure can leak them and return.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::action::CountedExchange;
use super::flags::{ANSWER, Flags, REQUEST};
use crate::device::{Device, Folding, fold_on_host};
use crate::element::Fold;
use crate::error::{Result, error};
use crate::memory::{Copies, Nest, Region};
use crate::progress::Pace;
use crate::transport::carriers::{Library, MpiComm, Request};
use crate::transport::transfer::Direction;

/// A [`Parcel`] begins with the id of its group, and its data follows at this offset.
pub(super) const HEADER_BYTES: usize = 16;

/// All that goes to one peer in an exchange, or comes from it.
#[derive(Clone, Copy)]
pub(super) struct Parcel {
    pub direction: Direction,
    pub peer: usize,
    pub buffer: Region<'static>,
}

/// Its parts are done in the order of the fields.
#[derive(Default)]
pub(super) struct Task {
    pub before: Copies<'static>,
    pub nests: Vec<Nest>,
    pub sums: Option<(Vec<Folding<'static>>, Fold)>,
    pub parcels: Vec<Parcel>,
    pub counted: Option<CountedExchange<'static>>,
    pub after: Copies<'static>,
}

/// How this rank's messages reach its peers.
pub(super) struct Port {
    pub mpi: Arc<MpiComm>,
    pub own_tag: i32,
    pub peer_tags: BTreeMap<usize, i32>,
    /// The same on all ranks of the group. A tag may have been another group's, whose last message nobody received.
    pub group_id: u64,
    /// The most bytes in one message.
    pub message_bytes: usize,
    /// Present if MPI is GPU-aware. Its calls may then advance transfers of device memory, on any thread.
    pub device: Option<Device>,
}

pub(super) struct Relay {
    tasks: Vec<Task>,
    /// The task that is under way, if any.
    present: Option<usize>,
    /// Its requests that have not ended, each with its peer.
    requests: Vec<(usize, Request)>,
    port: Port,
}

// SAFETY, for every block below: the stream has asked for the task, and leaves its memory alone until it has the answer.
impl Relay {
    pub fn new(tasks: Vec<Task>, port: Port) -> Self {
        Self { tasks, present: None, requests: Vec::new(), port }
    }

    pub fn has_tasks(&self) -> bool {
        !self.tasks.is_empty()
    }

    pub fn uses_mpi(&self) -> bool {
        self.tasks.iter().any(|task| !task.parcels.is_empty())
    }

    /// All of this rank's peers in the group.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.port.peer_tags.keys().copied()
    }

    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        self.requests.iter().map(|&(peer, _)| peer)
    }

    /// Does what can be done without waiting.
    pub fn advance(&mut self, flags: &Flags) -> Result<Pace> {
        let index = match (self.present, flags.word(REQUEST).load(Acquire)) {
            (Some(index), _) => index,
            // A stream that is held may have asked with spoilt data.
            (None, request) if request == 0 || flags.held().is_some() => return Ok(Pace::Idle),
            (None, _) => {
                let index = *self.present.insert(flags.word(REQUEST).swap(0, AcqRel) as usize - 1);
                return self.start(index).map(|()| Pace::Moved);
            }
        };
        let before = self.requests.len();
        for at in (0..before).rev() {
            if self.requests[at].1.test()? {
                self.requests.swap_remove(at);
            }
        }
        if !self.requests.is_empty() {
            return Ok(if self.requests.len() < before { Pace::Moved } else { Pace::KeepPolling });
        }
        self.finish(index)?;
        self.present = None;
        flags.word(ANSWER).fetch_or(1, AcqRel);
        Ok(Pace::Moved)
    }

    fn start(&mut self, index: usize) -> Result<()> {
        let Self { tasks, requests, port, .. } = self;
        let Task { before, nests, sums, parcels, counted, .. } = &tasks[index];
        port.device.iter().try_for_each(Device::bind)?;
        unsafe { before.replay_on_host() };
        nests.iter().for_each(|nest| unsafe { nest.run_on_host() });
        if let Some((batch, fold)) = sums {
            batch.iter().for_each(|sum| unsafe { fold_on_host(sum.to, &sum.terms, *fold) });
        }
        for &parcel in parcels {
            if parcel.direction == Direction::Send {
                unsafe { (parcel.buffer.address() as *mut u64).write(port.group_id) };
            }
            unsafe { port.post(parcel, requests) }?;
        }
        let Some(CountedExchange { outbox, inbox, spans, peers }) = counted else { return Ok(()) };
        for &(position, peer) in peers {
            let [sent_at, sent, due_at, due] =
                unsafe { (spans.address() as *const [usize; 4]).add(position).read() };
            let (incoming, outgoing) =
                (inbox.bytes(due_at..due_at + due), outbox.bytes(sent_at..sent_at + sent));
            unsafe { port.post(Parcel { direction: Direction::Receive, peer, buffer: incoming }, requests) }?;
            unsafe { port.post(Parcel { direction: Direction::Send, peer, buffer: outgoing }, requests) }?;
        }
        Ok(())
    }

    fn finish(&self, index: usize) -> Result<()> {
        let Task { parcels, after, .. } = &self.tasks[index];
        for Parcel { peer, buffer, .. } in parcels {
            if unsafe { (buffer.address() as *const u64).read() } != self.port.group_id {
                return Err(error!(
                    Invalid,
                    "rank {peer} has enqueued a prepared group that this rank has dropped"
                ));
            }
        }
        unsafe { after.replay_on_host() };
        Ok(())
    }

    /// Leaks the buffers that MPI may still use. It makes no MPI call.
    pub fn abandon(&mut self) {
        let Some(Task { parcels, counted, .. }) = self.present.take().map(|index| &self.tasks[index]) else {
            return;
        };
        let boxes = counted.iter().flat_map(|counted| [counted.outbox, counted.inbox]);
        let buffers = parcels.iter().map(|parcel| parcel.buffer).chain(boxes);
        buffers.filter_map(|buffer| buffer.block()).for_each(|block| block.abandon());
        self.requests.clear();
    }
}

impl Port {
    /// # Safety
    /// The buffer must be left alone until the requests have ended, or be leaked.
    unsafe fn post(&self, parcel: Parcel, requests: &mut Vec<(usize, Request)>) -> Result<()> {
        let (Parcel { direction, peer, buffer }, _mpi) = (parcel, Library::lock());
        for start in (0..buffer.len()).step_by(self.message_bytes) {
            let piece = buffer.bytes(start..buffer.len().min(start + self.message_bytes));
            // SAFETY: passed on to the caller.
            let request = match direction {
                Direction::Send => unsafe { self.mpi.send(piece, peer, self.peer_tags[&peer]) },
                Direction::Receive => unsafe { self.mpi.receive(piece, peer, self.own_tag) },
            };
            requests.push((peer, request?));
        }
        Ok(())
    }
}
