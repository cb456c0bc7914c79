//! ScaLAPACK's products, additions and copies for an unmodified program. `docs/scalapack.md` describes it.
//!
//! All ranks of a grid must make the same choice between handling a call and forwarding it. So that rests on the
//! arguments that are global, and on a vote about the rest.
//!
//! | File | Its job |
//! |---|---|
//! | `export` | Defines a function that handles a call or forwards it, and keeps the statistics |
//! | `products`, `additions`, `copies` | The functions |
//! | `model`, `settings` | Which calls are worth handling, and what the user has asked for |
//! | `report` | Messages, and the end of a program that cannot go on |
//! | `blacs`, `kept` | Process grids, and their communicators |
//! | `descriptor`, `operand` | A matrix argument, and the view of it |
//! | `symbols`, `other_mpi` | What else the program has loaded |
//!
//! # Safety
//! Throughout, the arguments must be as ScaLAPACK needs them, but for what it checks itself.

mod additions;
mod blacs;
mod copies;
mod descriptor;
mod export;
mod kept;
mod model;
mod operand;
mod other_mpi;
mod products;
mod report;
mod settings;
mod symbols;
