//! All that the caller can observe beyond values: identity, aliasing, history and version counters.
//!
//! Fixed by functionalization before anything is optimized, and carried out around every call. Aliases are rebuilt
//! with PyTorch's own view operators, so that they behave as eager's do from then on.

use cranelift_entity::{PrimaryMap, entity_impl};

use crate::graph::Value;
use crate::{Arg, Call, Size};

/// A tensor object that the caller can reach after the call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Visible(u32);
entity_impl!(Visible, "o");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Boundary {
    /// As in the trace. The graph's inputs are the tensors among them, in order.
    pub arguments: Vec<Argument>,
    /// Each after the one that it is a view of.
    pub visible: PrimaryMap<Visible, VisibleTensor>,
    pub writes: Vec<ArgumentWrite>,
    pub outputs: Vec<Arg<Visible>>,
    /// Arguments that end up with the metadata and storage of another tensor, by position.
    pub rebound: Vec<(usize, Visible)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    /// `offset` is the storage offset, if the compile depends on it.
    Tensor {
        input: Value,
        offset: Option<Size>,
    },
    Scalar(crate::Scalar),
    Unused,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VisibleTensor {
    pub source: Source,
    /// The graph's value for it when the program ends, if the graph has one. Whatever the graph computes from that
    /// value must be a descendant of this tensor for autograd. No two visible tensors have the same.
    pub value: Option<Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The argument at this position, before the history that an [`ArgumentWrite`] gives it.
    Argument(usize),
    /// The graph's output at position `output`, whose version counter ends at `version`.
    Result { output: usize, version: u32 },
    /// The result at position `result` of a view operator. Equal calls that give several views run once.
    View { call: Call<Visible>, result: usize, grad_enabled: bool },
}

/// An argument that the program wrote to. Views of it are made after its history has changed.
#[derive(Clone, Debug, PartialEq)]
pub struct ArgumentWrite {
    pub argument: usize,
    /// If autograd saw a write: the graph's output that holds the new contents, to be copied in under autograd.
    /// Otherwise the graph's `overwrites` do the writing.
    pub history: Option<usize>,
    /// How far its version counter moves in all.
    pub versions: u32,
}
