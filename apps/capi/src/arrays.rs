//! Distributed arrays of any number of dimensions: their handles, redistribution and halo exchange.

use std::any::Any;
use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;
use weave::{Comm, Decomposition, DistArray, DistArrayMut, Element, NdViewMut, Result};

use crate::arguments::{array, natural, naturals, output};
use crate::boundary::{about, ensure, exported, invalid};
use crate::buffers::{self, Buffer};
use crate::call::{Call, collective, recorded};
use crate::context::{Context, check_mpi_still_runs};
use crate::data::Rows;
use crate::elements::with_type;
use crate::handles::{Held, Kept, SharedHandles};
use crate::header::{rankweave_array, rankweave_context, rankweave_matrix, rankweave_section};
use crate::matrix::Matrix;
use crate::section;

static ARRAYS: SharedHandles<Array> = SharedHandles::new();

const UNKNOWN: &str = "the array is null, or has been destroyed";

pub struct Array {
    /// A `DistArrayMut` of the type that `element` names.
    typed: Mutex<Box<dyn Any + Send>>,
    pub element: c_int,
    cut: Decomposition,
    /// The bytes of this rank's piece without its ghost cells, if it can be an operand of a product. Otherwise just its start.
    rows: Rows<u8>,
    /// Keeps the program from freeing it, if the piece is in the library's memory.
    _buffer: Option<Arc<Buffer>>,
    context: Held<Context>,
}

impl Array {
    /// The array that the argument `name` is the handle of. It must be of `comm`'s context.
    pub fn of(comm: &Comm, name: &str, handle: rankweave_array) -> Result<Held<Self>> {
        let array = ARRAYS.hold(handle).ok_or_else(|| about(name, invalid(UNKNOWN)))?;
        ensure!(std::ptr::eq(&array.context.comm, comm), "`{name}` is of another context");
        Ok(array)
    }

    fn create<T: Element>(
        context: &Held<Context>,
        element: c_int,
        rows: Rows<u8>,
        array: DistArrayMut<'static, T>,
    ) -> Result<rankweave_array> {
        let (cut, _buffer) = (array.decomposition().clone(), buffers::around(rows.start.addr()));
        ARRAYS.insert(Self {
            typed: Mutex::new(Box::new(array)),
            element,
            cut,
            rows,
            _buffer,
            context: context.clone(),
        })
    }

    /// `T` must be the type that [`element`](Self::element) names.
    ///
    /// # Safety
    /// The header has the program keep the memory, and leave it alone, for as long as a call or a group uses it.
    pub unsafe fn view<T: Element>(&self) -> DistArrayMut<'static, T> {
        let mut typed = self.typed.lock();
        let array = typed.downcast_mut::<DistArrayMut<'static, T>>().expect("it has this type");
        // SAFETY: only the lifetime changes. The result borrows the program's memory, and nothing of `array`.
        unsafe { std::mem::transmute::<DistArrayMut<'_, T>, DistArrayMut<'static, T>>(array.reborrow()) }
    }

    pub fn dimensions(&self) -> usize {
        self.cut.shape().len()
    }

    /// For operands of a product: whether they share a byte on this rank.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.rows.overlaps(&other.rows)
    }

    /// As [`of`](Self::of), for a call that a group may keep.
    fn in_call(call: &mut Call<'_>, name: &str, handle: rankweave_array) -> Result<Held<Self>> {
        let array = Self::of(call.comm(), name, handle)?;
        call.recording.iter_mut().for_each(|recording| recording.keep_buffer_at(array.rows.start.addr()));
        Ok(array)
    }
}

/// A list of numbers that are not negative.
unsafe fn counts(name: &str, list: *const c_int, len: usize) -> Result<Vec<usize>> {
    // SAFETY: see the crate's contract.
    unsafe { array(name, list, len) }?.iter().map(|&number| natural(name, number)).collect()
}

/// Every rank must call it.
unsafe fn adopt<T: Element>(
    context: &Context,
    piece: &rankweave_section,
    grid: *const c_int,
    ghosts: *const i64,
) -> Result<DistArrayMut<'static, T>> {
    let (view, grid, ghosts, interior) = context.check(|| {
        // SAFETY, for every block: see the crate's contract.
        let view: NdViewMut<'static, T> =
            unsafe { section::view(context, piece) }.map_err(|why| about("piece", why))?;
        let shape = view.shape();
        let ghosts = if ghosts.is_null() {
            vec![0; shape.len()]
        } else {
            unsafe { naturals("ghosts", ghosts, shape.len()) }?.into()
        };
        let interior = shape
            .iter()
            .zip(&ghosts)
            .map(|(len, width)| len.checked_sub(2 * width))
            .collect::<Option<Vec<_>>>();
        let interior = interior.ok_or_else(|| {
            invalid(format_args!("a piece of {shape:?} has no room for {ghosts:?} ghost cells"))
        })?;
        Ok((view, unsafe { counts("grid", grid, shape.len()) }?, ghosts, interior))
    })?;
    DistArrayMut::with_ghosts(
        &context.comm,
        &Decomposition::join(&context.comm, &grid, &interior)?,
        &ghosts,
        view,
    )
}

