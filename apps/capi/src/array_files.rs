//! Reading arrays, scalars and attributes from files, and the list of what is to be written to one.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use parking_lot::Mutex;
use weave::{Attribute, Comm, Hdf5, Result};

use crate::arguments::{array, natural, naturals, optional_text, output, text};
use crate::arrays::{Array, set_list};
use crate::boundary::{ensure, exported, invalid};
use crate::context::{Context, check_mpi_still_runs};
use crate::elements::with_type;
use crate::files::Quiet;
use crate::handles::{Held, SharedHandles};
use crate::header::{RANKWEAVE_MAX_DIMENSIONS, rankweave_array, rankweave_context, rankweave_file};

static FILES: SharedHandles<File> = SharedHandles::new();

const UNKNOWN: &str = "the file is null, has been ended, or is in another thread's call";

thread_local!(static TEXT: RefCell<CString> = RefCell::default());

// The fields drop in this order: the list before what it borrows.
struct File {
    /// After a call has been refused, that error. The end then fails with it on all ranks.
    list: Mutex<Result<Hdf5<'static>>>,
    arrays: Mutex<Vec<Held<Array>>>,
    context: Held<Context>,
}

impl File {
    /// Lets `add` extend the list.
    fn list(
        handle: rankweave_file,
        add: impl FnOnce(&Self, Hdf5<'static>) -> Result<Hdf5<'static>>,
    ) -> Result<()> {
        let file = FILES.hold(handle).ok_or_else(|| invalid(UNKNOWN))?;
        let mut list = file.list.lock();
        *list = std::mem::replace(&mut *list, Err(invalid("a call has panicked")))
            .and_then(|list| add(&file, list));
        list.as_ref().map(drop).map_err(Clone::clone)
    }

    fn take(handle: rankweave_file) -> Result<Box<Self>> {
        check_mpi_still_runs()?;
        FILES.remove(handle).map_err(|_| invalid(UNKNOWN))
    }

    /// Destroys the handle, and gives its list to `end`. Every rank must call it.
    fn end(handle: rankweave_file, end: fn(Hdf5<'static>) -> Result<()>) -> Result<()> {
        let Self { context, arrays: _arrays, list } = *Self::take(handle)?;
        let _quiet = Quiet::new(&context.comm)?;
        end(context.agree(|| list.into_inner())?)
    }
}

/// Lists the array `$array` by a method of `Hdf5`, whose arguments between the dataset's name and the array follow.
macro_rules! list_array {
    ($file:expr, $dataset:expr, $array:expr, $method:ident $(, $between:expr)?) => {
        File::list($file, |file, list| {
            let (name, array) = (text("dataset", $dataset)?, Array::of(&file.context.comm, "array", $array)?);
            file.arrays.lock().push(array.clone());
            with_type!(reduced array.element, T => Ok(list.$method::<T>(name, $($between,)? array.view::<T>())))
        })
    };
}

/// Lists an attribute.
unsafe fn list_attribute(
    file: rankweave_file,
    object: *const c_char,
    key: *const c_char,
    value: impl FnOnce() -> Result<Attribute>,
) -> Result<()> {
    // SAFETY: see the crate's contract.
    File::list(file, |_, list| unsafe {
        Ok(list.attribute(text("object", object)?, text("key", key)?, value()?))
    })
}

/// Starts a collective call that reads the file at `path`. `arguments` checks the others, and `read` does the rest.
unsafe fn read_from<A>(
    context: rankweave_context,
    path: *const c_char,
    arguments: impl FnOnce(&Comm) -> Result<A>,
    read: impl FnOnce(&Context, Hdf5<'_>, A) -> Result<()>,
) -> Result<()> {
    let context = Context::of(context)?;
    let _quiet = Quiet::new(&context.comm)?;
    // SAFETY: see the crate's contract.
    let (path, arguments) =
        context.agree(|| Ok((unsafe { text("path", path) }?, arguments(&context.comm)?)))?;
    read(&context, Hdf5::at(&context.comm, path), arguments)
}

unsafe fn read_scalar<T: weave::Element>(
    context: rankweave_context,
    path: *const c_char,
    dataset: *const c_char,
    slice: *const c_char,
    value: *mut T,
) -> Result<()> {
    // SAFETY: see the crate's contract.
    unsafe {
        let arguments = |_: &Comm| {
            Ok((text("dataset", dataset)?, optional_text("slice", slice)?, output("value", value)?))
        };
        read_from(context, path, arguments, |_, file, (dataset, slice, value)| {
            file.read_scalar(dataset, slice.unwrap_or_default()).map(|found| *value = found)
        })
    }
}

/// Reads an attribute, and lets `deliver` set the outputs. Its failure on one rank is an error on all.
unsafe fn read_attribute(
    context: rankweave_context,
    path: *const c_char,
    [object, key]: [*const c_char; 2],
    deliver: impl FnOnce(Attribute) -> Result<()>,
) -> Result<()> {
    // SAFETY: see the crate's contract.
    unsafe {
        let arguments = |_: &Comm| Ok((text("object", object)?, text("key", key)?));
        read_from(context, path, arguments, |context, file, (object, key)| {
            context.comm.agree(deliver(file.read_attribute(object, key)?))
        })
    }
}

unsafe fn deliver_list<T: Copy>(found: &[T], capacity: i64, values: *mut T, count: *mut i64) -> Result<()> {
    // SAFETY, for all blocks: see the crate's contract.
    *unsafe { output("count", count) }? = found.len() as i64;
    ensure!(
        found.len() <= natural("capacity", capacity)?,
        "it has {} values, and `capacity` is {capacity}",
        found.len()
    );
    unsafe { array("values", values, found.len()) }?;
    found.iter().enumerate().for_each(|(index, &value)| unsafe { values.add(index).write(value) });
    Ok(())
}

exported! {
    fn rankweave_file_begin(context: rankweave_context, path: *const c_char, handle: *mut rankweave_file) {
        let (context, handle) = (Context::of(context)?, output("file", handle)?);
        // The file keeps the context.
        let comm: &'static Comm = &*std::ptr::from_ref(&context.comm);
        let list = text("path", path).map(|path| Hdf5::at(comm, path));
        *handle = FILES.insert(File { list: list.into(), arrays: Mutex::default(), context })?;
        Ok(())
    }

    fn rankweave_file_with_array(file: rankweave_file, dataset: *const c_char, array: rankweave_array) {
        list_array!(file, dataset, array, with_array)
    }

    fn rankweave_file_with_slice(file: rankweave_file, dataset: *const c_char, slice: *const c_char, array: rankweave_array) {
        list_array!(file, dataset, array, with_slice, optional_text("slice", slice)?.unwrap_or_default())
    }

    fn rankweave_file_append(file: rankweave_file, dataset: *const c_char, axis: c_int, array: rankweave_array) {
        list_array!(file, dataset, array, append, natural("axis", axis)?)
    }

    fn rankweave_file_stack(file: rankweave_file, dataset: *const c_char, array: rankweave_array) {
        list_array!(file, dataset, array, stack)
    }

    fn rankweave_file_with_zeros(file: rankweave_file, dataset: *const c_char, element: c_int, dimensions: c_int, shape: *const i64) {
        File::list(file, |_, list| {
            let shape = naturals("shape", shape, natural("dimensions", dimensions)?)?;
            with_type!(reduced element, T => Ok(list.with_zeros::<T>(text("dataset", dataset)?, shape)))
        })
    }

    fn rankweave_file_with_real(file: rankweave_file, dataset: *const c_char, value: f64) {
        File::list(file, |_, list| Ok(list.with_scalar(text("dataset", dataset)?, value)))
    }

    fn rankweave_file_with_integer(file: rankweave_file, dataset: *const c_char, value: i64) {
        File::list(file, |_, list| Ok(list.with_scalar(text("dataset", dataset)?, value)))
    }

    fn rankweave_file_stack_real(file: rankweave_file, dataset: *const c_char, value: f64) {
        File::list(file, |_, list| Ok(list.stack_scalar(text("dataset", dataset)?, value)))
    }

    fn rankweave_file_stack_integer(file: rankweave_file, dataset: *const c_char, value: i64) {
        File::list(file, |_, list| Ok(list.stack_scalar(text("dataset", dataset)?, value)))
    }

    fn rankweave_file_chunks(file: rankweave_file, dimensions: c_int, shape: *const i64) {
        File::list(file, |_, list| Ok(list.chunks(naturals("shape", shape, natural("dimensions", dimensions)?)?)))
    }

    fn rankweave_file_gzip(file: rankweave_file, level: c_int) {
        File::list(file, |_, list| Ok(list.gzip(natural("level", level)? as u32)))
    }

    fn rankweave_file_text_attribute(file: rankweave_file, object: *const c_char, key: *const c_char, value: *const c_char) {
        list_attribute(file, object, key, || text("value", value).map(Attribute::from))
    }

    fn rankweave_file_real_attribute(file: rankweave_file, object: *const c_char, key: *const c_char, count: i64, values: *const f64) {
        list_attribute(file, object, key, || Ok(match array("values", values, natural("count", count)?)? {
            &[one] => one.into(),
            all => all.into(),
        }))
    }

    fn rankweave_file_integer_attribute(file: rankweave_file, object: *const c_char, key: *const c_char, count: i64, values: *const i64) {
        list_attribute(file, object, key, || Ok(match array("values", values, natural("count", count)?)? {
            &[one] => one.into(),
            all => all.into(),
        }))
    }

    fn rankweave_file_write(file: rankweave_file) {
        File::end(file, Hdf5::write)
    }

    fn rankweave_file_add(file: rankweave_file) {
        File::end(file, Hdf5::add)
    }

    fn rankweave_file_discard(file: rankweave_file) {
        File::take(file).map(drop)
    }

    fn rankweave_dataset_dims(context: rankweave_context, path: *const c_char, dataset: *const c_char, dimensions: *mut c_int, sizes: *mut i64) {
        read_from(context, path, |_| Ok((text("dataset", dataset)?, output("dimensions", dimensions)?)), |_, file, (dataset, dimensions)| {
            let dims = file.dims(dataset)?;
            ensure!(dims.len() <= RANKWEAVE_MAX_DIMENSIONS as usize, "{dataset} has {} dimensions", dims.len());
            *dimensions = dims.len() as c_int;
            set_list(sizes, &dims);
            Ok(())
        })
    }

    fn rankweave_read_array(context: rankweave_context, path: *const c_char, dataset: *const c_char, slice: *const c_char, array: rankweave_array) {
        let arguments = |comm: &Comm| Ok((text("dataset", dataset)?, optional_text("slice", slice)?, Array::of(comm, "array", array)?));
        read_from(context, path, arguments, |_, file, (dataset, slice, array)| {
            with_type!(reduced array.element, T => file.read_slice(dataset, slice.unwrap_or_default(), array.view::<T>()))
        })
    }

    fn rankweave_read_real(context: rankweave_context, path: *const c_char, dataset: *const c_char, slice: *const c_char, value: *mut f64) {
        read_scalar(context, path, dataset, slice, value)
    }

    fn rankweave_read_integer(context: rankweave_context, path: *const c_char, dataset: *const c_char, slice: *const c_char, value: *mut i64) {
        read_scalar(context, path, dataset, slice, value)
    }

    fn rankweave_read_text_attribute(
        context: rankweave_context, path: *const c_char, object: *const c_char, key: *const c_char, value: *mut *const c_char,
    ) {
        read_attribute(context, path, [object, key], |found| {
            let Attribute::Text(found) = found else { return Err(invalid("the attribute is not one string")) };
            TEXT.set(CString::new(found).map_err(invalid)?);
            output("value", value).map(|value| *value = TEXT.with_borrow(|text| text.as_ptr()))
        })
    }

    fn rankweave_read_real_attribute(
        context: rankweave_context, path: *const c_char, object: *const c_char, key: *const c_char, capacity: i64, values: *mut f64,
        count: *mut i64,
    ) {
        read_attribute(context, path, [object, key], |found| match found {
            Attribute::Real(one) => deliver_list(&[one], capacity, values, count),
            Attribute::Reals(all) => deliver_list(&all, capacity, values, count),
            _ => Err(invalid("the attribute does not hold floating-point numbers")),
        })
    }

    fn rankweave_read_integer_attribute(
        context: rankweave_context, path: *const c_char, object: *const c_char, key: *const c_char, capacity: i64, values: *mut i64,
        count: *mut i64,
    ) {
        read_attribute(context, path, [object, key], |found| match found {
            Attribute::Integer(one) => deliver_list(&[one], capacity, values, count),
            Attribute::Integers(all) => deliver_list(&all, capacity, values, count),
            _ => Err(invalid("the attribute does not hold integers")),
        })
    }
}
