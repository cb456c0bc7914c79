mod device;
mod element;
mod error;
mod layout;
pub use device::*;
mod transport;
mod comm; pub use comm::*;
