//! The CPU back end: its "device" memory is host memory.

mod gemm;
pub(crate) mod kernels;
#[cfg(target_arch = "x86_64")]
mod packed_gemm;
mod queue;
mod work_queue;

use std::sync::Arc;

pub(crate) use kernels::fold as fold_on_host;
pub(crate) use queue::HostQueue;

use super::backend::{Driver, RawQueue};
use super::info::{Backend, DeviceInfo};
use crate::error::Result;
use crate::memory::{Handle, HostMemory, Memory, PeerArena, available_host_memory};

pub(super) struct Cpu {
    pub threads: Arc<rayon::ThreadPool>,
}

pub(super) fn info() -> DeviceInfo {
    let field = |file: &str, name: &str| {
        let text = std::fs::read_to_string(file).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned()))
    };
    let kibibytes = field("/proc/meminfo", "MemTotal")
        .and_then(|text| text.trim_end_matches(" kB").parse::<usize>().ok());
    let architecture = std::env::consts::ARCH.to_owned();
    DeviceInfo {
        backend: Backend::Cpu,
        ordinal: 0,
        name: field("/proc/cpuinfo", "model name").unwrap_or_else(|| architecture.clone()),
        id: "host".into(),
        memory: kibibytes.unwrap_or(0) << 10,
        architecture,
        bus_id: None,
    }
}

impl Driver for Cpu {
    fn free_memory(&self) -> Result<usize> {
        Ok(available_host_memory())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.allocate_host(bytes)
    }

    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::new(bytes)?))
    }

    fn import(&self, handle: &Handle, bytes: usize, arena: &PeerArena) -> Result<Box<dyn Memory>> {
        Ok(Box::new(arena.map(handle, bytes)?))
    }

    fn queue(&self, _urgent: bool) -> Result<Box<dyn RawQueue>> {
        Ok(Box::new(HostQueue::new(&self.threads, false, |region| region)))
    }
}
