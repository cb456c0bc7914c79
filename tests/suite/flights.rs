//! The life of a group: its ends, its outcomes, nesting and threads.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rankweave::{
    Comm, Custom, DeviceBuffer, Error, ErrorKind, Group, Pending, Reduction, Route, Status, thread_group,
};

use crate::data::{Buffer, PLACES, assert_refused};
use crate::ranks::{on_ranks, on_ranks_with};

const MOMENT: Duration = Duration::from_millis(30);

fn neighbours(comm: &Comm) -> [usize; 2] {
    [comm.size() - 1, 1].map(|step| (comm.rank() + step) % comm.size())
}

/// Records a pass of `value` plus the rank round the ring.
fn pass(group: &mut Group<'_>, comm: &Comm, tag: u32, value: usize) -> Pending<Vec<usize>> {
    let [left, right] = neighbours(comm);
    group.send(comm, right, tag, vec![value + comm.rank(); 2000]);
    group.recv(comm, left, tag, vec![0; 2000])
}

#[track_caller]
fn assert_passed(mut passed: Pending<Vec<usize>>, comm: &Comm, value: usize) {
    assert!(passed.wait().unwrap() == [value + neighbours(comm)[0]; 2000]);
}

#[track_caller]
fn assert_works(comm: &Comm) {
    assert_passed(Group::scope(|group| Ok(pass(group, comm, 0, 70))).unwrap(), comm, 70);
    let mut count = [1];
    comm.all_reduce(&mut count, Reduction::Sum).unwrap();
    assert_eq!(count, [comm.size() as i32]);
}

#[test]
fn a_result_cannot_be_had_before_its_group_starts() {
    on_ranks(2, |comm| {
        let mut group = Group::new();
        let mut passed = pass(&mut group, comm, 0, 10);
        assert_eq!((passed.test(), passed.reclaim()), (Status::InvalidUse, None));
        assert_refused(passed.wait(), ErrorKind::Invalid, &["has not started"]);
        let flight = group.launch();
        assert_passed(passed, comm, 10);
        assert_eq!((flight.wait(), flight.test()), (Ok(()), Status::Success));
    });
}

#[test]
fn a_scope_ends_on_an_early_return_and_on_a_panic() {
    on_ranks(2, |comm| {
        for panics in [false, true] {
            let mut passed = None;
            let scope = || {
                Group::scope::<()>(|group| {
                    passed = Some(pass(group, comm, 0, 20));
                    thread_group::start();
                    if panics {
                        std::panic::resume_unwind(Box::new(()))
                    } else {
                        Err(Error::new(ErrorKind::Io, "no disk"))
                    }
                })
            };
            assert!(!matches!(catch_unwind(AssertUnwindSafe(scope)), Ok(Ok(()))));
            let mut passed = passed.unwrap();
            assert_eq!(
                (passed.test(), passed.reclaim(), thread_group::depth()),
                (Status::Cancelled, Some(vec![0; 2000]), 0)
            );
            assert_works(comm);
        }
        let (mut data, mut group) = ([0u8; 4], Group::new());
        let received = group.recv(comm, neighbours(comm)[0], 5, &mut data);
        assert!(
            catch_unwind(AssertUnwindSafe(|| group.overlap(|_| std::panic::resume_unwind(Box::new(())))))
                .is_err()
        );
        assert_eq!(received.test(), Status::Cancelled);
        assert_works(comm);
    });
}