/// The [`rows`](Array::rows) of a piece that has been checked. `own` is its shape without the ghost cells.
fn interior_rows(piece: &rankweave_section, own: &[usize], size: usize) -> Rows<u8> {
    let nothing = Rows::line(piece.data, 0);
    let (&[rows, cols], false) = (own, own.contains(&0)) else { return nothing };
    let skipped =
        |axis: usize| (piece.shape[axis] as isize - own[axis] as isize) / 2 * piece.strides[axis] as isize;
    let start = nothing.start.wrapping_offset(skipped(0) + skipped(1));
    let (down, across) = (piece.strides[0] as usize, piece.strides[1] as usize);
    if cols == 1 || across == size {
        Rows { start, rows, width: cols * size, pitch: down }
    } else {
        Rows { start, rows: cols, width: rows * size, pitch: across }
    }
}

/// The output for a new array, which is null until that has been made.
unsafe fn cleared<'a>(array: *mut rankweave_array) -> Result<&'a mut rankweave_array> {
    // SAFETY: see the crate's contract.
    let array = unsafe { output("array", array) }?;
    *array = std::ptr::null_mut();
    Ok(array)
}

/// Writes a list to an output that may be null.
pub unsafe fn set_list(to: *mut i64, values: &[usize]) {
    for (index, &value) in values.iter().enumerate().filter(|_| !to.is_null()) {
        // SAFETY: see the crate's contract.
        unsafe { to.add(index).write(value as i64) };
    }
}

exported! {
    fn rankweave_even_part(length: i64, parts: c_int, part: c_int, start: *mut i64, count: *mut i64) {
        let (cut, part) = (Decomposition::along(&[natural("length", length)?], 0, natural("parts", parts)?)?, natural("part", part)?);
        ensure!(part < cut.ranks(), "there is no part {part} of {parts}");
        (*output("start", start)?, *output("count", count)?) = (cut.piece_start(part)[0] as i64, cut.piece_shape(part)[0] as i64);
        Ok(())
    }

    fn rankweave_array_create(
        context: rankweave_context, element: c_int, piece: *const rankweave_section, grid: *const c_int, ghosts: *const i64,
        handle: *mut rankweave_array,
    ) {
        let context = Context::of(context)?;
        let (handle, piece) = context.check(|| {
            with_type!(reduced element, _T => Ok((cleared(handle)?, &array("piece", piece, 1)?[0])))
        })?;
        // The ranks of a call compare only the sizes of its elements.
        let mut types = [element, -element];
        context.comm.all_reduce(&mut types, weave::Reduction::Max)?;
        ensure!(types[0] == -types[1], "the ranks disagree on `type`");
        *handle = with_type!(reduced element, T => {
            let array = adopt::<T>(&context, piece, grid, ghosts)?;
            let rows = interior_rows(piece, &array.decomposition().piece_shape(context.comm.rank()), size_of::<T>());
            Array::create(&context, element, rows, array)
        })?;
        Ok(())
    }

    fn rankweave_array_of_matrix(context: rankweave_context, matrix: *const rankweave_matrix, handle: *mut rankweave_array) {
        let context = Context::of(context)?;
        let (handle, checked) = context.check(|| Ok((cleared(handle)?, Matrix::new(&context.comm, "matrix", matrix)?)))?;
        // The array keeps the context.
        let comm: &'static Comm = &*std::ptr::from_ref(&context.comm);
        let element = checked.element();
        *handle = with_type!(reduced element, T => {
            let array = checked.view::<T>(comm)?.into();
            Array::create(&context, element, checked.tile::<T>(comm.rank()).bytes(), array)
        })?;
        Ok(())
    }

    fn rankweave_array_describe(handle: rankweave_array, element: *mut c_int, dimensions: *mut c_int, sizes: *mut i64, starts: *mut i64) {
        let array = ARRAYS.hold(handle).ok_or_else(|| invalid(UNKNOWN))?;
        (*output("type", element)?, *output("dimensions", dimensions)?) = (array.element, array.dimensions() as c_int);
        set_list(sizes, &array.cut.shape());
        set_list(starts, &array.cut.piece_start(array.context.comm.rank()));
        Ok(())
    }

    fn rankweave_array_destroy(handle: rankweave_array) {
        check_mpi_still_runs()?;
        ARRAYS.remove(handle).map(drop).map_err(|why| match why {
            Kept::Unknown => invalid(UNKNOWN),
            Kept::InUse => invalid("the array is in a call, or is listed for a file"),
        })
    }
}

collective! {
    fn rankweave_redistribute_array, rankweave_group_redistribute_array(call, from: rankweave_array, axes: *const c_int, to: rankweave_array) {
        let (from, to) = (Array::in_call(call, "from", from)?, Array::in_call(call, "to", to)?);
        ensure!(from.element == to.element, "both arrays must be of one type");
        let axes = if axes.is_null() { (0..from.dimensions()).collect() } else { counts("axes", axes, from.dimensions())? };
        with_type!(reduced to.element, T => {
            let (source, mut target) = (DistArray::from(from.view::<T>()).permuted_axes(&axes)?, to.view::<T>());
            Ok(match call.group() {
                None => target.assign(source),
                Some(group) => recorded(group.redistribute(source, target)),
            })
        })
    }

    fn rankweave_exchange_halo, rankweave_group_exchange_halo(call, handle: rankweave_array, periodic: *const c_int) {
        let field = Array::in_call(call, "array", handle)?;
        let periodic = Vec::from_iter(array("periodic", periodic, field.dimensions())?.iter().map(|&flag| flag != 0));
        with_type!(reduced field.element, T => Ok(match call.group() {
            None => field.view::<T>().exchange_halo(&periodic),
            Some(group) => recorded(group.exchange_halo(field.view::<T>(), &periodic)),
        }))
    }
}
