//! Names the library, so that a program that is linked to it by its path finds it elsewhere too.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librankweave_scalapack.so");
}