#[test]
fn an_inner_group_runs_first_and_a_joined_one_with_its_caller() {
    on_ranks(3, |comm| {
        let routine = |open: fn(), tag, value| {
            open();
            let passed = thread_group::record(|group| pass(group, comm, tag, value)).unwrap();
            thread_group::end().unwrap();
            passed
        };
        assert_eq!(routine(thread_group::join, 0, 0).test(), Status::Success);

        thread_group::start();
        let (joined, nested) = (routine(thread_group::join, 0, 10), routine(thread_group::start, 0, 20));
        assert_eq!([joined.test(), nested.test()], [Status::InvalidUse, Status::Success]);
        thread_group::launch().unwrap().wait().unwrap();
        assert_passed(joined, comm, 10);
        assert_passed(nested, comm, 20);

        // Rank 0 joins its scope and the others record directly, and yet the order holds.
        let passes = Group::scope(|group| {
            let first = pass(group, comm, 0, 30);
            let second =
                if comm.rank() == 0 { routine(thread_group::join, 0, 40) } else { pass(group, comm, 0, 40) };
            let inner = Group::scope(|inner| Ok(pass(inner, comm, 0, 60)))?;
            assert_eq!([first.test(), inner.test()], [Status::InvalidUse, Status::Success]);
            assert_refused(thread_group::end(), ErrorKind::Invalid, &["scope"]);
            Ok([first, second, pass(group, comm, 0, 50), inner])
        });
        passes
            .unwrap()
            .into_iter()
            .zip([30, 40, 50, 60])
            .for_each(|(passed, value)| assert_passed(passed, comm, value));

        assert_refused(thread_group::end(), ErrorKind::Invalid, &["not started"]);
        assert_refused(thread_group::record(|_| ()), ErrorKind::Invalid, &["not started"]);
        assert_refused(
            Group::scope(|_| {
                thread_group::join();
                Ok(())
            }),
            ErrorKind::Invalid,
            &["has not ended"],
        );
        thread_group::start();
        let dropped = thread_group::record(|group| pass(group, comm, 0, 0)).unwrap();
        thread_group::discard().unwrap();
        assert_eq!(dropped.test(), Status::Cancelled);
    });
}

#[test]
fn threads_run_groups_at_the_same_time() {
    on_ranks(2, |comm| {
        let own: Vec<_> = (0..3).map(|_| comm.split(0, 0).unwrap()).collect();
        thread_group::start();
        std::thread::scope(|scope| {
            for (thread, own) in own.iter().enumerate() {
                scope.spawn(move || {
                    assert_eq!(thread_group::depth(), 0);
                    for round in 0..40 {
                        thread_group::start();
                        let record = |group: &mut Group<'_>| {
                            (
                                pass(group, comm, thread as u32, round),
                                group.all_reduce(own, vec![round as u64], Reduction::Sum),
                            )
                        };
                        let (passed, mut sum) = thread_group::record(record).unwrap();
                        thread_group::end().unwrap();
                        assert_passed(passed, comm, round);
                        assert_eq!(sum.wait().unwrap(), [2 * round as u64]);
                    }
                });
            }
        });
        thread_group::end().unwrap();
    });
}

#[test]
fn a_cancelled_transfer_leaves_no_trace() {
    on_ranks(2, |comm| {
        for (place, len) in PLACES.into_iter().flat_map(|place| [(place, 4), (place, 100_000)]) {
            let (stale, mut unused) =
                (Buffer::new(comm, place, &vec![1usize; len]), Buffer::new(comm, place, &vec![2usize; len]));
            let mut group = Group::new();
            let lonely = if comm.rank() == 0 {
                group.send(comm, 1, 0, stale.view())
            } else {
                group.recv(comm, 0, 1, unused.view_mut())
            };
            let passed = pass(&mut group, comm, 2, 5);
            let outcome = group.overlap(|flight| {
                assert_passed(passed, comm, 5);
                comm.barrier().unwrap();
                assert_eq!(
                    [flight.test(), lonely.test(), flight.wait_timeout(MOMENT)],
                    [Status::InProgress; 3]
                );
                assert_eq!([flight.cancel(), lonely.test()], [Status::Cancelled; 2]);
            });
            assert_refused(outcome, ErrorKind::Cancelled, &[]);
            comm.barrier().unwrap();
            assert_works(comm);
            assert!(unused.to_vec() == vec![2; len]);
        }
    });
}

#[test]
fn a_collective_that_one_rank_cancels_is_cancelled_on_all() {
    on_ranks(3, |comm| {
        let side = comm.split(0, 0).unwrap();
        let launch = || {
            let mut group = Group::new();
            (group.all_reduce(comm, vec![1.0], Reduction::Sum), group.launch())
        };
        let early = (comm.rank() == 1).then(launch);
        early.iter().for_each(|(_, flight)| assert_eq!(flight.cancel(), Status::Cancelled));
        side.barrier().unwrap();
        let (mut sum, flight) = early.unwrap_or_else(launch);
        assert_refused(flight.wait(), ErrorKind::Cancelled, &[]);
        assert_eq!(sum.reclaim(), Some(vec![1.0]));
        assert_works(comm);
    });
}

