//! One product of `rankweave bench gemm`: its sizes and its elements.

use rankweave::num_complex::Complex64;
use rankweave::{Op, Scalar};

use super::super::noise;

/// A matrix of the product. Its number seeds its elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    A = 0,
    B = 1,
    C = 2,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::A, Self::B, Self::C];
}

#[derive(Clone, Copy)]
pub struct Case {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub op_a: Op,
    pub op_b: Op,
    /// As the options of these names.
    pub spread: f64,
    pub grade: f64,
}

impl Case {
    /// The shape of a matrix as it is stored.
    pub fn shape(self, role: Role) -> [usize; 2] {
        match role {
            Role::A => self.op_a.shape([self.m, self.k]),
            Role::B => self.op_b.shape([self.k, self.n]),
            Role::C => [self.m, self.n],
        }
    }

    /// An element of a matrix as it is stored. It is the same on any grid.
    pub fn element<T: Scalar>(self, role: Role, i: usize, j: usize) -> T {
        let index = (role as u64 + 1) << 60 | (2 * (i * self.shape(role)[1] + j)) as u64;
        let mut value = Complex64::new(noise(index), noise(index + 1));
        if self.spread != 0.0 {
            // The Box-Muller transform.
            let (radius, angle) =
                (noise(index | 1 << 59).abs(), std::f64::consts::PI * noise((index + 1) | 1 << 59));
            value *= (self.spread * (-2.0 * radius.ln()).sqrt() * angle.cos()).exp();
        }
        if self.grade != 0.0 && role != Role::C {
            let (inner, sign) = match role {
                Role::A => (self.op_a.shape([i, j])[1], 1.0),
                _ => (self.op_b.shape([i, j])[0], -1.0),
            };
            value *= (sign * self.grade * (2.0 * inner as f64 / self.k as f64 - 1.0)).exp2();
        }
        T::narrow(value)
    }

    /// The error of `found` as the entry (i, j) of the product, over that entry of |A||B|.
    ///
    /// The sum is kept as two doubles, with the rounding error of every product and addition.
    pub fn error<T: Scalar>(self, [i, j]: [usize; 2], found: T) -> f64 {
        let (mut high, mut low, mut size) = ([-found.widen().re, -found.widen().im], [0.0; 2], 0.0);
        for inner in 0..self.k {
            let ([a_row, a_col], [b_row, b_col]) = (self.op_a.shape([i, inner]), self.op_b.shape([inner, j]));
            let (a, b) = (
                self.element::<T>(Role::A, a_row, a_col).widen(),
                self.element::<T>(Role::B, b_row, b_col).widen(),
            );
            size += a.norm() * b.norm();
            for (part, x, y) in [(0, a.re, b.re), (0, -a.im, b.im), (1, a.re, b.im), (1, a.im, b.re)] {
                let (product, sum) = (x * y, high[part] + x * y);
                let taken = sum - high[part];
                low[part] += (high[part] - (sum - taken)) + (product - taken) + x.mul_add(y, -product);
                high[part] = sum;
            }
        }
        (high[0] + low[0]).hypot(high[1] + low[1]) / size
    }
}
