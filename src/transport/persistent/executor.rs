//! Runs a list of [`Operation`]s from the host, by polling each until it is done.

use std::sync::Arc;

use super::handshake::Handshake;
use super::neighbour::{GaveUp, Neighbour, claim_all, end_task};
use super::operation::Operation;
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::read_private;
use crate::transport::carriers::MpiComm;
use crate::transport::engine::{Awaited, Engine, Posted, Round};

/// Where an operation is between its start and its end. The host's own copies have no such time.
enum InFlight<'a> {
    OnStream,
    InNccl(Round<'a>),
    InMpi,
    InEngine(Posted<'a>),
}

struct Step<'a> {
    /// The latest run in which it has been started.
    started_in: u64,
    in_flight: Option<InFlight<'a>>,
    operation: Operation<'a>,
}

pub(super) struct HostExecutor<'a> {
    steps: Vec<Step<'a>>,
    /// Whether lending has to wait for an [`Operation::Bounce`].
    has_bounce: bool,
    pub context: Context<'a>,
}

/// What the operations of a list share.
pub(super) struct Context<'a> {
    /// The number of the present or latest run, from 1.
    run: u64,
    /// How many operations are [`InFlight`].
    in_flight: usize,
    /// Whether this run has yet to fill its bounce buffers.
    is_bouncing: bool,
    pub neighbours: Vec<Neighbour>,
    pub handshakes: Vec<Handshake<'a>>,
    /// Whether a peer may cancel. Otherwise one that stops has timed out.
    pub is_group: bool,
    mpi: Arc<MpiComm>,
    engine: Engine,
}

impl Context<'_> {
    #[cold]
    pub fn stopped_by(&self, GaveUp(peer): GaveUp) -> Error {
        if self.is_group {
            error!(Cancelled, "rank {peer} has cancelled the prepared group, given up on it, or dropped it")
        } else {
            error!(Timeout, "rank {peer} gave up on a prepared exchange")
        }
    }

    /// Says that this rank's sends are ready to be read.
    fn lend(&mut self) {
        self.is_bouncing = false;
        self.neighbours.iter().for_each(|neighbour| neighbour.lend(self.run));
    }
}

impl<'a> HostExecutor<'a> {
    pub fn new(
        engine: &Engine,
        mut operations: Vec<Operation<'a>>,
        mut neighbours: Vec<Neighbour>,
        handshakes: Vec<Handshake<'a>>,
        is_group: bool,
    ) -> Self {
        operations.sort_by_key(Operation::start_order);
        for &lender in operations.iter().flat_map(Operation::lenders) {
            neighbours[lender].tasks += 1;
        }
        let has_bounce = operations.iter().any(|operation| matches!(operation, Operation::Bounce { .. }));
        let steps =
            operations.into_iter().map(|operation| Step { started_in: 0, operation, in_flight: None });
        let (mpi, engine) = (engine.state().mpi.comm().clone(), engine.clone());
        let context = Context {
            run: 0,
            in_flight: 0,
            is_bouncing: false,
            neighbours,
            handshakes,
            is_group,
            mpi,
            engine,
        };
        Self { steps: steps.collect(), has_bounce, context }
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation<'a>> {
        self.steps.iter().map(|step| &step.operation)
    }

    /// Begins a run, and lends this rank's memory to the neighbours that use it.
    ///
    /// # Safety
    /// The holder of the operations' memory must leave it alone until [`advance`](Self::advance) or
    /// [`wind_down`](Self::wind_down) returns true, or [`abandon`](Self::abandon) has been called.
    #[inline(always)]
    pub unsafe fn begin(&mut self) -> Result<()> {
        self.context.run += 1;
        self.context.is_bouncing = self.has_bounce;
        if !self.has_bounce {
            self.context.lend();
        }
        // SAFETY: passed on to the caller.
        self.context.handshakes.iter_mut().try_for_each(|handshake| unsafe { handshake.begin() })
    }

