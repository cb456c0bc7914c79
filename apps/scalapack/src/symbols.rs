//! Finds functions in the running program.

use std::ffi::{CStr, CString, c_int, c_void};

/// The files that the program has loaded. Its own has an empty name.
pub fn loaded() -> Vec<CString> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and `names` is the list below.
        unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into()) };
        0
    }
    let mut names = Vec::new();
    // SAFETY: the callback takes such a list.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names
}

/// The file that has this address. It must stay loaded.
pub fn file_of(address: *const c_void) -> Option<&'static CStr> {
    // SAFETY: it only looks the address up, and the structure is plain pointers.
    unsafe {
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(address, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
    }
}

/// The function of this name in a loaded file, or in those that it depends on. If there is one, the file stays loaded.
pub fn seen_from(file: &CStr, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: nothing new is loaded.
    unsafe {
        let handle = Some(libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))
            .filter(|handle| !handle.is_null())?;
        let found = Some(libc::dlsym(handle, name.as_ptr())).filter(|found| !found.is_null());
        if found.is_none() {
            libc::dlclose(handle);
        }
        found
    }
}

/// The function of this name in the libraries after this one; or else in the program, or in a library that it has
/// loaded for itself alone, as Python does.
pub fn find(name: &CStr) -> Option<*mut c_void> {
    let is_another =
        |found: &*mut c_void| !found.is_null() && file_of(*found) != file_of(find as *const c_void);
    // SAFETY: it only looks a name up.
    let global =
        [libc::RTLD_NEXT, libc::RTLD_DEFAULT].map(|handle| unsafe { libc::dlsym(handle, name.as_ptr()) });
    global
        .into_iter()
        .find(is_another)
        .or_else(|| loaded().iter().filter_map(|file| seen_from(file, name)).find(is_another))
}
