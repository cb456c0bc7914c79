//! The life of a group: recording, running and ending.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use weave::{Error, ErrorKind, Flight, Group, Pending, PreparedGroup, Result, Status};

use crate::arguments::output;
use crate::boundary::{ensure, exported, invalid};
use crate::buffers::{self, Buffer};
use crate::context::{Context, check_mpi_still_runs};
use crate::handles::{Handles, Held};
use crate::header::{rankweave_context, rankweave_group};

thread_local! {
    /// Groups that are left when the thread ends are leaked, since ending one may wait for other ranks.
    ///
    /// A custom operation may call back in while its group runs, so a call borrows only its own entry for long.
    static GROUPS: ManuallyDrop<RefCell<Handles<Rc<RefCell<Entry>>>>> = const {
        ManuallyDrop::new(RefCell::new(Handles::new("the group is null, has been destroyed, or is another thread's")))
    };
}

// The fields drop in this order: the work before its memory.
struct Entry {
    stage: Stage,
    /// Its `group` is taken when that starts.
    recording: Recording,
    context: Held<Context>,
}

enum Stage {
    Recording,
    Running(Flight<'static>),
    Ended(Result<()>),
    Prepared {
        group: PreparedGroup<'static>,
        /// Whether a run has been started that no wait has seen end.
        is_awaited: bool,
        /// Whether it has been enqueued, so that a graph may have run it at any time.
        is_enqueued: bool,
        /// On the CPU: the failure of an enqueued run, which a GPU would report at the next wait.
        unreported: Option<Error>,
    },
}

/// How long a call advances a group.
#[derive(Clone, Copy)]
enum Until {
    Now,
    Limit(Duration),
    End,
    Cancelled,
}

/// A group's operations, and what they need until they have ended.
#[derive(Default)]
pub struct Recording {
    pub group: Group<'static>,
    /// Each hands the result of an operation to the program.
    deliveries: Vec<Delivery>,
    buffers: Vec<Arc<Buffer>>,
}

type Delivery = Box<dyn FnMut(&Context) -> Result<()>>;

impl Recording {
    /// Keeps the program from freeing the buffer that has this address, if one has.
    #[inline]
    pub fn keep_buffer_at(&mut self, address: usize) {
        /// A group's operations mostly take turns among a few buffers.
        const RECENT: usize = 8;
        let has_it = |buffer: &Arc<Buffer>| buffer.addresses.contains(&address);
        if buffers::may_contain(address) && !self.buffers.iter().rev().take(RECENT).any(has_it) {
            self.buffers.extend(buffers::around(address));
        }
    }

    /// Has `deliver` called with the result of an operation, if that has one when the group ends.
    pub fn on_end<R: 'static>(
        &mut self,
        mut pending: Pending<R>,
        deliver: impl Fn(&Context, R) -> Result<()> + 'static,
    ) {
        // If the operation has failed, the group's own outcome says so.
        self.deliveries
            .push(Box::new(move |context| pending.wait().map_or(Ok(()), |result| deliver(context, result))));
    }

    fn deliver(&mut self, context: &Context) -> Result<()> {
        self.deliveries.iter_mut().map(|deliver| deliver(context)).fold(Ok(()), Result::and)
    }
}

#[inline(always)]
fn with_entry(handle: rankweave_group, body: impl FnOnce(&mut Entry) -> Result<()>) -> Result<()> {
    let entry = GROUPS.with(|all| all.borrow_mut().get(handle).cloned())?;
    check_mpi_still_runs()?;
    let mut entry = entry
        .try_borrow_mut()
        .map_err(|_| invalid("a custom operation cannot use a group that is in a call"))?;
    body(&mut entry)
}

/// Lets `body` add an operation.
#[inline(always)]
pub fn record(
    handle: rankweave_group,
    body: impl FnOnce(&Held<Context>, &mut Recording) -> Result<()>,
) -> Result<()> {
    with_entry(handle, |Entry { stage, recording, context, .. }| {
        ensure!(
            matches!(stage, Stage::Recording),
            "the group has been started or prepared, and takes no more operations"
        );
        let kept = recording.buffers.len();
        body(context, recording).inspect_err(|_| recording.buffers.truncate(kept))
    })
}

