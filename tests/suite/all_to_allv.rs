use rand::Rng;
use rankweave::{Comm, ErrorKind, Parts};

use crate::data::{Buffer, PLACES, Place, assert_refused, rng, stamp};
use crate::ranks::{on_ranks, on_ranks_with};

/// Exchanges `counts[from][to]` elements, with `gap` elements before each part, which must stay.
pub fn exchange<T>(
    comm: &Comm,
    counts: &[Vec<usize>],
    places: [Place; 2],
    gaps: [usize; 2],
    value: fn(u64) -> T,
) where
    T: rankweave::Element + PartialEq,
{
    let (me, peers) = (comm.rank(), 0..comm.size());
    let lay_out = |pairs: Vec<(usize, usize)>, gap| {
        let (mut values, mut parts) = (Vec::new(), Vec::new());
        for (peer, (from, to)) in pairs.into_iter().enumerate() {
            values.extend(vec![value(7); gap]);
            parts.push((peer, values.len()..values.len() + counts[from][to]));
            values.extend((0..counts[from][to]).map(|index| value(stamp(from, to, index))));
        }
        (values, Parts::sparse(parts))
    };
    let (sent, send_parts) = lay_out(peers.clone().map(|to| (me, to)).collect(), gaps[0]);
    let (expected, recv_parts) = lay_out(peers.map(|from| (from, me)).collect(), gaps[1]);
    let (send, mut recv) =
        (Buffer::new(comm, places[0], &sent), Buffer::new(comm, places[1], &vec![value(7); expected.len()]));
    comm.all_to_allv(send.view(), send_parts, recv.view_mut(), recv_parts).unwrap();
    assert!(recv.to_vec() == expected, "{counts:?} between {places:?} with gaps {gaps:?}");
}

fn random_exchanges(comm: &Comm, rounds: usize, most: usize) {
    let (mut rng, size) = (rng(1), comm.size());
    for round in 0..rounds {
        let scale = [3, most / 30, most][round % 3];
        let mut count = || if rng.random_bool(0.3) { 0 } else { rng.random_range(0..scale) };
        let counts: Vec<Vec<_>> = (0..size).map(|_| (0..size).map(|_| count()).collect()).collect();
        // Each rank has its own idea of where its data lives.
        let choices: Vec<_> =
            (0..size).map(|_| [(); 2].map(|()| PLACES[rng.random_range(0..4usize).min(2)])).collect();
        let gaps = [rng.random_range(0..4), rng.random_range(0..4)];
        match round % 4 {
            0 => exchange(comm, &counts, choices[comm.rank()], gaps, |bits| bits as u8),
            1 => exchange(comm, &counts, choices[comm.rank()], gaps, |bits| bits as u16),
            2 => exchange(comm, &counts, choices[comm.rank()], gaps, |bits| bits),
            _ => {
                exchange(comm, &counts, choices[comm.rank()], gaps, |bits| [bits as u8, (bits >> 8) as u8, 3])
            }
        }
    }
}

#[test]
fn random_counts_in_any_memory() {
    on_ranks(4, |comm| random_exchanges(comm, 36, 60_000));
}

#[test]
fn messages_past_the_limit_of_one_call_are_cut() {
    on_ranks_with(3, |options| options.cut_at(1000), |comm| random_exchanges(comm, 24, 6000));
}

#[test]
fn one_rank_exchanges_with_itself() {
    on_ranks(1, |comm| random_exchanges(comm, 12, 6000));
}

#[test]
fn an_idle_rank_goes_straight_into_the_next_exchange() {
    on_ranks(3, |comm| {
        for place in PLACES {
            for counts in
                [[[0; 3]; 3], [[2, 0, 5000], [0, 0, 0], [7, 0, 1]], [[1, 2, 3], [4, 5000, 6], [7, 8, 9]]]
            {
                exchange(comm, &counts.map(Vec::from), [place; 2], [0; 2], |bits| bits);
            }
        }
    });
}

#[test]
fn a_rank_that_sends_nothing_still_receives() {
    on_ranks(2, |comm| {
        for place in PLACES {
            exchange(comm, &[vec![1, 1], vec![0, 0]], [place; 2], [0; 2], |bits| bits);
        }
    });
}

