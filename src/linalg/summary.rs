//! The public description of a schedule, with the bytes that it moves and the memory that it takes. Pure.

use std::fmt;

use serde::Serialize;

use super::int8::survey_memory;
use super::machine::Machine;
use super::problem::Problem;
use super::roles::PerMatrix;
use super::schedule::{Placement, Schedule};
use super::tuning::{Method, Transfer};
use super::workspace::{saturating_product, sum};
use crate::array::redistribution_scratch;
use crate::device::StagedCopier;
use crate::error::bytes;
use crate::layout::{Mnk, Role};

/// How a product runs, and what it moves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GemmSchedule {
    /// Which matrix needs no broadcast or sum: `"A"`, `"B"`, `"C"`, `"A and B"` or `"none"`.
    pub stationary: &'static str,
    /// Among how many ranks m, n and k are each divided.
    pub grid: [usize; 3],
    /// The matrices that are first brought into another layout.
    pub redistributed: Vec<&'static str>,
    /// How matrices in host memory reach the device, if any have to.
    pub transfer: Option<Transfer>,
    /// The matrices that go between host and device as whole tiles. [`Transfer::Auto`] may copy an operand in pageable
    /// memory, and stream the other matrices.
    pub copied: Vec<&'static str>,
    /// How many blocks a rank cuts its part of C into, down and across.
    pub blocks: [usize; 2],
    /// The rows and columns of a block.
    pub block: [usize; 2],
    /// The most of k in one step.
    pub panel: usize,
    /// The panels that travel while one is multiplied.
    pub look_ahead: usize,
    /// From one rank to another, by all ranks together.
    pub bytes_sent: u64,
    /// From host to device, by all ranks together.
    pub bytes_uploaded: u64,
    /// From device to host, by all ranks together.
    pub bytes_downloaded: u64,
    /// The bytes of device memory that a rank takes at most, besides the matrices.
    pub device_workspace: usize,
    /// The same for host memory.
    pub host_workspace: usize,
    /// [`Method::Native`] or [`Method::Int8`]. Under [`Method::Auto`], data that fails the guard is still multiplied natively.
    pub method: Method,
}

impl GemmSchedule {
    pub(crate) fn new(schedule: &Schedule, problem: &Problem, machine: &Machine) -> Self {
        let traffic = Traffic::of(schedule, problem);
        let transfer = if schedule.streams() {
            Some(Transfer::Stream)
        } else {
            schedule.copies().then_some(Transfer::Copy)
        };
        // Uploads and downloads each have their own pinned buffers.
        let is_staged = schedule.matrices.iter().any(|matrix| matrix.is_staged);
        let staging = if is_staged { 2 * StagedCopier::BUFFERS * machine.staging_bytes } else { 0 };
        // What the int8 engine takes depends on the data, so it counts with all that it may take.
        let (workspace, survey) = match schedule.int8 {
            Some(_) => (schedule.room, survey_memory(sum([schedule.tile.m, schedule.tile.n]))),
            None => (schedule.workspace().total(), 0),
        };
        let names = |is_named: fn(&Placement) -> bool| {
            Role::ALL.into_iter().filter(|&role| is_named(&schedule.matrices[role])).map(Role::name).collect()
        };
        Self {
            stationary: match schedule.grid() {
                Mnk { k: 1, .. } => "C",
                Mnk { m: 1, n: 1, .. } => "A and B",
                Mnk { n: 1, .. } => "A",
                Mnk { m: 1, .. } => "B",
                _ => "none",
            },
            grid: schedule.grid().to_array(),
            redistributed: names(|matrix| matrix.is_redistributed),
            transfer,
            copied: names(|matrix| matrix.is_copied),
            blocks: schedule.block_counts(),
            block: schedule.block,
            panel: schedule.panel_width,
            look_ahead: schedule.slots - 1,
            bytes_sent: traffic.sent as u64,
            bytes_uploaded: traffic.uploaded as u64,
            bytes_downloaded: traffic.downloaded as u64,
            device_workspace: sum([schedule.temporaries_on_device(), workspace]),
            host_workspace: sum([schedule.temporaries_on_host(), traffic.scratch_bytes, staging, survey]),
            method: if schedule.int8.is_some() { Method::Int8 } else { Method::Native },
        }
    }
}

