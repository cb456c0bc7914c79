//! Connections, registered memory, and puts, gets and signals.

use std::time::Duration;

use rankweave::{Comm, DeviceBuffer, ErrorKind, Group, HostBuffer, Registration, Route, Status, Transport};

use crate::data::{Buffer, PLACES, assert_refused, stamp};
use crate::ranks::{on_ranks, on_ranks_with};

fn register(comm: &Comm, on_device: bool, values: &[u64]) -> Registration<u64> {
    match on_device {
        true => DeviceBuffer::from_slice(comm.device(), values).unwrap().into(),
        false => HostBuffer::from_slice(comm.device(), values).unwrap().into(),
    }
}

#[test]
fn a_signal_follows_its_puts_and_a_get_its_wait() {
    on_ranks_with(
        3,
        |options| options.cut_at(9000),
        |comm| {
            let (me, len) = (comm.rank(), 3000);
            for (round, preferred) in
                [Transport::Auto, Transport::Mpi, Transport::Nccl, Transport::Auto].into_iter().enumerate()
            {
                let connections = comm.connect(0..3, round as u32, preferred).unwrap();
                let values =
                    |from, to| (0..len).map(|index| stamp(from, to, round + index)).collect::<Vec<_>>();
                let own = register(comm, round < 3, &vec![0; 3 * len]);
                let remotes = own.swap(&connections).unwrap();
                let data: Vec<_> =
                    (0..3).map(|to| Buffer::new(comm, PLACES[(to + round) % 3], &values(me, to))).collect();
                Group::scope(|group| {
                    for (remote, data) in remotes.iter().zip(&data) {
                        group.put(remote, me * len, data.view().slice(..5));
                        group.put(remote, me * len + 5, data.view().slice(5..));
                        group.signal(remote.connection());
                        group.wait(remote.connection());
                    }
                    Ok(())
                })
                .unwrap();
                let mut found = vec![0; 3 * len];
                own.read(0, &mut found).unwrap();
                assert!(found == [0, 1, 2].map(|from| values(from, me)).concat(), "{preferred:?}");

                // The ranks are not in step: only the signal says when the memory has been written.
                std::thread::sleep(Duration::from_millis(10 * me as u64));
                own.write(7, &values(me, 9)).unwrap();
                drop(own);
                let mut fetched: Vec<_> =
                    (0..3).map(|from| Buffer::new(comm, PLACES[(from + me) % 3], &vec![0; len])).collect();
                let mut group = Group::new();
                for (remote, data) in remotes.iter().zip(&mut fetched) {
                    group.signal(remote.connection());
                    group.wait(remote.connection());
                    group.get(remote, 7, data.view_mut());
                }
                group.run().unwrap();
                assert!(fetched.iter().enumerate().all(|(from, data)| data.to_vec() == values(from, 9)));
                comm.barrier().unwrap();
            }
        },
    );
}

#[test]
fn either_sides_preference_for_mpi_holds() {
    on_ranks(2, |comm| {
        let (peer, preferred) = (1 - comm.rank(), [Transport::Ipc, Transport::Mpi][comm.rank()]);
        let [usual, slow] = [Transport::Auto, preferred]
            .map(|preferred| comm.connect([peer], 0, preferred).unwrap().remove(0));
        assert_eq!(
            (usual.peer(), Some(usual.route()), slow.route()),
            (peer, comm.route(peer), comm.topology().mpi_route())
        );
        for connection in [usual, slow] {
            let remote =
                register(comm, true, &[0; 9000]).swap(std::slice::from_ref(&connection)).unwrap().remove(0);
            let (data, before) = (DeviceBuffer::zeros(comm.device(), 9000).unwrap(), comm.counters());
            Group::scope(|group| Ok(group.put(&remote, 0, &data))).unwrap();
            assert_eq!((comm.counters() - before).messages > 0, connection.route() != Route::Ipc);
            comm.barrier().unwrap();
        }
    });
}

#[test]
fn bad_access_is_refused_and_sends_no_signal() {
    on_ranks(2, |comm| {
        let connection = comm.connect([1 - comm.rank()], 0, Transport::Auto).unwrap().remove(0);
        let (own, mut group) = (register(comm, true, &[1; 10]), Group::new());
        assert_refused(own.read(8, &mut [0; 3]), ErrorKind::Invalid, &["8..11", "10 elements"]);
        (0..2).for_each(|_| drop(group.send_memory(&connection, &own)));
        let (mut mistyped, mut remote) =
            (group.recv_memory::<u32>(&connection), group.recv_memory::<u64>(&connection));
        assert!(group.run().is_err());
        assert_refused(mistyped.wait(), ErrorKind::Invalid, &["8 bytes", "4"]);

        let (remote, mut group) = (remote.wait().unwrap(), Group::new());
        let (put, signal) = (group.put(&remote, usize::MAX, &[5]), group.signal(&connection));
        assert_refused(group.run(), ErrorKind::Invalid, &["outside registered memory"]);
        assert_eq!([put.test(), signal.test()], [Status::InvalidUse, Status::Cancelled]);
        comm.barrier().unwrap();
        let mut group = Group::new();
        group.wait(&connection);
        let flight = group.launch();
        assert_eq!(
            [flight.wait_timeout(Duration::from_millis(50)), flight.cancel()],
            [Status::InProgress, Status::Cancelled]
        );
    });
}

#[test]
fn a_connect_with_another_tag_times_out() {
    on_ranks_with(
        2,
        |options| options.timeout(Duration::from_secs(1)),
        |comm| {
            let tag = comm.rank() as u32;
            assert_refused(
                comm.connect([1 - comm.rank()], tag, Transport::Auto),
                ErrorKind::Timeout,
                &[&format!("connect with tag {tag}")],
            );
            comm.barrier().unwrap();
        },
    );
}
