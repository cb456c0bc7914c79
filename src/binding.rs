//! What the Python module and the ScaLAPACK drop-in need besides the public API. It is not a stable interface.

use crate::array::{Blend, DistView, DistViewMut, OwnedTile, Piece, Placed, Stored, copy_between};
use crate::collective::{Call, Packed};
use crate::comm::{Comm, Options, Runtime};
use crate::device::{BoundCopies, Device, DeviceBuffer, HostBuffer, NdView, NdViewMut, ViewMut};
use crate::element::{Element, Op, Scalar};
use crate::error::{Error, Result, ensure};
use crate::group::Group;
use crate::io::Hdf5;
use crate::layout::{Decomposition, GlobalRange, Layout};
use crate::memory::{Copies, StridedCopy};
pub use crate::progress::set_long_wait_hook;
use crate::transport::Engine;

/// Starts MPI unless it is running, as a host program would: other libraries may call it from any thread, and only
/// [`finalise_mpi`] ends it.
pub fn start_mpi(options: &Options) -> Result<Runtime> {
    Runtime::start_for_host(options)
}

/// Finalises MPI if [`start_mpi`] has started it.
pub fn finalise_mpi(runtime: &Runtime) {
    runtime.finalise();
}

/// Poisons a communicator, and does not keep it open.
#[derive(Clone)]
pub struct Poisoner(Engine);

impl Poisoner {
    /// The one for `comm`, and for all that share its first communicator.
    pub fn of(comm: &Comm) -> Self {
        Self(comm.engine().clone())
    }

    /// Ends all waits for the communicator, on all ranks, with `reason`.
    pub fn poison(&self, reason: Error) {
        self.0.fail(reason);
    }
}

impl std::fmt::Debug for Poisoner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Poisoner").finish_non_exhaustive()
    }
}

/// Fails on all ranks unless all give the same `call`. Every rank must call it.
pub fn agree_on(comm: &Comm, call: &str) -> Result<()> {
    comm.agree_on(call, Ok(()))
}

/// Records a collective call whose arguments are wrong on this rank. The other ranks' call then fails with `refusal` too.
pub fn refuse_collective(group: &mut Group<'_>, comm: &Comm, refusal: Error) {
    group.collective(comm, (), Call::Refused(refusal));
}

/// Host memory that holds whatever it last did.
pub fn unset_on_host(device: &Device, bytes: usize) -> Result<HostBuffer<u8>> {
    HostBuffer::unset(device, bytes)
}

/// Device memory that holds whatever it last did.
pub fn unset_on_device(device: &Device, bytes: usize) -> Result<DeviceBuffer<u8>> {
    DeviceBuffer::unset(device, bytes)
}

/// Sets bytes in any memory to 0.
pub fn clear(device: &Device, bytes: ViewMut<'_, u8>) -> Result<()> {
    device.stream_for(bytes.region())?.scope(|queue| queue.zero(bytes.region()))
}

/// Waits for all streams that this process has on the device, also those of other libraries.
pub fn synchronize(device: &Device) -> Result<()> {
    device.synchronize()
}

/// Copies an array into another of its shape, in any memory and with any strides.
pub fn copy_array<T: Element>(device: &Device, from: NdView<'_, T>, to: NdViewMut<'_, T>) -> Result<()> {
    ensure!(from.shape() == to.shape(), "cannot copy {:?} elements into {:?}", from.shape(), to.shape());
    let (from, to) = (from.array, to.array);
    if from.on_device() == to.on_device() {
        // SAFETY: both are borrowed.
        return unsafe { BoundCopies::new(device, vec![StridedCopy { from, to }])?.run(device) };
    }
    // Only packed data crosses the bus.
    let (source, target) = (Packed::new(device, &[from])?, Packed::new(device, &[to])?);
    source.run(source.packing())?;
    device.stream()?.scope(|queue| queue.copies(&Copies::one(source.region, target.region)))?;
    target.run(target.unpacking())
}

/// What `dataset[slice]` holds.
#[derive(Debug)]
pub struct Contents {
    /// Its sizes.
    pub dims: Vec<usize>,
    /// The type of its numbers as a job names it, such as `f64`. `None` if they are not numbers.
    pub dtype: Option<String>,
}

/// Looks at a dataset. Every rank must call it.
pub fn contents(file: &Hdf5<'_>, dataset: &str, slice: &str) -> Result<Contents> {
    let (dims, number) = file.contents(dataset, slice)?;
    Ok(Contents { dims, dtype: number.map(|number| number.to_string()) })
}

/// A matrix on a grid of some of a communicator's ranks.
#[derive(Debug)]
pub struct OnGrid<Tile> {
    /// Which rank of the grid holds each element.
    pub layout: Layout,
    /// The rank in the communicator of each of the grid's.
    pub ranks: Vec<usize>,
    /// This rank's tile, which is empty if it is not in the grid.
    pub tile: Tile,
}

/// Copies a matrix to one of its shape on another grid. The two must not overlap, and `to` should be row-major. Every rank
/// of `comm` must call it.
pub fn copy_matrix<T: Element>(
    comm: &Comm,
    from: OnGrid<NdView<'_, T>>,
    to: OnGrid<NdViewMut<'_, T>>,
) -> Result<()> {
    let from = Placed { cut: Decomposition::from(&from.layout), ranks: from.ranks, piece: from.tile.array };
    copy_between(
        comm,
        &from,
        &Placed { cut: Decomposition::from(&to.layout), ranks: to.ranks, piece: to.tile.array },
    )
}

/// C = alpha op(A) + beta C, for two matrices in one kind of memory and storage order that do not overlap. With a factor of 0,
/// its matrix is not read. Every rank must call it, with the same arguments.
pub fn add<T: Scalar>(alpha: T, op: Op, a: DistView<'_, T>, beta: T, c: DistViewMut<'_, T>) -> Result<()> {
    let (a, c) = (if op == Op::N { a.stored } else { a.stored.transposed() }, c.stored);
    let conjugates = op == Op::C && T::TYPE.is_complex();
    let blend = Blend { alpha: alpha.widen(), beta: beta.widen(), conjugates, ..Blend::copy(T::TYPE) };
    let bring = |to: &Stored<'_>| Piece::from(a.clone()).redistribution(&to.clone().into()).run(c.tile.comm);
    if alpha.is_zero() {
        if beta.is_one() { Ok(()) } else { blend.run(&c.tile, &c.tile) }
    } else if op == Op::N && a.tile.layout.places_like(&c.tile.layout) {
        blend.run(&a.tile, &c.tile)
    } else if beta.is_zero() {
        bring(&c)?;
        if alpha.is_one() && !conjugates { Ok(()) } else { blend.run(&c.tile, &c.tile) }
    } else {
        let brought = c.tile.comm.agree_on("add", OwnedTile::like(&c.tile))?;
        bring(&Stored { tile: brought.borrow(), ..c })?;
        blend.run(&brought.borrow(), &c.tile)
    }
}

/// The layout of the sub-matrix from this row and column on.
pub fn sub_layout(layout: &Layout, first: [usize; 2]) -> Layout {
    let [(top, rows), (left, cols)] = [0, 1].map(|dim| (first[dim], layout.shape()[dim]));
    layout.slice([top..rows, left..cols].map(GlobalRange::new))
}
