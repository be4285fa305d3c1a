//! All that the caller can observe beyond values: identity, aliasing, history and version counters.
//!
//! Fixed by functionalization before anything is optimized, and carried out around every call. Aliases are rebuilt
//! with PyTorch's own view operators, so that they behave as eager's do from then on.

use cranelift_entity::{EntitySet, PrimaryMap, entity_impl};

use crate::graph::{Graph, Value};
use crate::{Arg, BrokenIr, Call, Size, ensure};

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
    /// Views that have a version counter of their own, each with the version that it ends at.
    pub counters: Vec<(Visible, u32)>,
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

impl Boundary {
    /// Checks that it names only what exists, in itself and in the graph that it surrounds.
    pub fn verify(&self, graph: &Graph) -> Result<(), BrokenIr> {
        let input =
            |argument: &Argument| if let Argument::Tensor { input, .. } = argument { Some(*input) } else { None };
        let inputs: Vec<Value> = self.arguments.iter().filter_map(input).collect();
        ensure!(inputs == graph.inputs, "the tensor arguments are not the graph's inputs");
        let is_tensor = |position: usize| self.arguments.get(position).and_then(input).is_some();
        let mut given = vec![false; graph.outputs.len()];
        let mut take = |output: usize| given.get_mut(output).is_some_and(|given| !std::mem::replace(given, true));
        for &ArgumentWrite { argument, history, .. } in &self.writes {
            ensure!(is_tensor(argument) && history.is_none_or(&mut take), "argument {argument} cannot be written");
        }
        let mut values = EntitySet::new();
        for (visible, VisibleTensor { source, value }) in &self.visible {
            let exists = match source {
                Source::Argument(position) => is_tensor(*position),
                Source::Result { output, .. } => take(*output),
                Source::View { call, .. } => matches!(call.operands()[..], [&parent] if parent < visible),
            };
            ensure!(exists, "{visible} has no source of its own");
            let owned = value.is_none_or(|value| graph.values.is_valid(value) && values.insert(value));
            ensure!(owned, "{visible} has no value of its own");
        }
        let mut named = self.rebound.iter().all(|&(position, to)| is_tensor(position) && self.visible.is_valid(to));
        self.outputs.iter().for_each(|output| _ = output.map(&mut |&visible| named &= self.visible.is_valid(visible)));
        ensure!(named, "an output or a rebound argument is not defined");
        ensure!(self.counters.iter().all(|&(view, _)| self.visible.is_valid(view)), "a counter belongs to no tensor");
        Ok(())
    }
}
