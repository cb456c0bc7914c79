//! `rankweave bench gemm`.

mod arguments;
mod data;
mod peers;

use std::cell::RefCell;
use std::collections::BTreeMap;

pub use arguments::Arguments;
use arguments::Memory;
use data::{Matrix, check_alike, element};
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{
    Backend, Comm, DistMatrix, Gemm, Grid, Layout, Op, Options, Pipeline, Result, Scalar, Transfer, Transport,
};
use serde_json::json;

use super::baselines::{Baseline, is_gpu};
use super::{Method, compare};
use crate::launch::{Failure, Ranks, launch, say};
use crate::{info, trace};

#[derive(Clone, Copy)]
struct Case {
    sizes: [usize; 3],
    ops: [Op; 2],
}

impl Case {
    /// Of A, B and C as they are stored.
    fn shapes(self) -> [[usize; 2]; 3] {
        let [m, n, k] = self.sizes;
        [self.ops[0].shape([m, k]), self.ops[1].shape([k, n]), [m, n]]
    }
}

pub fn main(arguments: &Arguments) -> u8 {
    let work = |Ranks { comm, runtime }: &Ranks, options: Options| {
        let largest =
            if matches!(comm.topology().backend(), Backend::Cuda | Backend::Hip) { 16384usize } else { 2048 };
        let sizes = match &arguments.size[..] {
            [] => (if arguments.sweep { 8 } else { largest.ilog2() }..=largest.ilog2())
                .map(|power| [1 << power; 3])
                .collect(),
            given => given.to_vec(),
        };
        arguments.trace.iter().try_for_each(|path| trace::check(comm, path, None, false))?;
        if !arguments.common.json {
            say(info::summary(comm));
        }
        // The baseline with all data on the device is not held to the cap on its memory.
        let alone = runtime
            .world(&options.device_memory(usize::MAX).transport(Transport::Mpi))
            .and_then(|world| world.split(world.rank(), 0));
        let (alone, ops) = (
            alone.map_err(Failure::at_start)?,
            [arguments.transa, arguments.transb].map(|is_on| if is_on { Op::T } else { Op::N }),
        );
        let measure = [measure::<f32>, measure::<f64>, measure::<Complex32>, measure::<Complex64>]
            [arguments.dtype as usize];
        sizes
            .into_iter()
            .try_for_each(|sizes| measure([comm, &alone], arguments, Case { sizes, ops }))
            .map_err(Failure::at_start)
    };
    launch(arguments.common.overrides().options().map(|options| (options.clone(), options)), work, |_| None)
}

