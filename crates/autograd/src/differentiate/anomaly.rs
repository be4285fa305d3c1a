//! Anomaly mode: a check for NaN after each of eager's nodes, which knows the operator that the node is for.

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, Effect, builtin};

/// Appends the check of the gradient that the node `id` of `forward` gives to an operand.
pub fn check_gradient(graph: &mut Graph, gradient: Value, forward: &Graph, id: NodeId, operand: usize) {
    let call = &forward.nodes[id].call;
    if call.op == builtin::graft {
        return;
    }
    let position = Arg::Scalar((operand as i64).into());
    let mut args =
        vec![Arg::Tensor(gradient), Arg::Str(call.op.name().into()), position, Arg::Str(call.loc.to_string().into())];
    args.extend(call.args.iter().map(|arg| described(forward, arg)));
    graph.push(
        Call { effect: Effect::Ordered, ..Call::new(builtin::check_gradient, args, call.loc.clone()) },
        Vec::new(),
    );
}

fn described(forward: &Graph, arg: &Arg<Value>) -> Arg<Value> {
    match arg {
        Arg::Tensor(value) => {
            let ty = forward.ty(*value);
            Arg::List(vec![Arg::DType(ty.dtype), Arg::sizes(&ty.sizes)])
        }
        Arg::List(items) => Arg::List(items.iter().map(|item| described(forward, item)).collect()),
        Arg::Region(_) => Arg::None,
        other => other.clone(),
    }
}
