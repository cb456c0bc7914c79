use std::io::Write;

use faer::Mat;
use faer::traits::RealField;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

/// Small whole numbers make every sum exact. NaN surrounds C, and fills it where it must not be read.
fn agrees_with_the_definition<T: Real + RealField + From<i8>, const HEIGHT: usize>(
    kernel: Kernel<T, HEIGHT>,
) {
    let mut rng = SmallRng::seed_from_u64(HEIGHT as u64);
    let shapes = [[1, 1, 1], [HEIGHT, WIDTH, 2], [131, 47, 800], [450, 20, 33], [9, 2100, 5]];
    for ([m, n, k], form) in shapes.into_iter().flat_map(|shape| (0..8).map(move |form| (shape, form))) {
        let [turns_a, turns_b, adds] = [1, 2, 4].map(|bit| form & bit != 0);
        let mut random = |rows, cols| Mat::from_fn(rows, cols, |_, _| T::from(rng.random_range(-9..10)));
        let a = if turns_a { random(k, m) } else { random(m, k) };
        let b = if turns_b { random(n, k) } else { random(k, n) };
        let a = if turns_a { a.transpose() } else { a.as_ref() };
        let b = if turns_b { b.transpose() } else { b.as_ref() };
        let (before, alpha) = (random(m, n), T::from(-3));
        let mut frame = Mat::from_fn(m + 2, n + 2, |_, _| T::nan_impl());
        let mut c = frame.submatrix_mut(1, 1, m, n);
        if adds {
            c.copy_from(&before);
        }
        Product { alpha, a, b, c, adds }.run(kernel);
        for (i, j) in (0..m + 2).flat_map(|i| (0..n + 2).map(move |j| (i, j))) {
            if (1..=m).contains(&i) && (1..=n).contains(&j) {
                let start = if adds { before[(i - 1, j - 1)] } else { T::from(0) };
                let sum = (0..k).fold(start, |sum, at| sum + alpha * a[(i - 1, at)] * b[(at, j - 1)]);
                assert!(frame[(i, j)] == sum, "({i}, {j}) of {m}x{n}x{k} in form {form}");
            } else {
                assert!(T::is_nan_impl(&frame[(i, j)]));
            }
        }
    }
}

fn check<T: Real + RealField + From<i8>, const HEIGHT: usize>(name: &str, kernel: Option<Kernel<T, HEIGHT>>) {
    match kernel {
        Some(kernel) => agrees_with_the_definition(kernel),
        // The harness would capture `eprintln!`, and hide it.
        None => {
            writeln!(std::io::stderr(), "SKIPPED the kernel {name}: the processor cannot run it").unwrap()
        }
    }
}

#[test]
fn every_kernel_agrees_with_the_definition() {
    check("f32_avx2", kernels::f32_avx2());
    check("f64_avx2", kernels::f64_avx2());
    check("f32_avx512", kernels::f32_avx512());
    check("f64_avx512", kernels::f64_avx512());
}
