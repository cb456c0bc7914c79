//! Reads an [`Input`] into a tile, a piece at a time.

use hdf5::{Datatype, OpenMode};
use ndarray::{ArrayView, ArrayViewMut, IxDyn};

use super::cell::{Cell, transpose};
use super::conversion::Conversion;
use super::input::Input;
use super::io_task::CancelToken;
use super::plain;
use super::raw::{self, Buffer};
use super::reshape::{Block, blocks, hyperslab_of, len_of, segments};
use super::selection::{ChunkEdges, Piece, Stripes, covering_pieces, has_short_runs, pieces};
use super::transfer::{Move, Target};
use super::window::{Mapping, Order};
use crate::array::Tile;
use crate::device::Staging;
use crate::element::ElementType;
use crate::error::{Error, ErrorKind, Result, error};
use crate::layout::{Layout, LocalRange, MatrixAxis};
use crate::progress;

impl Input {
    /// Fills `tile`, whose elements are `cell`: a type that products take, or what [`unchanged`](Self::unchanged) gave.
    ///
    /// Every rank must call it, unless it runs in an I/O task, whose `token` it is then given. After such a task the
    /// ranks must call [`confirm`](Self::confirm).
    pub fn read(&self, tile: &Tile<'_>, cell: Cell, token: Option<&CancelToken>) -> Result<()> {
        if self.shape().contains(&0) {
            return Ok(());
        }
        if let Some(address) = self.plain_address(tile, cell) {
            return self.read_plain(tile, address, token);
        }
        let ready =
            Reader::new(self, tile, cell, token).and_then(|it| Ok((it, Staging::new(tile.comm.device())?)));
        let (reader, mut staging) = if token.is_some() { ready } else { tile.comm.agree_on("read", ready) }?;
        let outcome = match self.window.mapping {
            Mapping::Along { axes, is_transposed } => {
                reader.read_rectangles(axes, is_transposed != self.is_transposed, &mut staging)
            }
            Mapping::Reshaped(order) => reader.read_blocks(order, &mut staging),
        };
        if token.is_some() { outcome } else { self.confirm(tile.comm, outcome) }
    }

    /// Where the dataset is, if it is large and [`plain`] can read it into `tile`. All ranks have the same answer.
    fn plain_address(&self, tile: &Tile<'_>, cell: Cell) -> Option<u64> {
        let Self { facts, window, .. } = self;
        let is_unchanged = self.stored_number().ok() == cell.number() && matches!(self.decoder(), Ok(None));
        let is_in_order = matches!(window.mapping, Mapping::Along { is_transposed, .. } if is_transposed == self.is_transposed);
        let suits = tile.layout.max_tile_bytes(tile.size) > tile.comm.limits().slab
            && plain::has_long_rows(&tile.layout, tile.size)
            && !has_short_runs(&tile.layout, tile.size);
        facts.plain_address.filter(|_| is_unchanged && is_in_order && window.takes_all(&facts.dims) && suits)
    }

    fn read_plain(&self, tile: &Tile<'_>, address: u64, token: Option<&CancelToken>) -> Result<()> {
        let (comm, name) = (tile.comm, self.to_string());
        let failed = |cause| error!(Io, "{name} cannot be read: {cause}");
        if let Some(token) = token {
            return plain::read(
                tile,
                &self.path,
                address,
                &|_, step| token.check().and_then(|()| step()),
                &failed,
            );
        }
        let supervise = |done: f64, step: &mut dyn FnMut() -> Result<()>| {
            comm.monitor().progress("reading", done);
            progress::heartbeat();
            comm.watchdog().guard(&format!("for {name}"), step)
        };
        self.confirm(comm, comm.agree_on("read", plain::read(tile, &self.path, address, &supervise, &failed)))
    }

    /// Whether reading it to a device takes a copy of the tile on the host.
    pub fn needs_host_copy(&self) -> bool {
        matches!(self.window.mapping, Mapping::Reshaped(_))
    }

    pub(super) fn failed(&self, cause: &hdf5::Error) -> Error {
        let kind = if raw::system_cause(cause).is_some() { ErrorKind::Io } else { ErrorKind::Invalid };
        Error::new(kind, format!("{self} cannot be read: {}", raw::cause(cause)))
    }
}

struct Reader<'a> {
    input: &'a Input,
    tile: &'a Tile<'a>,
    token: Option<&'a CancelToken>,
    /// HDF5 changes no more than the byte order: its other conversions are slow and not collective.
    memory_type: Option<Datatype>,
    conversion: Option<Conversion>,
    /// The bytes in an element before the conversion.
    size: usize,
    /// The most elements in one transfer.
    limit: usize,
}

