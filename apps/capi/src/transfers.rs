//! Sends and receives.

use std::ffi::{c_int, c_void};

use weave::{Element, Result, View};

use crate::arguments::{natural, output, peer};
use crate::boundary::{exported, invalid};
use crate::context::Context;
use crate::data::Rows;
use crate::elements::{Kind, with_type};
use crate::group::{Recording, record};
use crate::header::rankweave_group;
use crate::section::Section;

/// The arguments of a send or a receive.
#[derive(Clone, Copy)]
struct Message {
    /// `None` for `MPI_PROC_NULL`.
    peer: Option<usize>,
    tag: u32,
    kind: Kind,
    data: *const c_void,
    count: usize,
}

impl Message {
    #[inline]
    fn new(
        context: &Context,
        to: c_int,
        tag: c_int,
        kind: c_int,
        data: *const c_void,
        count: i64,
    ) -> Result<Self> {
        let (peer, tag) = (peer(to, context.ranks)?, natural("tag", tag)? as u32);
        Ok(Self { peer, tag, kind: Kind::of(kind), data, count: natural("count", count)? })
    }

    /// The data as one row, if it is a plain array.
    #[inline]
    fn line<T: Element>(&self, recording: &mut Recording) -> Rows<T> {
        recording.keep_buffer_at(self.data.addr());
        Rows::line(self.data, self.count)
    }

    /// The data, if it is a section.
    unsafe fn section<T: Element>(&self, recording: &mut Recording) -> Result<Section<T>> {
        // SAFETY: passed on to the caller.
        let section = unsafe { Section::<T>::read_exactly("data", self.data, self.count) }?;
        recording.keep_buffer_at(section.address());
        Ok(section)
    }

    #[inline(never)]
    unsafe fn record_section<T: Element>(
        &self,
        context: &Context,
        recording: &mut Recording,
        peer: usize,
        is_send: bool,
    ) -> Result<()> {
        // SAFETY, for all three: passed on to the caller.
        let section = unsafe { self.section::<T>(recording) }?;
        let (group, comm) = (&mut recording.group, &context.comm);
        if section.is_scattered() {
            let data = unsafe { section.locate(context, "data") }?;
            if is_send {
                group.send_array(comm, peer, self.tag, data)
            } else {
                group.recv_array(comm, peer, self.tag, data)
            };
            return Ok(());
        }
        let pieces = section
            .pieces()
            .map(|piece| unsafe { piece.locate(context, "data") })
            .collect::<Result<Vec<_>>>()?;
        if is_send {
            group.send_vectored(comm, peer, self.tag, pieces.into_iter().map(View::from));
        } else {
            group.recv_vectored(comm, peer, self.tag, pieces);
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn send<T: Element>(&self, context: &Context, recording: &mut Recording) -> Result<()> {
        let Some(peer) = self.peer else { return Ok(()) };
        // SAFETY, for both: passed on to the caller.
        if self.kind.is_strided {
            unsafe { self.record_section::<T>(context, recording, peer, true) }?;
        } else {
            let data = unsafe { self.line::<T>(recording).view(context, "data") }?;
            recording.group.send(&context.comm, peer, self.tag, data);
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn recv<T: Element>(&self, context: &Context, recording: &mut Recording) -> Result<()> {
        let Some(peer) = self.peer else { return Ok(()) };
        // SAFETY, for both: passed on to the caller.
        if self.kind.is_strided {
            unsafe { self.record_section::<T>(context, recording, peer, false) }?;
        } else {
            let data = unsafe { self.line::<T>(recording).view_mut(context, "data") }?;
            recording.group.recv(&context.comm, peer, self.tag, data);
        }
        Ok(())
    }

    unsafe fn recv_up_to<T: Element>(
        &self,
        context: &Context,
        recording: &mut Recording,
        received: *mut i64,
    ) -> Result<()> {
        // SAFETY, here and below: passed on to the caller. The header has `received` last until the group has ended.
        let Some(peer) = self.peer else {
            unsafe { received.write(0) };
            return Ok(());
        };
        let rows = if self.kind.is_strided {
            let rows = unsafe { self.section::<T>(recording) }?.as_rows().filter(|rows| !rows.has_gaps());
            rows.ok_or_else(|| invalid("`data` has gaps, so it cannot take a shorter send"))?
        } else {
            self.line(recording)
        };
        let data = unsafe { rows.view_mut(context, "data") }?;
        let pending = recording.group.recv_up_to(&context.comm, peer, self.tag, data);
        recording.on_end(pending, move |_, ((), count)| {
            unsafe { received.write(count as i64) };
            Ok(())
        });
        Ok(())
    }
}

exported! {
    fn rankweave_group_send(group: rankweave_group, peer: c_int, tag: c_int, kind: c_int, data: *const c_void, count: i64) {
        record(group, move |context, recording| {
            let message = Message::new(context, peer, tag, kind, data, count)?;
            with_type!(moved message.kind.element, T => message.send::<T>(context, recording))
        })
    }

    fn rankweave_group_recv(group: rankweave_group, peer: c_int, tag: c_int, kind: c_int, data: *mut c_void, count: i64) {
        record(group, move |context, recording| {
            let message = Message::new(context, peer, tag, kind, data, count)?;
            with_type!(moved message.kind.element, T => message.recv::<T>(context, recording))
        })
    }

    fn rankweave_group_recv_up_to(
        group: rankweave_group, peer: c_int, tag: c_int, kind: c_int, data: *mut c_void, count: i64, received: *mut i64,
    ) {
        record(group, move |context, recording| {
            let message = Message::new(context, peer, tag, kind, data, count)?;
            output("received", received)?;
            with_type!(moved message.kind.element, T => message.recv_up_to::<T>(context, recording, received))
        })
    }
}
