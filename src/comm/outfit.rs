//! Deals a node's devices, and their memory, to its ranks.

use super::Options;
use super::bootstrap::agree;
use crate::device::{Backend, Device, DeviceInfo};
use crate::error::Result;
use crate::multi_device::Devices;
use crate::transport::mpi::MpiComm;

/// What a rank computes on.
pub(super) struct Outfit {
    pub devices: Devices,
    /// Of a GEMM, for each device.
    pub shares: Vec<f64>,
    /// On the first device's memory.
    pub cap: usize,
}

impl Outfit {
    /// Also returns why `auto` fell back to the CPU, if it did. `host` has the ranks of this node. Every rank must call it.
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
        let (devices, fallback) = match options.backend {
            Backend::Auto => first_that_opens(open)?,
            named => (
                open(named)
                    .map_err(|why| why.within(format_args!("backend = \"{named}\" cannot be used")))?,
                None,
            ),
        };
        let devices = devices.limited(4 * options.limits.piece, options.pretend_nodes > 1);
        // This exchange also keeps any rank from measuring free memory before all have their contexts.
        let in_use =
            host.all_gather(&Vec::from_iter(devices.iter().map(|device| device.info().id.clone())))?.concat();
        let cap = |device: &Device| {
            device.cap_memory(
                options.device_memory,
                in_use.iter().filter(|id| **id == device.info().id).count(),
            )
        };
        let caps = agree(mpi, devices.iter().map(cap).collect::<Result<Vec<_>>>())?;
        let are_alike = devices.iter().all(|device| device.info().name == devices[0].info().name);
        let measured = (!are_alike).then(|| devices.measure_weights().ok()).flatten();
        let shares = measured.unwrap_or_else(|| vec![1.0 / devices.len() as f64; devices.len()]);
        agree(mpi, devices[0].bind()).map(|()| (Self { devices, shares, cap: caps[0] }, fallback))
    }
}

/// `open` fails on all ranks or on none.
fn first_that_opens(open: impl Fn(Backend) -> Result<Devices>) -> Result<(Devices, Option<String>)> {
    let mut obstacles = Vec::new();
    for &backend in Backend::GPUS {
        match open(backend) {
            Ok(devices) => return Ok((devices, None)),
            // There are GPUs, and the list of them is wrong.
            Err(why) if why.kind() == crate::ErrorKind::Invalid => return Err(why),
            Err(why) => obstacles.push(why.to_string()),
        }
    }
    let why = obstacles.join(", and ");
    Ok((
        open(Backend::Cpu).map_err(|failure| failure.hint(&format!("the back end is cpu because {why}")))?,
        Some(why),
    ))
}

/// This rank's devices. Every rank must call it.
fn deal(
    mpi: &MpiComm,
    host: &MpiComm,
    backend: Backend,
    ordinals: Option<&[usize]>,
) -> Result<Vec<DeviceInfo>> {
    let listed = Device::list(backend).and_then(|visible| match ordinals {
        Some(ordinals) => Devices::pick(&visible, ordinals).map_err(|why| why.within("`devices`")),
        None => Ok(vec![visible[if backend.is_gpu() { host.rank() % visible.len() } else { 0 }].clone()]),
    });
    let listed = agree(mpi, listed)?;
    // Where the launcher shows each rank devices of its own, the same numbers name different ones.
    let all = host.all_gather(&Vec::from_iter(listed.iter().map(|info| info.id.clone())))?;
    let [place, count] = [host.rank(), host.size()]
        .map(|end| all[..end].iter().filter(|ids| **ids == all[host.rank()]).count());
    Ok(listed.iter().skip(place % listed.len()).step_by(count).cloned().collect())
}
