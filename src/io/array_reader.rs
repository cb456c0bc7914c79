//! Reads an [`Input`] of any number of dimensions into a distributed array. Each chunk is read once, by one rank.

use hdf5::{Dataset, Datatype, OpenMode};

use super::cell::{Cell, check_range, convert, convert_integers};
use super::input::Input;
use super::raw::{self, Buffer};
use super::reader::scratch;
use super::reshape::{hyperslab_of, len_of};
use super::rounds::Rounds;
use super::window::{Mapping, Order};
use crate::array::Piece;
use crate::element::ElementType;
use crate::error::{Result, ensure};

/// Numbers of one type in the file, which become another in memory.
#[derive(Clone, Copy)]
struct Cast {
    from: ElementType,
    to: ElementType,
}

impl Input {
    /// Overwrites `piece`, whose elements are `cell`. Every rank must call it.
    pub(super) fn read_array(&self, piece: &Piece<'_>, cell: Cell) -> Result<()> {
        let (comm, shape) = (&piece.comm, piece.cut.shape());
        // Only a single value, which is read as an array of one, can have no dimensions.
        let dims = if self.window.dims.is_empty() { &[1][..] } else { &self.window.dims };
        let ready = self.cast_to(cell).and_then(|cast| {
            ensure!(
                dims == shape,
                "{self} has {:?} elements to read, but the array is {shape:?}",
                self.window.dims
            );
            Ok((cast, self.open(cast, comm.limits().slab).map_err(|cause| self.failed(&cause))?))
        });
        let (cast, (dataset, memory_type)) =
            comm.agree_on(&format!("read {} of {cell}", piece.cut), ready)?;

        let is_reversed = matches!(self.window.mapping, Mapping::Reshaped(Order::ColumnMajor));
        let piece = if is_reversed {
            piece.permuted(&Vec::from_iter((0..shape.len()).rev()))?
        } else {
            piece.clone()
        };
        let chunk = self.facts.chunk.as_ref().map(|chunk| &chunk.dims[..]);
        let mut rounds = Rounds::new(&piece, &self.window.positions, chunk, comm.size())?;
        let mut unconverted = Vec::new();
        let outcome = (0..rounds.count).try_for_each(|round| {
            let filled = rounds.own(round).map_or(Ok(()), |(block, values)| {
                let hyperslab = hyperslab_of(block, &self.window.positions);
                let read = |bytes: &mut [u8]| {
                    let transfer =
                        || raw::transfer(&dataset, None, &memory_type, Some(&hyperslab), Buffer::Into(bytes));
                    comm.watchdog()
                        .guard(&format!("for {self}"), transfer)
                        .map_err(|cause| self.failed(&cause))
                };
                let Some(Cast { from, to }) = cast.filter(|cast| cast.from != cast.to) else {
                    return read(values);
                };
                let numbers = scratch(&mut unconverted, len_of(block) * from.size());
                read(numbers)?;
                if to.is_integer() {
                    return convert_integers(&self.to_string(), (from, numbers), (to, values));
                }
                comm.device().threads().install(|| {
                    convert((from, numbers), (to, values));
                    check_range(&self.to_string(), (from, numbers), (to, values))
                })
            });
            rounds.scatter(round, filled)
        });
        self.confirm(comm, outcome)
    }

    /// `None` for bytes that are taken as they are.
    fn cast_to(&self, cell: Cell) -> Result<Option<Cast>> {
        let stored = &self.facts.stored;
        let Cell::Number(to) = cell else {
            ensure!(
                stored.number.is_err() && stored.is_plain && stored.size == cell.size(),
                "{self} does not hold {cell}"
            );
            return Ok(None);
        };
        let from = self.stored_number()?;
        ensure!(
            to.scalar().is_complex() || !from.scalar().is_complex(),
            "{self} is complex, and the array is {to}"
        );
        ensure!(from.is_integer() || !to.is_integer(), "{self} holds {from}, which cannot be read as {to}");
        Ok(Some(Cast { from, to }))
    }

    /// The dataset, and the type to read it with.
    fn open(&self, cast: Option<Cast>, most_cached: usize) -> hdf5::Result<(Dataset, Datatype)> {
        let dataset = raw::open_with_cache(&self.path, OpenMode::Read, self.chunk_cache(most_cached))?
            .dataset(&self.facts.name)?;
        let memory_type =
            cast.map_or_else(|| dataset.dtype(), |cast| self.facts.stored.memory_type(cast.from))?;
        Ok((dataset, memory_type))
    }
}
