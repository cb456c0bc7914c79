//! Reading or writing that a thread of its own does while the rank computes. It makes no MPI call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::comm::{Ballot, Comm};
use crate::error::{Result, error};
use crate::transport::progress;

/// An errand asks it between slabs whether to go on.
pub(crate) struct Leash(AtomicBool);

impl Leash {
    pub fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(error!(Cancelled, "the job has ended")) } else { Ok(()) }
    }
}

/// Dropping it stops the work, and waits for that.
pub(crate) struct Errand {
    /// Or why it could not start. `None` once it has been joined.
    thread: Option<std::io::Result<JoinHandle<Result<()>>>>,
    leash: Arc<Leash>,
}

impl Errand {
    /// `track` and `name` are for the timeline.
    pub fn start(
        comm: &Comm,
        track: &'static str,
        name: String,
        work: impl FnOnce(&Leash) -> Result<()> + Send + 'static,
    ) -> Self {
        let (comm, leash) = (comm.clone(), Arc::new(Leash(false.into())));
        let own = leash.clone();
        let thread = std::thread::Builder::new().name("rankweave-io".into()).spawn(move || {
            let started = Instant::now();
            work(&own).inspect(|()| comm.monitor().span(track, started, || name))
        });
        Self { thread: Some(thread), leash }
    }

    /// Waits until all ranks' errands have ended. Every rank must call it.
    pub fn finish(mut self, comm: &Comm) -> Result<()> {
        // The ranks keep in touch, so that one that is slow is not taken for one that has stopped.
        let interval = Duration::from_secs(1).min(comm.engine().setup().timeout / 4);
        let mut outcome = None;
        loop {
            let asked = Instant::now();
            let has_ended = || self.thread.iter().flatten().all(JoinHandle::is_finished);
            if progress::wait_for(|| (has_ended() || asked.elapsed() > interval).then(has_ended)) {
                outcome = outcome.or_else(|| Some(self.join()));
            }
            let ballot = Ballot { least: outcome.is_some().into(), ..Ballot::default() };
            let ballot = outcome.clone().unwrap_or(Ok(())).map(|()| ballot);
            if progress::block_on(comm.vote(comm.next_key(), "wait for a file", ballot))?.least == 1 {
                return Ok(());
            }
        }
    }

    fn join(&mut self) -> Result<()> {
        let thread = self
            .thread
            .take()
            .transpose()
            .map_err(|cause| error!(Internal, "cannot start a thread: {cause}"))?;
        thread.map_or(Ok(()), |thread| {
            thread.join().unwrap_or_else(|_| Err(error!(Internal, "a thread panicked")))
        })
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.leash.0.store(true, Ordering::Relaxed);
        // Whatever ends the job early is already on its way to the caller.
        let _ = self.join();
    }
}
