//! all_to_allv with its counts in device memory.

use bytemuck::{Pod, Zeroable};

use super::fault::{Fault, FaultKind, FaultRecord};
use super::sharing::{Buffers, Kernels, Request, Sharing};
use super::site::{Site, Span, array, blocks, copy_bytes, function};
use crate::comm::Comm;
use crate::device::{BLOCKS, BuiltIn, Function, Launch};
use crate::error::{Result, ensure};
use crate::memory::Region;
use crate::transport::Script;

/// A block copies so much at a time.
const PIECE_BYTES: usize = 32 << 10;

pub(crate) struct CountedAllToAllv<'a> {
    /// The elements in a row, and the bytes in an element.
    pub width: usize,
    pub size: usize,
    pub send: Region<'a>,
    pub recv: Region<'a>,
    /// An `i64` for each rank.
    pub send_counts: Region<'a>,
    pub recv_counts: Region<'a>,
}

impl<'a> CountedAllToAllv<'a> {
    fn buffers(&self, ranks: usize) -> Result<Buffers<Region<'a>>> {
        ensure!(self.width > 0, "a row needs at least one element");
        for (name, buffer) in [("send", self.send), ("receive", self.recv)] {
            let len = buffer.len() / self.size;
            ensure!(
                len.is_multiple_of(self.width),
                "the {name} buffer's {len} elements are not rows of {}",
                self.width
            );
        }
        for (name, counts) in [("send", self.send_counts), ("receive", self.recv_counts)] {
            ensure!(
                counts.len() == 8 * ranks,
                "there are {} {name} counts for {ranks} ranks",
                counts.len() / 8
            );
        }
        let (list, weights) = (self.send_counts, Region::of(&[]));
        Ok(Buffers { list, source: self.send, weights, target: self.recv, counts: self.recv_counts })
    }

    pub(super) fn set_up(self, comm: &Comm, guard: Result<usize>) -> Result<(Script<'a>, FaultRecord)> {
        let (ranks, row_bytes) = (comm.size(), self.width.saturating_mul(self.size));
        let request = Request {
            name: "all_to_allv_counted",
            arguments: format!("rows of {} elements of {} bytes", self.width, self.size),
            buffers: self.buffers(ranks),
            guard,
            row_bytes,
            token_bytes: 8,
        };
        let sharing = Sharing::new(comm, request)?;
        sharing.finish([self.send, self.recv].map(|buffer| buffer.len() / row_bytes), |sharing, site| {
            let moves = sharing.scratch((1 + site.served) * ranks * size_of::<Move>())?;
            let plan = PlanMoves { site, faults: sharing.scratch(ranks * Fault::BYTES)?, moves };
            let mut before_mpi = vec![sharing.binder.bind(plan)?];
            if !sharing.far_ranks().is_empty() {
                before_mpi.push(sharing.binder.bind(MakeMoves {
                    moves,
                    count: ranks,
                    most_bytes: self.send.len(),
                })?);
            }
            let delivery = MakeMoves {
                moves: moves + ranks * size_of::<Move>(),
                count: site.served * ranks,
                most_bytes: sharing.lens[site.served()].iter().map(|lens| lens.target).sum(),
            };
            Ok(Kernels { before_mpi, delivery: sharing.binder.bind(delivery)? })
        })
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Move {
    from: usize,
    to: usize,
    len: usize,
}

/// Checks all ranks' counts, and lists what is to be copied. After a fault that is nothing, and the received counts are 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PlanMoves {
    site: Site,
    /// Room for a fault of each rank.
    faults: usize,
    /// One into the outbox for each rank, and then one from each rank for each that is served.
    moves: usize,
}

fn sum(counts: impl Iterator<Item = i64>) -> usize {
    counts.fold(0, |sum, count| sum.saturating_add(count.max(0) as usize))
}

