//! A stand-in for NCCL on the strict test device, so that the route can be tested without a GPU.
//!
//! It is as awkward as NCCL is allowed to be. A call stays in progress until its peers have made theirs, and
//! moves one message at a time with no buffering, in an order of its own. It says nothing about the bindings.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::communicator::{Communicator, Message, UniqueId};
use crate::device::{Device, Folding, Stream};
use crate::error::{Result, error};
use crate::memory::{Copies, Region, ShmSegment};
use crate::progress::{Backoff, Pace};
use crate::transport::transfer::{Direction, Native};

const MOST_RANKS: usize = 16;
/// Each pair of ranks has a mailbox each way: a word, and room for this many bytes of a message.
const CHUNK: usize = 256 << 10;
const MAILBOX: usize = 128 + CHUNK;
/// A call looks for an abort only when it has waited this long. So one whose peer is ready still moves its data.
const ABORT_NOTICED_AFTER: Duration = Duration::from_millis(50);

/// The name of new mailboxes, which last as long as this process.
pub(super) fn unique_id() -> Result<UniqueId> {
    let (segment, name) = ShmSegment::new(MOST_RANKS * MOST_RANKS * MAILBOX)?;
    std::mem::forget(segment);
    let mut id = UniqueId::default();
    postcard::to_slice(&name, bytemuck::bytes_of_mut(&mut id.0)).expect("a segment's name fits");
    Ok(id)
}

pub(super) struct StrictComm {
    mailboxes: Arc<Mailboxes>,
    call: Option<JoinHandle<Result<()>>>,
}

struct Mailboxes {
    segment: ShmSegment,
    rank: usize,
    size: usize,
    is_aborted: AtomicBool,
    /// Whether a call has noticed that.
    has_stopped: AtomicBool,
}

impl StrictComm {
    pub fn join(id: UniqueId, rank: usize, size: usize) -> Result<Self> {
        if size > MOST_RANKS {
            return Err(error!(Unavailable, "the stand-in for NCCL has room for {MOST_RANKS} ranks"));
        }
        let name = postcard::from_bytes(bytemuck::bytes_of(&id.0)).expect("the id is a segment's name");
        let mailboxes = Mailboxes {
            segment: ShmSegment::join(name)?,
            rank,
            size,
            is_aborted: false.into(),
            has_stopped: false.into(),
        };
        Ok(Self { mailboxes: mailboxes.into(), call: None })
    }

    fn begin(
        &mut self,
        stream: &mut Stream,
        call: impl FnOnce(&Mailboxes, &Device) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        assert!(self.call.is_none(), "the communicator is used while a call is in progress");
        stream.synchronize()?;
        let (mailboxes, device) = (self.mailboxes.clone(), stream.device().clone());
        self.call = Some(std::thread::spawn(move || call(&mailboxes, &device)));
        Ok(())
    }
}

fn copy(device: &Device, from: Region<'_>, to: Region<'_>) -> Result<()> {
    device.stream()?.scope(|queue| queue.copies(&Copies::one(from, to)))
}

impl Mailboxes {
    fn wait_until(&self, word: &AtomicU64, wanted: impl Fn(u64) -> bool) -> Result<u64> {
        let (mut backoff, since) = (Backoff::default(), Instant::now());
        while !wanted(word.load(Acquire)) {
            if self.is_aborted.load(Relaxed) && since.elapsed() > ABORT_NOTICED_AFTER {
                self.has_stopped.store(true, Relaxed);
                return Err(error!(Internal, "NCCL was aborted"));
            }
            backoff.pause(Pace::Idle);
        }
        Ok(word.load(Acquire))
    }

