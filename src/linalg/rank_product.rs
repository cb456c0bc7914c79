//! One rank's part of one product: its tiles, the ranks that it talks to, its blocks of C and their panels.

use std::ops::Range;

use super::engine::{BlockSize, BlockStart};
use super::int8::Scaling;
use super::panel_pipeline::{PanelRequest, PanelSource};
use super::panels::{Panel, panels};
use super::product::Product;
use super::roles::{PerMatrix, PerOperand};
use super::schedule::Schedule;
use crate::array::Tile;
use crate::layout::{Mnk, Role, Side, Staircase};
use crate::transport::Key;

/// Stands for the root of an owner that is outside this rank's broadcast group.
const NOT_IN_GROUP: usize = usize::MAX;

/// Where a product stands among those that run in one SUMMA loop.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub is_first: bool,
    pub is_last: bool,
    /// How many of them must be complete before each operand is read.
    pub after_products: PerOperand<usize>,
}

impl Position {
    pub const ALONE: Self = Self { is_first: true, is_last: true, after_products: PerOperand { a: 0, b: 0 } };
}

pub(super) struct RankProduct<'a> {
    pub product: Product,
    pub schedule: &'a Schedule,
    pub sources: PerOperand<PanelSource<'a>>,
    pub c: Tile<'a>,
    /// Present if it runs on the int8 engine with one scaling for all of k.
    pub scaling: Option<&'a Scaling>,
    /// The ranks, one in each layer, whose partial results for this part of C are summed.
    pub layer_group: Vec<usize>,
    /// The rows and columns of C that this rank computes a result or a partial result for.
    shape: [usize; 2],
    /// The index in the broadcast group of each of [`Panel::owners`].
    roots: PerOperand<Vec<usize>>,
    panels: Vec<Panel>,
    /// The first block's panels, if they start narrow and grow.
    ramped_panels: Option<Vec<Panel>>,
    is_last: bool,
    key: Key,
}

impl<'a> RankProduct<'a> {
    /// The tiles must be in the schedule's layouts, with A and B as they are stored. It takes the communicator's
    /// next message key, so all ranks must make theirs in the same order.
    pub fn new(
        product: Product,
        schedule: &'a Schedule,
        tiles: PerMatrix<Tile<'a>>,
        position: Position,
    ) -> Self {
        let comm = tiles.c.comm;
        let cube = &schedule.cube;
        let coords = cube.coords(comm.rank());
        let sources = PerOperand::from_fn(|side| {
            let role = side.role();
            PanelSource {
                tile: tiles[role].region,
                element: tiles[role].size,
                rows_are_outer: product.rows_are_outer()[side],
                is_streamed: schedule.matrices[role].is_streamed,
                has_slots: schedule.has_slots[side],
                after_products: position.after_products[side],
                group: cube.line(coords, role.shared_dim()),
                own_index: coords[role.shared_dim()],
            }
        });
        let k_axes = PerOperand::from_fn(|side| schedule.matrices[side.role()].layout.axis(side.k_axis()));
        let roots = PerOperand::from_fn(|side| {
            let layout = &schedule.matrices[side.role()].layout;
            let mut roots = vec![NOT_IN_GROUP; k_axes[side].procs()];
            for (index, &rank) in sources[side].group.iter().enumerate() {
                roots[layout.coords(rank)[side.k_axis()]] = index;
            }
            roots
        });
        let is_in_this_layer = |owners: PerOperand<usize>| roots.a[owners.a] != NOT_IN_GROUP;
        let panels_from = |first_width| panels(k_axes, is_in_this_layer, first_width, schedule.panel_width);
        // No GEMM hides the very first upload, so it is kept short.
        let is_ramped = position.is_first && (sources.a.is_streamed || sources.b.is_streamed);
        Self {
            product,
            schedule,
            panels: panels_from(schedule.panel_width),
            ramped_panels: is_ramped
                .then(|| panels_from(schedule.panel_width.div_ceil(2).min(schedule.first_panel_width))),
            sources,
            c: tiles.c,
            scaling: None,
            layer_group: cube.line(coords, Role::C.shared_dim()),
            shape: Role::C.dims().map(|dim| cube.axes[dim].local_len(coords[dim])),
            roots,
            is_last: position.is_last,
            key: comm.next_key(),
        }
    }

