//! The cost model, which picks a product's schedule. Pure. `docs/gemm.md` describes it.

mod link_time;
mod method;
mod shrink;

use super::int8::Setup;
use super::machine::{Machine, host_copy_rate};
use super::problem::Problem;
use super::roles::{PerMatrix, PerOperand};
use super::schedule::{Placement, Schedule};
use super::tuning::{Strategy, Transfer, Tuning};
use super::workspace::{padded, saturating_product, sum};
use crate::error::{Result, bytes, ensure, error};
use crate::layout::MatrixAxis::{self, Rows};
use crate::layout::{Cube, Layout, Mnk, Role, Side, Staircase};
use link_time::link_seconds;
use shrink::shrink;

/// From these panel widths on, a GEMM runs within a few percent of its peak.
const CPU_PANEL: usize = 512;
const GPU_PANEL: usize = 2048;
/// Streamed panels start narrow, so they can end wider.
const STREAMED_PANEL: usize = 4096;
/// The width of the first of them.
const FIRST_PANEL: usize = 256;
/// The bytes in a row of the first panel, if the host's threads have to collect it from the rows of a tile.
const FIRST_STAGED_ROW: usize = 8 << 10;
/// On a shared GPU, each panel costs a context switch between the ranks.
const SHARED_PANEL: usize = 8192;
/// The int8 engine passes over C once for each panel, so its panels are wider: where none travel, where they travel between
/// GPUs, and the first of streamed ones.
const INT8_PANEL: usize = 16384;
const INT8_BROADCAST_PANEL: usize = 4096;
const FIRST_INT8_PANEL: usize = 2048;
/// With so many blocks on each process, the rank that has most of a triangle has a sixteenth more than the mean.
const BLOCKS_OF_A_TRIANGLE: usize = 16;
/// The latency of a round of messages, as the bytes that could be sent in that time.
const ROUND_BYTES: f64 = 65536.0;
/// The time of a round of messages and small copies while a triangle is mirrored.
const MIRROR_ROUND_SECONDS: f64 = 50e-6;

/// Weighs the schedules of one product on one machine.
pub(crate) struct CostModel<'a> {
    pub problem: &'a Problem,
    pub machine: &'a Machine,
    pub tuning: &'a Tuning,
}

/// How a schedule fits in the available memory.
struct Fit {
    is_usable: bool,
    /// The bytes of device memory that it needs.
    needed: usize,
}

struct Candidate {
    schedule: Schedule,
    seconds: f64,
}

