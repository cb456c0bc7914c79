//! The `gemm` step.

use num_complex::Complex64;

use super::report::StepReport;
use super::source::{Array, Promise, Promises, Results, Source, dataset_name};
use super::step::{Prepared, Step, timed, total};
use super::tree::{Node, Value};
use crate::comm::Comm;
use crate::element::{Op, Scalar, ScalarType, with_scalar};
use crate::error::{Result, counted, ensure, error};
use crate::gemm::{Check, Product};
use crate::io::{Cell, Number, Slot};
use crate::layout::{Grid, Layout};
use crate::matrix::OwnedTile;

pub(super) const KEYS: &[&str] = &[
    "op", "a", "b", "c", "result", "alpha", "beta", "transa", "transb", "dtype", "grid", "block", "transfer",
    "verify",
];

#[derive(Debug)]
struct Gemm {
    operands: [Source; 2],
    c: Option<Source>,
    result: String,
    alpha: Complex64,
    beta: Complex64,
    ops: [Op; 2],
    dtype: Option<ScalarType>,
    grid: Option<Grid>,
    block: Option<[usize; 2]>,
    verify: bool,
}

pub(super) fn parse(node: &Node) -> Result<Box<dyn Step>> {
    use ScalarType::{C64, C128, F32, F64};
    let table = node.table(KEYS)?;
    let op = |key| {
        table
            .read(key, |node| node.choice(&[("N", Op::N), ("T", Op::T), ("C", Op::C)]))
            .map(Option::unwrap_or_default)
    };
    if let Some(transfer) = table.get("transfer")
        && transfer.choice(&[("auto", false), ("copy", false), ("stream", true)])?
    {
        return Err(transfer
            .place
            .error("this version cannot stream: `transfer` must be \"auto\" or \"copy\""));
    }
    let step = Gemm {
        operands: [Source::parse(table.need("a")?)?, Source::parse(table.need("b")?)?],
        c: table.read("c", Source::parse)?,
        result: dataset_name(table.need("result")?)?,
        alpha: table.read("alpha", factor)?.unwrap_or(Complex64::ONE),
        beta: table.read("beta", factor)?.unwrap_or(Complex64::ZERO),
        ops: [op("transa")?, op("transb")?],
        dtype: table
            .read("dtype", |node| node.choice(&[("f32", F32), ("f64", F64), ("c64", C64), ("c128", C128)]))?,
        grid: table.read("grid", |node| {
            node.pair(1).and_then(|[p, q]| Grid::new(p, q).map_err(|why| why.within(&node.place)))
        })?,
        block: table.read("block", |node| node.pair(1))?,
        verify: table.read("verify", Node::truth)?.unwrap_or(true),
    };
    if step.beta != Complex64::ZERO && step.c.is_none() {
        return Err(table.need("beta")?.place.error("`beta` is not 0, so the step needs the key `c`"));
    }
    Ok(Box::new(step))
}

fn factor(node: &Node) -> Result<Complex64> {
    match &node.value {
        Value::Array(parts) if parts.len() == 2 => Ok(Complex64::new(parts[0].real()?, parts[1].real()?)),
        _ => node.real().map(Complex64::from).map_err(|_| node.expected("a finite number, or [re, im]")),
    }
}

impl Gemm {
    /// The type that was asked for, or else the widest of the inputs.
    fn scalar(&self, inputs: &[(&str, Option<Number>)]) -> Result<ScalarType> {
        let scalars = || inputs.iter().filter_map(|&(name, number)| Some((name, number?.scalar())));
        let factors =
            [("alpha", self.alpha), ("beta", self.beta)].into_iter().filter(|(_, factor)| factor.im != 0.0);
        let mut complex = scalars()
            .filter(|(_, scalar)| scalar.is_complex())
            .map(|(name, _)| name)
            .chain(factors.map(|(name, _)| name));
        let double = scalars().map(|(_, scalar)| scalar.is_double()).max().unwrap_or(true);
        match (self.dtype, complex.next()) {
            (Some(dtype), Some(name)) if !dtype.is_complex() => Err(error!(
                Invalid,
                "`{name}` is complex, and dtype = \"{dtype}\" would drop its imaginary part"
            )),
            (dtype, complex) => Ok(dtype.unwrap_or(ScalarType::of(complex.is_some(), double))),
        }
    }

