//! What `rankweave bench gemm` has measured for one case, and its printing.

use std::collections::BTreeMap;

use rankweave::{Comm, GemmReport, Result, Scalar, ScalarType, View};
use serde_json::json;

use super::arguments::Arguments;
use super::case::Case;
use crate::launch::say;

/// The error is taken over a corner of C with so many rows and columns.
const CORNER: usize = 16;

pub struct Results {
    pub seconds: f64,
    pub baselines: BTreeMap<&'static str, f64>,
    /// By method, from [`corner_error`].
    pub errors: BTreeMap<&'static str, f64>,
    /// Of a run that was checked.
    pub report: GemmReport,
}

/// The largest |C − exact| / (|A||B|) in the corner of a tile, in units of the type's roundoff. `place` gives the row and column
/// in C of an element of the tile.
pub fn corner_error<T: Scalar>(
    comm: &Comm,
    case: Case,
    tile: View<'_, T>,
    place: impl Fn([usize; 2]) -> [usize; 2],
) -> Result<f64> {
    let [rows, cols] = tile.shape().map(|len| len.min(CORNER));
    let mut corner = vec![T::zero(); rows * cols];
    comm.device().stream()?.scope(|queue| queue.copy(tile.block(..rows, ..cols), &mut corner))?;
    let errors = corner
        .iter()
        .enumerate()
        .map(|(index, &found)| case.error(place([index / cols, index % cols]), found));
    let epsilon = if matches!(T::TYPE, ScalarType::F64 | ScalarType::C128) {
        f64::EPSILON
    } else {
        f32::EPSILON.into()
    };
    Ok(errors.max_by(f64::total_cmp).unwrap_or(0.0) / (epsilon / 2.0))
}

impl Results {
    pub fn print(
        &self,
        comm: &Comm,
        arguments: &Arguments,
        case: Case,
        (dtype, is_complex): (&str, bool),
        title: &str,
    ) {
        let Self { seconds, baselines, errors, report } = self;
        let Case { m, n, k, op_a, op_b, spread, grade } = case;
        let mut name = format!("gemm {dtype} {op_a:?}{op_b:?} {m}x{n}x{k}, {title}");
        for (option, value) in
            [("spread", spread), ("grade", grade)].into_iter().filter(|&(_, value)| value != 0.0)
        {
            name += &format!(", {option} {value}");
        }
        let gigaflop = if is_complex { 8e-9 } else { 2e-9 }
            * m as f64
            * n as f64
            * k as f64
            * arguments.products.get() as f64;
        if arguments.common.json {
            return say(json!({
                "case": name, "seconds": seconds, "baselines": baselines, "gflops": gigaflop / seconds, "size": [m, n, k],
                "residual": report.residual, "schedule": report.schedule, "ranks": comm.size(), "backend": comm.topology().backend(),
                "device": comm.device().info().name, "method": report.method, "moduli": report.moduli, "errors": errors,
                "spread": spread,
            }));
        }
        say(format_args!("\n{name}: residual {:.1e}", report.residual.unwrap_or(f64::NAN)));
        report.schedule.iter().for_each(|schedule| say(format_args!("  {schedule}")));
        say(format_args!("  method: {report}"));
        say(format_args!(
            "  {:<12} {:>10} {:>10} {:>7} {:>9}",
            "", "seconds", "GFLOP/s", "ratio", "error, u"
        ));
        for (name, time) in [(&"rankweave", seconds)].into_iter().chain(baselines) {
            let error = errors.get(name).map_or(String::new(), |error| format!(" {error:>9.2}"));
            say(format_args!(
                "  {name:<12} {time:>10.6} {:>10.1} {:>7.3}{error}",
                gigaflop / time,
                time / seconds
            ));
        }
    }
}
