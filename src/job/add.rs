//! The `add` step: alpha · op(a) + beta · op(b), computed on the host.

use std::sync::Arc;

use num_complex::Complex64;
use rayon::prelude::*;

use super::arithmetic::Arithmetic;
use super::array::Array;
use super::earlier::{ResultSpec, Results, allocate};
use super::footprint::{Footprint, total};
use super::report::StepReport;
use super::source::{Source, dataset_name};
use super::step::{Phase, Prepared, Setting, Step, timed};
use super::tree::Node;
use crate::array::{OwnedTile, Tile};
use crate::comm::Comm;
use crate::device::Staging;
use crate::element::{ElementType, Op, Scalar, ScalarType, with_scalar};
use crate::error::{Error, Result, ensure};
use crate::io::{Slot, Tolerance, transpose};
use crate::layout::{Grid, Layout};

pub(super) const KEYS: &[&str] =
    &["op", "a", "b", "result", "alpha", "beta", "transa", "transb", "dtype", "save"];

#[derive(Debug)]
struct Add {
    a: Source,
    b: Option<Source>,
    result: String,
    arithmetic: Arithmetic,
}

pub(super) fn parse(node: &Node) -> Result<Box<dyn Step>> {
    use ElementType::{C64, C128, F32, F64};
    let table = node.table(KEYS)?;
    let step = Add {
        a: Source::parse(table.need("a")?)?,
        b: table.read("b", Source::parse)?,
        result: dataset_name(table.need("result")?)?,
        arithmetic: Arithmetic::parse(
            table,
            1.0,
            &[("f32", F32), ("f64", F64), ("c64", C64), ("c128", C128)],
        )?,
    };
    match table.get("beta").or(table.get("transb")) {
        Some(node) if step.b.is_none() => {
            Err(node.place.error(format_args!("the step has `{}`, so it needs the key `b`", node.key())))
        }
        _ => Ok(Box::new(step)),
    }
}

impl Step for Add {
    fn sources(&self) -> Vec<&Source> {
        std::iter::once(&self.a).chain(&self.b).collect()
    }

    fn results(&self) -> Vec<String> {
        vec![self.result.clone()]
    }

    fn prepare(&self, &Setting { comm, earlier, machine, .. }: &Setting<'_>) -> Result<Box<dyn Prepared>> {
        let a = self.a.find(comm, earlier)?;
        let b = self.b.as_ref().map(|b| b.find(comm, earlier)).transpose()?;
        Ok(Box::new(self.fit(machine.ranks, a, b).map_err(Error::agreed)?))
    }
}

impl Add {
    fn fit(&self, ranks: usize, a: Array, b: Option<Array>) -> Result<CheckedAdd> {
        let b_number = b.as_ref().map(Array::number).transpose()?.flatten();
        let scalar = self.arithmetic.operand(&[("a", a.number()?), ("b", b_number)])?.scalar();
        let Arithmetic { alpha, beta, ops, dtype } = self.arithmetic.rounded_to(scalar)?;
        let tolerance = Tolerance { may_round: dtype.is_some(), may_miss: true };
        let mut terms = vec![Term { key: "a", array: a.within(tolerance)?, factor: alpha, op: ops.a }];
        if let Some(b) = b {
            terms.push(Term { key: "b", array: b.within(tolerance)?, factor: beta, op: ops.b });
        }
        let (shape @ [rows, cols], [height, width]) = (terms[0].shape(), terms[terms.len() - 1].shape());
        ensure!(shape == [height, width], "op(a) is {rows}x{cols}, but op(b) is {height}x{width}");
        let is_flat = terms.iter().all(|term| term.op == Op::N && term.array.dims().len() == 1);
        let dims = if is_flat { vec![rows] } else { shape.into() };
        let slot = Slot { name: self.result.clone(), dims, elements: ElementType::from(scalar).into() };
        let layout = Layout::blocked(shape, Grid::for_shape(ranks, shape))?;
        Ok(CheckedAdd { terms, scalar, result: ResultSpec::new(slot, layout, true) })
    }
}

struct Term {
    key: &'static str,
    array: Array,
    factor: Complex64,
    op: Op,
}

