//! Summarises the lines of both operands where they lie, and merges the parts that different ranks hold.

use std::ops::Range;

use super::summary::{Pass, Summary, summarise};
use crate::collective::{Pieces, exchange};
use crate::comm::Comm;
use crate::device::{Allocation, Device, Queue};
use crate::error::Result;
use crate::layout::Side;
use crate::linalg::channel::event_done;
use crate::linalg::lines::Lines;
use crate::linalg::roles::PerOperand;
use crate::linalg::workspace::saturating_product;
use crate::memory::{Copies, Region, Space};
use crate::progress;

const SIZE: usize = size_of::<Summary>();

/// The host memory that a survey and its scaling take on a rank that has this many lines in all.
pub(in crate::linalg) fn survey_memory(lines: usize) -> usize {
    // The summaries, those that peers send, the guard's notes, and the shifts.
    saturating_product([lines, 2 * SIZE + 32 + size_of::<i32>()])
}

/// A summary for each of some lines, in pinned memory.
pub(super) struct Summaries(Allocation);

impl Summaries {
    pub fn new(device: &Device, lines: usize) -> Result<Self> {
        Allocation::new(device, Space::Host, saturating_product([lines, SIZE])).map(Self)
    }

    /// # Safety
    /// They must have been written, and no work that writes them may be queued.
    pub unsafe fn as_slice(&self) -> &[Summary] {
        // SAFETY: passed on to the caller.
        unsafe { self.0.as_slice() }
    }

    pub fn of(&self, lines: Range<usize>) -> Region<'_> {
        self.0.region().bytes(lines.start * SIZE..lines.end * SIZE)
    }
}

/// Queues `passes` over lines in the queue's memory, which leave their results in `results` on the host.
///
/// A device works in `scratch`, on as many lines at a time as that holds. The host needs none.
pub(super) fn queue_passes<'a>(
    queue: &mut Queue<'_, 'a>,
    passes: &[Pass],
    (lines, whole_depth): (Lines<'a>, usize),
    results: Region<'a>,
    scratch: Option<Region<'a>>,
) -> Result<()> {
    let at_once = scratch.map_or(lines.count(), |scratch| scratch.len() / SIZE).max(1);
    for first in (0..lines.count()).step_by(at_once) {
        let some = first..lines.count().min(first + at_once);
        let results = results.bytes(some.start * SIZE..some.end * SIZE);
        let summaries = scratch.map_or(results, |scratch| scratch.bytes(0..results.len()));
        if passes[0] == Pass::Extremes {
            queue.zero(summaries)?;
        } else if scratch.is_some() {
            queue.copies(&Copies::one(results, summaries))?;
        }
        for &pass in passes {
            summarise(queue, pass, lines.part(some.clone(), 0..lines.depth()), whole_depth, summaries)?;
        }
        if scratch.is_some() {
            queue.copies(&Copies::one(summaries, results))?;
        }
    }
    Ok(())
}

/// This rank's part of an operand's lines.
pub(in crate::linalg) struct SharedLines<'a> {
    pub lines: Lines<'a>,
    /// The ranks that hold the parts of the same lines, in order of rank. All such groups are of one size.
    pub holders: Vec<usize>,
}

/// The summaries of this rank's lines, over all of their `depth` elements. Every rank must call it.
pub(super) fn survey(
    comm: &Comm,
    operands: &PerOperand<SharedLines<'_>>,
    depth: usize,
) -> Result<PerOperand<Summaries>> {
    let survey = comm.agree_on("gemm", Survey::new(comm, operands, depth))?;
    if operands.a.holders.len() == 1 && operands.b.holders.len() == 1 {
        comm.or_poison(survey.run(&[Pass::Extremes, Pass::Sums]))?;
    } else {
        for pass in [Pass::Extremes, Pass::Sums] {
            comm.or_poison(survey.run(&[pass]))?;
            Side::BOTH.into_iter().try_for_each(|side| survey.merge(side, pass))?;
        }
    }
    Ok(survey.summaries)
}

