//! The `alltoallv` step.

mod checksum;

use std::rc::Rc;
use std::sync::Arc;

use super::array::Array;
use super::earlier::{ResultSpec, Results};
use super::footprint::{Footprint, total};
use super::plan::PlanFile;
use super::report::StepReport;
use super::source::{Source, dataset_name};
use super::step::{Phase, Prepared, Setting, Step, timed};
use super::tree::{Node, Value};
use crate::array::OwnedTile;
use crate::collective::{
    AllToAllvSetup, Destinations, Parts, ReceivedBytes, RoutedBytes, Side, deliver, route_rows,
};
use crate::comm::Comm;
use crate::element::{ElementType, ScalarType};
use crate::error::{Error, Result, counted, ensure, error};
use crate::io::Slot;
use crate::layout::MatrixAxis::{Cols, Rows};
use crate::layout::{Axis, GlobalIndex, Layout};
use crate::plan::{Area, End, Plan};
use crate::progress;

pub(super) const KEYS: &[&str] =
    &["op", "send", "counts", "destination", "result", "plan", "bind", "verify", "save"];
const ONE_RULE: &str = "an alltoallv step takes exactly one of `counts` and `destination`";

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
    /// The counts or destinations. `None` if the plan states the counts.
    numbers: Option<Numbers<Source>>,
    plan: Option<PlanFile>,
    result: String,
    verify: bool,
}

pub(super) fn parse(node: &Node) -> Result<Box<dyn Step>> {
    let table = node.table(KEYS)?;
    let plan = table.read("plan", |plan| PlanFile::parse(table, plan))?;
    if let Some(bind) = table.get("bind").filter(|_| plan.is_none()) {
        return Err(bind
            .place
            .error("`bind` gives values to the placeholders of a `plan`, and the step has none"));
    }
    let (rule, numbers) = match (table.get("counts"), table.get("destination")) {
        (Some(counts), None) => (Rule::Counts, Some(counts)),
        (None, Some(destination)) => (Rule::Destination, Some(destination)),
        (None, None) if plan.is_some() => (Rule::Counts, None),
        _ => return Err(node.place.error(ONE_RULE)),
    };
    let numbers = numbers.map(|numbers| parse_numbers(numbers, rule)).transpose()?;
    let (send, result) = (Source::parse(table.need("send")?)?, dataset_name(table.need("result")?)?);
    let verify = table.read("verify", Node::truth)?.unwrap_or(true);
    Ok(Box::new(Exchange { send, rule, numbers, plan, result, verify }))
}

fn parse_numbers(numbers: &Node, rule: Rule) -> Result<Numbers<Source>> {
    let whole = |items: &[Node]| items.iter().map(|item| item.count(0)).collect::<Result<Vec<_>>>();
    Ok(match (&numbers.value, rule) {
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
    })
}

/// The counts that a plan states.
fn stated_counts(plan: &Plan, ranks: usize) -> Result<Numbers<Array>> {
    ensure!(plan.stated(0, End::Source).is_some(), "{ONE_RULE}, unless its plan states sizes");
    let mut values = vec![0; ranks * ranks];
    for (rank, row) in values.chunks_mut(ranks).enumerate() {
        let [sent, _] = plan.parts(rank)?;
        sent.iter().for_each(|(peer, span)| row[peer] = span.len());
    }
    Ok(Numbers::Inline { values, shape: [ranks; 2] })
}

impl Step for Exchange {
    fn sources(&self) -> Vec<&Source> {
        match &self.numbers {
            Some(Numbers::From(source)) => vec![&self.send, source],
            _ => vec![&self.send],
        }
    }

    fn plan(&self) -> Option<&PlanFile> {
        self.plan.as_ref()
    }

    fn results(&self) -> Vec<String> {
        vec![self.result.clone(), format!("{}_counts", self.result)]
    }

