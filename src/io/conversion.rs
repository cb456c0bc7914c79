//! Turning an input's stored numbers into the type that a step computes in. Pure.

use super::cell::{check_exact, convert};
use super::packing::{Decoder, Tolerance};
use crate::element::ElementType;
use crate::error::Result;

pub(crate) struct Conversion {
    /// What has the numbers, for messages.
    pub name: String,
    pub from: ElementType,
    pub to: ElementType,
    pub decoder: Option<Decoder>,
    pub tolerance: Tolerance,
}

impl Conversion {
    /// Fills `values` from the stored `numbers`.
    pub fn run(&self, numbers: &[u8], values: &mut [u8]) -> Result<()> {
        if let Some(decoder) = &self.decoder {
            return decoder.decode(&self.name, self.tolerance, numbers, (self.to, values));
        }
        convert((self.from, numbers), (self.to, values));
        if self.tolerance.may_round { Ok(()) } else { check_exact(&self.name, self.from, numbers) }
    }
}