/// The bytes that all ranks move together, and the scratch memory for moving them.
#[derive(Default)]
struct Traffic {
    sent: usize,
    uploaded: usize,
    downloaded: usize,
    /// The most host memory that a redistribution packs its messages in, on one rank.
    scratch_bytes: usize,
}

impl Traffic {
    fn of(schedule: &Schedule, problem: &Problem) -> Self {
        let [down, across] = schedule.block_counts();
        let reads_of_c = usize::from(problem.reads_c);
        // A is needed once for each column of blocks, and B once for each row.
        let reads = PerMatrix { a: across, b: down, c: reads_of_c };
        // The broadcasts of an operand, and the sum of C over the layers.
        let collectives = PerMatrix { a: across, b: down, c: 1 };
        let redistributions = PerMatrix { a: 1, b: 1, c: reads_of_c + 1 };
        let given = problem.given_layouts(&schedule.matrices.a.layout);

        let mut traffic = Self::default();
        for role in Role::ALL {
            let matrix = &schedule.matrices[role];
            let (elements, size) = (problem.sizes.elements_of(role), schedule.element_bytes[role]);
            let travelling_size = if role == Role::C { schedule.accumulator_element() } else { size };
            let peers = schedule.grid().sharing(role) - 1;
            traffic.sent = sum([
                traffic.sent,
                saturating_product([elements, collectives[role], peers, travelling_size]),
            ]);
            if matrix.is_redistributed
                && let Some(given) = &given[role]
            {
                let moved = saturating_product([given.moved_by(&matrix.layout), redistributions[role], size]);
                let scratch = redistribution_scratch(given, &matrix.layout, size);
                traffic.sent = sum([traffic.sent, moved]);
                traffic.scratch_bytes = traffic.scratch_bytes.max(scratch);
            }
            if matrix.is_streamed || matrix.is_copied {
                let uploads = if matrix.is_streamed { reads[role] } else { reads[role].min(1) };
                traffic.uploaded = sum([traffic.uploaded, saturating_product([elements, uploads, size])]);
                if role == Role::C {
                    traffic.downloaded = saturating_product([elements, size]);
                }
            }
        }
        traffic
    }
}

impl fmt::Display for GemmSchedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            stationary,
            grid: [p, q, layers],
            blocks: [down, across],
            block: [rows, cols],
            panel,
            look_ahead,
            ..
        } = self;
        write!(f, "{p}x{q}x{layers} ranks, {stationary} stationary, ")?;
        if !self.redistributed.is_empty() {
            write!(f, "{} redistributed, ", self.redistributed.join(" and "))?;
        }
        if let Some(transfer) = self.transfer {
            write!(f, "transfer {transfer}, ")?;
        }
        if self.transfer == Some(Transfer::Stream) && !self.copied.is_empty() {
            write!(f, "{} copied whole, ", self.copied.join(" and "))?;
        }
        if self.blocks != [1, 1] {
            write!(f, "{down}x{across} blocks of {rows}x{cols}, ")?;
        }
        if self.method == Method::Int8 {
            write!(f, "for int8, ")?;
        }
        write!(
            f,
            "panel {panel}, look-ahead {look_ahead}; moves {} between ranks",
            bytes(self.bytes_sent as usize)
        )?;
        match self.transfer {
            Some(_) => write!(
                f,
                ", {} up, {} down",
                bytes(self.bytes_uploaded as usize),
                bytes(self.bytes_downloaded as usize)
            ),
            None => Ok(()),
        }
    }
}
