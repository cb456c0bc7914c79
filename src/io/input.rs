//! A dataset that is to be read: what it holds, and which part of it is taken.

use std::fmt;
use std::path::{Path, PathBuf};

use hdf5::{Dataset, Datatype};
use serde::{Deserialize, Serialize};

use super::attributes;
use super::cell::Cell;
use super::lookup::{find, open, resolve};
use super::packing::{Decoder, Packing, Tolerance};
use super::parts::{Chunk, Snapshot, check_parts, chunk_of};
use super::raw::{self, Stored};
use super::redo;
use super::selection::LEAST_RUN;
use super::slice::Positions;
use super::slot::Elements;
use super::window::{Order, View, Window};
use crate::comm::Comm;
use crate::element::ElementType;
use crate::error::{Result, ensure, error, printable};

/// The classes of MATLAB whose datasets hold numbers. Those of other classes hold text, or handles of objects.
const MATLAB_NUMBERS: [&str; 11] =
    ["double", "single", "logical", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"];

/// What rank 0 finds out for all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Facts {
    /// The dataset's own name, which for a netCDF variable may differ from the one that was asked for.
    pub name: String,
    pub dims: Vec<usize>,
    pub stored: Stored,
    pub is_contiguous: bool,
    /// Where its elements are in the file, if they are there in order, and are numbers as memory has them.
    pub plain_address: Option<u64>,
    pub chunk: Option<Chunk>,
    from_matlab: bool,
    packing: Packing,
}

impl Facts {
    fn window(&self, view: &View) -> Result<Window> {
        Window::new(&self.dims, if self.from_matlab { Order::ColumnMajor } else { Order::RowMajor }, view)
    }
}

/// A dataset, or a part of one, as a matrix.
#[derive(Clone)]
pub(crate) struct Input {
    pub(super) path: PathBuf,
    name: String,
    pub(super) facts: Facts,
    pub(super) window: Window,
    /// Whether the matrix is the transpose of the window.
    pub(super) is_transposed: bool,
    pub tolerance: Tolerance,
    /// The type in the file, on rank 0.
    datatype: Option<Datatype>,
    /// The files as they were when it was inspected, on rank 0.
    snapshot: Snapshot,
}

impl Input {
    /// Looks at a dataset without reading it. Every rank must call it.
    pub fn inspect(comm: &Comm, path: &Path, name: &str, view: &View) -> Result<Self> {
        let (mut datatype, mut snapshot) = (None, Snapshot::default());
        let about = |why| error!(Invalid, "{name} in {} {why}", path.display());
        let mut facts = comm.on_first("inspect a dataset", || {
            redo::complete(path)?;
            snapshot = Snapshot::take(path, name);
            let file = open(path)?;
            let own_name = resolve(&file, path, name)?;
            let dataset = find(&file, path, &own_name)?;
            let unreadable = |cause| about(error!(Invalid, "cannot be read: {}", raw::cause(&cause)));
            let facts = raw::type_of(&dataset)
                .and_then(|own| examine(path, &dataset, own_name, datatype.insert(own)));
            let facts = facts.map_err(unreadable)?.map_err(about)?;
            facts.window(view).and_then(|window| check_parts(&dataset, &window.positions)).map_err(about)?;
            Ok(facts)
        })?;
        if view.is_raw {
            facts.packing.clear();
        }
        let window = facts.window(view).map_err(|why| about(why).agreed())?;
        Ok(Self {
            path: path.into(),
            name: name.into(),
            facts,
            window,
            is_transposed: false,
            tolerance: Tolerance::ANY,
            datatype,
            snapshot,
        })
    }

    /// The `outcome` of reading it, unless a file behind it is no longer the one that was inspected. That is also the
    /// likely cause of any other failure. Every rank must call it, after all have read.
    pub fn confirm(&self, comm: &Comm, outcome: Result<()>) -> Result<()> {
        if outcome.as_ref().is_err_and(|failure| !failure.is_agreed()) {
            return outcome;
        }
        comm.on_first("see that an input is unchanged", || {
            self.snapshot.check_unchanged().map_err(|why| error!(Invalid, "{self} cannot be read: {why}"))
        })
        .and(outcome)
    }

    pub fn shape(&self) -> [usize; 2] {
        let [rows, cols] = self.window.shape();
        if self.is_transposed { [cols, rows] } else { [rows, cols] }
    }

    /// The bytes of a chunk, if HDF5 is to read each whole and keep it while it is used.
    ///
    /// Otherwise it reads an unfiltered chunk of over 1 MiB a row at a time. That suits wide rows, and a slice that
    /// takes few of them.
    pub(super) fn chunk_cache(&self, most_bytes: usize) -> Option<usize> {
        let chunk = self.facts.chunk.as_ref()?;
        let (_, outer) = chunk.dims.split_last()?;
        let taken = |(&len, axis): (&usize, &Positions)| len.div_ceil(axis.step).min(axis.len);
        let rows_taken: usize = outer.iter().zip(&self.window.positions).map(taken).product();
        let has_many_short_rows =
            rows_taken.saturating_mul(LEAST_RUN) > chunk.bytes && chunk.bytes <= most_bytes;
        (chunk.is_filtered || has_many_short_rows).then_some(chunk.bytes)
    }

