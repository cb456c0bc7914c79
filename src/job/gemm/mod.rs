//! The `gemm` step.

mod options;
mod ready;

use num_complex::Complex64;
use ready::Request;

use super::report::joined;
use super::source::{Array, Source, dataset_name};
use super::step::{Prepared, Setting, Step};
use super::tree::{Node, Table, Value};
use crate::element::{ElementType, Op, Scalar, ScalarType, with_scalar};
use crate::error::{Result, counted, ensure, error};
use crate::io::Slot;
use crate::layout::{Grid, Layout, Mnk};
use crate::linalg::{Method, PerMatrix, PerOperand, Product, Strategy, Transfer, Tuning};

pub(super) const KEYS: &[&str] = &[
    "op",
    "a",
    "b",
    "c",
    "result",
    "alpha",
    "beta",
    "transa",
    "transb",
    "dtype",
    "grid",
    "block",
    "transfer",
    "stationary",
    "panel",
    "look_ahead",
    "method",
    "reproducible",
    "tf32",
    "verify",
];

#[derive(Debug)]
struct Gemm {
    a: Source,
    b: Source,
    c: Option<Source>,
    result: String,
    alpha: Complex64,
    beta: Complex64,
    ops: PerOperand<Op>,
    dtype: Option<ElementType>,
    grid: Option<Grid>,
    block: Option<[usize; 2]>,
    tuning: Tuning,
    verify: bool,
}

pub(super) fn parse(node: &Node) -> Result<Box<dyn Step>> {
    use ElementType::{Bf16, C64, C128, F16, F32, F64};
    let table = node.table(KEYS)?;
    let op = |key| {
        table
            .read(key, |node| node.choice(&[("N", Op::N), ("T", Op::T), ("C", Op::C)]))
            .map(Option::unwrap_or_default)
    };
    let (grid, tuning) = tuning(table)?;
    let step = Gemm {
        a: Source::parse(table.need("a")?)?,
        b: Source::parse(table.need("b")?)?,
        c: table.read("c", Source::parse)?,
        result: dataset_name(table.need("result")?)?,
        alpha: table.read("alpha", factor)?.unwrap_or(Complex64::ONE),
        beta: table.read("beta", factor)?.unwrap_or(Complex64::ZERO),
        ops: PerOperand { a: op("transa")?, b: op("transb")? },
        dtype: table.read("dtype", |node| {
            node.choice(&[
                ("f32", F32),
                ("f64", F64),
                ("c64", C64),
                ("c128", C128),
                ("f16", F16),
                ("bf16", Bf16),
            ])
        })?,
        grid,
        tuning,
        block: table.read("block", |node| node.pair(1))?,
        verify: table.read("verify", Node::truth)?.unwrap_or(true),
    };
    if step.beta != Complex64::ZERO && step.c.is_none() {
        return Err(table.need("beta")?.place.error("`beta` is not 0, so the step needs the key `c`"));
    }
    Ok(Box::new(step))
}

/// Reads the result's grid, if the step gives one, and the settings that override the cost model.
fn tuning(table: Table<'_>) -> Result<(Option<Grid>, Tuning)> {
    use Strategy::{Auto, KeepA, KeepB, KeepC};
    let kept = table.read("stationary", |node| {
        node.choice(&[("auto", Auto), ("A", KeepA), ("B", KeepB), ("C", KeepC)])
    })?;
    let (grid, strategy) = match table.get("grid") {
        Some(node @ Node { value: Value::Array(items), .. }) if items.len() == 3 => {
            if kept.is_some_and(|kept| kept != Auto) {
                return Err(node.place.error("a `grid` of three numbers already says what is stationary"));
            }
            (None, Strategy::Grid([items[0].count(1)?, items[1].count(1)?, items[2].count(1)?]))
        }
        Some(node @ Node { value: Value::Array(items), .. }) if items.len() > 3 => {
            return Err(node.expected("[P, Q] or [P, Q, L]"));
        }
        Some(node) => {
            let [p, q] = node.pair(1)?;
            (Some(Grid::new(p, q).map_err(|why| why.within(&node.place))?), kept.unwrap_or(KeepC))
        }
        None => (None, kept.unwrap_or_default()),
    };
    let modes = [("auto", Transfer::Auto), ("copy", Transfer::Copy), ("stream", Transfer::Stream)];
    let transfer = table.read("transfer", |node| node.choice(&modes))?.unwrap_or_default();
    let (panel, look_ahead) =
        (table.read("panel", |node| node.count(1))?, table.read("look_ahead", |node| node.count(0))?);
    let methods = [("auto", Method::Auto), ("native", Method::Native), ("int8", Method::Int8)];
    let method = table.read("method", |node| node.choice(&methods))?.unwrap_or_default();
    let reproducible = table.read("reproducible", Node::truth)?.unwrap_or(false);
    let tf32 = table.read("tf32", Node::truth)?.unwrap_or(false);
    Ok((grid, Tuning { transfer, strategy, panel, look_ahead, method, reproducible, tf32 }))
}

fn factor(node: &Node) -> Result<Complex64> {
    match &node.value {
        Value::Array(parts) if parts.len() == 2 => Ok(Complex64::new(parts[0].real()?, parts[1].real()?)),
        _ => node.real().map(Complex64::from).map_err(|_| node.expected("a finite number, or [re, im]")),
    }
}

