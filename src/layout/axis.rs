//! One dimension of a distributed array.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// How the indices `0..len` are dealt to `procs` processes.
///
/// A process keeps its indices in rising order, so a global range is a range on every process too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    len: usize,
    procs: usize,
    deal: Deal,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Deal {
    /// Index i goes to process `(skipped + i - lead) / block % procs`, and those below `lead` to the same as `lead`.
    Cyclic { block: usize, skipped: usize, lead: usize },
    /// Process p has `bounds[p]..bounds[p + 1]`.
    Ranges { bounds: Arc<[usize]> },
}

impl Axis {
    pub fn cyclic(len: usize, procs: usize, block: usize) -> Self {
        // One process, or one block, deals the same whatever the block size.
        let block = if procs == 1 { len } else { block.min(len) }.max(1);
        Self { len, procs, deal: Deal::Cyclic { block, skipped: 0, lead: 0 } }
    }

    /// One block for each process.
    pub fn even(len: usize, procs: usize) -> Self {
        Self::cyclic(len, procs, len.div_ceil(procs))
    }

    /// One range of the given length for each process.
    pub fn ranges(lengths: &[usize]) -> Self {
        let mut len = 0;
        let ends = lengths.iter().map(|length| {
            len += length;
            len
        });
        let bounds = std::iter::once(0).chain(ends).collect();
        Self { len, procs: lengths.len(), deal: Deal::Ranges { bounds } }
    }

    /// The same blocks, each with the process that is `by` further on.
    pub fn rotated(&self, by: usize) -> Self {
        let (block, skipped, lead) = self.cycle();
        Self { deal: Deal::Cyclic { block, skipped: skipped + by * block, lead }, ..*self }
    }

    /// The same, but with `len` indices in the first block.
    pub fn with_first(&self, len: usize) -> Self {
        let ((block, skipped, _), len) = (self.cycle(), len.min(self.len).max(1));
        let (skipped, lead) =
            (skipped / block * block + block.saturating_sub(len), len.saturating_sub(block));
        if self.procs == 1 {
            self.clone()
        } else {
            Self { deal: Deal::Cyclic { block, skipped, lead }, ..*self }
        }
    }

    fn cycle(&self) -> (usize, usize, usize) {
        let Deal::Cyclic { block, skipped, lead } = self.deal else {
            unreachable!("users have only cyclic axes")
        };
        (block, skipped, lead)
    }

    /// Shares each process's indices among `parts` new ones. Also returns, for a new process, the old one and which
    /// part of it it is. An axis that is in order stays so.
    pub fn refined(&self, parts: usize) -> (Self, impl Fn(usize) -> [usize; 2] + use<>) {
        let (procs, is_nested) = (self.procs, parts > 1 && self.is_in_order());
        let refined = if is_nested {
            let split = |len: usize| {
                (0..parts)
                    .map(move |part| len.saturating_sub(part * len.div_ceil(parts)).min(len.div_ceil(parts)))
            };
            Self::ranges(&(0..procs).flat_map(|proc| split(self.local_len(proc))).collect::<Vec<_>>())
        } else {
            Self { procs: procs * parts, ..self.clone() }
        };
        (refined, move |new| if is_nested { [new / parts, new % parts] } else { [new % procs, new / procs] })
    }

