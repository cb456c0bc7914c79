//! NVRTC and hipRTC, whose functions differ only in their names.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;

use super::cache::Cache;
use crate::error::{Error, ErrorKind, Result, error};

type Program = *mut c_void;

type Status = c_int;

type Texts = *const *const c_char;

/// The two functions that fetch one output of the compiler.
#[derive(Clone, Copy)]
struct Output {
    measure: unsafe extern "C" fn(Program, *mut usize) -> Status,
    fill: unsafe extern "C" fn(Program, *mut c_char) -> Status,
}

pub(in crate::device) struct Compiler {
    pub version: String,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    log: Output,
    code: Output,
    /// Identifies the build, since two builds of one version must not share cache entries.
    build: String,
}

/// # Safety
/// `F` must be the function's type, and the library must stay loaded while the function is in use.
pub(super) unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: passed on to the caller.
    unsafe { library.get::<F>(name) }
        .map(|function| *function)
        .map_err(|cause| error!(Unavailable, "{name} is missing: {cause}"))
}

impl Compiler {
    /// Looks up the functions. `code` is the vendor's name for machine code (`CUBIN` or `Code`), which unlike PTX also
    /// suits a driver that is older than the compiler.
    ///
    /// # Safety
    /// The library must have NVRTC's interface, with `prefix` in its names.
    pub unsafe fn bind(library: &'static Library, prefix: &str, code: &str, build: String) -> Result<Self> {
        let (named, mut major, mut minor) = (|name: &str| format!("{prefix}{name}"), 0, 0);
        // SAFETY: the types are those of nvrtc.h and hiprtc.h.
        unsafe {
            let output = |what: &str| -> Result<Output> {
                Ok(Output {
                    measure: function(library, &named(&format!("Get{what}Size")))?,
                    fill: function(library, &named(&format!("Get{what}")))?,
                })
            };
            function::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status>(library, &named("Version"))?(
                &mut major, &mut minor,
            );
            Ok(Self {
                version: format!("{major}.{minor}"),
                create: function(library, &named("CreateProgram"))?,
                compile: function(library, &named("CompileProgram"))?,
                destroy: function(library, &named("DestroyProgram"))?,
                describe: function(library, &named("GetErrorString"))?,
                log: output("ProgramLog")?,
                code: output(code)?,
                build,
            })
        }
    }

    /// Machine code for `architecture`, from the cache if it is there.
    pub fn code_for(&self, architecture: &str, source: &str, options: &[&str]) -> Result<Vec<u8>> {
        let key = format!("{} {} {architecture} {options:?}\n{source}", self.version, self.build);
        let compile = || self.compile(architecture, source, options);
        Cache::of_user().map_or_else(compile, |cache| cache.get_or_make(&key, compile))
    }

    /// Compiles without the cache. An error includes the compiler's log.
    pub fn compile(&self, architecture: &str, source: &str, options: &[&str]) -> Result<Vec<u8>> {
        let text = |text: &str| {
            CString::new(text).map_err(|_| error!(Invalid, "a kernel's source or option holds a NUL"))
        };
        let (source, target) = (text(source)?, format!("--gpu-architecture={architecture}"));
        let options =
            [&*target].iter().chain(options).map(|option| text(option)).collect::<Result<Vec<_>>>()?;
        let (options, mut program) =
            (Vec::from_iter(options.iter().map(|option| option.as_ptr())), null_mut());
        // SAFETY: the program lives until it is destroyed below, and each buffer has the size asked for.
        unsafe {
            let check = |status| match status {
                0 => Ok(()),
                _ => Err(CStr::from_ptr((self.describe)(status)).to_string_lossy()),
            };
            check((self.create)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null()))
                .map_err(|cause| error!(Internal, "the compiler cannot start: {cause}"))?;
            let fetch = |Output { measure, fill }| {
                let mut len = 0;
                check(measure(program, &mut len))?;
                let mut bytes = vec![0u8; len + 1];
                check(fill(program, bytes.as_mut_ptr().cast())).map(|()| bytes)
            };
            let code = check((self.compile)(program, options.len() as c_int, options.as_ptr()))
                .and_then(|()| fetch(self.code));
            let log = fetch(self.log).unwrap_or_default();
            (self.destroy)(&mut program);
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            code.map_err(|cause| {
                // The compiler's log keeps its lines.
                Error::new(
                    ErrorKind::Invalid,
                    format!("cannot compile for {architecture}: {cause}\n{}", log.trim_end()),
                )
            })
        }
    }
}
