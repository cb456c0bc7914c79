//! The compare-and-swap that decides whether an offer is read or withdrawn, and the flag that says that a sender has given up.

use crate::memory::{Flag, Segment};
use crate::transport::transfer::Id;

/// The offers that a rank can have open to IPC at once. Further ones go by MPI.
const CLAIMS: usize = 1 << 16;
/// The word at this offset is 1 for as long as the sender leaves claimed memory alone.
const SENDER_VALID: usize = 0;
/// The claims start in another cache line, as they are written all the time.
const FIRST_CLAIM: usize = 128;
pub(super) const BYTES: usize = FIRST_CLAIM + 8 * CLAIMS;

/// One sender's words of shared memory.
///
/// Each open offer has one, which holds its id until either side swaps it for 0: the receiver before it reads
/// the data, the sender to withdraw it. So a withdrawn buffer is never read, and withdrawing needs no answer
/// from a peer that may be busy.
pub(super) struct Claims<S>(S);

impl<S: Segment> Claims<S> {
    pub fn of_sender(segment: S) -> Self {
        segment.flag(SENDER_VALID).publish(1);
        Self(segment)
    }

    pub fn of_receiver(segment: S) -> Self {
        Self(segment)
    }

    fn word_of(&self, id: Id) -> &S::Flag {
        self.0.flag(FIRST_CLAIM + 8 * (id as usize % CLAIMS))
    }

    /// Opens an offer to a claim. False if its word is taken.
    pub fn open(&self, id: Id) -> bool {
        self.word_of(id).swap_if(0, id)
    }

    /// Closes an offer: the receiver claims it so, and the sender withdraws it. False if the other side was first.
    pub fn close(&self, id: Id) -> bool {
        self.word_of(id).swap_if(id, 0)
    }

    pub fn is_open(&self, id: Id) -> bool {
        self.word_of(id).observe() == id
    }

    /// Says that the sender waits for no receiver any more, and so may change claimed memory.
    pub fn give_up(&self) {
        self.0.flag(SENDER_VALID).revoke(0);
    }

    /// Whether all that the receiver has read so far is what was sent.
    pub fn is_sender_valid(&self) -> bool {
        self.0.flag(SENDER_VALID).still_holds(1)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::memory::model::{ModelSegment, check};

    const ID: Id = 1;
    const SENT: u64 = 7;

    /// The sender offers a word, tries to withdraw it, gives up if it cannot, and writes it again.
    #[test]
    fn a_receiver_gets_what_was_sent_or_nothing() {
        check(|| {
            let (segment, memory) =
                (ModelSegment::new([SENDER_VALID, FIRST_CLAIM + 8]), ModelSegment::new([0]));
            let (sender, receiver) = (Claims::of_sender(segment.clone()), Claims::of_receiver(segment));
            let lent = memory.clone();
            let receiving = loom::thread::spawn(move || {
                let value = receiver.close(ID).then(|| lent.flag(0).load(Relaxed));
                (value.is_some(), value.filter(|_| receiver.is_sender_valid()))
            });
            memory.flag(0).store(SENT, Relaxed);
            assert!(sender.open(ID));
            let is_withdrawn = sender.close(ID);
            if !is_withdrawn {
                sender.give_up();
            }
            memory.flag(0).store(SENT + 1, Relaxed);
            let (is_claimed, received) = receiving.join().unwrap();
            assert_ne!(is_claimed, is_withdrawn);
            assert!(received.is_none_or(|value| value == SENT));
        });
    }
}
