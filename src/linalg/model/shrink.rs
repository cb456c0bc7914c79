//! Fits a schedule into less memory. Pure.

use crate::layout::MatrixAxis::{self, Rows};
use crate::layout::Role;
use crate::linalg::schedule::Schedule;
use crate::linalg::workspace::sum;

/// When memory is short, C is cut into blocks before panels get narrower than this.
const NARROW_PANEL: usize = 256;
/// The int8 engine passes over C once for each panel, and so needs wider ones.
const NARROW_INT8_PANEL: usize = 2048;

/// Cuts down the workspace until it fits in the schedule's room. Returns false if it cannot.
pub(super) fn shrink(schedule: &mut Schedule) -> bool {
    let (room, wanted_slots) = (schedule.room, schedule.slots);
    let narrow_panel = if schedule.int8.is_some() { NARROW_INT8_PANEL } else { NARROW_PANEL };
    let mut workspace = schedule.workspace();
    while workspace.total() > room {
        let for_panels = sum([workspace.panels(), schedule.engine_bytes().for_panels()]);
        let Schedule { tile, block, panel_width, slots, accumulators, scatter_axis, .. } = schedule;
        let is_mostly_panels = 3 * (for_panels / 4) > workspace.total() - for_panels;
        // In a tie the scatter axis stays whole. A block that is cut along it is summed by only some of the layers.
        let longer = MatrixAxis::BOTH
            .into_iter()
            .max_by_key(|&axis| (block[axis], axis != *scatter_axis))
            .unwrap_or(Rows);
        if *slots > 3 {
            *slots -= 1;
        } else if *panel_width > narrow_panel && is_mostly_panels {
            *panel_width /= 2;
        } else if block[longer] > *panel_width {
            let len = tile.shape_of(Role::C)[longer];
            let count = len.div_ceil(block[longer]);
            block[longer] = len.div_ceil(count + count.div_ceil(8)).min(block[longer] - 1);
            *accumulators = 2;
        } else if *panel_width > 1 {
            *panel_width /= 2;
        } else if *slots > 1 || *accumulators > 1 {
            *slots = 1;
            *accumulators = 1;
        } else {
            return false;
        }
        workspace = schedule.workspace();
    }
    // The last step may have freed enough to restore some of the look-ahead.
    let spare_slots = (room - workspace.total()) / workspace.slot_pair().max(1);
    schedule.slots += spare_slots.min(wanted_slots - schedule.slots);
    true
}
