//! A dataset that a job reads: what it holds, and reading it into a tile.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::path::{Path, PathBuf};

use hdf5::types::{FixedAscii, VarLenAscii, VarLenUnicode};
use hdf5::{Dataset, Datatype, File, Group, LinkType, OpenMode};
use serde::{Deserialize, Serialize};

use super::cell::{Cell, check_exact, convert, transpose};
use super::io_task::CancelToken;
use super::raw::{self, Buffer, Stored};
use super::selection::{Stripes, pieces};
use super::transfer::{Move, Target};
use crate::array::Tile;
use crate::comm::Comm;
use crate::device::Staging;
use crate::element::ElementType;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::layout::{Grid, Layout};

/// How the program that wrote a dataset orders its axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    RowMajor,
    ColumnMajor,
}

/// What rank 0 finds out for all.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Facts {
    /// As stored: one or two.
    dims: Vec<usize>,
    stored: Stored,
    is_contiguous: bool,
    from_matlab: bool,
}

/// A dataset of one or two dimensions. One of one dimension counts as a column.
#[derive(Clone)]
pub(crate) struct Input {
    path: PathBuf,
    name: String,
    facts: Facts,
    is_transposed: bool,
    /// Whether reading it as a scalar may round.
    may_round: bool,
    /// The type in the file, on rank 0.
    datatype: Option<Datatype>,
}

impl Input {
    /// Looks at a dataset without reading it. Every rank must call it.
    pub fn inspect(comm: &Comm, path: &Path, name: &str, order: Option<Order>) -> Result<Self> {
        let mut datatype = None;
        let facts = comm.on_first("inspect a dataset", || {
            let dataset = find(&open(path)?, path, name)?;
            let unreadable = |cause| error!(Invalid, "cannot be read: {}", raw::cause(&cause));
            let facts = raw::type_of(&dataset).and_then(|own| examine(&dataset, datatype.insert(own)));
            facts
                .map_err(unreadable)
                .and_then(|facts| facts)
                .map_err(|why| error!(Invalid, "{name} in {} {why}", path.display()))
        })?;
        let is_transposed =
            facts.dims.len() == 2 && order.map_or(facts.from_matlab, |order| order == Order::ColumnMajor);
        Ok(Self { path: path.into(), name: name.into(), facts, is_transposed, may_round: true, datatype })
    }

    pub fn shape(&self) -> [usize; 2] {
        let [rows, cols] = [self.facts.dims[0], self.facts.dims.get(1).copied().unwrap_or(1)];
        if self.is_transposed { [cols, rows] } else { [rows, cols] }
    }

