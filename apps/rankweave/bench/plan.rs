//! `rankweave bench plan`.

use std::time::Instant;

use bytesize::ByteSize;
use rankweave::{Algorithm, Plan, PlanBuilder, Result};
use serde_json::json;

use super::median;
use crate::launch::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// The ranks of the written-out plans to check
    #[arg(long, default_value = "256")]
    ranks: usize,
    /// The ranks of the built-in algorithms, of which one rank's part is built
    #[arg(long, default_value = "4096")]
    builtin_ranks: usize,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

/// The most memory that the process has held.
fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    kibibytes.parse().ok().map(|kibibytes: u64| kibibytes << 10)
}

fn seconds<T>(work: impl Fn() -> Result<T>) -> Result<f64> {
    let once = |_| {
        let start = Instant::now();
        work().map(|_| start.elapsed().as_secs_f64())
    };
    (0..3).map(once).collect::<Result<_>>().map(median)
}

pub fn main(&Arguments { ranks, builtin_ranks, json }: &Arguments) -> Result<()> {
    let report = |case: String, seconds: f64, skim: Option<f64>| {
        let peak = peak_memory().unwrap_or_default();
        let baselines = skim.map_or(json!({}), |skim| json!({"skim-json": skim}));
        say(match json {
            true => json!({"case": case, "seconds": seconds, "baselines": baselines, "peak_bytes": peak})
                .to_string(),
            false => format!("{case:<52} {:>9.1} ms, peak memory so far {}", 1e3 * seconds, ByteSize(peak)),
        });
    };
    let algorithms = [
        Algorithm::Direct,
        Algorithm::Pairwise,
        Algorithm::TwoLevel(None).with_ranks_per_node(8)?,
        Algorithm::Bruck,
    ];
    for algorithm in algorithms {
        let build =
            || Plan::builtin(algorithm).for_ranks(builtin_ranks)?.inspect(builtin_ranks / 2, builtin_ranks);
        report(format!("build one rank's part of {algorithm}, {builtin_ranks} ranks"), seconds(build)?, None);
    }
    for algorithm in algorithms {
        let text = PlanBuilder::from_algorithm(algorithm, ranks)?.to_json()?;
        let skim = seconds(|| Ok(serde_json::from_str::<serde::de::IgnoredAny>(&text)))?;
        let case = format!("check {algorithm}, {ranks} ranks, {}", ByteSize(text.len() as u64));
        report(case, seconds(|| Plan::from_json(&text))?, Some(skim));
    }
    Ok(())
}
