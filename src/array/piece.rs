//! One rank's piece of an array of any number of dimensions, whatever its element type, and the shuffles that move it.

use std::ops::Range;

use crate::collective::{SendRecv, Share, Shuffle};
use crate::comm::{Agreement, Comm};
use crate::error::{Result, ensure};
use crate::layout::{Decomposition, Series, Starts, Wanted};
use crate::memory::{Dim, Region, Strided};
use crate::progress;

/// The most axes whose order fits a vote, at four bits each. More travel in row-major order.
const MOST_VOTED_AXES: usize = 14;

/// A borrow of this rank's piece of a distributed array. Like a `Tile`, it does not say whether that is exclusive.
#[derive(Clone, Debug)]
pub(crate) struct Piece<'a> {
    pub comm: Comm,
    pub cut: Decomposition,
    /// With the ghost cells.
    pub memory: Strided<'a>,
    /// The ghost cells on either side of each axis.
    pub ghosts: Vec<usize>,
    /// The axes from the slowest in memory to the fastest, on most ranks. All have the same list.
    pub(super) order: Vec<usize>,
}

/// A shuffle, or why there is none, with the text by which the ranks see that they make the same call.
pub(crate) struct Move<'a> {
    pub call: String,
    pub shuffle: Result<Shuffle<'a>>,
}

impl Move<'_> {
    /// Every rank must call it.
    pub fn run(self, comm: &Comm) -> Result<()> {
        Shuffle::run(self.shuffle, &self.call, comm)
    }
}

/// A rank's proposal for the order of the axes. The least wins, which is one from the ranks with the most long axes.
fn proposal(memory: &Strided<'_>) -> u64 {
    if memory.is_empty() || memory.dims.len() > MOST_VOTED_AXES {
        return u64::MAX;
    }
    let short_axes = memory.dims.iter().filter(|dim| dim.len == 1).count();
    memory.memory_order().iter().fold(short_axes as u64, |bits, &axis| bits << 4 | axis as u64)
}

fn proposed_order(proposal: u64, axes: usize) -> Vec<usize> {
    let axis = |place: usize| {
        if proposal == u64::MAX { place } else { (proposal >> (4 * (axes - 1 - place))) as usize & 15 }
    };
    (0..axes).map(axis).collect()
}

/// The elements of `memory` that one side of a block stands for, with the axes in `order`.
fn elements<'a>(
    memory: &Strided<'a>,
    block: &[Series],
    side: fn(&Series) -> Starts,
    order: &[usize],
) -> Strided<'a> {
    let mut array = Strided { dims: Vec::with_capacity(2 * order.len()), ..*memory };
    for &axis in order {
        let (series, stride) = (&block[axis], memory.dims[axis].stride);
        let Starts { first, step } = side(series);
        assert!(first + (series.count - 1) * step + series.len <= memory.dims[axis].len);
        array.address = array.address.wrapping_add_signed(first as isize * stride);
        array.dims.push(Dim { len: series.count, stride: step as isize * stride });
        array.dims.push(Dim { len: series.len, stride });
    }
    array
}

/// The elements of `memory` that one side of these blocks stands for, unless there are none.
pub(super) fn share<'a, 'b>(
    peer: usize,
    blocks: impl IntoIterator<Item = &'b Vec<Series>>,
    memory: &Strided<'a>,
    side: fn(&Series) -> Starts,
    order: &[usize],
) -> Option<Share<'a>> {
    let arrays = Vec::from_iter(blocks.into_iter().map(|block| elements(memory, block, side, order)));
    (!arrays.is_empty()).then_some(Share { peer, arrays })
}

impl<'a> Piece<'a> {
    /// Every rank must call it, and if `memory` is an error on one rank it fails on all.
    pub fn adopt(comm: &Comm, cut: &Decomposition, ghosts: &[usize], memory: Strided<'a>) -> Result<Self> {
        let fits = (|| {
            let (own, ranks) = (cut.piece_shape(comm.rank()), cut.ranks());
            ensure!(
                ranks == comm.size(),
                "an array of {cut} needs {ranks} ranks, and there are {}",
                comm.size()
            );
            ensure!(
                ghosts.len() == own.len(),
                "the ghost cells {ghosts:?} are not one width for each of {} axes",
                own.len()
            );
            for (index, axis) in cut.axes().iter().enumerate() {
                ensure!(
                    ghosts[index] == 0 || axis.is_in_order(),
                    "axis {index} is cyclic, and so cannot have ghost cells"
                );
            }
            let padded =
                own.iter().zip(ghosts).map(|(len, width)| len.saturating_add(width.saturating_mul(2)));
            let (padded, given) = (Vec::from_iter(padded), memory.shape());
            let with_ghosts = if padded == own { "" } else { " with its ghost cells" };
            ensure!(
                given == padded,
                "the array is {given:?}, but this rank's piece{with_ghosts} is {padded:?}"
            );
            comm.device().check_owns(memory.home)
        })();
        let call =
            format!("an array of {cut}, with {}-byte elements and {ghosts:?} ghost cells", memory.size);
        let agreement = fits.map(|()| Agreement { min: proposal(&memory), ..Agreement::default() });
        let least = progress::block_on(comm.vote(comm.next_key(), &call, agreement))?.min;
        let order = proposed_order(least, ghosts.len());
        Ok(Self { comm: comm.clone(), cut: cut.clone(), memory, ghosts: ghosts.into(), order })
    }

