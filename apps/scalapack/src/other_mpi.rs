//! Notices a program that has another MPI than the one that this library was built for.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use rankweave::mpi::ffi;

use crate::symbols;

/// Every MPI has it, and unlike `MPI_Init`, no profiler does.
const FUNCTION: &CStr = c"PMPI_Init";

/// That function in the MPI that this library is linked to.
fn own() -> Option<*mut c_void> {
    symbols::seen_from(symbols::file_of(own as *const c_void)?, FUNCTION)
}

/// That function in another MPI of the program's.
fn other() -> Option<*mut c_void> {
    let own = own()?;
    symbols::loaded().iter().filter_map(|file| symbols::seen_from(file, FUNCTION)).find(|&found| found != own)
}

/// Whether this library may call MPI. It is first asked in a call of ScaLAPACK's, and says so if the program has another.
pub fn is_own_running() -> bool {
    static IS_OWN: LazyLock<bool> = LazyLock::new(|| {
        let Some(files) =
            own().zip(other()).map(|(own, other)| [own, other].map(|found| symbols::file_of(found)))
        else {
            return true;
        };
        let [own, other] = files.map(|file| file.unwrap_or_default().to_string_lossy());
        let is_first = ["PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"]
            .iter()
            .find_map(std::env::var_os)
            .is_none_or(|rank| rank == "0");
        if is_first {
            eprintln!(
                "rankweave: the drop-in was built for the MPI in {own}, but the program has {other}, so all calls go to ScaLAPACK"
            );
        }
        false
    });
    let mut has_started = 0;
    // SAFETY: valid at any time. It has not started if the program has an MPI of its own linked in.
    *IS_OWN && unsafe { ffi::MPI_Initialized(&mut has_started) } == 0 && has_started != 0
}

/// If a program gets its MPI only through another library, as one in Fortran does, the loader finds the MPI of a preloaded
/// library first. Nothing can change that afterwards. So the program starts again, with its own MPI preloaded too.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: unsafe extern "C" fn(c_int, *const *const c_char) = {
    /// glibc passes the program's arguments.
    unsafe extern "C" fn restart_if_displaced(_: c_int, arguments: *const *const c_char) {
        // SAFETY: it only looks a name up.
        let is_displacing = own() == Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, FUNCTION.as_ptr()) });
        let file = is_displacing.then(other).flatten().and_then(|found| symbols::file_of(found));
        let (Some(file), Some(preloaded)) = (file, std::env::var_os("LD_PRELOAD")) else { return };
        if cfg!(target_env = "gnu") && !preloaded.as_bytes().starts_with(file.to_bytes()) {
            let list = [file.to_bytes(), b":", preloaded.as_bytes()].concat();
            // SAFETY: the program has not begun, so it has no other thread. If the call fails, it goes on as it is.
            unsafe {
                std::env::set_var("LD_PRELOAD", OsStr::from_bytes(&list));
                libc::execv(c"/proc/self/exe".as_ptr(), arguments);
            }
        }
    }
    restart_if_displaced
};
