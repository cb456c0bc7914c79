//! Runs a test on several ranks: the test starts its own binary again under `mpirun`.
//!
//! `RANKWEAVE_TEST_BACKENDS` (default `cpu,strict`) and `RANKWEAVE_TEST_TRANSPORTS` (default
//! `ipc,mpi,mixed`; also `nccl` and `mixed-nccl`) choose what it runs on. `RANKWEAVE_TEST_WRAPPER` is a command to run each rank under.

use std::process::Command;

use rankweave::{Backend, Comm, Device, Options, Runtime, Transport};

const INSIDE: &str = "RANKWEAVE_TEST_INSIDE";
const FINISHED: &str = "<rank finished>";

fn listed(variable: &str, default: &str) -> Vec<String> {
    std::env::var(variable).unwrap_or(default.into()).split(',').map(String::from).collect()
}

pub fn backends() -> Vec<Backend> {
    let backend = |name: String| match &*name {
        "cpu" => Backend::Cpu,
        "strict" => Backend::Strict,
        "cuda" => Backend::Cuda,
        "hip" => Backend::Hip,
        other => panic!("unknown back end {other}"),
    };
    listed("RANKWEAVE_TEST_BACKENDS", "cpu,strict").into_iter().map(backend).collect()
}

pub fn has_gpu() -> bool {
    backends().iter().any(|backend| matches!(backend, Backend::Cuda | Backend::Hip))
}

/// So many devices: all that there are, in turn.
pub fn listed_devices(backend: Backend, count: usize) -> Vec<usize> {
    (0..Device::list(backend).unwrap().len()).cycle().take(count).collect()
}

/// `None` for NCCL on the CPU.
fn setup(backend: Backend, transport: &str) -> Option<Options> {
    let options = Options::default().backend(backend).timeout(std::time::Duration::from_secs(120));
    Some(match transport {
        "nccl" | "mixed-nccl" if backend == Backend::Cpu => return None,
        "ipc" => options.transport(Transport::Ipc),
        "mpi" => options.transport(Transport::Mpi),
        "nccl" => options.transport(Transport::Nccl),
        "mixed" => options.pretend_nodes(2),
        "mixed-nccl" => options.pretend_nodes(2).between_nodes(Transport::Nccl),
        other => panic!("unknown transport {other}"),
    })
}

/// Each back end with each transport.
pub fn setups() -> Vec<Options> {
    let transports = &listed("RANKWEAVE_TEST_TRANSPORTS", "ipc,mpi,mixed");
    let all: Vec<_> = backends()
        .into_iter()
        .flat_map(|backend| transports.iter().filter_map(move |name| setup(backend, name)))
        .collect();
    assert!(!all.is_empty(), "nothing would be tested: the cpu back end has no NCCL");
    all
}

/// NCCL on each back end that has it, or else on the strict device.
pub fn nccl_setups() -> Vec<Options> {
    let all: Vec<_> = backends().into_iter().filter_map(|backend| setup(backend, "nccl")).collect();
    if all.is_empty() { setup(Backend::Strict, "nccl").into_iter().collect() } else { all }
}

/// From `RANKWEAVE_TEST_SEED`.
pub fn first_seed() -> u64 {
    std::env::var("RANKWEAVE_TEST_SEED").map_or(0, |seed| seed.parse().unwrap())
}

pub fn launcher() -> String {
    std::env::var("RANKWEAVE_MPIRUN")
        .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/local-mpirun").into())
}

/// How a launch ended, and all that it printed.
pub struct Ending {
    pub status: Option<i32>,
    pub text: String,
}

/// For [`launch`], in a test that stops one rank and expects an error to name that one alone. Over Open MPI's shared
/// memory a stopped rank can, rarely, hold up a second one inside `MPI_Test`, and the error then rightly names both.
pub fn without_mpis_shared_memory() -> (&'static str, String) {
    ("OMPI_MCA_btl", "self,tcp".into())
}

/// In the test's own process, launches the test again. In a rank, returns `None`.
pub fn launch(ranks: usize, environment: &[(&str, String)]) -> Option<Ending> {
    if std::env::var_os(INSIDE).is_some() {
        return None;
    }
    let thread = std::thread::current();
    let test = thread.name().expect("a test's thread bears its name");
    let output = Command::new(launcher())
        .args(["-n", &ranks.to_string()])
        .args(std::env::var("RANKWEAVE_TEST_WRAPPER").unwrap_or_default().split_whitespace())
        .arg(std::env::current_exe().unwrap())
        .args([test, "--exact", "--nocapture", "--include-ignored", "--quiet"])
        .env(INSIDE, "1")
        .env("DEADLINE", std::env::var("DEADLINE").unwrap_or("300".into()))
        .envs(environment.iter().cloned())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    Some(Ending { status: output.status.code(), text })
}

/// Passes if `body`, which starts MPI itself, returns on every rank.
pub fn on_bare_ranks(ranks: usize, body: impl FnOnce()) {
    on_bare_ranks_with(ranks, &[], body);
}

pub fn on_bare_ranks_with(ranks: usize, environment: &[(&str, String)], body: impl FnOnce()) {
    match launch(ranks, environment) {
        Some(Ending { status, text }) => {
            assert!(
                status == Some(0) && text.matches(FINISHED).count() == ranks,
                "status {status:?}\n{text}"
            );
        }
        None => {
            body();
            let mut is_finalised = 0;
            // SAFETY: it is valid at any time.
            unsafe { rankweave::mpi::ffi::MPI_Finalized(&mut is_finalised) };
            assert_eq!(is_finalised, 1, "a communicator has been leaked or poisoned");
            println!("{FINISHED}");
        }
    }
}

/// Passes if `body` returns on every rank, for every setup as `adjust` changes it.
pub fn on_ranks_with(ranks: usize, adjust: impl Fn(Options) -> Options, body: impl Fn(&Comm)) {
    on_bare_ranks(ranks, || {
        let runtime = Runtime::start(&setups()[0]).unwrap();
        for options in setups().into_iter().map(&adjust) {
            if runtime.rank() == 0 {
                println!("{options:?}");
            }
            body(&runtime.world(&options).unwrap());
        }
    });
}

pub fn on_ranks(ranks: usize, body: impl Fn(&Comm)) {
    on_ranks_with(ranks, |options| options, body);
}
