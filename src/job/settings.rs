//! The `[runtime]` table of a job or a profile.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::tree::{self, Node, Value};
use crate::comm::Options;
use crate::device::{Backend, Devices};
use crate::error::Result;
use crate::transport::Transport;

pub(super) const KEYS: &[&str] = &[
    "backend",
    "transport",
    "between_nodes",
    "mpi_gpu_aware",
    "timeout",
    "devices",
    "device_memory",
    "ipc_export_limit",
    "threads",
    #[cfg(feature = "testing")]
    "cut_at",
    #[cfg(feature = "testing")]
    "pretend_nodes",
];

const BACKENDS: &[(&str, Backend)] = &[
    ("auto", Backend::Auto),
    ("cpu", Backend::Cpu),
    ("cuda", Backend::Cuda),
    ("hip", Backend::Hip),
    #[cfg(feature = "testing")]
    ("strict", Backend::Strict),
];

const TRANSPORTS: &[(&str, Transport)] =
    &[("auto", Transport::Auto), ("mpi", Transport::Mpi), ("nccl", Transport::Nccl), ("ipc", Transport::Ipc)];

const BETWEEN_NODES: &[(&str, Transport)] =
    &[("auto", Transport::Auto), ("mpi", Transport::Mpi), ("nccl", Transport::Nccl)];

const A_SIZE: &str = "a size such as \"8GiB\" or \"500 MB\"";

/// What the command line adds to a job file.
///
/// ```
/// let overrides = rankweave::Overrides::default().set("runtime.backend=cpu").output("other.h5");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub(super) settings: Vec<String>,
    pub(super) profile: Option<PathBuf>,
    pub(super) output: Option<PathBuf>,
    pub(super) force: bool,
    pub(super) resume: bool,
}

impl Overrides {
    /// Replaces one value of the job, as `KEY=VALUE`: `runtime.backend=cpu`, `step.1.alpha=2`.
    #[must_use]
    pub fn set(mut self, setting: impl Into<String>) -> Self {
        self.settings.push(setting.into());
        self
    }

    /// A file whose `[runtime]` table gives what the job leaves open.
    #[must_use]
    pub fn profile(self, path: impl Into<PathBuf>) -> Self {
        Self { profile: Some(path.into()), ..self }
    }

    /// The output file, in place of the job's.
    #[must_use]
    pub fn output(self, path: impl Into<PathBuf>) -> Self {
        Self { output: Some(path.into()), ..self }
    }

    /// Whether the output may replace an input, or a file that Rankweave did not write.
    #[must_use]
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Whether to go on after the steps that an earlier run has finished, if it has left any. That is refused if the
    /// steps or their files have changed.
    #[must_use]
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// The options that the profile and the settings give without a job.
    pub fn options(&self) -> Result<Options> {
        let mut root = Node::parse("", Path::new(""))?;
        self.apply(&mut root)?;
        self.options_with(self.read_profile()?.as_deref(), root.table(&["runtime"])?.get("runtime"))
    }

    pub(super) fn apply(&self, root: &mut Node) -> Result<()> {
        self.settings.iter().try_for_each(|setting| root.set(setting))
    }

    pub(super) fn read_profile(&self) -> Result<Option<String>> {
        self.profile.as_deref().map(tree::read).transpose()
    }

    /// The defaults, then the profile, whose text is `profile`, then `runtime`.
    pub(super) fn options_with(&self, profile: Option<&str>, runtime: Option<&Node>) -> Result<Options> {
        let profile =
            profile.zip(self.profile.as_ref()).map(|(text, path)| Node::parse(text, path)).transpose()?;
        let profile = profile.as_ref().map(|root| root.table(&["runtime"])).transpose()?;
        profile
            .and_then(|root| root.get("runtime"))
            .into_iter()
            .chain(runtime)
            .try_fold(Options::default(), amend)
    }
}

impl std::str::FromStr for Options {
    type Err = crate::error::Error;

    /// The keys of a job's `[runtime]` table, with `;` or new lines between them: `"backend=cpu; timeout=30s"`.
    fn from_str(text: &str) -> Result<Self> {
        let entries = text.split([';', '\n']).map(str::trim).filter(|entry| !entry.is_empty());
        entries.fold(Overrides::default(), |all, entry| all.set(format!("runtime.{entry}"))).options()
    }
}

fn amend(mut options: Options, runtime: &Node) -> Result<Options> {
    let table = runtime.table(KEYS)?;
    macro_rules! take {
        ($key:ident, $read:expr) => {
            if let Some(value) = table.read(stringify!($key), $read)? {
                options = options.$key(value);
            }
        };
    }
    take!(backend, |node| node.choice(BACKENDS));
    take!(transport, |node| node.choice(TRANSPORTS));
    take!(between_nodes, |node| node.choice(BETWEEN_NODES));
    take!(mpi_gpu_aware, flag_or_auto);
    take!(timeout, duration);
    take!(devices, ordinals);
    take!(device_memory, size);
    take!(ipc_export_limit, size_or_zero);
    take!(threads, |node| node
        .count(1)
        .ok()
        .filter(|&count| count <= 4096)
        .ok_or_else(|| node.expected("from 1 to 4096")));
    #[cfg(feature = "testing")]
    take!(cut_at, size);
    #[cfg(feature = "testing")]
    take!(pretend_nodes, |node| node.count(1));
    Ok(options)
}

fn flag_or_auto(node: &Node) -> Result<Option<bool>> {
    match node.value {
        Value::Truth(flag) => Ok(Some(flag)),
        _ => node.choice(&[("auto", None), ("true", Some(true)), ("false", Some(false))]),
    }
}

fn ordinals(node: &Node) -> Result<Vec<usize>> {
    let what = format!("a list of 1 to {} device numbers, such as [0, 1]", Devices::MOST);
    let items = node.items(&what)?;
    if (1..=Devices::MOST).contains(&items.len()) {
        items.iter().map(|item| item.count(0)).collect()
    } else {
        Err(node.expected(what))
    }
}

fn duration(node: &Node) -> Result<Duration> {
    let duration = match &node.value {
        Value::Text(text) => humantime::parse_duration(&text.to_lowercase()).ok(),
        _ => node.real().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
    };
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| node.expected("a time such as \"30s\" or \"10m\""))
}

fn size_or_zero(node: &Node) -> Result<usize> {
    let size = match &node.value {
        Value::Text(text) => text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.0 as usize),
        _ => node.count(0).ok(),
    };
    size.ok_or_else(|| node.expected(A_SIZE))
}

fn size(node: &Node) -> Result<usize> {
    size_or_zero(node).and_then(|size| if size > 0 { Ok(size) } else { Err(node.expected(A_SIZE)) })
}
