//! Records operations, and runs them together.

use std::fmt;

use crate::comm::Comm;
use crate::device::{View, ViewMut};
use crate::element::Element;
use crate::error::Result;
use crate::transport::{Tag, Transfer, progress};

/// Sends and receives that run together, so that their order cannot deadlock.
///
/// A group only records until [`run`](Self::run) is called. A send matches the oldest receive from
/// its rank with the same tag, and the two must be of the same size.
pub struct Group<'a> {
    comm: &'a Comm,
    transfers: Vec<Transfer<'a>>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new(comm: &'a Comm) -> Self {
        Self { comm, transfers: Vec::new() }
    }

    /// Records a send to `peer`.
    pub fn send<T: Element>(&mut self, peer: usize, tag: u32, data: impl Into<View<'a, T>>) -> Result<()> {
        self.comm.check_rank("peer", peer)?;
        let transfer = self.comm.sending(peer, self.comm.key(Tag::User(tag)), data.into().region());
        self.transfers.push(Transfer { unit: size_of::<T>(), ..transfer });
        Ok(())
    }

    /// Records a receive from `peer`.
    pub fn recv<T: Element>(&mut self, peer: usize, tag: u32, data: impl Into<ViewMut<'a, T>>) -> Result<()> {
        self.comm.check_rank("peer", peer)?;
        let transfer = self.comm.receiving(peer, self.comm.key(Tag::User(tag)), data.into().region());
        self.transfers.push(Transfer { unit: size_of::<T>(), ..transfer });
        Ok(())
    }

    /// Runs what was recorded, and returns when all of it has ended.
    pub fn run(self) -> Result<()> {
        progress::block_on(self.comm.engine().transfer(&self.transfers))
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("operations", &self.transfers.len()).finish_non_exhaustive()
    }
}
