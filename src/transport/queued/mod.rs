//! Runs of a prepared group that a stream makes, with no part for the thread that queued them.
//!
//! A run is a fixed list of stream memory operations, kernels and NCCL groups, with no run number in it. So a graph can
//! capture it. What only a host can do, the stream asks of the process's *progress thread*, which also minds the timeout.
//! That thread gives the device no work and never waits for it: the driver may order either behind the stream that is waiting.
//!
//! | File | Its job |
//! |---|---|
//! | `action` | What a run does, as data |
//! | `flags` | The words in shared memory through which streams wait for each other, and why a failure is safe |
//! | `peer_health` | The same safety over NCCL |
//! | `lowering` | Turns the actions into what a stream takes |
//! | `relay` | The host's part: MPI, and work on memory that kernels cannot reach |
//! | `watch` | Follows the runs from the host, and releases a stream that waits in vain |
//! | `progress_thread` | Looks after all watches |
//! | `program` | The handle that the layers above hold |

mod action;
mod flags;
mod lowering;
mod peer_health;
mod program;
mod progress_thread;
mod relay;
mod watch;

pub(crate) use action::{Action, CountedExchange, Script};
pub(crate) use flags::Flags;
pub(crate) use program::{Introduction, Program, ProgramBuilder};
