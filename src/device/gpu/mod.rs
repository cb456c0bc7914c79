//! The GPU back ends: memory, queues and kernels, written once over the calls of a [`Vendor`].

mod cache;
mod compiler;
mod cuda;
mod graph;
#[cfg(feature = "hip")]
mod hip;
mod kernels;
mod memory;
mod queue;
mod replay;
mod rocm;
mod vendor;

use std::sync::Arc;

pub(crate) use cuda::joules;
use kernels::{Kernels, Module};
pub(crate) use rocm::load_rocm;
use vendor::{Context, Kind, Owned, RELAXED_CAPTURE, Vendor};

use super::backend::{Driver, RawKernel, RawQueue};
use super::built_in::Function;
use super::info::{Backend, DeviceInfo};
use crate::error::{Result, ensure, error};
use crate::memory::{Export, Foreign, Handle, Memory, PeerArena, Place};

pub(super) fn vendor(backend: Backend) -> Result<&'static dyn Vendor> {
    match backend {
        Backend::Cuda => Ok(&cuda::Cuda),
        #[cfg(feature = "hip")]
        Backend::Hip => Ok(&hip::Hip),
        _ => Err(error!(Unavailable, "this build has no HIP back end; build with `--features hip`")),
    }
}

struct Gpu {
    kernels: Arc<Kernels>,
    context: Arc<dyn Context>,
    info: DeviceInfo,
}

pub(super) fn open(info: &DeviceInfo) -> Result<Box<dyn Driver>> {
    let vendor = vendor(info.backend)?;
    vendor.libraries().into_iter().try_for_each(|(_, version)| version.map(drop))?;
    let context = vendor.context(info.ordinal)?;
    Ok(Box::new(Gpu { kernels: Kernels::load(&context, info)?.into(), context, info: info.clone() }))
}

impl Driver for Gpu {
    fn free_memory(&self) -> Result<usize> {
        self.bind().and_then(|()| self.context.free_memory())
    }

    fn synchronize(&self) -> Result<()> {
        self.bind().and_then(|()| self.context.synchronize())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::DeviceMemory::allocate(&self.context, bytes)?))
    }

    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::PinnedMemory::new(&self.context, bytes)?))
    }

    fn import(&self, handle: &Handle, _bytes: usize, _arena: &PeerArena) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::DeviceMemory::import(&self.context, handle)?))
    }

    fn queue(&self, urgent: bool) -> Result<Box<dyn RawQueue>> {
        let stream = Owned::new(&self.context, Kind::Stream, |context| context.stream(urgent))?;
        Ok(Box::new(queue::GpuQueue::new(stream, &self.kernels)))
    }

    unsafe fn adopt_queue(&self, stream: usize) -> Result<Box<dyn RawQueue>> {
        Ok(Box::new(queue::GpuQueue::new(
            Owned::borrowed(&self.context, Kind::Stream, stream),
            &self.kernels,
        )))
    }

    fn identify(&self, address: usize) -> Result<Option<Foreign>> {
        self.bind()?;
        let Some(pointer) = self.context.identify(address)? else { return Ok(None) };
        let DeviceInfo { backend, ordinal, .. } = &self.info;
        ensure!(
            pointer.allocation.place != Place::Device || pointer.ordinal == *ordinal,
            "the pointer is to the memory of {backend} {}, not {backend} {ordinal}",
            pointer.ordinal
        );
        Ok(Some(pointer.allocation))
    }

    fn export_foreign(&self, address: usize) -> Option<Export> {
        self.bind().ok()?;
        let pointer = self.context.identify(address).ok()?.filter(|pointer| pointer.may_be_exported)?;
        let range = self.context.address_range(address).ok()?;
        // SAFETY: it is the start of a live allocation.
        let handle =
            unsafe { self.context.export(range.start) }.inspect_err(|why| log::debug!("{why}")).ok()?;
        Some(Export::foreign(pointer.allocation.id, range, handle))
    }

    #[cfg(feature = "testing")]
    fn allocate_foreign(&self, kind: super::backend::ForeignKind, bytes: usize) -> Result<Box<dyn Memory>> {
        use super::backend::ForeignKind;
        match kind {
            ForeignKind::Malloc => self.allocate(bytes),
            ForeignKind::MallocAsync => {
                Ok(Box::new(memory::DeviceMemory::in_stream_order(&self.context, bytes)?))
            }
            ForeignKind::MallocHost => Ok(Box::new(memory::Table::new(&self.context, bytes)?)),
            ForeignKind::HostRegister => self.allocate_host(bytes),
        }
    }

    fn bind(&self) -> Result<()> {
        self.context.bind()
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<Option<Box<dyn Memory>>> {
        // SAFETY: passed on to the caller.
        Ok(Some(Box::new(unsafe { memory::Pin::new(&self.context, address, len) }?)))
    }

    fn function(&self, function: Function) -> Result<usize> {
        self.kernels.on_demand(function)
    }

    fn despite_captures(&self, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.bind()?;
        let earlier = self.context.exchange_capture_mode(RELAXED_CAPTURE)?;
        let outcome = body();
        outcome.and(self.context.exchange_capture_mode(earlier).map(drop))
    }

    fn can_reach(&self, peer: usize) -> Result<bool> {
        self.bind().and_then(|()| self.context.can_reach(peer))
    }

    fn reach(&self, peer: usize) -> Result<()> {
        self.bind().and_then(|()| self.context.reach(peer))
    }

    fn compile(&self, source: &str, name: &str, options: &[&str]) -> Result<Box<dyn RawKernel>> {
        let module = Module::compile(&self.context, &self.info, source, options)?;
        Ok(Box::new(kernels::UserKernel { function: module.function(name)?, _module: module }))
    }
}
