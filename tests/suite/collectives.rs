//! Reductions, gathers, and the other forms of all_to_allv: alone, and in groups.

use std::fmt::Debug;
use std::process::Command;

use rand::Rng;
use rankweave::half::{bf16, f16};
use rankweave::ndarray::{Array2, s};
use rankweave::num_complex::Complex32;
use rankweave::{Comm, ErrorKind, Group, Parts, Reducible, Reduction, View, ViewMut};

use crate::data::{Buffer, PLACES, Place, assert_refused, rng, stamp};
use crate::ranks::{launcher, on_ranks, on_ranks_with};

/// Makes a call on the communicator, or the same in a group.
macro_rules! either {
    ($in_group:expr, $comm:ident.$call:ident($($argument:expr),*)) => {
        if $in_group { Group::scope(|group| Ok(group.$call($comm, $($argument),*))).and_then(|mut pending| pending.wait()).map(drop) } else { $comm.$call($($argument),*) }.unwrap()
    };
}

fn reductions<T: Reducible + PartialEq + Debug>(
    comm: &Comm,
    round: &mut usize,
    reduction: Reduction,
    value: fn(u64) -> T,
    combine: fn(T, T) -> T,
) {
    let (me, size) = (comm.rank(), comm.size());
    *round += 1;
    let (len, in_group, root) =
        ([0, 1, 1000, 40_001, 50_000][*round % 5], round.is_multiple_of(2), *round % size);
    let place = [Place::Device, Place::Device, PLACES[me % 3]][*round % 3];
    let own: Vec<_> = (0..len).map(|index| value(stamp(me, 0, index))).collect();
    let all: Vec<_> = (0..len)
        .map(|index| (0..size).map(|rank| value(stamp(rank, 0, index))).reduce(combine).unwrap())
        .collect();
    let case =
        format!("{reduction:?} of {len} {} in {place:?}, group {in_group}", std::any::type_name::<T>());

    let mut data = Buffer::new(comm, place, &own);
    either!(in_group, comm.all_reduce(data.view_mut(), reduction));
    assert!(data.to_vec() == all, "{case}");
    let mut data = Buffer::new(comm, place, &own);
    either!(in_group, comm.reduce(root, data.view_mut(), reduction));
    assert!(data.to_vec() == *if me == root { &all } else { &own }, "{case}");
    for counts in [vec![len / size; size], (0..size).map(|rank| len * rank / (size * size)).collect()] {
        let parts = Parts::counts(&counts);
        let (data, mut part) = (
            Buffer::new(comm, place, &own[..parts.total()]),
            Buffer::new(comm, place, &own[parts.range(me)]),
        );
        either!(in_group, comm.reduce_scatter(data.view(), &parts, part.view_mut(), reduction));
        assert!(part.to_vec() == all[parts.range(me)], "{case}");
    }
}

fn every_reduction(comm: &Comm) {
    let round = &mut 0;
    macro_rules! all_four {
        ($($T:ty: $value:expr, $add:expr, $mul:expr;)*) => {$(
            reductions::<$T>(comm, round, Reduction::Sum, $value, $add);
            reductions::<$T>(comm, round, Reduction::Product, $value, $mul);
            reductions::<$T>(comm, round, Reduction::Max, $value, <$T>::max);
            reductions::<$T>(comm, round, Reduction::Min, $value, <$T>::min);
        )*};
    }
    all_four! {
        i32: |bits| bits as i32, i32::wrapping_add, i32::wrapping_mul;
        u32: |bits| bits as u32, u32::wrapping_add, u32::wrapping_mul;
        i64: |bits| bits as i64, i64::wrapping_add, i64::wrapping_mul;
        u64: |bits| bits, u64::wrapping_add, u64::wrapping_mul;
        i8: |bits| bits as i8, i8::wrapping_add, i8::wrapping_mul;
        u16: |bits| bits as u16, u16::wrapping_add, u16::wrapping_mul;
        f16: |bits| f16::from((bits % 9) as i8 - 4), |a, b| a + b, |a, b| a * b;
        bf16: |bits| bf16::from((bits % 5) as i8 - 2), |a, b| a + b, |a, b| a * b;
        f32: |bits| (bits % 19) as f32 - 9.0, |a, b| a + b, |a, b| a * b;
        f64: |bits| (bits % 199) as f64 - 99.0, |a, b| a + b, |a, b| a * b;
    }
    for _ in 0..5 {
        reductions(
            comm,
            round,
            Reduction::Sum,
            |bits| Complex32::new((bits % 7) as f32, (bits % 5) as f32),
            |a, b| a + b,
        );
    }
}

