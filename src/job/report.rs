//! What a step did.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::device::Backend;
use crate::error::printable;
use crate::io::Attribute;
use crate::linalg::{GemmReport, GemmSchedule, Method};
use crate::transport::Route;

/// What one step did, and how long it took. The times are this rank's, from one barrier to the next.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// Its place in the job, from 1.
    pub step: usize,
    /// `"gemm"`, `"add"`, `"alltoallv"` or `"collective"`.
    pub op: &'static str,
    /// The key and the sizes of each input.
    #[serde(serialize_with = "as_map")]
    pub inputs: Vec<(&'static str, Vec<usize>)>,
    /// The name of the result's dataset.
    pub result: String,
    /// The result's one or two sizes.
    pub shape: Vec<usize>,
    /// The result's element type.
    pub dtype: String,
    /// The process rows and columns.
    pub grid: [usize; 2],
    /// Where it computed.
    pub backend: Backend,
    /// The routes between its ranks.
    pub routes: Vec<Route>,
    /// The name of the plan that it was given, or of the built-in algorithm that was picked for it.
    pub plan: Option<String>,
    /// How it multiplied, if it did.
    pub schedule: Option<GemmSchedule>,
    /// For a product: the method that ran, with its moduli or its reason.
    #[serde(flatten)]
    pub engine: Option<GemmReport>,
    /// Seconds to read or generate the inputs, as far as that was not done during the step before.
    pub read_seconds: f64,
    /// Seconds to multiply or exchange.
    pub compute_seconds: f64,
    /// Seconds to check the result.
    pub verify_seconds: f64,
    /// Seconds that it waited for results to be written: its own, and that of the step before.
    pub write_seconds: f64,
    /// The work over `compute_seconds`, for all ranks together.
    pub rate: f64,
    /// `"GFLOP/s"` or `"GB/s"`.
    pub rate_unit: &'static str,
    /// For a product: the GB/s between ranks over `compute_seconds`, for all together.
    pub network_bandwidth: f64,
    /// The same between the hosts and their devices.
    pub link_bandwidth: f64,
    /// For a product: what the GPUs used during `compute_seconds`, where NVML can tell.
    pub energy_joules: Option<f64>,
    /// What the check found, unless it was turned off. An exchange is exact, so it has 0.
    pub residual: Option<f64>,
}

fn as_map<S: Serializer>(inputs: &[(&str, Vec<usize>)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(inputs.iter().map(|(key, dims)| (key, dims)))
}

pub(super) fn joined<T: ToString>(items: &[T], separator: &str) -> String {
    items.iter().map(T::to_string).collect::<Vec<_>>().join(separator)
}

impl StepReport {
    /// What the output file records with the result.
    pub(super) fn attributes(&self) -> Vec<(String, Attribute)> {
        let mut all = vec![
            ("op", Attribute::Text(self.op.into())),
            ("backend", Attribute::Text(self.backend.to_string())),
            ("grid", Attribute::Integers(self.grid.map(|len| len as i64).into())),
            ("route", Attribute::Text(joined(&self.routes, "+"))),
            ("seconds", Attribute::Real(self.compute_seconds)),
            ("rate", Attribute::Real(self.rate)),
            ("rate_unit", Attribute::Text(self.rate_unit.into())),
        ];
        all.extend(self.plan.clone().map(|plan| ("plan", Attribute::Text(plan))));
        all.extend(
            self.schedule.as_ref().map(|schedule| ("schedule", Attribute::Text(schedule.to_string()))),
        );
        if let Some(GemmReport { method, moduli, reason, .. }) = &self.engine {
            all.push(("method", Attribute::Text(method.to_string())));
            all.push(match method {
                Method::Int8 => ("moduli", Attribute::Integer(*moduli as i64)),
                _ => ("method_reason", Attribute::Text(reason.clone())),
            });
        }
        all.extend(self.energy_joules.map(|joules| ("energy_joules", Attribute::Real(joules))));
        all.extend(self.residual.map(|residual| ("residual", Attribute::Real(residual))));
        all.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }
}

impl fmt::Display for StepReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, op, result, dtype, backend, rate, rate_unit, .. } = self;
        let result = printable(result);
        let inputs: Vec<_> =
            self.inputs.iter().map(|(key, dims)| format!("{key} {}", joined(dims, "x"))).collect();
        writeln!(
            f,
            "step {step}: {op} of {} -> {result} {} {dtype}",
            inputs.join(", "),
            joined(&self.shape, "x")
        )?;
        writeln!(
            f,
            "  grid {}, backend {backend}, route {}{}",
            joined(&self.grid, "x"),
            joined(&self.routes, "+"),
            self.plan.as_ref().map_or(String::new(), |plan| format!(", plan {}", printable(plan)))
        )?;
        if let Some(schedule) = &self.schedule {
            writeln!(f, "  schedule: {schedule}")?;
            self.engine.iter().try_for_each(|engine| writeln!(f, "  method: {engine}"))?;
            write!(f, "  bandwidth {:.1} GB/s between ranks", self.network_bandwidth)?;
            if schedule.transfer.is_some() {
                write!(f, ", {:.1} GB/s to and from the devices", self.link_bandwidth)?;
            }
            writeln!(
                f,
                "{}",
                self.energy_joules.map_or(String::new(), |joules| format!(", energy {joules:.1} J"))
            )?;
        }
        let Self {
            read_seconds: read,
            compute_seconds: compute,
            verify_seconds: verify,
            write_seconds: write,
            ..
        } = self;
        writeln!(f, "  read {read:.3} s, compute {compute:.3} s, verify {verify:.3} s, write {write:.3} s")?;
        write!(f, "  rate {rate:.*} {rate_unit}, ", if *rate < 10.0 { 3 } else { 1 })?;
        match self.residual {
            Some(0.0) => write!(f, "residual 0"),
            Some(residual) => write!(f, "residual {residual:.2e}"),
            None => write!(f, "not verified"),
        }
    }
}
