//! Running plans that the tests make themselves.

use rankweave::half::{bf16, f16};
use rankweave::num_complex::Complex64;
use rankweave::{
    Algorithm, Backend, Chunks, Collective, Comm, ErrorKind, Parts, Plan, PlanBuilder, Reducible, Transport,
};
use serde_json::json;

use super::forms::{halo, ring_all_reduce};
use super::{
    ALGORITHMS, Kind, WORDS, assert_exchanges, assert_runs, by_definition, count_patterns, load, sides,
    written,
};
use crate::data::{Buffer, PLACES, Place, assert_refused, stamp};
use crate::ranks::{on_bare_ranks, on_ranks, on_ranks_with, setups};

const DEVICE: [Place; 2] = [Place::Device; 2];

#[test]
fn each_algorithm_moves_any_counts_in_any_memory() {
    on_ranks_with(
        5,
        |options| options.cut_at(4000),
        |comm| {
            for (turn, algorithm) in ALGORITHMS.into_iter().enumerate() {
                let written = PlanBuilder::from_algorithm(algorithm, 5).unwrap().build().unwrap();
                for (round, counts) in count_patterns(5, 3000).iter().enumerate() {
                    assert_exchanges(comm, &Plan::builtin(algorithm), counts, DEVICE);
                    assert_exchanges(
                        comm,
                        &written,
                        counts,
                        [turn + comm.rank(), round].map(|turn| PLACES[turn % 3]),
                    );
                }
            }
            assert_runs(comm, &Plan::builtin(Algorithm::Bruck), 77, 0, DEVICE, WORDS);
        },
    );
}

#[test]
fn one_rank_runs_every_algorithm() {
    on_ranks(1, |comm| {
        ALGORITHMS
            .into_iter()
            .for_each(|algorithm| assert_exchanges(comm, &Plan::builtin(algorithm), &[vec![9]], DEVICE))
    });
}

#[test]
fn a_prepared_plan_runs_again_and_again() {
    on_ranks(4, |comm| {
        let ring = ring_all_reduce(4).build().unwrap();
        let write = |values: &[u16], to: rankweave::ViewMut<'_, u16>| {
            comm.device().stream().unwrap().scope(|queue| queue.copy(values, to)).unwrap()
        };
        let read = |from: rankweave::View<'_, u16>| {
            let mut values = vec![0; from.len()];
            comm.device().stream().unwrap().scope(|queue| queue.copy(from, &mut values)).unwrap();
            values
        };
        for (turn, plan) in ALGORITHMS.map(Plan::builtin).iter().chain([&ring]).enumerate() {
            let [(mut input, sent), (mut expected, received)] =
                sides(comm, &count_patterns(4, 20_000)[3 * (turn % 2)]);
            if plan.collective() == Collective::AllReduce {
                [input, expected] =
                    by_definition(comm, plan, 30_001, 0, 0, (|bits| bits as u16, u16::wrapping_add));
            }
            let place = if turn == 3 { PLACES[comm.rank() % 3] } else { Place::Device };
            let (mut send, mut recv) =
                (Buffer::new(comm, place, &input), Buffer::new(comm, place, &vec![0; expected.len()]));
            let mut exchange = match plan.collective() {
                Collective::AllReduce => comm.prepare_plan(plan, send.view_mut(), recv.view_mut()),
                _ => comm.prepare_with(plan, send.view_mut(), sent, recv.view_mut(), received),
            }
            .unwrap();
            for factor in 1..4 {
                let times =
                    |values: &[u16]| Vec::from_iter(values.iter().map(|value| value.wrapping_mul(factor)));
                write(&times(&input), exchange.send_mut());
                exchange.run().unwrap();
                assert!(read(exchange.recv()) == times(&expected), "{plan:?}, run {factor}");
            }
        }
    });
}

#[test]
fn a_prepared_direct_plan_costs_what_no_plan_does() {
    on_ranks(3, |comm| {
        let plan = PlanBuilder::from_algorithm(Algorithm::Direct, 3).unwrap().build().unwrap();
        let [(input, sent), (expected, received)] = sides(comm, &count_patterns(3, 50_000)[0]);
        let (mut send, mut recv) =
            (Buffer::new(comm, Place::Device, &input), Buffer::new(comm, Place::Device, &expected));
        let costs = [None, Some(&plan)].map(|plan| {
            let mut exchange = match plan {
                Some(plan) => comm.prepare_with(plan, send.view_mut(), &sent, recv.view_mut(), &received),
                None => comm.prepare(send.view_mut(), &sent, recv.view_mut(), &received),
            }
            .unwrap();
            let before = comm.counters();
            exchange.run().unwrap();
            let cost = comm.counters() - before;
            (cost.operations, cost.messages, cost.bytes_sent)
        });
        assert_eq!(costs[0], costs[1]);
    });
}

