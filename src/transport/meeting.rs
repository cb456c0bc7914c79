//! A shortcut for one all_to_allv of host memory among the ranks of one node.
//!
//! Each rank shows every other where its piece lies, reads the pieces that it is shown, and gives
//! every other its verdict. That is two trips through shared memory. Whatever is out of the ordinary,
//! be it a fault or memory that does not suit, sends all ranks to the general path, which explains it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::engine::Engine;
use super::patience::Patience;
use super::{Counters, Key, Tag, progress};
use crate::device::{Board, BoardName, Region, read_private};
use crate::error::{Result, error};

/// A rank's board has a seat for each rank: these words, and then room for a small piece.
const SEAT: usize = WORDS + MOST_SEATED;
const WORDS: usize = 128;
/// Up to this size, two copies cost less than the system call that reads a peer's memory.
const MOST_SEATED: usize = 8 << 10;
const SHOWN: usize = 0;
const ADDRESS: usize = 1;
const LEN: usize = 2;
/// The bytes in an element, or 0 if the writer cannot take the shortcut.
const UNIT: usize = 3;
/// Twice the call's number, plus 1 if a size was wrong.
const VERDICT: usize = 4;

/// Above this size, memory that can be mapped is copied faster by the general path.
const MOST_MAPPED: usize = 128 << 10;

/// For each rank that has one, in order, its piece.
type Pieces<'a> = [(usize, Region<'a>)];

pub(crate) struct Meeting {
    /// Each rank's board and process.
    boards: Vec<(Board, u32)>,
    /// Each rank's number in the engine.
    members: Vec<usize>,
    me: usize,
}

impl Meeting {
    /// Every rank maps every board, so a meeting is for no more than this many.
    pub const MOST_RANKS: usize = 64;

    pub fn board(ranks: usize) -> Result<(Board, BoardName)> {
        Board::new(ranks * SEAT)
    }

    pub fn new(own: Board, names: &[BoardName], members: Vec<usize>, me: usize) -> Result<Self> {
        let mut own = Some(own);
        let join = |(rank, name): (usize, &BoardName)| {
            Ok((own.take_if(|_| rank == me).map_or_else(|| Board::join(*name), Ok)?, name.arena().process()))
        };
        Ok(Self { boards: names.iter().enumerate().map(join).collect::<Result<_>>()?, members, me })
    }

    fn word(&self, from: usize, to: usize, word: usize) -> &AtomicU64 {
        self.boards[to].0.word(from * SEAT + 8 * word)
    }

