//! One collective call over [`Link`]s, each call being one run. It makes no wait itself.
//!
//! A rank posts an envelope to every other: with the piece if that is small, and otherwise after lending its memory.
//! The envelopes hold each rank's call and its term of the [`balance`], so after this one trip all ranks know whether
//! the whole call is right. Only a rank that has lent memory waits again, until that is released.
//!
//! No piece is overwritten before it has been read. The calls that succeed have even and odd runs in turn, and a rank posts
//! for one only after it has finished with the last. So once a call has succeeded, both ranks of a pair are done with all
//! earlier ones. The next piece goes where an earlier call's lay, or where this rank has just read. After a call that does
//! not succeed, all ranks vote on the general path before they post again.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Error, Result, error};
use crate::memory::{Region, Segment};
use crate::transport::balance::balance;
use crate::transport::carriers::{EAGER_BYTES, Envelope, Link};

/// For each rank that has one, in order, its piece.
pub(super) type Pieces<'a> = [(usize, Region<'a>)];

/// The signature of a rank that cannot take the shortcut.
const UNSUITED: u64 = 0;

/// One rank's part of a call. The pieces are contiguous host memory.
#[derive(Clone, Copy)]
pub(super) struct ShmCall<'a> {
    /// The ranks number their collective calls alike, even when they make different ones.
    pub number: u64,
    /// Is the same on ranks that make the same call, and never 0.
    pub signature: u64,
    pub sends: &'a Pieces<'a>,
    pub receives: &'a Pieces<'a>,
}

/// What a call needs beside its links.
pub(super) trait Node<S> {
    /// Waits until `has_come` holds for all links. False if some rank has gone the general path instead.
    fn wait(&self, has_come: impl Fn(&Link<S>) -> bool) -> Result<bool>;

    /// # Safety
    /// `to` must be contiguous host memory that nothing else is using.
    unsafe fn read_private(&self, peer: usize, address: usize, to: Region<'_>) -> Result<()>;

    fn has_given_up(&self, peer: usize) -> Error;
}

/// A rank's links to all the others.
pub(super) struct Mesh<S> {
    /// Starting with that to the next rank, so that the ranks do not all turn to one at once.
    pub links: Vec<Link<S>>,
    pub me: usize,
    /// The calls that have succeeded, which are the same on all ranks.
    successes: AtomicU64,
}

impl<S: Segment> Mesh<S> {
    pub fn new(links: Vec<Link<S>>, me: usize) -> Self {
        Self { links, me, successes: 0.into() }
    }

    /// A link picks its slot, and the inbox for a long piece, by the lowest bit of the run.
    #[inline]
    fn run_of(&self, number: u64) -> u64 {
        2 * (number + 1) + self.successes.load(Relaxed) % 2
    }

    /// Sends all ranks to the general path.
    pub fn decline(&self, number: u64) {
        let (run, envelope) =
            (self.run_of(number), Envelope { address: 0, len: 0, signature: UNSUITED, balance: 0 });
        // SAFETY: the peer has finished with the slot.
        self.links.iter().for_each(|link| unsafe { link.post(run, Some(envelope), Region::of(&[])) });
    }

    /// Waits for all envelopes. False, on all ranks, unless each `fits` and the terms of the balance sum to zero.
    #[inline]
    fn agree(
        &self,
        run: u64,
        balance: u64,
        node: &impl Node<S>,
        fits: impl Fn(Envelope) -> bool,
    ) -> Result<bool> {
        // A peer that has given up has also poisoned its engine, and the news of that ends the wait.
        if !node.wait(|link| link.peer_has_posted(run) && !link.peer_has_revoked())? {
            return Ok(false);
        }
        let mut envelopes = self.links.iter().map(|link| link.envelope(run));
        let add = |sum: u64, envelope| fits(envelope).then(|| sum.wrapping_add(envelope.balance));
        let is_right = envelopes.try_fold(balance, add) == Some(0);
        // Only one thread is ever in a call.
        self.successes.store(self.successes.load(Relaxed) + u64::from(is_right), Relaxed);
        Ok(is_right)
    }

    /// Gives every other rank `data`, which fits a slot. Returns the run for which theirs has been posted, or `None` on
    /// all ranks if the general path must do the work. It stays there until this rank's next call.
    #[inline]
    pub fn share(
        &self,
        number: u64,
        signature: u64,
        data: Region<'_>,
        node: &impl Node<S>,
    ) -> Result<Option<u64>> {
        let (run, len) = (self.run_of(number), data.len());
        let envelope = Envelope { address: 0, len, signature, balance: 0 };
        // SAFETY: the call has borrowed the data, and the peer has finished with the slot.
        self.links.iter().for_each(|link| unsafe { link.post(run, Some(envelope), data) });
        let fits = |theirs: Envelope| theirs.signature == signature && theirs.len == len;
        Ok(self.agree(run, 0, node, fits).inspect_err(|_| self.give_up())?.then_some(run))
    }

    #[cold]
    fn give_up(&self) {
        self.links.iter().for_each(Link::revoke);
    }

