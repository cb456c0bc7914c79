//! Collective calls. Each is a future that votes and then moves data, so it can be waited for at
//! once or run in a group.

pub(crate) mod all_to_allv;
mod broadcast;
mod choice;
mod course;
mod exchange;
mod itinerary;
mod native;
mod parts;
mod pieces;
mod planned;
pub(crate) mod reduce;
mod routing;
mod wire;

pub use all_to_allv::Received;
pub(crate) use all_to_allv::{Delivery, deliver};
pub(crate) use broadcast::{all_gather, broadcast, checked_broadcast};
pub use exchange::Exchange;
pub(crate) use itinerary::{Itinerary, Side};
pub use parts::Parts;
pub(crate) use pieces::{Pieces, exchange};
pub(crate) use planned::{Elements, PlanCall};
pub use routing::{Routed, Trail};
pub(crate) use routing::{route_back, route_rows};
