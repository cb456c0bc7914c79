//! The int8 engine and its guard, against exact arithmetic.

use rand::{Rng, rngs::SmallRng};
use rankweave::ndarray::Array2;
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{
    Backend, Comm, DistMatrix, ErrorKind, Gemm, GemmReport, Method, Multiplicand, Op, Pipeline, Result,
    Scalar, Strategy, Transfer,
};

use crate::data::{any_layout, apply, assert_holds, assert_refused, product, rng, whole, whole_matrix};
use crate::exact::{Data, assert_within_bound, distributed};
use crate::ranks::{on_ranks, on_ranks_with};

pub trait Type: Scalar + Multiplicand<Self> {}

impl<T: Scalar + Multiplicand<T>> Type for T {}

/// Any strategy and transfer mode, with panels of `least_panel` or more.
pub fn any_schedule<T: Scalar>(
    gemm: Gemm<T>,
    rng: &mut SmallRng,
    ranks: usize,
    least_panel: usize,
) -> Gemm<T> {
    let strategies =
        [Strategy::Auto, Strategy::KeepA, Strategy::KeepB, Strategy::KeepC, Strategy::Grid([1, 1, ranks])];
    let gemm = gemm.strategy(strategies[rng.random_range(0..5)]).look_ahead(rng.random_range(0..4));
    let gemm = gemm.transfer([Transfer::Auto, Transfer::Stream][rng.random_range(0..2)]);
    if rng.random() { gemm.panel(least_panel * rng.random_range(1..9)) } else { gemm }
}

/// alpha `a` `b` + beta `c`, with each matrix in any layout, memory and storage order, and each operand under any op.
/// Rank 0 gets the result.
pub fn multiply_anyhow<T: Type>(
    comm: &Comm,
    rng: &mut SmallRng,
    gemm: Gemm<T>,
    [a, b, c]: [&Array2<T>; 3],
    on_host: Option<bool>,
) -> Result<(Option<Array2<T>>, GemmReport)> {
    let [op_a, op_b] = [(); 2].map(|()| [Op::N, Op::T, Op::C][rng.random_range(0..3)]);
    let shared_seed = rng.random_bool(0.5).then(|| rng.random());
    let mut place = |whole: Array2<T>| {
        let is_column_major = rng.random_bool(0.3);
        let stored = if is_column_major { whole.reversed_axes() } else { whole };
        let mut choices = crate::data::rng(shared_seed.unwrap_or(rng.random()));
        let layout = any_layout(&mut choices, comm.size(), stored.dim().into());
        (distributed(comm, &layout, &stored, on_host.unwrap_or(rng.random())), is_column_major)
    };
    let (a, b, (mut c, is_column_major)) = (place(apply(op_a, a)), place(apply(op_b, b)), place(c.clone()));
    let [a, b] = [&a, &b]
        .map(|(matrix, is_column_major)| if *is_column_major { matrix.view().t() } else { matrix.view() });
    let target = if is_column_major { c.view_mut().t() } else { c.view_mut() };
    let report = gemm.op_a(op_a).op_b(op_b).run_reported(a, b, target, false)?;
    Ok((c.gather(0)?.map(|stored| if is_column_major { stored.reversed_axes() } else { stored }), report))
}

/// The product of the operands into a C of NaN, held against the bound.
pub fn multiply_within_bound<T: Type>(
    comm: &Comm,
    rng: &mut SmallRng,
    gemm: Gemm<T>,
    [a, b]: &[Array2<T>; 2],
    on_host: Option<bool>,
) -> GemmReport {
    let nan = Array2::from_elem((a.nrows(), b.ncols()), T::narrow(f64::NAN.into()));
    let (c, report) = multiply_anyhow(comm, rng, gemm, [a, b, &nan], on_host).unwrap();
    assert_eq!(report.method, Method::Int8, "{report}");
    c.iter().for_each(|c| assert_within_bound(a, b, c, &format!("{report:?}")));
    report
}