    fn prepare(&self, &Setting { comm, earlier, machine, .. }: &Setting<'_>) -> Result<Box<dyn Prepared>> {
        let usable = |plan: &Plan| {
            let unbound = |name| {
                error!(
                    Invalid,
                    "the placeholder ${{{name}}} is not bound; add bind = {{ {name} = ... }} to the step"
                )
            };
            plan.check_variable().and(plan.unbound().first().map(unbound).map_or(Ok(()), Err))
        };
        let plan = self.plan.as_ref().map(|file| file.load(comm, machine.ranks, usable)).transpose()?;
        let (send, elements) = self.send.find(comm, earlier)?.unchanged().map_err(Error::agreed)?;
        let numbers = match (&self.numbers, &plan) {
            (None, None) => unreachable!("the step has been read with one or the other"),
            (None, Some(plan)) => stated_counts(plan, machine.ranks).map_err(Error::agreed)?,
            (Some(Numbers::Inline { values, shape }), _) => {
                Numbers::Inline { values: values.clone(), shape: *shape }
            }
            (Some(Numbers::From(source)), _) => Numbers::From(match source.find(comm, earlier)? {
                // MATLAB has no other way to store a list than as one row or one column.
                Array::File(row)
                    if self.rule == Rule::Destination && !row.is_flat() && row.shape()[Rows] == 1 =>
                {
                    Array::File(row.transposed().into())
                }
                array => array,
            }),
        };
        let (ranks, [rows, width]) = (machine.ranks, send.shape());
        self.rule.check(&numbers, ranks, rows).map_err(Error::agreed)?;
        let [moved, counts] = <[String; 2]>::try_from(self.results()).expect("the step has two results");
        let moved = Slot { name: moved, dims: send.dims(), elements };
        let counts = Slot { name: counts, dims: vec![ranks; 2], elements: ElementType::I64.into() };
        let mut ready = CheckedAllToAllv {
            moved: ResultSpec {
                is_guess: matches!(&numbers, Numbers::From(array) if array.is_computed()),
                ..ResultSpec::new(moved, Layout::of_rows(balanced(rows, ranks), width), false)
            },
            counts: ResultSpec::new(counts, Layout::of_rows(Axis::even(ranks, ranks), ranks), false),
            send,
            rule: self.rule,
            numbers,
            plan,
            routing: None,
            verify: self.verify,
        };
        // Reading the numbers now finds a wrong one before any step has run.
        if ranks == comm.size() && !ready.moved.is_guess {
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
                let is_real = array
                    .number()?
                    .map_or(matches!(array, Array::Identity(_)), |number| !number.scalar().is_complex());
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

struct CheckedAllToAllv {
    send: Array,
    rule: Rule,
    numbers: Numbers<Array>,
    plan: Option<Plan>,
    routing: Option<Rc<Routing>>,
    moved: ResultSpec,
    counts: ResultSpec,
    verify: bool,
}

struct Routing {
    /// The layouts of the rows before and after the exchange.
    start: Layout,
    end: Layout,
    /// This rank's row of the counts, or its rows' destinations.
    own: Vec<usize>,
    /// The bytes that a rank needs at most for rows that it passes on.
    scratch: usize,
}

/// The rows that one rank sends and receives, and the bytes of scratch that it needs to forward others.
#[derive(serde::Serialize, serde::Deserialize)]
struct RankRows {
    sent: usize,
    received: usize,
    scratch: usize,
}

/// What an exchange will take on this rank.
struct Rehearsal {
    /// The number of rows that arrive.
    received: usize,
    /// In bytes.
    scratch: usize,
}

impl CheckedAllToAllv {
    fn route(&self, comm: &Comm, results: &Results) -> Result<Rc<Routing>> {
        let (ranks, [rows, width]) = (comm.size(), self.send.shape());
        let (layout, limit) = match self.rule {
            Rule::Counts => (self.counts.layout.clone(), rows),
            Rule::Destination => (Layout::of_rows(balanced(rows, ranks), 1), ranks - 1),
        };
        let ([height, each], first) = (
            layout.tile_shape(comm.rank()),
            layout.axis(Rows).indices(comm.rank()).next().map_or(0, GlobalIndex::get),
        );
        let mut found = Vec::new();
        let outcome = match &self.numbers {
            Numbers::Inline { values, .. } => {
                found.extend(values[first * each..][..height * each].iter().map(|&value| value as f64));
                Ok(())
            }
            Numbers::From(array) => array
                .load(comm, results, &layout, ScalarType::F64.into(), true)?
                .borrow()
                .read_slabs(|_, bytes| {
                    found.extend_from_slice(bytemuck::cast_slice(bytes));
                    Ok(())
                }),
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
        let Rehearsal { received, scratch } = self.rehearse(comm, &Parts::counts(&sent))?;
        let held =
            comm.share("count the rows", Ok(Some(RankRows { sent: total(sent), received, scratch })))?;
        let sum = total(held.iter().map(|rank| rank.sent));
        if sum != rows {
            return Err(error!(
                Invalid,
                "`counts` adds up to {sum}, but `send` has {}",
                counted(rows, "row")
            )
            .agreed());
        }
        let layout_by = |rows: fn(&RankRows) -> usize| {
            Layout::of_rows(Axis::ranges(&held.iter().map(rows).collect::<Vec<_>>()), width)
        };
        let start = layout_by(|rank| rank.sent);
        let end = layout_by(|rank| rank.received);
        Ok(Routing { start, end, own, scratch: held.iter().map(|rank| rank.scratch).fold(0, usize::max) }
            .into())
    }

    /// Checks the exchange without moving a row.
    fn rehearse(&self, comm: &Comm, sent: &Parts) -> Result<Rehearsal> {
        const CALL: &str = "count what arrives";
        let (plan, unit) = (self.plan.as_ref(), self.send.shape()[Cols] * self.moved.slot.cell().size());
        let setup = progress::block_on(AllToAllvSetup::agree(
            comm,
            comm.next_key(),
            CALL,
            plan,
            Ok(sent.sizes()),
            unit,
            true,
        ))?;
        let received = Parts::packed(setup.coming.iter().copied());
        let stated = plan.map_or(Ok(()), |plan| {
            plan.check_parts(comm.rank(), End::Source, sent.iter())?;
            plan.check_parts(comm.rank(), End::Destination, received.iter())
        });
        comm.agree_on(CALL, stated)?;
        let placement = setup.placement(|area, peer| {
            let parts = if area == Area::Input { sent } else { &received };
            parts.range(peer).start * unit
        });
        Ok(Rehearsal {
            received: received.total(),
            scratch: placement.map_or(0, |placement| placement.scratch),
        })
    }
}

impl Prepared for CheckedAllToAllv {
    fn result_specs(&self) -> Vec<ResultSpec> {
        vec![self.moved.clone(), self.counts.clone()]
    }

    fn bytes_sent(&self) -> u64 {
        self.moved.slot.bytes()
    }

    fn memory(&self) -> Footprint {
        let start = self.routing.as_ref().map_or(&self.moved.layout, |routing| &routing.start);
        let cell = self.moved.slot.cell();
        let in_place =
            self.send.ready_as(cell).is_some_and(|spec| spec.layout.places_like(start) && !spec.on_host);
        let tile = start.max_tile_bytes(cell.size());
        // Routing by destination needs a sorted copy of the tile, and an index list that is freed before rows arrive.
        let (sorted_copy, index_list) = if self.rule == Rule::Destination {
            (tile, 8 * start.max_tile_shape()[Rows] + 256)
        } else {
            (0, 0)
        };
        let scratch = self.routing.as_ref().map_or(0, |routing| routing.scratch);
        let arriving = total([self.moved.bytes(), self.counts.bytes().max(scratch)]);
        Footprint {
            device: total([if in_place { 0 } else { tile }, sorted_copy, arriving.max(index_list)]),
            host: self.send.scratch(start, cell),
        }
    }

    fn run(
        &self,
        comm: &Comm,
        results: &Results,
        report: &mut StepReport,
        _: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<Arc<OwnedTile>>> {
        let (cell, [rows, width]) = (self.moved.slot.cell(), self.send.shape());
        let (routing, send) = timed(comm, report, Phase::Read, || {
            let routing = self.routing.clone().map_or_else(|| self.route(comm, results), Ok)?;
            let lying =
                self.send.ready_as(cell).filter(|spec| !spec.on_host).map(|spec| &results[&spec.slot.name]);
            let send = match lying.filter(|tile| tile.layout.places_like(&routing.start)) {
                Some(tile) => tile.clone(),
                None => self.send.load(comm, results, &routing.start, cell, false)?.into(),
            };
            Ok((routing, send))
        })?;
        let (send, own) = (send.borrow(), &routing.own);
        let (key, plan) = (comm.next_key(), self.plan.as_ref());
        let (arrived, [sent, received], plan) = timed(comm, report, Phase::Compute, || match self.rule {
            Rule::Destination => {
                progress::block_on(route_rows(comm, key, plan, send.region, Destinations::OnHost(own)))
                    .map(|RoutedBytes { rows, trail, plan }| (rows, [trail.sent, trail.received], plan))
            }
            Rule::Counts => {
                let sent = Parts::counts(own).of_rows();
                let ReceivedBytes { data, from, plan } =
                    progress::block_on(deliver(comm, key, plan, Ok(Side::of::<u8>(send.region, &sent))))?;
                Ok((data, [sent, from], plan))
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
            timed(comm, report, Phase::Verify, || {
                checksum::verify(&send, destinations, &moved.borrow(), &received)
            })?;
            report.residual = Some(0.0);
        }
        let counts =
            OwnedTile::new(comm, &self.counts.layout, size_of::<i64>(), crate::memory::Space::Device)
                .and_then(|counts| {
                    counts.borrow().fill(|_, to| sent.range(to).len() as i64).map(|()| counts)
                });
        let counts = comm.agree_on("store the counts", counts)?;
        (report.rate, report.rate_unit) =
            ((rows * width) as f64 * cell.size() as f64 / 1e9 / report.compute_seconds, "GB/s");
        (report.inputs, report.plan) = (vec![("send", self.send.dims())], Some(plan.name().into()));
        Ok(vec![moved.into(), counts.into()])
    }
}
