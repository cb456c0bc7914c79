//! `rankweave bench gemm`.

mod arguments;
mod case;
mod cublas;
mod data;
mod half;
mod own_memory;
mod peers;
mod results;

use std::cell::RefCell;
use std::collections::BTreeMap;

pub use arguments::Arguments;
use arguments::{Dtype, Memory};
use case::{Case, Role};
use cublas::{Cublas, Types};
use data::{Matrix, Products, Storage, Whole, check_alike};
use rankweave::half::{bf16, f16};
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{
    Backend, Comm, DistMatrix, Gemm, Grid, Layout, Multiplicand, Op, Options, Result, Scalar, ScalarType,
    Transfer, Transport,
};
use results::{Results, corner_error};

use super::baselines::{Baseline, is_gpu};
use super::{Method, compare};
use crate::launch::{Failure, Ranks, launch, say};
use crate::{info, trace};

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
        let alone = alone.map_err(Failure::at_start)?;
        let op = |is_transposed| if is_transposed { Op::T } else { Op::N };
        let (op_a, op_b) = (op(arguments.transa), op(arguments.transb));
        let measure = |[m, n, k]: [usize; 3]| {
            let case = Case { m, n, k, op_a, op_b, spread: arguments.spread, grade: arguments.grade };
            match arguments.dtype {
                Dtype::F32 => measure::<f32>(comm, &alone, arguments, case),
                Dtype::F64 => measure::<f64>(comm, &alone, arguments, case),
                Dtype::C64 => measure::<Complex32>(comm, &alone, arguments, case),
                Dtype::C128 => measure::<Complex64>(comm, &alone, arguments, case),
                Dtype::F16 => {
                    half::measure([comm, &alone], arguments, case, ("f16", Types::F16, f16::from_f32))
                }
                Dtype::Bf16 => {
                    half::measure([comm, &alone], arguments, case, ("bf16", Types::BF16, bf16::from_f32))
                }
            }
        };
        sizes.into_iter().try_for_each(measure).map_err(Failure::at_start)
    };
    launch(arguments.common.overrides().options().map(|options| (options.clone(), options)), work, |_| None)
}

