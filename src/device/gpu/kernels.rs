//! Compiled modules: that of the sources in `kernels/`, and the user's.

use std::ffi::CString;
use std::sync::Arc;

use parking_lot::Mutex;

use super::vendor::{Context, Kind, Owned};
use crate::device::backend::RawKernel;
use crate::device::built_in::Function;
use crate::device::info::DeviceInfo;
use crate::error::{Result, error};

const SOURCE: &str = concat!(
    include_str!("../../../kernels/copy.cu"),
    include_str!("../../../kernels/scale.cu"),
    include_str!("../../../kernels/numbers.cu"),
    include_str!("../../../kernels/fold.cu"),
    include_str!("../../../kernels/signal.cu")
);

pub(super) struct Module {
    loaded: Owned,
    /// The module's machine code, to which ROCm keeps a pointer.
    _code: Vec<u8>,
}

impl Module {
    pub fn compile(
        context: &Arc<dyn Context>,
        info: &DeviceInfo,
        source: &str,
        options: &[&str],
    ) -> Result<Self> {
        let code =
            super::vendor(info.backend)?.compiler().1?.code_for(&info.architecture, source, options)?;
        // SAFETY: the code is the compiler's output for this GPU.
        let loaded = Owned::new(context, Kind::Module, |context| unsafe { context.module(&code) })?;
        Ok(Self { loaded, _code: code })
    }

    /// A handle that lives as long as the module.
    pub fn function(&self, name: &str) -> Result<usize> {
        let context = self.loaded.bound()?;
        let absent =
            || error!(Invalid, "the source has no `extern \"C\" __global__` function called {name:?}");
        // SAFETY: the module is loaded.
        let found =
            unsafe { context.function(self.loaded.handle, &CString::new(name).map_err(|_| absent())?) };
        found.map_err(|why| {
            if why.kind() == crate::error::ErrorKind::OutOfMemory {
                why
            } else {
                error!(Invalid, "{}: {why}", absent())
            }
        })
    }
}

/// A function of the user's, and the module that must stay loaded for it.
pub(super) struct UserKernel {
    pub function: usize,
    pub _module: Module,
}

impl RawKernel for UserKernel {
    fn handle(&self) -> usize {
        self.function
    }
}

pub(super) struct Kernels {
    pub copy_pieces: usize,
    pub copy_pieces_and_tell: usize,
    pub gather: usize,
    pub scale: usize,
    pub fold: usize,
    pub run_signals: usize,
    module: Module,
    compiled_on_demand: Mutex<Vec<OnDemand>>,
    context: Arc<dyn Context>,
    info: DeviceInfo,
}

/// The module of some [`Function`]s.
struct OnDemand {
    source: &'static str,
    options: Vec<String>,
    module: Module,
}

impl Kernels {
    pub fn load(context: &Arc<dyn Context>, info: &DeviceInfo) -> Result<Self> {
        let module = compile_own(context, info, SOURCE, &[])?;
        Ok(Self {
            copy_pieces: module.function("copy_pieces")?,
            copy_pieces_and_tell: module.function("copy_pieces_and_tell")?,
            gather: module.function("gather")?,
            scale: module.function("scale")?,
            fold: module.function("fold")?,
            run_signals: module.function("run_signals")?,
            module,
            compiled_on_demand: Mutex::default(),
            context: context.clone(),
            info: info.clone(),
        })
    }

    /// A handle that lives as long as `self`.
    pub fn on_demand(&self, Function { source, options, name, cuda_target }: Function) -> Result<usize> {
        if source.is_empty() {
            return self.module.function(name);
        }
        let mut compiled = self.compiled_on_demand.lock();
        if let Some(known) = compiled.iter().find(|known| known.options == options && known.source == source)
        {
            return known.module.function(name);
        }
        let borrowed = Vec::from_iter(options.iter().map(String::as_str));
        let info = DeviceInfo {
            architecture: cuda_target.unwrap_or(&self.info.architecture).into(),
            ..self.info.clone()
        };
        let module = compile_own(&self.context, &info, source, &borrowed)?;
        let function = module.function(name)?;
        compiled.push(OnDemand { source, options, module });
        Ok(function)
    }
}

/// The library's own sources are valid, so a failure means that the compiler is too old for the GPU.
fn compile_own(
    context: &Arc<dyn Context>,
    info: &DeviceInfo,
    source: &str,
    options: &[&str],
) -> Result<Module> {
    Module::compile(context, info, source, options).map_err(|why| error!(Unavailable, "{why}"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::LazyLock;

    use super::super::compiler::Compiler;
    use crate::device::Backend;

    /// The compilers that are installed, each with the architectures to try.
    static COMPILERS: LazyLock<Vec<(&Compiler, &[&str])>> = LazyLock::new(|| {
        let wanted = [(Backend::Cuda, &["sm_80", "sm_90"][..]), (Backend::Hip, &["gfx90a"])];
        let find = |(backend, architectures)| {
            match super::super::vendor(backend).and_then(|vendor| vendor.compiler().1) {
                Ok(compiler) => Some((compiler, architectures)),
                Err(missing) => {
                    // The harness would capture `eprintln!`, and hide it.
                    let line = format!("SKIPPED compiling the kernels for {backend}: {missing}\n");
                    std::io::stderr().write_all(line.as_bytes()).unwrap();
                    None
                }
            }
        };
        wanted.into_iter().filter_map(find).collect()
    });

    impl super::Function {
        /// CI runs the tests whose names contain `the_kernels_compile` with each compiler.
        pub(crate) fn assert_compiles(&self) {
            let options = Vec::from_iter(self.options.iter().map(String::as_str));
            let Some(target) = self.cuda_target else { return assert_compiles(self.source, &options) };
            for (nvrtc, _) in
                COMPILERS.iter().filter(|(_, architectures)| architectures[0].starts_with("sm_"))
            {
                assert!(nvrtc.compile(target, self.source, &options).unwrap().starts_with(b"\x7fELF"));
            }
        }
    }

    fn assert_compiles(source: &str, options: &[&str]) {
        for &(compiler, architectures) in &*COMPILERS {
            for architecture in architectures {
                assert!(compiler.compile(architecture, source, options).unwrap().starts_with(b"\x7fELF"));
            }
        }
    }

    #[test]
    fn the_kernels_compile_and_an_error_has_the_log() {
        assert_compiles(super::SOURCE, &[]);
        for &(compiler, architectures) in &*COMPILERS {
            let source = "extern \"C\" __global__ void one(int* out) { *out = VALUE; }";
            compiler.compile(architectures[0], source, &["-DVALUE=1"]).unwrap();
            let message = compiler.compile(architectures[0], source, &[]).unwrap_err().to_string();
            assert!(message.contains("error") && message.contains("VALUE"), "{message}");
        }
    }
}
