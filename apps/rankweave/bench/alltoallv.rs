//! `rankweave bench alltoallv`.

use std::cell::RefCell;
use std::rc::Rc;

use rankweave::{Comm, Parts, Result, Route, ViewMut};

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

/// The baselines, on buffers where a program without Rankweave would have them.
fn on_their_own_buffers<'a>(
    comm: &Comm,
    plan: &Plan,
    nccl: Option<&'a Nccl>,
    values: &[u32],
    zeros: &[u32],
) -> Result<Vec<Baseline<'a>>> {
    let on_gpu = is_gpu(comm);
    let (send, blank) = (Rc::new(Buffer::new(comm, on_gpu, values)?), || Buffer::new(comm, on_gpu, zeros));
    let mut all: Vec<Baseline<'a>> = Vec::new();
    if comm.topology().mpi_route() == Route::Mpi {
        all.push(plan.clone().direct("mpi", send.clone(), blank()?));
    }
    if on_gpu {
        all.push(plan.clone().staged(
            if all.is_empty() { "mpi" } else { "mpi-staged" },
            comm,
            send.clone(),
            blank()?,
        )?);
        all.push(baselines::copy(comm, values.len())?);
    }
    if let Some(nccl) = nccl {
        all.push(plan.clone().grouped(nccl, send, blank()?));
    }
    Ok(all)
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

    let in_library = !arguments.own_memory;
    let (mut send, mut recv) =
        (Buffer::new(comm, in_library, &values)?, Buffer::new(comm, in_library, &zeros)?);
    let exchange = RefCell::new(comm.prepare(send.view_mut(), &send_parts, recv.view_mut(), &recv_parts)?);
    let mut ours = || match &mut *exchange.borrow_mut() {
        exchange if arguments.unprepared => {
            let (send, recv) = exchange.buffers_mut();
            comm.all_to_allv(send, &send_parts, recv, &recv_parts)
        }
        exchange => exchange.run(),
    };
    let mut others = match arguments.own_memory {
        // Where the pages of a large slice happen to lie matters more than the method, so both use the same.
        true => vec![(
            "mpi",
            Box::new(|| {
                let mut exchange = exchange.borrow_mut();
                let (send, recv) = exchange.buffers_mut();
                plan.run(send.into(), recv);
                Ok(())
            }) as _,
        )],
        false => on_their_own_buffers(comm, &plan, nccl, &values, &zeros)?,
    };
    let clear = |recv: ViewMut<'_, u32>| comm.device().stream()?.scope(|queue| queue.copy(&zeros, recv));
    let times = table.time(&mut ours, &mut others)?;
    clear(exchange.borrow_mut().buffers_mut().1)?;
    ours()?;
    drop(others);
    drop(exchange);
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
