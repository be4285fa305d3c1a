//! Takes a trace through all the stages, and gives a [`Module`]: guards, forward, backwards, call plan and constants.
//!
//! The extension, the public crate and `firesteel-opt` all compile through the one [`Driver`]. It knows no Python, and
//! runs nothing: a front end links each program for its own host. [`specialize`] decides what a front end records,
//! and [`split`] where it cuts a graph.

mod amount;
mod budget;
mod cache;
mod guards;
mod module;
mod observer;
pub mod specialize;
pub mod split;
mod stages;

pub use amount::parse_bytes;
pub use budget::{Budgeted, PureGraph};
pub use cache::{Cache, lock};
use firesteel_autograd::{Budget, Origin};
use firesteel_ir::trace::Trace;
use firesteel_ir::{BrokenIr, CompileError, HostObject};
use firesteel_rewrite::Pattern;
use firesteel_target::Target;
pub use guards::{Arguments, Guards, Miss, Tensor};
pub use module::{Code, Module};
pub use observer::{Observer, Shown, Stage};
pub use stages::{Delegate, Driver, DropoutProbe};

use self::specialize::Sharing;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub convention: Convention,
    pub budget: Budget,
    /// The values of the trace's first arguments, which no call passes.
    pub constants: Vec<HostObject>,
    /// How the other arguments share memory in every call. Without it, no written argument may overlap another.
    pub sharing: Option<Sharing>,
    /// If the trace is a backward, the node that it belongs to. The position of its relay is among a call's arguments.
    pub origin: Option<Origin>,
}

/// What the caller of a module can observe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Convention {
    /// All that PyTorch shows: histories, aliases and version counters, which the call plan restores.
    #[default]
    Autograd,
    /// Values alone. The forward is the whole call, and computes the gradients that the trace asks for.
    Values,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Compile(#[from] CompileError),
    /// What a front end's observer, delegate or probe has failed with.
    #[error(transparent)]
    FrontEnd(Box<dyn std::error::Error + Send + Sync>),
}

impl From<BrokenIr> for Error {
    fn from(broken: BrokenIr) -> Self {
        Self::Compile(broken.into())
    }
}

impl From<Error> for CompileError {
    /// For a caller that has given the driver none of its own code to fail in.
    fn from(error: Error) -> Self {
        match error {
            Error::Compile(error) => error,
            Error::FrontEnd(error) => BrokenIr(error.to_string()).into(),
        }
    }
}

/// [`Driver::compile`], with nobody watching.
pub fn compile(trace: &Trace, options: &Options, target: &Target) -> Result<Module, CompileError> {
    Ok(Driver::new(*target).compile(trace, options)?)
}

/// What the one new tensor that `trace` returns does as an attention mask. A front end may ask while it records.
pub fn mask_pattern(trace: &Trace) -> Option<Pattern> {
    let (graph, _) = firesteel_functionalize::functionalize(trace).ok()?;
    let [mask] = graph.outputs[..] else { return None };
    firesteel_rewrite::pattern_of(&graph, mask)
}
