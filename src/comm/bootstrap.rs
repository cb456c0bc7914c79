//! From an MPI communicator to a device for each rank and a route for each pair.
//!
//! Every step that can fail on some ranks only is followed by an exchange of outcomes, so that all
//! ranks go on or none does.

use std::sync::atomic::{AtomicU64, Ordering};

use super::cores;
use super::ipc_probe::{self, IpcObstacles};
use super::options::{LEAST_START, Options};
use super::outcomes::{agree, gather};
use super::rank_devices::RankDevices;
use super::topology::{RankInfo, Topology};
use crate::device::{Backend, Device, GpuLock};
use crate::error::{Result, error};
use crate::progress::{self, Watchdog, watchdog};
use crate::transport::{Engine, Identity, Ipc, MpiComm, Nccl, Setup, Transport, UniqueId, launcher, nccl};

pub(super) fn bootstrap(mpi: &MpiComm, options: &Options) -> Result<(Engine, Topology, RankDevices)> {
    let choices = mpi.all_gather(&(options.backend, options.transport, options.between_nodes))?;
    if let Some(odd) = choices.iter().position(|choice| *choice != choices[0]) {
        let (first, other) = (choices[0], choices[odd]);
        return Err(error!(Invalid, "rank 0 asks for {first:?} but rank {odd} for {other:?}").agreed());
    }
    if options.between_nodes == Transport::Ipc {
        return Err(
            error!(Invalid, "IPC works only within a node: between_nodes is auto, mpi or nccl").agreed()
        );
    }

    let host = mpi.split_by_node()?;
    let own = watchdog::Neighbour { rank: mpi.library().world_rank(), process_id: std::process::id() };
    watchdog::introduce(host.all_gather(&own)?);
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
    let (rank_devices, fallback) = RankDevices::open(mpi, &host, options, threads)?;
    let (device, gpu_lock) =
        (rank_devices.devices[0].clone(), gpu_lock_for(&host, &rank_devices.devices[0])?);

    let node = host.split(host.rank() % options.pretend_nodes, 0)?;
    let neighbours = node.all_gather(&mpi.rank())?;
    let mut ipc = agree(mpi, Ipc::new(&device, options.ipc_export_limit))?;
    let obstacles = match options.transport {
        Transport::Mpi => IpcObstacles::default(),
        transport => {
            let device = Some(&device).filter(|device| !device.is_cpu() && transport != Transport::Nccl);
            ipc_probe::probe(&node, &neighbours, &mut ipc, device)?
        }
    };
    let info = RankInfo {
        host: mpi.library().host_name()?,
        node: neighbours[0],
        local_rank: node.rank(),
        threads,
        device: device.info().clone(),
        other_devices: rank_devices.devices[1..].iter().map(|device| device.info().clone()).collect(),
        device_memory: rank_devices.cap,
    };
    let own_mpi_obstacle = mpi_obstacle(mpi, options, info.device.backend);
    let (mut ranks, mut ipc_obstacles, mut mpi_obstacle) = (Vec::new(), Vec::new(), None);
    for (rank, for_ipc, for_mpi) in mpi.all_gather(&(info, obstacles, own_mpi_obstacle))? {
        ranks.push(rank);
        ipc_obstacles.push(for_ipc);
        mpi_obstacle = mpi_obstacle.or(for_mpi);
    }
    let transport = options.transport;
    let mut topology =
        Topology { ranks, ipc_obstacles, transport, nccl_obstacle: None, mpi_obstacle, fallback };

    if transport == Transport::Ipc
        && let Some(obstacle) =
            topology.ipc_obstacles.iter().find_map(|node| node.host.as_ref().or(node.device.as_ref()))
    {
        return Err(error!(Unavailable, "transport = \"ipc\" cannot be used: {obstacle}").agreed());
    }
    let nccl = match start_nccl(mpi, options, &topology, &device) {
        Ok(nccl) => {
            // NCCL's manual warns that a GPU-aware MPI can deadlock with it.
            topology
                .mpi_obstacle
                .get_or_insert_with(|| "MPI gets no device pointers while NCCL is in use".into());
            Some(nccl)
        }
        Err(obstacle) => {
            if let Some(key) = key_that_names_nccl(options, &topology) {
                return Err(obstacle.within(format_args!("{key} = \"nccl\" cannot be used")).agreed());
            }
            topology.nccl_obstacle = Some(obstacle.to_string());
            None
        }
    };

    let (rank, peers) = (mpi.rank(), 0..mpi.size());
    let setup = Setup {
        rank,
        id: mpi.all_gather(&unique_number(mpi))?[0],
        routes: peers.clone().map(|peer| topology.route(rank, peer)).collect(),
        shares_host_memory: peers.map(|peer| topology.shares_host_memory(rank, peer)).collect(),
        reads_private_memory: !topology.ipc_obstacles[rank].private,
        mpi_takes_device_memory: topology.mpi_obstacle.is_none(),
        timeout: options.timeout,
        message_bytes: options.limits.message,
        piece_bytes: options.limits.piece,
        device,
        gpu_lock,
    };
    log::info!(
        "{:?}, {threads} threads, {} of device memory",
        setup.device,
        crate::error::bytes(rank_devices.cap)
    );
    Ok((Engine::new(mpi, setup, ipc, nccl, watchdog_for(mpi, options))?, topology, rank_devices))
}

