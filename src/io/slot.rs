//! A dataset that an output is to have, and the journal's record of it.

use hdf5::Datatype;
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::packing::Packing;
use super::raw;
use crate::element::ElementType;
use crate::error::{Result, error};

/// What the elements of an array are, in memory and in a file.
#[derive(Clone)]
pub(crate) struct Elements {
    pub cell: Cell,
    /// The number that the bytes of one are. Booleans and other enums have one, although their cell is opaque.
    pub number: Option<ElementType>,
    /// The HDF5 type in the file, unless that is the usual one for the cell. Only rank 0 has it.
    pub datatype: Option<Datatype>,
    pub packing: Packing,
}

impl From<ElementType> for Elements {
    fn from(number: ElementType) -> Self {
        Self { cell: Cell::Number(number), number: Some(number), datatype: None, packing: Packing::new() }
    }
}

/// A dataset that the file is to have.
#[derive(Clone)]
pub(crate) struct Slot {
    pub name: String,
    pub dims: Vec<usize>,
    pub elements: Elements,
}

impl Slot {
    pub fn cell(&self) -> Cell {
        self.elements.cell
    }

    pub fn bytes(&self) -> u64 {
        self.dims.iter().fold(self.cell().size(), |bytes, &len| bytes.saturating_mul(len)) as u64
    }
}

/// The journal's record of a [`Slot`] that has been written.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Written {
    pub(super) name: String,
    dims: Vec<usize>,
    cell: Cell,
    /// The slot's HDF5 type, serialised by `H5Tencode`.
    datatype: Option<Vec<u8>>,
    /// The dataset's byte offset in the file. `None` if it is empty.
    pub(super) offset: Option<u64>,
    #[serde(default)]
    packing: Packing,
}

impl Written {
    pub(super) fn new(Slot { name, dims, elements }: &Slot, offset: Option<u64>) -> hdf5::Result<Self> {
        let Elements { cell, datatype, packing, .. } = elements.clone();
        let datatype = datatype.as_ref().map(raw::encode_type).transpose()?;
        Ok(Self { name: name.clone(), dims: dims.clone(), cell, datatype, offset, packing })
    }

    pub fn slot(&self) -> Result<Slot> {
        let Self { name, dims, cell, datatype, packing, .. } = self.clone();
        let damaged = |cause| error!(Invalid, "the type of {name} is damaged: {}", raw::cause(&cause));
        let datatype = datatype.as_deref().map(raw::decode_type).transpose().map_err(damaged)?;
        let stored = datatype.as_ref().map(raw::classify).transpose().map_err(damaged)?;
        let number = cell.number().or_else(|| stored?.native_number());
        Ok(Slot { name, dims, elements: Elements { cell, number, datatype, packing } })
    }
}