/// `alone` has only this rank.
fn measure<T: Scalar + Multiplicand<T>>(
    comm: &Comm,
    alone: &Comm,
    arguments: &Arguments,
    case: Case,
) -> Result<()> {
    let (gemm, count) = (arguments.gemm::<T>(case.op_a, case.op_b), arguments.products.get());
    let memory = arguments.memory.unwrap_or(if arguments.sweep { Memory::Pinned } else { Memory::Device });
    let storage = Storage { memory, is_column_major: arguments.column_major };
    let make_in = |storage, role| Matrix::<T>::new(comm, arguments, storage, role, case);
    let make = |role| make_in(storage, role);
    let products = Products::new(count, make)?;
    let Products { operands, results } = &products;
    let run = |gemm| products.run(comm, gemm);
    let [a, b] = &operands[0];
    let schedule =
        |gemm: Gemm<T>| gemm.schedule(a.view(comm)?, b.view(comm)?, results.borrow()[0].view(comm)?);

    // These baselines do one product, on rank 0 alone; their times are scaled to all the products.
    let (crosses, is_single) = (is_gpu(comm) && !memory.is_on_device(), comm.size() == 1);
    let resident = match comm.topology().backend() {
        Backend::Cuda => "cublas",
        Backend::Hip => "rocblas",
        _ => "faer",
    };
    let whole = |role: Role| {
        DistMatrix::from_fn(alone, &Layout::blocked(case.shape(role), Grid::new(1, 1)?)?, |i, j| {
            case.element::<T>(role, i, j)
        })
    };
    let is_needed = comm.rank() == 0
        && [resident, "link", "memcpy", "emulated"].into_iter().any(|name| arguments.wants(name));
    let whole = RefCell::new(
        comm.agree(
            is_needed
                .then(|| Ok(Whole { a: whole(Role::A)?, b: whole(Role::B)?, c: whole(Role::C)? }))
                .transpose(),
        )?,
    );
    let on_device =
        |work: &dyn Fn(&mut Whole<T>) -> Result<()>| whole.borrow_mut().as_mut().map_or(Ok(()), work);
    let upload = |all: &mut Whole<T>| {
        peers::plain_copy(a.tile()?, all.a.tile_mut()).and(peers::plain_copy(b.tile()?, all.b.tile_mut()))
    };
    let plain = |all: &mut Whole<T>| {
        upload(all)
            .and(peers::resident(all, case))
            .and(peers::plain_copy(all.c.tile(), results.borrow_mut()[0].tile_mut()?))
    };
    let is_cuda = crosses && is_single && resident == "cublas";
    let is_pinned = matches!(memory, Memory::Pinned | Memory::OwnPinned);
    let library = Storage { memory: memory.of_library(), is_column_major: false };
    let in_library = (is_gpu(comm) && storage != library && arguments.wants("library"))
        .then(|| Products::new(count, |role| make_in(library, role)))
        .transpose()?;
    let mut spare = (is_cuda && is_pinned && !storage.is_column_major && arguments.wants("cublasxt"))
        .then(|| make(Role::C))
        .transpose()?;
    let emulates = resident == "cublas" && T::TYPE == ScalarType::F64 && arguments.wants("emulated");
    let emulating = comm.agree(emulates.then(Cublas::emulating).transpose())?.flatten();
    let emulate = |Whole { a, b, c }: &mut Whole<T>| match &emulating {
        // SAFETY: the matrices are of f64.
        Some(cublas) => unsafe { cublas.run(case, [a.tile(), b.tile()], c.tile_mut(), T::one()) },
        None => Ok(()),
    };
    let mut baselines: Vec<Baseline<'_>> =
        vec![(resident, Box::new(|| on_device(&|all| peers::resident(all, case))))];

    if emulates {
        baselines.push(("emulated", Box::new(|| on_device(&emulate))));
    }
    if is_cuda {
        baselines.push(if is_pinned {
            ("link", Box::new(|| on_device(&upload)))
        } else {
            ("memcpy", Box::new(|| on_device(&plain)))
        });
    }
    if let Some(c) = &mut spare {
        baselines.extend(peers::cublas_xt(comm, case, a.tile()?, b.tile()?, c.tile_mut()?)?);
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
    if let Some(in_library) = &in_library {
        baselines.push(("library", Box::new(|| in_library.run(comm, gemm))));
    }
    let native = gemm.method(rankweave::Method::Native).reproducible(false);
    let run_checked =
        || gemm.run_checked(a.view(comm)?, b.view(comm)?, results.borrow_mut()[0].view_mut(comm)?).map(drop);
    baselines.push(("native", Box::new(move || run(native))));
    baselines.push(("checked", Box::new(run_checked)));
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
    let mut checked = make(Role::C)?;
    let report = gemm.run_reported(a.view(comm)?, b.view(comm)?, checked.view_mut(comm)?, true)?;
    if count > 1 {
        comm.agree(
            results
                .borrow()
                .iter()
                .try_for_each(|result| check_alike(comm, result.tile()?, checked.tile()?, case.k)),
        )?;
    }
    let own_error = corner_error(comm, case, checked.tile()?, |local| checked.place(comm.rank(), local));
    let mut errors = BTreeMap::from([("rankweave", comm.agree(own_error)?)]);
    for (name, method) in baselines.iter_mut().filter(|(name, _)| [resident, "emulated"].contains(name)) {
        let error = method().and_then(|()| {
            whole
                .borrow()
                .as_ref()
                .map(|whole| corner_error(comm, case, whole.c.tile(), |local| local))
                .transpose()
        });
        errors.extend(comm.agree(error)?.map(|error| (*name, error)));
    }
    let mut title = format!("{} memory", memory.name());
    if storage.is_column_major {
        title += ", column-major";
    }
    if count > 1 {
        title += &format!(", {count} products");
    }
    let results = Results { seconds: times[0], baselines: others, errors, report };
    results.print(comm, arguments, case, (&T::TYPE.to_string(), T::TYPE.is_complex()), &title);
    Ok(())
}
