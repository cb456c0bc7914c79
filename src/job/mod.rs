//! Jobs: from TOML to steps to a report and an HDF5 file.

mod add;
mod alltoallv;
mod arithmetic;
mod array;
mod checkpoint;
mod collective;
mod earlier;
mod footprint;
mod gemm;
mod plan;
mod report;
mod run;
mod schedule;
mod settings;
mod source;
mod step;
mod tree;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use report::StepReport;
pub use run::Run;
pub use schedule::{Forecast, StepForecast};
pub use settings::Overrides;
use source::Origin;
use step::Step;
use tree::{Node, Place};

use crate::comm::Options;
use crate::error::{Error, Result};
use crate::io::{Attribute, Compression, Destination};

/// A kind of step.
#[derive(Clone, Copy)]
struct StepKind {
    /// The value of `op` that selects it.
    op: &'static str,
    keys: &'static [&'static str],
    parse: fn(&Node) -> Result<Box<dyn Step>>,
}

const OUTPUT_KEYS: &[&str] = &["file", "compression"];

const OPS: [StepKind; 4] = [
    StepKind { op: "gemm", keys: gemm::KEYS, parse: gemm::parse },
    StepKind { op: "add", keys: add::KEYS, parse: add::parse },
    StepKind { op: "collective", keys: collective::KEYS, parse: collective::parse },
    StepKind { op: "alltoallv", keys: alltoallv::KEYS, parse: alltoallv::parse },
];

/// A job file that has been read. `docs/jobs.md` describes the format.
///
/// ```no_run
/// use rankweave::{Comm, Job, Overrides};
///
/// let job = Job::load("job.toml", &Overrides::default())?;
/// let comm = Comm::init(job.options())?;
/// for report in job.run(&comm)? {
///     println!("{} took {} s", report.result, report.compute_seconds);
/// }
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Debug)]
pub struct Job {
    path: PathBuf,
    text: String,
    /// The text of its profile.
    profile: Option<String>,
    overrides: Overrides,
    options: Options,
    output: PathBuf,
    compression: Compression,
    steps: Vec<Entry>,
}

#[derive(Debug)]
struct Entry {
    op: &'static str,
    place: Place,
    /// The step's keys and values in a canonical form, without those that only tune how it runs.
    fingerprint: String,
    /// Whether its results go to the output.
    is_saved: bool,
    step: Box<dyn Step>,
}

impl Job {
    /// Reads a job and checks its keys. It needs no MPI, and opens no data file or plan.
    pub fn load(path: impl AsRef<Path>, overrides: &Overrides) -> Result<Self> {
        let (path, text) = (path.as_ref(), tree::read(path.as_ref())?);
        let mut root = Node::parse(&text, path)?;
        overrides.apply(&mut root)?;
        check_placement(&root)?;
        let table = root.table(&["runtime", "output", "step"])?;
        let profile = overrides.read_profile()?;
        let options = overrides.options_with(profile.as_deref(), table.get("runtime"))?;
        let output = table.read("output", |node| node.table(OUTPUT_KEYS))?;
        let named = output.and_then(|table| table.get("file")).map(Node::path).transpose()?;
        let compressions = [("none", Compression::None), ("gzip", Compression::Gzip)];
        let compression =
            output.and_then(|table| table.get("compression")).map(|node| node.choice(&compressions));
        let compression = compression.transpose()?.unwrap_or(Compression::None);
        let steps = table.read("step", |node| node.items("written as [[step]]"))?.unwrap_or_default();
        let steps = steps.iter().map(Entry::parse).collect::<Result<Vec<_>>>()?;
        if steps.is_empty() {
            return Err(root.place.error("the job has no [[step]]"));
        }
        check_names(&steps)?;
        let unnamed = || {
            root.place
                .error("the job names no output: add [output] with file = \"result.h5\", or give --output")
        };
        let output = overrides.output.clone().or(named).ok_or_else(unnamed)?;
        Ok(Self {
            path: path.into(),
            text,
            profile,
            overrides: overrides.clone(),
            options,
            output,
            compression,
            steps,
        })
    }

    /// What the job, its profile and its overrides ask of the communicator.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The attributes by which an output says what made it.
    fn origin(&self) -> Vec<(&'static str, Attribute)> {
        let settings = Some(self.overrides.settings.clone()).filter(|settings| !settings.is_empty());
        let mut all = vec![("job", Attribute::Text(self.text.clone()))];
        all.extend(settings.map(|settings| ("settings", Attribute::Texts(settings))));
        all.extend(self.profile.clone().map(|text| ("profile", Attribute::Text(text))));
        all
    }

