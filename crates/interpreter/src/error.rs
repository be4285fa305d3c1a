//! How an interpreted run fails.

use firesteel_ir::{BrokenIr, ErrorKind, ScalarError, TensorType};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RunError {
    /// The program raises, as it does in eager.
    #[error("{message}")]
    Raised { kind: ErrorKind, message: String },
    #[error("the reference interpreter has no implementation of {0}")]
    UnknownOperator(String),
    /// The program breaks a rule of its representation, for example by reading out of bounds.
    #[error(transparent)]
    Broken(#[from] BrokenIr),
}

impl RunError {
    /// An element of the interpreters' has no room for a complex number.
    pub(crate) fn unless_real<'a>(mut types: impl Iterator<Item = &'a TensorType>) -> Result<(), Self> {
        if types.any(|ty| ty.dtype.is_complex()) {
            Err(Self::UnknownOperator("complex tensors".into()))
        } else {
            Ok(())
        }
    }
}

impl From<ScalarError> for RunError {
    fn from(error: ScalarError) -> Self {
        match error {
            ScalarError::Unbound => BrokenIr("a symbol was read before it had a value".into()).into(),
            _ => Self::Raised { kind: error.kind(), message: error.to_string() },
        }
    }
}
