//! Communicators: the bootstrap, splitting, and agreeing on errors.

mod abandoned;
mod agree;
mod bootstrap;
mod cancel_barrier;
mod cores;
mod ipc_probe;
mod limits;
mod monitor;
mod neighbour_vote;
mod options;
mod outcomes;
mod rank_devices;
mod runtime;
mod topology;
mod vote;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use cancel_barrier::CancelBarrier;
pub(crate) use limits::Limits;
pub(crate) use neighbour_vote::{Edge, neighbour_vote};
pub use options::Options;
use parking_lot::{Mutex, MutexGuard};
pub(crate) use rank_devices::RelativeSpeeds;
pub use runtime::Runtime;
use rustc_hash::FxHashMap;
pub use topology::{LibraryInfo, RankInfo, Topology};
pub(crate) use vote::Agreement;
use vote::Voters;

use crate::device::{Device, Devices};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::layout::{Arrangement, Layout};
use crate::memory::Region;
use crate::progress::{self, Watchdog};
use crate::transport::{
    CollectiveComm, Counters, Direction, Engine, Key, Members, MpiComm, Route, ShmCollectives, Tag, Transfer,
    UniqueId,
};

/// A set of ranks, each with a device, that can exchange data. Clones share it.
///
/// As in MPI, every rank must make the same collective calls in the same order. Unlike in MPI, a
/// wrong argument on one rank, or a different call, is the same error on all of them.
///
/// Dropping the last of a communicator and those split from it waits for the other ranks to do so.
#[derive(Clone)]
pub struct Comm(Arc<Inner>);

struct Inner {
    /// The row and column communicators of each arrangement of ranks that has been used.
    grids: Mutex<FxHashMap<Arrangement, [Comm; 2]>>,
    voters: Voters,
    /// The NCCL communicator. It and the next four fields are set by the first collective call that needs them.
    nccl_comm: OnceLock<Arc<CollectiveComm>>,
    nccl_id: OnceLock<UniqueId>,
    shm_collectives: OnceLock<Option<ShmCollectives>>,
    routes: OnceLock<BTreeSet<Route>>,
    team: OnceLock<Vec<usize>>,
    context: u64,
    collective_calls: AtomicU64,
    in_ordered_call: Mutex<()>,
    family: Arc<Family>,
    mpi: MpiComm,
}

/// What a communicator shares with those split from it.
struct Family {
    engine: Engine,
    abandoned: OnceLock<Arc<abandoned::Abandoned>>,
    topology: Topology,
    limits: Limits,
    rank_devices: rank_devices::RankDevices,
    splits: AtomicU64,
    monitor: progress::Monitor,
}

/// What each rank tells the others in [`Comm::split`].
#[derive(serde::Serialize, serde::Deserialize)]
struct SplitRequest {
    color: usize,
    key: usize,
    context: u64,
}

impl Drop for Family {
    fn drop(&mut self) {
        self.engine.close(|| self.abandoned.get().is_some_and(|votes| !votes.0.lock().is_empty()));
    }
}

impl Comm {
    fn bootstrap(mpi: MpiComm, options: &Options) -> Result<Self> {
        let watchdog = bootstrap::watchdog_for(&mpi, options);
        let (engine, topology, rank_devices) =
            watchdog.guard("to set up a communicator", || bootstrap::bootstrap(&mpi, options))?;
        let members = (0..mpi.size()).collect();
        Ok(Self::of(
            mpi,
            members,
            0,
            Arc::new(Family {
                engine,
                abandoned: OnceLock::new(),
                topology,
                limits: options.limits,
                rank_devices,
                splits: 1.into(),
                monitor: Default::default(),
            }),
        ))
    }

    fn of(mpi: MpiComm, members: Arc<[usize]>, context: u64, family: Arc<Family>) -> Self {
        Self(Arc::new(Inner {
            grids: Mutex::default(),
            voters: Voters { engine: family.engine.clone(), members, rank: mpi.rank(), is_untimed: None },
            nccl_comm: OnceLock::new(),
            nccl_id: OnceLock::new(),
            shm_collectives: OnceLock::new(),
            routes: OnceLock::new(),
            team: OnceLock::new(),
            context,
            collective_calls: 0.into(),
            in_ordered_call: Mutex::default(),
            family,
            mpi,
        }))
    }

