//! What the benchmarks of transfers share: their options, their data and their table.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use bytesize::ByteSize;
use rankweave::{Comm, Error, ErrorKind, Reduction, Result};
use serde_json::json;

use super::baselines::Baseline;
use super::{Method, compare};
use crate::launch::say;
use crate::{Common, info};

#[derive(clap::Args)]
pub struct Sweep {
    /// How the data is spread over the peers, several with commas
    #[arg(long, value_delimiter = ',', default_value = "uniform")]
    pub counts: Vec<Pattern>,
    /// How often to time each method
    #[arg(long, default_value = "21")]
    repeats: NonZeroUsize,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Pattern {
    /// As much for each rank
    Uniform,
    /// Half for one rank, a quarter for the next, and so on
    Skewed,
    /// All for the next rank
    Sparse,
}

impl Pattern {
    /// How many of `total` things a rank has for the rank `step` places on. Skewed counts take
    /// `step` from the rank that gets most.
    pub fn share(self, total: usize, ranks: usize, step: usize) -> usize {
        match self {
            Self::Uniform => total / ranks,
            Self::Skewed => total.checked_shr((step + 1).min(ranks - 1) as u32).unwrap_or(0),
            Self::Sparse => total * usize::from(step == 1 % ranks),
        }
    }
}

pub fn bytes(text: &str) -> Result<usize, String> {
    text.parse::<ByteSize>().map(|size| size.0 as usize)
}

/// The element at `index` of what `from` sends.
pub fn value(from: usize, index: usize) -> u32 {
    super::noise((from as u64) << 40 | index as u64).to_bits() as u32 | 1
}

pub struct Table<'a> {
    comm: &'a Comm,
    sweep: &'a Sweep,
    title: String,
}

impl<'a> Table<'a> {
    pub fn new(comm: &'a Comm, sweep: &'a Sweep) -> Self {
        if !sweep.common.json {
            say(info::summary(comm));
        }
        Self { comm, sweep, title: String::new() }
    }

    /// Times Rankweave and the baselines.
    pub fn time(&self, ours: Method<'_>, baselines: &mut [Baseline<'_>]) -> Result<Times> {
        let names: Vec<_> = baselines.iter().map(|(name, _)| *name).collect();
        let mut methods: Vec<Method<'_>> = vec![&mut *ours];
        methods.extend(baselines.iter_mut().map(|(_, method)| &mut **method as Method<'_>));
        let seconds = compare(self.comm, self.sweep.repeats.get(), &mut methods)?;
        Ok(Times {
            ours: seconds[0],
            baselines: names.into_iter().zip(seconds[1..].iter().copied()).collect(),
        })
    }

    /// Prints a case in which each rank sends `size` bytes, and this one got `wrong` elements wrong.
    pub fn row(
        &mut self,
        title: &str,
        size: usize,
        Times { ours: seconds, baselines }: Times,
        wrong: usize,
    ) -> Result<()> {
        let (ranks, mut wrong) = (self.comm.size(), [wrong as u64]);
        self.comm.all_reduce(&mut wrong, Reduction::Sum)?;
        let (algbw, [wrong]) = (size as f64 / seconds / 1e9, wrong);
        let busbw = algbw * (ranks - 1) as f64 / ranks as f64;
        let route = self.comm.topology().route(0, ranks - 1);
        if self.sweep.common.json {
            say(json!({
                "case": format!("{title}, {size} bytes a rank"), "seconds": seconds, "baselines": BTreeMap::from_iter(baselines),
                "bytes": size, "algbw": algbw, "busbw": busbw, "wrong": wrong, "ranks": ranks, "route": route,
            }));
        } else {
            if std::mem::replace(&mut self.title, title.into()) != title {
                let names: String = baselines
                    .iter()
                    .map(|(name, _)| format!(" {:>20} {:>7}", format!("{name} (us)"), "ratio"))
                    .collect();
                say(format_args!("\n{title}, route {route}"));
                say(format_args!(
                    "{:>12} {:>12} {:>12} {:>12} {:>6}{names}",
                    "size (B)", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong"
                ));
            }
            let others: String = baselines
                .iter()
                .map(|(_, other)| format!(" {:>20.2} {:>7.2}", other * 1e6, other / seconds))
                .collect();
            say(format_args!(
                "{size:>12} {:>12.2} {algbw:>12.2} {busbw:>12.2} {wrong:>6}{others}",
                seconds * 1e6
            ));
        }
        self.comm.agree(if wrong == 0 {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Verification, format!("{wrong} elements are wrong")))
        })
    }
}

pub struct Times {
    ours: f64,
    baselines: Vec<(&'static str, f64)>,
}
