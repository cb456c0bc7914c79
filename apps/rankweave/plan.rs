//! `rankweave plan`.

use std::io::Write;
use std::path::{Path, PathBuf};

use rankweave::{Algorithm, Collective, Error, ErrorKind, Plan, PlanBuilder, PlanPair, PlanSummary, Result};
use serde_json::json;

use crate::launch::say;

/// Above this many ranks, `new` writes the short form and `show` keeps to rank 0.
const MOST_WRITTEN: usize = 256;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Prove that a plan has no deadlock or race, and computes its collective
    Check {
        #[arg(value_name = "PLAN.json")]
        file: PathBuf,
        /// Print JSON instead of text
        #[arg(long)]
        json: bool,
    },
    /// Show what each rank sends and receives, its scratch and its phases
    Show(Show),
    /// Write an all_to_allv plan
    New(New),
}

#[derive(clap::Args)]
pub struct Show {
    #[arg(value_name = "PLAN.json")]
    file: PathBuf,
    /// The elements in each rank's input [default: about a million]
    #[arg(long)]
    size: Option<usize>,
    /// The counts of an all_to_allv, as [[1, 2], [0, 3]]
    #[arg(long, conflicts_with = "size", value_parser = |text: &str| serde_json::from_str::<Vec<Vec<usize>>>(text))]
    counts: Option<::std::vec::Vec<Vec<usize>>>,
    /// Give a placeholder its value
    #[arg(long, value_name = "NAME=VALUE", value_parser = binding)]
    bind: Vec<(String, usize)>,
    /// The number of ranks, for a plan that suits any [default: 4]
    #[arg(long)]
    ranks: Option<usize>,
    /// Show only this rank [default: all, or rank 0 if there are over 256]
    #[arg(long)]
    rank: Option<usize>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct New {
    /// direct, pairwise, bruck or two-level
    algorithm: Algorithm,
    /// The number of ranks [default: any]
    #[arg(long)]
    ranks: Option<usize>,
    /// For two-level: the consecutive ranks on each node [default: as the job is placed]
    #[arg(long)]
    ranks_per_node: Option<usize>,
    /// Only name the algorithm instead of writing out its ops, as is always done for over 256 ranks, or
    /// when the ranks or nodes are left open
    #[arg(long)]
    short: bool,
    /// Write this new file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn binding(text: &str) -> Result<(String, usize), String> {
    let (name, value) = text.split_once('=').ok_or("it must be NAME=VALUE")?;
    Ok((name.into(), value.parse().map_err(|_| "the value must be a whole number")?))
}

impl Command {
    pub fn main(&self) -> Result<()> {
        match self {
            Self::Check { file, json } => check(file, *json),
            Self::Show(show) => show.main(),
            Self::New(new) => new.main(),
        }
    }
}

fn title(plan: &Plan) -> String {
    let ranks = plan.ranks().map_or("any number of".into(), |ranks| ranks.to_string());
    let mut title = format!("\"{}\": {} on {ranks} ranks", plan.name(), plan.collective());
    match plan.message_sizes().into_inner() {
        (0, u64::MAX) => {}
        (least, u64::MAX) => title += &format!(", for at least {least} bytes"),
        (least, most) => title += &format!(", for {least} to {most} bytes"),
    }
    if !plan.unbound().is_empty() {
        title += &format!(", with the placeholders {}", plan.unbound().join(", "));
    }
    title
}

/// About a million elements, in chunks of one size.
fn default_size(plan: &Plan) -> usize {
    (1usize << 20).next_multiple_of(plan.input_chunks().unwrap_or(1))
}

fn shown(plan: &Plan) -> std::ops::Range<usize> {
    0..plan.ranks().filter(|&ranks| ranks <= MOST_WRITTEN).unwrap_or(1)
}

/// Each pair once.
fn pairs_of(summaries: &[PlanSummary]) -> Vec<&PlanPair> {
    let own = summaries.iter().flat_map(|summary| summary.pairs.iter().map(move |pair| (summary.rank, pair)));
    own.filter(|(rank, pair)| summaries.len() == 1 || pair.source == *rank).map(|(_, pair)| pair).collect()
}

fn check(file: &Path, as_json: bool) -> Result<()> {
    let plan = Plan::load(file)?;
    // Only these leave open what goes where.
    let is_open =
        matches!(plan.collective(), Collective::Broadcast | Collective::SendRecv | Collective::Other);
    let (ranks, size) = if is_open { (shown(&plan), default_size(&plan)) } else { (0..0, 0) };
    let summaries = ranks.map(|rank| plan.inspect(rank, size)).collect::<Result<Vec<_>>>()?;
    if as_json {
        let (name, collective) = (plan.name(), plan.collective().to_string());
        let flow = is_open.then(|| json!({"size": size, "pairs": pairs_of(&summaries)}));
        say(
            json!({"status": "OK", "name": name, "collective": collective, "ranks": plan.ranks(), "flow": flow}),
        );
        return Ok(());
    }
    say(format_args!("OK {}", title(&plan)));
    if is_open {
        let whose = if plan.ranks() > Some(MOST_WRITTEN) { " of rank 0" } else { "" };
        say(format_args!("data flow{whose}, for inputs of {size} elements:"));
    }
    for PlanPair { source, destination, send_size, send_offset, recv_offset, times, .. } in
        pairs_of(&summaries)
    {
        let [from, to] = [send_offset, recv_offset].map(|start| *start..start + send_size);
        let times = if *times > 1 { format!(", {times} times") } else { String::new() };
        say(format_args!("  rank {source} input {from:?} -> rank {destination} output {to:?}{times}"));
    }
    Ok(())
}

impl Show {
    fn main(&self) -> Result<()> {
        let plan = Plan::load(&self.file)?.bind(self.bind.iter().cloned())?;
        let plan =
            plan.for_ranks(self.ranks.or(plan.ranks()).or(self.counts.as_ref().map(Vec::len)).unwrap_or(4))?;
        if let Some(name) = plan.unbound().first() {
            let message = format!(
                "the placeholder ${{{name}}} is not bound; give --bind NAME=VALUE for each of {}",
                plan.unbound().join(", ")
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let size = self.size.unwrap_or_else(|| default_size(&plan));
        let inspect = |rank| {
            self.counts
                .as_ref()
                .map_or_else(|| plan.inspect(rank, size), |counts| plan.inspect_counts(rank, counts))
        };
        let ranks = self.rank.map_or_else(|| shown(&plan).collect(), |rank| vec![rank]);
        let summaries = ranks.into_iter().map(inspect).collect::<Result<Vec<_>>>()?;
        let PlanSummary { is_variable, phases, .. } = summaries[0];
        if self.json {
            let (name, collective) = (plan.name(), plan.collective().to_string());
            say(
                json!({"name": name, "collective": collective, "ranks": plan.ranks(), "summaries": summaries}),
            );
            return Ok(());
        }
        say(title(&plan));
        say(format_args!(
            "phases: {phases}\nvariable sizes: {}\nsizes and offsets count elements\n",
            if is_variable { "yes" } else { "no" }
        ));
        let row = |cells: [&dyn std::fmt::Display; 6]| say(cells.map(|cell| format!("{cell:>14}")).concat());
        row([&"rank", &"total send", &"total recv", &"chunks", &"largest chunk", &"scratch"]);
        for PlanSummary { rank, total_send, total_recv, chunks, largest_chunk, scratch, .. } in &summaries {
            row([rank, total_send, total_recv, chunks, largest_chunk, scratch]);
        }
        say("");
        row([&"source", &"destination", &"send size", &"send offset", &"recv size", &"recv offset"]);
        for PlanPair { source, destination, send_size, send_offset, recv_size, recv_offset, .. } in
            pairs_of(&summaries)
        {
            row([source, destination, send_size, send_offset, recv_size, recv_offset]);
        }
        Ok(())
    }
}

impl New {
    fn main(&self) -> Result<()> {
        let algorithm = self
            .ranks_per_node
            .map_or(Ok(self.algorithm), |count| self.algorithm.with_ranks_per_node(count))?;
        let text = match self.ranks {
            Some(ranks) if !self.short && ranks <= MOST_WRITTEN && algorithm != Algorithm::TwoLevel(None) => {
                PlanBuilder::from_algorithm(algorithm, ranks)?.to_json()?
            }
            _ => {
                let numbers = [("ranks", self.ranks), ("ranks_per_node", self.ranks_per_node)];
                let numbers: String = numbers
                    .iter()
                    .filter_map(|(key, count)| count.map(|count| format!(",\n  \"{key}\": {count}")))
                    .collect();
                let text = format!(
                    "{{\n  \"name\": \"{algorithm}\",\n  \"collective\": \"alltoallv\",\n  \"algorithm\": \"{algorithm}\"{numbers}\n}}\n"
                );
                Plan::from_json(&text).map(|_| text)?
            }
        };
        let Some(path) = &self.output else {
            let written = std::io::stdout().write_all(text.as_bytes());
            return written
                .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot write the plan: {cause}")));
        };
        let failed = |kind, cause| Error::new(kind, format!("cannot write {}: {cause}", path.display()));
        let mut file = std::fs::File::create_new(path).map_err(|cause| failed(ErrorKind::Invalid, cause))?;
        file.write_all(text.as_bytes()).map_err(|cause| {
            let _ = std::fs::remove_file(path);
            failed(ErrorKind::Io, cause)
        })
    }
}
