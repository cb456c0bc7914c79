//! The calls whose sizes are in device memory, against plain models. Every rank can draw every rank's data.

use rand::Rng;
use rankweave::half::{bf16, f16};
use rankweave::testing::{ForeignBuffer, ForeignKind};
use rankweave::{
    Comm, DeviceBuffer, Element, ErrorKind, ExpertLayer, Group, Index, PreparedGroup, View, Weighted,
};

use crate::data::{assert_refused, rng, stamp};
use crate::ranks::{first_seed, on_bare_ranks_with, on_ranks, setups};
use crate::streams::{WAYS, Way, read, write};

const UNTOUCHED: u16 = 0xdead;

/// Memory of the program's own. With `can_map` false, it is of a kind that peers cannot map.
fn own<T: Element>(comm: &Comm, can_map: bool, len: usize) -> ForeignBuffer<T> {
    let kind = if can_map { ForeignKind::Malloc } else { ForeignKind::MallocAsync };
    ForeignBuffer::from_slice(comm.device(), kind, &vec![T::zeroed(); len]).unwrap()
}

fn zeros<T: Element>(comm: &Comm, len: usize) -> DeviceBuffer<T> {
    DeviceBuffer::zeros(comm.device(), len).unwrap()
}

fn check_all_to_allv(comm: &Comm, seed: u64) {
    let (me, size, shared) = (comm.rank(), comm.size(), &mut rng(seed));
    let (width, most) = ([1, 3, 8][seed as usize % 3], [2, 30, 5000][shared.random_range(0..3usize)]);
    // A rank's room may be longer than it needs.
    let capacity = most * size + me;
    let can_map = seed % 4 < 3 || me != 1;
    let (mut send, mut recv) =
        (own::<u16>(comm, can_map, capacity * width), own::<u16>(comm, can_map, capacity * width + 9));
    let buffers = ([send.view_mut(), recv.view_mut()], [zeros::<i64>(comm, size), zeros(comm, size)]);
    let mut prepared = PreparedGroup::over(buffers, |group, ([send, recv], [sent, due])| {
        group.all_to_allv_counted(comm, width, send, sent, recv.slice(..capacity * width), due);
        Ok(())
    })
    .unwrap();
    for turn in 0..6 {
        let counts = Vec::from_iter(
            (0..size * size).map(|_| shared.random_range(0..=most) * usize::from(shared.random_bool(0.7))),
        );
        let part = |from: usize, to: usize| {
            (0..counts[from * size + to] * width).map(move |at| stamp(from, to, at + turn) as u16)
        };
        let ([send, recv], [sent, _]) = prepared.buffers_mut().unwrap();
        write(comm, send, &Vec::from_iter((0..size).flat_map(|to| part(me, to))));
        write(comm, recv, &vec![UNTOUCHED; capacity * width + 9]);
        write(comm, sent, &Vec::from_iter(counts[me * size..][..size].iter().map(|&count| count as i64)));
        WAYS[turn % 3].run(comm, &mut prepared, 1 + turn / 3).unwrap();
        let ([_, recv], [_, due]) = prepared.buffers_mut().unwrap();
        let mut expected = Vec::from_iter((0..size).flat_map(|from| part(from, me)));
        expected.resize(capacity * width + 9, UNTOUCHED);
        assert!(read(comm, recv) == expected, "seed {seed}, turn {turn}");
        assert_eq!(read(comm, due), Vec::from_iter((0..size).map(|from| counts[from * size + me] as i64)));
    }
    drop(prepared);
    comm.barrier().unwrap();
}

#[test]
fn an_all_to_allv_follows_its_counts() {
    on_ranks(4, |comm| (first_seed()..first_seed() + 8).for_each(|seed| check_all_to_allv(comm, seed)));
}