#[test]
fn every_reduction_of_every_type() {
    on_ranks(4, every_reduction);
}

#[test]
fn reductions_past_the_limit_of_one_call_are_cut() {
    on_ranks_with(3, |options| options.cut_at(30_001), every_reduction);
}

#[test]
fn reductions_that_disagree_are_refused_on_all() {
    on_ranks(2, |comm| {
        let me = comm.rank();
        assert_refused(
            comm.all_reduce(&mut vec![0; 1 + me], Reduction::Sum),
            ErrorKind::Invalid,
            &["of 1 i32", "of 2 i32"],
        );
        assert_refused(
            comm.all_reduce(&mut [0], [Reduction::Max, Reduction::Min][me]),
            ErrorKind::Invalid,
            &["Max", "Min"],
        );
        assert_refused(
            comm.all_reduce(&mut [Complex32::ONE], Reduction::Max),
            ErrorKind::Invalid,
            &["complex"],
        );
        assert_refused(
            comm.reduce_scatter(&[0; 2], &[1, 1], &mut vec![0; 1 + me], Reduction::Sum),
            ErrorKind::Invalid,
            &["expects 2"],
        );
        assert_refused(
            comm.all_gather(&vec![0u8; 1 + me], &mut [0; 4]),
            ErrorKind::Invalid,
            &["all_gather", "1 byte", "2 bytes"],
        );
    });
}

#[test]
fn gathers_and_broadcasts() {
    on_ranks(4, |comm| {
        let (me, lens) = (comm.rank(), [5000, 0, 1, 70]);
        for (place, in_group) in PLACES.into_iter().flat_map(|place| [(place, false), (place, true)]) {
            let values = |rank, len| (0..len).map(|index| stamp(rank, 0, index)).collect::<Vec<_>>();
            let (own, mut all) =
                (Buffer::new(comm, place, &values(me, 9)), Buffer::new(comm, place, &[0; 36]));
            either!(in_group, comm.all_gather(own.view(), all.view_mut()));
            assert_eq!(all.to_vec(), [0, 1, 2, 3].map(|rank| values(rank, 9)).concat());
            let (own, mut all) =
                (Buffer::new(comm, place, &values(me, lens[me])), Buffer::new(comm, place, &[0; 5071]));
            either!(in_group, comm.all_gatherv(own.view(), all.view_mut(), &lens));
            assert!(all.to_vec() == [0, 1, 2, 3].map(|rank| values(rank, lens[rank])).concat());
            let mut data = Buffer::new(comm, place, &values(me, 900));
            either!(in_group, comm.broadcast(2, data.view_mut()));
            assert!(data.to_vec() == values(2, 900));
        }
    });
}

#[test]
fn parts_may_overlap_in_place_and_sizes_may_be_discovered() {
    on_ranks(3, |comm| {
        let (mut rng, me) = (rng(12), comm.rank());
        for (place, in_group) in PLACES.into_iter().flat_map(|place| [(place, false), (place, true)]) {
            let counts =
                [[(); 3]; 3].map(|row| row.map(|()| rng.random_range(0..3) * rng.random_range(0..4000usize)));
            let part =
                |from: usize, to: usize| (0..counts[from][to]).map(move |index| stamp(from, to, index));
            let (mut sent, expected): (Vec<_>, Vec<_>) = (
                (0..3).flat_map(|to| part(me, to)).collect(),
                (0..3).flat_map(|from| part(from, me)).collect(),
            );
            sent.resize(sent.len().max(expected.len()), 0);
            let (mut data, arriving) = (Buffer::new(comm, place, &sent), counts.map(|row| row[me]));

            let received = match in_group {
                true => Group::scope(|group| Ok(group.all_to_allv_discover(comm, data.view(), &counts[me])))
                    .unwrap()
                    .wait(),
                false => comm.all_to_allv_discover(data.view(), &counts[me]),
            };
            let received = received.unwrap();
            assert!(
                received.data.to_vec().unwrap() == expected
                    && received.from.iter().eq(Parts::counts(&arriving).iter())
            );
            let mut apart = vec![0; expected.len()];
            either!(in_group, comm.all_to_allv(data.view(), &counts[me], &mut apart, &arriving));
            either!(in_group, comm.all_to_allv_in_place(data.view_mut(), &counts[me], &arriving));
            assert!(apart == expected && data.to_vec()[..expected.len()] == expected);
        }
    });
}

