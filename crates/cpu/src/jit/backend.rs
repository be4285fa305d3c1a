//! What an instruction set must provide, and how the function that it generates is called.

use std::any::Any;

use firesteel_ir::BrokenIr;
use firesteel_ir::kernel::Kernel;

use super::plan::{Plan, VectorUnit};
use crate::task::Span;

pub(crate) trait Backend: Copy {
    fn vector_unit(self) -> VectorUnit;

    /// An [`Entry`] that runs one task of `kernel` in which no span is empty.
    fn generate(self, kernel: &Kernel, plan: &Plan) -> Result<Object, BrokenIr>;
}

/// Code and constants that work at any address.
pub(crate) struct Object {
    pub bytes: Vec<u8>,
    pub entry: usize,
    pub frame_bytes: usize,
    /// The code holds addresses in this.
    pub pinned: Box<dyn Any + Send + Sync>,
}

/// Takes a task's buffers, parameters, spans, partials and scratch memory, and a place to report a fault.
pub(super) type Entry =
    unsafe extern "C" fn(*const *mut u8, *const u64, *const Span, *const *mut u8, *mut u8, *mut Failure);

/// A [`Fault`](firesteel_ir::kernel::Fault) as generated code writes it.
#[repr(C)]
pub(crate) struct Failure {
    /// Negative until a check fails.
    pub code: i64,
    pub witness: i64,
}