#[test]
fn a_collective_that_one_rank_never_starts_is_cancelled_on_all() {
    on_ranks(3, |comm| {
        let outcome = Group::scope(|group| {
            group.all_reduce(comm, vec![100], Reduction::Sum);
            if comm.rank() == 1 { Err(Error::new(ErrorKind::Cancelled, "second thoughts")) } else { Ok(()) }
        });
        assert_refused(outcome, ErrorKind::Cancelled, &[]);
        assert_works(comm);
    });
}

#[test]
fn a_cancelled_collective_waits_for_a_late_rank_without_a_timeout() {
    on_ranks_with(
        2,
        |options| options.timeout(Duration::from_secs(1)),
        |comm| {
            let (side, mut group) = (comm.split(0, 0).unwrap(), Group::new());
            group.barrier(comm);
            let late = if comm.rank() == 0 {
                drop(group.launch());
                None
            } else {
                Some(group)
            };
            for _ in 0..40 {
                std::thread::sleep(MOMENT);
                side.barrier().unwrap();
            }
            late.into_iter().for_each(|group| assert_refused(group.run(), ErrorKind::Cancelled, &[]));
            assert_works(comm);
        },
    );
}

#[test]
fn a_send_that_is_cancelled_while_its_receiver_computes_does_not_arrive() {
    on_ranks(2, |comm| {
        for len in [1, 2000] {
            let mut group = Group::new();
            let received = (comm.rank() == 1).then(|| group.recv(comm, 0, 0, vec![0u64; len]));
            let _flight = group.launch();
            comm.barrier().unwrap();
            // Rank 1 is away for the whole of rank 0's first attempt.
            std::thread::sleep(MOMENT * [10, 30][comm.rank()]);
            if let Some(mut received) = received {
                assert!(received.wait().unwrap() == vec![2; len]);
                continue;
            }
            let [first, second] = [1u64, 2].map(|value| {
                let mut group = Group::new();
                group.send(comm, 1, 0, vec![value; len]);
                group
            });
            assert_eq!(first.launch().cancel(), Status::Cancelled);
            second.run().unwrap();
        }
    });
}

#[test]
fn a_custom_operation_may_drop_its_own_flight_and_panic_when_dropped() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    on_ranks(1, |comm| {
        let (slot, mut group) = (std::rc::Rc::new(Cell::new(None)), Group::new());
        let (own, mut received) = (slot.clone(), group.recv(comm, 0, 9, vec![0u8]));
        group.custom(comm, Custom::new(|| Ok(Bomb), move |_| Ok(own.take().is_some())));
        slot.set(Some(group.launch()));
        assert_refused(received.wait(), ErrorKind::Cancelled, &["the transfer was cancelled"]);
        assert_works(comm);
    });
}

#[test]
fn a_refused_operation_does_not_stop_the_others() {
    on_ranks(2, |comm| {
        let mut group = Group::new();
        let (astray, passed) = (group.send(comm, 2, 0, &[0u8]), pass(&mut group, comm, 0, 1));
        let rootless = group.broadcast(comm, 2 * comm.rank(), vec![0u8]);
        assert_refused(group.run(), ErrorKind::Invalid, &["peer 2 does not exist"]);
        assert_eq!([astray.test(), rootless.test()], [Status::InvalidUse; 2]);
        assert_passed(passed, comm, 1);
        assert_works(comm);
    });
}

