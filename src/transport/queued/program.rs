//! The handle that puts a group's runs on streams, and tells how they have ended.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::action::Script;
use super::flags::{self, ENDED, Flags, GONE, Neighbour};
use super::lowering::{Lowering, Step};
use super::progress_thread;
use super::relay::{Port, Relay};
use super::watch::{Links, Watch};
use crate::device::{Binder, SharedWords, Signal, Stream};
use crate::error::{Error, Result, error};
use crate::memory::ShmSegmentName;
use crate::progress::{self, Backoff, Pace, Watchdog};
use crate::transport::carriers::{Members, UniqueId, nccl};
use crate::transport::engine::Engine;
use crate::transport::persistent::ReservedTag;

/// What a rank tells each of its peers, once all have prepared the group.
#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction {
    /// For a neighbour: this rank's flags, and the offset of the neighbour's slot in them.
    slot: Option<(ShmSegmentName, usize)>,
    /// For the MPI messages to this rank.
    tag: i32,
}

/// A script with its flags, while the ranks introduce themselves.
pub(crate) struct ProgramBuilder<'a> {
    script: Script<'a>,
    flags: Arc<Flags>,
    tag: Option<ReservedTag>,
    engine: Engine,
}

impl<'a> ProgramBuilder<'a> {
    pub fn new(engine: &Engine, script: Script<'a>, flags: Arc<Flags>) -> Result<Self> {
        let has_far_peers = !(script.mpi_peers().is_empty() && script.nccl_peers().is_empty());
        let tag = has_far_peers.then(|| ReservedTag::new(engine)).transpose()?;
        Ok(Self { script, flags, tag, engine: engine.clone() })
    }

    /// What each peer has to be told. Each of them has one for this rank in turn.
    pub fn introductions(&self) -> BTreeMap<usize, Introduction> {
        let tag = self.tag.as_ref().map_or(0, |reserved| reserved.tag);
        let far =
            self.script.mpi_peers().into_iter().chain(self.script.nccl_peers()).map(|peer| (peer, None));
        let near = self.script.neighbours().into_iter().zip(0..);
        let near = near.map(|(peer, index)| (peer, Some((self.flags.0.name, flags::slot(index)))));
        // A peer may be both, and then the later entry counts.
        let mut all = BTreeMap::new();
        all.extend(far.chain(near).map(|(peer, slot)| (peer, Introduction { slot, tag })));
        all
    }

    /// `group_id` is a random number that all ranks of the group have.
    pub fn finish(self, theirs: BTreeMap<usize, Introduction>, group_id: u64) -> Result<Program<'a>> {
        let Self { script, flags, tag, engine } = self;
        let device = &engine.setup().device;
        let near = theirs.iter().filter_map(|(&rank, introduction)| Some((rank, introduction.slot?)));
        let join = |((rank, (name, slot_there)), index)| {
            let flags = Flags(SharedWords::join(device, name)?);
            Ok(Neighbour { rank, flags, slot_there, slot_here: flags::slot(index) })
        };
        let neighbours = near.zip(0..).map(join).collect::<Result<_>>()?;
        Ok(Program {
            lowered: None,
            links: Arc::new(Links { flags, neighbours, nccl: None.into() }),
            nccl_members: None,
            peer_tags: theirs.iter().map(|(&rank, introduction)| (rank, introduction.tag)).collect(),
            group_id,
            // SAFETY: only the lifetime changes, and the program does not outlive it.
            script: unsafe { std::mem::transmute::<Script<'a>, Script<'static>>(script) },
            tag,
            engine,
            memory: PhantomData,
        })
    }
}

/// The fields drop in this order: the work before its memory.
struct Lowered {
    /// All but the last signals, to which each run adds its own.
    steps: Vec<Step>,
    last_signals: Vec<Signal>,
    /// Where streams see the word [`ENDED`].
    ended: usize,
    /// Whether a run has been queued or captured.
    is_used: bool,
    /// The handle of the stream that got the latest run outside a capture.
    latest_stream: usize,
    watch: Arc<Watch>,
    _binder: Binder,
}

