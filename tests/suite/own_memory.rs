//! Device memory and pinned memory that the program allocates and frees itself.

use std::time::Duration;

use rand::Rng;
use rankweave::testing::{ForeignBuffer, ForeignKind, cached_mappings};
use rankweave::{
    Backend, Comm, DeviceBuffer, DistView, DistViewMut, ErrorKind, Gemm, Grid, Group, Layout, Options,
    Reduction, Route, Runtime, Transport, View,
};

use crate::data::{assert_refused, product, rng, stamp, whole_matrix};
use crate::ranks::{backends, on_bare_ranks, on_bare_ranks_with, on_ranks, setups};
use crate::skip::skip;

const ON_DEVICE: [ForeignKind; 2] = [ForeignKind::Malloc, ForeignKind::MallocAsync];

/// Runs `body` for each back end that has device memory, with options that ask for IPC.
fn over_ipc(ranks: usize, body: impl Fn(&Runtime, Options)) {
    let devices = Vec::from_iter(backends().into_iter().filter(|&backend| backend != Backend::Cpu));
    if devices.is_empty() {
        return skip("the cpu back end has no device memory");
    }
    on_bare_ranks(ranks, || {
        let runtime = Runtime::start(&setups()[0]).unwrap();
        for backend in devices {
            let options = Options::default().backend(backend).transport(Transport::Ipc);
            body(&runtime, options.timeout(Duration::from_secs(120)));
        }
    });
}

/// What this rank sends in an all_to_allv of `len` for each pair, and what it should receive.
fn stamps(comm: &Comm, len: usize, round: usize) -> [Vec<u64>; 2] {
    let (me, all) = (comm.rank(), 0..comm.size() * len);
    [
        all.clone().map(|at| stamp(me, at / len, (round << 24) + at % len)).collect(),
        all.map(|at| stamp(at / len, me, (round << 24) + at % len)).collect(),
    ]
}

/// Runs and checks an all_to_allv between new buffers. Returns them.
fn exchange(
    comm: &Comm,
    kind: ForeignKind,
    len: usize,
    round: usize,
    is_prepared: bool,
) -> [ForeignBuffer<u64>; 2] {
    let ([sent, expected], counts) = (stamps(comm, len, round), vec![len; comm.size()]);
    let mut send = ForeignBuffer::from_slice(comm.device(), kind, &sent).unwrap();
    let mut recv = ForeignBuffer::from_slice(comm.device(), kind, &vec![0; sent.len()]).unwrap();
    if is_prepared {
        comm.prepare(send.view_mut(), &counts, recv.view_mut(), &counts).unwrap().run().unwrap();
    } else {
        comm.all_to_allv(send.view(), &counts, recv.view_mut(), &counts).unwrap();
    }
    assert!(recv.to_vec().unwrap() == expected, "round {round} of {len} in {kind:?}");
    [send, recv]
}

/// Sends `values` to the next rank in a group, and checks those of the previous one. It takes no MPI message.
fn pass_on(comm: &Comm, send: &ForeignBuffer<u64>, expected: &[u64]) {
    let (me, size) = (comm.rank(), comm.size());
    let mut recv =
        ForeignBuffer::from_slice(comm.device(), ForeignKind::MallocAsync, &vec![0; expected.len()]).unwrap();
    let (mut group, before) = (Group::new(), comm.counters());
    group.send(comm, (me + 1) % size, 0, send.view());
    group.recv(comm, (me + size - 1) % size, 0, recv.view_mut());
    group.run().unwrap();
    assert_eq!((comm.counters() - before).messages, 0);
    assert!(recv.to_vec().unwrap() == expected);
}

/// Allocates `len` elements and passes them on.
fn pass_on_new(comm: &Comm, kind: ForeignKind, len: usize, round: usize) -> ForeignBuffer<u64> {
    let of = |rank| Vec::from_iter((0..len).map(|at| stamp(rank, round % 64, at)));
    let send = ForeignBuffer::from_slice(comm.device(), kind, &of(comm.rank())).unwrap();
    pass_on(comm, &send, &of((comm.rank() + comm.size() - 1) % comm.size()));
    send
}

