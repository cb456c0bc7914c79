//! An HDF5 virtual file driver whose file is an [`Overlay`]. The structures are those of `H5FDdevelop.h`, or before HDF5
//! 1.14 of `H5FDpublic.h`. The bindings' own match no version since 1.8.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::sync::{Arc, OnceLock};

use hdf5::sync::sync;
use hdf5::{File, h5check};
use hdf5_sys::h5::{haddr_t, herr_t, hsize_t};
use hdf5_sys::h5f::{self, H5F_close_degree_t, H5F_mem_t as Kind};
use hdf5_sys::h5fd::{H5FD_FLMAP_DEFAULT, H5FD_FLMAP_DICHOTOMY, H5FDregister};
use hdf5_sys::h5i::hid_t;
use hdf5_sys::h5p;
use parking_lot::Mutex;

use super::overlay::Overlay;

pub(super) type SharedOverlay = Arc<Mutex<Overlay>>;

/// The only name that the driver opens. HDF5 also gives it the names in external links, which are of other files.
const NAME: &CStr = c"the file that Rankweave adds to";

/// A callback that the driver does not have.
type Absent = usize;

/// `H5FD_t`, and what the driver adds to it.
#[repr(C)]
struct OpenFile {
    /// HDF5 fills it in. No version needs more than half of it.
    header: [u64; 32],
    overlay: SharedOverlay,
}

/// `H5FD_class_t`.
#[repr(C)]
struct Class {
    #[cfg(hdf5_1_14)]
    version: c_uint,
    #[cfg(hdf5_1_14)]
    value: std::ffi::c_int,
    name: *const c_char,
    max_address: haddr_t,
    close_degree: H5F_close_degree_t,
    terminate_and_superblock: [Absent; 4],
    /// The driver's part of a file access property list is a pointer to a [`SharedOverlay`].
    access_size: usize,
    access_and_transfer_lists: [Absent; 6],
    open: unsafe extern "C" fn(*const c_char, c_uint, hid_t, haddr_t) -> Option<Box<OpenFile>>,
    close: extern "C" fn(Box<OpenFile>) -> herr_t,
    /// Without `query`, HDF5 neither joins writes nor sets space aside, so each write is one structure of the file.
    compare_and_query: [Absent; 2],
    get_type_map: extern "C" fn(&OpenFile, &mut [Kind; 7]) -> herr_t,
    allocate: Absent,
    free: extern "C" fn(&OpenFile, Kind, hid_t, haddr_t, hsize_t) -> herr_t,
    get_end_of_addresses: extern "C" fn(&OpenFile, Kind) -> haddr_t,
    set_end_of_addresses: extern "C" fn(&OpenFile, Kind, haddr_t) -> herr_t,
    get_end_of_file: extern "C" fn(&OpenFile, Kind) -> haddr_t,
    get_handle: Absent,
    read: unsafe extern "C" fn(&OpenFile, Kind, hid_t, haddr_t, usize, *mut c_void) -> herr_t,
    write: unsafe extern "C" fn(&OpenFile, Kind, hid_t, haddr_t, usize, *const c_void) -> herr_t,
    #[cfg(hdf5_1_14)]
    vectors_and_selections: [Absent; 4],
    flush: Absent,
    truncate: extern "C" fn(&OpenFile, hid_t, bool) -> herr_t,
    lock_and_unlock: [Absent; 2],
    #[cfg(hdf5_1_14)]
    delete_and_control: [Absent; 2],
    free_lists: [Kind; 7],
}

unsafe extern "C" fn open(
    name: *const c_char,
    _: c_uint,
    access: hid_t,
    _: haddr_t,
) -> Option<Box<OpenFile>> {
    // SAFETY: HDF5 passes a string. With this name, the list is that of `open_overlay`, whose argument is still borrowed.
    unsafe {
        (CStr::from_ptr(name) == NAME).then_some(())?;
        let overlay = h5p::H5Pget_driver_info(access).cast::<&SharedOverlay>().as_ref()?;
        Some(Box::new(OpenFile { header: [0; 32], overlay: Arc::clone(overlay) }))
    }
}

extern "C" fn close(_: Box<OpenFile>) -> herr_t {
    0
}

/// Says which kinds of structure may reuse each other's space. None may where old ones have to stay readable. Otherwise
/// it is as with the default driver, which a file's record of its free space is made for.
extern "C" fn get_type_map(file: &OpenFile, map: &mut [Kind; 7]) -> herr_t {
    *map = if file.overlay.lock().kept > 0 { H5FD_FLMAP_DEFAULT } else { H5FD_FLMAP_DICHOTOMY };
    0
}

