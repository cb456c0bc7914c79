//! Arrays of any number of dimensions and any strides, in the operations of a group.

use super::Group;
use super::pending::Pending;
use crate::collective::{Call, Combine};
use crate::comm::Comm;
use crate::device::{NdView, NdViewMut};
use crate::element::{Element, Reducible, Reduction};
use crate::transport::Direction;

/// What has gaps is packed where it lies, on the host or the device.
impl<'a> Group<'a> {
    /// Records a [`send`](Self::send) of any view of an array. It matches any receive of as many elements.
    pub fn send_array<T: Element>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        data: impl Into<NdView<'a, T>>,
    ) -> Pending<()> {
        self.record_strided::<T>(comm, Direction::Send, peer, tag, data.into().array)
    }

    /// Records a [`recv`](Self::recv) into any view of an array.
    pub fn recv_array<T: Element>(
        &mut self,
        comm: &Comm,
        peer: usize,
        tag: u32,
        data: impl Into<NdViewMut<'a, T>>,
    ) -> Pending<()> {
        self.record_strided::<T>(comm, Direction::Receive, peer, tag, data.into().array)
    }

    /// Records a [`Comm::reduce_array`].
    pub fn reduce_array<T: Reducible>(
        &mut self,
        comm: &Comm,
        root: usize,
        data: impl Into<NdViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Pending<()> {
        let (combine, data) = (Combine::of::<T>(reduction), data.into().array);
        self.collective(comm, (), Call::ReduceStrided { combine, root: Some(root), data })
    }

    /// Records a [`Comm::all_reduce_array`].
    pub fn all_reduce_array<T: Reducible>(
        &mut self,
        comm: &Comm,
        data: impl Into<NdViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Pending<()> {
        let (combine, data) = (Combine::of::<T>(reduction), data.into().array);
        self.collective(comm, (), Call::ReduceStrided { combine, root: None, data })
    }
}
