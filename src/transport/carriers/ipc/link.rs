//! The shared-memory protocol by which two ranks of a node exchange data without the engine.
//!
//! Prepared exchanges and the shared-memory collectives both use it. They go in numbered *runs*, and in a run a piece
//! travels in one of two ways:
//!
//! - **Eagerly.** The sender copies it into a *slot* of an *inbox*, as a rule the receiver's, and the receiver copies it out.
//! - **By rendezvous.** The owner *lends* its memory, the peer copies straight from or to it, and then *releases* it.
//!   An owner that times out *revokes* the loan without waiting. So the peer checks the loan again after its copy.
//!   A write cannot be undone in that way, so a peer *claims* the memory first, and an owner must *withdraw* it before
//!   that or else wait.
//!
//! On a *two-way* link, both ranks send in every run. There a piece over 512 bytes lies in the first slot of the receiver's inbox
//! in even runs, and of the sender's in odd runs. So each rank writes the buffer that it has just read, which is still in its
//! cache. That can halve the time of a run. The piece's flag is in the receiver's inbox all the same.
//!
//! Each rank has an inbox for the other on its own segment. Every flag in it but the last holds the number of a run:
//!
//! | Flag | Written by | Says |
//! |---|---|---|
//! | `LENT` | the peer | its memory may be read and written |
//! | `RELEASED` | the peer | it has finished with this rank's memory |
//! | `CLAIMED` | both, by compare-and-swap | this rank may write the peer's memory |
//! | `TAKEN` | this rank | it has emptied the slot |
//! | a slot's first word | the peer | its piece can be read |
//! | `LEFT` | the peer | it has dropped a two-way link |

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::departure::{Departure, LeftFlag};
use crate::memory::{Flag, Region, Segment, ShmSegment};
use crate::transport::transfer::Direction;

/// Up to this size, two copies through a slot cost less than the system call that reads a peer's private memory.
pub(crate) const EAGER_BYTES: usize = 8 << 10;

/// Words with different writers stay this far apart: CPUs fetch cache lines in pairs.
const LINE: usize = 128;
const LENT: usize = 0;
const RELEASED: usize = 8;
const CLAIMED: usize = 16;
const LEFT: usize = 24;
const TAKEN: usize = LINE;
const FIRST_SLOT: usize = 2 * LINE;
/// With two slots a sender that also receives never waits for one.
const SLOTS: u64 = 2;
/// A slot has its flag, then perhaps an [`Envelope`] at these offsets, and then the piece.
const ADDRESS: usize = 8;
const LEN: usize = 16;
const SIGNATURE: usize = 24;
const BALANCE: usize = 32;
/// A piece up to this size is fetched while its flag is polled, so that the two cache misses overlap.
const PREFETCHED_BYTES: usize = 512;
/// From this size, a piece changes inboxes on a two-way link. A shorter one gains nothing by it.
pub(crate) const TWO_WAY_BYTES: usize = PREFETCHED_BYTES + 1;
/// No run has this number.
const REVOKED: u64 = u64::MAX;

/// Describes a piece to a receiver that has not agreed on it beforehand.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    /// Where it lies in the sender's address space.
    pub address: usize,
    pub len: usize,
    /// Stands for the call that it is part of.
    pub signature: u64,
    /// The sender's term of a checksum of all ranks' sizes.
    pub balance: u64,
}

/// Regions of host memory that travel end to end, as one piece.
#[derive(Default)]
pub(crate) struct Parcel<'a> {
    parts: Vec<Region<'a>>,
    len: usize,
}

