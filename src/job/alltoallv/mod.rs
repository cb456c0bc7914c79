//! The `alltoallv` step.

mod checksum;

use std::rc::Rc;

use super::report::StepReport;
use super::source::{Array, Loaded, Promise, Promises, Results, Source, dataset_name};
use super::step::{Prepared, Step, timed, total};
use super::tree::{Node, Value};
use crate::collective::{Parts, deliver, route_rows};
use crate::comm::Comm;
use crate::element::ScalarType;
use crate::error::{Error, Result, counted, ensure, error};
use crate::io::{Cell, Number, Slot};
use crate::layout::{Axis, Layout};
use crate::matrix::OwnedTile;
use crate::transport::progress;

pub(super) const KEYS: &[&str] = &["op", "send", "counts", "destination", "result", "plan", "verify"];

/// Whole numbers, written in the job or named as a source.
#[derive(Clone, Debug)]
enum Numbers<S> {
    Inline { values: Vec<usize>, shape: [usize; 2] },
    From(S),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Counts,
    Destination,
}

#[derive(Debug)]
struct Exchange {
    send: Source,
    rule: Rule,
    numbers: Numbers<Source>,
    result: String,
    verify: bool,
}

pub(super) fn parse(node: &Node) -> Result<Box<dyn Step>> {
    let table = node.table(KEYS)?;
    if let Some(plan) = table.get("plan") {
        return Err(plan
            .place
            .error("this version cannot run plans; without `plan` the step gives the same result"));
    }
    let (rule, numbers) = match (table.get("counts"), table.get("destination")) {
        (Some(counts), None) => (Rule::Counts, counts),
        (None, Some(destination)) => (Rule::Destination, destination),
        _ => {
            return Err(node
                .place
                .error("an alltoallv step takes exactly one of `counts` and `destination`"));
        }
    };
    let whole = |items: &[Node]| items.iter().map(|item| item.count(0)).collect::<Result<Vec<_>>>();
    let numbers = match (&numbers.value, rule) {
        (Value::Array(items), Rule::Destination) => {
            Numbers::Inline { values: whole(items)?, shape: [items.len(), 1] }
        }
        (Value::Array(rows), Rule::Counts) => {
            let square = format!("a square matrix, with {} numbers in each row", rows.len());
            let row = |row: &Node| match row.items(&square)? {
                items if items.len() == rows.len() => whole(items),
                _ => Err(row.expected(&square)),
            };
            Numbers::Inline {
                values: rows.iter().map(row).collect::<Result<Vec<_>>>()?.concat(),
                shape: [rows.len(); 2],
            }
        }
        _ => Numbers::From(Source::parse(numbers)?),
    };
    let (send, result) = (Source::parse(table.need("send")?)?, dataset_name(table.need("result")?)?);
    Ok(Box::new(Exchange {
        send,
        rule,
        numbers,
        result,
        verify: table.read("verify", Node::truth)?.unwrap_or(true),
    }))
}

impl Step for Exchange {
    fn sources(&self) -> Vec<&Source> {
        match &self.numbers {
            Numbers::Inline { .. } => vec![&self.send],
            Numbers::From(source) => vec![&self.send, source],
        }
    }

    fn results(&self) -> Vec<String> {
        vec![self.result.clone(), format!("{}_counts", self.result)]
    }

    fn prepare(&self, comm: &Comm, earlier: &Promises) -> Result<Box<dyn Prepared>> {
        let send = self.send.find(comm, earlier)?;
        let numbers = match &self.numbers {
            Numbers::Inline { values, shape } => Numbers::Inline { values: values.clone(), shape: *shape },
            Numbers::From(source) => Numbers::From(match source.find(comm, earlier)? {
                // MATLAB has no other way to store a list than as one row or one column.
                Array::File(row)
                    if self.rule == Rule::Destination && !row.is_flat() && row.shape()[0] == 1 =>
                {
                    Array::File(row.transposed())
                }
                array => array,
            }),
        };
        let (ranks, [rows, width], (cell, datatype)) = (comm.size(), send.shape(), send.exact()?);
        self.rule.check(&numbers, ranks, rows).map_err(Error::agreed)?;
        let [moved, counts] = <[String; 2]>::try_from(self.results()).expect("the step has two results");
        let moved = Slot { name: moved, dims: send.dims(), cell, datatype };
        let counts =
            Slot { name: counts, dims: vec![ranks; 2], cell: Cell::Number(Number::I64), datatype: None };
        let mut ready = Ready {
            moved: Promise { slot: moved.into(), layout: Layout::of_rows(balanced(rows, ranks), width) },
            counts: Promise { slot: counts.into(), layout: Layout::of_rows(Axis::even(ranks, ranks), ranks) },
            send,
            rule: self.rule,
            numbers,
            routing: None,
            verify: self.verify,
        };
        // Reading the numbers now finds a wrong one before any step has run.
        if !matches!(ready.numbers, Numbers::From(Array::Result(_))) {
            let routing = ready.route(comm, &Results::default())?;
            ready.moved.layout = routing.end.clone();
            ready.routing = Some(routing);
        }
        Ok(Box::new(ready))
    }
}

