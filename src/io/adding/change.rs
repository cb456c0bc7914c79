//! What a program asks to have written, as data. Pure.

use crate::array::Piece;
use crate::io::attributes::Attribute;
use crate::io::cell::Cell;

/// Which elements of a dataset are written.
#[derive(Clone, Debug)]
pub(crate) enum Part {
    /// All of a new one.
    Whole,
    /// Those of a numpy index.
    Slice(String),
    /// New ones at the end of this axis.
    Appended(usize),
    /// A new entry at the end of the first axis, which the data lacks.
    Stacked,
}

#[derive(Debug)]
pub(crate) enum Data<'a> {
    Array(Piece<'a>),
    /// The bytes of one element. Those of rank 0 count.
    Scalar(Vec<u8>),
    /// Zeros of this shape, which need not be written.
    Zeros(Vec<usize>),
}

/// How a dataset is stored, if it is new.
#[derive(Clone, Debug, Default)]
pub(crate) struct Storage {
    pub chunk: Option<Vec<usize>>,
    pub gzip: Option<u32>,
}

#[derive(Debug)]
pub(crate) struct Change<'a> {
    /// The dataset's.
    pub name: String,
    pub part: Part,
    pub cell: Cell,
    pub data: Data<'a>,
    pub storage: Storage,
}

/// An attribute to set.
#[derive(Debug)]
pub(crate) struct Note {
    /// The name of a dataset or a group.
    pub object: String,
    pub key: String,
    pub value: Attribute,
}

impl Change<'_> {
    /// The sizes of the data.
    pub fn shape(&self) -> Vec<usize> {
        match &self.data {
            Data::Array(piece) => piece.cut.shape(),
            Data::Scalar(_) => Vec::new(),
            Data::Zeros(shape) => shape.clone(),
        }
    }

    /// All that the ranks must agree on.
    pub fn describe(&self) -> String {
        let Self { name, part, cell, data, storage } = self;
        let data = match data {
            Data::Array(piece) => piece.cut.to_string(),
            Data::Scalar(_) => "one".into(),
            Data::Zeros(shape) => format!("{shape:?} zeros"),
        };
        format!("{data} of {cell} as {name} ({part:?}, {storage:?})")
    }
}
