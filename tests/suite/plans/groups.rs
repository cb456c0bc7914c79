//! Planned calls as operations of groups.

use rankweave::{Algorithm, Custom, DeviceBuffer, ErrorKind, Group, Parts, Plan, PlanBuilder, Status};

use super::forms::ring_all_reduce;
use super::{WORDS, assert_exchanges, by_definition, count_patterns, sides};
use crate::data::{Buffer, Place, assert_refused};
use crate::ranks::on_ranks;

#[test]
fn different_plans_on_different_communicators_run_together() {
    on_ranks(4, |comm| {
        let half = comm.split(comm.rank() % 2, 0).unwrap();
        let (pairwise, ring) = (
            PlanBuilder::from_algorithm(Algorithm::Pairwise, 4).unwrap().build().unwrap(),
            ring_all_reduce(4).build().unwrap(),
        );
        let bruck = Plan::builtin(Algorithm::Bruck);
        let mut calls =
            [(comm, &bruck, 0), (comm, &pairwise, 3), (&half, &bruck, 3)].map(|(comm, plan, pattern)| {
                (comm, plan, sides(comm, &count_patterns(comm.size(), 30_000)[pattern]))
            });
        // Only the order within a communicator has to be the same on all ranks.
        calls.rotate_right(comm.rank() / 2);
        let buffer = |values: &[u16]| DeviceBuffer::from_slice(comm.device(), values).unwrap();

        let mut group = Group::new();
        let pending = calls.each_ref().map(|(comm, plan, [(send, sent), (expected, received)])| {
            group.all_to_allv_with(comm, plan, buffer(send), sent, buffer(&vec![0; expected.len()]), received)
        });
        let [input, sum] = by_definition(comm, &ring, 5000, 0, 0, WORDS);
        let mut apart = group.run_plan(comm, &ring, input.clone(), vec![0; 5000]);
        let mut in_place = group.run_plan_in_place(comm, &ring, input);
        let flight = group.launch();
        comm.barrier().unwrap();
        flight.wait().unwrap();
        for (mut pending, (.., [_, (expected, _)])) in pending.into_iter().zip(&calls) {
            assert!(pending.wait().unwrap().1.to_vec().unwrap() == *expected);
        }
        assert!(apart.wait().unwrap().1 == sum && in_place.wait().unwrap() == sum);

        let mut results = calls.each_ref().map(|(.., [_, (expected, _)])| vec![0; expected.len()]);
        Group::batch(calls.iter().zip(&mut results).map(
            |((comm, plan, [(send, sent), (_, received)]), recv)| {
                (*comm, *plan, (send, sent), (recv, received))
            },
        ))
        .unwrap();
        assert!(results.iter().eq(calls.iter().map(|(.., [_, (expected, _)])| expected)));

        let mut exchanges = calls.each_ref().map(|_| None);
        for index in (0..3).map(|index| (index + comm.rank() / 2) % 3) {
            let (comm, plan, [(send, sent), (expected, received)]) = &calls[index];
            exchanges[index] = Some(
                comm.prepare_with(plan, buffer(send), sent, buffer(&vec![0; expected.len()]), received)
                    .unwrap(),
            );
        }
        for _ in 0..3 {
            let mut group = Group::new();
            exchanges.iter_mut().flatten().for_each(|exchange| drop(group.exchange(exchange)));
            group.run().unwrap();
        }
        for (exchange, (.., [_, (expected, _)])) in exchanges.iter().flatten().zip(&calls) {
            let mut found = vec![0; expected.len()];
            comm.device().stream().unwrap().scope(|queue| queue.copy(exchange.recv(), &mut found)).unwrap();
            assert!(found == *expected);
        }
    });
}

#[test]
fn a_bound_scope_sends_by_its_plan_and_shows_it_to_custom_operations() {
    on_ranks(4, |comm| {
        let (plan, parts) = (Plan::builtin(Algorithm::Bruck).for_ranks(4).unwrap(), Parts::counts(&[100; 4]));
        let [(send, _), (expected, _)] = sides(comm, &vec![vec![100; 4]; 4]);
        let (mut recv, mut both, before) =
            (vec![0; 400], Buffer::new(comm, Place::Device, &send), comm.counters());
        let phases = || {
            Custom::with_plan(
                |plan| plan.inspect(comm.rank(), 400).map(|summary| summary.phases),
                |_| Ok(true),
            )
        };
        let (mut read, mut found, mut routed) = Group::scope_with(&plan, |group| {
            assert_eq!(group.plan().map(Plan::name), Some("bruck"));
            group.all_to_allv(comm, &send, &parts, &mut recv, &parts);
            group.all_to_allv_in_place(comm, both.view_mut(), &parts, &parts);
            let rows = rankweave::View::from(&send).matrix(4, 100);
            Ok((
                group.custom(comm, phases()),
                group.all_to_allv_discover(comm, &send, &parts),
                group.route_rows(comm, rows, [0, 1, 2, 3]),
            ))
        })
        .unwrap();
        assert_eq!(read.wait().unwrap(), 2);
        assert_eq!(
            [
                recv,
                both.to_vec(),
                found.wait().unwrap().data.to_vec().unwrap(),
                routed.wait().unwrap().rows.to_vec().unwrap()
            ],
            [(); 4].map(|()| expected.clone())
        );
        // In each call a rank sends three parts of its own, and passes one on.
        assert_eq!((comm.counters() - before).bytes_sent, 4 * 4 * 200);
        assert_refused(
            Group::scope(|group| Ok(group.custom(comm, phases()))),
            ErrorKind::Invalid,
            &["not bound"],
        );
    });
}

#[test]
fn a_planned_call_is_cancelled_on_all_ranks() {
    on_ranks(4, |comm| {
        let (plan, gate) = (Plan::builtin(Algorithm::Bruck), comm.split(0, 0).unwrap());
        let mut group = Group::new();
        let mut pending = group.all_to_allv_with(comm, &plan, vec![1u8; 4], &[1; 4], vec![0; 4], &[1; 4]);
        // Rank 3 starts only after rank 0 has cancelled.
        if comm.rank() == 3 {
            gate.barrier().unwrap();
        }
        let flight = group.launch();
        if comm.rank() == 0 {
            assert_eq!((flight.test(), flight.cancel()), (Status::InProgress, Status::Cancelled));
        }
        if comm.rank() != 3 {
            gate.barrier().unwrap();
        }
        assert_refused(flight.wait(), ErrorKind::Cancelled, &[]);
        assert_eq!(pending.reclaim().unwrap().1, [0; 4]);
        assert_exchanges(comm, &plan, &count_patterns(4, 100)[3], [Place::Device; 2]);
    });
}