impl CostModel<'_> {
    /// The quickest schedule for one engine that fits in `available` bytes, together with the new matrices.
    fn quickest(&self, available: usize, int8: Option<Setup>) -> Result<Schedule> {
        let cubes = self.cubes()?;
        let mut least_needed = usize::MAX;
        for &transfer in self.transfers() {
            let mixes = self.mixes(transfer);
            let mut candidates = Vec::new();
            for (cube, &is_whole) in cubes.iter().flat_map(|cube| mixes.iter().map(move |mix| (cube, mix))) {
                for spills in [false, true] {
                    let mut schedule = self.unconstrained(cube, is_whole, spills);
                    self.cut(&mut schedule, int8);
                    let can_spill = schedule.redistributes();
                    let Fit { is_usable, needed } = self.fit(&mut schedule, available);
                    least_needed = least_needed.min(needed);
                    if is_usable {
                        // Of two that are otherwise equal, the one that stays on the device wins.
                        let seconds = self.seconds(&schedule) * if spills { 1.001 } else { 1.0 };
                        candidates.push(Candidate { schedule, seconds });
                    }
                    if !can_spill {
                        break;
                    }
                }
            }
            let quickest = candidates.into_iter().min_by(|one, other| one.seconds.total_cmp(&other.seconds));
            if let Some(Candidate { mut schedule, .. }) = quickest {
                self.add_tail(&mut schedule);
                return Ok(schedule);
            }
        }
        let hint =
            if self.tuning.transfer == Transfer::Copy { "; streaming needs less than copying" } else { "" };
        Err(error!(
            OutOfMemory,
            "a rank needs {} ({least_needed} bytes) of device memory for the product, and {} ({available} bytes) is available{hint}",
            bytes(least_needed),
            bytes(available)
        ))
    }

    /// A schedule with the same grid and placements, for another engine or encoding. `None` if it does not fit in the room.
    pub(super) fn refit(&self, schedule: &Schedule, int8: Option<Setup>) -> Option<Schedule> {
        let mut schedule = schedule.clone();
        self.cut(&mut schedule, int8);
        shrink(&mut schedule).then(|| {
            self.add_tail(&mut schedule);
            schedule
        })
    }

    /// Cuts down a schedule's workspace, if need be, to what `available` bytes leave beside the whole tiles.
    fn fit(&self, schedule: &mut Schedule, available: usize) -> Fit {
        let tiles = sum([self.new_on_device(schedule), schedule.temporaries_on_device()]);
        schedule.room = (available.saturating_sub(tiles) / 256 * 256).min(self.workspace_limit(schedule));
        let fits = shrink(schedule);
        // A redistribution needs some memory to pack in, at a time when there is no workspace.
        let packing = if schedule.redistributes() { padded(16 * self.problem.scalar.size()) * 8 } else { 0 };
        let needed = sum([tiles, schedule.workspace().total().max(packing)]);
        let could_stream = self.tuning.transfer == Transfer::Auto && schedule.copies();
        let should_stream = could_stream && schedule.is_cramped(self.tuning);
        Fit { is_usable: fits && needed <= available && !should_stream, needed }
    }

    /// A rank's even share of a matrix.
    fn bytes_per_rank(&self, role: Role) -> usize {
        saturating_product([
            self.problem.sizes.elements_of(role) / self.machine.ranks,
            self.problem.element_bytes()[role],
        ])
    }

    /// The transfer modes to try. The first that fits is taken.
    fn transfers(&self) -> &'static [Transfer] {
        let on_host = Role::ALL.into_iter().filter(|&role| self.problem.matrices[role].on_host);
        let is_small = sum(on_host.map(|role| self.bytes_per_rank(role))) < self.machine.streamed_bytes;
        match self.tuning.transfer {
            Transfer::Auto if is_small && !self.problem.is_pipelined => &[Transfer::Copy, Transfer::Stream],
            // The guard reads the operands before the product does, and a device reads them much faster.
            Transfer::Auto if self.tuning.demands_int8() => &[Transfer::Copy, Transfer::Stream],
            Transfer::Copy => &[Transfer::Copy],
            _ => &[Transfer::Stream],
        }
    }

    /// The ways to run a transfer mode. Each says which matrices, if they are in host memory, go between host and
    /// device as whole tiles. Of two that are as quick, the earlier is taken.
    fn mixes(&self, transfer: Transfer) -> Vec<PerMatrix<bool>> {
        let Problem { matrices, is_pageable, rows_are_outer, is_pipelined, .. } = self.problem;
        let mut mixes = vec![PerMatrix::from_fn(|_| transfer == Transfer::Copy)];
        if transfer == Transfer::Copy && self.tuning.transfer == Transfer::Auto && self.tuning.demands_int8()
        {
            mixes.insert(0, PerMatrix { c: false, ..mixes[0] });
        }
        if transfer == Transfer::Stream && self.tuning.transfer == Transfer::Auto && !is_pipelined {
            for side in Side::BOTH {
                let role = side.role();
                if matrices[role].on_host && is_pageable[role] && rows_are_outer[side] {
                    for mut mix in mixes.clone() {
                        mix[role] = true;
                        mixes.push(mix);
                    }
                }
            }
        }
        mixes
    }

    /// On the CPU the workspace is host memory, of which a product should take little more than its matrices do.
    fn workspace_limit(&self, schedule: &Schedule) -> usize {
        if !self.machine.is_cpu {
            return usize::MAX;
        }
        let matrices = sum(Role::ALL.map(|role| self.bytes_per_rank(role)));
        sum([matrices / 4, if schedule.int8.is_some() { 384 << 20 } else { 256 << 20 }])
    }

    /// The bytes of device memory that a rank needs for the matrices that have yet to be allocated.
    fn new_on_device(&self, schedule: &Schedule) -> usize {
        sum(Role::ALL.map(|role| {
            let matrix = &self.problem.matrices[role];
            let layout = matrix.layout.as_ref().unwrap_or(&schedule.matrices[role].layout);
            if matrix.is_new && !matrix.on_host {
                layout.max_tile_bytes(schedule.element_bytes[role])
            } else {
                0
            }
        }))
    }

    /// The cubes to weigh: those that leave a matrix in its layout, and the best few that divide m, n and k evenly.
    fn cubes(&self) -> Result<Vec<Cube>> {
        const EVEN_CUBES: usize = 3;
        let Problem { sizes, matrices, .. } = self.problem;
        let strategy = self.tuning.strategy;
        let ranks = self.machine.ranks;
        if let Strategy::Grid(dims @ [p, q, layers]) = strategy {
            ensure!(
                saturating_product(dims) == ranks,
                "the {p}x{q}x{layers} grid needs {} ranks, and there are {ranks}",
                saturating_product(dims)
            );
        }
        let stationary = match strategy {
            Strategy::KeepA => Some(Role::A),
            Strategy::KeepB => Some(Role::B),
            Strategy::KeepC => Some(Role::C),
            Strategy::Auto | Strategy::Grid(_) => None,
        };
        let is_allowed = |grid: Mnk| match strategy {
            Strategy::Grid(only) => grid.to_array() == only,
            _ => stationary.is_none_or(|role| grid.sharing(role) == 1),
        };

        let mut cubes = Vec::new();
        // The earlier cube wins a tie.
        for role in [Role::C, Role::A, Role::B] {
            if stationary.is_none_or(|only| only == role)
                && let Some(layout) = &matrices[role].layout
            {
                cubes.push(Cube::around(role, layout, *sizes));
                // On one rank they are all alike.
                if ranks == 1 {
                    break;
                }
            }
        }
        cubes.retain(|cube| is_allowed(cube.grid()));
        if cubes.is_empty() || stationary.is_none() && ranks > 1 {
            let mut grids: Vec<_> = grids_of(ranks).filter(|&grid| is_allowed(grid)).collect();
            grids.sort_by_key(|&grid| elements_per_rank(*sizes, grid));
            cubes.extend(grids.iter().take(EVEN_CUBES).map(|&grid| Cube::even(*sizes, grid)));
            if let Some(&grid) =
                grids.iter().find(|grid| grid.k == 1).filter(|_| self.problem.triangle.is_some())
            {
                cubes.push(Cube::cyclic(
                    *sizes,
                    grid,
                    sizes.m.div_ceil(BLOCKS_OF_A_TRIANGLE * grid.m.max(grid.n)),
                ));
            }
        }
        Ok(cubes)
    }

    /// The schedule on `cube` for one of the [`mixes`](Self::mixes), which has yet to be [`cut`](Self::cut). With `spills`,
    /// redistributed matrices go to host memory.
    fn unconstrained(&self, cube: &Cube, is_whole: PerMatrix<bool>, spills: bool) -> Schedule {
        let grid = cube.grid();
        let tile = Mnk::from_fn(|dim| cube.axes[dim].max_local_len());
        let given = self.problem.given_layouts(&cube.operand_layout(Side::A));
        let scatter_axis = scatter_axis(cube, tile, given.c.as_ref());
        let matrices = PerMatrix::from_fn(|role| {
            let on_cube = match role {
                Role::A => cube.operand_layout(Side::A),
                Role::B => cube.operand_layout(Side::B),
                Role::C => cube.layout(role, scatter_axis),
            };
            let lines_up = |own: &Layout| match role {
                Role::A => cube.takes(Side::A, own),
                Role::B => cube.takes(Side::B, own),
                Role::C => own.places_like(&on_cube),
            };
            let is_redistributed = given[role].as_ref().is_some_and(|own| !lines_up(own));
            let on_host = self.problem.matrices[role].on_host || spills && is_redistributed;
            let crosses_link = on_host && !self.machine.is_cpu;
            Placement {
                layout: match &given[role] {
                    Some(own) if !is_redistributed => own.clone(),
                    _ => on_cube,
                },
                is_redistributed,
                on_host,
                is_copied: crosses_link && is_whole[role],
                is_streamed: crosses_link && !is_whole[role],
                // A redistribution leaves it in pinned memory.
                is_staged: crosses_link && self.problem.is_pageable[role] && !is_redistributed,
            }
        });

        let k_is_in_order =
            Side::BOTH.iter().all(|side| matrices[side.role()].layout.axis(side.k_axis()).is_in_order());
        let has_slots = PerOperand::from_fn(|side| {
            let is_broadcast = grid.sharing(side.role()) > 1;
            // Where k is dealt cyclically, a panel may have to be gathered from several ranges of the tile.
            let is_gathered = !k_is_in_order && grid.outer(side) > 1;
            is_broadcast || is_gathered || matrices[side.role()].is_streamed
        });
        Schedule {
            cube: cube.clone(),
            matrices,
            scatter_axis,
            tile,
            block: tile.shape_of(Role::C),
            panel_width: tile.k,
            first_panel_width: tile.k,
            slots: 1,
            has_slots,
            accumulators: 1,
            tail_width: 0,
            strip_rows: tile.m,
            element_bytes: self.problem.element_bytes(),
            int8: None,
            why_native: "",
            room: usize::MAX,
        }
    }

    /// Gives a schedule the blocks and panels that suit its engine, with unlimited memory.
    fn cut(&self, schedule: &mut Schedule, int8: Option<Setup>) {
        let (tile, streams) = (schedule.tile, schedule.streams());
        let collects_rows = Side::BOTH.into_iter().any(|side| {
            let matrix = &schedule.matrices[side.role()];
            matrix.is_staged && matrix.is_streamed && self.problem.rows_are_outer[side]
        });
        let width = match int8 {
            Some(setup) => {
                let wanted = self.tuning.panel.unwrap_or_else(|| self.int8_panel_width(schedule));
                wanted.min(setup.encoding.family.most_depth())
            }
            None => self.tuning.panel.unwrap_or_else(|| self.panel_width(tile, schedule.has_slots, streams)),
        };
        schedule.int8 = int8;
        schedule.block = tile.shape_of(Role::C);
        schedule.panel_width = width.min(tile.k);
        schedule.first_panel_width = match int8 {
            Some(_) => FIRST_INT8_PANEL,
            None if collects_rows => FIRST_STAGED_ROW / self.problem.operand.size(),
            None => FIRST_PANEL,
        };
        schedule.slots = self.tuning.look_ahead.unwrap_or(if streams { 4 } else { 2 }).min(63) + 1;
        schedule.accumulators = if self.problem.is_pipelined && int8.is_none() { 2 } else { 1 };
        schedule.tail_width = 0;
        schedule.strip_rows = tile.m;
    }

    fn int8_panel_width(&self, schedule: &Schedule) -> usize {
        let operands = Side::BOTH.map(|side| (&schedule.matrices[side.role()], side));
        let best = match self.machine {
            _ if operands.iter().any(|(matrix, _)| matrix.is_streamed) => STREAMED_PANEL,
            _ if !schedule.has_slots.a && !schedule.has_slots.b => INT8_PANEL,
            Machine { shares_gpu: true, .. } => SHARED_PANEL,
            _ => INT8_BROADCAST_PANEL,
        };
        // No panel is wider than its owners' tiles.
        operands
            .iter()
            .map(|(matrix, side)| matrix.layout.axis(side.k_axis()).max_local_len())
            .fold(best, usize::min)
    }

    fn panel_width(&self, tile: Mnk, has_slots: PerOperand<bool>, streams: bool) -> usize {
        let efficient = match self.machine {
            Machine { is_cpu: true, .. } => CPU_PANEL,
            Machine { shares_gpu: true, .. } if !streams => SHARED_PANEL,
            Machine { shares_gpu: false, .. } if streams => STREAMED_PANEL,
            _ => GPU_PANEL,
        };
        let worthwhile = if has_slots.a || has_slots.b || streams {
            // Small tiles get wider panels, so that a step is worth its messages.
            (1 << 20) / (tile.m + tile.n)
        } else {
            // Nothing moves, so panels serve only to report progress, every few seconds.
            (self.machine.flops / tile.m as f64 / tile.n as f64) as usize
        };
        worthwhile.max(efficient)
    }

    fn gemm_seconds(&self, schedule: &Schedule) -> f64 {
        let share = if schedule.int8.is_some() { 1.0 } else { self.native_share(schedule) };
        share * self.problem.scalar.flops() * schedule.tile.multiplications() / self.machine.flops
    }

    /// The part of its tile that the busiest rank multiplies natively. Only the engine for one device leaves a triangle out.
    fn native_share(&self, schedule: &Schedule) -> f64 {
        let (axes, triangle) =
            (&schedule.cube.axes, self.problem.triangle.filter(|_| !self.machine.is_multi_device));
        let elements = schedule.tile.elements_of(Role::C) as f64;
        triangle.map_or(1.0, |triangle| Staircase::largest(triangle, &axes.m, &axes.n) / elements)
    }

    /// Whether a symmetric result is quicker by `half`, the schedule for one triangle, and then mirrored, than by `whole`.
    pub fn gains_by_symmetry(&self, half: &Schedule, whole: &Schedule) -> bool {
        let problem = Problem { triangle: None, ..self.problem.clone() };
        let is_on_host = self.problem.matrices.c.on_host || self.machine.is_cpu;
        // Half of C passes through memory three times, in a few rounds of messages for each 512 rows.
        let rate = if is_on_host { host_copy_rate(1) / 2.0 } else { self.machine.network };
        let rounds = 8.0 * self.problem.sizes.m.div_ceil(512) as f64 * MIRROR_ROUND_SECONDS;
        let mirroring = 1.5 * self.bytes_per_rank(Role::C) as f64 / rate + rounds;
        half.int8.is_none()
            && self.seconds(half) + mirroring < CostModel { problem: &problem, ..*self }.seconds(whole)
    }

    /// The time on the rank that has most to do.
    fn seconds(&self, schedule: &Schedule) -> f64 {
        let Machine { is_cpu, network, .. } = *self.machine;
        let size = schedule.element_bytes.map(|size| size as f64);
        let [m, n, k] = schedule.tile.to_array().map(|len| len as f64);
        let [down, across] = schedule.block_counts().map(|count| count as f64);
        // The bytes that pass through the rank: A once for each column of blocks, and B once for each row.
        let sums = m * n * schedule.accumulator_element() as f64;
        let used = PerMatrix { a: m * k * across * size.a, b: k * n * down * size.b, c: sums };
        let sharing = |role| schedule.grid().sharing(role) as f64;
        let remote = |role| used[role] * (1.0 - 1.0 / sharing(role));

        // Sums over layers and redistributions count twice: they do not overlap the GEMMs, and pass through
        // memory twice.
        let mut redistributed = 0.0;
        let mut redistributed_on_host = 0.0;
        let rounds_of_sum = if schedule.layers() > 1 { 2.0 } else { 0.0 };
        let mut rounds_of_redistribution = 0.0;
        for role in Role::ALL {
            let matrix = &schedule.matrices[role];
            if matrix.is_redistributed {
                let moved = 2.0 * saturating_product(matrix.layout.max_tile_shape()) as f64 * size[role];
                redistributed += moved;
                rounds_of_redistribution += 4.0;
                // One core sorts and copies it, however fast the network between the GPUs is.
                if self.problem.matrices[role].on_host && !is_cpu {
                    redistributed_on_host += moved;
                }
            }
        }
        let sent = remote(Role::A) + remote(Role::B) + 2.0 * remote(Role::C) + redistributed;
        let rounds =
            down * across * (k / schedule.panel_width as f64 + rounds_of_sum) + rounds_of_redistribution;
        let gemm_seconds = self.gemm_seconds(schedule);
        gemm_seconds
            + link_seconds(schedule, self.problem, self.machine, gemm_seconds)
            + (sent / network + redistributed_on_host / host_copy_rate(1))
            + rounds * ROUND_BYTES / network
    }

    /// Has the last block of a streamed C finish in strips, if it can.
    fn add_tail(&self, schedule: &mut Schedule) {
        let Machine { is_multi_device, flops, staging_bytes, .. } = *self.machine;
        // A sum over layers and the multi-device engine both work on whole blocks.
        if !schedule.matrices.c.is_streamed || schedule.layers() > 1 || is_multi_device {
            return;
        }
        let scalar = self.problem.scalar;
        let [rows, cols] = schedule.block;
        let link = if schedule.matrices.c.is_staged { self.machine.staged_link } else { self.machine.link };
        // The tail takes a little longer to multiply than the block takes to download.
        schedule.tail_width = (1.25 * scalar.size() as f64 * flops / (link * scalar.flops())) as usize;
        let mut strips = 16;
        if schedule.int8.is_some() {
            // The engine keeps the residues of two panels, and needs taller strips.
            (schedule.tail_width, strips) = (schedule.tail_width.min(schedule.panel_width + 1), 8);
        }
        let least_rows = staging_bytes.div_ceil(cols * scalar.size());
        let strip_rows = rows.div_ceil(strips).max(least_rows);
        schedule.strip_rows = if strip_rows > 128 { strip_rows.next_multiple_of(128) } else { strip_rows };
    }
}

