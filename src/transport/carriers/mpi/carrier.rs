//! Carries bundles over MPI.
//!
//! Each peer and direction has a channel, on which bundles follow each other in the order that both sides
//! learned from `Start`. A bundle is cut into pieces, a few of which are under way at once. A piece
//! that MPI cannot take as it lies (scattered, strided, or on a device that MPI cannot read) goes
//! through a bounce buffer, and its packing overlaps the sending of the piece before.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::comm::MpiComm;
use super::request::Request;
use crate::device::{Allocation, BounceBuffer, BounceRing, CopyOrder, Device, Packer, Slot};
use crate::error::{Result, error};
use crate::memory::{Region, Space};
use crate::progress::Pace;
use crate::transport::carriers::carrier::{Bundle, Carrier, CarrierArgs, Few, Report};
use crate::transport::transfer::{Direction, Id};

/// The pieces under way on one channel.
const WINDOW: usize = 4;
/// The least that the MPI standard promises.
const LAST_TAG: i32 = 32767;
/// Those before it are the engine's own.
const FIRST_FREE_TAG: i32 = 2;

pub(crate) struct MpiCarrier {
    channels: FxHashMap<Address, Channel>,
    /// Channels that have run empty, kept for their lists.
    spare_channels: Vec<Channel>,
    reserved_tags: FxHashSet<i32>,
    latest_tag: i32,
    port: Port,
}

/// Names a channel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Address {
    peer: usize,
    direction: Direction,
    tag: i32,
}

/// What all channels share.
struct Port {
    comm: Arc<MpiComm>,
    takes_device_memory: bool,
    /// Sends and receives have a stream each, so that the bus works in both directions at once.
    for_sends: Packer,
    for_receives: Packer,
    device: Device,
}

#[derive(Default)]
struct Channel {
    bundles: VecDeque<Remaining>,
    /// A piece that MPI takes as it lies has a buffer of no bytes.
    window: BounceRing<Piece, WINDOW>,
}

/// What is left of a bundle.
struct Remaining {
    ids: Few<Id>,
    /// Last first.
    parts: Few<Region<'static>>,
    /// The bytes of the next part that have been cut off already.
    taken: usize,
    piece: usize,
}

/// As much of a bundle as travels in one MPI message.
struct Piece {
    parts: Few<Region<'static>>,
    len: usize,
    stage: PieceState,
    position: Position,
}

/// Where a piece lies in its bundle.
enum Position {
    /// These transfers end with it.
    Last(Few<Id>),
    /// It shows that the bundle of this transfer is moving.
    Within(Id),
}

enum PieceState {
    /// Waiting for its packing, if any, and then for its turn.
    Before,
    InMpi(Request),
    /// Waiting for its unpacking, if any.
    After,
}

impl MpiCarrier {
    /// The tag of the bundles that the engine has matched.
    pub const MATCHED: i32 = 0;
    /// The tag of the bundles that were matched for NCCL, and that it was too busy to take.
    pub const DIVERTED: i32 = 1;

    pub fn new(comm: MpiComm, device: &Device, takes_device_memory: bool) -> Result<Self> {
        Ok(Self {
            channels: FxHashMap::default(),
            spare_channels: Vec::new(),
            reserved_tags: FxHashSet::default(),
            latest_tag: FIRST_FREE_TAG - 1,
            port: Port {
                comm: comm.into(),
                takes_device_memory,
                for_sends: Packer::new(device.urgent_stream()?, CopyOrder::AtOnce),
                for_receives: Packer::new(device.urgent_stream()?, CopyOrder::AtOnce),
                device: device.clone(),
            },
        })
    }

    /// Whether MPI can be given this memory as it lies.
    pub fn takes(&self, region: &Region<'_>) -> bool {
        self.port.takes(region)
    }

    /// A tag under which this rank receives nothing else until it is released.
    pub fn reserve_tag(&mut self) -> Result<i32> {
        let mut tags = (self.latest_tag + 1..=LAST_TAG).chain(FIRST_FREE_TAG..=self.latest_tag);
        let free = tags.find(|&tag| self.reserved_tags.insert(tag));
        self.latest_tag = free.ok_or_else(|| {
            error!(OutOfMemory, "a rank can keep {} prepared exchanges at most", self.reserved_tags.len())
        })?;
        Ok(self.latest_tag)
    }

    pub fn release_tag(&mut self, tag: i32) {
        self.reserved_tags.remove(&tag);
    }

    pub fn comm(&self) -> &Arc<MpiComm> {
        &self.port.comm
    }
}

impl Port {
    fn takes(&self, region: &Region<'_>) -> bool {
        region.is_contiguous() && (self.takes_device_memory || !region.on_device())
    }

    /// The buffer for a piece: on the device if MPI can read that, and of no bytes if the piece needs none.
    fn buffer_for(&self, Piece { parts, len, .. }: &Piece) -> Result<BounceBuffer> {
        let allocate = |space, len| Allocation::at_once(&self.device, space, len).map(BounceBuffer::of);
        if matches!(&parts[..], [only] if self.takes(only)) {
            return allocate(Space::Host, 0);
        }
        if self.takes_device_memory
            && parts.iter().all(Region::on_device)
            && let Ok(buffer) = allocate(Space::Device, len.next_power_of_two())
        {
            return Ok(buffer);
        }
        allocate(Space::Host, len.next_power_of_two())
    }

    fn packer(&mut self, direction: Direction) -> &mut Packer {
        match direction {
            Direction::Send => &mut self.for_sends,
            Direction::Receive => &mut self.for_receives,
        }
    }

