//! The calls that the `hdf5` crate's safe layer lacks.

use std::ffi::{CStr, c_char};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::null_mut;

use hdf5::sync::sync;
use hdf5::types::{CompoundField, CompoundType, FloatSize, IntSize, TypeDescriptor};
use hdf5::{Dataset, Dataspace, Datatype, File, FileBuilder, OpenMode, h5check};
use hdf5_sys::h5p::{self, H5P_DEFAULT};
use hdf5_sys::h5t::{self, H5T_class_t as Class};
use hdf5_sys::{h5, h5a, h5d, h5s, h5z};
use mpi::ffi;
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::selection::Stripes;
use crate::element::{ElementType, ScalarType};
use crate::error::printable;
use crate::transport::{Library, MpiComm};

/// The cause of a failure, without the stack of HDF5's own functions above it.
pub(super) fn cause(error: &hdf5::Error) -> String {
    let cause = system_cause(error).unwrap_or_else(|| innermost(error));
    if !cause.contains("version number") {
        return printable(cause);
    }
    let (major, minor, patch) = hdf5::library_version();
    printable(format_args!(
        "{cause}; it seems that a newer HDF5 wrote it than this {major}.{minor}.{patch}, so build with a newer one, or \
         write the file with h5py's default `libver`"
    ))
}

/// What the operating system said, if it was that which failed.
pub(super) fn system_cause(error: &hdf5::Error) -> Option<String> {
    Some(innermost(error).split_once("error message = '")?.1.split_once('\'')?.0.into())
}

fn innermost(error: &hdf5::Error) -> String {
    error
        .stack()
        .as_deref()
        .and_then(<[_]>::last)
        .map_or_else(|| error.to_string(), |frame| frame.desc().into())
}

/// Whether MPI is running, at a thread level that allows no calls from this thread.
pub(super) fn mpi_forbids_this_thread() -> bool {
    let (mut has_started, mut level, mut is_main) = (0, 0, 0);
    // SAFETY: any thread may make these calls: the first at any time, and the others while MPI runs.
    unsafe {
        ffi::MPI_Initialized(&mut has_started);
        if has_started == 0 || Library::has_ended() {
            return false;
        }
        ffi::MPI_Query_thread(&mut level);
        ffi::MPI_Is_thread_main(&mut is_main);
        level < ffi::RSMPI_THREAD_SERIALIZED && is_main == 0
    }
}

/// Opens a file for this rank alone. It takes no lock, which many cluster file systems refuse.
///
/// It names the POSIX driver, `sec2`, because `HDF5_DRIVER` in the environment can make MPI-IO the default.
pub(super) fn open(path: &Path, mode: OpenMode) -> hdf5::Result<File> {
    open_with_cache(path, mode, None)
}

/// The same, with room in the chunk cache for a `chunk` of so many bytes.
pub(super) fn open_with_cache(path: &Path, mode: OpenMode, chunk: Option<usize>) -> hdf5::Result<File> {
    let mut builder = FileBuilder::new();
    builder.fapl().sec2().file_locking(false);
    if let Some(bytes) = chunk {
        builder.fapl().chunk_cache(1, bytes, 1.0);
    }
    builder.open_as(path, mode)
}

/// Creates a file as [`open`] does, with the structures of HDF5's earliest format.
pub(super) fn create_earliest(path: &Path) -> hdf5::Result<File> {
    FileBuilder::new().with_fapl(|list| list.sec2().file_locking(false).libver_earliest()).create(path)
}

/// Whether the ranks can open this file together.
///
/// MPI-IO reads a colon as the end of a driver's name, and Open MPI's overruns a buffer on a long path.
pub(super) fn can_open_together(path: &Path) -> bool {
    let name = path.as_os_str().as_encoded_bytes();
    cfg!(parallel_hdf5) && name.len() <= 200 && !name.contains(&b':')
}

