//! Collective calls. Each is a future in which the ranks first vote (check that their arguments agree) and then move
//! data, so it can be waited for at once or run in a group.

pub(crate) mod all_to_allv;
mod all_to_allv_setup;
mod bound_schedule;
mod broadcast;
mod call;
mod choice;
mod counted;
mod exchange;
mod fused;
mod fusing;
mod local_work;
mod native;
mod parts;
mod pieces;
mod planned;
mod queued_runs;
mod queuing;
pub(crate) mod reduce;
mod routing;
mod send_recv;
mod shortcut;
mod sizes;
mod wire;

pub use all_to_allv::Received;
pub(crate) use all_to_allv::{Delivery, deliver};
pub(crate) use all_to_allv_setup::{AllToAllvSetup, Side};
pub(crate) use bound_schedule::BoundSchedule;
pub(crate) use broadcast::{BroadcastGroup, broadcast};
pub(crate) use call::Call;
pub use counted::ExpertLayer;
pub(crate) use counted::{CombineCall, CountedAllToAllv, CountedCall, DispatchCall, Numbers};
pub use exchange::Exchange;
pub(crate) use fused::FusedSchedule;
pub(crate) use fusing::{Fusing, UserMessage};
pub use parts::Parts;
pub(crate) use pieces::{Pieces, exchange};
pub(crate) use planned::{Elements, PlanCall};
pub(crate) use queued_runs::QueuedRuns;
pub(crate) use reduce::Combine;
pub(crate) use routing::{Destinations, RoutedBytes, route_back, route_rows};
pub use routing::{Routed, Trail};
pub(crate) use send_recv::SendRecv;
pub(crate) use sizes::Moves;
