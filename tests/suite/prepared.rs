//! Groups that are prepared once, and run many times. `tests/embed/random_groups.c` checks random ones against a model.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use rankweave::{
    Comm, Custom, DeviceBuffer, ErrorKind, Group, HostBuffer, Parts, PreparedGroup, Reduction, Registration,
    Status, Transport, View, ViewMut,
};

use crate::data::{Buffer, PLACES, Place, assert_refused, stamp};
use crate::ranks::{on_ranks, on_ranks_with};

/// In a slot, by cross-memory attach or a mapping, and in several MPI messages.
const LENS: [usize; 3] = [5, 3000, 300_000];

fn values(from: usize, run: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| stamp(from, run, index)).collect()
}

fn write(comm: &Comm, to: ViewMut<'_, u64>, values: &[u64]) {
    comm.device().stream().unwrap().scope(|queue| queue.copy(values, to)).unwrap();
}

fn read(comm: &Comm, from: ViewMut<'_, u64>) -> Vec<u64> {
    let mut found = vec![0; from.len()];
    comm.device().stream().unwrap().scope(|queue| queue.copy(from, &mut found)).unwrap();
    found
}

fn left(comm: &Comm) -> usize {
    (comm.rank() + comm.size() - 1) % comm.size()
}

fn right(comm: &Comm) -> usize {
    (comm.rank() + 1) % comm.size()
}

type Ring<'a> = PreparedGroup<'a, [ViewMut<'a, u64>; 2]>;

/// Each rank sends the first buffer to its right, and receives the second from its left.
fn ring<'a>(comm: &Comm, buffers: &'a mut [Buffer<u64>; 2]) -> Ring<'a> {
    let prepared = PreparedGroup::over(buffers.each_mut().map(Buffer::view_mut), |group, [send, recv]| {
        group.send(comm, right(comm), 0, View::from(send));
        group.recv(comm, left(comm), 0, recv);
        Ok(())
    });
    prepared.unwrap()
}

fn two_buffers(comm: &Comm, place: Place, len: usize) -> [Buffer<u64>; 2] {
    [(); 2].map(|()| Buffer::new(comm, place, &vec![0; len]))
}

fn check_run(comm: &Comm, ring: &mut Ring<'_>, run: usize) {
    let [send, _] = ring.buffers_mut().unwrap();
    let len = send.len();
    write(comm, send, &values(comm.rank(), run, len));
    ring.run().unwrap();
    let [_, recv] = ring.buffers_mut().unwrap();
    assert!(read(comm, recv) == values(left(comm), run, len), "run {run} of {len} elements");
}

/// As [`ring`], on buffers that the group owns, so that it can be started.
fn owning_ring(comm: &Comm, len: usize) -> PreparedGroup<'static, [DeviceBuffer<u64>; 2]> {
    let buffers =
        [(); 2].map(|()| DeviceBuffer::from_slice(comm.device(), &values(comm.rank(), 0, len)).unwrap());
    let prepared = PreparedGroup::over(buffers, |group, [send, recv]| {
        group.send(comm, right(comm), 0, View::from(send));
        group.recv(comm, left(comm), 0, recv);
        Ok(())
    });
    prepared.unwrap()
}

#[test]
fn each_run_moves_the_data_of_its_time() {
    on_ranks(3, |comm| {
        for (place, len) in PLACES.into_iter().flat_map(|place| LENS.map(|len| (place, len))) {
            let mut buffers = two_buffers(comm, place, len);
            let mut ring = ring(comm, &mut buffers);
            (0..5).for_each(|run| check_run(comm, &mut ring, run));
        }
    });
}

/// Equal lengths from 65 elements make the link two-way. After an odd run, its pieces lie with their senders.
#[test]
fn two_ranks_that_send_to_each_other_may_drop_the_group_after_any_run() {
    on_ranks(2, |comm| {
        let (me, peer) = (comm.rank(), 1 - comm.rank());
        for lens in [[64, 64], [65, 65], [1024, 1024], [65, 1024], [1024, 0]] {
            for runs in 1..=4 {
                let mut buffers =
                    [lens[me], lens[peer]].map(|len| Buffer::new(comm, Place::Own, &vec![0; len]));
                let mut pair = ring(comm, &mut buffers);
                for run in 0..runs {
                    let [send, _] = pair.buffers_mut().unwrap();
                    write(comm, send, &values(me, run, lens[me]));
                    pair.run().unwrap();
                    let [_, recv] = pair.buffers_mut().unwrap();
                    assert!(read(comm, recv) == values(peer, run, lens[peer]), "run {run} with {lens:?}");
                }
            }
        }
    });
}

