//! Picks the algorithm of an all_to_allv that has no plan. `docs/plans.md` states the rule.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

use crate::comm::Comm;
use crate::plan::{Algorithm, Plan};
use crate::transport::Route;

/// Up to these sizes of part, a message costs more than passing the part on: a few times, and once.
const TINY: usize = 1 << 10;
const SMALL: usize = 8 << 10;
/// With fewer peers there are few messages to save, and few to get in each other's way.
const FEW_PEERS: usize = 12;

/// `largest` and `peers` are the greatest of all ranks': the bytes for one other rank, and how many
/// others get some. So all ranks pick alike.
pub(super) fn pick(comm: &Comm, [largest, peers]: [usize; 2]) -> &'static Plan {
    static PLANS: LazyLock<[Plan; 4]> = LazyLock::new(|| {
        [Algorithm::Direct, Algorithm::Pairwise, Algorithm::Bruck, Algorithm::TwoLevel(None)]
            .map(Plan::builtin)
    });
    let ([direct, pairwise, bruck, two_level], ranks) = (&*PLANS, comm.size());
    if peers < FEW_PEERS || 2 * peers < ranks || comm.is_all_ipc() {
        return direct;
    }
    let nodes = FxHashSet::from_iter(comm.nodes()).len();
    let rounds = ranks.next_power_of_two().ilog2() as usize;
    // Two levels leave a message for each other node, and Bruck's algorithm one for each round.
    if largest <= SMALL
        && comm.routes().contains(&Route::Ipc)
        && 2 * nodes <= ranks
        && (largest > TINY || nodes <= 4 * rounds)
    {
        two_level
    } else if largest <= TINY {
        bruck
    } else if largest >= comm.limits().piece && !comm.routes().contains(&Route::Nccl) {
        pairwise
    } else {
        direct
    }
}
