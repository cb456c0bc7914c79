use rand::{Rng, rngs::SmallRng};
use rankweave::ndarray::{Array2, s};
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{Comm, DistMatrix, ErrorKind, Gemm, Grid, Layout, Op, Runtime, Scalar, Strategy};

use crate::data::{any_layout, apply, assert_holds, assert_refused, product, rng, whole, whole_matrix};
use crate::ranks::{on_bare_ranks, on_ranks, on_ranks_with, setups};

const OPS: [Op; 3] = [Op::N, Op::T, Op::C];

fn spread<T: Scalar>(comm: &Comm, whole: &Array2<T>, block: usize, grid: [usize; 2]) -> DistMatrix<T> {
    let layout =
        Layout::block_cyclic(whole.dim().into(), [block; 2], Grid::new(grid[0], grid[1]).unwrap()).unwrap();
    DistMatrix::from_global(comm, &layout, whole.view()).unwrap()
}

/// One product of random shape, factors and layouts, on a part of each matrix.
fn random_product<T: Scalar>(comm: &Comm, rng: &mut SmallRng, [op_a, op_b]: [Op; 2]) {
    let [m, n, k] = [(); 3].map(|()| rng.random_range(1..45));
    let (alpha, beta): (T, T) = (whole(rng), whole(rng));
    let (margin, shared_seed, is_lined_up) = (rng.random_range(0..2) * 5, rng.random(), rng.random_bool(0.5));
    let mut matrix = |[rows, cols]: [usize; 2]| {
        let whole = whole_matrix::<T>(rng, [margin + rows, cols + margin]);
        let mut choices = crate::data::rng(if is_lined_up { shared_seed } else { rng.random() });
        let layout = any_layout(&mut choices, comm.size(), whole.dim().into());
        (
            DistMatrix::from_global(comm, &layout, whole.view()).unwrap(),
            whole.slice(s![margin.., ..cols]).to_owned(),
            whole,
        )
    };
    let ((on_a, a, _), (on_b, b, _)) = (matrix(op_a.shape([m, k])), matrix(op_b.shape([k, n])));
    let (mut on_c, c, mut expected) = matrix([m, n]);
    let gemm = Gemm::new().alpha(alpha).beta(beta).op_a(op_a).op_b(op_b).panel(rng.random_range(2..30));
    let [view_a, view_b] =
        [(&on_a, &a), (&on_b, &b)].map(|(on, part)| on.view().block(margin.., ..part.ncols()));
    let residual = gemm.run_checked(view_a, view_b, on_c.view_mut().block(margin.., ..n)).unwrap();
    assert!(residual < 1e-14);
    let mut result = product(&apply(op_a, &a), &apply(op_b, &b));
    result.zip_mut_with(&c, |sum, &old| *sum = alpha * *sum + beta * old);
    expected.slice_mut(s![margin.., ..n]).assign(&result);
    assert_holds(&on_c, &expected);
}

/// Every type with every pair of ops.
fn random_products(comm: &Comm) {
    let mut rng = rng(comm.size() as u64);
    for ops in OPS.into_iter().flat_map(|a| OPS.map(|b| [a, b])) {
        random_product::<f32>(comm, &mut rng, ops);
        random_product::<f64>(comm, &mut rng, ops);
        random_product::<Complex32>(comm, &mut rng, ops);
        random_product::<Complex64>(comm, &mut rng, ops);
    }
}

#[test]
fn random_products_on_one_rank() {
    on_ranks(1, random_products);
}

#[test]
fn random_products_on_four_ranks() {
    on_ranks(4, random_products);
}

#[test]
fn random_products_on_six_ranks() {
    on_ranks(6, random_products);
}

#[test]
fn panels_and_tiles_past_the_limit_of_one_call_are_cut() {
    on_ranks_with(3, |options| options.cut_at(300), random_products);
}

