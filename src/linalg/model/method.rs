//! The cost model's choice between the native GEMM and the int8 engine. Pure.

use super::CostModel;
use crate::error::Result;
use crate::layout::{Role, Side};
use crate::linalg::int8::{Encoding, Setup, Work};
use crate::linalg::schedule::Schedule;
use crate::linalg::tuning::Method;

/// Memory is set aside for operands that need so many more bits than dense ones do.
const SPARE_BITS: i32 = 8;
/// The engine may take this much, however small the product. It is enough for the longest integers.
const LEAST_ROOM: usize = 4 << 20;
/// Streamed operands are worth the engine if their native product takes this many times as long as their upload.
const LEAST_COMPUTE_PER_UPLOAD: f64 = 1.4;

impl CostModel<'_> {
    /// The quickest schedule that fits in `available` bytes of device memory, together with the new matrices.
    ///
    /// If it is for the int8 engine, the guard has yet to see the data. Then [`refit`](Self::refit) adapts it.
    pub fn choose(&self, available: usize) -> Result<Schedule> {
        let mut schedule = if self.tuning.demands_int8() {
            self.quickest(available, Some(self.setup(SPARE_BITS, false)))?
        } else {
            let native = self.quickest(available, None)?;
            self.on_int8_if_faster(&native).unwrap_or_else(|why_native| Schedule { why_native, ..native })
        };
        if schedule.int8.is_some() {
            schedule.room = schedule.room.min(schedule.workspace().total().max(LEAST_ROOM));
        }
        Ok(schedule)
    }

    /// Whether a schedule that has been [refitted](Self::refit) for the int8 engine should run.
    pub(in crate::linalg) fn accepts(&self, schedule: &Schedule) -> bool {
        let is_faster = |setup| {
            self.machine.int8_rates.is_some_and(|rates| rates.is_faster(&self.work(schedule), &setup))
        };
        self.tuning.demands_int8() || self.machine.favours_int8 || schedule.int8.is_some_and(is_faster)
    }

    fn setup(&self, spare_bits: i32, is_per_panel: bool) -> Setup {
        Setup {
            encoding: Encoding::usual(self.machine.moduli(), self.problem.scalar, spare_bits),
            is_per_panel,
            is_on_hopper: self.machine.is_hopper,
        }
    }

    /// The same schedule for the int8 engine, or why not.
    fn on_int8_if_faster(&self, native: &Schedule) -> Result<Schedule, &'static str> {
        let machine = self.machine;
        if self.tuning.method == Method::Native {
            return Err("it was asked for");
        } else if self.tuning.tf32 || self.problem.operand != self.problem.scalar.into() {
            return Err("its precision is lower");
        } else if machine.is_multi_device {
            return Err("the int8 engine uses only one of a rank's devices");
        } else if machine.int8_rates.is_none() && !machine.favours_int8 {
            return Err("int8 is not known to be faster on this device");
        }
        let is_streamed = Side::BOTH.iter().any(|side| native.matrices[side.role()].is_streamed);
        let schedule = self.refit(native, Some(self.setup(SPARE_BITS, is_streamed)));
        let schedule = schedule.filter(|schedule| !schedule.is_cramped(self.tuning));
        let schedule = schedule.ok_or("there is too little device memory for the int8 engine")?;
        let (work, usual) = (self.work(&schedule), self.setup(0, is_streamed));
        if machine.favours_int8 {
            Ok(schedule)
        } else if !machine.int8_rates.is_some_and(|rates| rates.is_worth_trying(&work, &usual)) {
            Err("it is faster at these sizes")
        } else if is_streamed
            && self.gemm_seconds(native) < LEAST_COMPUTE_PER_UPLOAD * self.upload_seconds(native)
        {
            Err("the upload takes about as long as the product")
        } else {
            Ok(schedule)
        }
    }

    fn work(&self, schedule: &Schedule) -> Work {
        let held = |role: Role| schedule.tile.elements_of(role) as f64 / schedule.grid().sharing(role) as f64;
        Work {
            scalar: self.problem.scalar,
            tile: schedule.tile,
            panel: schedule.panel_shape(),
            held: held(Role::A) + held(Role::B),
            native_share: self.native_share(schedule),
        }
    }

    fn upload_seconds(&self, schedule: &Schedule) -> f64 {
        let streamed =
            Side::BOTH.map(Side::role).into_iter().filter(|&role| schedule.matrices[role].is_streamed);
        let seconds = |role: Role| {
            let link =
                if schedule.matrices[role].is_staged { self.machine.staged_link } else { self.machine.link };
            self.bytes_per_rank(role) as f64 / link
        };
        streamed.map(seconds).sum()
    }
}
