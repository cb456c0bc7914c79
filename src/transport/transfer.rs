//! A send or a receive, and the key by which the two are matched.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::route::Route;
use crate::element::Fold;
use crate::error::{Result, counted, ensure};
use crate::memory::Region;

/// A send matches the oldest receive from its rank with the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Key {
    /// Tells communicators apart.
    pub context: u64,
    pub tag: Tag,
}

impl Key {
    /// The key of a step of this collective call.
    pub fn step(self, step: usize) -> Self {
        let Tag::Collective(number) = self.tag else { unreachable!("only a collective call has steps") };
        Self { tag: Tag::Step(number, step as u64), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Tag {
    User(u32),
    /// A communicator numbers its collective calls.
    Collective(u64),
    /// A step of one, where several are under way at once.
    Step(u64, u64),
    Connect(u32),
    /// The notes with which ranks prepare a group.
    Preparing,
    /// The transfers of a prepared group that NCCL carries. The key's context is the receiver's reserved MPI tag.
    Prepared,
    /// The rest belong to one connection or access, which the key's context names.
    Memory,
    Signal,
    Access(u64),
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(tag) => write!(f, "tag {tag}"),
            Self::Collective(number) => write!(f, "collective call {number}"),
            Self::Step(number, step) => write!(f, "step {step} of collective call {number}"),
            Self::Connect(tag) => write!(f, "connect with tag {tag}"),
            Self::Preparing | Self::Prepared => f.write_str("a prepared group"),
            Self::Memory => f.write_str("a memory registration"),
            Self::Signal => f.write_str("a signal"),
            Self::Access(_) => f.write_str("a put or get"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// One send or receive. `peer` is a rank of the engine's communicator, and not of one that was split from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer<'a> {
    pub direction: Direction,
    pub peer: usize,
    pub key: Key,
    pub region: Region<'a>,
    /// The bytes in an element, for error messages.
    pub unit: usize,
    /// For a send: the route to take instead of the pair's.
    pub via: Option<Route>,
    /// For a receive without gaps: whether it takes a send that is shorter.
    pub accepts_shorter: bool,
}

/// The size of a send or a receive.
#[derive(Clone, Copy)]
pub(crate) struct Length {
    pub bytes: usize,
    /// The bytes in an element.
    pub unit: usize,
}

impl Length {
    /// Fails unless a receive of this length can take what is `sent`.
    #[inline]
    pub fn check_takes(
        self,
        sent: Self,
        accepts_shorter: bool,
        sender: usize,
        receiver: usize,
        key: Key,
    ) -> Result<()> {
        let is_shorter = || sent.bytes < self.bytes && sent.bytes.is_multiple_of(self.unit);
        ensure!(
            sent.bytes == self.bytes || accepts_shorter && is_shorter(),
            "rank {sender} sends {} to rank {receiver}, which expects {}{} ({})",
            amount(sent.bytes, sent.unit),
            if accepts_shorter { "up to " } else { "" },
            amount(self.bytes, self.unit),
            key.tag
        );
        Ok(())
    }
}

/// "2 elements (16 bytes)".
pub(crate) fn amount(len: usize, unit: usize) -> String {
    match unit {
        1 => counted(len, "byte"),
        _ => format!("{} ({})", counted(len / unit, "element"), counted(len, "byte")),
    }
}

/// A collective call that MPI and NCCL both have. Every rank's part is of the same size.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Native {
    /// In place: on a root, or else on all ranks.
    Reduce(Fold, Option<usize>),
    /// In place, from a root.
    Broadcast(usize),
    AllGather,
    ReduceScatter(Fold),
}

/// Numbers the transfers that a rank posts, from 1.
pub(super) type Id = u64;