impl<'a> Reader<'a> {
    fn new(input: &'a Input, tile: &'a Tile<'a>, cell: Cell, token: Option<&'a CancelToken>) -> Result<Self> {
        let (stored, conversion) = match cell {
            Cell::Opaque(_) => (None, None),
            Cell::Number(to) => {
                let (from, decoder, tolerance) = (input.stored_number()?, input.decoder()?, input.tolerance);
                let conversion = Conversion { name: input.to_string(), from, to, decoder, tolerance };
                (Some(from), Some(conversion).filter(|it| from != to || it.decoder.is_some()))
            }
        };
        let memory_type = stored.map(|number| input.facts.stored.memory_type(number)).transpose();
        let memory_type = memory_type.map_err(|cause| input.failed(&cause))?;
        let size = stored.map_or(tile.size, ElementType::size);
        let limit = (tile.comm.limits().slab / size.max(tile.size)).max(1);
        Ok(Self { input, tile, token, memory_type, conversion, size, limit })
    }

    /// As [`Target::run`], or by this rank alone if it is in an I/O task.
    fn run<P>(
        &self,
        suits_mpi_io: bool,
        pieces: impl Iterator<Item = P>,
        share: impl Fn(&P) -> f64,
        step: impl FnMut(&P, Move<'_>) -> Result<()>,
    ) -> Result<()> {
        let Input { path, facts, .. } = self.input;
        let target = Target {
            path,
            dataset: &facts.name,
            mode: OpenMode::Read,
            suits_mpi_io,
            chunk_cache: self.input.chunk_cache(self.tile.comm.limits().slab),
            memory_type: self.memory_type.clone(),
            failed: &|cause| self.input.failed(&cause),
        };
        match self.token {
            Some(token) => target.read_alone(token, pieces, step),
            None => target.run(self.tile.comm, pieces, share, step),
        }
    }

    /// Fills `values` with the stored numbers that `read` gives, after any conversion.
    fn converted(
        &self,
        unconverted: &mut Vec<u128>,
        values: &mut [u8],
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(conversion) = &self.conversion else { return read(values) };
        let numbers = scratch(unconverted, values.len() / self.tile.size * self.size);
        read(numbers)?;
        self.tile.comm.device().threads().install(|| conversion.run(numbers, values))
    }

    /// Reads a window whose rows and columns run along `axes` of the dataset.
    ///
    /// Each piece goes through up to four stages, and straight into the tile where it needs only the first: reading a
    /// rectangle, keeping this rank's rows and columns of it, converting the numbers, and transposing.
    fn read_rectangles(
        &self,
        axes: [Option<usize>; 2],
        is_transposed: bool,
        staging: &mut Staging,
    ) -> Result<()> {
        let (&Self { input: Input { facts, window, .. }, tile, size, limit, .. }, rank) =
            (self, self.tile.comm.rank());
        let layout = if is_transposed { tile.layout.transposed() } else { tile.layout.clone() };
        let is_plain = facts.is_contiguous && window.takes_all(&facts.dims) && !has_short_runs(&layout, size);
        let pieces: Box<dyn Iterator<Item = Piece>> = if is_plain {
            Box::new(pieces(&layout, rank, limit))
        } else {
            let edges = facts.chunk.as_ref().map(|chunk| {
                let edges = |axis: usize| ChunkEdges::new(window.positions[axis], chunk.dims[axis]);
                axes.map(|axis| axis.map_or(ChunkEdges::EVERY_INDEX, edges))
            });
            Box::new(covering_pieces(&layout, rank, edges, size, limit))
        };

        let (mut covering, mut unconverted, mut untransposed) = (Vec::new(), Vec::new(), Vec::new());
        let step = |piece: &Piece, transfer: Move<'_>| {
            let mut hyperslab = Vec::from_iter(window.positions.iter().copied().map(Stripes::from));
            for (axis, stripes) in
                axes.into_iter().zip(piece.stripes).filter_map(|(axis, it)| Some((axis?, it)))
            {
                hyperslab[axis] = stripes.among(window.positions[axis]);
            }
            let covered = piece.stripes.iter().map(Stripes::len).product::<usize>();
            let read_own = |bytes: &mut [u8]| {
                if covered == piece.len() {
                    return transfer(&hyperslab, Buffer::Into(bytes));
                }
                let rectangle = scratch(&mut covering, covered * size);
                transfer(&hyperslab, Buffer::Into(rectangle))?;
                keep_own(&layout, rank, piece, size, rectangle, bytes);
                Ok(())
            };
            let read = |bytes: &mut [u8]| self.converted(&mut unconverted, bytes, read_own);
            let [outer, inner] = piece.local.clone();
            if !is_transposed {
                return staging.write(tile.region.cells([outer, inner], tile.size), read);
            }
            let (slab, shape) =
                (scratch(&mut untransposed, piece.len() * tile.size), [inner.len(), outer.len()]);
            read(slab)?;
            staging.write(tile.region.cells([inner, outer], tile.size), |bytes| {
                tile.comm.device().threads().install(|| transpose(slab, bytes, shape, tile.size));
                Ok(())
            })
        };
        let elements = tile.shape().iter().product::<usize>() as f64;
        self.run(is_plain, pieces, |piece| piece.len() as f64 / elements, step)
    }

