//! Distributed arrays of any number of dimensions, against a serial model.

use std::fmt::Debug;

use rand::Rng;
use rand::rngs::SmallRng;
use rankweave::ndarray::{Array2, Array3, ArrayD, Axis, ShapeBuilder, s};
use rankweave::num_complex::Complex64;
use rankweave::{
    Comm, Decomposition, DistArray, DistArrayMut, DistMatrix, Element, ErrorKind, Gemm, Group, NdView,
    NdViewMut, PreparedGroup, Reduction,
};

use crate::data::{any_layout, assert_holds, assert_refused, product, rng, whole_matrix};
use crate::nd_data::{Cut, Stored, any_permutation, any_shape, noise};
use crate::ranks::{first_seed, on_ranks};

/// Ends a group in one of the three ways that fuse or do not.
fn run(comm: &Comm, group: Group<'_>, way: u64) {
    if way.is_multiple_of(3) {
        return group.run().unwrap();
    }
    let mut prepared = group.prepare().unwrap();
    if way % 3 == 1 || prepared.can_be_enqueued().is_err() {
        return prepared.run().unwrap();
    }
    let mut stream = comm.device().stream().unwrap();
    // SAFETY: nothing uses the memory until the run has ended.
    unsafe { prepared.enqueue(&mut stream) }.unwrap();
    prepared.wait().unwrap();
}

/// Numbers that all ranks share, and numbers of this rank's own.
fn generators(comm: &Comm, seed: u64) -> (SmallRng, SmallRng) {
    (rng(seed), rng(seed << 8 | 128 | comm.rank() as u64))
}

fn any_ghosts(rng: &mut SmallRng, cut: &Cut, widest: usize) -> Vec<usize> {
    let axes = cut.indices[0].len();
    let is_in_order = cut.indices.iter().flatten().all(|own| own.windows(2).all(|two| two[1] == two[0] + 1));
    (0..axes).map(|_| if is_in_order && axes < 5 { rng.random_range(0..=widest) } else { 0 }).collect()
}

fn redistribute<T: Element + Debug>(comm: &Comm, seed: u64) {
    let ((mut shared, mut own), me) = (generators(comm, seed), comm.rank());
    let shape = any_shape(&mut shared);
    let (whole, axes) = (noise::<T>(&mut shared, &shape), any_permutation(&mut shared, shape.len()));
    let permuted = whole.clone().permuted_axes(&axes[..]);
    let from = Cut::any(&mut shared, comm.size(), &shape);
    let to = Cut::any(&mut shared, comm.size(), permuted.shape());
    let [from_ghosts, to_ghosts] =
        [&from, &to].map(|cut| any_ghosts(&mut shared, cut, usize::from(shape.len() != 2)));

    let sent = from.piece(&mut own, me, &whole, &from_ghosts);
    let mut expected = to.piece(&mut own, me, &noise(&mut shared, permuted.shape()), &to_ghosts);
    let (source, mut target) = (Stored::new(comm, &mut own, &sent), Stored::new(comm, &mut own, &expected));
    let array = DistArray::with_ghosts(comm, &from.decomposition, &from_ghosts, source.view()).unwrap();
    let array = array.permuted_axes(&axes).unwrap();
    let mut result =
        DistArrayMut::with_ghosts(comm, &to.decomposition, &to_ghosts, target.view_mut()).unwrap();
    if seed.is_multiple_of(7) {
        result.assign(array).unwrap();
    } else {
        let mut group = Group::new();
        group.redistribute(array, result);
        run(comm, group, seed);
    }
    to.fill(me, &permuted, &to_ghosts, &mut expected);
    target.assert_holds(&expected, &format!("seed {seed}"));
    source.assert_holds(&sent, &format!("the source of seed {seed}"));
}

fn random_redistributions(ranks: usize, count: u64) {
    on_ranks(ranks, |comm| {
        let types = [
            redistribute::<u8>,
            redistribute::<f32>,
            redistribute::<[u16; 3]>,
            redistribute::<u64>,
            redistribute::<Complex64>,
        ];
        for seed in first_seed()..first_seed() + count {
            types[seed as usize % types.len()](comm, seed + 1000 * ranks as u64);
        }
    });
}

#[test]
fn any_array_is_redistributed_among_four_ranks() {
    random_redistributions(4, 90);
}