    /// Its part of the triangle, if only that is wanted of C.
    pub fn staircase(&self) -> Option<Staircase<'a>> {
        let (cube, triangle) = (&self.schedule.cube, self.product.triangle?);
        let at = cube.coords(self.c.comm.rank());
        Some(Staircase { triangle, rows: &cube.axes.m, cols: &cube.axes.n, at: [at.m, at.n] })
    }

    /// The largest block on any rank.
    pub fn largest_block(&self) -> BlockSize {
        BlockSize { shape: self.schedule.block_shape(), element: self.c.size }
    }

    /// Its blocks, row by row. All ranks have as many, so some may be empty.
    pub fn blocks(&self) -> impl Iterator<Item = BlockOfC<'_>> + Clone {
        let [down, across] = self.schedule.block_counts();
        let [rows, cols] = self.shape;
        let [block_rows, block_cols] = self.schedule.block;
        let span = |nth: usize, len: usize, end: usize| end.min(nth * len)..end.min((nth + 1) * len);
        (0..down * across).map(move |index| BlockOfC {
            parent: self,
            index,
            rows: span(index / across, block_rows, rows),
            cols: span(index % across, block_cols, cols),
            panels: match &self.ramped_panels {
                Some(ramped) if index == 0 => ramped,
                _ => &self.panels,
            },
            ends_product: index + 1 == down * across,
        })
    }
}

/// A rectangle of a rank's part of C, which is summed over all of the rank's panels before the next is begun.
#[derive(Clone)]
pub(super) struct BlockOfC<'a> {
    pub parent: &'a RankProduct<'a>,
    index: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub panels: &'a [Panel],
    /// Whether it is the last block of its product.
    pub ends_product: bool,
}

impl<'a> BlockOfC<'a> {
    pub fn size(&self) -> BlockSize {
        let k = self.panels.iter().map(|panel| panel.width).sum();
        BlockSize { shape: Mnk { m: self.rows.len(), n: self.cols.len(), k }, element: self.parent.c.size }
    }

    pub fn start(&self) -> BlockStart {
        // With several layers, the write-back adds beta C once, when it sums them.
        let beta = if self.parent.schedule.layers() == 1 { self.parent.product.beta } else { 0.0.into() };
        BlockStart {
            size: self.size(),
            top: self.rows.start,
            left: self.cols.start,
            panels: self.panels.len(),
            beta,
        }
    }

    /// The panels of one operand that it needs, in order.
    pub fn requests(self, side: Side) -> impl Iterator<Item = PanelRequest<'a>> + Clone {
        let parent = self.parent;
        self.panels.iter().enumerate().map(move |(index, panel)| PanelRequest {
            source: &parent.sources[side],
            root: if panel.width == 0 { 0 } else { parent.roots[side][panel.owners[side]] },
            outer: match side {
                Side::A => self.rows.clone(),
                Side::B => self.cols.clone(),
            },
            inner: &panel.local[side],
            width: panel.width,
            key: self.key(side.role(), index),
            index,
        })
    }

    /// The key of the messages that sum it over the layers.
    pub fn layer_sum_key(&self) -> Key {
        self.key(Role::C, 0)
    }

    /// A key of its own for each block, panel and matrix.
    fn key(&self, role: Role, panel: usize) -> Key {
        self.parent.key.step((self.index << 32 | panel) * Role::ALL.len() + role.index())
    }

    /// The strips of rows in which it is finished and written back, counted from its own first row. There is
    /// always one, if only an empty one.
    pub fn strips(&self) -> Vec<Range<usize>> {
        let rows = self.rows.len();
        let height = if self.is_cut_into_strips() { self.parent.schedule.strip_rows } else { rows.max(1) };
        (0..rows.max(1)).step_by(height).map(|top| top..rows.min(top + height)).collect()
    }

    /// The indices of the panels that are multiplied whole: all but its [tail](Self::tail).
    pub fn panels_before_tail(&self) -> Range<usize> {
        0..self.tail().start
    }

    /// The *tail*: its last panels, which are multiplied strip by strip. It has at least the very last.
    pub fn tail(&self) -> Range<usize> {
        let Schedule { tail_width, slots, .. } = *self.parent.schedule;
        let wanted = if self.is_cut_into_strips() { tail_width } else { 0 };
        let mut count = 0;
        let mut width = 0;
        for panel in self.panels.iter().rev() {
            // The tail's panels are all held at once, and one slot is left for the panel before them.
            if width >= wanted || count == slots - 1 {
                break;
            }
            count += 1;
            width += panel.width;
        }
        self.panels.len() - count.max(1)..self.panels.len()
    }

    /// Only the very last block is, since the download of any other overlaps the GEMMs of the next.
    fn is_cut_into_strips(&self) -> bool {
        self.ends_product && self.parent.is_last && self.parent.schedule.strip_rows < self.rows.len()
    }
}
