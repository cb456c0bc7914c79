//! What the kernels of a call know of all its ranks. `kernels/counted.cu` has the same structures.

use bytemuck::{Pod, Zeroable};

use super::fault::Fault;
use crate::device::{Function, Launch, THREADS};

const SOURCE: &str = concat!(
    include_str!("../../../kernels/copy.cu"),
    include_str!("../../../kernels/numbers.cu"),
    include_str!("../../../kernels/sort.cu"),
    include_str!("../../../kernels/counted.cu"),
    include_str!("../../../kernels/experts.cu")
);

pub(super) fn function(name: &'static str) -> Function {
    Function { source: SOURCE, options: Vec::new(), name, cuda_target: None }
}

/// A row of so many blocks, and at least one.
pub(super) fn blocks(count: usize) -> Launch {
    Launch::new([count.max(1) as u32, 1, 1], [THREADS, 1, 1])
}

/// For the kernels that run on the host.
///
/// # Safety
/// There must be `len` values at `address`, which nothing else uses in conflict while the result lives.
pub(super) unsafe fn array<'a, T>(address: usize, len: usize) -> &'a mut [T] {
    // SAFETY: passed on to the caller.
    if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) } }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`], unless `len` is 0.
pub(super) unsafe fn copy_bytes(from: usize, to: usize, len: usize) {
    if len > 0 {
        // SAFETY: passed on to the caller.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
    }
}

/// One rank. An address is 0 if this rank's kernels do not use that memory.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Party {
    /// The position of its first token among those of all ranks.
    pub first: usize,
    /// The rows that its source and its target have room for.
    pub source_rows: usize,
    pub target_rows: usize,
    /// A rank without it is *far*: MPI carries its rows.
    pub source: usize,
    pub weights: usize,
    pub target: usize,
    /// For what it has received, as `i64`.
    pub counts: usize,
    pub fault: usize,
}

/// What MPI carries to and from a far rank: offsets in the outbox and the inbox, and lengths, in bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Span {
    pub sent_at: usize,
    pub sent: usize,
    pub due_at: usize,
    pub due: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Site {
    /// A [`Party`] for each rank, and one more whose `first` is the number of all tokens.
    pub parties: usize,
    pub ranks: usize,
    pub me: usize,
    /// The ranks whose targets this one fills: itself, or as the leader of a shared GPU, all.
    pub first_served: usize,
    pub served: usize,
    /// This rank's copy of all ranks' lists, end to end.
    pub lists: usize,
    pub row_bytes: usize,
    /// A word that is not 0 once the runs have failed. The kernels then write to no rank's buffers.
    pub guard: usize,
    /// In pinned memory, if there are far ranks: a [`Span`] for each rank, and the rows for and from those.
    pub spans: usize,
    pub outbox: usize,
    pub inbox: usize,
}

/// For the kernels that run on the host, which may take all addresses as valid.
impl Site {
    pub fn party(&self, rank: usize) -> Party {
        assert!(rank <= self.ranks);
        // SAFETY: see above.
        unsafe { (self.parties as *const Party).add(rank).read() }
    }

    pub fn served(&self) -> std::ops::Range<usize> {
        self.first_served..self.first_served + self.served
    }

    pub fn is_far(&self, rank: usize) -> bool {
        self.party(rank).source == 0
    }

    pub fn set_span(&self, rank: usize, span: Span) {
        // SAFETY: see above.
        (unsafe { array(self.spans, self.ranks) })[rank] = span;
    }

    pub fn is_live(&self) -> bool {
        // SAFETY: see above.
        unsafe { &*(self.guard as *const std::sync::atomic::AtomicU64) }
            .load(std::sync::atomic::Ordering::Acquire)
            == 0
    }

    pub fn report(&self, fault: Fault) {
        // SAFETY: see above.
        self.served().for_each(|rank| unsafe { fault.store_unless_taken(self.party(rank).fault) });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_compile() {
        super::function("plan_moves").assert_compiles();
    }
}
