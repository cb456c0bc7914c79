//! Reading and writing the attributes of HDF5 objects.

use hdf5::Location;
use hdf5::types::{FixedAscii, FixedUnicode, TypeDescriptor, VarLenAscii, VarLenUnicode};
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::packing::{KEYS, Numbers, Packing, PackingAttribute, RANGE_KEYS, Value};
use super::raw;
use crate::element::ElementType;

/// The value of an attribute of an HDF5 dataset or group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Attribute {
    /// A string.
    Text(String),
    /// A list of strings.
    Texts(Vec<String>),
    /// A floating-point number.
    Real(f64),
    /// A list of floating-point numbers.
    Reals(Vec<f64>),
    /// An integer.
    Integer(i64),
    /// A list of integers.
    Integers(Vec<i64>),
}

macro_rules! from {
    ($($Type:ty: $Variant:ident),*) => {$(
        impl From<$Type> for Attribute {
            fn from(value: $Type) -> Self {
                Self::$Variant(value.into())
            }
        }
    )*};
}

from!(&str: Text, String: Text, f64: Real, &[f64]: Reals, Vec<f64>: Reals);
from!(i32: Integer, i64: Integer, &[i64]: Integers, Vec<i64>: Integers);

/// The dataset or group of this name.
pub(super) fn holder(file: &hdf5::File, name: &str) -> hdf5::Result<Location> {
    let found = file.dataset(name).map(|dataset| Location::clone(&dataset));
    let found = found.or_else(|_| file.group(name).map(|group| Location::clone(&group)));
    found.map_err(|_| format!("there is no dataset or group {name}").into())
}

/// An attribute of any number of dimensions is a list of its elements, in row-major order.
pub(super) fn read(object: &Location, key: &str) -> hdf5::Result<Attribute> {
    fn one_or_all<T>(
        mut all: Vec<T>,
        is_one: bool,
        one: fn(T) -> Attribute,
        list: fn(Vec<T>) -> Attribute,
    ) -> Attribute {
        if is_one { one(all.swap_remove(0)) } else { list(all) }
    }
    let attribute = object.attr(key).map_err(|_| "it does not exist")?;
    let (datatype, is_one) = (attribute.dtype()?, attribute.space()?.is_scalar());
    let texts = match (raw::classify(&datatype)?.number, datatype.to_descriptor()) {
        // HDF5 would clip one that does not fit.
        (Ok(ElementType::U64), _)
            if attribute.read_raw::<u64>()?.iter().any(|&value| value > i64::MAX as u64) =>
        {
            return Err("it is too large for an i64".into());
        }
        (Ok(number), _) if number.is_integer() => {
            let bytes = raw::read_attribute(&attribute, &raw::type_for(Cell::Number(ElementType::I64))?)?;
            return Ok(one_or_all(
                bytemuck::pod_collect_to_vec(&bytes),
                is_one,
                Attribute::Integer,
                Attribute::Integers,
            ));
        }
        (Ok(number), _) if number == number.real() => {
            return Ok(one_or_all(attribute.read_raw()?, is_one, Attribute::Real, Attribute::Reals));
        }
        (_, Ok(TypeDescriptor::VarLenUnicode)) => {
            attribute.read_raw::<VarLenUnicode>()?.iter().map(|text| decoded(text.as_bytes())).collect()
        }
        (_, Ok(TypeDescriptor::VarLenAscii)) => {
            attribute.read_raw::<VarLenAscii>()?.iter().map(|text| decoded(text.as_bytes())).collect()
        }
        (_, Ok(TypeDescriptor::FixedAscii(len) | TypeDescriptor::FixedUnicode(len))) => {
            raw::read_attribute(&attribute, &datatype)?.chunks(len).map(decoded).collect()
        }
        _ => return Err("it holds neither real numbers nor text".into()),
    };
    Ok(one_or_all(texts, is_one, Attribute::Text, Attribute::Texts))
}

