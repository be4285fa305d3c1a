//! Writes down the ATen operators that a program runs on fake tensors, and makes a trace of them.
//!
//! The front end runs the program, and shows each operator to a [`Recorder`]. That sits below autograd, autocast and
//! `torch.func`, so those have been applied to what it sees. All that it asks of PyTorch in turn goes through the
//! traits [`Host`], [`FakeTensor`] and [`Algebra`].
//!
//! A [`Recording`] is a trace that is not yet settled. Its sizes are still PyTorch's symbolic numbers, because PyTorch
//! may learn that two of them are equal. Whether a tensor requires grad is known only when it is first used, and
//! derivatives and regions are further bodies that are recorded later. [`Recording::finish`] settles all that.

mod aliases;
mod body;
mod calls;
mod corrections;
mod derivative;
mod error;
mod fake;
mod finish;
mod host;
mod number;
mod operator;
mod pointers;
pub mod probe;
mod recorder;
mod region;
mod tracker;
mod value;
mod writes;

pub use body::CallId;
pub use calls::Admitted;
pub use corrections::Correction;
pub use derivative::Underived;
pub use error::{Error, HostResult, Line, Result};
pub use fake::{Category, Fake, FakeTensor, History, Type};
pub use finish::Finished;
pub use host::Host;
pub use number::{Algebra, Expression, Expressions, Form, Number, Operation, Symbolic, SymbolicNumber};
pub use operator::{Operator, Parameter, Returned, Schema, Tags, is_custom};
pub use recorder::{Progress, Recorder, Recording};
pub use value::{BodyId, Value};
