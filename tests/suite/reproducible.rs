//! `reproducible`: the same bits however a product is run, and the bound on any finite data.

use rand::Rng;
use rankweave::ndarray::{Array2, s};
use rankweave::num_complex::{Complex32, Complex64};
use rankweave::{Backend, Comm, Gemm, Options, Runtime, Strategy};

use crate::data::{rng, stamp};
use crate::exact::{Data, assert_within_bound, bits, is_double};
use crate::int8::{Type, any_schedule, multiply_anyhow, multiply_within_bound};
use crate::ranks::{backends, has_gpu, on_bare_ranks, on_ranks, setups};

#[test]
fn it_is_within_the_bound_up_to_its_stated_spread() {
    fn check<T: Type>(comm: &Comm) {
        // With the spread of the uniform factor, a line stays within 2²⁵⁶.
        let (mut rng, most) = (rng(1), if is_double::<T>() { 120.0 } else { 60.0 });
        for data in [Data::Wide(most / 3.0), Data::Graded(most / 2.0), Data::Graded(most)] {
            let operands = data.operands::<T>(&mut rng, [7, 9, 40]);
            let gemm = any_schedule(Gemm::new().reproducible(true), &mut rng, comm.size(), 5);
            let report = multiply_within_bound(comm, &mut rng, gemm, &operands, None);
            assert!(data != Data::Graded(most) || report.digit_pairs > 1, "{report}");
        }
    }
    on_ranks(2, |comm| {
        check::<f32>(comm);
        check::<f64>(comm);
        check::<Complex32>(comm);
        check::<Complex64>(comm);
    });
}

/// `alone` is one rank on the CPU.
fn same_bits_as_alone<T: Type>(comm: &Comm, alone: &Comm, seed: u64, on_host: Option<bool>) {
    let mut rng = rng(seed);
    for data in [
        Data::Uniform,
        Data::Sparse,
        Data::Subnormal,
        Data::Graded(if is_double::<T>() { 50.0 } else { 20.0 }),
    ] {
        let [m, n, k] = [rng.random_range(1..30), rng.random_range(1..30), rng.random_range(1..120)];
        let ([a, b], [c, factors]) =
            (data.operands::<T>(&mut rng, [m, n, k]), Data::Uniform.operands::<T>(&mut rng, [m, 2, n]));
        let alpha = if rng.random_ratio(1, 6) { T::zero() } else { factors[[0, 0]] };
        let gemm = Gemm::new().reproducible(true).alpha(alpha).beta(if rng.random() {
            factors[[0, 1]]
        } else {
            T::zero()
        });
        let (expected, _) = multiply_anyhow(alone, &mut rng, gemm, [&a, &b, &c], None).unwrap();
        let gemm = any_schedule(gemm, &mut rng, comm.size(), 6);
        let (found, report) = multiply_anyhow(comm, &mut rng, gemm, [&a, &b, &c], on_host).unwrap();
        assert!(
            found.is_none_or(|found| bits(&found) == bits(&expected.unwrap())),
            "{data:?} in {}: {report:?}",
            T::TYPE
        );
    }
}

#[test]
fn any_ranks_schedule_memory_and_back_end_give_the_bits_of_one_cpu() {
    on_bare_ranks(6, || {
        let runtime = Runtime::start(&setups()[0]).unwrap();
        let on_cpu = runtime.world(&Options::default().backend(Backend::Cpu).threads(1)).unwrap();
        let alone = on_cpu.split(on_cpu.rank(), 0).unwrap();
        for (round, options) in setups().into_iter().enumerate() {
            let is_tight = round % 2 == 1;
            let options =
                if is_tight { options.device_memory(100_000).cut_at(500) } else { options.threads(2) };
            let world = runtime.world(&options).unwrap();
            // All six, or four beside two.
            let comm = world.split(usize::from(round % 3 != 0 && world.rank() >= 4), 0).unwrap();
            let (seed, on_host) = (4 * round as u64, is_tight.then_some(true));
            same_bits_as_alone::<f32>(&comm, &alone, seed, on_host);
            same_bits_as_alone::<f64>(&comm, &alone, seed + 1, on_host);
            same_bits_as_alone::<Complex32>(&comm, &alone, seed + 2, on_host);
            same_bits_as_alone::<Complex64>(&comm, &alone, seed + 3, on_host);
        }
    });
}

