//! A send or a receive that is to be prepared.

use serde::{Deserialize, Serialize};

use crate::memory::Region;
use crate::transport::transfer::{Direction, Key, Transfer};

/// As a [`Transfer`], but its data may lie in several regions.
#[derive(Clone)]
pub(crate) struct Message<'a> {
    pub direction: Direction,
    pub peer: usize,
    pub key: Key,
    /// Its bytes, in order. None of them is empty.
    pub parts: Vec<Region<'a>>,
    /// The bytes in an element.
    pub unit: usize,
    /// Whether a receive takes a send that is shorter. It then has one part at most, without gaps.
    pub accepts_shorter: bool,
    pub runs: Runs,
}

/// The runs of a group that have a message. The others do its job in another way.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Runs {
    All,
    FromHost,
    OnStreams,
}

/// Names a send and the receive that it matches. Both ranks work it out alike.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct PieceId {
    pub sender: usize,
    pub receiver: usize,
    pub key: Key,
    /// How many earlier pieces have the same ranks and key.
    pub nth: usize,
}

impl<'a> Message<'a> {
    /// A message like `transfer`, whose data is in `parts`.
    pub fn new(transfer: Transfer<'a>, parts: impl IntoIterator<Item = Region<'a>>) -> Self {
        let Transfer { direction, peer, key, unit, accepts_shorter, .. } = transfer;
        let parts = parts.into_iter().filter(|part| !part.is_empty()).collect();
        Self { direction, peer, key, parts, unit, accepts_shorter, runs: Runs::All }
    }

    pub fn len(&self) -> usize {
        self.parts.iter().map(Region::len).sum()
    }

    /// A transfer for each part.
    pub(super) fn transfers(&self) -> impl Iterator<Item = Transfer<'a>> {
        let &Self { direction, peer, key, unit, .. } = self;
        let transfer =
            move |&region| Transfer { direction, peer, key, region, unit, via: None, accepts_shorter: false };
        self.parts.iter().map(transfer)
    }

    /// Cuts a receive down to the `len` bytes that will come.
    pub(super) fn shorten(&mut self, len: usize) {
        if len < self.len() {
            self.parts = Vec::from_iter((len > 0).then(|| self.parts[0].bytes(0..len)));
        }
    }
}

impl<'a> From<Transfer<'a>> for Message<'a> {
    fn from(transfer: Transfer<'a>) -> Self {
        Self::new(transfer, [transfer.region])
    }
}
