//! Collective calls. Each is a future that votes and then moves data, so it can be waited for at
//! once or run beside other work.

mod all_to_allv;
mod broadcast;
mod parts;
mod routing;

pub(crate) use all_to_allv::{deliver_rows, exchange};
pub(crate) use broadcast::broadcast;
pub use parts::Parts;
pub use routing::Routed;
pub(crate) use routing::route_rows;
