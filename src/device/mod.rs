//! Memory, streams, events, copies and the local GEMM, over back ends chosen at run time.

mod allocation;
mod backend;
mod bounce;
mod bound_work;
mod buffer;
mod built_in;
mod copy_threads;
mod cpu;
#[cfg(feature = "testing")]
mod foreign_buffer;
mod gpu;
mod gpu_lock;
mod held;
mod idle_memory;
mod info;
mod kernel;
mod launch;
mod multi;
mod nd_view;
pub(crate) mod pattern;
mod shared_words;
mod signal;
mod staged_copier;
mod staging;
mod stream;
#[cfg(feature = "testing")]
mod strict;
mod strided_copy;
mod tables;
mod view;

use std::fmt;
use std::sync::Arc;

pub(crate) use allocation::{Allocation, ExactFitGuard};
use backend::{Driver, RawQueue};
pub(crate) use backend::{Folding, Gather, GemmInput, GemmOutput, LocalGemm};
pub(crate) use bounce::{BounceBuffer, BounceRing, CopyOrder, Packer, Slot};
pub(crate) use bound_work::{Binder, CapturedWork};
pub use buffer::{DeviceBuffer, HostBuffer};
pub(crate) use built_in::{BoundKernel, BuiltIn, DeviceRect, Function};
pub(crate) use cpu::fold_on_host;
pub(crate) use gpu::load_rocm;
pub(crate) use gpu_lock::GpuLock;
pub use held::{Readable, Writable};
pub(crate) use held::{hold, hold_mut};
pub use info::{Backend, DeviceInfo};
pub use kernel::{Argument, Kernel};
pub use launch::Launch;
pub(crate) use multi::PeerCopier;
pub use multi::{Devices, Distribution, Distributor, Executor, MultiBuffer, Partition, Transit};
pub use nd_view::{NdView, NdViewMut};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
pub(crate) use shared_words::SharedWords;
pub(crate) use signal::Signal;
pub(crate) use staged_copier::{Mark, Patch, StagedCopier};
pub(crate) use staging::Staging;
pub use stream::{Event, Queue, Stream};
pub(crate) use strided_copy::BoundCopies;
pub(crate) use tables::{BLOCKS, THREADS};
pub(crate) use view::bounded;
pub use view::{View, ViewMut};
#[cfg(feature = "testing")]
pub use {backend::ForeignKind, foreign_buffer::ForeignBuffer};

use crate::error::{Result, error};
use crate::memory::{Export, Memory, PeerArena, Place, Pool, Space};

/// The CPU or one GPU. Clones share it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

// The fields drop in this order: queues and memory before the driver that made them.
struct Inner {
    /// Idle queues for reuse, by the kind of stream.
    queues: Mutex<[Vec<Box<dyn RawQueue>>; 3]>,
    host_pool: Mutex<Pool>,
    device_pool: Mutex<Pool>,
    driver: Box<dyn Driver>,
    threads: Arc<rayon::ThreadPool>,
    /// The result of trying out peer access, by the key of each device for which that has been enabled.
    reached: Mutex<FxHashMap<u64, Result<()>>>,
    info: DeviceInfo,
}

/// The bytes of freed host memory that a pool keeps. A GPU's pool keeps a quarter of the device's memory, so that a
/// product can reuse the last one's workspace.
const IDLE_HOST: usize = 512 << 20;

impl Device {
    /// The devices that this process can see, by their numbers. For [`Backend::Auto`] they are those of the first
    /// back end that has GPUs, or else the CPU. [`Devices`](crate::Devices) opens them.
    pub fn list(backend: Backend) -> Result<Vec<DeviceInfo>> {
        match backend {
            Backend::Auto => Backend::GPUS
                .iter()
                .find_map(|&gpus| Self::list(gpus).ok())
                .map_or_else(|| Self::list(Backend::Cpu), Ok),
            Backend::Cpu => Ok(vec![cpu::info()]),
            Backend::Cuda | Backend::Hip => gpu::vendor(backend)?.list(),
            #[cfg(feature = "testing")]
            Backend::Strict => Ok(strict::list()),
        }
    }