/// Dropping it waits for the runs that the host knows of. The fields drop in this order: the work before its memory.
pub(crate) struct Program<'a> {
    lowered: Option<Lowered>,
    links: Arc<Links>,
    nccl_members: Option<Members>,
    peer_tags: BTreeMap<usize, i32>,
    group_id: u64,
    script: Script<'static>,
    tag: Option<ReservedTag>,
    engine: Engine,
    memory: PhantomData<Script<'a>>,
}

impl Program<'_> {
    pub fn nccl_peers(&self) -> Vec<usize> {
        Vec::from_iter(self.script.nccl_peers())
    }

    /// Whether the runs need only this node's devices, so that lowering costs little and involves no peer.
    pub fn is_local(&self) -> bool {
        self.tag.is_none()
    }

    /// Why the runs have been given up, if they have.
    pub fn failure(&self) -> Option<Error> {
        self.lowered.as_ref()?.watch.failure.get().cloned()
    }

    pub fn is_lowered(&self) -> bool {
        self.lowered.is_some()
    }

    /// Opens the group's own NCCL communicator. All `members` must call it. NCCL pairs messages by their order, and the
    /// host does not know where a graph's come among all others.
    pub fn open_nccl(&mut self, id: UniqueId, members: Members, watchdog: Watchdog) -> Result<()> {
        self.engine.free_unused_nccl_comms();
        let comm = nccl::join(&self.engine.setup().device, id, members.own, members.ranks.len(), watchdog)?;
        (*self.links.nccl.lock(), self.nccl_members) = (Some(comm), Some(members));
        wait_for_nccl(&self.links, &self.engine)
    }

    /// Allocates and binds all that a run needs. Without an NCCL communicator, MPI carries what is meant for NCCL.
    pub fn lower(&mut self) -> Result<()> {
        let (setup, Links { flags, neighbours, .. }) = (self.engine.setup(), &*self.links);
        let mut binder = Binder::new(&setup.device);
        let nccl_ranks =
            self.nccl_members.as_ref().map(|members| members.ranks.iter().copied().zip(0..).collect());
        let Lowering { mut steps, stops, tasks, .. } =
            Lowering::of(&self.script.actions, &mut binder, flags, neighbours, nccl_ranks.as_ref())?;
        let Some(Step::Signals(last_signals)) = steps.pop() else {
            unreachable!("a run ends with its position")
        };
        let port = Port {
            mpi: self.engine.state().mpi.comm().clone(),
            own_tag: self.tag.as_ref().map_or(0, |reserved| reserved.tag),
            peer_tags: self.peer_tags.clone(),
            group_id: self.group_id,
            message_bytes: setup.message_bytes,
            device: setup.mpi_takes_device_memory.then(|| setup.device.clone()),
        };
        let watch = Arc::new(Watch::new(&self.engine, self.links.clone(), stops, Relay::new(tasks, port)));
        let ended = flags.0.on_device(ENDED)?;
        progress_thread::start()?;
        self.lowered = Some(Lowered {
            steps,
            last_signals,
            ended,
            is_used: false,
            latest_stream: 0,
            watch,
            _binder: binder,
        });
        Ok(())
    }

    /// Puts one run on `stream`, once the program has been lowered. A failure poisons the engine.
    ///
    /// # Safety
    /// Nothing else may use the memory while the stream is in the run. A graph that captures the run may be launched
    /// only while this lives, and not beside another run.
    pub unsafe fn enqueue(&mut self, stream: &mut Stream, is_capturing: bool) -> Result<()> {
        let Some(Lowered { steps, last_signals, ended, is_used, latest_stream, watch, .. }) =
            &mut self.lowered
        else {
            return Err(error!(Internal, "the program has not been lowered"));
        };
        let handle = stream.as_raw() as usize;
        if !std::mem::replace(is_used, true) {
            // If MPI allows no thread, the run is a plain one, and the thread that waits for it looks after it.
            let may_call_mpi = self.engine.allows_progress_thread().is_ok();
            if may_call_mpi || !watch.uses_mpi {
                progress_thread::add(watch, may_call_mpi);
            }
        }
        // Streams on the host have no handles to tell them apart.
        let is_same_stream = *latest_stream == handle && handle != 0;
        let run = watch.queued.load(Acquire) + 1;
        let is_after_another =
            !is_capturing && !is_same_stream && self.links.flags.word(ENDED).load(Acquire) + 1 < run;
        // SAFETY, for all blocks: passed on to the caller. The flags and tables live as long as the program.
        let mut queued = Ok(());
        if is_after_another {
            queued = unsafe { stream.signal(&[Signal::Wait { address: *ended, least: run as i64 - 1 }]) };
        }
        queued = queued.and_then(|()| {
            steps.iter().try_for_each(|step| match step {
                Step::Signals(signals) => unsafe { stream.signal(signals) },
                Step::Kernel(kernel) => unsafe { stream.launch_bound(kernel) },
                Step::Nccl(messages) => {
                    let aborted = || error!(Internal, "NCCL has been stopped");
                    unsafe {
                        self.links.nccl.lock().as_mut().ok_or_else(aborted)?.queue_exchange(stream, messages)
                    }?;
                    wait_for_nccl(&self.links, &self.engine)
                }
            })
        });
        // Even half a run gets its end, so that a wait for it has one.
        let queued = queued.map_err(|failure| watch.give_up(failure));
        let len = last_signals.len();
        last_signals.extend((!is_capturing).then_some(Signal::Set { address: *ended, value: run }));
        let has_end = unsafe { stream.signal(last_signals) }.map_err(|failure| watch.give_up(failure));
        last_signals.truncate(len);
        if has_end.is_ok() && !is_capturing {
            *latest_stream = handle;
            watch.queued.store(run, Release);
            watch.note_in_run(true);
        }
        queued.and(has_end)
    }

    /// Once all runs that the host knows of have ended: their failure, or a number that changes with every run.
    pub fn poll(&self) -> Option<Result<u64>> {
        let Some(Lowered { watch, is_used: true, .. }) = &self.lowered else { return Some(Ok(0)) };
        let seen = watch.poll(self.engine.may_call_mpi());
        if seen.is_idle {
            return Some(watch.failure.get().cloned().map_or(Ok(seen.moves), Err));
        }
        if seen.pace != Pace::Idle {
            progress::skip_next_sleep();
        }
        // A device that has failed writes no more flags.
        self.engine.state().ipc.check_device().err().map(|failure| Err(watch.give_up(failure)))
    }
}