/// The CPU copies a large transposed A, in slabs. These sizes leave a short one on both axes.
#[test]
fn a_large_a_is_transposed_on_any_threads() {
    fn check<T: Scalar>(comm: &Comm, [op_a, op_b]: [Op; 2], beta: T) {
        let (mut rng, [m, n, k]) = (rng(8), [2070, 17, 535]);
        let [a, b, c] = [[k, m], op_b.shape([k, n]), [m, n]].map(|shape| whole_matrix::<T>(&mut rng, shape));
        let [on_a, on_b, mut on_c] = [&a, &b, &c].map(|whole| spread(comm, whole, 64, [1, 1]));
        let gemm = Gemm::new().op_a(op_a).op_b(op_b).beta(beta).panel(k);
        gemm.run(&on_a, &on_b, &mut on_c).unwrap();
        let mut expected = product(&apply(op_a, &a), &apply(op_b, &b));
        expected.zip_mut_with(&c, |sum, &old| *sum += beta * old);
        assert_holds(&on_c, &expected);
    }
    on_bare_ranks(1, || {
        let runtime = Runtime::start(&setups()[0]).unwrap();
        for threads in [1, 3] {
            let comm = runtime.world(&setups()[0].clone().threads(threads)).unwrap();
            check(&comm, [Op::T, Op::N], 0.0f64);
            check(&comm, [Op::C, Op::T], Complex32::new(2.0, -1.0));
        }
    });
}

#[test]
fn factors_of_zero_hide_nan() {
    on_ranks(4, |comm| {
        let mut rng = rng(5);
        let [a, b, c] = [[20, 33], [33, 17], [20, 17]].map(|shape| whole_matrix::<f64>(&mut rng, shape));
        let on = |whole: &Array2<f64>| spread(comm, whole, 4, [2, 2]);
        let nan = |like: &Array2<f64>| on(&like.mapv(|_| f64::NAN));

        let mut result = nan(&c);
        Gemm::new().panel(5).run_checked(&on(&a), &on(&b), &mut result).unwrap();
        assert_holds(&result, &product(&a, &b));
        let mut result = on(&c);
        Gemm::new().alpha(0.0).beta(3.0).run_checked(&nan(&a), &nan(&b), &mut result).unwrap();
        assert_holds(&result, &(3.0 * &c));
        let mut result = nan(&c);
        Gemm::new().alpha(0.0).run_checked(&nan(&a), &nan(&b), &mut result).unwrap();
        assert_holds(&result, &(0.0 * &c));
    });
}

#[test]
fn empty_and_tiny_matrices_leave_ranks_with_nothing() {
    on_ranks(6, |comm| {
        let (mut rng, beta) = (rng(6), Complex32::new(2.0, -1.0));
        for [m, n, k] in [[9, 8, 0], [0, 8, 5], [9, 0, 5], [0, 0, 0], [1, 1, 1], [3, 2, 40], [30, 1, 2]] {
            let [a, b, c] = [[m, k], [k, n], [m, n]].map(|shape| whole_matrix::<Complex32>(&mut rng, shape));
            let [on_a, on_b, mut on_c] = [&a, &b, &c].map(|whole| spread(comm, whole, 4, [3, 2]));
            Gemm::new().beta(beta).run_checked(&on_a, &on_b, &mut on_c).unwrap();
            assert_holds(&on_c, &(product(&a, &b) + c.mapv(|old| beta * old)));
        }
    });
}

#[test]
fn sub_matrices_leave_the_rest_of_c_alone() {
    on_ranks(8, |comm| {
        let mut rng = rng(7);
        let [a, b, mut c] = [(); 3].map(|()| whole_matrix::<f64>(&mut rng, [1280, 1280]));
        let [on_a, on_b, mut on_c] = [&a, &b, &c].map(|whole| spread(comm, whole, 32, [2, 4]));
        for strategy in [Strategy::Auto, Strategy::KeepA, Strategy::KeepB, Strategy::KeepC] {
            let (part_a, part_b) = (on_a.view().block(..512, 544..), on_b.view().block(512..544, 544..));
            Gemm::new()
                .op_b(Op::T)
                .beta(1.0)
                .strategy(strategy)
                .run(part_a, part_b, on_c.view_mut().block(..512, 512..544))
                .unwrap();
        }
        let sum =
            product(&a.slice(s![..512, 544..]).to_owned(), &b.slice(s![512..544, 544..]).t().to_owned());
        c.slice_mut(s![..512, 512..544]).scaled_add(4.0, &sum);
        assert_holds(&on_c, &c);
    });
}

