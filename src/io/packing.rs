//! netCDF's attributes for packed and missing values, and decoding numbers by them as netCDF4-python does. Pure.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::cell::{GRAIN, check_exact, convert};
use crate::element::ElementType::{self, *};
use crate::error::{Result, ensure, error};

/// A dataset is decoded if it has one of these attributes.
pub(super) const KEYS: [&str; 5] = ["scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value"];
/// These then count as well.
pub(super) const RANGE_KEYS: [&str; 3] = ["valid_range", "valid_min", "valid_max"];

/// The attributes that say what a dataset's stored numbers mean. Most datasets have none.
pub(crate) type Packing = Vec<PackingAttribute>;

/// The names of the fields and variants are part of the journal's format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PackingAttribute {
    pub(super) key: String,
    pub(super) value: Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Value {
    Text(String),
    Numbers(Numbers),
}

/// Numbers are kept as bytes, which carry NaN and every 64-bit integer through JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Numbers {
    #[serde(with = "super::journal_type")]
    pub number: ElementType,
    pub bytes: Vec<u8>,
}

impl Numbers {
    /// Complex numbers give none.
    fn values(&self) -> Vec<f64> {
        if self.number.scalar().is_complex() {
            return Vec::new();
        }
        let mut aligned = bytemuck::pod_collect_to_vec::<u8, u64>(&self.bytes);
        let aligned = &bytemuck::cast_slice_mut(&mut aligned)[..self.bytes.len()];
        let mut values = vec![0.0; self.bytes.len() / self.number.size()];
        convert((self.number, aligned), (F64, bytemuck::cast_slice_mut(&mut values)));
        values
    }
}

/// A stored number that stands for a missing value.
#[derive(Clone, Debug)]
struct Marker {
    key: &'static str,
    value: f64,
    /// Its bits, if it is a 64-bit integer. Several of those have the same nearest f64.
    bits: Option<u64>,
}

/// The lowest or highest stored number that is a value.
#[derive(Clone, Copy, Debug)]
struct Bound {
    key: &'static str,
    value: f64,
}

/// `scale_factor` or `add_offset`.
#[derive(Clone, Copy, Debug)]
struct Term {
    value: f64,
    /// Whether numpy would round the outcome to f32.
    is_single: bool,
}

/// Turns stored numbers into the values that they mean.
#[derive(Clone, Debug)]
pub(crate) struct Decoder {
    /// The stored type, or its unsigned twin.
    stored: ElementType,
    markers: Vec<Marker>,
    lowest: Option<Bound>,
    highest: Option<Bound>,
    scale: Option<Term>,
    offset: Option<Term>,
}

/// What a step accepts of an input's values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tolerance {
    /// Whether an integer that f64 cannot hold may be rounded.
    pub may_round: bool,
    /// Whether a missing value may become NaN.
    pub may_miss: bool,
}

impl Tolerance {
    pub const ANY: Self = Self { may_round: true, may_miss: true };
}