    /// Does what can be done without waiting. True once the run has ended.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<bool> {
        let (run, mut all_started) = (self.context.run, true);
        for handshake in &mut self.context.handshakes {
            all_started &= handshake.advance()?;
        }
        // All are started before any is tested, so that MPI has the receives before it looks for messages.
        for step in self.steps.iter_mut().filter(|step| step.started_in != run) {
            if step.try_start(&mut self.context)? {
                step.started_in = run;
            } else {
                all_started = false;
            }
        }
        if self.context.in_flight > 0 {
            for step in self.steps.iter_mut().filter(|step| step.in_flight.is_some()) {
                step.test(&mut self.context)?;
            }
        }
        let Context { in_flight, neighbours, .. } = &self.context;
        Ok(all_started && *in_flight == 0 && neighbours.iter().all(|neighbour| neighbour.has_finished(run)))
    }

    /// In place of [`advance`](Self::advance), for a run that is cancelled: does only what this rank is committed to.
    /// True once nothing writes its memory any more. Peers may still read it, until their loans are revoked.
    pub fn wind_down(&mut self) -> Result<bool> {
        let (context, mut is_settled) = (&mut self.context, true);
        for handshake in &mut context.handshakes {
            is_settled &= handshake.settle()?;
        }
        for step in &mut self.steps {
            let may_be_owed =
                matches!(step.operation, Operation::Bounce { .. }) || step.operation.handshake().is_some();
            if step.started_in != context.run && may_be_owed && step.try_start(context)? {
                step.started_in = context.run;
            }
            match step.test(context) {
                Err(failure) if failure.kind() != ErrorKind::Cancelled => return Err(failure),
                _ => {}
            }
        }
        Ok(is_settled && context.in_flight == 0 && self.has_stopped_the_leader())
    }

    /// Keeps the leader of a shared GPU from writing this rank's memory. False if it may be doing so.
    pub fn has_stopped_the_leader(&self) -> bool {
        self.context.neighbours.iter().all(|neighbour| neighbour.stop_writing(self.context.run))
    }

    /// Whether the engine has transfers of this run, for which it minds the timeout itself.
    pub fn waits_for_engine(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.in_flight, Some(InFlight::InEngine(_))))
    }

    pub fn waits_for_mpi(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.in_flight, Some(InFlight::InMpi)))
    }

    /// A peer that holds up the run, and has ended its part in the group for good.
    pub fn deserter(&self) -> Option<GaveUp> {
        let Context { neighbours, handshakes, .. } = &self.context;
        let over_mpi = handshakes.iter().find(|handshake| handshake.peer_has_ended());
        let mut ended =
            neighbours.iter().map(|neighbour| &neighbour.link).filter(|link| link.peer_has_revoked());
        // A neighbour may have done all that this run needs of it first.
        let near = ended.find(|link| {
            self.awaited().iter().any(|awaited| !awaited.is_under_way && awaited.peer == link.peer)
        });
        over_mpi.map(|handshake| handshake.channel.peer).or(near.map(|link| link.peer)).map(GaveUp)
    }

    /// The peers that hold up the run, and what each has to do.
    pub fn awaited(&self) -> Vec<Awaited> {
        let Context { run, ref neighbours, ref handshakes, is_group, .. } = self.context;
        let task = format!("run a prepared {} (run {run})", if is_group { "group" } else { "exchange" });
        let to_run = |neighbour: &Neighbour| Awaited::call(neighbour.link.peer, task.clone());
        let mut awaited = Vec::new();
        for step in &self.steps {
            match (&step.in_flight, &step.operation) {
                (_, Operation::Mpi { messages, .. }) => {
                    awaited.extend(messages.unfinished().map(Awaited::under_way))
                }
                (Some(InFlight::InNccl(round)), _) => awaited.extend(round.peers()),
                _ if step.started_in == run => {}
                (_, &Operation::EagerReceive { neighbour, .. })
                    if neighbours[neighbour].link.peer_has_posted(run) => {}
                (_, &Operation::EagerSend { neighbour, .. }) if neighbours[neighbour].link.has_room(run) => {}
                (
                    _,
                    &(Operation::EagerSend { neighbour, .. } | Operation::EagerReceive { neighbour, .. }),
                ) => awaited.push(to_run(&neighbours[neighbour])),
                (_, operation) => {
                    let lenders = operation.lenders().iter().map(|&lender| &neighbours[lender]);
                    awaited.extend(lenders.filter(|lender| !lender.link.peer_has_lent(run)).map(to_run));
                }
            }
        }
        awaited.extend(neighbours.iter().filter(|neighbour| !neighbour.has_finished(run)).map(to_run));
        // A peer that closes without its message has sent `END` instead.
        let unanswered = handshakes.iter().filter(|handshake| !handshake.is_agreed());
        awaited.extend(unanswered.map(|handshake| Awaited {
            is_under_way: true,
            ..Awaited::call(handshake.channel.peer, task.clone())
        }));
        awaited
    }

    /// Stops a run after the engine has been poisoned, so that this rank touches none of its memory afterwards.
    pub fn abandon(&mut self, failure: &Error) {
        self.context.neighbours.iter().for_each(|neighbour| neighbour.link.revoke());
        self.context.in_flight = 0;
        for step in &mut self.steps {
            if let Operation::DeviceCopy { stream, .. } | Operation::Bounce { stream: Some(stream), .. } =
                &mut step.operation
            {
                // An error here means that the device has failed, and then it has also stopped.
                drop(stream.synchronize());
            }
        }
        for Step { in_flight, operation, .. } in &mut self.steps {
            // The engine has stopped NCCL and its own transfers, so those need only be dropped.
            *in_flight = None;
            if let Operation::Mpi { messages, .. } = operation {
                for held in messages.abandon() {
                    self.context.engine.state().leak_or_abort(held.direction, held.region, failure);
                }
            }
        }
    }
}

