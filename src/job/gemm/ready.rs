//! A `gemm` step whose sources fit together: where its matrices will lie, and running it.

use std::cell::RefCell;
use std::sync::Arc;

use crate::array::{Mirror, OwnedTile};
use crate::comm::Comm;
use crate::device::Device;
use crate::element::Op;
use crate::error::Result;
use crate::io::{Cell, Slot};
use crate::job::array::{Array, Loading};
use crate::job::earlier::{ResultSpec, Results, allocate};
use crate::job::footprint::Footprint;
use crate::job::report::StepReport;
use crate::job::step::{Phase, Prepared, Setting, timed};
use crate::layout::{Cube, GlobalRange, Layout, MatrixAxis, Mnk, Role, Side, Triangle};
use crate::linalg::{
    Aliasing, Check, CostModel, GemmCall, GemmSchedule, Matrix, PerMatrix, PerOperand, Problem, Product,
    Schedule, Transfer,
};

/// A `gemm` step with its sources found, before a schedule is chosen.
pub(super) struct Request {
    pub product: Product,
    /// The sources of A, B and C. C is `None` unless it is read, and B is `None` if it is A, which is then read once.
    pub arrays: PerMatrix<Option<Array>>,
    pub sizes: Mnk,
    /// The result's layout, if the step states one.
    pub layout: Option<Layout>,
    pub slot: Slot,
    pub verify: bool,
}

/// How a matrix that the step allocates is stored.
#[derive(Clone)]
struct Home {
    layout: Layout,
    on_host: bool,
}

/// Which of the matrices that the step allocates are in host memory.
#[derive(Clone, Copy)]
struct OnHost {
    operands: bool,
    result: bool,
}

impl OnHost {
    const NONE: Self = Self { operands: false, result: false };
    const OPERANDS: Self = Self { operands: true, result: false };
    const ALL: Self = Self { operands: true, result: true };
}

/// A matrix that the step loads.
struct Load<'a> {
    role: Role,
    array: &'a Array,
    layout: &'a Layout,
    on_host: bool,
}

pub(super) struct CheckedGemm {
    product: Product,
    problem: Problem,
    arrays: PerMatrix<Option<Array>>,
    sizes: Mnk,
    /// The placement of each matrix that the step allocates.
    homes: PerMatrix<Option<Home>>,
    /// `None` if there is nothing to multiply.
    schedule: Option<Schedule>,
    /// The schedule as the report states it.
    summary: Option<GemmSchedule>,
    result: ResultSpec,
    /// The inputs that are being loaded ahead.
    ahead: RefCell<PerMatrix<Option<Loading>>>,
    verify: bool,
}

impl Request {
    /// The problem for the cost model, with the matrices that the step allocates placed as `on_host` says.
    fn problem(&self, on_host: OnHost) -> Problem {
        let Product { scalar, operand: element, ops, .. } = self.product;
        let operand = |role: Role| {
            let own = self.arrays[role].as_ref();
            let array = own.or(self.arrays.a.as_ref());
            match array.and_then(|array| array.ready_as(Cell::Number(element))).filter(|spec| !spec.is_guess)
            {
                Some(spec) => Matrix {
                    layout: Some(spec.layout.under(self.product.op(role))),
                    on_host: spec.on_host,
                    is_new: false,
                },
                None => Matrix { layout: None, on_host: on_host.operands, is_new: own.is_some() },
            }
        };
        let matrices = PerMatrix {
            a: operand(Role::A),
            b: operand(Role::B),
            c: Matrix { layout: self.layout.clone(), on_host: on_host.result, is_new: true },
        };
        let aliasing = if self.arrays.b.is_some() || !matrices.a.is_new {
            Aliasing::Distinct
        } else if (ops.a == Op::N) == (ops.b == Op::N) {
            Aliasing::Same
        } else {
            Aliasing::Transposed
        };
        Problem {
            scalar,
            operand: element,
            sizes: self.sizes,
            matrices,
            aliasing,
            triangle: self.product.triangle,
            reads_c: self.product.reads_c(),
            is_pageable: PerMatrix::default(),
            rows_are_outer: self.product.rows_are_outer(),
            is_pipelined: false,
        }
    }