/// Opens a file on all ranks, and returns it with the property list for collective transfers.
#[cfg(parallel_hdf5)]
pub(super) fn open_together(
    comm: &MpiComm,
    path: &Path,
    mode: OpenMode,
) -> hdf5::Result<(File, hdf5::PropertyList)> {
    use hdf5_sys::h5i::hid_t;
    use mpi::ffi::{MPI_Comm, MPI_Info};

    // The crate declares this only under a feature that would rule out a serial HDF5.
    unsafe extern "C" {
        fn H5Pset_fapl_mpio(list: hid_t, comm: MPI_Comm, info: MPI_Info) -> h5::herr_t;
    }
    let name =
        std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).map_err(|cause| cause.to_string())?;
    let access = hdf5::plist::FileAccess::build().file_locking(false).finish()?;
    let flags =
        if mode == OpenMode::Read { hdf5_sys::h5f::H5F_ACC_RDONLY } else { hdf5_sys::h5f::H5F_ACC_RDWR };
    // SAFETY: the communicator and the lists are live, and each new id is given one owner.
    sync(|| unsafe {
        let transfer: hdf5::PropertyList =
            hdf5::from_id(h5check(h5p::H5Pcreate(*hdf5::globals::H5P_DATASET_XFER))?)?;
        h5check(h5p::H5Pset_dxpl_mpio(transfer.id(), h5p::H5FD_mpio_xfer_t::H5FD_MPIO_COLLECTIVE))?;
        // ROMIO, which is MPICH's MPI-IO, locks the file to write with data sieving, and aborts if it cannot.
        let mut hints = ffi::RSMPI_INFO_NULL;
        ffi::MPI_Info_create(&mut hints);
        ffi::MPI_Info_set(hints, c"romio_ds_write".as_ptr(), c"disable".as_ptr());
        let status = H5Pset_fapl_mpio(access.id(), comm.raw(), hints);
        ffi::MPI_Info_free(&mut hints);
        h5check(status)?;
        Ok((hdf5::from_id(h5check(hdf5_sys::h5f::H5Fopen(name.as_ptr(), flags, access.id()))?)?, transfer))
    })
}

#[cfg(not(parallel_hdf5))]
pub(super) fn open_together(_: &MpiComm, _: &Path, _: OpenMode) -> hdf5::Result<(File, hdf5::PropertyList)> {
    Err("this HDF5 is serial".into())
}

