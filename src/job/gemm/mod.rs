//! The `gemm` step.

mod options;
mod ready;

use num_complex::Complex64;
use ready::Request;

use super::arithmetic::Arithmetic;
use super::array::Array;
use super::report::joined;
use super::source::{Source, dataset_name};
use super::step::{Prepared, Setting, Step};
use super::tree::{Node, Table, Value};
use crate::element::{ElementType, Op};
use crate::error::{Result, counted, ensure, error};
use crate::io::{Slot, Tolerance};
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
    "save",
];

#[derive(Debug)]
struct Gemm {
    a: Source,
    b: Source,
    c: Option<Source>,
    result: String,
    arithmetic: Arithmetic,
    grid: Option<Grid>,
    block: Option<[usize; 2]>,
    tuning: Tuning,
    verify: bool,
}

pub(super) fn parse(node: &Node) -> Result<Box<dyn Step>> {
    use ElementType::{Bf16, C64, C128, F16, F32, F64};
    let table = node.table(KEYS)?;
    let dtypes = [("f32", F32), ("f64", F64), ("c64", C64), ("c128", C128), ("f16", F16), ("bf16", Bf16)];
    let (grid, tuning) = tuning(table)?;
    let step = Gemm {
        a: Source::parse(table.need("a")?)?,
        b: Source::parse(table.need("b")?)?,
        c: table.read("c", Source::parse)?,
        result: dataset_name(table.need("result")?)?,
        arithmetic: Arithmetic::parse(table, 0.0, &dtypes)?,
        grid,
        tuning,
        block: table.read("block", |node| node.pair(1))?,
        verify: table.read("verify", Node::truth)?.unwrap_or(true),
    };
    if step.arithmetic.beta != Complex64::ZERO && step.c.is_none() {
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

impl Gemm {
    fn fit(&self, ranks: usize, a: Array, b: Array, c: Option<Array>) -> Result<Request> {
        let c_number = c.as_ref().map(Array::number).transpose()?.flatten();
        let operand = self.arithmetic.operand(&[("a", a.number()?), ("b", b.number()?), ("c", c_number)])?;
        let scalar = operand.scalar();
        let Arithmetic { alpha, beta, ops, dtype } = self.arithmetic.rounded_to(scalar)?;
        let product = Product {
            scalar,
            operand,
            alpha,
            beta,
            ops,
            tuning: self.tuning,
            triangle: None,
            is_swapped: false,
        };
        product.check_settings()?;
        let sizes @ Mnk { m, n, .. } = product.dimensions(a.shape(), b.shape()).map_err(|failure| {
            let fits =
                |&ops: &PerOperand<Op>| Product { ops, ..product }.dimensions(a.shape(), b.shape()).is_ok();
            let flipped = PerOperand::from_fn(|side| if ops[side] == Op::N { Op::T } else { Op::N });
            let others = [PerOperand { a: flipped.a, ..ops }, PerOperand { b: flipped.b, ..ops }, flipped];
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
        let taken =
            |array: Array| array.within(Tolerance { may_round: dtype.is_some(), may_miss: !self.verify });
        let c = c.filter(|_| product.reads_c()).map(taken).transpose()?;
        let is_one_operand = self.a.origin == self.b.origin;
        Ok(Request {
            product,
            arrays: PerMatrix { a: Some(taken(a)?), b: (!is_one_operand).then_some(taken(b)?), c },
            sizes,
            layout: (self.grid.is_some() || self.block.is_some()).then_some(layout),
            slot: Slot {
                name: self.result.clone(),
                dims: vec![m, n],
                elements: ElementType::from(scalar).into(),
            },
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
