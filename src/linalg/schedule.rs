//! How one product will run on a cube of ranks, and the memory that this takes. Pure.
//!
//! The cube divides m, n and k among the ranks. The ranks that have the same part of k are a *layer*. A rank works
//! through its part of C a *block* at a time, and for each block through its part of k a *panel* at a time.

use super::int8::{EngineBytes, Setup};
use super::roles::{PerMatrix, PerOperand};
use super::tuning::Tuning;
use super::workspace::{WorkspaceSize, padded, saturating_product, sum};
use crate::layout::{Cube, Layout, MatrixAxis, Mnk, Role};

/// Where op(A), op(B) or C lies while it is multiplied, and how it gets there.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    pub layout: Layout,
    /// Whether it comes in another layout.
    pub is_redistributed: bool,
    /// Whether it is in host memory, after any redistribution.
    pub on_host: bool,
    /// Whether it goes between host and device as a whole tile.
    pub is_copied: bool,
    /// Whether it goes between host and device a panel or a block at a time.
    pub is_streamed: bool,
    /// Whether it is copied or streamed from pageable memory, and so through pinned buffers.
    pub is_staged: bool,
}

/// It is the same on all ranks.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    /// The ranks, as layers of a grid each. The layers divide k among them.
    pub cube: Cube,
    pub matrices: PerMatrix<Placement>,
    /// The axis of C along which the sum over the layers is scattered among them.
    pub scatter_axis: MatrixAxis,
    /// The largest part of m, n and k that a rank has.
    pub tile: Mnk,
    /// The most rows and columns in a block.
    pub block: [usize; 2],
    /// The most of k in a panel.
    pub panel_width: usize,
    /// The most of k in the first panel, if an operand is streamed. The panels grow from there.
    pub first_panel_width: usize,
    /// The panel buffers of each operand: one more than the look-ahead.
    pub slots: usize,
    /// Whether an operand's slots take memory. They do not if all its panels are used in place.
    pub has_slots: PerOperand<bool>,
    /// How many blocks can be in progress at once.
    pub accumulators: usize,
    /// The last block multiplies this much of k a strip at a time, so that its download overlaps its GEMMs.
    pub tail_width: usize,
    /// The rows in such a strip.
    pub strip_rows: usize,
    pub element_bytes: PerMatrix<usize>,
    /// `None` if the product is native.
    pub int8: Option<Setup>,
    /// Why the int8 engine is not used, in words that follow "because".
    pub why_native: &'static str,
    /// The most bytes that the workspace may take, if the schedule is fitted again.
    pub room: usize,
}

impl Schedule {
    /// The number of ranks that each of m, n and k is divided among.
    pub fn grid(&self) -> Mnk {
        self.cube.grid()
    }

    pub fn layers(&self) -> usize {
        self.grid().k
    }

    /// The number of blocks on a rank, down and across.
    pub fn block_counts(&self) -> [usize; 2] {
        let [rows, cols] = self.block;
        [self.tile.m.div_ceil(rows), self.tile.n.div_ceil(cols)]
    }

    /// The largest block, with all of a rank's k.
    pub fn block_shape(&self) -> Mnk {
        let [m, n] = self.block;
        Mnk { m, n, k: self.tile.k }
    }

    /// The largest block, with the width of a panel.
    pub fn panel_shape(&self) -> Mnk {
        Mnk { k: self.panel_width, ..self.block_shape() }
    }

    pub fn redistributes(&self) -> bool {
        self.matrices.iter().any(|matrix| matrix.is_redistributed)
    }

    pub fn copies(&self) -> bool {
        self.matrices.iter().any(|matrix| matrix.is_copied)
    }

    pub fn streams(&self) -> bool {
        self.matrices.iter().any(|matrix| matrix.is_streamed)
    }

