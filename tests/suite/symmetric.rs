//! Rank-k updates, and products with a symmetric or Hermitian matrix.

use rand::{Rng, rngs::SmallRng};
use rankweave::ndarray::Array2;
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{
    Comm, DistMatrix, DistViewMut, ErrorKind, Gemm, Grid, Layout, Method, Op, Scalar, Side, Strategy,
    Triangle,
};

use crate::data::{any_layout, apply, assert_holds, assert_refused, product, rng, whole, whole_matrix};
use crate::ranks::{first_seed, on_ranks, on_ranks_with};

/// A matrix in any layout, memory and storage order.
struct Spread<T> {
    stored: DistMatrix<T>,
    is_transposed: bool,
}

impl<T: Scalar> Spread<T> {
    fn new(comm: &Comm, rng: &mut SmallRng, values: &Array2<T>) -> Self {
        let is_transposed = rng.random();
        let values = if is_transposed { values.t() } else { values.view() };
        let layout = any_layout(rng, comm.size(), values.dim().into());
        let mut stored =
            if rng.random() { DistMatrix::zeros } else { DistMatrix::zeros_on_host }(comm, &layout).unwrap();
        stored.fill(|i, j| values[[i, j]]).unwrap();
        Self { stored, is_transposed }
    }

    fn view(&mut self) -> DistViewMut<'_, T> {
        if self.is_transposed { self.stored.view_mut().t() } else { self.stored.view_mut() }
    }

    fn assert_is(&self, expected: &Array2<T>) {
        assert_holds(&self.stored, &apply(if self.is_transposed { Op::T } else { Op::N }, expected));
    }
}

fn is_in(triangle: Triangle, (i, j): (usize, usize)) -> bool {
    if triangle == Triangle::Lower { j <= i } else { j >= i }
}

fn real<T: Scalar>(value: T) -> T {
    T::narrow(value.widen().re.into())
}

/// What a call must not read holds this.
fn nan<T: Scalar>() -> T {
    T::narrow(Complex64::new(f64::NAN, f64::NAN))
}

fn any_gemm<T: Scalar>(rng: &mut SmallRng) -> Gemm<T> {
    let strategy = [Strategy::Auto, Strategy::Auto, Strategy::KeepA, Strategy::KeepB, Strategy::KeepC]
        [rng.random_range(0..5)];
    let method = if rng.random_bool(0.2) { Method::Int8 } else { Method::Auto };
    Gemm::new().strategy(strategy).method(method).panel(rng.random_range(4..30))
}

fn random_update<T: Scalar>(comm: &Comm, rng: &mut SmallRng, triangle: Triangle, transpose: Op, n: usize) {
    let (k, op) = (rng.random_range(0..40), if rng.random() { transpose } else { Op::N });
    let is_hermitian = transpose == Op::C;
    let [alpha, beta] =
        [(); 2].map(|()| whole::<T>(rng)).map(|factor| if is_hermitian { real(factor) } else { factor });
    let (a, old) = (whole_matrix::<T>(rng, op.shape([n, k])), whole_matrix::<T>(rng, [n, n]));
    let unread =
        Array2::from_shape_fn(
            (n, n),
            |at| if is_in(triangle, at) && beta.is_zero() { nan() } else { old[at] },
        );
    let (mut on_a, mut on_c) = (Spread::new(comm, rng, &a), Spread::new(comm, rng, &unread));
    let gemm = any_gemm(rng).alpha(alpha).beta(beta).op_a(op);
    let (view_a, view_c) = (on_a.view(), on_c.view());
    let report =
        if is_hermitian { gemm.herk(triangle, view_a, view_c) } else { gemm.syrk(triangle, view_a, view_c) }
            .unwrap();
    assert_eq!(report.one_triangle, report.method == Method::Native && report.schedule.is_some());

    let factor = apply(op, &a);
    let (sums, changes) =
        (product(&factor, &apply(transpose, &factor)), report.schedule.is_some() || !beta.is_one());
    on_c.assert_is(&Array2::from_shape_fn((n, n), |at @ (i, j)| match alpha * sums[at] + beta * old[at] {
        _ if !is_in(triangle, at) => old[at],
        sum if is_hermitian && i == j && changes => real(sum),
        sum => sum,
    }));
}