/// One end of a transfer: the memory, and which way the data goes.
pub(super) enum Buffer<'a> {
    Into(&'a mut [u8]),
    From(&'a [u8]),
}

/// Moves a hyperslab of a dataset, or joins a collective transfer with nothing. A dataset of one dimension also takes
/// the hyperslab of a column.
pub(super) fn transfer(
    dataset: &Dataset,
    list: Option<&hdf5::PropertyList>,
    memory_type: &Datatype,
    hyperslab: Option<&[Stripes]>,
    buffer: Buffer<'_>,
) -> hdf5::Result<()> {
    let (in_file, list) = (dataset.space()?, list.map_or(H5P_DEFAULT, |list| list.id()));
    let dims = in_file.ndim();
    let shape = hyperslab.map_or(vec![0; dims], |all| all.iter().take(dims).map(Stripes::len).collect());
    let len = match &buffer {
        Buffer::Into(bytes) => bytes.len(),
        Buffer::From(bytes) => bytes.len(),
    };
    if in_file.is_null() || shape.len() != dims || shape.iter().product::<usize>() * memory_type.size() != len
    {
        return Err("the dataset has changed since the job started".into());
    }
    // With the same shape on both sides HDF5 moves rows, and otherwise single elements.
    let in_memory = Dataspace::try_new(Vec::from_iter(shape.iter().map(|&len| len.max(1))))?;
    // SAFETY: each array has an entry for each dimension, and the buffer holds the selection.
    sync(|| unsafe {
        if dims == 0 {
            // A scalar has its one element selected.
        } else if let Some(hyperslab) = hyperslab {
            let fields: [fn(&Stripes) -> usize; 4] = [|s| s.start, |s| s.stride, |s| s.count, |s| s.block];
            let values = fields
                .map(|field| Vec::from_iter(hyperslab.iter().map(|stripes| field(stripes) as h5::hsize_t)));
            let ([start, stride, count, block], set) =
                (values.each_ref().map(|list| list.as_ptr()), h5s::H5S_SELECT_SET);
            h5check(h5s::H5Sselect_hyperslab(in_file.id(), set, start, stride, count, block))?;
        } else {
            h5check(h5s::H5Sselect_none(in_file.id()))?;
            h5check(h5s::H5Sselect_none(in_memory.id()))?;
        }
        let (dataset, kind, memory, file) = (dataset.id(), memory_type.id(), in_memory.id(), in_file.id());
        h5check(match buffer {
            Buffer::Into(bytes) => h5d::H5Dread(dataset, kind, memory, file, list, bytes.as_mut_ptr().cast()),
            Buffer::From(bytes) => h5d::H5Dwrite(dataset, kind, memory, file, list, bytes.as_ptr().cast()),
        })
        .map(drop)
    })
}

/// Enters a chunk of these stored bytes, whose first element is at `origin`.
pub(super) fn write_chunk(dataset: &Dataset, origin: &[usize], bytes: &[u8]) -> hdf5::Result<()> {
    assert_eq!(origin.len(), dataset.ndim());
    let origin = Vec::from_iter(origin.iter().map(|&index| index as h5::hsize_t));
    let (id, start) = (dataset.id(), bytes.as_ptr().cast());
    // SAFETY: the dataset is live, and `origin` has an entry for each dimension.
    sync(|| h5check(unsafe { h5d::H5Dwrite_chunk(id, H5P_DEFAULT, 0, origin.as_ptr(), bytes.len(), start) }))
        .map(drop)
}

/// The bytes of an element that nobody has written, in a dataset that was created with `list`.
pub(super) fn fill_value(list: &hdf5::plist::DatasetCreate, datatype: &Datatype) -> hdf5::Result<Vec<u8>> {
    let mut bytes = vec![0u8; datatype.size()];
    if list.get_fill_value_defined()? == hdf5::dataset::FillValue::UserDefined {
        // SAFETY: the list and the type are live, and the buffer holds an element.
        sync(|| {
            h5check(unsafe { h5p::H5Pget_fill_value(list.id(), datatype.id(), bytes.as_mut_ptr().cast()) })
        })?;
    }
    Ok(bytes)
}

/// What a file's element type is good for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Stored {
    pub size: usize,
    /// What it can be read as, or else what it is, in words.
    pub number: Result<ElementType, String>,
    /// Whether that number can be written back as this type with nothing lost.
    pub is_exact: bool,
    /// Whether an element holds its whole value, and so means the same in another file.
    pub is_plain: bool,
    /// Whether an element's bytes are those of that number in memory, although its type is another.
    is_native: bool,
    is_bitfield: bool,
    parts: PartNames,
}

impl Stored {
    /// The number that an enum or a bit field is, if its bytes can be taken for one as they are.
    pub fn native_number(&self) -> Option<ElementType> {
        self.number.clone().ok().filter(|_| self.is_native)
    }

    /// The type to read it with, so that memory holds its `number`.
    pub fn memory_type(&self, number: ElementType) -> hdf5::Result<Datatype> {
        use hdf5::globals::{H5T_NATIVE_B8, H5T_NATIVE_B16, H5T_NATIVE_B32, H5T_NATIVE_B64};
        // HDF5 converts a bit field only to another.
        let bits = match number.size() {
            _ if !self.is_bitfield => return datatype(number, &self.parts),
            1 => *H5T_NATIVE_B8,
            2 => *H5T_NATIVE_B16,
            4 => *H5T_NATIVE_B32,
            _ => *H5T_NATIVE_B64,
        };
        // SAFETY: the type is HDF5's own, and the new id is given one owner.
        sync(|| unsafe { hdf5::from_id(h5check(h5t::H5Tcopy(bits))?) })
    }
}

