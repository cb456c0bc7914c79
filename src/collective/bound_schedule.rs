//! A collective's schedule bound to its buffers: phases of local work and one fused exchange.

use std::sync::Arc;

use super::local_work::LocalWork;
use super::pieces::{Pieces, exchange_with_leader};
use super::send_recv::SendRecv;
use super::sizes::{SizedCall, Traffic};
use super::wire::wire;
use crate::comm::{Agreement, Comm};
use crate::device::{Allocation, Folding};
use crate::element::Fold;
use crate::error::Result;
use crate::memory::{Copies, Region, Space};
use crate::plan::{Area, PlacedMessage, PlacedSum, Placement, Span};
use crate::progress;
use crate::transport::{Key, Permit, Prepared, Route};

/// Local work, and then an exchange. All ranks have the same number of phases, even if some have no message in one.
pub(crate) struct Phase<'a> {
    pub before: LocalWork<'a>,
    pub pieces: SendRecv<Pieces<'a>>,
    prepared: Option<Prepared<'a>>,
}

/// This rank's part of one collective call. The fields are ordered so that the work drops before the memory that it
/// uses.
pub(crate) struct BoundSchedule<'a> {
    pub phases: Vec<Phase<'a>>,
    /// What follows the last phase so far.
    pub after: LocalWork<'a>,
    pub key: Key,
    /// Whether the pieces for one peer are the parts of one message, which the peer may cut otherwise. Only a fused group
    /// can run such a schedule.
    pub joins_pieces: bool,
    pub memory: Vec<Allocation>,
}

impl<'a> BoundSchedule<'a> {
    /// A schedule that does nothing yet.
    pub fn new(key: Key) -> Self {
        Self { phases: Vec::new(), after: LocalWork::default(), key, joins_pieces: false, memory: Vec::new() }
    }

    /// A schedule of one phase, in which every piece goes straight to its destination.
    pub fn direct(key: Key, pieces: SendRecv<Pieces<'a>>) -> Self {
        let mut schedule = Self::new(key);
        schedule.add_phase(pieces);
        schedule
    }

    /// Appends an exchange, which follows the work that is in `after` now.
    pub fn add_phase(&mut self, pieces: SendRecv<Pieces<'a>>) {
        self.phases.push(Phase { before: std::mem::take(&mut self.after), pieces, prepared: None });
    }

    /// This schedule, and then `next`.
    pub fn then(mut self, next: Self) -> Self {
        for Phase { before, pieces, .. } in next.phases {
            self.after.append(before);
            self.add_phase(pieces);
        }
        self.after.append(next.after);
        self.memory.extend(next.memory);
        self
    }

    /// Checks `call` and the sizes of its first phase on all ranks. If that phase has travelled with the vote, what is
    /// returned no longer has it. No local work may come before it.
    pub(super) async fn checked(
        schedule: Result<Self>,
        comm: &Comm,
        key: Key,
        call: SizedCall<'_>,
    ) -> Result<Self> {
        let pieces = schedule.as_ref().map(|schedule| (&schedule.phases[0].pieces, Traffic::default()));
        let checked = call.check(comm, key, pieces.map_err(Clone::clone)).await?;
        let mut schedule = schedule?;
        schedule.phases.drain(..usize::from(checked.has_moved));
        Ok(schedule)
    }

