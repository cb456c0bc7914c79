use std::time::Duration;

use rankweave::{ErrorKind, Group};

use crate::data::{Buffer, PLACES, assert_refused, stamp};
use crate::ranks::{on_ranks, on_ranks_with};

#[test]
fn two_sends_to_each_peer_are_matched_in_order() {
    on_ranks(3, |comm| {
        let me = comm.rank();
        for (place, lens) in
            PLACES.into_iter().flat_map(|place| [(place, [3, 5]), (place, [70_000, 2]), (place, [2, 70_000])])
        {
            let values =
                |from, to, len| (0..len).map(|index| stamp(from, to, len + index)).collect::<Vec<_>>();
            let messages: Vec<_> = (0..comm.size()).flat_map(|peer| lens.map(|len| (peer, len))).collect();
            let sends: Vec<_> = messages
                .iter()
                .map(|&(peer, len)| Buffer::new(comm, place, &values(me, peer, len)))
                .collect();
            let mut receives: Vec<_> =
                messages.iter().map(|&(_, len)| Buffer::new(comm, place, &vec![0u64; len])).collect();
            let mut group = Group::new();
            for ((&(peer, _), send), receive) in messages.iter().zip(&sends).zip(&mut receives) {
                group.send(comm, peer, 9, send.view());
                group.recv(comm, peer, 9, receive.view_mut());
            }
            group.run().unwrap();
            for (&(peer, len), receive) in messages.iter().zip(&receives) {
                assert!(receive.to_vec() == values(peer, me, len));
            }
        }
    });
}

#[test]
fn the_two_sides_may_have_different_strides() {
    on_ranks_with(
        2,
        |options| options.cut_at(500),
        |comm| {
            let (me, peer) = (comm.rank(), 1 - comm.rank());
            for (from, to) in PLACES.into_iter().flat_map(|from| PLACES.map(|to| (from, to))) {
                let send = Buffer::new(
                    comm,
                    from,
                    &(0..60 * 50).map(|index| stamp(me, 0, index)).collect::<Vec<_>>(),
                );
                let mut receive = Buffer::new(comm, to, &vec![0u64; 40 * 70]);
                let mut group = Group::new();
                group.send(comm, peer, 0, send.view().matrix(60, 50).block(.., 5..35));
                group.recv(comm, peer, 0, receive.view_mut().matrix(40, 70).block(.., 1..46));
                group.run().unwrap();
                let mut expected = vec![0; 40 * 70];
                for index in 0..1800 {
                    expected[index / 45 * 70 + 1 + index % 45] =
                        stamp(peer, 0, index / 30 * 50 + 5 + index % 30);
                }
                assert!(receive.to_vec() == expected, "{from:?} to {to:?}");
            }
        },
    );
}

#[test]
fn a_wrong_size_is_the_same_error_on_both_sides() {
    on_ranks(2, |comm| {
        for (place, expected) in PLACES.into_iter().flat_map(|place| [(place, 2), (place, 3)]) {
            let mut data = Buffer::new(comm, place, &vec![5u32; if comm.rank() == 0 { 1 } else { expected }]);
            let mut group = Group::new();
            if comm.rank() == 0 {
                group.send(comm, 1, 4, data.view())
            } else {
                group.recv(comm, 0, 4, data.view_mut())
            };
            let message =
                format!("rank 0 sends 1 element (4 bytes) to rank 1, which expects {expected} elements");
            assert_refused(group.run(), ErrorKind::Invalid, &[&message, "tag 4"]);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_send_without_a_receive_names_its_peer_and_tag() {
    on_ranks_with(
        2,
        |options| options.timeout(Duration::from_secs(2)),
        |comm| {
            let (peer, tag) = (1 - comm.rank(), 7 + comm.rank() as u32);
            let data = Buffer::new(comm, PLACES[2 * comm.rank()], &[1u8; 10]);
            let mut group = Group::new();
            group.send(comm, peer, tag, data.view());
            assert_refused(
                group.run(),
                ErrorKind::Timeout,
                &[&format!("for rank {peer} to receive 10 bytes (tag {tag})")],
            );
            comm.barrier().unwrap();
        },
    );
}
