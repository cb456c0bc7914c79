//! Reads an [`Input`] into a tile, a piece at a time.
//!
//! Each piece goes through up to four stages, and straight into the tile where it needs none of the others: reading a
//! rectangle of the window, keeping this rank's rows and columns of it, converting the numbers, and transposing.

use std::ops::Range;

use hdf5::OpenMode;
use ndarray::{ArrayView, ArrayViewMut, IxDyn};

use super::cell::{Cell, transpose};
use super::conversion::Conversion;
use super::input::Input;
use super::io_task::CancelToken;
use super::raw::{self, Buffer};
use super::selection::{Chunking, Piece, Stripes, covering_pieces, has_short_runs, pieces};
use super::slice::Positions;
use super::transfer::{Move, Target};
use super::window::{Mapping, Order};
use crate::array::Tile;
use crate::device::Staging;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Layout, LocalRange, MatrixAxis};

impl Input {
    /// Fills `tile`, whose elements are `cell`: a type that products take, or what [`unchanged`](Self::unchanged) gave.
    ///
    /// Every rank must call it, unless it runs in an I/O task, whose `token` it is then given. After such a task the
    /// ranks must call [`confirm`](Self::confirm).
    pub fn read(&self, tile: &Tile<'_>, cell: Cell, token: Option<&CancelToken>) -> Result<()> {
        if self.shape().contains(&0) {
            return Ok(());
        }
        let outcome = self.read_pieces(tile, cell, token);
        if token.is_some() { outcome } else { self.confirm(tile.comm, outcome) }
    }

