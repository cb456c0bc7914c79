//! Shows how far a long step has come: as a bar on a terminal, and as a line now and then in a log.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rankweave::Comm;

const TICKS: u64 = 1000;
/// A shorter step gets no bar.
const BAR_AFTER: Duration = Duration::from_secs(1);

/// On rank 0. Dropping it clears the bar.
pub struct Progress {
    bar: ProgressBar,
    step: Arc<AtomicUsize>,
}

impl Progress {
    pub fn new(comm: &Comm, first_step: usize) -> Self {
        let seconds = std::env::var("RANKWEAVE_PROGRESS").ok().and_then(|seconds| seconds.parse().ok());
        let interval = seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .unwrap_or(Duration::from_secs(10));
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let progress =
            Self { bar: ProgressBar::hidden().with_style(style), step: Arc::new(first_step.into()) };
        let (bar, step, is_terminal) =
            (progress.bar.clone(), progress.step.clone(), std::io::stderr().is_terminal());
        let (mut seen, mut began, mut lines) = (0, Instant::now(), 0);
        bar.set_length(TICKS);
        let listener = move |doing: &str, fraction: f64| {
            let step = step.load(Relaxed);
            if std::mem::replace(&mut seen, step) != step {
                (began, lines) = (Instant::now(), 0);
            }
            if is_terminal && began.elapsed() >= BAR_AFTER.min(interval) {
                if bar.is_hidden() {
                    bar.reset();
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                }
                bar.set_message(format!("step {step}: {doing}"));
                bar.set_position((fraction * TICKS as f64) as u64);
            // The lines get rarer, so that a step of hours does not fill the log.
            } else if !is_terminal
                && began.elapsed() >= interval.saturating_mul((lines + 1) * (lines + 2) / 2)
                && lines < 10_000
            {
                lines += 1;
                eprintln!(
                    "[rank 0] step {step}: {doing}, {:.0}% after {:.0} s",
                    100.0 * fraction,
                    began.elapsed().as_secs_f64()
                );
            }
        };
        if comm.rank() == 0 {
            comm.on_progress(listener);
        }
        progress
    }

    /// Clears the bar, so that a step's report can be printed.
    pub fn end_step(&self) {
        self.bar.finish_and_clear();
        self.bar.set_draw_target(ProgressDrawTarget::hidden());
        self.step.fetch_add(1, Relaxed);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.end_step();
    }
}
