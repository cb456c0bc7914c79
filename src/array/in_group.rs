//! Redistributions and halo exchanges, as operations of a group.

use super::dist_array::{DistArray, DistArrayMut};
use super::piece::Move;
use crate::collective::Call;
use crate::comm::Comm;
use crate::element::Element;
use crate::group::{Group, Pending};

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
}
