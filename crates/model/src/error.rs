//! Why a model cannot be made, kept or run. Each message is one line.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use firesteel_ir::{BrokenIr, CompileError, OpId, SourceLoc};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    /// A file is cut, damaged, of a newer version or of another kind, or its program fails verification.
    #[error("{0}")]
    BadFile(String),
    /// The inputs of a run do not fit the model.
    #[error("{0}")]
    Mismatch(String),
    /// The program is valid, and cannot be exported or run here.
    #[error("{0}")]
    Unsupported(String),
    /// The program leaves an operator to a library that is not there, or that may not be asked for it.
    #[error("{op} is not among the operators that a model file may call{}", place(loc))]
    Operator { op: OpId, loc: SourceLoc },
}

/// The end of a message, which names the user's line.
pub fn place(loc: &SourceLoc) -> String {
    loc.0.as_ref().map_or_else(String::new, |at| format!(" (at {}:{})", at.file, at.line))
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn invalid(problem: impl fmt::Display) -> Self {
        Self::BadFile(format!("the model is invalid: {problem}"))
    }

    /// Names the file that is at fault.
    pub fn in_file(self, path: &Path) -> Self {
        match self {
            Self::BadFile(message) => Self::BadFile(format!("{}: {message}", path.display())),
            other => other,
        }
    }
}

/// A graph from a file may be anything, so a verifier's complaint is the file's fault.
impl From<CompileError> for Error {
    fn from(error: CompileError) -> Self {
        match error {
            CompileError::Refused { message, loc, .. } | CompileError::Unsupported { message, loc } => {
                Self::Unsupported(message + &place(&loc))
            }
            CompileError::Broken(broken) => broken.into(),
        }
    }
}

impl From<BrokenIr> for Error {
    fn from(BrokenIr(problem): BrokenIr) -> Self {
        Self::invalid(problem)
    }
}

impl From<firesteel_driver::Error> for Error {
    fn from(error: firesteel_driver::Error) -> Self {
        CompileError::from(error).into()
    }
}

/// The passes were written for calls that PyTorch has accepted, and may panic on others. They are safe code.
pub(crate) fn refusing_panics<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let message = message.and_then(|message| message.lines().next()).unwrap_or("a pass has failed");
        Err(Error::invalid(format!("its graph cannot be compiled: {message}")).into())
    })
}
