//! From the operands' summaries to what the engine needs: a shift for each line, and an encoding for the integers.

use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding::{DIGIT_BITS, Encoding, MOST_BITS};
use super::exponent::{bits_above, power};
use super::guard::{Demand, Guard, OperandLines, Overview, Refusal, SHARES};
use super::moduli::{Family, Weights};
use super::summary::Summary;
use super::survey::{SharedLines, survey};
use crate::array::Tile;
use crate::comm::Comm;
use crate::device::{Allocation, Device, GemmInput};
use crate::error::Result;
use crate::layout::Side;
use crate::linalg::lines::Lines;
use crate::linalg::product::Product;
use crate::linalg::roles::PerOperand;
use crate::memory::{Region, Space};

/// A scaling that has passed the guard.
pub(in crate::linalg) struct Scaling {
    /// An `i32` for each of this rank's lines, in pinned memory.
    shifts: PerOperand<Allocation>,
    pub encoding: Encoding,
    pub(super) weights: Weights,
}

/// Whose lines a scaling has to suit.
#[derive(Clone, Copy)]
pub(super) enum Scope<'c> {
    ThisRank(&'c Device),
    AllRanks(&'c Comm),
}

impl Scope<'_> {
    fn device(&self) -> &Device {
        match self {
            Self::ThisRank(device) => device,
            Self::AllRanks(comm) => comm.device(),
        }
    }

    fn gather<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>> {
        match self {
            Self::ThisRank(_) => own.map(|own| vec![own]),
            Self::AllRanks(comm) => comm.share("the guard of a product", own.map(Some)),
        }
    }
}

impl Scaling {
    /// Surveys the operands, whose lines each rank must hold as its part of C needs them. Every rank must call it, and all
    /// get the same encoding or the same refusal.
    pub fn of_tiles(
        product: &Product,
        tiles: PerOperand<&Tile<'_>>,
        family: Family,
        demand: Demand,
    ) -> Result<Result<Self, Refusal>> {
        let comm = tiles.a.comm;
        let operands = PerOperand::from_fn(|side| {
            let op = product.ops[side];
            let layout = tiles[side].layout.under(op);
            let mut coords = layout.coords(comm.rank());
            let mut holders = Vec::from_iter((0..layout.axis(side.k_axis()).procs()).map(|proc| {
                coords[side.k_axis()] = proc;
                layout.rank_at(coords)
            }));
            holders.sort_unstable();
            let input = GemmInput { region: tiles[side].region, element: product.operand, op };
            SharedLines { lines: Lines::of(input, side), holders }
        });
        let summaries = survey(comm, &operands, demand.k)?;
        // SAFETY: the survey has ended.
        let summaries = PerOperand::from_fn(|side| unsafe { summaries[side].as_slice() });
        Self::choose(Scope::AllRanks(comm), summaries, demand.k, family, demand)
    }

    /// For lines of `depth` elements.
    pub(super) fn choose(
        scope: Scope<'_>,
        summaries: PerOperand<&[Summary]>,
        depth: usize,
        family: Family,
        demand: Demand,
    ) -> Result<Result<Self, Refusal>> {
        let is_complex = demand.scalar.is_complex();
        let lines = PerOperand::from_fn(|side| OperandLines::new(summaries[side], depth, is_complex));
        let allocate = |side: Side| {
            Allocation::new(scope.device(), Space::Host, size_of::<i32>() * summaries[side].len())
        };
        let shifts = allocate(Side::A).and_then(|a| Ok(PerOperand { a, b: allocate(Side::B)? }));
        let own =
            shifts.as_ref().map_err(Clone::clone).map(|_| PerOperand::from_fn(|side| lines[side].overview));
        let (all, shifts) = (scope.gather(own)?, shifts?);
        let overviews = PerOperand::from_fn(|side| {
            all.iter().map(|one| one[side]).fold(Overview::EMPTY, Overview::merge)
        });
        let guard = match Guard::new(demand, overviews, depth) {
            Ok(guard) => guard,
            Err(refusal) => return Ok(Err(refusal)),
        };

        let all = scope.gather(Ok(
            SHARES.map(|share| PerOperand::from_fn(|side| guard.norm(&lines[side], side, share)))
        ))?;
        let norms_with =
            |nth: usize| PerOperand::from_fn(|side| all.iter().map(|one| one[nth][side]).fold(1.0, f64::max));
        let candidates = SHARES.into_iter().enumerate().map(|(nth, share)| (share, norms_with(nth)));
        let cheapest =
            candidates.min_by(|(_, one), (_, other)| (one.a * one.b).total_cmp(&(other.a * other.b)));
        let (share, norms) = cheapest.expect("there are shares");
        let Demand { allows_digits, .. } = demand;
        for (side, operand) in demand.sides().into_iter().zip(['A', 'B']) {
            if bits_above(norms[side]) > if allows_digits { MOST_BITS } else { DIGIT_BITS } {
                return Ok(Err(Refusal::TooWide { operand, spread: overviews[side].spread, allows_digits }));
            }
        }

        let extra = spare_bits(norms, demand);
        for side in Side::BOTH {
            // SAFETY: the memory is new.
            guard.write_shifts(&lines[side], (side, share), extra[side], unsafe {
                shifts[side].as_mut_slice()
            });
        }
        let encoding =
            Encoding::new(family, PerOperand::from_fn(|side| norms[side] * power(extra[side])), is_complex);
        Ok(Ok(Self { shifts, encoding, weights: Weights::new(&family.moduli()[..encoding.moduli]) }))
    }

    pub(super) fn shifts(&self, side: Side, lines: Range<usize>) -> Region<'_> {
        self.shifts[side].region().bytes(size_of::<i32>() * lines.start..size_of::<i32>() * lines.end)
    }
}

/// The bits by which each operand can be finer than the guard asks, at no cost. They are counted for moduli of a byte on
/// every back end, as they shape the result.
fn spare_bits(norms: PerOperand<f64>, demand: Demand) -> PerOperand<i32> {
    let room = PerOperand::from_fn(|side| DIGIT_BITS - bits_above(norms[side]));
    let mut extra = PerOperand::default();
    if room.a >= 0 && room.b >= 0 {
        let needed = norms.a * norms.b;
        // One is left, because the CPU's five moduli hold slightly less than fourteen of a byte.
        let spare = (bits_above(Family::Bytes.capacity(Family::Bytes.count_for(needed)) / needed) - 2).max(0);
        let [first, second] = demand.sides();
        extra[first] = room[first].min(spare - spare / 2);
        extra[second] = room[second].min(spare / 2);
    }
    extra
}