#[test]
fn any_array_is_redistributed_among_three_ranks() {
    random_redistributions(3, 45);
}

#[test]
fn any_array_is_transposed_on_one_rank() {
    random_redistributions(1, 45);
}

#[test]
fn ghost_cells_get_their_neighbours_with_corners() {
    on_ranks(4, |comm| {
        for seed in first_seed()..first_seed() + 75 {
            let ((mut shared, mut own), me) = (generators(comm, seed), comm.rank());
            let shape =
                Vec::from_iter(any_shape(&mut shared).into_iter().take(4).map(|len| len >> (seed % 3)));
            let (whole, cut) = (noise::<f64>(&mut shared, &shape), Cut::blocks(&mut shared, 4, &shape));
            let ghosts = any_ghosts(&mut shared, &cut, 3);
            let periodic = Vec::from_iter(shape.iter().map(|_| shared.random::<bool>()));
            let mut expected = cut.piece(&mut own, me, &whole, &ghosts);
            let mut field = Stored::new(comm, &mut own, &expected);

            let mut array =
                DistArrayMut::with_ghosts(comm, &cut.decomposition, &ghosts, field.view_mut()).unwrap();
            if seed % 4 == 0 {
                array.exchange_halo(&periodic).unwrap();
            } else {
                let mut group = Group::new();
                group.exchange_halo(array, &periodic);
                run(comm, group, seed / 3);
            }

            let start = cut.decomposition.piece_start(me);
            for (at, value) in expected.indexed_iter_mut() {
                let global = |axis: usize| {
                    let (index, len) =
                        ((start[axis] + at[axis]) as i64 - ghosts[axis] as i64, shape[axis] as i64);
                    index
                        .checked_rem_euclid(len)
                        .filter(|&it| periodic[axis] || it == index)
                        .map(|it| it as usize)
                };
                if let Some(index) = (0..shape.len()).map(global).collect::<Option<Vec<_>>>() {
                    *value = whole[&index[..]];
                }
            }
            assert!(
                cut.indices[me]
                    .iter()
                    .zip(start)
                    .all(|(own, start)| own.first().is_none_or(|&it| it == start))
            );
            field.assert_holds(&expected, &format!("seed {seed}"));
        }
    });
}

#[test]
fn any_view_is_sent_received_and_reduced() {
    on_ranks(3, |comm| {
        for seed in first_seed()..first_seed() + 48 {
            let ((mut shared, mut own), me) = (generators(comm, seed), comm.rank());
            let shape = any_shape(&mut shared);
            let all = [(); 3].map(|()| noise::<u32>(&mut shared, &shape));
            let [sent, mut received, mut summed] = [(); 3].map(|()| Stored::new(comm, &mut own, &all[me]));
            let root = (seed % 2 == 0).then_some(1);

            let mut group = Group::new();
            group.send_array(comm, (me + 1) % 3, 0, sent.view());
            group.recv_array(comm, (me + 2) % 3, 0, received.view_mut());
            match (root, seed % 8 < 2) {
                (Some(root), true) => comm.reduce_array(root, summed.view_mut(), Reduction::Sum).unwrap(),
                (None, true) => comm.all_reduce_array(summed.view_mut(), Reduction::Sum).unwrap(),
                (Some(root), false) => {
                    drop(group.reduce_array(comm, root, summed.view_mut(), Reduction::Sum))
                }
                (None, false) => drop(group.all_reduce_array(comm, summed.view_mut(), Reduction::Sum)),
            }
            run(comm, group, seed);

            let sum = ArrayD::from_shape_fn(&shape[..], |at| {
                all.iter().fold(0u32, |sum, it| sum.wrapping_add(it[&at]))
            });
            received.assert_holds(&all[(me + 2) % 3], &format!("seed {seed}"));
            summed.assert_holds(
                if root.is_none_or(|root| root == me) { &sum } else { &all[me] },
                &format!("seed {seed}"),
            );
        }
    });
}

#[test]
fn a_face_of_an_ndarray_matches_a_plain_receive() {
    on_ranks(2, |comm| {
        let cube = noise::<u16>(&mut rng(5), &[9, 7, 5]);
        let (face, mut flat) = (cube.slice(s![..;-2, 1.., 3]).reversed_axes(), vec![0; 30]);
        let mut group = Group::new();
        group.send_array(comm, 1 - comm.rank(), 0, face);
        group.recv(comm, 1 - comm.rank(), 0, &mut flat);
        group.run().unwrap();
        assert_eq!(flat, Vec::from_iter(face.iter().copied()));
    });
}