    /// This process's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.mpi.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.mpi.size()
    }

    /// This rank's device: the first, if it has several.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.engine().setup().device
    }

    /// All of this rank's devices.
    pub fn devices(&self) -> &Devices {
        &self.0.family.rank_devices.devices
    }

    pub(crate) fn device_speeds(&self) -> &RelativeSpeeds {
        &self.0.family.rank_devices.speeds
    }

    /// What the bootstrap found. After a split it still describes the first communicator, whose
    /// rank numbers errors about transfers also use.
    pub fn topology(&self) -> &Topology {
        &self.0.family.topology
    }

    /// How device memory travels between this rank and `peer`, if there is such a rank.
    pub fn route(&self, peer: usize) -> Option<Route> {
        self.0.voters.members.get(peer).map(|&member| self.engine().setup().routes[member])
    }

    /// What this rank has sent and launched so far.
    pub fn counters(&self) -> Counters {
        self.engine().counters()
    }

    /// The communicator of the ranks that pass the same `color`, ordered by `key` and then by rank.
    /// Every rank must call it.
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        let _alone = self.exclude_other_threads("split")?;
        // Every rank offers a context id that is unique in the family. The new communicator takes its first member's.
        let offer =
            self.0.family.splits.fetch_add(1, Ordering::Relaxed) << 32 | self.member(self.rank()) as u64;
        let all = self.share("split", Ok(Some(SplitRequest { color, key, context: offer })))?;
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| all[rank].color == color).collect();
        ranks.sort_by_key(|&rank| all[rank].key);
        let position = ranks.iter().position(|&rank| rank == self.rank()).unwrap_or_default();
        let mpi =
            self.watchdog().guard("to split a communicator", || self.0.mpi.split(ranks[0], position))?;
        let members = ranks.iter().map(|&rank| self.member(rank)).collect();
        Ok(Self::of(mpi, members, all[ranks[0]].context, self.0.family.clone()))
    }

    /// The ranks of this one's process row, by column, and of its process column, by row. Every rank
    /// must call it; only the first call for a grid costs anything.
    pub fn row_and_column(&self, layout: &Layout) -> Result<[Self; 2]> {
        if let Some(known) = self.0.grids.lock().get(&layout.arrangement()) {
            return Ok(known.clone());
        }
        let Arrangement { procs, by_column } = layout.arrangement();
        self.agree_on(&format!("row_and_column(({procs:?}, {by_column}))"), self.check_layout(layout))?;
        let [row, col] = layout.coords(self.rank());
        let lines = [self.split(row, col)?, self.split(col, row)?];
        self.0.grids.lock().insert(layout.arrangement(), lines.clone());
        Ok(lines)
    }

    pub(crate) fn check_layout(&self, layout: &Layout) -> Result<()> {
        let [rows, cols] = layout.arrangement().procs;
        ensure!(
            layout.ranks() == self.size(),
            "a {rows}x{cols} grid needs {} ranks, and there are {}",
            layout.ranks(),
            self.size()
        );
        Ok(())
    }

    #[inline]
    pub(crate) fn check_rank(&self, role: &str, rank: usize) -> Result<()> {
        ensure!(rank < self.size(), "{role} {rank} does not exist: the ranks are 0 to {}", self.size() - 1);
        Ok(())
    }

    /// Whether both are the same communicator, not merely of the same ranks.
    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Engine {
        &self.0.family.engine
    }

    pub(crate) fn mpi(&self) -> &MpiComm {
        &self.0.mpi
    }

    pub(crate) fn watchdog(&self) -> Watchdog {
        Watchdog { rank: self.member(self.rank()), timeout: self.engine().setup().timeout }
    }

    pub(crate) fn limits(&self) -> Limits {
        self.0.family.limits
    }

    #[inline]
    pub(crate) fn member(&self, rank: usize) -> usize {
        self.0.voters.members[rank]
    }

    /// The routes between the pairs of these ranks. It is the same on all of them.
    pub(crate) fn routes(&self) -> &BTreeSet<Route> {
        self.0.routes.get_or_init(|| {
            // A pair's route depends only on its nodes, so it is enough to sort the ranks by node and look at
            // neighbours.
            let mut chain = self.0.voters.members.to_vec();
            chain.sort_by_key(|&member| self.topology().ranks()[member].node);
            chain.windows(2).map(|pair| self.topology().route(pair[0], pair[1])).collect()
        })
    }

    /// The node of each rank, as a number that is equal for the ranks of a node.
    pub(crate) fn nodes(&self) -> Vec<usize> {
        self.0.voters.members.iter().map(|&member| self.topology().ranks()[member].node).collect()
    }

    /// Whether each of these ranks can read every other's device memory.
    pub(crate) fn is_all_ipc(&self) -> bool {
        self.routes().iter().all(|&route| route == Route::Ipc)
    }

    /// The ranks that share this rank's GPU and can map its memory, in order and including this one. Empty if there is
    /// no other, or on the CPU.
    pub(crate) fn team(&self) -> &[usize] {
        self.0.team.get_or_init(|| {
            let is_mate = |&rank: &usize| rank == self.rank() || self.shares_gpu_with(self.member(rank));
            let team = Vec::from_iter((0..self.size()).filter(is_mate));
            if team.len() == 1 { Vec::new() } else { team }
        })
    }

    /// Whether `member`, a rank of the first communicator, is another on this rank's GPU that can map its memory.
    pub(crate) fn shares_gpu_with(&self, member: usize) -> bool {
        let (topology, me) = (self.topology(), self.member(self.rank()));
        let device = |member: usize| &topology.ranks()[member].device.id;
        !self.device().is_cpu() && topology.route(me, member) == Route::Ipc && device(member) == device(me)
    }

    /// Orders communicators in the same way on all ranks.
    pub(crate) fn identity(&self) -> (u128, u64) {
        (self.engine().setup().id, self.0.context)
    }

    pub(crate) fn members(&self) -> Members {
        Members { ranks: self.0.voters.members.clone(), own: self.rank() }
    }

    /// The NCCL communicator of these ranks, made on first use. `None` if no pair of them uses NCCL, or if NCCL is not
    /// free to make one now. Every rank must call it.
    pub(crate) fn nccl_comm(&self) -> Result<Option<&Arc<CollectiveComm>>> {
        if self.0.nccl_comm.get().is_none() && self.routes().contains(&Route::Nccl) {
            // An `ncclUniqueId` holds a socket until it is used, so it is kept for the next try.
            let id = match self.0.nccl_id.get() {
                Some(id) => *id,
                None => self.on_first("start NCCL", || UniqueId::new(self.topology().backend()))?,
            };
            self.0.nccl_id.get_or_init(|| id);
            if let Some(nccl_comm) =
                progress::block_on(CollectiveComm::open(self.engine(), self.next_key(), self.members(), id))?
            {
                self.0.nccl_comm.get_or_init(|| nccl_comm.into());
            }
        }
        Ok(self.0.nccl_comm.get())
    }

    /// Keeps other threads out of the blocking calls that have no tag and are matched by order alone: those that go
    /// through shared memory, and MPI's own. A second caller poisons the communicator, since the ranks could match its
    /// call with the wrong one.
    #[inline]
    pub(crate) fn exclude_other_threads(&self, call: &str) -> Result<Option<MutexGuard<'_, ()>>> {
        if self.size() == 1 {
            return Ok(None);
        }
        self.0.in_ordered_call.try_lock().map(Some).ok_or_else(|| {
            self.engine().fail(error!(
                Invalid,
                "{call} was called while another collective call was running on the same communicator; \
                 give each thread its own, from Comm::split"
            ))
        })
    }

    /// The shortcut through shared memory, if these ranks are on one node. The first use sets
    /// it up, as part of `call`. Every rank must call it.
    #[inline]
    pub(crate) fn shm_collectives(&self, call: &str) -> Result<Option<&ShmCollectives>> {
        self.0.shm_collectives.get().map_or_else(|| self.set_up_shm_collectives(call), |shm| Ok(shm.as_ref()))
    }

    #[cold]
    fn set_up_shm_collectives(&self, call: &str) -> Result<Option<&ShmCollectives>> {
        let (setup, members) = (self.engine().setup(), &self.0.voters.members);
        let is_possible = (2..=ShmCollectives::MOST_RANKS).contains(&self.size())
            && members.iter().all(|&member| setup.shares_host_memory[member]);
        let shm = is_possible.then(|| {
            let own = ShmCollectives::segment(self.size());
            let names = self.share(call, own.as_ref().map(|(_, name)| Some(*name)).map_err(Clone::clone))?;
            self.agree_on(call, ShmCollectives::new(own?.0, &names, members.to_vec(), self.rank()))
                .map(ShmCollectives::confirmed)
        });
        shm.transpose().map(|shm| self.0.shm_collectives.get_or_init(|| shm).as_ref())
    }

    #[inline]
    pub(crate) fn key(&self, tag: Tag) -> Key {
        Key { context: self.0.context, tag }
    }

    /// The key of the next collective call, which keeps its messages apart from those of others.
    pub(crate) fn next_key(&self) -> Key {
        self.key(Tag::Collective(self.0.collective_calls.fetch_add(1, Ordering::Relaxed)))
    }

    #[inline]
    pub(crate) fn sending<'a>(&self, peer: usize, key: Key, region: Region<'a>) -> Transfer<'a> {
        Transfer {
            direction: Direction::Send,
            peer: self.member(peer),
            key,
            region,
            unit: 1,
            via: None,
            accepts_shorter: false,
        }
    }

    pub(crate) fn receiving<'a>(&self, peer: usize, key: Key, region: Region<'a>) -> Transfer<'a> {
        Transfer { direction: Direction::Receive, ..self.sending(peer, key, region) }
    }

    /// Poisons the communicator if `outcome` is a failure of this rank alone. This is for the part of a collective call
    /// that follows its vote, where the other ranks would otherwise go on waiting.
    pub(crate) fn or_poison<T>(&self, outcome: Result<T>) -> Result<T> {
        let is_known = |failure: &Error| failure.is_agreed() || failure.kind() == ErrorKind::Poisoned;
        outcome.map_err(|failure| if is_known(&failure) { failure } else { self.engine().fail(failure) })
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
