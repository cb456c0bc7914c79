//! Arrays of any number of dimensions and any strides, in the operations of a group.

use super::Group;
use super::pending::Pending;
use crate::array::{DistArray, DistArrayMut, Move};
use crate::collective::{Call, Combine};
use crate::comm::Comm;
use crate::device::{NdView, NdViewMut};
use crate::element::{Element, Reducible, Reduction};
use crate::transport::Direction;

/// What has gaps is packed where it lies, on the host or the device.
impl<'a> Group<'a> {
    fn shuffle(&mut self, comm: &Comm, Move { call, shuffle }: Move<'a>) -> Pending<()> {
        self.collective(comm, (), Call::Shuffle { call, shuffle })
    }

    /// Records a [`DistArrayMut::assign`] of `from` to `to`, which is a collective call.
    pub fn redistribute<T: Element>(
        &mut self,
        from: impl Into<DistArray<'a, T>>,
        to: impl Into<DistArrayMut<'a, T>>,
    ) -> Pending<()> {
        let to = to.into().piece;
        self.shuffle(&to.comm, from.into().piece.redistribution(&to))
    }

    /// Records a [`DistArrayMut::exchange_halo`], which is a collective call.
    pub fn exchange_halo<T: Element>(
        &mut self,
        array: impl Into<DistArrayMut<'a, T>>,
        periodic: &[bool],
    ) -> Pending<()> {
        let piece = array.into().piece;
        self.shuffle(&piece.comm, piece.halo_exchange(periodic))
    }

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
