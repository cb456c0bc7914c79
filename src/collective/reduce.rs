//! Reductions.
//!
//! Rankweave's own algorithm is a reduce-scatter and then a gather. Each rank receives its share of every rank's data,
//! and combines those in order of rank, on the host or the device, wherever the data is. The smallest data goes
//! whole to every rank instead, which saves the gather. A blocking call leaves the
//! work to NCCL or MPI where they do it better.

use std::any::type_name;

use super::bound_schedule::BoundSchedule;
use super::native::Delegable;
use super::parts::Parts;
use super::pieces::Pieces;
use super::send_recv::SendRecv;
use super::shortcut::call_blocking;
use super::sizes::{MOST_IN_VOTE, Moves, SizedCall};
use crate::comm::Comm;
use crate::device::{Folding, View, ViewMut};
use crate::element::{Fold, Reducible, Reduction};
use crate::error::{Error, Result, ensure};
use crate::memory::{Copies, Region};
use crate::transport::{Key, Native, ShmCollectives, Signature};

/// The fewest bytes in a share. A smaller one is not worth its messages, so small data is combined by fewer ranks.
const LEAST_SHARE: usize = 16 << 10;

/// Up to this many bytes, one rank combines all the data of ranks that share a GPU. It needs room for all of theirs.
const MOST_ON_ONE_RANK: usize = 16 << 20;

/// A reduction of elements of one type.
#[derive(Clone, Copy)]
pub(crate) struct Combine {
    fold: Fold,
    size: usize,
    name: &'static str,
}

impl Combine {
    pub fn of<T: Reducible>(reduction: Reduction) -> Self {
        Self { fold: Fold::of::<T>(reduction), size: size_of::<T>(), name: type_name::<T>() }
    }

    #[inline]
    fn check(self) -> Result<()> {
        let reduction = self.fold.reduction;
        ensure!(
            self.size == self.fold.size() || reduction == Reduction::Sum,
            "complex numbers have no {reduction:?}, only a Sum"
        );
        Ok(())
    }

    fn call(self, root: Option<usize>, data: Region<'_>) -> String {
        let to = root.map_or("all".into(), |root| format!("rank {root}"));
        format!("reduce({:?} of {} {} to {to})", self.fold.reduction, data.len() / self.size, self.name)
    }

    #[inline]
    fn check_in_place(self, comm: &Comm, root: Option<usize>, data: Region<'_>) -> Result<()> {
        ensure!(
            data.is_contiguous(),
            "the data of a reduction cannot have gaps, unless it is given as an array"
        );
        self.check().and(comm.check_rank("root", root.unwrap_or(0))).and(comm.device().check_owns(data))
    }