/// Makes calls until every rank has this many mappings.
fn wait_for_mappings(comm: &Comm, count: usize) {
    for _ in 0..2000 {
        // A receive that is started always advances the engine, which a barrier need not.
        pass_on_new(comm, ForeignKind::MallocAsync, 1, 0);
        let mut wrong = [u64::from(cached_mappings() != count)];
        comm.all_reduce(&mut wrong, Reduction::Max).unwrap();
        if wrong == [0] {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("{} mappings are open, and not {count}", cached_mappings());
}

#[test]
fn memory_is_freed_and_reallocated_between_exchanges() {
    on_ranks(3, |comm| {
        let (mut shared, mut own) = (rng(1), rng(2 + comm.rank() as u64));
        let mut kept = Vec::new();
        for round in 0..40 {
            // Small ones share an IPC block, and the largest have several.
            let len = [1, 40, 40, 3000, 3000, 100_000][shared.random_range(0..6)];
            let kind = ON_DEVICE[usize::from(own.random_ratio(1, 4))];
            kept.extend(exchange(comm, kind, len, round, shared.random_ratio(1, 3)));
            kept.retain(|_| own.random_ratio(1, 3));
        }
    });
}

/// CUDA refuses a mapping while a GPU-aware MPI in the same process keeps a stale one in its way.
#[test]
fn memory_that_the_driver_will_not_map_goes_by_mpi() {
    const REFUSED: usize = 1 << 20;
    on_bare_ranks_with(3, &[("RANKWEAVE_TEST_REFUSED_BYTES", (8 * REFUSED).to_string())], || {
        let strict = Options::default().backend(Backend::Strict).transport(Transport::Ipc);
        let runtime = Runtime::start(&strict).unwrap();
        // On a device each, and then on one for which the first rank copies.
        for options in [strict.clone(), strict.devices([0])] {
            let comm = runtime.world(&options).unwrap();
            let (me, counts) = (comm.rank(), [500; 3]);
            for (round, refused_on) in
                [[true; 3], [true, false, false], [false, true, false]].iter().enumerate()
            {
                let [mut sent, expected] = stamps(&comm, 500, round);
                sent.resize(if refused_on[me] { REFUSED } else { 1500 }, 0);
                let own = ForeignBuffer::from_slice(comm.device(), ForeignKind::Malloc, &sent).unwrap();
                let library = DeviceBuffer::from_slice(comm.device(), &sent).unwrap();
                for send in [own.view(), library.view()].map(|whole| whole.slice(..1500)) {
                    let mut recv =
                        [(); 3].map(|()| DeviceBuffer::<u64>::zeros(comm.device(), sent.len()).unwrap());
                    let [one_off, in_group, in_exchange] =
                        recv.each_mut().map(|whole| whole.view_mut().slice(..1500));
                    let before = comm.counters();
                    comm.all_to_allv(send, &counts, one_off, &counts).unwrap();
                    assert!(!refused_on[1] || me != 1 || (comm.counters() - before).messages > 0);
                    let mut group = Group::new();
                    group.all_to_allv(&comm, send, &counts, in_group, &counts);
                    group.prepare().unwrap().run().unwrap();
                    let mut copy = DeviceBuffer::from_slice(comm.device(), &sent).unwrap();
                    comm.prepare(copy.view_mut().slice(..1500), &counts, in_exchange, &counts)
                        .unwrap()
                        .run()
                        .unwrap();
                    assert!(recv.iter().all(|whole| whole.to_vec().unwrap()[..1500] == expected));
                }
            }
        }
    });
}

#[test]
fn an_address_that_comes_back_is_mapped_anew() {
    over_ipc(2, |runtime, options| {
        let comm = runtime.world(&options).unwrap();
        let addresses =
            (0..8).map(|round| pass_on_new(&comm, ForeignKind::Malloc, 1 << 18, round).view().as_ptr());
        let addresses = Vec::from_iter(addresses);
        assert!((1..8).any(|round| addresses[..round].contains(&addresses[round])), "no address came back");
    });
}

#[test]
fn a_stale_mapping_is_closed_though_a_prepared_exchange_still_holds_it() {
    const LEN: usize = 1 << 17;
    over_ipc(2, |runtime, options| {
        let comm = runtime.world(&options).unwrap();
        let new =
            |values: &[u64]| ForeignBuffer::from_slice(comm.device(), ForeignKind::Malloc, values).unwrap();
        let [sent, expected] = stamps(&comm, LEN, 0);
        let (mut send, mut recv) = (new(&sent), new(&vec![0; 2 * LEN]));
        let mut exchange = comm.prepare(send.view_mut(), &[LEN; 2], recv.view_mut(), &[LEN; 2]).unwrap();
        exchange.run().unwrap();
        // Rank 0 maps its peer's memory, also as the leader of a shared GPU.
        if comm.rank() == 0 {
            pass_on_new(&comm, ForeignKind::Malloc, 2 * LEN, 1);
            drop(exchange);
            assert!(recv.to_vec().unwrap() == expected);
        } else {
            drop(exchange);
            drop((send, recv));
            pass_on_new(&comm, ForeignKind::Malloc, 2 * LEN, 1);
        }
    });
}

#[test]
fn a_mapping_is_kept_until_its_memory_is_freed_or_the_communicator_closes() {
    over_ipc(3, |runtime, options| {
        let comm = runtime.world(&options).unwrap();
        assert_eq!(comm.route((comm.rank() + 1) % 3), Some(Route::Ipc));
        let [first, second] = [0, 1].map(|round| pass_on_new(&comm, ForeignKind::Malloc, 500, round));
        pass_on(&comm, &first, &Vec::from_iter((0..500).map(|at| stamp((comm.rank() + 2) % 3, 0, at))));
        assert_eq!(cached_mappings(), 2);
        comm.barrier().unwrap();
        drop(first);
        wait_for_mappings(&comm, 1);
        drop(comm);
        assert_eq!(cached_mappings(), 0);
        drop(second);
    });
}

#[test]
fn memory_over_the_export_limit_bounces_on_the_device() {
    assert_eq!("ipc_export_limit=0".parse(), Ok(Options::default().ipc_export_limit(0)));
    assert_refused(
        "ipc_export_limit=-1".parse::<Options>(),
        ErrorKind::Invalid,
        &["ipc_export_limit", "size"],
    );
    over_ipc(2, |runtime, options| {
        let comm = runtime.world(&options.clone().ipc_export_limit(0)).unwrap();
        let _kept = (
            pass_on_new(&comm, ForeignKind::Malloc, 500, 0),
            exchange(&comm, ForeignKind::Malloc, 500, 0, true),
        );
        assert_eq!(cached_mappings(), 0);
        drop(comm);

        let comm = runtime.world(&options.ipc_export_limit(5 << 20)).unwrap();
        let [first, _second, third] =
            [0, 1, 2].map(|round| pass_on_new(&comm, ForeignKind::Malloc, 1 << 18, round));
        assert_eq!(cached_mappings(), 2);
        comm.barrier().unwrap();
        drop(first);
        wait_for_mappings(&comm, 1);
        // The peer's word that it has closed its mapping arrives during this call.
        pass_on_new(&comm, ForeignKind::MallocAsync, 1, 0);
        pass_on(&comm, &third, &Vec::from_iter((0..1 << 18).map(|at| stamp(1 - comm.rank(), 2, at))));
        assert_eq!(cached_mappings(), 2);
        comm.barrier().unwrap();
    });
}

/// The leader of the GPU fills its bounce buffer and copies from it, while its peer is already waiting.
#[test]
fn a_prepared_send_is_not_read_before_it_has_bounced() {
    over_ipc(2, |runtime, options| {
        let comm = runtime.world(&options).unwrap();
        for round in 0..10 {
            let ([sent, expected], counts) = (stamps(&comm, 1 << 18, round), [1 << 18; 2]);
            let mut send = ForeignBuffer::from_slice(comm.device(), ForeignKind::MallocAsync, &sent).unwrap();
            let mut recv = ForeignBuffer::from_slice(comm.device(), ForeignKind::Malloc, &sent).unwrap();
            let mut exchange = comm.prepare(send.view_mut(), &counts, recv.view_mut(), &counts).unwrap();
            std::thread::sleep(Duration::from_millis(if comm.rank() == 0 { 10 } else { 0 }));
            exchange.run().unwrap();
            drop(exchange);
            assert!(recv.to_vec().unwrap() == expected, "round {round}");
        }
    });
}

#[test]
fn many_strided_sends_that_cannot_be_mapped_bounce_together() {
    const SENDS: usize = 300;
    over_ipc(3, |runtime, options| {
        let comm = runtime.world(&options).unwrap();
        let (me, device) = (comm.rank(), comm.device());
        // Send `column` is that column of 600 rows, and goes to both peers. Together they fill several bounce buffers.
        let values = Vec::from_iter((0..600 * SENDS).map(|at| stamp(me, 0, at)));
        let send = ForeignBuffer::from_slice(device, ForeignKind::MallocAsync, &values).unwrap();
        let mut recv =
            ForeignBuffer::from_slice(device, ForeignKind::Malloc, &vec![0; 2 * values.len()]).unwrap();
        let (available, before) = (device.available_memory(), comm.counters());
        let (mut group, mut rest) = (Group::new(), recv.view_mut());
        for step in 1..3 {
            for column in 0..SENDS {
                let part;
                (part, rest) = rest.split_at(600);
                group.send(
                    &comm,
                    (me + step) % 3,
                    0,
                    send.view().matrix(600, SENDS).block(.., column..=column),
                );
                group.recv(&comm, (me + 3 - step) % 3, 0, part);
            }
        }
        group.run().unwrap();
        let used = comm.counters() - before;
        assert!(used.messages == 0 && used.launches < 20, "{used:?}");
        assert_eq!(device.available_memory(), available);
        let expected = (0..2 * values.len())
            .map(|at| stamp((me + 2 - at / values.len()) % 3, 0, at % 600 * SENDS + at / 600 % SENDS));
        assert!(recv.to_vec().unwrap().into_iter().eq(expected));
    });
}

#[test]
fn a_send_with_no_room_to_bounce_still_arrives() {
    over_ipc(2, |runtime, options| {
        let comm = runtime.world(&options.device_memory(1 << 20)).unwrap();
        exchange(&comm, ForeignKind::MallocAsync, 200_000, 0, false);
    });
}

#[test]
fn two_communicators_share_mappings_and_close_each_others_stale_ones() {
    over_ipc(2, |runtime, options| {
        let mut comms = vec![runtime.world(&options).unwrap(), runtime.world(&options).unwrap()];
        for round in 0..6 {
            let send = pass_on_new(&comms[round % 2], ForeignKind::Malloc, 1000, round);
            if round % 3 == 0 {
                let expected = Vec::from_iter((0..1000).map(|at| stamp(1 - runtime.rank(), round, at)));
                pass_on(&comms[1 - round % 2], &send, &expected);
            }
        }
        comms.push(runtime.world(&options).unwrap());
        pass_on_new(&comms[2], ForeignKind::Malloc, 1000, 6);
    });
}

/// The strict device is full until then. A real one has room anyway.
#[test]
fn an_allocation_waits_for_peers_to_unmap_what_the_program_has_freed() {
    over_ipc(2, |runtime, options| {
        let comm = runtime.world(&options).unwrap();
        drop(pass_on_new(&comm, ForeignKind::Malloc, 3 << 20, 0));
        let values = Vec::from_iter((0..1 << 19).map(|at| stamp(0, 0, at)));
        let buffer = DeviceBuffer::from_slice(comm.device(), &values).unwrap();
        assert!(buffer.to_vec().unwrap() == values);
        wait_for_mappings(&comm, 0);
    });
}

#[test]
fn products_of_tiles_that_are_reallocated_are_right() {
    on_ranks(4, |comm| {
        let mut rng = rng(3);
        let layout = Layout::block_cyclic([40, 40], [4, 4], Grid::new(2, 2).unwrap()).unwrap();
        let tile_of = |whole: &rankweave::ndarray::Array2<f64>| {
            Vec::from_iter((0..400).map(|at| whole[layout.global_index(comm.rank(), [at / 20, at % 20])]))
        };
        for kind in [
            ForeignKind::Malloc,
            ForeignKind::MallocAsync,
            ForeignKind::Malloc,
            ForeignKind::MallocHost,
            ForeignKind::HostRegister,
        ] {
            let wholes = [(); 3].map(|()| whole_matrix::<f64>(&mut rng, [40, 40]));
            let [a, b, mut c] = wholes
                .each_ref()
                .map(|whole| ForeignBuffer::from_slice(comm.device(), kind, &tile_of(whole)).unwrap());
            let [a, b] =
                [&a, &b].map(|tile| DistView::from_tile(comm, &layout, tile.view().matrix(20, 20)).unwrap());
            Gemm::new()
                .run(a, b, DistViewMut::from_tile(comm, &layout, c.view_mut().matrix(20, 20)).unwrap())
                .unwrap();
            assert_eq!(c.to_vec().unwrap(), tile_of(&product(&wholes[0], &wholes[1])), "{kind:?}");
        }
    });
}

#[test]
fn pinned_memory_is_recognised_where_all_of_it_is_pinned() {
    over_ipc(2, |runtime, options| {
        let comm = runtime.world(&options).unwrap();
        let device = comm.device();
        let is_pinned = |start: *const u64, len| {
            // SAFETY: the view is never read.
            unsafe { View::from_raw_parts(device, start, [1, len], len) }.unwrap().is_pinned()
        };
        for (round, kind) in [ForeignKind::MallocHost, ForeignKind::HostRegister].into_iter().enumerate() {
            let [send, _] = exchange(&comm, kind, 1 << 17, round, false);
            let (start, len) = (send.view().as_ptr(), send.view().len());
            assert!(is_pinned(start, len) && is_pinned(start.wrapping_add(9), len - 9), "{kind:?}");
            assert!(!is_pinned(start, len + (1 << 20)), "{kind:?}");
        }
        let pageable = vec![0; 1 << 16];
        assert!(!is_pinned(pageable.as_ptr(), pageable.len()));
    });
}

#[test]
fn data_that_ends_past_its_device_allocation_is_refused() {
    over_ipc(1, |runtime, options| {
        let comm = runtime.world(&options).unwrap();
        let buffer =
            ForeignBuffer::from_slice(comm.device(), ForeignKind::Malloc, &vec![0u64; 1 << 18]).unwrap();
        // SAFETY: the view is refused.
        let view =
            unsafe { View::from_raw_parts(comm.device(), buffer.view().as_ptr(), [1, 1 << 34], 1 << 34) };
        assert_refused(view, ErrorKind::Invalid, &["past its buffer"]);
    });
}
