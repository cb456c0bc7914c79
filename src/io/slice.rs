//! numpy's basic indexing, as text: `"0, :, 10:20"`. Pure.

use std::str::FromStr;

use crate::error::{Error, Result, counted, ensure, error};

/// What stands between the brackets of a numpy index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slice(Vec<Index>);

/// One of the entries between the commas. Negative positions count from the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Index {
    /// One position, which removes its axis.
    At(i64),
    Range {
        start: Option<i64>,
        stop: Option<i64>,
        step: usize,
    },
    /// `...`, which takes all of the axes that the other entries leave.
    Ellipsis,
    /// `None`, which adds an axis of length 1.
    NewAxis,
}

const ALL: Index = Index::Range { start: None, stop: None, step: 1 };

/// The `len` positions `start`, `start + step` and so on, along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Positions {
    pub start: usize,
    pub step: usize,
    pub len: usize,
}

impl Positions {
    /// The position that comes at `index` among them.
    pub fn at(&self, index: usize) -> usize {
        self.start + index * self.step
    }

    /// How many of them are below `position`.
    pub fn count_below(&self, position: usize) -> usize {
        position.saturating_sub(self.start).div_ceil(self.step).min(self.len)
    }
}

/// What a [`Slice`] takes of an array.
pub(super) struct Taken {
    /// For each axis of the array.
    pub positions: Vec<Positions>,
    /// The sizes that numpy gives the result.
    pub dims: Vec<usize>,
}

impl FromStr for Index {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = || error!(Invalid, "{text:?} is neither a whole number nor start:stop:step");
        let bound =
            |part: &str| (!part.is_empty()).then(|| part.parse::<i64>()).transpose().map_err(|_| wrong());
        let range = |start, stop, step| {
            let step = bound(step)?.unwrap_or(1);
            ensure!(step > 0, "the step of {text:?} must be positive");
            Ok(Self::Range { start: bound(start)?, stop: bound(stop)?, step: step as usize })
        };
        match Vec::from_iter(text.split(':').map(str::trim))[..] {
            ["..."] => Ok(Self::Ellipsis),
            ["None"] => Ok(Self::NewAxis),
            [position] => bound(position)?.map(Self::At).ok_or_else(wrong),
            [start, stop] => range(start, stop, ""),
            [start, stop, step] => range(start, stop, step),
            _ => Err(wrong()),
        }
    }
}

impl FromStr for Slice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let entries = text.trim().split_terminator(',').map(|entry| entry.trim().parse());
        let entries = entries.collect::<Result<Vec<_>>>()?;
        ensure!(
            entries.iter().filter(|&&entry| entry == Index::Ellipsis).count() < 2,
            "`...` may stand only once"
        );
        Ok(Self(entries))
    }
}

impl Slice {
    /// Applies it to an array of the sizes `dims`. An error continues a sentence that names the array.
    pub(super) fn take(&self, dims: &[usize]) -> Result<Taken> {
        let named = self.0.iter().filter(|entry| matches!(entry, Index::At(_) | Index::Range { .. })).count();
        ensure!(
            named <= dims.len(),
            "has {} {dims:?}, but `slice` indexes {named}",
            counted(dims.len(), "dimension")
        );
        let mut entries = self.0.clone();
        let gap = entries.iter().position(|&entry| entry == Index::Ellipsis);
        let gap = gap.map_or(entries.len()..entries.len(), |at| at..at + 1);
        entries.splice(gap, vec![ALL; dims.len() - named]);

        let mut taken = Taken { positions: Vec::new(), dims: Vec::new() };
        for entry in entries {
            let axis = taken.positions.len();
            let len = dims.get(axis).map_or(0, |&len| len as i128);
            let from_start = |position: i64| i128::from(position) + if position < 0 { len } else { 0 };
            match entry {
                Index::At(position) => {
                    ensure!(
                        (0..len).contains(&from_start(position)),
                        "has the sizes {dims:?}, so `slice` cannot take {position} on axis {axis}"
                    );
                    taken.positions.push(Positions { start: from_start(position) as usize, step: 1, len: 1 });
                }
                Index::Range { start, stop, step } => {
                    let [start, stop] = [start.map_or(0, from_start), stop.map_or(len, from_start)]
                        .map(|position| position.clamp(0, len) as usize);
                    let len = stop.saturating_sub(start).div_ceil(step);
                    taken.positions.push(Positions { start, step: if len > 1 { step } else { 1 }, len });
                    taken.dims.push(len);
                }
                Index::NewAxis | Index::Ellipsis => taken.dims.push(1),
            }
        }
        Ok(taken)
    }
}