fn every_kind_of_data(comm: &Comm) {
    fn check<T: Type>(comm: &Comm, rng: &mut SmallRng, data: Data) {
        let sizes = [rng.random_range(1..24), rng.random_range(1..24), rng.random_range(1..70)];
        let gemm = any_schedule(Gemm::<T>::new().method(Method::Int8), rng, comm.size(), 4);
        let operands = data.operands(rng, sizes);
        multiply_within_bound(comm, rng, gemm, &operands, None);
    }
    let mut rng = rng(comm.size() as u64);
    for data in Data::TAME {
        check::<f32>(comm, &mut rng, data);
        check::<f64>(comm, &mut rng, data);
        check::<Complex32>(comm, &mut rng, data);
        check::<Complex64>(comm, &mut rng, data);
    }
}

#[test]
fn it_is_within_its_bound_on_one_rank() {
    on_ranks(1, every_kind_of_data);
}

#[test]
fn it_is_within_its_bound_on_four_ranks() {
    on_ranks_with(4, |options| options.cut_at(400), every_kind_of_data);
}

#[test]
fn it_is_within_its_bound_in_little_memory() {
    on_ranks_with(
        3,
        |options| options.device_memory(60_000).cut_at(400),
        |comm| {
            let mut rng = rng(3);
            for _ in 0..6 {
                let operands = Data::Uniform.operands::<f64>(&mut rng, [70, 50, 90]);
                let gemm = any_schedule(Gemm::new().method(Method::Int8), &mut rng, 3, 8);
                let report = multiply_within_bound(comm, &mut rng, gemm, &operands, Some(true));
                assert!(report.schedule.unwrap().device_workspace <= 60_000);
            }
        },
    );
}

#[test]
fn tiles_of_several_strips_and_kernel_blocks_are_right() {
    on_ranks(1, |comm| {
        let mut rng = rng(12);
        for (sizes, panel) in [([270, 5, 2300], 4096), ([3, 300, 700], 200), ([70, 40, 33], 16)] {
            let gemm = Gemm::<f64>::new().method(Method::Int8).panel(panel);
            let operands = Data::Uniform.operands(&mut rng, sizes);
            multiply_within_bound(comm, &mut rng, gemm, &operands, Some(false));
        }
    });
}

/// Equal entries have equal residues, so that the sums in int32 grow as fast as they can.
#[test]
fn sums_may_be_longer_than_int32_holds() {
    on_ranks(2, |comm| {
        let (mut rng, sizes) = (rng(4), [2, 2, (1 << 17) + 77]);
        for data in [Data::AllEqual, Data::Uniform] {
            let (real, complex) =
                (data.operands::<f64>(&mut rng, sizes), data.operands::<Complex32>(&mut rng, sizes));
            multiply_within_bound(
                comm,
                &mut rng,
                Gemm::new().method(Method::Int8).panel(1 << 20),
                &real,
                Some(false),
            );
            multiply_within_bound(comm, &mut rng, Gemm::new().method(Method::Int8), &complex, Some(false));
        }
    });
}

#[test]
fn dense_data_takes_fourteen_moduli_or_seven() {
    on_ranks(1, |comm| {
        let is_cpu = comm.topology().backend() == Backend::Cpu;
        let mut rng = rng(5);
        for k in [4096, 8192, 16384, 12000] {
            let (double, single) = (
                Data::Uniform.operands::<f64>(&mut rng, [8, 8, k]),
                Data::Uniform.operands::<f32>(&mut rng, [8, 8, k]),
            );
            let double =
                multiply_within_bound(comm, &mut rng, Gemm::new().method(Method::Int8), &double, Some(false));
            let single =
                multiply_within_bound(comm, &mut rng, Gemm::new().method(Method::Int8), &single, Some(false));
            assert_eq!([double.moduli, single.moduli], if is_cpu { [5, 3] } else { [14, 7] }, "k = {k}");
        }
    });
}