    /// Matrices go straight to the device as they are read if all fit there. Otherwise the operands stay on the
    /// host, and so does the result unless a later step wants it and it leaves room.
    fn choose(&self, setting: &Setting<'_>) -> Result<(Problem, Schedule)> {
        let (Setting { machine, available, .. }, tuning) = (*setting, &self.product.tuning);
        let attempt = |on_host| {
            let problem = self.problem(on_host);
            let schedule = CostModel { problem: &problem, machine, tuning }.choose(available)?;
            Ok((problem, schedule))
        };
        if tuning.transfer == Transfer::Copy {
            return attempt(OnHost::NONE);
        }
        let leaves_room = |schedule: &Schedule| {
            let result = self.layout.as_ref().unwrap_or(&schedule.matrices.c.layout);
            !setting.is_used_later || result.max_tile_bytes(self.product.scalar.size()) <= available / 2
        };
        let resident = || {
            attempt(OnHost::NONE)
                .ok()
                .filter(|(_, schedule)| !schedule.is_cramped(tuning) && leaves_room(schedule))
        };
        let kept = || attempt(OnHost::OPERANDS).ok().filter(|(_, schedule)| leaves_room(schedule));
        let chosen = (tuning.transfer == Transfer::Auto)
            .then(resident)
            .flatten()
            .or_else(|| setting.is_used_later.then(kept)?);
        chosen.map_or_else(|| attempt(OnHost::ALL), Ok)
    }

    /// As [`choose`](Self::choose). If the result is symmetric or Hermitian and that pays, the product is for one triangle.
    fn choose_part(&mut self, setting: &Setting<'_>) -> Result<(Problem, Schedule)> {
        let (problem, whole) = self.choose(setting)?;
        let Product { scalar, alpha, ops, .. } = self.product;
        let is_gram =
            self.arrays.b.is_none() && (ops.a == Op::N) != (ops.b == Op::N) && !self.product.reads_c();
        let is_scaled_alike = alpha.im == 0.0 || !(scalar.is_complex() && [ops.a, ops.b].contains(&Op::C));
        if is_gram && is_scaled_alike && whole.int8.is_none() {
            self.product.triangle = Some(Triangle::Lower);
            if let Ok((problem, half)) = self.choose(setting)
                && (CostModel { problem: &problem, machine: setting.machine, tuning: &self.product.tuning })
                    .gains_by_symmetry(&half, &whole)
            {
                return Ok((problem, half));
            }
            self.product.triangle = None;
        }
        Ok((problem, whole))
    }

    pub fn settle(mut self, setting: &Setting<'_>) -> Result<CheckedGemm> {
        let chosen = self.product.multiplies(self.sizes).then(|| self.choose_part(setting)).transpose()?;
        let (problem, layouts) = match &chosen {
            Some((problem, schedule)) => {
                (problem.clone(), schedule.matrices.clone().map(|matrix| matrix.layout))
            }
            None => {
                let grid =
                    crate::layout::Grid::for_shape(setting.machine.ranks, [self.sizes.m, self.sizes.n]);
                let cube = Cube::even(self.sizes, Mnk { m: grid.rows(), n: grid.cols(), k: 1 });
                (
                    self.problem(OnHost::ALL),
                    PerMatrix {
                        a: cube.operand_layout(Side::A),
                        b: cube.operand_layout(Side::B),
                        c: cube.layout(Role::C, MatrixAxis::Rows),
                    },
                )
            }
        };
        let homes = PerMatrix::from_fn(|role| {
            let Matrix { layout, on_host, is_new } = &problem.matrices[role];
            let layout = layout.as_ref().unwrap_or(&layouts[role]).under(self.product.op(role));
            // With nothing to multiply, A and B are not read.
            (*is_new && (role == Role::C || chosen.is_some())).then_some(Home { layout, on_host: *on_host })
        });
        let Self { product, arrays, sizes, slot, verify, .. } = self;
        let Home { layout, on_host } = homes.c.clone().expect("the result is new");
        let summary =
            chosen.as_ref().map(|(problem, schedule)| GemmSchedule::new(schedule, problem, setting.machine));
        Ok(CheckedGemm {
            product,
            problem,
            arrays,
            sizes,
            homes,
            schedule: chosen.map(|(_, schedule)| schedule),
            summary,
            result: ResultSpec::new(slot, layout, on_host),
            ahead: RefCell::default(),
            verify,
        })
    }
}

