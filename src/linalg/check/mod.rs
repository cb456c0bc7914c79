//! Checks a product against a random vector x (Freivalds' test), at the cost of reading each matrix once.
//!
//! It works in double precision, with kernels of its own, and so shares no arithmetic with the product. Each entry of C x is
//! held against the size of its own terms, so that the scaling of rows and of k does not matter.

mod apply;
mod tolerance;

use apply::{Factor, MOST_COLS, RowSums, apply};
use bytemuck::{Pod, Zeroable};
use num_complex::Complex64;
use tolerance::Tolerance;

use super::product::Product;
use super::roles::PerOperand;
use crate::array::Tile;
use crate::comm::Comm;
use crate::element::{ElementType, Op, Reduction, uniform};
use crate::error::{Error, Result, error};
use crate::layout::{GlobalRange, Mnk, Side};

/// If C has more rows, neighbours share an entry, each with a random factor.
const MOST_ENTRIES: usize = 1 << 16;

/// The value that C x must have after the product. Every rank has all of it.
pub(crate) struct Check {
    product: Product,
    sizes: Mnk,
    expected: Vec<Entry>,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    value: Complex64,
    /// At least the Euclidean norm of its row of |alpha| |A| |B| + |beta| |C₀|, times the largest element of x.
    size: f64,
    /// About how large its sum over k gets on the way.
    running: f64,
}

/// Of either sign, and from a half to 1 in magnitude, so that no column or row counts for too little.
fn random_factor(seed: u64, index: usize) -> f64 {
    let value = uniform(seed, index as u64);
    (value + value.signum()) / 2.0
}

impl Check {
    /// The most host memory that a check takes on a rank.
    pub fn memory(Mnk { m, n, k }: Mnk) -> usize {
        // Reducing a vector may take as much again.
        let vectors = 2 * size_of::<Entry>() * (2 * m.min(MOST_ENTRIES) + k.min(MOST_COLS));
        vectors + apply::memory([m.max(k), n.max(k)])
    }

    /// Reads the operands, whose shapes the ranks have agreed on. Every rank must call it.
    pub fn before(product: &Product, operands: &PerOperand<Tile<'_>>, c: &Tile<'_>) -> Result<Self> {
        let sizes = product.dimensions(operands.a.layout.shape(), operands.b.layout.shape())?;
        let mut check = Self { product: *product, sizes, expected: Vec::new() };
        let mut expected = check.no_entries();
        if product.multiplies(sizes) {
            // k is taken a part at a time, so that no rank needs a vector as long as k.
            let step = c.comm.limits().slab.div_ceil(64).min(MOST_COLS);
            for start in (0..sizes.k).step_by(step) {
                check.add_operands(operands, start..sizes.k.min(start + step), &mut expected)?;
            }
        }
        if sizes.m > 0 && sizes.n > 0 && product.reads_c() {
            let is_finite = check.add_c(c, product.beta, &mut expected)?;
            require_finite(is_finite, "C", product.scalar.into())?;
        }
        c.comm.all_reduce(bytemuck::cast_slice_mut::<_, f64>(&mut expected), Reduction::Sum)?;
        let is_in_range = bytemuck::cast_slice::<_, f64>(&expected).iter().all(|value| value.is_finite());
        check.expected = expected;
        let too_large =
            || error!(Invalid, "the terms of the product are too large to verify in double precision");
        c.comm.agree_on("verify", is_in_range.then_some(check).ok_or_else(too_large))
    }

    /// The residual of the result `c`, or an error if it is too large. Every rank must call it.
    pub fn after(&self, c: &Tile<'_>) -> Result<f64> {
        if self.sizes.m == 0 || self.sizes.n == 0 {
            return Ok(0.0);
        }
        let mut found = self.no_entries();
        if !self.add_c(c, Complex64::ONE, &mut found)? {
            let scalar = self.product.scalar;
            return Err(error!(
                Verification,
                "the result holds NaN or infinity; it may have overflowed {scalar}"
            )
            .agreed());
        }
        c.comm.all_reduce(bytemuck::cast_slice_mut::<_, f64>(&mut found), Reduction::Sum)?;
        // One rank judges, since sums need not have the same bits on all.
        c.comm.on_first("verify", || self.judge(&found))
    }

    fn rows_per_entry(&self) -> usize {
        self.sizes.m.div_ceil(MOST_ENTRIES).max(1)
    }

    fn no_entries(&self) -> Vec<Entry> {
        vec![Entry::default(); self.sizes.m.div_ceil(self.rows_per_entry())]
    }

    /// The bound on the elements of x. It keeps B x and C x from overflowing.
    fn gain(&self) -> f64 {
        0.25 / self.sizes.n.next_power_of_two() as f64
    }

    fn x(&self, index: usize) -> Factor {
        Factor { value: (self.gain() * random_factor(0x5eed, index)).into(), weight: self.gain() }
    }

    /// The Euclidean norm of a row times the gain is at most this, given the sums with [`x`](Self::x).
    fn norm(&self, weighted: f64, largest: f64) -> f64 {
        weighted.sqrt() * (self.gain() * largest).sqrt()
    }

