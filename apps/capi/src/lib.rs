//! The functions of `include/rankweave.h`, which describes them.
//!
//! A small call may take a fifth of a microsecond in all. So a sound call on the CPU takes no lock here and allocates
//! nothing, and the code that makes an error message is kept out of its way.
//!
//! # Safety
//! Throughout, a pointer that is not null must be valid for what the header says of it.

mod all_to_allv;
mod arguments;
mod array_files;
mod arrays;
mod boundary;
mod buffers;
mod call;
mod collectives;
mod context;
mod counted;
mod custom;
mod data;
mod elements;
mod files;
mod gemm;
mod group;
mod handles;
mod matrix;
mod one_sided;
mod plan;
mod routing;
mod section;
mod transfers;

#[allow(non_camel_case_types, dead_code)]
mod header {
    include!(concat!(env!("OUT_DIR"), "/header.rs"));
}