#[test]
fn an_odd_count_of_short_elements_at_odd_offsets() {
    on_ranks(2, |comm| {
        exchange(comm, &[vec![1, 10_556_587], vec![3, 0]], [Place::Device; 2], [1, 2], |bits| bits as u16)
    });
}

#[test]
fn a_wrong_count_is_the_same_error_everywhere() {
    on_ranks(3, |comm| {
        for expected in [0, 2, 3] {
            let recv_counts = [if comm.rank() == 1 { expected } else { 1 }, 1, 1];
            let outcome = comm.all_to_allv(&[0u32; 3], &[1; 3], &mut [0; 5], &recv_counts);
            assert!(outcome.as_ref().is_err_and(rankweave::Error::is_agreed));
            assert_refused(
                outcome,
                ErrorKind::Invalid,
                &["rank 0 sends 1 element", &format!("rank 1, which expects {expected} elements")],
            );
        }
        random_exchanges(comm, 2, 600);
    });
}

#[test]
fn one_ranks_bad_parts_are_refused_on_all() {
    on_ranks(2, |comm| {
        let cases = [
            (Parts::displaced(&[2, 2], &[0, 1]), "overlap"),
            (Parts::displaced(&[2, 2], &[0, 3]), "the buffer has 4 elements"),
            (Parts::displaced(&[2, 2], &[0, usize::MAX - 1]), "the buffer has 4 elements"),
            (Parts::counts(&[2, 2, 0]), "3 receive counts for 2 ranks"),
            (Parts::sparse([(0, 0..2), (2, 2..4)]), "for rank 2"),
        ];
        for (bad, words) in cases {
            let parts = if comm.rank() == 1 { bad } else { Parts::counts(&[2, 2]) };
            assert_refused(
                comm.all_to_allv(&[0u8; 4], &[2, 2], &mut [0; 4], parts),
                ErrorKind::Invalid,
                &["rank 1", words],
            );
        }
    });
}

#[test]
fn rows_are_routed_stably() {
    on_ranks(4, |comm| {
        let mut rng = rng(2);
        for (place, width) in PLACES.into_iter().flat_map(|place| [(place, 1), (place, 37)]) {
            let destinations: Vec<Vec<usize>> =
                [300, 0, 41, 7].map(|rows| (0..rows).map(|_| rng.random_range(0..3)).collect()).into();
            let row = |from, row, len| (0..len).map(move |col| stamp(from, col, row) as u32);
            let own = &destinations[comm.rank()];
            // The rows are the left part of a wider matrix.
            let rows: Vec<_> = (0..own.len()).flat_map(|index| row(comm.rank(), index, width + 2)).collect();
            let rows = Buffer::new(comm, place, &rows);
            let routed =
                comm.route_rows(rows.view().matrix(own.len(), width + 2).block(.., ..width), own).unwrap();
            let mut expected = Vec::new();
            for (from, list) in destinations.iter().enumerate() {
                let mine: Vec<_> = (0..list.len()).filter(|&index| list[index] == comm.rank()).collect();
                assert_eq!(routed.from.range(from).len(), mine.len());
                expected.extend(mine.into_iter().flat_map(|index| row(from, index, width)));
            }
            assert_eq!(routed.rows.to_vec().unwrap(), expected);
        }
        let outcome = comm.route_rows(&[1u8], &[if comm.rank() == 2 { 4 } else { 0 }]);
        assert_refused(outcome, ErrorKind::Invalid, &["rank 2", "row 0 is for rank 4"]);
    });
}

#[test]
fn a_broadcast_reaches_all_from_any_root() {
    on_ranks_with(
        5,
        |options| options.cut_at(4000),
        |comm| {
            for (root, len) in [0, 1, 100, 5001, 30_000].into_iter().enumerate() {
                let values = |rank| (0..len).map(|index| stamp(rank, 0, index)).collect::<Vec<_>>();
                let mut data = Buffer::new(comm, PLACES[(root + 1) % 3], &values(comm.rank()));
                comm.broadcast(root, data.view_mut()).unwrap();
                assert!(data.to_vec() == values(root));
            }
        },
    );
}
