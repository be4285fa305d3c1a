//! The JIT's back end for x86-64, with AVX2 or AVX-512.
//!
//! `lower` builds the loops of a plan and `select` the instructions, both in the low-level IR of `lir`. `emit` allocates
//! registers and encodes. Each step takes one walk over its input.

mod emit;
mod lir;
pub mod listing;
mod lower;
mod select;
mod target;
#[cfg(test)]
mod tests;

use firesteel_ir::BrokenIr;
use firesteel_ir::kernel::Kernel;
pub(crate) use target::Target;

use crate::jit::backend::{Backend, Object};
use crate::jit::plan::{Plan, VectorUnit};

impl Backend for Target {
    fn vector_unit(self) -> VectorUnit {
        VectorUnit { lanes: self.lanes(), registers: self.vector_registers() }
    }

    fn generate(self, kernel: &Kernel, plan: &Plan) -> Result<Object, BrokenIr> {
        emit::emit(self, lower::lower(kernel, plan, self))
    }
}