#[test]
fn whole_numbers_stay_exact_with_any_factors() {
    fn check<T: Type>(comm: &Comm, rng: &mut SmallRng) {
        let [m, n, k] = [(); 3].map(|()| rng.random_range(1..30));
        let ([a, b, c], [alpha, beta]) = (
            [[m, k], [k, n], [m, n]].map(|shape| whole_matrix::<T>(rng, shape)),
            [(); 2].map(|()| whole(rng)),
        );
        let gemm =
            any_schedule(Gemm::new().method(Method::Int8).alpha(alpha).beta(beta), rng, comm.size(), 3);
        let (found, report) = multiply_anyhow(comm, rng, gemm, [&a, &b, &c], None).unwrap();
        assert!(
            report.moduli <= 2
                && found.is_none_or(
                    |found| found == product(&a, &b).mapv(|sum| alpha * sum) + c.mapv(|old| beta * old)
                )
        );
    }
    on_ranks(4, |comm| {
        let mut rng = rng(6);
        for _ in 0..4 {
            check::<f32>(comm, &mut rng);
            check::<f64>(comm, &mut rng);
            check::<Complex32>(comm, &mut rng);
            check::<Complex64>(comm, &mut rng);
        }
        // The bound alone would let these lose their last bits.
        let a = Array2::from_shape_simple_fn((5, 4000), || rng.random_range(1 << 22..1 << 23) as f32);
        let b = Array2::from_shape_fn((4000, 3), |(inner, j)| f32::from(inner == 7 * j));
        let (found, _) = multiply_anyhow(
            comm,
            &mut rng,
            Gemm::new().method(Method::Int8),
            [&a, &b, &Array2::zeros((5, 3))],
            None,
        )
        .unwrap();
        assert!(found.is_none_or(|found| found == product(&a, &b)));
    });
}

#[test]
fn a_failed_guard_is_an_error_that_leaves_c_alone() {
    on_ranks(4, |comm| {
        let mut rng = rng(7);
        let on = |whole: &Array2<f64>| {
            distributed(comm, &any_layout(&mut crate::data::rng(1), 4, whole.dim().into()), whole, false)
        };
        let old = whole_matrix::<f64>(&mut rng, [9, 8]);
        let refused = |gemm: Gemm<f64>, [a, b]: &[Array2<f64>; 2], words: &[&str]| {
            let mut c = on(&old);
            assert_refused(gemm.beta(1.0).run(&on(a), &on(b), &mut c), ErrorKind::Invalid, words);
            assert_holds(&c, &old);
        };
        let (int8, reproducible) = (Gemm::new().method(Method::Int8), Gemm::new().reproducible(true));
        refused(
            int8,
            &Data::Graded(60.0).operands(&mut rng, [9, 8, 40]),
            &["guard fails", "row of op(A)", "reproducible = true"],
        );
        refused(
            reproducible,
            &Data::Graded(200.0).operands(&mut rng, [9, 8, 40]),
            &["reproducible", "span 2^3", "limit is 2^256"],
        );
        let mut operands = Data::Uniform.operands(&mut rng, [9, 8, 40]);
        refused(reproducible.method(Method::Native), &operands, &["cannot be native"]);
        refused(Gemm::new().tf32(true), &operands, &["TF32", "f64"]);
        for odd in [f64::NAN, f64::NEG_INFINITY] {
            operands[1][[39, 7]] = odd;
            [int8, reproducible]
                .into_iter()
                .for_each(|gemm| refused(gemm, &operands, &["B holds NaN or infinity"]));
        }
    });
}

#[test]
fn a_result_that_overflows_is_infinite() {
    on_ranks(1, |comm| {
        let (a, b) = (
            Array2::from_shape_fn((2, 3), |(i, _)| [1e200, -1.0][i]),
            Array2::from_shape_fn((3, 2), |(_, j)| [1e200, -1e200][j]),
        );
        let (c, _) = multiply_anyhow(
            comm,
            &mut rng(1),
            Gemm::new().method(Method::Int8),
            [&a, &b, &Array2::zeros((2, 2))],
            None,
        )
        .unwrap();
        assert_eq!(c.unwrap(), product(&a, &b));
    });
}