/// `alone` has only this rank.
fn measure<T: Scalar>([comm, alone]: [&Comm; 2], arguments: &Arguments, case: Case) -> Result<()> {
    let (shapes, gemm, count) = (case.shapes(), arguments.gemm::<T>(case.ops), arguments.products.get());
    let memory = arguments.memory.unwrap_or(if arguments.sweep { Memory::Pinned } else { Memory::Device });
    let make = |index: usize| Matrix::<T>::new(comm, arguments, memory, index, shapes[index]);
    let operands = (0..count).map(|_| Ok([make(0)?, make(1)?])).collect::<Result<Vec<_>>>()?;
    let results = RefCell::new((0..count).map(|_| make(2)).collect::<Result<Vec<_>>>()?);
    let run = |gemm: Gemm<T>| {
        let (mut results, mut pipeline) = (results.borrow_mut(), Pipeline::new());
        if let ([[a, b]], [c]) = (&operands[..], &mut results[..]) {
            return gemm.run(a.view(comm)?, b.view(comm)?, c.view_mut(comm)?);
        }
        for ([a, b], c) in operands.iter().zip(&mut *results) {
            pipeline.push(gemm, a.view(comm)?, b.view(comm)?, c.view_mut(comm)?);
        }
        pipeline.run()
    };
    let [a, b] = &operands[0];
    let schedule =
        |gemm: Gemm<T>| gemm.schedule(a.view(comm)?, b.view(comm)?, results.borrow()[0].view(comm)?);

    // These baselines do one product, on rank 0 alone; their times are scaled to all the products.
    let (crosses, is_single) = (is_gpu(comm) && memory != Memory::Device, comm.size() == 1);
    let resident = match comm.topology().backend() {
        Backend::Cuda => "cublas",
        Backend::Hip => "rocblas",
        _ => "faer",
    };
    let whole = |index: usize| {
        DistMatrix::from_fn(alone, &Layout::blocked(shapes[index], Grid::new(1, 1)?)?, |i, j| {
            element::<T>(index, shapes[index], i, j)
        })
    };
    let is_needed =
        comm.rank() == 0 && [resident, "link", "memcpy"].into_iter().any(|name| arguments.wants(name));
    let whole =
        RefCell::new(comm.agree(is_needed.then(|| Ok([whole(0)?, whole(1)?, whole(2)?])).transpose())?);
    let on_device = |work: &dyn Fn(&mut [DistMatrix<T>; 3]) -> Result<()>| {
        whole.borrow_mut().as_mut().map_or(Ok(()), work)
    };
    let upload = |[on_a, on_b, _]: &mut [DistMatrix<T>; 3]| {
        peers::plain_copy(a.tile()?, on_a.tile_mut()).and(peers::plain_copy(b.tile()?, on_b.tile_mut()))
    };
    let plain = |all: &mut [DistMatrix<T>; 3]| {
        upload(all)
            .and(peers::resident(all, case.ops))
            .and(peers::plain_copy(all[2].tile(), results.borrow_mut()[0].tile_mut()?))
    };
    let is_cuda = crosses && is_single && resident == "cublas";
    let mut spare =
        (is_cuda && memory == Memory::Pinned && arguments.wants("cublasxt")).then(|| make(2)).transpose()?;
    let mut baselines: Vec<Baseline<'_>> =
        vec![(resident, Box::new(|| on_device(&|all| peers::resident(all, case.ops))))];

    if is_cuda {
        baselines.push(if memory == Memory::Pinned {
            ("link", Box::new(|| on_device(&upload)))
        } else {
            ("memcpy", Box::new(|| on_device(&plain)))
        });
    }
    if let Some(c) = &mut spare {
        baselines.extend(peers::cublas_xt(comm, case, [a.tile()?, b.tile()?], c.tile_mut()?)?);
    }
    if !is_gpu(comm) && arguments.wants("scalapack") {
        baselines.extend(peers::scalapack::<T>(comm, case)?);
    }
    let scaled = baselines.iter().filter(|(name, _)| arguments.wants(name)).count();
    for (name, mode) in [("copy", Transfer::Copy), ("stream", Transfer::Stream)] {
        // Copying may not fit.
        if crosses && schedule(gemm.transfer(mode)).is_ok() {
            baselines.push((name, Box::new(move || run(gemm.transfer(mode)))));
        }
    }
    baselines.retain(|(name, _)| arguments.wants(name));

    let mut ours = || run(gemm);
    let mut methods: Vec<Method<'_>> = vec![&mut ours];
    methods.extend(baselines.iter_mut().map(|(_, method)| &mut **method as Method<'_>));
    let times = compare(comm, arguments.repeats.get(), &mut methods)?;
    let others = baselines.iter().zip(&times[1..]).enumerate();
    let others = others
        .map(|(index, ((name, _), seconds))| {
            (*name, seconds * if index < scaled { count as f64 } else { 1.0 })
        })
        .collect();
    if let Some(path) = &arguments.trace {
        comm.start_trace().and_then(|()| run(gemm)).and_then(|()| comm.write_trace(path))?;
    }
    // The pipeline's results are held against one that has been checked.
    run(gemm)?;
    let mut checked = make(2)?;
    let residual = gemm.run_checked(a.view(comm)?, b.view(comm)?, checked.view_mut(comm)?)?;
    if count > 1 {
        comm.agree(
            results
                .borrow()
                .iter()
                .try_for_each(|result| check_alike(comm, result.tile()?, checked.tile()?, case.sizes[2])),
        )?;
    }
    let title =
        format!("{memory:?} memory{}", if count > 1 { format!(", {count} products") } else { String::new() })
            .to_lowercase();
    report::<T>(comm, arguments, case, &title, (times[0], others), residual, schedule(gemm)?);
    Ok(())
}

fn report<T: Scalar>(
    comm: &Comm,
    arguments: &Arguments,
    Case { sizes: [m, n, k], ops }: Case,
    title: &str,
    (seconds, baselines): (f64, BTreeMap<&str, f64>),
    residual: f64,
    schedule: Option<rankweave::GemmSchedule>,
) {
    let case = format!("gemm {} {:?}{:?} {m}x{n}x{k}, {title}", T::TYPE, ops[0], ops[1]);
    let gigaflop = if T::TYPE.is_complex() { 8e-9 } else { 2e-9 }
        * m as f64
        * n as f64
        * k as f64
        * arguments.products.get() as f64;
    if arguments.common.json {
        return say(json!({
            "case": case, "seconds": seconds, "baselines": baselines, "gflops": gigaflop / seconds, "size": [m, n, k],
            "residual": residual, "schedule": schedule, "ranks": comm.size(), "backend": comm.topology().backend(),
            "device": comm.device().info().name,
        }));
    }
    say(format_args!("\n{case}: residual {residual:.1e}"));
    schedule.iter().for_each(|schedule| say(format_args!("  {schedule}")));
    say(format_args!("  {:<12} {:>10} {:>10} {:>7}", "", "seconds", "GFLOP/s", "ratio"));
    for (name, time) in [("rankweave", seconds)].into_iter().chain(baselines) {
        say(format_args!("  {name:<12} {time:>10.6} {:>10.1} {:>7.3}", gigaflop / time, time / seconds));
    }
}