#[test]
fn a_run_within_a_node_sends_no_message() {
    on_ranks_with(
        3,
        |options| options.transport(Transport::Ipc).pretend_nodes(1),
        |comm| {
            let buffers = [(); 3].map(|()| DeviceBuffer::from_slice(comm.device(), &[1_u64; 3000]).unwrap());
            let mut prepared = PreparedGroup::over(buffers, |group, [send, recv, sums]| {
                group.send(comm, right(comm), 0, View::from(send));
                group.recv(comm, left(comm), 0, recv);
                group.all_reduce(comm, sums, Reduction::Sum);
                Ok(())
            })
            .unwrap();
            prepared.run().unwrap();
            let before = comm.counters();
            (0..3).for_each(|_| prepared.run().unwrap());
            let after = comm.counters();
            assert_eq!((after.messages, after.control_messages), (before.messages, before.control_messages));
            let [_, _, sums] = prepared.buffers_mut().unwrap();
            assert!(read(comm, sums) == [81; 3000]);
        },
    );
}

#[test]
fn transfers_and_collective_calls_on_two_communicators_run_together() {
    on_ranks(4, |comm| {
        let (me, half) = (comm.rank(), comm.split(comm.rank() % 2, 0).unwrap());
        for place in PLACES {
            let mut buffers = [40, 40, 9000, 12, 12].map(|len| Buffer::new(comm, place, &vec![0_u64; len]));
            let views = buffers.each_mut().map(Buffer::view_mut);
            let mut prepared = PreparedGroup::over(views, |group, [field, halo, maxima, send, recv]| {
                group.all_reduce(&half, maxima, Reduction::Max);
                let (first, rest) = field.matrix(8, 5).split_cols(1);
                group.send_vectored(comm, right(comm), 7, [rest, first].map(View::from));
                group.recv(comm, left(comm), 7, halo);
                group.all_to_allv(
                    comm,
                    View::from(send),
                    Parts::counts(&[3; 4]),
                    recv,
                    Parts::counts(&[3; 4]),
                );
                Ok(())
            })
            .unwrap();
            for run in 0..3 {
                for view in prepared.buffers_mut().unwrap() {
                    let len = view.len();
                    write(comm, view, &values(me, run, len));
                }
                prepared.run().unwrap();
                let [_, halo, maxima, _, recv] = prepared.buffers_mut().unwrap().map(|view| read(comm, view));
                let order = (0..40).filter(|index| index % 5 > 0).chain((0..40).step_by(5));
                assert_eq!(halo, Vec::from_iter(order.map(|index| stamp(left(comm), run, index))));
                assert!((0..9000).all(|at| maxima[at] == stamp(me, run, at).max(stamp(me ^ 2, run, at))));
                assert_eq!(recv, Vec::from_iter((0..12).map(|at| stamp(at / 3, run, 3 * me + at % 3))));
            }
        }
    });
}