    /// Adds `factor` times the terms of one row to its entry.
    fn add_row(&self, entries: &mut [Entry], row: usize, factor: Complex64, terms: Entry) {
        let rows = self.rows_per_entry();
        let entry = &mut entries[row / rows];
        entry.value += factor * terms.value * if rows > 1 { random_factor(0xfeed, row) } else { 1.0 };
        entry.size += factor.l1_norm() * terms.size;
        entry.running += factor.l1_norm() * terms.running;
    }

    /// Adds this rank's terms of `factor` C x. Returns whether C is finite on all ranks.
    fn add_c(&self, c: &Tile<'_>, factor: Complex64, entries: &mut [Entry]) -> Result<bool> {
        let mut take = |row, RowSums { value, weighted, largest, .. }| {
            self.add_row(
                entries,
                row,
                factor,
                Entry { value, size: self.norm(weighted, largest), running: 0.0 },
            );
        };
        is_finite_on_all(
            c.comm,
            apply((c, self.product.scalar.into(), Op::N), &|index| self.x(index), &mut take),
        )
    }

    /// Adds this rank's terms of alpha op(A) (op(B) x), for the indices `inner` of k.
    fn add_operands(
        &self,
        operands: &PerOperand<Tile<'_>>,
        inner: std::ops::Range<usize>,
        entries: &mut [Entry],
    ) -> Result<()> {
        let (Product { operand, ops, alpha, is_swapped, .. }, comm) = (self.product, operands.a.comm);
        let part = |side: Side, rows, cols| {
            let ranges = if ops[side] == Op::N { [rows, cols] } else { [cols, rows] };
            operands[side].clone().slice(ranges.map(GlobalRange::new))
        };
        let [name_of_a, name_of_b] = match is_swapped {
            _ if operands.a.region.address() == operands.b.region.address() => ["A", "A"],
            false => ["A", "B"],
            true => ["B", "A"],
        };

        let mut sums = vec![Factor::zeroed(); inner.len()];
        let mut largest = vec![0.0f64; inner.len()];
        let mut take = |row: usize, found: RowSums| {
            sums[row].value += found.value;
            sums[row].weight += found.weighted;
            largest[row] = largest[row].max(found.largest);
        };
        let b = part(Side::B, inner.clone(), 0..self.sizes.n);
        let is_finite = apply((&b, operand, ops.b), &|index| self.x(index), &mut take);
        require_finite(is_finite_on_all(comm, is_finite)?, name_of_b, operand)?;
        comm.all_reduce(bytemuck::cast_slice_mut::<_, f64>(&mut sums), Reduction::Sum)?;
        comm.all_reduce(&mut largest[..], Reduction::Max)?;

        // The terms of B x may underflow.
        let least_weight = self.sizes.n as f64 * f64::MIN_POSITIVE;
        let bx = |row: usize| Factor {
            weight: self.norm(sums[row].weight, largest[row]) + least_weight,
            ..sums[row]
        };
        let mut take = |row, RowSums { value, weighted, terms, running, .. }| {
            // The columns' sums may cancel in B x, while their drifts do not. So what counts is how far the terms agree in sign.
            let running = if terms > 0.0 { running / terms * weighted.max(terms) } else { 0.0 };
            self.add_row(entries, row, alpha, Entry { value, size: weighted, running });
        };
        let is_finite = apply((&part(Side::A, 0..self.sizes.m, inner), operand, ops.a), &bx, &mut take);
        require_finite(is_finite_on_all(comm, is_finite)?, name_of_a, operand)
    }

    /// The largest residual, or the error for the first entry that is off.
    fn judge(&self, found: &[Entry]) -> Result<f64> {
        let Product { scalar, alpha, beta, tuning, is_swapped, .. } = self.product;
        let tolerance = Tolerance::new(
            scalar,
            tuning.tf32,
            self.sizes,
            self.gain() * alpha.norm().max(beta.norm()).max(1.0),
        );
        let (rows, mut worst) = (self.rows_per_entry(), 0.0f64);
        for (index, (expected, found)) in self.expected.iter().zip(found).enumerate() {
            let distance = (found.value - expected.value).norm();
            let limit = tolerance.limit(expected.size, expected.running, rows);
            let size = expected.size.max(f64::MIN_POSITIVE);
            if distance <= limit {
                worst = worst.max(distance / size);
                continue;
            }
            let (line, first) = (if is_swapped { "column" } else { "row" }, index * rows);
            let place = match rows {
                1 => format!("{line} {first}"),
                _ => format!("{line}s {first} to {}", self.sizes.m.min(first + rows) - 1),
            };
            let hint = if tolerance.is_capped() { "; sums this long need double precision" } else { "" };
            let (residual, limit) = (distance / size, limit / size);
            return Err(error!(
                Verification,
                "the result is wrong in {place}: its residual is {residual:.2e}, and the limit is {limit:.2e}{hint}"
            ));
        }
        Ok(worst)
    }
}

fn is_finite_on_all(comm: &Comm, own: Result<bool>) -> Result<bool> {
    Ok(comm.share("verify", own.map(|is_finite| (!is_finite).then_some(is_finite)))?.is_empty())
}

/// Refuses the input `name` unless it `is_finite`, which is the same on all ranks.
fn require_finite(is_finite: bool, name: &str, element: ElementType) -> Result<(), Error> {
    let why = format!("{name} holds NaN or infinity, or values too large for {element}");
    is_finite
        .then_some(())
        .ok_or_else(|| error!(Invalid, "{why}, so the product cannot be verified").agreed())
}