#[test]
fn wrong_counts_move_nothing_and_are_one_error_on_all_ranks() {
    on_ranks(3, |comm| {
        let me = comm.rank();
        let buffers = ([zeros::<u16>(comm, 12), zeros(comm, 20)], [zeros::<i64>(comm, 3), zeros(comm, 3)]);
        let mut prepared = PreparedGroup::over(buffers, |group, ([send, recv], [sent, due])| {
            group.all_to_allv_counted(comm, 2, send, sent, recv.slice(..10), due);
            Ok(())
        })
        .unwrap();
        let cases: [([i64; 3], &[&str]); 5] = [
            ([0, 0, 4], &["rank 2 is to receive 6 rows", "room for 5"]),
            ([3, 3, 1], &["rank 1 is to send 7 rows", "has 6"]),
            ([1, 1, -4], &["rank 1 has a count of -4 for rank 2"]),
            ([i64::MAX; 3], &["rank 0 is to receive"]),
            ([3, 0, 3], &[]),
        ];
        for (way, (odd, words)) in WAYS.into_iter().flat_map(|way| cases.map(|case| (way, case))) {
            let ([_, recv], [sent, due]) = prepared.buffers_mut().unwrap();
            write(comm, recv, &[UNTOUCHED; 20]);
            write(comm, due, &[9; 3]);
            write(comm, sent, if me == 1 { &odd } else { &[1; 3] });
            let outcome = way.run(comm, &mut prepared, 1);
            let ([_, recv], [_, due]) = prepared.buffers_mut().unwrap();
            if words.is_empty() {
                outcome.unwrap();
                assert_eq!(read(comm, due), [1, odd[me], 1]);
            } else {
                assert_refused(outcome, ErrorKind::Invalid, words);
                assert_eq!((read(comm, recv), read(comm, due)), (vec![UNTOUCHED; 20], vec![0; 3]));
            }
        }
    });
}

/// How the tokens of a run choose.
#[derive(Clone, Copy, Debug)]
enum Choosing {
    Anyhow,
    OneHotExpert,
    MostlyDropped,
    AllDropped,
    Repeated,
}

/// One layer, with rows of `T` and expert numbers of `I`.
fn check_layer<T: Weighted, I: Index + From<i32>>(
    comm: &Comm,
    seed: u64,
    narrow: fn(f64) -> T,
    weight_of: fn(f64) -> T::Weight,
) {
    let (me, size, shared) = (comm.rank(), comm.size(), &mut rng(seed));
    let (local, choices) = (shared.random_range(1..5usize), shared.random_range(1..6usize));
    let (experts, width) = (local * size, [1, 7, 16, 1100][shared.random_range(0..4usize)]);
    let most = if width > 100 { 20 } else { 300 };
    let tokens = Vec::from_iter(
        (0..size).map(|_| shared.random_range(0..most) * usize::from(shared.random_bool(0.75))),
    );
    let (capacity, layer) =
        (tokens.iter().sum::<usize>() * choices, ExpertLayer::new(experts, choices, width));
    let (own_len, entries, can_map) =
        (tokens[me] * width, tokens[me] * choices, !seed.is_multiple_of(3) || me != 1);
    let (mut inputs, mut sums) = (own::<T>(comm, can_map, own_len), own::<T>(comm, can_map, own_len));
    let buffers = (
        (
            inputs.view_mut(),
            sums.view_mut(),
            zeros::<T>(comm, capacity * width),
            zeros::<T>(comm, capacity * width),
        ),
        zeros::<I>(comm, entries),
        zeros::<T::Weight>(comm, entries),
        zeros::<i64>(comm, local),
    );
    let mut prepared =
        PreparedGroup::over(buffers, |group, ((inputs, sums, rows, answers), ids, weights, counts)| {
            let ids = View::from(ids);
            group.dispatch(comm, layer, inputs, ids, rows, counts);
            group.combine(comm, layer, answers, ids, weights, sums);
            Ok(())
        })
        .unwrap();

    use Choosing::{AllDropped, Anyhow, MostlyDropped, OneHotExpert, Repeated};
    for (turn, choosing) in
        [Anyhow, OneHotExpert, MostlyDropped, Repeated, AllDropped, Anyhow].into_iter().enumerate()
    {
        let hot = shared.random_range(0..experts as i32);
        let mut choose = || match choosing {
            OneHotExpert => hot,
            Repeated => (hot + shared.random_range(0..2)) % experts as i32,
            MostlyDropped if shared.random_bool(0.8) => -1,
            AllDropped => -1,
            Anyhow | MostlyDropped => shared.random_range(0..experts as i32),
        };
        let ids =
            Vec::from_iter(tokens.iter().map(|count| Vec::from_iter((0..count * choices).map(|_| choose()))));
        // The model: this rank's choices, each as its rank and its position there, in the order in which they must arrive.
        let mut arrivals =
            Vec::from_iter((0..size).flat_map(|rank| (0..ids[rank].len()).map(move |at| (rank, at))));
        arrivals.retain(|&(rank, at)| ids[rank][at] >= 0 && ids[rank][at] as usize / local == me);
        arrivals.sort_by_key(|&(rank, at)| ids[rank][at]);
        // Small whole numbers and quarters, whose weighted sums are exact until they are stored.
        let number =
            |salt: usize, rank: usize, at: usize| (stamp(rank, salt + turn, at) % 255) as f64 - 127.0;
        let row = |salt, rank, row: usize| {
            (row * width..(row + 1) * width).map(move |at| narrow(number(salt, rank, at)))
        };
        let weight = |at: usize| if ids[me][at] < 0 { f64::NAN } else { number(20, me, at) / 4.0 };

        let ((inputs, sums, rows, answers), own_ids, weights, _) = prepared.buffers_mut().unwrap();
        write(comm, inputs, &Vec::from_iter((0..tokens[me]).flat_map(|token| row(0, me, token))));
        write(comm, answers, &Vec::from_iter(arrivals.iter().flat_map(|&(rank, at)| row(10, rank, at))));
        write(comm, own_ids, &Vec::from_iter(ids[me].iter().map(|&id| I::from(id))));
        write(comm, weights, &Vec::from_iter((0..entries).map(|at| weight_of(weight(at)))));
        write(comm, rows, &vec![narrow(0.5); capacity * width]);
        write(comm, sums, &vec![narrow(f64::NAN); own_len]);
        WAYS[turn % 3].run(comm, &mut prepared, 1 + turn / 3).unwrap();

        let ((_, sums, rows, _), _, _, counts) = prepared.buffers_mut().unwrap();
        let same = |found: Vec<T>, expected: Vec<T>| {
            bytemuck::cast_slice::<T, u8>(&found) == bytemuck::cast_slice::<T, u8>(&expected)
        };
        let count = |expert: usize| {
            arrivals.iter().filter(|&&(rank, at)| ids[rank][at] as usize == expert).count() as i64
        };
        assert_eq!(
            read(comm, counts),
            Vec::from_iter((me * local..(me + 1) * local).map(count)),
            "seed {seed}, {choosing:?}"
        );
        let mut expected = Vec::from_iter(arrivals.iter().flat_map(|&(rank, at)| row(0, rank, at / choices)));
        expected.resize(capacity * width, narrow(0.5));
        assert!(same(read(comm, rows), expected), "rows of seed {seed}, {choosing:?}");
        let sum = |index: usize| {
            let kept = (index / width * choices..).take(choices).filter(|&at| ids[me][at] >= 0);
            narrow(kept.fold(0.0, |sum, at| sum + weight(at) * number(10, me, at * width + index % width)))
        };
        assert!(
            same(read(comm, sums), Vec::from_iter((0..own_len).map(sum))),
            "sums of seed {seed}, {choosing:?}"
        );
    }
    drop(prepared);
    comm.barrier().unwrap();
}

