//! From an MPI communicator to a device for each rank and a route for each pair.
//!
//! Every step that can fail on some ranks only is followed by an exchange of outcomes, so that all
//! ranks go on or none does.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::outfit::Outfit;
use super::topology::{IpcObstacles, RankInfo, Topology};
use super::{Options, cores};
use crate::device::{Allocation, Device, Space, Turns};
use crate::error::{Error, Result, error};
use crate::transport::mpi::{MpiComm, launcher};
use crate::transport::nccl::{self, Nccl, NcclComm, UniqueId};
use crate::transport::{Engine, Ipc, Setup, Transport, progress, watchdog};

/// Every rank's value, or the same error on all of them.
fn gather<T: Serialize + DeserializeOwned>(mpi: &MpiComm, outcome: Result<T>) -> Result<Vec<T>> {
    let outcomes = mpi.all_gather(&outcome)?;
    let everywhere = outcomes.iter().all(Result::is_err);
    let blame = |rank: usize, error: Error| {
        if everywhere { error } else { error.within(format_args!("rank {rank}")) }
    };
    let each = outcomes.into_iter().enumerate();
    each.map(|(rank, outcome)| outcome.map_err(|error| blame(rank, error).agreed())).collect()
}

/// `outcome`, unless some rank's is an error.
pub(super) fn agree<T>(mpi: &MpiComm, outcome: Result<T>) -> Result<T> {
    gather(mpi, outcome.as_ref().map(drop).map_err(Clone::clone)).and(outcome)
}

pub(super) fn bootstrap(mpi: &MpiComm, options: &Options) -> Result<(Engine, Topology, Outfit)> {
    let choices = mpi.all_gather(&(options.backend, options.transport))?;
    if let Some(odd) = choices.iter().position(|choice| *choice != choices[0]) {
        let (first, other) = (choices[0], choices[odd]);
        return Err(error!(Invalid, "rank 0 asks for {first:?} but rank {odd} for {other:?}").agreed());
    }

    let host = mpi.split_by_node()?;
    watchdog::introduce(host.all_gather(&(mpi.library().world_rank(), std::process::id()))?);
    let share = cores::share(&host.all_gather(&cores::allowed())?, host.rank(), cores::usable());
    // The ranks of other communicators need cores too.
    let share = launcher::local_size()
        .filter(|&all| all > host.size())
        .map_or(share, |all| share.min(cores::online() as f64 / all as f64));
    if share < 1.0 {
        progress::set_oversubscribed();
    }
    let from_environment =
        || std::env::var("RAYON_NUM_THREADS").ok()?.parse().ok().filter(|&threads| threads > 0);
    let threads = options.threads.or_else(from_environment).unwrap_or(share as usize).max(1);
    let (outfit, fallback) = Outfit::open(mpi, &host, options, threads)?;
    let (device, turns) = (outfit.devices[0].clone(), take_turns(&host, &outfit.devices[0])?);

    let node = host.split(host.rank() % options.pretend_nodes, 0)?;
    let neighbours = node.all_gather(&mpi.rank())?;
    let mut ipc = agree(mpi, Ipc::new(&device))?;
    let obstacles = match options.transport {
        Transport::Mpi => IpcObstacles::default(),
        transport => probe_ipc(&node, &neighbours, &mut ipc, &device, transport != Transport::Nccl)?,
    };
    let info = RankInfo {
        host: mpi::environment::processor_name().unwrap_or_default(),
        node: neighbours[0],
        local_rank: node.rank(),
        threads,
        device: device.info().clone(),
        other_devices: outfit.devices[1..].iter().map(|device| device.info().clone()).collect(),
        device_memory: outfit.cap,
    };
    let aware = mpi.library().takes_memory_of(info.device.backend);
    let (mut ranks, mut ipc_obstacles, mut all_aware) = (Vec::new(), Vec::new(), true);
    for (rank, obstacles, aware) in mpi.all_gather(&(info, obstacles, aware))? {
        ranks.push(rank);
        ipc_obstacles.push(obstacles);
        all_aware &= aware;
    }
    let transport = options.transport;
    let mut topology = Topology {
        ranks,
        ipc_obstacles,
        transport,
        nccl_obstacle: None,
        mpi_takes_device_memory: all_aware,
        fallback,
    };

    if transport == Transport::Ipc
        && let Some(obstacle) =
            topology.ipc_obstacles.iter().find_map(|node| node.host.as_ref().or(node.device.as_ref()))
    {
        return Err(error!(Unavailable, "transport = \"ipc\" cannot be used: {obstacle}").agreed());
    }
    let nccl = match start_nccl(mpi, &topology, &device) {
        Ok(nccl) => Some(nccl),
        Err(obstacle) if transport == Transport::Nccl => {
            return Err(obstacle.within("transport = \"nccl\" cannot be used").agreed());
        }
        Err(obstacle) => {
            topology.nccl_obstacle = Some(obstacle.to_string());
            None
        }
    };

    let (rank, peers) = (mpi.rank(), 0..mpi.size());
    let setup = Setup {
        rank,
        routes: peers.clone().map(|peer| topology.route(rank, peer)).collect(),
        shares_host_memory: peers.map(|peer| topology.shares_host_memory(rank, peer)).collect(),
        reads_private_memory: !topology.ipc_obstacles[rank].private,
        mpi_takes_device_memory: all_aware,
        timeout: options.timeout,
        limits: options.limits,
        device,
        turns,
    };
    log::info!("{:?}, {threads} threads, {} of device memory", setup.device, crate::error::bytes(outfit.cap));
    Ok((Engine::new(mpi, setup, ipc, nccl)?, topology, outfit))
}

