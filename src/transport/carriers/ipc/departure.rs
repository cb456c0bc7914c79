//! Keeps a rank's inbox alive until its peer has dropped their link too.
//!
//! On a two-way link the last piece may lie in the inbox of its sender, who does not wait for it to be read. If the sender
//! freed that memory, the receiver would read zeros.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::{Flag, ShmSegment};

/// A word of an inbox that the peer sets when it drops the link. It keeps the inbox's segment alive.
#[derive(Clone)]
pub(super) struct LeftFlag {
    pub segment: Arc<ShmSegment>,
    pub offset: usize,
}

/// The inboxes whose link this process has dropped, but the peer may not have. Each later drop frees those that it can.
static KEPT: Mutex<Vec<LeftFlag>> = Mutex::new(Vec::new());

/// Part of a link. Dropping it tells the peer, and waits for nobody.
pub(super) struct Departure {
    pub own: LeftFlag,
    pub theirs: LeftFlag,
}

impl Drop for Departure {
    fn drop(&mut self) {
        self.theirs.segment.word(self.theirs.offset).publish(1);
        let mut kept = KEPT.lock();
        kept.push(self.own.clone());
        kept.retain(|flag| flag.segment.word(flag.offset).observe() == 0);
    }
}