/// What a complex type calls its real and imaginary parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PartNames {
    real: String,
    imaginary: String,
}

/// What h5py calls the parts of a complex number.
pub(super) fn usual_parts() -> PartNames {
    PartNames { real: "r".into(), imaginary: "i".into() }
}

fn class(datatype: &Datatype) -> Class {
    // SAFETY: the type is live.
    sync(|| unsafe { h5t::H5Tget_class(datatype.id()) })
}

/// The members of a compound type; the base of an array or enum; nothing for other types.
fn inner_types(datatype: &Datatype) -> hdf5::Result<Vec<(String, Datatype)>> {
    let id = datatype.id();
    // SAFETY: the type is live and of the class that each call needs. The name is freed once.
    sync(|| unsafe {
        match class(datatype) {
            Class::H5T_ARRAY | Class::H5T_ENUM => {
                Ok(vec![(String::new(), hdf5::from_id(h5check(h5t::H5Tget_super(id))?)?)])
            }
            Class::H5T_COMPOUND => (0..h5check(h5t::H5Tget_nmembers(id))? as u32)
                .map(|index| {
                    let raw = h5t::H5Tget_member_name(id, index);
                    let name = if raw.is_null() {
                        String::new()
                    } else {
                        CStr::from_ptr(raw).to_string_lossy().into()
                    };
                    h5::H5free_memory(raw.cast());
                    Ok((name, hdf5::from_id(h5check(h5t::H5Tget_member_type(id, index))?)?))
                })
                .collect(),
            _ => Ok(Vec::new()),
        }
    })
}

pub(super) fn classify(datatype: &Datatype) -> hdf5::Result<Stored> {
    let (id, size) = (datatype.id(), datatype.size());
    let inner = inner_types(datatype)?;
    let members = inner.iter().map(|(_, member)| classify(member)).collect::<hdf5::Result<Vec<_>>>()?;
    let is_plain = members.iter().all(|member| member.is_plain);
    let stored = |number, is_exact| Stored {
        size,
        number,
        is_exact,
        is_plain,
        is_native: false,
        is_bitfield: false,
        parts: usual_parts(),
    };
    let other = |what: &str| stored(Err(what.into()), false);
    // SAFETY: the type is live, and of the class that each call needs.
    Ok(sync(|| unsafe {
        let is_native = |number: ElementType| {
            let own_order = h5t::H5Tget_order(*hdf5::globals::H5T_NATIVE_INT);
            let is_in_order = size == 1 || h5t::H5Tget_order(id) == own_order;
            is_in_order && number.size() == size && h5t::H5Tget_precision(id) == 8 * size
        };
        match class(datatype) {
            Class::H5T_BITFIELD => match ElementType::integer(false, size) {
                Some(number) => {
                    Stored { is_native: is_native(number), is_bitfield: true, ..stored(Ok(number), false) }
                }
                None => other("bit fields of an unusual size"),
            },
            Class::H5T_INTEGER => {
                let signed = h5t::H5Tget_sign(id) != h5t::H5T_sign_t::H5T_SGN_NONE;
                let number =
                    ElementType::integer(signed, size.next_power_of_two()).unwrap_or(ElementType::F64);
                Stored { is_native: is_native(number), ..stored(Ok(number), number.size() == size) }
            }
            Class::H5T_FLOAT => match (size, h5t::H5Tget_ebias(id)) {
                (2, 15) => stored(Ok(ElementType::F16), true),
                (..=4, bias) => stored(Ok(ElementType::F32), (size, bias) == (4, 127)),
                (_, bias) => stored(Ok(ElementType::F64), (size, bias) == (8, 1023)),
            },
            Class::H5T_ENUM => Stored { is_exact: false, ..members[0].clone() },
            Class::H5T_COMPOUND => complex(&inner, &members, size).unwrap_or_else(|| {
                let names: Vec<_> = inner.iter().map(|(name, _)| &**name).collect();
                other(&format!("records of {}", names.join(", ")))
            }),
            Class::H5T_STRING => Stored { is_plain: h5t::H5Tis_variable_str(id) == 0, ..other("text") },
            Class::H5T_VLEN => Stored { is_plain: false, ..other("lists of varying length") },
            Class::H5T_REFERENCE => Stored { is_plain: false, ..other("references") },
            Class::H5T_ARRAY => other("an array in each element"),
            Class::H5T_OPAQUE => other("opaque bytes"),
            _ => other("values of an unknown type"),
        }
    }))
}

