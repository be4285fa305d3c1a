//! The two ways a compile fails: the program asks for what cannot be done, or the compiler is at fault.

use std::fmt;
use std::sync::Arc;

use crate::Size;

/// A line of the user's program. The default is an unknown line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourceLoc(pub Option<Arc<SourceLine>>);

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct SourceLine {
    pub file: String,
    pub line: u32,
    pub function: String,
    pub code: String,
}

impl fmt::Display for SourceLoc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_deref() {
            Some(SourceLine { file, line, function, code }) => write!(f, "{file}:{line}, in {function}: {code}"),
            None => f.write_str("at an unknown line"),
        }
    }
}

/// The Python exception that eager raises in the same situation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    Runtime,
    Index,
    Value,
    ZeroDivision,
    Overflow,
}

/// A verifier's complaint. It is our bug, never the user's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("internal error in firesteel: {0}")]
pub struct BrokenIr(pub String);

#[derive(Clone, Debug, thiserror::Error)]
pub enum CompileError {
    /// Eager refuses this program too.
    #[error("{message}\n  {loc}")]
    Refused { kind: ErrorKind, message: String, loc: SourceLoc },
    /// Eager can run this program, and we cannot compile it.
    #[error("{message}\n  {loc}")]
    Unsupported { message: String, loc: SourceLoc },
    #[error(transparent)]
    Broken(#[from] BrokenIr),
}

impl CompileError {
    /// The same error, blamed on another line.
    pub fn at(mut self, line: &SourceLoc) -> Self {
        if let Self::Refused { loc, .. } | Self::Unsupported { loc, .. } = &mut self {
            *loc = line.clone();
        }
        self
    }
}

/// Returns a [`BrokenIr`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::BrokenIr(format!($($message)+)).into());
        }
    };
}

/// What to raise when a check fails. In `message`, `{witness}` and `{bound}` stand for numbers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Failure {
    pub kind: ErrorKind,
    pub message: String,
    pub bound: Size,
}

impl Failure {
    pub fn describe(&self, witness: impl std::fmt::Display, bound: impl std::fmt::Display) -> String {
        self.message.replace("{witness}", &witness.to_string()).replace("{bound}", &bound.to_string())
    }
}