    /// Whether each process has one range, and the ranges are in the order of the processes.
    pub fn is_in_order(&self) -> bool {
        match self.deal {
            Deal::Cyclic { block, skipped, lead } => {
                self.procs == 1 || skipped % (block * self.procs) + self.len - lead <= block * self.procs
            }
            Deal::Ranges { .. } => true,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn procs(&self) -> usize {
        self.procs
    }

    /// The owner of `index`, and the end of the run of indices that stay with that owner.
    pub fn run_at(&self, index: usize) -> (usize, usize) {
        match &self.deal {
            Deal::Cyclic { .. } if self.procs == 1 => (0, self.len),
            Deal::Cyclic { block, skipped, lead } => {
                let number = (skipped + index.saturating_sub(*lead)) / block;
                (number % self.procs, ((number + 1) * block - skipped + lead).min(self.len))
            }
            Deal::Ranges { bounds } => {
                let next = bounds.partition_point(|&bound| bound <= index);
                (next - 1, bounds[next])
            }
        }
    }

    /// How many indices below `index` belong to `proc`. For its own index, that is the local one.
    pub fn count_below(&self, proc: usize, index: usize) -> usize {
        match &self.deal {
            &Deal::Cyclic { block, skipped, lead } => {
                let leading =
                    if lead > 0 && skipped / block % self.procs == proc { lead.min(index) } else { 0 };
                leading + self.dealt(block, proc, skipped + index.saturating_sub(lead))
                    - self.dealt(block, proc, skipped)
            }
            Deal::Ranges { bounds } => index.clamp(bounds[proc], bounds[proc + 1]) - bounds[proc],
        }
    }

    fn dealt(&self, block: usize, proc: usize, count: usize) -> usize {
        let (whole, rest) = (count / block, count % block);
        let last = match proc.cmp(&(whole % self.procs)) {
            std::cmp::Ordering::Less => block,
            std::cmp::Ordering::Equal => rest,
            std::cmp::Ordering::Greater => 0,
        };
        whole / self.procs * block + last
    }

    pub fn local_len(&self, proc: usize) -> usize {
        self.count_below(proc, self.len)
    }

    pub fn max_local_len(&self) -> usize {
        (0..self.procs).map(|proc| self.local_len(proc)).max().unwrap_or(0)
    }

    pub fn global(&self, proc: usize, local: usize) -> usize {
        match &self.deal {
            &Deal::Cyclic { block, skipped, lead } => {
                let Some(later) = local.checked_sub(self.count_below(proc, lead)) else { return local };
                let local = later + self.dealt(block, proc, skipped);
                (local / block * self.procs + proc) * block + local % block - skipped + lead
            }
            Deal::Ranges { bounds } => bounds[proc] + local,
        }
    }

    /// The global ranges that make up the local indices `local` of `proc`.
    pub fn runs(&self, proc: usize, mut local: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            if local.is_empty() {
                return None;
            }
            let start = self.global(proc, local.start);
            let len = (self.run_at(start).1 - start).min(local.len());
            local.start += len;
            Some(start..start + len)
        })
    }

    /// The global index of every local index of `proc`.
    pub fn indices(&self, proc: usize) -> impl Iterator<Item = usize> {
        self.runs(proc, 0..self.local_len(proc)).flatten()
    }

    /// The indices `range`, renumbered from 0, with the owners they have here.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let deal = match &self.deal {
            &Deal::Cyclic { block, skipped, lead } => Deal::Cyclic {
                block,
                skipped: skipped + range.start.saturating_sub(lead),
                lead: lead.saturating_sub(range.start).min(range.len()),
            },
            Deal::Ranges { bounds } => {
                let clip = |&bound: &usize| bound.clamp(range.start, range.end) - range.start;
                Deal::Ranges { bounds: bounds.iter().map(clip).collect() }
            }
        };
        Self { len: range.len(), procs: self.procs, deal }
    }

    /// Cuts `0..len` wherever the owner changes on either axis. Yields each piece with its owners.
    pub fn overlay(&self, other: &Self) -> impl Iterator<Item = (Range<usize>, [usize; 2])> {
        let mut start = 0;
        std::iter::from_fn(move || {
            (start < self.len).then(|| {
                let ((mine, my_end), (theirs, their_end)) = (self.run_at(start), other.run_at(start));
                let piece = start..my_end.min(their_end);
                start = piece.end;
                (piece, [mine, theirs])
            })
        })
    }

    /// Whether both axes give every index to the same process.
    pub fn deals_like(&self, other: &Self) -> bool {
        self == other
            || (self.len, self.procs) == (other.len, other.procs)
                && self.overlay(other).all(|(_, [mine, theirs])| mine == theirs)
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.deal {
            Deal::Cyclic { block, skipped: 0, lead: 0 } => write!(f, "{block}"),
            Deal::Cyclic { block, skipped, lead: 0 } => write!(f, "({block} from {skipped})"),
            Deal::Cyclic { block, skipped, lead } => write!(f, "({block} from {skipped}, after {lead})"),
            Deal::Ranges { bounds } => write!(f, "{bounds:?}"),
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
            assert_eq!(axis.indices(proc).collect::<Vec<_>>(), own, "{axis:?}");
            for (local, &index) in own.iter().enumerate() {
                assert_eq!(axis.run_at(index).0, proc);
                assert_eq!(axis.count_below(proc, index), local);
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
            assert_eq!(axes[0].deals_like(&axes[1]), cyclic == ranged);
            for (axis, owners) in axes.iter().zip([cyclic, ranged, uneven]) {
                assert!(!axis.is_in_order() || owners.is_sorted());
                assert_matches(axis, &owners);
                let start = rng.random_range(0..=len);
                let end = rng.random_range(start..=len);
                assert_matches(&axis.slice(start..end), &owners[start..end]);
            }
        }
    }
}
