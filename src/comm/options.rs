//! What a program can choose at start-up.

use std::time::Duration;

use super::limits::Limits;
use crate::device::Backend;
use crate::transport::Transport;

/// How to set up a [`Comm`](super::Comm). Every rank must name the same back end and transports.
///
/// ```
/// use rankweave::{Backend, Options};
///
/// let options = Options::default().backend(Backend::Cpu).threads(4);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    pub(crate) backend: Backend,
    pub(crate) transport: Transport,
    pub(crate) between_nodes: Transport,
    pub(crate) mpi_gpu_aware: Option<bool>,
    pub(crate) timeout: Duration,
    pub(crate) devices: Option<Vec<usize>>,
    pub(crate) device_memory: Option<usize>,
    pub(crate) ipc_export_limit: Option<usize>,
    pub(crate) threads: Option<usize>,
    pub(crate) limits: Limits,
    pub(crate) pretend_nodes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            transport: Transport::Auto,
            between_nodes: Transport::Auto,
            mpi_gpu_aware: None,
            timeout: Duration::from_secs(600),
            devices: None,
            device_memory: None,
            ipc_export_limit: None,
            threads: None,
            limits: Limits::default(),
            pretend_nodes: 1,
        }
    }
}

impl Options {
    /// Where to compute. Naming a back end that is missing is an error.
    #[must_use]
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// How to move device memory. Naming a transport that is missing is an error.
    #[must_use]
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// What moves device memory between nodes, while the ranks of a node use IPC: [`Transport::Mpi`] or
    /// [`Transport::Nccl`]. By default it is NCCL, unless that is missing or has only TCP.
    #[must_use]
    pub fn between_nodes(self, between_nodes: Transport) -> Self {
        Self { between_nodes, ..self }
    }

    /// Whether MPI can be given pointers to device memory. With `false` that is always staged through the host.
    /// The default, `None`, asks MPI. While NCCL is in use MPI gets none, as the two can deadlock.
    #[must_use]
    pub fn mpi_gpu_aware(self, is_aware: impl Into<Option<bool>>) -> Self {
        Self { mpi_gpu_aware: is_aware.into(), ..self }
    }

    /// The longest wait for a silent peer. The default is ten minutes.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        // The cap is a century, which can be added to any `Instant` without overflow.
        Self { timeout: timeout.min(Duration::from_secs(100 * 365 * 86_400)), ..self }
    }

    /// The devices to use, by their numbers in [`Device::list`](crate::Device::list); one may be named several times.
    ///
    /// They are dealt in turn to the ranks of a node that name the same devices. A rank that gets several keeps its
    /// data on the first, and spreads its GEMMs over all. By default each rank gets one of those that it can see.
    #[must_use]
    pub fn devices(self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        Self { devices: Some(ordinals.into_iter().collect()), ..self }
    }

    /// The most bytes of device memory for this rank, on each of its devices. The default is an equal share, among the
    /// ranks on the device, of nine tenths of what is free.
    #[must_use]
    pub fn device_memory(self, bytes: usize) -> Self {
        Self { device_memory: Some(bytes), ..self }
    }

    /// The most bytes of the program's own device allocations that the other ranks of the node may keep mapped. The rest
    /// is sent through a copy in Rankweave's memory, and with 0 all of it is. The default is half of the device's memory.
    #[must_use]
    pub fn ipc_export_limit(self, bytes: usize) -> Self {
        Self { ipc_export_limit: Some(bytes), ..self }
    }

    /// The host threads for this rank. The default is `RAYON_NUM_THREADS`, or else its share of
    /// the cores that it may run on.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads.max(1)), ..self }
    }

    /// Cuts messages, pipeline stages and file transfers at about `bytes`, so that small data takes
    /// the paths of data past 2 GiB.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    #[must_use]
    pub fn cut_at(self, bytes: usize) -> Self {
        Self {
            limits: Limits {
                message: 3 * bytes,
                piece: bytes,
                slab: bytes,
                locked_gemm: bytes,
                split_gemm: bytes / 8,
                ..self.limits
            },
            ..self
        }
    }

    /// Has `auto` take the int8 engine wherever its guard passes, so that small products take the paths of large ones.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    #[must_use]
    pub fn favour_int8(self) -> Self {
        Self { limits: Limits { favours_int8: true, ..self.limits }, ..self }
    }

    /// Treats each node as `nodes` nodes, to which its ranks are dealt in turn, and a rank's devices as
    /// having no peer access.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    #[must_use]
    pub fn pretend_nodes(self, nodes: usize) -> Self {
        Self { pretend_nodes: nodes.max(1), ..self }
    }
}

/// Opening GPUs and NCCL may take this long, whatever the timeout.
pub(super) const LEAST_START: std::time::Duration = std::time::Duration::from_secs(60);