fn random_product<T: Scalar>(comm: &Comm, rng: &mut SmallRng, triangle: Triangle, transpose: Op, len: usize) {
    let (other, side) = (rng.random_range(0..30), if rng.random() { Side::Left } else { Side::Right });
    let shape = if side == Side::Left { [len, other] } else { [other, len] };
    let (alpha, beta, a) = (whole::<T>(rng), whole::<T>(rng), whole_matrix::<T>(rng, [len, len]));
    let (b, old, mirrored) =
        (whole_matrix::<T>(rng, shape), whole_matrix::<T>(rng, shape), apply(transpose, &a));
    let stored = Array2::from_shape_fn((len, len), |at| if is_in(triangle, at) { a[at] } else { nan() });
    let [mut on_a, mut on_b, mut on_c] = [&stored, &b, &old].map(|values| Spread::new(comm, rng, values));
    let (gemm, views) = (any_gemm(rng).alpha(alpha).beta(beta), (on_a.view(), on_b.view(), on_c.view()));
    match transpose {
        Op::C => gemm.hemm(side, triangle, views.0, views.1, views.2).unwrap(),
        _ => gemm.symm(side, triangle, views.0, views.1, views.2).unwrap(),
    };

    let full = Array2::from_shape_fn((len, len), |at @ (i, j)| match transpose {
        Op::C if i == j => real(a[at]),
        _ if is_in(triangle, at) => a[at],
        _ => mirrored[at],
    });
    let mut expected = if side == Side::Left { product(&full, &b) } else { product(&b, &full) };
    expected.zip_mut_with(&old, |sum, &old| *sum = alpha * *sum + beta * old);
    on_c.assert_is(&expected);
}

fn random_calls(comm: &Comm) {
    fn both<T: Scalar>(comm: &Comm, rng: &mut SmallRng, triangle: Triangle, transpose: Op) {
        let len = rng.random_range(0..130);
        random_update::<T>(comm, rng, triangle, transpose, len);
        random_product::<T>(comm, rng, triangle, transpose, len / 2);
    }
    let rng = &mut rng(first_seed() + comm.size() as u64);
    for triangle in [Triangle::Lower, Triangle::Upper] {
        both::<f32>(comm, rng, triangle, Op::T);
        both::<f64>(comm, rng, triangle, Op::C);
        both::<Complex32>(comm, rng, triangle, Op::C);
        both::<Complex64>(comm, rng, triangle, Op::T);
        both::<Complex64>(comm, rng, triangle, Op::C);
    }
}

#[test]
fn random_calls_on_four_ranks() {
    on_ranks(4, random_calls);
}

#[test]
fn random_calls_in_small_pieces() {
    on_ranks_with(3, |options| options.cut_at(4096), random_calls);
}

/// Only from this size on is a GPU's triangle cut into several GEMMs.
#[test]
fn a_large_update_on_one_rank() {
    on_ranks(1, |comm| {
        let layout = |shape| Layout::blocked(shape, Grid::new(1, 1).unwrap()).unwrap();
        let element = |i: usize, j: usize| ((i * 7 + j * 3) % 11) as f32;
        let a = DistMatrix::from_fn(comm, &layout([1300, 2]), element).unwrap();
        let mut c = DistMatrix::from_fn(comm, &layout([1300; 2]), |_, _| -1.0).unwrap();
        Gemm::new().syrk(Triangle::Upper, &a, &mut c).unwrap();
        let sum = |i, j| element(i, 0) * element(j, 0) + element(i, 1) * element(j, 1);
        assert_holds(
            &c,
            &Array2::from_shape_fn((1300, 1300), |(i, j)| if j >= i { sum(i, j) } else { -1.0 }),
        );
    });
}

#[test]
fn wrong_arguments_are_refused_on_all_ranks_and_change_nothing() {
    on_ranks(2, |comm| {
        let (rng, lower) = (&mut rng(1), Triangle::Lower);
        let values = [[4, 3], [4, 4]].map(|shape| whole_matrix::<Complex64>(rng, shape));
        let [mut a, mut c] = values.each_ref().map(|values| Spread::new(comm, rng, values));
        let (gemm, own) = (Gemm::new(), [Triangle::Lower, Triangle::Upper][comm.rank()]);
        let refused = |outcome, words| assert_refused(outcome, ErrorKind::Invalid, &[words]);
        refused(gemm.syrk(own, a.view(), c.view()), "disagree");
        refused(gemm.op_a(Op::C).syrk(lower, a.view(), c.view()), "N or T");
        refused(gemm.op_a(Op::C).herk(lower, a.view(), c.view()), "3x3");
        refused(gemm.beta(Complex64::I).herk(lower, a.view(), c.view()), "real");
        let (a, c) = (a.view(), &mut c);
        refused(gemm.symm(Side::Left, lower, a.view(), a.view(), c.view()), "square");
        c.assert_is(&values[1]);
    });
}