    /// An array of one element, which is rank 0's `element`.
    pub fn on_first(comm: &Comm, element: Region<'a>) -> Result<Self> {
        let cut = Decomposition::along(&[1], 0, comm.size())?;
        let memory = Strided::dense(element, &cut.piece_shape(comm.rank()), element.len());
        Ok(Self { comm: comm.clone(), cut, memory, ghosts: vec![0], order: vec![0] })
    }

    /// The same piece, with axis `axes[i]` as axis `i`.
    pub fn permuted(&self, axes: &[usize]) -> Result<Self> {
        let cut = self.cut.permuted_axes(axes)?;
        let renamed = |old: &usize| axes.iter().position(|axis| axis == old).expect("it is a permutation");
        Ok(Self {
            comm: self.comm.clone(),
            cut,
            memory: self.memory.permuted(axes),
            ghosts: axes.iter().map(|&axis| self.ghosts[axis]).collect(),
            order: self.order.iter().map(renamed).collect(),
        })
    }

    /// The memory without the ghost cells.
    pub fn interior(&self) -> Strided<'a> {
        self.ghosts.iter().enumerate().fold(self.memory.clone(), |memory, (axis, &width)| {
            let end = memory.dims[axis].len - width;
            memory.part(axis, width..end)
        })
    }

    /// The shares by which each rank gets what it has `wanted` of the array, but only the blocks that `matters` allows
    /// between a rank and itself. This rank's go to `memory`. Elements travel with their axes in `order`.
    fn shares(
        &self,
        wanted: impl Fn(usize) -> Option<Wanted>,
        memory: &Strided<'a>,
        order: &[usize],
        matters: impl Fn(&[Series]) -> bool,
    ) -> SendRecv<Vec<Share<'a>>> {
        let (me, interior, own) = (self.comm.rank(), self.interior(), wanted(self.comm.rank()));
        let share =
            |peer: usize, blocks: Vec<Vec<Series>>, memory: &Strided<'a>, side: fn(&Series) -> Starts| {
                share(peer, blocks.iter().filter(|block| peer != me || matters(block)), memory, side, order)
            };
        let sent =
            |peer| share(peer, wanted(peer)?.found_in(&self.cut, me), &interior, |series| series.source);
        let received =
            |peer| share(peer, own.as_ref()?.found_in(&self.cut, peer), memory, |series| series.target);
        let peers = 0..self.comm.size();
        SendRecv {
            send: peers.clone().filter_map(sent).collect(),
            recv: peers.filter_map(received).collect(),
        }
    }

    /// Overwrites the interior of `to` with that of this.
    pub fn redistribution(&self, to: &Piece<'a>) -> Move<'a> {
        let shuffle = (|| {
            let (given, own) = (self.cut.shape(), to.cut.shape());
            ensure!(given == own, "an array of {given:?} cannot be assigned to one of {own:?}");
            ensure!(self.comm.is(&to.comm), "both arrays must be on one communicator");
            // In the target's order, a sender that has to pack transposes as well, and the receiver need not unpack.
            let shares =
                self.shares(|rank| Some(Wanted::piece(&to.cut, rank)), &to.interior(), &to.order, |_| true);
            Ok(Shuffle { shares, is_in_place: self.memory.may_overlap(&to.memory) })
        })();
        let call = format!(
            "redistribute({} to {} as {:?}, {}-byte elements)",
            self.cut, to.cut, to.order, to.memory.size
        );
        Move { call, shuffle }
    }

    /// Fills the ghost cells, corners included, from the ranks that own those elements.
    pub fn halo_exchange(&self, periodic: &[bool]) -> Move<'a> {
        let Self { cut, memory, ghosts, order, .. } = self;
        let shuffle = (|| {
            ensure!(
                periodic.len() == ghosts.len(),
                "{periodic:?} does not say for each of {} axes whether it is periodic",
                ghosts.len()
            );
            let wanted = |rank| Some(Wanted::piece_with_ghosts(cut, rank, ghosts, periodic));
            let is_ghost = |block: &[Series]| {
                block
                    .iter()
                    .zip(ghosts)
                    .any(|(series, width)| series.target.first != series.source.first + width)
            };
            Ok(Shuffle { shares: self.shares(wanted, memory, order, is_ghost), is_in_place: false })
        })();
        let call = format!(
            "exchange_halo({ghosts:?} of {cut} as {order:?}, periodic: {periodic:?}, {}-byte elements)",
            memory.size
        );
        Move { call, shuffle }
    }

    /// Gives each rank the block `blocks[rank]` of the array, if it has one, in `memory`.
    pub fn gathering(&self, blocks: &[Option<Vec<Range<usize>>>], memory: &Strided<'a>) -> Shuffle<'a> {
        let wanted = |rank: usize| blocks[rank].as_deref().map(Wanted::block);
        let order = Vec::from_iter(0..self.ghosts.len());
        Shuffle { shares: self.shares(wanted, memory, &order, |_| true), is_in_place: false }
    }

    /// The reverse of [`gathering`](Self::gathering).
    pub fn scattering(&self, blocks: &[Option<Vec<Range<usize>>>], memory: &Strided<'a>) -> Shuffle<'a> {
        let SendRecv { send, recv } = self.gathering(blocks, memory).shares;
        Shuffle { shares: SendRecv { send: recv, recv: send }, is_in_place: false }
    }
}