/// The watchdog for a communicator's calls into MPI and NCCL.
pub(super) fn watchdog_for(mpi: &MpiComm, options: &Options) -> Watchdog {
    Watchdog { rank: mpi.rank(), timeout: options.timeout.max(LEAST_START) }
}

/// A number that no other call in the job returns.
fn unique_number(mpi: &MpiComm) -> u128 {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    u128::from(mpi.library().process_number()) << 64 | u128::from(CALLS.fetch_add(1, Ordering::Relaxed))
}

/// The lock by which ranks that share this rank's GPU take turns on it. `None` if they do not share one.
fn gpu_lock_for(host: &MpiComm, device: &Device) -> Result<Option<GpuLock>> {
    let (own, name) = GpuLock::new().unzip();
    let mut sharers: Vec<_> =
        host.all_gather(&(device.info().id.clone(), name))?.into_iter().enumerate().collect();
    sharers.retain(|(_, (id, _))| *id == device.info().id);
    let &(first, (_, name)) = &sharers[0];
    let gpu_lock = if first == host.rank() { own } else { name.and_then(GpuLock::join) };
    Ok(gpu_lock.filter(|_| sharers.len() > 1 && !device.is_cpu()))
}

/// Why this rank's MPI is not to be given device memory, if it is not.
fn mpi_obstacle(mpi: &MpiComm, options: &Options, backend: Backend) -> Option<String> {
    match options.mpi_gpu_aware {
        Some(true) => None,
        Some(false) => Some("mpi_gpu_aware = false".into()),
        None => mpi.library().gpu_support(backend).err().map(|why| format!("MPI is not GPU-aware: {why}")),
    }
}

/// The setting by which the user has asked for NCCL, if there is one that applies.
fn key_that_names_nccl(options: &Options, topology: &Topology) -> Option<&'static str> {
    match (options.transport, options.between_nodes) {
        (Transport::Nccl, _) => Some("transport"),
        (Transport::Auto | Transport::Ipc, Transport::Nccl) if !topology.is_one_node() => {
            Some("between_nodes")
        }
        _ => None,
    }
}

/// Fails, on all ranks, where NCCL is not the best choice for the pairs that IPC does not join.
fn check_nccl_is_best(mpi: &MpiComm, options: &Options, topology: &Topology) -> Result<()> {
    let name = nccl::name(topology.backend());
    let obstacle = if options.transport == Transport::Mpi || topology.is_all_ipc() {
        Some(format!("{name} is not needed"))
    } else if options.between_nodes == Transport::Mpi && !topology.is_one_node() {
        Some("between_nodes = \"mpi\"".into())
    } else if topology.shares_a_device() {
        Some(format!("{name} needs a GPU for each rank"))
    } else if topology.is_one_node() {
        None
    } else {
        // The site's MPI knows the fast network, if there is one.
        let why = mpi.all_gather(&nccl::why_only_tcp(topology.backend()))?.into_iter().flatten().next();
        why.map(|why| format!("{name} would have only TCP ({why})"))
    };
    obstacle.map_or(Ok(()), |obstacle| Err(error!(Unavailable, "{obstacle}")))
}

/// Starts NCCL on all ranks, or says on all of them why not.
fn start_nccl(mpi: &MpiComm, options: &Options, topology: &Topology, device: &Device) -> Result<Nccl> {
    let backend = topology.backend();
    if backend == Backend::Cpu {
        return Err(error!(Unavailable, "NCCL needs the cuda or the hip back end, and this is {backend}"));
    }
    if key_that_names_nccl(options, topology).is_none() {
        check_nccl_is_best(mpi, options, topology)?;
    }
    if backend.is_gpu() {
        if topology.shares_a_device() {
            nccl::pose_as_own_host(mpi.rank(), topology.is_one_host());
        }
        agree(mpi, device.bind().and_then(|()| nccl::version(backend)))?;
    }
    let id =
        gather(mpi, (mpi.rank() == 0).then(|| UniqueId::new(backend)).transpose())?[0].unwrap_or_default();
    let identities = mpi.all_gather(&Identity::new())?;
    agree(mpi, Nccl::new(device, id, mpi.rank(), &identities, watchdog_for(mpi, options)))
}
