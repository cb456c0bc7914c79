//! The operations whose sizes are in device memory.

use std::ffi::{c_int, c_void};

use weave::half::{bf16, f16};
use weave::{Element, ExpertLayer, Index, Result, View, ViewMut, Weighted};

use crate::arguments::{area, natural};
use crate::boundary::exported;
use crate::context::Context;
use crate::data::Rows;
use crate::elements::{unknown, with_type};
use crate::group::{Recording, record};
use crate::header::{RANKWEAVE_BF16, RANKWEAVE_F16, RANKWEAVE_F32, RANKWEAVE_F64, rankweave_group};

/// A data argument: its name, its address, and so many rows of so many elements.
#[derive(Clone, Copy)]
struct Array(&'static str, *const c_void, usize, usize);

struct Recorder<'r> {
    context: &'r Context,
    recording: &'r mut Recording,
}

impl Recorder<'_> {
    unsafe fn input<T: Element>(&mut self, array: Array) -> Result<View<'static, T>> {
        // SAFETY: passed on to the caller. The memory is then only read.
        unsafe { self.output(array) }.map(View::from)
    }

    unsafe fn output<T: Element>(
        &mut self,
        Array(name, start, rows, width): Array,
    ) -> Result<ViewMut<'static, T>> {
        self.recording.keep_buffer_at(start.addr());
        // SAFETY: passed on to the caller.
        unsafe { Rows::line(start, area(rows, width)?).locate(self.context, name) }
    }
}

/// The arguments that dispatch and combine share.
#[derive(Clone, Copy)]
struct Layer {
    experts: usize,
    choices: usize,
    width: usize,
    tokens: usize,
    capacity: usize,
    ids: *const c_void,
}

impl Layer {
    fn new(
        experts: c_int,
        choices: c_int,
        width: i64,
        tokens: i64,
        capacity: i64,
        ids: *const c_void,
    ) -> Result<Self> {
        Ok(Self {
            experts: natural("experts", experts)?,
            choices: natural("choices", choices)?,
            width: natural("width", width)?,
            tokens: natural("token_count", tokens)?,
            capacity: natural("capacity", capacity)?,
            ids,
        })
    }

    fn sizes(self) -> ExpertLayer {
        ExpertLayer::new(self.experts, self.choices, self.width)
    }

    fn per_choice(self, name: &'static str, start: *const c_void) -> Array {
        Array(name, start, self.tokens, self.choices)
    }

    // SAFETY, for the blocks of both: passed on to the caller.
    unsafe fn dispatch<T: Element, I: Index>(
        self,
        mut to: Recorder<'_>,
        tokens: *const c_void,
        rows: *mut c_void,
        counts: *mut i64,
    ) -> Result<()> {
        let tokens = unsafe { to.input::<T>(Array("tokens", tokens, self.tokens, self.width)) }?;
        let ids = unsafe { to.input::<I>(self.per_choice("expert_ids", self.ids)) }?;
        let rows = unsafe { to.output(Array("rows", rows, self.capacity, self.width)) }?;
        let counts =
            unsafe { to.output(Array("counts", counts.cast(), self.experts / to.context.ranks, 1)) }?;
        to.recording.group.dispatch(&to.context.comm, self.sizes(), tokens, ids, rows, counts);
        Ok(())
    }

    unsafe fn combine<T: Weighted, I: Index>(
        self,
        mut to: Recorder<'_>,
        answers: *const c_void,
        weights: *const c_void,
        sums: *mut c_void,
    ) -> Result<()> {
        let answers = unsafe { to.input::<T>(Array("answers", answers, self.capacity, self.width)) }?;
        let ids = unsafe { to.input::<I>(self.per_choice("expert_ids", self.ids)) }?;
        let weights = unsafe { to.input(self.per_choice("weights", weights)) }?;
        let sums = unsafe { to.output(Array("sums", sums, self.tokens, self.width)) }?;
        to.recording.group.combine(&to.context.comm, self.sizes(), answers, ids, weights, sums);
        Ok(())
    }
}

exported! {
    fn rankweave_group_all_to_allv_counted(
        group: rankweave_group, kind: c_int, width: i64,
        send: *const c_void, send_capacity: i64, send_counts: *const i64,
        recv: *mut c_void, recv_capacity: i64, recv_counts: *mut i64,
    ) {
        record(group, |context, recording| {
            let (mut to, width) = (Recorder { context, recording }, natural("width", width)?);
            let send = Array("send", send, natural("send_capacity", send_capacity)?, width);
            let recv = Array("recv", recv, natural("recv_capacity", recv_capacity)?, width);
            let send_counts = to.input(Array("send_counts", send_counts.cast(), context.ranks, 1))?;
            let recv_counts = to.output(Array("recv_counts", recv_counts.cast(), context.ranks, 1))?;
            with_type!(moved kind, T => {
                let (send, recv) = (to.input::<T>(send)?, to.output(recv)?);
                to.recording.group.all_to_allv_counted(&context.comm, width, send, send_counts, recv, recv_counts);
                Ok(())
            })
        })
    }

    fn rankweave_group_dispatch(
        group: rankweave_group, experts: c_int, choices: c_int, kind: c_int, width: i64,
        tokens: *const c_void, token_count: i64, id_type: c_int, expert_ids: *const c_void,
        rows: *mut c_void, capacity: i64, counts: *mut i64,
    ) {
        record(group, |context, recording| {
            let (layer, to) = (Layer::new(experts, choices, width, token_count, capacity, expert_ids)?, Recorder { context, recording });
            with_type!(index id_type, I => with_type!(moved kind, T => layer.dispatch::<T, I>(to, tokens, rows, counts)))
        })
    }

    fn rankweave_group_combine(
        group: rankweave_group, experts: c_int, choices: c_int, kind: c_int, width: i64,
        answers: *const c_void, capacity: i64, id_type: c_int, expert_ids: *const c_void,
        weights: *const c_void, sums: *mut c_void, token_count: i64,
    ) {
        record(group, |context, recording| {
            let (layer, to) = (Layer::new(experts, choices, width, token_count, capacity, expert_ids)?, Recorder { context, recording });
            with_type!(index id_type, I => match kind {
                RANKWEAVE_F16 => layer.combine::<f16, I>(to, answers, weights, sums),
                RANKWEAVE_BF16 => layer.combine::<bf16, I>(to, answers, weights, sums),
                RANKWEAVE_F32 => layer.combine::<f32, I>(to, answers, weights, sums),
                RANKWEAVE_F64 => layer.combine::<f64, I>(to, answers, weights, sums),
                other => Err(unknown(other, "real floating-point type")),
            })
        })
    }
}
