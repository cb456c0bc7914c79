//! Products of f16 and bf16, and in TF32.

use rand::Rng;
use rankweave::half::{bf16, f16};
use rankweave::{Backend, Comm, Gemm, Method, Multiplicand, Op};

use crate::data::{any_layout, rng};
use crate::exact::{Data, distributed, error_in_units};
use crate::int8::{any_schedule, multiply_anyhow};
use crate::ranks::{on_ranks, on_ranks_with};

fn random_products<M: Multiplicand<f32> + Into<f32>>(comm: &Comm, narrow: fn(f32) -> M) {
    let mut rng = rng(comm.size() as u64);
    for round in 0..12 {
        let sizes @ [m, n, k] = [
            rng.random_range(1..40),
            rng.random_range(1..40),
            if round == 0 { 700 } else { rng.random_range(1..90) },
        ];
        let [a, b] = Data::Uniform.operands::<f32>(&mut rng, sizes).map(|operand| operand.mapv(narrow));
        let ops = [(); 2].map(|()| if rng.random() { Op::N } else { Op::T });
        let [on_a, on_b] = [(&a, ops[0]), (&b, ops[1])].map(|(operand, op)| {
            let stored = if op == Op::N { operand.clone() } else { operand.t().to_owned() };
            distributed(comm, &any_layout(&mut rng, comm.size(), stored.dim().into()), &stored, rng.random())
        });
        let nan = rankweave::ndarray::Array2::from_elem((m, n), f32::NAN);
        let mut on_c = distributed(comm, &any_layout(&mut rng, comm.size(), [m, n]), &nan, rng.random());
        let gemm = Gemm::new().op_a(ops[0]).op_b(ops[1]).reproducible(round % 4 == 3);
        let report =
            any_schedule(gemm, &mut rng, comm.size(), 7).run_reported(&on_a, &on_b, &mut on_c, true).unwrap();
        assert_eq!(report.method, if round % 4 == 3 { Method::Int8 } else { Method::Native });
        // Sums in half precision would be off by thousands of these units.
        let error =
            on_c.gather(0).unwrap().map(|c| error_in_units(&a.mapv(Into::into), &b.mapv(Into::into), &c));
        assert!(error.is_none_or(|error| error <= 2.0 * k as f64), "{error:?} in round {round}");
    }
}

#[test]
fn half_precision_operands_are_summed_in_f32() {
    on_ranks_with(
        4,
        |options| options.cut_at(600),
        |comm| {
            random_products(comm, f16::from_f32);
            random_products(comm, bf16::from_f32);
        },
    );
}

#[test]
fn tf32_is_used_only_on_request_and_passes_the_check() {
    on_ranks(1, |comm| {
        let [a, b] = Data::Uniform.operands::<f32>(&mut rng(2), [128; 3]);
        let error = |tf32| {
            let (c, _) =
                multiply_anyhow(comm, &mut rng(3), Gemm::new().tf32(tf32), [&a, &b, &a], Some(false))
                    .unwrap();
            error_in_units(&a, &b, &c.unwrap())
        };
        let has_tf32 = comm.topology().backend() == Backend::Cuda;
        assert!(
            error(false) < 16.0 && if has_tf32 { 100.0..33_000.0 } else { 0.0..16.0 }.contains(&error(true))
        );
        let layout = any_layout(&mut rng(4), 1, [128; 2]);
        let [on_a, on_b, mut on_c] = [&a, &b, &a].map(|whole| distributed(comm, &layout, whole, false));
        assert!(Gemm::new().tf32(true).run_checked(&on_a, &on_b, &mut on_c).unwrap() < 1e-3);
    });
}