    /// Reads a reshaped window. If the input is its transpose, it must be one row or one column.
    fn read_blocks(&self, order: Order, staging: &mut Staging) -> Result<()> {
        let (&Self { input: Input { facts, window, .. }, tile, .. }, [rows, cols]) =
            (self, self.tile.shape());
        let own = |block: &Block| segments(window, order, block, &tile.layout, tile.comm.rank());
        let chunk = facts.chunk.as_ref().map(|chunk| &chunk.dims[..]);
        let blocks = blocks(window, chunk, self.limit).filter(|block| own(block).next().is_some());

        // Segments may be as short as one element, so they reach a device through a copy of the tile on the host.
        let mut on_host = tile.region.on_device().then(|| vec![0u8; rows * cols * tile.size]);
        let (mut unconverted, mut values, mut reordered) = (Vec::new(), Vec::new(), Vec::new());
        let step = |block: &Block, transfer: Move<'_>| {
            let hyperslab = hyperslab_of(block, &window.positions);
            let mut values = scratch(&mut values, len_of(block) * tile.size);
            self.converted(&mut unconverted, values, |numbers| transfer(&hyperslab, Buffer::Into(numbers)))?;
            if order == Order::ColumnMajor {
                let reordered = scratch(&mut reordered, values.len());
                reverse_axes(block, tile.size, values, reordered);
                values = reordered;
            }
            own(block).try_for_each(|segment| {
                let bytes = &values[segment.offset * tile.size..][..segment.cols.len() * tile.size];
                let fill = |to: &mut [u8]| {
                    to[..bytes.len()].copy_from_slice(bytes);
                    Ok(())
                };
                match &mut on_host {
                    Some(copy) => fill(&mut copy[(segment.row * cols + segment.cols.start) * tile.size..]),
                    None => staging.write(
                        tile.region.cells([segment.row..segment.row + 1, segment.cols], tile.size),
                        fill,
                    ),
                }
            })
        };
        self.run(
            false,
            blocks,
            |block| len_of(block) as f64 / window.dims.iter().product::<usize>() as f64,
            step,
        )?;

        let uploaded = on_host.map_or(Ok(()), |copy| {
            crate::memory::slabs([rows, cols], self.limit).try_for_each(|slab| {
                let first = (slab[0].start * cols + slab[1].start) * tile.size;
                staging.write(tile.region.cells(slab, tile.size), |to| {
                    to.copy_from_slice(&copy[first..][..to.len()]);
                    Ok(())
                })
            })
        });
        if self.token.is_some() { uploaded } else { tile.comm.agree_on("read", uploaded) }
    }
}

/// Copies the rows and columns that `rank` owns from the `rectangle` that covers a piece to `own`.
fn keep_own(layout: &Layout, rank: usize, piece: &Piece, size: usize, rectangle: &[u8], mut own: &mut [u8]) {
    let at = layout.coords(rank);
    let [rows, cols] = MatrixAxis::BOTH.map(|dim| {
        let first = piece.stripes[dim].start;
        let runs = layout.axis(dim).runs(at[dim], LocalRange::new(piece.local[dim].clone()));
        runs.map(move |run| run.start.get() - first..run.end.get() - first)
    });
    let (cols, row_bytes) = (Vec::from_iter(cols), piece.stripes[1].len() * size);
    for row in rows.flatten() {
        for run in &cols {
            let part;
            (part, own) = own.split_at_mut(run.len() * size);
            part.copy_from_slice(&rectangle[row * row_bytes + run.start * size..][..part.len()]);
        }
    }
}

/// Copies a block of elements of `size` bytes from row-major to column-major order.
fn reverse_axes(block: &Block, size: usize, from: &[u8], to: &mut [u8]) {
    // The bytes of an element are one more axis, which stays last.
    let dims = Vec::from_iter(block.iter().map(|range| range.len()).chain([size]));
    let axes = Vec::from_iter((0..block.len()).rev().chain([block.len()]));
    let from =
        ArrayView::from_shape(IxDyn(&dims), from).expect("the block fills its bytes").permuted_axes(axes);
    ArrayViewMut::from_shape(from.raw_dim(), to).expect("the block fills its bytes").assign(&from);
}

/// `len` bytes that are aligned for any number.
pub(super) fn scratch(words: &mut Vec<u128>, len: usize) -> &mut [u8] {
    words.resize(words.len().max(len.div_ceil(16)), 0);
    &mut bytemuck::cast_slice_mut(words)[..len]
}