    /// Whether it has one dimension.
    pub fn is_flat(&self) -> bool {
        self.facts.dims.len() == 1
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The same, to be refused rather than rounded: now if its type is too wide, and otherwise when a value is.
    pub fn unrounded(self) -> Result<Self> {
        let (size, number) = (self.facts.stored.size, self.number()?);
        // A complex type may have padding, but not as much as its parts.
        let is_too_wide = size >= 2 * number.size() && number.scalar().is_double()
            || !number.scalar().is_complex() && size > 8;
        ensure!(
            !is_too_wide,
            "{self} has elements of {size} bytes, which are wider than {}; give `dtype` to have them rounded",
            number.scalar()
        );
        Ok(Self { may_round: false, ..self })
    }

    /// The number that its elements can be read as.
    pub fn number(&self) -> Result<ElementType> {
        self.facts
            .stored
            .number
            .clone()
            .map_err(|what| error!(Invalid, "{self} holds {what}, not numbers").agreed())
    }

    /// How to hold its elements so that they can be written back unchanged, and on rank 0 the type
    /// to write them as, unless that is the usual one for the cell.
    pub fn exact(&self) -> Result<(Cell, Option<Datatype>)> {
        match &self.facts.stored {
            Stored { number: Ok(number), is_exact: true, .. } => {
                Ok((Cell::Number(*number), self.datatype.clone().filter(|_| !number.scalar().is_complex())))
            }
            Stored { is_plain: true, size, .. } => Ok((Cell::Opaque(*size), self.datatype.clone())),
            _ => Err(error!(
                Invalid,
                "{self} holds elements of varying size or references, which cannot be moved"
            )
            .agreed()),
        }
    }

    /// Fills `tile`, whose elements are `cell`: a type that products take, or what [`exact`](Self::exact) gave.
    /// Every rank must call it, unless it runs in an I/O task, whose `token` it is then given.
    pub fn read(&self, tile: &Tile<'_>, cell: Cell, token: Option<&CancelToken>) -> Result<()> {
        if self.shape().contains(&0) {
            return Ok(());
        }
        let (comm, failed) = (tile.comm, |cause| {
            let kind = if raw::system_cause(&cause).is_some() { ErrorKind::Io } else { ErrorKind::Invalid };
            Error::new(kind, format!("{self} cannot be read: {}", raw::cause(&cause)))
        });
        // HDF5 changes no more than the byte order: its other conversions are slow and not collective.
        let own = if matches!(cell, Cell::Opaque(_)) { None } else { Some(self.number()?) };
        let conversion = match (own, cell.number()) {
            (Some(own), Some(wanted)) if own != wanted => Some((own, wanted)),
            _ => None,
        };
        let memory_type =
            own.map(|own| raw::datatype(own, &self.facts.stored.parts)).transpose().map_err(failed);
        let ready = memory_type.and_then(|kind| Ok((kind, Staging::new(comm.device())?)));
        let (memory_type, mut staging) = if token.is_some() { ready } else { comm.agree_on("read", ready) }?;
        let (path, dataset, is_contiguous) = (&self.path, &self.name, self.facts.is_contiguous);
        let target =
            Target { path, dataset, mode: OpenMode::Read, is_contiguous, memory_type, failed: &failed };

        let own_size = own.map_or(tile.size, ElementType::size);
        let stored = if self.is_transposed { tile.layout.transposed() } else { tile.layout.clone() };
        let limit = comm.limits().slab / own_size.max(tile.size);
        let (mut unconverted, mut untransposed, threads) = (Vec::new(), Vec::new(), comm.device().threads());
        let (name, may_round) = (self.to_string(), self.may_round);
        let step = |[outer, inner]: &[Stripes; 2], transfer: Move<'_>| {
            let count = outer.local.len() * inner.local.len();
            let mut read = |bytes: &mut [u8]| {
                let Some((own, wanted)) = conversion else { return transfer(Buffer::Into(bytes)) };
                let numbers = scratch(&mut unconverted, count * own_size);
                transfer(Buffer::Into(numbers))?;
                threads.install(|| {
                    convert((own, numbers), (wanted, bytes));
                    if may_round { Ok(()) } else { check_exact(&name, own, numbers) }
                })
            };
            let [outer, inner] = [outer, inner].map(|stripes| stripes.local.clone());
            if !self.is_transposed {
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
            Some(token) => target.read_alone(token, pieces(&stored, comm.rank(), limit), step),
            None => target.run(comm, &stored, limit, step),
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.name, self.path.display())
    }
}

/// `path`, and the files that a dataset in it takes its values from: through an external link, as a
/// virtual dataset at any depth, or as raw external storage.
pub(crate) fn files_behind(path: &Path, name: &str) -> Vec<PathBuf> {
    let (mut files, mut seen) = (Vec::new(), BTreeSet::new());
    let mut queue = VecDeque::from([(PathBuf::from(path), String::from(name))]);
    while let Some((path, name)) = queue.pop_front() {
        files.push(path.clone());
        let is_new = path.canonicalize().is_ok_and(|real| seen.insert((real, name.clone())));
        let Some(dataset) = is_new.then(|| open(&path).ok()?.dataset(&name).ok()).flatten() else { continue };
        let home = PathBuf::from(dataset.filename());
        // HDF5 looks beside the file and in the working directory.
        let places = |file: &str| {
            if file == "." { vec![home.clone()] } else { vec![home.with_file_name(file), file.into()] }
        };
        files.push(home.clone());
        if let Ok(list) = dataset.dcpl() {
            files.extend(list.external().iter().flat_map(|part| places(&part.name)));
            for raw::VirtualSource { file, dataset: name } in raw::virtual_sources(&list) {
                queue.extend(places(&file).into_iter().map(|path| (path, name.clone())));
            }
        }
    }
    files
}

/// `len` bytes that are aligned for any number.
fn scratch(words: &mut Vec<u128>, len: usize) -> &mut [u8] {
    words.resize(words.len().max(len.div_ceil(16)), 0);
    &mut bytemuck::cast_slice_mut(words)[..len]
}

fn open(path: &Path) -> Result<File> {
    let refused = |why: &dyn fmt::Display| error!(Invalid, "cannot read {}: {why}", path.display());
    // Opening a pipe would wait for a writer.
    if !std::fs::metadata(path).map_err(|cause| refused(&cause))?.is_file() {
        return Err(refused(&"it is not a file"));
    }
    raw::open(path, OpenMode::Read).map_err(|cause| match raw::cause(&cause) {
        cause if cause.contains("signature not found") => {
            refused(&"it is not an HDF5 file (MATLAB writes one with -v7.3)")
        }
        cause => refused(&cause),
    })
}

fn find(file: &File, path: &Path, name: &str) -> Result<Dataset> {
    const LISTED: usize = 20;
    file.dataset(name).map_err(|cause| {
        let mut names = Vec::new();
        list(file, "", &mut 10_000, &mut names);
        let problem = if file.group(name).is_ok() {
            "is a group, not a dataset".into()
        } else if file.link_exists(name) {
            format!("cannot be opened: {}", raw::cause(&cause))
        } else {
            "does not exist".into()
        };
        names.sort_by_cached_key(|other| strsim::levenshtein(name, other));
        let rest = if names.len() > LISTED { ", ..." } else { "" };
        let known =
            if names.is_empty() { "none".into() } else { names[..names.len().min(LISTED)].join(", ") };
        error!(Invalid, "{name} in {} {problem}; its datasets are: {known}{rest}", path.display())
    })
}

/// Collects the datasets below `group`, looking at no more than `budget` links: groups can form loops.
fn list(group: &Group, prefix: &str, budget: &mut usize, names: &mut Vec<String>) {
    const DEEPEST: usize = 16;
    for (name, link) in
        group.links(hdf5::IndexType::Name, hdf5::IterationOrder::Increasing).unwrap_or_default()
    {
        if *budget == 0 {
            return;
        }
        *budget -= 1;
        let full = format!("{prefix}/{name}");
        if link.link_type == LinkType::External {
            continue;
        } else if group.dataset(&name).is_ok() {
            names.push(full);
        } else if let Ok(inner) = group.group(&name)
            && link.link_type == LinkType::Hard
            && full.matches('/').count() < DEEPEST
        {
            list(&inner, &full, budget, names);
        }
    }
}

/// The inner error says why the dataset is no matrix, and continues a sentence that names it.
fn examine(dataset: &Dataset, datatype: &Datatype) -> hdf5::Result<Result<Facts>> {
    let class = dataset.attr("MATLAB_class").ok().map(|class| {
        let fixed = class.read_scalar::<FixedAscii<32>>().map(|text| text.to_string());
        let ascii = |_| class.read_scalar::<VarLenAscii>().map(|text| text.to_string());
        fixed
            .or_else(ascii)
            .or_else(|_| class.read_scalar::<VarLenUnicode>().map(|text| text.to_string()))
            .unwrap_or_default()
    });
    let (mut dims, mut stored) = (dataset.get_shape()?, raw::classify(datatype)?);
    if class.as_deref() == Some("char") {
        (stored.number, stored.is_exact) = (Err("text".into()), false);
    }
    // MATLAB stores an empty matrix as the list of its sizes.
    if class.is_some() && dataset.attr("MATLAB_empty").is_ok() && dims == [2] {
        let sizes: Vec<usize> =
            dataset.read_raw::<u64>()?.into_iter().rev().map(|len| len as usize).collect();
        if sizes.contains(&0) {
            dims = sizes;
        }
    }
    let is_contiguous = dataset.offset().is_some();
    let (missing, from_matlab) = (raw::missing_filter(dataset)?, class.is_some());
    Ok((|| {
        ensure!(
            (1..=2).contains(&dims.len()),
            "has {} dimensions {dims:?}, and only 1 or 2 make a matrix",
            dims.len()
        );
        if let Some(filter) = missing {
            return Err(error!(
                Invalid,
                "needs HDF5 filter {filter}, which is not installed; HDF5_PLUGIN_PATH says where to look"
            ));
        }
        let shape = [dims[0], dims.get(1).copied().unwrap_or(1)];
        Layout::blocked(shape, Grid::new(1, 1)?).map_err(|why| why.within("cannot be used"))?;
        Ok(Facts { dims, stored, is_contiguous, from_matlab })
    })())
}