impl Entry {
    fn prepare(&mut self) -> Result<()> {
        ensure!(matches!(self.stage, Stage::Recording), "the group has been started or prepared already");
        match std::mem::take(&mut self.recording.group).prepare() {
            Ok(group) => {
                self.stage =
                    Stage::Prepared { group, is_awaited: false, is_enqueued: false, unreported: None };
                self.recording.deliver(&self.context)
            }
            Err(failure) => self.end(Err(failure)),
        }
    }

    #[inline]
    fn start(&mut self) -> Result<()> {
        match &mut self.stage {
            Stage::Prepared { group, is_awaited, .. } => {
                self.context.catch_up()?;
                group.start()?;
                *is_awaited = true;
            }
            Stage::Recording => {
                self.context.catch_up()?;
                self.stage = Stage::Running(std::mem::take(&mut self.recording.group).launch());
            }
            Stage::Running(_) | Stage::Ended(_) => {
                return Err(invalid(
                    "the group has been started already, and runs only once; see rankweave_group_prepare",
                ));
            }
        }
        Ok(())
    }

    /// # Safety
    /// As the header says.
    unsafe fn enqueue(&mut self, stream: *mut c_void) -> Result<()> {
        let Stage::Prepared { group, is_enqueued, unreported, .. } = &mut self.stage else {
            return Err(invalid("only a prepared group can be enqueued: call rankweave_group_prepare first"));
        };
        *is_enqueued = true;
        // SAFETY, for all blocks: passed on to the caller.
        let adopt = || unsafe { self.context.comm.device().adopt_stream(stream) };
        if self.context.is_cpu {
            // The program's "kernels" are its own code, so the run must have ended before that goes on.
            adopt()?;
            // It needs no progress thread, but refuses the operations that a GPU would.
            group
                .can_be_enqueued()
                .or_else(|why| if why.kind() == ErrorKind::Unavailable { Ok(()) } else { Err(why) })?;
            ensure!(group.test() != Status::InProgress, "the prepared group has a run that has not ended");
            return match group.run() {
                Err(fault) if fault.is_agreed() && fault.kind() == ErrorKind::Invalid => {
                    unreported.get_or_insert(fault);
                    Ok(())
                }
                outcome => outcome,
            };
        }
        match self.context.stream.try_lock().filter(|own| own.as_raw() == stream) {
            Some(mut own) => unsafe { group.enqueue(&mut own) },
            None => unsafe { group.enqueue(&mut adopt()?) },
        }
    }

    /// Delivers the results of a group that runs once, and lets go of its memory.
    fn end(&mut self, outcome: Result<()>) -> Result<()> {
        let outcome = outcome.and(self.recording.deliver(&self.context));
        self.stage = Stage::Ended(outcome.clone());
        self.recording = Recording::default();
        outcome
    }

    /// Advances the group. Returns its outcome, unless it goes on.
    #[inline]
    fn advance(&mut self, until: Until) -> Option<Result<()>> {
        match &mut self.stage {
            Stage::Prepared { unreported: unreported @ Some(_), .. } => unreported.take().map(Err),
            Stage::Prepared { group, .. } => {
                let status = match until {
                    Until::Now => group.test(),
                    Until::Limit(limit) => group.wait_timeout(limit),
                    Until::End if group.wait().is_ok() => return Some(Ok(())),
                    Until::End => group.test(),
                    Until::Cancelled => {
                        group.cancel();
                        group.test()
                    }
                };
                (status != Status::InProgress).then(|| group.wait())
            }
            Stage::Recording => Some(Err(invalid("the group has not been started"))),
            Stage::Running(flight) => {
                // Inside a custom operation, a wait is refused and the flight goes on.
                let status = match until {
                    Until::Now => flight.test(),
                    Until::Limit(limit) => flight.wait_timeout(limit),
                    Until::End => flight.wait().map_or_else(|_| flight.test(), |()| Status::Success),
                    Until::Cancelled => {
                        flight.cancel();
                        flight.test()
                    }
                };
                let outcome = (status != Status::InProgress).then(|| flight.wait())?;
                Some(self.end(outcome))
            }
            Stage::Ended(outcome) => Some(outcome.clone()),
        }
    }

