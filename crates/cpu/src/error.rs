//! The ways that compiling a kernel fails.

use firesteel_ir::BrokenIr;
use firesteel_target::Isa;

#[derive(Debug, thiserror::Error)]
pub enum CpuError {
    #[error("this processor cannot run {0} code")]
    Unavailable(Isa),
    #[error("cannot map memory for generated code ({0}); the portable path needs none")]
    Memory(#[from] std::io::Error),
    #[error(transparent)]
    Broken(#[from] BrokenIr),
}
