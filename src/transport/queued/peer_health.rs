//! Holds a stream whose NCCL peer has given up.
//!
//! A rank cannot write such a peer's flags, and NCCL does not promise that an aborted communicator sends nothing more. So
//! each NCCL group also carries the senders' `HEALTH`, and this kernel follows it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Pod, Zeroable};

use crate::device::{BuiltIn, Function, Launch};

/// `kernels/signal.cu` has the same fields. Addresses are as kernels see them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct CheckPeers {
    pub own_health: usize,
    pub count: usize,
    /// For each peer: the word that has come from it, and what `own_health` becomes unless that is 0.
    pub healths: usize,
    pub holds: usize,
}

impl BuiltIn for CheckPeers {
    fn function(&self) -> Function {
        Function::standing("check_peers")
    }

    fn launch(&self) -> Launch {
        Launch::covering(self.count)
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(self).into()
    }

    unsafe fn run_on_host(&self) {
        // SAFETY, for both blocks: passed on to the caller.
        let word = |list: usize, peer: usize| unsafe { (list as *const u64).add(peer).read() };
        let own = unsafe { &*(self.own_health as *const AtomicU64) };
        for peer in (0..self.count).filter(|&peer| word(self.healths, peer) != 0) {
            let _ = own.compare_exchange(0, word(self.holds, peer), SeqCst, SeqCst);
        }
    }
}
