//! `rankweave bench alltoallv`.

use std::rc::Rc;

use rankweave::{Comm, Parts, Result, Route};

use super::baselines::{self, Baseline, Buffer, Nccl, Plan, is_gpu};
use super::table::{Pattern, Sweep, Table, bytes, value};
use crate::launch::{Failure, Ranks, launch};

#[derive(clap::Args)]
pub struct Arguments {
    /// The bytes that each rank sends in all, several with commas [default: 4KiB to 512MiB on a
    /// GPU, and 64B to 64MiB a pair on the CPU]
    #[arg(long, value_delimiter = ',', value_parser = bytes)]
    size: Vec<usize>,
    /// Use ordinary slices instead of the library's device buffers
    #[arg(long)]
    own_memory: bool,
    /// Make each call from scratch instead of preparing the exchange
    #[arg(long)]
    unprepared: bool,
    #[command(flatten)]
    sweep: Sweep,
}

pub fn main(arguments: &Arguments) -> u8 {
    let work = |Ranks { comm, .. }: &Ranks, ()| measure_all(comm, arguments).map_err(Failure::at_start);
    launch(arguments.sweep.common.overrides().options().map(|options| (options, ())), work, |_| None)
}

fn measure_all(comm: &Comm, arguments: &Arguments) -> Result<()> {
    let on_gpu = is_gpu(comm) && !arguments.own_memory;
    let sizes = match &arguments.size[..] {
        [] if on_gpu => [12, 13, 14, 15, 16, 17, 18, 19, 20, 23, 26, 29].map(|power| 1 << power).into(),
        [] => (6..=26).step_by(2).map(|power| comm.size() << power).collect(),
        given => given.to_vec(),
    };
    let uses_nccl = on_gpu && comm.topology().route(0, comm.size() - 1) == Route::Nccl;
    let (nccl, mut table) =
        (uses_nccl.then(|| Nccl::new(comm)).transpose()?, Table::new(comm, &arguments.sweep));
    for &pattern in &arguments.sweep.counts {
        sizes
            .iter()
            .try_for_each(|&size| measure(comm, arguments, &mut table, nccl.as_ref(), pattern, size / 4))?;
    }
    Ok(())
}

fn measure(
    comm: &Comm,
    arguments: &Arguments,
    table: &mut Table<'_>,
    nccl: Option<&Nccl>,
    pattern: Pattern,
    len: usize,
) -> Result<()> {
    let (me, ranks) = (comm.rank(), comm.size());
    // With skewed counts all ranks send most to rank 0.
    let count = |from: usize, to: usize| {
        pattern.share(
            len,
            ranks,
            if matches!(pattern, Pattern::Skewed) { to } else { (to + ranks - from) % ranks },
        )
    };
    let parts_of = |from| Parts::counts(&(0..ranks).map(|to| count(from, to)).collect::<Vec<_>>());
    let (send_parts, recv_parts) =
        (parts_of(me), Parts::counts(&(0..ranks).map(|from| count(from, me)).collect::<Vec<_>>()));
    let plan = Plan::new(comm, [&send_parts, &recv_parts])?;
    let (values, zeros): (Vec<_>, _) =
        ((0..send_parts.total()).map(|index| value(me, index)).collect(), vec![0; recv_parts.total()]);

    let on_gpu = is_gpu(comm) && !arguments.own_memory;
    let (theirs, blank) =
        (Rc::new(Buffer::new(comm, on_gpu, &values)?), || Buffer::new(comm, on_gpu, &zeros));
    let mut others: Vec<Baseline<'_>> = Vec::new();
    if !on_gpu || comm.topology().mpi_route() == Route::Mpi {
        others.push(plan.clone().direct("mpi", theirs.clone(), blank()?));
    }
    if on_gpu {
        others.push(plan.clone().staged(
            if others.is_empty() { "mpi" } else { "mpi-staged" },
            comm,
            theirs.clone(),
            blank()?,
        )?);
        others.push(baselines::copy(comm, values.len())?);
    }
    if let Some(nccl) = nccl {
        others.push(plan.grouped(nccl, theirs, blank()?));
    }

    let in_library = !arguments.own_memory;
    let (mut send, mut recv) =
        (Buffer::new(comm, in_library, &values)?, Buffer::new(comm, in_library, &zeros)?);
    let times = if arguments.unprepared {
        table.time(
            &mut || comm.all_to_allv(send.view(), &send_parts, recv.view_mut(), &recv_parts),
            &mut others,
        )?
    } else {
        let mut exchange = comm.prepare(send.view_mut(), &send_parts, recv.view_mut(), &recv_parts)?;
        table.time(&mut || exchange.run(), &mut others)?
    };
    let expected = (0..ranks).flat_map(|from| parts_of(from).range(me).map(move |index| value(from, index)));
    let wrong =
        recv.to_vec()?.into_iter().zip(expected).filter(|(found, expected)| found != expected).count();
    let (memory, call) = (
        if in_library { "library buffers" } else { "own slices" },
        if arguments.unprepared { "unprepared" } else { "prepared" },
    );
    table.row(
        &format!("alltoallv {pattern:?}, {memory}, {call}").to_lowercase(),
        4 * values.len(),
        times,
        wrong,
    )
}
