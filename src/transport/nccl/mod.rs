//! Carries runs of device memory over NCCL, as grouped sends and receives on one stream.

mod api;
mod lane;
mod order;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

pub(crate) use api::{NcclComm, UniqueId, name, version};
pub(crate) use lane::Lane;
use order::Order;
pub(super) use order::Stamp;

use super::control::Control;
use super::progress::Pace;
use super::record::Record;
use super::{Carrier, Direction, Id, Report, Run, Terms};
use crate::device::{Allocation, Copies, Device, Event, Place, Region, Space, Stream};
use crate::error::{Result, error};

/// How long ready runs wait for the others to be ready too, so as to share their launch.
const GATHERING: Duration = Duration::from_micros(100);

/// Peers cut the same order into other groups, so all transfers of a group must run side by side.
/// NCCL runs them one after another, in an order of its own, if two use the same connection or if
/// there are more than its channels hold.
const LARGEST_GROUP: usize = 16;

/// NCCL refuses two ranks on one GPU, unless it takes them for two hosts and joins them by sockets.
/// That is slow, but lets a job that names NCCL run on a workstation. The user's settings stand.
pub(crate) fn pose_as_own_host(rank: usize, one_node: bool) {
    let settings = [
        ("NCCL_HOSTID", Some(format!("rankweave-{rank}"))),
        ("NCCL_SOCKET_IFNAME", one_node.then(|| "lo".into())),
    ];
    for (name, value) in settings {
        if let (None, Some(value)) = (std::env::var_os(name), value) {
            // SAFETY: NCCL has no other way to be told. `Transport::Nccl` warns that no other thread
            // may be reading the environment.
            unsafe { std::env::set_var(name, value) };
        }
    }
}

pub(crate) struct Nccl {
    /// `None` once abandoned.
    comm: Option<NcclComm>,
    lanes: Vec<Arc<Lane>>,
    order: Order<Run>,
    ready_since: Option<Instant>,
    connected: FxHashSet<(usize, Direction)>,
    /// Launched groups, each with its transfers and the scratch that holds its packed runs.
    in_flight: VecDeque<(Event, Vec<Id>, Vec<Option<Allocation>>)>,
    stream: Stream,
    device: Device,
}

impl Nccl {
    pub fn new(comm: NcclComm, device: &Device) -> Result<Self> {
        Ok(Self {
            comm: Some(comm),
            lanes: Vec::new(),
            order: Order::default(),
            ready_since: None,
            connected: FxHashSet::default(),
            in_flight: VecDeque::new(),
            stream: device.urgent_stream()?,
            device: device.clone(),
        })
    }

    pub(super) fn propose(&mut self, sender: usize, run: Id) -> u64 {
        self.order.propose((sender, run))
    }

    pub(super) fn decide(&mut self, proposal: u64) -> u64 {
        self.order.decide(proposal)
    }

    pub(super) fn forget(&mut self, sender: usize, run: Id) {
        self.order.forget((sender, run));
    }

    pub(super) fn peer_is_ready(&mut self, sender: usize, run: Id) {
        self.order.peer_is_ready((sender, run));
    }

    pub(super) fn announce(&mut self, control: &mut Control) {
        self.order.announce(|(sender, id), peer| control.push(peer, Record::Ready(sender, id)));
    }

    fn launch_ready(&mut self, report: &mut Report) -> Result<()> {
        let ready = self.order.ready();
        if ready == 0 {
            return Ok(());
        }
        report.pace = Pace::Moved;
        if ready < self.order.len() && self.ready_since.get_or_insert_with(Instant::now).elapsed() < GATHERING
        {
            return Ok(());
        }
        self.ready_since = None;
        let mut group = Vec::<Run>::new();
        for _ in 0..ready {
            let run = self.order.pop().expect("a ready run has been fixed");
            // The first transfer with a peer blocks this thread until the peer connects too. In a
            // group of its own it keeps its place in the order even then.
            if self.connected.insert((run.peer, run.direction)) {
                self.launch(std::mem::take(&mut group), report)?;
                self.launch(vec![run], report)?;
                continue;
            }
            let repeats =
                group.iter().any(|other| (other.peer, other.direction) == (run.peer, run.direction));
            if repeats || group.len() == LARGEST_GROUP {
                self.launch(std::mem::take(&mut group), report)?;
            }
            group.push(run);
        }
        self.launch(group, report)
    }

