//! Tells the code which kind of HDF5 library was found, and links what Cray's MPI needs.

#[path = "build/cray.rs"]
mod cray;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(parallel_hdf5, hdf5_1_14, cray_gtl)");
    if std::env::var_os("DEP_HDF5_HAVE_PARALLEL").is_some() {
        println!("cargo::rustc-cfg=parallel_hdf5");
    }
    // From this version on, a file driver has more callbacks.
    if std::env::var_os("DEP_HDF5_VERSION_1_14_0").is_some() {
        println!("cargo::rustc-cfg=hdf5_1_14");
    }
    match cray::link_gtl() {
        Ok(Some(function)) => {
            println!("cargo::rustc-cfg=cray_gtl");
            println!("cargo::rustc-env=CRAY_GTL_FUNCTION={function}");
        }
        Ok(None) => {}
        Err(message) => println!("cargo::error={message}"),
    }
}
