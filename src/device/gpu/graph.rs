//! Executable graphs.

use std::any::Any;

use super::vendor::{Kind, Owned};
use crate::device::backend::RawGraph;
use crate::error::Result;

pub(super) struct GpuGraph(Owned);

impl GpuGraph {
    /// Ends the capture on `stream`.
    pub fn captured_on(stream: &Owned) -> Result<Self> {
        // SAFETY: the stream is alive.
        Owned::new(&stream.context, Kind::Graph, |context| unsafe { context.end_capture(stream.handle) })
            .map(Self)
    }

    pub fn handle_of(graph: &dyn RawGraph) -> usize {
        (graph as &dyn Any).downcast_ref::<Self>().expect("a graph runs where it was captured").0.handle
    }
}

impl RawGraph for GpuGraph {}
