//! Reductions of arrays with any strides. One with gaps is packed, reduced and unpacked.

use super::bound_schedule::BoundSchedule;
use super::packed::Packed;
use super::reduce::Combine;
use super::sizes::Moves;
use crate::comm::Comm;
use crate::device::NdViewMut;
use crate::element::{Reducible, Reduction};
use crate::error::Result;
use crate::memory::{Region, Strided};
use crate::transport::Key;

impl Combine {
    /// As [`set_up`](Self::set_up).
    pub(super) async fn set_up_strided<'a>(
        self,
        comm: &Comm,
        key: Key,
        root: Option<usize>,
        data: Strided<'a>,
        moves: Moves,
    ) -> Result<BoundSchedule<'a>> {
        if let Some(region) = data.region().filter(Region::is_contiguous) {
            return self.set_up(comm, key, root, region, moves).await;
        }
        let (mut before, mut after) = (BoundSchedule::new(key), BoundSchedule::new(key));
        let region = Packed::new(comm.device(), &[data]).and_then(|packed| {
            // Data that moves now may travel with the vote.
            match moves {
                Moves::Now => packed.run(packed.packing())?,
                Moves::Later => before.after = packed.work(packed.packing())?,
            }
            if root.is_none_or(|root| root == comm.rank()) {
                after.after = packed.work(packed.unpacking())?;
            }
            after.memory.push(packed.memory);
            Ok(packed.region)
        });
        match region {
            Ok(region) => Ok(before.then(self.set_up(comm, key, root, region, moves).await?).then(after)),
            Err(failure) => comm.confirm(key, "reduce", Err(failure)).await,
        }
    }

    fn reduce_strided(self, comm: &Comm, root: Option<usize>, data: Strided<'_>) -> Result<()> {
        if let Some(region) = data.region().filter(Region::is_contiguous) {
            return self.reduce(comm, root, region);
        }
        let packed = Packed::new(comm.device(), &[data]).and_then(|it| it.run(it.packing()).map(|()| it));
        let packed = match packed {
            Ok(packed) => packed,
            Err(failure) => return Self::refuse(comm, failure),
        };
        self.reduce(comm, root, packed.region)?;
        if root.is_none_or(|root| root == comm.rank()) {
            comm.or_poison(packed.run(packed.unpacking()))
        } else {
            Ok(())
        }
    }
}

impl Comm {
    /// As [`reduce`](Self::reduce), for any view of an array. The ranks' elements pair off in row-major order.
    pub fn reduce_array<'a, T: Reducible>(
        &self,
        root: usize,
        data: impl Into<NdViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        Combine::of::<T>(reduction).reduce_strided(self, Some(root), data.into().array)
    }

    /// As [`all_reduce`](Self::all_reduce), for any view of an array. The ranks' elements pair off in row-major order.
    pub fn all_reduce_array<'a, T: Reducible>(
        &self,
        data: impl Into<NdViewMut<'a, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        Combine::of::<T>(reduction).reduce_strided(self, None, data.into().array)
    }
}
