//! The portable path: an interpreter that does each instruction for a block of points at a time.
//!
//! Rows are taken in groups. What does not vary within a row is computed once, with a lane for each row of the group.
//! A pass then walks the group's points in row-major order, and a block may hold parts of many rows, so short rows
//! cost little. Values are computed again in each pass that needs them.

mod arithmetic;
mod block;
mod execute;
mod expand;
mod fold;
mod memory;
mod plan;

use firesteel_ir::kernel::{Fault, Kernel};

use crate::task::{Body, Span, Task};

pub(crate) struct Portable(plan::Plan);

impl Portable {
    /// `kernel` must have been verified.
    pub fn new(kernel: &Kernel) -> Self {
        Self(plan::Plan::new(kernel))
    }
}

impl Body for Portable {
    fn scratch_bytes(&self, _whole: &[Span]) -> usize {
        self.0.slot_count * block::SLOT_BYTES
    }

    unsafe fn run(&self, task: &Task<'_>) -> Result<(), Fault> {
        // SAFETY: the scratch memory has the size asked for, is initialized, and belongs to this task.
        let scratch = unsafe { std::slice::from_raw_parts_mut(task.scratch, self.scratch_bytes(task.spans)) };
        // SAFETY: the caller's promise.
        let memory = unsafe { memory::Memory::new(&self.0.kernel, task) };
        execute::run(&self.0, task, memory, block::Slots(scratch))
    }
}