/// How the ranks on this one's device take turns on it, if it is a GPU that they share.
fn take_turns(host: &MpiComm, device: &Device) -> Result<Option<Turns>> {
    let (own, name) = Turns::new().unzip();
    let mut sharers: Vec<_> =
        host.all_gather(&(device.info().id.clone(), name))?.into_iter().enumerate().collect();
    sharers.retain(|(_, (id, _))| *id == device.info().id);
    let &(first, (_, name)) = &sharers[0];
    let turns = if first == host.rank() { own } else { name.and_then(Turns::join) };
    Ok(turns.filter(|_| sharers.len() > 1 && !device.is_cpu()))
}

/// Tries IPC between all ranks of a node: containers, control groups and GPUs without peer access
/// each forbid it in their own way, and trying is the one test that covers them all.
fn probe_ipc(
    node: &MpiComm,
    neighbours: &[usize],
    ipc: &mut Ipc,
    device: &Device,
    with_device: bool,
) -> Result<IpcObstacles> {
    if node.size() == 1 {
        return Ok(IpcObstacles::default());
    }
    let with_device = with_device && !device.is_cpu();
    let sample = Allocation::new(device, Space::Device, usize::from(with_device)).ok();
    let export = sample.as_ref().and_then(|sample| sample.region().block()?.export().copied());
    let offers = node.all_gather(&(ipc.name(), export))?;
    let mut found = IpcObstacles::default();
    for (&peer, (name, export)) in
        neighbours.iter().zip(offers).filter(|&(&peer, _)| peer != neighbours[node.rank()])
    {
        let Some(name) = name else {
            found.host = Some(format!("rank {peer} cannot make shared memory"));
            break;
        };
        ipc.introduce(peer, name);
        found.host = found.host.or_else(|| ipc.probe(name, None).err().map(|error| error.to_string()));
        found.private |= found.host.is_some() || !Ipc::can_read_private(name);
        if with_device && found.device.is_none() {
            let export = export.ok_or_else(|| error!(Unavailable, "rank {peer} cannot export device memory"));
            found.device =
                export.and_then(|export| ipc.probe(name, Some(&export))).err().map(|error| error.to_string());
        }
    }
    let merge = |a: IpcObstacles, b: IpcObstacles| IpcObstacles {
        host: a.host.or(b.host),
        device: a.device.or(b.device),
        private: a.private || b.private,
    };
    Ok(node.all_gather(&found)?.into_iter().fold(IpcObstacles::default(), merge))
}

/// Starts NCCL on all ranks, or says on all of them why not.
fn start_nccl(mpi: &MpiComm, topology: &Topology, device: &Device) -> Result<Nccl> {
    let (named, shared) = (topology.transport == Transport::Nccl, topology.shares_a_device());
    let (backend, name) = (topology.backend(), nccl::name(topology.backend()));
    if !backend.is_gpu() {
        return Err(error!(Unavailable, "NCCL needs the cuda or the hip back end, and this is {backend}"));
    } else if !named && (topology.transport == Transport::Mpi || topology.is_all_ipc()) {
        return Err(error!(Unavailable, "{name} is not needed"));
    } else if !named && shared {
        return Err(error!(Unavailable, "{name} needs a GPU for each rank"));
    }
    if shared {
        nccl::pose_as_own_host(mpi.rank(), topology.is_one_node());
    }
    agree(mpi, device.bind().and_then(|()| nccl::version(backend)))?;
    let id =
        gather(mpi, (mpi.rank() == 0).then(|| UniqueId::new(backend)).transpose())?[0].unwrap_or_default();
    agree(mpi, NcclComm::new(backend, id, mpi.rank(), mpi.size()).and_then(|comm| Nccl::new(comm, device)))
}
