//! How one dimension of a distributed array is divided among processes.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use super::index::{GlobalIndex, GlobalRange, LocalIndex, LocalRange};

/// The distribution of the global indices `0..len` over `procs` processes.
///
/// A process here is a coordinate along one axis of a process grid, such as a process row. It need not be a rank.
/// A process stores its indices in increasing order, so its part of any global range is one local range.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    len: usize,
    procs: usize,
    distribution: Distribution,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Distribution {
    Cyclic(Cyclic),
    /// One contiguous range for each process: process p owns `bounds[p]..bounds[p + 1]`.
    Ranges {
        bounds: Arc<[usize]>,
    },
}

/// A block-cyclic distribution.
///
/// It is a window on the *plain* pattern, in which position x belongs to process `x / block % procs`. Global index i is
/// at position `skipped + i - lead`. The indices below `lead` have the same owner as index `lead`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Cyclic {
    block: usize,
    /// The positions of the plain pattern that come before the window. Whole blocks change the process that owns the
    /// first block, and a remainder shortens that block.
    skipped: usize,
    /// The extra indices in a first block that is longer than `block`.
    lead: usize,
}

/// The rest of a *run*: consecutive global indices that have the same owner.
pub(crate) struct Run {
    pub owner: usize,
    pub end: GlobalIndex,
}

/// Consecutive global indices that have one owner on each of two axes.
pub(crate) struct Overlap {
    pub indices: GlobalRange,
    pub owner: usize,
    pub other_owner: usize,
}

/// An axis made by dividing each process of another axis, its *parent*, into several parts.
pub(super) struct Refinement {
    pub axis: Axis,
    /// For each process of `axis`, where it comes from.
    pub origins: Vec<Origin>,
}

#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub parent: usize,
    pub part: usize,
}

impl Axis {
    /// A block-cyclic distribution whose first block is on process 0.
    pub fn cyclic(len: usize, procs: usize, block: usize) -> Self {
        // The block size has no effect if there is one process or one block. It is normalised then, so that such axes
        // compare equal.
        let block = if procs == 1 { len } else { block.min(len) }.max(1);
        Self { len, procs, distribution: Distribution::Cyclic(Cyclic { block, skipped: 0, lead: 0 }) }
    }

    /// A block distribution: at most one block for each process.
    pub fn even(len: usize, procs: usize) -> Self {
        Self::cyclic(len, procs, len.div_ceil(procs))
    }

    /// One contiguous range of the given length for each process.
    pub fn ranges(lengths: &[usize]) -> Self {
        let mut len = 0;
        let ends = lengths.iter().map(|length| {
            len += length;
            len
        });
        let bounds = std::iter::once(0).chain(ends).collect();
        Self { len, procs: lengths.len(), distribution: Distribution::Ranges { bounds } }
    }

    /// This cyclic axis with each block moved from process p to process `(p + by) % procs`.
    pub fn rotated(&self, by: usize) -> Self {
        let Cyclic { block, skipped, lead } = self.as_cyclic();
        self.with_cyclic(Cyclic { block, skipped: skipped + by * block, lead })
    }

    /// This cyclic axis with `len` indices in its first block, which keeps its owner.
    pub fn with_first(&self, len: usize) -> Self {
        let Cyclic { block, skipped, .. } = self.as_cyclic();
        if self.procs == 1 {
            return self.clone();
        }
        let len = len.min(self.len).max(1);
        let skipped = skipped / block * block + block.saturating_sub(len);
        self.with_cyclic(Cyclic { block, skipped, lead: len.saturating_sub(block) })
    }

    pub fn is_cyclic(&self) -> bool {
        matches!(self.distribution, Distribution::Cyclic(_))
    }

    /// The distance after which the owners repeat, unless it is [in order](Self::is_in_order).
    pub fn period(&self) -> Option<usize> {
        (!self.is_in_order()).then(|| self.as_cyclic().block * self.procs)
    }

    fn as_cyclic(&self) -> Cyclic {
        let Distribution::Cyclic(cyclic) = self.distribution else {
            unreachable!("the caller has checked that it is cyclic")
        };
        cyclic
    }

    fn with_cyclic(&self, cyclic: Cyclic) -> Self {
        Self { distribution: Distribution::Cyclic(cyclic), ..*self }
    }

    /// Divides the indices of each process among `parts` new processes.
    ///
    /// If this axis is [in order](Self::is_in_order), each range is cut into `parts` ranges, so the result is in order
    /// too. Otherwise the same blocks cycle over `parts` times as many processes.
    pub(super) fn refined(&self, parts: usize) -> Refinement {
        let procs = self.procs * parts;
        if parts > 1 && self.is_in_order() {
            let origins =
                Vec::from_iter((0..procs).map(|new| Origin { parent: new / parts, part: new % parts }));
            let lengths = origins.iter().map(|&Origin { parent, part }| {
                let whole = self.local_len(parent);
                let longest = whole.div_ceil(parts);
                whole.saturating_sub(part * longest).min(longest)
            });
            Refinement { axis: Self::ranges(&Vec::from_iter(lengths)), origins }
        } else {
            let origins = (0..procs).map(|new| Origin { parent: new % self.procs, part: new / self.procs });
            Refinement { axis: Self { procs, ..self.clone() }, origins: origins.collect() }
        }
    }