    /// As [`advance`](Self::advance), after starting a group that runs once if need be.
    #[inline]
    fn wait(&mut self, until: Until) -> Result<Option<Result<()>>> {
        match self.stage {
            Stage::Recording => self.start()?,
            // Otherwise a forgotten start would leave the old data in place, without a word.
            Stage::Prepared { is_awaited, is_enqueued, .. } => {
                ensure!(
                    is_awaited || is_enqueued,
                    "the prepared group has no run to wait for: call rankweave_group_start first"
                )
            }
            Stage::Running(_) | Stage::Ended(_) => {}
        }
        let outcome = self.advance(until);
        if let (Stage::Prepared { is_awaited, .. }, Some(Ok(()))) = (&mut self.stage, &outcome) {
            *is_awaited = false;
        }
        Ok(outcome)
    }

    fn cancel(&mut self) -> Option<Result<()>> {
        if matches!(self.stage, Stage::Recording) {
            drop(std::mem::take(&mut self.recording.group));
            return Some(
                self.end(Err(Error::new(ErrorKind::Cancelled, "the group was cancelled before it ran"))),
            );
        }
        self.advance(Until::Cancelled)
    }
}

/// The status of a call that cannot return before its group has ended.
fn ended(outcome: Option<Result<()>>) -> Result<()> {
    outcome.unwrap_or_else(|| Err(invalid("a custom operation cannot wait for a group")))
}

/// The status of a call that can.
fn tell(outcome: Option<Result<()>>, has_ended: &mut c_int) -> Result<()> {
    *has_ended = outcome.is_some().into();
    outcome.unwrap_or(Ok(()))
}

exported! {
    fn rankweave_group_create(context: rankweave_context, group: *mut rankweave_group) {
        let (context, group) = (Context::of(context)?, output("group", group)?);
        let entry = Entry { stage: Stage::Recording, recording: Recording::default(), context };
        *group = GROUPS.with(|all| all.borrow_mut().insert(Rc::new(entry.into())))?;
        Ok(())
    }

    fn rankweave_group_prepare(group: rankweave_group) {
        with_entry(group, Entry::prepare)
    }

    fn rankweave_group_start(group: rankweave_group) {
        with_entry(group, Entry::start)
    }

    fn rankweave_group_enqueue(group: rankweave_group, stream: *mut c_void) {
        with_entry(group, |entry| entry.enqueue(stream))
    }

    fn rankweave_group_test(group: rankweave_group, has_ended: *mut c_int) {
        with_entry(group, |entry| {
            let has_ended = output("has_ended", has_ended)?;
            ensure!(!matches!(entry.stage, Stage::Recording), "the group has not been started");
            tell(entry.advance(Until::Now), has_ended)
        })
    }

    fn rankweave_group_wait(group: rankweave_group) {
        with_entry(group, |entry| ended(entry.wait(Until::End)?))
    }

    fn rankweave_group_wait_timeout(group: rankweave_group, seconds: f64, has_ended: *mut c_int) {
        with_entry(group, |entry| {
            let has_ended = output("has_ended", has_ended)?;
            ensure!((0.0..).contains(&seconds), "`seconds` is {seconds}, and must be 0 or more");
            let limit = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
            tell(entry.wait(Until::Limit(limit))?, has_ended)
        })
    }

    fn rankweave_group_cancel(group: rankweave_group) {
        with_entry(group, |entry| ended(entry.cancel()))
    }

    fn rankweave_group_destroy(group: rankweave_group) {
        with_entry(group, |_| Ok(()))?;
        // Dropping it may run a custom operation, so the table is let go of first.
        GROUPS.with(|all| all.borrow_mut().remove(group)).map(drop)
    }
}