/// Each rank adds the inputs of ranks 1, 2 and then 0, for which packets and plain ops list them differently.
fn three_terms() -> Plan {
    let rank = |rank: usize, sum: &str| format!("ppkt i0 i0 i0 > 0.s{rank} 1.s{rank} 2.s{rank}; {sum}");
    let unpack = "upkt s0 > s6; upkt s1 > s7; upkt s2 > o0";
    let ranks = [
        rank(0, "repkt i0 s1 s2 > o0"),
        rank(1, &format!("{unpack}; re s7 o0 s6 > o0")),
        rank(2, &format!("{unpack}; re o0 s7 > o0; re s6 o0 > o0")),
    ];
    load(&written("allreduce", [1, 1], &ranks.each_ref().map(|rank| &**rank))).unwrap()
}

fn assert_adds<T: Reducible + PartialEq + std::fmt::Debug>(comm: &Comm, plan: &Plan, (value, add): Kind<T>) {
    for (len, skip, place) in [(5003, 0, Place::Device), (5003, 1, Place::Device), (40, 0, Place::Own)] {
        let of = |rank, index| value(stamp(rank, 0, index));
        let send = Buffer::new(comm, place, &Vec::from_iter((0..len).map(|index| of(comm.rank(), index))));
        let mut recv = Buffer::new(comm, place, &vec![value(0); len - skip]);
        comm.run_plan(plan, send.view().slice(skip..), recv.view_mut()).unwrap();
        let expected = (skip..len).map(|index| add(add(of(1, index), of(2, index)), of(0, index)));
        assert!(recv.to_vec().into_iter().eq(expected), "{} in {place:?}", std::any::type_name::<T>());
    }
}

#[test]
fn every_type_is_added_in_the_plans_order_and_rounded_at_each_step() {
    fn real(bits: u64) -> f64 {
        (bits >> 11) as f64 / (1u64 << 48) as f64 - 16.0
    }
    on_ranks(3, |comm| {
        let plan = three_terms();
        macro_rules! integers {
            ($($T:ty),*) => {$(assert_adds::<$T>(comm, &plan, (|bits| bits as $T, <$T>::wrapping_add));)*};
        }
        integers!(i8, u8, i16, u16, i32, u32, i64, u64);
        assert_adds(
            comm,
            &plan,
            (|bits| f16::from_f64(real(bits)), |a, b| f16::from_f64(a.to_f64() + b.to_f64())),
        );
        assert_adds(
            comm,
            &plan,
            (|bits| bf16::from_f64(real(bits)), |a, b| bf16::from_f32(a.to_f32() + b.to_f32())),
        );
        assert_adds(comm, &plan, (|bits| real(bits) as f32, |a, b| a + b));
        assert_adds(comm, &plan, (real, |a, b| a + b));
        assert_adds(comm, &plan, (|bits| Complex64::new(real(bits), real(bits.swap_bytes())), |a, b| a + b));
    });
}

#[test]
fn a_sum_of_hundreds_of_terms() {
    on_ranks(1, |comm| {
        let mut builder = PlanBuilder::new("many", Collective::Other, 1, [600, 1]);
        let plan = builder
            .sum((0..600).map(|chunk| Chunks::input(0, chunk..chunk + 1)), Chunks::output(0, 0..1))
            .build()
            .unwrap();
        let values = Vec::from_iter((0..600 * 50).map(|index| stamp(0, 0, index)));
        let mut recv = Buffer::new(comm, Place::Device, &[0; 50]);
        comm.run_plan(&plan, Buffer::new(comm, Place::Device, &values).view(), recv.view_mut()).unwrap();
        assert!(recv.to_vec().into_iter().eq((0..50).map(|first| {
            values[first..].iter().step_by(50).fold(0, |sum: u64, next| sum.wrapping_add(*next))
        })));
    });
}

