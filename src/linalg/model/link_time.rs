//! The cost model's estimate of the time that a schedule spends between host and device. Pure.
//!
//! Pinned memory crosses at the link's speed, whatever its shape. Pageable memory is *staged*: it crosses as fast as the
//! host's threads copy it, and they are much slower on short pieces of rows than on contiguous memory. So an operand whose
//! panels are columns in memory may arrive sooner as a whole tile, even though no GEMM overlaps that.

use crate::layout::{Role, Side};
use crate::linalg::machine::Machine;
use crate::linalg::panels::mean_range;
use crate::linalg::problem::Problem;
use crate::linalg::roles::{PerMatrix, PerOperand};
use crate::linalg::schedule::Schedule;

/// Starting on a piece of a row takes a core as long as copying this many bytes.
const ROW_START_BYTES: f64 = 4096.0;
/// The shortest pieces are no slower than this many times contiguous memory, since a core works on several at once.
const WORST_SLOWDOWN: f64 = 3.0;

/// On the rank that has most to move. Staged memory counts only as far as the GEMMs, which take `gemm_seconds`, do not
/// hide it.
pub(super) fn link_seconds(
    schedule: &Schedule,
    problem: &Problem,
    machine: &Machine,
    gemm_seconds: f64,
) -> f64 {
    let [m, n, k] = schedule.tile.to_array().map(|len| len as f64);
    let [down, across] = schedule.block_counts().map(|count| count as f64);
    let elements = PerMatrix { a: m * k, b: k * n, c: m * n };
    // A streamed A is needed once for each column of blocks, and B once for each row.
    let uses = PerMatrix { a: across, b: down, c: 1.0 };
    let mut exposed = 0.0;
    let mut overlapped = 0.0;
    for role in Role::ALL {
        let matrix = &schedule.matrices[role];
        let bytes =
            schedule.element_bytes[role] as f64 * elements[role] / schedule.grid().sharing(role) as f64;
        if matrix.is_staged && matrix.is_streamed {
            overlapped += uses[role] * bytes * slowdown(schedule, problem, role) / machine.staged_link;
        } else if matrix.is_staged {
            exposed += bytes / machine.staged_link;
        } else if matrix.is_streamed || matrix.is_copied {
            exposed += uses[role] * bytes / machine.link;
        }
    }
    exposed + f64::max(overlapped - gemm_seconds, 0.0)
}

/// How much longer the host takes over a streamed matrix than over as much contiguous memory.
fn slowdown(schedule: &Schedule, problem: &Problem, role: Role) -> f64 {
    let Schedule { tile, block: [block_rows, block_cols], .. } = *schedule;
    let (piece, row) = match role {
        Role::A if problem.rows_are_outer.a => (panel_piece(schedule, Side::A), tile.k),
        Role::B if problem.rows_are_outer.b => (panel_piece(schedule, Side::B), tile.k),
        Role::A => (block_rows, tile.m),
        Role::B | Role::C => (block_cols, tile.n),
    };
    if piece >= row {
        return 1.0;
    }
    f64::min(1.0 + ROW_START_BYTES / (piece * schedule.element_bytes[role]) as f64, WORST_SLOWDOWN)
}

/// The neighbouring indices of k that a typical panel takes from its owner's tile.
fn panel_piece(schedule: &Schedule, side: Side) -> usize {
    let Schedule { tile, panel_width, first_panel_width, .. } = *schedule;
    // Panels that grow by a quarter end at about a quarter of k.
    let width = (tile.k / 4).max(first_panel_width).min(panel_width);
    let axes = PerOperand::from_fn(|side| schedule.matrices[side.role()].layout.axis(side.k_axis()));
    width.min(mean_range(axes, side))
}
