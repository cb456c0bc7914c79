//! Starts the ranks, and ends them with one message and one exit status.

use std::fmt::Display;
use std::io::Write;
use std::sync::OnceLock;
use std::time::Duration;

use rankweave::{Backend, Comm, Error, ErrorKind, Options, Result, Runtime};

pub const DONE: u8 = 0;
pub const FAILED: u8 = 1;
pub const BAD_INPUT: u8 = 2;
pub const UNVERIFIED: u8 = 3;

static RANK: OnceLock<usize> = OnceLock::new();
/// Why the report could not be printed.
static UNPRINTED: OnceLock<std::io::Error> = OnceLock::new();

pub fn install_logger() {
    let filter = env_logger::Env::new().filter_or("RANKWEAVE_LOG", "warn");
    env_logger::Builder::from_env(filter)
        .format(|line, record| {
            let rank = RANK.get().map_or("?".into(), usize::to_string);
            writeln!(line, "[rank {rank}] {} {}", record.level(), record.args())
        })
        .init();
}

/// Prints a line of the report on rank 0. A failure to do so must not cost the job its result, so it is kept for
/// [`with_report`]. A reader that has closed its pipe wants no more, and that is no failure.
pub fn say(line: impl Display) {
    if RANK.get().is_none_or(|&rank| rank == 0)
        && let Err(cause) = writeln!(std::io::stdout(), "{line}")
        && cause.kind() != std::io::ErrorKind::BrokenPipe
    {
        UNPRINTED.get_or_init(|| cause);
    }
}

/// The exit status of a command whose work ended with `status`. It reports a failure to print.
pub fn with_report(status: u8) -> u8 {
    let Some(cause) = UNPRINTED.get().filter(|_| status == DONE) else { return status };
    complain(format_args!("the work is done, but its report cannot be written to standard output: {cause}"));
    FAILED
}

/// Prints in one write, so that the lines of several ranks cannot mingle.
pub fn complain(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("rankweave: {message}\n").as_bytes());
}

/// This process's rank, as its launcher gives it.
fn launched_as() -> Option<usize> {
    let within_step = std::env::var_os("SLURM_STEP_NUM_TASKS").map(|_| "SLURM_PROCID");
    ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"]
        .into_iter()
        .chain(within_step)
        .find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// Does work that needs no MPI. Under a launcher, rank 0 does it for all.
pub fn once(work: impl FnOnce() -> u8) -> u8 {
    match launched_as().map(|_| Runtime::start(&Options::default().backend(Backend::Cpu))) {
        Some(Err(_)) if launched_as() != Some(0) => DONE,
        Some(Ok(runtime)) if runtime.rank() != 0 => DONE,
        _running => work(),
    }
}

/// The exit status of work that one process does alone. It reports a failure.
pub fn conclude(outcome: Result<()>) -> u8 {
    outcome.inspect_err(|error| complain(error)).map_or_else(|error| Failure::from(error).status, |()| DONE)
}

/// What a command has to work with once its ranks have started.
pub struct Ranks {
    pub runtime: Runtime,
    pub comm: Comm,
}

/// A failure, and the exit status that it earns.
pub struct Failure {
    pub error: Error,
    pub status: u8,
}

impl Failure {
    /// Before any work has been done, what is missing or does not fit is the request's fault.
    pub fn at_start(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Unavailable | ErrorKind::OutOfMemory => Self { error, status: BAD_INPUT },
            _ => error.into(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => BAD_INPUT,
            ErrorKind::Verification => UNVERIFIED,
            _ => FAILED,
        };
        Self { error, status }
    }
}

/// Runs `work` on all ranks, given what each has made of its arguments. One rank reports a
/// failure on standard error, and passes it to `conclude`.
pub fn launch<T>(
    request: Result<(Options, T)>,
    work: impl FnOnce(&Ranks, T) -> Result<(), Failure>,
    conclude: impl FnOnce(&Failure) -> Option<String>,
) -> u8 {
    let modest = Options::default().backend(Backend::Cpu);
    let runtime = match Runtime::start(request.as_ref().map_or(&modest, |(options, _)| options)) {
        Ok(runtime) => runtime,
        Err(failure) => {
            // The ranks could not meet. The first speaks for all, before the launcher can end it for another's exit.
            if launched_as().is_some_and(|rank| rank > 0) && failure.kind() == ErrorKind::Invalid {
                std::thread::sleep(Duration::from_secs(1));
            } else {
                complain(&failure);
            }
            return Failure::from(failure).status;
        }
    };
    let rank = *RANK.get_or_init(|| runtime.rank());
    let ending = std::sync::Arc::new(runtime.clone());
    let alive = std::sync::Arc::downgrade(&ending);
    std::panic::set_hook(Box::new(move |panic| {
        complain(format_args!("rank {rank}: internal error: {}", panic.to_string().replace('\n', " ")));
        // Another thread may be within MPI, and the launcher ends the other ranks either way.
        match alive.upgrade().filter(|_| std::thread::current().name() == Some("main")) {
            Some(runtime) => runtime.abort(FAILED.into()),
            None => std::process::exit(FAILED.into()),
        }
    }));
    // It outlives the failure's report, since dropping it waits for the other ranks.
    let mut ranks = None;
    let started =
        runtime.agree(request).and_then(|(options, request)| Ok((runtime.world(&options)?, request)));
    let outcome = started
        .map_err(Failure::at_start)
        .and_then(|(comm, request)| work(ranks.insert(Ranks { runtime: runtime.clone(), comm }), request));
    let Err(failure) = outcome else { return DONE };
    let is_agreed = failure.error.is_agreed();
    if !is_agreed {
        // Others may have the same news. The lowest rank that can still speak ends the job first.
        // A launcher wakes a stopped rank up to a second before it ends it, and that one is to stay silent too.
        let may_be_woken = matches!(failure.error.kind(), ErrorKind::Timeout | ErrorKind::Poisoned);
        std::thread::sleep(
            Duration::from_millis(1500) * (2 * (2 * rank + 1).ilog2()).max(may_be_woken.into()),
        );
    }
    if rank == 0 || !is_agreed {
        complain(&failure.error);
        if let Some(line) = conclude(&failure) {
            let _ = writeln!(std::io::stdout(), "{line}");
        }
    }
    if is_agreed { failure.status } else { runtime.abort(failure.status.into()) }
}
