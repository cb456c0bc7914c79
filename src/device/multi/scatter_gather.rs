//! Moves rows between host memory and their devices, with a thread and a [`StagedCopier`] for each device.

use std::ops::Range;

use super::Devices;
use super::partition::Partition;
use crate::device::allocation::Allocation;
use crate::device::staged_copier::StagedCopier;
use crate::error::Result;
use crate::layout::GlobalRange;
use crate::memory::{Region, Space};

/// A contiguous run of fewer bytes than this wastes most of the link's bandwidth, and of the host's cache lines.
const SHORT_RUN: usize = 512;

pub(super) struct ScatterGather<'a> {
    pub devices: &'a Devices,
    pub partition: Partition,
    /// Each device's rows.
    pub parts: Vec<Region<'a>>,
    /// True for a scatter, and false for a gather.
    pub is_scatter: bool,
}

impl<'a> ScatterGather<'a> {
    /// Moves the rows that `host` has, which start at row `first`.
    pub fn carry(&self, first: usize, host: Region<'_>) -> Result<()> {
        let (Region { rows, width, .. }, count) = (host, self.devices.len());
        let is_short = self.partition.block.is_some_and(|block| block * width < SHORT_RUN);
        if host.is_empty() {
            return Ok(());
        }
        // Short runs cross the link as whole slabs, and the devices redistribute them by peer access.
        // CPU devices share out the slabs of a gather too, so that their threads do not write the same cache lines.
        let gathers_on_cpus = !self.is_scatter && self.devices[0].is_cpu();
        let most_rows = if gathers_on_cpus { rows.div_ceil(count) } else { rows };
        let height = (4 * self.devices.piece / width).clamp(1, most_rows);
        let relays = (is_short && host.is_contiguous()).then(|| self.relays(height * width)).flatten();
        let by_slabs = relays.is_some() || gathers_on_cpus && is_short && host.is_contiguous();
        let outcome = self.devices.each(0..count, |device, _| {
            let mut copier = StagedCopier::new(&self.devices[device], self.devices.piece.div_ceil(2))?;
            if by_slabs {
                for top in (0..rows).step_by(height).skip(device).step_by(count) {
                    let slab = host.part(top..rows.min(top + height), 0..width);
                    let sorting = |whole| {
                        (0..count).flat_map(|owner| self.rectangles(owner, first + top, whole)).collect()
                    };
                    let Some(relays) = &relays else {
                        self.start(&mut copier, sorting(slab))?;
                        continue;
                    };
                    let relay = relays[device].region().shaped(slab.len() / width, width);
                    let mut legs = [vec![[slab, relay]], sorting(relay)];
                    legs.rotate_left(usize::from(!self.is_scatter));
                    legs.into_iter().try_for_each(|leg| self.start(&mut copier, leg))?;
                }
            } else {
                // Treating the memory as pageable makes the host's threads pack short runs as they stage them.
                let host = if is_short || width < SHORT_RUN && !host.is_contiguous() {
                    host.unpinned()
                } else {
                    host
                };
                self.start(&mut copier, self.rectangles(device, first, host))?;
            }
            copier.record()?.synchronize()
        });
        outcome.map(drop)
    }

    /// Allocates a relay buffer of `bytes` on each device. `None` unless all have the room, and peer access to each
    /// other.
    fn relays(&self, bytes: usize) -> Option<Vec<Allocation>> {
        let (devices, all) = (self.devices, 0..self.devices.len());
        let can_sort = !devices[0].is_cpu()
            && all.clone().all(|device| all.clone().all(|peer| devices.connect(device, peer)));
        can_sort.then(|| {
            devices.iter().map(|device| Allocation::new(device, Space::Device, bytes).ok()).collect()
        })?
    }

    /// Queues copies. Each is a pair in the order of a scatter, source first, and is reversed for a gather.
    fn start<'r>(&self, copier: &mut StagedCopier<'r>, copies: Vec<[Region<'r>; 2]>) -> Result<()> {
        for mut sides in copies {
            if sides.iter().all(Region::is_contiguous) {
                sides = sides.map(|side| side.shaped(1, side.len()));
            }
            sides.rotate_left(usize::from(!self.is_scatter));
            copier.push(sides[0], sides[1]);
        }
        while !copier.advance()? {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Pairs each rectangle of `whole` that belongs to `device` with its place in that device's part. `whole` starts at
    /// row `first`.
    fn rectangles<'r>(&self, device: usize, first: usize, whole: Region<'r>) -> Vec<[Region<'r>; 2]>
    where
        'a: 'r,
    {
        let Partition { axis, block } = &self.partition;
        let Region { rows, width, .. } = whole;
        let end = first + rows;
        let local = |range: Range<usize>| axis.local_range(device, GlobalRange::new(range));
        let sides = |range: Range<usize>| {
            [
                whole.part(range.start - first..range.end - first, 0..width),
                self.parts[device].part(local(range).get(), 0..width),
            ]
        };
        let by_runs = |range| axis.runs(device, local(range)).map(GlobalRange::get).map(sides);
        let Some((block, round)) =
            block.map(|block| (block, block * axis.procs())).filter(|(_, round)| rows >= 2 * round)
        else {
            return by_runs(first..end).collect();
        };
        // Whole rounds repeat at a fixed distance, so that they make one rectangle, or one for each row of a block.
        let body = first.next_multiple_of(round)..end / round * round;
        let (rounds, [all, own]) = (body.len() / round, sides(body.clone()));
        let mut rectangles = Vec::from_iter(by_runs(first..body.start).chain(by_runs(body.end..end)));
        if whole.is_contiguous() {
            let run = block * width;
            rectangles.push([
                all.shaped(rounds, round * width).part(0..rounds, device * run..(device + 1) * run),
                own.shaped(rounds, run),
            ]);
        } else if block < rounds {
            rectangles.extend(
                (0..block).map(|row| [all.every(device * block + row, round), own.every(row, block)]),
            );
        } else {
            rectangles.extend(by_runs(body));
        }
        rectangles
    }
}