/// The complex number that a compound type is, if it is one.
fn complex(inner: &[(String, Datatype)], members: &[Stored], size: usize) -> Option<Stored> {
    let part = |names: &[&str]| {
        inner.iter().find(|(name, _)| names.contains(&&*name.to_lowercase())).map(|(name, _)| name.clone())
    };
    let parts =
        PartNames { real: part(&["r", "re", "real"])?, imaginary: part(&["i", "im", "img", "imag"])? };
    let [Stored { number: Ok(re), .. }, Stored { number: Ok(im), .. }] = members else { return None };
    let number = ElementType::from(ScalarType::of(true, re.scalar().is_double() || im.scalar().is_double()));
    let is_exact = re == im && *re == number.real() && members[0].is_exact;
    let is_real = !re.scalar().is_complex() && !im.scalar().is_complex();
    is_real.then_some(Stored {
        size,
        number: Ok(number),
        is_exact,
        is_plain: true,
        is_native: false,
        is_bitfield: false,
        parts,
    })
}

/// The type of a number in memory. HDF5 matches the parts of a complex one by name.
pub(super) fn datatype(number: ElementType, parts: &PartNames) -> hdf5::Result<Datatype> {
    use ElementType::*;
    let float = |double| TypeDescriptor::Float(if double { FloatSize::U8 } else { FloatSize::U4 });
    let size = number.size();
    let int_size = IntSize::from_int(size).unwrap_or(IntSize::U8);
    Datatype::from_descriptor(&match number {
        I8 | I16 | I32 | I64 => TypeDescriptor::Integer(int_size),
        U8 | U16 | U32 | U64 => TypeDescriptor::Unsigned(int_size),
        F16 => TypeDescriptor::Float(FloatSize::U2),
        Bf16 => return Err("bf16 has no HDF5 type".into()),
        F32 | F64 => float(number == F64),
        C64 | C128 => {
            let real = CompoundField::new(&parts.real, float(number == C128), 0, 0);
            let imaginary = CompoundField::new(&parts.imaginary, float(number == C128), size / 2, 1);
            TypeDescriptor::Compound(CompoundType { fields: vec![real, imaginary], size })
        }
    })
}

/// The type that elements get in a new dataset.
pub(super) fn type_for(cell: Cell) -> hdf5::Result<Datatype> {
    match cell {
        Cell::Number(number) => datatype(number, &usual_parts()),
        // SAFETY: the new id is given one owner.
        Cell::Opaque(size) => {
            sync(|| unsafe { hdf5::from_id(h5check(h5t::H5Tcreate(Class::H5T_OPAQUE, size))?) })
        }
    }
}

/// A dataset's type, free of its file.
pub(super) fn type_of(dataset: &Dataset) -> hdf5::Result<Datatype> {
    // SAFETY: the dataset is live, and the new id is given one owner.
    sync(|| unsafe { hdf5::from_id(h5check(h5t::H5Tcopy(dataset.id()))?) })
}

pub(super) fn encode_type(datatype: &Datatype) -> hdf5::Result<Vec<u8>> {
    let mut len = 0;
    // SAFETY: the type is live, and the buffer has the length that the first call gives.
    sync(|| unsafe {
        h5check(h5t::H5Tencode(datatype.id(), null_mut(), &mut len))?;
        let mut bytes = vec![0u8; len];
        h5check(h5t::H5Tencode(datatype.id(), bytes.as_mut_ptr().cast(), &mut len)).map(|_| bytes)
    })
}

