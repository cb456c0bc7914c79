//! Finds ScaLAPACK's functions in the running program.

use std::ffi::{CStr, c_int, c_void};

/// The function of this name in the libraries after this one; or else in the program, or in a library that it has
/// loaded for itself alone, as Python does.
pub fn find(name: &CStr) -> Option<*mut c_void> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and `names` is the list below.
        unsafe { (*names.cast::<Vec<std::ffi::CString>>()).push(CStr::from_ptr((*object).dlpi_name).into()) };
        0
    }
    // SAFETY: these calls only look things up. A library in which something is found stays open.
    unsafe {
        let home = |address: *const c_void| {
            let mut info = std::mem::zeroed::<libc::Dl_info>();
            libc::dladdr(address, &mut info);
            info.dli_fbase
        };
        let look = |handle| {
            Some(libc::dlsym(handle, name.as_ptr()))
                .filter(|&found| !found.is_null() && home(found) != home(note as *const c_void))
        };
        look(libc::RTLD_NEXT).or_else(|| look(libc::RTLD_DEFAULT)).or_else(|| {
            let mut names = Vec::<std::ffi::CString>::new();
            libc::dl_iterate_phdr(Some(note), (&raw mut names).cast());
            let opened =
                names.iter().map(|path| libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD));
            opened.filter(|handle| !handle.is_null()).find_map(|handle| {
                look(handle).or_else(|| {
                    libc::dlclose(handle);
                    None
                })
            })
        })
    }
}
