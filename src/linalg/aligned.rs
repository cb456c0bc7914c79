//! Starts SUMMA for one product, whose tiles have the layouts and the memories that its schedule asks for.
//!
//! If the schedule is for the int8 engine, that engine's *guard* first checks the range of the data, and so decides what runs.

use std::time::Instant;

use super::int8::{Demand, Refusal, Scaling};
use super::machine::Machine;
use super::model::CostModel;
use super::problem::Problem;
use super::product::Product;
use super::rank_product::{Position, RankProduct};
use super::report::GemmReport;
use super::roles::{PerMatrix, PerOperand};
use super::schedule::Schedule;
use super::summa;
use super::summary::GemmSchedule;
use super::tuning::Method;
use crate::array::Tile;
use crate::comm::Comm;
use crate::error::{Error, Result, bytes, error};

/// What has run.
pub(crate) struct Outcome {
    engine: Ran,
    /// The schedule, if it is not the one that was planned.
    refitted: Option<Schedule>,
}

enum Ran {
    Int8 {
        moduli: usize,
        digit_pairs: usize,
    },
    /// The int8 engine was not tried, for this reason.
    Native(&'static str),
    Refused(Refusal),
    /// The int8 engine did the panels before the one that it refused.
    RefusedPanel(Refusal),
}

impl Outcome {
    pub(super) const NO_PRODUCT: Self =
        Self { engine: Ran::Native("there is nothing to multiply"), refitted: None };

    pub fn report(&self, comm: &Comm, planned: Option<&Schedule>, problem: &Problem) -> GemmReport {
        let schedule = self.refitted.as_ref().or(planned);
        let (machine, is_native) =
            (Machine::of(comm), matches!(self.engine, Ran::Native(_) | Ran::Refused(_)));
        let native = |reason: String| GemmReport {
            method: Method::Native,
            moduli: 0,
            digit_pairs: 0,
            reason,
            one_triangle: is_native
                && schedule.is_some()
                && problem.triangle.is_some()
                && !machine.is_multi_device,
            schedule: schedule.map(|schedule| GemmSchedule::new(schedule, problem, &machine)),
            residual: None,
        };
        match self.engine {
            Ran::Int8 { moduli, digit_pairs } => {
                GemmReport { method: Method::Int8, moduli, digit_pairs, ..native(String::new()) }
            }
            Ran::Native(reason) => native(reason.into()),
            Ran::Refused(refusal) => native(refusal.to_string()),
            Ran::RefusedPanel(refusal) => {
                native(format!("in a streamed panel {refusal}; any before it ran on int8"))
            }
        }
    }
}

pub(super) struct AlignedProduct<'c, 't> {
    pub product: Product,
    pub problem: &'c Problem,
    pub schedule: &'c Schedule,
    /// In the schedule's layouts and memories.
    pub tiles: PerMatrix<Tile<'t>>,
}

impl AlignedProduct<'_, '_> {
    /// Every rank must call it. A refusal that is an error comes before C is written.
    pub fn run(&self) -> Result<Outcome> {
        let Some(setup) = self.schedule.int8 else {
            self.summa(self.schedule, None)?;
            return Ok(Outcome { engine: Ran::Native(self.schedule.why_native), refitted: None });
        };
        if setup.is_per_panel {
            return self.run_per_panel();
        }
        let machine = Machine::of(self.comm());
        let model = CostModel { problem: self.problem, machine: &machine, tuning: &self.product.tuning };
        let refusal = match self.guard(&machine)? {
            Ok(scaling) => {
                let encoding = scaling.encoding;
                match model
                    .refit(self.schedule, Some(setup.with(encoding)))
                    .filter(|fitted| model.accepts(fitted))
                {
                    Some(schedule) => {
                        self.summa(&schedule, Some(&scaling))?;
                        let engine =
                            Ran::Int8 { moduli: encoding.moduli, digit_pairs: encoding.digit_pairs() };
                        return Ok(Outcome { engine, refitted: Some(schedule) });
                    }
                    None => Refusal::TooManyModuli(encoding.moduli),
                }
            }
            Err(refusal) => refusal,
        };
        if self.product.tuning.demands_int8() {
            return Err(self.error_for(refusal).agreed());
        }
        let native = model
            .refit(self.schedule, None)
            .ok_or_else(|| error!(Internal, "the native product does not fit").agreed())?;
        self.summa(&native, None)?;
        Ok(Outcome { engine: Ran::Refused(refusal), refitted: Some(native) })
    }

    fn comm(&self) -> &Comm {
        self.tiles.c.comm
    }

    fn guard(&self, machine: &Machine) -> Result<Result<Scaling, Refusal>> {
        let started = Instant::now();
        let operands = PerOperand { a: &self.tiles.a, b: &self.tiles.b };
        let verdict = Scaling::of_tiles(
            &self.product,
            operands,
            machine.moduli(),
            Demand::of(&self.product, self.problem.sizes.k),
        );
        self.comm().monitor().span("whole tiles", started, || "guard".into());
        verdict
    }

    fn run_per_panel(&self) -> Result<Outcome> {
        let verdicts = self.comm().share("gemm", Ok(self.summa(self.schedule, None)?))?;
        let engine =
            match verdicts.into_iter().try_fold(0, |most, verdict| verdict.map(|moduli| moduli.max(most))) {
                Ok(moduli) => Ran::Int8 { moduli, digit_pairs: 1 },
                Err(refusal) => Ran::RefusedPanel(refusal),
            };
        Ok(Outcome { engine, refitted: None })
    }

    fn summa(&self, schedule: &Schedule, scaling: Option<&Scaling>) -> Result<Option<summa::PanelVerdict>> {
        let mut product = RankProduct::new(self.product, schedule, self.tiles.clone(), Position::ALONE);
        product.scaling = scaling;
        summa::run(self.comm(), &[product], schedule.workspace())
    }

    fn error_for(&self, refusal: Refusal) -> Error {
        let what =
            if self.product.tuning.reproducible { "be reproducible" } else { "run on the int8 engine" };
        match refusal {
            Refusal::TooManyModuli(moduli) => error!(
                OutOfMemory,
                "the product cannot {what}: its operands need {moduli} moduli, which do not fit in {} of device memory",
                bytes(self.schedule.room)
            ),
            Refusal::TooWide { allows_digits: false, .. } => error!(Invalid, "the product cannot {what}: {refusal}")
                .hint("method = \"auto\" multiplies such data natively, and reproducible = true takes it on this engine"),
            _ => error!(Invalid, "the product cannot {what}: {refusal}"),
        }
    }
}
