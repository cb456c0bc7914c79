//! The transfers that are open, and the offers and receives that wait for each other.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::message::Offer;
use crate::error::Result;
use crate::transport::queues::Queues;
use crate::transport::transfer::{Id, Transfer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MatchState {
    /// It can still be withdrawn.
    Unmatched,
    /// A send of mapped memory. Its receiver may claim it at any moment, by a flag in shared memory.
    Claimable,
    Matched,
    /// A receive that reads the offer with this id, and owes its sender a `Done`.
    Pulling(Id),
}

pub(super) struct Entry {
    pub(super) transfer: Transfer<'static>,
    pub(super) state: MatchState,
}

/// A transfer that has ended.
pub(crate) struct Ended {
    /// Its place in its batch.
    pub position: usize,
    /// The bytes that it has moved, or its failure.
    pub bytes: Result<usize>,
}

/// A receive that has met its offer.
pub(super) struct Match {
    pub(super) receive: Id,
    pub(super) offer: Offer,
}

/// A send of another rank's.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct RemoteSend {
    pub(super) peer: usize,
    /// The peer's id for it.
    pub(super) id: Id,
}

/// The transfers that were posted together. They have consecutive ids.
#[derive(Default)]
pub(crate) struct PostedBatch {
    /// The id of its first transfer, which is also its own.
    first: Id,
    /// `None` for one that has ended.
    entries: Vec<Option<Entry>>,
    /// How many have not ended.
    pub open: usize,
    /// Grows whenever one of them makes progress, which restarts the timeout.
    pub steps: u64,
    /// Those that have ended, until their poster takes them.
    pub ended: Vec<Ended>,
}

#[derive(Default)]
pub(crate) struct Tables {
    last_id: Id,
    /// In order of their ids.
    batches: VecDeque<PostedBatch>,
    /// The latest batch to be removed. The next reuses its lists, to save allocations.
    spare: PostedBatch,
    /// [Notes](super::message::ControlMessage::Note) that nobody has asked for yet.
    pub notes: Queues<Vec<u8>>,
    /// The posted-receive queues: receives that have no offer yet.
    pub(super) posted_receives: Queues<Id>,
    /// The unexpected-message queues: offers that have no receive yet.
    pub(super) unexpected_offers: Queues<Offer>,
    /// The matches that have no carrier yet.
    pub(super) matches: Vec<Match>,
    /// The receives that wait for `Start`, by their sends.
    pub(super) accepted: FxHashMap<RemoteSend, Id>,
}

impl Tables {
    /// An id that no transfer has.
    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Gives the transfers their ids, and returns that of their batch.
    pub(super) fn enter(&mut self, transfers: &[Transfer<'static>], state: MatchState) -> Id {
        let first = self.last_id + 1;
        self.last_id += transfers.len().max(1) as Id;
        let PostedBatch { mut entries, ended, .. } = std::mem::take(&mut self.spare);
        entries.extend(transfers.iter().map(|&transfer| Some(Entry { transfer, state })));
        self.batches.push_back(PostedBatch { first, entries, open: transfers.len(), steps: 0, ended });
        first
    }

    /// The place of the batch that `id` lies in, if it is in any.
    #[inline]
    fn place_of(&self, id: Id) -> Option<usize> {
        self.batches.partition_point(|batch| batch.first <= id).checked_sub(1)
    }

    /// A batch that has not been removed.
    #[inline]
    pub(super) fn batch(&mut self, batch: Id) -> &mut PostedBatch {
        let place = self.place_of(batch).expect("a batch lasts until its poster removes it");
        &mut self.batches[place]
    }

    /// Forgets a batch whose transfers have all ended.
    pub(super) fn remove_batch(&mut self, batch: Id) {
        /// Longer lists are not worth keeping.
        const MOST_SPARE: usize = 1 << 14;
        if let Some(mut removed) = self.place_of(batch).and_then(|place| self.batches.remove(place))
            && removed.entries.capacity() <= MOST_SPARE
        {
            removed.entries.clear();
            removed.ended.clear();
            self.spare = removed;
        }
    }

    /// The transfer, unless it has ended.
    #[inline]
    pub(super) fn entry(&self, id: Id) -> Option<&Entry> {
        let batch = &self.batches[self.place_of(id)?];
        batch.entries.get((id - batch.first) as usize)?.as_ref()
    }

    /// As [`entry`](Self::entry), to change it.
    #[inline]
    pub(super) fn entry_mut(&mut self, id: Id) -> Option<&mut Entry> {
        let place = self.place_of(id)?;
        let batch = &mut self.batches[place];
        batch.entries.get_mut((id - batch.first) as usize)?.as_mut()
    }

    /// A transfer that is known not to have ended.
    #[inline]
    pub(super) fn transfer(&self, id: Id) -> &Transfer<'static> {
        &self.entry(id).expect("the transfer is open").transfer
    }

    pub(super) fn open_entries(&self, ids: std::ops::Range<Id>) -> impl Iterator<Item = &Entry> {
        ids.filter_map(|id| self.entry(id))
    }

    pub(super) fn open_ids(&self) -> Vec<Id> {
        let all = self.batches.iter().flat_map(|batch| (batch.first..).zip(&batch.entries));
        all.filter(|(_, entry)| entry.is_some()).map(|(id, _)| id).collect()
    }

    /// Notes that a transfer has made progress.
    pub(super) fn note_step(&mut self, id: Id) {
        if self.entry(id).is_some() {
            self.batch(id).steps += 1;
        }
    }

    /// Ends a transfer, and leaves its outcome in its batch. Returns it, unless it had ended before.
    #[inline]
    pub(super) fn end(&mut self, id: Id, outcome: Result<()>) -> Option<Entry> {
        let place = self.place_of(id)?;
        let batch = &mut self.batches[place];
        let position = (id - batch.first) as usize;
        let entry = batch.entries.get_mut(position)?.take()?;
        batch.open -= 1;
        batch.steps += 1;
        batch.ended.push(Ended { position, bytes: outcome.map(|()| entry.transfer.region.len()) });
        Some(entry)
    }

    pub(super) fn set_state(&mut self, id: Id, state: MatchState) -> Option<&Transfer<'static>> {
        let entry = self.entry_mut(id)?;
        entry.state = state;
        Some(&entry.transfer)
    }
}
