//! Where a step's data comes from, as the job names it.

use std::path::PathBuf;

use super::array::Array;
use super::earlier::{Earlier, ResultSpecs};
use super::tree::{Node, Place, Table, Value, nearest};
use crate::comm::Comm;
use crate::error::{Result, error};
use crate::io::{Input, Order, View, shape_of};
use crate::layout::{Grid, Layout};

const KEYS: &[&str] = &[
    "file", "dataset", "order", "random", "seed", "result", "identity", "diagonal", "slice", "shape",
    "decode",
];
const FORMS: &str = "{ file = ..., dataset = ... }, { random = [rows, columns] }, { result = ... }, \
                     { identity = n } or { diagonal = ... }";

/// A source as the job names it.
#[derive(Clone, Debug)]
pub(super) struct Source {
    pub place: Place,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    File { path: PathBuf, dataset: String, view: View },
    Random { dims: Vec<usize>, seed: u64 },
    Result { name: String, view: View },
    Identity(usize),
    Diagonal(Box<Origin>),
}

pub(super) fn dataset_name(node: &Node) -> Result<String> {
    crate::io::canonical_name(node.text()?).ok_or_else(|| node.expected("a dataset's name such as \"/C\""))
}

/// The one or two sizes of an array.
fn dims(node: &Node) -> Result<Vec<usize>> {
    let dims = match node.items("[rows, columns]")? {
        [rows] => vec![rows.count(0)?],
        _ => node.pair(0)?.into(),
    };
    check_size(shape_of(&dims)).map_err(|why| why.within(&node.place))?;
    Ok(dims)
}

fn check_size(shape: [usize; 2]) -> Result<()> {
    Layout::blocked(shape, Grid::new(1, 1)?).map(drop)
}

fn view(table: Table<'_>) -> Result<View> {
    let orders = [("row-major", Order::RowMajor), ("column-major", Order::ColumnMajor)];
    let slice = |node: &Node| {
        let Value::Text(text) = &node.value else {
            return Err(node.expected("text such as \"0, :, 10:20\""));
        };
        text.parse().map_err(|why| node.place.error(format_args!("in `slice`, {why}")))
    };
    Ok(View {
        order: table.read("order", |node| node.choice(&orders))?,
        slice: table.read("slice", slice)?.unwrap_or_default(),
        shape: table.read("shape", dims)?,
        is_raw: table.read("decode", Node::truth)? == Some(false),
        is_array: false,
    })
}

impl Source {
    pub fn parse(node: &Node) -> Result<Self> {
        if !matches!(node.value, Value::Table(_)) {
            return Err(node.expected(FORMS));
        }
        let table = node.table(KEYS)?;
        let has = |keys: &[&str]| keys.iter().any(|key| table.get(key).is_some());
        let forms: [&[&str]; 5] =
            [&["file", "dataset", "order"], &["result"], &["random", "seed"], &["identity"], &["diagonal"]];
        let origin = match Vec::from_iter(forms.into_iter().filter(|keys| has(keys)).map(|keys| keys[0]))[..]
        {
            ["file"] => Origin::File {
                path: table.need("file")?.path()?,
                dataset: dataset_name(table.need("dataset")?)?,
                view: view(table)?,
            },
            ["result"] => Origin::Result { name: dataset_name(table.need("result")?)?, view: view(table)? },
            [_] if has(&["slice", "shape", "decode"]) => {
                return Err(node
                    .place
                    .error("`slice`, `shape` and `decode` are only for a dataset or a result"));
            }
            ["random"] => Origin::Random {
                dims: dims(table.need("random")?)?,
                seed: table.read("seed", |node| node.count(0))?.unwrap_or(0) as u64,
            },
            ["identity"] => Origin::Identity(table.need("identity")?.count(0)?),
            ["diagonal"] => Origin::Diagonal(Self::parse(table.need("diagonal")?)?.origin.into()),
            _ => return Err(node.place.error(format_args!("a source is exactly one of {FORMS}"))),
        };
        Ok(Self { place: node.place.clone(), origin })
    }

    /// Where its numbers come from. For a diagonal matrix that is the origin of its diagonal.
    pub fn data(&self) -> &Origin {
        let mut origin = &self.origin;
        while let Origin::Diagonal(inner) = origin {
            origin = inner;
        }
        origin
    }

    /// Finds the data, among the files or the `earlier` results. Every rank must call it.
    pub fn find(&self, comm: &Comm, earlier: &ResultSpecs) -> Result<Array> {
        self.origin.find(comm, earlier).map_err(|failure| failure.within(&self.place))
    }
}

impl Origin {
    fn find(&self, comm: &Comm, earlier: &ResultSpecs) -> Result<Array> {
        let array = match self {
            Self::File { path, dataset, view } => {
                Array::File(Input::inspect(comm, path, dataset, view)?.into())
            }
            Self::Random { dims, seed } => Array::Random { dims: dims.clone(), seed: *seed },
            Self::Result { name, view } => {
                let Some(spec) = earlier.get(name) else {
                    let hint = nearest(name, earlier.keys().map(|name| &**name));
                    let hint = hint.map_or(String::new(), |nearest| format!("; did you mean {nearest}?"));
                    return Err(error!(Invalid, "no earlier step has the result {name}{hint}").agreed());
                };
                Array::Result(Earlier::new(spec, view)?.into())
            }
            Self::Identity(size) => Array::Identity(*size),
            Self::Diagonal(origin) => {
                let vector = origin.find(comm, earlier)?;
                let [rows, cols] = vector.shape();
                if rows != 1 && cols != 1 {
                    return Err(error!(
                        Invalid,
                        "`diagonal` must be one row or one column, not {rows}x{cols}"
                    )
                    .agreed());
                }
                Array::Diagonal(vector.into())
            }
        };
        check_size(array.shape()).map(|()| array).map_err(|failure| failure.agreed())
    }
}