impl Term {
    fn shape(&self) -> [usize; 2] {
        let [rows, cols] = self.array.shape();
        if self.op == Op::N { [rows, cols] } else { [cols, rows] }
    }
}

/// An element's share of the sum.
fn scaled(element: Complex64, factor: Complex64, op: Op) -> Complex64 {
    let element = if op == Op::C { element.conj() } else { element };
    // As in GEMM, a factor of 0 hides even a NaN. Nor may a real factor turn an infinity into one.
    if factor == Complex64::ZERO {
        factor
    } else if factor.im == 0.0 {
        element * factor.re
    } else {
        element * factor
    }
}

struct CheckedAdd {
    terms: Vec<Term>,
    scalar: ScalarType,
    result: ResultSpec,
}

impl CheckedAdd {
    /// Fills `sum` from a tile for each term. That of a transposed term has the transposed layout.
    fn add<T: Scalar>(&self, tiles: &[OwnedTile], sum: &Tile<'_>) -> Result<()> {
        let device = sum.comm.device();
        let (mut staging, mut transposed) = (Staging::new(device)?, Vec::<T>::new());
        sum.write_slabs(|[rows, cols], bytes| {
            let sums = bytemuck::cast_slice_mut::<u8, T>(bytes);
            for (index, (&Term { factor, op, .. }, tile)) in self.terms.iter().zip(tiles).enumerate() {
                let slab =
                    if op == Op::N { [rows.clone(), cols.clone()] } else { [cols.clone(), rows.clone()] };
                let tile = tile.borrow();
                let mut elements = staging.read(tile.region.cells(slab, sum.size))?;
                if op != Op::N {
                    transposed.resize(sums.len(), T::zeroed());
                    let to = bytemuck::cast_slice_mut(&mut transposed);
                    device.threads().install(|| transpose(elements, to, [rows.len(), cols.len()], sum.size));
                    elements = bytemuck::cast_slice(&transposed);
                }
                let pairs =
                    sums.par_iter_mut().zip(bytemuck::cast_slice::<u8, T>(elements)).with_min_len(1 << 14);
                device.threads().install(|| {
                    pairs.for_each(|(sum, element)| {
                        let term = scaled(element.widen(), factor, op);
                        *sum = T::narrow(if index == 0 { term } else { sum.widen() + term });
                    });
                });
            }
            Ok(())
        })
    }
}

impl Prepared for CheckedAdd {
    fn result_specs(&self) -> Vec<ResultSpec> {
        vec![self.result.clone()]
    }

    fn memory(&self) -> Footprint {
        let scratch =
            |term: &Term| term.array.scratch(&self.result.layout.under(term.op), self.scalar.into());
        let tiles = self.result.bytes().saturating_mul(self.terms.len() + 1);
        Footprint::of(total([tiles, self.terms.iter().map(scratch).fold(0, usize::max)]), true)
    }

    fn bytes_sent(&self) -> u64 {
        let moved = self.terms.iter().filter(|term| term.array.is_computed()).count();
        self.result.slot.bytes().saturating_mul(moved as u64)
    }

    fn run(
        &self,
        comm: &Comm,
        results: &Results,
        report: &mut StepReport,
        _: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<Arc<OwnedTile>>> {
        let (layout, cell) = (&self.result.layout, self.scalar.into());
        let load = |term: &Term| term.array.load(comm, results, &layout.under(term.op), cell, true);
        let tiles: Vec<_> = timed(comm, report, Phase::Read, || self.terms.iter().map(load).collect())?;
        let sum = allocate(comm, layout, cell, true)?;
        timed(comm, report, Phase::Compute, || {
            comm.agree_on("add", with_scalar!(self.scalar, T => self.add::<T>(&tiles, &sum.borrow())))
        })?;
        let bytes = self.result.slot.bytes() as f64 * (self.terms.len() + 1) as f64;
        (report.rate, report.rate_unit) = (bytes / 1e9 / report.compute_seconds, "GB/s");
        report.inputs = self.terms.iter().map(|term| (term.key, term.array.dims())).collect();
        report.grid = layout.arrangement().procs;
        Ok(vec![sum.into()])
    }
}
