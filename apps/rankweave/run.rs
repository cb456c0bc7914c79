//! `rankweave run`.

use std::cell::RefCell;
use std::io::Read;
use std::path::{Path, PathBuf};

use rankweave::{Backend, Error, ErrorKind, Job, Overrides, Result};
use serde_json::json;

use crate::launch::{BAD_INPUT, Failure, Ranks, launch, say};
use crate::progress::Progress;
use crate::{Common, info};

#[derive(clap::Args)]
pub struct Arguments {
    /// The job file
    #[arg(value_name = "JOB.toml")]
    job: PathBuf,
    #[command(flatten)]
    common: Common,
    /// Write the results here instead of where the job says
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Let the output replace an input, or a file that Rankweave did not write
    #[arg(long)]
    force: bool,
    /// Print each step's schedule, traffic and memory, and compute nothing
    #[arg(long)]
    dry_run: bool,
    /// Make the dry run for this many ranks, however many are started
    #[arg(long, requires = "dry_run")]
    ranks: Option<usize>,
    /// Write a timeline for https://ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

/// Refuses a trace that cannot be written, or would replace something else than an earlier trace.
fn check_trace(path: &Path, job: &Job, force: bool) -> Result<()> {
    let refused = |why: &str| {
        Err(Error::new(ErrorKind::Invalid, format!("cannot write the trace {}: {why}", path.display())))
    };
    let place = |path: &Path| {
        Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    let mut start = [0; 18];
    match std::fs::metadata(path) {
        _ if place(path).is_none() => refused("its folder does not exist"),
        _ if place(path) == place(job.output()) => refused("that is the job's output"),
        Ok(existing) if !existing.is_file() => refused("it exists and is not a file"),
        Ok(existing) if !force && existing.len() > 0 => {
            match std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)) {
                Ok(()) if start == *b"{\"rankweave_trace\"" => Ok(()),
                _ => refused("it exists and is not a trace; name another, or give --force"),
            }
        }
        _ => Ok(()),
    }
}

pub fn main(arguments: &Arguments) -> u8 {
    let overrides = arguments.output.iter().fold(arguments.common.overrides(), Overrides::output);
    let job = Job::load(&arguments.job, &overrides.force(arguments.force));
    let (as_json, steps) = (arguments.common.json, RefCell::new(None));
    let work = |Ranks { comm, .. }: &Ranks, job: Job| {
        if arguments.dry_run {
            let forecast = job.forecast(comm, arguments.ranks).map_err(Failure::at_start)?;
            say(if as_json { json!(forecast).to_string() } else { forecast.to_string() });
            return Ok(());
        }
        if let Some(path) = &arguments.trace {
            comm.agree(if comm.rank() == 0 { check_trace(path, &job, arguments.force) } else { Ok(()) })?;
            comm.start_trace()?;
        }
        let (mut run, progress) = (job.start(comm).map_err(Failure::at_start)?, Progress::new(comm));
        let mut steps = steps.borrow_mut();
        let steps = steps.insert(Vec::new());
        if !as_json {
            say(info::summary(comm));
        }
        while let Some(report) = run.step()? {
            progress.end_step();
            if !as_json {
                say(&report);
            }
            steps.push(report);
        }
        let output = run.finish()?;
        arguments.trace.iter().try_for_each(|path| comm.write_trace(path))?;
        say(match as_json {
            true => json!({"status": "SUCCESS", "ranks": comm.size(), "output": output, "steps": steps})
                .to_string(),
            false => format!("output: {}\nSUCCESS", output.display()),
        });
        Ok(())
    };
    // A job that is refused has no report to end. The message about bad input stands only once.
    let conclude = |Failure { error, status }: &Failure| match (as_json, steps.take()) {
        (true, steps) => {
            let steps = steps.unwrap_or_default();
            Some(
                json!({"status": "FAILURE", "exit": status, "error": error.to_string(), "steps": steps})
                    .to_string(),
            )
        }
        (false, steps) if *status == BAD_INPUT => steps.map(|_| "FAILURE: bad input".into()),
        (false, steps) => steps.map(|_| format!("FAILURE: {error}")),
    };
    // A forecast for other ranks is often made where their devices are not.
    let options = |job: &Job| match arguments.ranks {
        Some(_) => job.options().clone().backend(Backend::Auto).transport(rankweave::Transport::Auto),
        None => job.options().clone(),
    };
    launch(job.map(|job| (options(&job), job)), work, conclude)
}
