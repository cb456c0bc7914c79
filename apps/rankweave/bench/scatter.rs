//! `rankweave bench scatter`.

use std::cell::RefCell;
use std::num::NonZeroUsize;

use bytesize::ByteSize;
use rankweave::{Comm, DeviceBuffer, Distribution, Distributor, Error, ErrorKind, HostBuffer, Result};
use serde_json::json;

use super::{Method, compare, noise};
use crate::launch::{Failure, Ranks, launch, say};
use crate::{Common, info};

#[derive(clap::Args)]
pub struct Arguments {
    /// The size of the vector of f32. `--set runtime.devices=[0,1]` names the devices.
    #[arg(long, default_value = "2GiB")]
    size: ByteSize,
    /// The elements in a block of the block-cyclic distribution
    #[arg(long, default_value = "1024")]
    block: NonZeroUsize,
    /// How often to time each method
    #[arg(long, default_value = "5")]
    repeats: NonZeroUsize,
    #[command(flatten)]
    common: Common,
}

pub fn main(arguments: &Arguments) -> u8 {
    let work = |Ranks { comm, .. }: &Ranks, ()| {
        if !arguments.common.json {
            say(format_args!("{}\n{}\n", info::summary(comm), comm.devices()));
            say(format_args!("{:<44} {:>8} {:>12} {:>7}", "", "GB/s", "copy, GB/s", "ratio"));
        }
        let len = (arguments.size.0 as usize / size_of::<f32>()).max(1);
        let both = || {
            measure(comm, arguments, "pinned", &mut comm.agree(HostBuffer::zeros(comm.device(), len))?)?;
            measure(comm, arguments, "pageable", &mut vec![0.0; len])
        };
        both().map_err(Failure::at_start)
    };
    launch(arguments.common.overrides().options().map(|options| (options, ())), work, |_| None)
}

/// The baseline is one copy between the same memory and the first device, as the driver makes it.
fn measure(comm: &Comm, arguments: &Arguments, memory: &str, data: &mut [f32]) -> Result<()> {
    let (len, value) = (data.len(), |index: usize| noise(index as u64) as f32);
    data.iter_mut().enumerate().for_each(|(index, element)| *element = value(index));
    let (mut whole, mut stream) = comm.agree(
        DeviceBuffer::from_slice(comm.device(), data).and_then(|whole| Ok((whole, comm.device().stream()?))),
    )?;
    let data = RefCell::new(data);
    let kinds = [
        ("block", Distribution::Block),
        ("cyclic", Distribution::Cyclic),
        ("block-cyclic", Distribution::BlockCyclic(arguments.block.get())),
    ];
    let spread = kinds.iter().map(|(_, distribution)| {
        let distributor = Distributor::new(comm.devices(), distribution.clone())?;
        Ok((distributor.scatter(&**data.borrow())?, distributor))
    });
    let mut spread = comm.agree(spread.collect::<Result<Vec<_>>>())?;

    for verb in ["scatter", "gather"] {
        let (is_scatter, data) = (verb == "scatter", &data);
        let mut plain = || {
            let data = &mut **data.borrow_mut();
            stream.scope(
                |queue| if is_scatter { queue.copy(&*data, &mut whole) } else { queue.copy(&whole, data) },
            )
        };
        let mut ours = Vec::from_iter(spread.iter_mut().map(|(buffer, distributor)| {
            move || match is_scatter {
                true => distributor.scatter_into(&**data.borrow(), buffer),
                false => distributor.gather(buffer, &mut **data.borrow_mut()),
            }
        }));
        let mut methods: Vec<Method<'_>> = vec![&mut plain];
        methods.extend(ours.iter_mut().map(|method| method as Method<'_>));
        let times = compare(comm, arguments.repeats.get(), &mut methods)?;
        for ((name, _), &seconds) in kinds.iter().zip(&times[1..]) {
            let (case, gigabytes) = (
                format!("{name} {verb} of {}, {memory}", arguments.size),
                (len * size_of::<f32>()) as f64 / 1e9,
            );
            say(match arguments.common.json {
                true => json!({"case": case, "seconds": seconds, "baselines": {"copy": times[0]}, "devices": comm.devices().len()}).to_string(),
                false => format!("{case:<44} {:>8.1} {:>12.1} {:>7.2}", gigabytes / seconds, gigabytes / times[0], times[0] / seconds),
            });
        }
    }

    let data = data.into_inner();
    let checked = spread.iter().try_for_each(|(buffer, distributor)| {
        data.fill(f32::NAN);
        distributor.gather(buffer, &mut *data)?;
        let is_right = data.iter().enumerate().all(|(index, &element)| element == value(index));
        is_right
            .then_some(())
            .ok_or(Error::new(ErrorKind::Verification, "what was gathered is not what was scattered"))
    });
    comm.agree(checked)
}