#[test]
fn a_real_beta_keeps_an_infinite_part_of_c_to_itself() {
    on_ranks(1, |comm| {
        let [one, c] = [Complex64::ONE, Complex64::new(1.0, f64::INFINITY)]
            .map(|value| Array2::from_elem((1, 1), value));
        let gemm = Gemm::new().method(Method::Int8).beta(Complex64::ONE);
        let (found, _) = multiply_anyhow(comm, &mut rng(1), gemm, [&one, &one, &c], None).unwrap();
        assert_eq!(found.unwrap()[[0, 0]], Complex64::new(2.0, f64::INFINITY));
    });
}

#[test]
fn auto_takes_the_engine_where_the_guard_passes_and_says_why_not() {
    on_ranks_with(
        4,
        |options| options.favour_int8().cut_at(2000),
        |comm| {
            let (mut rng, sizes) = (rng(8), [30, 26, 900]);
            for round in 0..6 {
                // Operands that stay on the host are guarded panel by panel.
                let (gemm, on_host) =
                    (any_schedule(Gemm::<f64>::new(), &mut rng, 4, 150), Some(round % 2 == 1));
                let mut operands = Data::Uniform.operands(&mut rng, sizes);
                multiply_within_bound(comm, &mut rng, gemm, &operands, on_host);

                operands[0][[29, 899]] = f64::INFINITY;
                let huge = Data::AllEqual.operands::<f64>(&mut rng, sizes).map(|operand| operand * 1e200);
                for ([a, b], reason) in [
                    (operands, "A holds NaN"),
                    (Data::Graded(250.0).operands(&mut rng, sizes), ""),
                    (huge, "overflow"),
                ] {
                    let (c, report) =
                        multiply_anyhow(comm, &mut rng, gemm, [&a, &b, &Array2::zeros((30, 26))], on_host)
                            .unwrap();
                    assert!(report.method == Method::Native && report.reason.contains(reason), "{report}");
                    let is_right =
                        |(found, plain): (&f64, f64)| *found == plain || (found - plain).abs() < 1e-11;
                    assert!(c.is_none_or(|c| c.iter().zip(product(&a, &b)).all(is_right)), "{report}");
                }
            }
        },
    );
}

#[test]
fn auto_leaves_a_small_product_native() {
    on_ranks(1, |comm| {
        let [a, b] = Data::Uniform.operands::<f64>(&mut rng(9), [40; 3]);
        let (_, report) = multiply_anyhow(comm, &mut rng(9), Gemm::new(), [&a, &b, &a], None).unwrap();
        assert!(
            report.method == Method::Native
                && report.moduli == 0
                && report.to_string().starts_with("native, because")
        );
    });
}

#[test]
fn a_pipeline_mixes_the_methods() {
    on_ranks(2, |comm| {
        let mut rng = rng(10);
        let (layout, [a, b]) =
            (any_layout(&mut rng, 2, [20; 2]), [(); 2].map(|()| whole_matrix::<f64>(&mut rng, [20; 2])));
        let [on_a, on_b] = [&a, &b].map(|whole| distributed(comm, &layout, whole, true));
        let [mut first, mut second, mut third] = [(); 3].map(|()| DistMatrix::zeros(comm, &layout).unwrap());
        let mut pipeline = Pipeline::new();
        let ab = pipeline.push(Gemm::new(), &on_a, &on_b, &mut first);
        let aba = pipeline.push(Gemm::new().method(Method::Int8), ab, &on_a, &mut second);
        pipeline.push(Gemm::new(), aba, &on_b, &mut third);
        pipeline.run().unwrap();
        assert_holds(&third, &a.dot(&b).dot(&a).dot(&b));
    });
}