    fn exchange(&self, device: &Device, mut messages: Vec<Message>) -> Result<()> {
        let mailbox = |message: &Message| match message.direction {
            Direction::Send => self.rank * MOST_RANKS + message.peer,
            Direction::Receive => message.peer * MOST_RANKS + self.rank,
        };
        messages.sort_by_key(|message| std::cmp::Reverse(mailbox(message)));
        for message @ Message { direction, region, .. } in
            messages.iter().take_while(|_| !self.has_stopped.load(Relaxed))
        {
            // The word is 0, or the length of the message whose chunk is in the mailbox.
            let (start, len) = (mailbox(message) * MAILBOX, region.len());
            let word = self.segment.word(start);
            for chunk in (0..len).step_by(CHUNK).map(|first| region.bytes(first..len.min(first + CHUNK))) {
                let room = self.segment.region(start + 128..start + 128 + chunk.len());
                if *direction == Direction::Send {
                    copy(device, chunk, room)?;
                    word.store(len as u64, Release);
                    self.wait_until(word, |sent| sent == 0)?;
                } else {
                    assert_eq!(self.wait_until(word, |sent| sent != 0)?, len as u64, "NCCL's sizes differ");
                    copy(device, room, chunk)?;
                    word.store(0, Release);
                }
            }
        }
        Ok(())
    }

    /// Gathers all ranks' `send` on the host, and makes the result from that.
    fn collect(
        &self,
        device: &Device,
        native: Native,
        send: Region<'static>,
        recv: Region<'static>,
    ) -> Result<()> {
        let mut words = vec![0u64; (self.size * send.len()).div_ceil(8)];
        // SAFETY: the words outlive every use of the region.
        let all = unsafe { Region::of_mut(bytemuck::cast_slice_mut(&mut words)).unbound() };
        let part = |rank: usize| all.bytes(rank * send.len()..(rank + 1) * send.len());
        let both_ways = |peer| {
            let message = |direction, region| Message { direction, peer, region };
            [message(Direction::Send, send), message(Direction::Receive, part(peer))]
        };
        copy(device, send, part(self.rank))?;
        self.exchange(
            device,
            (0..self.size).filter(|&peer| peer != self.rank).flat_map(both_ways).collect(),
        )?;
        if let Native::Reduce(fold, _) | Native::ReduceScatter(fold) = native {
            let sum = Folding { to: part(0), terms: (0..self.size).map(part).collect() };
            device.host_stream()?.scope(|queue| queue.fold(&[sum], fold))?;
        }
        let start = match native {
            Native::Reduce(_, Some(root)) if root != self.rank => return Ok(()),
            Native::Reduce(..) | Native::AllGather => 0,
            Native::ReduceScatter(_) => self.rank * recv.len(),
            Native::Broadcast(root) => root * recv.len(),
        };
        copy(device, all.bytes(start..start + recv.len()), recv)
    }
}

impl Communicator for StrictComm {
    unsafe fn exchange(&mut self, stream: &mut Stream, messages: &[Message]) -> Result<()> {
        let messages = messages.to_vec();
        self.begin(stream, move |mailboxes, device| mailboxes.exchange(device, messages))
    }

    unsafe fn queue_exchange(&mut self, stream: &mut Stream, messages: &[Message]) -> Result<()> {
        let (mailboxes, device, messages) =
            (self.mailboxes.clone(), stream.device().clone(), messages.to_vec());
        // As with NCCL, a group that is aborted merely ends.
        stream.run_on_host(move || drop(mailboxes.exchange(&device, messages.clone())))
    }

    unsafe fn collect(
        &mut self,
        stream: &mut Stream,
        native: Native,
        send: Region<'static>,
        recv: Region<'static>,
    ) -> Result<()> {
        self.begin(stream, move |mailboxes, device| mailboxes.collect(device, native, send, recv))
    }

    fn is_ready(&mut self) -> Result<bool> {
        if let Some(call) = self.call.take_if(|call| call.is_finished()) {
            call.join().unwrap_or_else(|_| Err(error!(Internal, "the stand-in for NCCL was misused")))?;
        }
        Ok(self.call.is_none())
    }
}

impl Drop for StrictComm {
    fn drop(&mut self) {
        self.mailboxes.is_aborted.store(true, Relaxed);
        drop(self.call.take().map(JoinHandle::join));
    }
}
