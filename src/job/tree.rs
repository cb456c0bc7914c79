//! TOML as a tree in which every value knows where it was written, and reading typed values from it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result, bytes, error};

/// The largest job or profile. Larger data belongs in a dataset.
const MOST_BYTES: usize = 16 << 20;

/// A file and line, or a command-line argument.
#[derive(Clone, Debug)]
pub(super) struct Place {
    origin: Arc<Origin>,
    line: Option<usize>,
}

#[derive(Debug)]
struct Origin {
    name: String,
    /// Where relative paths start.
    folder: PathBuf,
}

impl Place {
    pub fn error(&self, message: impl fmt::Display) -> Error {
        error!(Invalid, "{self}: {message}")
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin.name)?;
        self.line.map_or(Ok(()), |line| write!(f, ", line {line}"))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    /// The key of this value, or of the array that holds it.
    key: Arc<str>,
    pub place: Place,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    Text(String),
    Integer(i128),
    Real(f64),
    Truth(bool),
    Array(Vec<Node>),
    Table(Vec<Node>),
}

/// The text of a job or profile, without a byte-order mark.
pub(super) fn read(path: &Path) -> Result<String> {
    use std::io::Read;
    let refused = |why: &dyn fmt::Display| error!(Invalid, "cannot read {}: {why}", path.display());
    let (file, mut text) = (std::fs::File::open(path), Vec::new());
    file.and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut text))
        .map_err(|cause| refused(&cause))?;
    if text.len() > MOST_BYTES {
        return Err(refused(&format_args!("it is larger than the limit of {}", bytes(MOST_BYTES))));
    }
    let text = String::from_utf8(text).map_err(|_| refused(&"it is not text in UTF-8, as TOML must be"))?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}

/// Turns the parser's values into nodes.
struct Builder {
    origin: Arc<Origin>,
    /// The offset of each line's end. `None` for a command-line setting, whose errors name no line.
    line_ends: Option<Vec<usize>>,
}

impl Builder {
    fn place(&self, offset: usize) -> Place {
        let line = self.line_ends.as_ref().map(|ends| ends.partition_point(|&end| end < offset) + 1);
        Place { origin: self.origin.clone(), line }
    }

    fn table(&self, table: &DeTable<'_>) -> Result<Value> {
        let entries = table
            .iter()
            .map(|(key, value)| self.node(key.get_ref().as_ref().into(), key.span().start, value));
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        entries.sort_by_key(|entry| entry.place.line);
        Ok(Value::Table(entries))
    }

    fn node(&self, key: Arc<str>, offset: usize, value: &Spanned<DeValue<'_>>) -> Result<Node> {
        let place = self.place(offset);
        let out_of_range = || place.error(format_args!("the number for `{key}` is out of range"));
        let value = match value.get_ref() {
            DeValue::String(text) => Value::Text(text.to_string()),
            DeValue::Datetime(date) => Value::Text(date.to_string()),
            DeValue::Boolean(truth) => Value::Truth(*truth),
            DeValue::Float(real) => Value::Real(real.as_str().parse().map_err(|_| out_of_range())?),
            DeValue::Integer(integer) => Value::Integer(
                i128::from_str_radix(integer.as_str(), integer.radix()).map_err(|_| out_of_range())?,
            ),
            DeValue::Array(items) => Value::Array(
                items
                    .iter()
                    .map(|item| self.node(key.clone(), item.span().start, item))
                    .collect::<Result<_>>()?,
            ),
            DeValue::Table(table) => self.table(table)?,
        };
        Ok(Node { key, place, value })
    }
}