#[test]
fn rows_of_arrays_are_exchanged_where_they_lie() {
    on_ranks(2, |comm| {
        let (me, mut recv) = (comm.rank(), Array2::zeros((2 + 4 * comm.rank(), 9)));
        let send = Array2::from_shape_fn((4, 7), |(row, col)| [me, row, col])
            .mapv(|[rank, row, col]| stamp(rank, row, col));
        let (from, to) = (
            View::try_from(send.slice(s![.., 1..6])).unwrap(),
            ViewMut::try_from(recv.slice_mut(s![.., 4..])).unwrap(),
        );
        comm.all_to_allv(
            from,
            Parts::counts(&[1, 3]).of_rows(),
            to,
            Parts::counts(&[1 + 2 * me; 2]).of_rows(),
        )
        .unwrap();
        let rows = 1 + 2 * me;
        assert_eq!(
            recv,
            Array2::from_shape_fn(recv.dim(), |(row, col)| if col < 4 {
                0
            } else {
                stamp(row / rows, me + row % rows, col - 3)
            })
        );
    });
}

#[test]
fn answers_go_back_to_the_rows_that_asked() {
    on_ranks(3, |comm| {
        let (mut rng, me) = (rng(comm.rank() as u64), comm.rank());
        for (place, in_group) in PLACES.into_iter().zip([false, false, true]) {
            let destinations: Vec<usize> = (0..200 * me).map(|_| rng.random_range(0..3)).collect();
            let asked: Vec<_> = (0..destinations.len()).map(|row| stamp(me, 0, row) as u32).collect();
            let rows = Buffer::new(comm, place, &asked);
            let rows = rows.view().matrix(asked.len(), 1);
            let routed = match in_group {
                true => Group::scope(|group| Ok(group.route_rows(comm, rows, &destinations))).unwrap().wait(),
                false => comm.route_rows(rows, &destinations),
            };
            let routed = routed.unwrap();
            let answers: Vec<_> =
                routed.rows.to_vec().unwrap().into_iter().flat_map(|row| [row.into(), me as u64]).collect();
            let answers = View::from(&answers).matrix(answers.len() / 2, 2);
            let returned = match in_group {
                true => {
                    Group::scope(|group| Ok(group.route_back(comm, &routed.trail, answers))).unwrap().wait()
                }
                false => comm.route_back(&routed.trail, answers),
            };
            let expected =
                asked.iter().zip(&destinations).flat_map(|(&row, &rank)| [row.into(), rank as u64]);
            assert!(returned.unwrap().to_vec().unwrap().into_iter().eq(expected));
            assert_refused(
                comm.route_back(&routed.trail, answers.block(1.., ..)),
                ErrorKind::Invalid,
                &["to send back"],
            );
        }
    });
}

#[test]
fn a_barrier_in_a_group_holds_all_ranks() {
    on_ranks(3, |comm| {
        let (side, mut group) = (comm.split(0, 0).unwrap(), Group::new());
        group.barrier(comm);
        if comm.rank() == 2 {
            side.barrier().unwrap();
            return group.run().unwrap();
        }
        let flight = group.launch();
        assert_eq!(flight.wait_timeout(std::time::Duration::from_millis(50)), rankweave::Status::InProgress);
        side.barrier().unwrap();
        flight.wait().unwrap();
    });
}

#[test]
fn the_examples_check_their_own_results() {
    // cargo puts them beside the folder of this binary, and so does pack-gpu-suite.
    let folder = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples");
    for (name, words) in [
        ("adopt", "both products are right"),
        ("stencil", "summed error"),
        ("graph_stencil", "summed error"),
        ("experts", "all sums are right"),
        ("particles", "are with their owners"),
        ("purification", "200.000000 electrons"),
    ] {
        assert!(folder.join(name).exists(), "build the examples first: cargo build --examples");
        for ranks in ["1", "3"] {
            let output =
                Command::new(launcher()).args(["-n", ranks]).arg(folder.join(name)).output().unwrap();
            assert!(
                output.status.success()
                    && String::from_utf8_lossy(&output.stdout).matches(words).count() == 1,
                "{output:?}"
            );
        }
    }
    let output = Command::new(folder.join("vector_add")).args(["0"; 4]).output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).matches("sum right").count() == 4,
        "{output:?}"
    );
}
