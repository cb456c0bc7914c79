//! A long run must not leak.

use rand::Rng;
use rankweave::mpi::ffi;
use rankweave::{Comm, DeviceBuffer, Group, HostBuffer, Reduction, Runtime};

use crate::data::rng;
use crate::ranks::{has_gpu, on_bare_ranks, setups};

/// Resident KiB; device bytes that are left; open files; mappings; and the next numbers that MPI gives a communicator
/// and a request, which in Open MPI and MPICH rise with those that are alive.
fn resources(comm: &Comm) -> [i64; 6] {
    let read = |name: &str| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap();
    let resident = read("status")
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok())
        .unwrap();
    // SAFETY: MPI is running, and both handles are freed.
    let [communicator, request] = unsafe {
        let (mut communicator, mut request) = (ffi::RSMPI_COMM_NULL, ffi::RSMPI_REQUEST_NULL);
        ffi::MPI_Comm_dup(ffi::RSMPI_COMM_SELF, &mut communicator);
        ffi::MPI_Recv_init(std::ptr::null_mut(), 0, ffi::RSMPI_UINT8_T, 0, 0, communicator, &mut request);
        let numbers = [ffi::RSMPI_Comm_c2f(communicator), ffi::RSMPI_Request_c2f(request)];
        ffi::MPI_Request_free(&mut request);
        ffi::MPI_Comm_free(&mut communicator);
        numbers.map(i64::from)
    };
    let files = std::fs::read_dir("/proc/self/fd").unwrap().count() as i64;
    [
        resident,
        comm.device().available_memory() as i64,
        files,
        read("maps").lines().count() as i64,
        communicator,
        request,
    ]
}

fn mixed_group(comm: &Comm, rng: &mut impl Rng, round: usize) {
    let (peer, value) = (1 - comm.rank(), round as u32);
    let len = if rng.random_bool(0.01) { 40_000 } else { rng.random_range(1..300) };
    let (own, mut sum) = (vec![value; 2 * len], [value]);
    let (send, mut recv) = (
        DeviceBuffer::from_slice(comm.device(), &own).unwrap(),
        HostBuffer::<u32>::zeros(comm.device(), 2 * len).unwrap(),
    );
    let mut group = Group::new();
    match rng.random_range(0..100) {
        0 => {
            // A communicator and a prepared exchange that come and go.
            let other = comm.split(0, peer).unwrap();
            other.prepare(own, &[len; 2], &mut recv, &[len; 2]).unwrap().run().unwrap();
        }
        1..20 => drop(group.all_to_allv(comm, &send, &[len; 2], &mut recv, &[len; 2])),
        20..25 => {
            let mut lonely = Group::new();
            lonely.recv(comm, peer, 9, vec![0u8; len]);
            lonely.launch().cancel();
            group.send(comm, peer, 0, own);
            group.recv(comm, peer, 0, &mut recv);
        }
        kind => {
            group.send(comm, peer, kind, &send);
            group.recv(comm, peer, kind, &mut recv);
        }
    }
    let is_summed = round.is_multiple_of(8);
    if is_summed {
        group.all_reduce(comm, &mut sum, Reduction::Sum);
    }
    group.run().unwrap();
    assert!(recv.iter().all(|&found| found == value) && sum == [value << u32::from(is_summed)]);
}

#[test]
fn a_hundred_thousand_mixed_groups_leak_nothing() {
    // Two ranks that share a GPU need a millisecond for each.
    let groups = std::env::var("RANKWEAVE_TEST_SOAK")
        .map_or(if has_gpu() { 10_000 } else { 100_000 }, |count| count.parse().unwrap());
    on_bare_ranks(2, || {
        let (all, runtime) = (setups(), Runtime::start(&setups()[0]).unwrap());
        for options in [&all[0], &all[all.len() - 1]] {
            let (comm, mut rng) = (runtime.world(options).unwrap(), rng(1));
            let [early, late] = [0..groups / 4, groups / 4..groups].map(|rounds| {
                rounds.for_each(|round| mixed_group(&comm, &mut rng, round));
                comm.barrier().map(|()| resources(&comm)).unwrap()
            });
            // The pools may still be filling.
            let slack = [2048, 0, 0, 64, 2, 64];
            // The allocator may give memory back to the system at any time, and that is no leak.
            let change =
                |kind: usize| if kind == 0 { late[0] - early[0] } else { (late[kind] - early[kind]).abs() };
            assert!(
                (0..6).all(|kind| change(kind) <= slack[kind]),
                "{early:?} became {late:?} with {options:?}"
            );
        }
    });
}