#[test]
fn broadcasts_unknown_collectives_and_stated_sizes() {
    on_ranks(4, |comm| {
        let me = comm.rank();
        let chain = [
            "wait 3; put o0+3 > 1.o0+3",
            "",
            "copy i0+3 > o0+3; put i0+3 > 3.o0+3; signal 3",
            "wait 2; put o0+3 > 0.o0+3; signal 0",
        ];
        for share in [0, 1, 1000] {
            assert_runs(comm, &load(&written("broadcast", [3, 3], &chain)).unwrap(), share, 2, DEVICE, WORDS);
        }

        // Rank 1 gets the second half of rank 0's input into the first of its output, and the rest stays.
        let shift = load(&written("shift", [4, 4], &["put i2+2 > 1.o0+2", "", "", ""])).unwrap();
        let mut recv = [0; 6];
        comm.run_plan(&shift, &[1, 2, 3, 4, 5, 6], &mut recv).unwrap();
        assert_eq!(recv, if me == 1 { [4, 5, 6, 0, 0, 0] } else { [0; 6] });
        assert_refused(
            comm.run_plan(&shift, &[0; 5], &mut recv),
            ErrorKind::Invalid,
            &["2 equal shares", "5 elements"],
        );

        // Each half of an output is from another neighbour, and the halves are not a round number.
        let swaps =
            [0, 1, 2, 3].map(|rank| format!("put i0 i1 > {}.o0 {}.o1", (rank + 1) % 4, (rank + 3) % 4));
        let (halves, mut recv) =
            (load(&written("sendrecv", [2, 2], &swaps.each_ref().map(|ops| &**ops))).unwrap(), [9; 2056]);
        comm.run_plan(&halves, &[me as u8; 2056], &mut recv).unwrap();
        assert_eq!(recv[..], [[(me as u8 + 3) % 4; 1028], [(me as u8 + 1) % 4; 1028]].concat());

        // Ranks 1 and 2 have no placeholder in their pairs.
        let unbound = load(&halo()).unwrap();
        let plan =
            if [0, 3].contains(&me) { unbound.bind([("N", 3), ("AT", 4)]).unwrap() } else { unbound.clone() };
        let ([sent, received], send) =
            (plan.parts(me).unwrap(), Vec::from_iter((1..6).map(|index| 10 * me + index)));
        let mut recv = [0; 7];
        comm.all_to_allv_with(&plan, &send, &sent, &mut recv, &received).unwrap();
        assert_eq!(recv, [[0; 7], [1, 2, 3, 21, 22, 23, 24], [0; 7], [11, 12, 0, 0, 3, 4, 5]][me]);
        assert_refused(
            comm.all_to_allv_with(&unbound, &send, &sent, &mut recv, &received),
            ErrorKind::Invalid,
            &["rank 0", "${N}"],
        );
        let other = if me == 2 { Parts::sparse([(1, 1..5)]) } else { sent };
        assert_refused(
            comm.all_to_allv_with(&plan, &send, other, &mut recv, &received),
            ErrorKind::Invalid,
            &["rank 2", "states 0..4"],
        );
    });
}

#[test]
fn rows_with_gaps_go_through_relays() {
    on_ranks(4, |comm| {
        let (me, parts) = (comm.rank(), Parts::displaced(&[2; 4], &[7, 4, 2, 0]).of_rows());
        let send =
            Buffer::new(comm, Place::Device, &Vec::from_iter((0..9 * 5).map(|index| stamp(me, 0, index))));
        let (mut recv, mut expected) = (Buffer::new(comm, Place::Device, &[0; 9 * 4]), [0; 9 * 4]);
        let views = (send.view().matrix(9, 5).block(.., 1..4), recv.view_mut().matrix(9, 4).block(.., ..3));
        comm.all_to_allv_with(&Plan::builtin(Algorithm::Bruck), views.0, &parts, views.1, &parts).unwrap();
        for (from, cell) in (0..4).flat_map(|from| (0..6).map(move |cell| (from, cell))) {
            let (row, col) = (cell / 3, cell % 3);
            expected[(parts.range(from).start + row) * 4 + col] =
                stamp(from, 0, (parts.range(me).start + row) * 5 + col + 1);
        }
        assert_eq!(recv.to_vec(), expected);
    });
}