impl<'a> Parcel<'a> {
    pub fn extend(&mut self, parts: &[Region<'a>]) {
        for &part in parts {
            Region::append(&mut self.parts, part);
            self.len += part.len();
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// What the slots of an inbox hold.
#[derive(Clone, Copy)]
pub(crate) struct SlotLayout {
    /// The bytes of the flag, and of the envelope if there is one.
    header: usize,
    /// The bytes of the longest piece.
    eager: usize,
}

impl SlotLayout {
    pub const WITH_ENVELOPES: Self = Self { header: BALANCE + 8, eager: EAGER_BYTES };

    /// For pieces whose length both ranks know.
    pub fn without_envelopes(eager: usize) -> Self {
        Self { header: 8, eager }
    }

    pub fn inbox_len(self) -> usize {
        FIRST_SLOT + if self.eager == 0 { 0 } else { SLOTS as usize * self.slot_len() }
    }

    #[inline]
    fn slot_len(self) -> usize {
        (self.piece_offset(self.eager) + self.eager).next_multiple_of(LINE)
    }

    /// Where a piece of `len` bytes lies in its slot. A short one arrives in one fetch with its flag. A longer one is
    /// kept out of the line that the receiver polls, which also aligns it.
    #[inline]
    fn piece_offset(self, len: usize) -> usize {
        if self.header + len <= LINE { self.header } else { LINE }
    }
}

pub(crate) struct Inbox<S = ShmSegment> {
    segment: Arc<S>,
    offset: usize,
    layout: SlotLayout,
}

impl<S: Segment> Inbox<S> {
    /// The inbox in the [`inbox_len`](SlotLayout::inbox_len) bytes at `offset`.
    pub fn new(segment: Arc<S>, offset: usize, layout: SlotLayout) -> Self {
        Self { segment, offset, layout }
    }

    #[inline]
    fn flag(&self, flag: usize) -> &S::Flag {
        self.segment.flag(self.offset + flag)
    }

    /// The offset in the segment of this run's slot.
    #[inline]
    fn slot(&self, run: u64) -> usize {
        self.offset + FIRST_SLOT + (run % SLOTS) as usize * self.layout.slot_len()
    }

    /// The offset in the segment of this run's piece, which has `len` bytes.
    #[inline]
    fn piece(&self, run: u64, len: usize) -> usize {
        self.slot(run) + self.layout.piece_offset(len)
    }
}

pub(crate) struct Link<S = ShmSegment> {
    pub peer: usize,
    own: Inbox<S>,
    theirs: Inbox<S>,
    /// The peer is known to have emptied its slots up to this run.
    taken: u64,
    is_two_way: bool,
    _departure: Option<Departure>,
}

/// The rendezvous.
impl<S: Segment> Link<S> {
    pub fn new(peer: usize, own: Inbox<S>, theirs: Inbox<S>) -> Self {
        Self { peer, own, theirs, taken: 0, is_two_way: false, _departure: None }
    }

    /// Lets the peer use this rank's memory.
    #[inline]
    pub fn lend(&self, run: u64) {
        self.theirs.flag(LENT).publish(run);
    }

    /// Says that this rank waits no longer, and so may change its memory.
    pub fn revoke(&self) {
        self.theirs.flag(LENT).revoke(REVOKED);
    }

    #[inline]
    pub fn peer_has_revoked(&self) -> bool {
        self.own.flag(LENT).observe() == REVOKED
    }

    /// Gets leave to write the peer's memory. False if it has been withdrawn. A rank that claims must do so in every run.
    pub fn claim(&self, run: u64) -> bool {
        self.own.flag(CLAIMED).swap_if(run - 1, run)
    }

    /// Refuses the peer's claim, in this run and all later ones. False if it has claimed already.
    pub fn withdraw(&self, run: u64) -> bool {
        let flag = self.theirs.flag(CLAIMED);
        flag.swap_if(run - 1, REVOKED) || flag.observe() == REVOKED
    }

    #[inline]
    pub fn peer_has_lent(&self, run: u64) -> bool {
        self.own.flag(LENT).observe() == run
    }

    /// Whether all that this rank has read of the peer's memory so far is what was lent.
    #[inline]
    pub fn loan_still_holds(&self, run: u64) -> bool {
        self.own.flag(LENT).still_holds(run)
    }

    /// Says that this rank has finished with the peer's memory.
    #[inline]
    pub fn release(&self, run: u64) {
        self.theirs.flag(RELEASED).publish(run);
    }

    #[inline]
    pub fn peer_has_released(&self, run: u64) -> bool {
        self.own.flag(RELEASED).observe() == run
    }
}

/// The slots.
impl<S: Segment> Link<S> {
    /// The segment, and the offset in it, of this run's piece of `len` bytes.
    #[inline(always)]
    fn place(&self, direction: Direction, run: u64, len: usize) -> (&S, usize) {
        let (sender, receiver) = match direction {
            Direction::Send => (&self.own, &self.theirs),
            Direction::Receive => (&self.theirs, &self.own),
        };
        if self.is_two_way && len >= TWO_WAY_BYTES {
            let inbox = if run.is_multiple_of(2) { receiver } else { sender };
            (&inbox.segment, inbox.piece(0, len))
        } else {
            (&receiver.segment, receiver.piece(run, len))
        }
    }

    /// Leaves a piece for the peer, with an envelope if its layout has them.
    ///
    /// # Safety
    /// `piece` must be contiguous host memory that fits a slot and that nothing is writing. The peer must have
    /// finished with this run's slot. On a two-way link, this rank must have finished with the peer's earlier pieces.
    #[inline(always)]
    pub unsafe fn post(&self, run: u64, envelope: Option<Envelope>, piece: Region<'_>) {
        let (segment, slot) = (&self.theirs.segment, self.theirs.slot(run));
        if let Some(Envelope { address, len, signature, balance }) = envelope {
            let fields =
                [(ADDRESS, address as u64), (LEN, len as u64), (SIGNATURE, signature), (BALANCE, balance)];
            for (field, value) in fields {
                segment.flag(slot + field).store(value, Relaxed);
            }
        }
        let (buffer, offset) = self.place(Direction::Send, run, piece.len());
        // SAFETY: passed on to the caller.
        unsafe { buffer.write(offset, piece) };
        segment.flag(slot).publish(run);
    }

    #[inline]
    pub fn peer_has_posted(&self, run: u64) -> bool {
        self.own.segment.flag(self.own.slot(run)).observe() == run
    }

    /// The envelope that the peer has been seen to post.
    #[inline]
    pub fn envelope(&self, run: u64) -> Envelope {
        let field = |field| self.own.segment.flag(self.own.slot(run) + field).load(Relaxed);
        let (address, len) = (field(ADDRESS) as usize, field(LEN) as usize);
        Envelope { address, len, signature: field(SIGNATURE), balance: field(BALANCE) }
    }

    /// Copies out the piece that the peer has been seen to post.
    ///
    /// # Safety
    /// `piece` must be contiguous host memory of that length that nothing else is using.
    #[inline]
    pub unsafe fn read(&self, run: u64, piece: Region<'_>) {
        let (segment, offset) = self.place(Direction::Receive, run, piece.len());
        // SAFETY: the caller vouches for the piece, and the peer leaves the slot alone until told.
        unsafe { segment.read(offset, piece) };
    }

    /// Whether the peer has emptied this run's slot.
    pub fn has_room(&self, run: u64) -> bool {
        self.taken.max(self.theirs.flag(TAKEN).observe()) + SLOTS >= run
    }

    /// As [`post`](Self::post), for runs that are numbered without gaps, and whose receiver calls [`take`](Self::take).
    /// False if the slot is still full.
    ///
    /// # Safety
    /// The parcel must fit a slot, and nothing may be writing it. On a two-way link, this rank must have taken the peer's
    /// parcel of the run before.
    #[inline]
    pub unsafe fn put(&mut self, run: u64, parcel: &Parcel<'_>) -> bool {
        if self.taken + SLOTS < run {
            self.taken = self.taken.max(self.theirs.flag(TAKEN).observe());
            if self.taken + SLOTS < run {
                return false;
            }
        }
        let (segment, mut offset) = self.place(Direction::Send, run, parcel.len);
        for &part in &parcel.parts {
            // SAFETY: the caller vouches for the parcel, and the peer has finished with the slot.
            unsafe { segment.write(offset, part) };
            offset += part.len();
        }
        self.theirs.segment.flag(self.theirs.slot(run)).publish(run);
        true
    }

    /// Reads a parcel, and frees its slot. False if it has not come yet.
    ///
    /// # Safety
    /// The parcel must be as long as the peer's, and nothing else may be using it.
    #[inline]
    pub unsafe fn take(&mut self, run: u64, parcel: &Parcel<'_>) -> bool {
        let (segment, mut offset) = self.place(Direction::Receive, run, parcel.len);
        if parcel.len <= PREFETCHED_BYTES {
            segment.prefetch(offset, parcel.len);
        }
        if !self.peer_has_posted(run) {
            return false;
        }
        for &part in &parcel.parts {
            // SAFETY: the caller vouches for the parcel, and the peer leaves the slot alone until told.
            unsafe { segment.read(offset, part) };
            offset += part.len();
        }
        self.own.flag(TAKEN).publish(run);
        // The peer has begun this run, so it has ended the last.
        self.taken = self.taken.max(run - 1);
        true
    }
}

impl Link {
    /// Makes it two-way. Each inbox must have room for both ranks' pieces.
    ///
    /// Both ranks must call this before the first run, and only once they know that the other has its link. Otherwise the
    /// [`Departure`] would keep an inbox for good.
    pub fn make_two_way(&mut self) {
        let left = |inbox: &Inbox| LeftFlag { segment: inbox.segment.clone(), offset: inbox.offset + LEFT };
        self._departure = Some(Departure { own: left(&self.own), theirs: left(&self.theirs) });
        self.is_two_way = true;
    }

    /// The piece of `len` bytes that the peer has been seen to post, where it lies.
    #[inline]
    pub fn posted(&self, run: u64, len: usize) -> Region<'_> {
        let (segment, start) = self.place(Direction::Receive, run, len);
        segment.region(start..start + len)
    }
}

#[cfg(test)]
impl Link<crate::memory::model::ModelSegment> {
    /// The words in a piece that changes inboxes.
    pub const LONG_WORDS: usize = TWO_WAY_BYTES.div_ceil(8);

    /// Both ends of a two-way link between ranks 0 and 1, for loom. Only the first word of a piece travels, and a piece has one
    /// word or [`LONG_WORDS`](Self::LONG_WORDS).
    pub fn model() -> [Self; 2] {
        let layout = SlotLayout::WITH_ENVELOPES;
        let slots = [FIRST_SLOT, FIRST_SLOT + layout.slot_len()];
        let in_slots = slots
            .map(|slot| [0, ADDRESS, LEN, SIGNATURE, BALANCE, layout.header].map(|field| slot + field))
            .concat();
        let words = [&[LENT, RELEASED, CLAIMED, TAKEN, FIRST_SLOT + LINE][..], &in_slots].concat();
        let segments = [(); 2].map(|()| Arc::new(crate::memory::model::ModelSegment::new(words.clone())));
        let inbox = |rank: usize| Inbox::new(segments[rank].clone(), 0, layout);
        [0, 1].map(|rank| Link { is_two_way: true, ..Link::new(1 - rank, inbox(rank), inbox(1 - rank)) })
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, cast_slice_mut};
    use loom::thread::spawn;

    use super::*;
    use crate::memory::model::{ModelSegment, check, wait_until};

    fn parcel(word: Region<'_>) -> Parcel<'_> {
        Parcel { parts: vec![word], len: word.len() }
    }

    #[test]
    fn a_slot_is_not_overrun_or_read_early() {
        check(|| {
            let [mut sender, mut receiver] = Link::model();
            // SAFETY, for both blocks: each piece is a local word.
            let sending = spawn(move || {
                for run in 1..=SLOTS + 1 {
                    wait_until(|| unsafe { sender.put(run, &parcel(Region::of(&(10 * run).to_ne_bytes()))) });
                }
            });
            for run in 1..=SLOTS + 1 {
                let mut piece = [0; 8];
                wait_until(|| unsafe { receiver.take(run, &parcel(Region::of_mut(&mut piece))) });
                assert_eq!(u64::from_ne_bytes(piece), 10 * run);
            }
            sending.join().unwrap();
        });
    }

    #[test]
    fn two_ranks_on_a_two_way_link_read_each_others_pieces() {
        check(|| {
            let exchange = |mut link: Link<ModelSegment>| {
                let (me, peer) = (1 - link.peer as u64, link.peer as u64);
                for run in 1..=3 {
                    let (sent, mut received) = ([10 * run + me; Link::LONG_WORDS], [0u64; Link::LONG_WORDS]);
                    // SAFETY, for both blocks: each piece is a local array.
                    wait_until(|| unsafe { link.put(run, &parcel(Region::of(cast_slice(&sent)))) });
                    wait_until(|| unsafe {
                        link.take(run, &parcel(Region::of_mut(cast_slice_mut(&mut received))))
                    });
                    assert_eq!(received[0], 10 * run + peer);
                }
            };
            let [first, second] = Link::model();
            let other = spawn(move || exchange(second));
            exchange(first);
            other.join().unwrap();
        });
    }

    /// Both ends of a two-way link, within this process.
    fn two_way_pair() -> [Link; 2] {
        let layout = SlotLayout::without_envelopes(EAGER_BYTES);
        let [(first, first_name), (second, second_name)] =
            [(); 2].map(|()| ShmSegment::new(layout.inbox_len()).unwrap());
        [(1, first, second_name), (0, second, first_name)].map(|(peer, own, theirs)| {
            let inbox = |segment| Inbox::new(Arc::new(segment), 0, layout);
            let mut link = Link::new(peer, inbox(own), inbox(ShmSegment::join(theirs).unwrap()));
            link.make_two_way();
            link
        })
    }

    #[test]
    fn a_piece_outlives_its_senders_link_and_its_memory_is_freed_later() {
        let [mut sender, mut receiver] = two_way_pair();
        let segments = [&sender, &receiver].map(|link| Arc::downgrade(&link.own.segment));
        let (sent, mut received) = ([7; EAGER_BYTES], [0; EAGER_BYTES]);
        // SAFETY, for both blocks: each piece is a local array.
        assert!(unsafe { sender.put(1, &parcel(Region::of(&sent))) });
        drop(sender);
        assert!(unsafe { receiver.take(1, &parcel(Region::of_mut(&mut received))) });
        assert_eq!(received, sent);
        drop(receiver);
        assert!(segments.iter().all(|segment| segment.strong_count() == 0));
    }
}
