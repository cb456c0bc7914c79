//! MPI programs on GPUs: grouped transfers, all_to_allv, a distributed GEMM, and jobs that write HDF5.
//!
//! One binary serves every machine. CUDA, cuBLAS and NCCL are loaded at run time, and without them
//! the same calls run on the CPU. A wrong size or a silent peer is an [`Error`], not a hang.
//!
//! ```no_run
//! use rankweave::{Comm, DeviceBuffer, DistMatrix, Gemm, Grid, Group, Layout, Options};
//!
//! let comm = Comm::init(&Options::default())?;
//! let (rank, size) = (comm.rank(), comm.size());
//!
//! // A group: pass a device buffer round a ring.
//! let mine = DeviceBuffer::from_slice(comm.device(), &[rank as f32; 1024])?;
//! let mut theirs = DeviceBuffer::<f32>::zeros(comm.device(), 1024)?;
//! let mut group = Group::new();
//! group.send(&comm, (rank + 1) % size, 0, &mine);
//! group.recv(&comm, (rank + size - 1) % size, 0, &mut theirs);
//! group.run()?;
//!
//! // An all_to_allv: one number for each rank.
//! let (counts, mut ranks) = (vec![1; size], vec![0; size]);
//! comm.all_to_allv(&vec![rank; size], &counts, &mut ranks, &counts)?;
//!
//! // A GEMM over all ranks.
//! let layout = Layout::blocked([2048, 2048], Grid::for_shape(size, [2048, 2048]))?;
//! let a = DistMatrix::from_fn(&comm, &layout, |i, j| (i + 2 * j) as f64)?;
//! let mut c = DistMatrix::zeros(&comm, &layout)?;
//! let residual = Gemm::new().run_checked(&a, &a, &mut c)?;
//! # Ok::<(), rankweave::Error>(())
//! ```

#![warn(missing_docs, missing_debug_implementations)]

mod array;
#[doc(hidden)]
pub mod binding;
mod collective;
mod comm;
mod device;
mod element;
mod error;
mod group;
mod io;
mod job;
mod layout;
mod linalg;
mod memory;
mod plan;
mod progress;
mod transport;

pub use array::{DistArray, DistArrayMut, DistMatrix, DistView, DistViewMut};
pub use collective::{Exchange, ExpertLayer, Parts, Received, Routed, Trail};
pub use comm::{Comm, LibraryInfo, Options, RankInfo, Runtime, Topology};
pub use device::{
    Argument, Backend, Device, DeviceBuffer, DeviceInfo, Devices, Distribution, Distributor, Event, Executor,
    HostBuffer, Kernel, Launch, MultiBuffer, NdView, NdViewMut, Partition, Queue, Readable, Stream, Transit,
    View, ViewMut, Writable,
};
pub use element::{Element, Index, Op, Reducible, Reduction, Scalar, ScalarType};
pub use error::{Error, ErrorKind, Result};
pub use group::{
    Buffers, Chain, Chained, ChainedGroup, Connection, CpuAccess, Custom, Flight, Graph, Group, Pending,
    PreparedGroup, Registration, RemoteMemory, Status, Weighted, thread_group,
};
pub use io::{Attribute, Hdf5};
pub use job::{Forecast, Job, Overrides, Run, StepForecast, StepReport};
pub use layout::{Decomposition, Grid, Layout, Triangle};
pub use linalg::{
    Gemm, GemmReport, GemmSchedule, Method, Multiplicand, Operand, Pipeline, Side, Strategy, Transfer,
};
pub use plan::{Algorithm, Chunks, Collective, Plan, PlanBuilder, PlanPair, PlanSummary};
pub use transport::{Counters, Route, Transport};
pub use {half, mpi, ndarray, num_complex};

/// Hooks for this repository's tests.
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing {
    pub use crate::device::{ForeignBuffer, ForeignKind};
    pub use crate::transport::cached_mappings;

    /// Keeps the library's other threads from calling MPI, until the result is dropped.
    pub fn lock_mpi() -> impl Sized {
        crate::transport::Library::lock()
    }
}

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = concat!(include_str!("../docs/transfers.md"), include_str!("../docs/streams.md"), include_str!("../docs/plans.md"), include_str!("../docs/arrays.md"), include_str!("../docs/gemm.md"), include_str!("../docs/int8.md"), include_str!("../docs/embedding.md"), include_str!("../docs/multi-device.md"))]
struct Manual;