    /// Allocates scratch memory that the schedule owns.
    pub fn allocate(&mut self, comm: &Comm, is_on_device: bool, len: usize) -> Result<Region<'a>> {
        let space = if is_on_device || comm.device().is_cpu() { Space::Device } else { Space::Host };
        let scratch = Allocation::new(comm.device(), space, len)?;
        // SAFETY: the schedule keeps it for as long as the work that uses it.
        let region = unsafe { scratch.region().unbound() };
        self.memory.push(scratch);
        Ok(region)
    }

    /// Binds a placement to the buffers, which may overlap if `is_in_place`. The placement counts units of `unit` bytes
    /// along their rows, and has sums only if there is a `fold`.
    pub fn placed(
        comm: &Comm,
        key: Key,
        Placement { stages, scratch }: Placement,
        unit: usize,
        SendRecv { send: input, recv: output }: SendRecv<Region<'a>>,
        fold: Option<Fold>,
        is_in_place: bool,
    ) -> Result<Self> {
        let is_on_device = input.on_device() || output.on_device();
        let mut schedule = Self::new(key);

        // A temporary copy replaces a buffer that has gaps, or is not where the reductions run.
        let (mut first, mut last) = (Copies::default(), Copies::default());
        let needs_copy = |buffer: Region<'_>| {
            !buffer.is_contiguous() || fold.is_some() && buffer.on_device() != is_on_device
        };
        let scratch = schedule.allocate(comm, is_on_device, scratch.saturating_mul(unit))?;
        let (mut input_area, mut output_area) = (input, output);
        if is_in_place || needs_copy(input) {
            input_area = schedule.allocate(comm, is_on_device, input.len())?;
            first.push(input, input_area);
        }
        if needs_copy(output) {
            output_area = schedule.allocate(comm, is_on_device, output.len())?;
            first.push(output, output_area);
            last.push(output_area, output);
        }

        let region = |span: &Span| {
            let area = match span.area {
                Area::Input => input_area,
                Area::Output => output_area,
                Area::Scratch => scratch,
            };
            area.bytes(span.start * unit..(span.start + span.len) * unit)
        };
        let folding =
            |sum: &PlacedSum| Folding { to: region(&sum.to), terms: sum.terms.iter().map(region).collect() };
        let pieces = |messages: Vec<PlacedMessage>| {
            messages.iter().map(|message| (message.peer, region(&message.span))).collect()
        };
        schedule.after.copy(first);
        let count = stages.len();
        for (index, placed) in stages.into_iter().enumerate() {
            for (batch, fold) in placed.sums.iter().zip(fold.into_iter().cycle()) {
                schedule.after.fold(batch.iter().map(folding).collect(), fold);
            }
            let mut copies = Copies::default();
            placed.copies.iter().for_each(|copy| copies.push(region(&copy.from), region(&copy.to)));
            schedule.after.copy(copies);
            if index + 1 < count {
                schedule.add_phase(SendRecv { send: pieces(placed.sends), recv: pieces(placed.receives) });
            }
        }
        schedule.after.copy(last);
        Ok(schedule)
    }

    /// Turns every phase into persistent requests, so that a run matches no messages. Every rank must call it.
    pub async fn prepare(&mut self, comm: &Comm) -> Result<()> {
        let uses_nccl = self.uses_nccl(comm).await?;
        self.prepare_for(comm, uses_nccl).await
    }

    /// As [`prepare`](Self::prepare), with the answer of [`uses_nccl`](Self::uses_nccl).
    pub async fn prepare_for(&mut self, comm: &Comm, uses_nccl: bool) -> Result<()> {
        let mut permit = None;
        if uses_nccl {
            // Without a permit, each run agrees on when to launch, as a call that is not prepared does.
            let Some(taken) = self.take_permit(comm).await? else { return Ok(()) };
            permit = Some(taken);
        }
        for Phase { pieces, prepared, .. } in &mut self.phases {
            *prepared = Some(wire(comm, self.key, &pieces.send, &pieces.recv, permit.as_ref()).await?);
        }
        Ok(())
    }

    /// Whether NCCL joins some of the ranks, and any rank sends device memory. Every rank must call it.
    pub async fn uses_nccl(&self, comm: &Comm) -> Result<bool> {
        let own = self.phases.iter().flat_map(|phase| &phase.pieces.send).any(|(_, piece)| piece.on_device());
        Ok(comm.routes().contains(&Route::Nccl) && !self.holds_everywhere(comm, !own).await?)
    }

    /// Takes the permit to launch NCCL at the start of each run. Returns `None` unless all ranks get theirs.
    async fn take_permit(&self, comm: &Comm) -> Result<Option<Arc<Permit>>> {
        // Only a single phase with no local work before it qualifies: all ranks start their runs in the same order, but
        // may reach the later phases of different runs in any order.
        let is_plain = matches!(&self.phases[..], [only] if only.before.is_empty());
        if !self.holds_everywhere(comm, is_plain).await? {
            return Ok(None);
        }
        let permit = comm.nccl_comm()?.and_then(Permit::take);
        self.holds_everywhere(comm, permit.is_some()).await.map(|all_have| permit.filter(|_| all_have))
    }

    async fn holds_everywhere(&self, comm: &Comm, holds_here: bool) -> Result<bool> {
        let agreement = Agreement { min: holds_here.into(), ..Agreement::default() };
        Ok(comm.vote(self.key, "prepare", Ok(agreement)).await?.min == 1)
    }

    /// Runs the schedule once, as a future that can overlap with other work.
    pub async fn run_async(&mut self, comm: &Comm) -> Result<()> {
        for Phase { before, pieces, prepared } in &mut self.phases {
            before.run(comm).await?;
            match prepared {
                Some(prepared) => prepared.run_async().await?,
                None => exchange_with_leader(comm, self.key, &pieces.send, &pieces.recv).await?,
            }
        }
        self.after.run(comm).await
    }

    /// Runs the schedule once, blocking.
    pub fn run(&mut self, comm: &Comm) -> Result<()> {
        let work = |work: &mut LocalWork<'a>| {
            if work.is_empty() { Ok(()) } else { progress::block_on(work.run(comm)) }
        };
        for Phase { before, pieces, prepared } in &mut self.phases {
            work(before)?;
            match prepared {
                Some(prepared) => prepared.run()?,
                None => progress::block_on(exchange_with_leader(comm, self.key, &pieces.send, &pieces.recv))?,
            }
        }
        work(&mut self.after)
    }
}