impl Gemm {
    /// The type of A and B: the one that was asked for, or else the widest of the inputs.
    fn operand(&self, inputs: &[(&str, Option<ElementType>)]) -> Result<ElementType> {
        let scalars = || inputs.iter().filter_map(|&(name, number)| Some((name, number?.scalar())));
        let factors =
            [("alpha", self.alpha), ("beta", self.beta)].into_iter().filter(|(_, factor)| factor.im != 0.0);
        let mut complex = scalars()
            .filter(|(_, scalar)| scalar.is_complex())
            .map(|(name, _)| name)
            .chain(factors.map(|(name, _)| name));
        let double = scalars().map(|(_, scalar)| scalar.is_double()).max().unwrap_or(true);
        match (self.dtype, complex.next()) {
            (Some(dtype), Some(name)) if !dtype.scalar().is_complex() => Err(error!(
                Invalid,
                "`{name}` is complex, and dtype = \"{dtype}\" would drop its imaginary part"
            )),
            (dtype, complex) => Ok(dtype.unwrap_or(ScalarType::of(complex.is_some(), double).into())),
        }
    }

    fn fit(&self, ranks: usize, a: Array, b: Array, c: Option<Array>) -> Result<Request> {
        let c_number = c.as_ref().map(Array::number).transpose()?.flatten();
        let operand = self.operand(&[("a", a.number()?), ("b", b.number()?), ("c", c_number)])?;
        let scalar = operand.scalar();
        let [alpha, beta] =
            [self.alpha, self.beta].map(|factor| with_scalar!(scalar, T => T::narrow(factor).widen()));
        let is_kept = |given: Complex64, kept: Complex64| {
            kept.is_finite() && (kept == Complex64::ZERO) == (given == Complex64::ZERO)
        };
        ensure!(
            is_kept(self.alpha, alpha) && is_kept(self.beta, beta),
            "`alpha` or `beta` is out of the range of {scalar}"
        );
        let product =
            Product { scalar, operand, alpha, beta, ops: self.ops, tuning: self.tuning, is_swapped: false };
        product.check_settings()?;
        let sizes @ Mnk { m, n, .. } = product.dimensions(a.shape(), b.shape()).map_err(|failure| {
            let fits =
                |&ops: &PerOperand<Op>| Product { ops, ..product }.dimensions(a.shape(), b.shape()).is_ok();
            let flipped = PerOperand::from_fn(|side| if self.ops[side] == Op::N { Op::T } else { Op::N });
            let others =
                [PerOperand { a: flipped.a, ..self.ops }, PerOperand { b: flipped.b, ..self.ops }, flipped];
            others.into_iter().find(fits).map_or(failure.clone(), |PerOperand { a, b }| {
                error!(Invalid, "{failure}; they would fit with transa = \"{a:?}\", transb = \"{b:?}\"")
            })
        })?;
        if let Some([rows, cols]) = c.as_ref().map(Array::shape) {
            ensure!([rows, cols] == [m, n], "the product is {m}x{n}, but `c` is {rows}x{cols}");
        }
        let stated = match self.tuning.strategy {
            Strategy::Grid(dims) => dims.to_vec(),
            _ => self.grid.map_or(vec![ranks], |grid| vec![grid.rows(), grid.cols()]),
        };
        let needed = stated.iter().fold(1, |all: usize, &len| all.saturating_mul(len));
        ensure!(
            needed == ranks,
            "the {} grid needs {}, but the job was started on {ranks}",
            joined(&stated, "x"),
            counted(needed, "rank")
        );
        let grid = if let [p, q] | [p, q, 1] = stated[..] {
            Grid::new(p, q)?
        } else {
            Grid::for_shape(ranks, [m, n])
        };
        let layout = self.block.map_or_else(
            || Layout::blocked([m, n], grid),
            |block| Layout::block_cyclic([m, n], block, grid),
        )?;
        let taken = |array: Array| if self.dtype.is_some() { Ok(array) } else { array.unrounded() };
        let c = c.filter(|_| product.reads_c()).map(taken).transpose()?;
        let is_one_operand = self.a.origin == self.b.origin;
        Ok(Request {
            product,
            arrays: PerMatrix { a: Some(taken(a)?), b: (!is_one_operand).then_some(taken(b)?), c },
            sizes,
            layout: (self.grid.is_some() || self.block.is_some()).then_some(layout),
            slot: Slot { name: self.result.clone(), dims: vec![m, n], cell: scalar.into(), datatype: None },
            verify: self.verify,
        })
    }
}

impl Step for Gemm {
    fn sources(&self) -> Vec<&Source> {
        [&self.a, &self.b].into_iter().chain(&self.c).collect()
    }

    fn results(&self) -> Vec<String> {
        vec![self.result.clone()]
    }

    fn prepare(&self, setting: &Setting<'_>) -> Result<Box<dyn Prepared>> {
        let Setting { comm, earlier, machine, .. } = *setting;
        let a = self.a.find(comm, earlier)?;
        let b = self.b.find(comm, earlier)?;
        let c = self.c.as_ref().map(|c| c.find(comm, earlier)).transpose()?;
        let ready = self.fit(machine.ranks, a, b, c).and_then(|request| request.settle(setting));
        Ok(Box::new(comm.agree_on("prepare a gemm", ready)?))
    }
}
