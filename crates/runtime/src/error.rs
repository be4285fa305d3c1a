//! The ways a run fails, besides the errors of the host's own operators.

use firesteel_cpu::scratch::OutOfMemory;
use firesteel_ir::kernel::Fault;
use firesteel_ir::program::Launch;
use firesteel_ir::{Bindings, BrokenIr, ErrorKind, ScalarError, SourceLoc};

#[derive(Clone, Debug, thiserror::Error)]
pub enum RunError {
    /// Eager fails on this data too.
    #[error("{message}\n  {loc}")]
    Refused { kind: ErrorKind, message: String, loc: SourceLoc },
    /// A tensor from the caller or from a library is not what the program was compiled for.
    #[error("{0}")]
    Mismatch(String),
    #[error("cannot allocate memory for a tensor of sizes {0:?}")]
    Allocation(Vec<i64>),
    #[error(transparent)]
    Scratch(#[from] OutOfMemory),
    #[error(transparent)]
    Cuda(#[from] firesteel_cuda::Error),
    #[error(transparent)]
    Scalar(#[from] ScalarError),
    #[error(transparent)]
    Broken(#[from] BrokenIr),
}

impl RunError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Refused { kind, .. } => *kind,
            Self::Scalar(error) => error.kind(),
            Self::Mismatch(_) | Self::Allocation(_) | Self::Scratch(_) | Self::Cuda(_) | Self::Broken(_) => {
                ErrorKind::Runtime
            }
        }
    }

    pub(crate) fn from_fault(fault: Fault, launch: &Launch, bindings: &Bindings) -> Self {
        let Some((failure, loc)) = launch.failures.get(fault.code as usize) else {
            return BrokenIr(format!("kernel {} reported the unknown fault {}", launch.name, fault.code)).into();
        };
        let bound = match failure.bound.evaluate(bindings) {
            Ok(bound) => bound,
            Err(error) => return error.into(),
        };
        Self::Refused { kind: failure.kind, message: failure.describe(fault.witness, bound), loc: loc.clone() }
    }
}
