//! The CPU back end: its "device" memory is host memory.

use std::sync::Arc;

use super::backend::{Driver, Handle, Memory, RawQueue};
use super::host_queue::HostQueue;
use super::shared::{HostMemory, PeerArena, available_host_memory};
use super::{Backend, DeviceInfo};
use crate::error::Result;

struct Cpu {
    threads: Arc<rayon::ThreadPool>,
}

pub(super) fn open(threads: &Arc<rayon::ThreadPool>) -> (Box<dyn Driver>, DeviceInfo) {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let name = model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned();
    let info = DeviceInfo { backend: Backend::Cpu, ordinal: 0, name, id: "host".into() };
    (Box::new(Cpu { threads: threads.clone() }), info)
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