pub(super) fn decode_type(bytes: &[u8]) -> hdf5::Result<Datatype> {
    // SAFETY: the bytes are from `encode_type`, by way of a file that only this user can write.
    sync(|| unsafe { hdf5::from_id(h5check(h5t::H5Tdecode1(bytes.as_ptr().cast()))?) })
}

/// All the elements of an attribute, as `memory_type`.
pub(super) fn read_attribute(attribute: &hdf5::Attribute, memory_type: &Datatype) -> hdf5::Result<Vec<u8>> {
    let mut bytes = vec![0u8; attribute.space()?.size() * memory_type.size()];
    // SAFETY: the attribute and the type are live, and the buffer holds every element.
    sync(|| h5check(unsafe { h5a::H5Aread(attribute.id(), memory_type.id(), bytes.as_mut_ptr().cast()) }))?;
    Ok(bytes)
}

pub(super) fn write_attribute(
    attribute: &hdf5::Attribute,
    memory_type: &Datatype,
    bytes: &[u8],
) -> hdf5::Result<()> {
    if bytes.len() != attribute.space()?.size() * memory_type.size() {
        return Err("the values do not fill the attribute".into());
    }
    // SAFETY: the attribute and the type are live, and the buffer holds every element.
    sync(|| h5check(unsafe { h5a::H5Awrite(attribute.id(), memory_type.id(), bytes.as_ptr().cast()) }))
        .map(drop)
}

/// A filter that the chunks of a dataset have gone through.
pub(super) struct Filter {
    pub name: String,
    /// Whether this HDF5 can undo it.
    pub is_installed: bool,
}

pub(super) fn filters(dataset: &Dataset) -> hdf5::Result<Vec<Filter>> {
    let mut filters = Vec::new();
    // SAFETY: the list is live, and the name's buffer is longer than stated and so ends in a NUL.
    sync(|| unsafe {
        let list: hdf5::PropertyList = hdf5::from_id(h5check(h5d::H5Dget_create_plist(dataset.id()))?)?;
        for index in 0..h5check(h5p::H5Pget_nfilters(list.id()))? as u32 {
            let (mut name, mut flags, mut values) = ([0 as c_char; 65], 0, 0);
            let text = name.as_mut_ptr();
            let id = h5check(h5p::H5Pget_filter2(
                list.id(),
                index,
                &mut flags,
                &mut values,
                null_mut(),
                64,
                text,
                null_mut(),
            ))?;
            let name = CStr::from_ptr(name.as_ptr()).to_string_lossy();
            let name = name.split([';', ':']).next().unwrap_or_default();
            let name = if name.is_empty() { id.to_string() } else { format!("{id} ({name})") };
            filters.push(Filter { name, is_installed: h5z::H5Zfilter_avail(id) > 0 });
        }
        Ok(filters)
    })
}

/// Takes the disk space for a file's holes now, where the file system can.
pub(super) fn reserve(file: &std::fs::File) -> std::io::Result<()> {
    let len = file.metadata()?.len();
    // SAFETY: the descriptor is open.
    let failure = (unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, len as libc::off_t) } != 0)
        .then(std::io::Error::last_os_error);
    failure
        .filter(|cause| matches!(cause.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG)))
        .map_or(Ok(()), Err)
}

/// The type of the file system that a file is on, as statfs(2) gives it.
pub(super) fn file_system_type(file: &std::fs::File) -> std::io::Result<u32> {
    // SAFETY: the descriptor is open, and the structure holds only integers.
    unsafe {
        let mut found: libc::statfs = std::mem::zeroed();
        match libc::fstatfs(file.as_raw_fd(), &mut found) {
            0 => Ok(found.f_type as u32),
            _ => Err(std::io::Error::last_os_error()),
        }
    }
}

/// Whether the kernel says that no process has this ID.
pub(super) fn is_unused_pid(pid: u32) -> bool {
    // SAFETY: signal 0 is not sent, but only checked.
    let has_failed = unsafe { libc::kill(pid as libc::pid_t, 0) } != 0;
    has_failed && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
}
