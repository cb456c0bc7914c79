//! Shared memory as a node's ranks use it to signal to each other.
//!
//! That code is written against these two traits, and all its memory orderings are here. So the code that runs
//! on a [`ShmSegment`](super::ShmSegment) also runs under the model checker loom, which tries every outcome that the
//! weakest processor allows.

use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::region::Region;

/// An atomic word that one rank writes and another reads.
pub(crate) trait Flag {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn compare_exchange(&self, from: u64, to: u64, success: Ordering, failure: Ordering) -> bool;
    fn fence(order: Ordering);

    /// A release store. Whoever [`observe`](Self::observe)s the value also sees all that was written before.
    #[inline]
    fn publish(&self, value: u64) {
        self.store(value, Release);
    }

    #[inline]
    fn observe(&self) -> u64 {
        self.load(Acquire)
    }

    /// A compare-and-swap. Of two ranks that try it from the same value, one succeeds.
    #[inline]
    fn swap_if(&self, from: u64, to: u64) -> bool {
        self.compare_exchange(from, to, AcqRel, Acquire)
    }

    /// Withdraws a reader's permission to read some memory, without waiting for the reader. This is the writer's half
    /// of a seqlock: the memory may be written afterwards, and a reader that sees any such write gets false from
    /// [`still_holds`](Self::still_holds).
    fn revoke(&self, value: u64) {
        self.store(value, Relaxed);
        Self::fence(SeqCst);
    }

    /// The reader's half of the seqlock: whether all of this rank's reads so far came before a
    /// [`revoke`](Self::revoke).
    #[inline]
    fn still_holds(&self, value: u64) -> bool {
        Self::fence(Acquire);
        self.load(Relaxed) == value
    }
}

macro_rules! flag {
    ($Atomic:ty, $fence:path) => {
        impl Flag for $Atomic {
            #[inline]
            fn load(&self, order: Ordering) -> u64 {
                <$Atomic>::load(self, order)
            }

            #[inline]
            fn store(&self, value: u64, order: Ordering) {
                <$Atomic>::store(self, value, order);
            }

            #[inline]
            fn compare_exchange(&self, from: u64, to: u64, success: Ordering, failure: Ordering) -> bool {
                <$Atomic>::compare_exchange(self, from, to, success, failure).is_ok()
            }

            #[inline]
            fn fence(order: Ordering) {
                $fence(order);
            }
        }
    };
}

flag!(AtomicU64, fence);

#[cfg(test)]
flag!(loom::sync::atomic::AtomicU64, loom::sync::atomic::fence);

/// Shared memory that holds flags and data, both addressed by byte offset.
pub(crate) trait Segment {
    type Flag: Flag;

    fn flag(&self, offset: usize) -> &Self::Flag;

    /// Hints that these bytes will be read soon. A rank may be writing them.
    fn prefetch(&self, _offset: usize, _len: usize) {}

    /// # Safety
    /// `from` must be host memory that nothing is writing, and no rank may be using these bytes.
    unsafe fn write(&self, offset: usize, from: Region<'_>);

    /// # Safety
    /// `to` must be host memory that nothing else is using, and no rank may be writing these bytes.
    unsafe fn read(&self, offset: usize, to: Region<'_>);
}

/// A segment for loom. Data is held in relaxed atomics, so that an unsynchronised read can give a wrong value.
#[cfg(test)]
pub(crate) mod model {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use loom::sync::atomic::AtomicU64;

    use super::{Region, Relaxed, Segment};

    /// Checks `ranks` in every interleaving with up to three preemptions.
    pub fn check(ranks: impl Fn() + Send + Sync + 'static) {
        let mut checker = loom::model::Builder::new();
        checker.preemption_bound = Some(3);
        checker.check(ranks);
    }

    pub fn wait_until(mut condition: impl FnMut() -> bool) {
        while !condition() {
            loom::thread::yield_now();
        }
    }

    /// Clones share it. Only the first word of a piece moves.
    #[derive(Clone)]
    pub struct ModelSegment(Arc<BTreeMap<usize, AtomicU64>>);

    impl ModelSegment {
        /// It has a word only at each of `offsets`, as every word costs the checker time.
        pub fn new(offsets: impl IntoIterator<Item = usize>) -> Self {
            Self(Arc::new(offsets.into_iter().map(|offset| (offset, AtomicU64::new(0))).collect()))
        }
    }

    impl Segment for ModelSegment {
        type Flag = AtomicU64;

        fn flag(&self, offset: usize) -> &AtomicU64 {
            &self.0[&offset]
        }

        unsafe fn write(&self, offset: usize, from: Region<'_>) {
            if !from.is_empty() {
                assert!(from.len() >= 8);
                // SAFETY: passed on to the caller.
                self.flag(offset).store(unsafe { (from.address() as *const u64).read_unaligned() }, Relaxed);
            }
        }

        unsafe fn read(&self, offset: usize, to: Region<'_>) {
            if !to.is_empty() {
                assert!(to.len() >= 8);
                // SAFETY: passed on to the caller.
                unsafe { (to.address() as *mut u64).write_unaligned(self.flag(offset).load(Relaxed)) };
            }
        }
    }
}