impl Rule {
    fn key(self) -> &'static str {
        if self == Self::Counts { "counts" } else { "destination" }
    }

    fn check(self, numbers: &Numbers<Array>, ranks: usize, rows: usize) -> Result<()> {
        let [height, width] = match numbers {
            Numbers::Inline { shape, .. } => *shape,
            Numbers::From(array) => {
                let is_real = array.number()?.is_some_and(|number| !number.scalar().is_complex());
                ensure!(is_real, "`{}` must hold whole numbers", self.key());
                array.shape()
            }
        };
        match self {
            Self::Counts => ensure!(
                [height, width] == [ranks; 2],
                "`counts` is {height}x{width}, but the job was started on {}",
                counted(ranks, "rank")
            ),
            Self::Destination => ensure!(
                [height, width] == [rows, 1],
                "`destination` is {height}x{width}, but must have one rank for each of the {rows} rows of `send`"
            ),
        }
        Ok(())
    }
}

/// Contiguous blocks whose lengths differ by one at most, the longer first, as numpy's `array_split` cuts.
fn balanced(rows: usize, ranks: usize) -> Axis {
    Axis::ranges(&(0..ranks).map(|rank| rows / ranks + usize::from(rank < rows % ranks)).collect::<Vec<_>>())
}

struct Ready {
    send: Array,
    rule: Rule,
    numbers: Numbers<Array>,
    routing: Option<Rc<Routing>>,
    moved: Promise,
    counts: Promise,
    verify: bool,
}

struct Routing {
    /// Where the rows start out, and where they arrive.
    start: Layout,
    end: Layout,
    /// This rank's row of the counts, or its rows' destinations.
    own: Vec<usize>,
}

impl Ready {
    fn route(&self, comm: &Comm, results: &Results) -> Result<Rc<Routing>> {
        let (ranks, [rows, width]) = (comm.size(), self.send.shape());
        let (layout, limit) = match self.rule {
            Rule::Counts => (self.counts.layout.clone(), rows),
            Rule::Destination => (Layout::of_rows(balanced(rows, ranks), 1), ranks - 1),
        };
        let ([height, each], first) =
            (layout.tile_shape(comm.rank()), layout.axis(0).indices(comm.rank()).next().unwrap_or(0));
        let mut found = Vec::new();
        let outcome = match &self.numbers {
            Numbers::Inline { values, .. } => {
                found.extend(values[first * each..][..height * each].iter().map(|&value| value as f64));
                Ok(())
            }
            Numbers::From(array) => {
                array.load(comm, results, &layout, ScalarType::F64.into())?.borrow().read_slabs(|_, bytes| {
                    found.extend_from_slice(bytemuck::cast_slice(bytes));
                    Ok(())
                })
            }
        };
        let wrong =
            found.iter().position(|&value| !(0.0..=limit as f64).contains(&value) || value.fract() != 0.0);
        let verdict = wrong.map_or(Ok(()), |at| match (self.rule, found[at]) {
            (Rule::Counts, value) => Err(error!(
                Invalid,
                "counts[{first}][{at}] is {value}, and `send` has {}",
                counted(rows, "row")
            )),
            (Rule::Destination, value) => {
                Err(error!(Invalid, "destination[{}] is {value}, but the ranks are 0 to {limit}", first + at))
            }
        });
        comm.agree_on("read the routing", outcome.and(verdict))?;
        let own: Vec<usize> = found.into_iter().map(|value| value as usize).collect();
        let mut sent = if self.rule == Rule::Counts { own.clone() } else { vec![0; ranks] };
        if self.rule == Rule::Destination {
            own.iter().for_each(|&rank| sent[rank] += 1);
        }
        let [sent, received] = [total(sent.iter().copied()), comm.discover(&sent)?.total()];
        let held = comm.share("count the rows", Ok(Some([sent, received])))?;
        let sum = total(held.iter().map(|[before, _]| *before));
        if sum != rows {
            return Err(error!(
                Invalid,
                "`counts` adds up to {sum}, but `send` has {}",
                counted(rows, "row")
            )
            .agreed());
        }
        let [start, end] = [0, 1].map(|when| {
            Layout::of_rows(Axis::ranges(&held.iter().map(|rows| rows[when]).collect::<Vec<_>>()), width)
        });
        Ok(Routing { start, end, own }.into())
    }
}