/// Every way to arrange `ranks` in three dimensions.
fn grids_of(ranks: usize) -> impl Iterator<Item = Mnk> {
    let divisors = |count: usize| (1..=count).filter(move |&divisor| count.is_multiple_of(divisor));
    divisors(ranks).flat_map(move |k| divisors(ranks / k).map(move |m| Mnk { m, n: ranks / k / m, k }))
}

/// The elements of A, B and C that a rank handles. Those of C count twice if they are summed over layers.
fn elements_per_rank(sizes: Mnk, grid: Mnk) -> u128 {
    let m = sizes.m.div_ceil(grid.m) as u128;
    let n = sizes.n.div_ceil(grid.n) as u128;
    let k = sizes.k.div_ceil(grid.k) as u128;
    m * k + k * n + m * n * if grid.k > 1 { 2 } else { 1 }
}

/// Picks [`Schedule::scatter_axis`]: one that leaves C in its `given` layout, or else one that gives each layer a part.
fn scatter_axis(cube: &Cube, tile: Mnk, given: Option<&Layout>) -> MatrixAxis {
    let layers = cube.grid().k;
    // A layer's part is one range of indices, so the axis must not be dealt cyclically.
    let possible = MatrixAxis::BOTH
        .into_iter()
        .filter(|&axis| layers == 1 || cube.axes[Role::C.dims()[axis]].is_in_order());
    let keeps_c = |&axis: &MatrixAxis| given.is_some_and(|own| own.places_like(&cube.layout(Role::C, axis)));
    let is_too_short = |&axis: &MatrixAxis| tile.shape_of(Role::C)[axis] < layers;
    possible.clone().find(keeps_c).or(possible.min_by_key(is_too_short)).unwrap_or(Rows)
}

#[cfg(test)]
mod tests;