    /// Packs a piece for sending, or unpacks a received one, if it has a bounce buffer.
    fn pack_or_unpack(
        &mut self,
        slot: &mut Slot<Piece>,
        direction: Direction,
        report: &mut Report,
    ) -> Result<()> {
        let Slot { buffer, piece } = slot;
        if buffer.len() > 0 {
            // SAFETY: the piece's transfers stay posted until its buffer is idle, or `abandon` has dropped that.
            report.launched(match direction {
                Direction::Send => unsafe { self.for_sends.pack(&piece.parts, buffer) }?,
                Direction::Receive => unsafe { self.for_receives.unpack(buffer, &piece.parts) }?,
            });
        }
        Ok(())
    }
}

impl Channel {
    fn cut(&mut self) -> Option<Piece> {
        let bundle = self.bundles.front_mut()?;
        let (mut parts, mut len) = (Few::new(), 0);
        while len < bundle.piece
            && let Some(&part) = bundle.parts.last()
        {
            let end = part.len().min(bundle.taken + bundle.piece - len);
            parts.extend(part.cut(bundle.taken..end));
            len += end - bundle.taken;
            bundle.taken = end;
            if end == part.len() {
                bundle.taken = 0;
                bundle.parts.pop();
            }
        }
        let position = if bundle.parts.is_empty() {
            Position::Last(self.bundles.pop_front()?.ids)
        } else {
            Position::Within(bundle.ids[0])
        };
        Some(Piece { parts, len, stage: PieceState::Before, position })
    }

    fn advance(&mut self, address: Address, port: &mut Port, report: &mut Report) -> Result<()> {
        let Address { peer, direction, tag } = address;
        while !self.window.is_full()
            && let Some(piece) = self.cut()
        {
            let slot = self.window.push(port.buffer_for(&piece)?, piece);
            if direction == Direction::Send {
                port.pack_or_unpack(slot, direction, report)?;
            }
        }
        for slot in self.window.slots() {
            let Slot { buffer, piece } = slot;
            if matches!(piece.stage, PieceState::Before) {
                if !port.packer(direction).is_idle(buffer)? {
                    break;
                }
                let data =
                    if buffer.len() > 0 { buffer.region().bytes(0..piece.len) } else { piece.parts[0] };
                // SAFETY: the piece is kept until the request completes, or is reported by `abandon`.
                piece.stage = PieceState::InMpi(match direction {
                    Direction::Send => unsafe { port.comm.send(data, peer, tag) }?,
                    Direction::Receive => unsafe { port.comm.receive(data, peer, tag) }?,
                });
                report.counters.messages += u64::from(direction == Direction::Send);
            }
            if let PieceState::InMpi(request) = &mut piece.stage
                && request.test()?
            {
                piece.stage = PieceState::After;
                if direction == Direction::Receive {
                    port.pack_or_unpack(slot, direction, report)?;
                }
            }
        }
        let has_left_mpi = |piece: &Piece| matches!(piece.stage, PieceState::After);
        while let Some(Slot { piece, .. }) = self.window.pop_if(port.packer(direction), has_left_mpi)? {
            match piece.position {
                Position::Last(ids) => report.finished.extend(ids),
                Position::Within(id) => report.moving.push(id),
            }
            // Bundles that wait their turn behind this one are not stuck either.
            report.moving.extend(self.bundles.back().map(|bundle| bundle.ids[0]));
            report.pace = Pace::Moved;
        }
        Ok(())
    }
}

impl Carrier for MpiCarrier {
    fn start(&mut self, Bundle { direction, peer, ids, parts, args }: Bundle) {
        let CarrierArgs::Mpi { piece, tag } = args else { unreachable!("an MPI bundle is cut into pieces") };
        let bundle = Remaining { ids, parts: parts.into_iter().rev().collect(), taken: 0, piece };
        self.channels
            .entry(Address { peer, direction, tag })
            .or_insert_with(|| self.spare_channels.pop().unwrap_or_default())
            .bundles
            .push_back(bundle);
    }

    fn advance(&mut self, report: &mut Report) -> Result<()> {
        // This also stops an engine that has no need to call MPI just now.
        super::call::check_running()?;
        if self.channels.is_empty() {
            return Ok(());
        }
        report.pace = report.pace.max(Pace::KeepPolling);
        self.port.device.bind()?;
        for (&address, channel) in &mut self.channels {
            channel.advance(address, &mut self.port, report)?;
        }
        self.spare_channels.extend(
            self.channels
                .extract_if(|_, channel| channel.window.is_empty() && channel.bundles.is_empty())
                .map(|(_, channel)| channel),
        );
        Ok(())
    }

    fn abandon(&mut self) -> Vec<(Direction, Region<'static>)> {
        // Messages between healthy ranks get a moment to finish.
        let deadline = Instant::now() + Duration::from_secs(1);
        let mut stuck = Vec::new();
        for (Address { direction, .. }, mut channel) in self.channels.drain() {
            // Dropping a buffer waits for the device's copies.
            while let Some(Slot { buffer, mut piece }) = channel.window.pop() {
                let PieceState::InMpi(request) = &mut piece.stage else { continue };
                let mut released = direction == Direction::Receive && request.cancel();
                while !released && Instant::now() < deadline {
                    released = request.test().unwrap_or(true);
                }
                if released {
                    continue;
                } else if buffer.len() > 0 {
                    std::mem::forget(buffer);
                } else {
                    stuck.extend(piece.parts.into_iter().map(|part| (direction, part)));
                }
            }
        }
        self.port.comm.leak();
        stuck
    }
}
