//! Inlines recorded derivatives: PyTorch's own formulas, and the user's backward functions.

use cranelift_entity::EntitySet;
use firesteel_ir::graph::{Derivative, DerivativeInput, Graph, Node, NodeId, Value};
use firesteel_ir::{aten, builtin};
use firesteel_ops::{Cost, Linearity};
use firesteel_rewrite::{Copier, push_zeros};

/// A tensor of the caller's that recorded derivatives write to.
pub struct Buffer {
    /// What it holds in the forward.
    pub original: Value,
    /// What it holds when the backward begins, and when it ends.
    pub before: Value,
    pub after: Value,
}

/// The operands that a node's recorded derivative writes to, each with the value in its body that is written.
pub fn backward_writes(node: &Node) -> impl Iterator<Item = (Value, Value)> {
    node.derivative.iter().flat_map(|derivative| {
        derivative.body.overwrites.iter().filter_map(|&(input, written)| match derivative.inputs[input] {
            DerivativeInput::Operand(at) => Some((*node.call.operands()[at], written)),
            DerivativeInput::Result(at) => Some((*node.call.results[at].tensor()?, written)),
            DerivativeInput::Tangent(_) => None,
        })
    })
}

/// What eager saves for a node beyond what the derivative may read. Eager checks it for writes all the same.
pub fn held_by(graph: &Graph, node: &Node) -> Vec<Value> {
    use DerivativeInput::{Operand, Result};
    let operands = node.call.operands();
    let requires_grad = |at: usize| operands.get(at).is_some_and(|&&operand| graph.values[operand].requires_grad);
    let inputs = match (&node.derivative, node.call.op) {
        (_, builtin::custom) => &[][..],
        (Some(formula), _) => &formula.inputs,
        // Our rules for these need less than eager's.
        (_, aten::sgn | aten::pow::Scalar) => &[Operand(0), Result(0)],
        (_, aten::pow::Tensor_Tensor) => &[Operand(0), Operand(1), Result(0)],
        (_, aten::div::Tensor_mode) if requires_grad(1) => &[Operand(0), Operand(1)],
        (_, aten::div::Tensor_mode) => &[Operand(1)],
        (_, aten::pow::Tensor_Scalar | aten::gather | aten::var_mean::correction) => &[Operand(0)],
        (_, aten::cummax | aten::cummin | aten::std_mean::correction) => &[Operand(0)],
        (_, aten::copysign::Tensor) => &[Result(0)],
        (_, aten::index_add | aten::index_copy) if requires_grad(2) => &[Operand(2)],
        _ => &[],
    };
    let value = |input: &DerivativeInput| match *input {
        Operand(at) => operands.get(at).map(|&&operand| operand),
        Result(at) => node.call.results[at].tensor().copied(),
        DerivativeInput::Tangent(_) => None,
    };
    inputs.iter().filter_map(value).collect()
}

/// Appends the body of a recorded derivative, and gives the gradient of each of the node's operands.
pub fn inline(
    graph: &mut Graph,
    node @ Node { call, .. }: &Node,
    derivative: &Derivative<Graph>,
    tangents: &[Option<Value>],
    buffers: &mut [Buffer],
) -> Vec<Option<Value>> {
    let Derivative { body, inputs, gradients: positions } = derivative;
    let operands = call.operands();
    let mut copier = Copier::new(body);
    for (&input, &meaning) in body.inputs.iter().zip(inputs) {
        let value = match meaning {
            DerivativeInput::Operand(at) => Some(*operands[at]),
            DerivativeInput::Result(at) => call.results[at].tensor().copied(),
            DerivativeInput::Tangent(at) => tangents[at],
        };
        let value = buffers.iter().find(|buffer| Some(buffer.original) == value).map(|buffer| buffer.after).or(value);
        copier.bind(input, value.unwrap_or_else(|| push_zeros(graph, body.ty(input), &call.loc)));
    }
    // PyTorch's formulas skip the terms of an absent tangent, where zeros might give NaN. A user's function gets zeros.
    let mut absent = EntitySet::new();
    let is_absent =
        |&(_, meaning): &(_, &_)| matches!(meaning, &DerivativeInput::Tangent(at) if tangents[at].is_none());
    if call.op != builtin::custom {
        absent.extend(body.inputs.iter().zip(inputs).filter(is_absent).map(|(&input, _)| input));
    }
    for (id, step) in &body.nodes {
        if !vanishes(body, id, &absent) {
            copier.node(graph, id);
            continue;
        }
        for &result in step.call.tensor_results() {
            absent.insert(result);
            copier.bind(result, push_zeros(graph, body.ty(result), &call.loc));
        }
    }
    for (original, written) in backward_writes(node) {
        let buffer = buffers.iter_mut().filter(|buffer| buffer.original == original);
        buffer.for_each(|buffer| buffer.after = copier.copy_of(written));
    }
    let mut gradients = vec![None; operands.len()];
    for (&at, &output) in positions.iter().zip(&body.outputs) {
        gradients[at] = Some(copier.copy_of(output));
    }
    gradients
}

/// Whether a node's results are linear in operands that are `absent`.
fn vanishes(body: &Graph, node: NodeId, absent: &EntitySet<Value>) -> bool {
    let call = &body.nodes[node].call;
    let operands: Vec<bool> = call.operands().into_iter().map(|&operand| absent.contains(operand)).collect();
    if !operands.contains(&true) {
        return false;
    }
    match firesteel_ops::facts(call.op).linearity {
        Linearity::Multilinear => true,
        Linearity::Additive => operands == [true; 2],
        Linearity::InFirst => operands[0],
        Linearity::Unknown => operands[0] && firesteel_ops::cost(body, node) == Cost::View,
    }
}