    /// Whether lack of memory has cut its blocks or panels so far that streaming is quicker than holding the matrices.
    pub fn is_cramped(&self, tuning: &Tuning) -> bool {
        const LEAST_PANEL: usize = 128;
        const LEAST_BLOCK: usize = 1024;
        let [down, across] = self.block_counts();
        let [rows, cols] = self.block;
        // B is broadcast again for each row of blocks, and A for each column.
        let rows_are_costly = down > 1 && (self.grid().sharing(Role::B) > 1 || rows < LEAST_BLOCK);
        let cols_are_costly = across > 1 && (self.grid().sharing(Role::A) > 1 || cols < LEAST_BLOCK);
        let is_narrow = self.panel_width < tuning.panel.unwrap_or(LEAST_PANEL).min(self.tile.k);
        rows_are_costly || cols_are_costly || is_narrow
    }

    /// Whether blocks are summed in the workspace, and not in C itself.
    pub(super) fn needs_accumulator(&self) -> bool {
        self.layers() > 1 || self.matrices.c.is_streamed
    }

    /// Whether the layers' partial results are exact integers, which are rounded after they have been added.
    pub(super) fn sums_layers_exactly(&self) -> bool {
        self.layers() > 1 && self.int8.is_some_and(|setup| !setup.is_per_panel)
    }

    /// The bytes in an element of an accumulator.
    pub(super) fn accumulator_element(&self) -> usize {
        self.int8
            .filter(|_| self.sums_layers_exactly())
            .map_or(self.element_bytes.c, |setup| setup.encoding.wide_bytes())
    }

    pub(super) fn engine_bytes(&self) -> EngineBytes {
        let Some(setup) = self.int8 else { return EngineBytes::default() };
        let Mnk { m: down, n: across, .. } = self.grid();
        let has_panels = self.panel_width < self.tile.k || down * across > 1 || self.streams();
        let has_terms = has_panels || setup.encoding.digit_pairs() > 1;
        let keeps_sums = has_terms && !setup.is_per_panel && self.layers() == 1;
        setup.bytes(self.panel_shape(), self.matrices.c.is_streamed && self.layers() == 1, keeps_sums)
    }

    pub(super) fn workspace(&self) -> WorkspaceSize {
        let bytes_if = |is_needed: bool, [rows, cols]: [usize; 2], size: usize| {
            if is_needed { padded(saturating_product([rows, cols, size])) } else { 0 }
        };
        let (layers, sum_size) = (self.layers(), self.accumulator_element());
        // The most of a block that one layer owns.
        let mut owned = self.block;
        let axis = self.scatter_axis;
        owned[axis] = owned[axis].min(self.tile.shape_of(Role::C)[axis].div_ceil(layers));
        let shifts = owned.map(|lines| bytes_if(self.sums_layers_exactly(), [lines, 1], size_of::<i32>()));
        WorkspaceSize {
            slot_bytes: PerOperand::from_fn(|side| {
                let shape = [self.block_shape().outer(side), self.panel_width];
                bytes_if(self.has_slots[side], shape, self.element_bytes[side.role()])
            }),
            slots: self.slots,
            accumulator_bytes: bytes_if(self.needs_accumulator(), self.block, sum_size),
            accumulators: self.accumulators,
            // A term for each layer, one for beta C, and the shifts with which exact terms are rounded.
            inbox_bytes: sum([
                saturating_product([layers + 1, bytes_if(layers > 1, owned, sum_size)]),
                sum(shifts),
            ]),
            engine_bytes: self.engine_bytes().total(),
        }
    }

    /// The bytes of device memory in the whole tiles that the product allocates.
    pub(super) fn temporaries_on_device(&self) -> usize {
        self.tile_bytes(|matrix| matrix.is_copied || matrix.is_redistributed && !matrix.on_host)
    }

    /// The same for host memory.
    pub(super) fn temporaries_on_host(&self) -> usize {
        self.tile_bytes(|matrix| matrix.is_redistributed && matrix.on_host)
    }

    fn tile_bytes(&self, counts: impl Fn(&Placement) -> bool) -> usize {
        let counted = Role::ALL.into_iter().filter(|&role| counts(&self.matrices[role]));
        sum(counted.map(|role| self.matrices[role].layout.max_tile_bytes(self.element_bytes[role])))
    }
}