#[test]
fn a_call_that_does_not_suit_its_plan_moves_nothing() {
    on_ranks_with(
        3,
        |options| options.device_memory(1 << 20),
        |comm| {
            let (ring, is_odd) = (ring_all_reduce(3).build().unwrap(), comm.rank() == 1);
            let mut ranged: serde_json::Value =
                serde_json::from_str(&ring_all_reduce(3).to_json().unwrap()).unwrap();
            (ranged["min_message_size"], ranged["max_message_size"]) = (json!(16), json!(32));
            let (ranged, bruck, before) =
                (load(&ranged).unwrap(), Plan::builtin(Algorithm::Bruck), comm.counters());
            let refused = |outcome: rankweave::Result<()>, kind, words: &[&str]| {
                assert!(outcome.as_ref().is_err_and(rankweave::Error::is_agreed), "{outcome:?}");
                assert_refused(outcome, kind, words);
            };
            for (plan, len, room, words) in [
                (&ring_all_reduce(4).build().unwrap(), 4, 4, "is for 4 ranks, not for 3"),
                (&ranged, 3, 3, "below its min_message_size of 16"),
                (&ranged, 9, 9, "above its max_message_size of 32"),
                (&ring, 6, if is_odd { 5 } else { 6 }, "rank 1: the receive buffer is too small"),
                (&ring, if is_odd { 5 } else { 6 }, 6, "the ranks disagree"),
                (if is_odd { &ranged } else { &ring }, 6, 6, "the ranks disagree"),
                (&bruck, 4, 4, "3 equal shares"),
            ] {
                refused(
                    comm.run_plan(plan, &vec![1u32; len], &mut vec![0; room]),
                    ErrorKind::Invalid,
                    &[words],
                );
            }
            let small = load(
                &json!({"name": "", "collective": "alltoallv", "algorithm": "bruck", "max_message_size": 11}),
            )
            .unwrap();
            for (plan, expected, words) in [
                (&ring, 1, "needs an alltoall plan"),
                (&bruck.for_ranks(2).unwrap(), 1, "is for 2 ranks"),
                (&small, 1, "above its max_message_size"),
                (&bruck, if is_odd { 0 } else { 1 }, "rank 0 sends 1 element"),
                (
                    &Plan::builtin(if is_odd { Algorithm::Pairwise } else { Algorithm::Bruck }),
                    1,
                    "the ranks disagree",
                ),
            ] {
                refused(
                    comm.all_to_allv_with(plan, &[1u32; 3], &[1; 3], &mut [0; 3], &[expected, 1, 1]),
                    ErrorKind::Invalid,
                    &[words],
                );
            }
            let (send, mut recv) = ([1u32; 3], [0; 3]);
            let outcome = if is_odd {
                comm.all_to_allv(&send, &[1; 3], &mut recv, &[1; 3])
            } else {
                comm.all_to_allv_with(&bruck, &send, &[1; 3], &mut recv, &[1; 3])
            };
            refused(outcome, ErrorKind::Invalid, &["the ranks disagree"]);
            let [send, mut recv] = [(); 2].map(|()| Buffer::new(comm, Place::Device, &[0u8; 480 << 10]));
            refused(comm.run_plan(&ring, send.view(), recv.view_mut()), ErrorKind::OutOfMemory, &["memory"]);
            assert_eq!((comm.counters() - before).bytes_sent, 0);
            assert_runs(comm, &ranged, 5, 0, DEVICE, WORDS);
        },
    );
}

#[test]
fn without_a_plan_the_algorithm_follows_sizes_and_nodes() {
    on_bare_ranks(13, || {
        let options = setups()[0].clone().backend(Backend::Cpu).transport(Transport::Auto).cut_at(40_000);
        let runtime = rankweave::Runtime::start(&options).unwrap();
        for (nodes, picks) in [
            (1, ["direct"; 4]),
            (3, ["two-level", "two-level", "direct", "pairwise"]),
            (13, ["bruck", "direct", "direct", "pairwise"]),
        ] {
            let comm = runtime.world(&options.clone().pretend_nodes(nodes)).unwrap();
            let dense = |most: usize| {
                Vec::from_iter((0..13).map(|from| {
                    Vec::from_iter(
                        (0..13).map(|to| if (from, to) == (4, 9) { most } else { 1 + (from + to) % 3 }),
                    )
                }))
            };
            let cases = [4, 2000, 10_000, 20_000]
                .map(dense)
                .into_iter()
                .zip(picks)
                .chain([(count_patterns(13, 20)[1].clone(), "direct")]);
            for (counts, name) in cases {
                let [(mut send, sent), (expected, received)] = sides(&comm, &counts);
                let mut recv = vec![0; expected.len()];
                comm.all_to_allv(&send, &sent, &mut recv, &received).unwrap();
                assert!(
                    recv == expected
                        && comm.all_to_allv_discover(&send, &sent).unwrap().data.to_vec().unwrap()
                            == expected
                );
                let mut exchange = comm.prepare(&mut send, sent, vec![0; expected.len()], received).unwrap();
                exchange.run().unwrap();
                assert_eq!(
                    (exchange.plan().name(), exchange.recv().into_slice().unwrap()),
                    (name, &expected[..]),
                    "{nodes} nodes"
                );
            }
        }
    });
}
