//! What the blocking form of a collective call shares with the form that a group records.

use std::ffi::c_void;

use weave::{
    Comm, DeviceBuffer, Element, Group, HostBuffer, NdViewMut, Parts, Pending, Result, View, ViewMut,
};

use crate::arguments::naturals;
use crate::boundary::{ensure, invalid};
use crate::context::Context;
use crate::data::Rows;
use crate::elements::Kind;
use crate::group::Recording;
use crate::header::{rankweave_context, rankweave_group};
use crate::section::Section;

/// Defines both forms of collective calls of the header. A body has a [`Call`] and the other arguments, and gives
/// a [`Checked`].
macro_rules! collective {
    ($(fn $blocking:ident, $recorded:ident($call:ident $(, $argument:ident: $Type:ty)* $(,)?) $body:block)*) => {$(
        const _: () = {
            #[inline(always)]
            #[allow(clippy::too_many_arguments, unused_unsafe)]
            unsafe fn body($call: &mut $crate::call::Call<'_> $(, $argument: $Type)*) -> $crate::call::Checked {
                unsafe { $body }
            }

            $crate::boundary::exported! {
                fn $blocking(context: $crate::header::rankweave_context $(, $argument: $Type)*) {
                    $crate::call::Call::block(context, move |call| body(call $(, $argument)*))
                }

                fn $recorded(group: $crate::header::rankweave_group $(, $argument: $Type)*) {
                    $crate::call::Call::record(group, move |call| body(call $(, $argument)*))
                }
            }
        };
    )*};
}

pub(crate) use collective;

/// An error if this rank's arguments are refused, in which case the call has not been made. Otherwise the outcome of
/// the call.
pub type Checked = Result<Result<()>>;

/// The outcome of recording an operation. Its failure would be its group's.
#[inline]
pub fn recorded<R>(_: Pending<R>) -> Result<()> {
    Ok(())
}

pub struct Call<'a> {
    pub context: &'a Context,
    /// `None` in a blocking call.
    pub recording: Option<&'a mut Recording>,
    packed: Vec<Packed>,
}

/// A section that a blocking call has packed. It keeps the copy, and unpacks it if the call writes it.
type Packed = Box<dyn FnOnce(&Context) -> Result<()>>;

/// A data argument.
#[derive(Clone, Copy)]
pub struct Data {
    pub name: &'static str,
    pointer: *const c_void,
    is_strided: bool,
    is_written: bool,
}

impl Data {
    #[inline]
    pub fn input(name: &'static str, kind: Kind, pointer: *const c_void) -> Self {
        Self { name, pointer, is_strided: kind.is_strided, is_written: false }
    }

    #[inline]
    pub fn output(name: &'static str, kind: Kind, pointer: *mut c_void) -> Self {
        Self { is_written: true, ..Self::input(name, kind, pointer) }
    }

    /// Whether it is a section whose elements do not simply follow each other.
    #[inline]
    pub unsafe fn has_gaps<T: Element>(self) -> Result<bool> {
        if !self.is_strided {
            return Ok(false);
        }
        // SAFETY: passed on to the caller.
        let section = unsafe { Section::<T>::read(self.name, self.pointer) }?;
        Ok(section.as_rows().is_none_or(|rows| rows.has_gaps()))
    }

    /// Whether both are the same array, or the same section.
    #[inline]
    pub unsafe fn is<T: Element>(self, other: Self) -> Result<bool> {
        if !self.is_strided {
            return Ok(self.pointer == other.pointer);
        }
        // SAFETY: passed on to the caller.
        let [own, other] = [self, other].map(|data| unsafe { Section::<T>::read(data.name, data.pointer) });
        Ok(own?.is(&other?))
    }
}

/// How many elements a call takes of its data. A plain array is taken to have that many.
#[derive(Clone, Copy)]
pub enum Len {
    Exactly(usize),
    AtLeast(usize),
}

/// A count and perhaps an offset for each rank.
#[derive(Clone, Copy)]
pub struct Division<'a> {
    pub counts: &'a [usize],
    pub offsets: Option<&'a [usize]>,
}

