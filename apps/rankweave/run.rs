//! `rankweave run`.

use std::cell::RefCell;
use std::path::PathBuf;

use rankweave::{Backend, Job, Overrides};
use serde_json::json;

use crate::launch::{BAD_INPUT, Failure, Ranks, launch, say};
use crate::progress::Progress;
use crate::{Common, info, trace};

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
    /// Go on after the steps that an earlier run has finished, if there are any
    #[arg(long)]
    resume: bool,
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

pub fn main(arguments: &Arguments) -> u8 {
    let overrides = arguments.output.iter().fold(arguments.common.overrides(), Overrides::output);
    let job = Job::load(&arguments.job, &overrides.force(arguments.force).resume(arguments.resume));
    let (as_json, steps) = (arguments.common.json, RefCell::new(None));
    let work = |Ranks { comm, .. }: &Ranks, job: Job| {
        if arguments.dry_run {
            let forecast = job.forecast(comm, arguments.ranks).map_err(Failure::at_start)?;
            say(if as_json { json!(forecast).to_string() } else { forecast.to_string() });
            return Ok(());
        }
        if let Some(path) = &arguments.trace {
            trace::check(comm, path, Some(job.output()), arguments.force)?;
            comm.start_trace()?;
        }
        let mut run = job.start(comm).map_err(Failure::at_start)?;
        let resumed = run.resumed_steps();
        let progress = Progress::new(comm, resumed + 1);
        let mut steps = steps.borrow_mut();
        let steps = steps.insert(Vec::new());
        if !as_json {
            say(info::summary(comm));
            if resumed > 0 {
                say(format_args!("resumed after step {resumed}"));
            }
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
            true => json!({"status": "SUCCESS", "ranks": comm.size(), "output": output, "resumed": resumed, "steps": steps})
                .to_string(),
            false => format!("output: {}\nSUCCESS", output.display().to_string().replace(char::is_control, "?")),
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