    /// How many of the first `finished` steps need not run again. A step must if a later one needs its unsaved result.
    fn resumable(&self, finished: usize) -> usize {
        let (mut first, mut needed) = (finished, BTreeSet::new());
        // The results that the steps from `first` on read. Those of the steps just passed count once `first` moves.
        let mut passed = Vec::new();
        for (index, Entry { step, is_saved, .. }) in self.steps.iter().enumerate().rev() {
            if !is_saved && step.results().iter().any(|name| needed.contains(name)) {
                first = first.min(index);
            }
            passed.extend(step.sources().into_iter().filter_map(|source| match source.data() {
                Origin::Result { name, .. } => Some(name),
                _ => None,
            }));
            if index >= first {
                needed.extend(passed.drain(..));
            }
        }
        if self.steps[..first].iter().any(|entry| entry.is_saved) { first } else { 0 }
    }

    /// Names the step, and its line unless the failure has a line of its own.
    fn blame(&self, index: usize, failure: Error) -> Error {
        let Entry { op, place, step, .. } = &self.steps[index];
        let mut places =
            step.sources().into_iter().map(|source| &source.place).chain(step.plan().map(|plan| &plan.place));
        let has_place = places.any(|place| failure.to_string().starts_with(&place.to_string()));
        let failure = if has_place { failure } else { failure.within(place) };
        failure.within(format_args!("step {} ({op})", index + 1))
    }

    /// Where the results go.
    pub fn output(&self) -> &Path {
        &self.output
    }

    /// Every file that the steps read, in their order.
    fn data_files(&self) -> Vec<PathBuf> {
        let (mut seen, mut files) = (BTreeSet::new(), Vec::new());
        for Entry { step, .. } in &self.steps {
            for source in step.sources() {
                if let Origin::File { path, dataset, .. } = source.data()
                    && seen.insert((path, dataset))
                {
                    files.extend(crate::io::files_behind(path, dataset));
                }
            }
            files.extend(step.plan().map(|plan| plan.path.clone()));
        }
        let mut seen = BTreeSet::new();
        files.retain(|file| seen.insert(file.clone()));
        files
    }

    fn destination(&self) -> Result<Destination> {
        let inputs =
            self.data_files().into_iter().chain([self.path.clone()]).chain(self.overrides.profile.clone());
        Destination::new(&self.output, inputs.collect(), Some(self.overrides.force))
    }
}

impl Entry {
    fn parse(node: &Node) -> Result<Self> {
        let Some(op) = node.get("op") else {
            // The unknown keys are reported first, since one of them may be a misspelt `op`.
            let mut keys = OPS.map(|kind| kind.keys).concat();
            let mut seen = BTreeSet::new();
            keys.retain(|key| seen.insert(*key));
            node.table(&keys)?;
            return Err(node.place.error("the step needs the key `op`"));
        };
        let StepKind { op, parse, .. } = op.choice(&OPS.map(|kind| (kind.op, kind)))?;
        const MANNER: &[&str] = &["grid", "block", "transfer", "stationary", "panel", "look_ahead", "verify"];
        let (step, is_saved) = (parse(node)?, node.get("save").map_or(Ok(true), Node::truth)?);
        Ok(Self { op, place: node.place.clone(), step, is_saved, fingerprint: node.fingerprint(MANNER) })
    }
}

/// Refuses a key at the top of a job that belongs in one of its tables.
fn check_placement(root: &Node) -> Result<()> {
    let tables = [("runtime", settings::KEYS), ("output", OUTPUT_KEYS)];
    for node in root.entries("a table")? {
        let mut tables = tables.into_iter().chain(OPS.map(|kind| ("step.1", kind.keys)));
        if let (key, Some((table, _))) = (node.key(), tables.find(|(_, keys)| keys.contains(&node.key()))) {
            return Err(node.place.error(format_args!("unknown key `{key}`; did you mean `{table}.{key}`?")));
        }
    }
    Ok(())
}

/// Refuses a result that has the name of another, or of a group that holds another.
fn check_names(steps: &[Entry]) -> Result<()> {
    let mut names = crate::io::Names::default();
    for Entry { place, step, .. } in steps {
        for name in step.results() {
            names.insert(&name).map_err(|other| {
                place.error(format_args!("the result {name} clashes with the earlier result {other}"))
            })?;
        }
    }
    Ok(())
}
