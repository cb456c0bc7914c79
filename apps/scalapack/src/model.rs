//! Says which of Rankweave and ScaLAPACK is faster for a call.
//!
//! The speeds are fixed, so that all ranks come to the same answer. They are from `scripts/bench_scalapack.c` on two ranks, against
//! a ScaLAPACK with wide panels and a fast BLAS.

use rankweave::Scalar;

use crate::settings::{KEEPS_PRODUCTS, LEAST_FLOPS};

/// Real operations each second on one core, and on a rank's share of a GPU.
const CORE: f64 = 40e9;
const GPU: f64 = 5e12;
/// Bytes each second in a pass over memory, and between a rank's pageable memory and a GPU.
const PASS: f64 = 8e9;
const LINK: f64 = 5e9;
/// The seconds in which two ranks agree on a call and set it up. They grow with the logarithm of the ranks.
const SET_UP: f64 = 120e-6;
/// The seconds to start a communicator that is not kept.
const START: f64 = 0.02;
/// No call with fewer operations gains. ScaLAPACK may be done with one in under a microsecond, so it gets them at once.
const FEW_FLOPS: f64 = 8192.0;

/// What a call has to do. All its ranks know the same.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// For a copy or an addition, its elements.
    flops: f64,
    is_product: bool,
    /// The bytes in a product's three matrices.
    bytes: f64,
    /// How much longer than Rankweave's ScaLAPACK's arithmetic takes, as a fraction of it.
    slack: f64,
    /// The bytes that pass through memory in ScaLAPACK, less those in Rankweave.
    saved_bytes: f64,
}

/// Where it would run.
pub struct Setting {
    pub ranks: usize,
    pub has_gpu: bool,
    /// A rank's cores, which ScaLAPACK's BLAS is taken to use too.
    pub threads: usize,
}

fn bytes<T>(rows: usize, cols: usize) -> f64 {
    rows as f64 * cols as f64 * size_of::<T>() as f64
}

impl Work {
    pub fn product<T: Scalar>(m: usize, n: usize, k: usize, beta: T) -> Self {
        let [a, b, c] = [bytes::<T>(m, k), bytes::<T>(k, n), bytes::<T>(m, n)];
        // ScaLAPACK scales C in a pass of its own, and moves both factors where Rankweave divides a long k among the ranks.
        let scaling = if beta.widen() == 1.0.into() { 0.0 } else { c };
        let dividing = if k > 16 * m.max(n) { 4.0 * (a + b) } else { 0.0 };
        // For a few columns it streams through A where that lies.
        let streaming = if n < 64 && m > 4 * n { 2.0 * a } else { 0.0 };
        Self {
            flops: if T::TYPE.is_complex() { 8.0 } else { 2.0 } * m as f64 * n as f64 * k as f64,
            is_product: true,
            bytes: a + b + c,
            slack: 0.06,
            saved_bytes: scaling + dividing - streaming,
        }
    }

    /// ScaLAPACK multiplies along the diagonal in narrow strips. Rankweave goes through a temporary C.
    pub fn rank_k_update<T: Scalar>(n: usize, k: usize) -> Self {
        let whole = Self::product(n, n, k, T::narrow(1.0.into()));
        Self { flops: whole.flops / 2.0, slack: 0.25, saved_bytes: -1.5 * bytes::<T>(n, n), ..whole }
    }

    /// The symmetric factor is k by k, and Rankweave completes a copy of it.
    pub fn symmetric<T: Scalar>(m: usize, n: usize, k: usize) -> Self {
        Self {
            slack: 0.25,
            saved_bytes: -3.0 * bytes::<T>(k, k),
            ..Self::product(m, n, k, T::narrow(1.0.into()))
        }
    }

    /// A copy or an addition in which the elements change places. ScaLAPACK takes about four times as long over those.
    pub fn movement<T>(m: usize, n: usize) -> Self {
        Self { flops: m as f64 * n as f64, saved_bytes: 6.0 * bytes::<T>(m, n), ..Self::default() }
    }

    /// The same call if each element is added where it lies, which ScaLAPACK does in one pass.
    pub fn without_movement(self) -> Self {
        Self { saved_bytes: 0.0, ..self }
    }

    /// The seconds that handling it saves, which may be negative.
    fn gain(&self, &Setting { ranks, has_gpu, threads }: &Setting) -> f64 {
        let (set_up, ranks) = (SET_UP * f64::from(ranks.ilog2().max(1)), ranks as f64);
        let on_cores = self.flops / (CORE * threads as f64);
        if has_gpu && self.is_product {
            ((1.0 + self.slack) * on_cores - self.flops / GPU - self.bytes / LINK) / ranks - 3.0 * set_up
        } else {
            (self.slack * on_cores + self.saved_bytes / PASS) / ranks - set_up
        }
    }

    /// Whether it saves these seconds, unless the user has said which calls to handle.
    fn saves(&self, seconds: f64, gain: impl FnOnce() -> f64) -> bool {
        match *LEAST_FLOPS {
            Some(least) => self.flops >= least,
            None => self.is_product && *KEEPS_PRODUCTS || gain() > seconds,
        }
    }

    fn best_gain(&self, ranks: usize) -> f64 {
        let [on_cpu, on_gpu] =
            [false, true].map(|has_gpu| self.gain(&Setting { ranks, has_gpu, threads: 1 }));
        on_cpu.max(on_gpu)
    }

    /// False if it is too small to gain anywhere. This takes a few nanoseconds, and no communication.
    #[inline]
    pub fn may_gain(&self) -> bool {
        self.saves(0.0, || if self.flops < FEW_FLOPS { 0.0 } else { self.best_gain(1) })
    }

    pub fn is_wanted(&self, setting: &Setting) -> bool {
        self.saves(0.0, || self.gain(setting))
    }

    /// Whether it may pay for a communicator that lasts only for the call.
    pub fn is_worth_a_communicator(&self, ranks: usize) -> bool {
        self.saves(START, || self.best_gain(ranks))
    }
}