#[test]
fn only_the_ranks_that_it_involves_take_part() {
    on_ranks(4, |comm| {
        // A chain of 0, 1 and 2, whose ends do not know of each other.
        let me = comm.rank();
        if me < 3 {
            let buffers =
                [me + 1, 0].map(|value| DeviceBuffer::from_slice(comm.device(), &[value as u64]).unwrap());
            let mut prepared = PreparedGroup::over(buffers, |group, [send, recv]| {
                (me < 2).then(|| group.send(comm, me + 1, 0, View::from(send)));
                (me > 0).then(|| group.recv(comm, me - 1, 0, recv));
                Ok(())
            })
            .unwrap();
            (0..10).for_each(|_| prepared.run().unwrap());
            let [_, recv] = prepared.buffers_mut().unwrap();
            assert_eq!(read(comm, recv), [me as u64]);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_receive_takes_a_shorter_send_if_it_says_so() {
    on_ranks(2, |comm| {
        let peer = 1 - comm.rank();
        for (place, len) in PLACES.into_iter().flat_map(|place| [0, 5, 3000, 4000].map(|len| (place, len))) {
            for is_prepared in [false, true] {
                let send = Buffer::new(comm, place, &values(comm.rank(), 0, len));
                let (mut recv, mut group) = (Buffer::new(comm, place, &[7; 4000]), Group::new());
                group.send(comm, peer, 0, send.view());
                let mut received = group.recv_up_to(comm, peer, 0, recv.view_mut());
                if is_prepared { group.prepare().unwrap().run() } else { group.run() }.unwrap();
                assert_eq!(received.wait().unwrap(), ((), len));
                assert!(recv.to_vec() == [values(peer, 0, len), vec![7; 4000 - len]].concat());
            }
        }
        let (mut short, mut group) = ([0_u64; 2], Group::new());
        group.send(comm, peer, 0, &[1_u64; 3]);
        group.recv_up_to(comm, peer, 0, &mut short);
        assert_refused(group.run(), ErrorKind::Invalid, &["3 elements", "2 elements"]);
    });
}

#[test]
fn a_fault_on_one_rank_is_the_same_error_on_all() {
    on_ranks(4, |comm| {
        let (is_odd_one, data) = (comm.rank() == 2, [1_u64; 4]);
        let prepare = |len: usize, tag: u32, more: &dyn for<'g> Fn(&mut Group<'g>)| {
            let (mut recv, mut group) = ([0_u64; 4], Group::new());
            group.send(comm, right(comm), 0, &data);
            group.recv(comm, left(comm), tag, &mut recv[..len]);
            more(&mut group);
            let outcome = group.prepare().map(drop);
            let text = outcome.clone().err().map(|error| error.to_string()).unwrap_or_default();
            let mut lens = [text.len() as i64, -(text.len() as i64)];
            comm.all_reduce(&mut lens, Reduction::Max).unwrap();
            assert_eq!(lens[0], -lens[1], "{text}");
            outcome
        };
        let invalid = ErrorKind::Invalid;
        assert_refused(prepare(4 - usize::from(is_odd_one), 0, &|_| ()), invalid, &["rank 2", "3 elements"]);
        assert_refused(prepare(4, is_odd_one.into(), &|_| ()), invalid, &["rank 1", "no receive"]);
        let to_nobody = |group: &mut Group<'_>| drop(is_odd_one.then(|| group.send(comm, 9, 0, &[1_u8])));
        assert_refused(prepare(4, 0, &to_nobody), invalid, &["9"]);
        let discover = |group: &mut Group<'_>| {
            group.all_to_allv_discover(comm, &[1_u8; 4], Parts::counts(&[1; 4]));
        };
        assert_refused(prepare(4, 0, &discover), invalid, &["operation 2", "cannot be prepared"]);
        let other_root = |group: &mut Group<'_>| drop(group.broadcast(comm, is_odd_one.into(), vec![0_u8]));
        assert_refused(prepare(4, 0, &other_root), invalid, &["broadcast"]);
        prepare(4, 0, &|_| ()).unwrap();
    });
}

#[test]
fn a_cancelled_run_ends_the_group_on_all_ranks_and_the_communicator_goes_on() {
    on_ranks(3, |comm| {
        for len in LENS {
            let mut ring = owning_ring(comm, len);
            ring.run().unwrap();
            // Rank 1 waits for rank 0, which starts only after rank 1 has given up.
            if comm.rank() == 1 {
                ring.start().unwrap();
                assert_refused(ring.buffers_mut().map(drop), ErrorKind::Invalid, &["in use"]);
                assert_refused(ring.start(), ErrorKind::Invalid, &["has not ended"]);
                assert_eq!(ring.wait_timeout(Duration::from_millis(20)), Status::InProgress);
                assert_eq!(ring.cancel(), Status::Cancelled);
            }
            comm.barrier().unwrap();
            // What a rank had sent before it cancelled may still arrive, so its peers can get a little further.
            let failure = (0..5).try_for_each(|_| ring.run());
            assert_refused(failure, ErrorKind::Cancelled, &["cancelled"]);
            assert_refused(ring.run(), ErrorKind::Cancelled, &["cancelled"]);
            drop(ring);
            let mut buffers = two_buffers(comm, Place::Own, len);
            check_run(comm, &mut self::ring(comm, &mut buffers), 1);
        }
    });
}

#[test]
fn a_rank_that_drops_its_group_does_not_hold_up_the_others() {
    on_ranks(3, |comm| {
        for (len, is_running) in LENS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let mut ring = owning_ring(comm, len);
            if comm.rank() == 0 {
                is_running.then(|| ring.start().unwrap());
                drop(ring);
            } else {
                assert_refused((0..5).try_for_each(|_| ring.run()), ErrorKind::Cancelled, &["rank"]);
            }
            comm.barrier().unwrap();
        }
    });
}

#[test]
fn the_peer_of_a_refused_receive_hears_of_it() {
    on_ranks(2, |comm| {
        let (mut field, mut group) = ([0_u64; 4], Group::new());
        match comm.rank() {
            0 => drop(group.recv_up_to(comm, 1, 0, ViewMut::from(&mut field).matrix(2, 2).block(.., ..1))),
            _ => drop(group.send(comm, 0, 0, &[1_u64; 2])),
        }
        assert_refused(group.prepare(), ErrorKind::Invalid, &["gaps"]);
        comm.barrier().unwrap();
    });
}

#[test]
fn a_prepared_collective_does_not_meet_a_blocking_one() {
    on_ranks(2, |comm| {
        let mut sum = [1_u64];
        comm.all_reduce(&mut sum, Reduction::Sum).unwrap();
        let outcome = if comm.rank() == 0 {
            let mut group = Group::new();
            group.all_reduce(comm, &mut sum, Reduction::Sum);
            group.prepare().map(drop)
        } else {
            comm.all_reduce(&mut sum, Reduction::Sum)
        };
        assert_refused(outcome, ErrorKind::Invalid, &["disagree", "prepared group"]);
        comm.barrier().unwrap();
    });
}

#[test]
fn a_run_that_a_peer_does_not_join_times_out() {
    let timeout = Duration::from_millis(1500);
    on_ranks_with(
        2,
        |options| options.timeout(timeout),
        |comm| {
            let mut ring = owning_ring(comm, LENS[1]);
            if comm.rank() == 0 {
                assert_refused(ring.run(), ErrorKind::Timeout, &["rank 1", "prepared group"]);
            } else {
                std::thread::sleep(timeout + Duration::from_millis(700));
                // What rank 0 had sent may complete a run.
                assert_refused((0..2).try_for_each(|_| ring.run()), ErrorKind::Cancelled, &["rank 0"]);
            }
            comm.barrier().unwrap();
        },
    );
}

#[test]
fn a_started_group_advances_while_its_thread_waits_for_another() {
    on_ranks(3, |comm| {
        let mut rings = LENS.map(|len| owning_ring(comm, len));
        for _ in 0..3 {
            rings.iter_mut().for_each(|ring| ring.start().unwrap());
            (0..3).for_each(|turn| rings[(comm.rank() + turn) % 3].wait().unwrap());
        }
        for (ring, len) in rings.iter_mut().zip(LENS) {
            assert_eq!(ring.overlap(|| comm.barrier()), Ok(Ok(())));
            let [_, recv] = ring.buffers_mut().unwrap();
            assert!(read(comm, recv) == values(left(comm), 0, len));
        }
    });
}

#[test]
fn puts_signals_and_custom_operations_are_repeated() {
    on_ranks(2, |comm| {
        let connections = comm.connect([1 - comm.rank()], 0, Transport::Auto).unwrap();
        let own: Registration<u64> = HostBuffer::zeros(comm.device(), 50).unwrap().into();
        let (remote, starts) = (own.swap(&connections).unwrap().remove(0), Rc::new(Cell::new(0)));
        let mut prepared = PreparedGroup::over([vec![0_u64; 50], vec![0; 50]], |group, [send, fetched]| {
            let starts = starts.clone();
            group.put(&remote, 0, View::from(send));
            group.signal(&connections[0]);
            group.wait(&connections[0]);
            group.get(&remote, 0, fetched);
            group.custom_each_run(comm, move || {
                let starts = starts.clone();
                Custom::new(move || Ok(starts.replace(starts.get() + 1)), |_| Ok(true))
            });
            Ok(())
        })
        .unwrap();
        for run in 0..3 {
            let [send, _] = prepared.buffers_mut().unwrap();
            write(comm, send, &values(comm.rank(), run, 50));
            prepared.run().unwrap();
            let [_, fetched] = prepared.buffers_mut().unwrap();
            assert_eq!((read(comm, fetched), starts.get()), (values(comm.rank(), run, 50), run + 1));
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn groups_can_be_prepared_without_end() {
    on_ranks(2, |comm| {
        for run in 0..300 {
            let mut buffers = two_buffers(comm, Place::Own, 5);
            check_run(comm, &mut ring(comm, &mut buffers), run);
        }
    });
}