fn check_layers(comm: &Comm, rounds: u64) {
    for seed in (first_seed()..first_seed() + rounds).map(|round| 4 * round) {
        check_layer::<bf16, i64>(comm, seed, bf16::from_f64, |weight| weight as f32);
        check_layer::<f16, i32>(comm, seed + 1, f16::from_f64, |weight| weight as f32);
        check_layer::<f32, i32>(comm, seed + 2, |value| value as f32, |weight| weight as f32);
        check_layer::<f64, i64>(comm, seed + 3, |value| value, |weight| weight);
    }
}

#[test]
fn dispatch_and_combine_agree_with_a_model() {
    on_ranks(4, |comm| check_layers(comm, 3));
}

#[test]
fn one_rank_has_all_experts() {
    on_ranks(1, |comm| {
        check_layers(comm, 1);
        check_all_to_allv(comm, 1);
    });
}

#[test]
fn mpi_carries_what_the_driver_will_not_map() {
    on_bare_ranks_with(3, &[("RANKWEAVE_TEST_REFUSED_BYTES", "20000".into())], || {
        let comm = Comm::init(&setups().pop().unwrap().pretend_nodes(1)).unwrap();
        check_layers(&comm, 1);
    });
}

#[test]
fn a_wrong_expert_or_too_little_room_is_one_error_on_all_ranks() {
    on_ranks(2, |comm| {
        let layer = ExpertLayer::new(4, 2, 1);
        let buffers = (
            [zeros::<f32>(comm, 3), zeros(comm, 9), zeros(comm, 6), zeros(comm, 3)],
            zeros::<i32>(comm, 6),
            zeros::<i64>(comm, 2),
        );
        let mut prepared =
            PreparedGroup::over(buffers, |group, ([tokens, rows, weights, sums], ids, counts)| {
                let (ids, (rows, answers)) = (View::from(ids), rows.split_at(5));
                group.dispatch(comm, layer, tokens, ids, rows, counts);
                group.combine(comm, layer, answers, ids, weights, sums);
                Ok(())
            })
            .unwrap();
        let cases: [([i32; 6], &[&str]); 5] = [
            ([0, 1, 2, 4, -2, 0], &["dispatch: token 1 of rank 1 has chosen expert 4"]),
            ([0, 1, 2, 3, -2, 0], &["dispatch: token 2 of rank 1 has chosen expert -2"]),
            ([2, 3, 3, 3, 3, -1], &["dispatch: rank 1 is to receive 6 rows", "room for 5"]),
            ([2, 3, 3, 3, -1, -1], &["combine: rank 1 is to send 5 rows", "has 4"]),
            ([2, 3, 3, 0, -1, -1], &[]),
        ];
        for (odd, words) in cases {
            let ([_, rows, ..], ids, _) = prepared.buffers_mut().unwrap();
            write(comm, rows, &[7.0; 9]);
            write(comm, ids, if comm.rank() == 1 { &odd } else { &[0, 2, -1, -1, -1, -1] });
            let outcome = Way::Replayed.run(comm, &mut prepared, 2);
            let ([_, rows, ..], _, counts) = prepared.buffers_mut().unwrap();
            let has_moved = (read(comm, rows) != [7.0; 9], read(comm, counts) != [0; 2]);
            assert_eq!(
                has_moved,
                [(true, true), (false, false)]
                    [usize::from(words.iter().any(|word| word.starts_with("dispatch")))]
            );
            if words.is_empty() {
                outcome.unwrap()
            } else {
                assert_refused(outcome, ErrorKind::Invalid, words)
            }
        }
    });
}