impl Node {
    /// The whole of `text`, which is the file at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let origin =
            Origin { name: path.display().to_string(), folder: path.parent().unwrap_or(path).into() };
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        let builder = Builder { origin: origin.into(), line_ends: Some(line_ends) };
        let table = DeTable::parse(text).map_err(|cause| {
            let start = cause.span().unwrap_or_default().start;
            let line = text.get(..start).map(|before| &text[before.rfind('\n').map_or(0, |at| at + 1)..]);
            let line: String = line
                .and_then(|line| line.lines().next())
                .unwrap_or_default()
                .trim()
                .chars()
                .take(80)
                .collect();
            builder.place(start).error(format_args!(
                "{}, in `{}`",
                cause.message(),
                line.escape_debug().to_string().replace("\\\"", "\"")
            ))
        })?;
        Ok(Self {
            key: "".into(),
            place: Place { line: None, ..builder.place(0) },
            value: builder.table(table.get_ref())?,
        })
    }

    /// Applies `KEY=VALUE`. The key's parts are table keys, or positions in an array from 1. A value
    /// that is not TOML is taken as text, so that a shell user needs no second pair of quotes.
    pub fn set(&mut self, setting: &str) -> Result<()> {
        let origin = Origin { name: format!("--set {setting}"), folder: self.place.origin.folder.clone() };
        let builder = Builder { origin: origin.into(), line_ends: None };
        let place = builder.place(0);
        let (keys, text) = setting
            .split_once('=')
            .ok_or_else(|| place.error("expected KEY=VALUE, such as runtime.backend=cpu"))?;
        let mut node = self;
        for key in keys.split(['.', '[', ']']).map(str::trim).filter(|key| !key.is_empty()) {
            node = match &mut node.value {
                Value::Table(entries) => {
                    let at = entries.iter().position(|entry| *entry.key == *key).unwrap_or(entries.len());
                    if at == entries.len() {
                        entries.push(Self {
                            key: key.into(),
                            place: place.clone(),
                            value: Value::Table(Vec::new()),
                        });
                    }
                    &mut entries[at]
                }
                Value::Array(items) => {
                    let (count, at) =
                        (items.len(), key.parse::<usize>().ok().and_then(|number| number.checked_sub(1)));
                    let wrong = || {
                        place.error(format_args!(
                            "`{}` takes a number from 1 to {count} here, not `{key}`",
                            node.key
                        ))
                    };
                    at.and_then(|at| items.get_mut(at)).ok_or_else(wrong)?
                }
                _ => return Err(place.error(format_args!("`{}` has no keys", node.key))),
            };
        }
        let parsed = DeValue::parse(text.trim())
            .ok()
            .map(|value| builder.node(node.key.clone(), 0, &value))
            .transpose()?;
        (node.value, node.place) =
            (parsed.map_or_else(|| Value::Text(text.trim().into()), |parsed| parsed.value), place);
        Ok(())
    }

    /// A canonical text of this value, which does not depend on how it was written. It leaves out the keys `omitted`.
    pub fn fingerprint(&self, omitted: &[&str]) -> String {
        match &self.value {
            Value::Text(text) => match &*self.key {
                "file" | "plan" => format!("{text:?}"),
                "slice" => text.split_whitespace().collect(),
                "dataset" | "result" => format!("{:?}", crate::io::canonical_name(text).unwrap_or_default()),
                _ => format!("{:?}", text.trim().to_lowercase()),
            },
            Value::Integer(integer) => integer.to_string(),
            Value::Real(real) => real.to_string(),
            Value::Truth(truth) => truth.to_string(),
            Value::Array(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| item.fingerprint(&[]))).join(","))
            }
            Value::Table(entries) => {
                let kept = entries.iter().filter(|entry| !omitted.contains(&&*entry.key));
                let mut all =
                    Vec::from_iter(kept.map(|entry| format!("{}={}", entry.key, entry.fingerprint(&[]))));
                all.sort();
                format!("{{{}}}", all.join(","))
            }
        }
    }

    /// An error that says what this value should have been.
    pub fn expected(&self, what: impl fmt::Display) -> Error {
        let found = match &self.value {
            Value::Text(text) => format!("{:?}", text.chars().take(80).collect::<String>()),
            Value::Integer(integer) => integer.to_string(),
            Value::Real(real) => format!("{real:?}"),
            Value::Truth(truth) => truth.to_string(),
            Value::Array(items) => format!("a list of {}", items.len()),
            Value::Table(_) => "a table".into(),
        };
        self.place.error(format_args!("`{}` must be {what}, not {found}", self.key))
    }

    /// This table, if it has no keys but `known`.
    pub fn table(&self, known: &[&str]) -> Result<Table<'_>> {
        let Value::Table(entries) = &self.value else {
            return Err(self.expected(format_args!("a table with keys from {}", known.join(", "))));
        };
        match entries.iter().find(|entry| !known.contains(&&*entry.key)) {
            Some(Self { key, place, .. }) => {
                let hint = nearest(key, known.iter().copied());
                let hint = hint.map_or(".".into(), |nearest| format!("; did you mean `{nearest}`?"));
                Err(place
                    .error(format_args!("unknown key `{key}`{hint} The keys here are {}", known.join(", "))))
            }
            None => Ok(Table { node: self, entries }),
        }
    }

    pub fn text(&self) -> Result<&str> {
        match &self.value {
            Value::Text(text) if !text.is_empty() && !text.contains('\0') => Ok(text),
            _ => Err(self.expected("a name in quotes")),
        }
    }

    /// A file name. `~` is the home folder, and a relative name starts beside the file that gives it.
    pub fn path(&self) -> Result<PathBuf> {
        let path = Path::new(self.text()?);
        let in_home = path.strip_prefix("~").ok().zip(std::env::home_dir());
        Ok(in_home.map_or_else(|| self.place.origin.folder.join(path), |(rest, home)| home.join(rest)))
    }

    /// The choice that this names, in either letter case.
    pub fn choice<T: Clone>(&self, choices: &[(&str, T)]) -> Result<T> {
        let chosen = self
            .text()
            .ok()
            .and_then(|text| choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())));
        chosen.map(|(_, value)| value.clone()).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
            self.expected(format_args!("one of {}", names.join(", ")))
        })
    }

    pub fn truth(&self) -> Result<bool> {
        match self.value {
            Value::Truth(truth) => Ok(truth),
            _ => self.choice(&[("true", true), ("false", false)]).map_err(|_| self.expected("true or false")),
        }
    }

    pub fn real(&self) -> Result<f64> {
        match self.value {
            Value::Integer(integer) => Ok(integer as f64),
            Value::Real(real) if real.is_finite() => Ok(real),
            _ => Err(self.expected("a finite number")),
        }
    }

    /// A whole number that is at least `least`.
    pub fn count(&self, least: usize) -> Result<usize> {
        let whole = match self.value {
            Value::Integer(integer) => Some(integer),
            Value::Real(real) if real.fract() == 0.0 => Some(real as i128),
            _ => None,
        };
        let count = whole.and_then(|whole| usize::try_from(whole).ok()).filter(|&count| count >= least);
        count.ok_or_else(|| self.expected(format_args!("a whole number from {least} to 2^64 - 1")))
    }

    /// A list of two whole numbers, for rows and columns.
    pub fn pair(&self, least: usize) -> Result<[usize; 2]> {
        match &self.value {
            Value::Array(items) if items.len() == 2 => Ok([items[0].count(least)?, items[1].count(least)?]),
            _ => Err(self.expected("[rows, columns]")),
        }
    }

    pub fn items(&self, what: &str) -> Result<&[Self]> {
        match &self.value {
            Value::Array(items) => Ok(items),
            _ => Err(self.expected(what)),
        }
    }

    /// The entries of this table, whatever their keys.
    pub fn entries(&self, what: &str) -> Result<&[Self]> {
        match &self.value {
            Value::Table(entries) => Ok(entries),
            _ => Err(self.expected(what)),
        }
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// The entry `key`, if this is a table that has one.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Value::Table(entries) = &self.value else { return None };
        entries.iter().find(|entry| *entry.key == *key)
    }
}

