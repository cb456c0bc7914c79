//! Translates the header, from which the library takes its types and constants, and against which it checks its functions.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const HEADER: &str = "../../include/rankweave.h";
    println!("cargo::rerun-if-changed={HEADER}");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librankweave.so");
    let header = bindgen::builder()
        .header(HEADER)
        .clang_arg("-DRANKWEAVE_WITHOUT_MPI_H")
        .allowlist_item("(?i)rankweave_.*")
        .default_macro_constant_type(bindgen::MacroTypeVariation::Signed)
        .rust_edition(bindgen::RustEdition::Edition2024)
        .rust_target("1.85".parse()?)
        .formatter(bindgen::Formatter::None)
        .generate()?;
    Ok(header.write_to_file(std::path::Path::new(&std::env::var("OUT_DIR")?).join("header.rs"))?)
}
