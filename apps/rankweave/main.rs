//! The `rankweave` command. The Python module compiles it too, and so names again what it finds through `crate`.

mod bench;
pub(crate) mod info;
mod init;
pub(crate) mod launch;
mod plan;
pub(crate) mod progress;
mod run;
pub(crate) mod trace;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use rankweave::Overrides;

/// Distributed GEMM and all_to_allv over MPI, on GPUs or CPUs.
///
/// Start it with mpirun or srun, or alone as one rank. Exit status: 0 done, 1 failed while running,
/// 2 bad input, 3 a result failed verification. RANKWEAVE_LOG=info shows progress.
#[derive(Parser)]
#[command(name = "rankweave", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job
    Run(run::Arguments),
    /// Write a commented job that runs as it is
    Init {
        /// The folder for job.toml
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Show the ranks, devices, libraries and routes
    Info(Common),
    /// Check, show or write an execution plan
    #[command(subcommand)]
    Plan(plan::Command),
    /// Time an operation beside its baselines
    #[command(subcommand)]
    Bench(bench::Benchmark),
}

/// The options of every command that starts ranks.
#[derive(Args)]
pub(crate) struct Common {
    /// Replace a value, as in runtime.backend=cpu or step.1.alpha=2
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Take defaults from the runtime table of this file
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl Common {
    fn overrides(&self) -> Overrides {
        let set = self.settings.iter().fold(Overrides::default(), Overrides::set);
        self.profile.iter().fold(set, Overrides::profile)
    }
}

fn main() -> ExitCode {
    execute(std::env::args_os().collect()).into()
}

/// Returns the exit status. The first argument is the command's name.
pub(crate) fn execute(arguments: Vec<OsString>) -> u8 {
    launch::install_logger();
    let dispatch = || match Cli::try_parse_from(arguments).map(|cli| cli.command) {
        Ok(Command::Run(arguments)) => run::main(&arguments),
        Ok(Command::Init { dir }) => launch::once(|| init::main(&dir)),
        Ok(Command::Info(common)) => info::main(&common),
        Ok(Command::Plan(command)) => launch::once(|| launch::conclude(command.main())),
        Ok(Command::Bench(benchmark)) => benchmark.main(),
        Err(usage) => launch::once(|| {
            // There is nowhere left to report a failure to print.
            let _ = usage.print();
            if usage.use_stderr() { launch::BAD_INPUT } else { launch::DONE }
        }),
    };
    std::panic::catch_unwind(dispatch).map_or(launch::FAILED, launch::with_report)
}
