//! How the futures of a product wait for each other and for the device. One thread polls them all.

use std::cell::RefCell;
use std::collections::VecDeque;

use crate::device::{Event, Mark, StagedCopier};
use crate::error::Result;
use crate::progress;

/// An unbounded first-in, first-out queue between two futures on one thread.
pub(super) struct Channel<T>(RefCell<VecDeque<T>>);

impl<T> Channel<T> {
    pub fn new() -> Self {
        Self(RefCell::default())
    }

    pub fn send(&self, item: T) {
        self.0.borrow_mut().push_back(item);
    }

    pub async fn recv(&self) -> T {
        progress::until(|| self.0.borrow_mut().pop_front()).await
    }
}

/// Polls a device event until it is complete. The wait counts as work, so that peers do not time out on this rank.
pub(super) async fn event_done(event: &Event) -> Result<()> {
    progress::until_true(|| event.is_complete().inspect(|_| progress::note_work())).await
}

/// As [`event_done`], for the copies before `mark`. Something else must advance the copier.
pub(super) async fn copies_done(copier: &RefCell<StagedCopier<'_>>, mark: &Mark) -> Result<()> {
    progress::until_true(|| copier.borrow().has_passed(mark).inspect(|_| progress::note_work())).await
}
