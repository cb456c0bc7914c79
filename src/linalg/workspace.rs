//! SUMMA's working memory on the device: its size, and its division into buffers.

use super::roles::PerOperand;
use crate::memory::Region;

/// Saturates, so that a size which overflows is simply too large to fit.
pub(super) fn saturating_product(factors: impl IntoIterator<Item = usize>) -> usize {
    factors.into_iter().fold(1, usize::saturating_mul)
}

/// Saturates, as [`saturating_product`] does.
pub(super) fn sum(terms: impl IntoIterator<Item = usize>) -> usize {
    terms.into_iter().fold(0, usize::saturating_add)
}

/// Rounds up to the alignment of device buffers.
pub(super) fn padded(bytes: usize) -> usize {
    bytes.saturating_add(255) / 256 * 256
}

/// Every size in bytes is [`padded`]. A buffer that is not needed has 0 bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct WorkspaceSize {
    pub slot_bytes: PerOperand<usize>,
    /// For each operand.
    pub slots: usize,
    pub accumulator_bytes: usize,
    pub accumulators: usize,
    pub inbox_bytes: usize,
    pub engine_bytes: usize,
}

pub(super) struct Workspace<'a> {
    /// Each holds one panel.
    pub slots: PerOperand<Vec<Region<'a>>>,
    /// Each holds one block of C.
    pub accumulators: Vec<Region<'a>>,
    /// Receives the layers' partial results.
    pub inbox: Region<'a>,
    /// The int8 engine's.
    pub engine: Region<'a>,
}

impl WorkspaceSize {
    /// The bytes in one slot of A and one of B.
    pub fn slot_pair(&self) -> usize {
        sum([self.slot_bytes.a, self.slot_bytes.b])
    }

    /// The bytes in all slots.
    pub fn panels(&self) -> usize {
        saturating_product([self.slot_pair(), self.slots])
    }

    pub fn total(&self) -> usize {
        sum([
            self.panels(),
            saturating_product([self.accumulator_bytes, self.accumulators]),
            self.inbox_bytes,
            self.engine_bytes,
        ])
    }

    /// The smallest workspace that serves two products in turn.
    pub fn union(self, other: Self) -> Self {
        Self {
            slot_bytes: PerOperand::from_fn(|side| self.slot_bytes[side].max(other.slot_bytes[side])),
            slots: self.slots.max(other.slots),
            accumulator_bytes: self.accumulator_bytes.max(other.accumulator_bytes),
            accumulators: self.accumulators.max(other.accumulators),
            inbox_bytes: self.inbox_bytes.max(other.inbox_bytes),
            engine_bytes: self.engine_bytes.max(other.engine_bytes),
        }
    }

    /// Cuts the buffers out of `memory`, which has [`total`](Self::total) bytes.
    pub fn divide<'a>(&self, memory: Region<'a>) -> Workspace<'a> {
        let mut used = 0;
        let mut take = |bytes: usize| {
            used += bytes;
            memory.bytes(used - bytes..used)
        };
        Workspace {
            slots: PerOperand::from_fn(|side| (0..self.slots).map(|_| take(self.slot_bytes[side])).collect()),
            accumulators: (0..self.accumulators).map(|_| take(self.accumulator_bytes)).collect(),
            inbox: take(self.inbox_bytes),
            engine: take(self.engine_bytes),
        }
    }
}