/// The name that `wrong` is likely to stand for, if there is one: it is misspelt, cut short, or spelt out.
pub(super) fn nearest<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wrong: String = wrong.chars().take(200).flat_map(char::to_lowercase).collect();
    let edits = |name: &str| strsim::damerau_levenshtein(&wrong, &name.to_lowercase());
    let abbreviates = |short: &str, long: &str| {
        let mut rest = long.chars();
        short.get(..3).is_some_and(|start| long.starts_with(start))
            && short.chars().all(|letter| rest.any(|other| other == letter))
    };
    let is_like = |name: &&str| {
        edits(name) <= (wrong.len() / 3).max(1) || abbreviates(name, &wrong) || abbreviates(&wrong, name)
    };
    names.filter(is_like).min_by_key(|name| (edits(name), *name))
}

/// A table whose keys have been checked.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    node: &'a Node,
    entries: &'a [Node],
}

impl<'a> Table<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.entries.iter().find(|entry| *entry.key == *key)
    }

    pub fn need(&self, key: &str) -> Result<&'a Node> {
        self.get(key)
            .ok_or_else(|| self.node.place.error(format_args!("`{}` needs the key `{key}`", self.node.key)))
    }

    /// What `read` makes of the entry `key`, if there is one.
    pub fn read<T>(&self, key: &str, read: impl FnOnce(&'a Node) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }
}
