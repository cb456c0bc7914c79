//! Cuts the inner dimension of a product into panels. Pure.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::layout::Axis;

/// Some indices of k that one process column holds of A, and one process row of B.
///
/// The order of a sum is free, so they need not be neighbours: a panel is as wide as suits the
/// device, whatever the block sizes.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Panel {
    /// For A and for B.
    pub owners: [usize; 2],
    /// For A and for B: the indices as their owner numbers them.
    pub local: [Vec<Range<usize>>; 2],
    pub width: usize,
}

/// Panels of at most `width` that cover k once, given how A and B deal it.
pub(super) fn panels(axes: [&Axis; 2], width: usize) -> Vec<Panel> {
    let (mut full, mut open) = (Vec::new(), BTreeMap::<[usize; 2], Panel>::new());
    for (mut piece, owners) in axes[0].overlay(axes[1]) {
        while !piece.is_empty() {
            let panel = open.entry(owners).or_insert_with(|| Panel { owners, ..Panel::default() });
            let len = piece.len().min(width - panel.width);
            for (side, ranges) in panel.local.iter_mut().enumerate() {
                let start = axes[side].count_below(owners[side], piece.start);
                match ranges.last_mut() {
                    Some(last) if last.end == start => last.end += len,
                    _ => ranges.push(start..start + len),
                }
            }
            (piece.start, panel.width) = (piece.start + len, panel.width + len);
            if panel.width == width {
                full.extend(open.remove(&owners));
            }
        }
    }
    full.extend(open.into_values());
    full
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn panels_cover_k_once_and_pair_equal_indices() {
        let mut rng = SmallRng::seed_from_u64(2);
        for _ in 0..500 {
            let (k, width) = (rng.random_range(0..90), rng.random_range(1..20));
            let axes = [(); 2].map(|()| Axis::cyclic(k, rng.random_range(1..5), rng.random_range(1..12)));
            let mut covered = Vec::new();
            for panel in panels(axes.each_ref(), width) {
                let [a, b] = [0, 1].map(|side| {
                    let local = panel.local[side].iter().cloned().flatten();
                    local.map(|index| axes[side].global(panel.owners[side], index)).collect::<Vec<_>>()
                });
                assert!(a == b && a.len() == panel.width && (1..=width).contains(&panel.width));
                covered.extend(a);
            }
            covered.sort_unstable();
            assert_eq!(covered, (0..k).collect::<Vec<_>>());
        }
    }
}
