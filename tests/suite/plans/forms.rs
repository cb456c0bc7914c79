//! The builder, the built-in algorithms and the short form, seen through inspection.

use rankweave::{Algorithm, Chunks, Collective, ErrorKind, Parts, Plan, PlanBuilder};
use serde_json::{Value, json};

use super::{ALGORITHMS, count_patterns, load};
use crate::data::assert_refused;

#[test]
fn each_algorithm_passes_the_check_and_agrees_with_its_written_form() {
    for (algorithm, ranks) in
        ALGORITHMS.into_iter().flat_map(|algorithm| (1..=13).chain([32]).map(move |ranks| (algorithm, ranks)))
    {
        let written = PlanBuilder::from_algorithm(algorithm, ranks).unwrap().build().unwrap();
        let phases = match algorithm {
            Algorithm::Pairwise => ranks - 1,
            Algorithm::Bruck => (0..).find(|phases| 1 << phases >= ranks).unwrap(),
            Algorithm::TwoLevel(Some(_)) if ranks > 3 => 2,
            _ => usize::from(ranks > 1),
        };
        let [.., counts] = count_patterns(ranks, 100);
        for rank in [0, ranks / 2, ranks - 1] {
            let [theirs, ours] =
                [&written, &Plan::builtin(algorithm)].map(|plan| plan.inspect_counts(rank, &counts).unwrap());
            assert_eq!(
                (theirs.phases, ours.phases, &theirs.pairs),
                (phases, phases, &ours.pairs),
                "{algorithm:?} on {ranks}"
            );
        }
    }
}

#[test]
fn an_algorithm_for_thousands_of_ranks_is_built_for_one() {
    // All ranks' parts together would be 16 to 100 million transfers.
    for (algorithm, phases) in [("direct", 1), ("pairwise", 4095), ("Bruck", 12)] {
        let summary =
            Plan::builtin(algorithm.parse().unwrap()).for_ranks(4096).unwrap().inspect(77, 4096).unwrap();
        assert_eq!((summary.phases, summary.pairs.len()), (phases, 2 * 4096 - 1));
    }
    let short = json!({"name": "", "collective": "alltoallv", "algorithm": "two-level", "ranks": 4096, "ranks_per_node": 8});
    assert_eq!(load(&short).unwrap().inspect(4095, 4096).unwrap().phases, 2);
    assert_refused(PlanBuilder::from_algorithm(Algorithm::Direct, 4096), ErrorKind::Invalid, &["too large"]);
}

#[test]
fn inspection_gives_sizes_offsets_and_scratch() {
    let counts = [vec![1, 20, 0, 300], vec![4, 5, 6, 7], vec![0; 4], vec![9, 0, 0, 0]];
    let summary = Plan::builtin(Algorithm::Bruck).inspect_counts(1, &counts).unwrap();
    let pairs = summary.pairs.iter().map(|pair| {
        [pair.source, pair.destination, pair.send_size, pair.send_offset, pair.recv_size, pair.recv_offset]
    });
    assert_eq!(
        Vec::from_iter(pairs),
        [
            [0, 1, 20, 1, 20, 0],
            [1, 0, 4, 0, 4, 1],
            [1, 1, 5, 4, 5, 20],
            [1, 2, 6, 9, 6, 0],
            [1, 3, 7, 15, 7, 300]
        ]
    );
    assert_eq!(
        (summary.total_send, summary.total_recv, summary.chunks, summary.largest_chunk),
        (22, 25, 4, 7)
    );
    // It gets 320 from rank 0, and passes on 300 of them with 7 of its own.
    assert!(
        summary.is_variable && summary.phases == 2 && (627..700).contains(&summary.scratch),
        "{summary:?}"
    );
    assert_eq!(Plan::builtin(Algorithm::Pairwise).inspect_counts(1, &counts).unwrap().scratch, 0);
}

pub fn halo() -> Value {
    json!({"name": "halo", "collective": "alltoallv", "algorithm": "bruck", "ranks": 4, "pairs": [
        {"source": 0, "destination": 3, "size": "${N}", "send_offset": 2, "recv_offset": "${AT}"},
        {"source": 0, "destination": 1, "size": 3, "send_offset": 0},
        {"source": 1, "destination": 3, "size": 2, "recv_offset": 0},
        {"source": 2, "destination": 1, "size": 4},
    ]})
}