/// The text before the first NUL.
fn decoded(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// Sets an attribute that exists, and returns true, if that has the type and the shape of `value`.
pub(super) fn overwrite(attribute: &hdf5::Attribute, value: &Attribute) -> hdf5::Result<bool> {
    fn write<T: hdf5::H5Type>(
        attribute: &hdf5::Attribute,
        values: &[T],
        is_scalar: bool,
    ) -> hdf5::Result<bool> {
        let (space, shape) = (attribute.space()?, if is_scalar { vec![] } else { vec![values.len()] });
        let fits = attribute.dtype()?.is::<T>() && !space.is_null() && space.shape() == shape;
        if fits { attribute.write_raw(values).map(|()| true) } else { Ok(false) }
    }
    match value {
        Attribute::Text(text) => write(attribute, &[stored(text)?], true),
        Attribute::Texts(texts) => {
            write(attribute, &texts.iter().map(|text| stored(text)).collect::<Result<Vec<_>, _>>()?, false)
        }
        Attribute::Real(value) => write(attribute, &[*value], true),
        Attribute::Reals(values) => write(attribute, values, false),
        Attribute::Integer(value) => write(attribute, &[*value], true),
        Attribute::Integers(values) => write(attribute, values, false),
    }
}

fn stored(text: &str) -> Result<VarLenUnicode, String> {
    text.parse().map_err(|cause| format!("{cause}"))
}

pub(super) fn annotate(object: &Location, key: &str, value: &Attribute) -> hdf5::Result<()> {
    match value {
        Attribute::Text(text) => object.new_attr::<VarLenUnicode>().create(key)?.write_scalar(&stored(text)?),
        Attribute::Texts(texts) => {
            let texts = texts.iter().map(|text| stored(text)).collect::<Result<Vec<_>, _>>()?;
            object.new_attr_builder().with_data(&texts).create(key).map(drop)
        }
        Attribute::Real(value) => object.new_attr::<f64>().create(key)?.write_scalar(value),
        Attribute::Integer(value) => object.new_attr::<i64>().create(key)?.write_scalar(value),
        Attribute::Reals(values) => object.new_attr_builder().with_data(values).create(key).map(drop),
        Attribute::Integers(values) => object.new_attr_builder().with_data(values).create(key).map(drop),
    }
}

/// The start of the attribute `key`, if there is one. It is empty unless the attribute is text.
pub(super) fn text(object: &Location, key: &str) -> Option<String> {
    // HDF5 converts neither between fixed and varying lengths nor between character sets.
    fn read<T: hdf5::H5Type + ToString>(attribute: &hdf5::Attribute) -> Option<String> {
        attribute.read_raw::<T>().ok()?.first().map(T::to_string)
    }
    let attribute = object.attr(key).ok()?;
    let readers =
        [read::<FixedAscii<64>>, read::<FixedUnicode<64>>, read::<VarLenAscii>, read::<VarLenUnicode>];
    Some(readers.iter().find_map(|read| read(&attribute)).unwrap_or_default())
}

pub(super) fn read_packing(object: &Location) -> hdf5::Result<Packing> {
    let mut packing = Packing::new();
    if !KEYS.iter().any(|key| object.attr(key).is_ok()) {
        return Ok(packing);
    }
    for key in KEYS.into_iter().chain(RANGE_KEYS) {
        let Ok(attribute) = object.attr(key) else { continue };
        let stored = raw::classify(&attribute.dtype()?)?;
        let value = match stored.number {
            Ok(number) => {
                let bytes = raw::read_attribute(&attribute, &stored.memory_type(number)?)?;
                Value::Numbers(Numbers { number, bytes })
            }
            _ => Value::Text(text(object, key).unwrap_or_default()),
        };
        packing.push(PackingAttribute { key: key.into(), value });
    }
    Ok(packing)
}

pub(super) fn write_packing(object: &Location, packing: &Packing) -> hdf5::Result<()> {
    packing.iter().try_for_each(|PackingAttribute { key, value }| match value {
        Value::Text(text) => annotate(object, key, &Attribute::Text(text.clone())),
        Value::Numbers(Numbers { number, bytes }) => {
            let datatype = raw::datatype(*number, &raw::usual_parts())?;
            let builder = object.new_attr_builder().empty_as(&datatype.to_descriptor()?);
            raw::write_attribute(
                &builder.shape(bytes.len() / number.size()).create(&**key)?,
                &datatype,
                bytes,
            )
        }
    })
}
