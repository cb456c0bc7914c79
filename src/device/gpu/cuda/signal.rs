//! CUDA's stream memory operations.

use cudarc::driver::sys::{self, CUstreamBatchMemOpParams as Operation, CUstreamBatchMemOpType as Type};
use smallvec::SmallVec;

use super::driver::{check, cu};
use crate::device::signal::Signal;
use crate::error::Result;

const MOST_IN_A_BATCH: usize = 255;

/// Its flags are 0. That is `CU_STREAM_WAIT_VALUE_GEQ`, which compares as signed, or a write with a system-wide fence before
/// it. CUDA does not support leaving the fence out.
fn operation(signal: &Signal) -> Operation {
    let (kind, address, value) = match *signal {
        Signal::Wait { address, least } => (Type::CU_STREAM_MEM_OP_WAIT_VALUE_64, address, least as u64),
        Signal::SetLower { address, value } => (Type::CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value.into()),
        Signal::Set { address, value } => (Type::CU_STREAM_MEM_OP_WRITE_VALUE_64, address, value),
    };
    // A wait has the same fields as a write, and a 32-bit value is the lower half of the 64-bit one.
    let mut operation = Operation { pad: [0; 6] };
    operation.writeValue.operation = kind;
    operation.writeValue.address = address as u64;
    operation.writeValue.__bindgen_anon_1.value64 = value;
    operation
}

/// # Safety
/// The stream must be alive, and the words stay mapped until it has passed them.
pub(super) unsafe fn queue(stream: usize, signals: &[Signal]) -> Result<()> {
    signals.chunks(MOST_IN_A_BATCH).try_for_each(|signals| {
        let mut batch: SmallVec<[_; 16]> = signals.iter().map(operation).collect();
        // SAFETY: passed on to the caller.
        unsafe { cu!(cuStreamBatchMemOp_v2(stream as _, batch.len() as u32, batch.as_mut_ptr(), 0)) }
    })
}
