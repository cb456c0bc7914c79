//! What the cost model knows about the hardware.

use super::blas::Blas;
use super::int8::{Family, Rates};
use super::multi_device_gemm::MultiDeviceGemm;
use crate::comm::{Comm, Limits};
use crate::device::{Backend, DeviceInfo};

/// The ranks, and the speeds of one of them. The speeds are fixed estimates, and only their ratios matter.
#[derive(Clone, Debug)]
pub(crate) struct Machine {
    pub ranks: usize,
    pub is_cpu: bool,
    /// Whether ranks share a GPU, and read each other's memory through IPC.
    pub(super) shares_gpu: bool,
    /// Whether some rank has several devices.
    pub(super) is_multi_device: bool,
    /// Real operations each second.
    pub(super) flops: f64,
    /// Bytes each second between host and device.
    pub(super) link: f64,
    /// The same for pageable memory, which the host's threads copy through pinned buffers.
    pub(super) staged_link: f64,
    /// Bytes each second from other ranks.
    pub(super) network: f64,
    /// The size of the pinned buffers through which pageable memory is copied.
    pub(super) staging_bytes: usize,
    /// Matrices in host memory are streamed if a rank has at least this many bytes of them.
    pub(super) streamed_bytes: usize,
    /// `None` unless the int8 engine can gain on the ranks' devices.
    pub(super) int8_rates: Option<Rates>,
    /// Whether they run its GEMM for Hopper GPUs.
    pub(super) is_hopper: bool,
    /// Whether to try the engine at any size, as tests do.
    pub(super) favours_int8: bool,
}

impl Machine {
    /// Ranks that have a GPU or `threads` cores each, with a network between them.
    pub fn new(ranks: usize, is_cpu: bool, threads: usize, limits: Limits) -> Self {
        Self {
            ranks,
            is_cpu,
            shares_gpu: false,
            is_multi_device: false,
            flops: Blas::rate(is_cpu, threads),
            link: 45e9,
            staged_link: host_copy_rate(threads),
            network: if is_cpu { 8e9 } else { 20e9 },
            staging_bytes: 2 * limits.piece,
            streamed_bytes: 64 * limits.piece,
            int8_rates: None,
            is_hopper: false,
            favours_int8: limits.favours_int8,
        }
    }

    /// With devices like this one.
    pub fn with_device(self, device: &DeviceInfo) -> Self {
        let is_hopper = match device.backend {
            Backend::Cuda => device.architecture == "sm_90",
            #[cfg(feature = "testing")]
            Backend::Strict => true,
            _ => false,
        };
        Self { int8_rates: Rates::of(device), is_hopper, ..self }
    }

    /// The moduli that the int8 engine uses on its devices.
    pub(super) fn moduli(&self) -> Family {
        if self.is_cpu { Family::Doubles } else { Family::Bytes }
    }

    /// The ranks of `comm`. It is the same on all of them.
    pub fn of(comm: &Comm) -> Self {
        let topology = comm.topology();
        let is_cpu = comm.device().is_cpu();
        let mut machine = Self::new(comm.size(), is_cpu, topology.ranks()[0].threads, comm.limits());
        let device_counts = || topology.ranks().iter().map(|rank| 1 + rank.other_devices.len());
        machine.is_multi_device = device_counts().any(|count| count > 1);
        if !is_cpu {
            let first = &topology.ranks()[0].device;
            if topology.ranks().iter().all(|rank| rank.device.architecture == first.architecture) {
                machine = machine.with_device(first);
            }
            machine.flops = MultiDeviceGemm::rate(machine.flops, device_counts().min().unwrap_or(1));
            if comm.size() > 1 && comm.is_all_ipc() {
                machine.shares_gpu = topology.shares_a_device();
                machine.network = 300e9;
            }
            if machine.shares_gpu {
                // The other speeds are those of the whole GPU, so this is that of all the threads that feed it.
                let first = &topology.ranks()[0];
                let sharers = topology
                    .ranks()
                    .iter()
                    .filter(|rank| rank.host == first.host && rank.device.id == first.device.id);
                machine.staged_link = host_copy_rate(sharers.map(|rank| rank.threads).sum());
            }
        }
        machine
    }
}

/// The bytes that so many threads copy each second in host memory.
pub(super) fn host_copy_rate(threads: usize) -> f64 {
    /// Threads and their rate, on the 16 cores of a host with one H100.
    const MEASURED: [(f64, f64); 4] = [(1.0, 6e9), (4.0, 18e9), (8.0, 26e9), (16.0, 32e9)];
    let threads = threads as f64;
    for (&(fewer, slower), &(more, faster)) in MEASURED.iter().zip(&MEASURED[1..]) {
        if threads <= more {
            return slower + (faster - slower) * (threads - fewer) / (more - fewer);
        }
    }
    MEASURED[MEASURED.len() - 1].1
}
