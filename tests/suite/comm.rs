use rankweave::mpi::collective::SystemOperation;
use rankweave::mpi::topology::Color;
use rankweave::mpi::traits::{Communicator, CommunicatorCollectives};
use rankweave::{Backend, Comm, Error, ErrorKind, Grid, Layout, Options, Route, Runtime, Transport};

use crate::data::assert_refused;
use crate::ranks::{backends, on_bare_ranks, on_ranks, setups};

/// What each rank of `comm` passes.
fn everyones(comm: &Comm, own: usize) -> Vec<usize> {
    let (ones, mut all) = (vec![1; comm.size()], vec![0; comm.size()]);
    comm.all_to_allv(&vec![own; comm.size()], &ones, &mut all, &ones).unwrap();
    all
}

#[test]
fn a_grid_splits_into_rows_and_columns() {
    on_ranks(6, |comm| {
        let (me, layout) = (comm.rank(), Layout::blocked([9, 9], Grid::new(2, 3).unwrap()).unwrap());
        let [row, column] = comm.row_and_column(&layout).unwrap();
        assert_eq!(everyones(&row, me), [0, 1, 2].map(|col| me / 3 * 3 + col));
        assert_eq!(everyones(&column, me), [me % 3, me % 3 + 3]);
        assert_eq!(everyones(&comm.split(me % 2, 10 - me).unwrap(), me), [4, 2, 0].map(|rank| rank + me % 2));
    });
}

#[test]
fn one_ranks_error_or_other_call_is_everyones() {
    on_ranks(3, |comm| {
        let outcome = if comm.rank() == 2 { Err(Error::new(ErrorKind::Io, "no disk")) } else { Ok(()) };
        assert_refused(comm.agree(outcome), ErrorKind::Io, &["rank 2: no disk"]);
        let outcome = if comm.rank() == 1 { comm.barrier() } else { comm.broadcast(0, &mut [0u8]) };
        assert_refused(outcome, ErrorKind::Invalid, &["rank 1 calls barrier", "rank 0 calls broadcast"]);
        assert_eq!(everyones(comm, comm.rank()), [0, 1, 2]);
        let outcome = if comm.rank() == 1 {
            comm.barrier()
        } else {
            comm.all_to_allv(&[0u8; 3], &[1; 3], &mut [0; 3], &[1; 3])
        };
        assert_refused(outcome, ErrorKind::Invalid, &["rank 1 calls barrier", "rank 0 calls all_to_allv"]);
        assert_eq!(everyones(comm, 2 * comm.rank()), [0, 2, 4]);
    });
}

#[test]
fn a_host_program_keeps_its_mpi() {
    on_bare_ranks(4, || {
        let universe = rankweave::mpi::initialize().unwrap();
        let world = universe.world();
        let half = world.split_by_color(Color::with_value(world.rank() % 2)).unwrap();
        for options in setups() {
            let (comm, me) = (Comm::adopt(&half, &options).unwrap(), world.rank() as usize);
            assert_eq!(everyones(&comm, me), [me % 2, me % 2 + 2]);
        }
        let mut sum = 0;
        world.all_reduce_into(&world.rank(), &mut sum, SystemOperation::sum());
        assert_eq!(sum, 6);
    });
}

#[test]
fn routes_follow_the_nodes_and_the_transport() {
    on_bare_ranks(4, || {
        let runtime = Runtime::start(&setups()[0]).unwrap();
        for backend in backends() {
            let options = Options::default().backend(backend);
            let comm = runtime.world(&options.clone().pretend_nodes(2)).unwrap();
            let places: Vec<_> =
                comm.topology().ranks().iter().map(|rank| (rank.node, rank.local_rank)).collect();
            assert_eq!(places, [(0, 0), (1, 0), (0, 1), (1, 1)]);
            assert_eq!([0, 2].map(|peer| comm.topology().route(0, peer)), [Route::Local, Route::Ipc]);
            assert!(
                comm.topology().route(0, 1) != Route::Ipc
                    && comm.topology().reason(0, 1).contains("different nodes")
            );

            let comm = runtime.world(&options.transport(Transport::Mpi)).unwrap();
            let word = if backend == Backend::Hip { "ROCm-aware" } else { "CUDA-aware" };
            let is_aware = crate::ranks::has_gpu() && runtime.libraries()[0].detail.contains(word);
            let expected = if backend == Backend::Cpu || is_aware { Route::Mpi } else { Route::MpiStaged };
            assert_eq!(comm.topology().route(1, 3), expected);
        }
    });
}

#[test]
fn what_is_named_and_missing_is_an_error() {
    on_bare_ranks(2, || {
        let cpu = Options::default().backend(Backend::Cpu);
        let runtime = Runtime::start(&cpu).unwrap();
        assert_refused(
            runtime.world(&cpu.clone().transport(Transport::Nccl)),
            ErrorKind::Unavailable,
            &["nccl"],
        );
        if rankweave::Device::list(Backend::Hip).is_err() {
            assert_refused(
                runtime.world(&cpu.clone().backend(Backend::Hip)),
                ErrorKind::Unavailable,
                &["hip"],
            );
        }
        assert_refused(
            runtime.world(&cpu.clone().devices([0, runtime.rank()])),
            ErrorKind::Invalid,
            &["rank 1", "no cpu device 1"],
        );
        let transport = [Transport::Mpi, Transport::Ipc][runtime.rank()];
        assert_refused(runtime.world(&cpu.transport(transport)), ErrorKind::Invalid, &["rank 1"]);
    });
}