#[test]
fn every_wait_advances_a_flight_even_a_forgotten_one() {
    on_ranks(2, |comm| {
        let mut group = Group::new();
        let mut sum = group.all_reduce(
            comm,
            DeviceBuffer::from_slice(comm.device(), &[3u32; 50_000]).unwrap(),
            Reduction::Sum,
        );
        std::mem::forget(group.launch());
        // Rank 1 waits for a message that rank 0 sends only after the reduction.
        let early = (comm.rank() == 0).then(|| sum.wait().unwrap());
        assert_passed(Group::scope(|group| Ok(pass(group, comm, 0, 0))).unwrap(), comm, 0);
        assert!(early.unwrap_or_else(|| sum.wait().unwrap()).to_vec().unwrap() == [6; 50_000]);
    });
}

#[test]
fn custom_operations_have_every_outcome() {
    on_ranks_with(
        1,
        |options| options.timeout(10 * MOMENT),
        |comm| {
            let (cancels, mut group) = (Cell::new(0), Group::new());
            let counting = |limit| {
                Custom::new(
                    || Ok(0),
                    move |looks| {
                        *looks += 1;
                        Ok(*looks == limit)
                    },
                )
            };
            let endless = || counting(-1).on_cancel(|_| cancels.set(cancels.get() + 1));
            let (mut stubborn, cancelled) = (group.custom(comm, counting(50)), group.custom(comm, endless()));
            assert!(group.overlap(|flight| assert_eq!(flight.cancel(), Status::Cancelled)).is_err());
            assert_eq!((stubborn.wait(), cancelled.test(), cancels.get()), (Ok(50), Status::Cancelled, 1));

            let mut group = Group::new();
            let mut late = group.custom(comm, endless());
            let failing = group
                .custom(comm, Custom::<()>::new(|| Err(Error::new(ErrorKind::Io, "no disk")), |_| Ok(true)));
            let panicking =
                group.custom(comm, Custom::new(|| Ok(()), |_| std::panic::resume_unwind(Box::new(()))));
            let waiting = group.custom(comm, Custom::new(move || late.wait(), |_| Ok(true)));
            let timed_out = group.custom(comm, endless());
            assert_refused(group.run(), ErrorKind::Io, &["no disk"]);
            let statuses = [failing.test(), panicking.test(), waiting.test(), timed_out.test()];
            assert_eq!(
                (statuses, cancels.get()),
                ([Status::Failed, Status::Failed, Status::InvalidUse, Status::Timeout], 3)
            );
        },
    );
}

#[test]
fn many_small_transfers_are_fused() {
    on_ranks(2, |comm| {
        let (peer, values): (_, Vec<_>) = (1 - comm.rank(), (0..200 * 100u32).collect());
        let send = DeviceBuffer::from_slice(comm.device(), &values).unwrap();
        // With a stride of 100 they touch and are merged; with 50 more, they are packed.
        for len in [100, 50] {
            let mut recv = DeviceBuffer::<u32>::zeros(comm.device(), values.len()).unwrap();
            let (mut rest, mut group) = (recv.view_mut(), Group::new());
            for index in 0..200 {
                let target;
                (target, rest) = rest.split_at(100);
                group.send(comm, peer, 0, send.view().slice(100 * index..100 * index + len));
                group.recv(comm, peer, 0, target.slice(..len));
            }
            let before = comm.counters();
            group.run().unwrap();
            let done = comm.counters() - before;
            assert_eq!((done.operations, done.bytes_sent), (400, 800 * len as u64));
            assert_eq!(done.messages, u64::from(comm.route(peer) != Some(Route::Ipc)), "{done:?}");
            assert!(
                done.launches <= 3 && done.synchronisations <= 2 && done.control_messages < 30,
                "{done:?}"
            );
            assert!(
                recv.to_vec()
                    .unwrap()
                    .iter()
                    .zip(&values)
                    .all(|(&found, &sent)| found == if (sent as usize) % 100 < len { sent } else { 0 })
            );
            comm.barrier().unwrap();
        }
    });
}

#[test]
fn the_helper_runs_a_batch_of_transfers() {
    on_ranks(3, |comm| {
        let (own, mut all) = ([comm.rank()], [[9]; 3]);
        comm.send_recv(
            (0..3).map(|peer| (peer, 0, &own)),
            all.iter_mut().enumerate().map(|(peer, slot)| (peer, 0, slot)),
        )
        .unwrap();
        assert_eq!(all, [[0], [1], [2]]);
    });
}