    fn room(&self, from: usize, to: usize, len: usize) -> Region<'_> {
        self.boards[to].0.region(from * SEAT + WORDS..from * SEAT + WORDS + len)
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (self.me + 1..self.boards.len()).chain(0..self.me)
    }

    /// Exchanges the pieces to send and to receive. False, on all ranks, if the general path must.
    pub fn exchange(
        &self,
        engine: &Engine,
        key: Key,
        unit: usize,
        pieces: Option<[&Pieces<'_>; 2]>,
    ) -> Result<bool> {
        engine.check_usable()?;
        self.meet(engine, key, unit, pieces).map_err(|failure| {
            self.peers().for_each(|peer| self.word(self.me, peer, SHOWN).store(0, SeqCst));
            engine.fail(failure)
        })
    }

    fn meet(&self, engine: &Engine, key: Key, unit: usize, pieces: Option<[&Pieces<'_>; 2]>) -> Result<bool> {
        let Tag::Collective(number) = key.tag else { unreachable!("a meeting is a collective call") };
        let (me, call) = (self.me, number + 1);
        let suits = |(_, piece): &(usize, Region<'_>)| !piece.on_device() && piece.is_contiguous();
        let is_mapped =
            |(_, piece): &(usize, Region<'_>)| piece.len() > MOST_MAPPED && piece.block().is_some();
        let pieces = pieces.filter(|[sends, receives]| {
            sends.iter().chain(*receives).all(suits) && !sends.iter().any(is_mapped)
        });
        let ([sends, receives], unit) = pieces.map_or(([&[][..]; 2], 0), |pieces| (pieces, unit as u64));
        for peer in self.peers() {
            let piece = piece_of(sends, peer);
            if piece.len() <= MOST_SEATED {
                // SAFETY: the piece is contiguous host memory, and the peer's last verdict freed the room.
                unsafe { piece.copy_on_host(self.room(me, peer, piece.len())) };
            }
            for (word, value) in [(ADDRESS, piece.address() as u64), (LEN, piece.len() as u64), (UNIT, unit)]
            {
                self.word(me, peer, word).store(value, Relaxed);
            }
            self.word(me, peer, SHOWN).store(call, Release);
        }
        let own = [sends, receives].map(|pieces| piece_of(pieces, me));
        if own[0].len() == own[1].len() {
            // SAFETY: both are host memory that this call has borrowed.
            unsafe { own[0].copy_on_host(own[1]) };
        }
        let told = |peer, word| self.word(peer, me, word).load(Acquire);
        if unit == 0
            || !self.wait(engine, key, |peer| told(peer, SHOWN) == call)?
            || self.peers().any(|peer| told(peer, UNIT) != unit)
        {
            return Ok(false);
        }
        let fits = own[0].len() == own[1].len()
            && self.peers().all(|peer| told(peer, LEN) == piece_of(receives, peer).len() as u64);
        for peer in self.peers().filter(|_| fits) {
            let piece = piece_of(receives, peer);
            // SAFETY: the piece is contiguous host memory that this call has borrowed exclusively.
            match piece.len() {
                len @ ..=MOST_SEATED => unsafe { self.room(peer, me, len).copy_on_host(piece) },
                _ => unsafe { read_private(self.boards[peer].1, told(peer, ADDRESS) as usize, piece) }?,
            }
            if told(peer, SHOWN) != call {
                return Err(error!(Timeout, "rank {} gave up on an all_to_allv", self.members[peer]));
            }
        }
        self.peers()
            .for_each(|peer| self.word(me, peer, VERDICT).store(2 * call + u64::from(!fits), Release));
        let is_done = fits
            && self.wait(engine, key, |peer| told(peer, VERDICT) / 2 == call)?
            && self.peers().all(|peer| told(peer, VERDICT) == 2 * call);
        if is_done {
            let bytes_sent =
                sends.iter().map(|(_, piece)| piece.len() as u64).sum::<u64>() - own[0].len() as u64;
            engine.state().report.counters += Counters {
                operations: (sends.len() + receives.len()) as u64,
                bytes_sent,
                ..Counters::default()
            };
        }
        Ok(is_done)
    }

    /// Waits for all peers. False if a vote has begun instead, as any other call begins with one.
    fn wait(&self, engine: &Engine, key: Key, has_come: impl Fn(usize) -> bool) -> Result<bool> {
        for _ in 0..progress::quick_looks() {
            if self.peers().all(&has_come) {
                return Ok(true);
            }
            std::hint::spin_loop();
        }
        let (mut patience, before) =
            (Patience::default(), self.members[self.peers().last().unwrap_or(self.me)]);
        let awaited = || {
            self.peers()
                .filter(|&peer| !has_come(peer))
                .map(|peer| (self.members[peer], "join all_to_allv".into()))
                .collect()
        };
        progress::wait_for(|| {
            let is_voting = engine.state().tables.notes.front((before, key)).is_some();
            if is_voting || self.peers().all(&has_come) {
                return Some(Ok(!is_voting));
            }
            engine.watch(&mut patience, awaited).err().map(Err)
        })
    }
}

fn piece_of<'a>(pieces: &Pieces<'a>, rank: usize) -> Region<'a> {
    pieces.binary_search_by_key(&rank, |(rank, _)| *rank).map_or(Region::of(&[]), |at| pieces[at].1)
}