    /// Whether each process owns one contiguous range, and the ranges are in the order of the processes.
    pub fn is_in_order(&self) -> bool {
        match self.distribution {
            Distribution::Cyclic(Cyclic { block, skipped, lead }) => {
                self.procs == 1 || skipped % (block * self.procs) + self.len - lead <= block * self.procs
            }
            Distribution::Ranges { .. } => true,
        }
    }

    /// The number of global indices.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn procs(&self) -> usize {
        self.procs
    }

    /// The owner of `index`, and the end of the block or range that `index` is in.
    pub fn run_at(&self, index: GlobalIndex) -> Run {
        let index = index.get();
        match &self.distribution {
            Distribution::Cyclic(_) if self.procs == 1 => Run { owner: 0, end: GlobalIndex::new(self.len) },
            Distribution::Cyclic(Cyclic { block, skipped, lead }) => {
                let number = (skipped + index.saturating_sub(*lead)) / block;
                let end = (number + 1) * block - skipped + lead;
                Run { owner: number % self.procs, end: GlobalIndex::new(end.min(self.len)) }
            }
            Distribution::Ranges { bounds } => {
                let next = bounds.partition_point(|&bound| bound <= index);
                Run { owner: next - 1, end: GlobalIndex::new(bounds[next]) }
            }
        }
    }

    /// The local index of `index` on `proc`.
    ///
    /// It is the number of lower indices that `proc` owns. If `proc` does not own `index`, the result is therefore the
    /// local index of the next one that it does own, or its local length.
    pub fn local(&self, proc: usize, index: GlobalIndex) -> LocalIndex {
        let index = index.get();
        LocalIndex::new(match &self.distribution {
            &Distribution::Cyclic(Cyclic { block, skipped, lead }) => {
                let leading =
                    if lead > 0 && skipped / block % self.procs == proc { lead.min(index) } else { 0 };
                leading + self.numroc(block, proc, skipped + index.saturating_sub(lead))
                    - self.numroc(block, proc, skipped)
            }
            Distribution::Ranges { bounds } => index.clamp(bounds[proc], bounds[proc + 1]) - bounds[proc],
        })
    }

    /// The local indices of the part of `range` that `proc` owns.
    pub fn local_range(&self, proc: usize, range: GlobalRange) -> LocalRange {
        LocalRange { start: self.local(proc, range.start), end: self.local(proc, range.end) }
    }

    /// How many of the first `count` positions of the plain cyclic pattern `proc` owns, as ScaLAPACK's `NUMROC`.
    fn numroc(&self, block: usize, proc: usize, count: usize) -> usize {
        let (whole, rest) = (count / block, count % block);
        let last = match proc.cmp(&(whole % self.procs)) {
            Ordering::Less => block,
            Ordering::Equal => rest,
            Ordering::Greater => 0,
        };
        whole / self.procs * block + last
    }

    /// The number of indices that `proc` owns.
    pub fn local_len(&self, proc: usize) -> usize {
        self.local(proc, GlobalIndex::new(self.len)).get()
    }

    pub fn max_local_len(&self) -> usize {
        (0..self.procs).map(|proc| self.local_len(proc)).max().unwrap_or(0)
    }

    /// The global index of the local index `local` of `proc`.
    pub fn global(&self, proc: usize, local: LocalIndex) -> GlobalIndex {
        GlobalIndex::new(match &self.distribution {
            &Distribution::Cyclic(Cyclic { block, skipped, lead }) => {
                let end_of_lead = self.local(proc, GlobalIndex::new(lead));
                if local < end_of_lead {
                    // The lead is at the start of both the array and its owner's tile.
                    local.get()
                } else {
                    let in_pattern = local - end_of_lead + self.numroc(block, proc, skipped);
                    let position = (in_pattern / block * self.procs + proc) * block + in_pattern % block;
                    position - skipped + lead
                }
            }
            Distribution::Ranges { bounds } => bounds[proc] + local.get(),
        })
    }

    /// The global ranges that make up the local indices `local` of `proc`, in increasing order.
    pub fn runs(&self, proc: usize, mut local: LocalRange) -> impl Iterator<Item = GlobalRange> {
        std::iter::from_fn(move || {
            if local.is_empty() {
                return None;
            }
            let start = self.global(proc, local.start);
            let len = (self.run_at(start).end - start).min(local.len());
            local.take_front(len);
            Some(GlobalRange::with_len(start, len))
        })
    }

    /// All the global ranges that `proc` owns, in increasing order.
    pub fn all_runs(&self, proc: usize) -> impl Iterator<Item = GlobalRange> {
        self.runs(proc, LocalRange::new(0..self.local_len(proc)))
    }

    /// All the global indices that `proc` owns, in the order of their local indices.
    pub fn indices(&self, proc: usize) -> impl Iterator<Item = GlobalIndex> {
        self.all_runs(proc).flat_map(GlobalRange::iter)
    }

    /// The axis of a sub-array. The indices in `range` are renumbered from 0, and keep their owners.
    pub fn slice(&self, range: GlobalRange) -> Self {
        let range = range.get();
        let distribution = match &self.distribution {
            &Distribution::Cyclic(Cyclic { block, skipped, lead }) => Distribution::Cyclic(Cyclic {
                block,
                skipped: skipped + range.start.saturating_sub(lead),
                lead: lead.saturating_sub(range.start).min(range.len()),
            }),
            Distribution::Ranges { bounds } => {
                let clip = |&bound: &usize| bound.clamp(range.start, range.end) - range.start;
                Distribution::Ranges { bounds: bounds.iter().map(clip).collect() }
            }
        };
        Self { len: range.len(), procs: self.procs, distribution }
    }

    /// Cuts the global indices wherever a run ends on this axis or on `other`, which must be as long.
    pub fn overlay(&self, other: &Self) -> impl Iterator<Item = Overlap> {
        let mut rest = GlobalRange::new(0..self.len);
        std::iter::from_fn(move || {
            if rest.is_empty() {
                return None;
            }
            let run = self.run_at(rest.start);
            let other_run = other.run_at(rest.start);
            let len = run.end.min(other_run.end) - rest.start;
            Some(Overlap { indices: rest.take_front(len), owner: run.owner, other_owner: other_run.owner })
        })
    }

    /// Whether every index has the same owner on both axes, even if they are described differently.
    pub fn has_same_owners(&self, other: &Self) -> bool {
        self == other
            || (self.len, self.procs) == (other.len, other.procs)
                && self.overlay(other).all(|overlap| overlap.owner == overlap.other_owner)
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.distribution {
            Distribution::Cyclic(Cyclic { block, skipped: 0, lead: 0 }) => write!(f, "{block}"),
            Distribution::Cyclic(Cyclic { block, skipped, lead: 0 }) => write!(f, "({block} from {skipped})"),
            Distribution::Cyclic(Cyclic { block, skipped, lead }) => {
                write!(f, "({block} from {skipped}, after {lead})")
            }
            Distribution::Ranges { bounds } => write!(f, "{bounds:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    fn assert_matches(axis: &Axis, owners: &[usize]) {
        for proc in 0..axis.procs() {
            let own: Vec<_> = (0..owners.len()).filter(|&i| owners[i] == proc).collect();
            assert_eq!(axis.indices(proc).map(GlobalIndex::get).collect::<Vec<_>>(), own, "{axis:?}");
            for (local, &index) in own.iter().enumerate() {
                let (local, index) = (LocalIndex::new(local), GlobalIndex::new(index));
                assert_eq!(axis.run_at(index).owner, proc);
                assert_eq!(axis.local(proc, index), local);
                assert_eq!(axis.global(proc, local), index);
            }
        }
    }

    #[test]
    fn axes_and_their_slices_match_a_table_of_owners() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..500 {
            let (procs, block) = (rng.random_range(1..6), rng.random_range(1..9));
            let lengths: Vec<usize> = (0..procs).map(|_| rng.random_range(0..12)).collect();
            let len = lengths.iter().sum();
            let cyclic: Vec<_> = (0..len).map(|i| i / block % procs).collect();
            let ranged: Vec<_> = (0..procs).flat_map(|p| vec![p; lengths[p]]).collect();
            let (first, source) = (rng.random_range(1..20), rng.random_range(0..procs));
            let uneven = (0..len)
                .map(|i: usize| (source + i.checked_sub(first).map_or(0, |rest| 1 + rest / block)) % procs)
                .collect();
            let plain = Axis::cyclic(len, procs, block);
            let axes = [plain.clone(), Axis::ranges(&lengths), plain.rotated(source).with_first(first)];
            assert_eq!(axes[0].has_same_owners(&axes[1]), cyclic == ranged);
            for (axis, owners) in axes.iter().zip([cyclic, ranged, uneven]) {
                assert!(!axis.is_in_order() || owners.is_sorted());
                assert_matches(axis, &owners);
                let start = rng.random_range(0..=len);
                let end = rng.random_range(start..=len);
                assert_matches(&axis.slice(GlobalRange::new(start..end)), &owners[start..end]);
            }
        }
    }
}
