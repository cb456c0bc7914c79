//! Kernels that the layers above bring with them. Each has a source for GPUs, and the same computation for the host.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::launch::Launch;

/// One call of a kernel. The implementing type holds its arguments, with matrices as [`DeviceRect`]s.
pub(crate) trait BuiltIn: Send + 'static {
    /// The function that a GPU runs.
    fn function(&self) -> Function;

    fn launch(&self) -> Launch;

    /// The bytes of that function's only parameter, a struct that is passed by value.
    fn parameter(&self) -> Vec<u8>;

    /// Does on the host what the function does on a GPU. It is called in the rank's thread pool.
    ///
    /// # Safety
    /// Its rectangles must be valid host memory that nothing else writes, or reads where it writes.
    unsafe fn run_on_host(&self);
}

/// An `extern "C" __global__` function. Its source is compiled when it is first used with these options.
pub(crate) struct Function {
    pub source: &'static str,
    pub options: Vec<String>,
    pub name: &'static str,
    /// For a source that suits only one NVIDIA architecture: what to compile it for.
    pub cuda_target: Option<&'static str>,
}

impl Function {
    /// A function of the sources that every GPU has loaded from its start.
    pub fn standing(name: &'static str) -> Self {
        Self { source: "", options: Vec::new(), name, cuda_target: None }
    }
}

/// A call that has been compiled and bound to its arguments. Launching it allocates nothing, and so can be captured.
#[derive(Clone)]
pub(crate) struct BoundKernel {
    pub(super) call: Arc<dyn BuiltIn + Sync>,
    /// The vendor's handle, or 0 on the host.
    pub(super) function: usize,
    pub(super) launch: Launch,
    pub(super) parameter: Vec<u8>,
}

/// Rows of memory, at the address that a queue's kernels see. `kernels/rect.cu` has the same fields.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct DeviceRect {
    pub address: usize,
    pub rows: usize,
    /// The bytes in a row.
    pub width: usize,
    /// The bytes from one row to the next.
    pub pitch: usize,
}

impl DeviceRect {
    /// # Safety
    /// The row must be valid host memory, aligned for `T`, that nothing writes during `'a`.
    pub unsafe fn row<'a, T>(&self, index: usize) -> &'a [T] {
        // SAFETY: passed on to the caller.
        unsafe { &*self.row_pointer(index) }
    }

    /// # Safety
    /// As for [`row`](Self::row), and nothing else may read it either.
    pub unsafe fn row_mut<'a, T>(&self, index: usize) -> &'a mut [T] {
        // SAFETY: passed on to the caller.
        unsafe { &mut *self.row_pointer(index) }
    }

    fn row_pointer<T>(&self, index: usize) -> *mut [T] {
        assert!(index < self.rows);
        // An empty row may have any address.
        let start = if self.width == 0 { align_of::<T>() } else { self.address + index * self.pitch };
        std::ptr::slice_from_raw_parts_mut(start as *mut T, self.width / size_of::<T>())
    }
}
