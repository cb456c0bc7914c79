//! The library under a real `mpirun`. One binary, so that it can be carried to a compute node.

mod all_to_allv;
mod comm;
mod data;
mod device;
mod faults;
mod gemm;
mod group;
mod large;
mod matrix;
mod ranks;
