//! `rankweave bench gemm` with operands of f16 or bf16.

use std::collections::BTreeMap;

use rankweave::{Backend, Comm, DistMatrix, Error, ErrorKind, Grid, Layout, Multiplicand, Result};

use super::super::{Method, compare};
use super::arguments::Arguments;
use super::case::{Case, Role};
use super::cublas::{Cublas, Types};
use super::results::Results;

struct Matrices<M> {
    a: DistMatrix<M>,
    b: DistMatrix<M>,
    c: DistMatrix<f32>,
}

/// `alone` has only this rank. `narrow` makes an operand's elements, which `name` and `types` name.
pub fn measure<M: Multiplicand<f32>>(
    [comm, alone]: [&Comm; 2],
    arguments: &Arguments,
    case: Case,
    (name, types, narrow): (&str, Types, fn(f32) -> M),
) -> Result<()> {
    if arguments.memory.is_some() || arguments.sweep || arguments.column_major || arguments.products.get() > 1
    {
        return Err(Error::new(
            ErrorKind::Invalid,
            format!("{name} is timed only for one row-major product in device memory"),
        ));
    }
    let make = |comm: &Comm, layout_of: &dyn Fn([usize; 2]) -> Result<Layout>| {
        let operand = |role| {
            DistMatrix::from_fn(comm, &layout_of(case.shape(role))?, |i, j| narrow(case.element(role, i, j)))
        };
        Ok(Matrices {
            a: operand(Role::A)?,
            b: operand(Role::B)?,
            c: DistMatrix::zeros(comm, &layout_of(case.shape(Role::C))?)?,
        })
    };
    let Matrices { a, b, mut c } = make(comm, &|shape| comm.agree(arguments.layout(comm.size(), shape)))?;
    let has_peer = comm.topology().backend() == Backend::Cuda && arguments.wants("cublas");
    let peer = (has_peer && comm.rank() == 0).then(|| {
        let whole = make(alone, &|shape| Layout::blocked(shape, Grid::new(1, 1)?))?;
        Ok(Cublas::new(types)?.map(|cublas| (cublas, whole)))
    });
    let mut peer = comm.agree(peer.transpose())?.flatten();

    let gemm = arguments.gemm::<f32>(case.op_a, case.op_b);
    let mut ours = || gemm.run_reported(&a, &b, &mut c, false).map(drop);
    let mut theirs = || match &mut peer {
        // SAFETY: the caller has named the types.
        Some((cublas, Matrices { a, b, c })) => unsafe {
            cublas.run(case, [a.tile(), b.tile()], c.tile_mut(), 1.0)
        },
        None => Ok(()),
    };
    let mut methods: Vec<Method<'_>> = vec![&mut ours];
    methods.extend(has_peer.then_some(&mut theirs as Method<'_>));
    let times = compare(comm, arguments.repeats.get(), &mut methods)?;
    let results = Results {
        seconds: times[0],
        baselines: times.get(1).map(|&seconds| ("cublas", seconds)).into_iter().collect(),
        errors: BTreeMap::new(),
        report: gemm.run_reported(&a, &b, &mut c, true)?,
    };
    results.print(comm, arguments, case, (name, false), "device memory");
    Ok(())
}