    fn read_pieces(&self, tile: &Tile<'_>, cell: Cell, token: Option<&CancelToken>) -> Result<()> {
        let (comm, failed) = (tile.comm, |cause| {
            let kind = if raw::system_cause(&cause).is_some() { ErrorKind::Io } else { ErrorKind::Invalid };
            Error::new(kind, format!("{self} cannot be read: {}", raw::cause(&cause)))
        });
        // HDF5 changes no more than the byte order: its other conversions are slow and not collective.
        let (own, conversion) = match cell {
            Cell::Opaque(_) => (None, None),
            Cell::Number(to) => {
                let (from, decoder, tolerance) = (self.stored_number()?, self.decoder()?, self.tolerance);
                let is_needed = from != to || decoder.is_some();
                (
                    Some(from),
                    is_needed.then(|| Conversion { name: self.to_string(), from, to, decoder, tolerance }),
                )
            }
        };
        let memory_type = own.map(|own| self.facts.stored.memory_type(own)).transpose().map_err(failed);
        let ready = memory_type.and_then(|kind| Ok((kind, Staging::new(comm.device())?)));
        let (memory_type, mut staging) = if token.is_some() { ready } else { comm.agree_on("read", ready) }?;

        let is_transposed =
            self.is_transposed != matches!(self.window.mapping, Mapping::Along { is_transposed: true, .. });
        let layout = if is_transposed { tile.layout.transposed() } else { tile.layout.clone() };
        let size = own.map_or(tile.size, |own| own.size());
        let limit = (comm.limits().slab / size.max(tile.size)).max(1);
        let is_plain = self.facts.is_contiguous
            && self.window.takes_all(&self.facts.dims)
            && matches!(self.window.mapping, Mapping::Along { .. })
            && !has_short_runs(&layout, size);
        let pieces: Box<dyn Iterator<Item = Piece>> = if is_plain {
            Box::new(pieces(&layout, comm.rank(), limit))
        } else {
            Box::new(covering_pieces(&layout, comm.rank(), self.chunking(), size, limit))
        };
        let chunk = self.facts.chunk.as_ref().filter(|_| self.facts.is_filtered);
        let target = Target {
            path: &self.path,
            dataset: &self.facts.name,
            mode: OpenMode::Read,
            suits_mpi_io: is_plain,
            chunk_cache: chunk.map(|chunk| chunk.iter().product::<usize>() * self.facts.stored.size),
            memory_type,
            failed: &failed,
        };

        let (mut covering, mut unconverted, mut untransposed) = (Vec::new(), Vec::new(), Vec::new());
        let threads = comm.device().threads();
        let step = |piece: &Piece, transfer: Move<'_>| {
            let (count, covered) = (piece.len(), piece.stripes.iter().map(Stripes::len).product::<usize>());
            let mut read_own = |bytes: &mut [u8]| {
                if covered == count {
                    return self.read_rectangle(&piece.stripes, size, bytes, transfer);
                }
                let rectangle = scratch(&mut covering, covered * size);
                self.read_rectangle(&piece.stripes, size, rectangle, transfer)?;
                keep_own(&layout, comm.rank(), piece, size, rectangle, bytes);
                Ok(())
            };
            let mut read = |bytes: &mut [u8]| {
                let Some(conversion) = &conversion else { return read_own(bytes) };
                let numbers = scratch(&mut unconverted, count * size);
                read_own(numbers)?;
                threads.install(|| conversion.run(numbers, bytes))
            };
            let [outer, inner] = piece.local.clone();
            if !is_transposed {
                return staging.write(tile.region.cells([outer, inner], tile.size), read);
            }
            let (slab, shape) = (scratch(&mut untransposed, count * tile.size), [inner.len(), outer.len()]);
            read(slab)?;
            staging.write(tile.region.cells([inner, outer], tile.size), |bytes| {
                threads.install(|| transpose(slab, bytes, shape, tile.size));
                Ok(())
            })
        };
        match token {
            Some(token) => target.read_alone(token, pieces, step),
            None => target.run(comm, tile.shape().iter().product(), pieces, step),
        }
    }

    /// How the file's chunks cut the window, with its axes in the order in which they are stored.
    fn chunking(&self) -> Chunking {
        match (self.window.mapping, &self.facts.chunk) {
            (Mapping::Reshaped(_), _) => Chunking::WholeRows,
            (Mapping::Along { .. }, None) => Chunking::None,
            (Mapping::Along { axes, .. }, Some(chunk)) => {
                Chunking::of(axes.map(|axis| axis.map(|axis| (self.window.positions[axis], chunk[axis]))))
            }
        }
    }

    /// Reads some rows and columns of the window, with its axes in the order in which they are stored.
    fn read_rectangle(
        &self,
        stripes: &[Stripes; 2],
        size: usize,
        bytes: &mut [u8],
        transfer: Move<'_>,
    ) -> Result<()> {
        match self.window.mapping {
            Mapping::Along { axes, .. } => {
                let mut hyperslab = Vec::from_iter(self.window.positions.iter().copied().map(Stripes::from));
                for (axis, stripes) in
                    axes.into_iter().zip(stripes).filter_map(|(axis, it)| Some((axis?, it)))
                {
                    hyperslab[axis] = stripes.among(self.window.positions[axis]);
                }
                transfer(&hyperslab, Buffer::Into(bytes))
            }
            // The rectangle is whole rows, or a part of one, and so its elements follow each other.
            Mapping::Reshaped(order) => {
                let first = stripes[0].start * self.window.shape()[1] + stripes[1].start;
                self.read_elements(order, first..first + bytes.len() / size, size, bytes, transfer)
            }
        }
    }

    /// Reads the elements `range` of all that the window takes, counted in `order`.
    fn read_elements(
        &self,
        order: Order,
        range: Range<usize>,
        size: usize,
        mut bytes: &mut [u8],
        transfer: Move<'_>,
    ) -> Result<()> {
        for positions in self.window.boxes(order, range) {
            let part;
            (part, bytes) =
                bytes.split_at_mut(positions.iter().map(|axis| axis.len).product::<usize>() * size);
            let hyperslab = Vec::from_iter(positions.iter().copied().map(Stripes::from));
            transfer(&hyperslab, Buffer::Into(part))?;
            if order == Order::ColumnMajor {
                reverse_axes(&positions, size, part);
            }
        }
        Ok(())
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

/// Rearranges a box of elements of `size` bytes from row-major to column-major order.
fn reverse_axes(positions: &[Positions], size: usize, bytes: &mut [u8]) {
    // The bytes of an element are one more axis, which stays last.
    let dims = Vec::from_iter(positions.iter().map(|axis| axis.len).chain([size]));
    let (axes, original) =
        (Vec::from_iter((0..positions.len()).rev().chain([positions.len()])), bytes.to_vec());
    let reversed = ArrayView::from_shape(IxDyn(&dims), &original).expect("the box fills its bytes");
    let reversed = reversed.permuted_axes(axes);
    ArrayViewMut::from_shape(reversed.raw_dim(), bytes).expect("the box fills its bytes").assign(&reversed);
}

/// `len` bytes that are aligned for any number.
fn scratch(words: &mut Vec<u128>, len: usize) -> &mut [u8] {
    words.resize(words.len().max(len.div_ceil(16)), 0);
    &mut bytemuck::cast_slice_mut(words)[..len]
}
