//! What one rank's piece of an array has of the elements that another rank wants. Redistributions, halo exchanges and
//! files all move data by it.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::axis::Axis;
use super::decomposition::{Decomposition, position_in};
use super::index::{GlobalIndex, GlobalRange};

/// Consecutive global indices that a rank wants, and where the first goes in its memory.
#[derive(Clone, Copy)]
struct Stretch {
    global: GlobalRange,
    local: usize,
}

/// What a rank wants along one axis.
#[derive(Clone)]
struct WantedAxis {
    stretches: Vec<Stretch>,
    /// The distance after which the stretches repeat, if they are those of a cyclic axis.
    period: Option<usize>,
}

/// The elements that a rank wants: every choice of one index from each axis.
#[derive(Clone)]
pub(crate) struct Wanted(Vec<WantedAxis>);

/// Evenly spaced local indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Starts {
    pub first: usize,
    pub step: usize,
}

/// `count` runs of `len` indices along one axis, and where they start on the rank that has them and the one that wants them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Series {
    pub count: usize,
    pub len: usize,
    pub source: Starts,
    pub target: Starts,
}

impl WantedAxis {
    /// The indices of part `part` of `axis`, which go to the local indices from `local` on.
    fn part_of(axis: &Axis, part: usize, mut local: usize) -> Self {
        let stretches = axis.all_runs(part).map(|global| {
            local += global.len();
            Stretch { global, local: local - global.len() }
        });
        Self { stretches: stretches.collect(), period: axis.period() }
    }

    /// The indices of part `part` of an axis that is in order, and `width` more on both sides.
    fn with_ghosts(axis: &Axis, part: usize, width: usize, is_periodic: bool) -> Self {
        let (len, own) = (axis.len(), axis.local_len(part));
        let start: usize = (0..part).map(|earlier| axis.local_len(earlier)).sum();
        let mut stretches = Vec::new();
        // Its own indices are a stretch apart, so that the caller can tell them from ghost cells.
        for mut local in [0..width, width..width + own, width + own..2 * width + own] {
            while !local.is_empty() && len > 0 {
                let unwrapped = (start + local.start) as i128 - width as i128;
                let first = unwrapped.rem_euclid(len as i128) as usize;
                let count = local.len().min(len - first);
                if is_periodic || first as i128 == unwrapped {
                    stretches
                        .push(Stretch { global: GlobalRange::new(first..first + count), local: local.start });
                }
                local.start += count;
            }
        }
        Self { stretches, period: None }
    }

    /// What part `part` of `axis` has of it.
    fn found_in(&self, axis: &Axis, part: usize) -> Vec<Series> {
        let period = [self.period, axis.period()].into_iter().flatten().reduce(least_common_multiple);
        // Runs of one length that are a whole number of periods apart are evenly spaced on both ranks.
        let (mut all, mut latest) = (Vec::<Series>::new(), FxHashMap::<(usize, usize), usize>::default());
        for &Stretch { global, local } in &self.stretches {
            for run in axis.runs(part, axis.local_range(part, global)) {
                let source = axis.local(part, run.start).get();
                let target = local + (run.start - global.start);
                let kind = period.map(|period| (run.start.get() % period, run.len()));
                let earlier = kind.and_then(|kind| latest.get(&kind));
                if !earlier.is_some_and(|&index| all[index].extend(source, target)) {
                    latest.extend(kind.map(|kind| (kind, all.len())));
                    let [source, target] = [source, target].map(|first| Starts { first, step: 0 });
                    all.push(Series { count: 1, len: run.len(), source, target });
                }
            }
        }
        all
    }
}

fn least_common_multiple(one: usize, other: usize) -> usize {
    let (mut divisor, mut rest) = (one, other);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (one / divisor).saturating_mul(other)
}

impl Series {
    /// Adds a later run that starts at these indices, if it keeps the spacing.
    fn extend(&mut self, source: usize, target: usize) -> bool {
        if self.count == 1 {
            (self.source.step, self.target.step) = (source - self.source.first, target - self.target.first);
        }
        let next = |starts: Starts| starts.first + self.count * starts.step;
        let fits = next(self.source) == source && next(self.target) == target;
        self.count += usize::from(fits);
        fits
    }
}

impl Wanted {
    /// The piece of `rank`.
    pub fn piece(cut: &Decomposition, rank: usize) -> Self {
        Self(
            cut.axes()
                .iter()
                .zip(cut.position(rank))
                .map(|(axis, &part)| WantedAxis::part_of(axis, part, 0))
                .collect(),
        )
    }

    /// The piece of `rank` with `ghosts[axis]` cells on both sides. Along an axis that is not `periodic`, it leaves out
    /// those beyond the array's ends. Axes with ghost cells must be [in order](Axis::is_in_order).
    pub fn piece_with_ghosts(cut: &Decomposition, rank: usize, ghosts: &[usize], periodic: &[bool]) -> Self {
        let parts = cut.axes().iter().zip(cut.position(rank)).enumerate();
        Self(Vec::from_iter(parts.map(|(index, (axis, &part))| match ghosts[index] {
            0 => WantedAxis::part_of(axis, part, 0),
            width => WantedAxis::with_ghosts(axis, part, width, periodic[index]),
        })))
    }

    /// One block of the array.
    pub fn block(ranges: &[Range<usize>]) -> Self {
        let axis = |range: &Range<usize>| {
            let global = GlobalRange::with_len(GlobalIndex::new(range.start), range.len());
            WantedAxis { stretches: vec![Stretch { global, local: 0 }], period: None }
        };
        Self(ranges.iter().map(axis).collect())
    }

    /// What the piece of `rank` has of it, as blocks with one series for each axis. Both ranks find the same, in the
    /// same order.
    pub fn found_in(&self, cut: &Decomposition, rank: usize) -> Vec<Vec<Series>> {
        let mut lists = Vec::new();
        for ((wanted, axis), &part) in self.0.iter().zip(cut.axes()).zip(cut.position(rank)) {
            lists.push(wanted.found_in(axis, part));
            if lists.last().is_some_and(Vec::is_empty) {
                return Vec::new();
            }
        }
        let counts = Vec::from_iter(lists.iter().map(Vec::len));
        let block =
            |number| position_in(&counts, number).iter().zip(&lists).map(|(&at, list)| list[at]).collect();
        (0..counts.iter().product()).map(block).collect()
    }
}