#[test]
fn one_matrix_can_be_both_operands() {
    on_ranks(4, |comm| {
        // Large enough for the CPU's background thread.
        let a = whole_matrix::<f64>(&mut rng(8), [230, 5000]);
        let (on_a, mut on_c) =
            (spread(comm, &a, 64, [2, 2]), spread(comm, &Array2::zeros((230, 230)), 64, [2, 2]));
        Gemm::new().op_b(Op::T).panel(700).run(&on_a, &on_a, &mut on_c).unwrap();
        assert_holds(&on_c, &a.dot(&a.t()));
    });
}

#[test]
fn f32_keeps_all_its_bits() {
    on_ranks(1, |comm| {
        // TF32 would round the last bit of these away.
        let a = Array2::from_shape_fn((256, 256), |(i, j)| 1.0 + (i + j) as f32 * f32::EPSILON);
        let [on_a, on_b, mut on_c] =
            [&a, &Array2::eye(256), &a].map(|whole| spread(comm, whole, 256, [1, 1]));
        Gemm::new().alpha(2.0).run(&on_a, &on_b, &mut on_c).unwrap();
        assert_holds(&on_c, &(2.0 * a));
    });
}

#[test]
fn a_result_that_is_not_finite_fails_its_check() {
    on_ranks(2, |comm| {
        let on = |value: f32| {
            spread(
                comm,
                &Array2::from_shape_fn((6, 6), |at| if at == (5, 5) { value } else { 1.0 }),
                2,
                [1, 2],
            )
        };
        assert_refused(
            Gemm::new().run_checked(&on(1e30), &on(1e30), &mut on(0.0)),
            ErrorKind::Verification,
            &["NaN or infinity"],
        );
        assert_refused(
            Gemm::new().run_checked(&on(1.0), &on(f32::NAN), &mut on(0.0)),
            ErrorKind::Invalid,
            &["B holds NaN"],
        );
    });
}

#[test]
fn shapes_and_settings_that_disagree_are_refused_on_all() {
    on_ranks(2, |comm| {
        let on = |shape| spread(comm, &Array2::<f64>::ones(shape), 2, [2, 1]);
        let (a, b) = (on((3, 4)), on((4, 5)));
        assert_refused(
            Gemm::new().run(&a, &a, &mut on((3, 4))),
            ErrorKind::Invalid,
            &["3x4", "4 and 3 differ"],
        );
        assert_refused(Gemm::new().run(&a, &b, &mut on((5, 3))), ErrorKind::Invalid, &["3x5", "5x3"]);
        assert_refused(
            Gemm::new().alpha(comm.rank() as f64).run(&a, &b, &mut on((3, 5))),
            ErrorKind::Invalid,
            &["disagree"],
        );
    });
}

#[test]
fn little_memory_narrows_the_panels_and_sends_copies_to_the_host() {
    on_ranks_with(
        4,
        |options| options.device_memory(3 * 80_128 + 20_000),
        |comm| {
            let mut rng = rng(9);
            let [a, b, c] = [(); 3].map(|()| whole_matrix::<f64>(&mut rng, [200, 200]));
            let [on_a, on_b, mut on_c] = [&a, &b, &c].map(|whole| spread(comm, whole, 10, [2, 2]));
            Gemm::new().op_a(Op::T).run(&on_a, &on_b, &mut on_c).unwrap();
            assert_holds(&on_c, &a.t().dot(&b));
            Gemm::new().run(&on_a, &on_b, &mut on_c).unwrap();
            assert_holds(&on_c, &a.dot(&b));
        },
    );
}
