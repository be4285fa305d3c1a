//! Applies an operator's derivative rules to a node.
//!
//! A rule uses the value of an operand or a result only where eager saves it, and takes sizes from types. So the
//! uses that a derivative adds to the graph tell which tensors eager's backward would need.

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, CompileError, ErrorKind, OpId, Outcome, SourceLoc, TensorType};

use crate::args::{Slots, Typed};
use crate::backward::Backward;
use crate::entry::{Kind, Operator};
use crate::infer::{emit, infer, outcomes, types_of};
use crate::table::find;
use crate::var::{Emitter, Var};

/// Appends the gradients of a node's `wanted` operands, given `tangents` for its results, and returns one slot for
/// each operand. A gradient has its operand's sizes, dtype and device. A recorded derivative is not looked at.
pub fn vjp(
    graph: &mut Graph,
    node: NodeId,
    tangents: &[Option<Value>],
    wanted: &[bool],
) -> Result<Vec<Option<Value>>, CompileError> {
    let call = graph.nodes[node].call.clone();
    if tangents.iter().all(Option::is_none) || !wanted.contains(&true) {
        return Ok(vec![None; call.operands().len()]);
    }
    let gradients = Emitter::run(graph, emit, &call.loc, |emitter| {
        find(call.op).and_then(|operator| apply_rules(&Backward::new(emitter, &call, tangents, wanted), operator))
    })?;
    let message = || format!("firesteel has no derivative for this call of {}", call.op);
    gradients.ok_or_else(|| CompileError::Unsupported { message: message(), loc: call.loc.clone() })
}

fn apply_rules(backward: &Backward, operator: &Operator) -> Option<Slots<Value>> {
    let covered = |arg: usize| operator.gradients.iter().any(|(args, _)| args.contains(&arg));
    if (0..backward.0.len()).any(|arg| backward.wants(arg) && !covered(arg)) {
        return None;
    }
    let tensors = Arg::tensors(&backward.0);
    let mut gradients = vec![None; tensors.len()];
    for (args, rule) in operator.gradients.iter().filter(|(args, _)| args.iter().any(|&arg| backward.wants(arg))) {
        for (&slot, gradient) in args.iter().flat_map(|&arg| backward.slots(arg)).zip(rule(backward)?) {
            if let Some((operand, gradient)) = slot.filter(|&operand| backward.is_wanted(operand)).zip(gradient) {
                gradients[operand] = Some(gradient.conformed(&tensors[operand].ty()).value);
            }
        }
    }
    Some(gradients)
}

/// Sums and converts a gradient to the sizes and dtype of its operand, as eager's engine does after every node.
pub fn conform_gradient(
    graph: &mut Graph,
    gradient: Value,
    operand: &TensorType,
    loc: &SourceLoc,
) -> Result<Value, CompileError> {
    let ty = graph.ty(gradient);
    if ty.rank() < operand.rank() {
        let message = format!("invalid gradient: got {ty} but expected a shape compatible with {operand}");
        return Err(CompileError::Refused { kind: ErrorKind::Runtime, message, loc: loc.clone() });
    }
    if ty.opaque {
        return Ok(gradient);
    }
    Emitter::run(graph, emit, loc, |emitter| Var { emitter, value: gradient }.conformed(operand).value)
}

/// Whether [`vjp`] gives eager's gradients for such a call, whichever gradients arrive and whichever are wanted.
pub fn has_derivative<T>(op: OpId, args: &[Arg<T>], type_of: impl Fn(&T) -> TensorType) -> bool {
    let Some(operator) = find(op).filter(|operator| !operator.gradients.is_empty() && !operator.differs_from_eager)
    else {
        return false;
    };
    let args = types_of(args, type_of);
    let types = Arg::tensors(&args);
    let moves_only = matches!(operator.kind, Kind::View | Kind::Identity);
    if types.iter().any(|ty| ty.opaque || ty.dtype.is_foreign() && !moves_only) {
        return false;
    }
    if operator.kind == Kind::Library {
        return true;
    }
    let Some(results) = infer(op, &args) else { return false };
    if !moves_only && results.iter().flatten().any(|ty| ty.dtype.is_foreign()) {
        return false;
    }
    let differentiable = |ty: &TensorType| ty.dtype.is_float() || ty.dtype.is_foreign();
    let mut graph = Graph::default();
    let args = args.iter().map(|arg| arg.map(&mut |ty| graph.add_input(ty.clone(), false))).collect();
    let results = outcomes(results);
    let mut tangent = |result: &Outcome<TensorType>| {
        result.tensor().filter(|ty| differentiable(ty)).map(|ty| graph.add_input(ty.clone(), false))
    };
    let tangents: Slots<Value> = results.iter().map(&mut tangent).collect();
    let node = graph.push(Call::new(op, args, SourceLoc::default()), results);
    let wanted: Vec<bool> = types.into_iter().map(differentiable).collect();
    tangents.iter().any(Option::is_some) && vjp(&mut graph, node, &tangents, &wanted).is_ok()
}
