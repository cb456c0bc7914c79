//! Strided arrays laid end to end in one buffer, as a transport or a reduction needs them.

use super::local_work::LocalWork;
use crate::device::{Allocation, BoundCopies, Device};
use crate::error::Result;
use crate::memory::{Region, Space, Strided, StridedCopy};

/// A buffer for the elements of some arrays, in the same kind of memory as they are.
pub(crate) struct Packed<'a> {
    /// Each array as `from`, with its place in the buffer as `to`.
    places: Vec<StridedCopy<'a>>,
    pub region: Region<'a>,
    pub memory: Allocation,
}

impl<'a> Packed<'a> {
    /// All of `arrays` must be on the host, or all on the device. Whoever uses `region` must keep `memory`.
    pub fn new(device: &Device, arrays: &[Strided<'a>]) -> Result<Self> {
        arrays.iter().try_for_each(|array| device.check_owns(array.home))?;
        let is_on_device = device.is_cpu() || arrays.iter().any(Strided::on_device);
        let space = if is_on_device { Space::Device } else { Space::Host };
        let memory = Allocation::new(device, space, arrays.iter().map(Strided::bytes).sum())?;
        // SAFETY: passed on to the caller.
        let (region, mut end) = (unsafe { memory.region().unbound() }, 0);
        let places = arrays.iter().map(|array| {
            end += array.bytes();
            let to = Strided::dense(region.bytes(end - array.bytes()..end), &array.shape(), array.size);
            StridedCopy { from: array.clone(), to }
        });
        Ok(Self { places: places.collect(), region, memory })
    }

    /// The copies from the arrays into the buffer.
    pub fn packing(&self) -> Vec<StridedCopy<'a>> {
        self.places.iter().map(|copy| StridedCopy { from: copy.from.clone(), to: copy.to.clone() }).collect()
    }

    /// The copies from the buffer into the arrays.
    pub fn unpacking(&self) -> Vec<StridedCopy<'a>> {
        self.places.iter().map(|copy| StridedCopy { from: copy.to.clone(), to: copy.from.clone() }).collect()
    }

    pub fn bind(&self, copies: Vec<StridedCopy<'a>>) -> Result<BoundCopies> {
        BoundCopies::new(self.memory.device(), copies)
    }

    /// Makes `copies` now. Nothing else may be using the arrays or the buffer.
    pub fn run(&self, copies: Vec<StridedCopy<'a>>) -> Result<()> {
        // SAFETY: the arrays are borrowed for 'a.
        unsafe { self.bind(copies)?.run(self.memory.device()) }
    }

    pub(super) fn work(&self, copies: Vec<StridedCopy<'a>>) -> Result<LocalWork<'a>> {
        let mut work = LocalWork::default();
        self.bind(copies).map(|copies| work.copy_strided(copies)).map(|()| work)
    }
}