/// Takes back only the place of a new chunk at the end. So new space is never old, and always holds zeros.
extern "C" fn free(file: &OpenFile, _: Kind, _: hid_t, address: haddr_t, len: hsize_t) -> herr_t {
    let mut overlay = file.overlay.lock();
    if overlay.placing.is_some() && address >= overlay.kept && address + len == overlay.end {
        overlay.end = address;
    }
    0
}

extern "C" fn get_end_of_addresses(file: &OpenFile, _: Kind) -> haddr_t {
    file.overlay.lock().end
}

extern "C" fn set_end_of_addresses(file: &OpenFile, _: Kind, end: haddr_t) -> herr_t {
    file.overlay.lock().end = end;
    0
}

extern "C" fn get_end_of_file(file: &OpenFile, _: Kind) -> haddr_t {
    file.overlay.lock().file.metadata().map_or(hdf5_sys::h5::HADDR_UNDEF, |metadata| metadata.len())
}

unsafe extern "C" fn read(
    file: &OpenFile,
    _: Kind,
    _: hid_t,
    address: haddr_t,
    len: usize,
    to: *mut c_void,
) -> herr_t {
    // SAFETY: HDF5 passes a buffer of this length, which is initialised here.
    let bytes = unsafe {
        to.write_bytes(0, len);
        std::slice::from_raw_parts_mut(to.cast(), len)
    };
    let mut overlay = file.overlay.lock();
    let Err(failure) = overlay.read(address, bytes) else { return 0 };
    overlay.failure.get_or_insert(failure);
    -1
}

unsafe extern "C" fn write(
    file: &OpenFile,
    kind: Kind,
    _: hid_t,
    address: haddr_t,
    len: usize,
    from: *const c_void,
) -> herr_t {
    // SAFETY: HDF5 passes a buffer of this length.
    file.overlay.lock().write(kind, address, unsafe { std::slice::from_raw_parts(from.cast(), len) });
    0
}

extern "C" fn truncate(file: &OpenFile, _: hid_t, _: bool) -> herr_t {
    file.overlay.lock().truncate();
    0
}

fn register() -> hid_t {
    let class = Class {
        #[cfg(hdf5_1_14)]
        version: 1,
        // One of the numbers that need no registration with the HDF Group.
        #[cfg(hdf5_1_14)]
        value: 471,
        name: c"rankweave".as_ptr(),
        max_address: i64::MAX as haddr_t,
        close_degree: H5F_close_degree_t::H5F_CLOSE_STRONG,
        terminate_and_superblock: [0; 4],
        access_size: size_of::<&SharedOverlay>(),
        access_and_transfer_lists: [0; 6],
        open,
        close,
        compare_and_query: [0; 2],
        get_type_map,
        allocate: 0,
        free,
        get_end_of_addresses,
        set_end_of_addresses,
        get_end_of_file,
        get_handle: 0,
        read,
        write,
        #[cfg(hdf5_1_14)]
        vectors_and_selections: [0; 4],
        flush: 0,
        truncate,
        lock_and_unlock: [0; 2],
        #[cfg(hdf5_1_14)]
        delete_and_control: [0; 2],
        free_lists: H5FD_FLMAP_DEFAULT,
    };
    // SAFETY: the structure has this HDF5's layout, and HDF5 copies it.
    unsafe { H5FDregister((&raw const class).cast()) }
}

/// Opens the HDF5 file that `overlay` holds, to change it.
pub(super) fn open_overlay(overlay: &SharedOverlay) -> hdf5::Result<File> {
    static DRIVER: OnceLock<hid_t> = OnceLock::new();
    // The earliest structures are those whose patches can be ordered. HDF5 2 no longer takes them by default.
    let access = hdf5::plist::FileAccess::build().libver_earliest().finish()?;
    // SAFETY: the list is live, HDF5 copies the pointer, and the new id is given one owner.
    sync(|| unsafe {
        let driver = h5check(*DRIVER.get_or_init(register))?;
        h5check(h5p::H5Pset_driver(access.id(), driver, (&raw const overlay).cast()))?;
        hdf5::from_id(h5check(h5f::H5Fopen(NAME.as_ptr(), h5f::H5F_ACC_RDWR, access.id()))?)
    })
}
