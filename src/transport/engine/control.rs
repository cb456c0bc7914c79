//! The control channel: ordered messages between any two ranks, over MPI.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::message::{ControlMessage, Inline, Offer, Source};
use crate::error::{Result, error};
use crate::memory::{Region, append_bytes_of};
use crate::transport::carriers::{MpiComm, Request};
use crate::transport::transfer::Id;

/// Below the eager limit of the usual MPI transports. So a frame arrives without further help from
/// its sender, and one slow sender cannot block the single receive that serves all peers.
const FRAME: usize = 3968;
/// A few send buffers up to this size are kept for reuse.
const MOST_SPARE_BYTES: usize = 256 << 10;
const LAST_FRAME: i32 = 0;
const MORE_FRAMES: i32 = 1;

#[derive(Default)]
struct SendBuffer {
    bytes: Vec<u8>,
    /// Whether the peer may be waiting for it.
    urgent: bool,
}

pub(crate) struct Control {
    comm: MpiComm,
    frame: Vec<u8>,
    listening: Option<Request>,
    /// Buffers whose last frame has yet to come.
    incomplete: FxHashMap<usize, Vec<u8>>,
    outbox: FxHashMap<usize, SendBuffer>,
    to_self: Vec<ControlMessage>,
    /// A `Done` and its peer, which is not in the outbox yet because more sends may join it.
    done: Option<(usize, Range<Id>)>,
    sending: VecDeque<(Vec<Request>, SendBuffer)>,
    spare: Vec<Vec<u8>>,
    frames_sent: FxHashMap<usize, u64>,
    frames_received: u64,
}

impl Control {
    pub fn new(comm: MpiComm) -> Self {
        Self {
            comm,
            frame: vec![0; FRAME],
            listening: None,
            incomplete: FxHashMap::default(),
            outbox: FxHashMap::default(),
            to_self: Vec::new(),
            done: None,
            sending: VecDeque::new(),
            spare: Vec::new(),
            frames_sent: FxHashMap::default(),
            frames_received: 0,
        }
    }

    pub fn comm(&self) -> &MpiComm {
        &self.comm
    }

    /// Adds a message to the buffer that the next [`flush`](Self::flush) sends to `peer`.
    pub fn push(&mut self, peer: usize, message: ControlMessage) {
        if peer == self.comm.rank() {
            self.to_self.push(message);
        } else {
            self.write(peer, &message);
        }
    }

    /// Tells `peer` that its send has been copied. Consecutive sends share a message.
    #[inline]
    pub fn push_done(&mut self, peer: usize, send: Id) {
        match &mut self.done {
            Some((latest, sends)) if *latest == peer && sends.end == send => sends.end += 1,
            _ => {
                self.write_done();
                self.done = Some((peer, send..send + 1));
            }
        }
    }

    fn write_done(&mut self) {
        if let Some((peer, sends)) = self.done.take() {
            self.write(peer, &ControlMessage::Done(sends));
        }
    }

    /// As [`push`](Self::push), for an [inline](Source::Inline) offer to another rank.
    ///
    /// # Safety
    /// `data` must be host memory that nothing is writing.
    pub unsafe fn push_with_data(&mut self, peer: usize, offer: ControlMessage, data: Region<'_>) {
        // SAFETY: passed on to the caller.
        unsafe { append_bytes_of(data, self.write(peer, &offer)) };
    }

    /// Returns the buffer that it has written to.
    #[inline]
    fn write(&mut self, peer: usize, message: &ControlMessage) -> &mut Vec<u8> {
        let blank = || SendBuffer { bytes: self.spare.pop().unwrap_or_default(), urgent: false };
        let buffer = self.outbox.entry(peer).or_insert_with(blank);
        buffer.urgent |= !matches!(
            message,
            ControlMessage::Offer(..)
                | ControlMessage::Revoke(..)
                | ControlMessage::Mapping(_)
                | ControlMessage::ReleaseWindow { .. }
                | ControlMessage::Ping(_)
        );
        postcard::to_io(message, &mut buffer.bytes).expect("a message serialises into memory")
    }