impl Decoder {
    /// `None` if the stored numbers are the values. An error continues a sentence that names the dataset.
    pub fn new(packing: &Packing, number: ElementType) -> Result<Option<Self>> {
        let get = |key: &str| packing.iter().find(|one| one.key == key).map(|one| &one.value);
        let is_unsigned =
            matches!(get("_Unsigned"), Some(Value::Text(text)) if text == "true" || text == "True");
        let stored = match number {
            I8 | I16 | I32 | I64 if is_unsigned => {
                ElementType::integer(false, number.size()).unwrap_or(number)
            }
            _ => number,
        };
        let mut is_single = matches!(number, I8 | U8 | I16 | U16 | F16 | F32);
        let mut term = |key: &str| {
            let Some(value) = get(key) else { return Ok(None) };
            let numbers = if let Value::Numbers(numbers) = value { Some(numbers) } else { None };
            let (Some(&[value]), false) =
                (numbers.map(Numbers::values).as_deref(), number.scalar().is_complex())
            else {
                return Err(error!(
                    Invalid,
                    "cannot be decoded by its `{key}`, which must be one number, of a real dataset; \
                     decode = false gives the stored numbers"
                ));
            };
            is_single &= numbers.is_some_and(|numbers| numbers.number == F32);
            Ok(Some(Term { value, is_single }))
        };
        let (scale, offset) = (term("scale_factor")?, term("add_offset")?);
        if packing.is_empty() || number.scalar().is_complex() {
            return Ok(None);
        }

        // An attribute counts only if the stored type can hold all its numbers.
        let markers_of = |key: &'static str| {
            let Some(Value::Numbers(numbers)) = get(key) else { return Vec::new() };
            let values = numbers.values();
            if !values.iter().all(|&value| can_hold(number, value) || can_hold(stored, value)) {
                return Vec::new();
            }
            let marker = |(value, bytes): (f64, &[u8])| match numbers.number {
                I64 | U64 => Marker { key, value, bits: Some(bytemuck::pod_read_unaligned(bytes)) },
                _ => Marker { key, value, bits: Some(value as i128 as u64) },
            };
            Vec::from_iter(values.into_iter().zip(numbers.bytes.chunks(numbers.number.size())).map(marker))
        };
        let as_stored = |Marker { key, value, bits }: Marker| {
            let bits = bits.filter(|_| matches!(number, I64 | U64));
            let wrapped = bits.map_or(value + 2f64.powi(8 * number.size() as i32), |bits| bits as f64);
            Marker { key, value: if stored != number && value < 0.0 { wrapped } else { value }, bits }
        };
        let fill = if get("_FillValue").is_some() { markers_of("_FillValue") } else { default_fill(number) };
        let markers = fill.into_iter().chain(markers_of("missing_value")).map(as_stored);
        let markers = Vec::from_iter(markers.filter(|marker| !marker.value.is_nan()));
        let bound = |key, index: usize| {
            let range = markers_of("valid_range");
            let marker = if range.len() == 2 { range.into_iter().nth(index) } else { markers_of(key).pop() };
            marker.map(as_stored).map(|Marker { key, value, .. }| Bound { key, value })
        };
        let (lowest, highest) = (bound("valid_min", 0), bound("valid_max", 1));
        let changes_nothing = stored == number
            && markers.is_empty()
            && lowest.or(highest).is_none()
            && scale.or(offset).is_none();
        Ok((!changes_nothing).then_some(Self { stored, markers, lowest, highest, scale, offset }))
    }

    /// The type of the values.
    pub fn number(&self) -> ElementType {
        self.offset.or(self.scale).map_or(self.stored, |last| if last.is_single { F32 } else { F64 })
    }

    /// Fills `to` with the values of the stored numbers in `from`, as the type `target`. `name` is what has them.
    ///
    /// `target` is a type that products take, or else [`number`](Self::number), and then no value may be missing.
    pub fn decode(
        &self,
        name: &str,
        tolerance: Tolerance,
        from: &[u8],
        (target, to): (ElementType, &mut [u8]),
    ) -> Result<()> {
        let size = self.stored.size();
        from.par_chunks(GRAIN * size).zip(to.par_chunks_mut(GRAIN * target.size())).try_for_each(
            |(from, to)| {
                let mut values = vec![0.0f64; from.len() / size];
                convert((self.stored, from), (F64, bytemuck::cast_slice_mut(&mut values)));
                for (value, bytes) in values.iter_mut().zip(from.chunks_exact(size)) {
                    if let Some(key) = self.marked_by(*value, bytes) {
                        ensure!(
                            tolerance.may_miss,
                            "{name} has missing values: its `{key}` marks the stored number {value} as one; \
                         decode = false gives the stored numbers, and a product with verify = false takes them as NaN"
                        );
                        *value = f64::NAN;
                    } else if self.scale.or(self.offset).is_some() {
                        *value = self.unpack(*value);
                    } else if !tolerance.may_round && value.abs() >= 2f64.powi(f64::MANTISSA_DIGITS as i32) {
                        check_exact(name, self.stored, bytes)?;
                    }
                }
if target.is_integer() { to.copy_from_slice(from) } else { convert((F64, bytemuck::cast_slice(&values)), (target, to)) }
                Ok(())
            },
        )
    }

    /// The attribute by which the stored number `value`, which has these `bytes`, is missing.
    fn marked_by(&self, value: f64, bytes: &[u8]) -> Option<&'static str> {
        let is_it = |marker: &&Marker| {
            marker.value == value && marker.bits.is_none_or(|bits| bits.to_ne_bytes() == bytes)
        };
        let outside = self
            .lowest
            .filter(|bound| value < bound.value)
            .or(self.highest.filter(|bound| value > bound.value));
        self.markers.iter().find(is_it).map(|marker| marker.key).or(outside.map(|bound| bound.key))
    }

    fn unpack(&self, stored: f64) -> f64 {
        let rounded = |term: Term, value: f64| if term.is_single { (value as f32).into() } else { value };
        let scaled = self.scale.map_or(stored, |scale| rounded(scale, stored * scale.value));
        self.offset.map_or(scaled, |offset| rounded(offset, scaled + offset.value))
    }
}

fn can_hold(number: ElementType, value: f64) -> bool {
    let bits = 8 * number.size() as i32;
    let is_whole_in = |low: f64, high: f64| value.fract() == 0.0 && (low..=high - 1.0).contains(&value);
    match number {
        I8 | I16 | I32 | I64 => is_whole_in(-(2f64.powi(bits - 1)), 2f64.powi(bits - 1)),
        U8 | U16 | U32 | U64 => is_whole_in(0.0, 2f64.powi(bits)),
        F16 | F32 => value.is_nan() || f64::from(value as f32) == value,
        _ => true,
    }
}

/// What netCDF fills a variable with that has no `_FillValue`. For bytes that is a value like any other.
fn default_fill(number: ElementType) -> Vec<Marker> {
    const KEY: &str = "_FillValue (netCDF's default)";
    let whole: i128 = match number {
        I16 => -32767,
        U16 => 65535,
        I32 => -2147483647,
        U32 => 4294967295,
        I64 => -9223372036854775806,
        U64 => 18446744073709551614,
        F32 | F64 => 15 << 119,
        _ => return Vec::new(),
    };
    vec![Marker { key: KEY, value: whole as f64, bits: Some(whole as u64) }]
}
