//! Lets a collective call be cancelled without leaving the other ranks behind.
//!
//! The call waits at a gate until all ranks have come, and then they vote on going through. A rank
//! that cancels meanwhile leaves a *stray* at the gate, which votes no. So all ranks get the same
//! error, and go on counting their calls alike.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{Ballot, Comm};
use crate::error::{Result, error};
use crate::transport::Key;
use crate::transport::progress::{self, Outstanding, Pace};

type Passage = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

#[derive(Default)]
pub(super) struct Strays(Mutex<Vec<Passage>>);

impl Outstanding for Strays {
    fn advance(&self) -> Pace {
        if let Some(mut strays) = self.0.try_lock() {
            strays.retain_mut(|stray| progress::poll_once(stray).is_none());
        }
        Pace::Idle
    }
}

impl Comm {
    /// Returns once all ranks have come and none has cancelled, or at once when this one cancels.
    pub(crate) async fn gate(&self, key: Key, is_cancelled: &Cell<bool>) -> Result<()> {
        const CALL: &str = "a collective operation of a group";
        let cancelled = || error!(Cancelled, "the collective operation was cancelled");
        self.engine().check_usable()?;
        let (circle, has_voted, has_left) =
            (self.0.circle.clone(), Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
        let (voted, left) = (has_voted.clone(), has_left.clone());
        let mut passage: Passage = Box::pin(async move {
            circle.vote(key, CALL, Ok(Ballot::default())).await?;
            voted.store(true, Relaxed);
            let ballot = if left.load(Relaxed) { Err(cancelled()) } else { Ok(Ballot::default()) };
            circle.vote(key, CALL, ballot).await.map(drop)
        });
        let outcome = progress::until(|| {
            let is_leaving = is_cancelled.get() && !has_voted.load(Relaxed);
            if is_leaving { Some(None) } else { progress::poll_once(&mut passage).map(Some) }
        });
        if let Some(outcome) = outcome.await {
            return self.or_poison(outcome);
        }
        has_left.store(true, Relaxed);
        let strays = self.0.family.strays.get_or_init(|| {
            let strays = Arc::<Strays>::default();
            progress::register(Arc::downgrade(&strays) as _);
            strays
        });
        strays.0.lock().push(passage);
        Err(cancelled())
    }
}
