//! What the environment variables ask for.

use std::sync::LazyLock;

use rankweave::{Gemm, Options, Scalar};

use crate::report::fail;

const GEMM: &str = "RANKWEAVE_SCALAPACK_GEMM";

/// A gemm step's keys for every product.
static GEMM_KEYS: LazyLock<String> = LazyLock::new(|| std::env::var(GEMM).unwrap_or_default());

pub fn gemm<T: Scalar>() -> Gemm<T> {
    if GEMM_KEYS.is_empty() {
        return Gemm::new();
    }
    Gemm::new().options(&GEMM_KEYS).unwrap_or_else(|why| fail(format_args!("{GEMM}: {why}")))
}

/// Whether no product may be forwarded for its speed, because ScaLAPACK's result would have other bits.
pub static KEEPS_PRODUCTS: LazyLock<bool> = LazyLock::new(|| gemm::<f64>().requires_int8());

/// The operations in the smallest call that is handled, if the user and not the model is to say.
pub static LEAST_FLOPS: LazyLock<Option<f64>> = LazyLock::new(|| {
    const NAME: &str = "RANKWEAVE_SCALAPACK_MIN_FLOPS";
    let text = std::env::var(NAME).ok()?;
    let flops = text.trim().parse().ok().filter(|flops: &f64| *flops >= 0.0);
    Some(flops.unwrap_or_else(|| fail(format_args!("{NAME} is {text:?}, and not a number of 0 or more"))))
});

pub static HAS_STATISTICS: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("RANKWEAVE_SCALAPACK_STATS").is_some_and(|value| value == "1"));

pub fn runtime() -> rankweave::Result<Options> {
    std::env::var("RANKWEAVE_RUNTIME").unwrap_or_default().parse()
}
