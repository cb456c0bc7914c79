//! The arrays of one call: it borrows them, keeps them alive, waits for their producers, and packs what must be packed.

use std::sync::Arc;

use pyo3::prelude::*;
use rankweave::{Backend, Device};
use smallvec::SmallVec;

use crate::array::Array;
use crate::borrow::borrow;
use crate::comm::{Comm, Open};
use crate::errors::{Result, ensure};
use crate::memory::Memory;

/// The streams that a call's work must follow.
pub type Streams = SmallVec<[usize; 2]>;

pub fn synchronize(device: &Device, streams: &Streams) -> rankweave::Result<()> {
    // SAFETY: each has just been named by the library that owns it.
    streams.iter().try_for_each(|&stream| unsafe { device.adopt_stream(stream as _) }?.synchronize())
}

/// What keeps the memory of a call alive.
#[derive(Default)]
pub struct Owners {
    memory: SmallVec<[Box<dyn Send>; 2]>,
    /// The arrays that other libraries have on a GPU, where work on them may be queued at any time.
    pub on_gpu: SmallVec<[Py<PyAny>; 2]>,
}

impl Owners {
    pub fn append(&mut self, other: Self) {
        self.memory.extend(other.memory);
        self.on_gpu.extend(other.on_gpu);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// A packed copy of an array that is written, and so has to be copied back.
struct Packed {
    copy: Array,
    original: Array,
}

pub struct Call<'py> {
    pub py: Python<'py>,
    pub open: Arc<Open>,
    pub owners: Owners,
    /// Whether a group will make the call later, and perhaps often, so that nothing can be packed now.
    is_recorded: bool,
    streams: Streams,
    packed: Vec<Packed>,
}

impl<'py> Call<'py> {
    pub fn new(py: Python<'py>, comm: &Comm, is_recorded: bool) -> Result<Self> {
        let (owners, streams, packed) = Default::default();
        Ok(Self { py, open: comm.open()?, owners, is_recorded, streams, packed })
    }

    pub fn blocking(py: Python<'py>, comm: &Comm) -> Result<Self> {
        Self::new(py, comm, false)
    }

    pub fn device(&self) -> &Device {
        self.open.device()
    }

    /// An array with any strides.
    pub fn array(&mut self, object: &Bound<'_, PyAny>, access: Access) -> Result<Array> {
        let loan = borrow(object)?;
        ensure!(
            access == Access::Read || !loan.is_read_only,
            "the array is read-only, and this call would write it"
        );
        ensure!(
            !loan.array.is_on_device || self.open.backend != Backend::Cpu,
            "the array is on a GPU, but the communicator's back end is cpu"
        );
        if let Some(stream) = loan.stream {
            self.owners.on_gpu.push(object.clone().unbind());
            self.streams.extend(Some(stream).filter(|stream| !self.streams.contains(stream)));
        }
        self.owners.memory.push(loan.owner);
        Ok(loan.array)
    }

    /// An array without gaps.
    pub fn dense(&mut self, object: &Bound<'_, PyAny>, access: Access) -> Result<Array> {
        let array = self.array(object, access)?;
        if array.is_dense() { Ok(array) } else { self.pack(array, access) }
    }

    /// An array whose rows have no gaps within them.
    pub fn rows(&mut self, object: &Bound<'_, PyAny>, access: Access) -> Result<Array> {
        let array = self.array(object, access)?;
        array.rows()?;
        if array.has_dense_rows() { Ok(array) } else { self.pack(array, access) }
    }

    /// A dense copy of an array, in the same kind of memory.
    pub fn pack(&mut self, original: Array, access: Access) -> Result<Array> {
        ensure!(
            !self.is_recorded,
            "this operation cannot take an array of the shape {:?} with the strides {:?} in a group; pass a contiguous one",
            original.shape,
            original.strides
        );
        let (memory, copy) = self.work(|comm| {
            let new =
                Memory::new(comm.device(), original.shape.clone(), original.dtype, original.is_on_device)?;
            // SAFETY: this call keeps both. What a call leaves alone must stay, so an output is packed too.
            unsafe { original.copy_to(comm.device(), &new.1) }.map(|()| new)
        })?;
        self.owners.memory.push(Box::new(memory));
        self.packed.extend((access == Access::Write).then(|| Packed { copy: copy.clone(), original }));
        Ok(copy)
    }

    /// Does `work` without the GIL, after the work that the producers of the arrays have queued.
    pub fn work<R>(&mut self, work: impl FnOnce(&rankweave::Comm) -> rankweave::Result<R>) -> Result<R> {
        let streams = std::mem::take(&mut self.streams);
        self.open
            .wait(self.py, || synchronize(self.open.device(), &streams).and_then(|()| work(&self.open.comm)))
    }

    /// The last [`work`](Self::work) of the call.
    pub fn finish<R>(mut self, work: impl FnOnce(&rankweave::Comm) -> rankweave::Result<R>) -> Result<R> {
        let packed = std::mem::take(&mut self.packed);
        self.work(|comm| {
            let result = work(comm)?;
            // SAFETY: this call keeps both, and the original may be written.
            packed
                .iter()
                .try_for_each(|Packed { copy, original }| unsafe { copy.copy_to(comm.device(), original) })?;
            Ok(result)
        })
    }
}
