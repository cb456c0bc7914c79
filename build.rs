//! Turns on collective I/O when the HDF5 library that was found is a parallel one.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(parallel_hdf5)");
    if std::env::var_os("DEP_HDF5_HAVE_PARALLEL").is_some() {
        println!("cargo::rustc-cfg=parallel_hdf5");
    }
}