#[test]
fn a_prepared_transpose_lends_its_arrays_between_runs() {
    on_ranks(2, |comm| {
        let (shape, me) = ([6, 4, 40], comm.rank());
        let [by_x, by_y] = [0, 1].map(|axis| Decomposition::along(&shape, axis, 2).unwrap());
        let arrays = (Array3::<i64>::zeros((3, 4, 40)), Array3::<i64>::zeros((6, 2, 40).f()));
        let mut transpose = PreparedGroup::over(arrays, |group, (from, to)| {
            group.redistribute(
                DistArray::new(comm, &by_x, NdViewMut::from(from))?,
                DistArrayMut::new(comm, &by_y, to)?,
            );
            Ok(())
        })
        .unwrap();
        for step in 0..3 {
            let whole = noise::<i64>(&mut rng(step), &shape);
            transpose.buffers_mut().unwrap().0.assign(&whole.slice(s![3 * me..3 * me + 3, .., ..]));
            transpose.run().unwrap();
            assert_eq!(transpose.buffers_mut().unwrap().1, whole.slice(s![.., 2 * me..2 * me + 2, ..]));
        }
    });
}

#[test]
fn an_array_is_transposed_in_place() {
    on_ranks(2, |comm| {
        let (whole, me) = (noise::<u64>(&mut rng(6), &[80, 80]), comm.rank());
        let cut = Decomposition::along(&[80, 80], 0, 2).unwrap();
        for way in 0..3 {
            let mut rows = whole.slice(s![40 * me..40 * me + 40, ..]).to_owned();
            let (start, device) = (rows.as_mut_ptr(), comm.device());
            // SAFETY: as a C program would, it names the memory twice, for one call.
            let from = unsafe { NdView::from_raw_parts(device, start, &[40, 80], &[640, 8]) }.unwrap();
            let to = unsafe { NdViewMut::from_raw_parts(device, start, &[40, 80], &[640, 8]) }.unwrap();
            let (from, mut group) = (DistArray::new(comm, &cut, from).unwrap(), Group::new());
            group.redistribute(
                from.permuted_axes(&[1, 0]).unwrap(),
                DistArrayMut::new(comm, &cut, to).unwrap(),
            );
            run(comm, group, way);
            assert_eq!(rows, whole.t().slice(s![40 * me..40 * me + 40, ..]));
        }
    });
}

#[test]
fn arrays_are_operands_of_gemm_and_matrices_are_arrays() {
    on_ranks(4, |comm| {
        for seed in first_seed()..first_seed() + 12 {
            let ((mut shared, mut own), me) = (generators(comm, seed), comm.rank());
            let [m, n, k] = [(); 3].map(|()| shared.random_range(1..50));
            let [a, b] = [[m, k], [k, n]].map(|shape| whole_matrix::<f64>(&mut shared, shape));
            let c = product(&a, &b);
            let wholes = [a, b, Array2::from_elem((m, n), f64::NAN)].map(Array2::into_dyn);
            let cuts = wholes.each_ref().map(|whole| Cut::blocks(&mut shared, 4, whole.shape()));
            let ghosts = [1, seed as usize % 2];
            let [a, b, mut result] = [0, 1, 2].map(|index| {
                let piece = cuts[index].piece(&mut own, me, &wholes[index], &ghosts);
                let mut ordered = ArrayD::zeros(piece.raw_dim().set_f(shared.random()));
                ordered.assign(&piece);
                ordered
            });
            let [a, b] = [(0, &a), (1, &b)].map(|(index, piece)| {
                DistArray::with_ghosts(comm, &cuts[index].decomposition, &ghosts, piece).unwrap()
            });
            let mut result =
                DistArrayMut::with_ghosts(comm, &cuts[2].decomposition, &ghosts, &mut result).unwrap();
            Gemm::new().run(a.matrix().unwrap(), b.matrix().unwrap(), result.matrix_mut().unwrap()).unwrap();

            let mut matrix = DistMatrix::<f64>::zeros(comm, &any_layout(&mut shared, 4, [m, n])).unwrap();
            DistArrayMut::from(&mut matrix).assign(&result).unwrap();
            assert_holds(&matrix, &c);
            let mut transposed = DistMatrix::<f64>::zeros(comm, &any_layout(&mut shared, 4, [n, m])).unwrap();
            DistArrayMut::from(&mut transposed).assign(matrix.view().t()).unwrap();
            assert_holds(&transposed, &c.reversed_axes());
        }
    });
}