    /// Whether it has one dimension.
    pub fn is_flat(&self) -> bool {
        self.window.dims.len() == 1
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// Fails if its type is wider than any that products take.
    pub fn check_width(&self) -> Result<()> {
        let (size, number) = (self.facts.stored.size, self.stored_number()?);
        // A complex type may have padding, but not as much as its parts.
        let is_too_wide = size >= 2 * number.size() && number.scalar().is_double()
            || !number.scalar().is_complex() && size > 8;
        ensure!(
            !is_too_wide,
            "{self} has elements of {size} bytes, which are wider than {}; give `dtype` to have them rounded",
            number.scalar()
        );
        Ok(())
    }

    /// The number that its elements can be read as.
    pub(super) fn stored_number(&self) -> Result<ElementType> {
        let number = self.facts.stored.number.clone();
        number.map_err(|what| error!(Invalid, "{self} holds {what}, not numbers").agreed())
    }

    pub(super) fn decoder(&self) -> Result<Option<Decoder>> {
        Decoder::new(&self.facts.packing, self.stored_number()?)
            .map_err(|why| error!(Invalid, "{self} {why}").agreed())
    }

    /// The type of its values.
    pub fn number(&self) -> Result<ElementType> {
        self.decoder()?.map_or_else(|| self.stored_number(), |decoder| Ok(decoder.number()))
    }

    /// The same, to be read without decoding, and how to hold its elements so that they can be written back unchanged.
    pub fn unchanged(mut self) -> Result<(Self, Elements)> {
        let (stored, packing) = (&self.facts.stored, std::mem::take(&mut self.facts.packing));
        let (cell, datatype) = match stored {
            Stored { number: Ok(number), is_exact: true, .. } => {
                (Cell::Number(*number), self.datatype.clone().filter(|_| !number.scalar().is_complex()))
            }
            Stored { is_plain: true, size, .. } => (Cell::Opaque(*size), self.datatype.clone()),
            _ => {
                let why = "holds elements of varying size or references, which cannot be moved";
                return Err(error!(Invalid, "{self} {why}").agreed());
            }
        };
        let number = cell.number().or(stored.native_number());
        Ok((self, Elements { cell, number, datatype, packing }))
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(format_args!("{} in {}", self.name, self.path.display())))
    }
}

/// The inner error says why the dataset cannot be used, and continues a sentence that names it.
fn examine(path: &Path, dataset: &Dataset, name: String, datatype: &Datatype) -> hdf5::Result<Result<Facts>> {
    let (mut dims, mut stored) = (dataset.get_shape()?, raw::classify(datatype)?);
    if dataset.space()?.is_null() {
        return Ok(Err(error!(Invalid, "has no shape and no elements")));
    }
    let class = attributes::text(dataset, "MATLAB_class");
    // MATLAB stores an empty matrix as the list of its sizes.
    if class.is_some() && dataset.attr("MATLAB_empty").is_ok() && matches!(dims[..], [2..=32]) {
        let sizes = Vec::from_iter(dataset.read_raw::<u64>()?.into_iter().rev().map(|len| len as usize));
        if sizes.contains(&0) {
            dims = sizes;
        }
    }
    let is_numeric = |class: &str| MATLAB_NUMBERS.iter().any(|known| known.eq_ignore_ascii_case(class));
    match class.as_deref() {
        Some("char") => (stored.number, stored.is_exact) = (Err("text".into()), false),
        Some(class) if !class.is_empty() && !is_numeric(class) && !dims.contains(&0) => {
            let remedy = "only numeric and logical arrays can be read, so convert it to one in MATLAB";
            return Ok(Err(error!(Invalid, "is of the MATLAB class `{class}`; {remedy}")));
        }
        _ => {}
    }
    let filters = raw::filters(dataset)?;
    if let Some(filter) = filters.iter().find(|filter| !filter.is_installed) {
        let remedy = "HDF5_PLUGIN_PATH says where to look";
        return Ok(Err(error!(
            Invalid,
            "needs HDF5 filter {}, which is not installed; {remedy}", filter.name
        )));
    }
    let is_as_in_memory = match stored.number {
        Ok(number) => stored.memory_type(number)? == *datatype,
        Err(_) => false,
    };
    // An external link leads to another file, and a dataset that nobody has written has no place.
    let is_here = Path::new(&dataset.filename()) == path && dataset.storage_size() > 0;
    Ok(Ok(Facts {
        plain_address: dataset.offset().filter(|_| is_as_in_memory && is_here),
        name,
        dims,
        stored,
        is_contiguous: dataset.offset().is_some(),
        chunk: chunk_of(dataset),
        from_matlab: class.is_some(),
        packing: attributes::read_packing(dataset)?,
    }))
}