#[test]
fn placeholders_are_bound_by_name() {
    let plan = load(&halo()).unwrap();
    assert_eq!(plan.unbound(), ["AT", "N"]);
    assert_eq!(plan.parts(1).unwrap(), [Parts::sparse([(3, 0..2)]), Parts::sparse([(0, 0..3), (2, 3..7)])]);
    assert_refused(plan.bind([("N", 5)]).unwrap().parts(3), ErrorKind::Invalid, &["${AT}", "not bound"]);
    assert_refused(plan.bind([("M", 5)]), ErrorKind::Invalid, &["no placeholder ${M}"]);
    assert_refused(plan.bind([("N", 5), ("AT", 1)]).unwrap().parts(3), ErrorKind::Invalid, &["overlaps"]);
    assert_refused(
        plan.bind([("N", usize::MAX), ("AT", 9)]).unwrap().parts(0),
        ErrorKind::Invalid,
        &["2^48"],
    );
    let summary = plan.bind([("N", 5), ("AT", 10)]).unwrap().inspect(3, 0).unwrap();
    assert_eq!((summary.total_recv, summary.pairs[0].send_offset, summary.pairs[0].recv_offset), (15, 2, 10));

    for (pointer, value, words) in [
        ("/pairs/3/destination", json!(4), "pair 3: rank 4 does not exist"),
        ("/pairs/3/source", json!(0), "two pairs from rank 0 to rank 1"),
        ("/pairs/0/size", json!("N"), "pair 0: `size`"),
        ("/pairs/2", json!({"source": 3, "destination": 1, "size": 1, "recv_offset": 6}), "overlaps"),
        (
            "/pairs/2",
            json!({"source": 3, "destination": 1, "size": 1, "offset": 6}),
            "unknown field `offset`",
        ),
        ("/algorithm", json!("ring"), "unknown algorithm"),
        ("/collective", json!("allreduce"), "alltoallv"),
        ("/ranks", Value::Null, "`ranks`"),
    ] {
        let mut plan = halo();
        *plan.pointer_mut(pointer).unwrap() = value;
        assert_refused(load(&plan), ErrorKind::Invalid, &[words]);
    }
}

/// A reducescatter and then an allgather, each around the ring.
pub fn ring_all_reduce(ranks: usize) -> PlanBuilder {
    let mut builder = PlanBuilder::new("ring", Collective::AllReduce, ranks, [ranks; 2]);
    for step in 0..2 * ranks - 1 {
        for rank in 0..ranks {
            let (chunk, next) = ((rank + 2 * ranks - step) % ranks, (rank + 1) % ranks);
            let at = || chunk..chunk + 1;
            if (1..ranks).contains(&step) {
                builder.sum(
                    [Chunks::scratch(rank, at()), Chunks::input(rank, at())],
                    Chunks::output(rank, at()),
                );
            }
            let from = if step == 0 { Chunks::input(rank, at()) } else { Chunks::output(rank, at()) };
            if step < 2 * ranks - 2 {
                builder.copy(
                    from,
                    if step + 1 < ranks { Chunks::scratch(next, at()) } else { Chunks::output(next, at()) },
                );
            }
        }
        builder.next_phase();
    }
    builder
}

#[test]
fn the_builder_makes_a_ring_and_is_checked() {
    let summary = ring_all_reduce(16).build().unwrap().inspect(5, 16 * 1024).unwrap();
    // Scratch is reused from phase to phase.
    assert!(
        summary.phases == 30 && !summary.is_variable && summary.scratch <= 3 * 1024,
        "{}",
        summary.scratch
    );
    assert_eq!(
        ring_all_reduce(4).to_json().unwrap(),
        include_str!("../../../configs/plans/ring_allreduce_4.json")
    );
    let mut twice = ring_all_reduce(3);
    twice.sum([Chunks::output(1, 0..1), Chunks::input(1, 0..1)], Chunks::output(1, 0..1));
    assert_refused(twice.build(), ErrorKind::Invalid, &["rank 1", "does not compute its allreduce"]);
    twice.copy(Chunks::input(0, 0..1), Chunks::output(3, 0..1));
    assert_refused(twice.build(), ErrorKind::Invalid, &["rank 3 does not exist"]);
}