struct Survey<'s, 'a> {
    comm: &'s Comm,
    operands: &'s PerOperand<SharedLines<'a>>,
    depth: usize,
    summaries: PerOperand<Summaries>,
    /// Receives the holders' summaries of the lines that this rank merges.
    inbox: Summaries,
    scratch: Allocation,
}

impl<'s, 'a> Survey<'s, 'a> {
    fn new(comm: &'s Comm, operands: &'s PerOperand<SharedLines<'a>>, depth: usize) -> Result<Self> {
        /// More lines at a time would gain nothing.
        const MOST_LINES: usize = 1 << 17;
        let device = comm.device();
        let most = |count: fn(&SharedLines<'_>) -> usize| count(&operands.a).max(count(&operands.b));
        let on_device = most(|part| if part.lines.region.on_device() { part.lines.count() } else { 0 });
        let received = most(|part| match part.holders.len() {
            1 => 0,
            holders => part.lines.count().next_multiple_of(holders),
        });
        let room = (device.available_memory() / SIZE).clamp(1, MOST_LINES);
        let summaries = |side: Side| Summaries::new(device, operands[side].lines.count());
        Ok(Self {
            comm,
            operands,
            depth,
            summaries: PerOperand { a: summaries(Side::A)?, b: summaries(Side::B)? },
            inbox: Summaries::new(device, received)?,
            scratch: Allocation::new(device, Space::Device, on_device.min(room) * SIZE)?,
        })
    }

    /// Makes the passes over this rank's elements, and waits for them.
    fn run(&self, passes: &[Pass]) -> Result<()> {
        let device = self.comm.device();
        let (mut device_stream, mut host_stream) = (device.stream()?, device.host_stream()?);
        let (mut on_device, mut on_host) = (device_stream.queue(), host_stream.queue());
        for side in Side::BOTH {
            let lines = self.operands[side].lines;
            let results = self.summaries[side].of(0..lines.count());
            let scratch = lines.region.on_device().then(|| self.scratch.region());
            let queue = if scratch.is_some() { &mut on_device } else { &mut on_host };
            queue_passes(queue, passes, (lines, self.depth), results, scratch)?;
        }
        [on_device.record()?, on_host.record()?]
            .iter()
            .try_for_each(|end| progress::block_on(event_done(end)))
    }

    /// An all_reduce among the holders: each merges a share of the lines, and sends that to the others.
    fn merge(&self, side: Side, pass: Pass) -> Result<()> {
        let (comm, SharedLines { lines, holders }) = (self.comm, &self.operands[side]);
        if holders.len() == 1 {
            return Ok(());
        }
        let (count, step) = (lines.count(), lines.count().div_ceil(holders.len()));
        let share = |nth: usize| count.min(nth * step)..count.min((nth + 1) * step);
        let own = share(holders.partition_point(|&rank| rank < comm.rank())).len();
        let numbered = || holders.iter().copied().enumerate();
        let shares: Pieces<'_> =
            numbered().map(|(nth, rank)| (rank, self.summaries[side].of(share(nth)))).collect();
        let parts: Pieces<'_> =
            numbered().map(|(nth, rank)| (rank, self.inbox.of(nth * own..(nth + 1) * own))).collect();
        progress::block_on(exchange(comm, comm.next_key(), &shares, &parts))?;

        // SAFETY: the exchange has ended, and the next has not begun.
        let (merged, others) = unsafe { self.inbox.0.as_mut_slice::<Summary>() }.split_at_mut(own);
        for other in others.chunks(own.max(1)).take(holders.len() - 1) {
            merged.iter_mut().zip(other).for_each(|(merged, other)| merged.merge(other, pass));
        }
        let merged: Pieces<'_> = holders.iter().map(|&rank| (rank, self.inbox.of(0..own))).collect();
        progress::block_on(exchange(comm, comm.next_key(), &merged, &shares))
    }
}