/// Waits until NCCL has finished its latest call, which may take its peers to make theirs.
fn wait_for_nccl(links: &Links, engine: &Engine) -> Result<()> {
    let (since, timeout, mut backoff) = (Instant::now(), engine.setup().timeout, Backoff::default());
    // The lock is let go of in between, so that the watch can abort NCCL.
    let is_ready = || links.nccl.lock().as_mut().map_or(Ok(true), |nccl| nccl.is_ready());
    while !is_ready()? {
        if since.elapsed() > timeout.max(nccl::LEAST_CONNECTING_TIME) {
            return Err(error!(Timeout, "timed out: NCCL could not reach the peers of an enqueued group"));
        }
        backoff.pause(Pace::Idle);
    }
    Ok(())
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        let outcome = self.poll().unwrap_or_else(|| progress::wait_for(|| self.poll()));
        self.lowered.iter().for_each(|lowered| progress_thread::remove(&lowered.watch));
        for Neighbour { flags, slot_there, .. } in &self.links.neighbours {
            flags.word(slot_there + GONE).store(1, Release);
        }
        if outcome.is_err() {
            // MPI may still have receives under the tag.
            self.tag.iter_mut().for_each(ReservedTag::leak);
        } else if let Some((comm, members)) = self.links.nccl.lock().take().zip(self.nccl_members.take()) {
            self.engine.retire_nccl_comm(self.group_id, comm, &members);
        }
    }
}
