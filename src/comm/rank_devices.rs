//! Assigns a node's devices, and their memory, to its ranks.

use std::collections::BTreeSet;

use super::options::Options;
use super::outcomes::agree;
use crate::device::{Backend, Device, DeviceInfo, Devices};
use crate::error::Result;
use crate::transport::{MpiComm, launcher};

/// The devices that a rank computes on.
pub(super) struct RankDevices {
    pub devices: Devices,
    pub speeds: RelativeSpeeds,
    /// The most bytes that this rank may allocate on its first device.
    pub cap: usize,
}

/// Each device's fraction of the total speed of a rank's devices, in each precision. It is `None` if they are all of
/// one model, or if timing them failed.
///
/// They are timed at the bootstrap, while the devices are idle and their memory is free.
#[derive(Default)]
pub(crate) struct RelativeSpeeds {
    pub single: Option<Vec<f64>>,
    pub double: Option<Vec<f64>>,
}

impl RelativeSpeeds {
    fn measure(devices: &Devices) -> Self {
        if devices.iter().all(|device| device.info().name == devices[0].info().name) {
            return Self::default();
        }
        let or_warn = |measured: Result<Vec<f64>>| {
            measured.inspect_err(|why| log::warn!("the devices get equal shares: {why}")).ok()
        };
        Self { single: or_warn(devices.weights_for::<f32>()), double: or_warn(devices.weights_for::<f64>()) }
    }
}

impl RankDevices {
    /// Opens this rank's devices, and also returns why `auto` fell back to the CPU, if it did. `host` has the ranks of
    /// this node. Every rank must call it.
    pub fn open(
        mpi: &MpiComm,
        host: &MpiComm,
        options: &Options,
        threads: usize,
    ) -> Result<(Self, Option<String>)> {
        let open = |backend| {
            let own = deal(mpi, host, backend, options.devices.as_deref())?;
            agree(mpi, Devices::with_threads(&own, threads))
        };
        let (devices, fallback) = Devices::first_that_opens(options.backend, open)?;
        let devices = devices.limited(4 * options.limits.piece, options.pretend_nodes > 1);
        // This exchange also keeps any rank from measuring free memory before all have their contexts.
        let in_use =
            host.all_gather(&Vec::from_iter(devices.iter().map(|device| device.info().id.clone())))?.concat();
        let cap = |(index, device): (usize, &Device)| {
            let sharers = in_use.iter().filter(|id| **id == device.info().id).count();
            // The devices after the first use all that they may, so their cap must leave room for the vendor's
            // libraries, whatever the user asked for.
            let fair = if index == 0 { usize::MAX } else { device.cap_memory(None, sharers)? };
            device.cap_memory(options.device_memory.map(|cap| cap.min(fair)), sharers)
        };
        let caps = agree(mpi, devices.iter().enumerate().map(cap).collect::<Result<Vec<_>>>())?;
        let speeds = RelativeSpeeds::measure(&devices);
        agree(mpi, devices[0].bind())?;
        Ok((Self { devices, speeds, cap: caps[0] }, fallback))
    }
}

/// Picks this rank's devices, round-robin among the node's ranks that list the same ones. Every rank must call it.
fn deal(
    mpi: &MpiComm,
    host: &MpiComm,
    backend: Backend,
    ordinals: Option<&[usize]>,
) -> Result<Vec<DeviceInfo>> {
    // A communicator may have only some of a node's ranks, and the launcher counts them all.
    let told = host.all_gather(&launcher::local_rank())?;
    let are_distinct = told.iter().flatten().collect::<BTreeSet<_>>().len() == told.len();
    let local_rank = told[host.rank()].filter(|_| are_distinct).unwrap_or(host.rank());
    let usual = || Device::current(backend).filter(|_| mpi.library().is_guest()).unwrap_or(local_rank);
    let listed = Device::list(backend).and_then(|visible| match ordinals {
        Some(ordinals) => Devices::pick(&visible, ordinals).map_err(|why| why.within("`devices`")),
        None => Ok(vec![visible[if backend.is_gpu() { usual() % visible.len() } else { 0 }].clone()]),
    });
    let listed = agree(mpi, listed)?;
    // Where the launcher shows each rank devices of its own, the same numbers name different ones.
    let all = host.all_gather(&Vec::from_iter(listed.iter().map(|info| info.id.clone())))?;
    let [place, count] = [host.rank(), host.size()]
        .map(|end| all[..end].iter().filter(|ids| **ids == all[host.rank()]).count());
    let mut own = Vec::from_iter(listed.iter().skip(place % listed.len()).step_by(count).cloned());
    // The first device must be the one that was current when MPI started, as a GPU-aware MPI is bound to that.
    if count == 1 && mpi.library().started_here {
        own.rotate_left(local_rank % listed.len());
    }
    Ok(own)
}
