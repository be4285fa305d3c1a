//! The pure graph: ATen operators on tensor values in definition order, with no mutation and no aliasing.
//!
//! Made by functionalization; differentiated, simplified and partitioned into more of the same; read by lowering.
//! A view operator is here a function like any other, and no result depends on a stride: `view` means `reshape`,
//! and `as_strided` and `as_strided_scatter` only ever take a one-dimensional tensor, which stands for a storage.
//!
//! Besides ATen's operators there are these:
//! - `firesteel.graft(value, path)` equals `value`, and passes its gradient to `path`.
//! - `firesteel.custom(values, others)` equals the tensors of the list `values`. Its [`Node::derivative`] is the
//!   user's own: a custom `autograd.Function` or a hook.
//! - `firesteel.commit` has no results, and is a [`Commit`]: what an input holds if a later node fails.
//! - Branches, loops and invocations are a [`Control`](crate::Control), whose bodies are graphs too.

use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};

use crate::{BrokenIr, Call, Commit, Outcome, TensorType, ensure};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(u32);
entity_impl!(Value, "v");

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(u32);
entity_impl!(NodeId, "n");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub inputs: Vec<Value>,
    pub values: PrimaryMap<Value, ValueInfo>,
    pub nodes: PrimaryMap<NodeId, Node>,
    /// Each becomes a tensor with memory of its own, laid out as its type says once that is densified.
    pub outputs: Vec<Value>,
    /// What the caller's tensors hold when the graph has run, as (position in `inputs`, value).
    pub overwrites: Vec<(usize, Value)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ValueInfo {
    pub ty: TensorType,
    /// `None` for an input.
    pub node: Option<NodeId>,
    /// Whether gradients flow into this value, and from it on to the operands of its node.
    pub requires_grad: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub call: Call<Value>,
    /// A recorded derivative, which takes the place of any rule of ours.
    pub derivative: Option<Arc<Derivative<Graph>>>,
    /// Inside a checkpointed region: backward should compute it again rather than save its results.
    pub checkpointed: bool,
    /// Operands and results whose memory the program later overwrote. Eager's backward raises if it needs one.
    pub stale: Vec<Value>,
    /// Those that it later overwrote through `.data`. Eager's backward reads the new contents, which ours cannot.
    pub altered: Vec<Value>,
}

/// A nested region that computes a call's gradients, with the symbols of the graph around it.
#[derive(Clone, Debug, PartialEq)]
pub struct Derivative<Body> {
    /// Takes one tensor for each of `inputs`, and gives one for each of `gradients`.
    pub body: Body,
    pub inputs: Vec<DerivativeInput>,
    /// Positions in [`Call::operands`]. The other operands get no gradient.
    pub gradients: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DerivativeInput {
    /// A position in [`Call::operands`].
    Operand(usize),
    /// A position in [`Call::results`].
    Result(usize),
    /// The gradient of such a result: zeros if it gets none and another result does.
    Tangent(usize),
}

impl From<Call<Value>> for Node {
    fn from(call: Call<Value>) -> Self {
        Self { call, derivative: None, checkpointed: false, stale: Vec::new(), altered: Vec::new() }
    }
}

impl Graph {
    pub fn add_input(&mut self, ty: TensorType, requires_grad: bool) -> Value {
        let value = self.values.push(ValueInfo { ty, node: None, requires_grad });
        self.inputs.push(value);
        value
    }

    /// Appends `node` with new results of the given types, none of which requires grad yet.
    pub fn push(&mut self, node: impl Into<Node>, results: Vec<Outcome<TensorType>>) -> NodeId {
        let (mut node, id) = (node.into(), self.nodes.next_key());
        let mut define =
            |ty: &TensorType| self.values.push(ValueInfo { ty: ty.clone(), node: Some(id), requires_grad: false });
        node.call.results = results.iter().map(|result| result.map(&mut define)).collect();
        self.nodes.push(node)
    }

    /// Appends a node with one tensor result.
    pub fn push_one(&mut self, node: impl Into<Node>, ty: TensorType) -> Value {
        let value = self.values.next_key();
        self.push(node, vec![Outcome::Tensor(ty)]);
        value
    }

    pub fn ty(&self, value: Value) -> &TensorType {
        &self.values[value].ty
    }

    pub fn result_types(&self, node: NodeId) -> Vec<Outcome<TensorType>> {
        self.nodes[node].call.results.iter().map(|result| result.map(|&value| self.ty(value).clone())).collect()
    }

    /// Checks the structure. Types are checked by the operators' own rules, in `firesteel-ops`.
    pub fn verify(&self) -> Result<(), BrokenIr> {
        let known = |value: &Value| self.values.is_valid(*value);
        ensure!(self.inputs.iter().all(|v| known(v) && self.values[*v].node.is_none()), "an input has a node");
        let undefined = self.values.values().filter(|info| info.node.is_none()).count();
        ensure!(undefined == self.inputs.len(), "a value is neither an input nor a result");
        for (value, ValueInfo { ty, .. }) in &self.values {
            ensure!(ty.opaque || ty.sizes.len() == ty.strides.len(), "{value} has too few or too many strides");
        }
        for (id, Node { call, derivative, .. }) in &self.nodes {
            let operands = call.operands();
            for &operand in &operands {
                ensure!(known(operand) && self.values[*operand].node < Some(id), "{id} uses {operand} too early");
            }
            for result in call.tensor_results() {
                ensure!(known(result) && self.values[*result].node == Some(id), "{result} is defined twice");
            }
            ensure!(call.writes.iter().all(|&at| at < operands.len()), "{id} overwrites what is not an operand");
            if let Some(Derivative { body, inputs, gradients }) = derivative.as_deref() {
                let fits = body.inputs.len() == inputs.len() && body.outputs.len() == gradients.len();
                ensure!(fits && gradients.iter().all(|&at| at < operands.len()), "{id} does not fit its derivative");
                body.verify()?;
            }
        }
        crate::verify_regions(self.nodes.values().map(|node| &node.call), Self::verify)?;
        self.nodes.values().try_for_each(|node| crate::control::verify_types(self, &node.call))?;
        ensure!(self.outputs.iter().all(known), "an output is not defined");
        let mut writes = self.overwrites.clone();
        for commit in self.nodes.values().filter_map(|node| Commit::of(&node.call)) {
            ensure!(commit.input < self.inputs.len(), "a commit has no input");
            writes.extend(commit.contents.map(|contents| (commit.input, contents)));
        }
        for (input, value) in &writes {
            ensure!(known(value) && *input < self.inputs.len(), "an overwrite is not defined");
            ensure!(self.ty(*value).dtype == self.ty(self.inputs[*input]).dtype, "{value} overwrites another dtype");
        }
        Ok(())
    }
}
