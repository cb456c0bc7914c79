//! Reading and writing the attributes of HDF5 objects.

use hdf5::Location;
use hdf5::types::{FixedAscii, FixedUnicode, VarLenAscii, VarLenUnicode};
use serde::{Deserialize, Serialize};

use super::packing::{KEYS, Numbers, Packing, PackingAttribute, RANGE_KEYS, Value};
use super::raw;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Attribute {
    Text(String),
    Texts(Vec<String>),
    Real(f64),
    Integers(Vec<i64>),
    Integer(i64),
}

pub(super) fn annotate(object: &Location, key: &str, value: &Attribute) -> hdf5::Result<()> {
    let stored = |text: &String| text.parse::<VarLenUnicode>().map_err(|cause| format!("{cause}"));
    match value {
        Attribute::Text(text) => object.new_attr::<VarLenUnicode>().create(key)?.write_scalar(&stored(text)?),
        Attribute::Texts(texts) => {
            let texts = texts.iter().map(stored).collect::<Result<Vec<_>, _>>()?;
            object.new_attr_builder().with_data(&texts).create(key).map(drop)
        }
        Attribute::Real(value) => object.new_attr::<f64>().create(key)?.write_scalar(value),
        Attribute::Integer(value) => object.new_attr::<i64>().create(key)?.write_scalar(value),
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
