//! The int8 engine: floating-point products from exact products of small integers. `docs/int8.md` has the method, which is
//! Ozaki scheme II, and the proof of the guard.
//!
//! | File | Job |
//! |---|---|
//! | `summary`, `survey` | Sum up each row of op(A) and column of op(B), on one rank and over all |
//! | `guard` | Finds the powers of two by which they must be scaled before they are rounded to integers |
//! | `moduli`, `encoding` | Choose moduli that hold the product of those integers |
//! | `scaling` | Puts those steps together |
//! | `split`, `rebuild`, `wide` | Turn numbers into residues, and products of residues back into numbers |
//! | `packing`, `hopper` | Lay residues out in memory, and multiply them with a kernel of our own where there is one |
//! | `multiplier`, `setup` | Multiply one pair of panels, and size the memory for it |
//! | `exact`, `per_panel` | The two engines for SUMMA: with one scaling for all of k, and with one for each panel |
//! | `speed` | Estimates whether it beats the vendor's GEMM |

mod encoding;
mod exact;
mod exponent;
mod guard;
mod hopper;
mod moduli;
mod multiplier;
mod packing;
mod per_panel;
mod rebuild;
mod scaling;
mod setup;
mod speed;
mod split;
mod summary;
mod survey;
mod wide;

pub(super) use encoding::Encoding;
pub(super) use exact::{Exact, LayerSum};
pub(super) use guard::{Demand, Refusal};
pub(super) use moduli::Family;
pub(super) use per_panel::PerPanel;
pub(super) use scaling::Scaling;
pub(super) use setup::{EngineBytes, Setup};
pub(super) use speed::{Rates, Work};
pub(super) use survey::survey_memory;
