//! HIP's calls for capturing a stream, declared with plain integers for their handles, modes and statuses.

use super::status::{check, cleared};
use crate::device::gpu::vendor::{RELAXED_CAPTURE, filled};
use crate::error::Result;

unsafe extern "C" {
    fn hipStreamGetCaptureInfo(stream: usize, status: *mut u32, id: *mut u64) -> u32;
    fn hipStreamBeginCapture(stream: usize, mode: u32) -> u32;
    fn hipStreamEndCapture(stream: usize, graph: *mut usize) -> u32;
    fn hipGraphInstantiateWithFlags(executable: *mut usize, graph: usize, flags: u64) -> u32;
    fn hipGraphDestroy(graph: usize) -> u32;
    fn hipGraphLaunch(executable: usize, stream: usize) -> u32;
    fn hipGraphExecDestroy(executable: usize) -> u32;
    fn hipThreadExchangeStreamCaptureMode(mode: *mut u32) -> u32;
}

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), cleared($function($($argument),*)))
    };
}

// SAFETY, for every block: each function is the method of its name in `Context`, whose contract covers the handles.

pub(super) unsafe fn is_capturing(stream: usize) -> Result<bool> {
    // The null stream cannot be captured.
    Ok(stream != 0
        && filled(|status| unsafe { call!(hipStreamGetCaptureInfo(stream, status, &mut 0)) })? != 0)
}

pub(super) unsafe fn begin_capture(stream: usize) -> Result<()> {
    unsafe { call!(hipStreamBeginCapture(stream, RELAXED_CAPTURE)) }
}

pub(super) unsafe fn end_capture(stream: usize) -> Result<usize> {
    let graph = filled(|graph| unsafe { call!(hipStreamEndCapture(stream, graph)) })?;
    let executable = filled(|new| unsafe { call!(hipGraphInstantiateWithFlags(new, graph, 0)) });
    unsafe { call!(hipGraphDestroy(graph)) }.and(executable)
}

pub(super) unsafe fn launch_graph(stream: usize, graph: usize) -> Result<()> {
    unsafe { call!(hipGraphLaunch(graph, stream)) }
}

pub(super) unsafe fn destroy(graph: usize) -> Result<()> {
    unsafe { call!(hipGraphExecDestroy(graph)) }
}

pub(super) fn exchange_capture_mode(mut mode: u32) -> Result<u32> {
    unsafe { call!(hipThreadExchangeStreamCaptureMode(&mut mode)) }.map(|()| mode)
}
