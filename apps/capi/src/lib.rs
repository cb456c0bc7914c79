//! The functions of `include/rankweave.h`, which describes them.
//!
//! # Safety
//! Throughout, a pointer that is not null must be valid for what the header says of it.

mod boundary;
mod context;
mod exchange;
mod group;
mod handles;
mod matrix;

#[allow(non_camel_case_types, dead_code)]
mod header {
    include!(concat!(env!("OUT_DIR"), "/header.rs"));
}