    /// Sends what was pushed, and returns the number of messages that took.
    pub fn flush(&mut self) -> Result<u64> {
        self.write_done();
        let mut messages = 0;
        for (peer, buffer) in self.outbox.drain() {
            self.sending.push_back((Vec::new(), buffer));
            let (requests, buffer) = self.sending.back_mut().expect("a buffer was just added");
            let frames = buffer.bytes.len().div_ceil(FRAME);
            for (index, frame) in buffer.bytes.chunks(FRAME).enumerate() {
                let tag = if index + 1 == frames { LAST_FRAME } else { MORE_FRAMES };
                // SAFETY: the buffer stays in `sending`, or is leaked, until the request completes.
                let mut request = unsafe { self.comm.send(Region::of(frame), peer, tag) }?;
                if !request.test()? {
                    requests.push(request);
                }
            }
            *self.frames_sent.entry(peer).or_default() += frames as u64;
            messages += frames as u64;
        }
        for _ in 0..self.sending.len() {
            let (requests, _) = &mut self.sending[0];
            while requests.last_mut().map_or(Ok(false), Request::test)? {
                requests.pop();
            }
            if !requests.is_empty() {
                self.sending.rotate_left(1);
            } else if let Some((_, SendBuffer { mut bytes, .. })) = self.sending.pop_front()
                && self.spare.len() < 64
                && bytes.capacity() <= if self.spare.len() < 2 { MOST_SPARE_BYTES } else { 2 * FRAME }
            {
                bytes.clear();
                self.spare.push(bytes);
            }
        }
        Ok(messages)
    }

    pub fn owes_replies(&self) -> bool {
        self.sending.iter().any(|(_, buffer)| buffer.urgent)
    }

    /// Appends the messages that have arrived, each with its sender.
    pub fn receive(&mut self, messages: &mut Vec<(usize, ControlMessage)>) -> Result<()> {
        let me = self.comm.rank();
        messages.extend(self.to_self.drain(..).map(|message| (me, message)));
        if self.comm.size() == 1 {
            return Ok(());
        }
        loop {
            let request = match &mut self.listening {
                Some(request) => request,
                // SAFETY: the frame is not touched until the request completes or is cancelled.
                unset => unset.insert(unsafe { self.comm.receive_any(Region::of_mut(&mut self.frame)) }?),
            };
            let Some(arrival) = request.test_arrival()? else { return Ok(()) };
            self.listening = None;
            self.frames_received += 1;
            let (peer, frame) = (arrival.source, &self.frame[..arrival.len]);
            if arrival.tag == MORE_FRAMES {
                self.incomplete.entry(peer).or_default().extend_from_slice(frame);
                continue;
            }
            match self.incomplete.remove(&peer) {
                Some(mut whole) => {
                    whole.extend_from_slice(frame);
                    let whole = Arc::new(whole);
                    parse(peer, &whole, Some(whole.clone()), messages)?;
                }
                None => parse(peer, frame, None, messages)?,
            }
        }
    }

    /// For each rank, the frames that this one has sent it.
    pub fn frames_sent(&self) -> Vec<u64> {
        (0..self.comm.size()).map(|peer| self.frames_sent.get(&peer).copied().unwrap_or(0)).collect()
    }

    /// Discards what arrives. True once `expected` frames have, and all of this rank's have left.
    pub fn drain(&mut self, expected: u64) -> Result<bool> {
        self.outbox.clear();
        self.done = None;
        self.flush()?;
        self.receive(&mut Vec::new())?;
        Ok(self.frames_received == expected && self.sending.is_empty())
    }
}

/// Appends the messages in `bytes`. `kept` is a lasting copy of those, which is made here if an offer has data in them.
fn parse(
    peer: usize,
    bytes: &[u8],
    mut kept: Option<Arc<Vec<u8>>>,
    messages: &mut Vec<(usize, ControlMessage)>,
) -> Result<()> {
    let damaged = |cause| error!(Internal, "rank {peer} sent a damaged message: {cause}");
    let mut rest = bytes;
    while !rest.is_empty() {
        let mut message;
        (message, rest) = postcard::take_from_bytes(rest).map_err(damaged)?;
        if let ControlMessage::Offer(_, Offer { len, source: Source::Inline(data), .. }) = &mut message {
            let arrived = kept.get_or_insert_with(|| bytes.to_vec().into()).clone();
            *data = Some(Inline { arrived, start: bytes.len() - rest.len() });
            rest = rest.get(*len..).ok_or_else(|| damaged(postcard::Error::DeserializeUnexpectedEnd))?;
        }
        messages.push((peer, message));
    }
    Ok(())
}

impl Drop for Control {
    fn drop(&mut self) {
        if self.listening.as_mut().is_some_and(|request| !request.cancel()) {
            std::mem::forget(std::mem::take(&mut self.frame));
        }
        self.sending.drain(..).for_each(std::mem::forget);
    }
}