impl CheckedGemm {
    fn cell(&self, role: Role) -> Cell {
        if role == Role::C { self.product.scalar.into() } else { Cell::Number(self.product.operand) }
    }

    /// The inputs that the step loads.
    fn inputs(&self) -> impl Iterator<Item = Load<'_>> {
        Role::ALL.into_iter().filter_map(|role| {
            let Home { layout, on_host } = self.homes[role].as_ref()?;
            let array = self.arrays[role].as_ref()?;
            Some(Load { role, array, layout, on_host: *on_host })
        })
    }

    /// Allocates and loads the step's own tiles. The result's is uninitialised unless C is read.
    fn load(&self, comm: &Comm, results: &Results) -> Result<PerMatrix<Option<Arc<OwnedTile>>>> {
        let mut tiles = PerMatrix::<Option<Arc<OwnedTile>>>::default();
        for Load { role, array, layout, on_host } in self.inputs() {
            let ahead = self.ahead.borrow_mut()[role].take();
            tiles[role] = Some(match ahead {
                Some(loading) => loading.finish(comm)?,
                None => array.load(comm, results, layout, self.cell(role), on_host)?.into(),
            });
        }
        if tiles.c.is_none() {
            tiles.c =
                Some(allocate(comm, &self.result.layout, self.cell(Role::C), self.result.on_host)?.into());
        }
        Ok(tiles)
    }
}

impl Prepared for CheckedGemm {
    fn result_specs(&self) -> Vec<ResultSpec> {
        vec![self.result.clone()]
    }

    fn memory(&self) -> Footprint {
        let tiles = Role::ALL.into_iter().filter_map(|role| {
            let Home { layout, on_host } = self.homes[role].as_ref()?;
            Some(Footprint::of(layout.max_tile_bytes(self.cell(role).size()), *on_host))
        });
        let work = self
            .summary
            .iter()
            .map(|summary| Footprint { device: summary.device_workspace, host: summary.host_workspace });
        let loading = self
            .inputs()
            .map(|load| load.array.scratch(load.layout, self.cell(load.role)))
            .fold(0, usize::max);
        let checking = usize::from(self.verify) * Check::memory(self.sizes);
        tiles.chain(work).chain([Footprint::of(loading.max(checking), true)]).sum()
    }

    fn bytes_sent(&self) -> u64 {
        self.summary.as_ref().map_or(0, |summary| summary.bytes_sent)
    }

    fn gemm_schedule(&self) -> Option<GemmSchedule> {
        self.summary.clone()
    }

    fn loads(&self) -> Option<Footprint> {
        let ahead = self.inputs().filter(|load| load.array.can_load_ahead());
        Some(
            ahead
                .map(|Load { role, layout, on_host, .. }| {
                    Footprint::of(layout.max_tile_bytes(self.cell(role).size()), on_host)
                })
                .sum(),
        )
    }

    fn load_ahead(&self, comm: &Comm) -> Result<()> {
        for Load { role, array, layout, on_host } in self.inputs() {
            self.ahead.borrow_mut()[role] = array.load_ahead(comm, layout, self.cell(role), on_host)?;
        }
        Ok(())
    }