    fn launch(&mut self, runs: Vec<Run>, report: &mut Report) -> Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        let comm = self.comm.as_mut().ok_or_else(|| error!(Internal, "NCCL has been stopped"))?;
        let packing_space = |run: &Run| match &run.parts[..] {
            [only] if only.is_contiguous() => Ok(None),
            parts => {
                // NCCL's kernels can use pinned memory too, which the cap does not count.
                let space = |space| Allocation::new(&self.device, space, parts.iter().map(Region::len).sum());
                let is_usable = |host: &Allocation| {
                    host.region().place() == Place::Pinned
                        && self.stream.seen_from_kernels(host.region()) == Ok(host.region().address())
                };
                let pinned = || space(Space::Host).ok().filter(is_usable);
                space(Space::Device).or_else(|full| pinned().ok_or(full)).map(Some)
            }
        };
        let scratch = runs.iter().map(packing_space).collect::<Result<Vec<_>>>()?;
        let (mut packing, mut unpacking) = (Copies::default(), Copies::default());
        let mut messages = Vec::new();
        for (run, packed) in runs.iter().zip(&scratch) {
            let packed = packed.as_ref().map(Allocation::region);
            match (packed, run.direction) {
                (Some(packed), Direction::Send) => packing.pack(&run.parts, packed),
                (Some(packed), Direction::Receive) => unpacking.unpack(packed, &run.parts),
                (None, _) => {}
            }
            messages.push((run.direction, run.peer, packed.unwrap_or(run.parts[0])));
            report.counters.messages += u64::from(run.direction == Direction::Send);
        }
        self.device.bind()?;
        // SAFETY: the transfers stay posted, and the scratch kept, until the event is complete.
        // After a failure the scratch is leaked, and `abandon` stops the stream.
        let launched = (|| unsafe {
            let before = self.stream.start_copies(&mut packing)?;
            comm.exchange(&mut self.stream, messages)?;
            report.launched(before + 1 + self.stream.start_copies(&mut unpacking)?);
            self.stream.record()
        })();
        match launched {
            Ok(event) => {
                self.in_flight.push_back((event, runs.into_iter().flat_map(|run| run.ids).collect(), scratch))
            }
            Err(error) => {
                std::mem::forget(scratch);
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Carrier for Nccl {
    fn start(&mut self, run: Run) {
        let Terms::Ordered(stamp) = run.terms else { unreachable!("an NCCL run has a place in the order") };
        self.order.fix(stamp, run.peer, run);
    }

    fn advance(&mut self, report: &mut Report) -> Result<()> {
        self.launch_ready(report)?;
        while let Some((event, ids, _)) = self.in_flight.front_mut() {
            if !event.is_complete()? {
                return self.comm.as_mut().map_or(Ok(()), NcclComm::check);
            }
            report.finished.append(ids);
            self.in_flight.pop_front();
        }
        Ok(())
    }

    fn abandon(&mut self) -> Vec<(Direction, Region<'static>)> {
        // Aborting one NCCL communicator waits for the kernels of all, so all are aborted at once.
        std::thread::scope(|scope| {
            self.lanes.iter().for_each(|lane| drop(scope.spawn(|| lane.abort())));
            self.comm = None;
        });
        // A device that has failed has also stopped.
        let _ = self.stream.synchronize();
        self.order = Order::default();
        self.in_flight.clear();
        Vec::new()
    }
}