impl Prepared for Ready {
    fn promises(&self) -> Vec<Promise> {
        vec![self.moved.clone(), self.counts.clone()]
    }

    fn memory(&self) -> usize {
        let start = self.routing.as_ref().map_or(&self.moved.layout, |routing| &routing.start);
        let cell = self.moved.slot.cell;
        let in_place = self.send.ready_as(cell).is_some_and(|promise| promise.layout.places_like(start));
        let tile = start.max_tile_bytes(cell.size());
        // Rows are sorted by destination into a copy, with a list that is gone before they arrive.
        let sorting =
            if self.rule == Rule::Destination { [tile, 8 * start.max_tile_shape()[0] + 256] } else { [0, 0] };
        let arriving = total([self.moved.bytes(), self.counts.bytes()]);
        total([if in_place { 0 } else { tile }, sorting[0], arriving.max(sorting[1])])
    }

    fn run(&self, comm: &Comm, results: &Results, report: &mut StepReport) -> Result<Vec<OwnedTile>> {
        let (cell, [rows, width]) = (self.moved.slot.cell, self.send.shape());
        let (routing, send) = timed(comm, &mut report.read_seconds, || {
            let routing = self.routing.clone().map_or_else(|| self.route(comm, results), Ok)?;
            let send = match self.send.borrow(comm, results, &routing.start, cell)? {
                Loaded::Shared(lying) if !lying.layout.places_like(&routing.start) => {
                    Loaded::Own(self.send.load(comm, results, &routing.start, cell)?)
                }
                loaded => loaded,
            };
            Ok((routing, send))
        })?;
        let (send, own) = (send.tile(), &routing.own);
        let (arrived, [sent, received]) = timed(comm, &mut report.compute_seconds, || match self.rule {
            Rule::Destination => progress::block_on(route_rows(comm, comm.next_key(), send.region, own))
                .map(|(rows, trail)| (rows, [trail.sent, trail.received])),
            Rule::Counts => {
                let sent = Parts::counts(own).of_rows();
                let (arrived, received) =
                    progress::block_on(deliver(comm, comm.next_key(), 1, Ok((send.region, &sent))))?;
                Ok((arrived, [sent, received]))
            }
        })?;
        let moved = OwnedTile::of(comm, routing.end.clone(), cell.size(), arrived);
        if self.verify {
            let destinations: Box<dyn Iterator<Item = usize>> = match self.rule {
                Rule::Destination => Box::new(own.iter().copied()),
                Rule::Counts => Box::new(
                    own.iter().enumerate().flat_map(|(rank, &count)| std::iter::repeat_n(rank, count)),
                ),
            };
            timed(comm, &mut report.verify_seconds, || {
                checksum::verify(&send, destinations, &moved.borrow(), &received)
            })?;
            report.residual = Some(0.0);
        }
        let counts = OwnedTile::new(comm, &self.counts.layout, size_of::<i64>())
            .and_then(|counts| counts.borrow().fill(|_, to| sent.range(to).len() as i64).map(|()| counts));
        let counts = comm.agree_on("store the counts", counts)?;
        (report.rate, report.rate_unit) =
            ((rows * width) as f64 * cell.size() as f64 / 1e9 / report.compute_seconds, "GB/s");
        report.inputs = vec![("send", self.send.dims())];
        Ok(vec![moved, counts])
    }
}