    fn run(
        &self,
        comm: &Comm,
        results: &Results,
        report: &mut StepReport,
        loaded: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<Arc<OwnedTile>>> {
        let PerMatrix { a, b, c } = timed(comm, report, Phase::Read, || {
            self.load(comm, results).and_then(|tiles| loaded().map(|()| tiles))
        })?;
        let (result, Mnk { m, n, k }, mut product) =
            (c.expect("the result has a tile"), self.sizes, self.product);
        let earlier = |role: Role| {
            results.get(&self.arrays[role].as_ref()?.ready_as(self.cell(role))?.slot.name).cloned()
        };
        let a = a.or_else(|| earlier(Role::A));
        let (b, c) = (b.or_else(|| earlier(Role::B)).or(a.clone()), result.borrow());
        let operands = match (&self.schedule, &a, &b) {
            (Some(_), Some(a), Some(b)) => PerOperand { a: a.borrow(), b: b.borrow() },
            // Empty parts of C stand in for operands that are not read.
            _ => {
                product.ops = Default::default();
                PerOperand {
                    a: c.clone().slice([0..m, 0..0].map(GlobalRange::new)),
                    b: c.clone().slice([0..0, 0..n].map(GlobalRange::new)),
                }
            }
        };
        let expect = || {
            Check::before(&product, &operands, &c)
                .map_err(|failure| failure.hint("verify = false multiplies without the check"))
        };
        let check = timed(comm, report, Phase::Verify, || self.verify.then(expect).transpose())?;
        let tiles = PerMatrix { a: operands.a.clone(), b: operands.b.clone(), c: c.clone() };
        let call = GemmCall {
            product,
            problem: self.problem.clone(),
            tiles,
            after_products: PerOperand::default(),
            needs_transpose: PerOperand::default(),
            schedule: self.schedule.clone(),
        };
        let before = Vec::from_iter(comm.devices().iter().map(Device::energy));
        let outcome = timed(comm, report, Phase::Compute, || {
            let outcome = call.run(operands)?;
            let (scalar, is_hermitian) = (product.scalar, [product.ops.a, product.ops.b].contains(&Op::C));
            product
                .triangle
                .map_or(Ok(()), |stored| Mirror { scalar, stored, is_hermitian }.run(&c))
                .map(|()| outcome)
        })?;
        report.energy_joules = energy_since(comm, &before)?;
        report.residual =
            timed(comm, report, Phase::Verify, || check.map(|check| check.after(&c)).transpose())?;

        let flops = product.scalar.flops() * m as f64 * n as f64 * k as f64;
        (report.rate, report.rate_unit) = (flops / 1e9 / report.compute_seconds, "GFLOP/s");
        let dims = |role: Role| {
            self.arrays[role].as_ref().or(self.arrays.a.as_ref()).map(Array::dims).unwrap_or_default()
        };
        report.inputs = vec![("a", dims(Role::A)), ("b", dims(Role::B))];
        report.grid = self.result.layout.arrangement().procs;
        let ran = outcome.report(comm, self.schedule.as_ref(), &self.problem);
        if let Some(schedule) = &ran.schedule {
            report.network_bandwidth = schedule.bytes_sent as f64 / 1e9 / report.compute_seconds;
            report.link_bandwidth =
                (schedule.bytes_uploaded + schedule.bytes_downloaded) as f64 / 1e9 / report.compute_seconds;
        }
        report.schedule = ran.schedule.clone();
        report.engine = Some(ran);
        drop((call, c));
        Ok(vec![result])
    }
}

/// The joules that all ranks' devices have used since this one's counters read `before`. Every rank must call it.
fn energy_since(comm: &Comm, before: &[Option<f64>]) -> Result<Option<f64>> {
    let host = &comm.topology().ranks()[comm.member(comm.rank())].host;
    let used = comm.devices().iter().zip(before).map(|(device, before)| {
        (
            (host.clone(), device.info().id.clone()),
            before.zip(device.energy()).map(|(before, now)| now - before),
        )
    });
    let all = comm.share("measure energy", Ok(Some(Vec::from_iter(used))))?;
    let sum: Option<f64> =
        all.into_iter().flatten().collect::<std::collections::BTreeMap<_, _>>().into_values().sum();
    // The counter moves about ten times a second, so it misses a short product.
    Ok(sum.filter(|&joules| joules > 0.0))
}