#[test]
fn pieces_of_any_lengths_are_joined() {
    on_ranks(3, |comm| {
        let (whole, me) = (noise::<i32>(&mut rng(7), &[2, 7, 3]), comm.rank());
        let piece = whole.slice_axis(Axis(1), [0..5, 5..5, 5..7][me].clone().into());
        let joined = DistArray::join(comm, 1, piece).unwrap();
        let on_last = Decomposition::of_lengths(&[&[0, 0, 2][..], &[7], &[3]]).unwrap();
        let mut all = ArrayD::zeros(on_last.piece_shape(me));
        DistArrayMut::new(comm, &on_last, &mut all).unwrap().assign(joined).unwrap();
        assert_eq!(all, whole.slice_axis(Axis(0), (..[0, 0, 2][me]).into()));
    });
}

#[test]
fn arrays_that_do_not_fit_are_refused_on_all_ranks() {
    on_ranks(2, |comm| {
        fn refused<T: Debug>(outcome: rankweave::Result<T>, words: &[&str]) {
            assert_refused(outcome, ErrorKind::Invalid, words);
        }
        let (me, cut) = (comm.rank(), Decomposition::along(&[4, 6], 0, 2).unwrap());
        let (piece, mut other) = (Array2::<f64>::zeros((2, 6)), Array2::<f64>::zeros((2, 6)));
        refused(DistArray::new(comm, &cut, piece.slice(s![.., me..])), &["rank 1", "[2, 5]", "[2, 6]"]);
        refused(DistArray::with_ghosts(comm, &cut, &[0, 1], &piece), &["ghost cells is [2, 8]"]);
        refused(DistArray::with_ghosts(comm, &cut, &[0], &piece), &["one width for each of 2 axes"]);
        refused(
            DistArray::new(comm, &Decomposition::along(&[6, 6], 0, 3).unwrap(), &piece),
            &["needs 3 ranks"],
        );
        let uneven = Decomposition::of_lengths(&[&[2 + me, 2][..], &[6]]).unwrap();
        refused(DistArray::new(comm, &uneven, &piece), &["disagree"]);
        refused(DistArray::join(comm, 0, piece.slice(s![.., me..])), &["as long along axis 1"]);
        refused(DistArray::join(comm, 2 * me, &piece), &["no axis 2"]);
        refused(Decomposition::even(&[4, 6], &[0, 1]), &["grid of [0, 1]"]);
        refused(Decomposition::even(&[1 << 40, 1 << 40], &[1, 1]), &["too large"]);

        let array = DistArray::new(comm, &cut, &piece).unwrap();
        let mut target = DistArrayMut::new(comm, &cut, &mut other).unwrap();
        refused(array.clone().permuted_axes(&[0, 0]), &["not a permutation"]);
        refused(
            target.assign(array.clone().permuted_axes(&[me, 1 - me]).unwrap()),
            &["rank 1", "[6, 4]", "[4, 6]"],
        );
        refused(target.exchange_halo(&[true]), &["each of 2 axes"]);
        refused(target.exchange_halo(&[true, me == 0]), &["disagree"]);
        let mut group = Group::new();
        group.exchange_halo(&mut target, &[true, me == 0]);
        refused(group.prepare(), &["disagree"]);
        let spaced = DistArray::join(comm, 0, piece.slice(s![.., ..;2])).unwrap();
        refused(spaced.matrix(), &["row-major"]);
        refused(array.matrix().unwrap().layout().clone().starting_at([0, 0]), &["not block-cyclic"]);
        target.assign(array).unwrap();

        let (start, device) = (other.as_mut_ptr(), comm.device());
        // SAFETY: both are refused.
        refused(unsafe { NdViewMut::from_raw_parts(device, start, &[2, 3], &[8, 8]) }, &["overlap"]);
        refused(unsafe { NdViewMut::from_raw_parts(device, start, &[3], &[isize::MIN]) }, &["overflow"]);
    });
}
