//! The one error type, and how the compiler's own errors become it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use firesteel_ir::{BrokenIr, CompileError, SourceLoc};
use firesteel_model::place;
use firesteel_runtime::RunError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a graph or a model could not be built, read, compiled or run. Messages are for people, and may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A text is malformed, too large or too deeply nested, or one of its statements is invalid.
    #[error("line {line}, column {column}: {message}")]
    #[non_exhaustive]
    Parse {
        /// From 1.
        line: usize,
        /// From 1, in characters.
        column: usize,
        /// What was expected there.
        message: String,
    },
    /// An operator has no kernel here: under `torch.compile`, firesteel leaves it to PyTorch.
    #[error("{operator} needs PyTorch: firesteel has no kernel of its own for it{place}")]
    #[non_exhaustive]
    NeedsPyTorch {
        /// Such as `aten.linalg_qr.default`.
        operator: String,
        /// The end of the message, which names the line that uses it.
        place: String,
    },
    /// An operator does not take these arguments, or the graph is otherwise invalid.
    #[error("{0}")]
    Invalid(String),
    /// The graph is valid and cannot be compiled, as when a gradient passes an operator that has no derivative.
    #[error("{0}")]
    Unsupported(String),
    /// The inputs of a run do not fit the graph, or a tensor was read as another type.
    #[error("{0}")]
    Mismatch(String),
    /// The data is at fault, as with an index that is out of range. No input has been changed.
    #[error("{0}")]
    Data(String),
    /// A file cannot be read or written.
    #[error("{0}")]
    Io(String),
    /// A file is cut, damaged, past a limit, of a newer version or of another kind, or its program fails verification.
    #[error("{0}")]
    BadFile(String),
    /// The system gave no memory or no thread.
    #[error("{0}")]
    Resources(String),
    /// A fault in firesteel. Please report it, with the graph's text.
    #[error("internal error in firesteel: {0}")]
    Internal(String),
}

// These are no `From` impls, which would be public.
impl Error {
    pub(crate) fn invalid(message: impl std::fmt::Display, loc: &SourceLoc) -> Self {
        Self::Invalid(format!("{message}{}", place(loc)))
    }

    pub(crate) fn needs_pytorch(operator: impl std::fmt::Display, loc: &SourceLoc) -> Self {
        Self::NeedsPyTorch { operator: operator.to_string(), place: place(loc) }
    }

    pub(crate) fn compiling(error: CompileError) -> Self {
        match error {
            CompileError::Refused { message, loc, .. } => Self::invalid(message, &loc),
            CompileError::Unsupported { message, loc } => Self::Unsupported(message + &place(&loc)),
            CompileError::Broken(BrokenIr(message)) => Self::Internal(message),
        }
    }

    pub(crate) fn of_model(error: firesteel_model::Error) -> Self {
        use firesteel_model::Error as Model;
        match error {
            Model::Io { .. } => Self::Io(error.to_string()),
            Model::BadFile(message) => Self::BadFile(message),
            Model::Mismatch(message) => Self::Mismatch(message),
            Model::Unsupported(message) => Self::Unsupported(message),
            Model::Operator { op, loc } => Self::needs_pytorch(op, &loc),
        }
    }

    pub(crate) fn running(error: RunError) -> Self {
        match error {
            RunError::Refused { message, loc, .. } => Self::Data(message + &place(&loc)),
            RunError::Mismatch(message) => Self::Mismatch(message),
            RunError::Scalar(error) => Self::Mismatch(format!("a size cannot be computed: {error}")),
            RunError::Allocation(_) | RunError::Scratch(_) => Self::Resources(error.to_string()),
            RunError::Broken(BrokenIr(message)) => Self::Internal(message),
            other => Self::Internal(other.to_string()),
        }
    }
}

/// Turns a panic of ours into an error.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(Error::Internal(message.unwrap_or("a panic").into()))
    })
}