    pub(crate) fn start_threads(count: usize) -> Result<Arc<rayon::ThreadPool>> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(count).build();
        pool.map(Arc::new).map_err(|cause| error!(Internal, "cannot start threads: {cause}"))
    }

    pub(crate) fn open(info: &DeviceInfo, threads: &Arc<rayon::ThreadPool>) -> Result<Self> {
        let driver = match info.backend {
            Backend::Auto | Backend::Cpu => Box::new(cpu::Cpu { threads: threads.clone() }),
            Backend::Cuda | Backend::Hip => gpu::open(info)?,
            #[cfg(feature = "testing")]
            Backend::Strict => Box::new(strict::Strict { threads: threads.clone(), ordinal: info.ordinal }),
        };
        // What another context keeps on this device must not lower this one's cap.
        Self::free_idle_memory_of(Space::Device, |other| other.info().id == info.id);
        let free = driver.free_memory()?.min(isize::MAX as usize / 2);
        let idle_limit = if info.backend == Backend::Cpu { IDLE_HOST } else { free / 4 };
        Ok(Self(Arc::new(Inner {
            queues: Mutex::default(),
            host_pool: Mutex::new(Pool::new(isize::MAX as usize / 2, IDLE_HOST)),
            device_pool: Mutex::new(Pool::new(free, idle_limit)),
            driver,
            threads: threads.clone(),
            reached: Mutex::default(),
            info: info.clone(),
        }))
        .register())
    }

    /// Makes a GPU current on this thread. The returned function keeps its context alive, and makes it current again
    /// when called.
    pub(crate) fn preselect(info: &DeviceInfo) -> Option<impl Fn() + Send + Sync + use<>> {
        let context = gpu::vendor(info.backend).and_then(|vendor| vendor.context(info.ordinal)).ok()?;
        Some(move || drop(context.bind()))
    }

    /// The number of the GPU that the program has made current on this thread.
    pub(crate) fn current(backend: Backend) -> Option<usize> {
        gpu::vendor(backend).ok()?.current()
    }

    /// The names and versions of a GPU back end's libraries, or why each is missing.
    pub(crate) fn libraries(backend: Backend) -> impl Iterator<Item = (&'static str, Result<String>)> {
        gpu::vendor(backend).into_iter().flat_map(|vendor| {
            let (name, compiler) = vendor.compiler();
            vendor.libraries().into_iter().chain([(name, compiler.map(|compiler| compiler.version.clone()))])
        })
    }

    /// The device's name in messages, such as "cuda 0".
    pub(crate) fn label(&self) -> String {
        format!("{} {}", self.info().backend, self.info().ordinal)
    }

    /// Whether peer access to `peer`, which is of the same back end, is possible.
    pub(crate) fn can_reach(&self, peer: &Self) -> Result<bool> {
        Ok(self.key() == peer.key() || self.driver().can_reach(peer.info().ordinal)?)
    }

    /// What this device is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The bytes of device memory that this rank may still allocate.
    pub fn available_memory(&self) -> usize {
        let pool = self.0.device_pool.lock();
        pool.cap - pool.in_use
    }

    /// Caps device memory at `cap`, or at a fair share for one of `sharers` ranks. Returns the cap.
    pub(crate) fn cap_memory(&self, cap: Option<usize>, sharers: usize) -> Result<usize> {
        // A tenth is left to the driver and to the vendor libraries' workspaces.
        let free = self.driver().free_memory()?.min(isize::MAX as usize / 2);
        let cap = cap.map_or(free / 10 * 9 / sharers, |cap| cap.min(free));
        let mut pool = self.0.device_pool.lock();
        pool.cap = cap.max(pool.in_use);
        Ok(cap)
    }

    /// The thread pool, which has this rank's share of the node's cores.
    pub(crate) fn threads(&self) -> &rayon::ThreadPool {
        &self.0.threads
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.info().backend == Backend::Cpu
    }

    /// The joules that the device has used since some time in the past, if it counts them.
    pub(crate) fn energy(&self) -> Option<f64> {
        (self.info().backend == Backend::Cuda).then(|| gpu::joules(&self.info().id)).flatten()
    }

    pub(crate) fn bind(&self) -> Result<()> {
        self.driver().bind()
    }

    /// Maps a block that the owner of `arena` exported.
    pub(crate) fn import(&self, export: &Export, arena: &PeerArena) -> Result<Box<dyn Memory>> {
        if export.on_device == 0 {
            Ok(Box::new(arena.map(&export.handle, export.len)?))
        } else {
            self.driver().import(&export.handle, export.len, arena)
        }
    }

    /// Describes for peers the program's own device allocation around `address`. `None` if they cannot map it.
    pub(crate) fn export_foreign(&self, address: usize) -> Option<Export> {
        self.driver().export_foreign(address)
    }

    /// Whether the program has not freed the allocation of this export.
    pub(crate) fn still_has(&self, export: &Export) -> bool {
        matches!(self.driver().identify(export.address), Ok(Some(found)) if Export::id_of_foreign(found.id) == export.id)
    }

    fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    /// Identifies the physical device. Two `Device`s with the same key can use each other's memory.
    pub(crate) fn key(&self) -> u64 {
        (self.info().backend as u64) << 32 | self.info().ordinal as u64
    }

    fn pool(&self, space: Space) -> &Mutex<Pool> {
        match space {
            Space::Host => &self.0.host_pool,
            Space::Device => &self.0.device_pool,
        }
    }

    fn place_of(&self, space: Space) -> Place {
        if space == Space::Device && !self.is_cpu() { Place::Device } else { Place::Host }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}