// SAFETY, for every block in it: a run has begun, so its memory is this executor's to use. A neighbour whose memory
// the operation uses has lent it.
impl Step<'_> {
    /// Starts the operation. False if it has to wait for a peer first.
    #[inline(always)]
    fn try_start(&mut self, context: &mut Context<'_>) -> Result<bool> {
        let Context { run, ref mut neighbours, ref handshakes, .. } = *context;
        let have_lent = |lenders: &[usize]| lenders.iter().all(|&at| neighbours[at].link.peer_has_lent(run));
        let ended = match &self.operation {
            operation if context.is_bouncing && operation.may_read_bounces() => return Ok(false),
            Operation::EagerSend { neighbour, parcel } => {
                return Ok(unsafe { neighbours[*neighbour].link.put(run, parcel) });
            }
            Operation::EagerReceive { neighbour, parcel } => {
                return Ok(unsafe { neighbours[*neighbour].link.take(run, parcel) });
            }
            operation if !have_lent(operation.lenders()) => return Ok(false),
            Operation::HostCopy { copies, lenders } => {
                unsafe { copies.replay_on_host() };
                end_task(neighbours, lenders, run)
            }
            &Operation::CrossMemoryRead { lender, process, address, to } => {
                let outcome = unsafe { read_private(process, address, to) };
                // A lender that has given up may have freed its memory, which is then no fault of the read.
                if neighbours[lender].link.loan_still_holds(run) {
                    outcome?;
                }
                end_task(neighbours, &[lender], run)
            }
            Operation::Bounce { copies, stream: None } => {
                unsafe { copies.replay_on_host() };
                context.lend();
                Ok(())
            }
            operation if operation.handshake().is_some_and(|at| !handshakes[at].is_agreed()) => {
                return Ok(false);
            }
            _ => return self.hand_over(context).map(|()| true),
        };
        ended.map(|()| true).map_err(|gave_up| context.stopped_by(gave_up))
    }

    /// Starts an operation that the device, NCCL, MPI or the engine carries out.
    fn hand_over(&mut self, context: &mut Context<'_>) -> Result<()> {
        if let Operation::DeviceCopy { lenders, .. } = &self.operation {
            claim_all(&context.neighbours, lenders, context.run)
                .map_err(|gave_up| context.stopped_by(gave_up))?;
        }
        let Context { mpi, engine, .. } = context;
        self.in_flight = Some(match &mut self.operation {
            Operation::DeviceCopy { copies, stream, .. }
            | Operation::Bounce { copies, stream: Some(stream) } => {
                let launches = unsafe { stream.replay(copies) }?;
                engine.state().report.launched(launches);
                InFlight::OnStream
            }
            Operation::NcclGroup { group, permit, key } => InFlight::InNccl(permit.start(*key, group)?),
            Operation::Matched { transfers, .. } => InFlight::InEngine(engine.post(transfers)?),
            Operation::Mpi { messages, .. } => {
                engine.setup().device.bind()?;
                unsafe { messages.start(mpi) }?;
                InFlight::InMpi
            }
            Operation::MpiStaged { transfers, tags, .. } => {
                InFlight::InEngine(engine.post_matched(transfers, tags)?)
            }
            _ => return Err(error!(Internal, "the host makes its own copies")),
        });
        context.in_flight += 1;
        Ok(())
    }

    /// Ends the operation if it was in flight and is done.
    fn test(&mut self, context: &mut Context<'_>) -> Result<()> {
        let Some(in_flight) = &mut self.in_flight else { return Ok(()) };
        let outcome = match (in_flight, &mut self.operation) {
            (InFlight::OnStream, Operation::DeviceCopy { lenders, stream, .. }) => {
                stream.has_replayed()?.then(|| {
                    end_task(&mut context.neighbours, lenders, context.run)
                        .map_err(|gave_up| context.stopped_by(gave_up))
                })
            }
            (InFlight::OnStream, Operation::Bounce { stream: Some(stream), .. }) => {
                stream.has_replayed()?.then(|| {
                    context.lend();
                    Ok(())
                })
            }
            (InFlight::InNccl(round), _) => round.outcome().map(|outcome| outcome.map(drop)),
            (InFlight::InMpi, Operation::Mpi { messages, .. }) => messages.test()?.then_some(Ok(())),
            (InFlight::InEngine(posted), _) => posted.outcome(),
            _ => return Err(error!(Internal, "an operation is in flight where it cannot be")),
        };
        outcome.map_or(Ok(()), |outcome| {
            self.in_flight = None;
            context.in_flight -= 1;
            outcome
        })
    }
}