    /// Exchanges the pieces. False, on all ranks, if the general path must. After a failure the pieces to send
    /// may be changed: no peer will take that for data.
    pub fn exchange(&self, call: ShmCall<'_>, node: &impl Node<S>) -> Result<bool> {
        let ShmCall { number, signature, sends, receives } = call;
        let (run, balance) = (self.run_of(number), balance(self.me, sends, receives));
        for link in &self.links {
            let mut piece = piece_of(sends, link.peer);
            let envelope = Envelope { address: piece.address(), len: piece.len(), signature, balance };
            if piece.len() > EAGER_BYTES {
                link.lend(run);
                piece = Region::of(&[]);
            }
            // SAFETY: the call has borrowed the piece, and the peer has finished with the slot.
            unsafe { link.post(run, Some(envelope), piece) };
        }
        self.receive(run, balance, call, node).inspect_err(|_| self.give_up())
    }

    fn receive(&self, run: u64, balance: u64, call: ShmCall<'_>, node: &impl Node<S>) -> Result<bool> {
        let ShmCall { signature, sends, receives, .. } = call;
        let (own_source, own_target) = (piece_of(sends, self.me), piece_of(receives, self.me));
        if own_source.len() == own_target.len() {
            // SAFETY: both are host memory that this call has borrowed.
            unsafe { own_source.copy_on_host(own_target) };
        }
        if !self.agree(run, balance, node, |theirs| theirs.signature == signature)? {
            return Ok(false);
        }
        for link in &self.links {
            let (piece, Envelope { address, len, .. }) = (piece_of(receives, link.peer), link.envelope(run));
            // SAFETY, for both blocks: the call has borrowed the piece exclusively.
            if len != piece.len() {
                return Err(error!(Invalid, "the ranks of a collective call disagree on its sizes"));
            } else if len <= EAGER_BYTES {
                unsafe { link.read(run, piece) };
                continue;
            }
            unsafe { node.read_private(link.peer, address, piece) }?;
            if !link.loan_still_holds(run) {
                return Err(node.has_given_up(link.peer));
            }
            link.release(run);
        }
        let is_free =
            |link: &Link<S>| piece_of(sends, link.peer).len() <= EAGER_BYTES || link.peer_has_released(run);
        Ok(self.links.iter().all(is_free) || node.wait(is_free)?)
    }
}

fn piece_of<'a>(pieces: &Pieces<'a>, rank: usize) -> Region<'a> {
    pieces.binary_search_by_key(&rank, |(rank, _)| *rank).map_or(Region::of(&[]), |at| pieces[at].1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::model::{ModelSegment, check};

    /// One of two ranks. It looks for its peer a few times, and then times out.
    struct ModelNode {
        mesh: Mesh<ModelSegment>,
        /// Each rank's private memory is one word.
        private: ModelSegment,
    }

    impl Node<ModelSegment> for ModelNode {
        fn wait(&self, has_come: impl Fn(&Link<ModelSegment>) -> bool) -> Result<bool> {
            let looks_again = || {
                loom::thread::yield_now();
                has_come(&self.mesh.links[0])
            };
            (has_come(&self.mesh.links[0]) || looks_again())
                .then_some(true)
                .ok_or_else(|| error!(Timeout, "no peer"))
        }

        unsafe fn read_private(&self, peer: usize, _: usize, to: Region<'_>) -> Result<()> {
            // SAFETY: passed on to the caller.
            unsafe { self.private.read(8 * peer, to.bytes(0..8)) };
            Ok(())
        }

        fn has_given_up(&self, _: usize) -> Error {
            error!(Timeout, "gave up")
        }
    }

    /// Two ranks make a call for each of `lens`, with pieces of so many words, and write their memory again after each.
    fn check_calls(lens: &'static [usize]) {
        static SUCCEEDED: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let before = SUCCEEDED.load(Relaxed);
        check(move || {
            let ([first, second], private) = (Link::model(), ModelSegment::new([0, 8]));
            let rank = |me: usize, link| {
                let node = ModelNode { mesh: Mesh::new(vec![link], me), private: private.clone() };
                move || {
                    let value = |rank: usize, number: u64| 10 * number + rank as u64;
                    for (number, &words) in (1..).zip(lens) {
                        let (sent, mut received) = (vec![value(me, number); words], vec![0u64; words]);
                        node.private.flag(8 * me).store(sent[0], Relaxed);
                        let sends = &[(1 - me, Region::of(bytemuck::cast_slice(&sent)))];
                        let receives = &[(1 - me, Region::of_mut(bytemuck::cast_slice_mut(&mut received)))];
                        let outcome = node
                            .mesh
                            .exchange(ShmCall { number: 2 * number, signature: 1, sends, receives }, &node);
                        node.private.flag(8 * me).store(0, Relaxed);
                        let Ok(is_done) = outcome else { return };
                        assert!(is_done && received[0] == value(1 - me, number), "{received:?}");
                    }
                    SUCCEEDED.fetch_add(1, Relaxed);
                }
            };
            let other = loom::thread::spawn(rank(1, second));
            rank(0, first)();
            other.join().unwrap();
        });
        assert!(SUCCEEDED.load(Relaxed) > before, "no interleaving got through");
    }

    #[test]
    fn a_call_gives_the_right_data_or_fails() {
        const LONG: usize = Link::LONG_WORDS;
        check_calls(&[1, 1, 1]);
        check_calls(&[LONG, LONG, LONG]);
        check_calls(&[LONG, 1, LONG]);
        check_calls(&[EAGER_BYTES / 8 + 1]);
    }
}