    /// Adds the reduce-scatter step: sends `shares`, and receives from every rank as much as `result` holds. Returns
    /// the rows that those land in, which are in the same kind of memory as `result`.
    fn scatter<'a>(
        comm: &Comm,
        schedule: &mut BoundSchedule<'a>,
        shares: Pieces<'a>,
        result: Region<'a>,
    ) -> Result<Vec<Region<'a>>> {
        let len = result.len();
        let room = schedule.allocate(comm, result.on_device(), len.saturating_mul(comm.size()))?;
        let rows = Vec::from_iter((0..comm.size()).map(|rank| room.bytes(rank * len..(rank + 1) * len)));
        schedule.add_phase(SendRecv { send: shares, recv: rows.iter().copied().enumerate().collect() });
        Ok(rows)
    }

    /// Adds the combining of `rows` into `result`.
    fn combine<'a>(self, schedule: &mut BoundSchedule<'a>, rows: Vec<Region<'a>>, result: Region<'a>) {
        let (first, has_gaps) = (rows[0], !result.is_contiguous());
        if !result.is_empty() {
            schedule
                .after
                .fold(vec![Folding { to: if has_gaps { first } else { result }, terms: rows }], self.fold);
        }
        if has_gaps {
            schedule.after.copy(Copies::one(first, result));
        }
    }

    /// The schedule of a reduction in place, on `root` or else on all ranks.
    fn schedule<'a>(
        self,
        comm: &Comm,
        key: Key,
        root: Option<usize>,
        data: Region<'a>,
    ) -> Result<BoundSchedule<'a>> {
        let (me, size, len, mut schedule) = (comm.rank(), comm.size(), data.len(), BoundSchedule::new(key));
        let wanting = || (0..size).filter(move |&rank| root.is_none_or(|root| root == rank));
        let wants = root.is_none_or(|root| root == me);
        // Ranks that share a GPU would take turns on it, which costs more than the first of them doing all the work.
        let has_one_gpu = comm.team().len() == size && len <= MOST_ON_ONE_RANK;
        if len.saturating_mul(size) <= LEAST_SHARE && !has_one_gpu {
            let result = if wants { data } else { data.bytes(0..0) };
            let rows =
                Self::scatter(comm, &mut schedule, wanting().map(|rank| (rank, data)).collect(), result)?;
            self.combine(&mut schedule, rows, result);
            return Ok(schedule);
        }
        let each = if has_one_gpu { len } else { len.div_ceil(size) }.max(LEAST_SHARE).next_multiple_of(256);
        let share = |rank: usize| data.bytes(len.min(rank * each)..len.min((rank + 1) * each));
        let shares: Pieces<'a> = (0..len.div_ceil(each)).map(|rank| (rank, share(rank))).collect();
        let rows = Self::scatter(comm, &mut schedule, shares.clone(), share(me))?;
        let combined = rows[0];
        self.combine(&mut schedule, rows, combined);
        let send = wanting().map(|rank| (rank, combined)).collect();
        schedule.add_phase(SendRecv { send, recv: if wants { shares } else { Vec::new() } });
        Ok(schedule)
    }

    /// Checks a reduction in place on all ranks.
    pub(super) async fn set_up<'a>(
        self,
        comm: &Comm,
        key: Key,
        root: Option<usize>,
        data: Region<'a>,
        moves: Moves,
    ) -> Result<BoundSchedule<'a>> {
        let schedule =
            self.check_in_place(comm, root, data).and_then(|()| self.schedule(comm, key, root, data));
        let call = SizedCall { name: "reduce", text: &self.call(root, data), unit: self.size, moves };
        BoundSchedule::checked(schedule, comm, key, call).await
    }

    /// Reduces in place, on `root` or else on all ranks, and blocks.
    pub(super) fn reduce(self, comm: &Comm, root: Option<usize>, data: Region<'_>) -> Result<()> {
        let is_sound = self.check_in_place(comm, root, data).is_ok();
        let signature = Signature::Reduce { fold: self.fold, unit: self.size, root };
        let shortcut = |shm: &ShmCollectives, key| match is_sound {
            true => shm.reduce(comm.engine(), key, signature, data),
            false => shm.decline(comm.engine(), key),
        };
        call_blocking(comm, "reduce", shortcut, |key| self.reduce_generally(comm, key, root, data))
    }

    /// Joins a blocking reduction only to make it fail on all ranks. Whichever way they take, it starts with a vote.
    pub(super) fn refuse(comm: &Comm, failure: Error) -> Result<()> {
        let vote = |key| crate::progress::block_on(comm.confirm(key, "reduce", Err(failure)));
        call_blocking(comm, "reduce", |shm, key| shm.decline(comm.engine(), key), vote)
    }

    #[inline(never)]
    fn reduce_generally(self, comm: &Comm, key: Key, root: Option<usize>, data: Region<'_>) -> Result<()> {
        let buffers =
            self.check_in_place(comm, root, data).ok().map(|()| SendRecv { send: data, recv: data });
        let (call, native) = (&self.call(root, data), Native::Reduce(self.fold, root));
        let is_tiny = data.len().saturating_mul(comm.size()) <= MOST_IN_VOTE;
        Delegable { call, native, buffers, is_tiny }.run(
            comm,
            key,
            self.set_up(comm, key, root, data, Moves::Now),
        )
    }

    /// Checks a reduce_scatter on all ranks.
    pub(super) async fn set_up_scatter<'a>(
        self,
        comm: &Comm,
        key: Key,
        SendRecv { send, recv }: SendRecv<Region<'a>>,
        parts: &Parts,
        moves: Moves,
    ) -> Result<BoundSchedule<'a>> {
        let schedule = self.check().and(comm.device().check_owns(recv)).and_then(|()| {
            let mut schedule = BoundSchedule::new(key);
            let rows =
                Self::scatter(comm, &mut schedule, parts.cut(send, self.size, comm.size(), "send")?, recv)?;
            self.combine(&mut schedule, rows, recv);
            Ok(schedule)
        });
        let name = &format!("reduce_scatter of {} by {:?}", self.name, self.fold.reduction);
        let text = &format!("{name}({}-byte elements)", self.size);
        BoundSchedule::checked(schedule, comm, key, SizedCall { name, text, unit: self.size, moves }).await
    }
}

impl Comm {
    /// Combines all ranks' `data`, element by element, into that of `root`. The others' stays.
    pub fn reduce<'a, T: Reducible>(
        &self,
        root: usize,
        data: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        Combine::of::<T>(reduction).reduce(self, Some(root), data.into().region())
    }

    /// Combines all ranks' `data`, element by element, in place on all of them.
    ///
    /// ```no_run
    /// # let comm = rankweave::Comm::init(&Default::default())?;
    /// let mut energy = [0.5 * comm.rank() as f64];
    /// comm.all_reduce(&mut energy, rankweave::Reduction::Sum)?;
    /// # Ok::<(), rankweave::Error>(())
    /// ```
    pub fn all_reduce<'a, T: Reducible>(
        &self,
        data: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        Combine::of::<T>(reduction).reduce(self, None, data.into().region())
    }

    /// Combines the parts that all ranks' `send` have for this rank into `recv`.
    pub fn reduce_scatter<'a, T: Reducible>(
        &self,
        send: impl Into<View<'a, T>>,
        parts: impl Into<Parts>,
        recv: impl Into<ViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let (send, parts, recv) = (send.into().region(), parts.into(), recv.into().region());
        let (combine, each) = (Combine::of::<T>(reduction), parts.range(0).len());
        // All ranks have the same counts, and so agree on whether they are equal.
        let is_even = (0..self.size()).all(|rank| parts.range(rank).len() == each);
        let is_plain = parts == Parts::counts(&vec![each; self.size()])
            && recv.len() / combine.size == each
            && send.len() == recv.len() * self.size();
        let call = &format!(
            "reduce_scatter({reduction:?} of {:?} {} each)",
            (is_even && !parts.counts_rows()).then_some(each),
            combine.name
        );
        let (buffers, native) = (SendRecv { send, recv }, Native::ReduceScatter(combine.fold));
        let _alone = self.exclude_other_threads("reduce_scatter")?;
        let key = self.next_key();
        let set_up = combine.set_up_scatter(self, key, buffers, &parts, Moves::Now);
        let buffers = (is_plain && combine.check().is_ok()).then_some(buffers);
        Delegable { call, native, buffers, is_tiny: false }.run(self, key, set_up)
    }
}