#[test]
fn wrong_arguments_on_one_rank_are_refused_on_all() {
    on_ranks(2, |comm| {
        let (tokens, ids) = (zeros::<u8>(comm, 12), zeros::<i32>(comm, 6));
        let (mut rows, mut counts, right) =
            (zeros::<u8>(comm, 48), zeros::<i64>(comm, 2), ExpertLayer::new(4, 2, 4));
        let mut record = |odd: ExpertLayer, is_prepared: bool| {
            let mut group = Group::new();
            group.dispatch(
                comm,
                if comm.rank() == 1 { odd } else { right },
                &tokens,
                &ids,
                &mut rows,
                &mut counts,
            );
            if is_prepared { group.prepare()?.run() } else { group.run() }
        };
        assert_refused(record(right, false), ErrorKind::Invalid, &["prepared"]);
        assert_refused(
            record(ExpertLayer::new(5, 2, 4), true),
            ErrorKind::Invalid,
            &["dispatch", "5 experts"],
        );
        assert_refused(record(ExpertLayer::new(4, 0, 4), true), ErrorKind::Invalid, &["0 choices"]);
        assert_refused(
            record(ExpertLayer::new(4, 2, 0), true),
            ErrorKind::Invalid,
            &["at least one element"],
        );
        assert_refused(
            record(ExpertLayer::new(4, 2, 3), true),
            ErrorKind::Invalid,
            &["12 elements", "3 tokens"],
        );
        assert_refused(
            record(ExpertLayer::new(6, 2, 4), true),
            ErrorKind::Invalid,
            &["2 counts", "3 experts"],
        );
        assert_refused(
            record(ExpertLayer::new(4, 1, 2), true),
            ErrorKind::Invalid,
            &["2 choices", "1 choices"],
        );
        record(right, true).unwrap();
    });
}

#[test]
fn rows_are_routed_by_destinations_on_the_device() {
    on_ranks(3, |comm| {
        let me = comm.rank();
        for lens in [[0, 5, 1], [700, 256, 70_000]] {
            let destination = |rank: usize, row: usize| (stamp(rank, 0, row) % 3) as usize;
            let row = |rank: usize, row: usize| [1, 2].map(|salt| stamp(rank, salt, row));
            let own = Vec::from_iter((0..lens[me]).flat_map(|at| row(me, at)));
            let mut ranks = Vec::from_iter((0..lens[me]).map(|at| destination(me, at) as i32));
            let route = |ranks: &[i32]| {
                let ranks = DeviceBuffer::from_slice(comm.device(), ranks).unwrap();
                comm.route_rows_on_device(View::from(&own).matrix(lens[me], 2), &ranks)
            };
            let routed = route(&ranks).unwrap();
            let due = (0..3).flat_map(|rank| {
                (0..lens[rank])
                    .filter(move |&at| destination(rank, at) == me)
                    .flat_map(move |at| row(rank, at))
            });
            assert!(routed.rows.to_vec().unwrap() == Vec::from_iter(due));
            let back =
                comm.route_back(&routed.trail, routed.rows.view().matrix(routed.from.total(), 2)).unwrap();
            assert!(back.to_vec().unwrap() == own);
            if me == 1 {
                (ranks[3], ranks[4]) = (-1, 3);
            }
            assert_refused(route(&ranks), ErrorKind::Invalid, &["row 3 is for rank -1"]);
        }
    });
}
