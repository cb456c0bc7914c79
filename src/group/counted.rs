//! The collective calls whose sizes are in device memory, as operations of a group.

use half::{bf16, f16};

use super::Group;
use crate::collective::{
    Call, CombineCall, CountedAllToAllv, CountedCall, DispatchCall, ExpertLayer, Numbers,
};
use crate::comm::Comm;
use crate::device::{View, ViewMut};
use crate::element::{Element, Index, Reducible};

/// A floating-point type whose rows [`Group::combine`] can add: [`f16`](struct@f16), [`bf16`], `f32` or `f64`.
pub trait Weighted: Reducible {
    /// The type of the weights, and of the sums until they are stored: `f64` for `f64`, and otherwise `f32`.
    type Weight: Element;
}

macro_rules! weighted {
    ($($Type:ty: $Weight:ty),*) => {$(
        impl Weighted for $Type {
            type Weight = $Weight;
        }
    )*};
}

weighted!(f16: f32, bf16: f32, f32: f32, f64: f64);

/// These calls read their sizes from device memory anew in each run, so their group must be [prepared](Self::prepare). All
/// their buffers must be on the device, and have no gaps. They follow the group's other operations, and those of one
/// communicator run in the order recorded.
///
/// If the sizes of a run are wrong on any rank, it moves nothing on all, and sets the received counts to 0. The next
/// [`wait`](super::PreparedGroup::wait) returns the same error on all ranks, and the group still works.
impl<'a> Group<'a> {
    /// Records an all_to_allv of rows of `width` elements, with a count of rows for each rank.
    ///
    /// The parts follow each other in `send`, in order of rank, and so they do in `recv`. The lengths of the two buffers are
    /// their capacities. Each run writes `recv_counts`.
    pub fn all_to_allv_counted<T: Element>(
        &mut self,
        comm: &Comm,
        width: usize,
        send: impl Into<View<'a, T>>,
        send_counts: impl Into<View<'a, i64>>,
        recv: impl Into<ViewMut<'a, T>>,
        recv_counts: impl Into<ViewMut<'a, i64>>,
    ) {
        let call = CountedAllToAllv {
            width,
            size: size_of::<T>(),
            send: send.into().region(),
            recv: recv.into().region(),
            send_counts: send_counts.into().region(),
            recv_counts: recv_counts.into().region(),
        };
        self.collective(comm, (), Call::Counted(CountedCall::AllToAllv(call)));
    }

    /// Records the sending of each of the `tokens` to the experts that `expert_ids` names for it. A number of −1 drops a
    /// choice, and an expert that is named twice gets the token twice. Ranks may have different numbers of tokens.
    ///
    /// `rows` gets them by local expert, then by the rank that they come from, and then in the order that they had there. Its
    /// length is the capacity. `counts` gets the number of rows for each of this rank's experts.
    pub fn dispatch<T: Element, I: Index>(
        &mut self,
        comm: &Comm,
        layer: ExpertLayer,
        tokens: impl Into<View<'a, T>>,
        expert_ids: impl Into<View<'a, I>>,
        rows: impl Into<ViewMut<'a, T>>,
        counts: impl Into<ViewMut<'a, i64>>,
    ) {
        let call = DispatchCall {
            layer,
            size: size_of::<T>(),
            tokens: tokens.into().region(),
            ids: Numbers::of(expert_ids.into()),
            rows: rows.into().region(),
            counts: counts.into().region(),
        };
        self.collective(comm, (), Call::Counted(CountedCall::Dispatch(call)));
    }

    /// Records the way back of a [`dispatch`](Self::dispatch) with the same `expert_ids`. `answers` has a row for each that
    /// the dispatch has brought, and `weights` a number for each choice.
    ///
    /// `sums` gets a row for each token: its answers times their weights, added in the order of its choices. So the bits are
    /// the same in every run and on every route. A token without a choice gets zeros.
    pub fn combine<T: Weighted, I: Index>(
        &mut self,
        comm: &Comm,
        layer: ExpertLayer,
        answers: impl Into<View<'a, T>>,
        expert_ids: impl Into<View<'a, I>>,
        weights: impl Into<View<'a, T::Weight>>,
        sums: impl Into<ViewMut<'a, T>>,
    ) {
        let call = CombineCall {
            layer,
            element: T::ELEMENT_TYPE,
            answers: answers.into().region(),
            ids: Numbers::of(expert_ids.into()),
            weights: weights.into().region(),
            sums: sums.into().region(),
        };
        self.collective(comm, (), Call::Counted(CountedCall::Combine(call)));
    }
}
