//! The check of a product: what it finds, and what it must let pass.

use rand::Rng;
use rankweave::ndarray::Array2;
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{Comm, ErrorKind, Gemm, Method, Result, Scalar};

use crate::data::{any_layout, assert_refused, rng};
use crate::exact::{Data, distributed, is_double};
use crate::int8::any_schedule;
use crate::ranks::{on_ranks, on_ranks_with};

/// Checks `c` as the product of `a` and `b`, in any layouts and memories.
fn check<T: Scalar>(comm: &Comm, seed: u64, matrices: [&Array2<T>; 3]) -> Result<f64> {
    let mut rng = rng(seed);
    let [a, b, c] = matrices.map(|whole| {
        distributed(comm, &any_layout(&mut rng, comm.size(), whole.dim().into()), whole, rng.random())
    });
    Gemm::new().check(&a, &b, &c)
}

/// The product, summed in double precision.
fn right<T: Scalar>(a: &Array2<T>, b: &Array2<T>) -> Array2<T> {
    crate::data::product(&a.mapv(T::widen), &b.mapv(T::widen)).mapv(T::narrow)
}

/// The manual says that it finds an error of 30 (√k + √n + 8) u times the norm of the row of |A||B|, for uniform data.
#[test]
fn a_single_wrong_entry_is_found_and_placed() {
    fn inject<T: Scalar>(comm: &Comm, data: Data) {
        let (mut rng, [m, n, k]) = (rng(1), [23, 37, 300]);
        let [a, b] = data.operands::<T>(&mut rng, [m, n, k]);
        let (c, sizes) = (right(&a, &b), a.mapv(|x| x.widen().norm()).dot(&b.mapv(|x| x.widen().norm())));
        assert!(check(comm, 0, [&a, &b, &c]).unwrap() < 1e-6);
        let unit = if is_double::<T>() { f64::EPSILON } else { f32::EPSILON.into() } / 2.0;
        for [i, j] in [[0, 0], [m - 1, n - 1], [rng.random_range(0..m), rng.random_range(0..n)]] {
            let norm = sizes.row(i).iter().fold(0.0, |norm: f64, &size| norm.hypot(size));
            let error = 30.0 * ((k as f64).sqrt() + (n as f64).sqrt() + 8.0) * unit * norm;
            let mut wrong = c.clone();
            wrong[[i, j]] +=
                T::narrow(if T::TYPE.is_complex() { Complex64::I * error } else { error.into() });
            assert_refused(
                check(comm, rng.random(), [&a, &b, &wrong]),
                ErrorKind::Verification,
                &[&format!("wrong in row {i}:")],
            );
            wrong[[i, j]] = T::narrow(f64::NAN.into());
            assert_refused(check(comm, rng.random(), [&a, &b, &wrong]), ErrorKind::Verification, &["NaN"]);
        }
    }
    on_ranks_with(
        4,
        |options| options.cut_at(6400),
        |comm| {
            inject::<f32>(comm, Data::Uniform);
            inject::<f64>(comm, Data::Graded(600.0));
            inject::<Complex32>(comm, Data::Graded(40.0));
            inject::<Complex64>(comm, Data::Uniform);
        },
    );
}

#[test]
fn a_small_row_is_judged_by_its_own_size() {
    on_ranks(2, |comm| {
        let [mut a, b] = Data::Uniform.operands::<f64>(&mut rng(2), [6, 9, 50]);
        a.row_mut(4).mapv_inplace(|value| value * 1e-100);
        let mut c = right(&a, &b);
        c[[4, 2]] *= 1.0 + 1e-9;
        assert_refused(check(comm, 1, [&a, &b, &c]), ErrorKind::Verification, &["row 4"]);
    });
}

#[test]
fn rows_of_a_tall_result_share_entries() {
    on_ranks(3, |comm| {
        let [a, b] = Data::Uniform.operands::<f64>(&mut rng(3), [140_000, 2, 2]);
        let mut c = right(&a, &b);
        assert!(check(comm, 2, [&a, &b, &c]).unwrap() < 1e-15);
        c[[139_999, 1]] += 1e-11;
        assert_refused(check(comm, 2, [&a, &b, &c]), ErrorKind::Verification, &["rows 139998 to 139999"]);
    });
}

/// A plain loop is the least accurate way that a library sums.
#[test]
fn a_long_sum_that_drifts_and_then_cancels_passes() {
    on_ranks(2, |comm| {
        const K: usize = 600_000;
        let a = Array2::from_elem((1, K), 0.1);
        let b = Array2::from_shape_fn((K, 1), |(inner, _)| if inner < K / 3 { 0.7 } else { -0.35 });
        let c = crate::data::product(&a, &b);
        assert!(check(comm, 3, [&a, &b, &c]).is_ok());
        assert_refused(check(comm, 3, [&a, &b, &(c + 1e-4)]), ErrorKind::Verification, &["row 0"]);
    });
}

/// With these columns B x is nearly 0, while each column of C has drifted by its own amount.
#[test]
fn drifts_pass_even_if_the_columns_cancel() {
    on_ranks(1, |comm| {
        for (k, row) in [
            (16384, &[0.4, 0.7, 0.8, 0.9, 0.4, 0.5, 0.1, 0.3][..]),
            (65536, &[0.9, -0.6]),
            (262_144, &[0.4, -0.3]),
        ] {
            let (a, b) =
                (Array2::from_elem((1, k), 0.1), Array2::from_shape_fn((k, row.len()), |(_, j)| row[j]));
            check(comm, 4, [&a, &b, &crate::data::product(&a, &b)]).unwrap();
        }
    });
}

#[test]
fn right_results_pass_for_every_kind_of_data_and_method() {
    fn run<T: Scalar>(comm: &Comm) {
        let mut rng = rng(4);
        for (data, method) in
            Data::TAME.into_iter().flat_map(|data| [(data, Method::Native), (data, Method::Int8)])
        {
            let sizes @ [m, n, _] =
                [rng.random_range(1..20), rng.random_range(1..20), rng.random_range(1..900)];
            let ([a, b], [c, factors]) =
                (data.operands::<T>(&mut rng, sizes), Data::Uniform.operands::<T>(&mut rng, [m, 2, n]));
            let [a, b, mut c] = [a, b, c].map(|whole| {
                distributed(comm, &any_layout(&mut rng, 2, whole.dim().into()), &whole, rng.random())
            });
            let gemm = Gemm::new().method(method).alpha(factors[[0, 0]]).beta(if rng.random() {
                factors[[0, 1]]
            } else {
                T::zero()
            });
            let outcome = any_schedule(gemm, &mut rng, 2, 40).run_checked(&a, &b, &mut c);
            assert!(outcome.is_ok(), "{data:?} by {method} in {}: {outcome:?}", T::TYPE);
        }
    }
    on_ranks(2, |comm| {
        run::<f32>(comm);
        run::<Complex64>(comm);
    });
}