/// From 256 in each dimension, a Hopper GPU and the strict device multiply the residues in another way.
#[test]
fn large_tiles_give_the_bits_of_one_cpu_too() {
    fn compare<T: Type>(comm: &Comm, alone: &Comm, data: Data, sizes: [usize; 3], gemm: Gemm<T>) {
        let mut rng = rng(sizes[2] as u64);
        let ([a, b], c) = (data.operands::<T>(&mut rng, sizes), Array2::zeros([sizes[0], sizes[1]]));
        let (expected, _) =
            multiply_anyhow(alone, &mut rng, Gemm::new().reproducible(true), [&a, &b, &c], None).unwrap();
        let (found, report) =
            multiply_anyhow(comm, &mut rng, gemm.reproducible(true), [&a, &b, &c], None).unwrap();
        if let Some(found) = found {
            assert!(bits(&found) == bits(&expected.unwrap()), "{data:?} in {}: {report:?}", T::TYPE);
            assert_within_bound(
                &a.slice(s![..2, ..]).to_owned(),
                &b,
                &found.slice(s![..2, ..]).to_owned(),
                "a large tile",
            );
        }
    }
    on_bare_ranks(2, || {
        let runtime = Runtime::start(&setups()[0]).unwrap();
        let on_cpu = runtime.world(&Options::default().backend(Backend::Cpu)).unwrap();
        let alone = on_cpu.split(on_cpu.rank(), 0).unwrap();
        for backend in backends() {
            let comm = runtime.world(&Options::default().backend(backend)).unwrap();
            let layered = Gemm::new().strategy(Strategy::Grid([1, 1, 2]));
            compare::<f64>(&comm, &alone, Data::Uniform, [290, 256, 530], layered);
            compare::<Complex32>(
                &comm,
                &alone,
                Data::AllEqual,
                [512, 256, 300],
                Gemm::new().strategy(Strategy::Grid([2, 1, 1])),
            );
            if has_gpu() {
                // These have several bands of tiles, several launches, digits, and the longest sums.
                compare::<f64>(&comm, &alone, Data::Uniform, [2500, 1300, 9000], Gemm::new());
                compare::<f64>(&comm, &alone, Data::Graded(50.0), [600, 520, 700], Gemm::new().panel(300));
                compare::<Complex64>(
                    &comm,
                    &alone,
                    Data::AllEqual,
                    [256, 256, 1 << 16],
                    Gemm::new().panel(1 << 16),
                );
            }
        }
    });
}

/// A line of the fixture: the bytes in hexadecimal of a product whose data is made without any library's help.
fn fixture_line<T: Type>(comm: &Comm, name: &str, grade: i32) -> Option<String> {
    let number = |seed: usize, i: usize, j: usize, part: usize| {
        let mixed = stamp(seed, part, 1000 * i + j);
        (mixed ^ mixed >> 31).wrapping_mul(mixed | 1) as i64 as f64 / (1u64 << 63) as f64
    };
    let element = |seed, i, j, exponent: i32| {
        let power = f64::from_bits(((1023 + exponent) as u64) << 52);
        T::narrow(Complex64::new(number(seed, i, j, 0), number(seed, i, j, 1)) * power)
    };
    let exponent = |inner: usize| grade * (inner as i32 - 150) / 150;
    let a = Array2::from_shape_fn((3, 300), |(i, inner)| element(1, i, inner, exponent(inner)));
    let b = Array2::from_shape_fn((300, 2), |(inner, j)| element(2, inner, j, -exponent(inner)));
    let c = Array2::from_shape_fn((3, 2), |(i, j)| element(3, i, j, 0));
    let gemm = Gemm::new().reproducible(true).alpha(element(4, 0, 0, 0)).beta(element(5, 0, 0, 0));
    let (result, _) = multiply_anyhow(comm, &mut rng(grade as u64), gemm, [&a, &b, &c], None).unwrap();
    result.map(|result| {
        bits(&result).iter().fold(format!("{} {name} ", T::TYPE), |line, byte| format!("{line}{byte:02x}"))
            + "\n"
    })
}

/// These bits are a promise to users. Never change the fixture to suit the code.
#[test]
fn the_bits_are_those_of_earlier_releases() {
    on_ranks(2, |comm| {
        let of_kind = |(name, grade)| {
            [fixture_line::<f32>, fixture_line::<f64>, fixture_line::<Complex32>, fixture_line::<Complex64>]
                .map(|line| line(comm, name, grade))
        };
        let text: String = [("uniform", 0), ("graded", 50)].into_iter().flat_map(of_kind).flatten().collect();
        assert!(
            comm.rank() > 0 || text == include_str!("../fixtures/reproducible.txt"),
            "the bits are now:\n{text}"
        );
    });
}