    fn fit(&self, ranks: usize, operands: [Array; 2], c: Option<Array>) -> Result<Ready> {
        let [a, b] = &operands;
        let c_number = c.as_ref().map(Array::number).transpose()?.flatten();
        let scalar = self.scalar(&[("a", a.number()?), ("b", b.number()?), ("c", c_number)])?;
        let [alpha, beta] =
            [self.alpha, self.beta].map(|factor| with_scalar!(scalar, T => T::narrow(factor).widen()));
        let is_kept = |given: Complex64, kept: Complex64| {
            kept.is_finite() && (kept == Complex64::ZERO) == (given == Complex64::ZERO)
        };
        ensure!(
            is_kept(self.alpha, alpha) && is_kept(self.beta, beta),
            "`alpha` or `beta` is out of the range of {scalar}"
        );
        let product = Product { scalar, alpha, beta, ops: self.ops, panel: None };
        let [m, n, k] = product.dimensions(a.shape(), b.shape()).map_err(|failure| {
            let fits =
                |ops: &[Op; 2]| Product { ops: *ops, ..product }.dimensions(a.shape(), b.shape()).is_ok();
            let [x, y] = self.ops.map(|op| if op == Op::N { Op::T } else { Op::N });
            let other = [[x, self.ops[1]], [self.ops[0], y], [x, y]].into_iter().find(fits);
            other.map_or(failure.clone(), |[x, y]| {
                error!(Invalid, "{failure}; they would fit with transa = \"{x:?}\", transb = \"{y:?}\"")
            })
        })?;
        if let Some([rows, cols]) = c.as_ref().map(Array::shape) {
            ensure!([rows, cols] == [m, n], "the product is {m}x{n}, but `c` is {rows}x{cols}");
        }
        let grid = self.grid.unwrap_or_else(|| Grid::for_shape(ranks, [m, n]));
        ensure!(
            grid.size() == ranks,
            "the {grid} grid needs {}, but the job was started on {ranks}",
            counted(grid.size(), "rank")
        );
        let layout = self.block.map_or_else(
            || Layout::blocked([m, n], grid),
            |block| Layout::block_cyclic([m, n], block, grid),
        )?;
        let slot = Slot { name: self.result.clone(), dims: vec![m, n], cell: scalar.into(), datatype: None };
        Ok(Ready {
            product,
            layouts: [0, 1].map(|index| product.natural_layout(index, &layout, k)),
            is_one_operand: self.operands[0].origin == self.operands[1].origin,
            operands,
            c: c.filter(|_| beta != Complex64::ZERO),
            result: Promise { slot: slot.into(), layout },
            verify: self.verify,
        })
    }
}

impl Step for Gemm {
    fn sources(&self) -> Vec<&Source> {
        self.operands.iter().chain(&self.c).collect()
    }

    fn results(&self) -> Vec<String> {
        vec![self.result.clone()]
    }

    fn prepare(&self, comm: &Comm, earlier: &Promises) -> Result<Box<dyn Prepared>> {
        let operands = [self.operands[0].find(comm, earlier)?, self.operands[1].find(comm, earlier)?];
        let c = self.c.as_ref().map(|c| c.find(comm, earlier)).transpose()?;
        Ok(Box::new(comm.agree_on("prepare a gemm", self.fit(comm.size(), operands, c))?))
    }
}

struct Ready {
    product: Product,
    operands: [Array; 2],
    /// Where the operands are loaded to.
    layouts: [Layout; 2],
    /// Whether B is A, which is then read once.
    is_one_operand: bool,
    /// Present only if it is to be read.
    c: Option<Array>,
    result: Promise,
    verify: bool,
}

impl Prepared for Ready {
    fn promises(&self) -> Vec<Promise> {
        vec![self.result.clone()]
    }

    fn memory(&self) -> usize {
        let (cell, c) = (Cell::from(self.product.scalar), &self.result.layout);
        let [(a, a_bytes), b] =
            [0, 1].map(|index| match (self.operands[index].ready_as(cell), &self.layouts[index]) {
                (Some(promise), _) => (&promise.layout, 0),
                (None, layout) => (layout, layout.max_tile_bytes(cell.size())),
            });
        let (b, b_bytes) = if self.is_one_operand { (a, 0) } else { b };
        let loaded =
            self.operands.iter().zip(&self.layouts).filter(|(array, _)| array.ready_as(cell).is_none());
        let scratch = loaded.chain(self.c.iter().zip([c])).map(|(array, layout)| array.scratch(layout, cell));
        let workspace = scratch.fold(self.product.least_workspace(a, b, c), usize::max);
        total([a_bytes, b_bytes, self.result.bytes(), workspace])
    }

    fn run(&self, comm: &Comm, results: &Results, report: &mut StepReport) -> Result<Vec<OwnedTile>> {
        let (product, layout, cell) = (&self.product, &self.result.layout, Cell::from(self.product.scalar));
        let operand = |index: usize| self.operands[index].borrow(comm, results, &self.layouts[index], cell);
        let (a, b, result) = timed(comm, &mut report.read_seconds, || {
            let (a, b) = (operand(0)?, (!self.is_one_operand).then(|| operand(1)).transpose()?);
            let blank = || comm.agree_on("allocate", OwnedTile::new(comm, layout, cell.size()));
            Ok((a, b, self.c.as_ref().map_or_else(blank, |c| c.load(comm, results, layout, cell))?))
        })?;
        let (b, a, c) = (b.as_ref().unwrap_or(&a).tile(), a.tile(), result.borrow());
        let expect = || {
            Check::before(product, &a, &b, &c)
                .map_err(|failure| failure.hint("verify = false multiplies without the check"))
        };
        let check = timed(comm, &mut report.verify_seconds, || self.verify.then(expect).transpose())?;
        timed(comm, &mut report.compute_seconds, || product.run(&a, &b, &c))?;
        report.residual =
            timed(comm, &mut report.verify_seconds, || check.map(|check| check.after(&c)).transpose())?;

        let [m, n, k] = product.dimensions(a.layout.shape(), b.layout.shape())?;
        let flops = if product.scalar.is_complex() { 8.0 } else { 2.0 } * m as f64 * n as f64 * k as f64;
        (report.rate, report.rate_unit) = (flops / 1e9 / report.compute_seconds, "GFLOP/s");
        report.inputs = vec![("a", self.operands[0].dims()), ("b", self.operands[1].dims())];
        report.grid = layout.arrangement().0;
        Ok(vec![result])
    }
}