impl Division<'_> {
    /// Each list comes with the name of its argument. The offsets may be null.
    #[inline]
    pub unsafe fn read(
        ranks: usize,
        counts: (&str, *const i64),
        offsets: (&str, *const i64),
    ) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let list = |(name, pointer)| unsafe { naturals(name, pointer, ranks) };
        let (_, given_offsets) = offsets;
        Ok(Self {
            counts: list(counts)?,
            offsets: if given_offsets.is_null() { None } else { Some(list(offsets)?) },
        })
    }

    /// The elements that its buffer must have.
    #[inline]
    pub fn end(self) -> usize {
        match self.offsets {
            None => self.counts.iter().fold(0, |end, &count| end.saturating_add(count)),
            Some(offsets) => {
                let parts = self.counts.iter().zip(offsets).filter(|(count, _)| **count > 0);
                parts.fold(0, |end, (count, offset)| end.max(count + offset))
            }
        }
    }

    #[inline]
    pub fn parts(self) -> Parts {
        match self.offsets {
            None => Parts::counts(self.counts),
            Some(offsets) => Parts::displaced(self.counts, offsets),
        }
    }

    /// Whether every part is whole rows of `width` elements.
    pub fn is_of_rows(self, width: usize) -> bool {
        self.parts().iter().all(|(_, span)| span.start % width == 0 && span.end % width == 0)
    }

    /// The parts of `data`. If that has gaps, they must be [whole rows](Self::is_of_rows).
    #[inline]
    pub fn parts_of<T: Element>(self, data: Rows<T>) -> Parts {
        if data.has_gaps() { self.rows_of(data.width) } else { self.parts() }
    }

    #[inline(never)]
    fn rows_of(self, width: usize) -> Parts {
        Parts::sparse(self.parts().iter().map(|(rank, span)| (rank, span.start / width..span.end / width)))
            .of_rows()
    }
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn block(context: rankweave_context, body: impl FnOnce(&mut Call<'_>) -> Checked) -> Result<()> {
        let context = Context::of(context)?;
        let mut call = Call { context: &context, recording: None, packed: Vec::new() };
        context.check(|| body(&mut call))??;
        if call.packed.is_empty() {
            // It has allocated nothing, and this saves a call of its destructor.
            std::mem::forget(call);
            return Ok(());
        }
        call.packed.into_iter().try_for_each(|unpack| unpack(&context))
    }

    #[inline(always)]
    pub fn record(group: rankweave_group, body: impl FnOnce(&mut Call<'_>) -> Checked) -> Result<()> {
        crate::group::record(group, |context, recording| {
            body(&mut Call { context, recording: Some(recording), packed: Vec::new() })?
        })
    }

    #[inline]
    pub fn comm(&self) -> &'a Comm {
        &self.context.comm
    }

    /// The group to record in, unless the call is blocking.
    #[inline]
    pub fn group(&mut self) -> Option<&mut Group<'static>> {
        self.recording.as_mut().map(|recording| &mut recording.group)
    }

    /// The memory that the call works on for `data`. `takes_gaps` says whether it can work on rows of some width that
    /// have gaps between them. A blocking call packs any other section, and a group refuses it.
    #[inline]
    pub unsafe fn rows<T: Element>(
        &mut self,
        data: Data,
        len: Len,
        takes_gaps: impl FnOnce(usize) -> bool,
    ) -> Result<Rows<T>> {
        let (Len::Exactly(count) | Len::AtLeast(count)) = len;
        let rows: Rows<T> = if data.is_strided {
            // SAFETY: passed on to the caller.
            unsafe { self.section(data, len, takes_gaps) }?
        } else {
            Rows::line(data.pointer, count)
        };
        if let Some(recording) = &mut self.recording {
            recording.keep_buffer_at(rows.start.addr());
        }
        Ok(rows)
    }

    /// A section of `count` elements, for a call that takes any.
    pub unsafe fn array<T: Element>(&mut self, data: Data, count: usize) -> Result<NdViewMut<'static, T>> {
        // SAFETY, for both: passed on to the caller.
        let section = unsafe { Section::<T>::read_exactly(data.name, data.pointer, count) }?;
        self.recording.iter_mut().for_each(|recording| recording.keep_buffer_at(section.address()));
        unsafe { section.locate(self.context, data.name) }
    }

    #[inline(never)]
    unsafe fn section<T: Element>(
        &mut self,
        data: Data,
        len: Len,
        takes_gaps: impl FnOnce(usize) -> bool,
    ) -> Result<Rows<T>> {
        let Data { name, pointer, is_written, .. } = data;
        // SAFETY, here and below: passed on to the caller.
        let (section, count) = match len {
            Len::Exactly(count) => (unsafe { Section::<T>::read_exactly(name, pointer, count) }?, count),
            Len::AtLeast(count) => (unsafe { Section::read(name, pointer) }?, count),
        };
        ensure!(section.len >= count, "`{name}` has {} elements, but the call takes {count}", section.len);
        match section.as_rows() {
            Some(rows) if !rows.has_gaps() => Ok(rows.reshaped(1, count)),
            Some(rows) if takes_gaps(rows.width) => Ok(rows),
            _ if self.recording.is_none() => {
                Ok(unsafe { self.pack(name, section, is_written) }?.reshaped(1, count))
            }
            _ => Err(invalid(format_args!(
                "`{name}` has gaps that this operation cannot take in a group; the blocking call takes any section"
            ))),
        }
    }

    /// Copies a section to a new buffer, in the same kind of memory.
    unsafe fn pack<T: Element>(
        &mut self,
        name: &str,
        section: Section<T>,
        is_written: bool,
    ) -> Result<Rows<T>> {
        let context = self.context;
        // SAFETY, here and below: see the crate's contract. The copy lasts until the call has ended.
        let pieces = section.pieces().map(|piece| unsafe { piece.locate(context, name) });
        let mut pieces = pieces.collect::<Result<Vec<_>>>()?;
        let is_on_host = View::from(pieces[0].reborrow()).block(..1, ..1).into_slice().is_some();
        let device = context.comm.device();
        let (start, buffer): (_, Box<dyn Send>) = if is_on_host {
            HostBuffer::<T>::zeros(device, section.len)
                .map(|new| (new.view().as_ptr(), Box::new(new) as _))?
        } else {
            DeviceBuffer::<T>::zeros(device, section.len)
                .map(|new| (new.view().as_ptr(), Box::new(new) as _))?
        };
        let rows = Rows::line(start.cast(), section.len);
        let mut copy = move |context: &Context, is_packing: bool| {
            let mut rest = unsafe { rows.locate(context, "a packed copy") }?;
            let pieces = &mut pieces;
            context.stream.lock().scope(|queue| {
                for piece in pieces {
                    let part;
                    (part, rest) = rest.split_at(piece.len());
                    if is_packing {
                        queue.copy(piece.reborrow(), part)
                    } else {
                        queue.copy(part, piece.reborrow())
                    }?;
                }
                Ok(())
            })
        };
        // What the call leaves alone must stay, so an output is packed too.
        copy(context, true)?;
        self.packed.push(Box::new(move |context| {
            let _buffer = buffer;
            if is_written { copy(context, false) } else { Ok(()) }
        }));
        Ok(rows)
    }

    /// Views of an input and an output, which may not overlap.
    #[inline]
    pub unsafe fn apart<T: Element>(
        &self,
        send: Rows<T>,
        recv: Rows<T>,
        hint: &str,
    ) -> Result<(View<'static, T>, ViewMut<'static, T>)> {
        // SAFETY: passed on to the caller.
        let views = unsafe { (send.view(self.context, "send")?, recv.view_mut(self.context, "recv")?) };
        ensure!(!send.overlaps(&recv), "`send` and `recv` overlap{hint}");
        Ok(views)
    }
}