impl PlanMoves {
    fn check(&self, count: impl Fn(usize, usize) -> i64, rank: usize) -> Option<Fault> {
        let (party, mut ranks) = (self.site.party(rank), 0..self.site.ranks);
        let fault = |kind, value, limit| Some(Fault { kind, rank, value, limit });
        let sent = sum(ranks.clone().map(|peer| count(rank, peer)));
        let due = sum(ranks.clone().map(|peer| count(peer, rank)));
        match ranks.find(|&peer| count(rank, peer) < 0) {
            Some(peer) => fault(FaultKind::NegativeCount, count(rank, peer) as usize, peer),
            None if sent > party.source_rows => fault(FaultKind::SendsTooMuch, sent, party.source_rows),
            None if due > party.target_rows => fault(FaultKind::ReceivesTooMuch, due, party.target_rows),
            None => None,
        }
    }
}

impl BuiltIn for PlanMoves {
    fn function(&self) -> Function {
        function("plan_moves")
    }

    fn launch(&self) -> Launch {
        blocks(1)
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(self).into()
    }

    unsafe fn run_on_host(&self) {
        let site @ Site { ranks, me, row_bytes, .. } = self.site;
        // SAFETY, for all blocks: passed on to the caller.
        let counts = &*unsafe { array::<i64>(site.lists, ranks * ranks) };
        let (packing, delivery) =
            unsafe { array::<Move>(self.moves, (1 + site.served) * ranks) }.split_at_mut(ranks);
        let (count, is_live) = (|from: usize, to: usize| counts[from * ranks + to], site.is_live());
        let fault = (0..ranks).find_map(|rank| self.check(count, rank));
        fault.filter(|_| is_live).inspect(|&fault| site.report(fault));
        // Both boxes are laid out as the buffers that they stand for.
        let span = |from: usize, to: usize| {
            if fault.is_some() || !is_live {
                return Span::default();
            }
            let len = count(from, to) as usize * row_bytes;
            let sent_at = sum((0..to).map(|peer| count(from, peer))) * row_bytes;
            Span {
                sent_at,
                sent: len,
                due_at: sum((0..from).map(|peer| count(peer, to))) * row_bytes,
                due: len,
            }
        };
        packing.fill(Move::default());
        for rank in (0..ranks).filter(|&rank| site.is_far(rank)) {
            let (Span { sent_at, sent, .. }, incoming) = (span(me, rank), span(rank, me));
            packing[rank] =
                Move { from: site.party(me).source + sent_at, to: site.outbox + sent_at, len: sent };
            site.set_span(rank, Span { sent_at, sent, ..incoming });
        }
        for (pair, next) in delivery.iter_mut().enumerate() {
            let (from, to) = (pair % ranks, site.first_served + pair / ranks);
            let Span { sent_at, due_at, due, .. } = span(from, to);
            let source =
                if site.is_far(from) { site.inbox + due_at } else { site.party(from).source + sent_at };
            *next = Move { from: source, to: site.party(to).target + due_at, len: due };
            if is_live {
                (unsafe { array(site.party(to).counts, ranks) })[from] = (due / row_bytes) as i64;
            }
        }
    }
}

struct MakeMoves {
    moves: usize,
    count: usize,
    /// What they can come to in all.
    most_bytes: usize,
}

impl BuiltIn for MakeMoves {
    fn function(&self) -> Function {
        function("make_moves")
    }

    fn launch(&self) -> Launch {
        blocks((self.most_bytes / PIECE_BYTES + self.count).min(BLOCKS))
    }

    fn parameter(&self) -> Vec<u8> {
        bytemuck::bytes_of(&[self.moves, self.count, PIECE_BYTES]).into()
    }

    unsafe fn run_on_host(&self) {
        // SAFETY: passed on to the caller.
        unsafe {
            array::<Move>(self.moves, self.count)
                .iter()
                .for_each(|next| copy_bytes(next.from, next.to, next.len))
        };
    }
}
