//! From a matrix argument of the PBLAS to a view.
//!
//! A source process of -1 means that every process row, or column, has a whole copy. Each then stands for a share
//! of it, and a result's shares are passed round afterwards.

use rankweave::{Comm, DistView, DistViewMut, Result, Scalar};

use crate::blacs::Context;
use crate::descriptor::{Given, Local, Side, layout};

/// A side as a matrix of its own, if the process `at` is to stand for the share of the one `shift` before it.
/// Also returns the local index at which that starts.
fn share(side: Side, at: usize, shift: usize) -> (Side, usize) {
    if side.source.is_some() {
        return (Side { whole: side.offset + side.len, ..side }, 0);
    }
    let block = side.len.div_ceil(side.procs).max(1);
    let start = side.offset + block * ((at + side.procs - shift) % side.procs);
    (Side { whole: side.len, offset: 0, first: block, block, source: Some(shift), ..side }, start)
}

pub struct Operand<T> {
    data: *mut T,
    sides: [Side; 2],
    at: [usize; 2],
    local: Local,
}

impl<T: Scalar> Operand<T> {
    /// `None` if ScaLAPACK would refuse it on all ranks.
    pub unsafe fn new(context: &Context, given: Given<T>, shape: [usize; 2]) -> Option<Self> {
        // SAFETY: see the crate's contract.
        let entries = unsafe { given.entries() }.filter(|entries| entries[1] == context.number)?;
        let (place, data) = (context.place, given.data);
        let sides =
            Side::both(&entries, given.start, shape, place.grid).filter(|&sides| layout(sides).is_ok())?;
        Some(Self { data, sides, at: place.at, local: Local::new(data, sides, entries[10], place) })
    }

    /// Whether this rank can write it while it reads `inputs`: all have sound leading dimensions, and it overlaps none.
    pub fn can_be_made_from(&self, inputs: &[&Self]) -> bool {
        self.local.is_sound
            && inputs.iter().all(|input| input.local.is_sound && !input.local.overlaps(&self.local))
    }

    /// Whether each process has the same elements of both. It may miss a case, but all ranks find the same.
    pub fn lies_like(&self, other: &Self) -> bool {
        let cut = |side: Side| (side.procs > 1).then_some((side.offset, side.first, side.block, side.source));
        self.sides.map(cut) == other.sides.map(cut)
    }

    /// The sub-matrix. Every rank must call it. An input goes through this too, and is then only read.
    pub unsafe fn view<'a>(&self, comm: &'a Comm) -> Result<DistViewMut<'a, T>> {
        // SAFETY: passed on to the caller.
        unsafe { self.shifted(comm, [0; 2]) }
    }

    /// See [`share`] for `shifts`.
    unsafe fn shifted<'a>(&self, comm: &'a Comm, shifts: [usize; 2]) -> Result<DistViewMut<'a, T>> {
        let [(rows, down), (cols, across)] =
            [0, 1].map(|dim| share(self.sides[dim], self.at[dim], shifts[dim]));
        let lead = self.local.pitch / size_of::<T>();
        let (stored, start) =
            (layout([rows, cols])?.transposed(), self.data.wrapping_add(down + across * lead));
        // SAFETY: see the crate's contract.
        Ok(unsafe { DistViewMut::from_raw_parts(comm, &stored, start, lead) }?
            .t()
            .block(rows.offset.., cols.offset..))
    }

    /// Completes each copy of a replicated result from `shares`, which is its [`view`](Self::view). Every rank must call it.
    pub unsafe fn replicate(&self, comm: &Comm, shares: DistView<'_, T>) -> Result<()> {
        let [down, across] = self.sides.map(|side| if side.source.is_none() { side.procs } else { 1 });
        // SAFETY: passed on to the caller. Each shift gives a rank other elements.
        (1..down * across).try_for_each(|shift| {
            unsafe { self.shifted(comm, [shift / across, shift % across]) }?.assign(shares.clone())
        })
    }
}
