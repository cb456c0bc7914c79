//! Estimates whether the int8 engine beats a GPU's own floating-point GEMM. Pure.

use super::packing::Packing;
use super::setup::Setup;
use crate::device::{Backend, DeviceInfo};
use crate::element::ScalarType;
use crate::layout::Mnk;

/// The launches, votes and waits of a survey and its guard.
const GUARD_SECONDS: f64 = 150e-6;
/// The host's work on one line.
const LINE_SECONDS: f64 = 25e-9;
/// The engine must promise this much, as the estimate is rough.
const LEAST_GAIN: f64 = 1.08;
/// A survey is wasted if the guard then fails. It may cost this share of the native product.
const MOST_WASTE: f64 = 0.083;

/// What one kind of GPU sustains on random data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rates {
    /// Operations each second.
    double: f64,
    single: f64,
    int8: f64,
    /// Bytes each second, read or written.
    memory: f64,
}

/// A rank's part of a product.
pub(in crate::linalg) struct Work {
    pub scalar: ScalarType,
    pub tile: Mnk,
    /// A block's rows and columns, and a panel's width.
    pub panel: Mnk,
    /// The elements of A and B that it holds, and so surveys.
    pub held: f64,
    /// The part of the tile that a native product would multiply. The engine multiplies all of it.
    pub native_share: f64,
}

impl Rates {
    /// `None` where the engine is not known to gain.
    pub fn of(device: &DeviceInfo) -> Option<Self> {
        let in_tera = |double: f64, single: f64, int8: f64, memory: f64| {
            Some(Self {
                double: double * 1e12,
                single: single * 1e12,
                int8: int8 * 1e12,
                memory: memory * 1e12,
            })
        };
        match (device.backend, &*device.architecture) {
            // Measured on an H100.
            (Backend::Cuda, "sm_90") => in_tera(57.0, 54.0, 1550.0, 2.6),
            // The others are from data sheets: floating point at its peak, and int8 at half of its peak.
            (Backend::Cuda, "sm_80") => in_tera(19.5, 19.5, 312.0, 1.3),
            (Backend::Cuda, "sm_86" | "sm_89") => in_tera(1.4, 90.0, 150.0, 0.6),
            (Backend::Cuda, "sm_100") => in_tera(40.0, 80.0, 2250.0, 6.0),
            _ => None,
        }
    }

    fn native_seconds(&self, work: &Work) -> f64 {
        work.native_share * work.scalar.flops() * work.tile.multiplications()
            / if work.scalar.is_double() { self.double } else { self.single }
    }

    fn survey_seconds(&self, work: &Work) -> f64 {
        let passes = 2.0 * work.held * work.scalar.size() as f64 / self.memory;
        GUARD_SECONDS + LINE_SECONDS * (work.tile.m + work.tile.n) as f64 + passes
    }

    /// The time once the guard has passed.
    fn engine_seconds(&self, work: &Work, setup: &Setup) -> f64 {
        let [m, n, k] = work.tile.to_array().map(|len| len as f64);
        let [rows, cols, width] = work.panel.to_array().map(|len| len as f64);
        let (planes, size) = (setup.encoding.planes() as f64, work.scalar.size() as f64);
        let (strip, packing) = (setup.strip_rows(work.panel) as f64, setup.packing(work.panel));
        // A small result leaves part of the GPU idle, unless all planes are in one call. cuBLAS is also slower on thin ones.
        let slowdown = match packing {
            Packing::Bricks => 0.9 + 256.0 / strip.min(cols) + 512.0 / width,
            Packing::Rows => {
                f64::sqrt(f64::from(1 << 24) / (strip * cols)).max(2048.0 / strip.min(cols).min(width))
            }
        };
        let gemms = 2.0 * m * n * k * planes / self.int8 * slowdown.max(1.0);
        let split = (m * k * (n / cols).ceil() + k * n * (m / rows).ceil()) * (size + planes);
        let panels = (k / width).ceil();
        // Rebuilding from single bytes is bound by arithmetic, as if they were two.
        let sum_bytes = packing.sum_bytes(setup.encoding.family).max(2) as f64;
        let rebuild = m * n * (panels * sum_bytes * planes + (panels - 1.0) * 4.0 * size + size);
        gemms + (split + rebuild) / self.memory
    }

    /// Whether to survey the operands, in the hope that they need no more than `setup` has.
    pub(in crate::linalg) fn is_worth_trying(&self, work: &Work, setup: &Setup) -> bool {
        let (native, survey) = (self.native_seconds(work), self.survey_seconds(work));
        survey <= MOST_WASTE * native && LEAST_GAIN * (survey + self.engine_seconds(work, setup)) <= native
    }

    /// Whether to go on, once the guard has said what the operands need.
    pub(in crate::linalg) fn is_faster(&self, work: &Work, setup: &Setup) -> bool {
        self.engine_seconds(work, setup) < self.native_seconds(work)
    }
}
