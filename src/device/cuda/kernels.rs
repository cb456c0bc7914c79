//! Compiles the sources in `kernels/` for the GPU at hand.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use cudarc::driver::sys::{CUfunc_st, CUmod_st};
use cudarc::nvrtc::{result, sys};

use super::{Attribute, Context, Raw, cu};
use crate::error::{Result, error};

const SOURCE: &str = concat!(
    include_str!("../../../kernels/copy.cu"),
    include_str!("../../../kernels/scale.cu"),
    include_str!("../../../kernels/fold.cu")
);

pub(super) type Function = Raw<CUfunc_st>;

pub(super) struct Kernels {
    pub copy_pieces: Function,
    pub copy_pieces_and_tell: Function,
    pub gather: Function,
    pub scale: Function,
    pub fold: Function,
    _module: Module,
}

struct Module {
    raw: Raw<CUmod_st>,
    context: Arc<Context>,
}

pub(super) fn version() -> Result<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: cudarc panics on a missing library, so it is probed first.
    unsafe {
        if !sys::is_culib_present() {
            return Err(error!(Unavailable, "NVRTC (libnvrtc.so) was not found"));
        }
        sys::nvrtcVersion(&mut major, &mut minor);
    }
    Ok(format!("{major}.{minor}"))
}

/// Machine code rather than PTX, which a driver older than the compiler would refuse.
fn compile(architecture: i32) -> Result<Vec<u8>> {
    version()?;
    let failed = |cause| error!(Unavailable, "NVRTC cannot compile for sm_{architecture}: {cause:?}");
    let source = CString::new(SOURCE).expect("the kernels hold no NUL");
    let program = result::create_program(&source, Some(c"rankweave.cu")).map_err(failed)?;
    // SAFETY: the program lives until it is destroyed below, and the buffer has the size asked for.
    unsafe {
        let code = result::compile_program(program, &[format!("--gpu-architecture=sm_{architecture}")])
            .and_then(|()| {
                let mut len = 0;
                sys::nvrtcGetCUBINSize(program, &mut len).result()?;
                let mut code = vec![0u8; len];
                sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result().map(|()| code)
            });
        let log = result::get_program_log(program).unwrap_or_default();
        let log =
            CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default().to_string_lossy();
        let _ = result::destroy_program(program);
        code.map_err(|cause| error!(Unavailable, "{}\n{log}", failed(cause)))
    }
}

impl Kernels {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let major = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let code = compile(10 * major + minor)?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the code is NVRTC's output for this GPU.
        unsafe { cu!(cuModuleLoadData(&mut raw, code.as_ptr().cast())) }?;
        let module = Module { raw: Raw(raw), context: context.clone() };
        let function = |name: &CStr| {
            let mut function = std::ptr::null_mut();
            // SAFETY: the module is loaded.
            unsafe { cu!(cuModuleGetFunction(&mut function, raw, name.as_ptr())) }.map(|()| Raw(function))
        };
        Ok(Self {
            copy_pieces: function(c"copy_pieces")?,
            copy_pieces_and_tell: function(c"copy_pieces_and_tell")?,
            gather: function(c"gather")?,
            scale: function(c"scale")?,
            fold: function(c"fold")?,
            _module: module,
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every queue that could launch from the module has gone.
        self.context.release(|| unsafe { cu!(cuModuleUnload(self.raw.0)) });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_compile() {
        if let Err(missing) = super::version() {
            return eprintln!("SKIPPED the_kernels_compile: {missing}");
        }
        for architecture in [80, 90] {
            assert!(super::compile(architecture).unwrap().starts_with(b"\x7fELF"));
        }
    }
}
