//! The choices for f64 matrices in host memory, on one H100 with 16 cores.

use super::*;
use crate::comm::Limits;
use crate::element::ScalarType;
use crate::layout::Grid;
use crate::linalg::problem::{Aliasing, Matrix};

const ROOMY: usize = 64 << 30;

#[derive(Clone, Copy)]
struct Case {
    len: usize,
    grid: [usize; 2],
    threads: usize,
    is_pageable: bool,
    rows_are_outer: PerOperand<bool>,
    transfer: Transfer,
    available: usize,
}

/// Neither operand is transposed, so that only the panels of A are columns in memory.
const PAGEABLE: Case = Case {
    len: 4096,
    grid: [1, 1],
    threads: 16,
    is_pageable: true,
    rows_are_outer: PerOperand { a: true, b: false },
    transfer: Transfer::Auto,
    available: ROOMY,
};

impl Case {
    fn schedule(self) -> Schedule {
        let [p, q] = self.grid;
        let layout = Layout::block_cyclic([self.len; 2], [256; 2], Grid::new(p, q).unwrap()).unwrap();
        let problem = Problem {
            scalar: ScalarType::F64,
            operand: ScalarType::F64.into(),
            sizes: Mnk::from_fn(|_| self.len),
            matrices: PerMatrix::from_fn(|_| Matrix {
                layout: Some(layout.clone()),
                on_host: true,
                is_new: false,
            }),
            aliasing: Aliasing::Distinct,
            triangle: None,
            reads_c: false,
            is_pageable: PerMatrix::from_fn(|_| self.is_pageable),
            rows_are_outer: self.rows_are_outer,
            is_pipelined: false,
        };
        let mut machine = Machine::new(p * q, false, self.threads, Limits::default());
        if p * q > 1 {
            machine.shares_gpu = true;
            machine.network = 300e9;
        }
        let tuning = Tuning { transfer: self.transfer, ..Tuning::default() };
        CostModel { problem: &problem, machine: &machine, tuning: &tuning }.choose(self.available).unwrap()
    }

    /// The names of the matrices that are copied whole.
    fn copied(self) -> String {
        let schedule = self.schedule();
        assert!(!schedule.redistributes());
        Role::ALL.into_iter().filter(|&role| schedule.matrices[role].is_copied).map(Role::name).collect()
    }
}

const SIZES: [usize; 4] = [2048, 4096, 8192, 16384];

#[test]
fn pinned_memory_is_copied_or_streamed_by_its_size() {
    assert_eq!(SIZES.map(|len| Case { len, is_pageable: false, ..PAGEABLE }.copied()), ["ABC", "", "", ""]);
}

#[test]
fn a_strided_operand_in_pageable_memory_is_copied_while_the_host_is_the_limit() {
    assert_eq!(SIZES.map(|len| Case { len, ..PAGEABLE }.copied()), ["ABC", "A", "A", ""]);
    assert_eq!(SIZES.map(|len| Case { len, threads: 1, ..PAGEABLE }.copied()), ["ABC", "A", "A", "A"]);
    let with = |a, b| Case { rows_are_outer: PerOperand { a, b }, ..PAGEABLE }.copied();
    assert_eq!([with(false, false), with(false, true), with(true, true)], ["", "B", "AB"]);
}

#[test]
fn an_operand_is_streamed_if_the_user_says_so_or_it_does_not_fit() {
    assert_eq!(Case { transfer: Transfer::Stream, ..PAGEABLE }.copied(), "");
    assert_eq!(Case { available: 100 << 20, ..PAGEABLE }.copied(), "");
}

#[test]
fn panels_that_would_be_gathered_from_narrow_blocks_are_taken_on_the_device() {
    let on = |grid| Case { len: 16384, grid, ..PAGEABLE }.copied();
    assert_eq!([on([2, 2]), on([4, 1]), on([1, 4])], ["", "A", ""]);
}

#[test]
fn the_rate_of_the_host_follows_its_threads() {
    assert_eq!([1, 2, 4, 12, 16, 64].map(host_copy_rate), [6e9, 10e9, 18e9, 29e9, 32e9, 32e9]);
}
