//! The user's own kernels.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::backend::{RawKernel, RawQueue};
use super::region::{Place, Region};
use super::{Device, DeviceBuffer, View, ViewMut};
use crate::element::Element;
use crate::error::{Result, ensure};

/// A function that has been compiled for one GPU. Clones share it.
///
/// ```no_run
/// use rankweave::{Backend, DeviceBuffer, Devices, Kernel, Launch};
///
/// const SOURCE: &str = r#"
///     extern "C" __global__ void twice(float* x, unsigned long long n) {
///         unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
///         if (i < n) x[i] *= 2;
///     }"#;
/// let device = &Devices::all(Backend::Auto)?[0];
/// let kernel = Kernel::compile(device, SOURCE, "twice", &[])?;
/// let mut x = DeviceBuffer::from_slice(device, &[1f32; 1000])?;
/// let mut stream = device.stream()?;
/// // SAFETY: the arguments are the kernel's, and `x` is left alone until it has run.
/// unsafe { stream.launch(&kernel, Launch::covering(1000), &[(&mut x).into(), 1000u64.into()]) }?;
/// stream.synchronize()?;
/// # Ok::<(), rankweave::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel {
    raw: Arc<dyn RawKernel>,
    name: Arc<str>,
    device: Device,
}

impl Kernel {
    /// Compiles `source` with NVRTC or hipRTC, given these `options`, and finds the `extern "C" __global__`
    /// function `name` in it. The code is cached on disk, by source and options but not by the files included.
    ///
    /// A compile error is [`Invalid`](crate::ErrorKind::Invalid), and has the compiler's log. On the CPU it is
    /// [`Unavailable`](crate::ErrorKind::Unavailable).
    pub fn compile(device: &Device, source: &str, name: &str, options: &[&str]) -> Result<Self> {
        let raw = device
            .driver()
            .compile(source, name, options)
            .map_err(|why| why.within(format_args!("kernel {name}")))?;
        Ok(Self { raw: raw.into(), name: name.into(), device: device.clone() })
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.raw, &other.raw)
    }

    /// # Safety
    /// As for [`Stream::launch`](super::Stream::launch). The queue is one of `device`.
    pub(super) unsafe fn launch(
        &self,
        device: &Device,
        queue: &mut dyn RawQueue,
        launch: Launch,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        let value = |(index, argument): (usize, &Argument<'_>)| match &argument.0 {
            Passed::Value(words) => Ok(words.clone()),
            Passed::Memory(region) if region.is_empty() => Ok([0].into()),
            Passed::Memory(region) => {
                ensure!(
                    region.place != Place::Host,
                    "argument {} is host memory that is not pinned",
                    index + 1
                );
                device
                    .check_reaches(*region)
                    .map_err(|why| why.within(format_args!("argument {}", index + 1)))?;
                Ok([queue.seen_from_kernels(*region)? as u128].into())
            }
        };
        let values = arguments.iter().enumerate().map(value).collect::<Result<Vec<Words>>>();
        let launched = values.and_then(|values| {
            ensure!(
                self.device.key() == device.key(),
                "it was compiled for {}, not {}",
                self.device.label(),
                device.label()
            );
            let mut pointers: Vec<*const c_void> = values.iter().map(|words| words.as_ptr().cast()).collect();
            // SAFETY: passed on to the caller.
            if launch.grid.contains(&0) {
                Ok(())
            } else {
                unsafe { queue.launch(&*self.raw, &launch, &mut pointers) }
            }
        });
        launched.map_err(|why| why.within(format_args!("kernel {}", self.name)))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} on {})", self.name, self.device.label())
    }
}

/// How many threads run a [`Kernel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub(super) grid: [u32; 3],
    pub(super) block: [u32; 3],
    pub(super) shared: u32,
}

impl Launch {
    /// A `grid` of blocks, each of `block` threads. An empty grid does nothing.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared: 0 }
    }

    /// At least `threads` threads, in a row of blocks of 256.
    pub fn covering(threads: usize) -> Self {
        // The driver refuses a grid that is too large, and so also this one.
        Self::new([u32::try_from(threads.div_ceil(256)).unwrap_or(u32::MAX), 1, 1], [256, 1, 1])
    }

    /// With this much dynamic shared memory for each block.
    #[must_use]
    pub fn shared_memory(self, bytes: u32) -> Self {
        Self { shared: bytes, ..self }
    }
}

/// A value's bytes, aligned for any type.
type Words = SmallVec<[u128; 1]>;

/// What a [`Kernel`] is given for one parameter. Numbers convert into it. Buffers and views do too, and
/// become the pointer to their first element.
#[derive(Clone, Debug)]
pub struct Argument<'a>(Passed<'a>);

#[derive(Clone, Debug)]
enum Passed<'a> {
    Value(Words),
    Memory(Region<'a>),
}

impl Argument<'_> {
    /// Any plain value, such as a structure.
    pub fn value<T: Element>(value: T) -> Self {
        let mut words = Words::from_elem(0, size_of::<T>().div_ceil(16));
        bytemuck::cast_slice_mut(&mut words)[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self(Passed::Value(words))
    }
}

macro_rules! numbers {
    ($($Number:ty),*) => {$(
        impl From<$Number> for Argument<'_> {
            fn from(number: $Number) -> Self {
                Self::value(number)
            }
        }
    )*};
}

numbers!(i32, u32, i64, u64, usize, f32, f64);

macro_rules! memory {
    ($($Source:ty => $View:ident),*) => {$(
        impl<'a, T: Element> From<$Source> for Argument<'a> {
            fn from(memory: $Source) -> Self {
                Self(Passed::Memory($View::<T>::from(memory).region()))
            }
        }
    )*};
}

memory!(View<'a, T> => View, ViewMut<'a, T> => ViewMut, &'a DeviceBuffer<T> => View, &'a mut DeviceBuffer<T> => ViewMut);
